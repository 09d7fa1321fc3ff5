//! The store's in-memory state. Its lock is never held during I/O.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::entry::next_index;
use super::index::add_term;
use super::manifest::Layout;
use super::watermark::Watermark;
use super::{Entry, Error, LogId, Payload, Result};

/// The limit for both an entry and a segment, so that the end of the last entry still fits a `u32` offset.
pub(super) const MAX_ENTRY_BYTES: usize = 1 << 30;

#[derive(Default)]
pub(super) struct State {
    pub layout: Layout,
    /// The newest entries. The last `unwritten` of them are not on the disk yet.
    tail: VecDeque<Entry>,
    tail_bytes: usize,
    /// No reader is expected to ask for the entries before this index.
    pub first_needed: u64,
    unwritten: usize,
    pub unwritten_bytes: usize,
    pub last: Option<LogId>,
    last_id: Option<u64>,
    terms: Vec<LogId>,
    pub committed: Option<LogId>,
    pub vote: Option<Bytes>,
    pub expects_reads: bool,
    pub free_space: FreeSpace,
    /// How many times the log has been truncated or restarted.
    pub truncations: u64,
}

/// The figures from which `space.rs` decides that the disk is full, or that the store is idle.
#[derive(Default)]
pub(super) struct FreeSpace {
    /// What may still be appended before the reserve is reached.
    pub spare: u64,
    /// The same, plus the part of the reserve that copies of stored events may use.
    pub drain_spare: u64,
    /// What other stores on this disk keep free. It comes off both figures.
    pub reserved_elsewhere: u64,
    /// The free space that the last tick set aside, for the reserve and the ballast.
    pub set_aside: u64,
    pub idle_ticks: u32,
    /// Ticks until a checkpoint may be due again.
    pub checkpoint_delay_ticks: u32,
}

impl FreeSpace {
    pub fn is_full(&self) -> bool {
        self.spare <= self.reserved_elsewhere
    }

    pub fn take(&mut self, bytes: u64) {
        self.spare = self.spare.saturating_sub(bytes);
        self.drain_spare = self.drain_spare.saturating_sub(bytes);
        self.idle_ticks = 0;
    }
}

impl State {
    /// Drops the cached entries, and recomputes the state from the layout's files.
    pub fn reset(&mut self) {
        self.tail.clear();
        (self.tail_bytes, self.unwritten, self.unwritten_bytes) = (0, 0, 0);
        let layout = &self.layout;
        self.last =
            layout.last_written().into_iter().chain(layout.purged).max_by_key(|id| id.index);
        self.last_id = layout.data_files().rev().find_map(|file| file.index.last_id);
        self.terms = layout.log.iter().flat_map(|it| &it.index.terms).copied().collect();
        self.truncations += 1;
    }

    pub fn append(&mut self, entry: Entry) -> Result<()> {
        let (index, size) = (entry.id.index, entry.size());
        let refuse = |why: String| Err(Error::Refused(format!("log entry {index} {why}")));
        if index == u64::MAX || (self.last.is_some() && index != next_index(self.last)) {
            return refuse(format!("is not the next, which is {}", next_index(self.last)));
        }
        if size > MAX_ENTRY_BYTES {
            return refuse(format!("has {size} bytes, more than {MAX_ENTRY_BYTES}"));
        }
        if let Payload::Batch(batch) = &entry.payload
            && let count @ 1.. = batch.body_count()
        {
            match batch.first_id.checked_add(count) {
                Some(end) if Some(batch.first_id) > self.last_id => self.last_id = Some(end - 1),
                _ => {
                    return refuse(format!(
                        "has event ids from {}, which do not rise",
                        batch.first_id
                    ));
                }
            }
        }
        add_term(&mut self.terms, entry.id);
        self.last = Some(entry.id);
        self.tail.push_back(entry);
        self.tail_bytes += size;
        self.unwritten += 1;
        self.unwritten_bytes += size;
        self.free_space.take(size as u64);
        Ok(())
    }

    pub fn unwritten(&self) -> impl Iterator<Item = &Entry> {
        self.tail.range(self.tail.len() - self.unwritten..)
    }

    /// The index of the first entry that is not durable.
    pub fn synced(&self) -> u64 {
        self.unwritten().next().map_or(next_index(self.last), |entry| entry.id.index)
    }

    pub fn watermark(&self) -> Watermark {
        Watermark { synced: self.synced(), committed: next_index(self.committed) }
    }

    /// Marks `entries` as durable. Of the durable entries, it keeps those that are needed, up to `keep` bytes.
    pub fn written(&mut self, entries: &[Entry], keep: usize) {
        self.unwritten -= entries.len();
        self.unwritten_bytes -= entries.iter().map(Entry::size).sum::<usize>();
        while self.tail.len() > self.unwritten
            && (self.tail_bytes - self.unwritten_bytes > keep
                || self.tail[0].id.index < self.first_needed)
        {
            self.tail_bytes -= self.tail.pop_front().map_or(0, |entry| entry.size());
        }
    }

    /// The indexes that are in the log.
    pub fn indexes(&self) -> Range<u64> {
        let first = self.terms.first().map_or(u64::MAX, |first| first.index);
        first.max(next_index(self.layout.purged))..next_index(self.last)
    }

    pub fn clamp(&self, range: Range<u64>) -> Range<u64> {
        let held = self.indexes();
        range.start.max(held.start)..range.end.min(held.end)
    }

    pub fn log_id(&self, index: u64) -> Option<LogId> {
        if !self.indexes().contains(&index) {
            return self.layout.purged.filter(|purged| purged.index == index);
        }
        let run = self.terms[..self.terms.partition_point(|run| run.index <= index)].last()?;
        Some(LogId { index, ..*run })
    }

    /// The entries of a clamped range, if they are all in memory.
    pub fn recent(&self, range: Range<u64>) -> Option<impl Iterator<Item = &Entry>> {
        let count = range.end.saturating_sub(range.start) as usize;
        let skip = match count {
            0 => 0,
            _ => range.start.checked_sub(self.tail.front()?.id.index)? as usize,
        };
        Some(self.tail.range(skip..skip + count))
    }
}
