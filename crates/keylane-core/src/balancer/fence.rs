//! Fences: keys whose lease the server has ended while a handler may still be running.
//!
//! The worker may not learn of the loss at once. So the key goes to no worker until the old one releases it, or
//! until the old one knows by its own clock that the lease is over.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{ActiveBalancer, Balancer, Token, WorkerId};
use crate::ledger::{EventId, HolderChange, LaneId, Time};

#[derive(Clone, Copy, Debug)]
pub(super) struct Fence {
    pub holder: WorkerId,
    /// No worker gets the key before this time. If the holder is one that releases lost leases, the fence then
    /// stays until that release, and excludes only the holder.
    pub until: Time,
    /// The lease's last event. An ack of it shows that the handler has returned.
    pub last: EventId,
    /// The lease's events are already finished, so such an ack is a repeat and is not reported as stale.
    pub finished: bool,
    /// The lease is in the ledger, which keeps the key fenced through a restart.
    pub logged: bool,
}

#[derive(Default)]
pub(super) struct Fences {
    pub by_lane: BTreeMap<(LaneId, Token), Fence>,
    lanes: BTreeMap<Token, LaneId>,
}

/// The keys of `Fences::by_lane` that belong to one lane.
fn keys_of(lane: LaneId) -> RangeInclusive<(LaneId, Token)> {
    (lane, Token(0))..=(lane, Token(u64::MAX))
}

impl Fences {
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn get(&self, token: Token) -> Option<(LaneId, &Fence)> {
        let lane = *self.lanes.get(&token)?;
        Some((lane, &self.by_lane[&(lane, token)]))
    }

    /// The fences of one worker, in order of lane.
    pub fn held_by(&self, worker: WorkerId) -> Vec<(LaneId, Token)> {
        let held = self.by_lane.iter().filter(|(_, fence)| fence.holder == worker);
        held.map(|(key, _)| *key).collect()
    }

    pub fn on(&self, lane: LaneId) -> impl Iterator<Item = (Token, &Fence)> {
        self.by_lane.range(keys_of(lane)).map(|((_, token), fence)| (*token, fence))
    }

    /// When the lane may be leased again.
    #[inline]
    pub fn until(&self, lane: LaneId) -> Option<Time> {
        if self.is_empty() {
            return None;
        }
        self.on(lane).map(|(_, fence)| fence.until).max()
    }

    /// Whether the worker may still have a handler on the lane.
    #[inline]
    pub fn keeps_out(&self, lane: LaneId, worker: WorkerId) -> bool {
        !self.is_empty() && self.on(lane).any(|(_, fence)| fence.holder == worker)
    }
}

impl ActiveBalancer<'_> {
    /// Adds a fence for a token that has none. The caller must place the lane afterwards.
    pub(super) fn add_fence(&mut self, lane: LaneId, token: Token, fence: Fence) {
        self.state.workers[fence.holder].fences += 1;
        self.state.fences.lanes.insert(token, lane);
        self.state.fences.by_lane.insert((lane, token), fence);
    }

    /// Removes a fence because its holder has reported that the handler returned.
    pub(super) fn lift_fence(&mut self, token: Token) {
        if let Some(lane) = self.remove_fence(token) {
            self.place(lane);
        }
    }

    /// Removes the lane's expired fences, except those whose holder will still send a release.
    pub(super) fn expire_fences(&mut self, lane: LaneId) {
        let over = |fence: &Fence| {
            fence.until <= self.now && !self.state.workers[fence.holder].releases_lost_leases()
        };
        let fences = self.state.fences.on(lane).filter(|(_, fence)| over(fence));
        for token in fences.map(|(token, _)| token).collect::<Vec<_>>() {
            self.remove_fence(token);
        }
    }

    /// Finds another worker for a lane whose chosen worker is fenced out. If there is none, the lane waits.
    pub(super) fn substitute(&mut self, lane: LaneId) -> Option<WorkerId> {
        let (target, priority) =
            (self.queue.settings().inbox_target, self.queue.lanes()[lane].top_priority());
        self.reindex_workers();
        let Balancer { workers, fences, .. } = &*self.state;
        let found = workers.least_loaded(priority, |id| !fences.keeps_out(lane, id));
        if found.is_none() {
            for (_, fence) in self.state.fences.by_lane.range_mut(keys_of(lane)) {
                fence.until = self.now + target;
            }
            self.place(lane);
        }
        found
    }

    fn remove_fence(&mut self, token: Token) -> Option<LaneId> {
        let lane = self.state.fences.lanes.remove(&token)?;
        let fence = self.state.fences.by_lane.remove(&(lane, token))?;
        if fence.logged {
            self.log_holders(HolderChange::Returned(token.0));
        }
        self.state.workers[fence.holder].fences -= 1;
        self.remove_if_unused(fence.holder);
        Some(lane)
    }
}
