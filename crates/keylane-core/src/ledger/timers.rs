//! A queue's timers: events that wait outside their lanes until they are due. Their bodies stay in storage.
//!
//! A timer takes 80 bytes, in two sorted lists. That includes its key and name if they have 24 bytes together.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use compact_str::CompactString;
use foldhash::quality::FixedState;

use super::sorted_chunks::{Sorted, SortedChunks};
use super::{EventId, Slot, Time};
use crate::routing;

/// A plain key with fewer timers than this has no counter, so that millions of such keys cost nothing.
const MANY_TIMERS: u64 = 16;

#[derive(Clone, Debug)]
pub struct Timer {
    /// Its id, due time and size.
    pub slot: Slot,
    hashes: Hashes,
    /// Its key, and then its name.
    text: CompactString,
    key_bytes: u32,
}

/// A hash of the key in the upper half, and one of the name in the lower half. So a key's timers are neighbours.
type Hashes = u64;

impl Timer {
    pub fn key(&self) -> &str {
        &self.text[..self.key_bytes as usize]
    }

    /// Empty for a timer that cannot be replaced or cancelled.
    pub fn name(&self) -> &str {
        &self.text[self.key_bytes as usize..]
    }

    fn heap_bytes(&self) -> u64 {
        if self.text.is_heap_allocated() { self.text.len() as u64 } else { 0 }
    }

    fn due_entry(&self) -> DueEntry {
        DueEntry { due: self.slot.due(), id: self.slot.id(), hashes: self.hashes }
    }
}

impl Sorted for Timer {
    type Position = (Hashes, EventId);

    fn position(&self) -> Self::Position {
        (self.hashes, self.slot.id())
    }
}

#[derive(Clone, Copy)]
struct DueEntry {
    due: Time,
    id: EventId,
    hashes: Hashes,
}

impl Sorted for DueEntry {
    type Position = (Time, EventId);

    fn position(&self) -> Self::Position {
        (self.due, self.id)
    }
}

/// Where a listing of timers continues. It is valid only in this process.
pub type TimerCursor = (u64, EventId);

#[derive(Default)]
pub struct Timers {
    by_key: SortedChunks<Timer>,
    by_due: SortedChunks<DueEntry>,
    /// How many timers each tenant's keys with a prefix have, and how many each plain key has if they are many.
    of_prefix: BTreeMap<CompactString, u64>,
    of_plain_key: BTreeMap<CompactString, u64>,
    hasher: FixedState,
    count: u64,
    bytes: u64,
    heap_bytes: u64,
}

impl Timers {
    pub(super) fn new(seed: u64) -> Self {
        Self { hasher: FixedState::with_seed(seed), ..Self::default() }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// The size of their bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn memory(&self) -> u64 {
        100 * self.count
            + self.heap_bytes
            + 64 * (self.of_prefix.len() + self.of_plain_key.len()) as u64
    }

    pub fn next_due(&self) -> Option<Time> {
        self.by_due.iter().next().map(|entry| entry.due)
    }

    /// The timers from `start` on, in the order in which they fire, each with the cursor that starts at it.
    pub fn by_due(&self, start: TimerCursor) -> impl Iterator<Item = (TimerCursor, &Timer)> {
        self.by_due.starting_at((Time::from_micros(start.0), start.1)).map(|entry| {
            let timer = self.by_key.get((entry.hashes, entry.id)).expect("a timer for each entry");
            ((entry.due.as_micros(), entry.id), timer)
        })
    }

    /// The timers from `start` on, in no particular order.
    pub fn starting_at(&self, start: TimerCursor) -> impl Iterator<Item = (TimerCursor, &Timer)> {
        self.by_key.starting_at(start).map(|timer| (timer.position(), timer))
    }

    /// One key's timers from `start` on, in no particular order.
    pub fn of_key<'a>(
        &'a self,
        key: &'a str,
        start: TimerCursor,
    ) -> impl Iterator<Item = (TimerCursor, &'a Timer)> {
        let first = self.hashes(key, "") >> 32 << 32;
        let near = self.by_key.starting_at(start.max((first, EventId(0))));
        let near = near.take_while(move |timer| timer.hashes >> 32 == first >> 32);
        near.filter(move |timer| timer.key() == key).map(|timer| (timer.position(), timer))
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.of_key(key, TimerCursor::default()).next().is_some()
    }

    pub(super) fn count_of_tenant(&self, tenant: &str) -> u64 {
        self.of_prefix.get(tenant).unwrap_or(&0) + self.count_of_plain_key(tenant)
    }

    fn count_of_plain_key(&self, key: &str) -> u64 {
        let few = || self.of_key(key, TimerCursor::default()).count() as u64;
        self.of_plain_key.get(key).copied().unwrap_or_else(few)
    }

    /// Updates the counter of a key's tenant, after the key has got a timer or lost one.
    fn recount(&mut self, key: &str, change: i64) {
        let tenant = routing::tenant(key);
        let is_plain = tenant.len() == key.len();
        let count = match if is_plain { &self.of_plain_key } else { &self.of_prefix }.get(tenant) {
            Some(count) => count.saturating_add_signed(change),
            None if change < 0 => return,
            None if is_plain => self.count_of_plain_key(key),
            None => 1,
        };
        let (counters, fewest) =
            if is_plain { (&mut self.of_plain_key, MANY_TIMERS) } else { (&mut self.of_prefix, 1) };
        match count >= fewest {
            true => counters.insert(tenant.into(), count),
            false => counters.remove(tenant),
        };
    }

    pub(super) fn insert(&mut self, key: &str, name: &str, slot: Slot) {
        let mut text = CompactString::with_capacity(key.len() + name.len());
        text.extend([key, name]);
        let timer =
            Timer { slot, hashes: self.hashes(key, name), text, key_bytes: key.len() as u32 };
        self.count += 1;
        self.bytes += u64::from(slot.size());
        self.heap_bytes += timer.heap_bytes();
        self.by_due.insert(timer.due_entry());
        self.by_key.insert(timer);
        self.recount(key, 1);
    }

    pub(super) fn remove(&mut self, key: &str, name: &str, id: EventId) -> Option<Slot> {
        self.remove_at((self.hashes(key, name), id))
    }

    /// Returns whether there was such a timer.
    pub(super) fn remove_named(&mut self, key: &str, name: &str) -> bool {
        self.find_named(key, name).and_then(|position| self.remove_at(position)).is_some()
    }

    pub(super) fn has_named(&self, key: &str, name: &str) -> bool {
        self.find_named(key, name).is_some()
    }

    fn find_named(&self, key: &str, name: &str) -> Option<TimerCursor> {
        let hashes = self.hashes(key, name);
        let near = self.by_key.starting_at((hashes, EventId(0)));
        let found = (near.take_while(|timer| timer.hashes == hashes))
            .find(|timer| timer.key() == key && timer.name() == name);
        found.map(Timer::position)
    }

    pub(super) fn remove_key(&mut self, key: &str) {
        let positions = self.of_key(key, TimerCursor::default()).map(|(position, _)| position);
        for position in positions.collect::<Vec<_>>() {
            self.remove_at(position);
        }
    }

    /// Removes every timer, and returns them for the caller to drop.
    pub(super) fn take_all(&mut self) -> Self {
        let empty = Self { hasher: self.hasher.clone(), ..Self::default() };
        std::mem::replace(self, empty)
    }

    pub(super) fn freeze(&self) -> SortedChunks<Timer> {
        self.by_key.clone()
    }

    /// Whether such a timer would take the place of another in either list.
    pub(super) fn contains(&self, key: &str, name: &str, slot: Slot) -> bool {
        self.by_due.get((slot.due(), slot.id())).is_some()
            || self.by_key.get((self.hashes(key, name), slot.id())).is_some()
    }

    fn remove_at(&mut self, position: (Hashes, EventId)) -> Option<Slot> {
        let timer = self.by_key.remove(position)?;
        self.by_due.remove(timer.due_entry().position());
        self.count -= 1;
        self.bytes -= u64::from(timer.slot.size());
        self.heap_bytes -= timer.heap_bytes();
        self.recount(timer.key(), -1);
        Some(timer.slot)
    }

    fn hashes(&self, key: &str, name: &str) -> Hashes {
        self.hasher.hash_one(key) << 32 | self.hasher.hash_one(name) >> 32
    }
}
