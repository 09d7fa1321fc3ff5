//! Appends bytes to the last segment, in whole blocks.
//!
//! Whole blocks can bypass the page cache. That saves most of the processor time of a write, which otherwise goes
//! into allocating pages and writing them back. The last block is padded with zeros, and the next append writes it
//! again, as the page cache would.

use std::ops::Range;

use super::Result;
use super::files::File;

/// The most space that is filled with zeros ahead of the entries.
const ZEROS_AHEAD: u64 = 96 << 10;
/// For larger appends, zeros would cost more than they save.
const SMALL_APPEND: u64 = 32 << 10;
/// After a large append, no zeros are written until this many small ones have followed.
const SMALL_APPENDS_BEFORE_ZEROS: u8 = 8;
/// The most that one system call writes, which bounds the buffer.
const WRITE_BYTES: u64 = 1 << 20;

pub(super) struct SegmentWriter {
    file: File,
    /// Where the entries end.
    size: u64,
    /// The bytes from the last block boundary to `size`.
    last_block: Vec<u8>,
    /// How far the file has been written, with entries or with zeros.
    filled: u64,
    /// How many more small appends must be made before zeros are written again.
    small_appends_needed: u8,
    is_direct: bool,
}

impl SegmentWriter {
    /// Continues a file of `size` bytes.
    pub fn new(file: File, size: u64) -> Result<Self> {
        let partial = size % file.block_bytes();
        let last_block = file.read(size - partial, partial as usize)?;
        Ok(Self { file, size, last_block, filled: size, small_appends_needed: 0, is_direct: false })
    }

    /// Chooses whether later appends bypass the page cache.
    pub fn set_direct(&mut self, direct: bool) {
        if std::mem::replace(&mut self.is_direct, direct) != direct {
            self.file.set_direct(direct);
        }
    }

    /// Appends `parts` durably. After an error, the next append starts at the same place.
    pub fn append(&mut self, parts: &[&[u8]]) -> Result<()> {
        let block = self.file.block_bytes();
        let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
        let end = self.size + length;
        let blocks = self.size - self.last_block.len() as u64..end.next_multiple_of(block);
        let bytes = std::iter::once(&self.last_block[..]).chain(parts.iter().copied());
        let mut last_block = Vec::new();
        in_aligned_chunks(bytes, blocks.clone(), block, |offset, chunk| {
            if offset + chunk.len() as u64 == blocks.end {
                last_block = chunk[chunk.len() - block as usize..][..(end % block) as usize].into();
            }
            self.file.write(offset, &[chunk])
        })?;
        self.file.sync()?;

        (self.size, self.last_block, self.filled) = (end, last_block, self.filled.max(blocks.end));
        self.small_appends_needed = match length {
            ..SMALL_APPEND => self.small_appends_needed.saturating_sub(1),
            _ => SMALL_APPENDS_BEFORE_ZEROS,
        };
        Ok(())
    }

    /// Writes zeros ahead of the entries when few are left, but not beyond `max_size`. A sync is cheapest when it
    /// changes neither the size of a file nor its blocks. A full disk goes without the zeros.
    pub fn write_zeros(&mut self, max_size: u64) {
        let block = self.file.block_bytes();
        // The zeros at most double the file, so that a new server's files stay small.
        let ahead = self.size.min(ZEROS_AHEAD);
        if self.small_appends_needed > 0 || self.filled - self.size >= ahead / 3 {
            return;
        }
        let end = (self.size + ahead).min(max_size) / block * block;
        let zeros = self.filled.next_multiple_of(block)..end;
        // A large write would get large units in the page cache, which slows every later sync.
        let step = if self.is_direct { WRITE_BYTES } else { block } as usize;
        let write = |offset, zeros: &[u8]| {
            let mut pieces = (offset..).step_by(step).zip(zeros.chunks(step));
            pieces.try_for_each(|(offset, zeros)| self.file.try_write(offset, zeros))
        };
        if !zeros.is_empty() && in_aligned_chunks(std::iter::empty(), zeros, block, write).is_ok() {
            self.filled = end;
        }
    }

    /// Durably removes the zeros, which only the last segment may have.
    pub fn trim(&mut self) -> Result<()> {
        if self.file.size()? == self.size {
            return Ok(());
        }
        self.filled = self.size;
        self.file.truncate(self.size)?;
        self.file.sync()
    }
}

/// Passes `write` the contents of `range`, which are `parts` and then zeros, in chunks whose address is a multiple
/// of `block`.
fn in_aligned_chunks<'a, E>(
    mut parts: impl Iterator<Item = &'a [u8]>,
    range: Range<u64>,
    block: u64,
    mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let chunk_bytes = |offset| range.end.saturating_sub(offset).min(WRITE_BYTES) as usize;
    let mut buffer = Vec::<u8>::with_capacity(block as usize + chunk_bytes(range.start));
    let padding = buffer.as_ptr().addr().wrapping_neg() % block as usize;
    let mut part = parts.next();
    for offset in range.clone().step_by(WRITE_BYTES as usize) {
        let full = padding + chunk_bytes(offset);
        buffer.resize(padding, 0);
        while let Some(bytes) = part
            && buffer.len() < full
        {
            let (now, later) = bytes.split_at(bytes.len().min(full - buffer.len()));
            buffer.extend_from_slice(now);
            part = if later.is_empty() { parts.next() } else { Some(later) };
        }
        buffer.resize(full, 0);
        write(offset, &buffer[padding..])?;
    }
    Ok(())
}
