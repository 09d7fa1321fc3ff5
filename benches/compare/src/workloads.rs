//! The workloads. Each runs in its own queue, and fails if the checker finds a violation.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::load::{BATCH_EVENTS, Fault, Keys, Load};
use crate::recorder::{Handler, Recorder};
use crate::systems::{Queue, Server};

pub const LARGE_PAYLOAD: usize = 16 << 10;
pub const PAYLOAD: usize = 128;
pub const KEYS: u32 = 10_000;
/// A Keylane queue remembers this many by default.
const DEDUP_IDS: u32 = 10_000_000;
/// The start of a steady run, in which connections open, is left out.
const STEADY_WARM_UP: Duration = Duration::from_millis(500);
const SKEWED_HANDLERS: usize = 8;
const KILLED_KEYS: u32 = 16;
/// Time for consumers to connect.
const CONNECT_DELAY: Duration = Duration::from_millis(200);
/// A step that takes this long, besides the time that it should take, has lost an event.
const LOST_AFTER: Duration = Duration::from_secs(20);

/// The loads that are sent as fast as possible, to measure throughput.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ThroughputLoad {
    ManyKeys,
    OneKey,
    NewKeys,
    Large,
    /// As `ManyKeys`, with three headers and a dedup id on each event.
    Headers,
    /// As `ManyKeys`, on a cluster.
    ThreeNodes,
}

pub struct Bench<'a> {
    pub server: &'a Server,
    /// About how long one workload should take.
    pub span: Duration,
    pub fault: Option<Fault>,
}

/// A workload that is under way.
pub struct Run<'a> {
    server: &'a Server,
    pub queue: Queue,
    pub recorder: Arc<Recorder>,
    tasks: JoinSet<Result<()>>,
    timeout: Duration,
}

impl Bench<'_> {
    /// Events a second, from the first push to the last confirmed ack.
    pub async fn flat(&self, shape: ThroughputLoad, events: u32, consumers: usize) -> Result<f64> {
        let has_metadata = shape == ThroughputLoad::Headers;
        let events = if has_metadata { events.min(DEDUP_IDS) } else { events };
        let (keys, size) = match shape {
            ThroughputLoad::OneKey => (Keys::InTurn(1), PAYLOAD),
            ThroughputLoad::NewKeys => (Keys::InTurn(events), PAYLOAD),
            ThroughputLoad::Large => (Keys::Uniform(KEYS), LARGE_PAYLOAD),
            _ => (Keys::Uniform(KEYS), PAYLOAD),
        };
        let load = Load { events, keys, size: size..=size, rate: None, fault: self.fault };
        let queue = Queue { has_metadata, ..Queue::new(Handler::Instant, consumers) };
        let mut run = self.start(queue, &load).await?;
        let (started, ended) = run.until_acked().await?;
        run.close(&load.per_key()).await?;
        Ok(f64::from(events) / (ended - started).as_secs_f64())
    }

    /// A first estimate of `flat`. Starting from the rate `guess`, it uses ever larger runs, until
    /// one takes a quarter of the span.
    pub async fn try_out(
        &self,
        shape: ThroughputLoad,
        consumers: usize,
        guess: f64,
    ) -> Result<f64> {
        let (span, mut rate) = (self.span.as_secs_f64(), guess);
        loop {
            let events = (rate * span / 2.0).max(2.0 * BATCH_EVENTS as f64);
            rate = self.flat(shape, events as u32, consumers).await?;
            if events / rate >= span / 4.0 {
                return Ok(rate);
            }
        }
    }

    /// Gives a just-in-time compiler many small requests, and then large ones.
    pub async fn warm_up(&self) -> Result<()> {
        Bench { span: 3 * self.span, fault: None, ..*self }.steady(20_000).await?;
        Bench { fault: None, ..*self }.try_out(ThroughputLoad::ManyKeys, 1, 0.0).await.map(drop)
    }

    /// Passes events through a queue with this many shards, and leaves the queue empty.
    pub async fn use_shards(&self, shards: usize) -> Result<()> {
        let (keys, size) = (Keys::InTurn(1000), PAYLOAD..=PAYLOAD);
        let load = Load { events: 2000, keys, size, rate: None, fault: self.fault };
        let mut run =
            self.start(Queue { shards, ..Queue::new(Handler::Instant, 1) }, &load).await?;
        run.until_acked().await?;
        run.stop(&load.per_key()).await
    }

    /// From each event's scheduled time to the start of its handler, sorted.
    pub async fn steady(&self, rate: u32) -> Result<Vec<Duration>> {
        let events = ((STEADY_WARM_UP + self.span * 3 / 2) * rate).as_secs() as u32;
        let (keys, rate) = (Keys::Uniform(KEYS), Some(rate));
        let load = Load { events, keys, size: 50..=200, rate, fault: self.fault };
        let mut run = self.start(Queue::new(Handler::Timed, 1), &load).await?;
        run.until_acked().await?;
        let times = run.recorder.times();
        run.close(&load.per_key()).await?;
        let counted = times.into_iter().filter(|(stamp, _)| stamp.due >= STEADY_WARM_UP);
        let mut latencies: Vec<_> = counted.map(|(_, late)| late).collect();
        latencies.sort_unstable();
        Ok(latencies)
    }

    /// The ideal schedule's time divided by the measured time. The ideal is the longest lane or the
    /// work spread evenly over the handlers, whichever is longer. Both use the handlers' measured
    /// times.
    pub async fn skewed(&self) -> Result<f64> {
        let events = (self.span.as_secs_f64() * 100.0) as u32 * SKEWED_HANDLERS as u32;
        let keys = Keys::Skewed(1000);
        let load = Load { events, keys, size: PAYLOAD..=PAYLOAD, rate: None, fault: self.fault };
        let mut run = self.start(Queue::new(Handler::Slow, SKEWED_HANDLERS), &load).await?;
        let recorder = run.recorder.clone();
        let ended = *run.until(recorder.all_handled.wait()).await?;
        run.close(&load.per_key()).await?;
        let mut lanes = HashMap::<u32, Duration>::new();
        for (stamp, took) in recorder.times() {
            *lanes.entry(stamp.key).or_default() += took;
        }
        let spread = lanes.values().sum::<Duration>() / SKEWED_HANDLERS as u32;
        let ideal = lanes.into_values().fold(spread, Duration::max);
        Ok(ideal.div_duration_f64(ended - recorder.start()))
    }

    /// From `kill -9` of a worker that holds every key until another has handled all their events.
    pub async fn killed(&self) -> Result<Duration> {
        let keys = Keys::InTurn(KILLED_KEYS);
        let load = Load {
            events: 4 * KILLED_KEYS,
            keys,
            size: PAYLOAD..=PAYLOAD,
            rate: None,
            fault: self.fault,
        };
        let mut run =
            self.open(Queue::new(Handler::Stuck, 1), KILLED_KEYS, load.deliveries()).await?;
        self.server.system.produce(&run.queue, load.stream(run.recorder.clone())).await?;

        let mut victim = tokio::process::Command::new(std::env::current_exe()?)
            .args(["--victim", self.server.kind.name(), &self.server.port.to_string()])
            .arg(&run.queue.name)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(victim.stdout.take().context("a pipe")?).lines();
        run.until(lines.next_line()).await??.context("the worker that was to be killed ended")?;
        run.consume().await?;
        let recorder = run.recorder.clone();
        ensure!(recorder.handled() == 0, "a second worker got keys that the first still held");

        let killed = Instant::now();
        victim.start_kill()?;
        let ended = *run.until(recorder.all_handled.wait()).await?;
        victim.wait().await?;
        run.close(&load.per_key()).await?;
        Ok(ended - killed)
    }

    /// Creates the queue for a run over `keys` keys, which ends after `deliveries` events.
    pub async fn open(&self, queue: Queue, keys: u32, deliveries: u64) -> Result<Run<'_>> {
        self.server.system.create(&queue).await.context("cannot create a queue")?;
        // Only the victim, which is another process, gets stuck.
        let handler =
            if queue.handler == Handler::Stuck { Handler::Instant } else { queue.handler };
        let recorder = Arc::new(Recorder::new(handler, keys, deliveries));
        let timeout = LOST_AFTER + 5 * self.span;
        Ok(Run { server: self.server, queue, recorder, tasks: JoinSet::new(), timeout })
    }

    /// Creates the queue, and starts its consumers and then one producer.
    async fn start(&self, queue: Queue, load: &Load) -> Result<Run<'_>> {
        let queue = Queue { batch: load.batch_events(), ..queue };
        let mut run = self.open(queue.clone(), load.key_count(), load.deliveries()).await?;
        run.consume().await?;
        let (system, stream) = (self.server.system.clone(), load.stream(run.recorder.clone()));
        run.tasks.spawn(async move {
            system.produce(&queue, stream).await.context("the producer failed")
        });
        Ok(run)
    }
}

impl Run<'_> {
    pub async fn consume(&mut self) -> Result<()> {
        for number in 0..self.queue.consumers {
            let (system, queue) = (self.server.system.clone(), self.queue.clone());
            let recorder = self.recorder.clone();
            self.tasks.spawn(async move {
                system.consume(&queue, number, recorder).await.context("a consumer failed")?;
                bail!("a consumer ended")
            });
        }
        let (server, queue) = (self.server, self.queue.clone());
        let connected = self.until(server.system.await_consumers(&queue)).await.flatten();
        connected.context("the consumers did not connect")?;
        sleep(CONNECT_DELAY).await;
        Ok(())
    }

    /// Gives up if a producer or consumer fails first.
    pub async fn until<T>(&mut self, goal: impl Future<Output = T>) -> Result<T> {
        let mut goal = std::pin::pin!(timeout(self.timeout, goal));
        loop {
            tokio::select! {
                Some(ended) = self.tasks.join_next() => ended??,
                reached = &mut goal => match reached {
                    Ok(value) => return Ok(value),
                    Err(_) => {
                        self.recorder.checker.so_far().context("the check failed")?;
                        let (handled, acks) = (self.recorder.handled(), self.recorder.acks());
                        bail!("after {:?}, only {handled} events were handled and {acks} acked", self.timeout);
                    }
                },
            }
        }
    }

    /// The times of the first push and of the last confirmed ack.
    async fn until_acked(&mut self) -> Result<(Instant, Instant)> {
        let recorder = self.recorder.clone();
        let ended = *self.until(recorder.all_acked.wait()).await?;
        Ok((recorder.start(), ended))
    }

    /// Ends the clients, and checks the deliveries against how many events each key was `sent`.
    async fn stop(&mut self, sent: &[u32]) -> Result<()> {
        self.tasks.shutdown().await;
        self.recorder.checker.verdict(sent).context("the check failed")
    }

    /// Stops, and deletes the queue.
    pub async fn close(mut self, sent: &[u32]) -> Result<()> {
        self.stop(sent).await?;
        self.server.system.delete(&self.queue).await.context("cannot delete a queue")
    }
}

/// The process that `killed` kills.
pub async fn victim(system: Arc<dyn crate::systems::System>, name: String) -> Result<()> {
    let queue = Queue { name, ..Queue::new(Handler::Stuck, 1) };
    system.consume(&queue, 0, Arc::new(Recorder::new(Handler::Stuck, KILLED_KEYS, u64::MAX))).await
}
