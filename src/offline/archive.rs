//! The backup file format.
//!
//! The first line names the format. Shard 0's snapshot follows as chunks, each with its length in
//! front. Each further shard starts with the length `u32::MAX` and its number, and then has its
//! chunks.

use std::io::{self, Read, Write};

use bytes::Bytes;
use keylane_core::limits::MIB;
use keylane_storage::{ChunkVerifier, Error, FORMAT, LATEST_FORMAT, Result};

const PREFIX: &str = "keylane backup format ";
/// Far larger than any real chunk, which is about 1 MiB plus one event.
const LARGEST_CHUNK: u32 = 64 * MIB as u32;
const NEXT_SHARD: u32 = u32::MAX;

/// Writes a backup. It checks every chunk, and refuses an incomplete snapshot.
pub struct ArchiveWriter<W> {
    out: W,
    name: String,
    check: ChunkVerifier,
    shard: u32,
    /// The number of events in the shards before the current one.
    events: u64,
}

impl<W: Write> ArchiveWriter<W> {
    /// `version` is the cluster's version. Releases older than that will refuse the backup.
    pub fn new(mut out: W, name: String, version: u32) -> Result<Self> {
        writeln!(out, "{PREFIX}{}", version.max(FORMAT))
            .map_err(|cause| Error::io(name.clone(), cause))?;
        Ok(Self { out, name, check: ChunkVerifier::default(), shard: 0, events: 0 })
    }

    pub fn push(&mut self, shard: u32, chunk: &[u8]) -> Result<()> {
        if std::mem::replace(&mut self.shard, shard) != shard {
            self.events += std::mem::take(&mut self.check).finish()?;
            self.write(NEXT_SHARD, &shard.to_le_bytes())?;
        }
        self.check.push(chunk)?;
        self.write(chunk.len() as u32, chunk)
    }

    fn write(&mut self, length: u32, bytes: &[u8]) -> Result<()> {
        let written =
            self.out.write_all(&length.to_le_bytes()).and_then(|()| self.out.write_all(bytes));
        written.map_err(|cause| Error::io(self.name.clone(), cause))
    }

    /// Returns the writer and the number of events in the backup.
    pub fn finish(self) -> Result<(W, u64)> {
        Ok((self.out, self.events + self.check.finish()?))
    }
}

pub(super) struct ArchiveReader<'a> {
    input: &'a mut dyn Read,
    name: &'a str,
    /// The offset of the last chunk that was read, and the number of bytes read so far.
    offset: u64,
    end: u64,
    /// The shard whose chunks come next.
    shard: Option<u32>,
}

impl<'a> ArchiveReader<'a> {
    pub fn open(input: &'a mut dyn Read, name: &'a str) -> Result<Self> {
        let mut reader = Self { input, name, offset: 0, end: 0, shard: Some(0) };
        let line = |format| format!("{PREFIX}{format}\n").into_bytes();
        match reader.read(line(FORMAT).len() as u32)? {
            start if (FORMAT..=LATEST_FORMAT).any(|format| start == line(format)) => Ok(reader),
            start if start.starts_with(PREFIX.as_bytes()) => Err(Error::Refused(format!(
                "{name} has a format beyond {LATEST_FORMAT}, the last that this keylane reads: use a newer keylane"
            ))),
            _ => Err(Error::Refused(format!("{name} was not made by `keylane backup`"))),
        }
    }

    /// The shard whose chunks come next. Call it at the start, and after each shard's last chunk.
    pub fn next_shard(&mut self) -> Option<u32> {
        self.shard.take()
    }

    pub fn next(&mut self) -> Result<Option<Bytes>> {
        self.offset = self.end;
        let length = self.read(4)?;
        if length.is_empty() {
            return Ok(None);
        }
        if length == NEXT_SHARD.to_le_bytes() {
            let number = self.read(4)?.try_into().map_err(|_| self.unusable("it is cut short"))?;
            self.shard = Some(u32::from_le_bytes(number));
            return Ok(None);
        }
        let length =
            length.try_into().map(u32::from_le_bytes).ok().filter(|it| *it <= LARGEST_CHUNK);
        let chunk = length.map(|length| self.read(length)).transpose()?;
        match chunk.filter(|chunk| Some(chunk.len() as u32) == length) {
            Some(chunk) => Ok(Some(chunk.into())),
            None => Err(self.unusable("it is cut short or damaged")),
        }
    }

    pub fn unusable(&self, why: &str) -> Error {
        let Self { name, offset, .. } = self;
        Error::Refused(format!(
            "{name} cannot be restored ({why}, at offset {offset}): use another backup"
        ))
    }

    /// Reads `most` bytes, or fewer at the end of the input.
    fn read(&mut self, most: u32) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = (&mut *self.input).take(most.into()).read_to_end(&mut bytes);
        self.end += read.map_err(|cause: io::Error| Error::io(self.name.into(), cause))? as u64;
        Ok(bytes)
    }
}
