//! The balancer's state for each lane, and the intrusive linked lists that run through it.
//!
//! A lane is in at most one list, and is removed in constant time, so a list never holds a stale entry.

use std::ops::{Index, IndexMut};

use super::WorkerId;
use crate::ledger::{EventRef, LANES_PER_PAGE as PAGE, LaneId, PRIORITIES, Time};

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

/// A wait that is not logged, and so ends with this leader.
#[derive(Clone, Debug)]
pub(super) struct UnloggedWait {
    pub until: Time,
    /// The first event, and what is wrong with its body. `None` if the wait is for `rate_per_key`.
    pub damage: Option<(EventRef, String)>,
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

/// The state of every lane. Pages are allocated on first write, so that millions of lanes never need one large
/// allocation or copy.
#[derive(Default)]
pub(super) struct LaneStates(Vec<Option<Page>>);

enum Page {
    Full(Box<[LaneState; PAGE]>),
    /// Most of its lanes have been freed. The next new lane makes it full again.
    Sparse(Box<SparsePage>),
}

struct SparsePage {
    /// A bit for each lane that has an entry in `states`.
    present: u64,
    states: Box<[LaneState]>,
}

impl SparsePage {
    fn position(&self, at: usize) -> Option<usize> {
        (self.present >> at & 1 == 1).then(|| (self.present & !(!0 << at)).count_ones() as usize)
    }
}

impl Page {
    #[inline]
    fn get(&self, at: usize) -> Option<&LaneState> {
        match self {
            Self::Full(states) => Some(&states[at]),
            Self::Sparse(page) => Some(&page.states[page.position(at)?]),
        }
    }
}

impl LaneStates {
    /// Resizes the table to hold the lanes below `bound`.
    pub fn fit(&mut self, bound: usize) {
        self.0.resize_with(bound.div_ceil(PAGE), || None);
    }

    #[inline]
    pub fn get(&self, lane: LaneId) -> Option<&LaneState> {
        self.0.get(lane.0 as usize / PAGE)?.as_ref()?.get(lane.0 as usize % PAGE)
    }

    /// Gives back the memory of the freed lanes in this lane's page, once they are a quarter of its entries. `used` has
    /// a bit for each lane of the page that exists.
    pub fn shrink_page(&mut self, lane: LaneId, used: u64) {
        let Some(Some(page)) = self.0.get_mut(lane.0 as usize / PAGE) else { return };
        let stored = if let Page::Sparse(page) = page { page.present } else { u64::MAX };
        let present = stored & used;
        if 4 * present.count_ones() <= 3 * stored.count_ones() {
            let kept = (0..PAGE).filter(|at| present >> at & 1 == 1);
            let states = kept.filter_map(|at| page.get(at).copied()).collect();
            *page = Page::Sparse(Box::new(SparsePage { present, states }));
        }
    }

    /// Like `index_mut`, for a page that is sparse or missing. It becomes full if it lacks the lane.
    #[cold]
    fn find_or_add(&mut self, lane: LaneId) -> &mut LaneState {
        let (page, at) = (&mut self.0[lane.0 as usize / PAGE], lane.0 as usize % PAGE);
        let stored = |at| page.as_ref().and_then(|it| it.get(at).copied());
        if stored(at).is_none() {
            let states = std::array::from_fn(|at| stored(at).unwrap_or(LaneState::NEW));
            *page = Some(Page::Full(Box::new(states)));
        }
        match page.as_mut().expect("it has the lane") {
            Page::Full(states) => &mut states[at],
            Page::Sparse(page) => &mut page.states[page.position(at).expect("it has the lane")],
        }
    }

    #[cfg(any(test, feature = "invariants"))]
    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &LaneState)> {
        let lanes = (0..(self.0.len() * PAGE) as u32).map(LaneId);
        lanes.filter_map(|lane| Some((lane, self.get(lane)?)))
    }
}

impl Index<LaneId> for LaneStates {
    type Output = LaneState;

    #[inline]
    fn index(&self, lane: LaneId) -> &LaneState {
        self.get(lane).unwrap_or(&LaneState::NEW)
    }
}

impl IndexMut<LaneId> for LaneStates {
    #[inline]
    fn index_mut(&mut self, lane: LaneId) -> &mut LaneState {
        let number = lane.0 as usize / PAGE;
        if !matches!(self.0[number], Some(Page::Full(_))) {
            return self.find_or_add(lane);
        }
        let Some(Page::Full(states)) = &mut self.0[number] else { unreachable!() };
        &mut states[lane.0 as usize % PAGE]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn page_that_shrinks_keeps_the_states_of_its_lanes_and_takes_new_ones() {
        let (mut states, mut used) = (LaneStates::default(), u64::MAX);
        states.fit(PAGE);
        (0..64).for_each(|id| states[LaneId(id)].pending_batch = u64::from(id) + 1);
        for id in (0..64).filter(|id| id % 8 != 7) {
            states[LaneId(id)] = LaneState::NEW;
            used &= !(1 << id);
            states.shrink_page(LaneId(id), used);
        }
        assert_eq!(states.iter().count(), 8);

        states[LaneId(63)].pending_batch = 100;
        assert_eq!(states.iter().count(), 8);
        states[LaneId(0)].pending_batch = 1;
        let batches = states.iter().map(|(id, state)| (id.0, state.pending_batch));
        let batches: Vec<_> = batches.filter(|(_, batch)| *batch > 0).collect();
        let kept = [(7, 8), (15, 16), (23, 24), (31, 32), (39, 40), (47, 48), (55, 56)];
        assert_eq!(batches, [&[(0, 1)], &kept[..], &[(63, 100)]].concat());
    }
}
