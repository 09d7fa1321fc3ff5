//! What one log entry carries: records for the ledger, and the bodies of new events.

use std::fmt;
use std::sync::Arc;

use bytes::{BufMut, Bytes};

/// One proposal of a shard. Storage reads neither the records nor the bodies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// The id of the first body; the others count up from it. Ids rise through the log, with gaps.
    pub first_id: u64,
    pub records: Bytes,
    /// In pieces only so that joining pushes copies nothing: where they are cut has no meaning.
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

/// Bodies back to back, each behind its length and its CRC-32, both little-endian `u32`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bodies {
    /// Where each frame ends. Finding that by the lengths would miss the processor's cache at every step.
    ends: Arc<[u32]>,
    framed: Bytes,
}

impl Bodies {
    /// The bytes in front of each body.
    pub const FRAME: usize = 8;

    /// Takes bytes from a file or a peer. `None` unless they are whole frames; checksums are not read.
    pub fn from_framed(framed: Bytes) -> Option<Self> {
        let (mut ends, mut at) = (Vec::new(), 0);
        while at < framed.len() {
            at = frame_end(&framed, at)?;
            ends.push(u32::try_from(at).ok()?);
        }
        Some(Self { ends: ends.into(), framed })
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

    /// The body whose frame starts at `offset`, one of [`Self::offsets`].
    pub fn body_at(&self, offset: usize) -> Bytes {
        let end = frame_end(&self.framed, offset).expect("an offset of these bodies");
        self.framed.slice(offset + Self::FRAME..end)
    }
}

fn frame_end(framed: &[u8], at: usize) -> Option<usize> {
    let length = u32::from_le_bytes(*framed.get(at..)?.first_chunk()?);
    let end = (at + Bodies::FRAME).checked_add(length as usize)?;
    (end <= framed.len()).then_some(end)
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
