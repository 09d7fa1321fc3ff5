//! What a seed decides before the run: the settings, the clients, and which kinds of fault occur.
//!
//! Each run uses only some kinds of fault. That exercises those more deeply, and lets the checker apply stricter
//! rules.

use std::time::Duration;

use fastrand::Rng;
use keylane_core::shard;

use super::basic_worker::BasicWorker;
use super::carrier::Planted;
use super::consumer::Consumer;
use super::faults::{Fault, Faults};
use super::pipeline::Pipeline;
use super::producer::Producer;
use super::resuming_worker::ResumingWorker;
use super::timer_client::TimerClient;
use super::worker::Worker;
use super::{Actor, pick};
use crate::checker::Guarantees;

pub const LONGEST_LEASE: Duration = Duration::from_millis(600);
pub const LONGEST_INBOX_TARGET: Duration = Duration::from_millis(200);
pub const TYPES: [&str; 3] = ["", "high", "top"];

/// Settings that an operator may change at any time, since the checker does not depend on them.
pub const TUNABLE: &[(&str, &[&str])] = &[
    ("lease_timeout", &["40ms", "150ms", "600ms"]),
    ("inbox_target", &["20ms", "100ms", "200ms"]),
    ("affinity_idle", &["0s", "50ms", "500ms"]),
    ("max_attempts", &["1", "2", "3", "10"]),
    ("retry_min", &["0s", "5ms", "50ms"]),
    ("retry_max", &["50ms", "200ms"]),
    ("hold_retry", &["off", "100ms"]),
    ("on_overflow", &["move", "move", "defer", "stop", "ban"]),
    ("overflow_after", &["30ms", "300ms"]),
    ("ban_duration", &["20ms", "200ms"]),
    ("low_priority_share", &["0%", "10%", "50%"]),
    ("rate_per_key", &["off", "off", "off", "off", "off", "300"]),
    ("max_pending_per_key", &["4", "20", "default", "default", "default", "default"]),
    ("max_pending", &["12", "60", "default", "default", "default", "default"]),
    ("max_pending_per_tenant", &["6", "default", "default", "default", "default", "default"]),
    ("rate_per_tenant", &["off", "off", "off", "off", "off", "off", "200"]),
    ("rate_per_queue", &["off", "off", "off", "off", "off", "off", "400"]),
    ("concurrency_per_tenant", &["off", "off", "off", "off", "off", "1", "3"]),
    ("concurrency_per_queue", &["off", "off", "off", "off", "off", "off", "2"]),
];

/// The same for a tenant's own settings.
pub const TENANT_TUNABLE: &[(&str, &[&str])] = &[
    ("weight", &["default", "3", "1000"]),
    ("rate", &["default", "off", "200"]),
    ("concurrency", &["default", "off", "1"]),
    ("max_pending", &["default", "5"]),
];

#[derive(Clone, Debug)]
pub struct Plan {
    pub queues: Vec<Queue>,
    pub faulty_time: Duration,
    pub shard: shard::Options,
    pub storage: keylane_storage::Options,
    pub capacity: u64,
    pub payload_bytes: usize,
    pub faults: Vec<Fault>,
    pub random_commands: bool,
    /// Makes the clients' faults this many times rarer.
    pub fault_rarity: u32,
    pub steps_per_check: u8,
    /// A planted fault: the timer client's queue is created without this setting.
    pub ignored_setting: &'static str,
    pub planted_in_transfers: Option<Planted>,
}

#[derive(Clone, Debug)]
pub struct Queue {
    pub name: String,
    pub settings: Vec<(String, String)>,
    pub guarantees: Guarantees,
    /// How long leases outlast their stream. `None` is until they run out.
    pub grace: Option<Duration>,
    pub keeps_state: bool,
    /// The empty key may be among them.
    pub keys: Vec<String>,
}

impl Plan {
    pub fn new(random: &mut Rng) -> Self {
        let faults: Vec<_> = Fault::ALL.into_iter().filter(|_| random.u8(..3) == 0).collect();
        let random_commands = random.u8(..3) == 0;
        let loose_delays = faults.contains(&Fault::SetClock);
        let queues = (0..pick(random, &[1, 1, 2]))
            .map(|n| Queue::new(n, loose_delays, random_commands, random));
        let queues = queues.collect();
        // On a small disk the backlog alone can fill it.
        let small_disk = random.u8(..6) == 0;
        let segment_bytes = if small_disk { 4096 } else { pick(random, &[600, 2000, 8000]) };
        Self {
            queues,
            faulty_time: Duration::from_millis(random.u64(300..2000)),
            shard: shard::Options {
                seed: random.u64(..),
                cache_bytes: pick(random, &[0, 1000, 1 << 20]),
                ack_gap: Duration::from_millis(pick(random, &[0, 5, 50])),
                ..Default::default()
            },
            storage: keylane_storage::Options {
                segment_bytes,
                tail_bytes: pick(random, &[0, 2000, 1 << 20]),
                salt: random.u32(..),
            },
            capacity: if small_disk { 32 * segment_bytes } else { 1 << 30 },
            payload_bytes: if small_disk { 1500 } else { pick(random, &[1, 60, 300]) },
            faults,
            random_commands,
            fault_rarity: pick(random, &[1, 1, 5]),
            steps_per_check: if random.u8(..16) == 0 { 1 } else { 16 },
            ignored_setting: "",
            planted_in_transfers: None,
        }
    }

    pub fn actors(&self, random: &mut Rng) -> Vec<Box<dyn Actor>> {
        let mut actors: Vec<Box<dyn Actor>> = vec![Box::new(Faults::default())];
        if random.u8(..3) == 0 {
            actors.push(Box::new(TimerClient::new(self, random)));
        }
        if random.u8(..3) == 0 {
            actors.push(Box::new(Pipeline::new(self, random)));
        }
        for queue in &self.queues {
            for _ in 0..random.usize(1..=3) {
                actors.push(Box::new(Producer::new(actors.len(), queue.clone(), random)));
            }
            actors.push(Box::new(Producer::probe(actors.len(), queue.clone())));
            let resuming = pick(random, &[0, 2, 2, 3]);
            for number in 0..resuming {
                actors.push(Box::new(ResumingWorker::new(number, &queue.name, random)));
            }
            for number in 0..pick(random, &[0, 0, 1, 2]) {
                actors.push(Box::new(BasicWorker::new(number, &queue.name, random)));
            }
            for _ in 0..pick(random, &[0, 0, 0, 1, 2]) {
                actors.push(Box::new(Consumer::new(&queue.name, random)));
            }
            for number in resuming..random.usize(1..=4) {
                actors.push(Box::new(Worker::new(number, queue.clone(), random)));
            }
        }
        actors
    }
}

impl Queue {
    fn new(number: u8, loose_delays: bool, meddled_with: bool, random: &mut Rng) -> Self {
        let mut settings: Vec<_> =
            TUNABLE.iter().map(|(name, values)| (*name, pick(random, values))).collect();
        let mut choose = |name, values: &[&'static str]| {
            settings.push((name, pick(random, values)));
            settings.last().expect("just added").1
        };
        let max_events_per_lease =
            choose("max_events_per_lease", &["1", "2", "8", "1024", "1024"]).parse().ok();
        let handler_timeout =
            humantime::parse_duration(choose("handler_timeout", &["off", "250ms", "15m"])).ok();
        let by_priority = choose("order", &["fifo", "fifo", "priority"]) == "priority";
        let grace = humantime::parse_duration(choose("handover_grace", &["100ms", "400ms"])).ok();
        let grace =
            match choose("handover", &["default", "default", "on-disconnect", "after-lease"]) {
                "on-disconnect" => Some(Duration::ZERO),
                "after-lease" => None,
                _ => grace,
            };
        let skips = choose("on_exhausted", &["hold", "hold", "skip"]) == "skip";
        let at_most_once =
            choose("on_loss", &["retry", "retry", "retry", "retry", "drop"]) == "drop";
        let expires = choose("event_ttl", &["off", "off", "off", "off", "500ms"]) != "off";
        let expires =
            expires | (choose("retention", &["off", "off", "off", "off", "off", "900ms"]) != "off");
        choose("priority.high", &["0", "4"]);
        choose("priority.top", &["9"]);
        choose("dedup_window", &["1d"]);
        let may_dead_letter = skips || at_most_once || expires || meddled_with;
        let has_tenants = random.bool();
        let keyless = random.u8(..4) == 0;
        let keys = (0..pick(random, &[1, 2, 5, 20])).map(|key| match key % 5 {
            // The plain key `k0` is in the same tenant as `{k0}1`.
            1 | 2 if has_tenants => format!("{{k0}}{key}"),
            3 if has_tenants => format!("{{t{}}}{key}", key / 10),
            _ => format!("k{key}"),
        });
        Self {
            name: format!("q{number}"),
            settings: settings
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            guarantees: Guarantees {
                max_events_per_lease,
                handler_timeout,
                by_priority,
                may_dead_letter,
                at_most_once,
                loose_delays,
                may_overlap: grace == Some(Duration::ZERO),
            },
            grace,
            keeps_state: random.bool(),
            keys: keys.chain(keyless.then(String::new)).collect(),
        }
    }
}
