//! The operator. It creates the queues, and in some runs sends random commands during the faulty phase. While
//! draining, it does only what is necessary: it resumes what is paused or held, and handles the dead letters.

use std::time::Duration;

use crate::reply::{self, TryRecvError};
use bytes::Bytes;
use keylane_core::ledger::{EventId, Key, Refusal, TenantSetting};
use keylane_core::routing;
use keylane_core::shard::{Body, Command, DeadSelection, KeyCommand, NewEvent, Request};
use keylane_storage::{BodiesBuilder, Damage};

use super::plan::{Queue, TENANT_TUNABLE, TUNABLE};
use super::{Actor, Phase, World, pick};
use crate::checker::At;

type Answer<T> = reply::Receiver<Result<T, Refusal>>;

#[derive(Default)]
pub struct Operator {
    commands: Vec<(String, Command, At, Answer<u64>)>,
    readings: Vec<Reading>,
    repairs: Vec<Repair>,
}

struct Reading {
    queue: String,
    /// The id and key of each dead letter.
    letters: Vec<(EventId, String)>,
    answer: Answer<Vec<Result<Bytes, Damage>>>,
}

/// A key's first event, whose body is being read.
struct Repair {
    queue: String,
    key: String,
    id: EventId,
    answer: Answer<Vec<Result<Bytes, Damage>>>,
}

/// What `keylane queue show` and `keylane dead list` would tell.
struct Status {
    paused: bool,
    paused_tenants: Vec<String>,
    held: bool,
    dead: Vec<(EventId, String)>,
}

impl Operator {
    fn command(&mut self, queue: &str, command: Command, world: &mut World) {
        world.note("command", format_args!("{queue} {command:?}"));
        let now = (world.now, world.now);
        match &command {
            Command::Key(key, KeyCommand::Skip) => world.history.interrupted(queue, Some(key), now),
            Command::ResumeAll => world.history.resumed(queue, None, now),
            Command::Key(key, KeyCommand::Resume) => world.history.resumed(queue, Some(key), now),
            Command::Replace { key, .. } => world.history.resumed(queue, Some(key), now),
            Command::Evict(_) => world.history.interrupted(queue, None, now),
            Command::Redrive(ids, _) => world.history.redriving(ids[0].0),
            _ => {}
        }
        let (reply, answer) = reply::channel();
        world.send(Request::Command {
            queue: queue.into(),
            partitions: 1,
            command: command.clone(),
            reply,
        });
        self.commands.push((queue.into(), command, world.now, answer));
    }

    fn run_random_command(&mut self, queue: &Queue, world: &mut World) {
        let key = pick(&mut world.random, &queue.keys);
        let key = if key.is_empty() { "absent".into() } else { key };
        let worker = format!("w{}", world.random.u8(..4));
        let (setting, values) = pick(&mut world.random, TUNABLE);
        let tenant = routing::tenant(&key).to_owned();
        let command = match world.random.u8(..46) {
            40.. => return self.begin_repair(&queue.name, key, world),
            0 => Command::Purge,
            1..3 => Command::Key(key, KeyCommand::Purge),
            3..6 => Command::Key(key, KeyCommand::Skip),
            6..9 => Command::Key(key, KeyCommand::Resume),
            9..11 => Command::Key(key, KeyCommand::Ban(Some(world.pause(400)))),
            11 => Command::Key(key, KeyCommand::Unban),
            12..15 => Command::Move { key, worker },
            15..17 => Command::Drain(worker),
            17..19 => Command::Evict(worker),
            19..23 => Command::Pause(world.random.u8(..3) == 0),
            23 => Command::ResumeAll,
            24..28 => Command::Tenant(tenant, vec![TenantSetting::Paused(world.random.bool())]),
            28..32 => {
                let (name, values) = pick(&mut world.random, TENANT_TUNABLE);
                let change = (name.into(), pick(&mut world.random, values).into());
                world.note("tenant-command", format_args!("{change:?}"));
                Command::Tenant(tenant, TenantSetting::parse_all(&[change]).unwrap())
            }
            _ => Command::Configure(vec![(setting.into(), pick(&mut world.random, values).into())]),
        };
        self.command(&queue.name, command, world);
    }

    fn begin_repair(&mut self, queue: &str, key: String, world: &mut World) {
        let (name, lane, (reply, mut found)) = (queue.to_owned(), key.clone(), reply::channel());
        world.send(Request::Inspect(Box::new(move |view| {
            let first = view.and_then(|view| view.queue(&name)).ok().and_then(|(queue, _)| {
                let lane = &queue.lanes()[queue.lanes().find(Key::Named(&lane))?];
                Some(lane.events(queue.settings().order).next()?.0.id)
            });
            _ = reply.send(first);
        })));
        if let Ok(Some(id)) = found.try_recv() {
            let (reply, answer) = reply::channel();
            world.send(Request::Read(vec![id], reply));
            self.repairs.push(Repair { queue: queue.into(), key, id, answer });
        }
    }

    /// Gives the event a body of another size with the same payload, so that the checker still knows it.
    fn finish_repair(&mut self, Repair { queue, key, id, mut answer }: Repair, world: &mut World) {
        let Some(Ok(body)) = answer.try_recv().into_iter().flatten().flatten().next() else {
            return;
        };
        let (body, padding) =
            (Body::decode(&body).expect("a body"), "x".repeat(world.random.usize(..50)));
        let kind = str::from_utf8(body.kind).expect("a type is text");
        let event = NewEvent {
            kind,
            headers: vec![("padding", &padding)],
            ..NewEvent::new(&key, body.payload)
        };
        self.command(&queue, Command::replace(id.0, body.pushed, &event), world);
    }

    fn unblock(&mut self, queue: &Queue, world: &mut World) {
        let (name, (reply, mut answer)) = (queue.name.clone(), reply::channel());
        world.send(Request::Inspect(Box::new(move |view| {
            let status = view.and_then(|view| view.queue(&name)).map(|(queue, balancer)| Status {
                paused: queue.is_paused(),
                paused_tenants: (queue.lanes().tenants().overrides().iter())
                    .filter(|(_, overrides)| overrides.over(queue.settings()).paused)
                    .map(|(name, _)| name.to_string())
                    .collect(),
                held: balancer.held(queue).0 > 0,
                dead: queue
                    .dead()
                    .iter()
                    .map(|(id, letter)| (id, letter.key.to_string()))
                    .collect(),
            });
            drop(reply.send(status));
        })));
        let status = match answer.try_recv().expect("an inspection is answered at once") {
            Ok(status) => status,
            Err(_) if world.phase == Phase::Faulty => return,
            Err(_) => {
                return self.command(&queue.name, Command::Create(queue.settings.clone()), world);
            }
        };
        if status.paused && world.phase != Phase::Faulty {
            self.command(&queue.name, Command::Pause(false), world);
        }
        if world.phase != Phase::Faulty {
            for tenant in status.paused_tenants {
                self.command(
                    &queue.name,
                    Command::Tenant(tenant, vec![TenantSetting::Paused(false)]),
                    world,
                );
            }
        }
        if status.held && world.phase != Phase::Faulty {
            self.command(&queue.name, Command::ResumeAll, world);
        }
        if !status.dead.is_empty() {
            let (reply, answer) = reply::channel();
            world.send(Request::Read(status.dead.iter().map(|(id, _)| *id).collect(), reply));
            self.readings.push(Reading { queue: queue.name.clone(), letters: status.dead, answer });
        }
    }

    fn handle_dead_letter(
        &mut self,
        queue: &str,
        id: EventId,
        key: String,
        body: Bytes,
        world: &mut World,
    ) {
        let payload = body.slice_ref(Body::decode(&body).unwrap_or_default().payload);
        world.note("dead-letter", format_args!("{queue} {id:?}"));
        world.history.dead_letter(queue, &key, id.0, &payload, world.now);
        let command = if world.random.bool() {
            Command::PurgeDead(DeadSelection::Id(id))
        } else {
            let mut copy = BodiesBuilder::default();
            copy.push(|out| out.extend(body));
            Command::Redrive(vec![id], copy.finish())
        };
        self.command(queue, command, world);
    }
}

impl Actor for Operator {
    fn listen(&mut self, world: &mut World) {
        self.commands.retain_mut(|(queue, command, sent, answer)| {
            let count = match answer.try_recv() {
                Err(TryRecvError::Empty) => return true,
                answer => answer.ok().and_then(Result::ok),
            };
            let purged = match command {
                Command::Purge => None,
                Command::Key(key, KeyCommand::Purge) => Some(key.as_str()),
                Command::Redrive(ids, _) if count == Some(1) => {
                    world.note("redrive", format_args!("{ids:?}"));
                    world.history.redriven(ids[0].0);
                    return false;
                }
                Command::Replace { id, .. } if count == Some(1) => {
                    world.note("replace", format_args!("{id}"));
                    return false;
                }
                _ => return false,
            };
            world.note("purge", format_args!("{queue} {purged:?}: {count:?}"));
            world.history.purged(queue, purged, (*sent, world.now), count.is_some());
            false
        });
        for repair in self.repairs.extract_if(.., |it| !it.answer.is_empty()).collect::<Vec<_>>() {
            self.finish_repair(repair, world);
        }
        let answered = |reading: &mut Reading| !reading.answer.is_empty();
        for mut reading in self.readings.extract_if(.., answered).collect::<Vec<_>>() {
            let bodies = reading.answer.try_recv().into_iter().flatten().flatten();
            for ((id, key), body) in reading.letters.into_iter().zip(bodies) {
                body.into_iter().for_each(|body| {
                    self.handle_dead_letter(&reading.queue, id, key.clone(), body, world)
                });
            }
        }
    }

    fn act(&mut self, world: &mut World) -> Duration {
        let queue = world.plan.queues[world.random.usize(..world.plan.queues.len())].clone();
        if world.phase == Phase::Faulty && world.plan.random_commands {
            self.run_random_command(&queue, world);
        }
        if world.phase != Phase::Faulty || world.fault_occurs(8) {
            self.unblock(&queue, world);
        }
        Duration::from_millis(world.random.u64(10..100))
    }

    fn is_done(&self, _: Phase) -> bool {
        self.commands.is_empty()
    }
}
