//! One partition that is being copied: the records that have been read and are not yet durable, and
//! what is done when one is refused.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use keylane::{ErrorKind, admin::Source, proto as pb};

use super::{
    Error, Options,
    group::Commit,
    monitor::Counters,
    position::{Fingerprint, Generation},
    progress::Progress,
    record::Record,
    resume::Plan,
};

/// The wait after a refusal. A ban may be lifted before its time, so none is longer.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Trouble that goes on is logged this often.
pub(super) const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Partition {
    pub paused: bool,
    /// Since when its records have been due, or when they will be.
    pub retry_at: Instant,
    plan: Plan,
    /// Its name among the queue's sources.
    source: String,
    /// The last record of the plan, until the reader has met it again.
    expected: Option<Fingerprint>,
    /// The offset after the last record that was read.
    read_until: i64,
    /// The offset of the last commit that it gave out.
    committed: Option<i64>,
    records: VecDeque<Record>,
    warned_at: Option<Instant>,
}

impl Partition {
    pub fn new(plan: Plan) -> Self {
        let Progress { next, samples, .. } = &plan.progress;
        Self {
            paused: false,
            retry_at: Instant::now(),
            source: plan.names.of(plan.generation),
            expected: samples.last().copied().filter(|last| last.offset + 1 == *next),
            read_until: *next,
            committed: None,
            records: VecDeque::new(),
            warned_at: None,
            plan,
        }
    }

    /// Where the reader starts. By reading the last record again it shows that the log is still the
    /// one that was planned for, and learns the leader epoch by which it will notice a truncation.
    pub fn first_offset(&self) -> i64 {
        self.expected.map_or(self.read_until, |expected| expected.offset)
    }

    pub fn into_progress(self) -> Progress {
        self.plan.progress
    }

    /// Whether the queue has lost records that it confirmed.
    pub fn is_ahead_of(&self, sources: &[Source]) -> bool {
        let stored = self.plan.names.stored(sources);
        self.plan.progress.lost_from(stored.values().next_back()).is_some()
    }

    /// Takes the next record. False if it shows that the log has changed.
    pub fn add(&mut self, mut record: Record, counters: &Counters) -> bool {
        let offset = record.fingerprint.offset;
        if let Some(expected) = self.expected.take() {
            if offset <= expected.offset {
                return record.fingerprint == expected;
            }
            // It may have been compacted away. The next plan finds out, and does not expect it.
            return false;
        }
        if offset < self.read_until {
            return false;
        }
        self.read_until = offset + 1;
        if self.is_in_queue(&record) {
            record.is_stored = true;
            counters.count(true, false);
        }
        if self.records.is_empty() {
            self.retry_at = Instant::now();
        }
        self.records.push_back(record);
        true
    }

    fn is_in_queue(&self, record: &Record) -> bool {
        let offset = record.fingerprint.offset;
        self.plan.stored.iter().filter(|stored| offset <= stored.highest()).any(|stored| {
            let position = match stored.generation {
                Generation::PLAIN => (self.plan.names.plain.as_str(), offset.cast_unsigned()),
                _ => (self.source.as_str(), record.fingerprint.position()),
            };
            offset < stored.next_on(record.shard(position, stored.shards))
        })
    }

    pub fn has_records(&self) -> bool {
        !self.records.is_empty()
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.has_records() && self.retry_at <= now
    }

    /// What to push next, in order: all that is not stored, up to a record that Keylane cannot hold.
    pub fn events(&self) -> impl Iterator<Item = pb::Event> {
        let unstored = self.records.iter().filter(|record| !record.is_stored);
        let fitting = unstored.take_while(|record| record.oversize().is_none());
        fitting.map(|record| record.to_event(&self.source, &self.plan.names.plain))
    }

    /// Takes the results of the first of [`events`](Self::events).
    pub fn settle(
        &mut self,
        results: impl Iterator<Item = Result<bool, keylane::Error>>,
        shards: u32,
        options: &Options,
        counters: &Counters,
    ) -> Result<(), Error> {
        let (progress, mut failure) = (&mut self.plan.progress, None);
        for (record, result) in self.records.iter_mut().filter(|it| !it.is_stored).zip(results) {
            match result {
                Ok(duplicate) => {
                    record.is_stored = true;
                    counters.count(duplicate, record.is_dead());
                    let shard = record.shard((&self.source, record.fingerprint.position()), shards);
                    progress.confirm(self.plan.generation, shard, record.fingerprint.offset);
                }
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        let durable = self.records.iter().take_while(|record| record.is_stored).count();
        progress.advance(self.records.drain(..durable).map(|record| record.fingerprint));
        match (failure, self.records.front().and_then(Record::oversize)) {
            (Some(error), _) => self.refused(error, options)?,
            (None, Some(reason)) => {
                let remedy = "to go on without its content, use --on-oversize skip";
                self.wait(LONGEST_WAIT, &format!("{reason}: {remedy}"));
            }
            (None, None) => {}
        }
        Ok(())
    }

    /// Decides what becomes of the first record, which failed with `error`.
    fn refused(&mut self, error: keylane::Error, options: &Options) -> Result<(), Error> {
        let Some(first) = self.records.front_mut() else { return Ok(()) };
        let wait = error.retry_after().unwrap_or(LONGEST_WAIT);
        match error.kind() {
            ErrorKind::KeyFull | ErrorKind::KeyBanned if options.dead_letter_refused => {
                // All at once: one by one, each would cost a round.
                let key = first.key().to_owned();
                let of_key = self.records.iter_mut().filter(|record| record.key() == key);
                of_key.for_each(|record| record.condemn(&error));
            }
            // It does not fit the queue's present limits.
            ErrorKind::Invalid if options.skip_oversize && !first.is_bare() => first.strip(&error),
            ErrorKind::Invalid | ErrorKind::KeyBanned | ErrorKind::BehindRefused => {
                self.wait(wait, &error.to_string());
            }
            _ if error.is_retryable() => self.wait(wait, &error.to_string()),
            _ => return Err(error.into()),
        }
        Ok(())
    }

    fn wait(&mut self, wait: Duration, reason: &str) {
        let now = Instant::now();
        self.retry_at = now + wait.clamp(SHORTEST_WAIT, LONGEST_WAIT);
        if let Some(first) = self.records.front()
            && self.warned_at.is_none_or(|at| now - at >= WARNING_INTERVAL)
        {
            self.warned_at = Some(now);
            let (name, offset, key) =
                (&self.plan.names.plain, first.fingerprint.offset, first.key());
            tracing::warn!("{name:?} is paused at offset {offset}, of the key {key:?}: {reason}");
        }
    }

    /// What to commit, if that has changed. `position` is the reader's, which is also past the
    /// offsets that hold no record.
    pub fn next_commit(&mut self, position: Option<i64>) -> Option<Commit> {
        let first_unstored = self.records.front().map(|record| record.fingerprint.offset);
        let position = position.filter(|_| self.expected.is_none());
        let offset = first_unstored.or(position).unwrap_or_default().max(self.plan.progress.next);
        let is_new = self.committed.replace(offset) != Some(offset);
        is_new.then(|| Commit { offset, metadata: self.plan.progress.encode() })
    }
}
