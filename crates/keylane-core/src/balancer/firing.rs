//! Decides which timers and schedules fire next. The shard then gives their events bodies, and proposes them.
//!
//! One slice of each is under way at a time. While workers are behind, timers fire only as fast as they are taken,
//! so that a million of them do not all get ahead of the next pushed event.

use std::collections::VecDeque;
use std::time::Duration;

use super::lane_state::Place;
use super::rescan::SLICE;
use super::{ActiveBalancer, Balancer, Effect};
use crate::ledger::{EventId, LaneId, Queue, Time, TimerCursor};
use crate::limits::BATCH_BYTES;

/// The most timers and schedules in one slice. Each takes the shard less than a millisecond.
const SLICE_TIMERS: usize = 256;
const SLICE_SCHEDULES: usize = 64;
/// Fired lanes may fill the ready list with this much of the workers' time, and at least with this many lanes. They
/// may also match the number of the other ready lanes.
const READY_TIME: Duration = Duration::from_millis(10);
const READY_LANES: usize = 64;
/// If no fired lane is taken for this long, they stop counting. They may have a priority that no worker takes.
const READY_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a slice for which the server had no disk or memory.
const FULL_PAUSE: Duration = Duration::from_secs(1);

/// What fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Timers,
    Schedules,
}

/// Where the last slice of one source is.
#[derive(Clone, Copy, Default)]
enum Slice {
    #[default]
    Done,
    WithShard,
    /// In the batch with this sequence number.
    Proposed(u64),
    Refused(Time),
}

#[derive(Default)]
pub(super) struct Firing {
    slices: [Slice; 2],
    /// The lanes of fired timers that may still be in the ready list, in order, and when one last left it.
    ready: VecDeque<LaneId>,
    progress: Time,
    /// Timers are due, and wait for those lanes.
    is_held: bool,
    /// While the queue grows: the timers before this are due, and wait for their keys to move.
    search_start: Option<TimerCursor>,
}

impl Balancer {
    /// Notes that a record of this time has been applied. It may have set a timer that was due then.
    #[inline]
    pub fn timers_may_be_due(&mut self, time: Time) {
        if let Some(start) = &mut self.firing.search_start {
            *start = (*start).min((time.as_micros() / 1000 * 1000, EventId(0)));
        }
    }

    /// Notes that keys have arrived, so that their timers may fire.
    pub(super) fn search_all_timers(&mut self) {
        self.firing.search_start = None;
    }

    /// When the next slice may start, unless it waits for some input.
    pub(super) fn next_firing(&self, queue: &Queue, source: Source, applied: u64) -> Option<Time> {
        let due = match source {
            Source::Timers if self.firing.is_held => self.firing.progress + READY_TIMEOUT,
            Source::Timers => match self.firing.search_start {
                None => queue.timers().next_due()?,
                Some(start) => queue.timers().by_due(start).next()?.1.slot.due(),
            },
            Source::Schedules => queue.schedules().by_due().next()?.1.finite()?,
        };
        match self.firing.slices[source as usize] {
            _ if queue.partition().retired || queue.is_closed() => None,
            Slice::WithShard => None,
            Slice::Proposed(batch) if batch > applied => None,
            Slice::Refused(at) => Some(due.max(at + FULL_PAUSE)),
            Slice::Done | Slice::Proposed(_) => Some(due),
        }
    }
}

impl ActiveBalancer<'_> {
    /// Hands the timers and schedules that are due to the shard.
    #[inline]
    pub(super) fn fire(&mut self) {
        self.state.firing.is_held = false;
        self.state.firing.search_start.take_if(|_| !self.queue.is_growing());
        self.forget_taken_lanes();
        let is_due = |this: &Self, source| {
            let next = this.state.next_firing(this.queue, source, this.context.applied);
            next.is_some_and(|due| due <= this.now)
        };
        if is_due(self, Source::Timers) {
            self.fire_timers();
        }
        if is_due(self, Source::Schedules) {
            let due = self.queue.schedules().by_due().take_while(|(_, due)| *due <= self.now);
            let slice = due.take(SLICE_SCHEDULES).map(|(schedule, due)| (schedule.clone(), due));
            self.start_slice(Source::Schedules, Effect::FireSchedules(slice.collect()));
        }
    }

    fn fire_timers(&mut self) {
        let (room, start) = (self.room_for_timers(), self.state.firing.search_start);
        let (mut slice, mut moving, mut bytes) = (Vec::new(), Vec::new(), 0);
        let all = self.queue.timers().by_due(start.unwrap_or_default()).take(SLICE);
        for ((due, id), timer) in all.take_while(|(_, timer)| timer.slot.due() <= self.now) {
            if self.queue.is_leaving(timer.key()) || self.awaits_key(timer.key()) {
                moving.push(timer.key().to_owned());
                if slice.is_empty() {
                    self.state.firing.search_start = Some((due, EventId(id.0 + 1)));
                }
            } else if slice.len() < room && bytes < BATCH_BYTES / 2 {
                bytes += timer.slot.size() as usize + timer.key().len();
                slice.push(timer.clone());
            } else {
                break;
            }
        }
        for key in &moving {
            if self.queue.is_leaving(key) { self.hurry(key) } else { self.ask_for_timers(key) }
        }
        match slice.is_empty() {
            true => self.state.firing.is_held = moving.is_empty(),
            false => self.start_slice(Source::Timers, Effect::FireTimers(slice)),
        }
    }

    /// The shard calls this when it has added a slice to the next batch, or has no room for it.
    pub fn end_slice(&mut self, source: Source, is_proposed: bool) {
        self.state.firing.slices[source as usize] = match is_proposed {
            true => Slice::Proposed(self.context.draft.sequence()),
            false => Slice::Refused(self.now),
        };
    }

    /// Notes the lanes that a slice of timers has joined.
    pub fn timers_fired(&mut self, lanes: &[LaneId]) {
        let firing = &mut self.state.firing;
        if firing.ready.is_empty() {
            firing.progress = self.now;
        }
        firing.ready.extend(lanes);
    }

    fn start_slice(&mut self, source: Source, effect: Effect) {
        self.state.firing.slices[source as usize] = Slice::WithShard;
        self.effect(effect);
    }

    fn forget_taken_lanes(&mut self) {
        let Balancer { firing, lane_states, .. } = &mut *self.state;
        let has_left = |lane: &mut LaneId| !matches!(lane_states[*lane].place, Place::Ready(_));
        while firing.ready.pop_front_if(has_left).is_some() {
            firing.progress = self.now;
        }
        if firing.progress + READY_TIMEOUT <= self.now || firing.ready.is_empty() {
            firing.ready = VecDeque::new();
        }
    }

    fn room_for_timers(&mut self) -> usize {
        let is_served = self.granting_enabled()
            && (!self.state.leases.is_empty() || self.state.workers.with_room().next().is_some());
        if !is_served {
            self.state.firing.ready.clear();
            return SLICE_TIMERS;
        }
        let rate: f64 = self.state.workers.values().map(|worker| worker.rate()).sum();
        let (fired, ready) = (self.state.firing.ready.len(), self.state.ready.count());
        let allowed = ((rate * READY_TIME.as_secs_f64()) as usize).max(READY_LANES);
        allowed.max(ready.saturating_sub(fired)).saturating_sub(fired).min(SLICE_TIMERS)
    }
}
