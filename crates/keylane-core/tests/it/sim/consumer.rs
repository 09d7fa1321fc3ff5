//! An SQS consumer. In the faulty phase it deletes events out of order, late or never, changes their timeouts, loses
//! responses, and repeats receives.

use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::{
    ClaimAction, ClaimChange, ClaimOutcome, ClaimRequest, StreamEnd, Token,
};
use keylane_core::ledger::{Digest, EventId, Refusal};
use keylane_core::shard::{Delivery, PullRequest, Request, SessionId};

use super::worker::as_received;
use super::{Actor, Phase, World, pick};
use crate::checker::{At, Run};
use crate::reply::{self, TryRecvError};

type Answer<T> = reply::Receiver<Result<T, Refusal>>;

/// What a receipt handle names.
#[derive(Clone, Debug)]
struct Handle {
    key: String,
    id: u64,
    token: u64,
}

pub struct Consumer {
    queue: String,
    visibility: Duration,
    max_events: u32,
    /// The id of its next receive. It stays the same until a response has arrived.
    attempt: u64,
    /// The phase of its last turn.
    phase: Phase,
    receive: Option<(SessionId, At, Answer<Vec<Delivery>>)>,
    held: Vec<Handle>,
    /// Handles that it has used or given up.
    old: Vec<Handle>,
    calls: Vec<(usize, Answer<Vec<ClaimOutcome>>)>,
}

impl Consumer {
    pub fn new(queue: &str, random: &mut Rng) -> Self {
        Self {
            queue: queue.into(),
            visibility: Duration::from_millis(pick(random, &[60, 150, 600])),
            max_events: pick(random, &[1, 3, 10]),
            attempt: random.u64(..1 << 60),
            phase: Phase::Faulty,
            receive: None,
            held: Vec::new(),
            old: Vec::new(),
            calls: Vec::new(),
        }
    }

    fn start_receive(&mut self, world: &mut World) {
        let attempt = Some(Digest::new("", &self.attempt.to_string()));
        let pull = PullRequest {
            queue: self.queue.clone(),
            worker: String::new(),
            max_keys: self.max_events,
            max_events_per_key: self.max_events,
            min_priority: 0,
            wait: Duration::from_millis(if world.fault_occurs(3) { 0 } else { 400 }),
            has_other_leases: false,
            claim: Some(ClaimRequest { visibility: self.visibility, attempt, repeat_only: false }),
        };
        let (session, (reply, answer)) = (world.new_session(), reply::channel());
        world.send(Request::Pull(session, pull, reply));
        self.receive = Some((session, world.now, answer));
    }

    fn received(&mut self, deliveries: &[Delivery], asked: At, world: &mut World) {
        let is_lost = world.fault_occurs(10);
        self.attempt += u64::from(!is_lost);
        for delivery in deliveries {
            world.note("claim", format_args!("{} {:?}", self.queue, delivery.run));
            let mut run = Run { ttl: self.visibility, ..as_received(delivery) };
            for (event, claim) in run.events.iter_mut().zip(&delivery.run.claims) {
                event.attempt = claim.receives;
                let handle = Handle { key: run.key.clone(), id: event.id, token: run.token };
                self.held.extend((!is_lost).then_some(handle));
            }
            world.history.received(&self.queue, &run, (asked, world.now));
        }
    }

    fn change(&mut self, handle: Handle, visibility: Option<Duration>, world: &mut World) {
        let Handle { key, id, token } = handle;
        let number =
            world.history.changing_claim((&self.queue, &key), (id, token), visibility, world.now);
        let action = visibility.map_or(ClaimAction::Delete, ClaimAction::Hide);
        let changes = vec![ClaimChange { key, id: EventId(id), token: Token(token), action }];
        world.note("change-claim", format_args!("{} change {number}: {changes:?}", self.queue));
        let (reply, answer) = reply::channel();
        world.send(Request::ChangeClaims { queue: self.queue.clone(), changes, reply });
        self.calls.push((number, answer));
    }
}

impl Actor for Consumer {
    fn listen(&mut self, world: &mut World) {
        match self.receive.as_mut().map(|(_, asked, answer)| (*asked, answer.try_recv())) {
            None | Some((_, Err(TryRecvError::Empty))) => {}
            Some((asked, answer)) => {
                self.receive = None;
                answer.iter().flatten().for_each(|it| self.received(it, asked, world));
            }
        }
        self.calls.retain_mut(|(number, answer)| {
            let answer = answer.try_recv();
            if let Ok(Ok(outcomes)) = &answer {
                let kind = match outcomes[0] {
                    ClaimOutcome::Changed => "claim-changed",
                    ClaimOutcome::Gone => "claim-gone",
                    ClaimOutcome::Superseded => "claim-superseded",
                    ClaimOutcome::NotInFlight => "claim-not-in-flight",
                };
                world.note(kind, format_args!("change {number}"));
                world.history.claim_changed(
                    *number,
                    outcomes[0] == ClaimOutcome::Changed,
                    world.now,
                );
            }
            matches!(answer, Err(TryRecvError::Empty))
        });
    }

    fn act(&mut self, world: &mut World) -> Duration {
        self.phase = world.phase;
        if world.fault_occurs(6)
            && let Some(handle) = world.random.choice(self.old.iter().rev().take(12).cloned())
        {
            let visibility = world.fault_occurs(3).then(|| world.pause(600));
            self.change(handle, visibility, world);
        }
        world.random.shuffle(&mut self.held);
        for handle in std::mem::take(&mut self.held) {
            if world.fault_occurs(2) {
                if world.fault_occurs(3) {
                    let visibility = world.pause(600) * world.random.u32(..2);
                    self.change(handle.clone(), Some(visibility), world);
                }
                self.held.push(handle);
                continue;
            }
            if !world.fault_occurs(10) {
                self.change(handle.clone(), None, world);
            }
            self.old.push(handle);
        }
        if self.receive.is_none() && self.held.len() < 4 {
            self.start_receive(world);
        } else if let Some((session, _, answer)) = self.receive.take_if(|_| world.fault_occurs(20))
        {
            drop(answer);
            world.send(Request::Leave(session, StreamEnd::Broken));
        }
        match world.phase {
            Phase::Faulty => world.pause(100),
            _ => Duration::from_millis(world.random.u64(5..20)),
        }
    }

    fn is_done(&self, _: Phase) -> bool {
        self.phase != Phase::Faulty && self.held.is_empty() && self.calls.is_empty()
    }
}
