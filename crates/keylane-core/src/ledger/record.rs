//! The records of the log, and the encoding of a batch of them.
//!
//! A batch's records are a [`Header`] followed by any number of [`Record`]s, each in postcard's wire format. That
//! format is positional: add variants at the end of an enum, and never change one. A new variant also needs a new
//! [`VERSION`].

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Claims, Copied, Digest, EventId, EventRef, HolderChange, Key, LanePosition, Opening,
    PackingList, Parcel, Partition, QueueId, RetryState, Schedule, Setting, TenantSetting, Time,
    TransferHead, VERSION,
};
use crate::batch::{Batch, Bodies};
use crate::catalog::CatalogChange;

/// Identifies one uninterrupted period of leadership.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    pub term: u64,
    /// Counts the times that this replica has started to lead, which tells two epochs of one term apart. A leader
    /// starts a new epoch if one of its proposals is lost.
    pub restart: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub epoch: Epoch,
    /// 1 for the batch with the epoch's takeover, and one higher for each later batch. A batch depends on those
    /// before it, so the ledger ignores a batch that follows a gap.
    pub sequence: u64,
    pub time: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record<'a> {
    /// A new leader starts, with a fresh block of tokens.
    Takeover,
    /// The leader needs another block of tokens.
    Tokens,
    Push(#[serde(borrow)] Push<'a>),
    /// Version 1's `CreateQueue`, for a queue on shard 0.
    Create {
        name: &'a str,
        settings: Vec<(String, String)>,
    },
    Queue(QueueId, #[serde(borrow)] QueueChange<'a>),
    Lane(QueueId, #[serde(borrow)] Key<'a>, #[serde(borrow)] LaneChange<'a>),
    /// Version 1's `CreateQueue`, for a partition.
    CreatePartition {
        name: &'a str,
        settings: Vec<(String, String)>,
        partition: Partition,
    },
    Catalog(CatalogChange),
    /// Every member can read this version, and the records that follow may use it.
    Version(u32),
    /// Creates a queue. It lists every setting, so that its meaning does not depend on the defaults of a release.
    CreateQueue {
        name: &'a str,
        settings: Vec<Setting>,
        partition: Partition,
    },
    /// A push in which some events have timers. The timers are sorted by their events' positions.
    TimedPush(#[serde(borrow)] Vec<(u32, NewTimer<'a>)>, #[serde(borrow)] Push<'a>),
    /// A `TimedPush` from another partition's outbox.
    Transfer(TransferHead, #[serde(borrow)] Vec<(u32, NewTimer<'a>)>, #[serde(borrow)] Push<'a>),
    /// What an ack of this key has emitted. It is in the same batch as the ack, and so are the events' bodies.
    Emit(QueueId, &'a str, #[serde(borrow)] Vec<EmittedEvent<'a>>),
    /// Creates a new partition of a queue that grows.
    CreateChild {
        name: &'a str,
        partition: Partition,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EmittedEvent<'a> {
    pub queue: &'a str,
    pub key: &'a str,
    /// The length of its body.
    pub size: u32,
    #[serde(borrow)]
    pub options: Option<EmitOptions<'a>>,
}

/// The options of an emitted event. It has none if all of them are the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EmitOptions<'a> {
    pub dedup_id: &'a str,
    pub delay: Duration,
    #[serde(borrow)]
    pub timer: Option<NewTimer<'a>>,
}

/// See `Timer` in `producer.proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewTimer<'a> {
    pub name: &'a str,
    pub due: Due,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Due {
    After(Duration),
    At(Time),
}

/// Identifies a timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimerRef<'a> {
    pub key: &'a str,
    pub name: &'a str,
    pub id: EventId,
}

/// Events to add to a queue. Their bodies are in the batch, in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Push<'a> {
    pub queue: &'a str,
    pub number: Option<BatchNumber>,
    #[serde(borrow)]
    pub events: Vec<PushedEvent<'a>>,
}

/// See `BatchNumber` in `producer.proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchNumber {
    pub producer: [u8; 16],
    pub sequence: u64,
    pub seen: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PushedEvent<'a> {
    pub key: &'a str,
    pub kind: &'a str,
    /// The length of its body.
    pub size: u32,
    #[serde(borrow)]
    pub options: Option<PushOptions<'a>>,
}

/// The options of an event. It has none if all of them are the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PushOptions<'a> {
    pub dedup: Option<Digest>,
    pub delay: Duration,
    /// A source, and an offset in it.
    pub position: Option<(&'a str, u64)>,
    pub dead_reason: Option<&'a str>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueueChange<'a> {
    /// Version 1's `Set`.
    Configure(Vec<(String, String)>),
    Delete,
    Pause(bool),
    /// Empties every lane. Only old logs contain it. It can take seconds, so leaders now log one record for each
    /// lane.
    Purge,
    /// Resumes every held key. Only old logs contain it, for the same reason as `Purge`.
    ResumeAll,
    /// Removes expired dedup ids and producers.
    Cleanup,
    /// Version 1's `RedriveTyped`.
    Redrive(Vec<EventId>),
    PurgeDead(#[serde(borrow)] Selection<'a>),
    /// The partition is about to be deleted, and issues no more ids or tokens.
    Retire,
    Set(Vec<Setting>),
    Holders(HolderChange),
    Tenant(&'a str, Vec<TenantSetting>),
    /// A tenant, or the whole queue, is sent nothing before this time.
    Throttle(Option<&'a str>, Time),
    /// These timers join their lanes, each with its event's type. Copies of their bodies are in the batch.
    Fire(#[serde(borrow)] Vec<(TimerRef<'a>, &'a str)>),
    /// A timer whose body cannot be read becomes a dead letter, with this reason.
    DeadTimer(#[serde(borrow)] TimerRef<'a>, &'a str),
    CancelTimer {
        key: &'a str,
        name: &'a str,
    },
    PurgeTimers,
    /// Adds a schedule with its first occurrence.
    CreateSchedule(Box<Schedule>, Time),
    DeleteSchedule(&'a str),
    /// Stores the event of the occurrence at `due`. Its body is in the batch.
    FireSchedule {
        name: &'a str,
        due: Time,
        next: Time,
        size: u32,
    },
    /// The occurrence that is due does not fit its queue or lane now.
    PostponeSchedule(&'a str),
    /// This queue has taken these events of the outbox. The ids are sorted.
    Forwarded(&'a str, Vec<EventId>),
    /// These events of the outbox become dead letters. The ids are sorted.
    Undeliverable {
        target: &'a str,
        ids: Vec<EventId>,
        reason: &'a str,
    },
    /// These dead letters join their lanes or the outbox again, each with its event's type. Copies of their bodies
    /// are in the batch.
    RedriveTyped(#[serde(borrow)] Vec<(EventId, &'a str)>),
    /// Gives a key's first event a new body of this size, and resumes the key. The body is in the batch.
    ReplaceBody {
        key: &'a str,
        id: EventId,
        size: u32,
    },
    /// The steps of a partition whose queue grows to this many partitions. See `split.rs`.
    PrepareSplit(u32),
    Seal,
    /// These two name a child by its index.
    Pack(u32, PackingList),
    ParcelDelivered(u32),
    /// What a child has got from its parent. A parcel's bodies are in the batch.
    Copies(Vec<Copied>),
    Open {
        opening: Box<Opening>,
        reserved_ids: Range<u64>,
        next_token: u64,
    },
    Parcel(Arc<Parcel>),
    /// No event that came from the parent has a lower id than this any more.
    ForgetImports(EventId),
    /// A repair drops the event or timer with this body, which is lost.
    DropFromParcels(EventId),
    /// An ack of a key that is leaving cancels this timer in the key's new partition too.
    CancelInChild {
        key: &'a str,
        name: &'a str,
    },
}

impl QueueChange<'_> {
    /// If this change removes events or dead letters that nobody has acked: an id above theirs. `next_id` is the shard's.
    pub(super) fn discards_below(&self, next_id: EventId) -> Option<EventId> {
        let above = |id: &EventId| EventId(id.0.saturating_add(1));
        match self {
            Self::Redrive(ids) | Self::PurgeDead(Selection::Ids(ids)) => {
                ids.iter().max().map(above)
            }
            Self::RedriveTyped(letters) => letters.iter().map(|(id, _)| above(id)).max(),
            // The purge of a queue starts with its timers.
            Self::Purge | Self::PurgeTimers | Self::PurgeDead(_) => Some(next_id),
            _ => None,
        }
    }
}

/// Some of a queue's dead letters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Selection<'a> {
    All,
    Key(&'a str),
    Ids(Vec<EventId>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LaneChange<'a> {
    /// Finishes the events before the position. If there were any and `state` is given, it replaces the key's
    /// state.
    Finish {
        through: LanePosition,
        state: Option<&'a [u8]>,
    },
    /// The first event has failed, or was released with a delay.
    Retry(Box<RetryState>),
    /// Moves these events to the dead letters. If `failed` is set, the first of them counts one more attempt.
    DeadLetter {
        events: Vec<EventRef>,
        reason: &'a str,
        failed: bool,
    },
    /// With `on_loss = drop`: the events before the position are about to be sent.
    Take(LanePosition),
    Resume,
    /// The first event goes to the dead letters.
    Skip,
    Purge,
    Ban {
        until: Time,
    },
    ClearState,
    /// Removes the key's state and ban, if they have expired.
    Cleanup,
    /// A handler may have seen the events before the position.
    Sent(LanePosition),
    /// Adds claims, in place of any on the same events.
    Claim(Box<Claims>),
    /// Undoes the claims with this token, whose events were never sent.
    WithdrawClaims(u64),
    /// Finishes one event, wherever it is in the lane.
    Remove(EventRef),
    /// Removes events that newer ones have superseded.
    DropSuperseded(Vec<EventRef>),
}

impl Record<'_> {
    /// How many of the batch's bodies belong to this record.
    pub fn body_count(&self) -> u64 {
        match self {
            Self::Push(push) | Self::TimedPush(_, push) | Self::Transfer(.., push) => {
                push.events.len() as u64
            }
            Self::Emit(.., events) => events.len() as u64,
            Self::Queue(_, QueueChange::RedriveTyped(letters)) => letters.len() as u64,
            Self::Queue(_, QueueChange::Fire(timers)) => timers.len() as u64,
            Self::Queue(_, QueueChange::FireSchedule { .. } | QueueChange::ReplaceBody { .. }) => 1,
            Self::Queue(_, QueueChange::Redrive(ids)) => ids.len() as u64,
            Self::Queue(_, QueueChange::Parcel(parcel)) => parcel.slots().count() as u64,
            _ => 0,
        }
    }

    pub fn encode(&self, bytes: &mut Vec<u8>) {
        append(self, bytes);
    }

    /// Fails if this build does not understand the record. Skipping it instead would make the replicas diverge.
    fn check(&self) -> Result<(), Unreadable> {
        match self {
            Self::Version(version) if *version > VERSION => {
                Err(Unreadable(format!("it needs version {version}, and this is {VERSION}")))
            }
            Self::Transfer(head, _, push) if head.ids.len() != push.events.len() => {
                Err(Unreadable("a transfer does not have an id for each event".into()))
            }
            Self::Create { settings, .. }
            | Self::CreatePartition { settings, .. }
            | Self::Queue(_, QueueChange::Configure(settings)) => {
                Setting::parse_all(settings).map(drop).map_err(|it| Unreadable(it.message))
            }
            _ => Ok(()),
        }
    }
}

impl Push<'_> {
    /// Starts a [`Record::Push`] of `count` events, or a [`Record::TimedPush`] if there are `timers`. The caller then
    /// [`append`]s each [`PushedEvent`].
    pub fn encode_head(
        queue: &str,
        number: Option<BatchNumber>,
        count: usize,
        timers: Vec<(u32, NewTimer<'_>)>,
        bytes: &mut Vec<u8>,
    ) {
        let push = Push { queue, number, events: Vec::new() };
        match timers.is_empty() {
            true => Record::Push(push).encode(bytes),
            false => Record::TimedPush(timers, push).encode(bytes),
        }
        // The last byte is the length of the empty list.
        bytes.pop();
        append(&count, bytes);
    }
}

/// Appends a value in postcard's wire format.
#[inline]
pub fn append(value: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::serialize_with_flavor(value, Appender(bytes)).expect("a vector has room");
}

/// postcard's own output for a vector adds one byte at a time.
struct Appender<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Appender<'_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match *bytes {
            [] => {}
            [byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Collects a leader's records and bodies for its next proposal.
#[derive(Debug, Default)]
pub struct BatchBuilder {
    header: Header,
    first_id: u64,
    records: Vec<u8>,
    record_count: usize,
    /// How many of the records may be delayed, and the shortest delay that any of those allows.
    delayable: (usize, Duration),
    bodies: Vec<Bodies>,
    body_bytes: usize,
}

impl BatchBuilder {
    pub fn new(epoch: Epoch, sequence: u64, first_id: EventId) -> Self {
        let header = Header { epoch, sequence, time: Time::ZERO };
        Self { header, first_id: first_id.0, delayable: (0, Duration::MAX), ..Self::default() }
    }

    pub fn epoch(&self) -> Epoch {
        self.header.epoch
    }

    pub fn sequence(&self) -> u64 {
        self.header.sequence
    }

    pub fn record_count(&self) -> usize {
        self.record_count
    }

    pub fn size(&self) -> usize {
        self.records.len() + self.body_bytes
    }

    /// The id that the next body will get.
    pub fn next_id(&self) -> EventId {
        EventId(self.first_id + self.bodies.iter().map(|it| u64::from(it.count())).sum::<u64>())
    }

    /// Skips the ids below `id`. The batch must have no bodies yet.
    pub fn skip_to(&mut self, id: EventId) {
        self.first_id = self.first_id.max(id.0);
    }

    pub fn add(&mut self, record: &Record<'_>) {
        record.encode(&mut self.records);
        self.record_count += 1;
    }

    /// Allows the last record to be delayed this long, so that it can share a sync with later records.
    pub fn allow_delay(&mut self, max_delay: Duration) {
        self.delayable = (self.delayable.0 + 1, self.delayable.1.min(max_delay));
    }

    /// Cancels any delay, because something now waits for the records added so far.
    pub fn cancel_delay(&mut self) {
        self.delayable.0 = 0;
    }

    /// How long the batch may be delayed. It is zero unless every record allows a delay.
    pub fn max_delay(&self) -> Duration {
        let (count, max_delay) = self.delayable;
        if count > 0 && count == self.record_count { max_delay } else { Duration::ZERO }
    }

    /// Adds one record that was encoded elsewhere, and its bodies.
    pub fn add_encoded(&mut self, record: &[u8], bodies: Bodies) {
        self.records.extend_from_slice(record);
        self.record_count += 1;
        self.add_bodies(bodies);
    }

    /// Adds a [`Record::Emit`] whose `count` events are already encoded. The caller adds their bodies before any
    /// others.
    pub fn add_emit(&mut self, queue: QueueId, key: &str, count: usize, events: &[u8]) {
        self.add(&Record::Emit(queue, key, Vec::new()));
        // The last byte is the length of the empty list.
        self.records.pop();
        append(&count, &mut self.records);
        self.records.extend_from_slice(events);
    }

    pub fn add_bodies(&mut self, bodies: Bodies) {
        self.body_bytes += bodies.framed().len();
        self.bodies.push(bodies);
    }

    /// Ends this batch and starts the next.
    pub fn finish(&mut self, now: Time) -> Batch {
        let mut records = Vec::with_capacity(self.records.len() + 32);
        append(&Header { time: now, ..self.header }, &mut records);
        records.extend_from_slice(&self.records);
        let batch = Batch {
            first_id: self.first_id,
            records: records.into(),
            bodies: std::mem::take(&mut self.bodies),
        };
        *self = Self::new(
            self.header.epoch,
            self.header.sequence + 1,
            EventId(self.first_id + batch.body_count()),
        );
        batch
    }
}

/// A batch holds something that this version does not understand.
#[derive(Debug, thiserror::Error)]
#[error(
    "a record in the log cannot be read ({0}): it was written by a newer version of Keylane, or is damaged"
)]
pub struct Unreadable(pub(super) String);

/// Reads a batch's records one by one.
pub struct Records<'a> {
    rest: &'a [u8],
    next_id: u64,
    end_id: u64,
}

impl<'a> Records<'a> {
    /// Ids stay exact in JSON and in a double.
    const LAST_ID: u64 = 1 << 53;

    pub fn open(batch: &'a Batch) -> Result<(Header, Self), Unreadable> {
        let (header, rest) =
            postcard::take_from_bytes(&batch.records).map_err(|it| Unreadable(it.to_string()))?;
        let end_id = batch.first_id.saturating_add(batch.body_count());
        if end_id > Self::LAST_ID {
            return Err(Unreadable("its ids are too high".into()));
        }
        Ok((header, Self { rest, next_id: batch.first_id, end_id }))
    }

    pub(super) fn end_id(&self) -> EventId {
        EventId(self.end_id)
    }

    /// The next record, and the id of its first body.
    pub fn read(&mut self) -> Result<Option<(Record<'a>, EventId)>, Unreadable> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let (record, rest): (Record<'a>, _) =
            postcard::take_from_bytes(self.rest).map_err(|it| Unreadable(it.to_string()))?;
        record.check()?;
        let first_id = EventId(self.next_id);
        (self.rest, self.next_id) = (rest, self.next_id + record.body_count());
        if self.next_id > self.end_id {
            return Err(Unreadable("it has more events than bodies".into()));
        }
        Ok(Some((record, first_id)))
    }
}
