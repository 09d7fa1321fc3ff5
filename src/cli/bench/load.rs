//! Generates a benchmark's events, and sends them on schedule.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::BytesMut;
use keylane::{Event, Producer};
use keylane_core::limits::MIB;
use tokio::{runtime::Handle, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use super::{
    Args,
    checker::{STAMP_BYTES, Stamp},
};

/// With `--rate`, the sender sleeps at least this long, and then sends every event that is due.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);

pub struct Load {
    events: u32,
    rate: Option<u32>,
    /// How many events are made at a time.
    step: u32,
    one_by_one: bool,
    keys: Keys,
    /// What follows the stamp in every payload.
    filler: Vec<u8>,
    /// How many events each key has been sent.
    per_key: Vec<u32>,
    /// Seeded, so that runs can be compared.
    random: fastrand::Rng,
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

impl Load {
    pub fn new(args: &Args) -> Self {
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
        let mut random = fastrand::Rng::with_seed(1);
        Self {
            events: args.events(),
            rate: args.rate,
            step: args.batch.min(MIB as u32 / args.size),
            one_by_one: args.one_by_one,
            keys,
            filler: (STAMP_BYTES..args.size as usize).map(|_| random.u8(..)).collect(),
            per_key: vec![0; args.keys() as usize],
            random,
        }
    }

    /// Sends every event, and waits for the confirmations. It runs on its own thread, because
    /// Tokio's timers are too coarse for the schedule and would add to every latency.
    pub async fn send(self, producer: Producer, epoch: Instant) -> Result<Sent> {
        let (runtime, dropped) = (Handle::current(), CancellationToken::new());
        let _guard = dropped.clone().drop_guard();
        spawn_blocking(move || runtime.block_on(self.run(producer, epoch, dropped))).await?
    }

    async fn run(
        mut self,
        producer: Producer,
        epoch: Instant,
        dropped: CancellationToken,
    ) -> Result<Sent> {
        let started = epoch.elapsed();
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
            let one_by_one = self.one_by_one;
            let events = (next..end).map(|index| self.event(index, started, &mut payloads));
            if one_by_one {
                for event in events {
                    producer.send(event).await?;
                }
            } else {
                producer.send_batch(events).await?;
            }
            next = end;
        }
        producer.close().await?;
        Ok(Sent { per_key: self.per_key, started, confirmed: epoch.elapsed() })
    }

    /// When an event is due, measured from the first. Latency counts from this time and not from
    /// the actual send, so that a stall counts against every event that it delays.
    fn due(&self, index: u32) -> Duration {
        self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(index.into()) / rate)
    }

    fn event(&mut self, index: u32, started: Duration, payloads: &mut BytesMut) -> Event {
        let key = match &self.keys {
            Keys::Unique => index,
            Keys::Uniform => self.random.u32(..self.per_key.len() as u32),
            Keys::Zipf(sums) => {
                let pick = self.random.f64() * sums[sums.len() - 1];
                sums.partition_point(|&sum| sum < pick) as u32
            }
        };
        let sequence = self.per_key[key as usize];
        self.per_key[key as usize] += 1;
        Stamp { key, sequence, scheduled: (started + self.due(index)).as_nanos() as u64 }
            .write(payloads);
        payloads.extend_from_slice(&self.filler);
        Event::new(key.to_string(), payloads.split().freeze())
    }
}
