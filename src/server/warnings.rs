//! Logs held keys, dead letters, bans and damaged payloads, at a rate that cannot flood the log.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use keylane_core::{
    limits::{WARNING_BURST, WARNING_RATE},
    shard::Note,
};

use super::rate_limit::RateLimit;

/// This long after a line is left out, the log says how many were.
pub(super) const SUMMARY_DELAY: Duration = Duration::from_secs(5);

/// For each kind of note: its rate limit, and how many lines were left out.
#[derive(Default)]
pub(super) struct Warnings(HashMap<&'static str, (RateLimit, u64)>);

impl Warnings {
    /// Returns false if the note's line was left out.
    pub fn log(&mut self, note: &Note) -> bool {
        if ![Note::DAMAGED, Note::HELD, Note::DEAD, Note::BANNED].contains(&note.kind) {
            return true;
        }
        let now = Instant::now();
        let (limiter, left_out) =
            self.0.entry(note.kind).or_insert_with(|| (RateLimit::new(now), 0));
        if limiter.take(now, WARNING_RATE, WARNING_BURST).is_err() {
            *left_out += 1;
            return false;
        }
        // Users' text goes only in fields, which the log quotes.
        let Note { queue, key, worker, detail: reason, .. } = note;
        let queue = Some(queue).filter(|queue| !queue.is_empty());
        match note.kind {
            Note::DAMAGED => tracing::error!(
                queue,
                key,
                damage = reason,
                "a stored payload cannot be read: stop the server and run `keylane data verify`"
            ),
            Note::HELD => {
                tracing::warn!(queue, key, worker, reason, "a key is held: see `keylane key show`")
            }
            Note::DEAD => tracing::warn!(
                queue,
                key,
                worker,
                reason,
                "an event went to the dead letters: see `keylane dead list`"
            ),
            _ => tracing::warn!(queue, key, worker, reason, "on_overflow has banned a key"),
        }
        true
    }

    pub fn log_left_out(&mut self) {
        for (kind, (_, left_out)) in self.0.iter_mut().filter(|(_, (_, count))| *count > 0) {
            let count = std::mem::take(left_out);
            tracing::warn!(kind, count, "more such lines were left out: see `keylane history`");
        }
    }
}
