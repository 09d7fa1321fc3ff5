//! Executes the balancers' effects. Most of the work is finding the bodies for granted runs, and sending them to
//! workers.

use bytes::Bytes;

use super::delivery_queue::{FetchTarget, PendingDelivery};
use super::external_ids::{deliveries_to_external, token_to_external};
use super::leader::ActiveLeader;
use super::{Delivery, Envelope, Outgoing, SessionId};
use crate::balancer::{Effect, Note, Run, StreamEnd};
use crate::batch::Damage;
use crate::ledger::{Code, Queue, QueueId, Refusal};
use crate::reply_budget::{Charge, with_guard};

impl ActiveLeader<'_> {
    pub fn execute_effects(&mut self) {
        for (queue, effect) in std::mem::take(&mut self.leader.effects) {
            self.execute_effect(queue, effect);
        }
    }

    fn execute_effect(&mut self, queue: QueueId, effect: Effect) {
        let partition = self.partition(queue);
        let (sessions, source) = (&mut self.leader.sessions, self.ledger.queue(queue));
        let external = |token| source.map_or(token, |queue| token_to_external(queue, token));
        let mut send = |worker, set: &dyn Fn(&mut Outgoing)| {
            if let Some(session) = sessions.stream_of((queue, worker)) {
                sessions.send(session, set);
            }
        };
        match effect {
            Effect::Lost(worker, token) => send(worker, &|it| it.lost.push(external(token))),
            Effect::Recall(worker, token) => send(worker, &|it| it.recalled.push(external(token))),
            Effect::Drain(worker) => send(worker, &|it| it.drain = true),
            Effect::Grace(worker, grace) => send(worker, &|it| it.grace = Some(grace)),
            Effect::CreditRequest(worker, request) => {
                send(worker, &|it| it.credit_request = Some(request))
            }
            Effect::JobDone(count) => {
                let state = self.leader.queues.get_mut(&queue);
                if let Some(reply) = state.and_then(|state| state.job_replies.pop_front()) {
                    _ = reply.send(Ok(count));
                }
            }
            Effect::Peer(to, message) if to == partition.index() => {
                self.with_balancer(queue, |balancer| balancer.receive(message));
            }
            Effect::Peer(to, message) => {
                let (generation, queue) = (partition.generation, self.ledger.queue(queue));
                let address =
                    |it: &Queue| Envelope { queue: it.name().into(), generation, to, message };
                self.leader.envelopes.extend(queue.map(address));
            }
            Effect::FireTimers(timers) => {
                let ids = timers.iter().map(|timer| timer.slot.id().0).collect();
                self.leader.delivery.fetch(ids, FetchTarget::Fire(queue, timers));
            }
            Effect::FireSchedules(schedules) => self.fire_schedules(queue, schedules),
            Effect::Transfer(planned) => self.send_transfer(planned),
            Effect::ReadForParcel(child, ids) => {
                let ids = ids.into_iter().map(|id| id.0).collect();
                self.leader.delivery.fetch(ids, FetchTarget::Pack(queue, child));
            }
            Effect::Ship(shipment) => self.ship(*shipment),
            Effect::Disconnect(worker, refusal) => {
                if let Some(session) = sessions.stream_of((queue, worker)) {
                    sessions.close_stream(session, refusal);
                }
            }
            Effect::Deliver { to, pull, runs, after_batch, charge } => {
                let deliveries = self.with_cached_bodies(runs);
                let pending = PendingDelivery { worker_ref: (queue, to), pull, deliveries, charge };
                if after_batch > self.leader.context.applied {
                    self.leader.delivery.held.push_back((after_batch, pending));
                } else {
                    self.complete(pending);
                }
            }
        }
    }

    pub fn release_held_deliveries(&mut self) {
        let applied = self.leader.context.applied;
        while let Some((_, pending)) =
            self.leader.delivery.held.pop_front_if(|(batch, _)| *batch <= applied)
        {
            self.complete(pending);
        }
    }

    pub fn flush_mailboxes(&mut self) {
        for session in self.leader.sessions.flush() {
            let refusal = Refusal::new(
                Code::Evicted,
                "this worker was disconnected: it does not read its stream",
            );
            self.break_stream(session, refusal);
        }
    }

    /// Ends a stream with an error, as if it had broken.
    pub fn break_stream(&mut self, session: SessionId, refusal: Refusal) {
        if let Some((queue, worker)) = self.leader.sessions.stream_worker(session) {
            self.leader.sessions.close_stream(session, refusal);
            self.with_balancer(queue, |balancer| balancer.leave(worker, StreamEnd::Broken));
        }
    }

    pub fn fetched(&mut self, ticket: u64, bodies: Vec<Result<Bytes, Damage>>) {
        let mut pending = match self.leader.delivery.fetch_targets.remove(&ticket) {
            Some(FetchTarget::Deliver(pending)) => pending,
            Some(FetchTarget::Read(reply)) => {
                if let Some(damage) = bodies.iter().find_map(|body| body.as_ref().err()) {
                    self.note_damage(damage, None);
                }
                return drop(reply.send(Ok(bodies)));
            }
            Some(FetchTarget::Fire(queue, timers)) => {
                return self.fire_timers(queue, &timers, bodies);
            }
            Some(FetchTarget::Transfer(transfer)) => {
                return self.fetched_transfer(transfer, &bodies);
            }
            Some(FetchTarget::Pack(queue, child)) => {
                if let Some(damage) = bodies.iter().find_map(|body| body.as_ref().err()) {
                    self.note_damage(damage, None);
                }
                self.with_balancer(queue, |it| it.end_read_for_parcel(child, bodies));
                return;
            }
            Some(FetchTarget::Ship(shipment)) => return self.fetched_shipment(shipment, bodies),
            None => return,
        };
        let mut bodies = bodies.into_iter();
        for Delivery { run, bodies: slots } in &mut pending.deliveries {
            let mut first_damage = None;
            for (at, slot) in slots.iter_mut().enumerate().filter(|(_, slot)| slot.is_empty()) {
                match bodies.next().expect("an answer for each id") {
                    Ok(body) => *slot = body,
                    Err(damage) => _ = first_damage.get_or_insert((at, damage)),
                }
            }
            if let Some((readable, damage)) = first_damage {
                self.note_damage(&damage, Some((pending.worker_ref.0, &run.key)));
                self.with_balancer(pending.worker_ref.0, |balancer| {
                    balancer.damaged(run.token, readable, &damage.to_string())
                });
                run.events.truncate(readable);
                slots.truncate(readable);
            }
        }
        self.send(pending);
    }

    pub fn note_damage(&mut self, damage: &Damage, lane: Option<(QueueId, &str)>) {
        // This is not damage: an event can be finished, and its file deleted, while it is being read.
        if damage.is_absence() {
            return;
        }
        let queue = lane.and_then(|(queue, _)| self.ledger.queue(queue));
        self.leader.context.notes.push(Note {
            at: self.now,
            queue: queue.map(|queue| queue.name().to_owned()).unwrap_or_default(),
            key: lane.map(|(_, key)| key.to_owned()),
            worker: None,
            kind: Note::DAMAGED,
            detail: damage.to_string(),
        });
    }

    fn with_cached_bodies(&mut self, runs: Vec<Run>) -> Vec<Delivery> {
        let events = runs.iter().flat_map(|run| &run.events);
        let ids: Vec<_> = events.map(|id| self.ledger.body_of(*id)).collect();
        let mut bodies = self.leader.cache.take(&ids);
        runs.into_iter()
            .map(|run| Delivery { bodies: bodies.by_ref().take(run.events.len()).collect(), run })
            .collect()
    }

    /// Sends the runs that have all their bodies, and fetches the bodies of the others.
    fn complete(&mut self, mut pending: PendingDelivery) {
        let is_incomplete = |delivery: &Delivery| delivery.bodies.iter().any(Bytes::is_empty);
        if !pending.deliveries.iter().any(is_incomplete) {
            return self.send(pending);
        }
        // A pull has a single reply. On a stream, cached runs need not wait for the disk reads of other keys.
        if pending.pull.is_none() {
            let deliveries =
                pending.deliveries.extract_if(.., |delivery| !is_incomplete(delivery)).collect();
            self.send(PendingDelivery {
                worker_ref: pending.worker_ref,
                pull: None,
                deliveries,
                charge: Charge::default(),
            });
        }
        let events = pending
            .deliveries
            .iter()
            .flat_map(|delivery| delivery.run.events.iter().zip(&delivery.bodies));
        let ids = events.filter(|(_, body)| body.is_empty()).map(|(id, _)| id.0).collect();
        self.leader.delivery.fetch(ids, FetchTarget::Deliver(pending));
    }

    fn send(&mut self, pending: PendingDelivery) {
        let PendingDelivery { worker_ref: worker_ref @ (queue, _), pull, mut deliveries, charge } =
            pending;
        let reply = pull.and_then(|pull| self.leader.sessions.take_pull(pull));
        let stream = self.leader.sessions.stream_of(worker_ref);
        if reply.is_none() && stream.is_none() {
            self.with_balancer(queue, |balancer| {
                deliveries.iter().for_each(|delivery| balancer.withdraw(delivery.run.token))
            });
            return;
        }
        let uses_limits = self.with_balancer_unscheduled(queue, |balancer| {
            deliveries.retain(|delivery| balancer.send(delivery.run.token));
            balancer.has_limits_to_review()
        });
        // Sending claims ends their leases, which sets wake-ups or makes lanes ready.
        if uses_limits == Some(true)
            || deliveries.first().is_some_and(|it| !it.run.claims.is_empty())
        {
            self.leader.mark_dirty(queue);
        }
        if let Some(queue) = self.ledger.queue(queue) {
            deliveries_to_external(queue, &mut deliveries);
        }
        // Attach the charge to the last body, because that one is dropped last when the response is encoded.
        if let Some(last) = deliveries.last_mut().and_then(|it| it.bodies.last_mut()) {
            *last = with_guard(charge, std::mem::take(last));
        }
        if let Some(reply) = reply {
            _ = reply.send(Ok(deliveries));
        } else if let Some(session) = stream {
            self.leader.sessions.write(session, |mailbox| mailbox.deliver(deliveries));
        }
    }
}
