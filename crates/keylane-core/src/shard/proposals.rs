//! The batches that a leader has proposed, and who waits for each.

use std::collections::VecDeque;

use super::promises::Promise;
use super::{Acks, Reply, SessionId};
use crate::balancer::Stale;
use crate::batch::{Batch, Bodies};
use crate::ledger::{Draft, Receipt, Refusal, Time};
use crate::limits::{UNAPPLIED_BYTES, UNAPPLIED_REPLIES};

/// Waits for the answer to one record.
pub(super) enum Asker {
    Push { reply: Option<Reply<Receipt>>, bodies: Bodies, promise: Promise },
    Command(Reply<u64>),
}

/// Waits until all that was accepted before it is durable.
pub(super) enum Follower {
    Settled(Reply<Vec<Stale>>, Vec<Stale>),
    Confirm(SessionId, u64),
    Goodbye(SessionId),
}

#[derive(Default)]
pub(super) struct Flight {
    /// With the position of each one's record in the batch.
    pub askers: VecDeque<(usize, Asker)>,
    pub followers: Vec<Follower>,
    /// The most memory that applying it can take.
    pub memory: u64,
    /// The queues that it may create.
    pub new_queues: Vec<String>,
    bytes: usize,
}

impl Flight {
    fn waiting(&self) -> usize {
        self.askers.len() + self.followers.len()
    }

    fn fail(self, refusal: &Refusal) {
        for (_, asker) in self.askers {
            match asker {
                Asker::Push { reply, .. } => {
                    _ = reply.map(|reply| reply.send(Err(refusal.clone())))
                }
                Asker::Command(reply) => _ = reply.send(Err(refusal.clone())),
            }
        }
        for follower in self.followers {
            if let Follower::Settled(reply, _) = follower {
                _ = reply.send(Err(refusal.clone()));
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Journal {
    /// For the batch that is being drafted.
    pub next: Flight,
    /// Propose the draft even if it has no records.
    pub forced: bool,
    /// When the last batch was.
    pub proposed: Time,
    flights: VecDeque<Flight>,
    pub proposals: Vec<Batch>,
    /// Sums over `flights`.
    bytes: usize,
    waiting: usize,
    memory: u64,
}

impl Journal {
    /// The size of all that is not yet applied.
    pub fn bytes(&self, draft: &Draft) -> usize {
        self.bytes + draft.size()
    }

    pub fn has_room(&self, draft: &Draft) -> bool {
        self.bytes(draft) < UNAPPLIED_BYTES
            && self.waiting + self.next.waiting() < UNAPPLIED_REPLIES
    }

    pub fn memory(&self) -> u64 {
        self.memory + self.next.memory
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    pub fn new_queues(&self) -> impl Iterator<Item = &String> {
        self.flights.iter().chain([&self.next]).flat_map(|flight| &flight.new_queues)
    }

    /// The asker's record is the draft's last.
    pub fn ask(&mut self, draft: &Draft, asker: Asker) {
        self.next.askers.push_back((draft.record_count() - 1, asker));
    }

    /// Gives the follower back if there is nothing to wait for.
    pub fn follow(&mut self, draft: &Draft, follower: Follower) -> Option<Follower> {
        if self.forced || draft.record_count() > 0 {
            self.next.followers.push(follower);
        } else if let Some(last) = self.flights.back_mut() {
            last.followers.push(follower);
            self.waiting += 1;
        } else {
            return Some(follower);
        }
        None
    }

    /// Proposes the draft, if there is anything in it.
    pub fn propose(&mut self, draft: &mut Draft, now: Time) {
        if !std::mem::take(&mut self.forced) && draft.record_count() == 0 {
            return;
        }
        let flight = Flight { bytes: draft.size(), ..std::mem::take(&mut self.next) };
        self.bytes += flight.bytes;
        self.waiting += flight.waiting();
        self.memory += flight.memory;
        self.flights.push_back(flight);
        self.proposed = now;
        self.proposals.push(draft.finish(now));
    }

    /// Answers the pushes that need only the leader's disk, in these of the proposals in flight.
    pub fn synced(&mut self, flights: std::ops::Range<u64>) {
        let flights =
            self.flights.iter_mut().take(flights.end as usize).skip(flights.start as usize);
        for (_, asker) in flights.flat_map(|flight| &mut flight.askers) {
            if let Asker::Push { reply, promise: Promise { acks: Acks::Leader, .. }, .. } = asker {
                _ = reply.take().map(|reply| reply.send(Ok(Receipt::default())));
            }
        }
    }

    /// The oldest proposal has been committed.
    pub fn land(&mut self) -> Flight {
        let flight = self.flights.pop_front().unwrap_or_default();
        self.bytes -= flight.bytes;
        self.waiting -= flight.waiting();
        self.memory -= flight.memory;
        flight
    }

    pub fn fail(self, refusal: &Refusal) {
        self.flights.into_iter().chain([self.next]).for_each(|flight| flight.fail(refusal));
    }
}
