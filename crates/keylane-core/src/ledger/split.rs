//! A partition's side of growing its queue.
//!
//! A queue grows from `n` partitions to a multiple of `n`. So the keys of partition `i` are divided among itself and
//! the new partitions `i + n`, `i + 2n` and so on, which are its *children*. It takes four steps:
//!
//! 1. **Prepare.** The partition gives out only tokens that lead to it under both counts, and sends its children
//!    copies of what finds duplicates. It serves all of its keys as before.
//! 2. **Seal.** It refuses what is routed by the old count, sends the last copies, and opens its children. Once all
//!    children are open, the catalog gets the new count.
//! 3. **Move.** The children take the new events of their keys, and hold those keys (`arrival.rs`). The partition goes
//!    on serving each key until it *packs* it: one record takes the key out of the queue and puts it in a parcel.
//!    That stays in the ledger until the child has stored it, and a child ignores a parcel that it has had before.
//! 4. **End.** The last parcel tells a child that it need not wait for any key.
//!
//! Dead letters and events without a key stay where they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::cargo::{Copied, Fact, MovedEvent, MovedKey, News, Opening, Parcel};
use super::lane::Past;
use super::{
    EventId, EventRef, Key, Lane, LaneId, LanePosition, Ledger, NotStored, Queue, QueueId, Refusal,
    Schedule, Slot, TOKEN_BLOCK, Time, dedup,
};
use crate::catalog::Floor;
use crate::limits::{SHARDS, SHIPMENT_BYTES};

/// How far the children's tokens start above the parent's, which goes on granting leases on their keys for a time.
const TOKEN_LEAD: u64 = 1 << 36;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    /// The queue's former and new number of partitions.
    from: u32,
    pub count: u32,
    /// The local tokens from this one on lead to this partition under the new count too.
    pub first_token: u64,
    pub seal: Option<Seal>,
    /// The children that have not had their last parcel, by index.
    pub children: BTreeMap<u32, Channel>,
    /// The keys of which only a part has been packed. They must not be leased here again.
    pub partly_packed: BTreeSet<CompactString>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seal {
    /// Where the children's external ids and tokens start.
    pub floor: Floor,
    /// The first local id that was given out after it.
    pub first_id: EventId,
    /// The unfinished events at the time.
    events: u64,
    /// The children's schedules, each with its next occurrence.
    schedules: Arc<[(Arc<Schedule>, Time)]>,
}

/// The parcels for one child. One is on its way at a time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Channel {
    /// The number of the last parcel.
    pub packed: u64,
    pub parcel: Option<Arc<Parcel>>,
    /// For the next parcels, oldest first.
    pub facts: Vec<Copied>,
}

impl Channel {
    /// How many of the facts fit in one parcel.
    pub fn facts_for_parcel(&self) -> usize {
        let mut bytes = 0;
        let fits = |fact: &&Copied| {
            bytes += fact.size();
            bytes < SHIPMENT_BYTES / 4
        };
        self.facts.iter().take_while(fits).count()
    }
}

/// What to put in a child's next parcel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PackingList {
    pub keys: Vec<ListedKey>,
    pub news: News,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedKey {
    pub key: CompactString,
    /// The events before this position.
    pub through: LanePosition,
    /// The name and id of each timer.
    pub timers: Vec<(CompactString, EventId)>,
}

impl Split {
    /// How many children it has had in all.
    pub fn child_count(&self) -> u32 {
        (self.count / self.from.max(1)).saturating_sub(1).max(1)
    }

    /// How many partitions the queue gains.
    pub fn added(&self) -> u32 {
        self.count.saturating_sub(self.from).max(1)
    }

    pub fn parcels(&self) -> impl Iterator<Item = &Parcel> {
        self.children.values().filter_map(|channel| channel.parcel.as_deref())
    }
}

impl Queue {
    #[inline]
    pub fn split(&self) -> Option<&Split> {
        self.split.as_deref()
    }

    #[inline]
    pub fn is_growing(&self) -> bool {
        self.split.is_some() || self.arrival.is_some()
    }

    /// Whether this key's new events go to a child, and it may still have older ones here.
    #[inline]
    pub fn is_leaving(&self, key: &str) -> bool {
        self.split().is_some_and(|split| {
            split.seal.is_some() && split.children.contains_key(&self.home_of(key, split.count))
        })
    }

    /// Passes a fact on to the child that a key is leaving for.
    pub(super) fn tell_child(&mut self, key: &str, fact: Fact) {
        let child = self.home_of(key, self.partition.count());
        if let Some(channel) = self.split.as_mut().and_then(|it| it.children.get_mut(&child)) {
            channel.facts.push(Copied(fact));
        }
    }

    pub(super) fn cancel_in_child(&mut self, key: &str, name: &str) {
        self.tell_child(key, Fact::Cancel(key.into(), name.into()));
    }

    pub(super) fn dedup_fact(&self, entry: &dedup::Entry) -> Fact {
        let (digest, id) = (entry.digest, self.portable_id(entry.id));
        Fact::Dedup { digest, id, stored: entry.stored, route: entry.route }
    }

    /// Whether anything of a key is here, other than in a parcel.
    pub fn has_key(&self, key: &str) -> bool {
        self.lanes.find(Key::Named(key)).is_some_and(|lane| !self.lanes[lane].is_vacant())
            || self.timers.has_key(key)
    }

    /// Copies the dedup ids that a child needs, among the next `count` from the position `next` on. Returns how many
    /// are left after those.
    pub fn copy_dedup_ids(
        &self,
        child: u32,
        next: &mut usize,
        count: usize,
        copies: &mut impl Extend<Copied>,
    ) -> usize {
        let Some(split) = self.split() else { return 0 };
        let (entries, left) = self.dedup.entries.next_entries(next, count);
        let wanted = entries.filter(|it| it.route == 0 || it.route % split.count == child);
        copies.extend(wanted.map(|entry| Copied(self.dedup_fact(entry))));
        left
    }

    /// When the newest batch of any producer was stored.
    pub fn last_numbered_push(&self) -> Time {
        self.producers.values().map(|producer| producer.last_seen).max().unwrap_or_default()
    }

    /// Copies the producers that have pushed since this time.
    pub fn copy_producers(&self, since: Time) -> impl Iterator<Item = Copied> {
        let recent = self.producers.iter().filter(move |(_, it)| since <= it.last_seen);
        recent.map(|(id, producer)| {
            let mut copy = Arc::clone(producer);
            for receipt in Arc::make_mut(&mut copy).receipts_mut() {
                receipt.first_id = self.portable_id(receipt.first_id);
                for (_, reason) in &mut receipt.not_stored {
                    if let NotStored::Duplicate(Some(original)) = reason {
                        *original = self.portable_id(*original);
                    }
                }
            }
            Copied(Fact::Producer(*id, copy))
        })
    }

    /// Copies whatever else a child needs. The partition must be sealed, so that none of it changes any more.
    pub fn copy_rest(&self, child: u32) -> impl Iterator<Item = Copied> {
        let is_its = move |key: &str| self.home_of(key, self.partition.count()) == child;
        let sources = self.sources.iter().map(|(name, at)| Fact::Source(name.clone(), *at));
        let senders = self.senders.iter().map(|(name, it)| Fact::Sender(name.clone(), it.clone()));
        let tenants = self.lanes.tenants().overrides().iter().filter(move |it| is_its(it.0));
        let tenants = tenants.map(|(name, overrides)| Fact::Tenant(name.clone(), overrides.all()));
        let throttles = self.throttles.iter().filter(move |it| it.0.is_empty() || is_its(it.0));
        let throttles = throttles.map(|(name, until)| Fact::Throttle(name.clone(), *until));
        let lanes = self.lanes.banned_or_claimed().into_iter().map(|id| &self.lanes[id]);
        let bans =
            lanes.filter(move |it| it.banned_until() > Time::ZERO && is_its(it.key().as_str()));
        let bans = bans.map(|lane| Fact::Ban(lane.key().as_str().into(), lane.banned_until()));
        let schedules = self.seal().into_iter().flat_map(|seal| seal.schedules.iter());
        let schedules = schedules.filter(move |(schedule, _)| is_its(&schedule.key));
        let schedules = schedules.map(|(schedule, next)| Fact::Schedule(schedule.clone(), *next));
        sources
            .chain(senders)
            .chain(tenants)
            .chain(throttles)
            .chain(bans)
            .chain(schedules)
            .map(Copied)
    }

    #[inline]
    pub fn seal(&self) -> Option<&Seal> {
        self.split()?.seal.as_ref()
    }

    /// It is `None` until the partition is sealed.
    pub fn opening(&self) -> Option<Opening> {
        let (Seal { floor, events, .. }, lineage) = (self.seal()?, self.lineage.as_ref()?);
        let (counts, settings) = (lineage.counts.clone(), self.settings.all());
        Some(Opening { floor: *floor, events: *events, counts, settings, paused: self.paused })
    }

    fn pack_key(&mut self, listed: ListedKey, touched: &mut Vec<LaneId>) -> MovedKey {
        let ListedKey { key, through, timers } = listed;
        let remove = |(name, id): (CompactString, _)| {
            self.timers.remove(&key, &name, id).map(|slot| (name, slot))
        };
        let timers = timers.into_iter().filter_map(remove).collect();
        let mut moved = MovedKey { timers, ..MovedKey::default() };
        moved.is_complete = !self.timers.has_key(&key);
        if let Some(id) = self.lanes.find(Key::Named(&key)) {
            let lane = &self.lanes[id];
            let describe = |(event, slot)| self.moved_event(lane, event, slot);
            moved.events = lane.events_before(&through).into_iter().map(describe).collect();
            moved.is_complete &= moved.events.len() == lane.depth();
            self.lanes.edit(id, |lane| {
                lane.finish(&through);
                if moved.is_complete {
                    // The child has had the ban since it opened.
                    lane.edit(|extra| moved.state = std::mem::take(extra).state);
                }
            });
            touched.push(id);
        }
        MovedKey { key, ..moved }
    }

    fn moved_event(&self, lane: &Lane, event: EventRef, slot: Slot) -> MovedEvent {
        let claim = lane.claims().and_then(|claims| claims.get(event.id));
        let past = Past {
            retry_state: lane.retry_state().filter(|retry| retry.event == event).cloned(),
            was_sent: lane.sent().is_some_and(|sent| sent.covers(event)),
            receives: claim.map(|claim| (claim.receives, claim.first_receive)),
            mark: lane.mark_of(event),
        };
        let past = (past != Past::default()).then(|| Box::new(past));
        MovedEvent { slot, external_id: self.external_id(event.id), priority: event.priority, past }
    }

    pub(super) fn drop_from_parcels(&mut self, body: EventId) {
        let channels = self.split.iter_mut().flat_map(|split| split.children.values_mut());
        let parcels = channels.filter_map(|channel| channel.parcel.as_mut().map(Arc::make_mut));
        for moved in parcels.flat_map(|parcel| &mut parcel.keys) {
            moved.events.retain(|event| event.slot.id() != body);
            moved.timers.retain(|(_, slot)| slot.id() != body);
        }
    }

    /// Drops the parcel that a child has stored.
    pub(super) fn parcel_delivered(&mut self, child: u32) {
        let Some(split) = &mut self.split else { return };
        let Some(parcel) = split.children.get_mut(&child).and_then(|it| it.parcel.take()) else {
            return;
        };
        if parcel.is_last() {
            split.children.remove(&child);
        }
        self.split.take_if(|split| split.children.is_empty());
    }
}

impl Ledger {
    /// The first step. It also reserves a fresh block of tokens.
    pub(super) fn prepare_split(&mut self, id: QueueId, count: u32) -> Result<(), Refusal> {
        let first_token = self.token_ceiling();
        self.reserve_tokens(TOKEN_BLOCK);
        let queue = self.existing(id)?;
        let (index, before) = (queue.partition.index(), queue.partition.count());
        if queue.is_growing() || count <= before || count > SHARDS || !count.is_multiple_of(before)
        {
            return Ok(());
        }
        queue.renumber_tokens(count, first_token, queue.external_token(first_token));
        let children = (index..count).step_by(before as usize).skip(1);
        let children = children.map(|child| (child, Channel::default())).collect();
        let partly_packed = BTreeSet::new();
        queue.split = Some(Box::new(Split {
            from: before,
            count,
            first_token,
            seal: None,
            children,
            partly_packed,
        }));
        Ok(())
    }

    /// The second step. `first_id` is the shard's next id.
    pub(super) fn seal_split(&mut self, id: QueueId, first_id: EventId) -> Result<(), Refusal> {
        let token_ceiling = self.token_ceiling();
        let queue = self.existing(id)?;
        let Some(mut split) = queue.split.take_if(|split| split.seal.is_none()) else {
            return Ok(());
        };
        let token = queue.external_token(token_ceiling).saturating_add(TOKEN_LEAD);
        let (floor, before) =
            (Floor { id: queue.external_id(first_id), token }, queue.partition.count());
        queue.lineage_mut().counts.push((floor.id, before));
        queue.renumber_ids(split.count, first_id.0, floor.id);
        queue.settings.shards = split.count;
        let leaving = queue.schedules.by_name().values().filter(|(it, _)| !queue.owns(&it.key));
        let schedules: Arc<[_]> = leaving.cloned().collect();
        schedules.iter().for_each(|(schedule, _)| _ = queue.schedules.remove(&schedule.name));
        split.seal = Some(Seal { floor, first_id, events: queue.lanes.totals().events, schedules });
        queue.split = Some(split);
        Ok(())
    }

    /// Makes a child's next parcel, unless one is on its way.
    pub(super) fn pack(
        &mut self,
        id: QueueId,
        child: u32,
        PackingList { keys, news }: PackingList,
        touched: &mut Vec<LaneId>,
    ) -> Result<(), Refusal> {
        let queue = self.existing(id)?;
        let is_free = |split: &mut Box<Split>| {
            split.seal.is_some() && split.children.get(&child).is_some_and(|it| it.parcel.is_none())
        };
        let Some(mut split) = queue.split.take_if(is_free) else { return Ok(()) };
        let keys = keys.into_iter().map(|listed| queue.pack_key(listed, touched)).collect();
        let mut parcel = Parcel { keys, news, classes: queue.classes.clone(), ..Parcel::default() };
        let maybe_sent_below = queue.holders.maybe_sent_below;
        let local_ids: Vec<_> = parcel.events().map(|event| event.slot.id().0).collect();
        for moved in &mut parcel.keys {
            match moved.is_complete {
                true => split.partly_packed.remove(&moved.key),
                false => split.partly_packed.insert(moved.key.clone()),
            };
            for MovedEvent { slot, .. } in &mut moved.events {
                parcel.maybe_sent |= slot.id() < maybe_sent_below;
                *slot = slot.with_id(self.body_of(slot.id()), slot.class());
            }
        }
        let channel = split.children.entry(child).or_default();
        channel.packed += 1;
        parcel.facts = channel.facts.drain(..channel.facts_for_parcel()).collect();
        channel.parcel = Some(Arc::new(Parcel { number: channel.packed, ..parcel }));
        let queue = self.existing(id)?;
        queue.split = Some(split);
        for run in local_ids.chunk_by(|id, next| id + 1 == *next) {
            queue.lineage_mut().imports.remove_run(run[0]..run[0] + run.len() as u64);
        }
        Ok(())
    }
}
