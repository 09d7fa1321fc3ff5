//! A queue's dead letters: events that were removed from their lanes unfinished. Their bodies stay in storage.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{EventId, Paged, Slot, Time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    pub key: CompactString,
    pub slot: Slot,
    pub priority: u8,
    pub attempts: u32,
    pub reason: Arc<str>,
    pub died: Time,
}

#[derive(Clone, Default)]
pub struct DeadLetters {
    letters: Paged<DeadLetter>,
    bytes: u64,
    text_bytes: u64,
}

impl DeadLetters {
    /// The size of their bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn memory(&self) -> u64 {
        self.count() * 2 * size_of::<DeadLetter>() as u64 + self.text_bytes
    }

    pub(super) fn insert(&mut self, letter: DeadLetter) {
        self.remove(letter.slot.id());
        self.bytes += u64::from(letter.slot.size());
        self.text_bytes += (letter.key.len() + letter.reason.len()) as u64;
        self.letters.insert(letter.slot.id(), letter);
    }

    pub(super) fn remove(&mut self, id: EventId) -> Option<DeadLetter> {
        let letter = self.letters.remove(id)?;
        self.bytes -= u64::from(letter.slot.size());
        self.text_bytes -= (letter.key.len() + letter.reason.len()) as u64;
        Some(letter)
    }
}

impl std::ops::Deref for DeadLetters {
    type Target = Paged<DeadLetter>;

    fn deref(&self) -> &Self::Target {
        &self.letters
    }
}
