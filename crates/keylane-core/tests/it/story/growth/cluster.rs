//! Several shards that hold one queue, with the controller that grows it and the network between them.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use keylane_core::balancer::SplitStage;
use keylane_core::ledger::{Cargo, Code, Receipt, Refusal, Time};
use keylane_core::routing::Route;
use keylane_core::shard::{
    Command, IncomingShipment, NewEvent, PartitionCommand, Request, ShipmentAnswer, ShipmentId,
    TargetLayout, TransferEnd,
};

use crate::checker::At;
use crate::reply::{self, TryRecvError};
use crate::sim::carrier::Carrier;
use crate::sim::pause;
use crate::story::rig::*;

pub const STEP: Duration = ms(4);
/// A queue with one partition, on a shard of its own.
pub const SINK: &str = "sink";
const START: Duration = secs(1_800_000_000);

/// A fault that the checker must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    /// A child is told too early that its parent has no more keys.
    EarlyRelease,
    /// A child gets no copies of what finds duplicates.
    NoCopies,
}

pub struct Cluster {
    /// By the index of their partitions.
    pub shards: Vec<Rig>,
    pub sink: Rig,
    /// The queue's partitions according to the catalog, and how many it had if it is growing.
    pub count: u32,
    pub growing_from: Option<u32>,
    /// A partition that no shipment reaches, and whether no transfer reaches the sink.
    pub down: Option<u32>,
    pub sink_is_down: bool,
    pub is_faulty: bool,
    pub planted: Option<Planted>,
    random: Rng,
    transfers: Carrier<usize>,
    /// Shipments with the time of their arrival, then with their answers, and then with the time of their end.
    on_the_way: Vec<(At, usize, ShipmentId, (Bytes, Bytes))>,
    unanswered: Vec<(usize, ShipmentId, Answer<ShipmentAnswer>)>,
    ended: Vec<(At, usize, ShipmentId, Result<ShipmentAnswer, Refusal>)>,
}

pub fn home(key: &str, count: u32) -> usize {
    Route { key: key.as_bytes(), ..Route::default() }.shard(count).unwrap_or(0) as usize
}

/// The first keys that start with `prefix` and belong to partition `index` of `count`.
pub fn keys_of<const N: usize>(prefix: &str, index: usize, count: u32) -> [String; N] {
    let mut keys = (0..).map(|n| format!("{prefix}{n}")).filter(|key| home(key, count) == index);
    std::array::from_fn(|_| keys.next().unwrap())
}

impl Cluster {
    pub fn new(count: u32, settings: &str) -> Self {
        Self::with_seed(0, count, settings)
    }

    pub fn with_seed(seed: u64, count: u32, settings: &str) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            shards: (0..count).map(|index| Rig::partition(index, count, settings)).collect(),
            sink: Rig::partition_of(SINK, 0, 1, ""),
            count,
            growing_from: None,
            down: None,
            sink_is_down: false,
            is_faulty: false,
            planted: None,
            transfers: Carrier::new(random.fork(), None),
            random,
            on_the_way: Vec::new(),
            unanswered: Vec::new(),
            ended: Vec::new(),
        }
    }

    pub fn now(&self) -> At {
        self.sink.now.since(Time::ZERO + START)
    }

    pub fn begin_growth(&mut self, count: u32) {
        self.growing_from = Some(self.count);
        let now = self.sink.now;
        self.shards.resize_with(count as usize, || {
            let mut rig = Rig::without_queue();
            rig.now = now;
            rig
        });
    }

    /// Grows the queue until its catalog has the new partitions. No key has moved by then.
    pub fn switch_to(&mut self, count: u32) {
        self.begin_growth(count);
        self.step_until("the switch", |it| it.count == count);
    }

    pub fn finish_growth(&mut self) {
        self.step_until("the growth", |it| it.growing_from.is_none());
    }

    pub fn grow(&mut self, count: u32) {
        self.begin_growth(count);
        self.finish_growth();
    }

    pub fn step_until(&mut self, what: &str, is_done: impl Fn(&mut Self) -> bool) {
        for _ in 0..20_000 {
            if is_done(self) {
                return;
            }
            self.step();
        }
        panic!("{what} never ended: it waits for {:?}", self.waits_for());
    }

    pub fn pass(&mut self, span: Duration) {
        (0..span.as_micros().div_ceil(STEP.as_micros())).for_each(|_| self.step());
    }

    pub fn step(&mut self) {
        self.shards.iter_mut().chain([&mut self.sink]).for_each(|rig| rig.pass(STEP));
        self.carry_shipments();
        self.carry_transfers();
        for index in 0..self.shards.len() {
            for it in std::mem::take(&mut self.shards[index].envelopes) {
                let (queue, generation, message) = (it.queue, it.generation, it.message);
                if it.to < self.count {
                    self.shards[it.to as usize].begin(|reply| Request::Peer {
                        queue,
                        generation,
                        message,
                        reply,
                    });
                }
            }
        }
        if !self.is_faulty || self.random.u8(..4) == 0 {
            self.control();
        }
    }

    /// The shard that takes a key's pushes.
    pub fn of(&mut self, key: &str) -> &mut Rig {
        &mut self.shards[home(key, self.count)]
    }

    /// Pushes events written as "key:payload", and returns their ids.
    pub fn push(&mut self, events: &str) -> Vec<u64> {
        events.split_whitespace().map(|it| self.push_event(event(it)).first_id.0).collect()
    }

    pub fn push_event(&mut self, event: NewEvent<'_>) -> Receipt {
        self.of(event.key).try_push(&[event], None).unwrap()
    }

    pub fn pull(&mut self) -> Vec<Lease> {
        self.shards[..self.count as usize].iter_mut().flat_map(Rig::pull).collect()
    }

    /// The shard that a lease's token leads to.
    pub fn holder(&mut self, lease: &Lease) -> &mut Rig {
        &mut self.shards[(lease.token.0 % u64::from(self.count)) as usize]
    }

    /// Pulls and acks for a time, and returns the leases.
    pub fn work_for(&mut self, span: Duration) -> Vec<Lease> {
        let (mut all, end) = (Vec::new(), self.now() + span);
        while self.now() < end {
            for lease in self.pull() {
                self.holder(&lease).settle(lease.ack_all());
                all.push(lease);
            }
            self.step();
        }
        all
    }

    /// The payloads that a worker gets in a fifth of a second.
    pub fn payloads(&mut self) -> Vec<String> {
        self.work_for(ms(200)).into_iter().flat_map(|lease| lease.payloads).collect()
    }

    pub fn waits_for(&mut self) -> Option<String> {
        let count = self.shards.len() as u32;
        self.shards[..self.growing_from? as usize].iter_mut().find_map(|rig| {
            rig.look(move |view| {
                let (queue, balancer) = view.queue(QUEUE).unwrap();
                balancer.split_report(queue, count, view.now).waits_for
            })
        })
    }

    /// Does what `broker/growth.rs` does in the server.
    fn control(&mut self) {
        let (Some(from), count) = (self.growing_from, self.shards.len() as u32) else { return };
        let (parents, children) = self.shards.split_at_mut(from as usize);
        let Some(stages) =
            parents.iter_mut().map(|rig| stage(rig, count)).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let (slowest, fastest) = (*stages.iter().min().unwrap(), *stages.iter().max().unwrap());
        let order = |rig: &mut Rig, step| {
            matches!(rig.begin_command(Command::Partition(1, step)).try_recv(), Ok(Ok(_)))
        };
        if self.count == count {
            self.growing_from.take_if(|_| slowest == SplitStage::Done);
        } else if slowest == SplitStage::NotStarted {
            let mut children = (from..).zip(children);
            if children
                .all(|(index, rig)| order(rig, PartitionCommand::CreateChild { index, count }))
            {
                parents
                    .iter_mut()
                    .for_each(|rig| _ = order(rig, PartitionCommand::PrepareSplit(count)));
            }
        } else if slowest >= SplitStage::Moving {
            self.count = count;
        } else if slowest >= SplitStage::ReadyToSeal || fastest >= SplitStage::Sealed {
            parents.iter_mut().for_each(|rig| _ = order(rig, PartitionCommand::Seal(count)));
        }
    }

    /// With faults, it delays, loses and repeats shipments, and loses their answers.
    fn carry_shipments(&mut self) {
        let (now, failed) = (self.now(), || Err(Refusal::new(Code::Unavailable, "no answer")));
        for (sender, rig) in self.shards.iter_mut().enumerate() {
            for shipment in rig.shipments.drain(..) {
                let (id, message) = (shipment.id.clone(), shipment.encode());
                let (soon, late) =
                    (now + pause(&mut self.random, 4), now + pause(&mut self.random, 600));
                let is_unreachable = self.down == Some(id.child)
                    || (id.needs_layout && self.count != id.layout.count);
                let (arrivals, times_out) =
                    match self.random.u8(..if self.is_faulty { 20 } else { 1 }) {
                        _ if is_unreachable => (vec![], true),
                        1 => (vec![], true),
                        2 => (vec![late], true),
                        3 | 4 => (vec![soon], true),
                        5 => (vec![soon, late], false),
                        _ => (vec![soon], false),
                    };
                self.on_the_way.extend(
                    arrivals.into_iter().map(|at| (at, sender, id.clone(), message.clone())),
                );
                self.ended.extend(times_out.then(|| (now + STEP, sender, id, failed())));
            }
        }
        for (_, sender, id, message) in self.on_the_way.extract_if(.., |it| it.0 <= now) {
            let mut shipment = IncomingShipment::decode(message, 1).unwrap();
            match (self.planted, shipment.cargo_mut()) {
                (Some(Planted::EarlyRelease), Some(Cargo::Parcel(parcel))) if !parcel.is_last() => {
                    std::sync::Arc::make_mut(parcel).news.keys_left = Some(vec!["another".into()]);
                }
                (Some(Planted::NoCopies), Some(Cargo::Copies(copies))) => copies.clear(),
                _ => {}
            }
            let answer =
                self.shards[id.child as usize].begin(|reply| Request::Shipment(shipment, reply));
            self.unanswered.push((sender, id, answer));
        }
        self.unanswered.retain_mut(|(sender, id, answer)| {
            let end = match answer.try_recv() {
                Err(TryRecvError::Empty) => return true,
                Err(TryRecvError::Closed) => failed(),
                Ok(answer) => answer,
            };
            assert!(!end.as_ref().is_err_and(|it| it.code == Code::Damaged), "{end:?}");
            self.ended.push((now + pause(&mut self.random, 4), *sender, id.clone(), end));
            false
        });
        for (_, sender, id, end) in self.ended.extract_if(.., |it| it.0 <= now) {
            self.shards[sender].request(Request::EndShipment(id, end));
        }
    }

    fn carry_transfers(&mut self) {
        let now = self.now();
        let (queue, sink) = (
            TargetLayout { generation: 1, count: self.count },
            TargetLayout { generation: 1, count: 1 },
        );
        let senders = self.shards.iter_mut().enumerate().chain([(usize::MAX, &mut self.sink)]);
        for (sender, rig) in senders {
            while let Some(transfer) = rig.transfers.pop() {
                let id = transfer.id().clone();
                let end = match if id.target == SINK { sink } else { queue } {
                    layout if layout != id.layout => TransferEnd::Misrouted(layout),
                    _ if id.target == SINK && self.sink_is_down => {
                        TransferEnd::Failed(Refusal::new(Code::Unavailable, "down"))
                    }
                    _ => {
                        self.transfers.send(now, sender, transfer, self.is_faulty);
                        continue;
                    }
                };
                rig.request(Request::EndTransfer(id, end));
            }
        }
        for (id, request) in self.transfers.arrivals(now) {
            let target = if id.target == SINK {
                &mut self.sink
            } else {
                &mut self.shards[id.index as usize]
            };
            target.request(request);
        }
        for (sender, request) in self.transfers.ends(now) {
            self.shards.get_mut(sender).unwrap_or(&mut self.sink).request(request);
        }
    }
}

/// `None` if the shard does not answer.
fn stage(rig: &mut Rig, count: u32) -> Option<SplitStage> {
    let (sender, mut receiver) = reply::channel();
    rig.request(Request::Inspect(Box::new(move |view| {
        if let Ok((view, (queue, balancer))) = view.and_then(|view| Ok((view, view.queue(QUEUE)?)))
        {
            _ = sender.send(balancer.split_report(queue, count, view.now).stage);
        }
    })));
    receiver.try_recv().ok()
}
