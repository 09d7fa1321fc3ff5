//! A deterministic simulator: the real shard and store, on a simulated disk and clock.
//!
//! A seed picks the settings, the clients and the faults. After a phase with faults, everything must
//! drain. Then the [`checker`](crate::checker) examines what the clients saw.
//!
//! ```sh
//! KEYLANE_SEEDS=0..100000 cargo test --release -p keylane-core sim:: -- --nocapture
//! KEYLANE_SEEDS=1234 cargo test -p keylane-core sim::every    # one seed, with a trace if it fails
//! ```

mod basic_worker;
pub mod carrier;
mod consumer;
mod faults;
mod link;
mod operator;
mod pipeline;
pub mod pipeline_model;
mod plan;
mod process;
mod producer;
mod resuming_worker;
mod server;
mod stream;
mod timer_client;
pub mod timer_model;
mod worker;

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use keylane_core::shard::{Request, SessionId};

use crate::checker::{At, History};
use carrier::Planted;
use plan::Plan;
use server::Server;

/// How long draining may take before the queues count as stuck.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Faulty,
    Draining,
    /// Everything has drained. One key is blocked, and another must not wait for it.
    Probe,
    /// The clients have gone, and the server should let go of what it held for them.
    Idle,
}

/// A client, an operator or a source of faults. An actor simulates the network by delaying its turns, and by
/// dropping or repeating messages.
trait Actor {
    /// Records replies at the moment that the server gives them.
    fn listen(&mut self, _world: &mut World) {}

    /// Takes a turn, and says how long until the next.
    fn act(&mut self, world: &mut World) -> Duration;

    /// Whether it has done all that it means to do in this phase.
    fn is_done(&self, _phase: Phase) -> bool {
        true
    }

    /// Judges what it has seen, if it keeps a history of its own.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

struct World {
    now: At,
    phase: Phase,
    random: Rng,
    plan: Plan,
    server: Server,
    history: History,
    sessions: u64,
    log: Log,
}

/// A count of each kind of occurrence and, on request, a full trace.
#[derive(Debug, Default, PartialEq)]
struct Log {
    counts: BTreeMap<&'static str, u64>,
    lines: Option<Vec<String>>,
}

impl Log {
    fn note(&mut self, now: At, kind: &'static str, detail: Arguments<'_>) {
        *self.counts.entry(kind).or_default() += 1;
        self.lines.iter_mut().for_each(|lines| lines.push(format!("{now:>12.6?} {kind} {detail}")));
    }
}

impl World {
    fn new(seed: u64, log: Log, adjust: &dyn Fn(&mut Plan)) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut plan = Plan::new(&mut random);
        adjust(&mut plan);
        let mut history = History::default();
        history
            .queues
            .extend(plan.queues.iter().map(|it| (it.name.clone(), it.guarantees.clone())));
        let server = Server::new(&plan, random.fork());
        Self {
            now: At::ZERO,
            phase: Phase::Draining,
            random,
            plan,
            server,
            history,
            sessions: 0,
            log,
        }
    }

    fn note(&mut self, kind: &'static str, detail: Arguments<'_>) {
        self.log.note(self.now, kind, detail);
    }

    fn send(&mut self, request: Request) {
        self.server.request(self.now, request);
    }

    fn new_session(&mut self) -> SessionId {
        self.sessions += 1;
        SessionId(self.sessions)
    }

    /// Decides whether a fault occurs now, with a chance of one in `odds`.
    fn fault_occurs(&mut self, odds: u32) -> bool {
        // Likely faults are normal behaviour, so `fault_rarity` does not apply to them.
        let fault_rarity = if odds > 3 { self.plan.fault_rarity } else { 1 };
        self.phase == Phase::Faulty && self.random.u32(..odds * fault_rarity) == 0
    }

    /// A random time of up to `millis` milliseconds, and usually far less.
    fn pause(&mut self, millis: u64) -> Duration {
        pause(&mut self.random, millis)
    }

    fn run(&mut self) -> Result<(), String> {
        let mut actors =
            vec![(At::ZERO, Box::new(operator::Operator::default()) as Box<dyn Actor>)];
        let done = |world: &Self, actors: &Actors| {
            actors.iter().all(|(_, actor)| actor.is_done(world.phase)) && world.server.is_drained()
        };
        self.run_until(&mut actors, "making the queues", |world, actors| {
            done(world, actors) && world.server.queues() == world.plan.queues.len()
        })?;
        actors
            .extend(self.plan.actors(&mut self.random).into_iter().map(|actor| (self.now, actor)));

        self.phase = Phase::Faulty;
        let end = self.now + self.plan.faulty_time;
        self.run_until(&mut actors, "the faulty phase", |world, _| world.now >= end)?;
        self.phase = Phase::Draining;
        self.note("draining", format_args!(""));
        self.run_until(&mut actors, "draining", |world, actors| {
            done(world, actors) && world.now >= world.server.led_since + plan::LONGEST_LEASE
        })?;
        self.phase = Phase::Probe;
        self.run_until(&mut actors, "the probe", done)?;
        self.phase = Phase::Idle;
        let end = self.now + Duration::from_secs(4);
        self.run_until(&mut actors, "idling", |world, _| world.now >= end)?;
        self.history.check()?;
        actors.iter().try_for_each(|(_, actor)| actor.check())?;
        self.server.check_bounds(&self.plan)
    }

    fn run_until(
        &mut self,
        actors: &mut Actors,
        what: &str,
        done: impl Fn(&Self, &Actors) -> bool,
    ) -> Result<(), String> {
        let (deadline, mut steps_at_once) = (self.now + DRAIN_TIMEOUT, 0);
        while !done(self, actors) {
            let (turn, actor) = actors.iter_mut().min_by_key(|(turn, _)| *turn).expect("an actor");
            let next = self.server.next_turn().min(*turn).max(self.now);
            steps_at_once = if next == self.now { steps_at_once + 1 } else { 0 };
            self.now = next;
            if self.now > deadline || steps_at_once > 10_000 {
                return Err(format!("stuck: {what} never ended: {}", self.server.describe()));
            }
            if *turn <= self.now {
                *turn = self.now
                    + if self.phase == Phase::Idle { DRAIN_TIMEOUT } else { actor.act(self) };
            } else {
                self.server.turn(self.now, self.phase, &mut self.log)?;
            }
            if self.server.take_lost_leadership() {
                self.history.leader_lost(self.now);
                let moving = self.plan.queues.iter().filter(|it| it.grace == Some(Duration::ZERO));
                moving
                    .for_each(|it| self.history.interrupted(&it.name, None, (self.now, self.now)));
            }
            actors.iter_mut().for_each(|(_, actor)| actor.listen(self));
        }
        Ok(())
    }
}

/// Each with the time of its next turn.
type Actors = Vec<(At, Box<dyn Actor>)>;

pub fn pause(random: &mut Rng, millis: u64) -> Duration {
    let most = random.u64(1..=millis * 1000);
    Duration::from_micros(random.u64(1..=most))
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn simulate(seed: u64, traced: bool) -> (Result<(), String>, Log) {
    simulate_with(seed, traced, &|_| {})
}

fn simulate_with(seed: u64, traced: bool, adjust: &dyn Fn(&mut Plan)) -> (Result<(), String>, Log) {
    let log = Log { lines: traced.then(Vec::new), ..Log::default() };
    let mut world = World::new(seed, log, adjust);
    let plan = world.plan.clone();
    world.note("plan", format_args!("{plan:?}"));
    let verdict = catch_unwind(AssertUnwindSafe(|| world.run()));
    (verdict.unwrap_or_else(|_| Err("panic: see above".into())), world.log)
}

/// The seeds that `KEYLANE_SEEDS` names.
pub fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("KEYLANE_SEEDS") else { return default };
    let number = |text: &str| text.parse::<u64>().expect("KEYLANE_SEEDS is N or FIRST..END");
    match seeds.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&seeds)..number(&seeds) + 1,
    }
}

#[test]
fn every_seed_keeps_the_promises() {
    let Range { start: first, end } = seeds(0..300);
    let (mut counts, mut failures) = (BTreeMap::<_, u64>::new(), Vec::new());
    for seed in first..end {
        let (verdict, log) = simulate(seed, end - first == 1);
        log.lines.iter().flatten().for_each(|line| println!("{line}"));
        log.counts.into_iter().for_each(|(kind, count)| *counts.entry(kind).or_default() += count);
        failures.extend(verdict.err().map(|broken| format!("KEYLANE_SEEDS={seed}: {broken}")));
        assert!(failures.len() < 10, "{}", failures.join("\n"));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!("{} seeds passed: {counts:?}", end - first);

    // Check coverage: a simulator that no longer reaches some state would pass for the wrong reason.
    let reached = "power-loss kill stop death-in-write failed-sync full-disk push-refused-for-disk flip \
                   damaged-read deposed snapshot checkpoint compaction extension stale recalled \
                   duplicate refused redrive replace purge probe resume ran claim claim-changed claim-gone \
                   claim-superseded claim-not-in-flight tenant-command timer-delivered \
                   timer-cancelled timer-too-late occurrence latest-delivered emit transfer \
                   fanned-out";
    for kind in reached.split_whitespace().filter(|_| end - first >= 300) {
        assert!(counts.contains_key(kind), "no seed reached {kind}");
    }
}

#[test]
fn handlers_overlap_if_the_default_is_on_disconnect() {
    let old_default = |plan: &mut Plan| {
        let settings = plan.queues.iter_mut().flat_map(|queue| &mut queue.settings);
        for (_, value) in settings.filter(|it| it.0 == "handover" && it.1 == "default") {
            *value = "on-disconnect".into();
        }
    };
    let overlaps = |seed| {
        simulate_with(seed, false, &old_default).0.is_err_and(|it| it.starts_with("overlap"))
    };
    assert!((0..300).any(overlaps));
}

#[test]
fn model_notices_a_queue_that_ignores_its_limits_or_keep() {
    for (ignored, verdict) in [
        ("rate_per_queue", "rate"),
        ("rate_per_tenant", "rate"),
        ("concurrency_per_tenant", "concurrency"),
        ("keep.edit", "keep"),
    ] {
        let fails = |seed| {
            let result = simulate_with(seed, false, &|plan| plan.ignored_setting = ignored).0;
            result.is_err_and(|it| it.starts_with(verdict))
        };
        assert!((0..300).any(fails), "{ignored} went unnoticed");
    }
}

#[test]
fn model_notices_an_outbox_that_repeats_or_reorders() {
    for (planted, verdict) in
        [(Planted::ForgetfulProbe, "duplicate"), (Planted::ReversedTransfer, "reorder")]
    {
        let fails = |seed| {
            let result =
                simulate_with(seed, false, &|plan| plan.planted_in_transfers = Some(planted)).0;
            result.is_err_and(|it| it.starts_with(verdict))
        };
        assert!((0..300).any(fails), "{planted:?} went unnoticed");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        assert!(simulate(seed, true) == simulate(seed, true), "seed {seed}");
    }
}
