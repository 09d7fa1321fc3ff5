//! Caches the bodies of recent pushes until they are first sent. A queue whose workers keep up never reads from
//! disk.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::batch::Bodies;
use crate::ledger::{EventId, Time};

/// Bodies are evicted after this time. Their events are in a backlog by then, or have been purged.
const MAX_AGE: Duration = Duration::from_secs(30);

/// The bodies of one push.
struct Entry {
    bodies: Bodies,
    /// How many bodies have not been taken yet. If one is taken twice, the entry is evicted early, which costs a
    /// disk read.
    unsent: u32,
    added: Time,
}

impl Entry {
    fn size(&self) -> u64 {
        (self.bodies.framed().len() + 4 * self.bodies.ends().len()) as u64
    }
}

/// The index of an entry, and the byte range of one frame in it.
struct Span {
    at: u32,
    start: u32,
    end: u32,
}

/// The memory that one slot of the cache uses, even when it is empty.
const SLOT_BYTES: u64 = 128;

pub(super) struct Cache {
    /// The id of each entry's first body, in ascending order. They are stored apart from the entries so that a
    /// search reads little memory.
    first_ids: VecDeque<u64>,
    entries: VecDeque<Option<Entry>>,
    bytes: u64,
    capacity: u64,
}

impl Cache {
    pub fn new(capacity: u64) -> Self {
        Self { first_ids: VecDeque::new(), entries: VecDeque::new(), bytes: 0, capacity }
    }

    pub fn resize(&mut self, capacity: u64) {
        self.capacity = capacity;
    }

    /// `wanted` is how many of the bodies belong to events that were stored.
    pub fn insert(&mut self, first_id: EventId, bodies: Bodies, wanted: u32, now: Time) {
        if wanted == 0 {
            return;
        }
        let entry = Entry { bodies, unsent: wanted, added: now };
        self.bytes += entry.size() + SLOT_BYTES;
        self.first_ids.push_back(first_id.0);
        self.entries.push_back(Some(entry));
        self.trim(now);
    }

    /// Returns the bodies of these events. A body that is not cached is returned empty.
    pub fn take(&mut self, ids: &[EventId]) -> impl Iterator<Item = Bytes> {
        // A lane's events are far apart, so nearly every look-up misses the CPU cache. Reading the offsets in a
        // loop of their own lets those misses overlap.
        let found: Vec<_> = ids.iter().map(|id| self.find(*id)).collect();
        let span = |(at, start, end): (u32, &u32, &u32)| Span { at, start: *start, end: *end };
        let spans: Vec<_> = found.into_iter().map(|found| found.map(span)).collect();
        spans.into_iter().map(|span| span.and_then(|span| self.take_span(span)).unwrap_or_default())
    }

    fn find(&self, id: EventId) -> Option<(u32, &u32, &u32)> {
        let at = self.first_ids.partition_point(|first| *first <= id.0).checked_sub(1)?;
        let ends = self.entries[at].as_ref()?.bodies.ends();
        let (end, earlier) = ends.get(..=(id.0 - self.first_ids[at]) as usize)?.split_last()?;
        Some((at as u32, earlier.last().unwrap_or(&0), end))
    }

    fn take_span(&mut self, Span { at, start, end }: Span) -> Option<Bytes> {
        let slot = &mut self.entries[at as usize];
        let entry = slot.as_mut()?;
        let body = entry.bodies.framed().slice(start as usize + Bodies::FRAME..end as usize);
        entry.unsent -= 1;
        if let Some(finished) = slot.take_if(|entry| entry.unsent == 0) {
            self.bytes -= finished.size();
        }
        Some(body)
    }

    /// Evicts entries from the front while they are fully sent or too old, or while the cache is over its capacity.
    pub fn trim(&mut self, now: Time) {
        let stale = |slot: &mut Option<Entry>| {
            slot.as_ref().is_none_or(|entry| entry.added + MAX_AGE <= now)
        };
        while let Some(slot) =
            self.entries.pop_front_if(|slot| self.bytes > self.capacity || stale(slot))
        {
            self.first_ids.pop_front();
            self.bytes -= slot.map_or(0, |entry| entry.size()) + SLOT_BYTES;
        }
        if self.entries.is_empty() && self.entries.capacity() > 4096 {
            *self = Self::new(self.capacity);
        }
    }

    pub fn next_trim(&self) -> Option<Time> {
        Some(self.entries.front()?.as_ref()?.added + MAX_AGE)
    }
}
