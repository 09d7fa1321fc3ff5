//! Random histories, from seeds, in which the real ledger and balancer must agree with the model.
//!
//! `KEYLANE_MODEL_SEEDS=0..100000` runs other seeds.

use std::time::Duration;

use keylane_core::balancer::{Hello, KeyStatus, Settlement, Token};
use keylane_core::ledger::{Code, EventId, Key, NotStored, OnLoss, OnOverflow, Settings, Time};
use keylane_core::shard::{Command, DeadSelection, KeyCommand, NewEvent, Options, PullRequest};

use super::model::Model;
use super::rig::*;

const KEYS: [&str; 5] = ["a", "b", "c", "d", "e"];
const BACKOFF: Duration = ms(200);
/// How late the tick and the sweep may notice that something has expired.
const TICK: Duration = ms(25);
const SWEEP: Duration = ms(500);

struct Scenario {
    rig: Rig,
    model: Model,
    random: fastrand::Rng,
    /// With their `min_priority`.
    streams: Vec<Option<(Stream, u8)>>,
    /// Every lease that was ever sent, for making stale requests.
    history: Vec<Lease>,
    pushed: u32,
    /// Since when each key has had no lease.
    free_since: [Time; KEYS.len()],
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let choices: [&[&str]; 13] = [
            &["order=fifo", "order=priority"],
            &["on_exhausted=hold", "on_exhausted=skip"],
            &["on_loss=retry", "on_loss=retry", "on_loss=drop"],
            &[
                "on_overflow=move",
                "on_overflow=defer",
                "on_overflow=stop",
                "on_overflow=evict",
                "on_overflow=ban",
            ],
            &["max_attempts=1", "max_attempts=3"],
            &["hold_retry=off", "hold_retry=700ms"],
            &["max_events_per_lease=1", "max_events_per_lease=3", ""],
            &["max_pending=15", "max_pending_per_key=4", ""],
            &["rate_per_key=5", "", "", ""],
            &["event_ttl=2s", "event_ttl.high=500ms", "", ""],
            &["state_ttl=2s", ""],
            &["handler_timeout=1500ms", "handler_timeout=off"],
            &["priority.high=9 priority.middle=4", "priority.middle=1", ""],
        ];
        // The model leaves handover to the simulator, whose workers have handlers that take time.
        let fixed = "handover=on-disconnect lease_timeout=1s retry_min=200ms retry_max=200ms dedup_window=2s overflow_after=300ms ban_duration=1s";
        let settings = choices.iter().fold(fixed.to_owned(), |all, choice| {
            format!("{all} {}", random.choice(*choice).unwrap())
        });
        let rig =
            Rig::with(Options { cache_bytes: random.u64(..2000), ..Options::default() }, &settings);
        let mut model = Model::default();
        model.settings = Settings::default().with(&parse(&settings)).unwrap();
        KEYS.iter().for_each(|key| _ = model.lane(key));
        Self {
            free_since: [rig.now; KEYS.len()],
            rig,
            model,
            random,
            streams: Vec::new(),
            history: Vec::new(),
            pushed: 0,
        }
    }

    fn play(&mut self) {
        let key = self.random.choice(KEYS).unwrap();
        match self.random.u32(..100) {
            0..22 => self.push(),
            22..32 => self.pull(),
            32..68 => self.settle(key),
            68..72 => self.settle_stale(),
            72..82 => self.pass(),
            82..88 => self.join_or_leave(),
            88..98 => self.operate(key),
            _ => {
                self.rig.restart();
                self.model.restart();
                self.streams.fill_with(|| None);
                self.free_since.fill(self.rig.now);
            }
        }
        self.observe(Vec::new());
    }

    fn push(&mut self) {
        let payloads: Vec<_> =
            (0..self.random.u32(1..6)).map(|n| (self.pushed + n).to_string()).collect();
        self.pushed += payloads.len() as u32;
        let events = payloads.iter().map(|payload| NewEvent {
            kind: self.random.choice(["", "", "middle", "high"]).unwrap(),
            dedup_id: self.random.choice(["", "", "", "x", "y"]).unwrap(),
            delay: ms(self.random.choice([0, 0, 0, 0, 0, 0, 300]).unwrap()),
            ..NewEvent::new(self.random.choice(KEYS).unwrap(), payload.as_bytes())
        });
        let events: Vec<_> = events.collect();
        let expected = self.model.push(&events, self.rig.shard.ledger().next_id(), self.rig.now);
        let mut exceptions =
            self.rig.try_push(&events, None).ok().map(|receipt| receipt.not_stored);
        for (_, exception) in exceptions.iter_mut().flatten() {
            if let NotStored::KeyBanned(left) = exception {
                *left = None;
            }
        }
        assert_eq!(exceptions, expected);
    }

    /// A pull for everything leaves no ready key behind.
    fn pull(&mut self) {
        let request =
            PullRequest { max_keys: 10, max_events_per_key: self.random.u32(1..5), ..pull("") };
        let leases = leases(self.rig.begin_pull(request));
        let suspect_first = leases.first().is_some_and(|lease| lease.attempt > 2);
        let ran_out = self.rig.queue().dead().count() as usize != self.model.dead.len();
        self.observe(leases);
        let strict =
            matches!(self.model.settings.on_overflow, OnOverflow::Defer | OnOverflow::Stop);
        let ready: Vec<_> =
            KEYS.into_iter().filter(|key| self.model.is_ready(key, self.rig.now)).collect();
        for key in ready {
            let status = self.rig.status(key);
            let excused = status == KeyStatus::Suspect
                || suspect_first
                || ran_out
                || (strict && status == KeyStatus::Deferred);
            assert!(excused, "{key} is ready, and was left waiting as {status:?}");
        }
    }

    /// The key's holder sends a random ack, nack, release or renewal.
    fn settle(&mut self, key: &str) {
        let now = self.rig.now;
        let Some(held) =
            self.model.lanes[key].lease.clone().filter(|held| now < self.deadline(held))
        else {
            return;
        };
        let lease = Lease {
            ids: held.ids.clone(),
            ..self.history.iter().rfind(|it| it.token == held.token).unwrap().clone()
        };
        let position = self.random.usize(..lease.ids.len());
        let word = match self.random.u32(..12) {
            0..6 => {
                let state = self.random.bool().then(|| format!("state {}", self.random.u8(..)));
                self.model.finish(key, position + 1, now);
                let lane = self.model.lane(key);
                lane.state = state.clone().map(|state| (state, now)).or(lane.state.take());
                lease.ack_with(position + 1, state.as_deref())
            }
            6..8 => {
                let delay = self.random.choice([None, Some(ms(0)), Some(ms(450))]).unwrap();
                self.model.finish(key, position, now);
                self.model.fail(key, delay.unwrap_or(BACKOFF), false, now);
                lease.nack(position, delay)
            }
            8 => {
                self.model.fail(key, BACKOFF, true, now);
                lease.give_up()
            }
            9 if self.random.bool() => {
                self.model.delay(key, now + ms(300));
                lease.release(ms(300))
            }
            9 => {
                self.model.lane(key).lease = None;
                lease.release(ms(0))
            }
            _ => {
                self.model.lane(key).lease.as_mut().unwrap().expires = now + secs(1);
                lease.renew()
            }
        };
        match held.holder.and_then(|at| self.streams[at].as_ref()) {
            Some((stream, _)) => self.rig.report(stream, word),
            None => self.rig.settle(word),
        }
    }

    fn settle_stale(&mut self) {
        let Some(old) = self
            .random
            .choice(&self.history)
            .filter(|old| self.token(&old.key) != Some(old.token))
            .cloned()
        else {
            return;
        };
        let word = self.random.choice([
            old.ack_with(1, Some("stale")),
            old.give_up(),
            old.renew(),
            old.release(secs(9)),
        ]);
        assert!(self.rig.is_stale(word.unwrap()));
    }

    fn pass(&mut self) {
        let end = self.rig.now + ms(self.random.choice([1, 50, 300, 1200]).unwrap());
        while self.rig.now < end {
            let next = self.rig.shard.next_wake().map_or(end, |wake| wake.min(end));
            self.rig.pass(next.since(self.rig.now));
            self.observe(Vec::new());
        }
    }

    fn join_or_leave(&mut self) {
        let Some(at) = self
            .random
            .choice(0..self.streams.len() + 2)
            .filter(|at| self.streams.get(*at).is_some_and(Option::is_some))
        else {
            let (name, min_priority) =
                (format!("w{}", self.streams.len()), self.random.choice([0, 0, 0, 4]).unwrap());
            let hello = Hello {
                name,
                concurrency: self.random.u32(1..3),
                max_inbox: self.random.u32(1..8),
                min_priority,
                ..Hello::default()
            };
            return self.streams.push(Some((self.rig.join_with(hello), min_priority)));
        };
        let (stream, _) = self.streams[at].as_ref().unwrap();
        match self.random.u32(..4) {
            0 => self.rig.report(stream, Settlement::default()),
            1 => _ = self.rig.command(Command::Evict(format!("w{at}"))).unwrap(),
            _ => {
                self.rig.kill(stream);
                self.streams[at] = None;
            }
        }
    }

    fn operate(&mut self, key: &str) {
        let now = self.rig.now;
        let dead = self.random.choice(self.model.dead.keys().copied());
        match (self.random.u32(..12), dead) {
            (0, _) => assert_eq!(self.rig.on_key(key, KeyCommand::Purge), self.model.purge(key)),
            (1, _) => {
                self.model.lane(key).lease = None;
                let first: Vec<_> =
                    self.model.line(key).iter().take(1).map(|event| event.id).collect();
                self.model.dead_letter(key, &first);
                assert_eq!(
                    self.rig.on_key(key, KeyCommand::Skip),
                    first.first().map_or(0, |id| id.0)
                );
            }
            (2, _) => {
                self.model.resume(key);
                self.rig.on_key(key, KeyCommand::Resume);
            }
            (3, _) => {
                let held: Vec<_> =
                    KEYS.into_iter().filter(|key| self.model.lanes[*key].held).collect();
                held.iter().for_each(|key| self.model.resume(key));
                assert_eq!(self.rig.command(Command::ResumeAll), Ok(held.len() as u64));
            }
            (4, _) => {
                self.model.lane(key).banned_until = now + ms(400);
                self.rig.on_key(key, KeyCommand::Ban(Some(ms(400))));
            }
            (5, _) => {
                (self.model.lane(key).state, self.model.lane(key).lease) = (None, None);
                self.rig.on_key(key, KeyCommand::ClearState);
            }
            (6 | 7, Some(id)) => {
                self.model.redrive(id, self.rig.shard.ledger().next_id(), now);
                assert_eq!(self.rig.redrive(vec![id]), 1);
            }
            (8, _) => {
                let purged = self.model.dead.extract_if(.., |_, (of, _)| of == key).count() as u64;
                assert_eq!(
                    self.rig.command(Command::PurgeDead(DeadSelection::Key(key.into()))),
                    Ok(purged)
                );
            }
            (9, None) => assert_eq!(
                self.rig.command(Command::Purge),
                Ok(KEYS.map(|key| self.model.purge(key)).iter().sum())
            ),
            _ => {
                self.model.paused = !self.model.paused && self.random.u32(..4) == 0;
                self.rig.command(Command::Pause(self.model.paused)).unwrap();
            }
        }
    }

    fn deadline(&self, held: &super::model::Held) -> Time {
        held.expires.min(held.progress.after(self.model.settings.handler_timeout))
    }

    fn token(&self, key: &str) -> Option<Token> {
        self.model.lanes[key].lease.as_ref().map(|held| held.token)
    }

    /// Tells the model what the server has chosen to do, and then compares the two.
    fn observe(&mut self, pulled: Vec<Lease>) {
        let now = self.rig.now;
        let mut runs: Vec<_> = pulled.into_iter().map(|lease| (lease, None, 0)).collect();
        let mut evicted = Vec::new();
        for (at, place) in self.streams.iter_mut().enumerate() {
            let Some((stream, min_priority)) = place else { continue };
            runs.extend(stream.take().into_iter().map(|lease| (lease, Some(at), *min_priority)));
            if let Some(error) = &stream.error {
                assert!(
                    error.code == Code::Evicted
                        && (error.message.contains("operator")
                            || self.model.settings.on_overflow == OnOverflow::Evict)
                );
                evicted.push(at);
                *place = None;
            }
        }
        self.observe_lost_leases(&evicted);
        // A run may be sent before or after the events behind it expire.
        for (run, holder, min_priority) in runs {
            self.observe_dead_letters(&run.key);
            self.model.deliver(&run, holder, min_priority, now);
            self.history.push(run);
        }
        for (key, at) in KEYS.into_iter().zip(0..) {
            self.observe_dead_letters(key);
            if self.model.lanes[key].lease.is_some() {
                self.free_since[at] = now;
            }
            self.compare(key, self.free_since[at]);
        }
        assert_eq!(
            self.rig.queue().dead().iter().map(|(id, _)| id).collect::<Vec<_>>(),
            self.model.dead.keys().copied().collect::<Vec<_>>()
        );
    }

    fn observe_lost_leases(&mut self, evicted: &[usize]) {
        let now = self.rig.now;
        let (before, mut ended) = (self.model.lanes.clone(), Vec::new());
        for (key, held) in
            before.iter().filter_map(|(key, lane)| Some((key.clone(), lane.lease.clone()?)))
        {
            let name = key.clone();
            let real = self.rig.look(move |view| {
                let (queue, balancer) = view.queue(QUEUE).unwrap();
                Some(
                    balancer
                        .key(queue, queue.lanes().find(Key::Named(&name))?, None, view.now)
                        .lease?
                        .token,
                )
            });
            let gone = held.holder.is_some_and(|at| self.streams[at].is_none());
            if real == Some(held.token) {
                assert!(!gone && now <= self.deadline(&held) + TICK, "{key} is still leased");
            } else {
                assert!(gone || self.deadline(&held) <= now, "{key} lost its lease early");
                ended.push((key, held, gone));
            }
        }
        for (key, held, gone) in ended {
            if held.holder.is_some_and(|at| evicted.contains(&at)) && now < self.deadline(&held) {
                self.model.drop_lease(&key);
            } else if !gone && now < held.expires && self.model.settings.on_loss == OnLoss::Retry {
                self.model.fail(&key, BACKOFF, false, now);
            } else {
                let queue = self.rig.queue();
                let lane = queue.lanes().find(Key::Named(&key)).map(|lane| &queue.lanes()[lane]);
                let exhausted = queue.dead().get(held.ids[0]).is_some()
                    || lane.is_some_and(|lane| lane.is_held());
                let strikes = lane
                    .and_then(|lane| lane.retry_state())
                    .map_or(0, |trouble| trouble.own_failures);
                let others = before.values().filter(|it| {
                    it.lease
                        .as_ref()
                        .is_some_and(|it| it.holder.is_some() && it.holder == held.holder)
                });
                self.model.lose(
                    &key,
                    held.ids.len() == 1 && others.count() <= 1,
                    strikes,
                    exhausted,
                    now,
                );
            }
        }
    }

    /// A dead letter that the model did not predict must be an expired event.
    fn observe_dead_letters(&mut self, key: &str) {
        let died = |id: EventId| self.rig.queue().dead().get(id).is_some();
        for event in
            self.model.line(key).into_iter().filter(|event| died(event.id)).collect::<Vec<_>>()
        {
            assert!(self.model.expiry(&event) <= self.rig.now, "{event:?} died for no reason");
            self.model.dead_letter(key, &[event.id]);
        }
    }

    fn compare(&mut self, key: &str, free_since: Time) {
        let (queue, now) = (self.rig.queue(), self.rig.now);
        let real = queue.lanes().find(Key::Named(key)).map(|lane| &queue.lanes()[lane]);
        let mut ids: Vec<_> = real
            .iter()
            .flat_map(|lane| lane.events(queue.settings().order))
            .map(|(it, _)| it.id)
            .collect();
        ids.sort();
        let lane = &self.model.lanes[key];
        assert_eq!(
            ids,
            lane.events.iter().map(|event| event.id).collect::<Vec<_>>(),
            "the events of {key}"
        );
        assert_eq!(real.is_some_and(|lane| lane.is_held()), lane.held, "whether {key} is held");
        assert!(
            lane.events
                .iter()
                .all(|event| now.since(self.model.expiry(event).max(free_since)) <= SWEEP),
            "{key} keeps an expired event: {real:?}"
        );
        let banned_until = real.map_or(Time::ZERO, |lane| lane.banned_until());
        if banned_until.max(now) != lane.banned_until.max(now) {
            assert!(
                self.model.settings.on_overflow == OnOverflow::Ban && banned_until == now + secs(1),
                "the ban of {key}"
            );
            self.model.lane(key).banned_until = banned_until;
        }
    }
}

fn play(seed: u64, tamper: impl Fn(&mut Scenario)) -> Scenario {
    let mut scenario = Scenario::new(seed);
    for _ in 0..200 {
        scenario.play();
        tamper(&mut scenario);
    }
    scenario
}

#[test]
fn ledger_and_balancer_agree_with_the_model() {
    let seeds = std::env::var("KEYLANE_MODEL_SEEDS").unwrap_or("0..100".into());
    let (first, end) = seeds
        .split_once("..")
        .map(|(first, end)| (first.parse().unwrap(), end.parse().unwrap()))
        .unwrap();
    let mut delivered = 0;
    for seed in first..end {
        let scenario = std::panic::catch_unwind(|| play(seed, |_| {}).history.len());
        delivered += scenario.unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
    assert!(delivered as u64 > 10 * (end - first), "only {delivered} runs were delivered");
}

#[test]
fn model_notices_a_server_that_behaves_differently() {
    for difference in [
        "order=priority priority.high=9",
        "max_attempts=2",
        "dedup_window=1ms",
        "lease_timeout=900ms",
        "event_ttl=100ms",
    ] {
        let caught = (0..20).any(|seed| {
            std::panic::catch_unwind(|| play(seed, |scenario| scenario.rig.set(difference)))
                .is_err()
        });
        assert!(caught, "{difference} went unnoticed");
    }
}
