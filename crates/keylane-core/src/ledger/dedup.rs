//! The `dedup_id`s that a queue remembers.

use std::time::Duration;

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{EventId, Paged, Time};

/// A hash of a key and a `dedup_id`. At 128 bits, accidental collisions do not happen in practice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest([u8; 16]);

impl Digest {
    pub fn new(key: &str, dedup_id: &str) -> Self {
        Self(xxh3_128_with_seed(dedup_id.as_bytes(), xxh3_64(key.as_bytes())).to_le_bytes())
    }
}

pub(super) struct Dedup {
    /// Ids increase with time, so the first entries are the oldest.
    pub entries: Paged<(Digest, Time)>,
    index: HashMap<Digest, EventId, FixedState>,
}

impl Dedup {
    pub fn new(seed: u64) -> Self {
        Self { entries: Paged::default(), index: HashMap::with_hasher(FixedState::with_seed(seed)) }
    }

    /// The event that was stored with this digest, if that was within the window.
    pub fn original(&self, digest: Digest, window: Duration, now: Time) -> Option<EventId> {
        let id = *self.index.get(&digest)?;
        self.entries.get(id).filter(|(_, stored)| now < *stored + window).map(|_| id)
    }

    pub fn insert(&mut self, digest: Digest, id: EventId, stored: Time) {
        if let Some(expired) = self.index.insert(digest, id) {
            self.entries.remove(expired);
        }
        self.entries.insert(id, (digest, stored));
    }

    /// When the oldest entry expires.
    pub fn next_expiry(&self, window: Duration) -> Time {
        self.entries.iter().next().map_or(Time::MAX, |(_, (_, stored))| *stored + window)
    }

    /// Removes up to `limit` expired entries.
    pub fn expire(&mut self, window: Duration, now: Time, limit: usize) {
        let expired =
            self.entries.iter().take(limit).take_while(|(_, (_, stored))| *stored + window <= now);
        for (id, digest) in expired.map(|(id, (digest, _))| (id, *digest)).collect::<Vec<_>>() {
            self.entries.remove(id);
            self.index.remove(&digest);
        }
        if self.index.capacity() > 8 * self.index.len() + 4096 {
            self.index.shrink_to(2 * self.index.len());
        }
    }
}
