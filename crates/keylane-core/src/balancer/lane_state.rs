//! What the balancer keeps for each lane, and the lists that are threaded through it.
//!
//! A lane is in at most one list, and leaves it in constant time, so no list ever holds a stale entry.

use std::ops::{Index, IndexMut};

use super::WorkerId;
use crate::ledger::{LaneId, PRIORITIES, Time};

/// Where a lane stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// It has no events and no worker, or waits for a record to be applied.
    #[default]
    Nowhere,
    /// It has no events, and has been so since [`Spot::time`].
    Idle,
    /// It waits for a worker, at this priority.
    Ready(u8),
    /// The same, but only for its own worker.
    Deferred(u8),
    /// It waits for a worker with a small enough inbox.
    Suspect,
    /// It waits until [`Spot::time`], which may be never.
    Waiting,
    /// The lease has this position in the table of leases.
    Leased(u32),
}

const NIL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) struct Spot {
    pub place: Place,
    pub time: Time,
    /// The assignment.
    pub owner: Option<WorkerId>,
    /// The sequence number of the last batch with a record for this lane.
    pub settles: u64,
    /// Its last lease was its owner's.
    pub warm: bool,
    /// It had its turn and lost it through no fault of its own, so it goes to the front.
    pub eager: bool,
    /// It is among [`super::Balancer::deep`].
    pub deep: bool,
    /// It is so deep that it decides when the queue is done.
    pub pressing: bool,
    previous: u32,
    next: u32,
}

impl Spot {
    /// Of a lane that the balancer has not seen.
    pub const NEW: Self = Self {
        place: Place::Nowhere,
        time: Time::ZERO,
        owner: None,
        settles: 0,
        warm: false,
        eager: false,
        deep: false,
        pressing: false,
        previous: 0,
        next: 0,
    };
}

const PAGE: usize = 128;

/// In pages that are made when first written, so that millions of lanes never cost one long allocation or copy.
#[derive(Default)]
pub(super) struct Spots(Vec<Option<Box<[Spot; PAGE]>>>);

impl Spots {
    /// Makes room for the lanes below `bound`, and gives back what is beyond.
    pub fn fit(&mut self, bound: usize) {
        self.0.resize(bound.div_ceil(PAGE), None);
    }

    pub fn get(&self, lane: LaneId) -> Option<&Spot> {
        Some(&self.0.get(lane.0 as usize / PAGE)?.as_ref()?[lane.0 as usize % PAGE])
    }

    /// Slow: only for checks.
    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Spot)> {
        let pages =
            (0..).step_by(PAGE).zip(&self.0).filter_map(|(first, it)| Some((first, it.as_ref()?)));
        pages.flat_map(|(first, page)| (first..).map(LaneId).zip(page.iter()))
    }
}

impl Index<LaneId> for Spots {
    type Output = Spot;

    fn index(&self, lane: LaneId) -> &Spot {
        self.get(lane).unwrap_or(&Spot::NEW)
    }
}

impl IndexMut<LaneId> for Spots {
    #[inline]
    fn index_mut(&mut self, lane: LaneId) -> &mut Spot {
        #[cold]
        fn new_page() -> Box<[Spot; PAGE]> {
            Box::new([Spot::NEW; PAGE])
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

    pub fn push(&mut self, spots: &mut Spots, lane: LaneId, at_front: bool) {
        let (previous, next) = if at_front { (NIL, self.first) } else { (self.last, NIL) };
        self.link(spots, previous, lane.0);
        self.link(spots, lane.0, next);
        self.count += 1;
    }

    pub fn remove(&mut self, spots: &mut Spots, lane: LaneId) {
        let Spot { previous, next, .. } = spots[lane];
        self.link(spots, previous, next);
        self.count -= 1;
    }

    pub fn iter<'a>(&self, spots: &'a Spots) -> impl Iterator<Item = LaneId> + use<'a> {
        std::iter::successors(self.first(), |lane| {
            Some(spots[*lane].next).filter(|next| *next != NIL).map(LaneId)
        })
    }

    fn link(&mut self, spots: &mut Spots, before: u32, after: u32) {
        *(if before == NIL { &mut self.first } else { &mut spots[LaneId(before)].next }) = after;
        *(if after == NIL { &mut self.last } else { &mut spots[LaneId(after)].previous }) = before;
    }
}

/// A list for each priority.
#[derive(Clone, Debug, Default)]
pub(super) struct Ranks {
    lists: [List; PRIORITIES],
    /// A bit for each list that is not empty.
    occupied: u16,
}

impl Ranks {
    pub fn occupied(&self) -> u16 {
        self.occupied
    }

    pub fn count(&self) -> usize {
        self.lists.iter().map(List::count).sum()
    }

    pub fn list(&self, rank: u8) -> &List {
        &self.lists[usize::from(rank)]
    }

    pub fn push(&mut self, spots: &mut Spots, rank: u8, lane: LaneId, at_front: bool) {
        self.lists[usize::from(rank)].push(spots, lane, at_front);
        self.occupied |= 1 << rank;
    }

    pub fn remove(&mut self, spots: &mut Spots, rank: u8, lane: LaneId) {
        self.lists[usize::from(rank)].remove(spots, lane);
        if self.list(rank).count == 0 {
            self.occupied &= !(1 << rank);
        }
    }
}
