//! A hash table of small references to values that are stored elsewhere.
//!
//! Each reference is stored with its value's hash, so that growing the table reads no value.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use crate::prefetch::prefetch;

/// A table with at least this many entries no longer fits in the CPU cache.
const COLD_ENTRIES: usize = 1 << 15;

#[derive(Default)]
pub(super) struct HashIndex<T> {
    table: HashTable<(u32, T)>,
    hasher: FixedState,
}

/// Widens a hash, because the table uses both its highest and its lowest bits.
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl<T: Copy + PartialEq> HashIndex<T> {
    pub fn new(seed: u64) -> Self {
        Self { table: HashTable::new(), hasher: FixedState::with_seed(seed) }
    }

    pub fn count(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub fn hash(&self, value: impl Hash) -> u32 {
        let hash = self.hasher.hash_one(value);
        (hash ^ hash >> 32) as u32
    }

    /// Finds the reference with this hash that `is_match` accepts.
    #[inline]
    pub fn find(&self, hash: u32, is_match: impl Fn(T) -> bool) -> Option<T> {
        self.table.find(spread(hash), |&(its, it)| its == hash && is_match(it)).map(|&(_, it)| it)
    }

    #[inline]
    pub fn insert(&mut self, hash: u32, reference: T) {
        self.table.insert_unique(spread(hash), (hash, reference), |&(hash, _)| spread(hash));
    }

    /// Returns whether the reference was in the table.
    pub fn remove(&mut self, hash: u32, reference: T) -> bool {
        let entry = self.table.find_entry(spread(hash), |it| *it == (hash, reference));
        entry.map(|entry| entry.remove()).is_ok()
    }

    /// Frees memory if the table is mostly empty, and returns whether it did.
    pub fn shrink(&mut self) -> bool {
        let is_sparse = self.table.capacity() > 8 * self.table.len() + 4096;
        if is_sparse {
            self.table.shrink_to(2 * self.table.len(), |&(hash, _)| spread(hash));
        }
        is_sparse
    }

    /// Loads the bucket where each search would start into the CPU cache. A real search would branch on what it
    /// loads, and so wait for each miss.
    pub fn warm(&self, hashes: &[u32]) {
        if self.table.len() < COLD_ENTRIES {
            return;
        }
        let mask = self.table.num_buckets() - 1;
        let bucket = |hash: &u32| self.table.get_bucket(spread(*hash) as usize & mask);
        black_box(hashes.iter().filter(|hash| bucket(hash).is_some()).count());
        // Only a full bucket has an address. If the first is empty, a neighbour most likely shares its cache line.
        let nearest = |hash: &u32| {
            (0..4).find_map(|step| self.table.get_bucket((spread(*hash) as usize ^ step) & mask))
        };
        hashes.iter().filter_map(nearest).for_each(prefetch);
    }
}
