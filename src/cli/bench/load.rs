//! Generates a benchmark's events, and sends them on schedule.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::BytesMut;
use keylane::{Client, Event, Producer};
use keylane_core::limits::MIB;
use tokio::{runtime::Handle, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    Args,
    checker::{STAMP_BYTES, Stamp},
    metadata::Metadata,
};

/// With `--rate`, the sender sleeps at least this long, and then sends every event that is due.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);

/// One producer's share of the events.
struct Load {
    /// The producer has the keys that leave this remainder when divided by `producers`.
    index: u32,
    producers: u32,
    events: u32,
    rate: Option<u32>,
    /// How many events are made at a time.
    step: u32,
    method: Method,
    metadata: Metadata,
    keys: Keys,
    /// What follows the stamp in every payload.
    filler: Vec<u8>,
    /// How many events each of its keys has been sent.
    per_key: Vec<u32>,
    /// Seeded, so that runs can be compared.
    random: fastrand::Rng,
}

#[derive(Clone, Copy)]
enum Method {
    Batches,
    OneByOne,
    Wait,
}

enum Keys {
    Unique,
    Uniform,
    /// The running sum of the keys' weights.
    Zipf(Vec<f64>),
}

/// What was sent. The times are measured from the benchmark's epoch.
pub struct Sent {
    pub per_key: Vec<u32>,
    pub started: Duration,
    pub confirmed: Duration,
}

/// Sends every event, and waits for the confirmations.
pub async fn send(args: &Args, client: &Client, queue: &str, epoch: Instant) -> Result<Sent> {
    let loads: Vec<_> = (0..args.producers).map(|index| Load::new(args, index)).collect();
    let (mut running, dropped) = (JoinSet::new(), CancellationToken::new());
    let _guard = dropped.clone().drop_guard();
    let started = epoch.elapsed();
    for load in loads {
        let producer = client.producer(queue).batch_events(args.batch as usize).build();
        let run = load.run(producer, epoch, started, dropped.clone());
        if args.producers == 1 {
            // On its own thread, because Tokio's timers are too coarse for the schedule and would
            // add to every latency.
            let runtime = Handle::current();
            running.spawn_blocking(move || runtime.block_on(run));
        } else {
            running.spawn(run);
        }
    }
    let mut finished = Vec::new();
    while let Some(load) = running.join_next().await {
        finished.push(load??);
    }
    let confirmed = epoch.elapsed();
    finished.sort_by_key(|load| load.index);
    let count = |key: usize| finished[key % finished.len()].per_key[key / finished.len()];
    Ok(Sent { per_key: (0..args.keys() as usize).map(count).collect(), started, confirmed })
}

impl Load {
    fn new(args: &Args, index: u32) -> Self {
        let share = |total: u32| total.saturating_sub(index).div_ceil(args.producers);
        let keys = match args.zipf {
            Some(exponent) => {
                let add = |sum: &mut f64, rank| {
                    *sum += f64::from(rank).powf(-exponent);
                    Some(*sum)
                };
                Keys::Zipf((1..=args.keys()).scan(0.0, add).collect())
            }
            None if args.unique_keys => Keys::Unique,
            None => Keys::Uniform,
        };
        let mut random = fastrand::Rng::with_seed(1 + u64::from(index));
        let step = args.batch.min(MIB as u32 / args.size);
        let (method, step) = match (args.wait, args.one_by_one) {
            (true, _) => (Method::Wait, 1),
            (_, true) => (Method::OneByOne, step),
            _ => (Method::Batches, step),
        };
        Self {
            index,
            producers: args.producers,
            events: share(args.events()),
            rate: args.rate,
            step,
            method,
            metadata: args.metadata(),
            keys,
            filler: (STAMP_BYTES..args.size as usize).map(|_| random.u8(..)).collect(),
            per_key: vec![0; share(args.keys()) as usize],
            random,
        }
    }

    async fn run(
        mut self,
        producer: Producer,
        epoch: Instant,
        started: Duration,
        dropped: CancellationToken,
    ) -> Result<Self> {
        let mut payloads = BytesMut::new();
        let mut next = 0;
        while next < self.events && !dropped.is_cancelled() {
            let mut end = self.events.min(next.saturating_add(self.step));
            if let Some(rate) = self.rate {
                let elapsed = epoch.elapsed() - started;
                end = end.min((elapsed.as_secs_f64() * f64::from(rate) + 1.0) as u32);
                if end <= next {
                    thread::sleep(self.due(next).saturating_sub(elapsed).max(SHORTEST_SLEEP));
                    continue;
                }
            }
            payloads.reserve((end - next) as usize * (STAMP_BYTES + self.filler.len()));
            let method = self.method;
            let events = (next..end).map(|index| self.event(index, started, &mut payloads));
            match method {
                Method::Batches => drop(producer.send_batch(events).await?),
                Method::OneByOne => {
                    for event in events {
                        producer.send(event).await?;
                    }
                }
                Method::Wait => {
                    for event in events {
                        producer.send(event).await?.await?;
                    }
                }
            }
            next = end;
        }
        producer.close().await?;
        Ok(self)
    }

    /// When an event is due, measured from the first. Latency counts from this time and not from
    /// the actual send, so that a stall counts against every event that it delays.
    fn due(&self, index: u32) -> Duration {
        self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(index.into()) / rate)
    }

    fn event(&mut self, index: u32, started: Duration, payloads: &mut BytesMut) -> Event {
        let own_key = match &self.keys {
            Keys::Unique => index,
            Keys::Uniform => self.random.u32(..self.per_key.len() as u32),
            Keys::Zipf(sums) => {
                let pick = self.random.f64() * sums[sums.len() - 1];
                sums.partition_point(|&sum| sum < pick) as u32
            }
        };
        let sequence = self.per_key[own_key as usize];
        self.per_key[own_key as usize] += 1;
        let key = own_key * self.producers + self.index;
        let scheduled = (started + self.due(index)).as_nanos() as u64;
        let stamp = Stamp { key, sequence, scheduled };
        stamp.write(payloads);
        payloads.extend_from_slice(&self.filler);
        self.metadata.add_to(Event::new(key.to_string(), payloads.split().freeze()), stamp)
    }
}
