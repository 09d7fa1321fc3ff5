//! Decides when a push is answered, according to its `acks` level.
//!
//! `none` and `leader` are answered before the push is applied, `quorum` when it is applied, and `all` once every
//! replica that is in sync has it.

use std::collections::{BTreeMap, VecDeque};

use super::{Acks, Reply};
use crate::ledger::{BatchNumber, Code, Queue, Receipt, Refusal};
use crate::limits::UNAPPLIED_REPLIES;

/// How far a leader's proposals have been replicated. Proposals are numbered from 1 in each epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// How many proposals are on the leader's disk.
    pub on_leader: u64,
    /// How many proposals are on the disk of every node that is in sync.
    pub on_all: u64,
    /// How many nodes are in sync, the leader included, and how many `acks = all` needs.
    pub in_sync: usize,
    pub min_in_sync: usize,
}

/// By default there is no other node, so every push except one with `acks = none` is answered when it is applied.
impl Default for Progress {
    fn default() -> Self {
        Self { on_leader: 0, on_all: u64::MAX, in_sync: 1, min_in_sync: 1 }
    }
}

/// When a push is to be answered, like Kafka's `acks`. It is unrelated to a worker's ack.
pub(super) struct PushAck {
    pub acks: Acks,
    /// The push's queue and batch number, if it is answered before it is applied.
    early: Option<(String, BatchNumber)>,
}

#[derive(Default)]
pub(super) struct PushAcks {
    progress: Progress,
    /// Each producer's last batch that is answered early and not yet applied.
    early: BTreeMap<(String, [u8; 16]), u64>,
    /// Pushes that are applied and wait for the other nodes, each with the number of its proposal.
    awaiting_replicas: VecDeque<(u64, Reply<Receipt>, Receipt)>,
}

impl PushAcks {
    pub fn has_room(&self) -> bool {
        self.awaiting_replicas.len() < UNAPPLIED_REPLIES
    }

    pub fn check(&self, acks: Acks) -> Result<(), Refusal> {
        let Progress { in_sync, min_in_sync, .. } = self.progress;
        if acks != Acks::All || in_sync >= min_in_sync {
            return Ok(());
        }
        let message = format!(
            "acks=all needs {min_in_sync} nodes in sync, and has {in_sync}: see `keylane cluster status`"
        );
        Err(Refusal::new(Code::Unavailable, message))
    }

    /// Decides when to answer a push.
    ///
    /// A batch that may be out of sequence is not answered early, so that the producer sees the ledger's refusal.
    /// Otherwise a producer that lost one batch in a crash would lose all later batches too, and never find out.
    pub fn register(
        &mut self,
        acks: Acks,
        name: String,
        queue: Option<&Queue>,
        number: Option<BatchNumber>,
    ) -> PushAck {
        let (Acks::None | Acks::Leader, Some(number)) = (acks, number) else {
            return PushAck { acks, early: None };
        };
        let producer = (name, number.producer);
        let stored = || queue.and_then(|queue| queue.last_batch(number.producer));
        let last = self.early.get(&producer).copied().or_else(stored).unwrap_or(number.seen);
        if number.sequence.checked_sub(1) != Some(last) {
            return PushAck { acks: Acks::Quorum, early: None };
        }
        self.early.insert(producer.clone(), number.sequence);
        PushAck { acks, early: Some((producer.0, number)) }
    }

    /// Answers a push that was applied in this proposal, or makes it wait for the other nodes.
    pub fn applied(
        &mut self,
        ack: PushAck,
        proposal: u64,
        reply: Option<Reply<Receipt>>,
        outcome: Result<Receipt, Refusal>,
    ) {
        if let Some((queue, number)) = ack.early {
            let producer = (queue, number.producer);
            if outcome.is_err() || self.early.get(&producer) == Some(&number.sequence) {
                self.early.remove(&producer);
            }
        }
        match (reply, outcome) {
            (Some(reply), Ok(receipt)) if ack.acks == Acks::All => {
                self.awaiting_replicas.push_back((proposal, reply, receipt));
                self.advance(self.progress);
            }
            (reply, outcome) => _ = reply.map(|reply| reply.send(outcome)),
        }
    }

    /// Answers the pushes that now have all their replicas. Returns the previous value of `on_leader`.
    pub fn advance(&mut self, progress: Progress) -> u64 {
        let before = std::mem::replace(&mut self.progress, progress);
        if !self.awaiting_replicas.is_empty() {
            self.check(Acks::All).unwrap_or_else(|refusal| self.fail(&refusal));
        }
        while let Some((_, reply, receipt)) =
            self.awaiting_replicas.pop_front_if(|it| it.0 <= progress.on_all)
        {
            _ = reply.send(Ok(receipt));
        }
        before.on_leader
    }

    pub fn fail(&mut self, refusal: &Refusal) {
        self.awaiting_replicas
            .drain(..)
            .for_each(|(_, reply, _)| _ = reply.send(Err(refusal.clone())));
    }
}
