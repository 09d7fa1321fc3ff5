//! The result of a push, and what a queue remembers about a producer so that it can answer a repeated batch.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{BatchNumber, Code, EventId, Refusal, Time};
use crate::limits::UNSEEN_BATCHES;

/// The result of a push. The event at position `n` has the id `first_id + n`, unless it is listed in `not_stored`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub first_id: EventId,
    /// Sorted by position.
    pub not_stored: Vec<(u32, NotStored)>,
    /// Set in the answer to a push: how many partitions the queue had when the batch was stored. The external ids of
    /// consecutive events are that far apart.
    #[serde(skip)]
    pub partitions: u32,
}

/// Why an event was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NotStored {
    /// It is a duplicate of the event with this id. The id is `None` if it is no longer known.
    Duplicate(Option<EventId>),
    QueueFull,
    KeyFull,
    /// It is larger than `max_bytes` or `max_bytes_per_key`, so it can never fit.
    TooLarge,
    /// The key is banned for this many more milliseconds, or until an operator unbans it.
    KeyBanned(Option<u64>),
    /// An earlier event of the same key or source was refused.
    BehindRefused,
    TenantFull,
}

impl NotStored {
    /// Whether the event would be refused again, until an operator acts.
    pub fn is_final(self) -> bool {
        matches!(self, Self::TooLarge | Self::KeyBanned(None))
    }

    /// The error to report for the event. Returns `None` for a duplicate, which counts as a success.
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
            Self::TenantFull => Refusal::new(
                Code::KeyFull,
                "the key's tenant is full: wait for its workers or its timers, or raise max_pending_per_tenant or the tenant's own max_pending",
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
    /// The results of recent batches that the producer may not have seen. Each comes with the hashes of the keys
    /// and sources that were refused in it.
    unseen: VecDeque<(Receipt, Vec<u64>)>,
}

impl Producer {
    /// Checks a batch's sequence number. Returns the original receipt if the batch has been stored before.
    pub fn check(known: Option<&Self>, number: BatchNumber) -> Result<Option<&Receipt>, Refusal> {
        let BatchNumber { sequence, seen, .. } = number;
        // An unknown producer must have seen the results of all its earlier batches. Otherwise this batch could
        // overtake one.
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

    /// The hashes of the keys and sources that were refused in the batches after `seen`.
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

    pub fn receipts_mut(&mut self) -> impl Iterator<Item = &mut Receipt> {
        self.unseen.iter_mut().map(|(receipt, _)| receipt)
    }

    pub fn memory(&self) -> u64 {
        let batches = self
            .unseen
            .iter()
            .map(|(receipt, refused)| 64 + 24 * receipt.not_stored.len() + 8 * refused.len());
        (128 + batches.sum::<usize>()) as u64
    }
}
