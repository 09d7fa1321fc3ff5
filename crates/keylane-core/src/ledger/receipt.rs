//! What became of a push, and what a queue remembers of a producer that numbers its batches.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{BatchNumber, Code, EventId, Refusal, Time};
use crate::limits::UNSEEN_BATCHES;

/// The event at position `n` has the id `first_id + n`, unless it is among the exceptions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub first_id: EventId,
    /// By rising position.
    pub not_stored: Vec<(u32, NotStored)>,
}

/// Why an event was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NotStored {
    /// Of this event, or of one whose id is no longer known.
    Duplicate(Option<EventId>),
    QueueFull,
    KeyFull,
    /// It is larger than `max_bytes` or `max_bytes_per_key`, so it can never fit.
    TooLarge,
    /// For this many more milliseconds, or until the key is unbanned.
    KeyBanned(Option<u64>),
    BehindRefused,
}

impl NotStored {
    /// `None` for a duplicate, which is no refusal.
    pub fn refusal(self) -> Option<Refusal> {
        Some(match self {
            Self::Duplicate(_) => return None,
            Self::QueueFull => {
                Refusal::new(Code::QueueFull, "the queue is full: add workers, or raise its limits")
            }
            Self::KeyFull => Refusal::new(
                Code::KeyFull,
                "the key's lane is full: wait for its worker, or raise max_pending_per_key or max_bytes_per_key",
            ),
            Self::TooLarge => Refusal::invalid(
                "the event alone is over max_bytes or max_bytes_per_key: raise them",
            ),
            Self::KeyBanned(left) => Refusal {
                retry_after: left.map(std::time::Duration::from_millis),
                ..Refusal::new(
                    Code::KeyBanned,
                    "the key is banned: wait, or lift it with `keylane key unban`",
                )
            },
            Self::BehindRefused => Refusal::new(
                Code::BehindRefused,
                "an earlier event of the key was refused: send that one first",
            ),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Producer {
    /// The number of the last batch that was stored.
    pub sequence: u64,
    pub last_seen: Time,
    /// The last batches, whose results the producer may not have seen, each with the hashes of the keys
    /// and sources that it refused.
    unseen: VecDeque<(Receipt, Vec<u64>)>,
}

impl Producer {
    /// The first answer, if the batch has been stored before.
    pub fn check(known: Option<&Self>, number: BatchNumber) -> Result<Option<&Receipt>, Refusal> {
        let BatchNumber { sequence, seen, .. } = number;
        // All that an unknown producer has sent before must have been answered, or this would overtake it.
        let last = known.map_or(seen, |producer| producer.sequence);
        if sequence.checked_sub(1) == Some(last)
            && seen <= last
            && sequence - seen <= UNSEEN_BATCHES
        {
            return Ok(None);
        }
        let stored = known
            .zip(last.checked_sub(sequence))
            .and_then(|(it, back)| it.unseen.iter().rev().nth(back as usize));
        stored.map(|(receipt, _)| Some(receipt)).ok_or_else(|| {
            let message = format!("batch {sequence} does not follow batch {last}: send the unanswered batches again, in order");
            Refusal::new(Code::OutOfSequence, message)
        })
    }

    /// What was refused in the batches after `seen`.
    pub fn refused_since(&self, seen: u64) -> impl Iterator<Item = u64> {
        let count = self.sequence.saturating_sub(seen) as usize;
        self.unseen.iter().rev().take(count).flat_map(|(_, refused)| refused.iter().copied())
    }

    pub fn stored(&mut self, number: BatchNumber, receipt: Receipt, refused: Vec<u64>, now: Time) {
        (self.sequence, self.last_seen) = (number.sequence, now);
        self.unseen.push_back((receipt, refused));
        let seen = self.unseen.len().saturating_sub((number.sequence - number.seen) as usize);
        self.unseen.drain(..seen);
    }

    pub fn memory(&self) -> u64 {
        let batches = self
            .unseen
            .iter()
            .map(|(receipt, refused)| 64 + 24 * receipt.not_stored.len() + 8 * refused.len());
        (128 + batches.sum::<usize>()) as u64
    }
}
