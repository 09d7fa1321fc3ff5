//! Reads event bodies by id. Reads go in file order, neighbouring blocks share one read, and every body's checksum
//! is verified.

use bytes::Bytes;

use super::entry::has_valid_checksum;
use super::files::File;
use super::index::{Block, Frame};
use super::state::State;
use super::{Bodies, Damage, Error, Payload, Store};

/// Blocks that are at most this far apart share one read of up to `READ_BYTES`.
const MAX_READ_GAP: u64 = 4 << 10;
const READ_BYTES: u64 = 256 << 10;

impl Store {
    /// Returns one result for each id, in the same order. A body that is no longer stored is an error too.
    pub fn bodies(&self, ids: &[u64]) -> Vec<Result<Bytes, Damage>> {
        let mut sorted = ids.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let mut found = vec![None; sorted.len()];

        let _reading = self.0.reading.read();
        let state = self.state();
        let (mut reads, mut start) = (Vec::new(), 0);
        for data_file in state.layout.data_files() {
            let Some(last_id) = data_file.index.last_id else { continue };
            let end = start + sorted[start..].partition_point(|id| *id <= last_id);
            let blocks = sorted[start..end].iter().filter_map(|id| data_file.index.block_of(*id));
            let mut blocks: Vec<_> = blocks.collect();
            blocks.dedup();
            if !blocks.is_empty() {
                reads.push((data_file.file_ref.clone(), blocks, start..end));
            }
            start = end;
        }
        for (id, slot) in sorted.iter().zip(&mut found).skip(start) {
            *slot = unwritten_body(&state, *id).map(Ok);
        }
        drop(state);

        for (file_ref, blocks, range) in reads {
            let (ids, found) = (&sorted[range.clone()], &mut found[range]);
            let file = match file_ref.open() {
                Ok(file) => file,
                Err(error) => {
                    found.fill(Some(Err(self.as_damage(file_ref.name, error))));
                    continue;
                }
            };
            let position = |id| ids.partition_point(|wanted| *wanted < id);
            read_blocks(&file, self.0.salt, &blocks, |number, read| {
                let end = blocks.get(number + 1).map_or(ids.len(), |next| position(next.first_id));
                for at in position(blocks[number].first_id)..end {
                    let frame = read
                        .as_ref()
                        .map_or_else(|it| Some(Err(it.clone())), |it| it.frame(ids[at]));
                    // Copy the body, so that it does not keep the whole read buffer in memory.
                    let body = |frame: &[u8]| Bytes::copy_from_slice(&frame[Bodies::FRAME..]);
                    found[at] = frame.map(|frame| frame.map(body));
                }
            });
        }
        let missing =
            |id| Err(self.0.files.damage("", 0, format!("event {id} {}", Damage::ABSENT)));
        let result = |id: &u64| found[sorted.partition_point(|other| other < id)].clone();
        ids.iter().map(|id| result(id).unwrap_or_else(|| missing(id))).collect()
    }

    fn as_damage(&self, name: impl ToString, error: Error) -> Damage {
        match error {
            Error::Damaged(damage) => damage,
            other => self.0.files.damage(name, 0, other.to_string()),
        }
    }
}

/// Finds a body in the entries that are only in memory. A majority can commit an entry before this replica has
/// written it.
fn unwritten_body(state: &State, id: u64) -> Option<Bytes> {
    state.unwritten().find_map(|entry| {
        let Payload::Batch(batch) = &entry.payload else { return None };
        let mut position = id.checked_sub(batch.first_id)?;
        for piece in &batch.bodies {
            match position.checked_sub(piece.count().into()) {
                Some(later) => position = later,
                None => return piece.offsets().nth(position as usize).map(|at| piece.body_at(at)),
            }
        }
        None
    })
}

/// A block that was read, and whose layout matches the index.
pub(super) struct ReadBlock<'a> {
    file: &'a File,
    offset: u64,
    bytes: &'a [u8],
    pub frames: &'a [Frame],
}

impl ReadBlock<'_> {
    /// The frame of `id` with its checksum verified, if it is in this block.
    pub fn frame(&self, id: u64) -> Option<Result<&[u8], Damage>> {
        let frame = &self.frames[self.frames.binary_search_by_key(&id, |frame| frame.id).ok()?];
        let (bytes, offset) = (&self.bytes[frame.bytes.clone()], frame.bytes.start as u64);
        let damage =
            || self.file.damage(self.offset + offset, format!("event {id} fails its checksum"));
        Some(if has_valid_checksum(bytes) { Ok(bytes) } else { Err(damage()) })
    }
}

/// Reads `blocks`, which must be in file order, and passes each to `visit` with its index.
pub(super) fn read_blocks(
    file: &File,
    salt: u32,
    blocks: &[Block],
    mut visit: impl FnMut(usize, Result<ReadBlock<'_>, Damage>),
) {
    let (mut buffer, mut frames, mut first) = (Vec::new(), Vec::new(), 0);
    while let Some(block) = blocks.get(first) {
        let start = u64::from(block.offset);
        let joins = |pair: &&[Block]| {
            u64::from(pair[1].offset) <= pair[0].end() + MAX_READ_GAP
                && pair[1].end() <= start + READ_BYTES
        };
        let last = first + blocks[first..].windows(2).take_while(joins).count();
        let size = (blocks[last].end() - start) as usize;
        buffer.resize(buffer.len().max(size), 0);
        let whole = file.read_into(start, &mut buffer[..size]).is_ok();
        for (number, block) in blocks.iter().enumerate().take(last + 1).skip(first) {
            let offset = u64::from(block.offset);
            let bytes = &mut buffer[(offset - start) as usize..][..block.size as usize];
            // If the combined read failed, read each block separately, so that a bad sector affects only its own
            // block.
            if !whole && let Err(Error::Damaged(damage)) = file.read_into(offset, bytes) {
                visit(number, Err(damage));
            } else if block.walk(bytes, salt, &mut frames).is_some() {
                visit(number, Ok(ReadBlock { file, offset, bytes, frames: &frames }));
            } else {
                let what = format!("an id or a length in the next {} bytes is wrong", block.size);
                visit(number, Err(file.damage(offset, what)));
            }
        }
        first = last + 1;
    }
}
