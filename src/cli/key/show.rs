//! `keylane key show`: prints a key's state, timers and history, why it waits, and what would unblock it.

use anyhow::Result;
use keylane::{
    Admin, ErrorKind,
    admin::{HistoryEntry, HistoryFilter, Key, KeyStatus, Queue, StoredEvent, StoredTimer, Tenant},
};
use serde_json::json;

use super::{Target, explain, remedy::Remedy};
use crate::{
    cli::{
        connection::Connection,
        event,
        output::{self, Format, ListItem},
        payload, render,
    },
    text,
};

/// How many entries of the key's history are shown.
const HISTORY_ENTRIES: usize = 10;
/// How many of the key's timers are shown.
const TIMERS: usize = 20;

pub async fn run(
    admin: &Admin,
    connection: &Connection,
    target: &Target,
    whole_payload: bool,
    format: Format,
) -> Result<()> {
    let (queue, key) = tokio::try_join!(
        admin.partial_queue(&target.queue),
        admin.key(&target.queue, &target.key)
    )?;
    let (first, tenant, mut timers, history) = tokio::join!(
        first_event(admin, target, &key),
        limited_tenant(admin, target, &key),
        timers(admin, target),
        history(admin, target)
    );
    let (first, tenant) = (first?, tenant?);
    let has_more_timers = timers.len() > TIMERS;
    timers.sort_by_key(|timer| timer.due_time.map(|due| (due.seconds, due.nanos)));
    timers.truncate(TIMERS);
    let sentence = explain::sentence(&queue, &key, tenant.as_ref());
    let mut remedies = explain::remedies(connection, &queue, &key, tenant.as_ref());
    if has_more_timers {
        let verb = format!("timer list --key {}", text::shell_quote(&key.key));
        let command = connection.shell_command(&verb, &[&queue.name]);
        remedies.push(Remedy { purpose: "see all of its timers", command });
    }
    if format.json {
        let mut json = key.json();
        json["explanation"] = sentence.into();
        json["remedies"] = json!(remedies);
        json["first_event"] = first.as_ref().map(ListItem::json).into();
        json["timers"] = timers.iter().map(ListItem::json).collect();
        json["history"] = history.iter().map(ListItem::json).collect();
        return output::json(&json);
    }
    output::line(sentence)?;
    output::line("")?;
    output::fields(details(&queue, &key, first.as_ref().filter(|_| !whole_payload)))?;
    if let Some(first) = first.filter(|_| whole_payload) {
        output::line("")?;
        payload::print_event(&first)?;
    }
    table_without_key(&timers)?;
    table_without_key(&history)?;
    for remedy in remedies {
        output::line("")?;
        output::line(format_args!("To {}:", remedy.purpose))?;
        output::line(format_args!("  {}", remedy.command))?;
    }
    Ok(())
}

/// Prints an empty line and a table, unless there are no items.
fn table_without_key<T: ListItem>(items: &[T]) -> Result<()> {
    if items.is_empty() {
        return Ok(());
    }
    output::line("")?;
    let columns = T::COLUMNS.iter().copied().filter(|(name, _)| *name != "KEY");
    output::table(&columns.collect::<Vec<_>>(), items)
}

/// The key's tenant, if the key waits for a limit that the tenant may override.
async fn limited_tenant(admin: &Admin, target: &Target, key: &Key) -> Result<Option<Tenant>> {
    if key.status() != KeyStatus::Limited || key.tenant.is_empty() {
        return Ok(None);
    }
    Ok(Some(admin.tenant(&target.queue, &key.tenant).await?))
}

async fn first_event(admin: &Admin, target: &Target, key: &Key) -> Result<Option<StoredEvent>> {
    if key.pending == 0 {
        return Ok(None);
    }
    match payload::first_event(admin, &target.queue, Some(&target.key)).await {
        // The key's first event may have changed since the key was fetched.
        Ok(first) => Ok(first.filter(|event| event.id == key.first_id)),
        // The other details are still useful, above all when the event is damaged.
        Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Forbidden) => {
            output::stderr_line(format_args!("warning: cannot read the key's events: {error}"));
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

/// One more of the key's timers than are shown. An error is only a warning, because an older server
/// has no timers.
async fn timers(admin: &Admin, target: &Target) -> Vec<StoredTimer> {
    let timers = admin.timers(&target.queue, Some(&target.key)).first(TIMERS + 1).await;
    timers.unwrap_or_else(|error| {
        output::stderr_line(format_args!("warning: cannot list the key's timers: {error}"));
        Vec::new()
    })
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
        ("tenant", key.tenant.clone()),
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
            ("  has waited", render::duration(key.age)),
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
