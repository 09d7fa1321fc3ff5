//! The state of a shard while it leads, and the operations on it that requests, commits and steps all use.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::cache::Cache;
use super::delivery_queue::DeliveryQueue;
use super::proposals::{DurabilityWaiter, Proposals};
use super::push_acks::PushAcks;
use super::session::Sessions;
use super::{Envelope, Options, Reply, Shipment, Transfer};
use crate::balancer::{ActiveBalancer, Balancer, Context, Effect};
use crate::disk_room::DiskRoom;
use crate::ledger::{
    BatchBuilder, Code, Epoch, EventId, LaneId, Ledger, Partition, QueueId, Record, Refusal, Time,
};

/// A queue's balancer, and the leader's bookkeeping for it.
#[derive(Default)]
pub(super) struct QueueState {
    pub balancer: Balancer,
    /// The reply for each of the balancer's jobs, oldest first.
    pub job_replies: VecDeque<Reply<u64>>,
    pub wake: Option<Time>,
    pub memory: u64,
    /// The events in the outbox after the last record.
    pub outbox_events: u64,
    pub dirty: bool,
    /// The lanes that the current batch has changed.
    pub touched: Vec<LaneId>,
    /// Whether the current batch may have changed any lane.
    pub touched_all: bool,
}

impl QueueState {
    pub fn fail_jobs(&mut self, refusal: &Refusal) {
        self.job_replies.drain(..).for_each(|reply| _ = reply.send(Err(refusal.clone())));
    }
}

pub(super) type QueueStates = BTreeMap<QueueId, QueueState>;

pub(super) struct Leader {
    pub context: Context,
    pub proposals: Proposals,
    pub push_acks: PushAcks,
    pub queues: QueueStates,
    pub sessions: Sessions,
    pub delivery: DeliveryQueue,
    pub cache: Cache,
    /// The end of the Raft leader lease.
    pub lease_until: Time,
    /// The estimated memory of all queues.
    pub memory: u64,
    /// The queues that have had input since the last step.
    pub dirty: Vec<QueueId>,
    pub wakes: BTreeSet<(Time, QueueId)>,
    pub effects: Vec<(QueueId, Effect)>,
    pub envelopes: Vec<Envelope>,
    pub transfers: Vec<Transfer>,
    pub shipments: Vec<Shipment>,
    /// The balancers of deleted queues.
    pub garbage: Vec<Box<dyn Send>>,
    pub asked_for_tokens: bool,
    #[cfg_attr(not(feature = "invariants"), allow(dead_code))]
    pub last_step: Time,
    /// When the next batch must be proposed, if it is being delayed to share a sync.
    pub draft_due: Option<Time>,
}

impl Leader {
    pub fn new(epoch: Epoch, options: &Options) -> Self {
        let mut draft = BatchBuilder::new(epoch, 1, EventId(0));
        draft.add(&Record::Takeover);
        let mut context = Context::new(draft, options.seed ^ epoch.term);
        context.replies = options.replies.clone();
        Self {
            context,
            proposals: Proposals::default(),
            push_acks: PushAcks::default(),
            queues: QueueStates::new(),
            sessions: Sessions::default(),
            delivery: DeliveryQueue::new(epoch.restart),
            cache: Cache::new(options.cache_bytes),
            lease_until: Time::ZERO,
            memory: 0,
            dirty: Vec::new(),
            wakes: BTreeSet::new(),
            effects: Vec::new(),
            envelopes: Vec::new(),
            transfers: Vec::new(),
            shipments: Vec::new(),
            garbage: Vec::new(),
            asked_for_tokens: false,
            last_step: Time::ZERO,
            draft_due: None,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.context.draft.epoch()
    }

    /// Whether `sequence` is that of the oldest uncommitted batch.
    pub fn awaits(&self, sequence: u64) -> bool {
        sequence == self.context.applied + 1
    }

    pub fn is_serving(&self) -> bool {
        self.context.applied > 0
    }

    pub fn has_room(&self) -> bool {
        self.proposals.has_room(&self.context.draft)
            && self.delivery.has_room()
            && self.push_acks.has_room()
    }

    pub fn next_wake(&self) -> Option<Time> {
        [self.wakes.first().map(|(due, _)| *due), self.cache.next_trim(), self.draft_due]
            .into_iter()
            .flatten()
            .min()
    }

    /// Fails every waiting request, and returns the balancers for the caller to drop.
    pub fn step_down(mut self, cause: &str) -> QueueStates {
        let message = format!("{cause}. A write may or may not be stored: try again");
        let refusal = Refusal::new(Code::Unavailable, message);
        self.sessions.close_where(|_| true, &refusal);
        self.delivery.fail(&refusal);
        self.push_acks.fail(&refusal);
        self.proposals.fail(&refusal);
        self.queues.values_mut().for_each(|state| state.fail_jobs(&refusal));
        self.queues
    }

    pub fn mark_dirty(&mut self, id: QueueId) -> &mut QueueState {
        let state = self.queues.entry(id).or_default();
        if !std::mem::replace(&mut state.dirty, true) {
            self.dirty.push(id);
        }
        state
    }
}

/// What the members of a shard's group have announced.
#[derive(Clone, Debug, Default)]
pub(super) struct Members {
    /// The lowest version among them.
    pub version: u32,
    /// The names of those below [`crate::ledger::VERSION`].
    pub outdated: Vec<String>,
}

/// A leader, together with the ledger, the options and the current time, for the length of one call.
pub(super) struct ActiveLeader<'a> {
    pub leader: &'a mut Leader,
    pub ledger: &'a mut Ledger,
    pub options: &'a Options,
    pub members: &'a Members,
    pub disk_room: DiskRoom,
    pub now: Time,
}

impl ActiveLeader<'_> {
    /// Calls `act` on a queue's balancer, and schedules the balancer to run in the next step. Returns `None` if the
    /// queue no longer exists.
    pub fn with_balancer<T>(
        &mut self,
        id: QueueId,
        act: impl FnOnce(&mut ActiveBalancer<'_>) -> T,
    ) -> Option<T> {
        self.ledger.queue(id)?;
        self.leader.mark_dirty(id);
        self.with_balancer_unscheduled(id, act)
    }

    /// Like [`Self::with_balancer`], but does not schedule the balancer. Use it if the call cannot make a lane ready,
    /// or if the balancer is scheduled or running already.
    pub fn with_balancer_unscheduled<T>(
        &mut self,
        id: QueueId,
        act: impl FnOnce(&mut ActiveBalancer<'_>) -> T,
    ) -> Option<T> {
        let Leader { queues, context, effects, .. } = &mut *self.leader;
        let result = act(&mut queues.get_mut(&id)?.balancer.activate(
            self.ledger.queue_mut(id)?,
            context,
            self.now,
        ));
        effects.extend(context.effects.drain(..).map(|effect| (id, effect)));
        Some(result)
    }

    pub fn partition(&self, queue: QueueId) -> Partition {
        self.ledger.queue(queue).map_or(Partition::UNPARTITIONED, |queue| *queue.partition())
    }

    pub fn mark_all_dirty(&mut self) {
        for id in self.leader.queues.keys().copied().collect::<Vec<_>>() {
            self.leader.mark_dirty(id);
        }
    }

    /// Notifies `waiter` once everything accepted so far is durable.
    pub fn when_durable(&mut self, waiter: DurabilityWaiter) {
        self.leader.context.draft.cancel_delay();
        self.when_durable_lazily(waiter);
    }

    /// Like [`Self::when_durable`], but the batch may still be delayed, because the waiter keeps working meanwhile.
    pub fn when_durable_lazily(&mut self, waiter: DurabilityWaiter) {
        let leader = &mut *self.leader;
        // Without a leader lease, this node must commit a batch to prove that it still leads.
        leader.proposals.forced |= leader.lease_until <= self.now;
        if let Some(waiter) = leader.proposals.await_durable(&leader.context.draft, waiter) {
            self.notify(waiter);
        }
    }

    pub fn notify(&mut self, waiter: DurabilityWaiter) {
        match waiter {
            DurabilityWaiter::Settled(reply, stale) => _ = reply.send(Ok(stale)),
            DurabilityWaiter::ClaimsChanged(reply, outcomes) => _ = reply.send(Ok(outcomes)),
            DurabilityWaiter::Confirm(session, sequence) => {
                self.leader.sessions.send(session, |message| message.confirmed = sequence)
            }
            DurabilityWaiter::EndStream(session) => self.leader.sessions.end_stream(session),
        }
    }
}
