//! The synchronous storage engine. It starts no thread, reads no clock, and does all I/O through its
//! [`Disk`](super::Disk).
//!
//! This file has the methods that append to the log and read it. Flushing and truncation are in `writer.rs`, and
//! the other methods are in the module for their topic.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::compaction::Compactor;
use super::files::{File, Files};
use super::scan::Scanner;
use super::state::State;
use super::writer::Writer;
use super::{Entry, Error, LogId, Result};

#[derive(Clone, Debug)]
pub struct Options {
    /// The size at which the log starts a new segment. The reserve, the packs and the distance between checkpoints
    /// are all sized from it. It is reduced on a small disk.
    pub segment_bytes: u64,
    /// The most of the written log that stays in memory, for applying and replicating.
    pub tail_bytes: usize,
    /// Seeds the header checksums of a new store. Producers must not know it.
    pub salt: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { segment_bytes: 32 << 20, tail_bytes: 16 << 20, salt: fastrand::u32(..) }
    }
}

/// What entries are read for, which decides how much of them is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Bodies are not verified, so that a damaged body holds only its own key, and does not stop the server from
    /// starting.
    Apply,
    /// Every byte is checked.
    Send,
}

/// One shard's log, bodies and checkpoint. Clones share it, and may be used from any thread.
#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>);

/// Locks are taken in the order of their fields.
pub(super) struct Shared {
    pub compactor: Mutex<Compactor>,
    pub writer: Mutex<Writer>,
    /// Readers of files share this lock. Truncating the log takes it exclusively.
    pub reading: RwLock<()>,
    pub state: Mutex<State>,
    pub files: Files,
    pub watermark: File,
    pub options: Options,
    pub salt: u32,
    /// The number of the next pack or checkpoint.
    pub next_number: AtomicU64,
    pub closing: AtomicBool,
}

impl Store {
    /// The last entry, or the last purged one if the log is empty.
    pub fn last(&self) -> Option<LogId> {
        self.state().last
    }

    /// The last purged entry. After a restart it may be an earlier one, and the entries after that are in the log
    /// again.
    pub fn purged(&self) -> Option<LogId> {
        self.state().layout.purged
    }

    /// The id of an entry that is in the log, or is the last purged one.
    pub fn log_id(&self, index: u64) -> Option<LogId> {
        self.state().log_id(index)
    }

    pub fn vote(&self) -> Option<Bytes> {
        self.state().vote.clone()
    }

    /// The last committed entry. After a restart it may be an earlier one, but never earlier than the checkpoint.
    pub fn committed(&self) -> Option<LogId> {
        self.state().committed
    }

    pub fn set_committed(&self, committed: Option<LogId>) {
        self.state().committed = committed;
    }

    /// Lets the entries before `index` leave memory at the next flush. They can still be read from the disk.
    pub fn set_first_needed(&self, index: u64) {
        self.state().first_needed = index;
    }

    /// Why the store has stopped, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.0.files.check().err()
    }

    /// Adds entries in memory, where they can be read at once. [`Self::flush`] makes them durable.
    pub fn append(&self, entries: Vec<Entry>) -> Result<()> {
        self.0.files.check()?;
        let mut state = self.state();
        entries.into_iter().try_for_each(|entry| state.append(entry))
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.state().unwritten_bytes
    }

    /// Like [`Self::entries`], but returns `None` unless the entries are in memory.
    pub fn recent_entries(&self, range: Range<u64>, max_bytes: usize) -> Option<Vec<Entry>> {
        let (state, mut page) = (self.state(), Page::new(max_bytes));
        state.recent(state.clamp(range))?.all(|entry| page.add(entry.clone()));
        Some(page.entries)
    }

    /// Reads entries from the start of `range`, up to `max_bytes` but at least one. Entries that are purged or not
    /// yet appended are left out.
    pub fn entries(
        &self,
        mut range: Range<u64>,
        max_bytes: usize,
        purpose: Purpose,
    ) -> Result<Vec<Entry>> {
        let _reading = self.0.reading.read();
        let mut page = Page::new(max_bytes);
        loop {
            let state = self.state();
            let wanted = state.clamp(range.clone());
            if wanted.start != range.start && !page.entries.is_empty() {
                return Ok(page.entries);
            }
            range = wanted;
            if let Some(mut recent) = state.recent(range.clone()) {
                recent.all(|entry| page.add(entry.clone()));
                return Ok(page.entries);
            }
            let segment = &state.layout.log[state.layout.segment_of(range.start)];
            let (file_ref, end) = (segment.file_ref.clone(), segment.index.size);
            let (start, first) = (segment.index.offset_before(range.start), range.start);
            drop(state);

            let file = file_ref.open()?;
            let mut scanner = Scanner::new(&file, self.0.salt, start, end);
            while !range.is_empty()
                && let Some((entry, bodies)) = scanner.next()?
            {
                if entry.header.id.index == range.start {
                    if purpose == Purpose::Send {
                        entry.check_bodies()?;
                    }
                    if !page.add(entry.to_entry(bodies)) {
                        return Ok(page.entries);
                    }
                    range.start += 1;
                }
            }
            if range.start == first {
                return Err(file.damage(start, format!("entry {first} is missing")).into());
            }
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    pub(super) fn next_number(&self) -> u64 {
        self.0.next_number.fetch_add(1, Relaxed)
    }

    /// Makes long-running work, such as writing a checkpoint, stop early.
    pub(super) fn begin_closing(&self) {
        self.0.closing.store(true, Relaxed);
    }

    pub(super) fn is_closing(&self) -> bool {
        self.0.closing.load(Relaxed)
    }
}

/// The entries of one read, limited to a number of bytes.
struct Page {
    entries: Vec<Entry>,
    room: usize,
}

impl Page {
    fn new(room: usize) -> Self {
        Self { entries: Vec::new(), room }
    }

    fn add(&mut self, entry: Entry) -> bool {
        let fits = self.entries.is_empty() || entry.size() <= self.room;
        if fits {
            self.room = self.room.saturating_sub(entry.size());
            self.entries.push(entry);
        }
        fits
    }
}
