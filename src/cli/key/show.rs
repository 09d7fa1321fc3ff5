//! `keylane key show`: prints a key's state and history, why it waits, and what would unblock it.

use anyhow::Result;
use keylane::{
    Admin, ErrorKind,
    admin::{HistoryEntry, HistoryFilter, Key, Queue, StoredEvent},
};
use serde_json::json;

use super::{Target, explain};
use crate::cli::{
    connection::Connection,
    event,
    output::{self, Format, ListItem},
    render, text,
};

/// How many entries of the key's history are shown.
const HISTORY_ENTRIES: usize = 10;

pub async fn run(
    admin: &Admin,
    connection: &Connection,
    target: &Target,
    format: Format,
) -> Result<()> {
    let (queue, key) = tokio::try_join!(
        admin.partial_queue(&target.queue),
        admin.key(&target.queue, &target.key)
    )?;
    let (first, history) = tokio::join!(first_event(admin, target, &key), history(admin, target));
    let first = first?;
    let sentence = explain::sentence(&queue, &key);
    let remedies = explain::remedies(connection, &queue, &key);
    if format.json {
        let mut json = key.json();
        json["explanation"] = sentence.into();
        json["remedies"] = json!(remedies);
        json["first_event"] = first.as_ref().map(ListItem::json).into();
        json["history"] = history.iter().map(ListItem::json).collect();
        return output::json(&json);
    }
    output::line(sentence)?;
    output::line("")?;
    output::fields(details(&queue, &key, first.as_ref()))?;
    if !history.is_empty() {
        output::line("")?;
        let columns = HistoryEntry::COLUMNS.iter().copied().filter(|(name, _)| *name != "KEY");
        output::table(&columns.collect::<Vec<_>>(), &history)?;
    }
    for remedy in remedies {
        output::line("")?;
        output::line(format_args!("To {}:", remedy.purpose))?;
        output::line(format_args!("  {}", remedy.command))?;
    }
    Ok(())
}

async fn first_event(admin: &Admin, target: &Target, key: &Key) -> Result<Option<StoredEvent>> {
    if key.pending == 0 {
        return Ok(None);
    }
    match admin.peek(&target.queue, Some(&target.key)).first(1).await {
        // The key's first event may have changed since the key was fetched.
        Ok(mut events) => Ok(events.pop().filter(|event| event.id == key.first_id)),
        // The other details are still useful, above all when the event is damaged.
        Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Forbidden) => {
            output::stderr_line(format_args!("warning: cannot read the key's events: {error}"));
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

/// The key's history, newest first. Errors are ignored, because a server may keep no history.
async fn history(admin: &Admin, target: &Target) -> Vec<HistoryEntry> {
    let entries = admin.history(&target.queue, HistoryFilter::default().key(&target.key));
    entries.first(HISTORY_ENTRIES).await.unwrap_or_default()
}

fn details(queue: &Queue, key: &Key, first: Option<&StoredEvent>) -> Vec<(&'static str, String)> {
    let mut details = vec![
        ("status", render::status(key.status().as_str_name())),
        ("pending", format!("{} ({})", text::count(key.pending, "event"), text::size(key.bytes))),
        ("worker", key.worker.clone()),
    ];
    if let Some(lease) = key.lease {
        let events = text::count(lease.events.into(), "event");
        let expiry = render::duration(lease.expires_in);
        details.push((
            "lease",
            format!("token {}, {events}, ends in {expiry} unless renewed", lease.token),
        ));
    }
    if key.pending > 0 {
        let allowed = queue.settings.get("max_attempts").map_or("", String::as_str);
        details.extend([
            ("priority", key.priority.to_string()),
            ("first event", key.first_id.to_string()),
            ("  due for", render::duration(key.age)),
            ("  failures", format!("{} (max_attempts is {allowed})", key.failures)),
            ("  last failure", key.last_failure.clone()),
        ]);
    }
    if let Some(first) = first {
        details.extend([
            ("  pushed", render::time(first.push_time).unwrap_or_default()),
            ("  type", first.r#type.clone()),
            ("  payload", event::preview(&first.payload)),
        ]);
    }
    details.push(("state", event::preview(&key.state)));
    details.retain(|(_, value)| !value.is_empty());
    details
}
