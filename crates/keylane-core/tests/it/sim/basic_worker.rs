//! A worker that asks for no option, and implements only the required part of `docs/protocol.md`.
//! Its connection is slow and breaks, and the history records the intervals in which its handlers ran.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::{Ack, Hello, Release, Renewal, Settlement, Token};
use keylane_core::ledger::EventId;
use keylane_core::shard::{Outgoing, Request};

use super::link::Link;
use super::{Actor, Phase, World, pick};
use crate::checker::{At, Verb};

pub struct BasicWorker {
    queue: String,
    hello: Hello,
    /// The last one carries `stream`. Earlier ones are broken, but may still deliver requests.
    links: Vec<Link>,
    stream: Option<Stream>,
    running: BTreeMap<Token, Handler>,
    phase: Phase,
}

#[derive(Default)]
struct Stream {
    /// `None` until the first response.
    grace: Option<Duration>,
    sequence: u64,
    /// When the last heartbeat was sent, and the last confirmed one. The hello counts as both.
    last_sent: At,
    last_confirmed: At,
    /// The sequence and send time of each unconfirmed heartbeat.
    heartbeats: VecDeque<(u64, At)>,
    /// The sequence, token and number in the history of each unconfirmed ack.
    acks: VecDeque<(u64, Token, usize)>,
    lost: BTreeSet<Token>,
}

struct Handler {
    key: String,
    id: EventId,
    redelivered: bool,
    began: At,
    ends: At,
}

impl BasicWorker {
    pub fn new(number: usize, queue: &str, random: &mut Rng) -> Self {
        let (name, concurrency) = (format!("basic{number}"), pick(random, &[1, 4]));
        let hello = Hello { name, concurrency, ..Hello::default() };
        let (links, stream, running) = Default::default();
        Self { queue: queue.into(), hello, links, stream, running, phase: Phase::Faulty }
    }

    fn stop_handler(&mut self, token: Token, world: &mut World) -> Option<Handler> {
        let handler = self.running.remove(&token)?;
        let Handler { key, id, redelivered, began, .. } = &handler;
        world.note("ran-basic", format_args!("{key} {id:?} under {token:?} from {began:?}"));
        world.history.ran(&self.queue, key, id.0, *redelivered, (*began, world.now));
        Some(handler)
    }

    fn disconnect(&mut self, world: &mut World) {
        for token in Vec::from_iter(self.running.keys().copied()) {
            self.stop_handler(token, world);
        }
        self.links.iter_mut().for_each(|link| link.cut(world));
        self.stream = None;
    }

    /// Returns the request's sequence.
    fn send(&mut self, settlement: Settlement, world: &mut World) -> u64 {
        let (stream, link) = (self.stream.as_mut().unwrap(), self.links.last_mut().unwrap());
        stream.sequence += 1;
        let (session, sequence) = (link.session, stream.sequence);
        link.send(Request::Report { session, sequence, settlement, drain: false }, world);
        sequence
    }

    fn receive(&mut self, message: Outgoing, world: &mut World) {
        assert_eq!(message.recalled, []);
        for run in message.deliveries.into_iter().map(|delivery| delivery.run) {
            assert!(run.events.len() == 1 && run.follows.is_none() && !run.keep_running, "{run:?}");
            let longest = if world.fault_occurs(3) { 500 } else { 2 };
            let (began, ends) = (world.now, world.now + world.pause(longest));
            let (key, id, redelivered) = (run.key.into(), run.events[0], run.redelivered > 0);
            self.running.insert(run.token, Handler { key, id, redelivered, began, ends });
            assert!(self.running.len() <= self.hello.concurrency as usize);
        }
        for &token in &message.lost {
            let Some(Handler { key, .. }) = self.stop_handler(token, world) else { continue };
            world.history.settling(&self.queue, &key, token.0, Verb::Release, world.now);
            let releases = vec![Release {
                key,
                token,
                delay: Duration::ZERO,
                unstarted: false,
                scope: Default::default(),
            }];
            self.send(Settlement { releases, ..Settlement::default() }, world);
        }
        let stream = self.stream.as_mut().unwrap();
        stream.grace = message.grace.or(stream.grace);
        stream.lost.extend(message.lost);
        while let Some((_, sent)) = stream.heartbeats.pop_front_if(|it| it.0 <= message.confirmed) {
            stream.last_confirmed = sent;
        }
        while let Some((_, token, ack)) = stream.acks.pop_front_if(|it| it.0 <= message.confirmed) {
            if !stream.lost.contains(&token) {
                world.history.answered(ack, true, world.now);
            }
        }
        if message.drain {
            self.disconnect(world);
        }
    }

    fn ack_finished(&mut self, world: &mut World) {
        let finished = self.running.iter().filter(|(_, handler)| handler.ends <= world.now);
        for token in Vec::from_iter(finished.map(|(token, _)| *token)) {
            let Handler { key, id, .. } = self.stop_handler(token, world).unwrap();
            let verb = Verb::Ack { through: id.0, state: false };
            let number = world.history.settling(&self.queue, &key, token.0, verb, world.now);
            let acks =
                vec![Ack { key, token, through: id, state: None, cancel_timers: Vec::new() }];
            let sequence = self.send(Settlement { acks, ..Settlement::default() }, world);
            self.stream.as_mut().unwrap().acks.push_back((sequence, token, number));
        }
    }

    fn heartbeat(&mut self, world: &mut World) {
        let mut renewals = Vec::new();
        for (&token, Handler { key, .. }) in &self.running {
            world.history.settling(&self.queue, key, token.0, Verb::Renew, world.now);
            renewals.push(Renewal { key: key.clone(), token });
        }
        let sequence = self.send(Settlement { renewals, ..Settlement::default() }, world);
        let stream = self.stream.as_mut().unwrap();
        stream.last_sent = world.now;
        stream.heartbeats.push_back((sequence, world.now));
    }

    /// Disconnects if no heartbeat has been confirmed for most of the grace.
    fn check_deadline(&mut self, grace: Option<Duration>, world: &mut World) {
        if let Some(stream) = &self.stream
            && let Some(grace) = grace.or(stream.grace)
            && stream.last_confirmed + grace * 9 / 10 <= world.now
        {
            self.disconnect(world);
        }
    }
}

impl Actor for BasicWorker {
    fn listen(&mut self, world: &mut World) {
        self.links.iter_mut().for_each(|link| link.listen(world));
    }

    fn act(&mut self, world: &mut World) -> Duration {
        self.phase = world.phase;
        self.check_deadline(None, world);
        for index in 0..self.links.len() {
            for message in self.links[index].transfer(world) {
                self.check_deadline(message.as_ref().and_then(|message| message.grace), world);
                match message {
                    _ if self.stream.is_none() || index + 1 < self.links.len() => {}
                    Some(message) => self.receive(message, world),
                    None => self.disconnect(world),
                }
            }
        }
        if let Some(stream) = &self.stream {
            let is_due = stream.grace.is_some_and(|it| stream.last_sent + it / 5 <= world.now);
            self.ack_finished(world);
            if is_due {
                self.heartbeat(world);
            }
        } else {
            self.links.retain(|link| !link.is_over());
            self.links.push(Link::open(&self.queue, self.hello.clone(), world));
            let (last_sent, last_confirmed) = (world.now, world.now);
            self.stream = Some(Stream { last_sent, last_confirmed, ..Stream::default() });
        }
        if world.fault_occurs(60) {
            self.links.iter_mut().for_each(|link| link.cut(world));
        }
        Duration::from_millis(3)
    }

    fn is_done(&self, _: Phase) -> bool {
        self.phase != Phase::Faulty
            && self.running.is_empty()
            && self.stream.as_ref().is_some_and(|stream| stream.acks.is_empty())
    }
}
