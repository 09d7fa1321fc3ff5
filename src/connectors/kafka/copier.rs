//! The source's main loop. Each round handles rebalances, reads records, pushes them, starts newly
//! assigned partitions and commits offsets.

use std::{
    collections::BTreeMap,
    fmt::Display,
    time::{Duration, Instant},
};

use keylane::{Client, ErrorKind, admin};
use keylane_core::limits::MIB;
use prost::Message as _;
use rdkafka::{Message, error::KafkaError};
use tokio::runtime::Handle;

use super::{
    Error, PartitionId, Source,
    group::Change,
    partition::{MAX_RETRY_DELAY, Partition, WARNING_INTERVAL},
    position::HIGHEST_OFFSET,
    probe::Probe,
    progress::Progress,
    reader::{Polled, Reader},
    record::Record,
    resume::Planner,
    settings::is_fatal,
    sink::{Pushed, Sink},
};

/// The most that one round reads. This also bounds what a paused partition keeps in memory.
const ROUND_RECORDS: usize = 10_000;
const ROUND_BYTES: usize = 4 * MIB;
/// The most that one push holds: a round plus earlier unstored records, within the request limit.
const PUSH_EVENTS: usize = 2 * ROUND_RECORDS;
const PUSH_BYTES: usize = 2 * ROUND_BYTES;
/// The longest wait for a record. A stop or a retry can be this late.
const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// The longest that one round spends on starting partitions. The running ones wait meanwhile.
const START_TIME: Duration = Duration::from_millis(500);
/// How often the queue's positions are checked, so that even an idle source notices a restore.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Copier<'a> {
    source: &'a Source,
    runtime: &'a Handle,
    reader: Reader,
    probe: Probe,
    sink: Sink,
    /// Every assigned partition is in exactly one of these two maps.
    waiting: BTreeMap<PartitionId, Waiting>,
    started: BTreeMap<PartitionId, Partition>,
    /// After a call to Keylane has failed, the earliest time for the next.
    retry_at: Instant,
    checked_at: Instant,
    committed_at: Instant,
    warned_at: Option<Instant>,
}

/// An assigned partition whose starting point has not been planned yet.
struct Waiting {
    /// Its progress, if this process was reading it before.
    progress: Option<Progress>,
    retry_at: Instant,
}

impl<'a> Copier<'a> {
    pub fn new(source: &'a Source, client: &Client, runtime: &'a Handle) -> Result<Self, Error> {
        let now = Instant::now();
        Ok(Self {
            source,
            runtime,
            reader: Reader::new(&source.settings)?,
            probe: Probe::new(&source.settings, runtime.clone())?,
            sink: Sink::new(client.clone(), source.options.queue.clone()),
            waiting: BTreeMap::new(),
            started: BTreeMap::new(),
            retry_at: now,
            checked_at: now,
            committed_at: now,
            warned_at: None,
        })
    }

    pub fn round(&mut self) -> Result<(), Error> {
        self.follow_group()?;
        self.read()?;
        if self.retry_at <= Instant::now() {
            match self.push().and_then(|()| self.start_waiting()) {
                Err(Error::Keylane(error)) if is_transient(&error) => {
                    self.retry_at = Instant::now() + MAX_RETRY_DELAY;
                    self.warn(format_args!("waiting for Keylane: {error}"));
                }
                other => other?,
            }
        }
        // Pause each partition until the records that were already read from it are stored.
        for (id, partition) in &mut self.started {
            if partition.paused != partition.has_records() {
                partition.paused = partition.has_records();
                self.reader.set_paused(id, partition.paused)?;
            }
        }
        self.source.report.lock().paused = self.started.values().filter(|it| it.paused).count();
        self.commit()
    }

    fn follow_group(&mut self) -> Result<(), Error> {
        self.probe.poll();
        for change in self.source.member.poll()? {
            let (Change::Assigned(id) | Change::Revoked(id)) = &change;
            self.restart(id)?;
            self.waiting.remove(id);
            if let Change::Assigned(id) = change {
                self.waiting.insert(id, Waiting { progress: None, retry_at: Instant::now() });
            }
        }
        Ok(())
    }

    /// Stops reading a partition until it has a new plan, and discards its unstored records.
    fn restart(&mut self, id: &PartitionId) -> Result<(), Error> {
        let Some(partition) = self.started.remove(id) else { return Ok(()) };
        self.source.member.store(id, None);
        let progress = Some(partition.into_progress());
        self.waiting.insert(id.clone(), Waiting { progress, retry_at: Instant::now() });
        Ok(self.reader.stop(id)?)
    }

    fn read(&mut self) -> Result<(), Error> {
        let Source { options, report, .. } = self.source;
        let (mut bytes, mut changed, now) = (0, Vec::new(), Instant::now());
        let busy = self.retry_at <= now && self.started.values().any(|it| it.is_due(now));
        let mut wait = if busy { Duration::ZERO } else { POLL_TIMEOUT };
        for _ in 0..ROUND_RECORDS {
            let message = match self.reader.poll(std::mem::take(&mut wait))? {
                Polled::Record(message) => message,
                Polled::Nothing => break,
                Polled::LogChanged => {
                    changed.extend(self.started.keys().cloned());
                    break;
                }
            };
            let id = PartitionId { topic: message.topic().into(), number: message.partition() };
            let Some(partition) = self.started.get_mut(&id) else { continue };
            if message.offset() > HIGHEST_OFFSET {
                return Err(Error::Offset(format!(
                    "{id} is past offset {HIGHEST_OFFSET}, the highest that the source can store: \
                     move to a new topic"
                )));
            }
            let record = Record::new(&message, options);
            bytes += record.bytes();
            if !partition.add(record, &mut report.lock()) {
                changed.push(id);
            }
            if bytes >= ROUND_BYTES || !changed.is_empty() {
                break;
            }
        }
        changed.iter().try_for_each(|id| self.restart(id))
    }

    /// Fetches the queue's positions, and restarts each partition whose records the queue has lost.
    fn check_queue(&mut self) -> Result<BTreeMap<String, Vec<admin::Source>>, Error> {
        let sources = self.runtime.block_on(self.sink.sources(&self.source.options))?;
        self.checked_at = Instant::now();
        let lost = self.started.iter().filter(|(id, it)| it.is_ahead_of(of_topic(&sources, id)));
        let lost: Vec<_> = lost.map(|(id, _)| id.clone()).collect();
        lost.iter().try_for_each(|id| self.restart(id))?;
        Ok(sources)
    }

    fn push(&mut self) -> Result<(), Error> {
        let (now, chained) = (Instant::now(), self.sink.is_chained());
        let has_events = |it: &Partition| it.is_due(now) && it.events().next().is_some();
        if now - self.checked_at >= CHECK_INTERVAL
            || (!chained && self.started.values().any(has_events))
        {
            self.check_queue()?;
        }
        let mut due: Vec<_> = self.started.values_mut().filter(|it| it.is_due(now)).collect();
        due.sort_by_key(|partition| partition.retry_at);
        let (mut events, mut counts, mut bytes) = (Vec::new(), Vec::new(), 0);
        for partition in &due {
            let before = events.len();
            for event in partition.events() {
                if events.len() >= PUSH_EVENTS || bytes >= PUSH_BYTES {
                    break;
                }
                bytes += event.encoded_len();
                events.push(event);
            }
            counts.push(events.len() - before);
        }
        let Pushed { results, shards } = match events.is_empty() {
            true => Pushed { results: Vec::new(), shards: 1 },
            false => self.runtime.block_on(self.sink.push(events, chained))?,
        };
        let (Source { options, report, .. }, mut results) = (self.source, results.into_iter());
        for (partition, count) in due.into_iter().zip(counts) {
            let results = results.by_ref().take(count);
            partition.apply_results(results, shards, options, &mut report.lock())?;
        }
        Ok(())
    }

    fn start_waiting(&mut self) -> Result<(), Error> {
        let (Source { options, settings, member, .. }, now) = (self.source, Instant::now());
        let due = self.waiting.iter().filter(|(_, waiting)| waiting.retry_at <= now);
        let due: Vec<_> = due.map(|(id, _)| id.clone()).collect();
        if due.is_empty() {
            return Ok(());
        }
        // Fetch the commits before the queue's positions, so that the positions are at least as
        // new.
        let commits = match member.committed(&due) {
            Ok(commits) => commits,
            Err(error) => return due.iter().try_for_each(|id| self.postpone(id, now, &error)),
        };
        let sources = self.check_queue()?;
        let until = Instant::now() + START_TIME;
        for id in due.iter().take_while(|_| Instant::now() < until) {
            let (started_at, sources) = (Instant::now(), of_topic(&sources, id));
            let planner = Planner { options, settings, probe: &self.probe, id, sources };
            let own = self.waiting.get(id).and_then(|waiting| waiting.progress.as_ref());
            match planner.plan(commits.get(id), own) {
                Ok(plan) => {
                    let partition = Partition::new(plan);
                    self.reader.start(id, partition.first_offset())?;
                    self.waiting.remove(id);
                    self.started.insert(id.clone(), partition);
                }
                Err(Error::Kafka(error)) => self.postpone(id, started_at, &error)?,
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }

    /// Schedules another try to start a partition. The longer this try took, the later the next is,
    /// so that the other partitions still get time.
    fn postpone(
        &mut self,
        id: &PartitionId,
        started_at: Instant,
        error: &KafkaError,
    ) -> Result<(), Error> {
        let code = error.rdkafka_error_code();
        if code.is_some_and(|code| is_fatal(&KafkaError::MessageConsumption(code))) {
            return Err(error.clone().into());
        }
        if let Some(waiting) = self.waiting.get_mut(id) {
            waiting.retry_at = Instant::now() + started_at.elapsed().max(MAX_RETRY_DELAY);
        }
        self.warn(format_args!("waiting for {id}: {error}"));
        Ok(())
    }

    fn commit(&mut self) -> Result<(), Error> {
        let Source { member, settings, .. } = self.source;
        let positions = self.reader.positions()?;
        for (id, partition) in &mut self.started {
            if let Some(commit) = partition.next_commit(positions.get(id).copied()) {
                member.store(id, Some(commit));
            }
        }
        if settings.commit_every.is_some_and(|interval| self.committed_at.elapsed() >= interval) {
            member.commit();
            self.committed_at = Instant::now();
        }
        Ok(())
    }

    fn warn(&mut self, message: impl Display) {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

fn of_topic<'a>(
    sources: &'a BTreeMap<String, Vec<admin::Source>>,
    id: &PartitionId,
) -> &'a [admin::Source] {
    sources.get(&id.topic).map_or(&[], Vec::as_slice)
}

/// Whether the source should wait and try again after this error.
fn is_transient(error: &keylane::Error) -> bool {
    error.is_retryable() || error.kind() == ErrorKind::OutOfSequence
}
