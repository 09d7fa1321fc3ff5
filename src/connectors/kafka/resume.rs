//! Decides at which offset to resume a partition, and in which generation.
//!
//! The queue's positions, and not the group's offset, say what has been copied. The planner then
//! checks that Kafka's log is still the one that those positions came from, by reading the records
//! at known offsets again. If one differs, a new generation begins after the newest that is
//! unchanged. When in doubt, it resumes from the earlier offset.

use std::ops::Range;

use keylane::admin::Source;
use rdkafka::error::KafkaResult;
use tracing::warn;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    Error, Options, PartitionId,
    group::Commit,
    position::{Fingerprint, Generation, SourceNames, StoredPositions},
    probe::Probe,
    progress::Progress,
    settings::{Reset, Settings},
};

/// How to copy a partition from now on.
pub(super) struct Plan {
    pub names: SourceNames,
    pub generation: Generation,
    /// Reading resumes at `progress.next`.
    pub progress: Progress,
    /// Records up to these offsets need not be pushed.
    pub stored: Vec<StoredPositions>,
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
enum LogComparison {
    Same,
    /// Holds the offset up to which the log is known to be unchanged, if there is one.
    Changed(Option<i64>),
}

impl Planner<'_> {
    /// `own_progress` is this process's progress, if it was reading the partition before.
    pub fn plan(
        &self,
        commit: Option<&Commit>,
        own_progress: Option<&Progress>,
    ) -> Result<Plan, Error> {
        let Self { options, probe, id, sources, .. } = self;
        let range = probe.range(id)?;
        let names = SourceNames::new(&options.group(), &id.topic, id.number, &probe.cluster());
        let owner =
            xxh3_64_with_seed(names.this_cluster.as_bytes(), xxh3_64(options.queue.as_bytes()));
        let committed = commit.and_then(|commit| Progress::decode(&commit.metadata));
        let known = own_progress.cloned().into_iter().chain(committed).find(|it| it.owner == owner);
        // An offset that was committed by an operator, or by consumers that the source replaces.
        let external_offset =
            commit.map(|it| it.offset).filter(|it| known.is_none() && *it <= range.end);

        let changed_cluster = names.is_in_another_cluster(sources);
        let mut generations = names.stored(sources);
        let legacy = generations.remove(&Generation::LEGACY).filter(|_| !changed_cluster);
        let latest = generations.pop_last().map(|(_, stored)| stored);
        let stored = latest.as_ref().or(legacy.as_ref());

        let lost_from = known.as_ref().and_then(|known| known.lost_from(stored));
        // Progress from another generation says nothing about what the queue holds now.
        let current = known.as_ref().filter(|it| it.generation() == stored.map(|it| it.generation));
        let next = match (current, stored) {
            (Some(current), _) => {
                let next = lost_from.map_or(current.next, |lost| lost.min(current.next));
                stored.map_or(next, |stored| next.max(stored.next()))
            }
            (None, Some(stored)) => {
                // An offset beyond every legacy position was committed before the queue was
                // restored.
                let valid = |it: &i64| latest.is_some() || *it <= stored.highest() + 1;
                external_offset.filter(valid).unwrap_or_default().max(stored.next())
            }
            (None, None) => match lost_from.or(external_offset) {
                Some(next) => next,
                None if changed_cluster => range.start,
                None => self.first_offset(&range)?,
            },
        };

        let mut samples = current.map(|it| it.samples.clone()).unwrap_or_default();
        samples.extend(stored.iter().flat_map(|stored| &stored.fingerprints));
        samples.sort_unstable();
        samples.dedup();
        // Legacy positions have no checksums. But Kafka deletes commits along with their topic, so
        // a commit shows that the topic is still the same.
        let follows_legacy = legacy.as_ref().is_some_and(|legacy| legacy.highest() < range.end)
            && known
                .as_ref()
                .map_or(latest.is_none() && external_offset.is_some(), |it| it.follows_legacy);
        let log = match self.compare(&samples, &range, current.is_some())? {
            _ if latest.is_none() && legacy.is_some() && !follows_legacy => {
                LogComparison::Changed(None)
            }
            LogComparison::Same if next > range.end => {
                LogComparison::Changed(samples.last().map(|it| it.offset + 1))
            }
            log => log,
        };

        let next = match log {
            LogComparison::Same => {
                if lost_from.is_some() {
                    warn!("the queue has lost records of {id}: reading again from offset {next}");
                }
                let passed = commit.filter(|_| lost_from.is_none()).map_or(next, |it| it.offset);
                self.check_retention(next.max(passed), range.start)?;
                next.max(range.start)
            }
            LogComparison::Changed(same_until) => {
                let fallback = external_offset.filter(|_| latest.is_some()).unwrap_or_default();
                let next = same_until.map_or(fallback, |until| until.min(next)).max(range.start);
                warn!(
                    "{id} no longer has the records that were copied from it. It was truncated or \
                     made again: reading from offset {next}"
                );
                next
            }
        };

        let (is_same, key_from) = (matches!(log, LogComparison::Same), options.key_from.checksum());
        let generation = match stored.map(|stored| stored.generation) {
            Some(old) if is_same && latest.is_some() && old.key_from == key_from => old,
            old => {
                let number = old.map_or(0, |old| old.number).saturating_add(1);
                Generation { number, start: next, key_from }
            }
        };
        samples.retain(|sample| (range.start..next).contains(&sample.offset));
        if let LogComparison::Changed(None) = log {
            samples.clear();
        }
        // The reader must find the last sample again, so drop it if compaction has removed it.
        if samples.last().is_some_and(|last| last.offset + 1 == next)
            && probe.read(id, next - 1)?.is_none()
        {
            samples.pop();
        }
        if samples.is_empty() {
            samples.extend(self.record_before(next, range.start)?);
        }
        let first_offset = known.map(|it| it.first_offset).or(stored.map(|it| it.generation.start));
        let progress = Progress {
            owner,
            first_offset: first_offset.unwrap_or(next).min(next),
            next,
            confirmed: stored.map(|stored| (stored.generation, stored.offsets.clone())),
            samples,
            follows_legacy: follows_legacy && is_same,
        };
        let legacy = legacy.filter(|_| progress.follows_legacy);
        let stored = latest.filter(|it| it.generation == generation).into_iter().chain(legacy);
        Ok(Plan { names, generation, progress, stored: stored.collect() })
    }

    /// Reads the sampled records again, newest first, and compares them with the samples.
    ///
    /// `has_commit` means that the group's offsets show no deletion of the topic since the samples
    /// were taken. Only then can compaction explain a missing record.
    fn compare(
        &self,
        samples: &[Fingerprint],
        range: &Range<i64>,
        has_commit: bool,
    ) -> KafkaResult<LogComparison> {
        let (mut changed, mut same_until, mut is_compacted) = (false, None, None);
        for sample in samples.iter().rev().take_while(|sample| sample.offset >= range.start) {
            let in_range = sample.offset < range.end;
            match in_range.then(|| self.probe.read(self.id, sample.offset)).transpose()? {
                // One of many samples can match by chance, so after a change two must match.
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
        Ok(if changed { LogComparison::Changed(same_until) } else { LogComparison::Same })
    }

    /// A sample that identifies the log until a record has been copied. It tries two offsets,
    /// because a transaction's last offset holds a marker and no record.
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
