//! A client with a queue of its own, which it pushes to and pulls from. It sets, replaces and cancels timers, pushes
//! events with `keep = latest`, and has a schedule. The [`Model`] judges what it sees.

use std::time::Duration;

use fastrand::Rng;
use keylane_core::balancer::{Ack, Settlement};
use keylane_core::ledger::{Code, Due, NewTimer, Receipt, Refusal, Schedule, Time};
use keylane_core::shard::{
    Acks, Body, Command, DeadSelection, Delivery, NewEvent, PullRequest, PushBuilder, Request,
};

use super::faults::Fault;
use super::plan::Plan;
use super::timer_model::{self, Entry, Model, Operation};
use super::worker::ack_all;
use super::{Actor, Phase, World, pick};
use crate::checker::At;
use crate::reply::{self, TryRecvError};

const QUEUE: &str = "timed";
const KEYS: [&str; 6] = ["{a}1", "{a}2", "{a}3", "{b}1", "{b}2", "plain"];
const LEASE: Duration = Duration::from_millis(200);

type Answer<T> = reply::Receiver<Result<T, Refusal>>;

enum Call {
    Push(Answer<Receipt>),
    Cancel(Answer<u64>),
}

#[derive(Default)]
pub struct TimerClient {
    settings: Vec<(String, String)>,
    /// Whether the queue exists, and whether it has anything left, as last seen.
    exists: bool,
    is_empty: bool,
    payloads: u64,
    calls: Vec<(&'static str, Call)>,
    pull: Option<(At, Answer<Vec<Delivery>>)>,
    /// Each with the position of its delivery in the model.
    unsent_acks: Vec<(usize, Ack)>,
    model: Model,
}

impl TimerClient {
    pub fn new(plan: &Plan, random: &mut Rng) -> Self {
        let limits = [
            ("rate_per_queue", pick(random, &["off", "off", "30"])),
            ("rate_per_tenant", pick(random, &["off", "off", "15"])),
            ("concurrency_per_tenant", pick(random, &["off", "1", "2"])),
        ];
        let fixed = [
            ("lease_timeout", "200ms"),
            ("max_attempts", "1000"),
            ("retry_max", "100ms"),
            ("keep.edit", "latest"),
            ("hold_retry", "100ms"),
        ];
        let debounce = ("debounce", pick(random, &["off", "off", "20ms"]));
        let settings = limits.into_iter().chain(fixed).chain([debounce]);
        let settings = settings.filter(|(name, _)| *name != plan.ignored_setting);
        let model = Model {
            limits: (limits[0].1.parse().ok(), limits[1].1.parse().ok(), limits[2].1.parse().ok()),
            loose_times: plan.faults.contains(&Fault::SetClock),
            ..Model::default()
        };
        let settings = settings.map(|(name, value)| (name.into(), value.into())).collect();
        Self { settings, model, ..Self::default() }
    }

    fn command(command: Command, world: &mut World) -> Answer<u64> {
        let (reply, answer) = reply::channel();
        world.send(Request::Command { queue: QUEUE.into(), partitions: 1, command, reply });
        answer
    }

    /// Creates the queue, and creates or deletes its schedule.
    fn look_after_queue(&mut self, world: &mut World) {
        let (reply, mut answer) = reply::channel();
        world.send(Request::Inspect(Box::new(|view| {
            let found = view.and_then(|view| view.queue(QUEUE));
            _ = reply.send(found.map(|(it, _)| {
                (
                    it.stored_events(),
                    it.schedules().count(),
                    it.dead().count(),
                    it.lanes().totals().held_keys,
                )
            }));
        })));
        let (events, schedules, dead, held) =
            match answer.try_recv().expect("it is answered at once") {
                Ok(counts) => counts,
                Err(refusal) if refusal.code == Code::QueueNotFound => {
                    return drop(Self::command(Command::Create(self.settings.clone()), world));
                }
                Err(_) => return,
            };
        (self.exists, self.is_empty) = (true, events == 0 && schedules == 0);
        self.model.has_lost_bodies |= dead > 0;
        let schedule = Schedule {
            name: "tick".into(),
            cron: "* * * * * *".into(),
            zone: "UTC".into(),
            key: "{b}tick".into(),
            kind: "tick".into(),
            payload: "0".into(),
        };
        let command = match (world.phase, schedules) {
            _ if dead > 0 => Command::PurgeDead(DeadSelection::All),
            _ if held > 0 => Command::ResumeAll,
            (Phase::Faulty, 0) => Command::CreateSchedule(Box::new(schedule)),
            (Phase::Faulty, _) | (_, 0) => return,
            _ => Command::DeleteSchedule(schedule.name),
        };
        Self::command(command, world);
    }

    fn call(&mut self, key: &'static str, world: &mut World) {
        self.payloads += 1;
        let (payload, wait) = (self.payloads.to_string(), world.pause(200));
        let push = |event: NewEvent<'_>, world: &mut World| {
            let (mut push, (reply, answer)) =
                (PushBuilder::new(Time::ZERO, 0, 0), reply::channel());
            push.add(&event);
            world.send(Request::Push(push.finish(QUEUE, None, Acks::Quorum), reply));
            Call::Push(answer)
        };
        let event = NewEvent::new(key, payload.as_bytes());
        let (operation, call) = match world.random.u8(..3) {
            0 => {
                let timer = Some(NewTimer { name: "t", due: Due::After(wait) });
                (
                    Operation::Set(self.payloads, world.now + wait),
                    push(NewEvent { timer, ..event }, world),
                )
            }
            1 => (Operation::Edit(self.payloads), push(NewEvent { kind: "edit", ..event }, world)),
            _ => {
                let cancel = Command::CancelTimer { key: key.into(), name: "t".into() };
                (Operation::Cancel, Call::Cancel(Self::command(cancel, world)))
            }
        };
        world.note("timed-call", format_args!("{key} {operation:?}"));
        self.model.entries.entry(key.into()).or_default().push(Entry { operation, answer: None });
        self.calls.push((key, call));
    }

    fn receive(&mut self, pulled: At, Delivery { run, bodies }: Delivery, world: &mut World) {
        for (id, body) in run.events.iter().zip(&bodies) {
            let body = Body::decode(body).expect("a body");
            let payload = str::from_utf8(body.payload).unwrap().parse().unwrap();
            let kind = match body.kind {
                b"tick" => "occurrence",
                b"edit" => "latest-delivered",
                _ => "timer-delivered",
            };
            world.note(kind, format_args!("{} {payload} {id:?}", run.key));
            if kind == "occurrence" {
                self.model.occurrences.entry(body.pushed).or_default().insert(id.0);
            }
            let (key, between) = (run.key.to_string(), (pulled, world.now));
            self.model.deliveries.push(timer_model::Delivery {
                key,
                payload,
                between,
                held_until: world.now,
            });
        }
        if !world.fault_occurs(10) {
            self.unsent_acks.push((self.model.deliveries.len() - 1, ack_all(run)));
        }
    }
}

impl Actor for TimerClient {
    fn listen(&mut self, world: &mut World) {
        self.calls.retain_mut(|(key, call)| {
            let answer = match call {
                Call::Push(answer) => answer.try_recv().map(|it| it.map(|_| true)),
                Call::Cancel(answer) => answer.try_recv().map(|it| it.map(|count| count > 0)),
            };
            let entries = self.model.entries.get_mut(*key).expect("a key that was called");
            match answer {
                Err(TryRecvError::Empty) => return true,
                Ok(Ok(done)) => {
                    if let Call::Cancel(_) = call {
                        world.note(
                            if done { "timer-cancelled" } else { "timer-too-late" },
                            format_args!("{key}"),
                        );
                    }
                    entries.last_mut().expect("its entry").answer = Some((world.now, done));
                }
                Ok(Err(refusal)) if refusal.code != Code::Unavailable => drop(entries.pop()),
                _ => {}
            }
            false
        });
        if let Some((pulled, mut answer)) = self.pull.take_if(|(_, answer)| !answer.is_empty()) {
            for delivery in answer.try_recv().into_iter().flatten().flatten() {
                self.receive(pulled, delivery, world);
            }
        }
    }

    fn act(&mut self, world: &mut World) -> Duration {
        self.look_after_queue(world);
        if !self.exists {
            return Duration::from_millis(20);
        }
        let key = pick(&mut world.random, &KEYS);
        if world.phase == Phase::Faulty && self.calls.iter().all(|(other, _)| *other != key) {
            self.call(key, world);
        }
        if let Some((at, ack)) = self.unsent_acks.pop_if(|_| world.random.bool()) {
            let delivery = &mut self.model.deliveries[at];
            delivery.held_until = world.now.min(delivery.between.1 + LEASE);
            let settlement = Settlement { acks: vec![ack], ..Settlement::default() };
            world.send(Request::Settle {
                queue: QUEUE.into(),
                settlement,
                reply: reply::channel().0,
            });
        }
        if self.pull.is_none() {
            let (reply, answer) = reply::channel();
            let pull = PullRequest {
                queue: QUEUE.into(),
                worker: String::new(),
                max_keys: 3,
                max_events_per_key: 2,
                min_priority: 0,
                wait: world.pause(30),
                has_other_leases: false,
                claim: None,
            };
            let session = world.new_session();
            world.send(Request::Pull(session, pull, reply));
            self.pull = Some((world.now, answer));
        }
        world.pause(30)
    }

    fn is_done(&self, _: Phase) -> bool {
        self.calls.is_empty() && self.is_empty
    }

    fn check(&self) -> Result<(), String> {
        self.model.check()
    }
}
