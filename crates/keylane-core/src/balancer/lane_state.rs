//! The balancer's state for each lane, and the intrusive linked lists that run through it.
//!
//! A lane is in at most one list, and is removed in constant time, so a list never holds a stale entry.

use std::ops::{Index, IndexMut};

use super::WorkerId;
use crate::ledger::{LaneId, PRIORITIES, Time};

/// The scheduling state of a lane, which decides the list that it is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// It has no events and no worker, or waits for a record to be applied.
    #[default]
    Nowhere,
    /// It is assigned to a worker, and has had no events since [`LaneState::time`].
    Idle,
    /// It waits for a worker, at this priority. [`LaneState::time`] is its start on the clock of turns.
    Ready(u8),
    /// It is ready, and waits behind other lanes of its tenant or for the tenant's limit.
    Queued(u8),
    /// It waits for its assigned worker, at this priority.
    Deferred(u8),
    /// It waits for a worker with a small enough inbox.
    Suspect,
    /// It waits until [`LaneState::time`], which may be never.
    Waiting,
    /// The lease has this position in the table of leases.
    Leased(u32),
}

impl Place {
    /// The same place, except that a queued lane counts as ready.
    #[inline]
    pub fn unqueued(self) -> Self {
        if let Self::Queued(priority) = self { Self::Ready(priority) } else { self }
    }
}

/// Where a lane stands while its queue grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transit {
    None,
    /// It is about to move to a new partition, and gets no more leases here.
    Leaving,
    /// The same, but it moves only when the scan reaches it.
    Parked,
    /// In a new partition: the parent may have older events of its key.
    Awaited,
    /// In a new partition: the parent has said that it has nothing more for its key.
    Arrived,
}

const NIL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) struct LaneState {
    pub place: Place,
    pub time: Time,
    /// The worker that the lane is assigned to.
    pub owner: Option<WorkerId>,
    /// The sequence number of the last batch with a record for this lane.
    pub pending_batch: u64,
    /// Its last lease went to the worker that it is assigned to.
    pub returning: bool,
    /// Its lease ended without being worked on, so it goes to the front of the ready list.
    pub to_front: bool,
    /// It is among [`super::Balancer::deep`].
    pub deep: bool,
    /// It is so deep that it decides when the backlog is done.
    pub critical: bool,
    /// It counts toward the concurrency of its tenant and its queue.
    pub busy: bool,
    pub transit: Transit,
    previous: u32,
    next: u32,
}

impl LaneState {
    /// The state of a lane that the balancer has not seen.
    pub const NEW: Self = Self {
        place: Place::Nowhere,
        time: Time::ZERO,
        owner: None,
        pending_batch: 0,
        returning: false,
        to_front: false,
        deep: false,
        critical: false,
        busy: false,
        transit: Transit::None,
        previous: 0,
        next: 0,
    };
}

pub(super) const PAGE: usize = 128;

/// The state of every lane. Pages are allocated on first write, so that millions of lanes never need one large
/// allocation or copy.
#[derive(Default)]
pub(super) struct LaneStates(pub Vec<Option<Box<[LaneState; PAGE]>>>);

impl LaneStates {
    /// Resizes the table to hold the lanes below `bound`.
    pub fn fit(&mut self, bound: usize) {
        self.0.resize(bound.div_ceil(PAGE), None);
    }

    pub fn get(&self, lane: LaneId) -> Option<&LaneState> {
        Some(&self.0.get(lane.0 as usize / PAGE)?.as_ref()?[lane.0 as usize % PAGE])
    }
}

impl Index<LaneId> for LaneStates {
    type Output = LaneState;

    fn index(&self, lane: LaneId) -> &LaneState {
        self.get(lane).unwrap_or(&LaneState::NEW)
    }
}

impl IndexMut<LaneId> for LaneStates {
    #[inline]
    fn index_mut(&mut self, lane: LaneId) -> &mut LaneState {
        #[cold]
        fn new_page() -> Box<[LaneState; PAGE]> {
            Box::new([LaneState::NEW; PAGE])
        }
        &mut self.0[lane.0 as usize / PAGE].get_or_insert_with(new_page)[lane.0 as usize % PAGE]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    first: u32,
    last: u32,
    count: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { first: NIL, last: NIL, count: 0 }
    }
}

impl List {
    pub fn count(&self) -> usize {
        self.count as usize
    }

    pub fn first(&self) -> Option<LaneId> {
        (self.first != NIL).then_some(LaneId(self.first))
    }

    pub fn push(&mut self, lane_states: &mut LaneStates, lane: LaneId, at_front: bool) {
        let (previous, next) = if at_front { (NIL, self.first) } else { (self.last, NIL) };
        self.link(lane_states, previous, lane.0);
        self.link(lane_states, lane.0, next);
        self.count += 1;
    }

    pub fn remove(&mut self, lane_states: &mut LaneStates, lane: LaneId) {
        let LaneState { previous, next, .. } = lane_states[lane];
        self.link(lane_states, previous, next);
        self.count -= 1;
    }

    pub fn iter<'a>(&self, lane_states: &'a LaneStates) -> impl Iterator<Item = LaneId> + use<'a> {
        std::iter::successors(self.first(), |lane| {
            Some(lane_states[*lane].next).filter(|next| *next != NIL).map(LaneId)
        })
    }

    fn link(&mut self, lane_states: &mut LaneStates, before: u32, after: u32) {
        *(if before == NIL { &mut self.first } else { &mut lane_states[LaneId(before)].next }) =
            after;
        *(if after == NIL { &mut self.last } else { &mut lane_states[LaneId(after)].previous }) =
            before;
    }
}

/// A list for each priority.
#[derive(Clone, Debug, Default)]
pub(super) struct PriorityLists {
    lists: [List; PRIORITIES],
    /// A bit for each list that is not empty.
    occupied: u16,
}

impl PriorityLists {
    pub fn occupied(&self) -> u16 {
        self.occupied
    }

    pub fn count(&self) -> usize {
        self.lists.iter().map(List::count).sum()
    }

    pub fn list(&self, priority: u8) -> &List {
        &self.lists[usize::from(priority)]
    }

    pub fn push(
        &mut self,
        lane_states: &mut LaneStates,
        priority: u8,
        lane: LaneId,
        at_front: bool,
    ) {
        self.lists[usize::from(priority)].push(lane_states, lane, at_front);
        self.occupied |= 1 << priority;
    }

    pub fn remove(&mut self, lane_states: &mut LaneStates, priority: u8, lane: LaneId) {
        self.lists[usize::from(priority)].remove(lane_states, lane);
        if self.list(priority).count == 0 {
            self.occupied &= !(1 << priority);
        }
    }
}
