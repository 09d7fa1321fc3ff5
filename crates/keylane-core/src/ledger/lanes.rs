//! The table of a queue's lanes, indexed by key and by id, with totals over all of them.
//!
//! Pages and lanes are copy-on-write, so that a checkpoint can be written from them while they change.
//!
//! With millions of lanes, most of the cost of a look-up is CPU cache misses. The `warm` functions read a batch of
//! lanes ahead of their use, in tight loops in which those misses overlap.

use std::collections::{BTreeSet, VecDeque};

use smallvec::SmallVec;
use triomphe::Arc;

use super::hash_index::HashIndex;
use super::{Digest, Key, Lane, TenantId, Tenants, Time};
use crate::prefetch::prefetch;
use crate::routing;

/// A lane's index in its queue. It is local to this process, and is reused once the lane is freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub u32);

/// The most lanes that are loaded into the CPU cache at once.
pub const WARM_BATCH: usize = 128;

pub(super) type Guesses = SmallVec<[LaneId; WARM_BATCH]>;

pub const PAGE: usize = u64::BITS as usize;

#[derive(Clone)]
pub(super) struct Page {
    lanes: [Option<Arc<Lane>>; PAGE],
    /// Bitmaps of the lanes that exist, that are vacant, that have taken events, and that have a ban or claims. The
    /// last three let a leader find those few lanes without reading the others.
    used: u64,
    vacant: u64,
    taken: u64,
    banned_or_claimed: u64,
}

impl Page {
    pub fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().flatten().map(|lane| &**lane)
    }

    #[inline]
    fn update_bits(&mut self, at: usize) {
        let lane = self.lanes[at].as_deref();
        let set = |bits: &mut u64, on: bool| *bits = *bits & !(1 << at) | u64::from(on) << at;
        set(&mut self.used, lane.is_some());
        set(&mut self.vacant, lane.is_some_and(Lane::is_vacant));
        set(&mut self.taken, lane.is_some_and(|lane| lane.taken().is_some()));
        let is_either = |lane: &Lane| lane.banned_until() > Time::ZERO || lane.claims().is_some();
        set(&mut self.banned_or_claimed, lane.is_some_and(is_either));
    }
}

/// Sums over lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub events: u64,
    pub bytes: u64,
    /// Lanes with events.
    pub keys: u64,
    pub held_keys: u64,
    pub held_events: u64,
    pub(super) overhead: u64,
}

impl Totals {
    #[inline]
    fn count(&mut self, lane: &Lane, combine: impl Fn(u64, u64) -> u64) {
        let (depth, held) = (lane.depth() as u64, u64::from(lane.is_held()));
        self.events = combine(self.events, depth);
        self.bytes = combine(self.bytes, lane.bytes());
        self.keys = combine(self.keys, u64::from(depth > 0));
        self.held_keys = combine(self.held_keys, held);
        self.held_events = combine(self.held_events, held * depth);
        self.overhead = combine(self.overhead, lane.overhead() as u64);
    }

    pub(super) fn add(&mut self, lane: &Lane) {
        self.count(lane, |sum, value| sum + value);
    }

    fn subtract(&mut self, lane: &Lane) {
        self.count(lane, |sum, value| sum - value);
    }
}

#[derive(Default)]
pub struct Lanes {
    pages: Vec<Arc<Page>>,
    /// The pages with a free place. The lowest is filled first, so that the last pages can be freed when the queue
    /// shrinks.
    open: BTreeSet<usize>,
    index: HashIndex<LaneId>,
    totals: Totals,
    tenants: Tenants,
    /// The lanes whose claims can be repeated, by the id of the receive attempt.
    attempts: BTreeSet<(Digest, LaneId)>,
    /// The lanes of the proposed records, in order, and how many at the front are already in the CPU cache.
    expected: VecDeque<LaneId>,
    expected_warm: usize,
}

impl Lanes {
    pub(super) fn new(seed: u64) -> Self {
        Self { index: HashIndex::new(seed), tenants: Tenants::new(seed), ..Self::default() }
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    #[inline]
    pub fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    pub fn tenants_mut(&mut self) -> &mut Tenants {
        &mut self.tenants
    }

    /// Finds a tenant's entry, or creates it. A new entry takes in the plain key of the same name. If there is no
    /// such key, the caller must hold the entry.
    pub fn open_tenant(&mut self, name: &str) -> TenantId {
        self.tenants.find(name).unwrap_or_else(|| {
            let id = self.tenants.insert(name);
            let plain = self.find(Key::Named(name)).filter(|it| self.tenants.of(*it).is_none());
            if let Some(lane) = plain {
                self.tenants.add_lane(id, lane, self[lane].depth(), true);
            }
            id
        })
    }

    /// The number of lanes, including vacant ones.
    pub fn count(&self) -> usize {
        self.index.count()
    }

    /// Every lane's id is below this.
    pub fn bound(&self) -> usize {
        self.pages.len() * PAGE
    }

    pub fn get(&self, id: LaneId) -> Option<&Lane> {
        self.pages.get(id.0 as usize / PAGE)?.lanes[id.0 as usize % PAGE].as_deref()
    }

    /// A bit for each lane that exists in this lane's page.
    pub fn used_in_page_of(&self, id: LaneId) -> u64 {
        self.pages.get(id.0 as usize / PAGE).map_or(0, |page| page.used)
    }

    pub fn find(&self, key: Key<'_>) -> Option<LaneId> {
        self.index.find(self.index.hash(key), |id| self[id].key() == key)
    }

    /// Loads the lanes of these keys into the CPU cache. Returns the probable id of each, for
    /// [`Self::open_guessed`].
    pub(super) fn warm<'a>(&self, keys: impl Iterator<Item = &'a str>) -> Guesses {
        let hashes: SmallVec<[u32; WARM_BATCH]> =
            keys.take(WARM_BATCH).map(|key| self.index.hash(Key::Named(key))).collect();
        self.index.warm(&hashes);
        let guess = |hash: &u32| self.index.find(*hash, |_| true).unwrap_or(LaneId(u32::MAX));
        let ids: Guesses = hashes.iter().map(guess).collect();
        self.warm_lanes(&ids, Lane::prefetch_back);
        ids
    }

    /// Loads these lanes and their first events into the CPU cache.
    pub fn warm_fronts(&self, ids: &[LaneId]) {
        self.warm_lanes(ids, Lane::prefetch_front);
    }

    /// Loads these lanes and their index entries into the CPU cache, before they are freed.
    pub fn warm_entries(&self, ids: &[LaneId]) {
        self.warm_fronts(ids);
        let lanes = ids.iter().take(WARM_BATCH).filter_map(|id| self.get(*id));
        self.index.warm(
            &lanes.map(|lane| self.index.hash(lane.key())).collect::<SmallVec<[_; WARM_BATCH]>>(),
        );
    }

    fn warm_lanes(&self, ids: &[LaneId], prefetch_event: impl Fn(&Lane)) {
        let lanes = ids.iter().take(WARM_BATCH).filter_map(|id| self.get(*id));
        let lanes: SmallVec<[&Lane; WARM_BATCH]> = lanes.inspect(|lane| prefetch(*lane)).collect();
        lanes.into_iter().for_each(prefetch_event);
        self.tenants.warm(ids);
    }

    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        (0..self.bound() as u32).filter_map(|id| Some((LaneId(id), self.get(LaneId(id))?)))
    }

    pub(super) fn vacant(&self) -> Vec<LaneId> {
        self.with_bit(|page| page.vacant)
    }

    /// The lanes that have [`Lane::taken`] events.
    pub fn taken(&self) -> Vec<LaneId> {
        self.with_bit(|page| page.taken)
    }

    pub fn banned_or_claimed(&self) -> Vec<LaneId> {
        self.with_bit(|page| page.banned_or_claimed)
    }

    /// The lanes whose claims are as the receive with this attempt id left them.
    pub fn claimed_by(&self, attempt: Digest) -> Vec<LaneId> {
        let range = (attempt, LaneId(0))..=(attempt, LaneId(u32::MAX));
        self.attempts.range(range).map(|(_, lane)| *lane).collect()
    }

    fn with_bit(&self, bits: impl Fn(&Page) -> u64) -> Vec<LaneId> {
        let pages = self.pages.iter().map(|page| bits(page)).enumerate();
        let lanes = pages.filter(|(_, bits)| *bits != 0).flat_map(|(number, bits)| {
            (0..PAGE).filter(move |at| bits >> at & 1 == 1).map(move |at| number * PAGE + at)
        });
        lanes.map(|id| LaneId(id as u32)).collect()
    }

    /// Finds the key's lane, or creates a vacant one. Creating a vacant lane changes no durable state.
    pub fn open(&mut self, key: Key<'_>) -> LaneId {
        self.find(key).unwrap_or_else(|| self.insert(Lane::new(key)))
    }

    /// Notes that a record for this lane has been proposed, which saves looking up its key when the record is
    /// applied.
    pub fn expect(&mut self, id: LaneId) {
        self.expected.push_back(id);
    }

    /// Like [`Self::open`], for the key of a record. It is faster if the record was announced with
    /// [`Self::expect`].
    pub(super) fn open_expected(&mut self, key: Key<'_>) -> LaneId {
        if self.expected_warm == 0 {
            let next: SmallVec<[_; WARM_BATCH]> =
                self.expected.iter().take(WARM_BATCH).copied().collect();
            self.warm_fronts(&next);
            self.expected_warm = next.len();
        }
        self.expected_warm = self.expected_warm.saturating_sub(1);
        let next = self.expected.pop_front();
        self.open_guessed(key, next)
    }

    /// Like [`Self::open`], but faster if `guess` is the key's lane.
    pub(super) fn open_guessed(&mut self, key: Key<'_>, guess: Option<LaneId>) -> LaneId {
        let is_it = |id: &LaneId| self.get(*id).is_some_and(|lane| lane.key() == key);
        guess.filter(is_it).unwrap_or_else(|| self.open(key))
    }

    /// Forgets the expected records, which may never be committed after a change of leader.
    pub(super) fn expect_nothing(&mut self) {
        (self.expected, self.expected_warm) = (VecDeque::new(), 0);
    }

    /// Frees the lane if it is vacant. Lanes are not freed automatically, because the balancer keeps a key's
    /// assignment under the lane's id.
    pub fn forget(&mut self, id: LaneId) {
        let Some(lane) = self.get(id).filter(|lane| lane.is_vacant()) else { return };
        self.index.remove(self.index.hash(lane.key()), id);
        let (number, at) = (id.0 as usize / PAGE, id.0 as usize % PAGE);
        let page = Arc::make_mut(&mut self.pages[number]);
        if page.used == u64::MAX {
            self.open.insert(number);
        }
        if let Some(lane) = page.lanes[at].take() {
            self.totals.subtract(&lane);
        }
        page.update_bits(at);
        self.tenants.remove_lane(id);
        while self.pages.pop_if(|page| page.used == 0).is_some() {
            self.open.remove(&self.pages.len());
        }
        if self.index.shrink() {
            self.pages.shrink_to_fit();
            self.tenants.shrink_to_lanes(self.bound());
        }
    }

    /// Adds a lane for a key that has none.
    pub(super) fn insert(&mut self, lane: Lane) -> LaneId {
        if self.open.is_empty() {
            self.open.insert(self.pages.len());
            let lanes = [const { None }; PAGE];
            self.pages.push(Arc::new(Page {
                lanes,
                used: 0,
                vacant: 0,
                taken: 0,
                banned_or_claimed: 0,
            }));
        }
        let number = *self.open.first().expect("a page has room");
        let (hash, depth) = (self.index.hash(lane.key()), lane.depth());
        let (key, name) = (lane.key().as_str(), routing::tenant(lane.key().as_str()));
        let is_plain = name.len() == key.len();
        let tenant = if is_plain { self.tenants.find(name) } else { Some(self.open_tenant(name)) };
        self.totals.add(&lane);
        let page = Arc::make_mut(&mut self.pages[number]);
        let at = page.used.trailing_ones() as usize;
        page.lanes[at] = Some(Arc::new(lane));
        page.update_bits(at);
        if page.used == u64::MAX {
            self.open.remove(&number);
        }
        let id = LaneId((number * PAGE + at) as u32);
        self.index.insert(hash, id);
        if let Some(tenant) = tenant {
            self.tenants.add_lane(tenant, id, depth, is_plain);
        }
        id
    }

    /// Changes a lane. Every change goes through this function, which keeps the totals and indexes correct.
    pub(super) fn edit<T>(&mut self, id: LaneId, change: impl FnOnce(&mut Lane) -> T) -> T {
        let page = Arc::make_mut(&mut self.pages[id.0 as usize / PAGE]);
        let lane = Arc::make_mut(page.lanes[id.0 as usize % PAGE].as_mut().expect("a lane in use"));
        let events = self.totals.events;
        self.totals.subtract(lane);
        let others = self.totals.events;
        lane.receive_attempt().map(|attempt| self.attempts.remove(&(attempt, id)));
        let result = change(lane);
        lane.receive_attempt().map(|attempt| self.attempts.insert((attempt, id)));
        self.totals.add(lane);
        self.tenants.count_events(
            id,
            (events - others) as usize,
            (self.totals.events - others) as usize,
        );
        page.update_bits(id.0 as usize % PAGE);
        result
    }

    pub(super) fn freeze(&self) -> Vec<Arc<Page>> {
        self.pages.clone()
    }
}

impl std::ops::Index<LaneId> for Lanes {
    type Output = Lane;

    fn index(&self, id: LaneId) -> &Lane {
        self.get(id).expect("a lane in use")
    }
}
