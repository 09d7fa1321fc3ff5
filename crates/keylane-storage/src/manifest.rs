//! The manifest lists the files of the store. A checkpoint, a compaction or an installed snapshot takes effect
//! atomically, when the manifest is replaced.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::entry::next_index;
use super::files::{File, FileRef, Name};
use super::index::Index;
use super::live::LiveSize;
use super::{Damage, LogId, Result, Store};

pub(super) const MANIFEST: &str = "manifest";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub salt: u32,
    pub checkpoint: Option<StoredCheckpoint>,
    pub purged: Option<LogId>,
    /// The log consists of this segment and all later ones, even those that the manifest does not list.
    pub first_segment: u64,
    /// The index of that segment's first entry, which may be purged or not yet written.
    pub first_entry: u64,
    /// The files that will not change again, in the order of their ids.
    pub finished: Vec<ListedFile>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ListedFile {
    pub name: Name,
    pub size: u64,
    pub live: Option<LiveSize>,
}

impl ListedFile {
    pub fn check_size(&self, file: &File, size: u64) -> Result<(), Damage> {
        if size >= self.size {
            return Ok(());
        }
        Err(file.damage(size, format!("the file should have {} bytes", self.size)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The last entry that it includes.
    pub last: LogId,
    /// A small value that the caller stores with the checkpoint.
    pub meta: Bytes,
}

/// A checkpoint as the manifest lists it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredCheckpoint {
    pub checkpoint: Checkpoint,
    pub name: Name,
    /// Where the state ends and the live ids start.
    pub state_end: u64,
    pub size: u64,
}

/// A segment or a pack.
#[derive(Clone)]
pub(super) struct DataFile {
    pub file_ref: Arc<FileRef>,
    pub index: Arc<Index>,
    /// How much of it the checkpoint needs. This is set once a checkpoint covers the whole file, and its index has
    /// been saved.
    pub live: Option<LiveSize>,
}

impl DataFile {
    pub fn name(&self) -> Name {
        self.file_ref.name
    }
}

/// The manifest, as the running store holds it.
#[derive(Clone, Default)]
pub(super) struct Layout {
    pub checkpoint: Option<(StoredCheckpoint, Arc<FileRef>)>,
    pub purged: Option<LogId>,
    /// Packs, and segments that have left the log. They are kept only for their bodies.
    pub sealed: Vec<DataFile>,
    /// Never empty. The last is being written.
    pub log: Vec<DataFile>,
}

impl Layout {
    /// In the order of their ids.
    pub fn data_files(&self) -> impl DoubleEndedIterator<Item = &DataFile> {
        self.sealed.iter().chain(&self.log)
    }

    pub fn data_bytes(&self) -> u64 {
        self.data_files().map(|file| file.index.size).sum()
    }

    pub fn active(&self) -> &DataFile {
        self.log.last().expect("the log has a segment")
    }

    pub fn active_index(&mut self) -> &mut Index {
        Arc::make_mut(&mut self.log.last_mut().expect("the log has a segment").index)
    }

    /// The last entry that is in a segment of the log.
    pub fn last_written(&self) -> Option<LogId> {
        self.log.iter().rev().find_map(|segment| segment.index.last)
    }

    /// The position in `log` of the segment that holds a written entry.
    pub fn segment_of(&self, index: u64) -> usize {
        let found = self.log.iter().position(|segment| index < next_index(segment.index.last));
        found.expect("a written entry is in a segment")
    }

    pub fn checkpointed(&self) -> Option<LogId> {
        self.checkpoint.as_ref().map(|(stored, _)| stored.checkpoint.last)
    }

    pub fn checkpoint_bytes(&self) -> u64 {
        self.checkpoint.as_ref().map_or(0, |(stored, _)| stored.size)
    }

    fn file_refs(&self) -> Vec<Arc<FileRef>> {
        let checkpoint = self.checkpoint.iter().map(|(_, file_ref)| file_ref);
        self.data_files().map(|file| &file.file_ref).chain(checkpoint).cloned().collect()
    }

    fn manifest(&self, salt: u32) -> Manifest {
        let measured = self.log.iter().filter(|segment| segment.live.is_some());
        let first_entry = self.log.iter().find_map(|segment| segment.index.first_index());
        let list =
            |it: &DataFile| ListedFile { name: it.name(), size: it.index.size, live: it.live };
        Manifest {
            salt,
            checkpoint: self.checkpoint.as_ref().map(|(stored, _)| stored.clone()),
            purged: self.purged,
            first_segment: self.log[0].name().number(),
            first_entry: first_entry.unwrap_or(next_index(self.purged)),
            finished: self.sealed.iter().chain(measured).map(list).collect(),
        }
    }
}

impl Store {
    /// Writes a manifest with `change` applied, and then applies it in memory. Files that it adds must already be
    /// synced. Files that it drops are deleted. The caller must hold the compactor's lock.
    pub(super) fn change_layout(&self, change: impl Fn(&mut Layout)) -> Result<()> {
        let manifest = {
            let state = self.state();
            let mut layout = state.layout.clone();
            change(&mut layout);
            layout.manifest(self.0.salt)
        };
        self.0.files.sync_directory()?;
        self.0.files.replace(MANIFEST, &manifest)?;

        let mut state = self.state();
        let before = state.layout.file_refs();
        change(&mut state.layout);
        before.iter().for_each(|file_ref| file_ref.set_listed(false));
        state.layout.file_refs().iter().for_each(|file_ref| file_ref.set_listed(true));
        // Dropping `before` removes files, which must not happen under this lock.
        drop(state);
        Ok(())
    }
}
