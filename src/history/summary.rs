//! The index entry of one block of records. It is small, so that those of all blocks fit in memory.

use keylane_core::limits::KIB;
use serde::{Deserialize, Serialize};

use super::record::{Content, Query, Record, Subject};

/// Blocks are small, because the newest block is rewritten whenever records are added.
const BLOCK_BYTES: usize = 8 * KIB;
/// The longest time that one block spans. Only whole blocks are removed, so a record can outlast its retention by this
/// much.
const BLOCK_MICROS: u64 = 3600 * 1_000_000;

pub(super) const CATEGORIES: usize = 4;

/// Each category has its own blocks and its own limit. Routine assignments therefore never displace failures, and a
/// flood of failures never displaces operators' actions or per-minute figures.
pub(super) fn category(record: &Record) -> usize {
    match &record.content {
        Content::Entry(entry) if entry.actor.is_some() => 0,
        Content::Entry(entry) if matches!(&*entry.kind, "assigned" | "moved") => 1,
        Content::Entry(_) => 2,
        Content::Minute(_) => 3,
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub category: usize,
    pub records: u64,
    pub earliest: u64,
    pub latest: u64,
    bytes: usize,
    /// Sorted hashes of the queues, keys and workers in the block. A collision only causes an unnecessary read.
    terms: Vec<u32>,
}

impl Summary {
    /// The summary of an empty block to which `first` is about to be added.
    pub fn new(first: &Record) -> Self {
        let (earliest, latest) = (first.at, first.at);
        Self { category: category(first), earliest, latest, ..Self::default() }
    }

    pub fn has_room_for(&self, record: &Record) -> bool {
        self.bytes < BLOCK_BYTES && self.earliest.abs_diff(record.at) < BLOCK_MICROS
    }

    /// `bytes` is the block's size including `record`.
    pub fn add(&mut self, record: &Record, bytes: usize) {
        (self.records, self.bytes) = (self.records + 1, bytes);
        (self.earliest, self.latest) = (self.earliest.min(record.at), self.latest.max(record.at));
        let terms = match &record.content {
            Content::Entry(entry) => entry_terms(&record.queue, &entry.key, &entry.worker),
            Content::Minute(_) => minute_terms(&record.queue),
        };
        for term in terms {
            if let Err(place) = self.terms.binary_search(&term) {
                self.terms.insert(place, term);
            }
        }
    }

    /// The search terms that a block must have to contain a match for `query`.
    pub fn terms_of(query: &Query) -> Vec<u32> {
        match &query.subject {
            Subject::Entries { key, worker } => entry_terms(&query.queue, key, worker),
            Subject::Minutes => minute_terms(&query.queue),
        }
    }

    pub fn may_have(&self, terms: &[u32]) -> bool {
        terms.iter().all(|term| self.terms.binary_search(term).is_ok())
    }
}

fn entry_terms(queue: &str, key: &Option<String>, worker: &Option<String>) -> Vec<u32> {
    let terms = [("key", key.as_deref()), ("worker", worker.as_deref()), ("entries", Some(""))];
    terms.into_iter().filter_map(|(name, value)| Some(term(queue, name, value?))).collect()
}

fn minute_terms(queue: &str) -> Vec<u32> {
    vec![term(queue, "minutes", "")]
}

fn term(queue: &str, name: &str, value: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64([queue, name, value].join("\0").as_bytes()) as u32
}
