//! Drives the real shard and store as a node does. Raft is reduced to "synced means committed", and each of the
//! node's threads to a scheduled task.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use keylane_core::ledger::{Code, Ledger, Refusal, Time, VERSION};
use keylane_core::shard::{self, Fetch, Request, Shard, Transfer};
use keylane_storage::simulated::SimulatedDisk;
use keylane_storage::{Checkpoint, Entry, Error, LogId, Payload, Store};

use super::plan::Plan;
use super::process::{Process, Task};
use super::{Log, Phase, pause};
use crate::checker::At;

const START_OF_TIME: i64 = 1_800_000_000;

pub struct Server {
    pub disk: SimulatedDisk,
    /// In seconds. A process reads the wall clock only when it starts.
    pub clock_error: i64,
    pub unproven_until: At,
    pub led_since: At,
    pub random: Rng,
    pub options: (shard::Options, keylane_storage::Options),
    pub capacity: u64,
    pub steps_per_check: u8,
    pub process: Option<Process>,
    pub restart_at: At,
    pub lost_leadership: bool,
    pub flipped: Option<(String, u64, u8)>,
    /// What the outboxes have sent. It stays on its way through a crash.
    pub transfers: Vec<Transfer>,
}

impl Server {
    pub fn new(plan: &Plan, mut random: Rng) -> Self {
        Self {
            disk: SimulatedDisk::new(random.u64(..), plan.capacity),
            clock_error: 0,
            unproven_until: At::ZERO,
            led_since: At::ZERO,
            random,
            options: (plan.shard.clone(), plan.storage.clone()),
            capacity: plan.capacity,
            steps_per_check: plan.steps_per_check,
            process: None,
            restart_at: At::ZERO,
            lost_leadership: false,
            flipped: None,
            transfers: Vec::new(),
        }
    }

    pub fn request(&mut self, now: At, request: Request) {
        let Some(process) = &mut self.process else {
            return request.refuse(Refusal::new(Code::Unavailable, "nothing listens"));
        };
        process.shard.set_disk_room(process.store.room());
        process.shard.request(process.epoch + now, request);
        process.schedule(now + pause(&mut self.random, 1), Task::Step);
    }

    pub fn next_turn(&self) -> At {
        let Some(process) = &self.process else { return self.restart_at };
        let wake = process.shard.next_wake().map(|wake| wake.since(process.epoch));
        process.tasks.iter().map(|(due, _)| *due).chain(wake).fold(process.exits, At::min)
    }

    /// Does what is due. Fails on an error that no fault explains.
    pub fn turn(&mut self, now: At, phase: Phase, log: &mut Log) -> Result<(), String> {
        if self.process.as_ref().is_some_and(|process| process.exits <= now) {
            self.crash(now, false);
            return Ok(());
        }
        let (number, failed_syncs) = (self.process.as_ref())
            .map_or((self.disk.process(), self.disk.failed_syncs()), |it| {
                (it.number, it.failed_syncs)
            });
        let result =
            if self.process.is_some() { self.work(now, phase, log) } else { self.start(now) };
        let died = self.disk.process() != number;
        if died || self.disk.failed_syncs() != failed_syncs {
            log.note(
                now,
                if died { "death-in-write" } else { "failed-sync" },
                format_args!("{result:?}"),
            );
            // If the store hides a failed sync, keep going, so that the checker finds what was lost.
            if died
                || result.is_err()
                || self.process.as_ref().is_some_and(|it| it.store.failure().is_some())
            {
                let power_lost = self.random.bool();
                self.crash(now, power_lost);
            }
            return Ok(());
        }
        match result {
            Ok(()) => return Ok(()),
            Err(Error::Full(_)) => {}
            Err(Error::Damaged(damage))
                if self.flipped.as_ref().is_some_and(|it| it.0 == damage.file) =>
            {
                self.heal()
            }
            Err(error) => return Err(format!("storage: {error}")),
        }
        if self.process.is_none() {
            self.crash(now, false);
        }
        Ok(())
    }

    fn start(&mut self, now: At) -> Result<(), Error> {
        let (number, failed_syncs) = (self.disk.process(), self.disk.failed_syncs());
        let store = Store::open(self.disk.mount(), self.options.1.clone())?;
        let (ledger, applied) = match store.read_checkpoint()? {
            None => (Ledger::new(self.options.0.seed), 0),
            Some((checkpoint, mut state)) => match Ledger::read(&mut state, self.options.0.seed) {
                Ok(ledger) => (ledger, checkpoint.last.index + 1),
                Err(cause) => return Err(cause.downcast().expect("only storage can fail here")),
            },
        };
        let mut process = Process {
            number,
            failed_syncs,
            epoch: Time::from_micros((START_OF_TIME + self.clock_error) as u64 * 1_000_000),
            shard: Shard::new(self.options.0.clone(), ledger),
            term: store.vote().map_or(0, |vote| u64::from_le_bytes(vote[..].try_into().unwrap())),
            store,
            applied,
            tasks: vec![(now, Task::Tick)],
            exits: At::MAX,
        };
        process.shard.set_members_version(VERSION, Vec::new());
        process.apply(now, u64::MAX)?;
        process.lead(now)?;
        (self.process, self.led_since) = (Some(process), now);
        Ok(())
    }

    fn work(&mut self, now: At, phase: Phase, log: &mut Log) -> Result<(), Error> {
        let process = self.process.as_mut().expect("it runs");
        // A full disk can delay the takeover, and the wait for former workers starts only then.
        if !process.shard.is_serving() {
            self.led_since = now;
        }
        let slowest = if phase == Phase::Faulty && self.random.u8(..20) == 0 { 150 } else { 3 };
        let soon = now + pause(&mut self.random, slowest);
        let due = process.tasks.iter().position(|(due, _)| *due <= now);
        match due.map_or(Task::Step, |due| process.tasks.remove(due).1) {
            Task::Step => {}
            Task::Flush => {
                let end = process.next_index();
                let flushed = process.store.flush();
                let next = if flushed.is_ok() { Task::Apply(end) } else { Task::Flush };
                process.tasks.push((soon, next));
                process.store.write_zeros();
                process.store.write_watermark();
                return flushed;
            }
            Task::Apply(end) => {
                process.schedule(soon, Task::Step);
                // Raft would stop here. The simulator restores the bit instead, and reads the entries again.
                process
                    .apply(now, end)
                    .inspect_err(|_| process.tasks.push((soon, Task::Apply(end))))?;
            }
            Task::Read(Fetch { ticket, ids }) => {
                let bodies = process.store.bodies(&ids);
                for damage in bodies.iter().filter_map(|body| body.as_ref().err()) {
                    log.note(now, "damaged-read", format_args!("{damage}"));
                }
                process.tasks.push((soon, Task::Fetched(ticket, bodies)));
                return Ok(());
            }
            Task::Fetched(ticket, bodies) => {
                process.shard.fetched(process.epoch + now, ticket, bodies)
            }
            Task::Tick => {
                let period = if phase == Phase::Faulty { 40 } else { 250 };
                process.tasks.push((now + Duration::from_millis(period), Task::Tick));
                process.store.tick()?;
                let eager = phase == Phase::Faulty && self.random.u8(..12) == 0;
                if let Some(last) =
                    process.applied.checked_sub(1).and_then(|it| process.store.log_id(it))
                    && (eager || process.store.checkpoint_due(process.shard.live_bytes()))
                {
                    process.schedule(soon, Task::Checkpoint(last, process.shard.freeze()));
                }
                process.schedule(soon, Task::Compact);
                return Ok(());
            }
            Task::Checkpoint(last, frozen) => {
                log.note(now, "checkpoint", format_args!("{last:?}"));
                let checkpoint = Checkpoint { last, meta: Bytes::new() };
                process.store.checkpoint(checkpoint, |out, live| frozen.write(out, live))?;
                return process.store.purge(last);
            }
            Task::Compact => {
                if process.store.compact()? {
                    log.note(now, "compaction", format_args!(""));
                    process.schedule(soon, Task::Compact);
                }
                return Ok(());
            }
        }

        let proven = now >= self.unproven_until;
        process.shard.set_leader_lease(if proven { Time::MAX } else { Time::ZERO });
        if !proven {
            process.schedule(self.unproven_until, Task::Step);
        }
        let effects = process.shard.step(process.epoch + now);
        // Checking invariants is the slowest part, so only some runs do it after every step.
        if self.random.u8(..self.steps_per_check) == 0 {
            process.shard.check_invariants();
        }
        self.transfers.extend(effects.transfers);
        for batch in effects.proposals {
            let id = LogId { index: process.next_index(), term: process.term };
            process.store.append(vec![Entry { id, payload: Payload::Batch(batch) }])?;
            process.schedule(soon, Task::Flush);
        }
        for fetch in effects.fetches {
            process.tasks.push((now + pause(&mut self.random, slowest), Task::Read(fetch)));
        }
        Ok(())
    }

    pub fn take_lost_leadership(&mut self) -> bool {
        std::mem::take(&mut self.lost_leadership)
    }

    fn ledger(&self) -> Option<&Ledger> {
        let process = self.process.as_ref()?;
        let settled = process.shard.is_serving() && process.applied == process.next_index();
        settled.then(|| process.shard.ledger())
    }

    pub fn queues(&self) -> usize {
        self.ledger().map_or(0, |ledger| ledger.queues().len())
    }

    pub fn is_drained(&self) -> bool {
        // The operator may not yet have resumed a queue that is paused and empty.
        self.ledger().is_some_and(|ledger| {
            ledger.queues().all(|queue| queue.stored_events() == 0 && !queue.is_paused())
        })
    }

    pub fn describe(&self) -> String {
        let Some(Process { shard, store, .. }) = &self.process else { return "it is down".into() };
        let queues: Vec<_> =
            shard.ledger().queues().map(|it| (it.lanes().totals(), it.dead().count())).collect();
        format!("{queues:?}, {:?}", store.usage())
    }

    /// An idle server with nothing unfinished holds no lanes but for their state, and little disk.
    pub fn check_bounds(&self, plan: &Plan) -> Result<(), String> {
        let (ledger, usage) = (
            self.ledger().ok_or("bounded: it never settled")?,
            self.process.as_ref().unwrap().store.usage(),
        );
        for (queue, planned) in ledger.queues_after("").zip(&plan.queues) {
            let lanes = queue.lanes().count();
            let tenants = queue.lanes().tenants();
            if tenants.count() > lanes + tenants.overrides().len() {
                return Err(format!(
                    "bounded: {} still has {} tenants",
                    queue.name(),
                    tenants.count()
                ));
            }
            if lanes > if planned.keeps_state { planned.keys.len() + 2 } else { 0 } {
                return Err(format!("bounded: {} still has {lanes} lanes", queue.name()));
            }
        }
        let files = self.disk.files();
        let used: u64 = files.iter().map(|(_, size)| size).sum();
        match used <= 3 * plan.storage.segment_bytes + 2 * usage.checkpoint_bytes + 1000 {
            true => Ok(()),
            false => Err(format!("bounded: the disk still holds {files:?}")),
        }
    }
}
