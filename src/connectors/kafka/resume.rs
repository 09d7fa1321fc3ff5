//! Where to go on reading a partition, and under which generation.
//!
//! First, what does the queue hold? Its own positions decide, not the group's offset. Second, is
//! Kafka's log still the one that those positions came from? The records at known offsets are read
//! again and compared. If one differs, a new generation begins after the newest that does not.
//! Every doubt is settled in favour of reading more.

use std::ops::Range;

use keylane::admin::Source;
use rdkafka::error::KafkaResult;
use tracing::warn;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    Error, Options, PartitionId,
    group::Commit,
    position::{Fingerprint, Generation, Names, Stored},
    probe::Probe,
    progress::Progress,
    settings::{Reset, Settings},
};

/// How to copy a partition from now on.
pub(super) struct Plan {
    pub names: Names,
    pub generation: Generation,
    /// Reading goes on at its `next`.
    pub progress: Progress,
    /// Records up to these offsets need not be pushed.
    pub stored: Vec<Stored>,
}

pub(super) struct Planner<'a> {
    pub options: &'a Options,
    pub settings: &'a Settings,
    pub probe: &'a Probe,
    pub id: &'a PartitionId,
    /// The queue's sources of this topic.
    pub sources: &'a [Source],
}

/// How Kafka's log compares with what was copied from it.
enum Log {
    Same,
    /// With the offset up to which it is known to be the same, if any.
    Changed(Option<i64>),
}

impl Planner<'_> {
    /// `own` is this copy's progress, if it has been reading the partition.
    pub fn plan(&self, commit: Option<&Commit>, own: Option<&Progress>) -> Result<Plan, Error> {
        let Self { options, probe, id, sources, .. } = self;
        let range = probe.range(id)?;
        let names = Names::new(&options.group, &id.topic, id.number, &probe.cluster());
        let owner =
            xxh3_64_with_seed(names.this_cluster.as_bytes(), xxh3_64(options.queue.as_bytes()));
        let committed = commit.and_then(|commit| Progress::decode(&commit.metadata));
        let known = own.cloned().into_iter().chain(committed).find(|it| it.owner == owner);
        // Set by an operator, or by the consumers that the source takes over from.
        let foreign = commit.map(|it| it.offset).filter(|it| known.is_none() && *it <= range.end);

        let moved = names.is_in_another_cluster(sources);
        let mut generations = names.stored(sources);
        let plain = generations.remove(&Generation::PLAIN).filter(|_| !moved);
        let latest = generations.pop_last().map(|(_, stored)| stored);
        let stored = latest.as_ref().or(plain.as_ref());

        let lost_from = known.as_ref().and_then(|known| known.lost_from(stored));
        // Progress in another generation than the queue's says nothing of what the queue holds.
        let current = known.as_ref().filter(|it| it.generation() == stored.map(|it| it.generation));
        let next = match (current, stored) {
            (Some(current), _) => {
                let next = lost_from.map_or(current.next, |lost| lost.min(current.next));
                stored.map_or(next, |stored| next.max(stored.next()))
            }
            (None, Some(stored)) => {
                // An offset that is past every plain position was committed before a restore.
                let valid = |it: &i64| latest.is_some() || *it <= stored.highest() + 1;
                foreign.filter(valid).unwrap_or_default().max(stored.next())
            }
            (None, None) => match lost_from.or(foreign) {
                Some(next) => next,
                None if moved => range.start,
                None => self.first_offset(&range)?,
            },
        };

        let mut samples = current.map(|it| it.samples.clone()).unwrap_or_default();
        samples.extend(stored.iter().flat_map(|stored| &stored.fingerprints));
        samples.sort_unstable();
        samples.dedup();
        // Plain positions have no checksums. But Kafka deletes a topic's commits with the topic.
        let follows_plain = plain.as_ref().is_some_and(|plain| plain.highest() < range.end)
            && known.as_ref().map_or(latest.is_none() && foreign.is_some(), |it| it.follows_plain);
        let log = match self.compare(&samples, &range, current.is_some())? {
            _ if latest.is_none() && plain.is_some() && !follows_plain => Log::Changed(None),
            Log::Same if next > range.end => Log::Changed(samples.last().map(|it| it.offset + 1)),
            log => log,
        };

        let next = match log {
            Log::Same => {
                if lost_from.is_some() {
                    warn!("the queue has lost records of {id}: reading again from offset {next}");
                }
                let passed = commit.filter(|_| lost_from.is_none()).map_or(next, |it| it.offset);
                self.check_retention(next.max(passed), range.start)?;
                next.max(range.start)
            }
            Log::Changed(same_until) => {
                let fallback = foreign.filter(|_| latest.is_some()).unwrap_or_default();
                let next = same_until.map_or(fallback, |until| until.min(next)).max(range.start);
                warn!(
                    "{id} no longer has the records that were copied from it. It was truncated or \
                     made again: reading from offset {next}"
                );
                next
            }
        };

        let (is_same, key_from) = (matches!(log, Log::Same), options.mapping.key.checksum());
        let generation = match stored.map(|stored| stored.generation) {
            Some(old) if is_same && latest.is_some() && old.key_from == key_from => old,
            old => {
                let number = old.map_or(0, |old| old.number).saturating_add(1);
                Generation { number, start: next, key_from }
            }
        };
        samples.retain(|sample| (range.start..next).contains(&sample.offset));
        if let Log::Changed(None) = log {
            samples.clear();
        }
        // The reader will expect this one, so it must not have been compacted away.
        if samples.last().is_some_and(|last| last.offset + 1 == next)
            && probe.read(id, next - 1)?.is_none()
        {
            samples.pop();
        }
        if samples.is_empty() {
            samples.extend(self.record_before(next, range.start)?);
        }
        let origin = known.map(|it| it.origin).or(stored.map(|it| it.generation.start));
        let progress = Progress {
            owner,
            origin: origin.unwrap_or(next).min(next),
            next,
            confirmed: stored.map(|stored| (stored.generation, stored.offsets.clone())),
            samples,
            follows_plain: follows_plain && is_same,
        };
        let plain = plain.filter(|_| progress.follows_plain);
        let stored = latest.filter(|it| it.generation == generation).into_iter().chain(plain);
        Ok(Plan { names, generation, progress, stored: stored.collect() })
    }

    /// Reads the samples again, newest first.
    ///
    /// `has_commit` says that the topic has not been deleted since they were taken, as far as the
    /// group's offsets show. Then compaction can explain a record that is missing.
    fn compare(
        &self,
        samples: &[Fingerprint],
        range: &Range<i64>,
        has_commit: bool,
    ) -> KafkaResult<Log> {
        let (mut changed, mut same_until, mut is_compacted) = (false, None, None);
        for sample in samples.iter().rev().take_while(|sample| sample.offset >= range.start) {
            let in_range = sample.offset < range.end;
            match in_range.then(|| self.probe.read(self.id, sample.offset)).transpose()? {
                // Among many samples one may match by chance, so after a change it takes two.
                Some(Some(found)) if found == *sample && changed && same_until.is_none() => {
                    same_until = Some(sample.offset + 1);
                }
                Some(Some(found)) if found == *sample => break,
                Some(None) if changed => {}
                Some(None) => {
                    let ask = || has_commit && self.probe.is_compacted(&self.id.topic);
                    changed = !*is_compacted.get_or_insert_with(ask);
                }
                _ => (changed, same_until) = (true, None),
            }
        }
        Ok(if changed { Log::Changed(same_until) } else { Log::Same })
    }

    /// A record by which to know the log until one has been copied. The last offset of a
    /// transaction holds none, so it tries two.
    fn record_before(&self, next: i64, first: i64) -> KafkaResult<Option<Fingerprint>> {
        let offsets = (first..next).rev().take(2);
        offsets.filter_map(|offset| self.probe.read(self.id, offset).transpose()).next().transpose()
    }

    fn first_offset(&self, range: &Range<i64>) -> Result<i64, Error> {
        match self.settings.reset {
            Reset::Earliest => Ok(range.start),
            Reset::Latest => Ok(range.end),
            Reset::Error => Err(Error::Offset(format!(
                "the group has no offset for {}: set one, or change auto.offset.reset",
                self.id
            ))),
        }
    }

    fn check_retention(&self, next: i64, first: i64) -> Result<(), Error> {
        if next >= first {
            return Ok(());
        }
        let (id, last) = (self.id, first - 1);
        let message =
            format!("Kafka deleted offsets {next} to {last} of {id} before they were copied");
        if self.settings.reset == Reset::Error {
            return Err(Error::Offset(format!("{message}: change auto.offset.reset to go on")));
        }
        warn!("{message}: going on with the oldest record");
        Ok(())
    }
}
