//! Taking in a request: refusing it, answering it, or putting it in the next batch.

use super::journal::{Asker, Follower};
use super::leader::Reign;
use super::parts::{own_resume, own_settlement, show_token};
use super::{Acks, Delivery, Outbox, PreparedPush, PullRequest, Reply, Request, SessionId, View};
use crate::balancer::{Hello, Joined, Parting, Pull, PullId, Settlement, Stale, Turn};
use crate::ledger::{Code, Demand, QueueId, Receipt, Refusal, Size};
use crate::limits::BATCH_BYTES;

/// The most memory that one event can take beyond its part of the record: a slot, a lane and a dedup id.
const EVENT_MEMORY: u64 = 352;

impl Reign<'_> {
    pub fn request(&mut self, request: Request) {
        match request {
            Request::Push(push, reply) => self.push(push, reply),
            Request::Pull(session, pull, reply) => self.pull(session, pull, reply),
            Request::Settle { queue, settlement, reply } => self.settle(&queue, settlement, reply),
            Request::Join { session, queue, generation, hello, outbox } => {
                match self.check_generation(&queue, generation) {
                    Ok(()) => self.join(session, &queue, hello, outbox),
                    Err(refusal) => outbox.close(refusal),
                }
            }
            Request::Allow(session, allowance, sequence) => {
                if let Some((queue, worker)) = self.leader.sessions.stream_seat(session) {
                    self.turn(queue, |turn| turn.allow(worker, allowance));
                    if sequence > 0 {
                        self.when_durable(Follower::Confirm(session, sequence));
                    }
                }
            }
            Request::ChangeMap(change, reply) => self.change_map(change, reply),
            Request::Report { session, sequence, settlement, drain } => {
                self.report(session, sequence, settlement, drain)
            }
            Request::Leave(session, parting) => self.leave(session, parting),
            Request::Command { queue, command, reply } => self.command(&queue, command, reply),
            Request::Read(ids, reply) => {
                self.leader.courier.read(ids.into_iter().map(|id| id.0).collect(), reply)
            }
            Request::Inspect(inspect) => {
                inspect(Ok(View { ledger: self.ledger, desks: &self.leader.desks, now: self.now }))
            }
        }
        if self.leader.context.draft.size() >= BATCH_BYTES {
            self.leader.journal.propose(&mut self.leader.context.draft, self.now);
        }
    }

    /// Gives the balancer of a queue that is named input.
    pub fn named_turn<T>(
        &mut self,
        name: &str,
        act: impl FnOnce(&mut Turn<'_>) -> Result<T, Refusal>,
    ) -> Result<(QueueId, T), Refusal> {
        let id = self.ledger.find(name)?;
        Ok((id, self.turn(id, act).expect("a queue that has a name")?))
    }

    fn push(&mut self, push: PreparedPush, reply: Reply<Receipt>) {
        let memory = push.demand.events * EVENT_MEMORY + push.record.len() as u64;
        if let Err(refusal) = self.admit(&push, memory) {
            if let Some(desk) =
                self.ledger.find(&push.queue).ok().and_then(|id| self.leader.desks.get_mut(&id))
            {
                desk.balancer.counters.refused += push.demand.events;
            }
            return drop(reply.send(Err(refusal)));
        }
        let PreparedPush { queue: name, number, acks, record, bodies, .. } = push;
        let queue = self.ledger.find(&name).ok().and_then(|id| self.ledger.queue(id));
        let leader = &mut *self.leader;
        leader.context.draft.add_encoded(&record, bodies.clone());
        leader.journal.next.memory += memory;
        let promise = leader.promises.make(acks, name, queue, number);
        let reply = match promise.acks {
            Acks::None => reply.send(Ok(Receipt::default())).ok().and(None),
            _ => Some(reply),
        };
        leader.journal.ask(&leader.context.draft, Asker::Push { reply, bodies, promise });
    }

    /// Refuses a push that was routed here before its queue was deleted, or was made in the pool.
    fn check_route(&self, push: &PreparedPush) -> Result<(), Refusal> {
        self.check_generation(&push.queue, push.generation)?;
        match self.ledger.find(&push.queue) {
            Err(elsewhere) if elsewhere.code == Code::Unavailable => Err(elsewhere),
            _ => Ok(()),
        }
    }

    /// Refuses what only this server can judge, and spares the log what the ledger is sure to refuse.
    fn admit(&mut self, push: &PreparedPush, memory: u64) -> Result<(), Refusal> {
        self.check_route(push).map_err(|stale| match push.follows {
            // The stream's route was right, so the producer's numbers went with the old queue. UNAVAILABLE would
            // leave it in doubt of this batch.
            true => Refusal::new(Code::OutOfSequence, format!("{stale}, under a new producer_id")),
            // The gateway's map may only trail, while the queue has this very batch: a new id would repeat it.
            false => stale,
        })?;
        self.check_disk(push.size())?;
        self.leader.promises.check(push.acks)?;
        let budget = self.options.memory_budget;
        // Unread replies never take the lanes' three quarters.
        let used = self.leader.memory + (self.options.replies.used() as u64).min(budget / 4);
        if used + self.leader.journal.memory() + memory > budget {
            let (used, budget) = (Size(used), Size(budget));
            let message = format!(
                "the server is at its memory budget ({used} of {budget}): add workers, or raise --memory-budget"
            );
            return Err(Refusal::new(Code::ServerFull, message));
        }
        let queue = match self.ledger.find(&push.queue) {
            Ok(id) => self.ledger.queue(id).expect("a queue that has a name"),
            Err(_) if self.options.create_on_push => return self.create_for_push(&push.queue),
            Err(absent) => return Err(absent),
        };
        match push.number {
            _ if !push.plain => Ok(()),
            Some(number) if queue.has_stored(number) => Ok(()),
            Some(_) => queue.check_room(Demand { events: 1, bytes: 1, dedup_ids: 0 }),
            None => queue.check_room(push.demand),
        }
    }

    /// What is in flight counts too: the log must write it before any ack that could make room.
    pub fn check_disk(&self, bytes: usize) -> Result<(), Refusal> {
        let in_flight = self.leader.journal.bytes(&self.leader.context.draft);
        match (in_flight + bytes) as u64 > self.disk_room {
            true => Err(Refusal::new(
                Code::ServerFull,
                "the server's disk is full: add workers, or free some space",
            )),
            false => Ok(()),
        }
    }

    fn pull(&mut self, session: SessionId, request: PullRequest, reply: Reply<Vec<Delivery>>) {
        let PullRequest {
            queue,
            worker,
            max_keys,
            max_events_per_key,
            min_priority,
            wait,
            accompanied,
        } = request;
        let pull = Pull {
            id: PullId(session.0),
            max_keys,
            max_events_per_key,
            deadline: self.now + wait,
            accompanied,
        };
        match self.named_turn(&queue, |turn| turn.pull(&worker, min_priority, pull)) {
            Ok(seat) => self.leader.sessions.open_pull(session, seat, reply),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
    }

    fn settle(&mut self, queue: &str, mut settlement: Settlement, reply: Reply<Vec<Stale>>) {
        if let Ok(id) = self.ledger.find(queue) {
            own_settlement(&self.part(id), &mut settlement);
        }
        match self.named_turn(queue, |turn| turn.settle(None, &settlement)) {
            Ok((_, stale)) => self.when_durable(Follower::Settled(reply, stale)),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
    }

    fn join(&mut self, session: SessionId, queue: &str, mut hello: Hello, mut outbox: Outbox) {
        if let (Ok(id), Some(resume)) = (self.ledger.find(queue), &mut hello.resume) {
            // What was meant for the worker's earlier stream must not reach this one.
            self.carry_out_effects();
            own_resume(&self.part(id), resume);
        }
        let (queue, Joined { worker, grace, lost }) =
            match self.named_turn(queue, |turn| turn.join(hello)) {
                Ok(joined) => joined,
                Err(refusal) => return outbox.close(refusal),
            };
        let (part, sessions) = (self.part(queue), &mut self.leader.sessions);
        if let Some(earlier) = sessions.stream_of((queue, worker)) {
            let replaced = Refusal::new(Code::Unavailable, "this worker has opened another stream");
            sessions.close_stream(earlier, replaced);
        }
        outbox.grace(grace);
        sessions.open_stream(session, (queue, worker), outbox);
        sessions.write(session, |outbox| {
            lost.into_iter().for_each(|token| outbox.lose(show_token(&part, token)))
        });
    }

    fn report(
        &mut self,
        session: SessionId,
        sequence: u64,
        mut settlement: Settlement,
        drain: bool,
    ) {
        let Some((queue, worker)) = self.leader.sessions.stream_seat(session) else { return };
        let part = self.part(queue);
        own_settlement(&part, &mut settlement);
        let settled = self.turn(queue, |turn| {
            // First, so that the releases that come with it count as handed back.
            if drain {
                turn.drain(worker);
            }
            turn.settle(Some(worker), &settlement)
        });
        match settled {
            Some(Ok(stale)) => stale.iter().for_each(|it| {
                self.leader
                    .sessions
                    .write(session, |outbox| outbox.lose(show_token(&part, it.token)))
            }),
            Some(Err(refusal)) => return self.break_stream(session, refusal),
            None => return,
        }
        if drain || !settlement.renewals.is_empty() {
            self.leader.context.draft.hurry();
        }
        if sequence > 0 {
            self.in_due_course(Follower::Confirm(session, sequence));
        }
    }

    fn leave(&mut self, session: SessionId, parting: Parting) {
        if let Some((queue, worker)) = self.leader.sessions.pull_seat(session) {
            self.turn(queue, |turn| turn.close_pull(worker, PullId(session.0)));
        } else if let Some((queue, worker)) = self.leader.sessions.stream_seat(session) {
            self.turn(queue, |turn| turn.leave(worker, parting));
            match parting {
                Parting::Closed => self.when_durable(Follower::Goodbye(session)),
                Parting::Broken | Parting::Cut => self.leader.sessions.end_stream(session),
            }
        }
    }
}
