//! Reads every byte of a stopped store without changing it, and continues past damage. `keylane data verify` and
//! `keylane data repair` use this.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::bodies::read_blocks;
use super::entry::{Kind, frames, has_valid_checksum};
use super::files::{File, Files, Name};
use super::index::{Index, packed_ids};
use super::manifest::{ListedFile, Manifest};
use super::pack::BodyRun;
use super::recovery::{read_manifest, was_synced};
use super::scan::{RawEntry, Scanner};
use super::watermark::Watermark;
use super::writer::VOTE;
use super::{
    Bodies, Checkpoint, CheckpointReader, Damage, Disk, Entry, Error, Live, LiveSetBuilder, Result,
    Store,
};

pub struct OfflineReader {
    files: Files,
    manifest: Manifest,
    synced: u64,
    /// Damage that loses no data, and that a server repairs when it starts.
    pub repairable: Vec<Damage>,
    /// Damage to the vote.
    pub lost_vote: Option<Damage>,
}

/// An item that [`OfflineReader::walk`] finds. Entries come in log order, and bodies in id order.
pub enum ScanItem {
    /// A log entry. Its bodies are empty placeholders.
    Entry(Entry),
    /// The entries that were lost to the preceding damage.
    Lost(Range<u64>),
    /// Undamaged bodies, each with its id and its frame header.
    Bodies(Vec<(u64, Bytes)>),
    /// Damage, with the lowest event id that it may affect.
    Damage(Damage, u64),
}

impl OfflineReader {
    /// `None` if the store has never held anything.
    pub fn open(disk: Arc<dyn Disk>) -> Result<Option<Self>> {
        let (files, mut repairable) = (Files::new(disk), Vec::new());
        let Some(manifest) = read_manifest(&files, &mut repairable)? else { return Ok(None) };
        let synced = manifest.synced(Watermark::read(&files, &mut repairable)?);
        let lost_vote = damage_of(files.read_replaced::<Bytes>(VOTE, &mut repairable))?.err();
        for listed in manifest.finished.iter().filter(|listed| listed.live.is_some()) {
            if Index::load(&files, listed.name).is_none() {
                repairable.push(files.damage(listed.name.index(), 0, "it is missing or unsound"));
            }
        }
        Ok(Some(Self { files, manifest, synced, repairable, lost_vote }))
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.manifest.checkpoint.as_ref().map(|stored| &stored.checkpoint)
    }

    /// Verifies the checkpoint's state, and then returns a reader for it.
    pub fn read_checkpoint(&self) -> Result<Result<Option<CheckpointReader>, Damage>> {
        let Some(stored) = &self.manifest.checkpoint else { return Ok(Ok(None)) };
        let read = || {
            let mut state = stored.state(self.files.open(stored.name)?);
            while state.next_chunk()?.is_some() {}
            Ok(Some(stored.state(self.files.open(stored.name)?)))
        };
        damage_of(read())
    }

    /// Verifies the checkpoint's list of live ids. That list can be rebuilt from the state.
    pub fn check_live_ids(&self) -> Result<Option<Damage>> {
        let Some(stored) = &self.manifest.checkpoint else { return Ok(None) };
        Ok(damage_of(self.files.open(stored.name).and_then(|file| stored.live_set(file)))?.err())
    }

    /// Reads every segment and pack, and passes what it finds to `visit`.
    pub fn walk(&self, visit: &mut dyn FnMut(ScanItem) -> Result<()>) -> Result<()> {
        let manifest = &self.manifest;
        let last_segment = manifest.last_segment(&self.files)?;
        let sealed =
            manifest.finished.iter().map(|it| it.name).filter(|it| !manifest.is_in_log(*it));
        let mut walk = Walk {
            reader: self,
            visit,
            next_entry: manifest.first_entry,
            next_id: 0,
            explained: false,
            bodies: Vec::new(),
        };
        for name in sealed.chain((manifest.first_segment..=last_segment).map(Name::Log)) {
            let listed = manifest.finished.iter().find(|listed| listed.name == name);
            match damage_of(self.files.open(name))? {
                Ok(file) => walk.file(&file, name, listed, name == Name::Log(last_segment))?,
                Err(damage) => walk.damage(damage, None)?,
            }
        }
        let end = || self.files.damage(Name::Log(last_segment), 0, "the log ends too soon");
        walk.reach(self.synced, end)
    }

    /// Fills an empty store with a checkpoint, and copies the bodies that it needs from this store.
    pub fn salvage(
        &self,
        into: &Store,
        checkpoint: Checkpoint,
        write: impl FnOnce(&mut dyn Write, Live<'_>) -> io::Result<()>,
    ) -> Result<()> {
        let (mut import, mut live) = (into.import()?, LiveSetBuilder::default());
        write(&mut import.state, &mut |id, _| _ = live.insert(id))
            .map_err(|it| import.state.failure(it))?;
        let live = live.finish();
        self.walk(&mut |found| {
            let ScanItem::Bodies(mut bodies) = found else { return Ok(()) };
            bodies.retain(|(id, _)| live.contains(*id));
            let (ids, frames): (Vec<_>, Vec<_>) = bodies.into_iter().unzip();
            let bodies = Bodies::from_framed(frames.concat().into()).expect("whole frames");
            if ids.is_empty() { Ok(()) } else { import.add(&BodyRun { ids, bodies }) }
        })?;
        import.checkpoint = Some(checkpoint);
        import.end(live.count())?;
        into.install(import).map(drop)
    }
}

/// Separates damage, after which reading continues, from other errors.
fn damage_of<T>(result: Result<T>) -> Result<Result<T, Damage>> {
    match result {
        Err(Error::Damaged(damage)) => Ok(Err(damage)),
        other => other.map(Ok),
    }
}

struct Walk<'a> {
    reader: &'a OfflineReader,
    visit: &'a mut dyn FnMut(ScanItem) -> Result<()>,
    next_entry: u64,
    next_id: u64,
    /// Whether damage was found since the last entry.
    explained: bool,
    /// The undamaged bodies of the current file.
    bodies: Vec<(u64, Bytes)>,
}

impl Walk<'_> {
    fn file(
        &mut self,
        file: &File,
        name: Name,
        listed: Option<&ListedFile>,
        last: bool,
    ) -> Result<()> {
        let (salt, in_log) = (self.reader.manifest.salt, self.reader.manifest.is_in_log(name));
        let (size, mut whole) = (file.size()?, true);
        let mut scanner = Scanner::new(file, salt, 0, listed.map_or(size, |it| it.size.min(size)));
        loop {
            let offset = scanner.offset;
            let read = damage_of(scanner.next_raw())?;
            let valid = read.as_ref().is_ok_and(|raw| raw.as_ref().is_none_or(is_whole));
            if !valid && last && self.is_torn(file, offset)? {
                break;
            }
            whole &= valid;
            match read {
                Ok(Some(raw)) => self.entry(&raw, in_log)?,
                Ok(None) => break,
                Err(damage) => {
                    self.damage(damage, None)?;
                    if !matches!(scanner.next_header(), Ok(Some(_))) {
                        break;
                    }
                }
            }
        }
        if let Some(Err(damage)) = listed.map(|listed| listed.check_size(file, size)) {
            self.damage(damage, None)?;
        }
        if !whole
            && listed.is_some()
            && let Some(index) = Index::load(&self.reader.files, name)
        {
            self.read_by_index(file, &index);
        }
        let bodies = std::mem::take(&mut self.bodies);
        (self.visit)(ScanItem::Bodies(bodies))
    }

    fn is_torn(&self, file: &File, offset: u64) -> Result<bool> {
        let (salt, next) = (self.reader.manifest.salt, self.next_entry);
        Ok(next >= self.reader.synced && !was_synced(file, salt, offset, next)?)
    }

    fn entry(&mut self, raw: &RawEntry<'_>, in_log: bool) -> Result<()> {
        let (header, records) = (raw.header, raw.check_records());
        if in_log {
            self.reach(header.id.index, || raw.damage("entries are missing before this"))?;
            self.explained = false;
            self.next_entry = header.id.index + 1;
        }
        let ids = match header.kind {
            Kind::Packed => records.as_ref().ok().and_then(|()| packed_ids(&header, &raw.records)),
            _ => Some((header.first_id..header.first_id + u64::from(header.count)).collect()),
        };
        let found = match records {
            Err(damage) => {
                self.damage(damage, None)?;
                ScanItem::Lost(header.id.index..header.id.index + 1)
            }
            Ok(()) => {
                let empty = vec![0; header.count as usize * Bodies::FRAME];
                let bodies = Bodies::from_framed(empty.into()).expect("zeros are empty frames");
                ScanItem::Entry(raw.to_entry(bodies))
            }
        };
        if in_log {
            (self.visit)(found)?;
        }
        self.keep_bodies(raw, &ids.unwrap_or_default())
    }

    fn keep_bodies(&mut self, raw: &RawEntry<'_>, ids: &[u64]) -> Result<()> {
        let lengths_are_valid = raw.bodies().is_ok();
        // If the lengths are damaged, an empty frame is more likely to be zeroed bytes than an event.
        let is_valid = |frame: &Bytes| {
            has_valid_checksum(frame) && (lengths_are_valid || frame.len() > Bodies::FRAME)
        };
        let (mut frames, mut offset) = (frames(&raw.framed), raw.bodies_offset());
        for id in ids {
            let frame = frames.next().map(|frame| raw.framed.slice(frame));
            let length = frame.as_ref().map_or(0, Bytes::len);
            if let Some(frame) = frame.filter(is_valid) {
                self.bodies.push((*id, frame));
            } else if lengths_are_valid {
                let what = format!("event {id} fails its checksum");
                self.damage(raw.file.damage(offset, what), Some(*id))?;
            } else {
                let what = "the events from here on cannot be told apart";
                self.damage(raw.file.damage(offset, what), Some(*id))?;
                break;
            }
            offset += length as u64;
        }
        self.next_id = ids.last().map_or(self.next_id, |last| last.saturating_add(1));
        Ok(())
    }

    /// Uses a saved index to find the bodies that come after a damaged header or length.
    fn read_by_index(&mut self, file: &File, index: &Index) {
        read_blocks(file, self.reader.manifest.salt, &index.blocks, |_, read| {
            let Ok(read) = read else { return };
            let valid = read.frames.iter().filter_map(|it| Some((it.id, read.frame(it.id)?.ok()?)));
            self.bodies.extend(valid.map(|(id, frame)| (id, Bytes::copy_from_slice(frame))));
        });
        self.bodies.sort_by_key(|(id, _)| *id);
        self.bodies.dedup_by_key(|(id, _)| *id);
    }

    /// Reports the entries before `index` that have not been seen.
    fn reach(&mut self, index: u64, missing: impl FnOnce() -> Damage) -> Result<()> {
        if self.next_entry >= index {
            return Ok(());
        }
        if !self.explained {
            self.damage(missing(), None)?;
        }
        (self.visit)(ScanItem::Lost(self.next_entry..index))
    }

    fn damage(&mut self, damage: Damage, id: Option<u64>) -> Result<()> {
        self.explained = true;
        (self.visit)(ScanItem::Damage(damage, id.unwrap_or(self.next_id)))
    }
}

fn is_whole(raw: &RawEntry<'_>) -> bool {
    raw.check_records().is_ok() && raw.bodies().is_ok() && raw.check_bodies().is_ok()
}
