//! What a second step and a fan-out cost, compared with a single queue.
//!
//! The time runs from the first push until the last queue has acked every event. `KEYLANE_EVENTS` sets
//! their number.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::{BufMut, BytesMut};
use keylane::{Delivery, Event, Failure};

use crate::site::{Crew, Site, median, processor_time};

const KEYS: usize = 10_000;
const PAYLOAD_BYTES: usize = 128;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
enum Shape {
    Single,
    TwoSteps,
    FanOut,
}

/// Each case has a server of its own, and runs five times, in turns.
pub async fn pipelines() {
    let events = std::env::var("KEYLANE_EVENTS").map_or(2_000_000, |it| it.parse().unwrap());
    let cases = [
        ("a single queue", Shape::Single, "1"),
        ("two steps by emit", Shape::TwoSteps, "1"),
        ("a single queue, 4 shards", Shape::Single, "4"),
        ("two steps by emit, 4 shards", Shape::TwoSteps, "4"),
        ("a fan-out to three queues", Shape::FanOut, "1"),
    ];
    let mut runs = vec![(Vec::new(), Vec::new()); cases.len()];
    for _ in 0..ROUNDS {
        for ((_, shape, shards), (rates, costs)) in cases.iter().zip(&mut runs) {
            let (time, server_time) = measure(*shape, shards, events).await;
            rates.push(events as f64 / time.as_secs_f64());
            costs.push(server_time.as_secs_f64() * 1e6 / events as f64);
        }
    }
    let single = median(runs[0].0.clone());
    for ((name, ..), (rates, costs)) in cases.iter().zip(runs) {
        let (rate, cost) = (median(rates), median(costs));
        let ratio = rate / single;
        println!("  {name}: {rate:.0} events/s ({ratio:.2}), {cost:.2} µs of the server each");
    }
}

/// Returns how long the events take to pass through, and how much of the server's processor time.
async fn measure(shape: Shape, shards: &str, events: u64) -> (Duration, Duration) {
    let (site, mut crew) = (Site::start().await, Crew::default());
    let last_queues: &[&str] = match shape {
        Shape::Single => &["first"],
        Shape::TwoSteps => &["second"],
        Shape::FanOut => &["a", "b", "c"],
    };
    let mut checkers = Vec::new();
    for queue in last_queues {
        site.create(queue, &[("shards", shards)]).await;
        let checker = Arc::new(Checker::new());
        checkers.push(checker.clone());
        site.hire(&mut crew, queue, 16, Duration::ZERO, move |event, _| checker.observe(event));
        site.until(queue, |it| it.workers == 1).await;
    }
    match shape {
        Shape::Single => {}
        Shape::TwoSteps => {
            site.create("first", &[("shards", shards)]).await;
            site.hire(&mut crew, "first", 16, Duration::ZERO, |event, _| {
                Ok(event.emit("second", event.key(), event.payload().clone())?)
            });
            site.until("first", |it| it.workers == 1).await;
        }
        Shape::FanOut => site.create("first", &[("shards", shards), ("fan_out", "a,b,c")]).await,
    }

    let (before, start) = (processor_time(&site.server), Instant::now());
    site.push("first", load(events)).await;
    for queue in last_queues {
        site.until(queue, |it| it.pending == 0 && it.counters.unwrap().acked >= events).await;
    }
    let times = (start.elapsed(), processor_time(&site.server) - before);
    crew.stop().await;
    checkers.iter().for_each(|checker| checker.assert_complete(events));
    times
}

/// Events of random keys. Each payload starts with its number among the events of its key.
fn load(events: u64) -> impl Iterator<Item = Event> {
    let (mut random, mut sent) = (fastrand::Rng::with_seed(1), vec![0; KEYS]);
    let mut payloads = BytesMut::with_capacity(1000 * PAYLOAD_BYTES);
    (0..events).map(move |_| {
        let key = random.usize(..KEYS);
        payloads.reserve(PAYLOAD_BYTES);
        payloads.put_u64_le(sent[key]);
        payloads.put_bytes(b'x', PAYLOAD_BYTES - 8);
        sent[key] += 1;
        Event::new(key.to_string(), payloads.split().freeze())
    })
}

/// Checks that one queue gets each key's events once and in order.
struct Checker {
    seen_by_key: Vec<AtomicU64>,
    misplaced: AtomicU64,
}

impl Checker {
    fn new() -> Self {
        let seen_by_key = (0..KEYS).map(|_| AtomicU64::new(0)).collect();
        Self { seen_by_key, misplaced: AtomicU64::new(0) }
    }

    fn observe(&self, event: &Delivery) -> Result<(), Failure> {
        let expected = self.seen_by_key[event.key().parse::<usize>()?].fetch_add(1, Relaxed);
        if !event.payload().starts_with(&expected.to_le_bytes()) {
            self.misplaced.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn assert_complete(&self, events: u64) {
        assert_eq!(self.misplaced.load(Relaxed), 0, "events were repeated or out of order");
        assert_eq!(self.seen_by_key.iter().map(|seen| seen.load(Relaxed)).sum::<u64>(), events);
    }
}
