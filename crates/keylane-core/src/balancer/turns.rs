//! Makes tenants take turns, by weight.
//!
//! A tenant has at most one lane in each ready list, its *head*. Its other ready lanes are *queued* behind that one,
//! so 100,000 of them take up no more of the list than one plain key does. A tenant at a limit has no head.
//!
//! This is deficit round-robin, with a quantum that follows the runs. Each priority has a *clock of turns*. A lane
//! enters the list at the clock's time, and its run takes `events / weight` on it. If the run ends behind the clock,
//! the tenant has had less than some other, and its next lane goes to the front. Otherwise the clock moves up to the
//! run's end, and the next lane goes to the back.
//!
//! Turns decide only among lanes that wait here. So a tenant with many leases, a *bulk* tenant, is not sent ahead in
//! small pieces, which would soon put all of its keys in the inboxes. It waits for room for a whole run. A small
//! tenant may use that room meanwhile.

use super::lane_state::Place;
use super::{ActiveBalancer, Balancer, Worker, WorkerId};
use crate::ledger::{LaneId, Lanes, TenantId, Time};

/// What one event takes on the clock at weight 1. Most small weights divide it.
const EVENT_COST: u64 = 65_520;
/// How many lanes behind a waiting bulk tenant are searched for a small one.
const LOOKAHEAD: usize = 8;

impl Balancer {
    /// Adds a lane to its tenant's queued lanes.
    pub(super) fn enqueue(
        &mut self,
        lanes: &Lanes,
        id: TenantId,
        priority: u8,
        lane: LaneId,
        at_front: bool,
    ) {
        let tenant = self.tenants.change(lanes, &self.lane_states, id);
        tenant.ready_at(priority).queued.push(&mut self.lane_states, lane, at_front);
        self.tenants.queued += usize::from(!tenant.is_blocked);
    }

    pub(super) fn dequeue(&mut self, lanes: &Lanes, priority: u8, lane: LaneId) {
        let id = lanes.tenants().of(lane).expect("a queued lane has a tenant");
        let tenant = self.tenants.change(lanes, &self.lane_states, id);
        tenant.ready_at(priority).queued.remove(&mut self.lane_states, lane);
        self.tenants.queued -= usize::from(!tenant.is_blocked);
    }

    /// Notes that one of a tenant's lanes has left the ready list.
    pub(super) fn remove_head(&mut self, lanes: &Lanes, id: TenantId, priority: u8, lane: LaneId) {
        let ready = self.tenants.change(lanes, &self.lane_states, id).ready_at(priority);
        if let Some((_, weight)) = ready.head.take_if(|(head, _)| *head == lane) {
            let (count, weights) = self.tenants.heads;
            self.tenants.heads = (count - 1, weights - u64::from(weight));
        }
    }

    /// The lanes that wait only for their turn at a worker.
    pub(super) fn ready_count(&self) -> usize {
        self.ready.count() + self.tenants.queued
    }

    /// The weight of the tenants that are ready, for sharing a worker with other partitions. All plain keys together
    /// count as 1, and the sum is rounded, so that it seldom changes.
    pub(super) fn ready_weight(&self) -> u32 {
        let (heads, weights) = self.tenants.heads;
        let sum =
            (weights + u64::from(self.ready.count() > heads)).clamp(1, u32::MAX.into()) as u32;
        let dropped_bits = sum.ilog2().saturating_sub(4);
        sum >> dropped_bits << dropped_bits
    }
}

impl ActiveBalancer<'_> {
    /// Whether a lane's tenant has a busy key for each of the worker's handlers already.
    #[inline]
    pub(super) fn is_bulk(&self, lane: LaneId, worker: &Worker) -> bool {
        let lanes = self.queue.lanes();
        let busy = |id| self.state.busy_keys_of(lanes, id);
        lanes.tenants().of(lane).is_some_and(|id| busy(id) >= worker.handlers().max(1))
    }

    /// Whether a bulk tenant's lane must wait for more room in an inbox that has some.
    #[inline]
    pub(super) fn needs_more_room(&self, lane: LaneId, worker: &Worker) -> bool {
        let is_sent_ahead =
            || worker.streaming && !worker.has_free_handler() && worker.batch.keys <= 1;
        if !(self.is_bulk(lane, worker) && is_sent_ahead()) {
            return false;
        }
        let (settings, depth) = (self.queue.settings(), self.queue.lanes()[lane].depth() as u32);
        let (capacity, run) =
            (worker.capacity(settings.inbox_target), worker.run_length(settings.inbox_target));
        worker.inbox + run.min(depth).min(settings.max_events_per_lease).min(capacity / 2)
            >= capacity
    }

    /// Moves a small tenant's lane ahead of the first one, which needs more room in this worker's inbox. Returns
    /// whether there was one. The first lane lets at most one pass for each handler.
    pub(super) fn let_small_tenant_pass(&mut self, priority: u8, worker: WorkerId) -> bool {
        let (state, lanes, worker) =
            (&*self.state, self.queue.lanes(), &self.state.workers[worker]);
        let room = worker.room(self.queue.settings().inbox_target) as usize;
        let is_small = |lane: &LaneId| {
            let tenant = lanes.tenants().of(*lane).and_then(|id| state.tenants.get(lanes, id));
            lanes[*lane].depth() <= room
                && !self.is_bulk(*lane, worker)
                && tenant.is_none_or(|it| it.queued() == 0)
        };
        let small = state
            .ready
            .list(priority)
            .iter(&state.lane_states)
            .skip(1)
            .take(LOOKAHEAD)
            .find(is_small);
        let Some(lane) = small.filter(|_| state.tenants.passes < worker.handlers()) else {
            return false;
        };
        let Balancer { ready, lane_states, tenants, .. } = &mut *self.state;
        ready.remove(lane_states, priority, lane);
        ready.push(lane_states, priority, lane, true);
        tenants.passes += 1;
        true
    }

    /// Charges a run to its lane's tenant. The lane is still where it waited.
    #[inline]
    pub(super) fn take_turn(&mut self, lane: LaneId, events: u32, weight: u32) {
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        let lane_state = &state.lane_states[lane];
        let Place::Ready(priority) = lane_state.place else { return };
        let cost = u64::from(events) * EVENT_COST;
        let cost = if weight == 1 { cost } else { cost.div_ceil(weight.into()) };
        let end = Time::from_micros(lane_state.time.as_micros().saturating_add(cost));
        let clock = &mut state.tenants.clocks[usize::from(priority)];
        *clock = end.max(*clock);
        if let Some(id) = lanes.tenants().of(lane) {
            let ready = state.tenants.change(lanes, &state.lane_states, id).ready_at(priority);
            ready.turn_end = ready.head.is_some_and(|(head, _)| head == lane).then_some(end);
        }
    }

    /// Gives each changed tenant its heads, or takes them away if it is at a limit.
    #[inline]
    pub(super) fn review_tenants(&mut self) {
        if self.state.tenants.changed.is_empty() {
            return;
        }
        let mut changed = std::mem::take(&mut self.state.tenants.changed);
        for id in changed.drain(..) {
            if self.state.tenants.get(self.queue.lanes(), id).is_some_and(|it| it.is_changed) {
                self.review_tenant(id);
            }
        }
        self.state.tenants.changed = changed;
    }

    fn review_tenant(&mut self, id: TenantId) {
        let room = self.state.tenant_room(self.queue, id, self.now);
        let (lanes, weight) = (self.queue.lanes(), self.queue.tenant_settings(Some(id)).weight);
        let Balancer { tenants, lane_states, ready: lists, .. } = &mut *self.state;
        let (clocks, (mut heads, mut weights)) = (tenants.clocks, tenants.heads);
        let tenant = tenants.open(lanes, lane_states, id);
        let queued_before = if tenant.is_blocked { 0 } else { tenant.queued() };
        (tenant.is_blocked, tenant.is_changed) = (room.is_err(), false);
        for ready in &mut tenant.ready {
            let (priority, turn_end) = (ready.priority, ready.turn_end.take());
            match (ready.head, ready.queued.first()) {
                (Some((lane, weight)), _) if room.is_err() => {
                    lists.remove(lane_states, priority, lane);
                    ready.queued.push(lane_states, lane, true);
                    (ready.head, lane_states[lane].place) = (None, Place::Queued(priority));
                    (heads, weights) = (heads - 1, weights - u64::from(weight));
                }
                (None, Some(lane)) if room.is_ok() => {
                    let clock = clocks[usize::from(priority)];
                    let start = turn_end.unwrap_or(clock);
                    ready.queued.remove(lane_states, lane);
                    lists.push(lane_states, priority, lane, start < clock);
                    (lane_states[lane].place, lane_states[lane].time) =
                        (Place::Ready(priority), start);
                    ready.head = Some((lane, weight));
                    (heads, weights) = (heads + 1, weights + u64::from(weight));
                }
                _ => {}
            }
        }
        tenant.ready.retain(|ready| ready.head.is_some() || ready.queued.count() > 0);
        let queued = if tenant.is_blocked { 0 } else { tenant.queued() };
        let is_timed = tenant.pacing.is_some() || room.is_err();
        (tenants.queued, tenants.heads) =
            (tenants.queued + queued - queued_before, (heads, weights));
        if is_timed {
            self.schedule_tenant(id, room.err().and_then(|(_, until)| until.finite()));
        }
    }
}
