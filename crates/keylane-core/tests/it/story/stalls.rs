//! Random histories in which the disk and the reads lag, and several requests share a round.
//!
//! No model can predict these. What must hold is that runs start at the front of their lanes, that the log
//! replays to the leader's ledger, and that in the end everything drains and nothing is left.
//! `KEYLANE_STALL_SEEDS=0..100000` runs other seeds.

use keylane_core::balancer::{BatchSize, Hello, Resume, Settlement, StreamEnd};
use keylane_core::ledger::{EventId, HeldLease, Key, Ledger, Order, StreamNumber, Time, WorkerUid};
use keylane_core::shard::{
    Command, DeadSelection, Delivery, KeyCommand, NewEvent, Options, PullRequest, Request,
};

use super::rig::*;

const KEYS: [&str; 6] = ["a", "a", "b", "c", "d", ""];
const NAMES: [&str; 3] = ["", "v", "w"];
const SETTINGS: [(&str, &[&str]); 15] = [
    ("order", &["fifo", "fifo", "priority"]),
    ("on_exhausted", &["hold", "skip"]),
    ("on_loss", &["retry", "retry", "drop"]),
    ("on_overflow", &["move", "defer", "stop", "evict", "ban"]),
    ("handover", &["on-disconnect", "after-lease", "after-grace", "after-grace"]),
    ("max_attempts", &["1", "3", "10"]),
    ("hold_retry", &["off", "700ms"]),
    ("max_events_per_lease", &["1", "3", "100"]),
    ("max_pending_per_key", &["4", "1000", "1000"]),
    ("rate_per_key", &["5", "off", "off", "off"]),
    ("event_ttl", &["2s", "off", "off"]),
    ("event_ttl.high", &["300ms", "default"]),
    ("state_ttl", &["1s", "off"]),
    ("handler_timeout", &["500ms", "off"]),
    ("affinity_idle", &["0s", "1s", "1m"]),
];
const FIXED: &str = "lease_timeout=1s handover_grace=400ms retry_max=200ms overflow_after=300ms ban_duration=1s \
                     priority.high=9 priority.middle=4";

struct Scenario {
    rig: Rig,
    random: fastrand::Rng,
    streams: Vec<Stream>,
    pulls: Vec<Answer<Vec<Delivery>>>,
    /// Recent runs, valid or not.
    runs: Vec<Lease>,
    delivered: usize,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let chosen =
            SETTINGS.map(|(name, values)| format!("{name}={}", random.choice(values).unwrap()));
        let options = Options { cache_bytes: random.u64(..2000), ..Options::default() };
        let rig = Rig::with(options, &format!("{FIXED} {}", chosen.join(" ")));
        Self { rig, random, streams: Vec::new(), pulls: Vec::new(), runs: Vec::new(), delivered: 0 }
    }

    fn play(&mut self) {
        let (rig, random) = (&mut self.rig, &mut self.random);
        match random.u32(..100) {
            0..3 => rig.disk_stalled ^= true,
            3..6 => rig.reads_stalled ^= true,
            6..20 => _ = rig.commit_one(),
            20..30 => _ = rig.read_one(random.usize(..2)),
            30..38 => rig.pass(ms(random.choice([1, 1, 30, 30, 300, 1100]).unwrap())),
            38 if random.bool() => {
                assert_replays(rig);
                rig.restart();
                self.streams.clear();
            }
            39 => rig
                .shard
                .set_leader_lease(random.choice([Time::ZERO, Time::MAX, Time::MAX]).unwrap()),
            _ => {
                rig.gathering = true;
                (0..random.u32(1..4)).for_each(|_| self.request());
                self.rig.gathering = false;
            }
        }
        self.rig.run();
        self.observe();
    }

    fn request(&mut self) {
        let (rig, random) = (&mut self.rig, &mut self.random);
        let (name, min_priority) =
            (random.choice(NAMES).unwrap(), random.choice([0, 0, 0, 4]).unwrap());
        match random.u32(..100) {
            0..20 => {
                let count = random.choice([1, 2, 5, 40]).unwrap();
                let events = (0..count).map(|_| NewEvent {
                    kind: random.choice(["", "", "middle", "high"]).unwrap(),
                    delay: ms(if random.u32(..30) == 0 { 300 } else { 0 }),
                    ..NewEvent::new(random.choice(KEYS).unwrap(), b"x")
                });
                rig.begin_push(&events.collect::<Vec<_>>(), None);
            }
            20..30 => {
                let request = PullRequest {
                    max_keys: random.u32(1..4),
                    max_events_per_key: random.u32(1..5),
                    min_priority,
                    wait: ms(random.choice([0, 500]).unwrap()),
                    ..pull(name)
                };
                let answer = rig.begin_pull(request);
                self.pulls.extend((random.u32(..8) > 0).then_some(answer));
            }
            30..34 if self.streams.len() < 4 => self.join(name, min_priority),
            34..38 if !self.streams.is_empty() => {
                let at = random.usize(..self.streams.len());
                let parting = random.choice([StreamEnd::Closed, StreamEnd::Broken]).unwrap();
                match random.u32(..3) {
                    0 => rig.drain(&self.streams[at], Settlement::default()),
                    _ => rig.request(Request::Leave(self.streams.remove(at).session, parting)),
                }
            }
            38..48 => self.operate(name),
            _ => self.settle(),
        }
    }

    /// Half of the workers resume, and name any recent runs, their own or not.
    fn join(&mut self, name: &str, min_priority: u8) {
        let random = &mut self.random;
        let mut leases = Vec::new();
        for run in &self.runs {
            let ids = run.ids[..random.usize(..=run.ids.len())].to_vec();
            let (key, token, attempt) = (run.key.clone(), run.token.0, run.attempt);
            leases.extend(random.bool().then_some(HeldLease { key, token, ids, attempt }));
        }
        let stream = StreamNumber { worker: self.delivered as u64, attempt: random.u64(..) };
        let resume = Resume { uid: WorkerUid(random.u128(..2)), stream, leases };
        self.streams.push(self.rig.join_with(Hello {
            name: format!("w{name}"),
            concurrency: random.u32(1..5),
            max_inbox: random.u32(1..20),
            min_priority,
            batch: BatchSize { events: random.choice([1, 1, 8]).unwrap(), keys: 2 },
            resume: random.bool().then_some(resume),
        }));
    }

    fn settle(&mut self) {
        let (rig, random) = (&mut self.rig, &mut self.random);
        let Some(run) = random.choice(&self.runs) else { return };
        let position = random.usize(..run.ids.len());
        let word = match random.u32(..12) {
            0..4 => run.ack_all(),
            4..8 => run.ack_with(position + 1, random.bool().then_some("state")),
            8 => run.nack(position, None),
            9 => run.release(ms(random.choice([0, 300]).unwrap())),
            10 if random.bool() => run.give_up(),
            _ => run.renew(),
        };
        match random.choice(&self.streams) {
            Some(stream) => rig.report(stream, word),
            None => _ = rig.begin_settle(word),
        }
    }

    fn operate(&mut self, name: &str) {
        let (rig, random) = (&mut self.rig, &mut self.random);
        let key = random.choice(&KEYS[..5]).unwrap().to_string();
        let worker = format!("{}{name}", random.choice(["", "w"]).unwrap());
        let command = match random.u32(..16) {
            0 => Command::Key(key, KeyCommand::Purge),
            1 => Command::Key(key, KeyCommand::Skip),
            2 => Command::Key(key, KeyCommand::Resume),
            3 => Command::Key(key, KeyCommand::Ban(Some(ms(400)))),
            4 => Command::Key(key, KeyCommand::ClearState),
            5 | 6 => Command::Move { key, worker },
            7 => Command::Drain(worker),
            8 => Command::Evict(worker),
            9 => Command::Purge,
            10 => Command::ResumeAll,
            11 => Command::Pause(random.u32(..4) == 0),
            12 => {
                let ids = rig.queue().dead().iter().take(3).map(|(id, _)| id).collect();
                return drop(rig.begin_redrive(ids));
            }
            13 => {
                let next = rig.shard.ledger().next_id().0;
                return rig.damaged = vec![EventId(next + random.u64(..5))];
            }
            _ => {
                let (name, values) = random.choice(SETTINGS).unwrap();
                Command::Configure(parse(&format!("{name}={}", random.choice(values).unwrap())))
            }
        };
        rig.begin_command(command);
    }

    fn observe(&mut self) {
        let mut runs: Vec<_> = self.streams.iter_mut().flat_map(Stream::take).collect();
        self.streams.retain(|stream| stream.error.is_none());
        self.pulls.retain_mut(|pull| match pull.try_recv() {
            Ok(answer) => {
                runs.extend(answer.into_iter().flatten().map(Lease::new));
                false
            }
            Err(error) => error == crate::reply::TryRecvError::Empty,
        });
        for run in runs {
            self.assert_in_order(run.clone());
            self.delivered += 1;
            self.runs.push(run);
        }
        self.runs.drain(..self.runs.len().saturating_sub(8));
    }

    /// Whatever the order, a run takes the first events of each priority that were not sent before it.
    fn assert_in_order(&mut self, run: Lease) {
        self.rig.look(move |view| {
            let (queue, balancer) = view.queue(QUEUE).unwrap();
            let Some(id) = queue.lanes().find(Key::of(&run.key, run.ids[0])) else { return };
            let lease = balancer.key(queue, id, None, view.now).lease;
            if run.follows.is_some() || lease.is_none_or(|lease| lease.token != run.token) {
                return;
            }
            let (sent, rest): (Vec<_>, Vec<_>) = (queue.lanes()[id].events(Order::Fifo))
                .map(|(event, _)| event)
                .partition(|event| run.ids.contains(&event.id));
            assert_eq!(sent.len(), run.ids.len(), "{run:?} has an event that is finished");
            for event in sent {
                let overtaken = rest.iter().find(|it| it.priority == event.priority);
                assert!(overtaken.is_none_or(|it| it.id > event.id), "{run:?} has a gap");
            }
        });
    }

    /// With the faults over, one worker can finish everything.
    fn drain(&mut self) {
        let rig = &mut self.rig;
        (rig.disk_stalled, rig.reads_stalled) = (false, false);
        rig.damaged.clear();
        rig.shard.set_leader_lease(Time::MAX);
        self.pulls.clear();
        self.streams.drain(..).for_each(|stream| rig.kill(&stream));
        rig.set("rate_per_key=off state_ttl=1s affinity_idle=0s");
        rig.command(Command::Pause(false)).unwrap();
        rig.pass(secs(2));
        rig.command(Command::ResumeAll).unwrap();
        for _ in 0..3 {
            while let leases @ [_, ..] = &rig.pull()[..] {
                leases.iter().for_each(|lease| rig.settle(lease.ack_all()));
            }
            rig.pass(secs(1));
        }
        assert_replays(rig);
        rig.command(Command::PurgeDead(DeadSelection::All)).unwrap();
        let workers = rig.look(|view| view.queue(QUEUE).unwrap().1.workers().count());
        assert_eq!((rig.pending(), rig.queue().memory(), workers), (0, 0, 0), "something is left");
    }
}

fn assert_replays(rig: &Rig) {
    let contents = |ledger: &Ledger| {
        let queue = ledger.queues().next().unwrap();
        let lanes = queue.lanes().iter().map(|(_, lane)| lane).filter(|lane| !lane.is_vacant());
        let mut lanes: Vec<_> = lanes.cloned().collect();
        lanes.sort_by_key(|lane| format!("{:?}", lane.key()));
        let dead: Vec<_> = queue.dead().iter().map(|(_, letter)| letter.clone()).collect();
        let holders = format!("{:?}", queue.holders());
        (lanes, dead, holders, queue.settings().clone(), ledger.next_id(), ledger.token_ceiling())
    };
    let (early, late) = rig.log.split_at(rig.log.len() / 2);
    let (mut ledger, mut checkpoint) = (Ledger::new(7), Vec::new());
    early.iter().for_each(|batch| ledger.apply_batch(batch).unwrap());
    ledger.freeze().write(&mut checkpoint, &mut |_, _| {}).unwrap();
    let mut ledger = Ledger::read(&mut checkpoint.as_slice(), 8).unwrap();
    late.iter().for_each(|batch| ledger.apply_batch(batch).unwrap());
    assert_eq!(
        contents(&ledger),
        contents(rig.shard.ledger()),
        "the log replays to another ledger"
    );
}

/// A scenario in which key "a" has three events, all in the returned run.
fn setup() -> (Scenario, Lease) {
    let mut scenario = Scenario { rig: Rig::new(FIXED), ..Scenario::new(0) };
    scenario.rig.push("a:1 a:2 a:3");
    let run = scenario.rig.pull_one();
    scenario.assert_in_order(run.clone());
    assert_replays(&scenario.rig);
    (scenario, run)
}

#[test]
#[should_panic = "has a gap"]
fn checker_catches_a_run_that_skips_an_event() {
    let (mut scenario, mut run) = setup();
    run.ids.remove(1);
    scenario.assert_in_order(run);
}

#[test]
#[should_panic = "has an event that is finished"]
fn checker_catches_a_run_with_a_finished_event() {
    let (mut scenario, run) = setup();
    scenario.rig.settle(run.ack(1));
    scenario.assert_in_order(run);
}

#[test]
#[should_panic = "the log replays to another ledger"]
fn checker_catches_a_change_that_is_not_in_the_log() {
    let (mut scenario, run) = setup();
    scenario.rig.settle(run.ack(1));
    scenario.rig.log.pop();
    assert_replays(&scenario.rig);
}

#[test]
#[should_panic = "something is left"]
fn checker_catches_a_key_that_does_not_drain() {
    let (mut scenario, run) = setup();
    scenario.rig.settle(run.release(secs(3600)));
    scenario.drain();
}

#[test]
fn promises_hold_while_the_disk_and_reads_lag() {
    let seeds = std::env::var("KEYLANE_STALL_SEEDS").unwrap_or("0..20".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let (seeds, mut delivered) = (first.parse().unwrap()..end.parse().unwrap(), 0);
    for seed in seeds.clone() {
        let scenario = std::panic::catch_unwind(|| {
            let mut scenario = Scenario::new(seed);
            (0..300).for_each(|_| scenario.play());
            scenario.drain();
            scenario.delivered
        });
        delivered += scenario.unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
    assert!(delivered > 10 * seeds.count(), "only {delivered} runs were delivered");
}
