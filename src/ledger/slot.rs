//! What memory holds of an unfinished event: 16 bytes, in lists that waste at most half as much again.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{EventId, Time};

const CLASS_BITS: u32 = 8;
const SIZE_BITS: u32 = 21;
const LAST_MILLISECOND: u64 = u64::MAX >> SIZE_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    id_and_class: u64,
    due_and_size: u64,
}

impl Slot {
    /// The largest body that a slot can describe.
    pub const MAX_SIZE: u32 = (1 << SIZE_BITS) - 1;

    pub(super) fn new(id: EventId, class: u8, size: u32, pushed: Time, delay: Duration) -> Self {
        // Rounded so that a delay is never short, and no delay is never a wait.
        let due = (pushed + delay).as_micros();
        let due = if delay.is_zero() { due / 1000 } else { due.div_ceil(1000) };
        Self::pack(id.0, class, size, due)
    }

    fn pack(id: u64, class: u8, size: u32, due_ms: u64) -> Self {
        Self {
            id_and_class: id << CLASS_BITS | u64::from(class),
            due_and_size: due_ms.min(LAST_MILLISECOND) << SIZE_BITS
                | u64::from(size.min(Self::MAX_SIZE)),
        }
    }

    pub fn id(self) -> EventId {
        EventId(self.id_and_class >> CLASS_BITS)
    }

    /// Which of the queue's types with a time to live of their own this event has; 0 for none.
    pub(super) fn class(self) -> u8 {
        self.id_and_class as u8
    }

    /// The length of its body.
    pub fn size(self) -> u32 {
        self.due_and_size as u32 & Self::MAX_SIZE
    }

    /// When it was pushed, plus its delay.
    pub fn due(self) -> Time {
        Time::from_micros(self.due_ms() * 1000)
    }

    fn due_ms(self) -> u64 {
        self.due_and_size >> SIZE_BITS
    }
}

/// Slots by rising id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Slots(VecDeque<Slot>);

impl Slots {
    pub fn push(&mut self, slot: Slot) {
        // Doubling would leave a large backlog with up to 32 bytes for each event.
        if self.0.len() == self.0.capacity() {
            self.0.reserve_exact(if self.0.is_empty() { 1 } else { (self.0.len() / 4).max(3) });
        }
        self.0.push_back(slot);
    }

    /// How many have an id up to `id`.
    pub fn count_through(&self, id: EventId) -> usize {
        // The answer is small next to a deep lane, so look near the front first.
        let mut bound = 1;
        while self.0.get(bound - 1).is_some_and(|slot| slot.id() <= id) {
            bound *= 2;
        }
        let (mut low, mut high) = (bound / 2, (bound - 1).min(self.0.len()));
        while low < high {
            let middle = (low + high) / 2;
            if self.0[middle].id() <= id { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// Removes those with an id up to `id`.
    pub fn remove_through(&mut self, id: EventId, mut removed: impl FnMut(Slot)) {
        while let Some(slot) = self.0.pop_front_if(|slot| slot.id() <= id) {
            removed(slot);
        }
        self.trim();
    }

    /// Removes those among `ids`, which are sorted.
    pub fn remove(&mut self, ids: &[EventId], mut removed: impl FnMut(Slot)) {
        let Some(&last) = ids.last() else { return };
        // Only the part up to the last id is touched: what stays of it moves to the back of that part.
        let end = self.count_through(last);
        let mut gone = Vec::new();
        for at in (0..end).rev() {
            let slot = self.0[at];
            if ids.binary_search(&slot.id()).is_ok() {
                gone.push(slot);
            } else {
                self.0[at + gone.len()] = slot;
            }
        }
        self.0.drain(..gone.len());
        gone.into_iter().rev().for_each(&mut removed);
        self.trim();
    }

    fn trim(&mut self) {
        let len = self.0.len();
        if self.0.capacity() > len + len / 2 + 4 {
            self.0.shrink_to(len + len / 8 + 4);
        }
    }
}

impl Deref for Slots {
    type Target = VecDeque<Slot>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// A slot as a checkpoint holds it: id and due time as steps from the slot before, then size and class.
type Step = (u64, i64, u32, u8);

impl Serialize for Slots {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut id, mut due) = (0, 0);
        serializer.collect_seq(self.0.iter().map(|slot| -> Step {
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

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut steps: A) -> Result<Self, A::Error> {
        self.0.reserve_exact(steps.size_hint().unwrap_or(0));
        let (mut id, mut due) = (0u64, 0i64);
        while let Some((id_step, due_step, size, class)) = steps.next_element::<Step>()? {
            (id, due) = (id.saturating_add(id_step), due.saturating_add(due_step));
            if id_step == 0 || id >> (u64::BITS - CLASS_BITS) != 0 {
                return Err(serde::de::Error::custom("ids do not rise"));
            }
            self.0.push_back(Slot::pack(id, class, size, due as u64));
        }
        Ok(self)
    }
}
