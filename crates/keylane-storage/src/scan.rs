//! Reads the entries of a segment or pack, one after another.

use bytes::{Buf, Bytes};

use super::entry::{Header, Kind, frames, has_valid_checksum, lengths_hash};
use super::files::File;
use super::index::{Index, packed_ids};
use super::{Batch, Bodies, Damage, Entry, Payload, Result};

const READ_AHEAD: u64 = 256 << 10;

pub(super) struct Scanner<'a> {
    file: &'a File,
    salt: u32,
    /// Where the next entry starts.
    pub offset: u64,
    end: u64,
    /// The file's bytes from `offset`.
    ahead: Bytes,
}

/// An entry as it was read from a file. Only its header is certain to have been checked.
pub(super) struct RawEntry<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub header: Header,
    pub records: Bytes,
    pub framed: Bytes,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a File, salt: u32, offset: u64, end: u64) -> Self {
        // The index stores `u32` offsets, so no valid file is longer than this.
        Self { file, salt, offset, end: end.min(u32::MAX.into()), ahead: Bytes::new() }
    }

    /// Reads the next entry and its bodies. It checks everything except the checksums of the bodies.
    pub fn next(&mut self) -> Result<Option<(RawEntry<'a>, Bodies)>> {
        let Some(entry) = self.next_raw()? else { return Ok(None) };
        entry.check_records()?;
        let bodies = entry.bodies()?;
        Ok(Some((entry, bodies)))
    }

    /// Reads the next entry. After an error the offset is unchanged.
    pub fn next_raw(&mut self) -> Result<Option<RawEntry<'a>>> {
        if self.offset >= self.end {
            return Ok(None);
        }
        let (file, offset) = (self.file, self.offset);
        let damage = |what| file.damage(offset, what);
        let header = self.header()?.ok_or_else(|| damage("no sound entry starts here"))?;
        if !self.fill(header.entry_len())? {
            return Err(damage("the file ends within this entry").into());
        }
        let mut framed = self.ahead.slice(Header::BYTES..header.entry_len() as usize);
        let records = framed.split_to(header.records_len as usize);
        self.skip(header.entry_len());
        Ok(Some(RawEntry { file, offset, header, records, framed }))
    }

    /// Searches for the next valid header after the current offset, and moves to it.
    pub fn next_header(&mut self) -> Result<Option<Header>> {
        while self.fill(Header::BYTES as u64 + 1)? {
            let start = self.ahead[1..].iter().position(|byte| *byte == Header::MAGIC[0]);
            self.skip(start.map_or(self.ahead.len() - 1, |start| start + 1) as u64);
            if let Some(header) = self.header()? {
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    fn header(&mut self) -> Result<Option<Header>> {
        self.fill(Header::BYTES as u64)?;
        Ok(Header::decode(&self.ahead, self.salt))
    }

    fn skip(&mut self, bytes: u64) {
        self.ahead.advance(bytes as usize);
        self.offset += bytes;
    }

    /// Reads ahead until `bytes` are buffered. Returns false if the file ends first.
    fn fill(&mut self, bytes: u64) -> Result<bool> {
        let left = self.end.saturating_sub(self.offset);
        if bytes <= left && (self.ahead.len() as u64) < bytes {
            let mut buffer = vec![0; (bytes + READ_AHEAD).min(left) as usize];
            let (old, new) = buffer.split_at_mut(self.ahead.len());
            old.copy_from_slice(&self.ahead);
            self.file.read_into(self.offset + old.len() as u64, new)?;
            self.ahead = buffer.into();
        }
        Ok(bytes <= left)
    }
}

impl RawEntry<'_> {
    pub fn check_records(&self) -> Result<(), Damage> {
        if crc32fast::hash(&self.records) == self.header.records_crc {
            return Ok(());
        }
        Err(self.damage("this entry's records fail their checksum"))
    }

    /// Splits the framed bodies, and checks their lengths against the header.
    pub fn bodies(&self) -> Result<Bodies, Damage> {
        let as_written = |bodies: &Bodies| {
            bodies.count() == self.header.count
                && lengths_hash(std::slice::from_ref(bodies)) == self.header.layout_hash
        };
        let bodies = Bodies::from_framed(self.framed.clone()).filter(as_written);
        bodies.ok_or_else(|| self.damage("the lengths of this entry's events are wrong"))
    }

    pub fn check_bodies(&self) -> Result<(), Damage> {
        let bad = frames(&self.framed).find(|it| !has_valid_checksum(&self.framed[it.clone()]));
        let Some(frame) = bad else { return Ok(()) };
        let offset = self.bodies_offset() + frame.start as u64;
        Err(self.file.damage(offset, "an event fails its checksum"))
    }

    pub fn bodies_offset(&self) -> u64 {
        self.offset + (Header::BYTES + self.records.len()) as u64
    }

    pub fn damage(&self, what: &str) -> Damage {
        self.file.damage(self.offset, what)
    }

    pub fn add_to(&self, index: &mut Index, bodies: Bodies) -> Result<(), Damage> {
        if self.header.kind == Kind::Packed {
            let ids = packed_ids(&self.header, &self.records);
            let ids = ids.ok_or_else(|| self.damage("its ids cannot be read"))?;
            index.add_packed(&self.header, &ids, &[bodies]);
        } else if index.last.is_none_or(|last| last.index + 1 == self.header.id.index) {
            index.add_entry(&self.header, &[bodies]);
        } else {
            return Err(self.damage("this entry is out of order"));
        }
        Ok(())
    }

    pub fn to_entry(&self, bodies: Bodies) -> Entry {
        let (header, records) = (self.header, self.records.clone());
        let payload = match header.kind {
            Kind::Blank | Kind::Packed => Payload::Blank,
            Kind::Membership => Payload::Membership(records),
            Kind::Batch => {
                let bodies = if bodies.count() == 0 { Vec::new() } else { vec![bodies] };
                Payload::Batch(Batch { first_id: header.first_id, records, bodies })
            }
        };
        Entry { id: header.id, payload }
    }
}

/// Indexes the first `size` bytes of a file, or its entries before the one at index `before`.
pub(super) fn index_file(file: &File, salt: u32, size: u64, before: u64) -> Result<Index> {
    let (mut index, mut scanner) = (Index::default(), Scanner::new(file, salt, 0, size));
    while let Some((entry, bodies)) = scanner.next()?.filter(|it| it.0.header.id.index < before) {
        entry.add_to(&mut index, bodies)?;
    }
    index.blocks.shrink_to_fit();
    Ok(index)
}
