//! A queue's dead letters: events that were removed from their lanes unfinished, or that another queue has refused.
//! Their bodies stay in storage.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{EventId, OutboxOptions, Paged, Slot, Time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    pub key: CompactString,
    pub slot: Slot,
    pub priority: u8,
    pub attempts: u32,
    pub reason: Arc<str>,
    pub died: Time,
}

/// Where a dead letter from the outbox was going, and so where a redrive sends it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Undelivered {
    pub targets: Vec<CompactString>,
    pub options: Option<Box<OutboxOptions>>,
}

#[derive(Clone, Default)]
pub struct DeadLetters {
    letters: Paged<DeadLetter>,
    undelivered: Paged<Undelivered>,
    bytes: u64,
    text_bytes: u64,
}

impl DeadLetters {
    /// The size of their bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn memory(&self) -> u64 {
        self.count() * 2 * size_of::<DeadLetter>() as u64
            + self.text_bytes
            + 256 * self.undelivered.count()
    }

    pub(super) fn undelivered(&self, id: EventId) -> Option<&Undelivered> {
        self.undelivered.get(id)
    }

    /// The dead letter with this id must exist.
    pub(super) fn set_undelivered(&mut self, id: EventId, undelivered: Undelivered) {
        self.undelivered.insert(id, undelivered);
    }

    pub(super) fn insert(&mut self, letter: DeadLetter) {
        self.remove(letter.slot.id());
        self.bytes += u64::from(letter.slot.size());
        self.text_bytes += (letter.key.len() + letter.reason.len()) as u64;
        self.letters.insert(letter.slot.id(), letter);
    }

    pub(super) fn remove(&mut self, id: EventId) -> Option<DeadLetter> {
        let letter = self.letters.remove(id)?;
        self.undelivered.remove(id);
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
