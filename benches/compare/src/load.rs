//! The events that a workload sends, and when. They are seeded, so every system gets the same.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::event::{Event, FAILING_KEY, STAMP_BYTES, Stamp};
use crate::recorder::Recorder;

pub const BATCH_EVENTS: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;
/// With a failing key, it has the first event and every such one after it.
const FAILING_EVERY: u32 = 200;

/// Batches, in the order in which they must be stored.
pub type BatchStream = BoxStream<'static, Vec<Event>>;

#[derive(Clone)]
pub struct Load {
    pub events: u32,
    pub keys: Keys,
    pub size: RangeInclusive<usize>,
    /// Events a second. Without it, they are sent as fast as they are taken.
    pub rate: Option<u32>,
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy)]
pub enum Keys {
    Uniform(u32),
    InTurn(u32),
    /// The nth key is picked in proportion to 1/n, and there is a failing key besides.
    Skewed(u32),
}

/// Damage to the first batch, to show that the checker notices.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Fault {
    Reorder,
    Lose,
    Repeat,
}

impl Load {
    pub fn key_count(&self) -> u32 {
        let (Keys::Uniform(keys) | Keys::InTurn(keys) | Keys::Skewed(keys)) = self.keys;
        keys
    }

    /// How many events each key has, the failing key aside.
    pub fn per_key(&self) -> Vec<u32> {
        let mut counts = vec![0; self.key_count() as usize];
        self.keys().filter(|key| *key != FAILING_KEY).for_each(|key| counts[key as usize] += 1);
        counts
    }

    /// How many events a system has to deliver and see acked.
    pub fn deliveries(&self) -> u64 {
        let sound = self.keys().filter(|key| *key != FAILING_KEY).count() as u64;
        match self.fault {
            Some(Fault::Lose) => sound - 1,
            Some(Fault::Repeat) => sound + 1,
            Some(Fault::Reorder) | None => sound,
        }
    }

    pub fn batch_events(&self) -> usize {
        BATCH_EVENTS.min(BATCH_BYTES / self.size.end())
    }

    /// The recorder's clock starts when the first batch is requested, so connecting is not timed.
    pub fn stream(&self, recorder: Arc<Recorder>) -> BatchStream {
        let (load, mut fault) = (self.clone(), self.fault);
        let batches = stream::once(async move {
            let (mut events, most) = (load.events(), load.batch_events());
            let started = recorder.start();
            if load.rate.is_none() {
                let batch = move || {
                    let mut batch = Vec::with_capacity(most);
                    batch.extend(events.by_ref().take(most));
                    (!batch.is_empty()).then_some(batch)
                };
                return stream::iter(std::iter::from_fn(batch)).boxed();
            }
            // A thread keeps the schedule: a runtime's timers would add up to 1 ms to each latency.
            let (sender, due) = mpsc::unbounded_channel();
            thread::spawn(move || {
                (0..).zip(events).try_for_each(|(index, event)| {
                    thread::sleep(load.due(index).saturating_sub(started.elapsed()));
                    sender.send(event).ok()
                })
            });
            UnboundedReceiverStream::new(due).ready_chunks(most).boxed()
        });
        let damage = move |mut batch: Vec<Event>| {
            match fault.take_if(|_| batch.len() > 1) {
                Some(Fault::Reorder) => batch.reverse(),
                Some(Fault::Lose) => drop(batch.pop()),
                Some(Fault::Repeat) => {
                    batch.push(Event { payload: batch[1].payload.clone(), ..batch[1] })
                }
                None => {}
            }
            batch
        };
        batches.flatten().map(damage).boxed()
    }

    fn due(&self, index: u32) -> Duration {
        self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(index.into()) / rate)
    }

    fn keys(&self) -> impl Iterator<Item = u32> + use<> {
        let (keys, mut random) = (self.keys, fastrand::Rng::with_seed(1));
        let ranks = if let Keys::Skewed(keys) = keys { keys } else { 0 };
        let add = |sum: &mut f64, rank| {
            *sum += 1.0 / f64::from(rank);
            Some(*sum)
        };
        let sums: Vec<f64> = (1..=ranks).scan(0.0, add).collect();
        (0..self.events).map(move |index| match keys {
            Keys::Uniform(keys) => random.u32(..keys),
            Keys::InTurn(keys) => index % keys,
            Keys::Skewed(_) if index % FAILING_EVERY == 0 => FAILING_KEY,
            Keys::Skewed(_) => {
                let pick = random.f64() * sums[sums.len() - 1];
                sums.partition_point(|sum| *sum < pick) as u32
            }
        })
    }

    fn events(&self) -> impl Iterator<Item = Event> + use<> {
        let (load, mut random) = (self.clone(), fastrand::Rng::with_seed(2));
        // Random, so that nobody gains by compressing it.
        let filler: Vec<_> = (0..*self.size.end()).map(|_| random.u8(..)).collect();
        let (mut sequences, mut buffer) = (vec![0; self.key_count() as usize], BytesMut::new());
        (0..).zip(self.keys()).map(move |(index, key)| {
            let next = sequences.get_mut(key as usize);
            let sequence = next.map_or(0, |next| std::mem::replace(next, *next + 1));
            let size = random.usize(load.size.clone());
            if buffer.capacity() < size {
                buffer.reserve(load.batch_events() * load.size.end());
            }
            Stamp { key, sequence, due: load.due(index) }.write(&mut buffer);
            buffer.extend_from_slice(&filler[STAMP_BYTES..size]);
            Event { key, payload: buffer.split().freeze() }
        })
    }
}
