//! The `dedup_id`s that a queue remembers.
//!
//! They expire in the order in which they were stored. So they are kept in a list that grows at one end and shrinks
//! at the other, and an index holds each one's position in that list.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::hash_index::HashIndex;
use super::{EventId, Time, WARM_BATCH};
use crate::routing::Route;

/// The entries in one chunk of the list.
const CHUNK: usize = 4096;

/// A hash of a key and a `dedup_id`. At 128 bits, accidental collisions do not happen in practice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest([u8; 16]);

impl Digest {
    pub fn new(key: &str, dedup_id: &str) -> Self {
        Self(xxh3_128_with_seed(dedup_id.as_bytes(), xxh3_64(key.as_bytes())).to_le_bytes())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub digest: Digest,
    pub id: EventId,
    pub stored: Time,
    /// The hash that decides its key's partition. It is 0 if that is unknown, and then every child gets a copy.
    pub route: u32,
}

impl Entry {
    pub fn new(digest: Digest, key: &str, id: EventId, stored: Time) -> Self {
        let route = Route::of_key(key).hash().unwrap_or(0);
        Self { digest, id, stored, route }
    }
}

/// The entries, oldest first. Clones share their chunks, so a checkpoint copies nothing.
///
/// If an expired digest is stored again before it has been removed, the list has it twice, and the later entry counts.
#[derive(Clone, Default)]
pub(super) struct Entries {
    chunks: VecDeque<Arc<Vec<Entry>>>,
    /// The positions of the first entry, and of the next one to be added.
    start: usize,
    end: usize,
}

impl Entries {
    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.chunks.iter().flat_map(|chunk| chunk.iter()).skip(self.start % CHUNK)
    }

    /// Up to `count` entries from the position `next` on, and how many follow them. It moves `next` past them.
    pub fn next_entries(
        &self,
        next: &mut usize,
        count: usize,
    ) -> (impl Iterator<Item = &Entry> + use<'_>, usize) {
        let start = (*next).clamp(self.start, self.end);
        *next = self.end.min(start + count);
        ((start..*next).map(|position| self.get(position)), self.end - *next)
    }

    fn get(&self, position: usize) -> &Entry {
        &self.chunks[position / CHUNK - self.start / CHUNK][position % CHUNK]
    }

    fn first(&self) -> Option<&Entry> {
        (self.start < self.end).then(|| self.get(self.start))
    }

    fn push(&mut self, entry: Entry) {
        match self.chunks.back_mut().filter(|last| last.len() < CHUNK) {
            Some(last) => Arc::make_mut(last).push(entry),
            None => self.chunks.push_back(Arc::new(vec![entry])),
        }
        self.end += 1;
    }

    fn remove_first(&mut self) {
        self.start += 1;
        if self.start == self.end {
            // Positions never fall, so that `next_entries` misses nothing.
            let next = self.end.next_multiple_of(CHUNK);
            *self = Self { chunks: VecDeque::new(), start: next, end: next };
        } else if self.start.is_multiple_of(CHUNK) {
            self.chunks.pop_front();
        }
    }
}

pub(super) struct Dedup {
    pub entries: Entries,
    /// The position of each digest's last entry.
    index: HashIndex<usize>,
}

impl Dedup {
    pub fn new(seed: u64) -> Self {
        Self { entries: Entries::default(), index: HashIndex::new(seed) }
    }

    /// The number of different digests.
    pub fn count(&self) -> u64 {
        self.index.count() as u64
    }

    /// The event that was stored with this digest, if that was within the window.
    pub fn original(&self, digest: Digest, window: Duration, now: Time) -> Option<EventId> {
        let entry = self.entries.get(self.find(self.index.hash(digest), digest)?);
        (now < entry.stored + window).then_some(entry.id)
    }

    pub fn insert(&mut self, entry: Entry) {
        let hash = self.index.hash(entry.digest);
        if let Some(expired) = self.find(hash, entry.digest) {
            self.index.remove(hash, expired);
        }
        self.index.insert(hash, self.entries.end);
        self.entries.push(entry);
    }

    pub fn insert_if_newer(&mut self, entry: Entry) {
        let known = self.find(self.index.hash(entry.digest), entry.digest);
        if known.is_none_or(|position| self.entries.get(position).stored < entry.stored) {
            self.insert(entry);
        }
    }

    /// Loads what the look-ups of these digests will need into the CPU cache.
    pub fn warm(&self, digests: impl Iterator<Item = Digest>) {
        let hashes = digests.take(WARM_BATCH).map(|digest| self.index.hash(digest));
        self.index.warm(&hashes.collect::<SmallVec<[_; WARM_BATCH]>>());
    }

    /// When the oldest entry expires.
    pub fn next_expiry(&self, window: Duration) -> Time {
        self.entries.first().map_or(Time::MAX, |entry| entry.stored + window)
    }

    /// Forgets up to `limit` expired digests.
    pub fn expire(&mut self, window: Duration, now: Time, mut limit: usize) {
        while let Some(first) =
            self.entries.first().filter(|first| limit > 0 && first.stored + window <= now)
        {
            let was_last = self.index.remove(self.index.hash(first.digest), self.entries.start);
            limit -= usize::from(was_last);
            self.entries.remove_first();
        }
        self.index.shrink();
    }

    fn find(&self, hash: u32, digest: Digest) -> Option<usize> {
        self.index.find(hash, |position| self.entries.get(position).digest == digest)
    }
}

#[cfg(test)]
mod tests;
