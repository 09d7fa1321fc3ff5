//! Where a lane stands: ready, waiting or idle. And whose it is.

use smallvec::SmallVec;

use super::list::{Place, Spot};
use super::{Balancer, KeyStatus, Turn, WorkerId};
use crate::ledger::{Lane, LaneId, Mark, OnOverflow, Queue, Time, WARMED, Wait};
use crate::limits::IDLE_ASSIGNMENTS;

/// A lane is watched as deep from this many events, if that is at least this part of the backlog.
const DEEP_EVENTS: usize = 16;
const DEEP_PART: u64 = 512;

/// A wait that only this leader knows of.
#[derive(Clone, Debug)]
pub(super) struct Pause {
    pub until: Time,
    /// The first event, and what is wrong with its body. `None` if the wait is for `rate_per_key`.
    pub damage: Option<(Mark, String)>,
}

impl Balancer {
    /// Why a lane may not be leased now, and until when.
    pub(super) fn obstacle(
        &self,
        queue: &Queue,
        id: LaneId,
        lane: &Lane,
        now: Time,
    ) -> Option<(KeyStatus, Time)> {
        let settings = queue.settings();
        let trouble = lane.trouble().map(|trouble| match trouble.wait {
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
        let pause = || {
            let applies = |it: &&Pause| it.damage.is_some() || settings.rate_per_key.is_some();
            let pause = self.pauses.get(&id).filter(applies)?;
            Some((
                if pause.damage.is_some() { KeyStatus::Held } else { KeyStatus::RateLimited },
                pause.until,
            ))
        };
        // First, so that the lane is placed again when the fence runs out.
        let fence = self.fences.until(id).map(|until| (KeyStatus::Handover, until));
        let logged = || trouble.filter(ahead).or_else(|| delay().filter(ahead));
        fence.filter(ahead).or_else(logged).or_else(|| pause().filter(ahead))
    }

    /// Where a lane that is not leased belongs, and until when if it waits.
    pub(super) fn due_place(
        &self,
        queue: &Queue,
        id: LaneId,
        applied: u64,
        now: Time,
    ) -> (Place, Option<Time>) {
        let (lane, spot) = (&queue.lanes()[id], &self.spots[id]);
        if spot.settles > applied {
            return (Place::Nowhere, None);
        }
        if let Some((_, until)) = self.obstacle(queue, id, lane, now) {
            return (Place::Waiting, Some(until));
        }
        // Its worker may not take it at a lower priority.
        let deferring = matches!(spot.place, Place::Deferred(rank) if rank <= lane.rank())
            && queue.settings().on_overflow == OnOverflow::Defer;
        let place = match lane.depth() {
            0 if spot.owner.is_some() => Place::Idle,
            0 => Place::Nowhere,
            _ if lane.trouble().is_some_and(|trouble| trouble.company.is_some()) => Place::Suspect,
            _ if deferring => Place::Deferred(lane.rank()),
            _ => Place::Ready(lane.rank()),
        };
        (place, None)
    }

    /// Whether more lanes are in line at this one's priority than are leased.
    pub(super) fn has_long_wait(&self, queue: &Queue, lane: LaneId) -> bool {
        !self.spots[lane].pressing
            && self.ready.list(queue.lanes()[lane].rank()).count() > self.leases.count()
    }

    /// Of the lanes that a push has added to, drops those that stay in line just as they were.
    pub fn pass_over_waiting(&self, queue: &Queue, pushed: &mut Vec<LaneId>) {
        let (lanes, backlog) = (queue.lanes(), queue.lanes().totals().events);
        pushed.retain(|id| {
            self.spots.get(*id).is_none_or(|spot| {
                spot.place != Place::Ready(lanes[*id].rank())
                    || (!spot.deep && is_deep(lanes[*id].depth(), backlog))
            })
        });
    }

    /// Takes a lane out of whichever list it is in, and puts it in another.
    pub(super) fn relink(&mut self, lane: LaneId, place: Place, time: Time) {
        let Self { spots, ready, idle, suspects, timers, workers, .. } = self;
        let spot = spots[lane];
        let owner = || spot.owner.expect("a deferred lane has an owner");
        match spot.place {
            Place::Nowhere | Place::Leased(_) => {}
            Place::Idle => idle.remove(spots, lane),
            Place::Ready(rank) => ready.remove(spots, rank, lane),
            Place::Deferred(rank) => workers[owner()].deferred.remove(spots, rank, lane),
            Place::Suspect => suspects.remove(spots, lane),
            Place::Waiting => drop(timers.remove(&(spot.time, lane))),
        }
        match place {
            Place::Nowhere | Place::Leased(_) => {}
            Place::Idle => idle.push(spots, lane, false),
            Place::Ready(rank) => ready.push(spots, rank, lane, spot.eager || spot.pressing),
            Place::Deferred(rank) => workers[owner()].deferred.push(spots, rank, lane, false),
            Place::Suspect => suspects.push(spots, lane, false),
            Place::Waiting => timers.extend(time.finite().map(|time| (time, lane))),
        }
        let spot = &mut spots[lane];
        (spot.place, spot.time) = (place, time);
        spot.eager &= place == Place::Nowhere;
    }
}

impl Turn<'_> {
    /// The ledger has changed these lanes.
    pub fn touch(&mut self, lanes: impl IntoIterator<Item = LaneId>) {
        self.fit_spots();
        let mut lanes = lanes.into_iter().peekable();
        while lanes.peek().is_some() {
            let some: SmallVec<[_; WARMED]> = lanes.by_ref().take(WARMED).collect();
            self.warm(&some);
            for lane in some {
                // One that is listed twice may have been forgotten the first time.
                if self.queue.lanes().get(lane).is_none() {
                    continue;
                }
                // What has just come may be waiting for an ack that was in no hurry.
                if self.state.spots[lane].settles == self.context.draft.sequence()
                    && !self.state.has_long_wait(self.queue, lane)
                {
                    self.context.draft.hurry();
                }
                self.place(lane);
            }
        }
    }

    /// Brings lanes that are about to be looked at into the processor's cache, many at a time.
    pub(super) fn warm(&self, lanes: &[LaneId]) {
        let spots = lanes.iter().filter_map(|lane| self.state.spots.get(*lane));
        std::hint::black_box(spots.fold(0, |all, spot| all ^ spot.settles ^ u64::from(spot.deep)));
        self.queue.lanes().warm_fronts(lanes);
    }

    pub(super) fn fit_spots(&mut self) {
        self.state.spots.fit(self.queue.lanes().bound());
    }

    /// Puts a lane where it belongs. One that is there already keeps its turn.
    pub(super) fn place(&mut self, lane: LaneId) {
        if !self.state.fences.is_empty() {
            self.expire_fences(lane);
        }
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        let (spot, depth) = (&mut state.spots[lane], lanes[lane].depth());
        if !spot.deep && is_deep(depth, lanes.totals().events) {
            spot.deep = true;
            state.deep.push(lane);
        }
        if let Place::Leased(at) = spot.place {
            return self.offer_more(at);
        }
        if !state.pauses.is_empty() {
            let first = || lanes[lane].events(self.queue.settings().order).next().map(|it| it.0);
            let over = |pause: &Pause| {
                pause.until <= self.now
                    || (pause.damage.is_none() && self.queue.settings().rate_per_key.is_none())
                    || pause.damage.as_ref().is_some_and(|(event, _)| Some(*event) != first())
            };
            if state.pauses.get(&lane).is_some_and(over) {
                state.pauses.remove(&lane);
            }
        }
        let (place, until) = state.due_place(self.queue, lane, self.context.applied, self.now);
        let spot = &state.spots[lane];
        if place != spot.place || until.is_some_and(|until| until != spot.time) {
            state.relink(lane, place, until.unwrap_or(self.now));
        }
        if depth > 0 || state.spots[lane].settles > self.context.applied {
            return;
        }
        if place == Place::Nowhere && state.fences.until(lane).is_none() {
            state.spots[lane] = Spot::NEW;
            self.queue.lanes_mut().forget(lane);
        } else if state.idle.count() > IDLE_ASSIGNMENTS {
            self.drop_longest_idle();
        }
    }

    /// Ends the assignment of the lane that has been idle longest.
    pub(super) fn drop_longest_idle(&mut self) {
        let state = &mut *self.state;
        let Some(lane) = state.idle.first() else { return };
        if state.idle_dropped.is_multiple_of(WARMED) {
            let next: SmallVec<[_; WARMED]> = state.idle.iter(&state.spots).take(WARMED).collect();
            self.queue.lanes().warm_entries(&next);
        }
        state.idle_dropped += 1;
        self.assign(lane, None);
        self.place(lane);
    }

    /// Changes a lane's worker. Unless it is being leased, it must be placed afterwards.
    pub(super) fn assign(&mut self, lane: LaneId, owner: Option<WorkerId>) {
        if matches!(self.state.spots[lane].place, Place::Deferred(_)) {
            self.state.relink(lane, Place::Nowhere, self.now);
        }
        let spot = &mut self.state.spots[lane];
        spot.warm = false;
        if let Some(old) = std::mem::replace(&mut spot.owner, owner) {
            self.state.workers[old].assigned -= 1;
            self.dismiss_if_done(old);
        }
        if let Some(new) = owner {
            self.state.workers[new].assigned += 1;
        }
    }
}

pub(super) fn is_deep(depth: usize, backlog: u64) -> bool {
    depth >= DEEP_EVENTS && depth as u64 * DEEP_PART >= backlog
}
