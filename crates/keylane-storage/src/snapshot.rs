//! Exports and imports snapshots. A snapshot is a checkpoint and the bodies that it needs, as a stream of numbered,
//! checksummed chunks. It is used to bring a replica up to date, and as the content of a backup.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::checkpoint::CheckpointWriter;
use super::files::{FileRef, decode_checked, encode_checked};
use super::live::{LiveSet, LiveSetBuilder};
use super::manifest::DataFile;
use super::pack::{BodyRun, LiveBodies, PackWriter};
use super::{Bodies, Checkpoint, CheckpointReader, Error, FORMAT, Result, Store};

const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
enum Chunk {
    Start { format: u32, checkpoint: Checkpoint },
    State(Bytes),
    Bodies { ids: Vec<u64>, framed: Bytes },
    End { bodies: u64 },
}

/// The chunks of a snapshot. Its files stay on the disk until it is dropped.
pub struct Export {
    store: Store,
    checkpoint: Checkpoint,
    state: CheckpointReader,
    _file_ref: Arc<FileRef>,
    live_bodies: LiveBodies,
    live: Arc<LiveSet>,
    truncations: u64,
    sent_chunks: u64,
    sent_bodies: u64,
    ended: bool,
}

/// A snapshot that is arriving. Dropping it removes what it wrote.
pub struct Import {
    store: Store,
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) state: CheckpointWriter,
    live: LiveSetBuilder,
    packs: Vec<DataFile>,
    pack: Option<PackWriter>,
    verifier: ChunkVerifier,
    bodies: u64,
    last_id: Option<u64>,
    ended: bool,
}

impl Store {
    /// A snapshot of the last checkpoint, if there is one.
    pub fn export(&self) -> Result<Option<Export>> {
        let state = self.state();
        let Some((stored, file_ref)) = state.layout.checkpoint.clone() else { return Ok(None) };
        let (data_files, truncations) =
            (state.layout.data_files().cloned().collect(), state.truncations);
        drop(state);
        let live = Arc::new(stored.live_set(file_ref.open()?)?);
        Ok(Some(Export {
            store: self.clone(),
            state: stored.state(file_ref.open()?),
            checkpoint: stored.checkpoint,
            _file_ref: file_ref,
            live_bodies: LiveBodies::new(data_files, live.clone(), self.0.salt),
            live,
            truncations,
            sent_chunks: 0,
            sent_bodies: 0,
            ended: false,
        }))
    }

    pub fn import(&self) -> Result<Import> {
        Ok(Import {
            store: self.clone(),
            checkpoint: None,
            state: CheckpointWriter::create(self)?,
            live: LiveSetBuilder::default(),
            packs: Vec::new(),
            pack: None,
            verifier: ChunkVerifier::default(),
            bodies: 0,
            last_id: None,
            ended: false,
        })
    }

    /// Atomically makes a complete import the checkpoint. Nothing may be appended meanwhile.
    ///
    /// If the log contains the snapshot's last entry, the log is kept, because it has the same bodies. Otherwise
    /// the snapshot replaces everything except the vote.
    pub fn install(&self, import: Import) -> Result<Checkpoint> {
        let Import { checkpoint: Some(checkpoint), ended: true, state, live, packs, .. } = import
        else {
            return Err(refuse("is cut short"));
        };
        let (last, stored) = (checkpoint.last, state.finish(checkpoint.clone(), &live.finish())?);
        let mut compactor = self.0.compactor.lock();
        if self.state().layout.checkpointed().is_some_and(|ours| ours.index > last.index) {
            return Err(refuse("is older than the checkpoint"));
        }
        compactor.forget_checkpoint();
        if self.log_id(last.index) == Some(last) {
            self.flush_through(last.index)?;
            self.change_layout(|layout| {
                layout.checkpoint = Some(stored.clone());
                // The next checkpoint measures the live size of each file again.
                layout.sealed.iter_mut().chain(&mut layout.log).for_each(|it| it.live = None);
            })?;
        } else {
            self.restart_log(&mut self.0.writer.lock(), last, |layout| {
                layout.checkpoint = Some(stored.clone());
                layout.sealed.clone_from(&packs);
            })?;
        }
        Ok(checkpoint)
    }
}

impl Export {
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// How many bodies the snapshot has.
    pub fn bodies(&self) -> u64 {
        self.live.count()
    }

    fn next_chunk(&mut self) -> Result<Chunk> {
        if self.sent_chunks == 0 {
            return Ok(Chunk::Start { format: FORMAT, checkpoint: self.checkpoint.clone() });
        }
        if let Some(state) = self.state.next_chunk()? {
            return Ok(Chunk::State(state));
        }
        while let Some(BodyRun { ids, bodies }) = self.live_bodies.next(CHUNK_BYTES)? {
            if !ids.is_empty() {
                self.sent_bodies += ids.len() as u64;
                return Ok(Chunk::Bodies { ids, framed: bodies.framed().clone() });
            }
        }
        if self.sent_bodies != self.bodies() {
            let what = format!("{} of {} live events were found", self.sent_bodies, self.bodies());
            return Err(self.store.0.files.damage("", 0, what).into());
        }
        Ok(Chunk::End { bodies: self.sent_bodies })
    }
}

impl Iterator for Export {
    type Item = Result<Bytes>;

    fn next(&mut self) -> Option<Result<Bytes>> {
        if self.ended {
            return None;
        }
        let (number, chunk) = (self.sent_chunks, self.next_chunk());
        self.sent_chunks += 1;
        self.ended = matches!(chunk, Err(_) | Ok(Chunk::End { .. }));
        Some(match chunk {
            Ok(chunk) => Ok(encode_checked(&(number, chunk)).into()),
            Err(_) if self.store.state().truncations != self.truncations => {
                Err(Error::Refused("the log changed under the snapshot: try again".into()))
            }
            Err(error) => Err(error),
        })
    }
}

/// Verifies that a snapshot's chunks are undamaged, in order and complete.
#[derive(Default)]
pub struct ChunkVerifier {
    /// How many chunks have been verified.
    chunks: u64,
    /// The number of bodies that the final chunk declared.
    bodies: Option<u64>,
}

impl ChunkVerifier {
    const FAILED: Self = Self { chunks: 0, bodies: Some(0) };

    pub fn push(&mut self, chunk: &[u8]) -> Result<()> {
        self.open(chunk).map(drop)
    }

    /// The number of bodies, if the snapshot has ended.
    pub fn finish(self) -> Result<u64> {
        self.bodies.ok_or_else(|| refuse("is cut short"))
    }

    fn open(&mut self, chunk: &[u8]) -> Result<Chunk> {
        let (number, chunk): (u64, Chunk) =
            decode_checked(chunk).ok_or_else(|| refuse("has a chunk that fails its checksum"))?;
        let starts = matches!(chunk, Chunk::Start { .. });
        if number != self.chunks || starts != (number == 0) || self.bodies.is_some() {
            return Err(refuse("has a chunk out of order"));
        }
        match chunk {
            Chunk::Start { format, .. } if format != FORMAT => {
                return Err(refuse(&format!(
                    "has format {format}, and this keylane reads {FORMAT}"
                )));
            }
            Chunk::End { bodies } => self.bodies = Some(bodies),
            _ => {}
        }
        self.chunks += 1;
        Ok(chunk)
    }
}

fn refuse(why: &str) -> Error {
    Error::Refused(format!("the snapshot {why}"))
}

impl Import {
    pub fn is_complete(&self) -> bool {
        self.ended
    }

    /// Adds the next chunk. After an error the import must be discarded.
    pub fn push(&mut self, chunk: Bytes) -> Result<()> {
        // If this chunk fails, `FAILED` stays in place and refuses all later chunks.
        let mut verifier = std::mem::replace(&mut self.verifier, ChunkVerifier::FAILED);
        match verifier.open(&chunk)? {
            Chunk::Start { checkpoint, .. } => self.checkpoint = Some(checkpoint),
            Chunk::State(bytes) => {
                self.state.write_all(&bytes).map_err(|cause| self.state.failure(cause))?;
            }
            Chunk::Bodies { ids, framed } => {
                let rising = ids.is_sorted_by(|a, b| a < b) && ids.first().copied() > self.last_id;
                let bodies = Bodies::from_framed(framed)
                    .filter(|bodies| rising && bodies.count() as usize == ids.len())
                    .ok_or_else(|| refuse("has events that do not match their ids"))?;
                self.add(&BodyRun { ids, bodies })?;
            }
            Chunk::End { bodies } => self.end(bodies)?,
        }
        self.verifier = verifier;
        Ok(())
    }

    pub(super) fn end(&mut self, bodies: u64) -> Result<()> {
        if bodies != self.bodies {
            return Err(refuse(&format!("has {} of its {bodies} events", self.bodies)));
        }
        self.end_pack()?;
        self.ended = true;
        Ok(())
    }

    pub(super) fn add(&mut self, run: &BodyRun) -> Result<()> {
        run.ids.iter().for_each(|id| _ = self.live.insert(*id));
        self.bodies += run.ids.len() as u64;
        self.last_id = run.ids.last().copied();
        let pack = match &mut self.pack {
            Some(pack) => pack,
            none => none.insert(PackWriter::create(&self.store)?),
        };
        pack.write(run)?;
        if pack.size() >= self.store.0.options.segment_bytes { self.end_pack() } else { Ok(()) }
    }

    fn end_pack(&mut self) -> Result<()> {
        self.packs.extend(self.pack.take().map(PackWriter::finish).transpose()?);
        Ok(())
    }
}
