//! Chooses the keys for a child's next parcel.
//!
//! A scan goes once through all lanes and timers, and the partition serves each key until the scan reaches it. Keys
//! that the child asks for, and keys that cannot be served here, go ahead of the scan. A deep lane leaves in several
//! parcels. `leaving.rs` says when a key may leave.

use bytes::Bytes;
use compact_str::CompactString;

use super::lane_state::{Transit, UnloggedWait};
use super::mover::{Child, Step};
use super::rescan::SLICE;
use super::selection::{Plan, Scan, Selection, Want};
use super::{ActiveBalancer, Balancer, Effect, Note};
use crate::batch::Damage;
use crate::ledger::{
    EventId, Key, LaneId, ListedKey, Overrides, PackingList, Queue, QueueChange, Time, TimerCursor,
};
use crate::limits::SHIPMENT_BYTES;

/// The events in one round of parcels to all of the queue's new partitions, and the fewest for one. A parcel is in
/// memory several times while it travels, and one node may hold every partition.
const ROUND_EVENTS: usize = 8192;
const MIN_EVENTS: usize = 512;
/// A key that the child asks for goes ahead of the scan if it has no more events than this.
const SHALLOW: usize = 16;

impl Balancer {
    /// What a partition that is sealed waits for, once it has been through all of its keys.
    pub(super) fn obstacle_to_packing(&self, queue: &Queue, now: Time) -> Option<String> {
        let selections = self.mover.children.values().map(|child| &child.selection);
        let mut left = selections.filter(|it| it.scan == Scan::Done).peekable();
        let in_outbox = (left.peek().is_some() && queue.outbox().size().events > 0)
            .then(|| "events of keys that move are still in the outbox".to_owned());
        let key = left
            .filter_map(|it| it.order.front())
            .find_map(|key| Some(format!("key {key:?} {}", self.reason_to_stay(queue, key, now)?)));
        self.obstacle_of_takeover(queue, now).or(key).or(in_outbox)
    }
}

impl ActiveBalancer<'_> {
    /// Starts on a child's next parcel. Returns false if there is nothing to put in it now.
    pub(super) fn start_parcel(&mut self, index: u32, child: &mut Child) -> bool {
        let Some(split) = self.queue.split().filter(|_| self.may_pack()) else { return false };
        let room = (ROUND_EVENTS / split.added() as usize).max(MIN_EVENTS);
        let (selection, mut plan) = (&mut child.selection, Plan { room, ..Plan::default() });
        // A key must not arrive before what its acks have done.
        if split.children.get(&index).is_some_and(|it| it.facts_for_parcel() < it.facts.len()) {
            self.propose_parcel(index, child, plan);
            return true;
        }
        let has_facts = split.children.get(&index).is_some_and(|it| !it.facts.is_empty());
        self.review_emitters();
        self.list_wanted(selection, &mut plan);
        self.scan(index, selection, &mut plan);
        selection.can_scan_on = selection.scan != Scan::Done && plan.has_room();
        if selection.scan == Scan::Done && self.clear_tenants(index, selection, &plan) {
            child.step = Step::Proposed(self.context.draft.sequence());
            return true;
        }
        self.add_news(index, selection, &mut plan);
        if plan.list == PackingList::default() && !has_facts {
            return false;
        }
        let ids: Vec<_> =
            plan.events.iter().copied().chain(plan.timers().map(|it| it.id)).collect();
        match ids.is_empty() {
            true => self.propose_parcel(index, child, plan),
            false => {
                child.step = Step::Reading(plan);
                self.effect(Effect::ReadForParcel(index, ids));
            }
        }
        true
    }

    fn list_wanted(&mut self, selection: &mut Selection, plan: &mut Plan) {
        for _ in 0..selection.order.len().min(2 * SLICE) {
            let Some(key) = selection.order.pop_front() else { break };
            let lane = self.queue.lanes().find(Key::Named(&key));
            let depth = lane.map_or(0, |lane| self.queue.lanes()[lane].depth());
            let is_due = match self.queue.has_key(&key) {
                true => {
                    plan.has_room() && (depth <= SHALLOW || selection.wanted[&key] == Want::Urgent)
                }
                false => plan.bytes < 2 * SHIPMENT_BYTES,
            };
            if is_due && self.can_leave(&key) && self.list_key(&key, selection, plan) {
                selection.wanted.remove(&key);
            } else {
                selection.order.push_back(key);
            }
        }
    }

    fn scan(&mut self, index: u32, selection: &mut Selection, plan: &mut Plan) {
        let mut previous = CompactString::default();
        for _ in 0..4 * SLICE {
            let (lanes, timers) = (self.queue.lanes(), self.queue.timers());
            let key = match selection.scan {
                _ if !plan.has_room() => return,
                Scan::Done => return,
                Scan::Lanes(next) if next >= lanes.bound() => {
                    selection.scan = Scan::Timers(TimerCursor::default(), 0);
                    continue;
                }
                Scan::Lanes(next) => {
                    selection.scan = Scan::Lanes(next + 1);
                    lanes.get(LaneId(next as u32)).map_or("", |lane| lane.key().as_str())
                }
                Scan::Timers(start, passed) => {
                    let Some(((hashes, id), timer)) = timers.starting_at(start).next() else {
                        return selection.scan = Scan::Done;
                    };
                    selection.scan = Scan::Timers((hashes, EventId(id.0 + 1)), passed + 1);
                    timer.key()
                }
            };
            if key != previous && self.queue.home_of(key, self.queue.partition().count()) == index {
                previous = key.into();
                self.take_scanned(&previous, selection, plan);
            }
        }
    }

    fn take_scanned(&mut self, key: &str, selection: &mut Selection, plan: &mut Plan) {
        let lane = self.queue.lanes().find(Key::Named(key));
        // Such a key is wanted already, or in this parcel.
        if lane.is_some_and(|lane| self.state.lane_states[lane].transit == Transit::Leaving) {
            return;
        }
        if self.can_leave(key) && (!self.queue.has_key(key) || self.list_key(key, selection, plan))
        {
            return;
        }
        // It counts as if it were in the parcel, which limits the keys that stop being served in one round.
        plan.room =
            plan.room.saturating_sub(lane.map_or(1, |it| self.queue.lanes()[it].depth().max(1)));
        selection.add_urgent(key);
        self.stop_serving(key);
    }

    /// Lists as much of a key as fits. Returns false if its first event cannot be read, which holds the key.
    fn list_key(&mut self, key: &str, selection: &mut Selection, plan: &mut Plan) -> bool {
        let (queue, mut events) = (&*self.queue, Vec::new());
        if let Some(id) = queue.lanes().find(Key::Named(key)) {
            let mut all = queue.lanes()[id].events(queue.settings().order).peekable();
            let first = all.peek().map(|(event, _)| *event);
            if let Some(damage) =
                first.and_then(|it| Some((it, selection.unreadable.remove(&it.id)?)))
            {
                self.note(Note::HELD, Some(id), None, &damage.1);
                let until = self.now.after(self.queue.settings().hold_retry);
                self.state.unlogged_waits.insert(id, UnloggedWait { until, damage: Some(damage) });
                self.place(id);
                return false;
            }
            let readable =
                all.take_while(|(event, _)| !selection.unreadable.contains_key(&event.id));
            events.extend(
                readable.take_while(|(_, slot)| plan.take(slot.size() as usize)).map(|it| it.0),
            );
            events.sort_unstable();
            plan.bytes += queue.lanes()[id].overhead();
        }
        let timers = queue.timers().of_key(key, TimerCursor::default()).map(|(_, timer)| timer);
        let timers = timers.take_while(|it| plan.take(it.slot.size() as usize + it.name().len()));
        let mut timers: Vec<_> =
            timers.map(|timer| (timer.name().into(), timer.slot.id())).collect();
        timers.sort_unstable_by_key(|(_, id)| *id);
        plan.bytes += key.len() + 16;
        plan.events.extend(events.iter().map(|event| event.id));
        plan.list.keys.push(ListedKey {
            key: key.into(),
            through: events.into_iter().collect(),
            timers,
        });
        self.stop_serving(key);
        true
    }

    /// Once a child has all of its keys, this removes a slice of its tenants' settings. Returns whether it did.
    fn clear_tenants(&mut self, index: u32, selection: &Selection, plan: &Plan) -> bool {
        if !selection.wanted.is_empty() || !plan.list.keys.is_empty() {
            return false;
        }
        let (names, count) =
            (self.queue.lanes().tenants().overrides().clone(), self.queue.partition().count());
        let moved: Vec<_> =
            names.keys().filter(|it| self.queue.home_of(it, count) == index).take(SLICE).collect();
        moved.iter().for_each(|name| {
            _ = self.propose(QueueChange::Tenant(name, Overrides::default().all()))
        });
        !moved.is_empty()
    }

    /// Adds what the child does not know yet.
    fn add_news(&self, index: u32, selection: &Selection, plan: &mut Plan) {
        let (queue, Some(seal)) = (&*self.queue, self.queue.seal()) else { return };
        let mut oldest = queue.outbox().targets().values().filter_map(|it| it.iter().next());
        let has_fanned_out =
            !queue.settings().has_fan_out() || oldest.all(|it| it.id() >= seal.first_id);
        plan.list.news.has_fanned_out = has_fanned_out && !selection.has_reported_fan_out;

        // The keys that are left cannot be named while emitters are among them, as only their hashes are known.
        let count = queue.partition().count();
        if selection.scan != Scan::Done
            || self.state.mover.emitters.0.iter().any(|it| it.home(count) == index)
        {
            return;
        }
        let (wanted, listed) = (selection.wanted.keys(), plan.list.keys.iter().map(|it| &it.key));
        let mut bytes = 0;
        let fits = |key: &CompactString| {
            bytes += key.len() + 8;
            bytes < SHIPMENT_BYTES
        };
        let is_last = has_fanned_out && selection.wanted.is_empty() && plan.list.keys.is_empty();
        // The new keys of a tenant that runs handlers here must wait too, and their names are unknown.
        let can_name_all = !selection.has_named_all
            && wanted.clone().all(fits)
            && !wanted.clone().any(|key| self.state.uses_concurrency(queue, key));
        if is_last || can_name_all {
            plan.list.news.keys_left = Some(wanted.chain(listed).cloned().collect());
            plan.list.news.has_fanned_out = has_fanned_out;
        }
    }

    /// Takes the bodies that the shard has read for a child's next parcel.
    pub fn end_read_for_parcel(&mut self, index: u32, read: Vec<Result<Bytes, Damage>>) {
        let Some(mut child) = self.state.mover.children.remove(&index) else { return };
        if let Step::Reading(plan) = std::mem::take(&mut child.step) {
            if read.iter().all(Result::is_ok) {
                child.bodies = read.into_iter().flatten().collect();
                self.propose_parcel(index, &mut child, plan);
            } else {
                self.give_up_parcel(&mut child, &plan, read);
            }
        }
        self.state.mover.children.insert(index, child);
    }

    fn propose_parcel(&mut self, index: u32, child: &mut Child, plan: Plan) {
        self.propose(QueueChange::Pack(index, plan.list.clone()));
        child.step = Step::Packing(plan);
    }

    /// The next parcel gets the same keys, without what cannot be read.
    fn give_up_parcel(&mut self, child: &mut Child, plan: &Plan, read: Vec<Result<Bytes, Damage>>) {
        let mut damages = read.into_iter().map(Result::err);
        let events = plan.events.iter().zip(damages.by_ref());
        child
            .selection
            .unreadable
            .extend(events.filter_map(|(id, it)| Some((*id, it?.to_string()))));
        for (timer, damage) in plan.timers().zip(damages) {
            if let Some(damage) = damage {
                let reason = format!("its timer could not move, as {damage}");
                child.step = Step::Proposed(self.propose(QueueChange::DeadTimer(timer, &reason)));
            }
        }
        plan.list.keys.iter().for_each(|listed| child.selection.add_urgent(&listed.key));
    }

    /// Acts on a child's parcel once its record is applied. The caller places the lanes of its keys.
    pub fn packed(&mut self, index: u32) {
        let (Some(parcel), Some(mut child)) =
            (self.parcel_for(index), self.state.mover.children.remove(&index))
        else {
            return;
        };
        child.step = Step::Idle;
        child.selection.has_named_all |= parcel.news.keys_left.is_some();
        child.selection.has_reported_fan_out |= parcel.news.has_fanned_out;
        for moved in &parcel.keys {
            if !moved.is_complete {
                child.selection.add_rest(&moved.key);
            } else if let Some(lane) = self.queue.lanes().find(Key::Named(&moved.key)) {
                self.fit_lane_states();
                self.state.lane_states[lane].transit = Transit::None;
                self.assign(lane, None);
            }
        }
        self.state.mover.children.insert(index, child);
    }
}
