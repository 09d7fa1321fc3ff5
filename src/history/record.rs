//! The history's records and queries.

use std::{fmt, ops::Range, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Microseconds since the Unix epoch.
    pub at: u64,
    pub queue: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Entry(Entry),
    Minute(Minute),
}

/// One occurrence, such as an assignment, a failure or an operator's action.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub kind: String,
    pub key: Option<String>,
    pub worker: Option<String>,
    pub detail: String,
    /// The operator, if this is an operator's action.
    pub actor: Option<String>,
}

/// A queue's counts for one minute, and its state at the end of that minute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Minute {
    pub pushed: u64,
    pub acked: u64,
    pub nacked: u64,
    pub lost: u64,
    pub dead_lettered: u64,
    pub pending: u64,
    pub oldest_age: Duration,
    pub workers: u32,
}

#[derive(Clone, Debug)]
pub struct Query {
    pub queue: String,
    pub subject: Subject,
    /// In microseconds since the Unix epoch.
    pub during: Range<u64>,
    /// The `next` of the previous page.
    pub before: Option<Position>,
    pub limit: usize,
}

#[derive(Clone, Debug)]
pub enum Subject {
    Entries { key: Option<String>, worker: Option<String> },
    Minutes,
}

/// One page of results, newest first.
#[derive(Debug, Default)]
pub struct Page {
    pub records: Vec<Record>,
    pub next: Option<Position>,
}

/// Orders records: by time, then by block number, then by index within the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(u128);

impl Position {
    pub(super) fn new(at: u64, block: u64, index: u16) -> Self {
        Self(u128::from(at) << 64 | u128::from(block << 16 | u64::from(index)))
    }

    pub(super) fn at(self) -> u64 {
        (self.0 >> 64) as u64
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl FromStr for Position {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(Self)
    }
}

impl Query {
    pub(super) fn matches(&self, record: &Record) -> bool {
        record.queue == self.queue
            && match (&self.subject, &record.content) {
                (Subject::Entries { key, worker }, Content::Entry(entry)) => {
                    (key.is_none() || *key == entry.key)
                        && (worker.is_none() || *worker == entry.worker)
                }
                (Subject::Minutes, Content::Minute(_)) => true,
                _ => false,
            }
    }
}
