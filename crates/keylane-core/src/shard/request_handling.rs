//! Handles a request on the leader: refuses it, answers it, or adds it to the next batch.

use super::external_ids::{
    claim_change_to_local, resume_to_local, settlement_to_local, token_to_external,
};
use super::leader::ActiveLeader;
use super::proposals::{DurabilityWaiter, RecordWaiter};
use super::{Acks, Delivery, Mailbox, PreparedPush, PullRequest, Reply, Request, SessionId, View};
use crate::balancer::{
    ActiveBalancer, ClaimChange, ClaimOutcome, Hello, Joined, Pull, Settlement, Stale, StreamEnd,
    TargetLayout, Token,
};
use crate::ledger::{
    CLAIM_VERSION, Code, Origin, PushSize, QueueId, Receipt, Refusal, Size, TENANT_VERSION,
};
use crate::limits::BATCH_BYTES;

/// The most memory that one event can take beyond its part of the record: a slot, a lane and a dedup id.
const EVENT_MEMORY: u64 = 352;
/// The same for each target of an event that is fanned out.
const OUTBOX_MEMORY: u64 = 80;

impl ActiveLeader<'_> {
    pub fn request(&mut self, request: Request) {
        match request {
            Request::Push(push, reply) => self.push(push, reply),
            Request::Pull(session, pull, reply) => self.pull(session, pull, reply),
            Request::Settle { queue, settlement, reply } => self.settle(&queue, settlement, reply),
            Request::ChangeClaims { queue, changes, reply } => {
                self.change_claims(&queue, changes, reply)
            }
            Request::Join { session, queue, layout, hello, mailbox } => {
                match self.check_route(&queue, layout).and(self.check_has_workers(&queue)) {
                    Ok(()) => self.join(session, &queue, hello, mailbox),
                    Err(refusal) => mailbox.close(refusal),
                }
            }
            Request::Allow(session, allowance, sequence) => {
                if let Some((queue, worker)) = self.leader.sessions.stream_worker(session) {
                    self.with_balancer(queue, |balancer| balancer.allow(worker, allowance));
                    if sequence > 0 {
                        self.when_durable(DurabilityWaiter::Confirm(session, sequence));
                    }
                }
            }
            Request::ChangeCatalog(change, reply) => self.change_catalog(change, reply),
            Request::Peer { queue, generation, message, reply } => {
                let received = self.check_generation(&queue, generation).and_then(|()| {
                    self.with_balancer(self.ledger.find(&queue)?, |it| it.receive(message));
                    Ok(())
                });
                _ = reply.send(received);
            }
            Request::Report { session, sequence, settlement, drain } => {
                self.report(session, sequence, settlement, drain)
            }
            Request::Leave(session, end) => self.leave(session, end),
            Request::Command { queue, partitions, command, reply } => {
                self.command(&queue, partitions, command, reply)
            }
            Request::Transfer(transfer, reply) => self.receive_transfer(transfer, reply),
            Request::EndTransfer(id, end) => {
                self.with_balancer(id.source, |balancer| balancer.end_transfer(&id, end));
            }
            Request::HoldTransfers(hold, reply) => _ = reply.send(self.hold_transfers(hold)),
            Request::Shipment(shipment, reply) => self.receive_shipment(shipment, reply),
            Request::EndShipment(id, end) => {
                self.with_balancer(id.source, |balancer| balancer.end_shipment(&id, end));
            }
            Request::Read(ids, reply) => {
                self.leader.delivery.read(ids.into_iter().map(|id| id.0).collect(), reply)
            }
            Request::Inspect(inspect) => inspect(Ok(View {
                ledger: self.ledger,
                queues: &self.leader.queues,
                now: self.now,
            })),
        }
        if self.leader.context.draft.size() >= BATCH_BYTES {
            self.leader.proposals.propose(&mut self.leader.context.draft, self.now);
        }
    }

    /// Like [`Self::with_balancer`], for a queue given by name.
    pub fn with_named_balancer<T>(
        &mut self,
        name: &str,
        act: impl FnOnce(&mut ActiveBalancer<'_>) -> Result<T, Refusal>,
    ) -> Result<(QueueId, T), Refusal> {
        let id = self.ledger.find(name)?;
        Ok((id, self.with_balancer(id, act).expect("a queue that has a name")?))
    }

    fn push(&mut self, push: PreparedPush, reply: Reply<Receipt>) {
        let memory = self.memory_for_push(&push.queue, push.push_size.events, &push.record);
        if let Err(refusal) = self.admit(&push, memory) {
            if let Some(state) =
                self.ledger.find(&push.queue).ok().and_then(|id| self.leader.queues.get_mut(&id))
            {
                state.balancer.counters.refused += push.push_size.events;
            }
            return drop(reply.send(Err(refusal)));
        }
        let PreparedPush { queue: name, number, acks, record, bodies, .. } = push;
        let queue = self.ledger.queue_named(&name).ok();
        let leader = &mut *self.leader;
        leader.context.draft.add_encoded(&record, bodies.clone());
        leader.proposals.next.memory += memory;
        let ack = leader.push_acks.register(acks, name, queue, number);
        let reply = match ack.acks {
            Acks::None => reply.send(Ok(Receipt::default())).ok().and(None),
            _ => Some(reply),
        };
        leader
            .proposals
            .await_record(&leader.context.draft, RecordWaiter::Push { reply, bodies, ack });
    }

    /// The most memory that a record with so many new events can take in a queue.
    pub fn memory_for_push(&self, queue: &str, events: u64, record: &[u8]) -> u64 {
        let copies =
            self.ledger.queue_named(queue).map_or(0, |it| it.settings().widest_fan_out()) as u64;
        events * (EVENT_MEMORY + copies * OUTBOX_MEMORY) + record.len() as u64 * copies.max(1)
    }

    /// Refuses a push that was routed here before its queue was deleted, grew, or was created on other shards.
    pub fn check_route(&self, queue: &str, layout: TargetLayout) -> Result<(), Refusal> {
        self.check_generation(queue, layout.generation)?;
        match self.ledger.queue_named(queue) {
            Ok(queue) => self.check_count(queue, layout.count),
            Err(elsewhere) if elsewhere.code == Code::Unavailable => Err(elsewhere),
            Err(_) => Ok(()),
        }
    }

    /// Refuses a push if this server lacks disk, memory or replicas for it. It also refuses a push that the ledger
    /// is certain to refuse, which keeps that push out of the log.
    fn admit(&mut self, push: &PreparedPush, memory: u64) -> Result<(), Refusal> {
        self.check_route(&push.queue, push.layout).map_err(|stale| match push.follows {
            // The queue's new partitions know the producer.
            _ if stale.code == Code::Misrouted => stale,
            // Earlier batches of this stream were routed correctly, so the producer's sequence numbers were deleted
            // with the old queue. UNAVAILABLE would leave the producer unsure whether this batch is stored.
            true => Refusal::new(Code::OutOfSequence, format!("{stale}, under a new producer_id")),
            // The sender's catalog may just be lagging, and the queue may already have this batch. A new producer
            // id would store it twice.
            false => stale,
        })?;
        if push.has_timers {
            self.check_version(TENANT_VERSION, "a timer")?;
        }
        self.check_disk(push.size())?;
        self.leader.push_acks.check(push.acks)?;
        self.check_memory(memory)?;
        let queue = match self.ledger.queue_named(&push.queue) {
            Ok(queue) => queue,
            Err(_) if self.options.create_on_push && push.creates_queue => {
                return self.create_for_push(&push.queue);
            }
            Err(absent) => return Err(absent),
        };
        match push.number {
            _ if !push.refusable_as_whole => Ok(()),
            Some(number) if queue.has_stored(number) => Ok(()),
            // A numbered batch is stored as far as it fits, so it is refused only if nothing fits.
            Some(_) => {
                queue.check_room(PushSize { events: 1, bytes: 1, dedup_ids: 0 }, Origin::Producer)
            }
            None => queue.check_room(push.push_size, Origin::Producer),
        }
    }

    /// Checks that the memory budget has room for this many more bytes.
    pub fn check_memory(&self, bytes: u64) -> Result<(), Refusal> {
        self.check_memory_beyond_budget(bytes, 0)
    }

    /// Like [`Self::check_memory`], with so many eighths of the budget on top of it.
    pub fn check_memory_beyond_budget(&self, bytes: u64, eighths: u64) -> Result<(), Refusal> {
        let budget = self.options.memory_budget;
        // Unread replies count for at most a quarter of the budget, which leaves the rest to the lanes.
        let used = self.leader.memory + (self.options.replies.used() as u64).min(budget / 4);
        if used + self.leader.proposals.memory() + bytes
            > budget.saturating_add(budget / 8 * eighths)
        {
            let (used, budget) = (Size(used), Size(budget));
            let message = format!(
                "the server is at its memory budget ({used} of {budget}): add workers, or raise --memory-budget"
            );
            return Err(Refusal::new(Code::ServerFull, message));
        }
        Ok(())
    }

    fn check_has_workers(&self, name: &str) -> Result<(), Refusal> {
        match self.ledger.queue_named(name).is_ok_and(|queue| queue.settings().fans_out()) {
            true => Err(Refusal::fans_out(name)),
            false => Ok(()),
        }
    }

    fn pull(&mut self, session: SessionId, request: PullRequest, reply: Reply<Vec<Delivery>>) {
        let PullRequest { max_keys, max_events_per_key, has_other_leases, claim, .. } = request;
        if claim.is_some() && self.leader.context.version < CLAIM_VERSION {
            return drop(reply.send(Err(self.too_new("the SQS API"))));
        }
        if let Err(refusal) = self.check_has_workers(&request.queue) {
            return drop(reply.send(Err(refusal)));
        }
        let deadline = self.now + request.wait;
        let pull =
            Pull { id: session, max_keys, max_events_per_key, deadline, has_other_leases, claim };
        match self.with_named_balancer(&request.queue, |balancer| {
            balancer.pull(&request.worker, request.min_priority, pull)
        }) {
            Ok(worker_ref) => self.leader.sessions.open_pull(session, worker_ref, reply),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
    }

    fn settle(&mut self, queue: &str, mut settlement: Settlement, reply: Reply<Vec<Stale>>) {
        let settled = self.ledger.find(queue).and_then(|id| {
            self.check_tokens(queue, settlement.tokens())?;
            settlement_to_local(self.ledger.queue_named(queue)?, &mut settlement);
            self.settle_with_emits(id, None, &mut settlement)
        });
        match settled {
            Ok(stale) => self.when_durable(DurabilityWaiter::Settled(reply, stale)),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
    }

    fn change_claims(
        &mut self,
        queue: &str,
        mut changes: Vec<ClaimChange>,
        reply: Reply<Vec<ClaimOutcome>>,
    ) {
        if let Err(refusal) = self.check_tokens(queue, changes.iter().map(|change| change.token)) {
            return drop(reply.send(Err(refusal)));
        }
        if let Ok(queue) = self.ledger.queue_named(queue) {
            changes.iter_mut().for_each(|change| claim_change_to_local(queue, change));
        }
        let changed = self.with_named_balancer(queue, |balancer| {
            Ok(changes.iter().map(|change| balancer.change_claim(change)).collect())
        });
        match changed {
            Ok((_, outcomes)) => {
                self.when_durable(DurabilityWaiter::ClaimsChanged(reply, outcomes))
            }
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
    }

    fn join(&mut self, session: SessionId, queue: &str, mut hello: Hello, mut mailbox: Mailbox) {
        if let Some(resume) = &mut hello.resume {
            // Send pending effects first, so that those for the worker's previous stream do not reach this one.
            self.execute_effects();
            self.ledger.queue_named(queue).into_iter().for_each(|it| resume_to_local(it, resume));
        }
        let (queue, Joined { worker, grace, lost }) =
            match self.with_named_balancer(queue, |balancer| balancer.join(hello)) {
                Ok(joined) => joined,
                Err(refusal) => return mailbox.close(refusal),
            };
        let sessions = &mut self.leader.sessions;
        if let Some(earlier) = sessions.stream_of((queue, worker)) {
            let replaced = Refusal::new(Code::Unavailable, "this worker has opened another stream");
            sessions.close_stream(earlier, replaced);
        }
        mailbox.next_message().grace = Some(grace);
        sessions.open_stream(session, (queue, worker), mailbox);
        self.report_lost(session, queue, lost);
    }

    fn report_lost(
        &mut self,
        session: SessionId,
        queue: QueueId,
        tokens: impl IntoIterator<Item = Token>,
    ) {
        let Some(queue) = self.ledger.queue(queue) else { return };
        for token in tokens.into_iter().map(|token| token_to_external(queue, token)) {
            self.leader.sessions.send(session, |message| message.lost.push(token));
        }
    }

    fn report(
        &mut self,
        session: SessionId,
        sequence: u64,
        mut settlement: Settlement,
        drain: bool,
    ) {
        let Some((queue, worker)) = self.leader.sessions.stream_worker(session) else { return };
        self.ledger
            .queue(queue)
            .into_iter()
            .for_each(|it| settlement_to_local(it, &mut settlement));
        // Drain first, so that the releases in the same report count as handed back.
        if drain {
            self.with_balancer(queue, |balancer| balancer.drain(worker));
        }
        match self.settle_with_emits(queue, Some(worker), &mut settlement) {
            Ok(stale) => self.report_lost(session, queue, stale.iter().map(|it| it.token)),
            Err(refusal) => return self.break_stream(session, refusal),
        }
        if drain || !settlement.renewals.is_empty() {
            self.leader.context.draft.cancel_delay();
        }
        if sequence > 0 {
            self.when_durable_lazily(DurabilityWaiter::Confirm(session, sequence));
        }
    }

    fn leave(&mut self, session: SessionId, end: StreamEnd) {
        if let Some((queue, worker)) = self.leader.sessions.pull_worker(session) {
            self.with_balancer(queue, |balancer| balancer.close_pull(worker, session));
        } else if let Some((queue, worker)) = self.leader.sessions.stream_worker(session) {
            self.with_balancer(queue, |balancer| balancer.leave(worker, end));
            match end {
                StreamEnd::Closed => self.when_durable(DurabilityWaiter::EndStream(session)),
                StreamEnd::Broken | StreamEnd::ByServer => self.leader.sessions.end_stream(session),
            }
        }
    }
}
