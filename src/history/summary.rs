//! What a block of records holds, in few enough bytes that every block's fits in memory.

use keylane_core::limits::KIB;
use serde::{Deserialize, Serialize};

use super::record::{Query, Record, Subject, What};

/// A block that is still open is written again with each addition, so blocks are small.
const BLOCK_BYTES: usize = 8 * KIB;
/// A block goes only as a whole, so this is how long a record can stay on disk past its time.
const BLOCK_MICROS: u64 = 3600 * 1_000_000;

pub(super) const SHELVES: usize = 4;

/// Each shelf has its own blocks and its own limit, so that everyday assignments push out no
/// failure, and a flood of failures no operator's action and no figure.
pub(super) fn shelf(record: &Record) -> usize {
    match &record.what {
        What::Entry(entry) if entry.actor.is_some() => 0,
        What::Entry(entry) if matches!(&*entry.kind, "assigned" | "moved") => 1,
        What::Entry(_) => 2,
        What::Minute(_) => 3,
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub shelf: usize,
    pub records: u64,
    pub earliest: u64,
    pub latest: u64,
    bytes: usize,
    /// The hashes of what its records can be looked up by, sorted. A collision costs only a read.
    facets: Vec<u32>,
}

impl Summary {
    /// That of an empty block, for `first` to be added to.
    pub fn new(first: &Record) -> Self {
        let (earliest, latest) = (first.at, first.at);
        Self { shelf: shelf(first), records: 0, earliest, latest, bytes: 0, facets: Vec::new() }
    }

    pub fn has_room_for(&self, record: &Record) -> bool {
        self.bytes < BLOCK_BYTES && self.earliest.abs_diff(record.at) < BLOCK_MICROS
    }

    /// `bytes` is the block's size with `record` in it.
    pub fn add(&mut self, record: &Record, bytes: usize) {
        (self.records, self.bytes) = (self.records + 1, bytes);
        (self.earliest, self.latest) = (self.earliest.min(record.at), self.latest.max(record.at));
        let facets = match &record.what {
            What::Entry(entry) => entry_facets(&record.queue, &entry.key, &entry.worker),
            What::Minute(_) => minute_facets(&record.queue),
        };
        for facet in facets {
            if let Err(place) = self.facets.binary_search(&facet) {
                self.facets.insert(place, facet);
            }
        }
    }

    /// The facets of every record that matches `query`.
    pub fn facets_of(query: &Query) -> Vec<u32> {
        match &query.subject {
            Subject::Entries { key, worker } => entry_facets(&query.queue, key, worker),
            Subject::Minutes => minute_facets(&query.queue),
        }
    }

    pub fn may_have(&self, facets: &[u32]) -> bool {
        facets.iter().all(|facet| self.facets.binary_search(facet).is_ok())
    }
}

fn entry_facets(queue: &str, key: &Option<String>, worker: &Option<String>) -> Vec<u32> {
    let facets = [("key", key.as_deref()), ("worker", worker.as_deref()), ("entries", Some(""))];
    facets.into_iter().filter_map(|(name, value)| Some(facet(queue, name, value?))).collect()
}

fn minute_facets(queue: &str) -> Vec<u32> {
    vec![facet(queue, "minutes", "")]
}

fn facet(queue: &str, name: &str, value: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64([queue, name, value].join("\0").as_bytes()) as u32
}
