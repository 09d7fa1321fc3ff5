//! The list of a lane's events of one priority, sorted by id.
//!
//! A lane is copied if it changes while a checkpoint is being written. A short list is one allocation, and is
//! copied whole. A long list consists of chunks that the copies share, so that a large backlog is never in memory
//! twice. Many keys only ever have one event at a time, which needs no allocation.

use std::collections::VecDeque;
use std::fmt;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use triomphe::Arc;

use super::{EventId, Slot, Time};
use crate::prefetch::prefetch;

/// With its reference count, a chunk fits 256 bytes.
const CHUNK: usize = 15;
/// A list becomes long above `LONG` slots, and becomes short again below `SHORT`.
const LONG: usize = 48;
const SHORT: usize = 40;

#[derive(Clone, Debug)]
pub(super) enum Slots {
    One(Slot),
    Short(VecDeque<Slot>),
    Long(Chunks),
}

#[derive(Clone, Debug)]
pub(super) struct Chunks {
    sealed: VecDeque<Arc<[Slot; CHUNK]>>,
    /// The chunk that is being filled. It is not shared, so that a push needs no reference count.
    last: Box<[Slot; CHUNK]>,
    /// How many slots have been removed from the first chunk, and how many are in use in the last.
    skipped: u8,
    filled: u8,
}

impl Chunks {
    fn len(&self) -> usize {
        self.sealed.len() * CHUNK + usize::from(self.filled) - usize::from(self.skipped)
    }

    fn pop(&mut self) {
        if self.filled == 0 {
            *self.last = *self.sealed.pop_back().expect("a long list has sealed chunks");
            self.filled = CHUNK as u8;
        }
        self.filled -= 1;
    }

    /// The chunk that holds slot `at`, and the index within that chunk.
    fn locate(&self, at: usize) -> (usize, usize) {
        let at = at + usize::from(self.skipped);
        (at / CHUNK, at % CHUNK)
    }

    fn push(&mut self, slot: Slot) {
        if usize::from(self.filled) == CHUNK {
            self.sealed.push_back(Arc::new(*self.last));
            self.filled = 0;
        }
        self.last[usize::from(self.filled)] = slot;
        self.filled += 1;
    }
}

impl Slots {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Short(slots) => slots.len(),
            Self::Long(long) => long.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(&self, at: usize) -> Option<Slot> {
        self.get_ref(at).copied()
    }

    /// Starts loading this slot into the CPU cache, if it exists.
    #[inline]
    pub fn prefetch(&self, at: usize) {
        self.get_ref(at).inspect(|slot| prefetch(*slot));
    }

    #[inline]
    fn get_ref(&self, at: usize) -> Option<&Slot> {
        match self {
            Self::One(slot) => (at == 0).then_some(slot),
            Self::Short(slots) => slots.get(at),
            Self::Long(long) => (at < long.len()).then(|| {
                let (chunk, place) = long.locate(at);
                &long.sealed.get(chunk).map_or(&*long.last, |sealed| &**sealed)[place]
            }),
        }
    }

    #[inline]
    pub fn front(&self) -> Option<Slot> {
        self.get(0)
    }

    #[inline]
    pub fn back(&self) -> Option<Slot> {
        self.get(self.len().checked_sub(1)?)
    }

    pub fn find(&self, id: EventId) -> Option<Slot> {
        self.get(self.count_through(id).checked_sub(1)?).filter(|slot| slot.id() == id)
    }

    /// How many slots are not due at `now`, or are behind a first slot that is not. It assumes that the others are
    /// sorted by that time.
    pub fn count_due_after(&self, now: Time) -> usize {
        let is_later = |slot: Option<Slot>| slot.is_some_and(|slot| now < slot.due());
        if is_later(self.front()) {
            return self.len();
        } else if !is_later(self.back()) {
            return 0;
        }
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) =
                if is_later(self.get(middle)) { (low, middle) } else { (middle + 1, high) };
        }
        self.len() - low
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Slot> {
        (0..self.len()).map(|at| self.get(at).expect("a place below the length"))
    }

    pub fn push(&mut self, slot: Slot) {
        match self {
            Self::Short(slots) if slots.capacity() == 0 => *self = Self::One(slot),
            Self::One(first) => {
                let mut slots = VecDeque::with_capacity(4);
                slots.extend([*first, slot]);
                *self = Self::Short(slots);
            }
            Self::Short(slots) if slots.len() < LONG => {
                // Doubling would leave a large backlog with up to 32 bytes for each event.
                if slots.len() == slots.capacity() {
                    let more = (slots.len() / 4).max(3);
                    slots.reserve_exact(more.min(LONG - slots.len()));
                }
                slots.push_back(slot);
            }
            Self::Short(slots) => {
                let last = Box::new([slot; CHUNK]);
                let mut long = Chunks { sealed: VecDeque::new(), last, skipped: 0, filled: 0 };
                slots.iter().chain([&slot]).for_each(|slot| long.push(*slot));
                *self = Self::Long(long);
            }
            Self::Long(long) => long.push(slot),
        }
    }

    /// How many have an id up to `id`.
    pub fn count_through(&self, id: EventId) -> usize {
        self.count_while(|it| it <= id)
    }

    /// How many have an id that passes `test`. Those must come before all others.
    #[inline]
    pub fn count_while(&self, test: impl Fn(EventId) -> bool) -> usize {
        let is_reached = |at: usize| self.get(at).is_some_and(|slot| test(slot.id()));
        // In a deep lane the answer is usually near the front, so search exponentially from there.
        let mut bound = 1;
        while is_reached(bound - 1) {
            bound *= 2;
        }
        let (mut low, mut high) = (bound / 2, (bound - 1).min(self.len()));
        while low < high {
            let middle = (low + high) / 2;
            if is_reached(middle) { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// Removes those with an id up to `id`.
    pub fn remove_through(&mut self, id: EventId, mut removed: impl FnMut(Slot)) {
        let reached = self.iter().take_while(|slot| slot.id() <= id);
        let count = reached.fold(0, |count, slot| {
            removed(slot);
            count + 1
        });
        self.drop_front(count);
    }

    /// Removes those among `ids`, which are sorted.
    pub fn remove(&mut self, ids: &[EventId], removed: impl FnMut(Slot)) {
        let mut present = ids.iter().filter(|id| self.find(**id).is_some());
        let Some(&first) = present.next() else { return };
        let start = self.count_through(first) - 1;
        let end = self.count_through(present.next_back().copied().unwrap_or(first));
        if self.len() - start < end {
            return self.remove_near_back(start, ids, removed);
        }
        // Shift the slots that stay toward the last removed one, and then drop the front. Later slots do not move.
        let mut gone = Vec::new();
        for at in (0..end).rev() {
            let slot = self.get(at).expect("a place that was counted");
            if ids.binary_search(&slot.id()).is_ok() {
                gone.push(slot);
            } else if !gone.is_empty() {
                self.set(at + gone.len(), slot);
            }
        }
        self.drop_front(gone.len());
        gone.into_iter().rev().for_each(removed);
    }

    /// Like [`Self::remove`], but moves only the slots from `start` on.
    fn remove_near_back(&mut self, start: usize, ids: &[EventId], mut removed: impl FnMut(Slot)) {
        let mut left = start;
        for at in start..self.len() {
            let slot = self.get(at).expect("a place below the length");
            if ids.binary_search(&slot.id()).is_ok() {
                removed(slot);
            } else {
                self.set(left, slot);
                left += 1;
            }
        }
        self.truncate(left);
    }

    /// Removes those with an id from `id` on, and returns them.
    pub fn split_off(&mut self, id: EventId) -> Vec<Slot> {
        let left = self.count_through(EventId(id.0.saturating_sub(1)));
        let later = (left..self.len()).filter_map(|at| self.get(at)).collect();
        self.truncate(left);
        later
    }

    fn truncate(&mut self, left: usize) {
        match self {
            Self::One(_) if left == 0 => *self = Self::default(),
            Self::One(_) => {}
            Self::Short(slots) => slots.truncate(left),
            Self::Long(_) if left < SHORT => *self = Self::Short(self.iter().take(left).collect()),
            Self::Long(long) => (left..long.len()).for_each(|_| long.pop()),
        }
    }

    pub fn set(&mut self, at: usize, slot: Slot) {
        match self {
            Self::One(only) => std::slice::from_mut(only)[at] = slot,
            Self::Short(slots) => slots[at] = slot,
            Self::Long(long) => {
                let (chunk, place) = long.locate(at);
                long.sealed.get_mut(chunk).map_or(&mut *long.last, Arc::make_mut)[place] = slot;
            }
        }
    }

    fn drop_front(&mut self, count: usize) {
        let left = self.len() - count;
        match self {
            Self::One(_) => self.truncate(left),
            Self::Short(slots) => {
                slots.drain(..count);
                if slots.capacity() > left + left / 2 + 4 {
                    slots.shrink_to(left + left / 8 + 4);
                }
            }
            Self::Long(_) if left < SHORT => *self = Self::Short(self.iter().skip(count).collect()),
            Self::Long(long) => {
                let (chunk, place) = long.locate(count);
                long.sealed.drain(..chunk);
                long.skipped = place as u8;
                if long.sealed.capacity() > 4 * long.sealed.len() {
                    long.sealed.shrink_to(2 * long.sealed.len());
                }
            }
        }
    }
}

impl Default for Slots {
    fn default() -> Self {
        Self::Short(VecDeque::new())
    }
}

impl PartialEq for Slots {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Slots {}

/// A slot as a checkpoint stores it: the differences in id and due time from the previous slot, the size and the
/// class.
type Step = (u64, i64, u32, u8);

impl Serialize for Slots {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut id, mut due) = (0, 0);
        serializer.collect_seq(self.iter().map(|slot| -> Step {
            let step = (slot.id().0 - id, slot.due_ms() as i64 - due, slot.size(), slot.class());
            (id, due) = (slot.id().0, slot.due_ms() as i64);
            step
        }))
    }
}

impl<'de> Deserialize<'de> for Slots {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Slots {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("events by rising id")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut steps: A) -> Result<Self, A::Error> {
        let capacity = steps.size_hint().filter(|count| *count > 1).unwrap_or(0).min(LONG);
        let mut slots = Self::Short(VecDeque::with_capacity(capacity));
        let (mut id, mut due) = (0u64, 0i64);
        while let Some((id_step, due_step, size, class)) = steps.next_element::<Step>()? {
            (id, due) = (id.saturating_add(id_step), due.saturating_add(due_step));
            if id_step == 0 || id > Slot::MAX_ID {
                return Err(serde::de::Error::custom("ids do not rise"));
            }
            slots.push(Slot::pack(id, class, size, due as u64));
        }
        Ok(slots)
    }
}

#[cfg(test)]
mod tests;
