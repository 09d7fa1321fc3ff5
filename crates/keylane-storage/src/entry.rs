//! A log entry, and its encoding in a file: a header, then records, then framed bodies.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::{Batch, Bodies};

/// Identifies an entry in the log of any replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogId {
    pub index: u64,
    pub term: u64,
}

/// The index after `id`, or 0 for `None`.
pub(super) fn next_index(id: Option<LogId>) -> u64 {
    id.map_or(0, |id| id.index.saturating_add(1))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: LogId,
    pub payload: Payload,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    Blank,
    Membership(Bytes),
    Batch(Batch),
}

impl Entry {
    /// The bytes that it takes in a file.
    pub fn size(&self) -> usize {
        Header::BYTES
            + self.records().len()
            + self.pieces().iter().map(|piece| piece.framed().len()).sum::<usize>()
    }

    pub(super) fn records(&self) -> &[u8] {
        match &self.payload {
            Payload::Blank => &[],
            Payload::Membership(bytes) => bytes,
            Payload::Batch(batch) => &batch.records,
        }
    }

    pub(super) fn pieces(&self) -> &[Bodies] {
        match &self.payload {
            Payload::Batch(batch) => &batch.bodies,
            Payload::Blank | Payload::Membership(_) => &[],
        }
    }

    /// `synced` is the index of the first entry that is not known to be durable.
    pub(super) fn header(&self, synced: u64) -> Header {
        let (kind, first_id) = match &self.payload {
            Payload::Blank => (Kind::Blank, 0),
            Payload::Membership(_) => (Kind::Membership, 0),
            Payload::Batch(batch) => (Kind::Batch, batch.first_id),
        };
        let unsynced = self.id.index.saturating_sub(synced).try_into().unwrap_or(u32::MAX);
        Header {
            id: self.id,
            unsynced,
            ..Header::new(kind, first_id, self.records(), self.pieces())
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Blank = 1,
    Membership = 2,
    Batch = 3,
    /// Live bodies that compaction has copied. In place of records, it holds the differences between their ids.
    Packed = 4,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub kind: Kind,
    pub id: LogId,
    pub first_id: u64,
    /// How many entries before this one were not yet synced when it was written.
    pub unsynced: u32,
    pub records_len: u32,
    pub records_crc: u32,
    pub count: u32,
    pub bodies_len: u32,
    /// The [`lengths_hash`] of its bodies.
    pub layout_hash: u32,
}

impl Header {
    pub const BYTES: usize = 56;
    pub const MAGIC: [u8; 3] = *b"\xD7KL";

    pub fn new(kind: Kind, first_id: u64, records: &[u8], pieces: &[Bodies]) -> Self {
        Self {
            kind,
            id: LogId::default(),
            first_id,
            unsynced: 0,
            records_len: records.len() as u32,
            records_crc: crc32fast::hash(records),
            count: pieces.iter().map(Bodies::count).sum(),
            bodies_len: pieces.iter().map(|piece| piece.framed().len() as u32).sum(),
            layout_hash: lengths_hash(pieces),
        }
    }

    pub fn entry_len(&self) -> u64 {
        Self::BYTES as u64 + u64::from(self.records_len) + u64::from(self.bodies_len)
    }

    /// The checksum is seeded with the store's secret `salt`, so that a user's payload cannot be mistaken for a
    /// header.
    pub fn encode(&self, salt: u32) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut out = &mut bytes[..];
        out.put_slice(&Self::MAGIC);
        out.put_u8(self.kind as u8);
        for field in [self.id.index, self.id.term, self.first_id] {
            out.put_u64_le(field);
        }
        let Self { unsynced, records_len, records_crc, count, bodies_len, layout_hash, .. } = *self;
        for field in [unsynced, records_len, records_crc, count, bodies_len, layout_hash] {
            out.put_u32_le(field);
        }
        let crc = salted_crc(&bytes[..Self::BYTES - 4], salt);
        bytes[Self::BYTES - 4..].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    /// Decodes the header at the start of `bytes`, if there is a valid one.
    pub fn decode(bytes: &[u8], salt: u32) -> Option<Self> {
        let (checked, crc) = bytes.get(..Self::BYTES)?.split_last_chunk()?;
        let mut fields = checked.strip_prefix(&Self::MAGIC)?;
        if salted_crc(checked, salt) != u32::from_le_bytes(*crc) {
            return None;
        }
        let kind = fields.get_u8();
        let kinds = [Kind::Blank, Kind::Membership, Kind::Batch, Kind::Packed];
        let header = Self {
            kind: kinds.into_iter().find(|known| *known as u8 == kind)?,
            id: LogId { index: fields.get_u64_le(), term: fields.get_u64_le() },
            first_id: fields.get_u64_le(),
            unsynced: fields.get_u32_le(),
            records_len: fields.get_u32_le(),
            records_crc: fields.get_u32_le(),
            count: fields.get_u32_le(),
            bodies_len: fields.get_u32_le(),
            layout_hash: fields.get_u32_le(),
        };
        let fits = header.first_id.checked_add(header.count.into()).is_some()
            && header.count <= header.bodies_len / Bodies::FRAME as u32;
        (fits && header.id.index < u64::MAX).then_some(header)
    }
}

fn salted_crc(bytes: &[u8], salt: u32) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(bytes);
    hasher.finalize()
}

/// Adds a body's id and length to a hash. A body's own checksum covers neither. Without this hash, a damaged length
/// could lead a reader to the valid body of another event.
pub(super) fn layout_hash(so_far: u32, id: u64, length: u32) -> u32 {
    (so_far.rotate_left(5) ^ length ^ (id as u32).rotate_left(16))
        .wrapping_add(1)
        .wrapping_mul(0x9E37_79B1)
}

/// The [`layout_hash`] of the bodies' lengths alone, for an entry's header.
pub(super) fn lengths_hash(pieces: &[Bodies]) -> u32 {
    lengths(pieces).fold(0, |so_far, length| layout_hash(so_far, 0, length))
}

/// The length of each body.
pub(super) fn lengths(pieces: &[Bodies]) -> impl Iterator<Item = u32> {
    let length = |(start, end): (usize, &u32)| end - (start + Bodies::FRAME) as u32;
    pieces.iter().flat_map(move |piece| piece.offsets().zip(piece.ends()).map(length))
}

/// The byte range of each frame. It stops at a frame whose length does not fit.
pub(super) fn frames(framed: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let frame_at = |start| Some(start..Bodies::frame_end(framed, start)?);
    std::iter::successors(frame_at(0), move |frame| frame_at(frame.end))
}

/// Whether a whole frame's body matches its checksum.
pub(super) fn has_valid_checksum(frame: &[u8]) -> bool {
    crc32fast::hash(&frame[Bodies::FRAME..]) == (&frame[4..]).get_u32_le()
}
