//! A pipeline with queues of its own. Its worker emits from `step` to `split`, which fans out to two sinks. Their
//! limits are often so low that they refuse events. The [`Model`] judges what reaches them.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use keylane_core::balancer::Settlement;
use keylane_core::ledger::{Code, EventId, Refusal, Time};
use keylane_core::shard::{Acks, Command, Delivery, NewEvent, PullRequest, PushBuilder, Request};
use keylane_storage::{BodiesBuilder, Damage};

use super::carrier::Carrier;
use super::pipeline_model::Model;
use super::plan::Plan;
use super::{Actor, Phase, World, pick};
use crate::reply;

const STEP: &str = "step";
const SPLIT: &str = "split";
const SINKS: [&str; 2] = ["sink-a", "sink-b"];

type Pull = reply::Receiver<Result<Vec<Delivery>, Refusal>>;
type Read = reply::Receiver<Result<Vec<Result<Bytes, Damage>>, Refusal>>;

pub struct Pipeline {
    /// The targets come before the queues that send to them.
    queues: Vec<(&'static str, Vec<(String, String)>)>,
    /// Whether all of them exist, and whether they have nothing left, as last seen.
    exist: bool,
    is_empty: bool,
    carrier: Carrier<()>,
    pulls: Vec<(&'static str, Pull)>,
    unsent_acks: Vec<(&'static str, Settlement)>,
    /// A dead letter whose body is being read, to redrive it. An event without a key becomes one if it is damaged in
    /// an outbox.
    reading: Option<(&'static str, EventId, Read)>,
    model: Model,
}

impl Pipeline {
    pub fn new(plan: &Plan, random: &mut Rng) -> Self {
        let settings = |queue| {
            let all = [
                ("lease_timeout", "200ms"),
                ("max_attempts", "1000"),
                ("retry_max", "50ms"),
                ("hold_retry", "100ms"),
                ("max_pending", pick(random, &["6", "default", "default"])),
                ("max_pending_per_key", pick(random, &["2", "default"])),
                ("max_pending_per_tenant", pick(random, &["3", "default", "default"])),
                ("max_outbox", pick(random, &["2", "default"])),
                ("fan_out", if queue == SPLIT { "sink-a,sink-b" } else { "off" }),
            ];
            (queue, all.map(|(name, value)| (name.into(), value.into())).to_vec())
        };
        Self {
            queues: SINKS.into_iter().chain([SPLIT, STEP]).map(settings).collect(),
            exist: false,
            is_empty: false,
            carrier: Carrier::new(random.fork(), plan.planted_in_transfers),
            pulls: Vec::new(),
            unsent_acks: Vec::new(),
            reading: None,
            model: Model::default(),
        }
    }

    /// Creates the first queue that is missing. Returns whether all of them exist.
    fn look_after_queues(&mut self, world: &mut World) -> bool {
        let mut stored = 0;
        for (queue, settings) in self.queues.clone() {
            let (reply, mut answer) = reply::channel();
            world.send(Request::Inspect(Box::new(move |view| {
                let found = view.and_then(|view| view.queue(queue));
                _ = reply.send(found.map(|(it, _)| {
                    (it.stored_events(), it.dead().iter().next().map(|(id, _)| id))
                }));
            })));
            match answer.try_recv().expect("it is answered at once") {
                Ok((events, dead_letter)) => {
                    stored += events;
                    if let Some(id) = dead_letter.filter(|_| self.reading.is_none()) {
                        let (reply, answer) = reply::channel();
                        world.send(Request::Read(vec![id], reply));
                        self.reading = Some((queue, id, answer));
                    }
                }
                Err(refusal) => {
                    if refusal.code == Code::QueueNotFound {
                        let (command, reply) = (Command::Create(settings), reply::channel().0);
                        world.send(Request::Command {
                            queue: queue.into(),
                            partitions: 1,
                            command,
                            reply,
                        });
                    }
                    return false;
                }
            }
        }
        self.is_empty = stored == 0 && world.phase != Phase::Faulty;
        true
    }

    fn carry(&mut self, world: &mut World) {
        for transfer in std::mem::take(&mut world.server.transfers) {
            world.note("transfer", format_args!("{:?}", transfer.id()));
            self.carrier.send(world.now, (), transfer, world.phase == Phase::Faulty);
        }
        self.carrier.arrivals(world.now).into_iter().for_each(|(_, request)| world.send(request));
        self.carrier.ends(world.now).into_iter().for_each(|((), request)| world.send(request));
    }

    fn push(&mut self, world: &mut World) {
        let mut push = PushBuilder::new(Time::ZERO, 0, 0);
        push.add(&NewEvent::new(pick(&mut world.random, &["a", "b", "c"]), b"in"));
        world.send(Request::Push(push.finish(STEP, None, Acks::Quorum), reply::channel().0));
    }

    fn pull(&mut self, queue: &'static str, world: &mut World) {
        let pull = PullRequest {
            queue: queue.into(),
            worker: String::new(),
            max_keys: 4,
            max_events_per_key: 3,
            min_priority: 0,
            wait: Duration::from_millis(100),
            has_other_leases: false,
            claim: None,
        };
        let (session, (reply, answer)) = (world.new_session(), reply::channel());
        world.send(Request::Pull(session, pull, reply));
        self.pulls.push((queue, answer));
    }
}

impl Actor for Pipeline {
    fn listen(&mut self, world: &mut World) {
        if let Some((queue, id, mut answer)) = self.reading.take_if(|it| !it.2.is_empty()) {
            for body in answer.try_recv().into_iter().flatten().flatten().flatten() {
                let mut copy = BodiesBuilder::default();
                copy.push(|out| out.extend(body));
                let (command, reply) =
                    (Command::Redrive(vec![id], copy.finish()), reply::channel().0);
                world.send(Request::Command { queue: queue.into(), partitions: 1, command, reply });
            }
        }
        for (queue, mut answer) in self.pulls.extract_if(.., |(_, answer)| !answer.is_empty()) {
            for delivery in answer.try_recv().into_iter().flatten().flatten() {
                let (kind, run) =
                    (if queue == STEP { "emit" } else { "fanned-out" }, &delivery.run);
                world.note(kind, format_args!("{queue} {} {:?}", run.key, run.events));
                let ack = match queue {
                    STEP => self.model.handle(delivery, SPLIT),
                    sink => self.model.receive(sink, delivery),
                };
                // An ack may be lost, or sent twice.
                let copies = if world.fault_occurs(5) { 2 * world.random.usize(..2) } else { 1 };
                self.unsent_acks.extend(std::iter::repeat_n((queue, ack), copies));
            }
        }
    }

    fn act(&mut self, world: &mut World) -> Duration {
        self.carry(world);
        if !self.exist || world.phase != Phase::Faulty {
            self.exist = self.look_after_queues(world);
        }
        if !self.exist {
            return Duration::from_millis(10);
        }
        if world.phase == Phase::Faulty && world.random.u8(..4) == 0 {
            self.push(world);
        }
        let is_sent = |_: &mut _| world.random.bool();
        for (queue, settlement) in self.unsent_acks.extract_if(.., is_sent).collect::<Vec<_>>() {
            world.send(Request::Settle {
                queue: queue.into(),
                settlement,
                reply: reply::channel().0,
            });
        }
        for queue in SINKS.into_iter().chain([STEP]) {
            if self.pulls.iter().all(|(pulled, _)| *pulled != queue) {
                self.pull(queue, world);
            }
        }
        world.pause(if self.is_empty { 200 } else { 25 })
    }

    fn is_done(&self, _: Phase) -> bool {
        self.is_empty && self.carrier.is_idle()
    }

    fn check(&self) -> Result<(), String> {
        self.model.check(&SINKS)
    }
}
