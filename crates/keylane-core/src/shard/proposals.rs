//! Tracks the batches that a leader has proposed and not yet applied, and the requests that wait for each.

use std::collections::VecDeque;

use super::push_acks::PushAck;
use super::{Acks, Reply, SessionId};
use crate::balancer::{ClaimOutcome, ShipmentAnswer, Stale};
use crate::batch::{Batch, Bodies};
use crate::ledger::{BatchBuilder, EventId, Outcome, Receipt, Refusal, Time};
use crate::limits::{UNAPPLIED_BYTES, UNAPPLIED_REPLIES};

/// A request that waits for the result of one record.
pub(super) enum RecordWaiter {
    Push {
        reply: Option<Reply<Receipt>>,
        bodies: Bodies,
        ack: PushAck,
    },
    Command(Reply<u64>),
    /// The bodies of fired events, for the cache.
    Fire(Bodies),
    /// The same for emitted events, with the id of the first.
    Emit(EventId, Bodies),
    Transfer(Reply<Outcome>, Bodies),
    /// With the shipment's session.
    Shipment(Reply<ShipmentAnswer>, u64),
}

/// A request that waits until everything accepted before it is durable.
pub(super) enum DurabilityWaiter {
    Settled(Reply<Vec<Stale>>, Vec<Stale>),
    ClaimsChanged(Reply<Vec<ClaimOutcome>>, Vec<ClaimOutcome>),
    Confirm(SessionId, u64),
    EndStream(SessionId),
}

/// The bookkeeping for one batch.
#[derive(Default)]
pub(super) struct Proposal {
    /// Each with the position of its record in the batch.
    pub record_waiters: VecDeque<(usize, RecordWaiter)>,
    pub durability_waiters: Vec<DurabilityWaiter>,
    /// The most memory that applying it can take.
    pub memory: u64,
    /// The queues that it may create.
    pub new_queues: Vec<String>,
    /// Its size. It is 0 until the batch is proposed.
    bytes: usize,
}

impl Proposal {
    fn waiting(&self) -> usize {
        self.record_waiters.len() + self.durability_waiters.len()
    }

    fn fail(self, refusal: &Refusal) {
        for (_, waiter) in self.record_waiters {
            match waiter {
                RecordWaiter::Push { reply, .. } => {
                    _ = reply.map(|reply| reply.send(Err(refusal.clone())))
                }
                RecordWaiter::Command(reply) => _ = reply.send(Err(refusal.clone())),
                RecordWaiter::Transfer(reply, _) => _ = reply.send(Err(refusal.clone())),
                RecordWaiter::Shipment(reply, _) => _ = reply.send(Err(refusal.clone())),
                RecordWaiter::Fire(_) | RecordWaiter::Emit(..) => {}
            }
        }
        for waiter in self.durability_waiters {
            match waiter {
                DurabilityWaiter::Settled(reply, _) => _ = reply.send(Err(refusal.clone())),
                DurabilityWaiter::ClaimsChanged(reply, _) => _ = reply.send(Err(refusal.clone())),
                DurabilityWaiter::Confirm(..) | DurabilityWaiter::EndStream(_) => {}
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Proposals {
    /// The bookkeeping for the batch that is being built.
    pub next: Proposal,
    /// Whether to propose the next batch even if it has no records.
    pub forced: bool,
    /// When the last batch was proposed.
    pub last_proposed: Time,
    uncommitted: VecDeque<Proposal>,
    /// The batches that the next step hands to the driver.
    pub unsubmitted: Vec<Batch>,
}

impl Proposals {
    /// The size of all records and bodies that have not been applied.
    pub fn bytes(&self, draft: &BatchBuilder) -> usize {
        self.unapplied().map(|proposal| proposal.bytes).sum::<usize>() + draft.size()
    }

    pub fn has_room(&self, draft: &BatchBuilder) -> bool {
        self.bytes(draft) < UNAPPLIED_BYTES
            && self.unapplied().map(Proposal::waiting).sum::<usize>() < UNAPPLIED_REPLIES
    }

    pub fn memory(&self) -> u64 {
        self.unapplied().map(|proposal| proposal.memory).sum()
    }

    pub fn in_flight(&self) -> usize {
        self.uncommitted.len()
    }

    pub fn new_queues(&self) -> impl Iterator<Item = &String> {
        self.unapplied().flat_map(|proposal| &proposal.new_queues)
    }

    /// There are only a few, because a batch that is not full waits while others are in flight.
    fn unapplied(&self) -> impl Iterator<Item = &Proposal> {
        self.uncommitted.iter().chain([&self.next])
    }

    /// Makes `waiter` wait for the last record of `draft`.
    pub fn await_record(&mut self, draft: &BatchBuilder, waiter: RecordWaiter) {
        self.next.record_waiters.push_back((draft.record_count() - 1, waiter));
    }

    /// Makes `waiter` wait for the newest batch. Returns it if there is nothing to wait for.
    pub fn await_durable(
        &mut self,
        draft: &BatchBuilder,
        waiter: DurabilityWaiter,
    ) -> Option<DurabilityWaiter> {
        if self.forced || draft.record_count() > 0 {
            self.next.durability_waiters.push(waiter);
        } else if let Some(last) = self.uncommitted.back_mut() {
            last.durability_waiters.push(waiter);
        } else {
            return Some(waiter);
        }
        None
    }

    /// Proposes the batch, unless it is empty and not forced.
    pub fn propose(&mut self, draft: &mut BatchBuilder, now: Time) {
        if !std::mem::take(&mut self.forced) && draft.record_count() == 0 {
            return;
        }
        let proposal = Proposal { bytes: draft.size(), ..std::mem::take(&mut self.next) };
        self.uncommitted.push_back(proposal);
        self.last_proposed = now;
        self.unsubmitted.push(draft.finish(now));
    }

    /// Answers the pushes with `acks = leader` in this range of the uncommitted proposals, which are now on the
    /// leader's disk.
    pub fn synced(&mut self, uncommitted: std::ops::Range<u64>) {
        let uncommitted = self
            .uncommitted
            .iter_mut()
            .take(uncommitted.end as usize)
            .skip(uncommitted.start as usize);
        for (_, waiter) in uncommitted.flat_map(|proposal| &mut proposal.record_waiters) {
            if let RecordWaiter::Push { reply, ack: PushAck { acks: Acks::Leader, .. }, .. } =
                waiter
            {
                _ = reply.take().map(|reply| reply.send(Ok(Receipt::default())));
            }
        }
    }

    /// Removes the oldest proposal, which has been committed.
    pub fn pop_committed(&mut self) -> Proposal {
        self.uncommitted.pop_front().unwrap_or_default()
    }

    pub fn fail(self, refusal: &Refusal) {
        self.uncommitted.into_iter().chain([self.next]).for_each(|proposal| proposal.fail(refusal));
    }
}
