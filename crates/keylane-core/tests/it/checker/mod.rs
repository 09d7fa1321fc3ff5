//! Holds what clients saw against the promises. It knows nothing of the server but its protocol.
//!
//! A harness notes in a [`History`] each push, lease and settlement, with the times between which it
//! happened, and calls [`History::check`] once the queues have drained. Any order of noting will do,
//! and so will wide bounds: they only weaken the rules that depend on time. Order, loss and replay are
//! judged by ids and tokens alone.

mod case;
mod fencing;
mod handlers;
mod order;
mod proof;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use keylane::proto as pb;

use case::{Case, Story, require};

/// Since the start of the run, on the harness's clock.
pub type At = Duration;
/// Names one event that a producer means to store once, however often it sends it.
pub type Tag = usize;

#[derive(Default)]
pub struct History {
    pub queues: BTreeMap<String, Terms>,
    events: Vec<Offered>,
    leases: Vec<Lease>,
    settlements: Vec<Settlement>,
    runs: Vec<HandlerRun>,
    /// When a leader was lost.
    takeovers: Vec<At>,
    /// Dead letters, by id.
    dead: BTreeMap<u64, (Tag, At)>,
    purges: Vec<Act>,
    upsets: Vec<Act>,
    resumes: Vec<Act>,
    /// What was wrong at first sight.
    faults: Vec<String>,
}

/// What a queue's settings allow. Where they change, give the loosest.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub max_events_per_lease: Option<usize>,
    pub handler_timeout: Option<Duration>,
    /// Order holds only among the events of one type.
    pub by_priority: bool,
    pub may_bury: bool,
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
    event: pb::Event,
    offered: At,
    /// With its id, or 0 if that was not told.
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
    upset: Option<At>,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    id: u64,
    tag: Tag,
    attempt: u32,
    between: (At, At),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Word {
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
    word: Word,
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

/// Something done to one key, or to a whole queue.
struct Act {
    queue: String,
    key: Option<String>,
    began: At,
    /// If it took effect, it had by then.
    ended: At,
    confirmed: bool,
}

impl Act {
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

fn span(duration: Option<prost_types::Duration>) -> Duration {
    duration.and_then(|it| it.try_into().ok()).unwrap_or_default()
}

impl History {
    /// Notes an event that `producer` is about to send, and gives it a payload of about `size` bytes
    /// by which it is known again. One producer's events of one key must be stored in this order.
    pub fn offer(
        &mut self,
        queue: &str,
        producer: usize,
        event: &mut pb::Event,
        size: usize,
        at: At,
    ) -> Tag {
        let tag = self.events.len();
        let word = format!("{tag};");
        event.payload = word.repeat(1 + size / word.len()).into();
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

    /// Before each time that it is sent.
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
    pub fn leased(&mut self, queue: &str, lease: &pb::Lease, between: (At, At)) {
        let lane = lane(queue, &lease.key);
        let events = lease.events.iter().filter_map(|event| {
            let tag = self.recognise(&lane, event.id, &event.payload)?;
            Some(Sent { id: event.id, tag, attempt: event.attempt, between })
        });
        let events: Vec<_> = events.collect();
        if lease.follows_id == 0 {
            let (token, ttl, state) = (lease.token, span(lease.ttl), lease.state.clone());
            return self.leases.push(Lease {
                lane,
                token,
                ttl,
                state,
                sent: between,
                events,
                upset: None,
            });
        }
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

    /// Before it is sent. Returns what to give [`Self::answered`], if an answer comes.
    pub fn settling(&mut self, queue: &str, key: &str, token: u64, word: Word, at: At) -> usize {
        let lane = lane(queue, key);
        self.settlements.push(Settlement { lane, token, word, sent: at, answer: None });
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
        if let Some(tag) = self.recognise(&lane(queue, key), id, payload) {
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
        self.purges.push(Act { confirmed, ..Act::new(queue, key, between) });
    }

    /// Leases may have ended at some time `between`, through an operator or a change of leader.
    pub fn upset(&mut self, queue: &str, key: Option<&str>, between: (At, At)) {
        self.upsets.push(Act::new(queue, key, between));
    }

    /// An operator may have cut a backoff or a hold short.
    pub fn resumed(&mut self, queue: &str, key: Option<&str>, between: (At, At)) {
        self.resumes.push(Act::new(queue, key, between));
    }

    /// This lease may end from now on, because its stream has ended or the server says so.
    pub fn upset_lease(&mut self, token: u64, at: At) {
        for lease in self.leases.iter_mut().filter(|lease| lease.token == token) {
            lease.upset.get_or_insert(at);
        }
    }

    /// The first promise that was broken, if one was.
    pub fn check(&self) -> Result<(), String> {
        self.faults.first().cloned().map_or(Ok(()), Err)?;
        let mut lanes = BTreeMap::<&Lane, Story<'_>>::new();
        for (tag, event) in self.events.iter().enumerate() {
            lanes.entry(&event.lane).or_default().tags.push(tag);
        }
        self.leases.iter().for_each(|it| lanes.entry(&it.lane).or_default().leases.push(it));
        self.settlements
            .iter()
            .for_each(|it| lanes.entry(&it.lane).or_default().settlements.push(it));
        self.runs.iter().for_each(|it| lanes.entry(&it.lane).or_default().runs.push(it));
        lanes.into_iter().try_for_each(|(lane, mut story)| {
            story.leases.sort_by_key(|lease| lease.token);
            let case = Case { history: self, lane, terms: &self.queues[&lane.queue], story };
            let verdict = case
                .check_handlers()
                .and_then(|()| case.check_fencing())
                .and_then(|()| case.check_events());
            verdict.map_err(|broken| {
                format!("{broken} (key {:?} of queue {:?})", lane.key, lane.queue)
            })
        })
    }

    fn recognise(&mut self, lane: &Lane, id: u64, payload: &Bytes) -> Option<Tag> {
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
