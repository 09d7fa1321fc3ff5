//! The sweep: a slow background pass over every lane. It removes what has expired, takes a census, and
//! repairs a lane that a bug has misplaced.

use std::time::Duration;

use super::lane_state::Place;
use super::lease::{Lease, Leases};
use super::{ActiveBalancer, Balancer, Census, Note};
use crate::ledger::{
    EventId, EventRef, LaneChange, LaneId, Queue, QueueChange, Selection, Slot, Time, WARM_BATCH,
};

/// The lanes and events that one slice visits. This takes about a millisecond if none of them is in the CPU cache.
const SLICE: usize = 1024;
const SLICE_PAUSE: Duration = Duration::from_micros(300);
/// Between rounds, the sweep pauses for `ROUND_PAUSE` for every `SLICES_PER_PAUSE` slices that the last round took.
const ROUND_PAUSE: Duration = Duration::from_millis(250);
const SLICES_PER_PAUSE: usize = 16;
/// The most idle assignments that are dropped at once.
const EXPIRED_ASSIGNMENTS: usize = 16_384;
/// The pause between rounds for a queue that has no events, and only old state to remove.
const EMPTY_PAUSE: Duration = Duration::from_secs(2);
/// The events of each lane that every round checks against `event_ttl`.
const FRONT_EVENTS: usize = 64;
/// The events that one record sends to the dead letters, or removes from them.
const RECORD_EVENTS: usize = 10_000;
/// While claims are in flight, a record is logged this often. The clock of claims goes on from the last record after
/// a change of leader, so this bounds how much longer they then last.
const CLAIM_CLOCK_PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Sweep {
    /// When the sweep runs next. It is `None` while the queue has nothing to sweep.
    pub next: Option<Time>,
    /// From the last whole round.
    pub census: Census,
    /// Counts the rounds.
    pub round: u32,
    cursor: u32,
    slices: usize,
    /// How many more pauses come before the next round.
    unlogged_waits: usize,
    census_so_far: Census,
    /// When a round last logged a `Cleanup`.
    cleaned_up: Time,
    /// The lowest id that this round has met, if the partition has events from a parent.
    lowest_id: Option<EventId>,
    /// The batch that holds the last round's records.
    pending_batch: u64,
}

impl Balancer {
    /// Whether a lane is in the wrong list. Only a bug can cause that.
    pub(super) fn is_misplaced(
        &self,
        queue: &Queue,
        lane: LaneId,
        applied: u64,
        now: Time,
    ) -> bool {
        let lane_state = &self.lane_states[lane];
        let timer_pending = lane_state.place == Place::Waiting && lane_state.time <= now;
        !matches!(lane_state.place, Place::Leased(_))
            && !timer_pending
            && !self.placing.is_due()
            && self.due_place(queue, lane, applied, now).0 != lane_state.place.unqueued()
    }
}

impl ActiveBalancer<'_> {
    pub(super) fn sweep(&mut self) {
        match self.state.sweep.next {
            Some(due) if due <= self.now => {
                if self.state.sweep.slices.is_multiple_of(SLICES_PER_PAUSE) {
                    self.drop_idle_assignments();
                }
                // Shorten the pause if the queue has shrunk since the last round.
                let earned = (self.queue.lanes().bound()
                    + self.queue.lanes().totals().events as usize)
                    / (SLICES_PER_PAUSE * SLICE);
                self.state.sweep.unlogged_waits =
                    self.state.sweep.unlogged_waits.saturating_sub(1).min(earned);
                if self.state.sweep.unlogged_waits == 0 {
                    self.sweep_slice()
                } else {
                    self.schedule_sweep()
                }
            }
            Some(due) if due > self.now + ROUND_PAUSE && self.needs_frequent_sweeps() => {
                self.schedule_sweep()
            }
            None if self.needs_sweep() => self.schedule_sweep(),
            _ => {}
        }
    }

    fn drop_idle_assignments(&mut self) {
        let idle = self.queue.settings().affinity_idle;
        for _ in 0..EXPIRED_ASSIGNMENTS {
            let expired = |lane: &LaneId| self.state.lane_states[*lane].time + idle <= self.now;
            if self.state.idle.first().filter(expired).is_none() {
                return;
            }
            self.drop_longest_idle();
        }
    }

    fn needs_sweep(&self) -> bool {
        self.needs_frequent_sweeps()
            || self.queue.lanes().count() > 0
            || self.queue.has_expiring_entries()
            || self.queue.end_of_oldest_imports().is_some()
    }

    fn needs_frequent_sweeps(&self) -> bool {
        let idle_since = self.state.idle.first().map(|lane| self.state.lane_states[lane].time);
        let expires = idle_since.map(|since| since + self.queue.settings().affinity_idle);
        let aging_dead = self.queue.dead().count() > 0 && self.queue.settings().dead_ttl.is_some();
        self.queue.lanes().totals().events > 0
            || self.state.sweep.census.oldest.is_some()
            || expires.is_some_and(|at| at < self.now + EMPTY_PAUSE)
            || !self.state.pullers.is_empty()
            || aging_dead
    }

    /// Schedules the next run at a multiple of the pause, so that many queues share one wake-up.
    fn schedule_sweep(&mut self) {
        let pause = if self.needs_frequent_sweeps() { ROUND_PAUSE } else { EMPTY_PAUSE };
        let step = pause.as_micros() as u64;
        self.state.sweep.next = Some(Time::from_micros((self.now.as_micros() / step + 1) * step));
    }

    fn sweep_slice(&mut self) {
        self.fit_lane_states();
        if self.queue.arrival().is_some() {
            // More events may come to lanes that the round has passed.
            self.state.sweep.lowest_id = Some(EventId(0));
        }
        let (mut work, bound) = (0, self.queue.lanes().bound() as u32);
        while work < SLICE && self.state.sweep.cursor < bound {
            let next = self.state.sweep.cursor;
            if (next as usize).is_multiple_of(WARM_BATCH) {
                self.warm(&std::array::from_fn::<_, WARM_BATCH, _>(|at| LaneId(next + at as u32)));
            }
            self.state.sweep.cursor += 1;
            work += self.sweep_lane(LaneId(next));
        }
        let sweep = &mut self.state.sweep;
        sweep.slices += 1;
        if sweep.cursor < bound {
            sweep.next = Some(self.now + SLICE_PAUSE);
            return;
        }
        (sweep.cursor, sweep.census, sweep.next) =
            (0, std::mem::take(&mut sweep.census_so_far), None);
        sweep.unlogged_waits = std::mem::take(&mut sweep.slices).div_ceil(SLICES_PER_PAUSE);
        sweep.round = sweep.round.wrapping_add(1);
        self.end_round();
        if self.needs_sweep() {
            self.schedule_sweep();
        }
    }

    /// Returns the number of lanes and events that it examined.
    fn sweep_lane(&mut self, id: LaneId) -> usize {
        let Some(lane) = self.queue.lanes().get(id) else { return 1 };
        let (settings, lane_state) = (self.queue.settings(), self.state.lane_states[id]);
        self.state.sweep.census_so_far.add(self.queue, lane, self.now);
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        if self.queue.end_of_oldest_imports().is_some() {
            let lease = if let Place::Leased(at) = lane_state.place {
                Some(&state.leases[at])
            } else {
                None
            };
            let ids = [lane.lowest_id(), lease.and_then(Lease::lowest_id), state.sweep.lowest_id];
            state.sweep.lowest_id = ids.into_iter().flatten().min();
        }
        if let Some((tenant, due)) = lanes.tenants().of(id).zip(lane.oldest()) {
            state
                .tenants
                .open(lanes, &state.lane_states, tenant)
                .oldest
                .add(state.sweep.round, due);
        }
        if matches!(lane_state.place, Place::Leased(_))
            || lane_state.pending_batch.max(self.state.pending_batch) > self.context.applied
        {
            return 1;
        }
        if self.state.is_misplaced(self.queue, id, self.context.applied, self.now) {
            self.state.counters.sweep_wakes += 1;
        } else if lane.needs_cleanup(settings.state_ttl, self.now) {
            self.change_lane(id, LaneChange::Cleanup);
            self.expire_events(id);
        } else if lane.superseded().is_some() {
            // Placing it removes those that had to stay during a takeover.
        } else if settings.has_expiry() && lane.depth() > 0 {
            return 1 + self.expire_events(id);
        } else if !lane.is_vacant() || lane_state.place != Place::Nowhere {
            return 1;
        }
        self.place(id);
        1
    }

    fn end_round(&mut self) {
        self.expire_idle_pullers();
        if self.state.leases.is_empty() {
            self.state.leases = Leases::default();
        }
        self.fit_lane_states();
        let first_dead = self.queue.dead().iter().next().map(|(id, _)| id);
        let lowest = self.state.sweep.lowest_id.take().into_iter().chain(first_dead).min();
        if self.state.sweep.pending_batch > self.context.applied {
            return;
        }
        let lowest = lowest.unwrap_or(EventId(u64::MAX));
        let can_shrink = self.queue.end_of_oldest_imports().is_some_and(|end| end <= lowest);
        let forget = can_shrink.then_some(QueueChange::ForgetImports(lowest));
        let ttl = self.queue.settings().dead_ttl;
        // Ids follow the order of pushes, and not the order in which events died. So look past unexpired dead
        // letters, up to a limit.
        let dead =
            self.queue.dead().iter().take(if ttl.is_some() { 10 * RECORD_EVENTS } else { 0 });
        let old: Vec<_> = dead
            .filter(|(_, it)| it.died.after(ttl) <= self.now)
            .map(|(id, _)| id)
            .take(RECORD_EVENTS)
            .collect();
        let purge = (!old.is_empty()).then_some(QueueChange::PurgeDead(Selection::Ids(old)));
        let sweep = &mut self.state.sweep;
        let is_due = self.queue.next_cleanup() <= self.now
            || (sweep.census.in_flight > 0 && sweep.cleaned_up + CLAIM_CLOCK_PERIOD <= self.now);
        if is_due {
            sweep.cleaned_up = self.now;
        }
        let clean_up = is_due.then_some(QueueChange::Cleanup);
        for change in purge.into_iter().chain(clean_up).chain(forget) {
            self.state.sweep.pending_batch = self.propose(change);
        }
    }

    /// Whether an event has outlived the queue's `retention`, or its `event_ttl` without ever being sent.
    pub(super) fn has_expired(&self, lane: LaneId, event: EventRef, slot: Slot) -> bool {
        self.is_past_retention(slot)
            || (self.queue.expiry(slot) <= self.now && !self.queue.lanes()[lane].was_sent(event))
    }

    fn is_past_retention(&self, slot: Slot) -> bool {
        slot.due().after(self.queue.settings().retention) <= self.now
    }

    /// Sends the expired events of a lane that is not leased to the dead letters. Returns how many it looked at.
    pub(super) fn expire_events(&mut self, id: LaneId) -> usize {
        let (lane, settings) = (&self.queue.lanes()[id], self.queue.settings());
        // Removing an event in flight would let the key's next event start beside it.
        if self.queue.claimed_until(lane).is_some_and(|until| self.now < until) {
            return 0;
        }
        let limits = settings.type_ttls.values().copied();
        let shortest = limits.chain([settings.event_ttl, settings.retention]).flatten().min();
        // Events are roughly in order of age, so the front of a deep lane shows whether the rest is worth checking.
        let needs_full_scan = |due: Time| due.after(shortest) <= self.now || self.now < due;
        let front = lane.events(settings.order).take(FRONT_EVENTS).map(|(_, slot)| slot.due());
        if !front.chain(lane.oldest()).any(needs_full_scan) {
            return lane.depth().min(FRONT_EVENTS);
        }
        let looked_at = lane.depth().min(10 * RECORD_EVENTS);
        let events = lane.events(settings.order).take(looked_at);
        let expired = events.filter(|(event, slot)| self.has_expired(id, *event, *slot));
        let expired: Vec<_> = expired.map(|(event, _)| event).take(RECORD_EVENTS).collect();
        if let Some(first) = expired.first().and_then(|event| lane.slot(*event)) {
            let reason = match self.is_past_retention(first) {
                true => "it was not finished within the queue's retention",
                false => "it was not sent within its event_ttl",
            };
            self.note(Note::DEAD, Some(id), None, reason);
            self.dead_letter(id, expired, reason, false);
            self.place(id);
        }
        looked_at
    }
}
