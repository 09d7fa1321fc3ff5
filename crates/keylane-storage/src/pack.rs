//! Packs: files that hold the live bodies from deleted segments. Compaction and snapshots both read bodies with
//! [`LiveBodies`], and write them with a [`PackWriter`].

use std::collections::VecDeque;
use std::sync::Arc;

use super::bodies::read_blocks;
use super::entry::{Header, Kind, lengths};
use super::files::{Appender, Files, Name};
use super::index::{Index, is_whole_block};
use super::live::{LiveSet, LiveSize};
use super::manifest::DataFile;
use super::{Bodies, Result, Store};

/// Bodies in the order of their ids.
pub(super) struct BodyRun {
    pub ids: Vec<u64>,
    pub bodies: Bodies,
}

/// Reads the live bodies of some files, and skips the blocks that have none.
pub(super) struct LiveBodies {
    data_files: VecDeque<DataFile>,
    /// The next block of the first file.
    block: usize,
    live: Arc<LiveSet>,
    salt: u32,
}

impl LiveBodies {
    pub fn new(data_files: Vec<DataFile>, live: Arc<LiveSet>, salt: u32) -> Self {
        Self { data_files: data_files.into(), block: 0, live, salt }
    }

    /// The file that is being read.
    pub fn reading(&self) -> Option<Name> {
        self.data_files.front().map(DataFile::name)
    }

    /// Reads about `bytes` from the current file. The result may have no bodies. Returns `None` after the last
    /// file.
    pub fn next(&mut self, bytes: u64) -> Result<Option<BodyRun>> {
        let Some(data_file) = self.data_files.front() else { return Ok(None) };
        let (mut blocks, mut ends, mut size) = (Vec::new(), Vec::new(), 0);
        while size < bytes
            && let Some(block) = data_file.index.blocks.get(self.block)
        {
            self.block += 1;
            let next = data_file.index.blocks.get(self.block).map(|next| next.first_id);
            let end =
                next.or(data_file.index.last_id.map(|last| last.saturating_add(1))).unwrap_or(0);
            if self.live.from(block.first_id).next().is_some_and(|id| id < end) {
                size += u64::from(block.size);
                blocks.push(*block);
                ends.push(end);
            }
        }
        let (mut ids, mut framed, mut result) = (Vec::new(), Vec::new(), Ok(()));
        if !blocks.is_empty() {
            read_blocks(&data_file.file_ref.open()?, self.salt, &blocks, |number, read| {
                let live = self.live.from(blocks[number].first_id);
                let copied = read.and_then(|read| {
                    for id in live.take_while(|id| *id < ends[number]) {
                        if let Some(frame) = read.frame(id) {
                            framed.extend_from_slice(frame?);
                            ids.push(id);
                        }
                    }
                    Ok(())
                });
                result = result.clone().and(copied);
            });
        }
        result?;
        if self.block == data_file.index.blocks.len() {
            self.data_files.pop_front();
            self.block = 0;
        }
        let bodies = Bodies::from_framed(framed.into()).expect("whole frames were copied");
        Ok(Some(BodyRun { ids, bodies }))
    }
}

pub(super) struct PackWriter {
    files: Files,
    salt: u32,
    file: Appender,
    index: Index,
    pub live_size: LiveSize,
}

impl PackWriter {
    pub fn create(store: &Store) -> Result<Self> {
        let file = Appender::create(&store.0.files, Name::Pack(store.next_number()))?;
        let (files, salt) = (store.0.files.clone(), store.0.salt);
        Ok(Self { files, salt, file, index: Index::default(), live_size: LiveSize::default() })
    }

    pub fn size(&self) -> u64 {
        self.file.size
    }

    /// Adds bodies whose ids are above all earlier ones. After an error the pack must be discarded.
    pub fn write(&mut self, run: &BodyRun) -> Result<()> {
        let mut out = Vec::with_capacity(run.bodies.framed().len() * 9 / 8);
        let (mut first, mut start, mut end) = (0, 0, 0);
        for (position, length) in lengths(std::slice::from_ref(&run.bodies)).enumerate() {
            let count = (position - first) as u32;
            if count > 0 && is_whole_block(count, (end - start) as u32, length) {
                self.encode(
                    &run.ids[first..position],
                    run.bodies.framed().slice(start..end),
                    &mut out,
                );
                (first, start) = (position, end);
            }
            end += Bodies::FRAME + length as usize;
            self.live_size.add(length);
        }
        if end > start {
            self.encode(&run.ids[first..], run.bodies.framed().slice(start..), &mut out);
        }
        self.file.write(&[&out])
    }

    fn encode(&mut self, ids: &[u64], framed: bytes::Bytes, out: &mut Vec<u8>) {
        let gaps: Vec<_> = [0].into_iter().chain(ids.windows(2).map(|it| it[1] - it[0])).collect();
        let gaps = postcard::to_stdvec(&gaps).expect("numbers can be encoded");
        let pieces = [Bodies::from_framed(framed).expect("cut between frames")];
        let header = Header::new(Kind::Packed, ids[0], &gaps, &pieces);
        out.extend_from_slice(&header.encode(self.salt));
        out.extend_from_slice(&gaps);
        out.extend_from_slice(pieces[0].framed());
        self.index.add_packed(&header, ids, &pieces);
    }

    pub fn finish(mut self) -> Result<DataFile> {
        self.file.sync()?;
        self.index.blocks.shrink_to_fit();
        self.index.save(&self.files, self.file.file_ref.name)?;
        Ok(DataFile {
            file_ref: self.file.file_ref,
            index: Arc::new(self.index),
            live: Some(self.live_size),
        })
    }
}
