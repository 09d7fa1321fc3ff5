//! Verifies one shard. It reads every file, rebuilds the ledger from the intact data, and works out
//! what the damaged data held.

use std::{collections::BTreeMap, sync::Arc};

use keylane_core::ledger::{
    BatchBuilder, Code, Epoch, EventId, EventRef, Header, Key, Ledger, Order, QueueId, Record,
    Unreadable,
};
use keylane_storage::{
    Batch, Damage, Disk, Error, LiveSet, LiveSetBuilder, LogId, OfflineReader, Payload, Result,
    ScanItem,
};
use serde::Serialize;

/// One damaged place in a file, and what was lost there.
#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub file: String,
    pub offset: u64,
    pub what: String,
    /// Whether a server fixes this by itself when it starts.
    pub harmless: bool,
    /// Whether the checkpoint is lost, and with it everything that is no longer in the log.
    pub lost_checkpoint: bool,
    /// How many log entries are lost. Their pushes, acks and other changes are unknown.
    pub lost_entries: u64,
    /// The unfinished events, timers, dead letters and events of the outbox whose payloads are lost.
    pub keys: Vec<AffectedKey>,
}

#[derive(Debug, Serialize)]
pub struct AffectedKey {
    pub queue: String,
    pub key: String,
    pub ids: Vec<u64>,
}

/// An event whose body is gone.
pub(super) struct LostEvent {
    pub queue: QueueId,
    pub key: String,
    pub id: EventId,
    pub place: Place,
}

/// Where an event is kept.
pub(super) enum Place {
    Lane(EventRef),
    /// With the timer's name.
    Timer(String),
    /// With the name of the queue that it is for.
    Outbox(String),
    /// On its way to a new shard.
    Parcel,
    Dead,
}

pub struct Verification {
    pub findings: Vec<Finding>,
    pub(super) files: OfflineReader,
    pub(super) ledger: Ledger,
    pub(super) last: LogId,
    pub(super) lost_events: Vec<LostEvent>,
    /// A number above every event id in the files.
    pub(super) id_bound: u64,
}

impl Verification {
    /// Verifies the shard on `disk`. Returns `None` if the shard has never held anything.
    pub fn run(disk: Arc<dyn Disk>) -> Result<Option<Self>> {
        let Some(files) = OfflineReader::open(disk.clone())? else { return Ok(None) };
        let mut findings: Vec<_> =
            files.repairable.iter().map(|it| Finding { harmless: true, ..it.into() }).collect();
        findings.extend(files.lost_vote.as_ref().map(Finding::from));
        let mut last = files.checkpoint().map(|it| it.last).unwrap_or_default();
        let mut replay = Replay { ledger: Ledger::new(0), next: 0, last_queue_before_gap: None };
        let mut lost_checkpoint = None;
        match files.read_checkpoint()? {
            Ok(None) => {}
            Ok(Some(mut state)) => {
                let ledger = Ledger::read(&mut state, 0).map_err(|it| Error::io(disk.path(""), it));
                (replay.ledger, replay.next) = (ledger?, last.index + 1);
                findings.extend(files.check_live_ids()?.as_ref().map(Finding::from));
            }
            Err(damage) => {
                lost_checkpoint = Some(findings.len());
                findings.push(Finding::from(&damage));
            }
        }

        let (mut sound, mut id_bound, mut first_ids) = (LiveSetBuilder::default(), 0, Vec::new());
        files.walk(&mut |found| {
            match found {
                ScanItem::Bodies(bodies) => {
                    bodies.iter().for_each(|(id, _)| _ = sound.insert(*id));
                    id_bound = bodies.last().map_or(id_bound, |(id, _)| id.saturating_add(1));
                }
                ScanItem::Damage(damage, first_id) => {
                    first_ids.push((first_id, findings.len()));
                    findings.push(Finding::from(&damage));
                }
                ScanItem::Lost(entries) => {
                    let needed = entries.end.saturating_sub(entries.start.max(replay.next));
                    findings.last_mut().expect("damage comes before its loss").lost_entries +=
                        needed;
                }
                ScanItem::Entry(entry) if entry.id.index >= replay.next => {
                    last = if entry.id.index > last.index { entry.id } else { last };
                    replay.apply(entry.id.index, &entry.payload).map_err(|cause| {
                        Error::Refused(format!(
                            "entry {} of {}: {cause}",
                            entry.id.index,
                            disk.path("")
                        ))
                    })?;
                }
                ScanItem::Entry(_) => {}
            }
            Ok(())
        })?;
        if let Some(finding) = lost_checkpoint {
            // The checkpoint is not needed if the log is complete from its first entry.
            findings[finding].lost_checkpoint =
                replay.last_queue_before_gap.is_some() || replay.next <= last.index;
        }

        let lost_events = lost_events(&replay.ledger, &sound.finish());
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        for LostEvent { queue, key, id, .. } in &lost_events {
            let body = replay.ledger.body_of(*id);
            let before = &first_ids[..first_ids.partition_point(|(first, _)| *first <= body.0)];
            let id = replay.ledger.queue(*queue).map_or(id.0, |it| it.external_id(*id));
            by_key.entry((before.last().map(|it| it.1), *queue, key)).or_default().push(id);
        }
        let unexplained = findings.len();
        for ((finding, queue, key), ids) in by_key {
            if finding.is_none() && findings.len() == unexplained {
                let what = "some events are in no file".into();
                findings.push(Finding { file: disk.path(""), what, ..Finding::default() });
            }
            let queue =
                replay.ledger.queue(queue).map(|it| it.name().to_owned()).unwrap_or_default();
            findings[finding.unwrap_or(unexplained)].keys.push(AffectedKey {
                queue,
                key: key.clone(),
                ids,
            });
        }
        Ok(Some(Self { findings, files, ledger: replay.ledger, last, lost_events, id_bound }))
    }

    /// The pool's shards, and whether each belongs to a single server. Only shard 0 knows these.
    pub fn pool(&self) -> Vec<(u32, bool)> {
        let plan = self.ledger.catalog().pool.plan.iter();
        plan.map(|(shard, nodes)| (*shard, nodes.is_empty())).collect()
    }

    pub fn needs_repair(&self) -> bool {
        self.findings.iter().any(|finding| !finding.harmless)
    }

    /// The number of unfinished events and dead letters that are intact.
    pub fn sound_events(&self) -> u64 {
        self.ledger.queues().map(|it| it.stored_events()).sum::<u64>()
            - self.lost_events.len() as u64
    }
}

impl From<&Damage> for Finding {
    fn from(damage: &Damage) -> Self {
        let Damage { file, offset, what } = damage.clone();
        Self { file, offset, what, ..Self::default() }
    }
}

fn lost_events(ledger: &Ledger, sound: &LiveSet) -> Vec<LostEvent> {
    let mut lost_events = Vec::new();
    for queue in ledger.queues() {
        let mut check = |key: &str, id: EventId, place: &dyn Fn() -> Place| {
            if !sound.contains(ledger.body_of(id).0) {
                lost_events.push(LostEvent {
                    queue: queue.id(),
                    key: key.into(),
                    id,
                    place: place(),
                });
            }
        };
        for (_, lane) in queue.lanes().iter() {
            let key = lane.key().as_str();
            lane.events(Order::Fifo)
                .for_each(|(event_ref, _)| check(key, event_ref.id, &|| Place::Lane(event_ref)));
        }
        queue.dead().iter().for_each(|(id, letter)| check(&letter.key, id, &|| Place::Dead));
        for (_, timer) in queue.timers().by_due(Default::default()) {
            check(timer.key(), timer.slot.id(), &|| Place::Timer(timer.name().to_owned()));
        }
        for moved in queue.split().iter().flat_map(|it| it.parcels()).flat_map(|it| &it.keys) {
            moved.slots().for_each(|slot| check(&moved.key, slot.id(), &|| Place::Parcel));
        }
        for (target, backlog) in queue.outbox().targets() {
            backlog
                .iter()
                .for_each(|it| check(&it.key, it.id(), &|| Place::Outbox(target.to_string())));
        }
    }
    lost_events
}

impl LostEvent {
    pub fn lane(&self) -> Key<'_> {
        Key::of(&self.key, self.id)
    }
}

/// Applies log entries to a ledger as recovery does, but continues past gaps in the log.
struct Replay {
    ledger: Ledger,
    next: u64,
    /// The highest queue id at the first gap. Ids are assigned in sequence, so after a gap a higher
    /// id could refer to the wrong queue.
    last_queue_before_gap: Option<QueueId>,
}

impl Replay {
    fn apply(&mut self, index: u64, payload: &Payload) -> Result<(), Unreadable> {
        if index > std::mem::replace(&mut self.next, index + 1) {
            let highest = self.ledger.queues().map(|queue| queue.id()).max();
            self.last_queue_before_gap.get_or_insert(highest.unwrap_or(QueueId(0)));
        }
        match (payload, self.last_queue_before_gap) {
            (Payload::Batch(batch), None) => self.ledger.apply_batch(batch),
            (Payload::Batch(batch), Some(last_known_queue)) => {
                self.apply_after_gap(batch, last_known_queue)
            }
            _ => Ok(()),
        }
    }

    /// Applies a batch that follows a gap. In doubt it keeps events, so some may be delivered
    /// again.
    fn apply_after_gap(
        &mut self,
        batch: &Batch,
        last_known_queue: QueueId,
    ) -> Result<(), Unreadable> {
        let Ok((header, records)) = postcard::take_from_bytes::<Header>(&batch.records) else {
            return self.ledger.apply_batch(batch);
        };
        // The ledger ignores a batch that does not follow the previous one, so make it an epoch's
        // first.
        let mut first = BatchBuilder::new(Epoch::default(), 1, EventId(batch.first_id));
        first.add_encoded(records, Default::default());
        let batch = Batch { bodies: batch.bodies.clone(), ..first.finish(header.time) };
        let (_, Some(mut records)) = self.ledger.begin(&batch)? else { return Ok(()) };
        while let Some((mut record, first_id)) = records.read()? {
            let mut apply = |record| self.ledger.apply(record, first_id, &mut Vec::new()).answer;
            match record {
                Record::Queue(queue, _) | Record::Lane(queue, ..) | Record::Emit(queue, ..)
                    if queue > last_known_queue => {}
                Record::Push(ref push) | Record::TimedPush(_, ref push) => {
                    // This is refused unless the queue's creation was lost in the gap.
                    let _ = apply(Record::Create { name: push.queue, settings: Vec::new() });
                    let answer = apply(record.clone());
                    // The producer's previous batch was lost in the gap.
                    if answer.is_err_and(|refusal| refusal.code == Code::OutOfSequence) {
                        if let Record::Push(push) | Record::TimedPush(_, push) = &mut record {
                            push.number = None;
                        }
                        let _ = apply(record);
                    }
                }
                Record::Transfer(_, ref timers, ref push) => {
                    let _ = apply(Record::Create { name: push.queue, settings: Vec::new() });
                    // The sender's previous transfer was lost in the gap.
                    if apply(record.clone()).is_err_and(|it| it.code == Code::OutOfSequence) {
                        let _ = apply(Record::TimedPush(timers.clone(), push.clone()));
                    }
                }
                record => drop(apply(record)),
            }
        }
        Ok(())
    }
}
