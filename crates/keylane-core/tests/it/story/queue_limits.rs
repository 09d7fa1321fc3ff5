//! A queue's rate and concurrency over several partitions, with a network that loses, repeats and delays messages,
//! and with leaders that restart.

use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::{DelayScope, KeyStatus, Limit};
use keylane_core::ledger::Time;
use keylane_core::shard::{Delivery, Envelope, PullRequest, Request};

use super::rig::*;
use crate::sim::timer_model::check_windows;

const STEP: Duration = Duration::from_micros(500);

struct Cluster {
    partitions: Vec<Rig>,
    random: Rng,
    /// One in so many messages is lost, repeated or late. 0 is none.
    fault_odds: u32,
    in_transit: Vec<(Time, Envelope)>,
    pulls: Vec<Option<Answer<Vec<Delivery>>>>,
    /// Each with its partition, and the time at which its handler ends.
    running: Vec<(usize, Time, Lease)>,
    sent: Vec<Duration>,
    most_running: usize,
    handler_time: Duration,
}

impl Cluster {
    fn new(count: u32, settings: &str, seed: u64) -> Self {
        let mut partitions: Vec<_> =
            (0..count).map(|it| Rig::partition(it, count, settings)).collect();
        partitions.iter_mut().for_each(|rig| rig.checked = false);
        Self {
            pulls: partitions.iter().map(|_| None).collect(),
            partitions,
            random: Rng::with_seed(seed),
            fault_odds: 0,
            in_transit: Vec::new(),
            running: Vec::new(),
            sent: Vec::new(),
            most_running: 0,
            handler_time: Duration::ZERO,
        }
    }

    fn fill(&mut self, partition: usize, events: usize) {
        self.partitions[partition]
            .push(&(0..events).map(|n| format!("k{}:x ", n % 50)).collect::<String>());
    }

    fn run(&mut self, span: Duration) {
        for _ in 0..span.as_micros() / STEP.as_micros() {
            self.carry();
            (0..self.partitions.len()).for_each(|index| self.work(index));
        }
    }

    /// Lets a step pass, in which a message takes its way.
    fn carry(&mut self) {
        let now = self.partitions[0].now;
        for envelope in
            self.partitions.iter_mut().flat_map(|rig| std::mem::take(&mut rig.envelopes))
        {
            let late = now + ms(self.random.u64(..500));
            let arrivals = match self.random.u32(..3 * self.fault_odds.max(1)) {
                _ if self.fault_odds == 0 => vec![now],
                0 => vec![],
                1 => vec![now, late],
                2 => vec![late],
                _ => vec![now],
            };
            self.in_transit.extend(arrivals.into_iter().map(|at| (at, envelope.clone())));
        }
        self.partitions.iter_mut().for_each(|rig| rig.pass(STEP));
        for (_, Envelope { queue, generation, to, message }) in
            self.in_transit.extract_if(.., |it| it.0 <= now)
        {
            self.partitions[to as usize].begin(|reply| Request::Peer {
                queue,
                generation,
                message,
                reply,
            });
        }
    }

    /// Acks what has been handled, and keeps a pull open.
    fn work(&mut self, index: usize) {
        let rig = &mut self.partitions[index];
        let now = rig.now;
        for (_, _, lease) in self.running.extract_if(.., |it| it.0 == index && it.1 <= now) {
            rig.settle(lease.ack_all());
        }
        let request = || PullRequest { max_keys: 20, wait: secs(60), ..pull("") };
        self.pulls[index].get_or_insert_with(|| rig.begin_pull(request()));
        let Some(mut answer) = self.pulls[index].take_if(|it| !it.is_empty()) else { return };
        for lease in answer.try_recv().into_iter().flatten().flatten().map(Lease::new) {
            self.sent.extend(lease.ids.iter().map(|_| now.since(Time::ZERO)));
            self.running.push((index, now + self.handler_time.mul_f64(self.random.f64()), lease));
        }
        self.most_running = self.most_running.max(self.running.len());
    }
}

#[test]
fn rate_is_used_in_full_however_the_backlog_is_spread() {
    for rate in [5, 50, 2000] {
        for busy in [&[5][..], &[0], &[0, 1, 2, 3, 4, 5, 6, 7]] {
            let mut cluster = Cluster::new(8, &format!("rate_per_queue={rate}"), 1);
            let seconds = if rate < 100 { 6 } else { 1 };
            busy.iter().for_each(|index| cluster.fill(*index, rate * seconds * 2));
            cluster.run(secs(seconds as u64));
            check_windows(rate as f64, &cluster.sent).unwrap();
            let sent = cluster.sent.len();
            assert!(100 * sent >= 96 * rate * seconds, "{sent} at {rate} a second from {busy:?}");
        }
    }
}

#[test]
fn partitions_take_turns_at_a_concurrency_below_their_number() {
    let mut cluster = Cluster::new(8, "concurrency_per_queue=3", 1);
    cluster.handler_time = ms(20);
    (0..8).for_each(|index| cluster.fill(index, 50));
    cluster.run(ms(500));
    let pending: Vec<_> = cluster.partitions.iter().map(Rig::pending).collect();
    assert!(
        cluster.most_running == 3 && pending.iter().all(|it| (20..45).contains(it)),
        "{pending:?}"
    );
    let busy = cluster.partitions.iter_mut().map(|rig| rig.status("k49"));
    assert!(busy.filter(|it| *it == KeyStatus::Limited(Limit::QueueConcurrency)).count() >= 4);
}

#[test]
fn limits_hold_and_the_queue_drains_through_lost_messages_and_restarts() {
    for seed in 0..30 {
        let rate = [40, 400, 4000][seed as usize % 3];
        let mut cluster = Cluster::new(
            4,
            &format!("rate_per_queue={rate} concurrency_per_queue=5 max_events_per_lease=3"),
            seed,
        );
        (cluster.fault_odds, cluster.handler_time) = (10, ms([2, 60][seed as usize % 2]));
        (0..4).for_each(|index| cluster.fill(index, 10 + 20 * index));
        for _ in 0..10 {
            cluster.run(ms(200));
            let index = cluster.random.usize(..4);
            cluster.work(index);
            cluster.partitions[index].restart();
        }
        cluster.fault_odds = 0;
        let deadline = cluster.partitions[0].now + secs(30);
        while cluster.partitions.iter().any(|rig| rig.pending() > 0) {
            assert!(cluster.partitions[0].now < deadline, "seed {seed} is stuck");
            cluster.run(ms(100));
        }
        check_windows(rate.into(), &cluster.sent).unwrap_or_else(|it| panic!("seed {seed}: {it}"));
        assert!(cluster.most_running <= 5, "seed {seed}");
    }
}

#[test]
fn idle_queue_sends_no_messages() {
    let mut cluster = Cluster::new(3, "rate_per_queue=100 concurrency_per_queue=5", 1);
    cluster.fill(2, 5);
    cluster.run(ms(500));
    assert_eq!(cluster.sent.len(), 5);
    cluster.partitions.iter_mut().for_each(|rig| rig.pass(secs(10)));
    assert!(cluster.partitions.iter().all(|rig| rig.envelopes.is_empty()));
}

#[test]
fn pull_that_does_not_wait_gets_the_lenders_answer() {
    let mut cluster = Cluster::new(2, "concurrency_per_queue=1", 1);
    cluster.fill(1, 2);
    (0..4).for_each(|_| cluster.carry());
    for expected in [1, 0] {
        let answer = cluster.partitions[1].begin_pull(pull(""));
        (0..4).for_each(|_| cluster.carry());
        assert_eq!(leases(answer).len(), expected);
    }
}

#[test]
fn throttle_of_the_queue_reaches_every_partition() {
    let mut cluster = Cluster::new(3, "", 1);
    cluster.fill(1, 1);
    let lease = cluster.partitions[1].pull_one();
    cluster.partitions[1].settle(lease.throttle(DelayScope::Queue, secs(1)));
    cluster.carry();
    [0, 2].into_iter().for_each(|index| cluster.fill(index, 1));
    cluster.run(ms(990));
    assert_eq!(cluster.sent.len(), 0);
    cluster.run(ms(20));
    assert_eq!(cluster.sent.len(), 3);
}
