//! Applies a leader's own batch once it is committed, tells the balancers what changed, and answers the requests
//! that waited for the batch.

use std::sync::Arc;

use super::Reply;
use super::external_ids::receipt_to_external;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use crate::batch::{Batch, Bodies};
use crate::catalog::CatalogChange;
use crate::ledger::{
    Answer, Applied, BatchBuilder, Code, EventId, LaneChange, LaneId, NotStored, Outcome, Parcel,
    QueueChange, QueueId, Receipt, Record, Refusal, TOKEN_BLOCK, Unreadable,
};

/// What a queue's balancer must know about a record, beyond the lanes that it has touched.
enum Change<'a> {
    /// It has only added events to lanes.
    Push,
    Tenant(&'a str),
    Timers,
    Schedule,
    Superseded,
    Settings,
    /// An ack of this key has emitted events.
    Emit(&'a str),
    /// These events have left the outbox, for their queue or for the dead letters.
    Forwarded(Vec<EventId>),
    Undeliverable(Vec<EventId>),
    /// A parcel has been packed for the child with this index.
    Packed(u32),
    Opened,
    Arrived(Arc<Parcel>),
    Other,
}

impl<'a> Change<'a> {
    fn of(record: &Record<'a>) -> Self {
        match record {
            Record::Push(_) => Self::Push,
            Record::Transfer(_, timers, _) if timers.is_empty() => Self::Push,
            Record::Emit(_, key, _) => Self::Emit(key),
            Record::Queue(_, QueueChange::Set(_)) => Self::Settings,
            Record::Queue(_, QueueChange::Forwarded(_, ids)) => Self::Forwarded(ids.clone()),
            Record::Queue(_, QueueChange::Undeliverable { ids, .. }) => {
                Self::Undeliverable(ids.clone())
            }
            Record::Queue(_, QueueChange::Tenant(name, _)) => Self::Tenant(name),
            Record::Queue(_, QueueChange::Fire(_)) => Self::Timers,
            Record::Queue(_, QueueChange::FireSchedule { .. }) => Self::Schedule,
            Record::Queue(_, QueueChange::Pack(child, _)) => Self::Packed(*child),
            Record::Queue(_, QueueChange::Open { .. }) => Self::Opened,
            Record::Queue(_, QueueChange::Parcel(parcel)) => Self::Arrived(parcel.clone()),
            Record::Lane(_, _, LaneChange::DropSuperseded(_)) => Self::Superseded,
            _ => Self::Other,
        }
    }
}

impl ActiveLeader<'_> {
    /// Applies the oldest uncommitted batch, and answers the requests that waited for it.
    pub fn apply_committed(&mut self, batch: &Batch) -> Result<(), Unreadable> {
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
                Record::Queue(_, QueueChange::PrepareSplit(_)) => Some(|this| {
                    this.start_token_block();
                    this.mark_all_dirty();
                }),
                _ => None,
            };
            let change = Change::of(&record);
            let applied = self.ledger.apply(record, first_id, &mut touched);
            if let Some(after_apply) = after_apply {
                after_apply(self);
            } else if let Some(id) = applied.queue {
                self.note_change(id, change, &applied, &mut touched);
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
            let (touched, touched_all) =
                (std::mem::take(&mut state.touched), std::mem::take(&mut state.touched_all));
            self.with_balancer_unscheduled(id, |balancer| {
                if touched_all {
                    balancer.place_all_lanes();
                }
                balancer.place_lanes(touched);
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
        self.ledger
            .queues()
            .for_each(|queue| self.leader.mark_dirty(queue.id()).touched_all = true);
    }

    fn take_over(&mut self) {
        self.start_token_block();
        // The ids that earlier leaders used are known only once the takeover is applied.
        self.leader.context.draft =
            BatchBuilder::new(self.leader.epoch(), 2, self.ledger.next_id());
        self.leader.context.version = self.ledger.version();
        for (id, outbox) in
            self.ledger.queues().map(|it| (it.id(), it.outbox().size())).collect::<Vec<_>>()
        {
            self.leader.mark_dirty(id).outbox_events = outbox.events;
            self.with_balancer(id, |balancer| balancer.take_over());
        }
        self.rescan_all();
        self.raise_version();
    }

    fn note_change(
        &mut self,
        id: QueueId,
        change: Change<'_>,
        applied: &Applied,
        touched: &mut Vec<LaneId>,
    ) {
        match (&change, &applied.answer) {
            (Change::Tenant(name), _) => _ = self.with_balancer(id, |it| it.tenant_changed(name)),
            (Change::Timers, _) => _ = self.with_balancer(id, |it| it.timers_fired(touched)),
            (Change::Emit(key), Ok(Answer::Emitted(ids))) => {
                self.with_balancer(id, |balancer| {
                    balancer.note_emitter(key);
                    balancer.stall(key, ids, touched);
                });
            }
            (Change::Packed(child), _) => _ = self.with_balancer(id, |it| it.packed(*child)),
            (Change::Opened, _) => _ = self.with_balancer(id, |it| it.opened()),
            (Change::Arrived(parcel), Ok(_)) => {
                self.with_balancer(id, |it| it.arrived(parcel, touched));
            }
            (Change::Forwarded(ids) | Change::Undeliverable(ids), _) => {
                self.with_balancer(id, |it| it.end_stalls(ids, touched));
            }
            (Change::Settings, _) => self.dismiss_workers_of_fan_out(id),
            _ => {}
        }
        if let Some(queue) = self.ledger.queue(id) {
            let state = self.leader.mark_dirty(id);
            state.balancer.timers_may_be_due(self.ledger.time());
            let counters = &mut state.balancer.counters;
            match (change, &applied.answer) {
                (Change::Push, _) => state.balancer.drop_unchanged(queue, touched),
                (Change::Timers | Change::Schedule, Ok(Answer::Count(count))) => {
                    counters.fired += count
                }
                (Change::Superseded, Ok(Answer::Count(count))) => counters.superseded += count,
                (Change::Forwarded(_), Ok(Answer::Count(count))) => counters.forwarded += count,
                (Change::Undeliverable(_), Ok(Answer::Count(count))) => {
                    counters.dead_lettered += count
                }
                _ => {}
            }
            let before = std::mem::replace(&mut state.outbox_events, queue.outbox().size().events);
            state.balancer.counters.emitted += state.outbox_events.saturating_sub(before);
            state.touched.append(touched);
            state.touched_all |= applied.touched_all;
        } else if let Some(mut state) = self.leader.queues.remove(&id) {
            self.leader.memory -= state.memory;
            state.wake.map(|wake| self.leader.wakes.remove(&(wake, id)));
            let deleted = Refusal::new(Code::QueueNotFound, "the queue has been deleted");
            self.leader.sessions.close_where(|queue| queue == id, &deleted);
            state.fail_jobs(&deleted);
            self.leader.garbage.push(Box::new(state));
        }
    }

    fn dismiss_workers_of_fan_out(&mut self, id: QueueId) {
        let Some(queue) = self.ledger.queue(id).filter(|it| it.settings().fans_out()) else {
            return;
        };
        let refusal = Refusal::fans_out(queue.name());
        for session in self.leader.sessions.streams_of(id) {
            self.break_stream(session, refusal.clone());
        }
    }

    /// Caches the bodies of `stored` new events until each has been sent, to a worker or to all of its targets.
    fn cache(&mut self, queue: Option<QueueId>, first_id: EventId, bodies: Bodies, stored: u32) {
        let queue = queue.and_then(|id| self.ledger.queue(id));
        let sends = queue.map_or(1, |queue| queue.settings().fan_out.0.len().max(1));
        self.leader.cache.insert(first_id, bodies, stored * sends as u32, self.now);
    }

    fn answer_transfer(
        &mut self,
        reply: Reply<Outcome>,
        bodies: Bodies,
        applied: Applied,
        first_id: EventId,
    ) {
        let Ok(Answer::Received(outcome, stored)) = applied.answer else {
            return drop(applied.answer.map_err(|refusal| reply.send(Err(refusal))));
        };
        let state = applied.queue.and_then(|id| self.leader.queues.get_mut(&id));
        if let Some(state) = state.filter(|_| bodies.count() > 0) {
            state.balancer.counters.pushed += u64::from(stored);
            state.balancer.counters.duplicates += outcome.taken.len() as u64 - u64::from(stored);
        }
        self.cache(applied.queue, first_id, bodies, stored);
        _ = reply.send(Ok(outcome));
    }

    fn answer(&mut self, waiter: RecordWaiter, applied: Applied, first_id: EventId) {
        let count = |answer| if let Answer::Count(count) = answer { count } else { 0 };
        let (reply, bodies, ack) = match waiter {
            RecordWaiter::Command(reply) => return drop(reply.send(applied.answer.map(count))),
            RecordWaiter::Fire(bodies) => {
                let fired = applied.answer.map_or(0, count) as u32;
                return self.cache(applied.queue, first_id, bodies, fired);
            }
            RecordWaiter::Emit(first_id, bodies) => {
                let count = bodies.count();
                return self.cache(None, first_id, bodies, count);
            }
            RecordWaiter::Transfer(reply, bodies) => {
                return self.answer_transfer(reply, bodies, applied, first_id);
            }
            RecordWaiter::Shipment(reply, session) => {
                return match (applied.answer, applied.queue) {
                    (Ok(_), Some(id)) => self.answer_shipment(id, session, reply),
                    (answer, _) => drop(answer.map_err(|refusal| reply.send(Err(refusal)))),
                };
            }
            RecordWaiter::Push { reply, bodies, ack } => (reply, bodies, ack),
        };
        let mut receipt = applied.answer.map(|answer| match answer {
            Answer::Pushed(receipt) => receipt,
            _ => Receipt::default(),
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
        self.cache(applied.queue, first_id, bodies, stored);
        if let (Ok(receipt), Some(queue)) =
            (&mut receipt, applied.queue.and_then(|id| self.ledger.queue(id)))
        {
            receipt_to_external(queue, receipt);
        }
        self.leader.push_acks.applied(ack, self.leader.context.applied + 1, reply, receipt);
    }
}
