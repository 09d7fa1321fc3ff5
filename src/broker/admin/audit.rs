//! Records each change that an operator makes, and who made it, in the log and in the history.

use std::collections::BTreeMap;

use keylane_core::limits::REASON_BYTES;

use super::AdminCall;
use crate::{
    broker::Broker,
    history::{self, Content, Entry, Record},
};

impl Broker {
    /// Records that `request` has been carried out. `entry` holds the key, worker and detail, if there are any.
    pub(super) fn audit<C: AdminCall>(&self, request: &C, mut entry: Entry) {
        // The controller records the call once, for all partitions.
        if self.pinned.is_some() {
            return;
        }
        let queue = request.queue().unwrap_or_default().to_owned();
        entry.kind = C::METHOD.replace('_', "-");
        entry.actor = Some(self.caller.to_string());
        entry.detail.truncate(entry.detail.floor_char_boundary(REASON_BYTES));
        let detail = Some(&entry.detail).filter(|detail| !detail.is_empty());
        let Entry { kind, key, worker, actor, .. } = &entry;
        tracing::info!(queue, key, worker, detail, actor, "{kind}");
        if let Some(history) = &self.shared.options.history {
            history.add(Record { at: history::now(), queue, content: Content::Entry(entry) });
        }
    }
}

pub fn detail(detail: String) -> Entry {
    Entry { detail, ..Entry::default() }
}

pub fn key(key: &str, detail: String) -> Entry {
    Entry { key: Some(key.into()), detail, ..Entry::default() }
}

pub fn worker(worker: &str) -> Entry {
    Entry { worker: Some(worker.into()), ..Entry::default() }
}

pub fn settings(settings: &BTreeMap<String, String>) -> String {
    let settings: Vec<_> = settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
    settings.join(" ")
}

/// "1 event", "2 events".
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
