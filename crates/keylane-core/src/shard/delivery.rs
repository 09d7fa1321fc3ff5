//! Carrying out what balancers ask: above all, finding the bodies for runs and sending them.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::leader::Reign;
use super::parts::{show_deliveries, show_token};
use super::session::Seat;
use super::{Delivery, Fetch, Reply, SessionId};
use crate::balancer::{Effect, Note, Parting, Run};
use crate::batch::Damage;
use crate::ledger::{Code, QueueId, Refusal};
use crate::limits::FETCHES;
use crate::reply_budget::{Charge, keeping};

/// Runs on their way to one worker. A body that is still missing is empty, which no real one is.
struct Parcel {
    seat: Seat,
    pull: Option<SessionId>,
    deliveries: Vec<Delivery>,
    charge: Charge,
}

enum Errand {
    Deliver(Parcel),
    Read(Reply<Vec<Result<Bytes, Damage>>>),
}

pub(super) struct Courier {
    pub fetches: Vec<Fetch>,
    errands: BTreeMap<u64, Errand>,
    next_ticket: u64,
    /// Parcels that wait for the batch with this number to be applied.
    held: VecDeque<(u64, Parcel)>,
}

impl Courier {
    /// Tickets differ by `run`, so that an answer to an earlier leader's fetch finds nobody.
    pub fn new(run: u64) -> Self {
        Self {
            fetches: Vec::new(),
            errands: BTreeMap::new(),
            next_ticket: run << 40,
            held: VecDeque::new(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.errands.len() < FETCHES
    }

    pub fn read(&mut self, ids: Vec<u64>, reply: Reply<Vec<Result<Bytes, Damage>>>) {
        self.fetch(ids, Errand::Read(reply));
    }

    pub fn fail(self, refusal: &Refusal) {
        for errand in self.errands.into_values() {
            if let Errand::Read(reply) = errand {
                _ = reply.send(Err(refusal.clone()));
            }
        }
    }

    fn fetch(&mut self, ids: Vec<u64>, errand: Errand) {
        self.next_ticket += 1;
        self.errands.insert(self.next_ticket, errand);
        self.fetches.push(Fetch { ticket: self.next_ticket, ids });
    }
}

impl Reign<'_> {
    pub fn carry_out(&mut self, queue: QueueId, effect: Effect) {
        let part = self.part(queue);
        let sessions = &mut self.leader.sessions;
        let mut write = |worker, write: &dyn Fn(&mut super::Outbox)| {
            if let Some(session) = sessions.stream_of((queue, worker)) {
                sessions.write(session, write);
            }
        };
        match effect {
            Effect::Lost(worker, token) => {
                write(worker, &|outbox| outbox.lose(show_token(&part, token)))
            }
            Effect::Recall(worker, token) => {
                write(worker, &|outbox| outbox.recall(show_token(&part, token)))
            }
            Effect::Drain(worker) => write(worker, &|outbox| outbox.ask_to_drain()),
            Effect::Grace(worker, grace) => write(worker, &|outbox| outbox.grace(grace)),
            Effect::JobDone(count) => {
                let desk = self.leader.desks.get_mut(&queue);
                if let Some(reply) = desk.and_then(|desk| desk.job_replies.pop_front()) {
                    _ = reply.send(Ok(count));
                }
            }
            Effect::Appetite(worker, appetite) => write(worker, &|outbox| outbox.tell(appetite)),
            Effect::Disconnect(worker, refusal) => {
                if let Some(session) = sessions.stream_of((queue, worker)) {
                    sessions.close_stream(session, refusal);
                }
            }
            Effect::Deliver { to, pull, runs, after_batch, charge } => {
                let deliveries = self.with_cached_bodies(runs);
                let parcel = Parcel {
                    seat: (queue, to),
                    pull: pull.map(|pull| SessionId(pull.0)),
                    deliveries,
                    charge,
                };
                if after_batch > self.leader.context.applied {
                    self.leader.courier.held.push_back((after_batch, parcel));
                } else {
                    self.complete(parcel);
                }
            }
        }
    }

    pub fn release_held_deliveries(&mut self) {
        let applied = self.leader.context.applied;
        while let Some((_, parcel)) =
            self.leader.courier.held.pop_front_if(|(batch, _)| *batch <= applied)
        {
            self.complete(parcel);
        }
    }

    pub fn flush_outboxes(&mut self) {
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
        if let Some((queue, worker)) = self.leader.sessions.stream_seat(session) {
            self.leader.sessions.close_stream(session, refusal);
            self.turn(queue, |turn| turn.leave(worker, Parting::Broken));
        }
    }

    pub fn fetched(&mut self, ticket: u64, bodies: Vec<Result<Bytes, Damage>>) {
        let mut parcel = match self.leader.courier.errands.remove(&ticket) {
            Some(Errand::Deliver(parcel)) => parcel,
            Some(Errand::Read(reply)) => {
                if let Some(damage) = bodies.iter().find_map(|body| body.as_ref().err()) {
                    self.note_damage(damage, None);
                }
                return drop(reply.send(Ok(bodies)));
            }
            None => return,
        };
        let mut bodies = bodies.into_iter();
        for Delivery { run, bodies: places } in &mut parcel.deliveries {
            let mut first_damage = None;
            for (at, place) in places.iter_mut().enumerate().filter(|(_, place)| place.is_empty()) {
                match bodies.next().expect("an answer for each id") {
                    Ok(body) => *place = body,
                    Err(damage) => _ = first_damage.get_or_insert((at, damage)),
                }
            }
            if let Some((sound, damage)) = first_damage {
                self.note_damage(&damage, Some((parcel.seat.0, &run.key)));
                self.turn(parcel.seat.0, |turn| {
                    turn.damaged(run.token, sound, &damage.to_string())
                });
                run.events.truncate(sound);
                places.truncate(sound);
            }
        }
        self.send(parcel);
    }

    fn note_damage(&mut self, damage: &Damage, lane: Option<(QueueId, &str)>) {
        // An event may be finished, and its file gone, while it is being read.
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
        let ids: Vec<_> = runs.iter().flat_map(|run| run.events.iter().copied()).collect();
        let mut bodies = self.leader.cache.take(&ids);
        runs.into_iter()
            .map(|run| Delivery { bodies: bodies.by_ref().take(run.events.len()).collect(), run })
            .collect()
    }

    /// Sends what has its bodies, and fetches the rest.
    fn complete(&mut self, mut parcel: Parcel) {
        let lacks = |delivery: &Delivery| delivery.bodies.iter().any(Bytes::is_empty);
        if !parcel.deliveries.iter().any(lacks) {
            return self.send(parcel);
        }
        // A pull has one answer, but on a stream no key need wait for another's disk.
        if parcel.pull.is_none() {
            let deliveries =
                parcel.deliveries.extract_if(.., |delivery| !lacks(delivery)).collect();
            self.send(Parcel {
                seat: parcel.seat,
                pull: None,
                deliveries,
                charge: Charge::default(),
            });
        }
        let events = parcel
            .deliveries
            .iter()
            .flat_map(|delivery| delivery.run.events.iter().zip(&delivery.bodies));
        let ids = events.filter(|(_, body)| body.is_empty()).map(|(id, _)| id.0).collect();
        self.leader.courier.fetch(ids, Errand::Deliver(parcel));
    }

    fn send(&mut self, parcel: Parcel) {
        let Parcel { seat: seat @ (queue, _), pull, mut deliveries, charge } = parcel;
        let reply = pull.and_then(|pull| self.leader.sessions.take_pull(pull));
        let stream = self.leader.sessions.stream_of(seat);
        if reply.is_none() && stream.is_none() {
            self.turn(queue, |turn| {
                deliveries.iter().for_each(|delivery| turn.withdraw(delivery.run.token))
            });
            return;
        }
        self.quiet_turn(queue, |turn| deliveries.retain(|delivery| turn.send(delivery.run.token)));
        show_deliveries(&self.part(queue), &mut deliveries);
        // The last body is the last to be encoded, wherever the runs wait until then.
        if let Some(last) = deliveries.last_mut().and_then(|it| it.bodies.last_mut()) {
            *last = keeping(charge, std::mem::take(last));
        }
        if let Some(reply) = reply {
            _ = reply.send(Ok(deliveries));
        } else if let Some(session) = stream {
            self.leader.sessions.write(session, |outbox| {
                deliveries.into_iter().for_each(|delivery| outbox.deliver(delivery))
            });
        }
    }
}
