//! A shard while it leads: applying its own batches, and stepping its balancers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::cache::Cache;
use super::courier::Courier;
use super::journal::{Asker, Follower, Journal};
use super::promises::Promises;
use super::session::Sessions;
use super::settings::Members;
use super::{Effects, Options, Reply};
use crate::balancer::{Balancer, Context, Effect, Turn};
use crate::batch::Batch;
use crate::ledger::{
    Answer, Applied, Code, Draft, Epoch, EventId, Exception, LaneId, Ledger, MapChange, QueueId,
    Record, Refusal, TOKEN_BLOCK, Time, Unreadable,
};
use crate::limits::BATCH_BYTES;

/// While this many batches are in flight, small ones wait and grow: each batch has a fixed cost.
const PIPELINE: usize = 4;

/// A queue's balancer, and what the shard keeps track of for it.
#[derive(Default)]
pub(super) struct Desk {
    pub balancer: Balancer,
    /// Who waits for each of its jobs, oldest first.
    pub job_replies: VecDeque<Reply<u64>>,
    wake: Option<Time>,
    memory: u64,
    stirred: bool,
    /// What the batch that is being applied has changed.
    touched: Vec<LaneId>,
    everything: bool,
}

impl Desk {
    fn fail_jobs(&mut self, refusal: &Refusal) {
        self.job_replies.drain(..).for_each(|reply| _ = reply.send(Err(refusal.clone())));
    }
}

pub(super) type Desks = BTreeMap<QueueId, Desk>;

pub(super) struct Leader {
    pub context: Context,
    pub journal: Journal,
    pub promises: Promises,
    pub desks: Desks,
    pub sessions: Sessions,
    pub courier: Courier,
    pub cache: Cache,
    /// Until when it has proof that it leads.
    pub mandate: Time,
    /// The sum over the desks.
    pub memory: u64,
    /// The queues that have had input since the last step.
    stirred: Vec<QueueId>,
    wakes: BTreeSet<(Time, QueueId)>,
    effects: Vec<(QueueId, Effect)>,
    /// The balancers of deleted queues.
    garbage: Vec<Box<dyn Send>>,
    asked_for_tokens: bool,
    last_step: Time,
    /// When the draft is due, if it is only waiting for company.
    draft_due: Option<Time>,
}

impl Leader {
    pub fn new(epoch: Epoch, options: &Options) -> Self {
        let mut draft = Draft::new(epoch, 1, EventId(0));
        draft.add(&Record::Takeover);
        let mut context = Context::new(draft, options.seed ^ epoch.term);
        context.replies = options.replies.clone();
        Self {
            context,
            journal: Journal::default(),
            promises: Promises::default(),
            desks: Desks::new(),
            sessions: Sessions::default(),
            courier: Courier::new(epoch.run),
            cache: Cache::new(options.cache_bytes),
            mandate: Time::ZERO,
            memory: 0,
            stirred: Vec::new(),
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

    /// Whether this is the number of its oldest batch in flight.
    pub fn awaits(&self, sequence: u64) -> bool {
        sequence == self.context.applied + 1
    }

    pub fn is_serving(&self) -> bool {
        self.context.applied > 0
    }

    pub fn has_room(&self) -> bool {
        self.journal.has_room(&self.context.draft)
            && self.courier.has_room()
            && self.promises.has_room()
    }

    pub fn next_wake(&self) -> Option<Time> {
        [self.wakes.first().map(|(due, _)| *due), self.cache.next_trim(), self.draft_due]
            .into_iter()
            .flatten()
            .min()
    }

    /// Fails all who wait, and returns the balancers for the caller to drop.
    pub fn abdicate(mut self, cause: &str) -> Desks {
        let message = format!("{cause}. A write may or may not be stored: try again");
        let refusal = Refusal::new(Code::Unavailable, message);
        self.sessions.close_where(|_| true, &refusal);
        self.courier.fail(&refusal);
        self.promises.fail(&refusal);
        self.journal.fail(&refusal);
        self.desks.values_mut().for_each(|desk| desk.fail_jobs(&refusal));
        self.desks
    }

    pub fn check_invariants(&self, ledger: &Ledger) {
        for (id, desk) in self.desks.iter().filter(|(_, desk)| !desk.stirred) {
            desk.balancer.check_invariants(
                ledger.queue(*id).expect("a desk's queue"),
                self.context.applied,
                self.last_step,
            );
        }
        assert!(!self.is_serving() || self.desks.len() == ledger.queues().len());
    }

    fn stir(&mut self, id: QueueId) -> &mut Desk {
        let desk = self.desks.entry(id).or_default();
        if !std::mem::replace(&mut desk.stirred, true) {
            self.stirred.push(id);
        }
        desk
    }
}

/// A leader at work, with everything that it may touch.
pub(super) struct Reign<'a> {
    pub leader: &'a mut Leader,
    pub ledger: &'a mut Ledger,
    pub options: &'a Options,
    pub members: &'a Members,
    pub disk_room: u64,
    pub now: Time,
}

impl Reign<'_> {
    /// Gives a queue's balancer input, to be followed up in the next step. `None` if the queue is gone.
    pub fn turn<T>(&mut self, id: QueueId, act: impl FnOnce(&mut Turn<'_>) -> T) -> Option<T> {
        self.ledger.queue(id)?;
        self.leader.stir(id);
        self.quiet_turn(id, act)
    }

    /// The same for input that cannot make anything ready.
    pub fn quiet_turn<T>(
        &mut self,
        id: QueueId,
        act: impl FnOnce(&mut Turn<'_>) -> T,
    ) -> Option<T> {
        let Leader { desks, context, effects, .. } = &mut *self.leader;
        let result = act(&mut desks.get_mut(&id)?.balancer.turn(
            self.ledger.queue_mut(id)?,
            context,
            self.now,
        ));
        effects.extend(context.effects.drain(..).map(|effect| (id, effect)));
        Some(result)
    }

    pub fn is_mandated(&self) -> bool {
        self.now < self.leader.mandate
    }

    pub fn step(&mut self) -> Effects {
        let mandated = self.is_mandated();
        if !std::mem::replace(&mut self.leader.context.mandated, mandated) && mandated {
            self.stir_all();
        }
        let since = self.leader.context.blocked_since.unwrap_or(self.now);
        self.leader.context.blocked_since = Some(since).filter(|_| !self.leader.has_room());
        if self.leader.is_serving() {
            self.raise_version();
        }
        while let Some(&(_, id)) = self.leader.wakes.first().filter(|(due, _)| *due <= self.now) {
            self.leader.wakes.pop_first();
            self.leader.stir(id).wake = None;
        }
        // Sending can fail and free a lane, and a worker that does not read is dropped: both make more to do.
        loop {
            for id in std::mem::take(&mut self.leader.stirred) {
                self.advance(id);
            }
            self.carry_out_effects();
            self.flush_outboxes();
            if self.leader.stirred.is_empty() {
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
        let (journal, draft) = (&mut leader.journal, &mut leader.context.draft);
        leader.draft_due = Some(journal.proposed + draft.patience().min(self.options.ack_gap))
            .filter(|due| self.now < *due && !journal.forced);
        let waits = leader.draft_due.is_some() || journal.in_flight() >= PIPELINE;
        if !waits || draft.size() >= BATCH_BYTES {
            journal.propose(draft, self.now);
        }
        leader.cache.trim(self.now);
        leader.last_step = self.now;
        Effects {
            proposals: std::mem::take(&mut leader.journal.proposals),
            fetches: std::mem::take(&mut leader.courier.fetches),
            notes: std::mem::take(&mut leader.context.notes),
            garbage: std::mem::take(&mut leader.garbage),
        }
    }

    pub fn carry_out_effects(&mut self) {
        for (queue, effect) in std::mem::take(&mut self.leader.effects) {
            self.carry_out(queue, effect);
        }
    }

    fn advance(&mut self, id: QueueId) {
        if self.quiet_turn(id, |turn| turn.advance()).is_none() {
            return;
        }
        let Leader { desks, wakes, memory, context, .. } = &mut *self.leader;
        let (Some(desk), Some(queue)) = (desks.get_mut(&id), self.ledger.queue(id)) else { return };
        let wake = desk.balancer.next_wake(queue, context.applied, self.now);
        if wake != desk.wake {
            desk.wake.map(|old| wakes.remove(&(old, id)));
            wakes.extend(wake.map(|new| (new, id)));
        }
        *memory = *memory + queue.memory() - desk.memory;
        (desk.wake, desk.memory, desk.stirred) = (wake, queue.memory(), false);
    }

    fn stir_all(&mut self) {
        for id in self.leader.desks.keys().copied().collect::<Vec<_>>() {
            self.leader.stir(id);
        }
    }

    /// Applies its oldest batch in flight, and answers those who waited for it.
    pub fn commit(&mut self, batch: &Batch) -> Result<(), Unreadable> {
        let (header, records) = self.ledger.begin(batch)?;
        let mut records = records.expect("its own batches follow each other");
        let mut flight = self.leader.journal.land();
        let (mut position, mut touched) = (0, Vec::new());
        while let Some((record, first_id)) = records.read()? {
            let (takeover, tokens) =
                (matches!(record, Record::Takeover), matches!(record, Record::Tokens));
            let raised = matches!(record, Record::Map(MapChange::Raise(_)));
            let upgraded = matches!(record, Record::Version(_));
            let applied = self.ledger.apply(record, first_id, &mut touched);
            if takeover {
                self.take_over();
            } else if upgraded {
                self.ledger.queues().for_each(|it| self.leader.stir(it.id()).everything = true);
            } else if raised {
                self.start_token_block();
            } else if tokens {
                self.leader.context.tokens.end = self.ledger.token_ceiling();
                // With no tokens left to reserve, asking again would never end.
                self.leader.asked_for_tokens = self.ledger.tokens_are_spent();
                self.stir_all();
            } else if let Some(id) = applied.queue {
                self.note_change(id, &applied, &mut touched);
            }
            if let Some((_, asker)) = flight.askers.pop_front_if(|(at, _)| *at == position) {
                self.answer(asker, applied, first_id);
            }
            position += 1;
        }

        // Only now, with the whole batch applied, may its lanes move.
        self.leader.context.applied = header.sequence;
        for id in self.leader.stirred.clone() {
            let Some(desk) = self.leader.desks.get_mut(&id) else { continue };
            let (touched, everything) =
                (std::mem::take(&mut desk.touched), std::mem::take(&mut desk.everything));
            self.quiet_turn(id, |turn| {
                if everything {
                    turn.touch_all();
                }
                turn.touch(touched);
            });
        }
        self.release_held_deliveries();
        flight.followers.into_iter().for_each(|follower| self.tell(follower));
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

    fn take_over(&mut self) {
        self.start_token_block();
        // Only now is it known which ids earlier leaders used.
        self.leader.context.draft = Draft::new(self.leader.epoch(), 2, self.ledger.next_id());
        self.leader.context.version = self.ledger.version();
        for id in self.ledger.queues().map(|queue| queue.id()).collect::<Vec<_>>() {
            self.turn(id, |turn| turn.take_over());
            self.leader.stir(id).everything = true;
        }
        self.raise_version();
    }

    fn note_change(&mut self, id: QueueId, applied: &Applied, touched: &mut Vec<LaneId>) {
        if let Some(queue) = self.ledger.queue(id) {
            let desk = self.leader.stir(id);
            if matches!(applied.answer, Ok(Answer::Pushed(_))) {
                desk.balancer.pass_over_waiting(queue, touched);
            }
            desk.touched.append(touched);
            desk.everything |= applied.everything;
        } else if let Some(mut desk) = self.leader.desks.remove(&id) {
            self.leader.memory -= desk.memory;
            desk.wake.map(|wake| self.leader.wakes.remove(&(wake, id)));
            let deleted = Refusal::new(Code::QueueNotFound, "the queue has been deleted");
            self.leader.sessions.close_where(|queue| queue == id, &deleted);
            desk.fail_jobs(&deleted);
            self.leader.garbage.push(Box::new(desk));
        }
    }

    fn answer(&mut self, asker: Asker, applied: Applied, first_id: EventId) {
        match (asker, applied.answer) {
            (Asker::Command(reply), answer) => {
                _ = reply.send(
                    answer.map(|answer| if let Answer::Count(count) = answer { count } else { 0 }),
                );
            }
            (Asker::Push { reply, bodies, promise }, answer) => {
                let mut receipt = answer.map(|answer| {
                    if let Answer::Pushed(receipt) = answer { receipt } else { <_>::default() }
                });
                let count = bodies.count();
                let (duplicates, refused) = match &receipt {
                    // A batch that was sent again is answered with the ids of its first time.
                    Ok(receipt) if receipt.first_id != first_id => (count, 0),
                    Ok(receipt) => {
                        let duplicates = receipt
                            .exceptions
                            .iter()
                            .filter(|(_, it)| matches!(it, Exception::Duplicate(_)))
                            .count();
                        (duplicates as u32, (receipt.exceptions.len() - duplicates) as u32)
                    }
                    Err(_) => (0, count),
                };
                if let Some(desk) = applied.queue.and_then(|id| self.leader.desks.get_mut(&id)) {
                    let counters = &mut desk.balancer.counters;
                    counters.pushed += u64::from(count - duplicates - refused);
                    counters.duplicates += u64::from(duplicates);
                    counters.refused += u64::from(refused);
                }
                self.leader.cache.insert(first_id, bodies, count - duplicates - refused, self.now);
                if let (Ok(receipt), Some(queue)) = (&mut receipt, applied.queue) {
                    super::parts::show_receipt(&self.part(queue), receipt);
                }
                let proposal = self.leader.context.applied + 1;
                self.leader.promises.keep(promise, proposal, reply, receipt);
            }
        }
    }

    /// Tells a follower once all that has been accepted so far is durable.
    pub fn when_durable(&mut self, follower: Follower) {
        self.leader.context.draft.hurry();
        self.in_due_course(follower);
    }

    /// The same for one who goes on working meanwhile.
    pub fn in_due_course(&mut self, follower: Follower) {
        let leader = &mut *self.leader;
        // Without proof of leadership, committing a batch is that proof.
        leader.journal.forced |= leader.mandate <= self.now;
        if let Some(follower) = leader.journal.follow(&leader.context.draft, follower) {
            self.tell(follower);
        }
    }

    fn tell(&mut self, follower: Follower) {
        match follower {
            Follower::Settled(reply, stale) => _ = reply.send(Ok(stale)),
            Follower::Confirm(session, sequence) => {
                self.leader.sessions.write(session, |outbox| outbox.confirm(sequence))
            }
            Follower::Goodbye(session) => self.leader.sessions.end_stream(session),
        }
    }
}
