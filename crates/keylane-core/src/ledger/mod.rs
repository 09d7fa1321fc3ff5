//! The durable state of a shard: queues and their settings, lanes, tenants, timers, outboxes, dead letters and dedup
//! ids.
//!
//! The ledger changes only by applying committed records, so recovery and replication run the same code. It reads
//! no clock, because the records carry the time. It holds the ids of events, and storage holds their bodies.
//! A body has its event's id, unless the payload was replaced or the event has moved: see [`Ledger::body_of`].

mod arrival;
mod cargo;
mod checkpoint;
mod claims;
mod dead;
mod dedup;
mod emit;
mod firing;
mod hash_index;
mod holders;
mod imports;
mod key;
mod labels;
mod lane;
mod lanes;
mod lineage;
mod marks;
mod outbox;
mod paged;
mod partition;
mod position;
mod push;
mod queue;
mod receipt;
mod record;
mod refusal;
mod replacements;
mod retry;
mod schedules;
mod settings;
mod slot;
mod slots;
mod sorted_chunks;
mod split;
mod tenant_settings;
mod tenants;
#[cfg(feature = "invariants")]
mod test_support;
mod time;
mod timers;
mod transfer;
mod units;
mod version;

use std::collections::BTreeMap;
use std::ops::Bound;

use serde::{Deserialize, Serialize};

pub use arrival::Arrival;
pub use cargo::{Cargo, Copied, News, Opening, Parcel};
pub use checkpoint::Frozen;
pub use claims::{Claim, Claims, ReceiveAttempt};
pub use dead::{DeadLetter, DeadLetters};
pub use dedup::Digest;
pub use holders::{
    HeldLease, HolderChange, Holders, LoggedWorker, PulledLease, StreamNumber, WorkerUid,
};
pub use key::{EventId, Key, QueueId};
pub use lane::{Events, Lane, PRIORITIES};
pub use lanes::{LaneId, Lanes, PAGE as LANES_PER_PAGE, Totals, WARM_BATCH};
pub use marks::Mark;
pub use outbox::{Backlog, Emitter, Outbox, OutboxEvent, OutboxOptions, OutboxSize};
pub use paged::Paged;
pub use partition::Partition;
pub use position::{EventRef, LanePosition};
pub use push::{Origin, PushSize};
pub use queue::Queue;
pub use receipt::{NotStored, Receipt};
pub use record::{
    BatchBuilder, BatchNumber, Due, EmitOptions, EmittedEvent, Epoch, Header, LaneChange, NewTimer,
    Push, PushOptions, PushedEvent, QueueChange, Record, Records, Selection, TimerRef, Unreadable,
    append,
};
pub use refusal::{Code, Refusal};
pub use retry::{RetryState, Wait};
pub use schedules::{Schedule, Schedules};
pub use settings::{Setting, Settings};
pub use slot::Slot;
pub use split::{ListedKey, PackingList, Split};
pub use tenant_settings::{Overrides, TenantSetting, TenantSettings};
pub use tenants::{Tenant, TenantId, Tenants};
pub use time::Time;
pub use timers::{Timer, TimerCursor, Timers};
pub use transfer::{Outcome, SenderName, TransferHead};
pub use units::{
    Handover, Keep, OnExhausted, OnLoss, OnOverflow, Order, Percent, QueueNames, Rate, Size, Value,
};
pub use version::{
    CLAIM_VERSION, GROWTH_VERSION, HANDOVER_VERSION, PIPELINE_VERSION, REPLACE_VERSION,
    TENANT_VERSION, VERSION,
};

use crate::batch::Batch;
use crate::catalog::{Catalog, CatalogChange, Floor};
use replacements::Replacements;

/// The number of fencing tokens that one record reserves: enough for half a minute at full speed.
pub const TOKEN_BLOCK: u64 = 1 << 24;
/// Tokens stay below this, so that they are exact in JSON and in a double.
const TOKEN_LIMIT: u64 = 1 << 53;
/// A rise of shard 0's floor beyond this is not passed on to the external numbers of its partitions.
const LARGE_RISE: u64 = 1 << 28;

pub struct Ledger {
    version: u32,
    counters: Counters,
    /// The time of the previous batch, and the id after its last.
    previous_time: Time,
    previous_end: EventId,
    queues: BTreeMap<QueueId, Queue>,
    names: BTreeMap<String, QueueId>,
    /// Empty on every shard except shard 0.
    catalog: Catalog,
    replacements: Replacements,
    /// The queues that have events from a parent, by the last id that each has reserved for them.
    importers: BTreeMap<EventId, QueueId>,
    /// Seeds the hash tables, so that users cannot choose keys that collide. Nothing durable depends on it.
    seed: u64,
    /// Deleted queues and timers that wait for [`Self::take_deleted`].
    deleted: Vec<Box<dyn Send>>,
}

/// The ledger's counters. None of them ever decreases.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Counters {
    /// The header of the last batch that was applied.
    last: Header,
    next_id: EventId,
    next_queue: u64,
    /// Tokens below this have been reserved.
    token_ceiling: u64,
}

/// The result of a record that was applied successfully.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// How many events, keys or dead letters the record affected.
    Count(u64),
    Pushed(Receipt),
    /// A transfer's outcome, and how many of its events were stored.
    Received(Outcome, u32),
    /// The ids of the emitted events whose targets are too far behind.
    Emitted(Vec<EventId>),
}

pub struct Applied {
    pub queue: Option<QueueId>,
    /// Whether any lane of the queue may have changed, and not only those added to `touched`.
    pub touched_all: bool,
    pub answer: Result<Answer, Refusal>,
}

impl Ledger {
    pub fn new(seed: u64) -> Self {
        let counters = Counters {
            last: Header::default(),
            next_id: EventId(1),
            next_queue: 1,
            token_ceiling: 1,
        };
        let (queues, names, catalog, deleted) = Default::default();
        Self {
            version: 1,
            counters,
            previous_time: Time::ZERO,
            previous_end: EventId(0),
            queues,
            names,
            catalog,
            replacements: Replacements::default(),
            importers: BTreeMap::new(),
            seed,
            deleted,
        }
    }

    /// The version that decides which kinds of record the log may hold.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Takes what has been deleted, so that the caller can drop it on another thread. Freeing a large queue takes
    /// about a second.
    pub fn take_deleted(&mut self) -> Vec<Box<dyn Send>> {
        std::mem::take(&mut self.deleted)
    }

    /// The time of the last batch.
    pub fn time(&self) -> Time {
        self.counters.last.time
    }

    pub fn next_id(&self) -> EventId {
        self.counters.next_id
    }

    pub fn token_ceiling(&self) -> u64 {
        self.counters.token_ceiling
    }

    /// Whether all tokens have been reserved. That takes centuries at full speed.
    pub fn tokens_are_spent(&self) -> bool {
        self.counters.token_ceiling >= TOKEN_LIMIT
    }

    pub fn find(&self, name: &str) -> Result<QueueId, Refusal> {
        self.names.get(name).copied().ok_or_else(|| match self.catalog.queues.contains_key(name) {
            true => Refusal::new(
                Code::Unavailable,
                format!("queue {name:?} is being made or deleted: try again"),
            ),
            false => Refusal::no_queue(name),
        })
    }

    pub fn queue_named(&self, name: &str) -> Result<&Queue, Refusal> {
        self.find(name).map(|id| &self.queues[&id])
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// A bound above every external id and token that a partition has used.
    pub fn floor(&self, partition: &Partition) -> Floor {
        Floor {
            id: partition.ids.to_external(self.next_id().0),
            token: partition.tokens.to_external(self.token_ceiling()),
        }
    }

    pub fn queue(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(&id)
    }

    pub fn queue_mut(&mut self, id: QueueId) -> Option<&mut Queue> {
        self.queues.get_mut(&id)
    }

    pub fn queues(&self) -> impl ExactSizeIterator<Item = &Queue> {
        self.queues.values()
    }

    /// The queues whose names come after `name`, in order of name.
    pub fn queues_after(&self, name: &str) -> impl Iterator<Item = &Queue> {
        self.names
            .range::<str, _>((Bound::Excluded(name), Bound::Unbounded))
            .map(|(_, id)| &self.queues[id])
    }

    /// Applies a whole batch. This is for followers and recovery, which have no balancer to notify.
    pub fn apply_batch(&mut self, batch: &Batch) -> Result<(), Unreadable> {
        let (_, Some(mut records)) = self.begin(batch)? else { return Ok(()) };
        let mut touched = Vec::new();
        while let Some((record, first_id)) = records.read()? {
            let takeover = record == Record::Takeover;
            let applied = self.apply(record, first_id, &mut touched);
            if takeover {
                self.forget_vacant();
            } else if let Some(queue) = applied.queue.and_then(|id| self.queues.get_mut(&id)) {
                if applied.touched_all {
                    touched.extend(queue.lanes.vacant());
                }
                touched.iter().for_each(|lane| queue.lanes.forget(*lane));
            }
            touched.clear();
        }
        Ok(())
    }

    /// Starts applying a batch. The caller passes each returned record to [`Self::apply`].
    ///
    /// The records are `None` if the batch must be ignored, because an earlier batch of its leader is missing from
    /// the log.
    pub fn begin<'a>(
        &mut self,
        batch: &'a Batch,
    ) -> Result<(Header, Option<Records<'a>>), Unreadable> {
        let (header, records) = Records::open(batch)?;
        let last = self.counters.last;
        let follows = header.sequence == 1
            || (header.epoch == last.epoch
                && header.sequence.checked_sub(1) == Some(last.sequence));
        if follows && batch.body_count() > 0 && batch.first_id < self.counters.next_id.0 {
            return Err(Unreadable("its ids have been used before".into()));
        }
        self.previous_end = self.counters.next_id;
        self.counters.next_id = self.counters.next_id.max(records.end_id());
        if follows {
            self.previous_time = last.time;
            self.counters.last = Header { time: header.time.max(last.time), ..header };
        }
        Ok((header, follows.then_some(records)))
    }

    /// Applies one record, and adds the lanes that it names or changes to `touched`. Those lanes may now be vacant.
    pub fn apply(
        &mut self,
        record: Record<'_>,
        first_id: EventId,
        touched: &mut Vec<LaneId>,
    ) -> Applied {
        let now = self.time();
        let (mut queue, mut touched_all) = (None, false);
        let answer = match record {
            Record::Takeover => {
                self.queues
                    .values_mut()
                    .for_each(|queue| queue.take_over(self.previous_time, now, self.version));
                Ok(self.reserve_tokens(TOKEN_BLOCK))
            }
            Record::Tokens => Ok(self.reserve_tokens(TOKEN_BLOCK)),
            Record::Version(version) => Ok(self.raise_version(version)),
            Record::Create { name, settings } => {
                Setting::parse_all(&settings).and_then(|settings| {
                    self.create(name, settings, Partition::UNPARTITIONED, &mut queue)
                })
            }
            Record::CreatePartition { name, settings, partition } => Setting::parse_all(&settings)
                .and_then(|settings| self.create(name, settings, partition, &mut queue)),
            Record::CreateQueue { name, settings, partition } => {
                self.create(name, settings, partition, &mut queue)
            }
            Record::CreateChild { name, partition } => {
                self.create(name, Vec::new(), partition, &mut queue).inspect(|_| {
                    let created = queue.and_then(|id| self.queues.get_mut(&id));
                    created.into_iter().for_each(|it| it.arrival = Some(Box::default()));
                })
            }
            Record::Catalog(change) => self.change_catalog(change, first_id).map(Answer::Count),
            Record::Push(push) => self.push(&push, &[], first_id, touched, &mut queue),
            Record::TimedPush(timers, push) => {
                self.push(&push, &timers, first_id, touched, &mut queue)
            }
            Record::Transfer(head, timers, push) => self.find(push.queue).and_then(|id| {
                let target = self.existing(*queue.insert(id))?;
                let (outcome, stored) =
                    target.receive(head, (&push, &timers), first_id, now, touched)?;
                Ok(Answer::Received(outcome, stored))
            }),
            Record::Emit(id, key, events) => (self.existing(*queue.insert(id)))
                .map(|queue| Answer::Emitted(queue.emit(key, &events, first_id, now, touched))),
            Record::Queue(id, change) => {
                queue = Some(id);
                touched_all = matches!(
                    change,
                    QueueChange::Configure(_)
                        | QueueChange::Set(_)
                        | QueueChange::Purge
                        | QueueChange::ResumeAll
                        | QueueChange::Open { .. }
                ) || matches!(&change, QueueChange::Parcel(it) if it.news.keys_left.is_some());
                self.change_queue(id, change, first_id, touched).map(Answer::Count)
            }
            Record::Lane(id, key, change) => {
                queue = Some(id);
                if matches!(change, LaneChange::Purge) {
                    self.raise_doubt(id, first_id);
                }
                self.existing(id).map(|queue| {
                    let lane = queue.lanes.open_expected(key);
                    touched.push(lane);
                    Answer::Count(queue.change_lane(lane, change, now))
                })
            }
        };
        Applied { queue, touched_all, answer }
    }

    fn push(
        &mut self,
        push: &Push<'_>,
        timers: &[(u32, NewTimer<'_>)],
        first_id: EventId,
        touched: &mut Vec<LaneId>,
        found: &mut Option<QueueId>,
    ) -> Result<Answer, Refusal> {
        let (id, now) = (*found.insert(self.find(push.queue)?), self.time());
        self.existing(id)?.push(push, timers, first_id, now, touched).map(Answer::Pushed)
    }

    /// Frees every vacant lane and unused tenant. No balancer may still refer to their ids.
    pub fn forget_vacant(&mut self) {
        for queue in self.queues.values_mut() {
            queue.lanes.expect_nothing();
            queue.lanes.tenants_mut().release_all();
            queue.lanes.vacant().into_iter().for_each(|lane| queue.lanes.forget(lane));
        }
    }

    /// Prepares a ledger that was read from a backup. The original server may have kept running after the backup,
    /// so ids and tokens jump ahead by `gap`, and the queues are paused.
    ///
    /// A partition uses external numbers faster than its shard uses local ones. The gap is reduced if necessary, so
    /// that each partition keeps at least half of its remaining numbers.
    pub fn restore(&mut self, gap: u64) {
        let room = self.queues().map(|queue| {
            let (Floor { id, token }, step) =
                (self.floor(queue.partition()), queue.partition().count());
            TOKEN_LIMIT.saturating_sub(id.max(token)) / u64::from(step) / 2
        });
        let gap = room.fold(gap, u64::min);
        self.counters.next_id.0 += gap;
        self.reserve_tokens(gap);
        for queue in self.queues.values_mut() {
            queue.paused = true;
            // The original server's leases are not valid here, but it may have sent any of these events.
            queue.holders = Holders::default();
            if self.version >= HANDOVER_VERSION {
                queue.holders.maybe_sent_below = self.counters.next_id;
            }
        }
    }

    fn raise_version(&mut self, version: u32) -> Answer {
        if (self.version + 1..=version).contains(&HANDOVER_VERSION) {
            // Version 1 stored its default like a chosen value, so `on-disconnect` is assumed to be that default.
            let settings = self.queues.values_mut().map(|queue| &mut queue.settings);
            for settings in settings.filter(|it| it.handover == Handover::OnDisconnect) {
                settings.handover = Handover::AfterGrace;
            }
        }
        self.version = self.version.max(version);
        Answer::Count(self.version.into())
    }

    fn reserve_tokens(&mut self, count: u64) -> Answer {
        self.counters.token_ceiling =
            self.counters.token_ceiling.saturating_add(count).min(TOKEN_LIMIT);
        Answer::Count(count)
    }

    fn existing(&mut self, id: QueueId) -> Result<&mut Queue, Refusal> {
        self.queues
            .get_mut(&id)
            .ok_or_else(|| Refusal::new(Code::QueueNotFound, "the queue has just been deleted"))
    }

    fn change_catalog(&mut self, change: CatalogChange, first_id: EventId) -> Result<u64, Refusal> {
        let generation = self.counters.next_queue;
        if let CatalogChange::BeginCreate { name, .. } = &change {
            self.check_name_is_free(name)?;
            self.counters.next_queue = generation.saturating_add(1);
        } else if let CatalogChange::RaiseFloor(floor) = change {
            let short = floor.token.saturating_sub(self.token_ceiling());
            self.skip_numbers(first_id, short);
            self.reserve_tokens(short.saturating_add(TOKEN_BLOCK));
        } else if let CatalogChange::BeginGrowth { name, .. } = &change
            && !self.catalog.queues.contains_key(name.as_str())
        {
            // A queue on shard 0 stays there as partition 0, and enters the catalog.
            let id = self.find(name)?;
            self.catalog.apply(change, generation)?;
            self.existing(id)?.partition.generation = generation;
            self.counters.next_queue = generation.saturating_add(1);
            return Ok(generation);
        }
        Ok(self.catalog.apply(change, generation)?)
    }

    /// Keeps the external numbers of shard 0's partitions from following its local ones, when this batch has skipped
    /// many ids or is about to skip many tokens. They would rise several times as far, and deleting their queue would
    /// raise the floor by that much again.
    fn skip_numbers(&mut self, next_id: EventId, tokens: u64) {
        let (before, ceiling) = (self.previous_end, self.token_ceiling());
        for queue in self.queues.values_mut().filter(|queue| queue.has_grown()) {
            let Partition { ids, tokens: numbering, .. } = queue.partition;
            if next_id.0.saturating_sub(before.0) > LARGE_RISE {
                queue.renumber_ids(ids.step(), next_id.0, queue.external_id(before));
            }
            if tokens > LARGE_RISE {
                let local = ceiling.saturating_add(tokens);
                queue.renumber_tokens(numbering.step(), local, queue.external_token(ceiling));
            }
        }
    }

    fn check_name_is_free(&self, name: &str) -> Result<(), Refusal> {
        if self.names.contains_key(name) || self.catalog.queues.contains_key(name) {
            let message =
                format!("queue {name:?} exists already: change it with `keylane queue update`");
            return Err(Refusal::new(Code::QueueExists, message));
        }
        Ok(())
    }

    fn create(
        &mut self,
        name: &str,
        settings: Vec<Setting>,
        partition: Partition,
        created: &mut Option<QueueId>,
    ) -> Result<Answer, Refusal> {
        self.check_name_is_free(name)?;
        let id = QueueId(self.counters.next_queue);
        let mut queue = Queue { partition, ..Queue::new(id, name, self.seed) };
        queue.configure(settings, self.version)?;
        self.counters.next_queue = id.0.saturating_add(1);
        self.names.insert(name.to_owned(), id);
        self.queues.insert(id, queue);
        *created = Some(id);
        Ok(Answer::Count(1))
    }

    /// Notes that events below this id may leave a queue without an ack.
    fn raise_doubt(&mut self, id: QueueId, below: EventId) {
        if let Some(queue) = self.queues.get_mut(&id).filter(|_| self.version >= HANDOVER_VERSION) {
            queue.holders.change(HolderChange::DoubtfulBelow(below));
        }
    }

    fn change_queue(
        &mut self,
        id: QueueId,
        change: QueueChange<'_>,
        first_id: EventId,
        touched: &mut Vec<LaneId>,
    ) -> Result<u64, Refusal> {
        if let Some(below) = change.discards_below(first_id) {
            self.raise_doubt(id, below);
        }
        let (now, version) = (self.time(), self.version);
        let queue = self.existing(id)?;
        match change {
            QueueChange::Purge => return Ok(queue.purge()),
            QueueChange::ResumeAll => return Ok(queue.resume_all()),
            QueueChange::Redrive(ids) => {
                let letters: Vec<_> = ids.into_iter().map(|id| (id, "")).collect();
                return Ok(queue.redrive(&letters, first_id, now, touched));
            }
            QueueChange::RedriveTyped(letters) => {
                return Ok(queue.redrive(&letters, first_id, now, touched));
            }
            QueueChange::ReplaceBody { key, id: event, size } => {
                self.replace_body(id, (key, event), (first_id, size), touched)?
            }
            QueueChange::PrepareSplit(count) => self.prepare_split(id, count)?,
            QueueChange::Seal => self.seal_split(id, first_id)?,
            QueueChange::Pack(child, list) => self.pack(id, child, list, touched)?,
            QueueChange::ParcelDelivered(child) => queue.parcel_delivered(child),
            QueueChange::DropFromParcels(body) => queue.drop_from_parcels(body),
            QueueChange::CancelInChild { key, name } => queue.cancel_in_child(key, name),
            QueueChange::Copies(copies) => queue.store_copies(copies, touched),
            QueueChange::Open { opening, reserved_ids, next_token } => {
                self.open_child(id, *opening, (reserved_ids, next_token))?
            }
            QueueChange::Parcel(parcel) => queue.store_parcel(&parcel, first_id, touched)?,
            QueueChange::ForgetImports(below) => {
                queue.forget_imports(below);
                self.index_importers();
            }
            QueueChange::Forwarded(target, ids) => {
                return Ok(queue.outbox.remove(target, &ids, drop));
            }
            QueueChange::Undeliverable { target, ids, reason } => {
                return Ok(queue.dead_letter_undelivered(target, &ids, reason, now));
            }
            QueueChange::PurgeDead(selection) => return Ok(queue.purge_dead(selection)),
            QueueChange::Configure(changes) => {
                queue.configure(Setting::parse_all(&changes)?, version)?
            }
            QueueChange::Set(changes) => queue.configure(changes, version)?,
            QueueChange::Holders(change) => queue.holders.change(change),
            QueueChange::Pause(paused) => queue.paused = paused,
            QueueChange::Retire => (queue.paused, queue.partition.retired) = (true, true),
            QueueChange::Cleanup => queue.clean_up(now),
            QueueChange::Delete => {
                let name = std::mem::take(&mut queue.name);
                self.names.remove(&name);
                self.deleted.push(Box::new(self.queues.remove(&id)));
                self.importers.retain(|_, importer| *importer != id);
            }
            QueueChange::Tenant(name, changes) => queue.configure_tenant(name, &changes)?,
            QueueChange::Throttle(tenant, until) => queue.throttle(tenant, until),
            QueueChange::Fire(timers) => return Ok(queue.fire(&timers, first_id, now, touched)),
            QueueChange::DeadTimer(timer, reason) => queue.dead_letter_timer(timer, reason, now),
            QueueChange::CancelTimer { key, name } => {
                return Ok(queue.cancel_timer(key, name, touched).into());
            }
            QueueChange::PurgeTimers => {
                let timers = queue.timers.take_all();
                self.deleted.push(Box::new(timers));
            }
            QueueChange::CreateSchedule(schedule, first) => {
                queue.create_schedule(*schedule, first)?
            }
            QueueChange::PostponeSchedule(name) => queue.postpone_schedule(name, now),
            QueueChange::DeleteSchedule(name) => return Ok(queue.schedules.remove(name).into()),
            QueueChange::FireSchedule { name, due, next, size } => {
                let event = (first_id, size);
                return Ok(queue.fire_schedule(name, (due, next), event, now, touched).into());
            }
        }
        Ok(1)
    }
}
