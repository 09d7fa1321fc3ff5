//! Workers that use a stream or pull. In the faulty phase they fail events, run slowly, hang, die, lose what they
//! are sent, and repeat old reports much later.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::reply;
use fastrand::Rng;

use keylane_core::balancer::{
    self, Ack, Hello, Nack, Release, Renewal, Settlement, Stale, StreamEnd, Token,
};
use keylane_core::ledger::{EventId, Refusal};
use keylane_core::shard::{Body, Delivery, Mailbox, PullRequest, Request, SessionId, TargetLayout};

use super::plan::Queue;
use super::stream::Stream;
use super::{Actor, Phase, World, pick};
use crate::checker::{LeasedEvent, Run, Verb, state_of};

type Answer<T> = reply::Receiver<Result<T, Refusal>>;

#[derive(Clone, Debug)]
struct Settling {
    key: String,
    token: u64,
    verb: Verb,
}

pub struct Worker {
    pub queue: Queue,
    pub hello: Hello,
    streaming: bool,
    longest_pause: u64,
    /// The phase of its last turn.
    phase: Phase,
    pub stream: Option<Stream>,
    pull: Option<(SessionId, Answer<Vec<Delivery>>)>,
    /// By token: the key, and the events that it has not finished.
    pub held: BTreeMap<u64, (String, VecDeque<u64>)>,
    pub recalled: Vec<u64>,
    settled: Vec<Settling>,
    calls: Vec<(usize, Answer<Vec<Stale>>)>,
}

pub fn as_received(Delivery { run, bodies }: &Delivery) -> Run {
    let events = run.events.iter().zip(bodies).enumerate().map(|(at, (id, body))| LeasedEvent {
        id: id.0,
        payload: body.slice_ref(Body::decode(body).unwrap_or_default().payload),
        attempt: if at == 0 { run.attempt } else { 1 },
    });
    Run {
        key: run.key.to_string(),
        token: run.token.0,
        ttl: run.ttl,
        state: run.state.clone(),
        events: events.collect(),
        follows_id: run.follows.map_or(0, |id| id.0),
    }
}

/// Acks every event of a run.
pub fn ack_all(run: balancer::Run) -> Ack {
    let through = *run.events.last().expect("a run has events");
    Ack { key: run.key.into(), token: run.token, through, state: None, cancel_timers: Vec::new() }
}

impl Worker {
    pub fn new(number: usize, queue: Queue, random: &mut Rng) -> Self {
        let streaming = random.u8(..3) > 0;
        let hello = Hello {
            name: if streaming || random.bool() { format!("w{number}") } else { String::new() },
            concurrency: pick(random, &[1, 2, 8]),
            max_inbox: pick(random, &[1, 8, 1000]),
            // Somebody has to take the lowest priority.
            min_priority: if number == 0 { 0 } else { pick(random, &[0, 0, 0, 4]) },
            ..Hello::default()
        };
        let (held, recalled, settled, calls) = Default::default();
        let longest_pause = pick(random, &[10, 30, 200]);
        Self {
            queue,
            hello,
            streaming,
            longest_pause,
            phase: Phase::Faulty,
            stream: None,
            pull: None,
            held,
            recalled,
            settled,
            calls,
        }
    }

    pub fn receive(&mut self, delivery: Delivery, world: &mut World) {
        let (lease, run) = (as_received(&delivery), delivery.run);
        let (token, ids) = (run.token.0, run.events.iter().map(|id| id.0));
        let kind = if run.follows.is_some() { "extension" } else { "lease" };
        world.note(kind, format_args!("{} {} {run:?}", self.queue.name, self.hello.name));
        world.history.leased(&self.queue.name, &lease, (world.now, world.now));
        let void = match &mut self.stream {
            Some(stream) => {
                stream.tokens.push(token);
                stream.given_back.contains(&token) || stream.left.is_some()
            }
            None => world.fault_occurs(20),
        };
        if !void {
            self.held.entry(token).or_insert((run.key.to_string(), VecDeque::new())).1.extend(ids);
        }
    }

    fn connect(&mut self, world: &mut World) {
        let (queue, hello) = (self.queue.name.clone(), self.hello.clone());
        if self.streaming && self.stream.is_none() {
            let (session, (mailbox, receiver)) = (world.new_session(), Mailbox::new());
            world.note("join", format_args!("{queue} {hello:?}"));
            world.send(Request::Join {
                session,
                queue,
                layout: TargetLayout::UNPARTITIONED,
                hello,
                mailbox,
            });
            self.stream = Some(Stream::new(session, receiver));
        } else if !self.streaming && self.pull.is_none() && self.held.len() < 4 {
            let pull = PullRequest {
                has_other_leases: false,
                claim: None,
                queue,
                // A pulling worker cannot be told that it is drained, so it restarts when draining begins.
                worker: if world.phase == Phase::Faulty {
                    hello.name
                } else {
                    hello.name.to_uppercase()
                },
                max_keys: hello.concurrency,
                max_events_per_key: hello.max_inbox,
                min_priority: hello.min_priority,
                wait: Duration::from_millis(if world.fault_occurs(3) { 0 } else { 400 }),
            };
            let (session, (reply, answer)) = (world.new_session(), reply::channel());
            world.send(Request::Pull(session, pull, reply));
            self.pull = Some((session, answer));
        }
    }

    fn leave(&mut self, parting: StreamEnd, world: &mut World) {
        if let Some(stream) = self.stream.as_mut().filter(|stream| stream.left.is_none()) {
            world.note("leave", format_args!("{} {parting:?}", self.hello.name));
            stream.left = Some((world.now, parting));
            world.send(Request::Leave(stream.session, parting));
        } else if let Some((session, answer)) = self.pull.take() {
            drop(answer);
            world.send(Request::Leave(session, parting));
        }
    }

    /// Decides what to report for one lease. The worker drops the lease unless events are left.
    fn handle(&mut self, token: u64, hand_back: bool, world: &mut World) -> Option<Settling> {
        let (key, mut events) = self.held.remove(&token)?;
        let mut count = events.len();
        while count > 1 && world.fault_occurs(1) && world.random.u8(..3) > 0 {
            count = world.random.usize(1..count);
        }
        // Some events fail every time during the faulty phase.
        let poison =
            events.iter().take(count).find(|id| *id % 29 == 0).filter(|_| world.fault_occurs(1));
        let verb = if hand_back || world.fault_occurs(30) {
            Verb::Release
        } else if let Some(id) = poison.or(world.fault_occurs(20).then(|| &events[count - 1])) {
            Verb::Nack {
                id: *id,
                delay: if world.fault_occurs(3) { world.pause(100) } else { Duration::ZERO },
            }
        } else if world.fault_occurs(6) {
            Verb::Renew
        } else if world.fault_occurs(40) {
            return None;
        } else {
            let through = events.drain(..count).next_back().expect("a lease has events");
            Verb::Ack { through, state: self.queue.keeps_state && !key.is_empty() }
        };
        if matches!(verb, Verb::Release | Verb::Nack { .. }) {
            self.stream.iter_mut().for_each(|stream| _ = stream.given_back.insert(token));
        } else if !events.is_empty() {
            self.held.insert(token, (key.clone(), events));
        }
        self.settled.push(Settling { key, token, verb });
        self.settled.last().cloned()
    }

    /// Records the report in the history, and adds it to a request.
    fn settle(&mut self, saying: Settling, to: &mut Settlement, world: &mut World) -> usize {
        let Settling { key, token, verb } = saying.clone();
        let number = world.history.settling(&self.queue.name, &key, token, verb.clone(), world.now);
        world.note("settle", format_args!("{} settlement {number}: {saying:?}", self.queue.name));
        let token = Token(token);
        match verb {
            Verb::Ack { through, state } => {
                let state = state.then(|| state_of(token.0));
                to.acks.push(Ack {
                    key,
                    token,
                    through: EventId(through),
                    state,
                    cancel_timers: Vec::new(),
                });
            }
            Verb::Nack { id, delay } => {
                let (delay, no_retry) =
                    (Some(delay).filter(|it| !it.is_zero()), world.fault_occurs(15));
                to.nacks.push(Nack {
                    shared: false,
                    key,
                    token,
                    id: EventId(id),
                    delay,
                    reason: "no".into(),
                    no_retry,
                });
            }
            Verb::Release => {
                let delay = if world.fault_occurs(4) { world.pause(100) } else { Duration::ZERO };
                to.releases.push(Release {
                    key,
                    token,
                    delay,
                    unstarted: false,
                    scope: Default::default(),
                });
            }
            Verb::Renew => to.renewals.push(Renewal { key, token }),
        }
        number
    }

    fn call(&mut self, saying: Settling, world: &mut World) {
        let (mut settlement, (reply, answer)) = (Settlement::default(), reply::channel());
        let number = self.settle(saying, &mut settlement, world);
        world.send(Request::Settle { queue: self.queue.name.clone(), settlement, reply });
        self.calls.push((number, answer));
    }

    fn report(&mut self, sayings: Vec<Settling>, world: &mut World) {
        let mut settlement = Settlement::default();
        let settled: Vec<_> = sayings
            .into_iter()
            .map(|it| (it.token, self.settle(it, &mut settlement, world)))
            .collect();
        let stream = self.stream.as_mut().expect("it has a stream");
        if std::mem::take(&mut stream.must_report) || stream.draining || !settled.is_empty() {
            stream.sequence += 1;
            let Stream { session, sequence, draining: drain, .. } = *stream;
            stream
                .unconfirmed
                .extend(settled.into_iter().map(|(token, number)| (sequence, token, number)));
            world.send(Request::Report { session, sequence, settlement, drain });
        }
    }
}

impl Actor for Worker {
    fn listen(&mut self, world: &mut World) {
        self.read_stream(world);
        match self.pull.as_mut().map(|(_, answer)| answer.try_recv()) {
            None | Some(Err(reply::TryRecvError::Empty)) => {}
            Some(answer) => {
                self.pull = None;
                answer.into_iter().flatten().flatten().for_each(|it| self.receive(it, world));
            }
        }
        self.calls.retain_mut(|(number, answer)| {
            let answer = answer.try_recv();
            if let Ok(Ok(stale)) = &answer {
                world.note(
                    if stale.is_empty() { "confirmed" } else { "stale" },
                    format_args!("settlement {number}"),
                );
                world.history.answered(*number, stale.is_empty(), world.now);
            }
            matches!(answer, Err(reply::TryRecvError::Empty))
        });
    }

    fn act(&mut self, world: &mut World) -> Duration {
        self.phase = world.phase;
        self.connect(world);
        if world.fault_occurs(8)
            && let Some(mut saying) =
                world.random.choice(self.settled.iter().rev().take(12).cloned())
        {
            if world.fault_occurs(5) && saying.key != self.queue.keys[0] {
                saying.key.clone_from(&self.queue.keys[0]);
            }
            self.call(saying, world);
        }

        let draining = self.stream.as_mut().is_some_and(|stream| {
            stream.draining |= world.fault_occurs(150);
            stream.draining
        });
        let (recalled, tokens) =
            (std::mem::take(&mut self.recalled), Vec::from_iter(self.held.keys().copied()));
        let mut sayings = Vec::new();
        for token in tokens {
            let hand_back = (draining || recalled.contains(&token)) && world.random.bool();
            if !world.fault_occurs(2) {
                sayings.extend(self.handle(token, hand_back, world));
            }
        }
        if self.stream.as_ref().is_some_and(|stream| stream.left.is_none()) {
            self.report(sayings, world);
        } else {
            sayings.into_iter().for_each(|saying| self.call(saying, world));
        }

        if world.fault_occurs(80) {
            self.leave(StreamEnd::Broken, world);
        } else if draining && (self.held.is_empty() || world.fault_occurs(10)) {
            self.leave(StreamEnd::Closed, world);
        }
        let hangs = world.fault_occurs(80);
        match world.phase {
            Phase::Faulty if hangs => Duration::from_millis(world.random.u64(..700)),
            Phase::Faulty => world.pause(self.longest_pause),
            _ => Duration::from_millis(world.random.u64(5..20)),
        }
    }

    /// Until a worker has had a turn in the draining phase, it may still be hanging.
    fn is_done(&self, _: Phase) -> bool {
        self.phase != Phase::Faulty
            && self.held.is_empty()
            && self.calls.is_empty()
            && (self.stream.is_some() || self.pull.is_some())
    }
}
