//! The payload of one log entry: records for the ledger, and the bodies of new events.
//!
//! The shard builds these and storage writes them, so both crates use this module.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut, Bytes};

/// One proposal of a shard. Storage treats the records and the bodies as opaque bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// The id of the first body. The other bodies have consecutive ids. Ids increase through the log, with gaps
    /// between batches.
    pub first_id: u64,
    pub records: Bytes,
    /// The bodies are kept in several pieces so that adding a push to a batch copies nothing. The boundaries
    /// between pieces have no meaning.
    pub bodies: Vec<Bodies>,
}

impl Batch {
    pub fn body_count(&self) -> u64 {
        self.bodies.iter().map(|piece| u64::from(piece.count())).sum()
    }

    pub fn size(&self) -> usize {
        self.records.len() + self.bodies.iter().map(|piece| piece.framed.len()).sum::<usize>()
    }
}

/// A sequence of framed bodies. A frame is the body's length and CRC-32, both little-endian `u32`, and then the
/// body.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bodies {
    /// The end offset of each frame. Following the lengths instead would cause a CPU cache miss for every body.
    ends: Arc<[u32]>,
    framed: Bytes,
}

impl Bodies {
    /// The size of a frame's header.
    pub const FRAME: usize = 8;

    /// Parses bytes from a file or another node. Returns `None` unless they are whole frames. Checksums are not
    /// verified.
    pub fn from_framed(framed: Bytes) -> Option<Self> {
        let (mut ends, mut at) = (Vec::new(), 0);
        while at < framed.len() {
            at = Self::frame_end(&framed, at)?;
            ends.push(u32::try_from(at).ok()?);
        }
        Some(Self { ends: ends.into(), framed })
    }

    /// The end of the frame that starts at `at`. Returns `None` if `framed` does not hold all of it.
    pub fn frame_end(framed: &[u8], at: usize) -> Option<usize> {
        let length = u32::from_le_bytes(*framed.get(at..)?.first_chunk()?);
        let end = (at + Self::FRAME).checked_add(length as usize)?;
        (end <= framed.len()).then_some(end)
    }

    pub fn count(&self) -> u32 {
        self.ends.len() as u32
    }

    /// Where each frame ends in [`Self::framed`].
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    pub fn framed(&self) -> &Bytes {
        &self.framed
    }

    /// Where each frame starts in [`Self::framed`].
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        [0].iter().chain(self.ends()).take(self.ends.len()).map(|at| *at as usize)
    }

    /// The bodies in these ranges of positions, which are in order and do not overlap.
    pub fn select(&self, ranges: &[Range<u32>]) -> Self {
        if ranges.iter().map(Range::len).sum::<usize>() == self.ends.len() {
            return self.clone();
        }
        let offset = |position: u32| position.checked_sub(1).map_or(0, |it| self.ends[it as usize]);
        let frames =
            |it: &Range<u32>| &self.framed[offset(it.start) as usize..offset(it.end) as usize];
        let framed = ranges.iter().map(frames).collect::<Vec<_>>().concat();
        Self::from_framed(framed.into()).expect("whole frames")
    }

    /// The body whose frame starts at `offset`, which must be one of [`Self::offsets`].
    pub fn body_at(&self, offset: usize) -> Bytes {
        let end = Self::frame_end(&self.framed, offset).expect("an offset of these bodies");
        self.framed.slice(offset + Self::FRAME..end)
    }
}

/// Frames bodies as they are written.
#[derive(Debug, Default)]
pub struct BodiesBuilder {
    ends: Vec<u32>,
    framed: Vec<u8>,
}

impl BodiesBuilder {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { ends: Vec::new(), framed: Vec::with_capacity(bytes) }
    }

    /// Adds the body that `write` appends, and returns its length.
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u32 {
        let at = self.framed.len();
        self.framed.put_u64_le(0);
        write(&mut self.framed);
        let (frame, body) = self.framed[at..].split_at_mut(Bodies::FRAME);
        let length = body.len() as u32;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        frame[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        self.ends.push(self.framed.len() as u32);
        length
    }

    pub fn finish(self) -> Bodies {
        Bodies { ends: self.ends.into(), framed: self.framed.into() }
    }
}

/// Stored bytes that cannot be read back as they were written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub file: String,
    pub offset: u64,
    pub what: String,
}

impl Damage {
    /// The end of `what` for a body that is no longer stored.
    pub const ABSENT: &str = "is in no file";

    /// Whether the body is no longer stored, as opposed to stored and unreadable.
    pub fn is_absence(&self) -> bool {
        self.what.ends_with(Self::ABSENT)
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is damaged at offset {}: {}", self.file, self.offset, self.what)
    }
}

impl std::error::Error for Damage {}
