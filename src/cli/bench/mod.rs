//! `keylane bench`: pushes, handles and acks events over gRPC, and checks what arrives.
//!
//! The measured time runs from the first push to the last confirmed ack.

mod checker;
mod load;
mod metadata;
mod report;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::value_parser;
use hdrhistogram::Histogram;
use keylane::{Admin, Client, Delivery, Failure, Stop, admin::Queue, server::TestServer};
use keylane_core::limits::{BATCH_EVENTS, HEADERS, PAYLOAD_BYTES};
use tokio::{task::JoinSet, time::sleep};

use self::{
    checker::{Checker, STAMP_BYTES, Stamp, Violation},
    metadata::Metadata,
};
use super::{connection::Connection, exit::Exit, output::Format, serve::raise_file_limit};
use crate::text;

/// The checker and the load take about 30 bytes for each key.
const MAX_KEYS: u32 = 100_000_000;
/// Producers and workers each have a connection, and a server accepts 10,000 by default.
const MAX_CLIENTS: i64 = 4000;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// How many events to send [default: 2,000,000, ten seconds of --rate, or with --wait 200 for
    /// each producer and at least 10,000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    events: Option<u32>,
    /// How many keys to spread them over, at random
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=MAX_KEYS.into()))]
    keys: u32,
    /// The size of a payload
    #[arg(long, value_name = "BYTES", default_value_t = 128, value_parser = value_parser!(u32).range(STAMP_BYTES as i64..=PAYLOAD_BYTES as i64))]
    size: u32,
    /// Put this many headers on each event. The first is a `traceparent`
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=HEADERS as i64))]
    headers: u32,
    /// Give each event a dedup id of its own
    #[arg(long)]
    dedup: bool,
    /// Send this many events a second, and measure latency [default: as many as possible]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Skew the keys: the nth is picked in proportion to 1/n^EXPONENT
    #[arg(long, value_name = "EXPONENT", num_args = 0..=1, default_missing_value = "1", value_parser = parse_exponent)]
    zipf: Option<f64>,
    /// Give every event a key of its own
    #[arg(long, conflicts_with_all = ["keys", "zipf"])]
    unique_keys: bool,
    /// The most events in one push
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = value_parser!(u32).range(1..=BATCH_EVENTS as i64))]
    batch: u32,
    /// Call the producer's `send` for each event, instead of `send_batch`
    #[arg(long)]
    one_by_one: bool,
    /// Send one event at a time, and wait for its confirmation before the next
    #[arg(long, conflicts_with_all = ["batch", "one_by_one"])]
    wait: bool,
    /// How many producers to run, each on its own connection and with its own share of the keys
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS), requires = "wait", conflicts_with_all = ["rate", "zipf"])]
    producers: u32,
    /// How many workers to run, each on its own connection
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    workers: u32,
    /// How many events each worker handles at once
    #[arg(long, value_name = "N", default_value_t = 16)]
    concurrency: usize,
    /// How long the handler sleeps for each event, such as 10ms. Timers add up to 1ms
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    handler_time: Option<Duration>,
    /// A setting of the benchmark's queue
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = text::pair)]
    settings: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

fn parse_exponent(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| (0.0..=10.0).contains(it)).ok_or("give a number from 0 to 10")
}

impl Args {
    pub async fn run(self) -> Result<()> {
        if self.keys() > MAX_KEYS {
            let limit = text::number(MAX_KEYS.into());
            return Err(Exit::Invalid.error(format!("--unique-keys takes at most {limit} events")));
        }
        if self.keys() < self.producers {
            let message =
                "each producer needs a key of its own: use more keys or fewer --producers";
            return Err(Exit::Invalid.error(message));
        }
        raise_file_limit();
        let interrupt = Stop::on_signals()?;
        if self.connection.server.is_some() {
            return self.run_with(self.connection.connect().await?, &interrupt).await;
        }
        let server = TestServer::start().await.context("cannot start a server to measure")?;
        let result = self.run_with(Client::connect(server.address()).await?, &interrupt).await;
        let stopped = server.stop().await;
        result.and(stopped.map_err(Into::into))
    }

    fn events(&self) -> u32 {
        let default = if self.wait { (200 * self.producers).max(10_000) } else { 2_000_000 };
        self.events.or(self.rate.map(|rate| rate.saturating_mul(10))).unwrap_or(default)
    }

    fn metadata(&self) -> Metadata {
        Metadata::new(self.headers as usize, self.dedup)
    }

    fn keys(&self) -> u32 {
        if self.unique_keys { self.events() } else { self.keys }
    }

    /// Runs the benchmark in a new queue, and deletes that queue however the run ends.
    async fn run_with(&self, client: Client, interrupt: &Stop) -> Result<()> {
        let (admin, queue) = (client.admin(), format!("bench-{:012x}", fastrand::u64(..1 << 48)));
        let settings: Vec<_> =
            self.settings.iter().map(|(name, value)| (&**name, &**value)).collect();
        admin.create_queue(&queue, &settings).await?;
        let measured = tokio::select! {
            measured = self.measure(&client, &queue) => measured,
            () = interrupt.draining() => Err(Exit::Interrupted.error("the benchmark was stopped")),
        };
        let deleted = admin.delete_queue(&queue).await;
        measured?;
        deleted.with_context(|| format!("cannot delete the benchmark's queue {queue}"))
    }

    async fn measure(&self, client: &Client, queue: &str) -> Result<()> {
        let (admin, stop) = (client.admin(), Stop::new());
        let observer = Arc::new(Observer {
            checker: Checker::new(self.keys()),
            metadata: self.metadata(),
            epoch: Instant::now(),
            latencies: self.rate.map(|_| Histogram::new(3)).transpose()?.map(Mutex::new),
            handler_time: self.handler_time,
            acked: (0..self.workers).map(|_| AtomicU64::new(0)).collect(),
            last_ack: AtomicU64::new(0),
        });
        let mut workers = JoinSet::new();
        for index in 0..self.workers as usize {
            let (confirmed, handled) = (observer.clone(), observer.clone());
            let worker = (client.worker(queue).name(format!("bench-{index}")))
                .concurrency(self.concurrency)
                .stop_with(stop.clone())
                .on_confirm(move |events| confirmed.confirmed(index, events));
            workers.spawn(worker.run(move |event| handled.handle(&event)));
        }

        let run = async {
            wait_for(&admin, queue, |queue| queue.workers >= self.workers).await?;
            let sent = load::send(self, client, queue, observer.epoch).await?;
            let queue = wait_for(&admin, queue, |queue| queue.pending == queue.held_events).await?;
            anyhow::Ok((sent, queue))
        };
        let (sent, queue) = tokio::select! {
            done = run => done?,
            Some(ended) = workers.join_next() => {
                ended??;
                bail!("a worker was drained before the benchmark was done");
            }
        };
        stop.drain();
        workers.join_all().await.into_iter().collect::<Result<(), _>>()?;

        let repeats = observer.checker.finish(&sent.per_key).context("the check failed")?;
        report::print(self, &observer, &sent, queue.counters.unwrap_or_default(), repeats)
    }
}

async fn wait_for(admin: &Admin, queue: &str, until: impl Fn(&Queue) -> bool) -> Result<Queue> {
    loop {
        match admin.queue(queue).await? {
            queue if until(&queue) => return Ok(queue),
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

/// The measurements that the workers share. Times are nanoseconds since `epoch`.
struct Observer {
    checker: Checker,
    metadata: Metadata,
    epoch: Instant,
    /// The times from each event's scheduled send to the start of its handler.
    latencies: Option<Mutex<Histogram<u64>>>,
    handler_time: Option<Duration>,
    /// How many events each worker has acked.
    acked: Vec<AtomicU64>,
    last_ack: AtomicU64,
}

impl Observer {
    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    fn handle(&self, event: &Delivery) -> impl Future<Output = Result<(), Failure>> + use<> {
        let first_delivery = self.checker.observe(event.key(), event.id(), event.payload());
        if let (Some(stamp), Some(Ok(mut latencies))) =
            (first_delivery, self.latencies.as_ref().map(Mutex::lock))
        {
            // Recording fails only for a histogram of fixed size, and this one grows.
            let _ = latencies.record(self.now().saturating_sub(stamp.scheduled));
        }
        if let Some(stamp @ Stamp { key, sequence, .. }) = first_delivery
            && !self.metadata.is_on(event, stamp)
        {
            self.checker.fail(Violation::WrongMetadata { key, sequence });
        }
        let handler_time = self.handler_time;
        async move {
            if let Some(time) = handler_time {
                sleep(time).await;
            }
            Ok(())
        }
    }

    fn confirmed(&self, worker: usize, events: u64) {
        self.acked[worker].fetch_add(events, Relaxed);
        self.last_ack.fetch_max(self.now(), Relaxed);
    }
}
