//! Labels: settings that the ledger stores as text and does not act on.
//!
//! `tag.NAME` is for users. `sqs.NAME` holds the attributes that only the SQS API reads.

use std::time::Duration;

use super::units::{Size, Value};
use crate::limits::{LABEL_NAME_BYTES, LABEL_VALUE_BYTES};

pub(super) fn is_label(name: &str) -> bool {
    name.len() <= LABEL_NAME_BYTES
        && match name.split_once('.') {
            Some(("tag", tag)) => !tag.is_empty(),
            Some(("sqs", attribute)) => check_sqs(attribute, "").is_some(),
            _ => false,
        }
}

/// An error says what kind of value was expected.
pub(super) fn check(name: &str, text: &str) -> Result<(), String> {
    if text.len() > LABEL_VALUE_BYTES {
        return Err(format!("at most {LABEL_VALUE_BYTES} bytes"));
    }
    name.strip_prefix("sqs.").and_then(|attribute| check_sqs(attribute, text)).unwrap_or(Ok(()))
}

/// Returns `None` if there is no such attribute.
fn check_sqs(attribute: &str, text: &str) -> Option<Result<(), String>> {
    Some(match attribute {
        "visibility_timeout" => within::<Duration>(text, "0s", "12h"),
        "delay" => within::<Duration>(text, "0s", "15m"),
        "wait" => within::<Duration>(text, "0s", "20s"),
        "max_message_size" => within::<Size>(text, "1KiB", "1MiB"),
        "max_receives" => within::<u32>(text, "1", "1000"),
        "dedup_scope" | "throughput_limit" => one_of(text, ["queue", "key"]),
        "content_dedup" => one_of(text, ["true", "false"]),
        "created" | "modified" => humantime::parse_rfc3339(text)
            .map(drop)
            .map_err(|_| "a time such as 2026-01-31T12:00:00Z".into()),
        // The broker checks these, because they refer to other queues.
        "dead_letter_queue" | "dead_letter_sources" | "move_tasks" => Ok(()),
        _ => return None,
    })
}

fn within<T: Value + PartialOrd>(text: &str, least: &str, most: &str) -> Result<(), String> {
    let is_within = (T::parse(least)?..=T::parse(most)?).contains(&T::parse(text)?);
    is_within.then_some(()).ok_or_else(|| format!("from {least} to {most}"))
}

fn one_of(text: &str, words: [&str; 2]) -> Result<(), String> {
    words.contains(&text).then_some(()).ok_or_else(|| words.join(" or "))
}
