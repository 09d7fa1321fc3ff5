//! Changes that affect every lane. They are made one slice at a time, so that the shard keeps serving requests.

use std::ops::Range;

use super::lane_state::Place;
use super::{ActiveBalancer, Note, WorkerId};
use crate::ledger::LaneId;

/// The lanes that one step visits. This takes a few milliseconds if none of them is in the CPU cache.
pub(super) const SLICE: usize = 8192;

/// A pass over all lanes. If another pass is requested while one is running, it starts when that one finishes.
#[derive(Default)]
pub(super) struct Pass {
    cursor: usize,
    finished: u64,
    wanted: u64,
}

impl Pass {
    pub fn is_due(&self) -> bool {
        self.finished < self.wanted
    }

    /// Requests a full pass. Returns the value that `finished` will have when it is complete.
    fn request(&mut self) -> u64 {
        self.wanted = self.finished + 1 + u64::from(self.cursor > 0);
        self.wanted
    }

    fn next_slice(&mut self, bound: usize) -> Range<usize> {
        let slice = self.cursor.min(bound)..bound.min(self.cursor + SLICE);
        self.cursor = if slice.end < bound { slice.end } else { 0 };
        self.finished += u64::from(self.cursor == 0);
        slice
    }
}

fn lanes(slice: Range<usize>) -> impl Iterator<Item = LaneId> {
    slice.map(|number| LaneId(number as u32))
}

impl ActiveBalancer<'_> {
    /// Starts placing every lane again, after a change to the settings or to an unknown set of lanes.
    pub fn place_all_lanes(&mut self) {
        self.update_graces();
        self.state.placing.request();
        self.place_slice();
    }

    /// Drops all of a worker's assignments.
    pub(super) fn unassign_all(&mut self, worker: WorkerId, reason: &'static str) {
        let (bound, state) = (self.queue.lanes().bound(), &mut *self.state);
        if state.workers[worker].assigned == 0 {
            return;
        }
        if bound <= SLICE {
            return self.unassign(0..bound, |_, owner| (owner == worker).then_some(reason));
        }
        state.workers[worker].unassigned_by = (state.unassigning.request(), reason);
    }

    pub(super) fn continue_passes(&mut self) {
        if self.state.placing.is_due() {
            self.place_slice();
        }
        if self.state.unassigning.is_due() {
            let finished = self.state.unassigning.finished;
            let slice = self.state.unassigning.next_slice(self.queue.lanes().bound());
            self.unassign(slice, |balancer, owner| {
                let (pass, reason) = balancer.state.workers[owner].unassigned_by;
                (finished < pass).then_some(reason)
            });
        }
    }

    fn place_slice(&mut self) {
        let slice = self.state.placing.next_slice(self.queue.lanes().bound());
        self.place_lanes(lanes(slice.clone()));
        // The queue's defaults for tenants may have changed.
        let (state, all) = (&mut *self.state, self.queue.lanes());
        for id in lanes(slice).filter_map(|lane| all.tenants().of(lane)) {
            state.tenants.change(all, &state.lane_states, id);
        }
    }

    /// Drops the assignments in `slice` for which `reason` returns an explanation.
    fn unassign(
        &mut self,
        slice: Range<usize>,
        reason: impl Fn(&Self, WorkerId) -> Option<&'static str>,
    ) {
        for lane in lanes(slice) {
            let Some(owner) = self.state.lane_states[lane].owner else { continue };
            let Some(reason) = reason(self, owner) else { continue };
            if self.state.lane_states[lane].place != Place::Idle {
                self.note(Note::MOVED, Some(lane), Some(owner), reason);
            }
            self.assign(lane, None);
            self.place(lane);
        }
    }
}
