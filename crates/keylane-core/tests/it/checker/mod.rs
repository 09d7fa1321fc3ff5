//! Checks what clients saw against Keylane's guarantees. It knows nothing about the server except the protocol.
//!
//! A test records each push, lease and settlement in a [`History`], with the interval in which it happened. It
//! calls [`History::check`] once the queues have drained. The order of recording does not matter. Wide intervals
//! are allowed, and only weaken the rules about time: order, loss and replay are checked by ids and tokens alone.
//!
//! The cluster tests of the `keylane` crate include this module by path, so it may depend only on `bytes`.

mod case;
mod claims;
mod fencing;
mod handlers;
mod order;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use case::{Case, KeyHistory, require};

/// Since the start of the run, on the harness's clock.
pub type At = Duration;
/// Names one event that a producer means to store once, however often it sends it.
pub type Tag = usize;

/// An event as its producer makes it.
#[derive(Clone, Debug, Default)]
pub struct Event {
    pub key: String,
    pub kind: String,
    pub delay: Duration,
    pub payload: Bytes,
}

/// A lease or an extension as its worker receives it. The fields are those of `Lease` in `worker.proto`.
#[derive(Debug, Default)]
pub struct Run {
    pub key: String,
    pub token: u64,
    pub ttl: Duration,
    pub state: Bytes,
    pub events: Vec<LeasedEvent>,
    pub follows_id: u64,
}

#[derive(Debug)]
pub struct LeasedEvent {
    pub id: u64,
    pub payload: Bytes,
    pub attempt: u32,
}

#[derive(Default)]
pub struct History {
    pub queues: BTreeMap<String, Guarantees>,
    events: Vec<Offered>,
    leases: Vec<Lease>,
    settlements: Vec<Settlement>,
    /// SQS receives. Each is like a lease whose `ttl` is the visibility timeout.
    receives: Vec<Lease>,
    claim_changes: Vec<claims::ClaimChange>,
    runs: Vec<HandlerRun>,
    /// When a leader was lost.
    takeovers: Vec<At>,
    /// Dead letters, by id.
    dead: BTreeMap<u64, (Tag, At)>,
    purges: Vec<Operation>,
    interruptions: Vec<Operation>,
    resumes: Vec<Operation>,
    /// Violations that were found while recording.
    faults: Vec<String>,
}

/// The guarantees that a queue's settings give. If the settings change, use the weakest.
#[derive(Clone, Debug, Default)]
pub struct Guarantees {
    pub max_events_per_lease: Option<usize>,
    pub handler_timeout: Option<Duration>,
    /// Order holds only among the events of one type.
    pub by_priority: bool,
    pub may_dead_letter: bool,
    /// `on_loss = drop`.
    pub at_most_once: bool,
    /// Delays may be cut short, by a clock that was set.
    pub loose_delays: bool,
    /// `handover = on-disconnect` was chosen.
    pub may_overlap: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    queue: String,
    key: String,
}

struct Offered {
    lane: Lane,
    producer: usize,
    event: Event,
    offered: At,
    /// When it was confirmed, with its id. The id is 0 if the reply had none.
    confirmed: Option<(u64, At)>,
    /// Sends that were not refused.
    unrefused: u32,
    /// Redrives that were asked for, and that were confirmed.
    redrives: (usize, usize),
    deadline: Option<At>,
}

#[derive(Debug)]
struct Lease {
    lane: Lane,
    token: u64,
    ttl: Duration,
    state: Bytes,
    /// Between which times its first run was sent.
    sent: (At, At),
    events: Vec<Sent>,
    /// From when something other than its worker or its clock may have ended it.
    interrupted: Option<At>,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    id: u64,
    tag: Tag,
    attempt: u32,
    between: (At, At),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verb {
    /// If `state`, it sets the key's state to [`state_of`] its token.
    Ack {
        through: u64,
        state: bool,
    },
    Nack {
        id: u64,
        delay: Duration,
    },
    Release,
    Renew,
}

#[derive(Debug)]
struct Settlement {
    lane: Lane,
    token: u64,
    verb: Verb,
    sent: At,
    /// Whether it was accepted, and by when.
    answer: Option<(bool, At)>,
}

#[derive(Debug)]
struct HandlerRun {
    lane: Lane,
    id: u64,
    redelivered: bool,
    between: (At, At),
}

/// An operator's command or another outside change, for one key or a whole queue.
struct Operation {
    queue: String,
    key: Option<String>,
    began: At,
    /// If it took effect, it had by then.
    ended: At,
    confirmed: bool,
}

impl Operation {
    fn new(queue: &str, key: Option<&str>, (began, ended): (At, At)) -> Self {
        Self { queue: queue.into(), key: key.map(Into::into), began, ended, confirmed: false }
    }

    fn reaches(&self, lane: &Lane) -> bool {
        self.queue == lane.queue && self.key.as_ref().is_none_or(|key| *key == lane.key)
    }
}

pub fn state_of(token: u64) -> Bytes {
    token.to_string().into()
}

fn lane(queue: &str, key: &str) -> Lane {
    Lane { queue: queue.into(), key: key.into() }
}

impl History {
    /// Notes an event that `producer` is about to send, and gives it a payload of about `size` bytes
    /// by which it is known again. One producer's events of one key must be stored in this order.
    pub fn offer(
        &mut self,
        queue: &str,
        producer: usize,
        event: &mut Event,
        size: usize,
        at: At,
    ) -> Tag {
        let tag = self.events.len();
        let unit = format!("{tag};");
        event.payload = unit.repeat(1 + size / unit.len()).into();
        self.events.push(Offered {
            lane: lane(queue, &event.key),
            producer,
            event: event.clone(),
            offered: at,
            confirmed: None,
            unrefused: 0,
            redrives: (0, 0),
            deadline: None,
        });
        tag
    }

    /// Call this before each attempt to send the event.
    pub fn sending(&mut self, tag: Tag) {
        self.events[tag].unrefused += 1;
    }

    /// One sending was refused, and so stored nothing.
    pub fn refused(&mut self, tag: Tag) {
        self.events[tag].unrefused -= 1;
    }

    /// It is stored, now or before. `id` is 0 if the answer had none.
    pub fn confirmed(&mut self, tag: Tag, id: u64, at: At) {
        let (first, _) = self.events[tag].confirmed.get_or_insert((id, at));
        if *first == 0 {
            *first = id;
        } else if id != 0 && id != *first {
            self.faults
                .push(format!("stored twice: event #{tag} was given the ids {first} and {id}"));
        }
    }

    /// Nothing stands in this event's way, so it must be delivered by then.
    pub fn expect_by(&mut self, tag: Tag, deadline: At) {
        self.events[tag].deadline = Some(deadline);
    }

    /// A lease or an extension, which the server sent at some time `between`.
    pub fn leased(&mut self, queue: &str, lease: &Run, between: (At, At)) {
        let new = self.identify_run(queue, lease, between);
        if lease.follows_id == 0 {
            return self.leases.push(new);
        }
        let Lease { lane, events, .. } = new;
        let extended =
            self.leases.iter_mut().rev().find(|it| it.token == lease.token && it.lane == lane);
        match extended.filter(|it| it.events.last().is_some_and(|last| last.id == lease.follows_id))
        {
            Some(extended) => extended.events.extend(events),
            None => {
                self.faults.push(format!("order: {lease:?} does not follow its lease's last event"))
            }
        }
    }

    /// Records a settlement before it is sent. Returns the number to pass to [`Self::answered`].
    pub fn settling(&mut self, queue: &str, key: &str, token: u64, verb: Verb, at: At) -> usize {
        let lane = lane(queue, key);
        self.settlements.push(Settlement { lane, token, verb, sent: at, answer: None });
        self.settlements.len() - 1
    }

    pub fn answered(&mut self, settlement: usize, accepted: bool, at: At) {
        self.settlements[settlement].answer = Some((accepted, at));
    }

    /// A handler ran for exactly this time, until it returned or was cancelled.
    pub fn ran(&mut self, queue: &str, key: &str, id: u64, redelivered: bool, between: (At, At)) {
        self.runs.push(HandlerRun { lane: lane(queue, key), id, redelivered, between });
    }

    /// The leader has gone. The next one counts the time of the leases that it inherits afresh.
    pub fn leader_lost(&mut self, at: At) {
        self.takeovers.push(at);
    }

    /// A dead letter was seen. Every one must be, before it is redriven or purged, or at the end.
    pub fn dead_letter(&mut self, queue: &str, key: &str, id: u64, payload: &Bytes, at: At) {
        if let Some(tag) = self.identify(&lane(queue, key), id, payload) {
            self.dead.entry(id).or_insert((tag, at));
        }
    }

    pub fn redriving(&mut self, id: u64) {
        self.events[self.dead[&id].0].redrives.0 += 1;
    }

    pub fn redriven(&mut self, id: u64) {
        self.events[self.dead[&id].0].redrives.1 += 1;
    }

    /// A purge took effect at some time `between`, or may have.
    pub fn purged(&mut self, queue: &str, key: Option<&str>, between: (At, At), confirmed: bool) {
        self.purges.push(Operation { confirmed, ..Operation::new(queue, key, between) });
    }

    /// Leases may have ended at some time `between`, through an operator or a change of leader.
    pub fn interrupted(&mut self, queue: &str, key: Option<&str>, between: (At, At)) {
        self.interruptions.push(Operation::new(queue, key, between));
    }

    /// An operator may have cut a backoff or a hold short.
    pub fn resumed(&mut self, queue: &str, key: Option<&str>, between: (At, At)) {
        self.resumes.push(Operation::new(queue, key, between));
    }

    /// This lease may end from now on, because its stream has ended or the server says so.
    pub fn lease_interrupted(&mut self, token: u64, at: At) {
        for lease in self.leases.iter_mut().filter(|lease| lease.token == token) {
            lease.interrupted.get_or_insert(at);
        }
    }

    /// The first promise that was broken, if one was.
    pub fn check(&self) -> Result<(), String> {
        self.faults.first().cloned().map_or(Ok(()), Err)?;
        let mut lanes = BTreeMap::<&Lane, KeyHistory<'_>>::new();
        for (tag, event) in self.events.iter().enumerate() {
            lanes.entry(&event.lane).or_default().tags.push(tag);
        }
        self.leases.iter().for_each(|it| lanes.entry(&it.lane).or_default().leases.push(it));
        self.settlements
            .iter()
            .for_each(|it| lanes.entry(&it.lane).or_default().settlements.push(it));
        self.receives.iter().for_each(|it| lanes.entry(&it.lane).or_default().receives.push(it));
        for change in &self.claim_changes {
            lanes.entry(&change.lane).or_default().claim_changes.push(change);
        }
        self.runs.iter().for_each(|it| lanes.entry(&it.lane).or_default().runs.push(it));
        lanes.into_iter().try_for_each(|(lane, mut of_key)| {
            of_key.leases.sort_by_key(|lease| lease.token);
            let case = Case { history: self, lane, guarantees: &self.queues[&lane.queue], of_key };
            let verdict = case
                .check_handlers()
                .and_then(|()| case.check_fencing())
                .and_then(|()| case.check_claims())
                .and_then(|()| case.check_events());
            verdict.map_err(|broken| {
                format!("{broken} (key {:?} of queue {:?})", lane.key, lane.queue)
            })
        })
    }

    fn identify_run(&mut self, queue: &str, run: &Run, between: (At, At)) -> Lease {
        let lane = lane(queue, &run.key);
        let events = run.events.iter().filter_map(|event| {
            let tag = self.identify(&lane, event.id, &event.payload)?;
            Some(Sent { id: event.id, tag, attempt: event.attempt, between })
        });
        let (events, token, ttl, state) = (events.collect(), run.token, run.ttl, run.state.clone());
        Lease { lane, token, ttl, state, sent: between, events, interrupted: None }
    }

    fn identify(&mut self, lane: &Lane, id: u64, payload: &Bytes) -> Option<Tag> {
        let tag =
            str::from_utf8(payload).ok().and_then(|text| text.split(';').next()?.parse().ok());
        let is_it = |it: &Offered| it.event.payload == payload && it.lane == *lane;
        let tag = tag.filter(|tag: &Tag| self.events.get(*tag).is_some_and(is_it));
        if tag.is_none() {
            self.faults
                .push(format!("corrupt: event {id} of {lane:?} was never pushed: {payload:?}"));
        }
        tag
    }
}
