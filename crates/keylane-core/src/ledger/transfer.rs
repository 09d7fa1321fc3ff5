//! Applies a transfer: events that another partition sends from its outbox. Each of them is stored exactly once.
//!
//! A sender has one transfer on its way at a time. The queue stores what it accepts, and remembers that [`Outcome`]
//! until the sender has removed those events from its outbox for good. A sender that does not know the outcome of its
//! last transfer, such as a new leader, first sends a *probe*. That returns all remembered outcomes, and makes the
//! queue refuse every earlier transfer that is still on its way.
//!
//! One offset for each sender would be simpler, but then a key whose lane is full would hold up all the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{Code, EventId, LaneId, NewTimer, NotStored, Origin, Push, Queue, Refusal, Time};
use crate::limits::{SENDER_MEMORY, SENDERS};

/// Who sends a transfer, and which one it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransferHead {
    pub sender: SenderName,
    /// One of the sender's fencing tokens. Those only rise, over all its leaders and all queues of its name.
    pub number: u64,
    /// The number of the sender's previous transfer or probe. A probe has none.
    pub follows: Option<u64>,
    /// The outcomes up to this number are committed in the sender's log, and can be forgotten.
    pub settled: u64,
    /// The sender's external id for each event.
    pub ids: Vec<u64>,
}

/// A queue's name, and the index of one of its partitions.
pub type SenderName = (CompactString, u32);

/// What has become of a transfer's events, by the sender's ids.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// These were stored, or dropped for their `dedup_id`.
    pub taken: Vec<u64>,
    pub refused: Vec<(u64, NotStored)>,
}

/// What a queue remembers about a sender.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Sender {
    number: u64,
    last_seen: Time,
    /// Each with its transfer's number. They hold only the refusals that are final.
    unsettled: Vec<(u64, Arc<Outcome>)>,
}

impl Sender {
    pub fn memory(&self) -> u64 {
        let size = |it: &Outcome| 128 + 8 * it.taken.len() + 24 * it.refused.len();
        256 + self.unsettled.iter().map(|(_, outcome)| size(outcome) as u64).sum::<u64>()
    }
}

#[derive(Clone, Default)]
pub(super) struct Senders {
    by_name: Arc<BTreeMap<SenderName, Sender>>,
    memory: u64,
}

impl Senders {
    pub fn memory(&self) -> u64 {
        self.memory
    }

    pub fn iter(&self) -> impl Iterator<Item = (&SenderName, &Sender)> {
        self.by_name.iter()
    }

    pub fn insert(&mut self, name: SenderName, sender: Sender) {
        self.memory += sender.memory();
        let replaced = Arc::make_mut(&mut self.by_name).insert(name, sender);
        self.memory -= replaced.map_or(0, |it| it.memory());
    }

    /// Returns whether one more sender fits. At the limit, it forgets those that have long been silent.
    fn make_room(&mut self, now: Time) -> bool {
        if self.by_name.len() >= SENDERS {
            Arc::make_mut(&mut self.by_name).retain(|_, it| now < it.last_seen + SENDER_MEMORY);
            self.memory = self.by_name.values().map(Sender::memory).sum();
        }
        self.by_name.len() < SENDERS
    }
}

impl Queue {
    /// Returns the outcome, and how many events were stored.
    pub(super) fn receive(
        &mut self,
        head: TransferHead,
        (push, timers): (&Push<'_>, &[(u32, NewTimer<'_>)]),
        first_id: EventId,
        now: Time,
        touched: &mut Vec<LaneId>,
    ) -> Result<(Outcome, u32), Refusal> {
        let known = self.senders.by_name.get(&head.sender).cloned();
        let last = known.as_ref().map(|sender| sender.number);
        if last.is_some_and(|last| head.number <= last)
            || (head.follows.is_some() && head.follows != last)
        {
            return Err(Refusal::new(
                Code::OutOfSequence,
                "a later transfer has overtaken this one",
            ));
        }
        if known.is_none() && !self.senders.make_room(now) {
            return Err(self.too_many(SENDERS, "shards that have sent it events in the last week"));
        }
        let mut unsettled = known.unwrap_or_default().unsettled;
        unsettled.retain(|(number, _)| *number > head.settled);

        let (mut outcome, mut stored) = (Outcome::default(), 0);
        if head.follows.is_none() {
            for (_, earlier) in &unsettled {
                outcome.taken.extend(&earlier.taken);
                outcome.refused.extend(&earlier.refused);
            }
        } else {
            self.expire_dedup_ids(push, now);
            let origin = Origin::of_transfer(&head.sender.0, &self.name);
            let (receipt, _) = self.store_all(push, timers, origin, first_id, now, touched);
            let mut not_stored = receipt.not_stored.into_iter().peekable();
            for (position, id) in (0..).zip(head.ids) {
                match not_stored.next_if(|(at, _)| *at == position) {
                    None => {
                        outcome.taken.push(id);
                        stored += 1;
                    }
                    Some((_, NotStored::Duplicate(_))) => outcome.taken.push(id),
                    Some((_, reason)) => outcome.refused.push((id, reason)),
                }
            }
            let refused = outcome.refused.iter().filter(|(_, it)| it.is_final()).copied().collect();
            unsettled
                .push((head.number, Arc::new(Outcome { taken: outcome.taken.clone(), refused })));
        }
        self.senders.insert(head.sender, Sender { number: head.number, last_seen: now, unsettled });
        Ok((outcome, stored))
    }
}
