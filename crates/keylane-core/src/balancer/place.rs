//! Decides whether a lane is ready, waiting or idle, and keeps track of the worker that it is assigned to.

use smallvec::SmallVec;

use super::end_lease::EndReason;
use super::lane_state::{LaneState, Place, Transit, UnloggedWait};
use super::{ActiveBalancer, Balancer, KeyStatus, WorkerId};
use crate::ledger::{Key, Lane, LaneId, Lanes, OnOverflow, Queue, Time, WARM_BATCH, Wait};
use crate::limits::IDLE_ASSIGNMENTS;
use crate::prefetch::prefetch;

/// A lane is deep if it has at least `DEEP_EVENTS` events and at least `1 / DEEP_PART` of the backlog. Only deep
/// lanes can become critical.
const DEEP_EVENTS: usize = 16;
const DEEP_PART: u64 = 512;

impl Balancer {
    /// Why a lane may not be leased now, and until when.
    pub(super) fn blocked_by(
        &self,
        queue: &Queue,
        id: LaneId,
        lane: &Lane,
        now: Time,
    ) -> Option<(KeyStatus, Time)> {
        let settings = queue.settings();
        let retry_state = lane.retry_state().map(|retry_state| match retry_state.wait {
            Wait::None => (KeyStatus::Ready, Time::ZERO),
            Wait::Backoff { until } => (KeyStatus::Backoff, until),
            Wait::Delay { until } => (KeyStatus::Delayed, until),
            Wait::Hold { since, retry } => {
                (KeyStatus::Held, since.after(settings.hold_retry.filter(|_| retry)))
            }
        });
        let ahead = |(_, until): &(KeyStatus, Time)| now < *until;
        let delay =
            || lane.events(settings.order).next().map(|(_, slot)| (KeyStatus::Delayed, slot.due()));
        let unlogged = || {
            let applies =
                |it: &&UnloggedWait| it.damage.is_some() || settings.rate_per_key.is_some();
            let wait = self.unlogged_waits.get(&id).filter(applies)?;
            Some((
                if wait.damage.is_some() { KeyStatus::Held } else { KeyStatus::RateLimited },
                wait.until,
            ))
        };
        // A fence takes precedence, so that the lane is placed again when the fence expires.
        let fence = self.fences.until(id).map(|until| (KeyStatus::Handover, until));
        let claimed = queue.claimed_until(lane).map(|until| (KeyStatus::InFlight, until));
        let logged = || {
            claimed.filter(ahead).or(retry_state.filter(ahead)).or_else(|| delay().filter(ahead))
        };
        let debounce = || Some((KeyStatus::Debounced, self.debounced_until(settings, id, lane)?));
        let paced = || debounce().filter(ahead).or_else(|| unlogged().filter(ahead));
        let stalled =
            || self.stalls.contains(lane.key()).then_some((KeyStatus::OutboxFull, Time::MAX));
        let moving = || {
            let waits = queue.is_growing()
                && lane.depth() > 0
                && match self.lane_states[id].transit {
                    Transit::None | Transit::Arrived => false,
                    Transit::Leaving | Transit::Parked => true,
                    Transit::Awaited => queue.arrival().is_some_and(|it| it.awaits(lane.key())),
                };
            waits.then_some((KeyStatus::Moving, Time::MAX))
        };
        fence.filter(ahead).or_else(logged).or_else(stalled).or_else(paced).or_else(moving)
    }

    /// Where a lane that is not leased belongs, and until when if it waits.
    pub(super) fn due_place(
        &self,
        queue: &Queue,
        id: LaneId,
        applied: u64,
        now: Time,
    ) -> (Place, Option<Time>) {
        let (lane, lane_state) = (&queue.lanes()[id], &self.lane_states[id]);
        if lane_state.pending_batch > applied {
            return (Place::Nowhere, None);
        }
        if let Some((_, until)) = self.blocked_by(queue, id, lane, now) {
            return (Place::Waiting, Some(until));
        }
        // A deferred lane whose priority has dropped becomes ready again, because its worker may not take that
        // priority.
        let deferring = matches!(lane_state.place, Place::Deferred(priority) if priority <= lane.top_priority())
            && queue.settings().on_overflow == OnOverflow::Defer;
        let place = match lane.depth() {
            0 if lane_state.owner.is_some() => Place::Idle,
            0 => Place::Nowhere,
            _ if lane
                .retry_state()
                .is_some_and(|retry_state| retry_state.isolation_limit.is_some()) =>
            {
                Place::Suspect
            }
            _ if deferring => Place::Deferred(lane.top_priority()),
            _ => Place::Ready(lane.top_priority()),
        };
        (place, None)
    }

    /// Whether the lane will wait a long time for its next turn: more lanes are ahead of it than are leased.
    pub(super) fn has_long_wait(&self, queue: &Queue, lane: LaneId) -> bool {
        let lanes = queue.lanes();
        let tenant = lanes.tenants().of(lane).and_then(|id| self.tenants.get(lanes, id));
        let ahead = self.ready.list(lanes[lane].top_priority()).count()
            + tenant.map_or(0, |tenant| tenant.queued());
        !self.lane_states[lane].critical && ahead > self.leases.count()
    }

    /// Removes from `pushed` the lanes that need no placing, because they are already in the right ready list.
    pub fn drop_unchanged(&self, queue: &Queue, pushed: &mut Vec<LaneId>) {
        let (lanes, backlog) = (queue.lanes(), queue.lanes().totals().events);
        if queue.settings().debounce.is_some() {
            return;
        }
        self.warm_states(pushed);
        pushed.retain(|id| {
            self.lane_states.get(*id).is_none_or(|lane_state| {
                lane_state.place.unqueued() != Place::Ready(lanes[*id].top_priority())
                    || lanes[*id].has_marks()
                    || (!lane_state.deep && is_deep(lanes[*id].depth(), backlog))
            })
        });
    }

    fn warm_states(&self, lanes: &[LaneId]) {
        lanes.iter().filter_map(|lane| self.lane_states.get(*lane)).for_each(prefetch);
    }

    /// Takes a lane out of whichever list it is in, and puts it in another. A tenant's lane that is to be ready is
    /// queued, until the tenant's review.
    pub(super) fn relink(&mut self, lanes: &Lanes, lane: LaneId, mut place: Place, mut time: Time) {
        let (lane_state, tenant) = (self.lane_states[lane], lanes.tenants().of(lane));
        let owner = || lane_state.owner.expect("a deferred lane has an owner");
        match lane_state.place {
            Place::Nowhere | Place::Leased(_) => {}
            Place::Idle => self.idle.remove(&mut self.lane_states, lane),
            Place::Ready(priority) => {
                self.ready.remove(&mut self.lane_states, priority, lane);
                tenant.into_iter().for_each(|id| self.remove_head(lanes, id, priority, lane));
            }
            Place::Queued(priority) => self.dequeue(lanes, priority, lane),
            Place::Deferred(priority) => {
                self.workers[owner()].deferred.remove(&mut self.lane_states, priority, lane)
            }
            Place::Suspect => self.suspects.remove(&mut self.lane_states, lane),
            Place::Waiting => drop(self.wakeups.remove(&(lane_state.time, lane))),
        }
        match place {
            Place::Nowhere => {}
            Place::Leased(_) => self.set_busy(lanes, lane, true),
            Place::Idle => self.idle.push(&mut self.lane_states, lane, false),
            Place::Ready(priority) | Place::Queued(priority) => match tenant {
                Some(id) if !lane_state.critical => {
                    self.enqueue(lanes, id, priority, lane, lane_state.to_front);
                    place = Place::Queued(priority);
                }
                _ => {
                    let at_front = lane_state.to_front || lane_state.critical;
                    self.ready.push(&mut self.lane_states, priority, lane, at_front);
                    (place, time) =
                        (Place::Ready(priority), self.tenants.clocks[usize::from(priority)]);
                }
            },
            Place::Deferred(priority) => {
                self.workers[owner()].deferred.push(&mut self.lane_states, priority, lane, false)
            }
            Place::Suspect => self.suspects.push(&mut self.lane_states, lane, false),
            Place::Waiting => self.wakeups.extend(time.finite().map(|time| (time, lane))),
        }
        let lane_state = &mut self.lane_states[lane];
        (lane_state.place, lane_state.time) = (place, time);
        lane_state.to_front &= place == Place::Nowhere;
    }
}

impl ActiveBalancer<'_> {
    /// Places these lanes again, after the ledger has changed them.
    pub fn place_lanes(&mut self, lanes: impl IntoIterator<Item = LaneId>) {
        self.fit_lane_states();
        let mut lanes = lanes.into_iter().peekable();
        while lanes.peek().is_some() {
            let some: SmallVec<[_; WARM_BATCH]> = lanes.by_ref().take(WARM_BATCH).collect();
            self.warm(&some);
            for lane in some {
                // A lane that is listed twice may have been freed the first time.
                if self.queue.lanes().get(lane).is_none() {
                    continue;
                }
                // The new events may be waiting for an ack whose record is being delayed.
                if self.state.lane_states[lane].pending_batch == self.context.draft.sequence()
                    && !self.state.has_long_wait(self.queue, lane)
                {
                    self.context.draft.cancel_delay();
                }
                self.place(lane);
            }
        }
    }

    /// Loads lanes and their states into the CPU cache, ahead of their use.
    pub(super) fn warm(&self, lanes: &[LaneId]) {
        self.state.warm_states(lanes);
        self.queue.lanes().warm_fronts(lanes);
        self.state.tenants.warm(self.queue.lanes(), lanes);
    }

    /// Finds or creates a key's lane. A key without one may still have a push that is not yet applied.
    pub(super) fn open_lane(&mut self, key: Key<'_>) -> LaneId {
        let lane = self.queue.lanes_mut().open(key);
        self.fit_lane_states();
        lane
    }

    pub(super) fn fit_lane_states(&mut self) {
        self.state.lane_states.fit(self.queue.lanes().bound());
    }

    /// Moves a lane to the list where it belongs. A lane that is already there keeps its position.
    pub(super) fn place(&mut self, lane: LaneId) {
        if !self.state.fences.is_empty() {
            self.expire_fences(lane);
        }
        if self.queue.lanes()[lane].has_marks() {
            self.drop_superseded(lane, false);
        }
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        let (lane_state, depth) = (&mut state.lane_states[lane], lanes[lane].depth());
        if !lane_state.deep && is_deep(depth, lanes.totals().events) {
            lane_state.deep = true;
            state.deep.push(lane);
        }
        if let Place::Leased(at) = lane_state.place {
            // A timer's event can be cancelled between its grant and the record of its send.
            let lease = &state.leases[at];
            return match lease.sent == 0 && lanes[lane].slot(lease.run[0].0).is_none() {
                true => self.end_lease(at, EndReason::Withdrawn),
                false => self.offer_more(at),
            };
        }
        let running_until = state.fences.until(lane).max(self.queue.claimed_until(&lanes[lane]));
        state.set_busy(lanes, lane, running_until.is_some_and(|until| self.now < until));
        if !state.unlogged_waits.is_empty() {
            let first = || lanes[lane].events(self.queue.settings().order).next().map(|it| it.0);
            let over = |wait: &UnloggedWait| {
                wait.until <= self.now
                    || (wait.damage.is_none() && self.queue.settings().rate_per_key.is_none())
                    || wait.damage.as_ref().is_some_and(|(event, _)| Some(*event) != first())
            };
            if state.unlogged_waits.get(&lane).is_some_and(over) {
                state.unlogged_waits.remove(&lane);
            }
        }
        let (place, until) = state.due_place(self.queue, lane, self.context.applied, self.now);
        let lane_state = &state.lane_states[lane];
        if place != lane_state.place.unqueued()
            || until.is_some_and(|until| until != lane_state.time)
        {
            state.relink(lanes, lane, place, until.unwrap_or(self.now));
        }
        if depth > 0 || state.lane_states[lane].pending_batch > self.context.applied {
            return;
        }
        state.burst_starts.remove(&lane);
        if place == Place::Nowhere && state.fences.until(lane).is_none() {
            state.lane_states[lane] = LaneState::NEW;
            self.queue.lanes_mut().forget(lane);
            // Usually a new key soon takes the place. Those that leave for a new partition are not replaced.
            if self.queue.split().is_some() {
                state.lane_states.shrink_page(lane, self.queue.lanes().used_in_page_of(lane));
            }
        } else if state.idle.count() > IDLE_ASSIGNMENTS {
            self.drop_longest_idle();
        }
    }

    /// Ends the assignment of the lane that has been idle longest.
    pub(super) fn drop_longest_idle(&mut self) {
        let state = &mut *self.state;
        let Some(lane) = state.idle.first() else { return };
        if state.idle_dropped.is_multiple_of(WARM_BATCH) {
            let next: SmallVec<[_; WARM_BATCH]> =
                state.idle.iter(&state.lane_states).take(WARM_BATCH).collect();
            self.queue.lanes().warm_entries(&next);
        }
        state.idle_dropped += 1;
        self.assign(lane, None);
        self.place(lane);
    }

    /// Changes a lane's worker. Unless it is being leased, it must be placed afterwards.
    pub(super) fn assign(&mut self, lane: LaneId, owner: Option<WorkerId>) {
        if matches!(self.state.lane_states[lane].place, Place::Deferred(_)) {
            self.state.relink(self.queue.lanes(), lane, Place::Nowhere, self.now);
        }
        let lane_state = &mut self.state.lane_states[lane];
        lane_state.returning = false;
        if let Some(old) = std::mem::replace(&mut lane_state.owner, owner) {
            self.state.workers[old].assigned -= 1;
            self.remove_if_unused(old);
        }
        if let Some(new) = owner {
            self.state.workers[new].assigned += 1;
        }
    }
}

pub(super) fn is_deep(depth: usize, backlog: u64) -> bool {
    depth >= DEEP_EVENTS && depth as u64 * DEEP_PART >= backlog
}
