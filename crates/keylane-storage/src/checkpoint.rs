//! Writes and reads checkpoints: the ledger's state as of one log entry, and the ids of the bodies that it needs.
//!
//! The file holds two streams of checksummed chunks, one after the other. The manifest records where each ends.

use std::io::{self, Read, Write};
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::entry::next_index;
use super::files::{Appender, File, FileRef, Name};
use super::live::{LiveSet, LiveSetBuilder, LiveSize};
use super::manifest::{Checkpoint, DataFile, StoredCheckpoint};
use super::{Error, LogId, Result, Store};

const CHUNK_BYTES: usize = 256 << 10;
/// The size of a chunk's header: its length and checksum.
const FRAME: usize = 8;

/// A callback that receives the id and length of every body that a checkpoint needs, in any order. A body may be
/// named several times.
pub type Live<'a> = &'a mut dyn FnMut(u64, u32);

impl StoredCheckpoint {
    pub fn state(&self, file: File) -> CheckpointReader {
        CheckpointReader { file, offset: 0, end: self.state_end, chunk: Bytes::new() }
    }

    pub fn live_set(&self, file: File) -> Result<LiveSet> {
        let (offset, end) = (self.state_end, self.size);
        let mut reader = CheckpointReader { file, offset, end, chunk: Bytes::new() };
        LiveSet::read(&mut reader).map_err(|cause| Error::io(self.name.to_string(), cause))
    }
}

impl Store {
    pub fn last_checkpoint(&self) -> Option<Checkpoint> {
        self.state().layout.checkpoint.as_ref().map(|(stored, _)| stored.checkpoint.clone())
    }

    /// The checkpoint, and a reader of the state in it.
    pub fn read_checkpoint(&self) -> Result<Option<(Checkpoint, CheckpointReader)>> {
        let Some((stored, file_ref)) = self.state().layout.checkpoint.clone() else {
            return Ok(None);
        };
        let state = stored.state(file_ref.open()?);
        Ok(Some((stored.checkpoint, state)))
    }

    /// Durably replaces the checkpoint with the state that `write` produces, unless the current checkpoint is
    /// newer. After [`Error::Full`] the old checkpoint remains valid.
    pub fn checkpoint(
        &self,
        checkpoint: Checkpoint,
        write: impl FnOnce(&mut dyn Write, Live<'_>) -> io::Result<()>,
    ) -> Result<()> {
        let mut compactor = self.0.compactor.lock();
        if checkpoint.last.index < self.state().layout.checkpointed().map_or(0, |it| it.index) {
            return Ok(());
        }
        // A compaction uses one checkpoint from start to end, so finish it first. If it fails, it is retried later.
        while compactor.is_compacting() && self.compact_with(&mut compactor).is_ok() {}
        let result = self.write_checkpoint(checkpoint, write);
        compactor.forget_checkpoint();
        self.delay_next_checkpoint(result.is_ok());
        result
    }

    fn write_checkpoint(
        &self,
        checkpoint: Checkpoint,
        write: impl FnOnce(&mut dyn Write, Live<'_>) -> io::Result<()>,
    ) -> Result<()> {
        let covered = self.finish_files_through(checkpoint.last)?;
        let with_bodies = covered.iter().filter_map(|it| Some((it.index.last_id?, it.name())));
        let (last_ids, names): (Vec<_>, Vec<_>) = with_bodies.unzip();
        // The extra element counts the bodies in later segments.
        let mut live_sizes = vec![LiveSize::default(); last_ids.len() + 1];

        let (mut out, mut live) = (CheckpointWriter::create(self)?, LiveSetBuilder::default());
        let written = write(&mut out, &mut |id, bytes| {
            if live.insert(id) {
                live_sizes[last_ids.partition_point(|last| *last < id)].add(bytes);
            }
        });
        written.map_err(|cause| out.failure(cause))?;
        let stored = out.finish(checkpoint, &live.finish())?;

        for data_file in covered.iter().filter(|file| file.live.is_none()) {
            data_file.index.save(&self.0.files, data_file.name())?;
        }
        let mut measured: foldhash::HashMap<_, _> =
            covered.iter().map(|file| (file.name(), LiveSize::default())).collect();
        measured.extend(names.into_iter().zip(live_sizes));
        self.change_layout(|layout| {
            layout.checkpoint = Some(stored.clone());
            for data_file in layout.sealed.iter_mut().chain(&mut layout.log) {
                data_file.live = measured.get(&data_file.name()).copied();
            }
        })
    }

    /// Makes the log durable through `last`, and returns the closed files that hold no later entry.
    pub(super) fn finish_files_through(&self, last: LogId) -> Result<Vec<DataFile>> {
        self.flush_through(last.index)?;
        if last.index >= next_index(self.last()) {
            // The state is ahead of the log, which happens only if it came from elsewhere. Restart the log after
            // it.
            self.restart_log(&mut self.0.writer.lock(), last, |_| {})?;
        }
        // Only a closed segment can be freed, and an idle or full server might never fill the active one.
        let mut writer = self.0.writer.lock();
        let state = self.state();
        let large = state.layout.active().index.size >= self.min_bytes_to_free();
        let should_roll = large && (state.last == Some(last) || state.free_space.is_full());
        drop(state);
        if should_roll {
            self.roll(&mut writer)?;
        }
        let layout = &self.state().layout;
        let closed = layout.log[..layout.log.len() - 1].iter();
        let covered = closed.take_while(|it| it.index.last.is_none_or(|id| id.index <= last.index));
        Ok(layout.sealed.iter().chain(covered).cloned().collect())
    }
}

pub(super) struct CheckpointWriter {
    store: Store,
    file: Appender,
    chunk: Vec<u8>,
}

impl CheckpointWriter {
    pub fn create(store: &Store) -> Result<Self> {
        let file = Appender::create(&store.0.files, Name::Checkpoint(store.next_number()))?;
        Ok(Self { store: store.clone(), file, chunk: Vec::new() })
    }

    pub fn finish(
        mut self,
        checkpoint: Checkpoint,
        live: &LiveSet,
    ) -> Result<(StoredCheckpoint, Arc<FileRef>)> {
        self.end_chunk()?;
        let state_end = self.file.size;
        live.write(&mut self).map_err(|cause| self.failure(cause))?;
        self.end_chunk()?;
        self.file.sync()?;
        let Appender { file_ref, size, .. } = self.file;
        Ok((StoredCheckpoint { checkpoint, name: file_ref.name, state_end, size }, file_ref))
    }

    pub fn failure(&self, cause: io::Error) -> Error {
        Error::io(self.store.0.files.disk.path(&self.file.file_ref.name.to_string()), cause)
    }

    fn end_chunk(&mut self) -> Result<()> {
        if self.store.is_closing() {
            return Err(Error::closed());
        }
        if !self.chunk.is_empty() {
            let length = (self.chunk.len() as u32).to_le_bytes();
            let crc = chunk_crc(self.file.size, &self.chunk).to_le_bytes();
            self.file.write(&[&length, &crc, &self.chunk])?;
            self.chunk.clear();
        }
        Ok(())
    }
}

impl Write for CheckpointWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK_BYTES {
            self.end_chunk()?;
        }
        let taken = bytes.len().min(CHUNK_BYTES - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The checksum includes the offset, so that neither zeros nor a misplaced chunk can pass it.
fn chunk_crc(offset: u64, chunk: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_le_bytes());
    hasher.update(chunk);
    hasher.finalize()
}

/// Reads one stream of a checkpoint, and returns only bytes that passed their checksum. Its I/O errors wrap an
/// [`Error`].
pub struct CheckpointReader {
    file: File,
    offset: u64,
    end: u64,
    chunk: Bytes,
}

impl CheckpointReader {
    pub(super) fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        if self.offset >= self.end {
            return Ok(None);
        }
        // Every chunk of a stream is full, except the last.
        let size = (self.end - self.offset).min((FRAME + CHUNK_BYTES) as u64);
        let mut chunk = Bytes::from(self.file.read(self.offset, size as usize)?);
        let frame = (chunk.try_get_u32_le().ok(), chunk.try_get_u32_le().ok());
        if frame != (Some(chunk.len() as u32), Some(chunk_crc(self.offset, &chunk))) {
            let what = format!("the next {size} bytes fail their checksum");
            return Err(self.file.damage(self.offset, what).into());
        }
        self.offset += size;
        Ok(Some(chunk))
    }
}

impl Read for CheckpointReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() {
            self.chunk = self.next_chunk()?.unwrap_or_default();
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
