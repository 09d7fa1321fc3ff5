//! Emit between queues of several partitions, each on a shard of its own. Messages are lost, repeated and late, and
//! the leaders of both queues stall and restart.

use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::Settlement;
use keylane_core::ledger::Time;
use keylane_core::routing::Route;
use keylane_core::shard::{Delivery, PullRequest, Request, TargetLayout, TransferEnd};

use super::rig::*;
use crate::sim::carrier::{Carrier, Planted};
use crate::sim::pipeline_model::Model;

const SINK: &str = "sink";
const LAYOUT: TargetLayout = TargetLayout { generation: 1, count: 3 };
const STEP: Duration = ms(4);

struct Cluster {
    sources: Vec<Rig>,
    sinks: Vec<Rig>,
    /// A sink's partition that nothing reaches.
    down: Option<u32>,
    carrier: Carrier<usize>,
    model: Model,
    random: Rng,
}

impl Cluster {
    fn new(seed: u64, planted: Option<Planted>) -> Self {
        let mut random = Rng::with_seed(seed);
        let limit = ["", "max_pending=3", "max_pending_per_key=2"][random.usize(..3)];
        let common = "lease_timeout=100ms retry_max=10ms max_attempts=1000";
        let source = format!("{common} max_outbox={}", [3, 1000][random.usize(..2)]);
        let sink =
            |index| Rig::partition_of(SINK, index, LAYOUT.count, &format!("{common} {limit}"));
        Self {
            sources: (0..2).map(|index| Rig::partition(index, 2, &source)).collect(),
            sinks: (0..LAYOUT.count).map(sink).collect(),
            down: None,
            carrier: Carrier::new(random.fork(), planted),
            model: Model::default(),
            random,
        }
    }

    fn push(&mut self) {
        let index = self.random.usize(..self.sources.len());
        let key = format!("k{index}{}", self.random.u8(..3));
        self.sources[index].begin_push(&[event(&format!("{key}:in"))], None);
    }

    fn cause_fault(&mut self) {
        let rig = self
            .random
            .choice(self.sources.iter_mut().chain(&mut self.sinks).collect::<Vec<_>>())
            .unwrap();
        match self.random.u8(..40) {
            0 => rig.restart(),
            1 => rig.disk_stalled = true,
            2..20 => {
                rig.disk_stalled = false;
                rig.run();
            }
            _ => {}
        }
    }

    fn step(&mut self, is_faulty: bool) {
        self.sources.iter_mut().chain(&mut self.sinks).for_each(|rig| rig.pass(STEP));
        let now = self.sources[0].now.since(Time::ZERO);
        for (index, rig) in self.sources.iter_mut().enumerate() {
            work(rig, |delivery| self.model.handle(delivery, SINK));
            while let Some(transfer) = rig.transfers.pop() {
                match transfer.id().clone() {
                    id if id.layout != LAYOUT => {
                        rig.request(Request::EndTransfer(id, TransferEnd::Misrouted(LAYOUT)))
                    }
                    _ => self.carrier.send(now, index, transfer, is_faulty),
                }
            }
        }
        for (id, request) in self.carrier.arrivals(now) {
            if self.down != Some(id.index) {
                self.sinks[id.index as usize].request(request);
            }
        }
        for (index, request) in self.carrier.ends(now) {
            self.sources[index].request(request);
        }
        for (index, rig) in (0..).zip(&mut self.sinks) {
            work(rig, |delivery| {
                let route = Route { key: delivery.run.key.as_bytes(), ..Route::default() };
                assert_eq!(route.shard(LAYOUT.count).unwrap_or(index), index);
                self.model.receive(SINK, delivery)
            });
        }
    }

    fn drain(&mut self) {
        for rig in self.sources.iter_mut().chain(&mut self.sinks) {
            rig.disk_stalled = false;
            rig.run();
        }
        let is_drained = (0..20_000).any(|_| {
            self.step(false);
            let mut rigs = self.sources.iter().chain(&self.sinks);
            self.carrier.is_idle() && rigs.all(|rig| rig.queue().stored_events() == 0)
        });
        assert!(is_drained);
    }
}

fn work(rig: &mut Rig, mut handle: impl FnMut(Delivery) -> Settlement) {
    let mut answer = rig.begin_pull(PullRequest { max_keys: 4, max_events_per_key: 3, ..pull("") });
    for delivery in answer.try_recv().into_iter().flatten().flatten() {
        rig.begin_settle(handle(delivery));
    }
}

fn run(seed: u64, planted: Option<Planted>) -> Result<(), String> {
    let mut cluster = Cluster::new(seed, planted);
    for _ in 0..150 {
        cluster.push();
        cluster.cause_fault();
        cluster.step(true);
    }
    cluster.drain();
    assert!(cluster.model.expected() > 50);
    cluster.model.check(&[SINK])
}

#[test]
fn each_emitted_event_arrives_once_and_in_order_through_faults_on_both_sides() {
    for seed in 0..12 {
        assert_eq!(run(seed, None), Ok(()), "seed {seed}");
    }
}

#[test]
fn planted_duplicate_and_reorder_are_noticed() {
    for (planted, verdict) in
        [(Planted::ForgetfulProbe, "duplicate"), (Planted::ReversedTransfer, "reorder")]
    {
        assert!(
            (0..40).any(|seed| run(seed, Some(planted)).is_err_and(|it| it.starts_with(verdict)))
        );
    }
}

#[test]
fn partition_that_is_down_delays_only_its_own_keys() {
    let mut cluster = Cluster::new(1, None);
    let down = Route { key: b"x", ..Route::default() }.shard(LAYOUT.count);
    cluster.down = down;
    cluster.sources.iter_mut().for_each(|rig| rig.set("max_outbox=default"));
    (0..100).for_each(|_| cluster.push());
    (0..3000).for_each(|_| cluster.step(false));
    for event in cluster.sources.iter().flat_map(|rig| rig.queue().outbox().targets()[SINK].iter())
    {
        let route = Route { key: event.key.as_bytes(), ..Route::default() };
        assert_eq!(route.shard(LAYOUT.count).or(down), down);
    }
    assert!(cluster.model.check(&[SINK]).is_err_and(|it| it.starts_with("loss")));
    cluster.down = None;
    cluster.drain();
    assert_eq!(cluster.model.check(&[SINK]), Ok(()));
}
