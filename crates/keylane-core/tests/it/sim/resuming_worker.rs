//! A worker that follows `worker.proto`, as the SDKs do, over a slow connection that breaks. Its handlers take
//! time, and the history records the intervals in which they ran.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::{Ack, Hello, Nack, Release, Renewal, Resume, Settlement, Token};
use keylane_core::ledger::{EventId, HeldLease, StreamNumber, WorkerUid};
use keylane_core::shard::{Outgoing, Request, SessionId};

use super::link::Link;
use super::{Actor, Phase, World, pick};
use crate::checker::{At, Verb};

pub struct ResumingWorker {
    queue: String,
    hello: Hello,
    uid: WorkerUid,
    streams: u64,
    links: Vec<Link>,
    stream: Option<Stream>,
    offline_until: At,
    grace: Duration,
    held: BTreeMap<u64, Held>,
    /// The reports that have not been confirmed.
    reports: VecDeque<Report>,
    phase: Phase,
}

struct Stream {
    session: SessionId,
    sequence: u64,
    /// When each unconfirmed request was sent.
    sent: VecDeque<(u64, At)>,
    /// When the last confirmed request, or else the hello, was sent.
    heard: At,
    must_report: bool,
}

#[derive(Clone, Copy)]
struct Event {
    id: u64,
    attempt: u32,
    redelivered: bool,
}

#[derive(Default)]
struct Held {
    key: String,
    ttl: Duration,
    waiting: VecDeque<Event>,
    /// The started events whose ack is not confirmed.
    started: Vec<Event>,
    /// When the handler of the last started event began, and when it will return.
    running: Option<(At, At)>,
    counted_from: At,
    renewed: At,
    /// It has been nacked, released or lost.
    over: bool,
}

struct Report {
    token: u64,
    verb: Verb,
    unstarted: bool,
    /// Its number in the history.
    number: usize,
    /// Its sequence number on the current stream, or 0 until it is sent.
    sequence: u64,
}

impl ResumingWorker {
    pub fn new(number: usize, queue: &str, random: &mut Rng) -> Self {
        let (concurrency, max_inbox) = (pick(random, &[1, 4]), pick(random, &[4, 1000]));
        Self {
            queue: queue.into(),
            hello: Hello { name: format!("w{number}"), concurrency, max_inbox, ..Hello::default() },
            uid: WorkerUid(random.u128(..)),
            streams: 0,
            links: Vec::new(),
            stream: None,
            offline_until: At::ZERO,
            grace: Duration::ZERO,
            held: BTreeMap::new(),
            reports: VecDeque::new(),
            phase: Phase::Faulty,
        }
    }

    fn hold(&self, held: &Held) -> Duration {
        if self.grace.is_zero() { held.ttl } else { held.ttl.min(self.grace) }
    }

    fn report(&mut self, token: u64, verb: Verb, unstarted: bool, world: &mut World) {
        let key = &self.held[&token].key;
        let number = world.history.settling(&self.queue, key, token, verb.clone(), world.now);
        self.reports.push_back(Report { token, verb, unstarted, number, sequence: 0 });
    }

    fn stop_handler(&mut self, token: u64, world: &mut World) -> Option<Event> {
        let held = self.held.get_mut(&token)?;
        let ((began, _), event) = (held.running.take()?, *held.started.last()?);
        world.note("ran", format_args!("{} {} under {token} from {began:?}", held.key, event.id));
        world.history.ran(&self.queue, &held.key, event.id, event.redelivered, (began, world.now));
        Some(event)
    }

    /// Cancels a lease's handler and releases the lease. From now on the worker lists it with no events.
    fn give_up(&mut self, token: u64, world: &mut World) {
        self.stop_handler(token, world);
        let Some(held) = self.held.get_mut(&token) else { return };
        let unstarted = held.started.is_empty();
        (held.over, held.waiting, held.started) = (true, VecDeque::new(), Vec::new());
        self.reports.retain(|report| report.token != token);
        self.report(token, Verb::Release, unstarted, world);
    }

    fn connect(&mut self, world: &mut World) {
        self.streams += 1;
        let name = |(token, held): (&u64, &Held)| HeldLease {
            key: held.key.clone(),
            token: *token,
            ids: held.started.iter().map(|event| EventId(event.id)).collect(),
            attempt: held.started.first().map_or(0, |event| event.attempt),
        };
        let (stream, leases) =
            (StreamNumber { worker: self.streams, attempt: 0 }, self.held.iter());
        let resume = Resume { uid: self.uid, stream, leases: leases.map(name).collect() };
        let kind = if resume.leases.is_empty() { "join" } else { "resume" };
        world.note(kind, format_args!("{} {resume:?}", self.hello.name));
        let hello = Hello { resume: Some(resume), ..self.hello.clone() };
        let link = Link::open(&self.queue, hello, world);
        let (session, sent) = (link.session, VecDeque::new());
        self.stream =
            Some(Stream { session, sequence: 0, sent, heard: world.now, must_report: true });
        self.links.push(link);
        self.reports.iter_mut().for_each(|report| report.sequence = 0);
        for (token, held) in &self.held {
            world.history.settling(&self.queue, &held.key, *token, Verb::Renew, world.now);
        }
    }

    fn disconnect(&mut self, world: &mut World) {
        self.stream = None;
        self.offline_until =
            world.now + world.pause(if self.phase == Phase::Faulty { 150 } else { 5 });
        self.reports.retain(|report| report.verb != Verb::Renew);
        for token in Vec::from_iter(self.held.keys().copied()) {
            if self.grace.is_zero() && !self.held[&token].started.is_empty() {
                self.give_up(token, world);
            }
        }
        self.held.values_mut().for_each(|held| held.waiting.clear());
        self.forget_finished();
    }

    fn forget_finished(&mut self) {
        self.held.retain(|token, held| {
            let reported =
                self.reports.iter().any(|it| it.token == *token && it.verb != Verb::Renew);
            reported || held.running.is_some() || !held.waiting.is_empty()
        });
        self.reports.retain(|report| self.held.contains_key(&report.token));
    }

    fn receive(&mut self, message: Outgoing, world: &mut World) {
        self.grace = message.grace.unwrap_or(self.grace);
        let heard = self.stream.as_ref().expect("it is connected").heard;
        for run in message.deliveries.into_iter().map(|delivery| delivery.run) {
            if run.follows.is_none() {
                let (key, ttl) = (run.key.to_string(), run.ttl);
                let held =
                    Held { key, ttl, counted_from: heard, renewed: heard, ..Held::default() };
                self.held.insert(run.token.0, held);
            }
            let Some(held) = self.held.get_mut(&run.token.0).filter(|it| !it.over) else {
                continue;
            };
            held.waiting.extend(run.events.iter().enumerate().map(|(at, id)| Event {
                id: id.0,
                attempt: if at == 0 { run.attempt } else { 1 },
                redelivered: at < run.redelivered,
            }));
        }
        for Token(token) in &message.lost {
            world.note("lost", format_args!("{token}"));
            self.give_up(*token, world);
        }
        for Token(token) in message.recalled {
            let idle = |it: &&mut Held| it.running.is_none() && !it.waiting.is_empty();
            if let Some(held) = self.held.get_mut(&token).filter(idle) {
                (held.over, held.waiting) = (true, VecDeque::new());
                self.report(token, Verb::Release, true, world);
            }
        }
        let stream = self.stream.as_mut().expect("it is connected");
        stream.must_report |= !message.lost.is_empty();
        while let Some((sequence, sent)) = stream.sent.pop_front_if(|it| it.0 <= message.confirmed)
        {
            stream.heard = sent;
            while let Some(report) = self.reports.pop_front_if(|it| it.sequence == sequence) {
                let held = self.held.get_mut(&report.token).expect("it has a report");
                match report.verb {
                    Verb::Ack { through, .. } => held.started.retain(|event| event.id != through),
                    Verb::Renew => held.counted_from = sent,
                    Verb::Nack { .. } => held.started.clear(),
                    // A stale report is confirmed too.
                    Verb::Release => continue,
                }
                world.history.answered(report.number, true, world.now);
            }
        }
        self.forget_finished();
        if message.drain {
            self.links.iter_mut().for_each(|link| link.cut(world));
        }
    }

    fn run_handlers(&mut self, world: &mut World) {
        for token in Vec::from_iter(self.held.keys().copied()) {
            let held = &self.held[&token];
            let (hold, age) = (self.hold(held), world.now - held.counted_from);
            let unproven = held.started.is_empty() && !held.over;
            // A lease that has not been started may wait indefinitely for its first confirmation.
            if age >= hold * 4 / 5 && !held.started.is_empty() {
                self.give_up(token, world);
            } else if held.running.is_some_and(|(_, end)| end <= world.now) {
                let id = self.stop_handler(token, world).expect("it was running").id;
                let failed = world.fault_occurs(20);
                let verb = match failed {
                    true => Verb::Nack { id, delay: Duration::ZERO },
                    false => Verb::Ack { through: id, state: false },
                };
                self.report(token, verb, false, world);
                let held = self.held.get_mut(&token).expect("it is held");
                held.over = failed;
                held.waiting.retain(|_| !failed);
            } else if (unproven || held.running.is_some() || !held.waiting.is_empty())
                && self.stream.is_some()
                && world.now >= held.renewed + hold / 5
            {
                self.held.get_mut(&token).expect("it is held").renewed = world.now;
                self.report(token, Verb::Renew, false, world);
            }
            self.start_handler(token, world);
        }
    }

    fn start_handler(&mut self, token: u64, world: &mut World) {
        let busy = self.held.values().filter(|it| it.running.is_some()).count() as u32;
        let held = &self.held[&token];
        let fresh = world.now - held.counted_from < self.hold(held) / 2;
        if busy >= self.hello.concurrency || held.running.is_some() || !fresh {
            return;
        }
        let longest = if world.fault_occurs(3) { 500 } else { 2 };
        let (end, held) = (world.now + world.pause(longest), self.held.get_mut(&token).unwrap());
        if let Some(event) = held.waiting.pop_front() {
            held.started.push(event);
            held.running = Some((world.now, end));
        }
    }

    fn send_reports(&mut self, world: &mut World) {
        let Some(stream) = &mut self.stream else { return };
        // Send one request for each report, because the entries of a request take effect by kind and not in order.
        let mut unsent: Vec<_> =
            self.reports.iter_mut().filter(|it| it.sequence == 0).map(Some).collect();
        if std::mem::take(&mut stream.must_report) {
            unsent.push(None);
        }
        for report in unsent {
            stream.sequence += 1;
            stream.sent.push_back((stream.sequence, world.now));
            let mut settlement = Settlement::default();
            if let Some(report) = report {
                report.sequence = stream.sequence;
                let (key, token) = (self.held[&report.token].key.clone(), Token(report.token));
                add(report, key, token, &mut settlement);
            }
            let Stream { session, sequence, .. } = *stream;
            let link = self.links.last_mut().expect("a stream has a link");
            link.send(Request::Report { session, sequence, settlement, drain: false }, world);
        }
    }
}

fn add(report: &Report, key: String, token: Token, to: &mut Settlement) {
    match report.verb {
        Verb::Ack { through, .. } => to.acks.push(Ack {
            key,
            token,
            through: EventId(through),
            state: None,
            cancel_timers: Vec::new(),
        }),
        Verb::Nack { id, delay } => {
            let (id, delay, reason) = (EventId(id), Some(delay), "it broke".into());
            to.nacks.push(Nack { key, token, id, delay, reason, no_retry: false, shared: false })
        }
        Verb::Release => {
            let (delay, unstarted) = (Duration::ZERO, report.unstarted);
            to.releases.push(Release { key, token, delay, unstarted, scope: Default::default() })
        }
        Verb::Renew => to.renewals.push(Renewal { key, token }),
    }
}

impl Actor for ResumingWorker {
    fn listen(&mut self, world: &mut World) {
        self.links.iter_mut().for_each(|link| link.listen(world));
    }

    fn act(&mut self, world: &mut World) -> Duration {
        self.phase = world.phase;
        for at in 0..self.links.len() {
            for message in self.links[at].transfer(world) {
                match message {
                    _ if self.stream.as_ref().map(|it| it.session)
                        != Some(self.links[at].session) => {}
                    Some(message) => self.receive(message, world),
                    None => self.disconnect(world),
                }
            }
        }
        self.links.retain(|link| !link.is_over());
        self.run_handlers(world);
        if self.stream.is_none() && self.offline_until <= world.now {
            self.connect(world);
        }
        self.send_reports(world);
        if world.fault_occurs(60) {
            self.links.iter_mut().for_each(|link| link.cut(world));
        }
        let idle = self.held.is_empty() && self.links.iter().all(Link::is_quiet);
        Duration::from_millis(if idle { 10 } else { 3 })
    }

    fn is_done(&self, _: Phase) -> bool {
        self.phase != Phase::Faulty
            && self.held.is_empty()
            && self.stream.as_ref().is_some_and(|stream| stream.sent.is_empty())
            && self.links.iter().all(Link::is_quiet)
    }
}
