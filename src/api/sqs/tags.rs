//! A queue's tags, which are its `tag.NAME` settings.

use std::collections::BTreeMap;

use super::{
    Endpoint, Error, Reply, Result,
    protocol::{
        is_valid_text, quote,
        request::{OnQueue, TagQueue, UntagQueue},
    },
};
use crate::{
    broker::sqs::{Settings, setting},
    proto as pb,
};

const PREFIX: &str = "tag.";
const TAGS: usize = 50;
const KEY_CHARS: usize = 128;
const VALUE_CHARS: usize = 256;

impl Endpoint<'_> {
    pub(super) async fn list_queue_tags(&self, request: OnQueue) -> Result<Reply> {
        let queue = self.broker.describe_sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        let tags = queue.settings.into_iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(PREFIX)?.to_owned(), from_setting(value)))
        });
        Ok(Reply::Tags(tags.collect()))
    }

    pub(super) async fn tag_queue(&self, request: TagQueue) -> Result<Reply> {
        let queue = self.broker.describe_sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        if request.tags.is_empty() {
            return Err(Error::missing("Tags"));
        }
        let settings = to_settings(request.tags)?;
        let is_kept = |name: &&String| name.starts_with(PREFIX) && !settings.contains_key(*name);
        check_count(queue.settings.keys().filter(is_kept).count() + settings.len())?;
        self.broker.admin(pb::UpdateQueueRequest { queue: queue.name, settings }).await?;
        Ok(Reply::Done)
    }

    pub(super) async fn untag_queue(&self, request: UntagQueue) -> Result<Reply> {
        let queue = self.broker.describe_sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        if request.tag_keys.is_empty() {
            return Err(Error::missing("TagKeys"));
        }
        let names = request.tag_keys.iter().map(|key| format!("{PREFIX}{key}"));
        let present = names.filter(|name| queue.settings.contains_key(name));
        let settings: Settings = present.map(|name| (name, setting::DEFAULT.into())).collect();
        if !settings.is_empty() {
            self.broker.admin(pb::UpdateQueueRequest { queue: queue.name, settings }).await?;
        }
        Ok(Reply::Done)
    }
}

pub fn to_settings(tags: BTreeMap<String, String>) -> Result<Settings> {
    check_count(tags.len())?;
    let fits = |text: &str, chars| text.chars().count() <= chars && is_valid_text(text);
    let settings = tags.into_iter().map(|(key, value)| {
        if key.is_empty() || !fits(&key, KEY_CHARS) || !fits(&value, VALUE_CHARS) {
            return Err(Error::invalid(format!(
                "the tag {} is invalid: use 1 to {KEY_CHARS} characters for its key and up to \
                 {VALUE_CHARS} for its value, with no control characters",
                quote(&key)
            )));
        }
        Ok((format!("{PREFIX}{key}"), to_setting(value)))
    });
    settings.collect()
}

fn check_count(count: usize) -> Result<()> {
    let too_many =
        || Error::invalid(format!("the queue would have {count} tags: use at most {TAGS}"));
    (count <= TAGS).then_some(()).ok_or_else(too_many)
}

/// Puts a value in JSON's quotes if a setting would not keep it as it is.
fn to_setting(value: String) -> String {
    let is_special = value.is_empty() || value == setting::DEFAULT || value.starts_with('"');
    if is_special || value != value.trim() {
        serde_json::Value::from(value).to_string()
    } else {
        value
    }
}

fn from_setting(value: String) -> String {
    serde_json::from_str(&value).unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_survives_as_a_setting() {
        for value in ["plain", "", "default", " padded\n", "\"quoted\"", "\"", "12", "\u{a0}x"] {
            let setting = to_setting(value.into());
            assert!(setting == setting.trim() && setting != setting::DEFAULT, "{setting:?}");
            assert_eq!(from_setting(setting), value);
        }
    }
}
