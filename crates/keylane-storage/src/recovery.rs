//! Opens a store: finds the end of the log, and makes everything that it found durable.
//!
//! An unreadable entry in the last segment is normally a torn write, so the log is truncated there. But the
//! watermark, the checkpoint or the header of a later entry may show that the entry had been synced. Then it is
//! damage, as is anything unreadable in any other file. A damaged store is left unchanged.

use std::sync::Arc;

use parking_lot::Mutex;

use super::entry::next_index;
use super::files::{File, FileRef, Files, Name};
use super::index::Index;
use super::manifest::{DataFile, Layout, ListedFile, MANIFEST, Manifest};
use super::scan::{Scanner, index_file};
use super::segment_writer::SegmentWriter;
use super::state::{MAX_ENTRY_BYTES, State};
use super::store::Shared;
use super::watermark::{WATERMARK, Watermark};
use super::writer::{VOTE, Writer};
use super::{Damage, Disk, Error, Options, Result, Store};

impl Store {
    /// Opens the store on `disk`, or makes an empty one.
    pub fn open(disk: Arc<dyn Disk>, mut options: Options) -> Result<Self> {
        let files = Files::new(disk);
        // The previous process may have stopped between a rename and its sync.
        files.sync_directory()?;
        let mut repairable = Vec::new();
        let manifest = match read_manifest(&files, &mut repairable)? {
            Some(manifest) => manifest,
            None => create(&files, options.salt)?,
        };
        let vote = files.read_replaced(VOTE, &mut repairable)?;
        let watermark = Watermark::read(&files, &mut repairable)?;
        let (layout, unsynced_from) = read_layout(&files, &manifest, watermark)?;

        if !repairable.is_empty() {
            repairable.iter().for_each(|damage| tracing::warn!("{damage}; nothing is lost by it"));
            files.replace(MANIFEST, &manifest)?;
            vote.iter().try_for_each(|vote| files.replace(VOTE, vote))?;
        }
        let next_number = remove_orphans(&files, &layout)?;
        let (file, size) = (layout.active().file_ref.open()?, layout.active().index.size);
        rewrite_unsynced(&file, unsynced_from, size)?;
        let segment = SegmentWriter::new(file, size)?;

        let mut state = State::default();
        (state.layout, state.vote) = (layout, vote);
        state.reset();
        let marked = watermark.committed.checked_sub(1).and_then(|index| state.log_id(index));
        state.committed =
            marked.into_iter().chain(state.layout.checkpointed()).max_by_key(|id| id.index);
        let watermark = state.watermark();
        let watermark_file =
            files.open_optional(WATERMARK)?.map_or_else(|| files.create(WATERMARK), Ok)?;
        watermark.write(&watermark_file)?;

        let total = files.disk.space().map_or(u64::MAX, |space| space.total);
        options.segment_bytes =
            options.segment_bytes.min(total / 32).clamp(256, MAX_ENTRY_BYTES as u64);
        let store = Self(Arc::new(Shared {
            compactor: Mutex::default(),
            writer: Mutex::new(Writer { segment, watermark, watermark_is_synced: false }),
            reading: Default::default(),
            state: Mutex::new(state),
            files,
            watermark: watermark_file,
            options,
            salt: manifest.salt,
            next_number: next_number.into(),
            closing: false.into(),
        }));
        store.tick()?;
        Ok(store)
    }
}

/// `None` if the store has never held anything.
pub(super) fn read_manifest(
    files: &Files,
    repairable: &mut Vec<Damage>,
) -> Result<Option<Manifest>> {
    let manifest = files.read_replaced(MANIFEST, repairable)?;
    if manifest.is_none() {
        for name in files.list()? {
            if (name == VOTE || Name::parse(&name).is_some()) && files.open(&name)?.size()? > 0 {
                return Err(files.damage(MANIFEST, 0, "the file is missing").into());
            }
        }
    }
    Ok(manifest)
}

fn create(files: &Files, salt: u32) -> Result<Manifest> {
    files.create(Name::Log(1))?;
    files.create(WATERMARK)?;
    files.sync_directory()?;
    let manifest = Manifest { salt, first_segment: 1, ..Manifest::default() };
    files.replace(MANIFEST, &manifest).map(|()| manifest)
}

impl Manifest {
    pub fn is_in_log(&self, name: Name) -> bool {
        matches!(name, Name::Log(number) if number >= self.first_segment)
    }

    /// The number of the last segment.
    pub fn last_segment(&self, files: &Files) -> Result<u64> {
        let names = files.list()?;
        let segments = names.iter().filter_map(|name| Name::parse(name));
        let last = segments.filter(|name| self.is_in_log(*name)).map(Name::number).max();
        Ok(last.unwrap_or(self.first_segment))
    }

    /// The index of the first entry that is not known to have been synced.
    pub fn synced(&self, watermark: Watermark) -> u64 {
        watermark.synced.max(next_index(self.checkpoint.as_ref().map(|it| it.checkpoint.last)))
    }
}

/// Reads the index of every file. Also returns the offset in the last segment from which entries may not have been
/// synced.
fn read_layout(files: &Files, manifest: &Manifest, watermark: Watermark) -> Result<(Layout, u64)> {
    let mut layout = Layout { purged: manifest.purged, ..Layout::default() };
    if let Some(stored) = &manifest.checkpoint {
        layout.checkpoint = Some((stored.clone(), FileRef::new(files, stored.name, true)));
    }
    let data_file = |name, index, live| DataFile {
        file_ref: FileRef::new(files, name, true),
        index: Arc::new(index),
        live,
    };
    for listed in manifest.finished.iter().filter(|listed| !manifest.is_in_log(listed.name)) {
        let index = read_finished(files, manifest.salt, listed)?;
        layout.sealed.push(data_file(listed.name, index, listed.live));
    }

    let last_segment = manifest.last_segment(files)?;
    let (mut next, mut unsynced_from) = (manifest.first_entry, 0);
    for number in manifest.first_segment..=last_segment {
        let name = Name::Log(number);
        let listed = manifest.finished.iter().find(|listed| listed.name == name);
        let file = files.open(name)?;
        let index = match (listed, number == last_segment) {
            (Some(listed), false) => read_finished(files, manifest.salt, listed)?,
            (Some(_), true) => {
                return Err(files.damage(Name::Log(number + 1), 0, "the file is missing").into());
            }
            (None, false) => index_file(&file, manifest.salt, file.size()?, u64::MAX)?,
            (None, true) => {
                let (index, unsynced) =
                    read_last(&file, manifest.salt, next, manifest.synced(watermark))?;
                unsynced_from = unsynced;
                index
            }
        };
        // The very first entry may have any index.
        if let Some(first) = index.first_index().filter(|first| *first != next && next != 0) {
            return Err(file.damage(0, format!("it starts at entry {first}, not {next}")).into());
        }
        next = next.max(next_index(index.last));
        layout.log.push(data_file(name, index, listed.and_then(|listed| listed.live)));
    }
    Ok((layout, unsynced_from))
}

fn read_finished(files: &Files, salt: u32, listed: &ListedFile) -> Result<Index> {
    let file = files.open(listed.name)?;
    listed.check_size(&file, file.size()?)?;
    if listed.live.is_some() {
        match Index::load(files, listed.name).filter(|index| index.size == listed.size) {
            Some(index) => return Ok(index),
            None => tracing::warn!("rebuilding {}", files.disk.path(&listed.name.index())),
        }
    }
    let index = index_file(&file, salt, listed.size, u64::MAX)?;
    match index.save(files, listed.name) {
        Ok(()) | Err(Error::Full(_)) => Ok(index),
        Err(error) => Err(error),
    }
}

/// Indexes the last segment, which starts with entry `next`, up to its first torn entry.
fn read_last(file: &File, salt: u32, mut next: u64, synced: u64) -> Result<(Index, u64)> {
    let (mut index, mut unsynced_from) = (Index::default(), 0);
    let mut scanner = Scanner::new(file, salt, 0, file.size()?);
    let fault = loop {
        let (entry, bodies) = match scanner.next() {
            Ok(Some(read)) => read,
            Ok(None) => break file.damage(index.size, "the log ends here"),
            Err(Error::Damaged(damage)) => break damage,
            Err(error) => return Err(error),
        };
        if entry.header.id.index < synced {
            unsynced_from = scanner.offset;
        } else if let Err(damage) = entry.check_bodies() {
            break damage;
        }
        entry.add_to(&mut index, bodies)?;
        next = entry.header.id.index + 1;
    };
    if next < synced || was_synced(file, salt, index.size, next)? {
        let what = format!("{}, but entry {next} had been synced", fault.what);
        return Err(Damage { what, ..fault }.into());
    }
    Ok((index, unsynced_from))
}

/// Whether any header after `offset` was written when the entry at `index` was already durable.
pub(super) fn was_synced(file: &File, salt: u32, offset: u64, index: u64) -> Result<bool> {
    let mut scanner = Scanner::new(file, salt, offset, file.size()?);
    while let Some(header) = scanner.next_header()? {
        if header.id.index.saturating_sub(header.unsynced.into()) > index {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Truncates the last segment at `end`, and syncs it. The part that may not be durable is rewritten first, because
/// after a failed sync Linux still serves cached pages that it will never write.
fn rewrite_unsynced(file: &File, unsynced_from: u64, end: u64) -> Result<()> {
    const STEP: usize = 1 << 20;
    for offset in (unsynced_from..end).step_by(STEP) {
        file.write(offset, &[&file.read(offset, STEP.min((end - offset) as usize))?])?;
    }
    file.truncate(end)?;
    file.sync()
}

/// Deletes the files that the manifest does not list. Returns a number that no pack or checkpoint has.
fn remove_orphans(files: &Files, layout: &Layout) -> Result<u64> {
    let checkpoint = layout.checkpoint.iter().map(|(stored, _)| stored.name);
    let mut listed: Vec<_> = layout.data_files().map(DataFile::name).chain(checkpoint).collect();
    listed.sort_unstable();
    let mut highest = 0;
    for file in files.list()? {
        let Some(name) = Name::parse(&file) else { continue };
        highest = highest.max(name.number());
        if listed.binary_search(&name).is_err() {
            files.remove(&file)?;
        }
    }
    Ok(highest + 1)
}
