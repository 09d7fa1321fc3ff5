//! The sparse index of a segment or pack, which locates its entries and bodies.
//!
//! The index has one block for every few dozen bodies, and a reader scans from the start of the block. Once a
//! checkpoint covers a file, its index is saved beside it, so that recovery need not read the file.

use std::ops::Range;

use bytes::Buf;
use serde::{Deserialize, Serialize};

use super::entry::{Header, Kind, layout_hash, lengths};
use super::files::{Files, Name, decode_checked, encode_checked};
use super::{Bodies, LogId, Result};

/// The distance between indexed entries, and the most that is read to find one small body.
const MAX_SPAN: u32 = 64 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The bytes of the file that are entries.
    pub size: u64,
    pub last: Option<LogId>,
    /// The first entry of each term.
    pub terms: Vec<LogId>,
    /// The log index and file offset of some entries, always including the first.
    entry_offsets: Vec<(u64, u32)>,
    pub blocks: Vec<Block>,
    pub bodies: u64,
    pub last_id: Option<u64>,
}

/// A range of a file that is read as a unit. It ends with a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Block {
    pub first_id: u64,
    pub offset: u32,
    pub size: u32,
    /// How many bodies of its first entry lie at or after `offset`. It is 0 if the block starts with a header.
    left: u32,
    count: u32,
    layout_hash: u32,
}

/// Whether a block of `count` bodies and `size` bytes should be closed before `more` bytes are added.
pub(super) fn is_whole_block(count: u32, size: u32, more: u32) -> bool {
    (count >= 48 && size >= 2 << 10) || size.saturating_add(more) > MAX_SPAN
}

impl Index {
    pub fn first_index(&self) -> Option<u64> {
        self.entry_offsets.first().map(|entry| entry.0)
    }

    /// The offset of an entry at or before `index`.
    pub fn offset_before(&self, index: u64) -> u64 {
        let after = self.entry_offsets.partition_point(|entry| entry.0 <= index);
        self.entry_offsets[..after].last().map_or(0, |entry| entry.1.into())
    }

    /// The only block that can contain `id`.
    pub fn block_of(&self, id: u64) -> Option<Block> {
        self.blocks[..self.blocks.partition_point(|block| block.first_id <= id)].last().copied()
    }

    /// Adds the next log entry of the file.
    pub fn add_entry(&mut self, header: &Header, pieces: &[Bodies]) {
        let start = self.size as u32;
        if self.entry_offsets.last().is_none_or(|entry| start - entry.1 >= MAX_SPAN) {
            self.entry_offsets.push((header.id.index, start));
        }
        add_term(&mut self.terms, header.id);
        self.last = Some(header.id);
        let mut offset = start + Header::BYTES as u32 + header.records_len;
        for (length, position) in lengths(pieces).zip(0..) {
            let id = header.first_id + u64::from(position);
            let end = offset + Bodies::FRAME as u32 + length;
            let whole = |it: &Block| is_whole_block(it.count, it.size, end - it.offset - it.size);
            if self.blocks.last().is_none_or(whole) {
                self.open_block(id, offset, header.count - position);
            }
            self.add_body(id, length, end);
            offset = end;
        }
        self.size += header.entry_len();
    }

    /// Adds the next packed entry of the file, as a block of its own.
    pub fn add_packed(&mut self, header: &Header, ids: &[u64], pieces: &[Bodies]) {
        self.open_block(header.first_id, self.size as u32, 0);
        self.size += header.entry_len();
        for (id, length) in ids.iter().zip(lengths(pieces)) {
            self.add_body(*id, length, self.size as u32);
        }
    }

    fn open_block(&mut self, first_id: u64, offset: u32, left: u32) {
        self.blocks.push(Block { first_id, offset, size: 0, left, count: 0, layout_hash: 0 });
    }

    fn add_body(&mut self, id: u64, length: u32, end: u32) {
        let block = self.blocks.last_mut().expect("a block was opened");
        block.size = end - block.offset;
        block.count += 1;
        block.layout_hash = layout_hash(block.layout_hash, id, length);
        self.bodies += 1;
        self.last_id = Some(id);
    }

    pub fn save(&self, files: &Files, name: Name) -> Result<()> {
        let file = files.create(name.index())?;
        file.write(0, &[&encode_checked(self)])?;
        file.sync()
    }

    /// `None` if it is missing or damaged.
    pub fn load(files: &Files, name: Name) -> Option<Self> {
        let mut index: Self = decode_checked(&files.open(name.index()).ok()?.read_all().ok()?)?;
        index.blocks.shrink_to_fit();
        Some(index)
    }
}

pub(super) fn add_term(terms: &mut Vec<LogId>, id: LogId) {
    if terms.last().is_none_or(|run| run.term != id.term) {
        terms.push(id);
    }
}

/// Decodes the ids of a packed entry's bodies.
pub(super) fn packed_ids(header: &Header, records: &[u8]) -> Option<Vec<u64>> {
    let mut ids: Vec<u64> = postcard::from_bytes(records).ok()?;
    let mut previous = header.first_id;
    for id in &mut ids {
        previous = previous.checked_add(*id)?;
        *id = previous;
    }
    (ids.len() == header.count as usize).then_some(ids)
}

impl Block {
    pub fn end(&self) -> u64 {
        u64::from(self.offset) + u64::from(self.size)
    }

    /// Lists the id and byte range of each frame in `bytes`. Returns `None` if they do not match the index.
    pub fn walk(&self, bytes: &[u8], salt: u32, frames: &mut Vec<Frame>) -> Option<()> {
        frames.clear();
        let (mut at, mut id, mut left, mut seen) = (0, self.first_id, self.left, 0);
        let mut packed = Vec::new().into_iter();
        while at < bytes.len() {
            if left == 0 {
                let header = Header::decode(&bytes[at..], salt)?;
                let records = bytes[at + Header::BYTES..].get(..header.records_len as usize)?;
                if header.kind == Kind::Packed {
                    packed = packed_ids(&header, records)?.into_iter();
                }
                (id, left) = (header.first_id, header.count);
                at += Header::BYTES + records.len();
                continue;
            }
            id = packed.next().unwrap_or(id);
            let length = (&bytes[at..]).try_get_u32_le().ok()?;
            let end = at + Bodies::FRAME + length as usize;
            frames.push(Frame { id, bytes: at..end });
            seen = layout_hash(seen, id, length);
            (at, id, left) = (end, id.checked_add(1)?, left - 1);
        }
        (at == bytes.len() && frames.len() == self.count as usize && seen == self.layout_hash)
            .then_some(())
    }
}

pub(super) struct Frame {
    pub id: u64,
    pub bytes: Range<usize>,
}
