//! The workloads. Each runs in its own queue, and fails if the checker finds a violation.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::load::{BATCH_EVENTS, Fault, Keys, Load};
use crate::recorder::{Handler, Recorder};
use crate::systems::{Queue, Server};

pub const LARGE_PAYLOAD: usize = 16 << 10;
const KEYS: u32 = 10_000;
const STEADY_RATE: u32 = 5000;
/// The start of a steady run, in which connections open, is left out.
const STEADY_WARM_UP: Duration = Duration::from_millis(500);
const SKEWED_HANDLERS: usize = 8;
const KILLED_KEYS: u32 = 16;
/// Time for consumers to connect.
const CONNECT_DELAY: Duration = Duration::from_millis(200);
/// A workload that takes this long has lost an event.
const WORKLOAD_TIMEOUT: Duration = Duration::from_secs(120);

/// The loads that are sent as fast as possible, to measure throughput.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ThroughputLoad {
    ManyKeys,
    OneKey,
    NewKeys,
    Large,
}

pub struct Bench<'a> {
    pub server: &'a Server,
    /// About how long one workload should take.
    pub span: Duration,
    pub fault: Option<Fault>,
}

/// A workload that is under way.
struct Run<'a> {
    server: &'a Server,
    queue: Queue,
    load: Load,
    recorder: Arc<Recorder>,
    tasks: JoinSet<Result<()>>,
}

impl Bench<'_> {
    /// Events a second, from the first push to the last confirmed ack.
    pub async fn flat(&self, shape: ThroughputLoad, events: u32, consumers: usize) -> Result<f64> {
        let (keys, size) = match shape {
            ThroughputLoad::ManyKeys => (Keys::Uniform(KEYS), 128),
            ThroughputLoad::OneKey => (Keys::InTurn(1), 128),
            ThroughputLoad::NewKeys => (Keys::InTurn(events), 128),
            ThroughputLoad::Large => (Keys::Uniform(KEYS), LARGE_PAYLOAD),
        };
        let load = Load { events, keys, size: size..=size, rate: None, fault: self.fault };
        let mut run = self.open(load, Handler::Instant, consumers).await?;
        run.consume().await;
        run.produce();
        let recorder = run.recorder.clone();
        let ended = *run.until(recorder.all_acked.wait()).await?;
        run.close().await?;
        Ok(f64::from(events) / (ended - recorder.start()).as_secs_f64())
    }

    /// A first estimate of `flat`. It uses ever larger runs, until one takes a quarter of the span.
    pub async fn try_out(&self, shape: ThroughputLoad, consumers: usize) -> Result<f64> {
        let mut events = 2.0 * BATCH_EVENTS as f64;
        loop {
            let rate = self.flat(shape, events as u32, consumers).await?;
            if events / rate >= self.span.as_secs_f64() / 4.0 {
                return Ok(rate);
            }
            events = rate * self.span.as_secs_f64() / 2.0;
        }
    }

    /// From each event's scheduled time to the start of its handler, sorted.
    pub async fn steady(&self) -> Result<Vec<Duration>> {
        let events = ((STEADY_WARM_UP + self.span * 3 / 2) * STEADY_RATE).as_secs() as u32;
        let (keys, rate) = (Keys::Uniform(KEYS), Some(STEADY_RATE));
        let load = Load { events, keys, size: 50..=200, rate, fault: self.fault };
        let mut run = self.open(load, Handler::Timed, 1).await?;
        run.consume().await;
        run.produce();
        let recorder = run.recorder.clone();
        run.until(recorder.all_acked.wait()).await?;
        run.close().await?;
        let counted = recorder.times().into_iter().filter(|(stamp, _)| stamp.due >= STEADY_WARM_UP);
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
        let load = Load { events, keys, size: 128..=128, rate: None, fault: self.fault };
        let mut run = self.open(load, Handler::Slow, SKEWED_HANDLERS).await?;
        run.consume().await;
        run.produce();
        let recorder = run.recorder.clone();
        let ended = *run.until(recorder.all_handled.wait()).await?;
        run.close().await?;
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
        let load =
            Load { events: 4 * KILLED_KEYS, keys, size: 128..=128, rate: None, fault: self.fault };
        let mut run = self.open(load, Handler::Stuck, 1).await?;
        self.server.system.produce(&run.queue, run.load.stream(run.recorder.clone())).await?;

        let mut victim = tokio::process::Command::new(std::env::current_exe()?)
            .args(["--victim", self.server.kind.name(), &self.server.port.to_string()])
            .arg(&run.queue.name)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(victim.stdout.take().context("a pipe")?).lines();
        run.until(lines.next_line()).await??.context("the worker that was to be killed ended")?;
        run.consume().await;
        let recorder = run.recorder.clone();
        ensure!(recorder.handled() == 0, "a second worker got keys that the first still held");

        let killed = Instant::now();
        victim.start_kill()?;
        let ended = *run.until(recorder.all_handled.wait()).await?;
        victim.wait().await?;
        run.close().await?;
        Ok(ended - killed)
    }

    async fn open(&self, load: Load, handler: Handler, consumers: usize) -> Result<Run<'_>> {
        static QUEUES: AtomicU32 = AtomicU32::new(0);
        let name = format!("q{}", QUEUES.fetch_add(1, Relaxed));
        let queue = Queue { name, consumers, handler, batch: load.batch_events() };
        self.server.system.create(&queue).await?;
        // Only the victim, which is another process, gets stuck.
        let handler = if handler == Handler::Stuck { Handler::Instant } else { handler };
        let recorder = Arc::new(Recorder::new(handler, load.key_count(), load.deliveries()));
        Ok(Run { server: self.server, queue, load, recorder, tasks: JoinSet::new() })
    }
}

impl Run<'_> {
    async fn consume(&mut self) {
        for number in 0..self.queue.consumers {
            let (system, queue) = (self.server.system.clone(), self.queue.clone());
            let recorder = self.recorder.clone();
            self.tasks.spawn(async move {
                system.consume(&queue, number, recorder).await.context("a consumer failed")?;
                bail!("a consumer ended")
            });
        }
        sleep(CONNECT_DELAY).await;
    }

    fn produce(&mut self) {
        let (system, queue) = (self.server.system.clone(), self.queue.clone());
        let stream = self.load.stream(self.recorder.clone());
        self.tasks.spawn(async move {
            system.produce(&queue, stream).await.context("the producer failed")
        });
    }

    /// Gives up if a producer or consumer fails first.
    async fn until<T>(&mut self, goal: impl Future<Output = T>) -> Result<T> {
        let mut goal = std::pin::pin!(timeout(WORKLOAD_TIMEOUT, goal));
        loop {
            tokio::select! {
                Some(ended) = self.tasks.join_next() => ended??,
                reached = &mut goal => match reached {
                    Ok(value) => return Ok(value),
                    Err(_) => {
                        self.check()?;
                        bail!("the acks were not confirmed within {WORKLOAD_TIMEOUT:?}");
                    }
                },
            }
        }
    }

    fn check(&self) -> Result<()> {
        self.recorder.checker.verdict(&self.load.per_key()).context("the check failed")
    }

    async fn close(mut self) -> Result<()> {
        self.tasks.shutdown().await;
        self.check()?;
        self.server.system.delete(&self.queue).await
    }
}

/// The process that `killed` kills.
pub async fn victim(system: Arc<dyn crate::systems::System>, name: String) -> Result<()> {
    let queue = Queue { name, consumers: 1, handler: Handler::Stuck, batch: BATCH_EVENTS };
    system.consume(&queue, 0, Arc::new(Recorder::new(Handler::Stuck, KILLED_KEYS, u64::MAX))).await
}
