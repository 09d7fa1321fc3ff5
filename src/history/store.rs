//! The history's rows in sled.
//!
//! | key                            | value                              |
//! | ------------------------------ | ---------------------------------- |
//! | shelf, position                | the record                         |
//! | `i`, hash of a facet, position | the shelf that holds that record   |
//! | `n`                            | how many records each shelf holds  |
//!
//! A facet is what a record can be looked up by. Each shelf has its own limit, so that a flood of
//! failures pushes out neither the operators' actions nor the figures.

use std::{io, path::Path};

use sled::Batch;

use super::record::{Page, Position, Query, Record, Subject, What};
use crate::limits;

const INDEX: u8 = b'i';
const COUNTS: &[u8] = b"n";
const SHELVES: usize = 3;
/// Records that one query looks at, and that one round of pruning removes from a shelf.
const STRIDE: usize = 2000;

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// Trying again may work: the disk is full, say, or the files are still locked.
    #[error(transparent)]
    Passing(io::Error),
    #[error("{0}")]
    Damage(String),
}

impl From<sled::Error> for Fault {
    fn from(error: sled::Error) -> Self {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        match error {
            sled::Error::Io(cause) if !matches!(cause.kind(), InvalidData | UnexpectedEof) => {
                Self::Passing(cause)
            }
            other => Self::Damage(other.to_string()),
        }
    }
}

impl From<postcard::Error> for Fault {
    fn from(error: postcard::Error) -> Self {
        Self::Damage(format!("a record cannot be read: {error}"))
    }
}

pub(super) struct Store {
    db: sled::Db,
    counts: [u64; SHELVES],
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Fault> {
        let config = sled::Config::new().cache_capacity(limits::HISTORY_CACHE_BYTES as u64);
        let db = config.path(path).flush_every_ms(Some(2000)).open()?;
        let counts = db.get(COUNTS)?.map(|bytes| postcard::from_bytes(&bytes)).transpose()?;
        Ok(Self { db, counts: counts.unwrap_or_default() })
    }

    pub fn add(&mut self, records: &[Record]) -> Result<(), Fault> {
        let (mut batch, mut counts) = (Batch::default(), self.counts);
        for record in records {
            let (shelf, position) =
                (shelf(record), Position::new(record.at, self.db.generate_id()?));
            batch.insert(key(&[shelf], position), postcard::to_stdvec(record)?);
            for facet in facets(record) {
                batch.insert(key(&facet, position), &[shelf]);
            }
            counts[usize::from(shelf)] += 1;
        }
        self.apply(batch, counts)
    }

    /// Removes some of what is older than `horizon` or beyond `most` a shelf, and says how much.
    pub fn prune(&mut self, horizon: u64, most: u64) -> Result<usize, Fault> {
        let (mut batch, mut counts, mut removed) = (Batch::default(), self.counts, 0);
        for (shelf, count) in (0u8..).zip(&mut counts) {
            for row in self.db.scan_prefix([shelf]).take(STRIDE) {
                let (row_key, value) = row?;
                let record: Record = postcard::from_bytes(&value)?;
                if record.at >= horizon && *count <= most {
                    break;
                }
                for facet in facets(&record) {
                    batch.remove(key(&facet, position(&row_key)?));
                }
                batch.remove(row_key);
                *count = count.saturating_sub(1);
                removed += 1;
            }
        }
        if removed > 0 {
            self.apply(batch, counts)?;
        }
        Ok(removed)
    }

    pub fn query(&self, query: &Query) -> Result<Page, Fault> {
        let facet = match &query.subject {
            Subject::Minutes => facet(&query.queue, "minutes", ""),
            Subject::Entries { key: Some(key), .. } => facet(&query.queue, "key", key),
            Subject::Entries { worker: Some(name), .. } => facet(&query.queue, "worker", name),
            Subject::Entries { .. } => facet(&query.queue, "entries", ""),
        };
        let start = Position::new(query.during.start, 0);
        let end = Position::new(query.during.end, 0);
        let end = query.before.map_or(end, |before| before.min(end)).max(start);

        let (mut page, mut bytes, mut last) = (Page::default(), 0, end);
        for (seen, row) in self.db.range(key(&facet, start)..key(&facet, end)).rev().enumerate() {
            if page.records.len() >= query.limit || bytes > limits::RESPONSE_BYTES || seen == STRIDE
            {
                page.next = Some(last);
                break;
            }
            let (row_key, shelf) = row?;
            last = position(&row_key)?;
            let Some(value) = self.db.get(key(&shelf, last))? else { continue };
            let record = postcard::from_bytes(&value)?;
            if query.matches(&record) {
                bytes += value.len();
                page.records.push(record);
            }
        }
        Ok(page)
    }

    pub fn flush(&self) -> Result<(), Fault> {
        self.db.flush()?;
        Ok(())
    }

    fn apply(&mut self, mut batch: Batch, counts: [u64; SHELVES]) -> Result<(), Fault> {
        batch.insert(COUNTS, postcard::to_stdvec(&counts)?);
        self.db.apply_batch(batch)?;
        self.counts = counts;
        Ok(())
    }
}

fn shelf(record: &Record) -> u8 {
    match &record.what {
        What::Entry(entry) if entry.actor.is_none() => 0,
        What::Entry(_) => 1,
        What::Minute(_) => 2,
    }
}

fn facets(record: &Record) -> impl Iterator<Item = Vec<u8>> {
    let facets = match &record.what {
        What::Minute(_) => [("minutes", Some("")), ("key", None), ("worker", None)],
        What::Entry(entry) => [
            ("entries", Some("")),
            ("key", entry.key.as_deref()),
            ("worker", entry.worker.as_deref()),
        ],
    };
    facets.into_iter().filter_map(|(name, value)| Some(facet(&record.queue, name, value?)))
}

/// Hashed, since keys may be long. A collision costs time only: queries check what they find.
fn facet(queue: &str, name: &str, value: &str) -> Vec<u8> {
    let hash = xxhash_rust::xxh3::xxh3_64([queue, name, value].join("\0").as_bytes());
    [&[INDEX][..], &hash.to_be_bytes()].concat()
}

fn key(prefix: &[u8], position: Position) -> Vec<u8> {
    [prefix, &position.0.to_be_bytes()].concat()
}

fn position(key: &[u8]) -> Result<Position, Fault> {
    let bytes = key.last_chunk().ok_or_else(|| Fault::Damage("a key is too short".into()))?;
    Ok(Position(u128::from_be_bytes(*bytes)))
}
