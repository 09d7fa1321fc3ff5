//! The history's rows in sled.
//!
//! | key                | value                                         |
//! | ------------------ | --------------------------------------------- |
//! | `b`, block number  | a few KiB of records, one after another       |
//! | `s`, block number  | that block's [`Summary`], also kept in memory |
//!
//! A query reads only the blocks whose summaries may match. A row for each record, with index rows
//! beside it, would be simpler, but costs sled far more time and memory than a queue can spare.

use std::{cmp::Reverse, collections::BTreeMap, io, path::Path};

use keylane_core::limits;
use keylane_storage::permissions;
use sled::Batch;

use super::{
    record::{Page, Position, Query, Record},
    summary::{CATEGORIES, Summary, category},
};

const BLOCK: u8 = b'b';
const SUMMARY: u8 = b's';

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    /// A later attempt may succeed: for example, the disk is full or the files are still locked.
    #[error(transparent)]
    Transient(io::Error),
    #[error("{0}")]
    Damage(String),
}

impl From<sled::Error> for Error {
    fn from(error: sled::Error) -> Self {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        match error {
            sled::Error::Io(cause) if !matches!(cause.kind(), InvalidData | UnexpectedEof) => {
                Self::Transient(cause)
            }
            other => Self::Damage(other.to_string()),
        }
    }
}

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        Self::Damage(format!("a record cannot be read: {error}"))
    }
}

pub(super) struct Store {
    db: sled::Db,
    summaries: BTreeMap<u64, Summary>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Error> {
        permissions::create_folder(path).map_err(Error::Transient)?;
        let config = sled::Config::new().cache_capacity(limits::HISTORY_CACHE_BYTES as u64);
        let db = config.path(path).flush_every_ms(Some(2000)).open()?;
        let mut summaries = BTreeMap::new();
        for row in db.scan_prefix([SUMMARY]) {
            let (key, summary) = row?;
            let number =
                key.last_chunk().ok_or_else(|| Error::Damage("a key is too short".into()))?;
            summaries.insert(u64::from_be_bytes(*number), postcard::from_bytes(&summary)?);
        }
        Ok(Self { db, summaries })
    }

    /// After an error the summaries in memory may be ahead of the rows, so the store must be reopened.
    pub fn add(&mut self, records: &[Record]) -> Result<(), Error> {
        let mut blocks = BTreeMap::new();
        let mut latest = [None; CATEGORIES];
        for record in records {
            let number = self.block_for(record, &mut latest[category(record)])?;
            let stored = if blocks.contains_key(&number) {
                None
            } else {
                self.db.get(key(BLOCK, number))?
            };
            let block = blocks.entry(number).or_insert_with(|| stored.unwrap_or_default().to_vec());
            block.extend(postcard::to_stdvec(record)?);
            self.summaries
                .entry(number)
                .or_insert_with(|| Summary::new(record))
                .add(record, block.len());
        }
        let mut batch = Batch::default();
        for (number, block) in blocks {
            batch.insert(&key(BLOCK, number), block);
            batch.insert(&key(SUMMARY, number), postcard::to_stdvec(&self.summaries[&number])?);
        }
        Ok(self.db.apply_batch(batch)?)
    }

    /// Returns the newest block of the record's category if it has room, and otherwise a new block. `latest` caches the
    /// result.
    fn block_for(&self, record: &Record, latest: &mut Option<u64>) -> Result<u64, Error> {
        let newest_in_category =
            || self.summaries.iter().rfind(|(_, summary)| summary.category == category(record));
        let open = latest.or_else(|| Some(*newest_in_category()?.0));
        let open = open.filter(|number| self.summaries[number].has_room_for(record));
        Ok(*latest.insert(open.map_or_else(|| self.db.generate_id(), Ok)?))
    }

    /// Removes the blocks that end before `cutoff`, and the oldest blocks of any category with more than `max_records`.
    pub fn prune(&mut self, cutoff: u64, max_records: u64) -> Result<(), Error> {
        let (mut counts, mut gone) = ([0; CATEGORIES], Vec::new());
        for (&number, summary) in self.summaries.iter().rev() {
            let count = &mut counts[summary.category % CATEGORIES];
            *count += summary.records;
            if summary.latest < cutoff || *count > max_records {
                gone.push(number);
            }
        }
        for number in gone {
            let mut batch = Batch::default();
            batch.remove(&key(BLOCK, number));
            batch.remove(&key(SUMMARY, number));
            self.db.apply_batch(batch)?;
            self.summaries.remove(&number);
        }
        Ok(())
    }

    pub fn query(&self, query: &Query) -> Result<Page, Error> {
        let end = Position::new(query.during.end, 0, 0);
        let end = query.before.map_or(end, |before| before.min(end));
        let terms = Summary::terms_of(query);
        let mut blocks: Vec<_> = (self.summaries.iter())
            .filter(|(_, block)| block.latest >= query.during.start && block.earliest <= end.at())
            .filter(|(_, block)| block.may_have(&terms))
            .collect();
        blocks.sort_by_key(|(_, block)| Reverse(block.latest));

        // Collect the newest matches, and one extra to tell whether there is another page.
        let mut found = BTreeMap::<Position, Record>::new();
        for (&number, summary) in blocks {
            let oldest = found.first_key_value().filter(|_| found.len() > query.limit);
            if oldest.is_some_and(|(oldest, _)| oldest.at() > summary.latest) {
                break;
            }
            for (index, record) in (0..).zip(self.read(number)?) {
                let position = Position::new(record.at, number, index);
                if record.at >= query.during.start && position < end && query.matches(&record) {
                    found.insert(position, record);
                }
            }
            while found.len() > query.limit + 1 {
                found.pop_first();
            }
        }

        let (mut page, mut bytes) = (Page::default(), 0);
        while page.records.len() < query.limit && bytes < limits::RESPONSE_BYTES {
            let Some((position, record)) = found.pop_last() else { break };
            bytes += postcard::to_stdvec(&record)?.len();
            page.records.push(record);
            page.next = Some(position).filter(|_| !found.is_empty());
        }
        Ok(page)
    }

    pub fn flush(&self) -> Result<(), Error> {
        self.db.flush()?;
        Ok(())
    }

    fn read(&self, number: u64) -> Result<Vec<Record>, Error> {
        let block = self.db.get(key(BLOCK, number))?.unwrap_or_default();
        let (mut records, mut rest) = (Vec::new(), &block[..]);
        while !rest.is_empty() {
            let (record, after) = postcard::take_from_bytes(rest)?;
            records.push(record);
            rest = after;
        }
        Ok(records)
    }
}

fn key(kind: u8, number: u64) -> [u8; 9] {
    let mut key = [kind; 9];
    key[1..].copy_from_slice(&number.to_be_bytes());
    key
}
