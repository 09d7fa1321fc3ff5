//! One partition that is being copied. It holds the records that were read but are not yet stored,
//! and decides what happens when Keylane refuses one.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use keylane::{ErrorKind, admin::Source, proto as pb};

use super::{
    Error, Options, Report,
    group::Commit,
    options::{OnOversize, OnRefused},
    position::{Fingerprint, Generation},
    progress::Progress,
    record::Record,
    resume::Plan,
};

/// Bounds on the delay after a refusal. The maximum is short because a ban can be lifted early.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
pub(super) const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
/// How often a lasting problem is logged.
pub(super) const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Partition {
    pub paused: bool,
    /// The earliest time at which its records may be pushed.
    pub retry_at: Instant,
    plan: Plan,
    /// The source name under which the queue stores its positions.
    source: String,
    /// The last record that was copied. It is cleared once the reader has read that record again.
    expected: Option<Fingerprint>,
    /// The offset after the last record that was read.
    read_until: i64,
    /// The offset that [`next_commit`](Self::next_commit) last returned.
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

    /// The offset at which the reader starts. It reads the last copied record again, which proves
    /// that the log is unchanged, and gives librdkafka the leader epoch that it needs to detect
    /// truncation.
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

    /// Adds the next record. Returns false if the record shows that Kafka's log has changed.
    pub fn add(&mut self, mut record: Record, report: &mut Report) -> bool {
        let offset = record.fingerprint.offset;
        if let Some(expected) = self.expected.take() {
            // If it differs, compaction may have removed the expected one. The next plan checks that.
            return record.fingerprint == expected;
        }
        if offset < self.read_until {
            return false;
        }
        self.read_until = offset + 1;
        if self.is_in_queue(&record) {
            record.is_stored = true;
            report.count(true, false);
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
                Generation::LEGACY => (self.plan.names.legacy.as_str(), offset.cast_unsigned()),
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

    /// The unstored records as events, in order, up to the first that is too large for Keylane.
    pub fn events(&self) -> impl Iterator<Item = pb::Event> {
        let unstored = self.records.iter().filter(|record| !record.is_stored);
        let fitting = unstored.take_while(|record| record.oversize().is_none());
        fitting.map(|record| record.to_event(&self.source, &self.plan.names.legacy))
    }

    /// Applies the results of a push, which held a prefix of [`events`](Self::events).
    pub fn apply_results(
        &mut self,
        results: impl Iterator<Item = Result<bool, keylane::Error>>,
        shards: u32,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        let (progress, mut failure) = (&mut self.plan.progress, None);
        for (record, result) in self.records.iter_mut().filter(|it| !it.is_stored).zip(results) {
            match result {
                Ok(duplicate) => {
                    record.is_stored = true;
                    report.count(duplicate, record.is_dead());
                    let shard = record.shard((&self.source, record.fingerprint.position()), shards);
                    progress.confirm(self.plan.generation, shard, record.fingerprint.offset);
                }
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        let durable = self.records.iter().take_while(|record| record.is_stored).count();
        progress.advance(self.records.drain(..durable).map(|record| record.fingerprint));
        match (failure, self.records.front().and_then(Record::oversize)) {
            (Some(error), _) => self.handle_refusal(error, options)?,
            (None, Some(reason)) => {
                let remedy = "to go on without its content, use --on-oversize skip";
                self.retry_after(MAX_RETRY_DELAY, &format!("{reason}: {remedy}"));
            }
            (None, None) => {}
        }
        Ok(())
    }

    /// Decides what happens to the first record, which failed with `error`.
    fn handle_refusal(&mut self, error: keylane::Error, options: &Options) -> Result<(), Error> {
        let Some(first) = self.records.front_mut() else { return Ok(()) };
        let wait = error.retry_after().unwrap_or(MAX_RETRY_DELAY);
        match error.kind() {
            ErrorKind::KeyFull | ErrorKind::KeyBanned
                if options.on_refused == OnRefused::DeadLetter =>
            {
                // Handle all of the key's records now. One by one, each would cost a round.
                let key = first.key().to_owned();
                let of_key = self.records.iter_mut().filter(|record| record.key() == key);
                of_key.for_each(|record| record.dead_letter(&error));
            }
            // The record exceeds the queue's current limits.
            ErrorKind::Invalid
                if options.on_oversize == OnOversize::Skip && !first.is_stripped() =>
            {
                first.strip(&error)
            }
            ErrorKind::Invalid | ErrorKind::KeyBanned | ErrorKind::BehindRefused => {
                self.retry_after(wait, &error.to_string());
            }
            _ if error.is_retryable() => self.retry_after(wait, &error.to_string()),
            _ => return Err(error.into()),
        }
        Ok(())
    }

    fn retry_after(&mut self, wait: Duration, reason: &str) {
        let now = Instant::now();
        self.retry_at = now + wait.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        if let Some(first) = self.records.front()
            && self.warned_at.is_none_or(|at| now - at >= WARNING_INTERVAL)
        {
            self.warned_at = Some(now);
            let (name, offset, key) =
                (&self.plan.names.legacy, first.fingerprint.offset, first.key());
            tracing::warn!("{name:?} is paused at offset {offset}, of the key {key:?}: {reason}");
        }
    }

    /// The offset to commit, if it has changed. `position` is the reader's position, which also
    /// passes offsets that hold no record, such as transaction markers.
    pub fn next_commit(&mut self, position: Option<i64>) -> Option<Commit> {
        let first_unstored = self.records.front().map(|record| record.fingerprint.offset);
        let position = position.filter(|_| self.expected.is_none());
        let offset = first_unstored.or(position).unwrap_or_default().max(self.plan.progress.next);
        let is_new = self.committed.replace(offset) != Some(offset);
        is_new.then(|| Commit { offset, metadata: self.plan.progress.encode() })
    }
}
