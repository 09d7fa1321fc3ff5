//! A new partition's side of growing its queue: it stores what its parent sends. See `split.rs`.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::cargo::{Copied, Fact, MovedKey, Opening, Parcel};
use super::imports::Imports;
use super::lineage::{Eras, Lineage};
use super::{
    Code, EventId, Key, LaneId, Ledger, Mark, Partition, Queue, QueueId, Refusal, Settings, Slot,
    dedup,
};
use crate::catalog::Floor;

/// The state of a partition that has not had its last parcel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arrival {
    pub is_open: bool,
    /// The number of the last parcel.
    parcels: u64,
    /// The keys of which the parent may still have something. If it is `None`, that may be any key.
    keys_left: Option<Arc<BTreeSet<CompactString>>>,
    /// The events that the parent fanned out before the seal have left its outbox.
    pub has_fanned_out: bool,
}

impl Arrival {
    /// Whether the parent must be asked about a key before it is leased.
    pub fn must_ask(&self) -> bool {
        self.keys_left.is_none()
    }

    /// Whether the parent may have something of this key, as far as the ledger knows.
    pub fn awaits(&self, key: Key<'_>) -> bool {
        matches!(key, Key::Named(key) if self.keys_left.as_ref().is_none_or(|it| it.contains(key)))
    }
}

impl Queue {
    #[inline]
    pub fn arrival(&self) -> Option<&Arrival> {
        self.arrival.as_deref()
    }

    /// Whether it is a child that takes no pushes yet. It has only copies then, and default settings.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.arrival().is_some_and(|arrival| !arrival.is_open)
    }

    /// Once the partition is open, a copy is out of date and changes nothing.
    pub(super) fn store_copies(&mut self, copies: Vec<Copied>, touched: &mut Vec<LaneId>) {
        if self.is_closed() {
            self.store_facts(copies, touched);
        }
    }

    fn store_facts(&mut self, copies: Vec<Copied>, touched: &mut Vec<LaneId>) {
        for Copied(fact) in copies {
            match fact {
                Fact::Dedup { digest, id, stored, route } => {
                    self.dedup.insert_if_newer(dedup::Entry { digest, id, stored, route })
                }
                Fact::Producer(id, copy) if self.last_batch(id) < Some(copy.sequence) => {
                    self.producer_memory += copy.memory();
                    let earlier = self.producers.insert(id, copy);
                    self.producer_memory -= earlier.map_or(0, |it| it.memory());
                }
                Fact::Producer(..) => {}
                Fact::Source(name, at) => _ = Arc::make_mut(&mut self.sources).insert(name, at),
                Fact::Sender(name, sender) => self.senders.insert(name, sender),
                Fact::Tenant(name, _) | Fact::Ban(name, _) if name.is_empty() => {}
                Fact::Tenant(name, all) => _ = self.configure_tenant(&name, &all),
                Fact::Throttle(name, until) => {
                    self.throttle(Some(name.as_str()).filter(|name| !name.is_empty()), until)
                }
                Fact::Ban(key, until) => {
                    let lane = self.lanes.open(Key::Named(&key));
                    self.lanes.edit(lane, |lane| lane.edit(|extra| extra.banned_until = until));
                    touched.push(lane);
                }
                Fact::Schedule(schedule, next) => self.schedules.insert(schedule, next),
                Fact::Cancel(key, name) => _ = self.cancel_timer(&key, &name, touched),
            }
        }
    }

    /// Stores a parcel unless it has been stored before. `first_body` is the id of its first body.
    pub(super) fn store_parcel(
        &mut self,
        parcel: &Parcel,
        first_body: EventId,
        touched: &mut Vec<LaneId>,
    ) -> Result<(), Refusal> {
        let Some(arrival) = self.arrival().filter(|it| it.parcels < parcel.number) else {
            return Ok(());
        };
        let external: Vec<_> = parcel.events().map(|event| event.external_id).collect();
        let count = external.len() as u64;
        let fits = |it: &&Imports| it.next_id().0.saturating_add(count) <= it.end().0;
        let is_next = parcel.number - 1 == arrival.parcels
            && parcel.keys.iter().all(|moved| !moved.key.is_empty())
            && (count == 0 || !self.settings.fans_out());
        let Some(first_id) = self.imports().filter(fits).filter(|_| is_next).map(Imports::next_id)
        else {
            return Err(self.lost_on_new_shard());
        };
        self.lineage_mut().imports.add(&external, first_body);
        self.store_facts(parcel.facts.clone(), touched);
        let (mut ids, mut timer_ids) = (first_id.0.., first_body.0 + count..);
        for moved in &parcel.keys {
            self.store_key(moved, &parcel.classes, (&mut ids, &mut timer_ids), touched);
        }
        if parcel.maybe_sent {
            self.holders.maybe_sent_below = self.holders.maybe_sent_below.max(EventId(ids.start));
        }

        let Some(arrival) = &mut self.arrival else { return Ok(()) };
        arrival.parcels = parcel.number;
        arrival.has_fanned_out |= parcel.news.has_fanned_out;
        if let Some(keys) = &parcel.news.keys_left {
            arrival.keys_left = Some(Arc::new(keys.iter().cloned().collect()));
        }
        if let Some(left) = arrival.keys_left.as_mut().map(Arc::make_mut) {
            parcel.keys.iter().filter(|it| it.is_complete).for_each(|it| _ = left.remove(&it.key));
        }
        self.arrival.take_if(|_| parcel.is_last());
        Ok(())
    }

    fn lost_on_new_shard(&self) -> Refusal {
        let message = format!(
            "queue {:?} has lost data on one of its new shards: see `keylane cluster shards`",
            self.name
        );
        Refusal::new(Code::Damaged, message)
    }

    fn store_key(
        &mut self,
        moved: &MovedKey,
        classes: &[String],
        (ids, timer_ids): (&mut impl Iterator<Item = u64>, &mut impl Iterator<Item = u64>),
        touched: &mut Vec<LaneId>,
    ) {
        let (key, lane) = (&moved.key, self.lanes.find(Key::Named(&moved.key)));
        // A timer that was set here since the partition opened replaces the parent's, and its event too.
        let first_own_id = self.imports().map(Imports::end).unwrap_or_default();
        let fired = lane.iter().flat_map(|id| self.lanes[*id].timer_marks(first_own_id));
        let mut replaced: BTreeSet<_> = fired.collect();
        if moved.events.iter().any(|event| event.past.is_some()) {
            let timers = self.timers.of_key(key, Default::default());
            replaced.extend(timers.map(|(_, timer)| Mark::timer(timer.name())));
        }
        let events = moved.events.iter().zip(ids).filter_map(|(event, id)| {
            let past = event.past.as_deref();
            let is_unsent = past.is_some_and(|it| {
                !it.was_sent && it.retry_state.is_none() && it.receives.is_none()
            });
            if is_unsent && past.and_then(|it| it.mark).is_some_and(|it| replaced.contains(&it)) {
                return None;
            }
            let kind =
                usize::from(event.slot.class()).checked_sub(1).and_then(|it| classes.get(it));
            let class = kind.map_or(0, |kind| self.class_of(kind));
            Some((event.priority, event.slot.with_id(EventId(id), class), past))
        });
        let events: Vec<_> = events.collect();
        if !events.is_empty() || moved.state.is_some() {
            let lane = self.lanes.open(Key::Named(key));
            self.lanes.edit(lane, |lane| {
                lane.insert_before(first_own_id, &events);
                if moved.state.is_some() {
                    lane.edit(|extra| extra.state.clone_from(&moved.state));
                }
            });
            touched.push(lane);
        } else {
            touched.extend(lane);
        }

        for ((name, slot), id) in moved.timers.iter().zip(timer_ids) {
            let is_replaced = !name.is_empty()
                && (self.timers.has_named(key, name) || replaced.contains(&Mark::timer(name)));
            if !is_replaced {
                self.timers.insert(key, name, slot.with_id(EventId(id), 0));
            }
        }
    }
}

impl Ledger {
    /// Lets a new partition take pushes. It keeps the local ids in `reserved` for its parent's events, and its
    /// tokens start at `next_token`.
    pub(super) fn open_child(
        &mut self,
        id: QueueId,
        Opening { floor, counts, settings, paused, .. }: Opening,
        (reserved, next_token): (Range<u64>, u64),
    ) -> Result<(), Refusal> {
        let (version, is_reserved) =
            (self.version, reserved.end <= self.next_id().0.min(Slot::MAX_ID));
        let queue = self.existing(id)?;
        if !queue.is_closed() {
            return Ok(());
        } else if !is_reserved || reserved.is_empty() || queue.stored_events() > 0 {
            return Err(queue.lost_on_new_shard());
        }
        let (index, count) = (queue.partition.index(), queue.partition.count());
        queue.settings = Settings::default();
        queue.configure(settings, version)?;
        let next = Floor { id: reserved.end, token: next_token };
        queue.partition = Partition::new(queue.partition.generation, index, count, next, floor);
        queue.lineage = Some(Box::new(Lineage {
            ids: Eras::new(next.id, floor.id, queue.partition.ids),
            tokens: Eras::new(0, 0, queue.partition.tokens),
            counts,
            imports: Imports::new(reserved),
        }));
        queue.paused = paused;
        queue.arrival = Some(Box::new(Arrival { is_open: true, ..Arrival::default() }));
        self.index_importers();
        Ok(())
    }
}
