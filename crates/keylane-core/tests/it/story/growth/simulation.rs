//! A queue grows twice under seeded faults, and the [`checker`](crate::checker) examines what its clients saw.
//!
//! Shards stall and restart, and their clocks differ. Shipments and their answers are lost, repeated and late. Clients
//! route by an old count for a time, repeat batches, and keep leases for too long.
//! `KEYLANE_SEEDS` chooses the seeds, as for the simulator.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::{Ack, Nack, Settlement, Stale, Token};
use keylane_core::ledger::{BatchNumber, Due, EventId, NewTimer, NotStored, Receipt, Time};
use keylane_core::shard::{
    Acks, Body, Delivery, NewEvent, PullRequest, PushBuilder, Request, TargetLayout,
};

use super::cluster::*;
use crate::checker::{self, At, Event, Guarantees, History, Tag, Verb, state_of};
use crate::reply::TryRecvError;
use crate::story::rig::*;

const KEYS: usize = 24;
/// The payloads of timers start with this. The checker does not know them.
const TIMER_PREFIX: &str = "timer";

struct Simulation {
    cluster: Cluster,
    random: Rng,
    history: History,
    producers: Vec<Producer>,
    pulls: Vec<(At, Answer<Vec<Delivery>>)>,
    /// Each with the time at which it is settled.
    leases: Vec<(At, Delivery)>,
    settlements: Vec<(usize, Answer<Vec<Stale>>)>,
    /// The id with which each confirmed timer has been delivered.
    timers: BTreeMap<String, Option<EventId>>,
    /// The catalog's count some time ago.
    old_count: u32,
}

/// One partition's receipt for a batch, or the answer that is still to come.
type Part = Result<Receipt, Answer<Receipt>>;

/// Sends one batch at a time, split as the server does. Its number decides what finds its duplicates.
#[derive(Default)]
struct Producer {
    sequence: u64,
    events: Vec<(Tag, Event)>,
    /// The count that it was split by, and each partition's answer.
    sent: Option<(u32, Vec<Part>)>,
}

impl Simulation {
    fn new(seed: u64, planted: Option<Planted>) -> Self {
        let mut random = Rng::with_seed(seed);
        let (count, by_priority) = (random.u32(1..=2), random.bool());
        let order = if by_priority { "priority" } else { "fifo" };
        let settings = format!(
            "lease_timeout=200ms retry_max=10ms retry_min=1ms max_attempts=1000 priority.high=2 order={order}"
        );
        let mut cluster = Cluster::with_seed(random.u64(..), count, &settings);
        // In every other seed, the first shards' clocks are ahead, and they know a producer that has left.
        for rig in cluster.shards.iter_mut().filter(|_| seed % 2 == 1) {
            rig.pass(secs(300));
            let number = BatchNumber { producer: [1; 16], sequence: 1, seen: 0 };
            let push = PushBuilder::new(Time::ZERO, 0, 0).finish(QUEUE, Some(number), Acks::Quorum);
            let push = push.for_partition(TargetLayout { generation: 1, count }, false);
            rig.begin(|reply| Request::Push(push, reply)).try_recv().unwrap().unwrap();
        }
        (cluster.is_faulty, cluster.planted) = (true, planted);
        let mut history = History::default();
        history.queues.insert(QUEUE.into(), Guarantees { by_priority, ..Guarantees::default() });
        let (pulls, leases, settlements, timers) = Default::default();
        let producers = (0..3).map(|_| Producer::default()).collect();
        Self {
            cluster,
            random,
            history,
            producers,
            pulls,
            leases,
            settlements,
            timers,
            old_count: count,
        }
    }

    fn run(&mut self) -> Result<(), String> {
        for _ in 0..2 {
            // Sometimes the workers are slow, and the queue grows with a backlog.
            let pull_odds = [1, 12][self.random.usize(..2)];
            (0..self.random.u8(10..80)).for_each(|_| self.step(true, pull_odds));
            self.cluster.begin_growth(
                self.cluster.count * self.random.u32(2..=3).min(12 / self.cluster.count),
            );
            self.run_until("the growth", true, pull_odds, |it| it.cluster.growing_from.is_none())?;
        }
        self.cluster.is_faulty = false;
        for rig in &mut self.cluster.shards {
            rig.disk_stalled = false;
            rig.run();
        }
        self.run_until("draining", false, 1, |it| {
            it.producers.iter().all(|producer| producer.events.is_empty())
                && it.cluster.shards.iter().all(|rig| rig.queue().stored_events() == 0)
        })?;
        self.history.check()?;
        match self.timers.iter().find(|(_, id)| id.is_none()) {
            Some((timer, _)) => Err(format!("lost: {timer} never fired")),
            None => Ok(()),
        }
    }

    fn run_until(
        &mut self,
        what: &str,
        produces: bool,
        pull_odds: u8,
        is_done: fn(&Self) -> bool,
    ) -> Result<(), String> {
        for _ in 0..10_000 {
            if is_done(self) {
                return Ok(());
            }
            self.step(produces, pull_odds);
        }
        Err(format!("stuck: {what} never ended"))
    }

    fn step(&mut self, produces: bool, pull_odds: u8) {
        self.cluster.step();
        if self.random.u8(..10) == 0 {
            self.old_count = self.cluster.count;
        }
        if self.cluster.is_faulty {
            self.cause_fault();
        }
        self.listen();
        (0..self.producers.len()).for_each(|number| self.produce(number, produces));
        if produces && self.random.u8(..8) == 0 {
            self.set_timer();
        }
        for rig in &mut self.cluster.shards[..self.cluster.count as usize] {
            if self.random.u8(..pull_odds) == 0 {
                let pull = PullRequest { max_keys: 2, max_events_per_key: 3, ..pull("") };
                self.pulls.push((self.cluster.sink.now.since(Time::ZERO), rig.begin_pull(pull)));
            }
        }
        self.listen();
        let now = self.now();
        for (_, delivery) in self.leases.extract_if(.., |(due, _)| *due <= now).collect::<Vec<_>>()
        {
            self.settle(delivery);
        }
        self.listen();
    }

    fn now(&self) -> At {
        self.cluster.sink.now.since(Time::ZERO)
    }

    /// The count by which a client routes its next request.
    fn count(&mut self) -> u32 {
        if self.random.bool() { self.old_count } else { self.cluster.count }
    }

    fn cause_fault(&mut self) {
        let (now, index) = (self.now(), self.random.usize(..self.cluster.shards.len()));
        let rig = &mut self.cluster.shards[index];
        match self.random.u8(..30) {
            0 => {
                rig.restart();
                self.history.leader_lost(now);
            }
            1 => rig.disk_stalled = true,
            2..20 => {
                rig.disk_stalled = false;
                rig.run();
            }
            _ => {}
        }
    }

    fn produce(&mut self, number: usize, makes_more: bool) {
        let (now, count) = (self.now(), self.count());
        let producer = &mut self.producers[number];
        if producer.events.is_empty() && makes_more {
            producer.sequence += 1;
            for _ in 0..self.random.u8(1..4) {
                let (key, kind) = (
                    format!("k{}", self.random.usize(..KEYS)),
                    ["", "high"][self.random.usize(..2)],
                );
                let mut event = Event { key, kind: kind.into(), ..Event::default() };
                producer
                    .events
                    .push((self.history.offer(QUEUE, number, &mut event, 8, now), event));
            }
        }
        if producer.sent.is_some() || producer.events.is_empty() {
            return;
        }
        producer.events.iter().for_each(|(tag, _)| self.history.sending(*tag));
        let (sequence, layout) = (producer.sequence, TargetLayout { generation: 1, count });
        let batch = (number == 0).then_some(BatchNumber {
            producer: [0; 16],
            sequence,
            seen: sequence - 1,
        });
        let answers =
            self.cluster.shards[..count as usize].iter_mut().enumerate().map(|(index, rig)| {
                let mut push = PushBuilder::new(Time::ZERO, 0, 0);
                for (tag, Event { key, kind, payload, .. }) in
                    producer.events.iter().filter(|it| home(&it.1.key, count) == index)
                {
                    let (name, position) =
                        (tag.to_string(), (number == 2).then_some(("log", *tag as u64)));
                    let dedup_id = if number == 1 { &name } else { "" };
                    push.add(&NewEvent { kind, dedup_id, position, ..NewEvent::new(key, payload) });
                }
                let push = push.finish(QUEUE, batch, Acks::Quorum).for_partition(layout, true);
                Err(rig.begin(|reply| Request::Push(push, reply)))
            });
        producer.sent = Some((count, answers.collect()));
    }

    fn set_timer(&mut self) {
        let (key, name) = (
            format!("t{}", self.random.usize(..KEYS)),
            format!("{TIMER_PREFIX}{}", self.now().as_millis()),
        );
        let due = Due::After(ms(self.random.u64(..500)));
        let event = NewEvent {
            timer: Some(NewTimer { name: &name, due }),
            ..NewEvent::new(&key, name.as_bytes())
        };
        let mut push = PushBuilder::new(Time::ZERO, 0, 0);
        push.add(&event);
        let layout = TargetLayout { generation: 1, count: self.cluster.count };
        let push = push.finish(QUEUE, None, Acks::Quorum).for_partition(layout, false);
        if let Ok(Ok(_)) =
            self.cluster.of(&key).begin(|reply| Request::Push(push, reply)).try_recv()
        {
            self.timers.insert(name, None);
        }
    }

    fn settle(&mut self, Delivery { run, .. }: Delivery) {
        let (key, token, now, count) = (run.key.to_string(), run.token, self.now(), self.count());
        let (id, through) =
            (run.events[self.random.usize(..run.events.len())], run.events[run.events.len() - 1]);
        let mut settlement = Settlement::default();
        let verb = if self.random.u8(..6) == 0 {
            let (key, reason) = (key.clone(), String::new());
            settlement.nacks.push(Nack {
                key,
                token,
                id,
                delay: None,
                reason,
                no_retry: false,
                shared: false,
            });
            Verb::Nack { id: id.0, delay: Duration::ZERO }
        } else {
            let state = Some(state_of(token.0));
            settlement.acks.push(Ack {
                key: key.clone(),
                token,
                through,
                state,
                cancel_timers: Vec::new(),
            });
            Verb::Ack { through: through.0, state: true }
        };
        let answer = self.holder(token, count).begin_settle(settlement);
        if key.starts_with('k') {
            self.settlements.push((self.history.settling(QUEUE, &key, token.0, verb, now), answer));
        }
    }

    fn holder(&mut self, token: Token, count: u32) -> &mut Rig {
        &mut self.cluster.shards[(token.0 % u64::from(count)) as usize]
    }

    /// Records the answers that have come.
    fn listen(&mut self) {
        let now = self.now();
        self.settlements.retain_mut(|(number, answer)| match answer.try_recv() {
            Ok(Ok(stale)) => {
                self.history.answered(*number, stale.is_empty(), now);
                false
            }
            other => matches!(other, Err(TryRecvError::Empty)),
        });
        let mut deliveries = Vec::new();
        self.pulls.retain_mut(|(asked, answer)| match answer.try_recv() {
            Ok(Ok(leases)) => {
                deliveries.extend(leases.into_iter().map(|lease| (*asked, lease)));
                false
            }
            other => matches!(other, Err(TryRecvError::Empty)),
        });
        deliveries.into_iter().for_each(|(asked, delivery)| self.take_lease(asked, delivery));
        (0..self.producers.len()).for_each(|number| self.take_receipts(number));
    }

    fn take_lease(&mut self, asked: At, delivery: Delivery) {
        let Delivery { run, bodies } = &delivery;
        let payloads =
            bodies.iter().map(|body| body.slice_ref(Body::decode(body).unwrap().payload));
        let attempts = [run.attempt].into_iter().chain(std::iter::repeat(1));
        let events = run.events.iter().zip(payloads).zip(attempts);
        let events = events.map(|((id, payload), attempt)| checker::LeasedEvent {
            id: id.0,
            payload,
            attempt,
        });
        if run.key.starts_with('k') {
            let (key, state, events) = (run.key.to_string(), run.state.clone(), events.collect());
            let lease = checker::Run {
                key,
                token: run.token.0,
                ttl: run.ttl,
                state,
                events,
                follows_id: 0,
            };
            self.history.leased(QUEUE, &lease, (asked, self.now()));
        } else {
            for event in events {
                let first = self
                    .timers
                    .entry(String::from_utf8(event.payload.into()).unwrap())
                    .or_default();
                assert_eq!(
                    first.get_or_insert(EventId(event.id)).0,
                    event.id,
                    "a timer fired twice"
                );
            }
        }
        let delay = if self.cluster.is_faulty && self.random.u8(..20) == 0 { 300 } else { 12 };
        self.leases.push((self.now() + ms(self.random.u64(..delay)), delivery));
    }

    fn take_receipts(&mut self, number: usize) {
        let (now, producer) = (self.now(), &mut self.producers[number]);
        let Some((count, mut answers)) = producer.sent.take() else { return };
        for answer in &mut answers {
            match answer.as_mut().map_err(|pending| pending.try_recv()) {
                Ok(_) | Err(Err(TryRecvError::Empty)) => {}
                Err(Ok(Ok(receipt))) => *answer = Ok(receipt),
                Err(_) => return,
            }
        }
        if answers.iter().any(Result::is_err) {
            return producer.sent = Some((count, answers));
        }
        for (index, receipt) in answers.into_iter().flatten().enumerate() {
            // A repeat is answered for the share that it had when it was stored.
            let (step, events) = (receipt.partitions, producer.events.iter());
            let share = events.filter(|(_, event)| home(&event.key, step) == index % step as usize);
            for (position, (tag, _)) in (0..).zip(share) {
                let id = match receipt.not_stored.iter().find(|(at, _)| *at == position) {
                    None => receipt.first_id.0 + u64::from(position * step),
                    Some((_, NotStored::Duplicate(original))) => original.map_or(0, |id| id.0),
                    Some(refused) => panic!("{refused:?}"),
                };
                self.history.confirmed(*tag, id, now);
            }
        }
        // Otherwise the answer counts as lost.
        if !self.cluster.is_faulty || self.random.u8(..3) > 0 {
            producer.events.clear();
        }
    }
}

#[test]
fn every_seed_keeps_the_promises() {
    for seed in crate::sim::seeds(0..8) {
        assert_eq!(Simulation::new(seed, None).run(), Ok(()), "KEYLANE_SEEDS={seed}");
    }
}

#[test]
fn checker_notices_a_key_that_is_released_early_and_copies_that_are_missing() {
    for (planted, verdicts) in [
        (Planted::EarlyRelease, &["order", "two holders", "token", "state"][..]),
        (Planted::NoCopies, &["stored twice"]),
    ] {
        let is_noticed = |broken: String| verdicts.iter().any(|it| broken.starts_with(it));
        assert!(
            (0..40).any(|seed| Simulation::new(seed, Some(planted)).run().is_err_and(is_noticed)),
            "{planted:?}"
        );
    }
}
