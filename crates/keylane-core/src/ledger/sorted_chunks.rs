//! A sorted, copy-on-write collection that needs little memory beyond its items.
//!
//! Clones share their chunks until a chunk changes, so that a checkpoint can be written while the items change.

use std::collections::BTreeMap;

use triomphe::Arc;

/// A chunk is split when it has this many items.
const CHUNK: usize = 128;
/// A chunk's capacity changes by this many items at a time. Doubling would waste a quarter of the memory.
const STEP: usize = 8;

pub(super) trait Sorted: Clone {
    type Position: Copy + Ord;

    /// No two items have the same position.
    fn position(&self) -> Self::Position;
}

#[derive(Clone)]
pub(super) struct SortedChunks<T: Sorted> {
    /// No chunk is empty. Its items are at or after its position, and before that of the next chunk.
    chunks: BTreeMap<T::Position, Arc<Vec<T>>>,
}

impl<T: Sorted> Default for SortedChunks<T> {
    fn default() -> Self {
        Self { chunks: BTreeMap::new() }
    }
}

impl<T: Sorted> SortedChunks<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.chunks.values().flat_map(|chunk| chunk.iter())
    }

    pub fn starting_at(&self, start: T::Position) -> impl Iterator<Item = &T> {
        let first = self.chunks.range(..=start).next_back().map(|(_, chunk)| &chunk[..]);
        let first = first.unwrap_or_default();
        let later = std::iter::once(start).flat_map(|start| {
            self.chunks.range(start..).filter(move |(position, _)| **position > start)
        });
        let skipped = first.partition_point(|item| item.position() < start);
        first[skipped..].iter().chain(later.flat_map(|(_, chunk)| chunk.iter()))
    }

    pub fn get(&self, position: T::Position) -> Option<&T> {
        self.starting_at(position).next().filter(|item| item.position() == position)
    }

    /// Adds an item at a position that has none.
    pub fn insert(&mut self, item: T) {
        let position = item.position();
        if self.chunks.first_key_value().is_none_or(|(first, _)| position < *first) {
            let first = self.chunks.pop_first().map(|(_, chunk)| chunk);
            self.chunks.insert(position, first.unwrap_or_default());
        }
        let (_, chunk) = self.chunks.range_mut(..=position).next_back().expect("a first chunk");
        let chunk = Arc::make_mut(chunk);
        if chunk.len() == chunk.capacity() {
            chunk.reserve_exact(STEP);
        }
        chunk.insert(chunk.partition_point(|other| other.position() < position), item);
        if chunk.len() >= CHUNK {
            let upper = chunk.split_off(CHUNK / 2);
            // A new allocation, because an allocator may not shrink one in place.
            *chunk = chunk.to_vec();
            self.chunks.insert(upper[0].position(), Arc::new(upper));
        }
    }

    /// Adds an item whose position is after all others.
    #[inline]
    pub fn push(&mut self, item: T) {
        match self.chunks.last_entry().filter(|last| last.get().len() < CHUNK) {
            Some(last) => Arc::make_mut(last.into_mut()).push(item),
            None => _ = self.chunks.insert(item.position(), Arc::new(vec![item])),
        }
    }

    pub fn last(&self) -> Option<&T> {
        self.chunks.last_key_value()?.1.last()
    }

    /// Removes the items at these sorted positions, and passes each to `removed`.
    pub fn remove_all(&mut self, mut positions: &[T::Position], mut removed: impl FnMut(T)) {
        while let Some(&first) = positions.first() {
            let Some((&start, chunk)) = self.chunks.range_mut(..=first).next_back() else {
                positions = &positions[1..];
                continue;
            };
            let chunk = Arc::make_mut(chunk);
            let last = chunk.last().map_or(first, T::position).max(first);
            let (mut here, later) = positions.split_at(positions.partition_point(|it| *it <= last));
            let is_listed = |item: &mut T| {
                while here.first().is_some_and(|position| *position < item.position()) {
                    here = &here[1..];
                }
                here.first() == Some(&item.position())
            };
            chunk.extract_if(.., is_listed).for_each(&mut removed);
            if chunk.is_empty() {
                self.chunks.remove(&start);
            } else if chunk.capacity() >= 2 * chunk.len() + STEP {
                *chunk = chunk.to_vec();
            }
            positions = later;
        }
    }

    pub fn remove(&mut self, position: T::Position) -> Option<T> {
        let (&start, chunk) = self.chunks.range_mut(..=position).next_back()?;
        let at = chunk.binary_search_by_key(&position, T::position).ok()?;
        let chunk = Arc::make_mut(chunk);
        let item = chunk.remove(at);
        if chunk.is_empty() {
            self.chunks.remove(&start);
        } else if chunk.capacity() >= chunk.len() + 2 * STEP {
            *chunk = chunk.to_vec();
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests;
