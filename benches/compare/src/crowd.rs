//! The workload of many connections that each push one event and wait for its confirmation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::event::{Event, STAMP_BYTES, Stamp};
use crate::load::Fault;
use crate::recorder::{Handler, Recorder};
use crate::systems::{Pusher, Queue};
use crate::workloads::{Bench, KEYS, PAYLOAD, Run};

pub const CONNECTIONS: u32 = 1000;
/// More would overflow some servers' queues of connections to accept.
const CONNECTING_AT_ONCE: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Crowd {
    /// One shard and 100 workers.
    Plain,
    EightShards,
    /// 2,000 workers.
    ManyWorkers,
}

/// A connection with keys of its own, because events from different connections have no order.
struct Producer {
    pusher: Box<dyn Pusher>,
    first_key: u32,
    /// How many events each of its keys has had.
    sent: [u32; (KEYS / CONNECTIONS) as usize],
    random: fastrand::Rng,
    fault: Option<Fault>,
}

impl Bench<'_> {
    /// Events a second from the first push to the last confirmed ack, and the server's processor
    /// time for each event in microseconds.
    pub async fn crowd(&self, crowd: Crowd) -> Result<[f64; 2]> {
        let (consumers, shards) = match crowd {
            Crowd::Plain => (100, 1),
            Crowd::EightShards => (100, 8),
            Crowd::ManyWorkers => (2000, 1),
        };
        let queue = Queue { shards, is_crowded: true, ..Queue::new(Handler::Instant, consumers) };
        let mut run = self.open(queue, KEYS, u64::MAX).await?;
        run.consume().await?;
        let queue = run.queue.clone();
        let connect = async |number| {
            let pusher = self.server.system.pusher(&queue).await?;
            anyhow::Ok(Producer::new(pusher, number, self.fault.filter(|_| number == 0)))
        };
        let producers = stream::iter(0..CONNECTIONS).map(connect).buffered(CONNECTING_AT_ONCE);
        let mut producers: Vec<_> = run
            .until(producers.try_collect())
            .await
            .flatten()
            .context("the producers did not connect")?;

        // Streams open and caches fill at the first events, so those are not timed.
        let warm_up = if self.server.kind.needs_warm_up() { self.span } else { self.span / 4 };
        let untimed = push_for(&mut run, &mut producers, warm_up).await?;
        let (clock, began) = (self.server.processes[0].cpu_clock(), Instant::now());
        let events =
            (push_for(&mut run, &mut producers, self.span * 3 / 2).await? - untimed) as f64;
        let (took, busy) = (began.elapsed(), clock.elapsed());

        producers.sort_by_key(|producer| producer.first_key);
        let sent: Vec<_> = producers.into_iter().flat_map(|producer| producer.sent).collect();
        run.close(&sent).await?;
        Ok([events / took.as_secs_f64(), busy.as_secs_f64() * 1e6 / events])
    }
}

/// Returns when every event is acked, with the number of events since the run began.
async fn push_for(run: &mut Run<'_>, producers: &mut Vec<Producer>, span: Duration) -> Result<u64> {
    let end = Instant::now() + span;
    let tasks: JoinSet<_> = producers.drain(..).map(|it| it.push_until(end)).collect();
    let ended: Result<_> = run.until(tasks.join_all()).await?.into_iter().collect();
    *producers = ended.context("a producer failed")?;
    let sent = producers.iter().flat_map(|producer| producer.sent).map(u64::from).sum();
    run.until(acked(run.recorder.clone(), sent)).await?;
    Ok(sent)
}

async fn acked(recorder: Arc<Recorder>, events: u64) {
    while recorder.acks() < events {
        sleep(Duration::from_millis(2)).await;
    }
}

impl Producer {
    fn new(pusher: Box<dyn Pusher>, number: u32, fault: Option<Fault>) -> Self {
        let (first_key, random) =
            (number * (KEYS / CONNECTIONS), fastrand::Rng::with_seed(number.into()));
        Self { pusher, first_key, sent: Default::default(), random, fault }
    }

    /// Goes on until each key has had an event, because a first event to a partition costs more.
    async fn push_until(mut self, end: Instant) -> Result<Self> {
        loop {
            let unused = self.sent.iter().position(|sent| *sent == 0);
            let place = unused.unwrap_or_else(|| self.random.usize(..self.sent.len()));
            // Which of the key's next events are pushed, and how many should have been.
            let (pushed, count): (&[u32], _) = match self.fault.take() {
                None => (&[0], 1),
                Some(Fault::Reorder) => (&[1, 0], 2),
                Some(Fault::Lose) => (&[1], 2),
                Some(Fault::Repeat) => (&[0, 0], 1),
            };
            for ahead in pushed {
                let event = self.event(self.first_key + place as u32, self.sent[place] + ahead);
                self.pusher.push(event).await?;
            }
            self.sent[place] += count;
            if unused.is_none() && Instant::now() >= end {
                return Ok(self);
            }
        }
    }

    fn event(&mut self, key: u32, sequence: u32) -> Event {
        let mut payload = vec![0; PAYLOAD];
        Stamp { key, sequence, due: Duration::ZERO }.write(&mut &mut payload[..]);
        self.random.fill(&mut payload[STAMP_BYTES..]);
        Event { key, payload: payload.into() }
    }
}
