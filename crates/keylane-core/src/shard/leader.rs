//! The state of a shard while it leads. It applies the leader's own batches, and runs the balancers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::cache::Cache;
use super::delivery::DeliveryQueue;
use super::partitions::receipt_to_external;
use super::proposals::{DurabilityWaiter, Proposals, RecordWaiter};
use super::push_acks::PushAcks;
use super::session::Sessions;
use super::settings::Members;
use super::{Effects, Options, Reply};
use crate::balancer::{ActiveBalancer, Balancer, Context, Effect};
use crate::batch::Batch;
use crate::catalog::CatalogChange;
use crate::ledger::{
    Answer, Applied, BatchBuilder, Code, Epoch, EventId, LaneId, Ledger, NotStored, QueueId,
    Receipt, Record, Refusal, TOKEN_BLOCK, Time, Unreadable,
};
use crate::limits::BATCH_BYTES;

/// While this many batches are uncommitted, a small batch is held back to grow, because each batch has a fixed
/// cost.
const PIPELINE: usize = 4;

/// A queue's balancer, and the leader's bookkeeping for it.
#[derive(Default)]
pub(super) struct QueueState {
    pub balancer: Balancer,
    /// The reply for each of the balancer's jobs, oldest first.
    pub job_replies: VecDeque<Reply<u64>>,
    wake: Option<Time>,
    memory: u64,
    dirty: bool,
    /// The lanes that the current batch has changed.
    touched: Vec<LaneId>,
    everything: bool,
}

impl QueueState {
    fn fail_jobs(&mut self, refusal: &Refusal) {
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
    dirty: Vec<QueueId>,
    wakes: BTreeSet<(Time, QueueId)>,
    effects: Vec<(QueueId, Effect)>,
    /// The balancers of deleted queues.
    garbage: Vec<Box<dyn Send>>,
    asked_for_tokens: bool,
    #[cfg_attr(not(feature = "invariants"), allow(dead_code))]
    last_step: Time,
    /// When the next batch must be proposed, if it is being delayed to share a sync.
    draft_due: Option<Time>,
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
            delivery: DeliveryQueue::new(epoch.run),
            cache: Cache::new(options.cache_bytes),
            lease_until: Time::ZERO,
            memory: 0,
            dirty: Vec::new(),
            wakes: BTreeSet::new(),
            effects: Vec::new(),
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

    #[cfg(feature = "invariants")]
    pub fn check_invariants(&self, ledger: &Ledger) {
        for (id, state) in self.queues.iter().filter(|(_, state)| !state.dirty) {
            state.balancer.check_invariants(
                ledger.queue(*id).expect("a desk's queue"),
                self.context.applied,
                self.last_step,
            );
        }
        assert!(!self.is_serving() || self.queues.len() == ledger.queues().len());
    }

    fn mark_dirty(&mut self, id: QueueId) -> &mut QueueState {
        let state = self.queues.entry(id).or_default();
        if !std::mem::replace(&mut state.dirty, true) {
            self.dirty.push(id);
        }
        state
    }
}

/// A leader, together with the ledger, the options and the current time, for the length of one call.
pub(super) struct ActiveLeader<'a> {
    pub leader: &'a mut Leader,
    pub ledger: &'a mut Ledger,
    pub options: &'a Options,
    pub members: &'a Members,
    pub disk_room: u64,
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

    /// Like [`Self::with_balancer`], for a call that cannot make a lane ready, and so needs no further run.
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

    pub fn has_leader_lease(&self) -> bool {
        self.now < self.leader.lease_until
    }

    pub fn step(&mut self) -> Effects {
        let has_leader_lease = self.has_leader_lease();
        if !std::mem::replace(&mut self.leader.context.has_leader_lease, has_leader_lease)
            && has_leader_lease
        {
            self.mark_all_dirty();
        }
        let since = self.leader.context.blocked_since.unwrap_or(self.now);
        self.leader.context.blocked_since = Some(since).filter(|_| !self.leader.has_room());
        if self.leader.is_serving() {
            self.raise_version();
        }
        while let Some(&(_, id)) = self.leader.wakes.first().filter(|(due, _)| *due <= self.now) {
            self.leader.wakes.pop_first();
            self.leader.mark_dirty(id).wake = None;
        }
        // Repeat until nothing is dirty. A failed send frees a lane, and so does disconnecting a worker that does
        // not read.
        loop {
            for id in std::mem::take(&mut self.leader.dirty) {
                self.advance(id);
            }
            self.execute_effects();
            self.flush_outboxes();
            if self.leader.dirty.is_empty() {
                break;
            }
        }

        let leader = &mut *self.leader;
        let tokens = &leader.context.tokens;
        if leader.is_serving()
            && tokens.end - tokens.start < TOKEN_BLOCK / 2
            && !leader.asked_for_tokens
        {
            leader.context.draft.add(&Record::Tokens);
            leader.asked_for_tokens = true;
        }
        let (proposals, draft) = (&mut leader.proposals, &mut leader.context.draft);
        leader.draft_due =
            Some(proposals.last_proposed + draft.max_delay().min(self.options.ack_gap))
                .filter(|due| self.now < *due && !proposals.forced);
        let waits = leader.draft_due.is_some() || proposals.in_flight() >= PIPELINE;
        if !waits || draft.size() >= BATCH_BYTES {
            proposals.propose(draft, self.now);
        }
        leader.cache.trim(self.now);
        leader.last_step = self.now;
        Effects {
            proposals: std::mem::take(&mut leader.proposals.unsubmitted),
            fetches: std::mem::take(&mut leader.delivery.fetches),
            notes: std::mem::take(&mut leader.context.notes),
            garbage: std::mem::take(&mut leader.garbage),
        }
    }

    pub fn execute_effects(&mut self) {
        for (queue, effect) in std::mem::take(&mut self.leader.effects) {
            self.execute_effect(queue, effect);
        }
    }

    fn advance(&mut self, id: QueueId) {
        if self.with_balancer_unscheduled(id, |balancer| balancer.advance()).is_none() {
            return;
        }
        let Leader { queues, wakes, memory, context, .. } = &mut *self.leader;
        let (Some(state), Some(queue)) = (queues.get_mut(&id), self.ledger.queue(id)) else {
            return;
        };
        let wake = state.balancer.next_wake(queue, context.applied, self.now);
        if wake != state.wake {
            state.wake.map(|old| wakes.remove(&(old, id)));
            wakes.extend(wake.map(|new| (new, id)));
        }
        *memory = *memory + queue.memory() - state.memory;
        (state.wake, state.memory, state.dirty) = (wake, queue.memory(), false);
    }

    fn mark_all_dirty(&mut self) {
        for id in self.leader.queues.keys().copied().collect::<Vec<_>>() {
            self.leader.mark_dirty(id);
        }
    }

    /// Applies the oldest uncommitted batch, and answers the requests that waited for it.
    pub fn commit(&mut self, batch: &Batch) -> Result<(), Unreadable> {
        let (header, records) = self.ledger.begin(batch)?;
        let mut records = records.expect("its own batches follow each other");
        let mut proposal = self.leader.proposals.pop_committed();
        let (mut position, mut touched) = (0, Vec::new());
        while let Some((record, first_id)) = records.read()? {
            let after_apply: Option<fn(&mut Self)> = match record {
                Record::Takeover => Some(Self::take_over),
                Record::Version(_) => Some(Self::rescan_all),
                Record::Tokens => Some(Self::extend_token_block),
                Record::Catalog(CatalogChange::RaiseFloor(_)) => Some(Self::start_token_block),
                _ => None,
            };
            let applied = self.ledger.apply(record, first_id, &mut touched);
            if let Some(after_apply) = after_apply {
                after_apply(self);
            } else if let Some(id) = applied.queue {
                self.note_change(id, &applied, &mut touched);
            }
            if let Some((_, waiter)) =
                proposal.record_waiters.pop_front_if(|(at, _)| *at == position)
            {
                self.answer(waiter, applied, first_id);
            }
            position += 1;
        }

        // Lanes are placed only after the whole batch is applied, because a later record may change them again.
        self.leader.context.applied = header.sequence;
        for id in self.leader.dirty.clone() {
            let Some(state) = self.leader.queues.get_mut(&id) else { continue };
            let (touched, everything) =
                (std::mem::take(&mut state.touched), std::mem::take(&mut state.everything));
            self.with_balancer_unscheduled(id, |balancer| {
                if everything {
                    balancer.touch_all();
                }
                balancer.touch(touched);
            });
        }
        self.release_held_deliveries();
        proposal.durability_waiters.into_iter().for_each(|waiter| self.notify(waiter));
        Ok(())
    }

    fn start_token_block(&mut self) {
        let ceiling = self.ledger.token_ceiling();
        self.leader.context.tokens = if self.ledger.tokens_are_spent() {
            ceiling..ceiling
        } else {
            ceiling - TOKEN_BLOCK..ceiling
        };
    }

    fn extend_token_block(&mut self) {
        self.leader.context.tokens.end = self.ledger.token_ceiling();
        // With no tokens left to reserve, asking again would never end.
        self.leader.asked_for_tokens = self.ledger.tokens_are_spent();
        self.mark_all_dirty();
    }

    /// Makes every balancer place all of its lanes again.
    fn rescan_all(&mut self) {
        self.ledger.queues().for_each(|queue| self.leader.mark_dirty(queue.id()).everything = true);
    }

    fn take_over(&mut self) {
        self.start_token_block();
        // The ids that earlier leaders used are known only once the takeover is applied.
        self.leader.context.draft =
            BatchBuilder::new(self.leader.epoch(), 2, self.ledger.next_id());
        self.leader.context.version = self.ledger.version();
        for id in self.ledger.queues().map(|queue| queue.id()).collect::<Vec<_>>() {
            self.with_balancer(id, |balancer| balancer.take_over());
        }
        self.rescan_all();
        self.raise_version();
    }

    fn note_change(&mut self, id: QueueId, applied: &Applied, touched: &mut Vec<LaneId>) {
        if let Some(queue) = self.ledger.queue(id) {
            let state = self.leader.mark_dirty(id);
            if matches!(applied.answer, Ok(Answer::Pushed(_))) {
                state.balancer.drop_unchanged(queue, touched);
            }
            state.touched.append(touched);
            state.everything |= applied.everything;
        } else if let Some(mut state) = self.leader.queues.remove(&id) {
            self.leader.memory -= state.memory;
            state.wake.map(|wake| self.leader.wakes.remove(&(wake, id)));
            let deleted = Refusal::new(Code::QueueNotFound, "the queue has been deleted");
            self.leader.sessions.close_where(|queue| queue == id, &deleted);
            state.fail_jobs(&deleted);
            self.leader.garbage.push(Box::new(state));
        }
    }

    fn answer(&mut self, waiter: RecordWaiter, applied: Applied, first_id: EventId) {
        let (reply, bodies, ack) = match waiter {
            RecordWaiter::Command(reply) => {
                let count = |answer| if let Answer::Count(count) = answer { count } else { 0 };
                return drop(reply.send(applied.answer.map(count)));
            }
            RecordWaiter::Push { reply, bodies, ack } => (reply, bodies, ack),
        };
        let mut receipt = applied.answer.map(|answer| match answer {
            Answer::Pushed(receipt) => receipt,
            Answer::Count(_) => Receipt::default(),
        });
        let count = bodies.count();
        let (duplicates, refused) = match &receipt {
            // A repeated batch is answered with its original ids, so all of its events are duplicates.
            Ok(receipt) if receipt.first_id != first_id => (count, 0),
            Ok(Receipt { not_stored, .. }) => {
                let duplicates =
                    not_stored.iter().filter(|it| matches!(it.1, NotStored::Duplicate(_))).count();
                (duplicates as u32, (not_stored.len() - duplicates) as u32)
            }
            Err(_) => (0, count),
        };
        let stored = count - duplicates - refused;
        if let Some(state) = applied.queue.and_then(|id| self.leader.queues.get_mut(&id)) {
            let counters = &mut state.balancer.counters;
            counters.pushed += u64::from(stored);
            counters.duplicates += u64::from(duplicates);
            counters.refused += u64::from(refused);
        }
        self.leader.cache.insert(first_id, bodies, stored, self.now);
        if let (Ok(receipt), Some(queue)) = (&mut receipt, applied.queue) {
            receipt_to_external(&self.partition(queue), receipt);
        }
        self.leader.push_acks.applied(ack, self.leader.context.applied + 1, reply, receipt);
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

    fn notify(&mut self, waiter: DurabilityWaiter) {
        match waiter {
            DurabilityWaiter::Settled(reply, stale) => _ = reply.send(Ok(stale)),
            DurabilityWaiter::Confirm(session, sequence) => {
                self.leader.sessions.send(session, |message| message.confirmed = sequence)
            }
            DurabilityWaiter::Goodbye(session) => self.leader.sessions.end_stream(session),
        }
    }
}
