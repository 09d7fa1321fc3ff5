//! The systems that are compared: how each is started, and driven through its usual Rust client.
//!
//! Only Keylane and PostgreSQL with locks keep order by key. For the others, keys are hashed to
//! partitions with one consumer each. No peer holds a failing key: its events are tried once and dropped.

mod kafka;
mod keylane;
mod nats;
mod postgres;
mod rabbitmq;
mod redis;

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use tempfile::TempDir;

use crate::Args;
use crate::event::Event;
use crate::load::{BATCH_EVENTS, BatchStream};
use crate::process::{self, Process};
use crate::recorder::{Handler, Recorder};

/// Batches that a producer may have unconfirmed, where its client leaves that to the caller.
const IN_FLIGHT: usize = 4;
const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a peer's consumer lets events gather, when they arrive one by one from many connections.
const LINGER: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Kind {
    Keylane,
    PostgresBulk,
    PostgresLocks,
    Redis,
    NatsSync,
    Rabbitmq,
    KafkaSync,
    Nats,
    Kafka,
}

#[derive(Clone)]
pub struct Queue {
    pub name: String,
    /// The number of consumers, and also of partitions in systems that have them.
    pub consumers: usize,
    /// The consumers' handler. A system may be tuned for it, as its users would do.
    pub handler: Handler,
    /// The most events in a batch.
    pub batch: usize,
    /// Whether events arrive one by one from many connections.
    pub is_crowded: bool,
    /// Only for Keylane: its shards, and whether events have headers and a dedup id.
    pub shards: usize,
    pub has_metadata: bool,
}

impl Queue {
    /// It has a name that no other has.
    pub fn new(handler: Handler, consumers: usize) -> Self {
        static QUEUES: AtomicU32 = AtomicU32::new(0);
        let name = format!("q{}", QUEUES.fetch_add(1, Relaxed));
        Self {
            name,
            consumers,
            handler,
            batch: BATCH_EVENTS,
            is_crowded: false,
            shards: 1,
            has_metadata: false,
        }
    }

    /// Peers' consumers may trade latency for larger batches where only the rate is measured.
    fn linger(&self) -> Option<Duration> {
        self.is_crowded.then_some(LINGER)
    }

    /// Lingers after a batch of this many events, unless the batch was full.
    async fn linger_after(&self, events: usize) {
        if let Some(linger) = self.linger().filter(|_| events < self.batch) {
            tokio::time::sleep(linger).await;
        }
    }

    /// For systems that learn of a consumer's death only by its silence. It is short where one is killed.
    fn timeout(&self) -> Duration {
        Duration::from_secs(if self.handler == Handler::Stuck { 1 } else { 60 })
    }

    fn partition(&self, number: usize) -> String {
        format!("{}.{number}", self.name)
    }
}

/// Each call makes its own connections.
#[async_trait]
pub trait System: Send + Sync {
    async fn create(&self, queue: &Queue) -> Result<()>;

    /// Returns once every event is confirmed.
    async fn produce(&self, queue: &Queue, stream: BatchStream) -> Result<()>;

    /// Opens one of many connections that push single events.
    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>>;

    /// Passes events to the recorder and acks them, until the future is dropped.
    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()>;

    /// Waits for consumers that can take longer to connect than the usual delay allows.
    async fn await_consumers(&self, _: &Queue) -> Result<()> {
        Ok(())
    }

    /// Returns once the server has finished moving data and leaders between its nodes.
    async fn settle(&self) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, queue: &Queue) -> Result<()>;
}

#[async_trait]
pub trait Pusher: Send {
    /// Returns once the event is confirmed.
    async fn push(&mut self, event: Event) -> Result<()>;
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Keylane => "keylane",
            Self::PostgresBulk => "postgres-bulk",
            Self::PostgresLocks => "postgres-locks",
            Self::Redis => "redis",
            Self::NatsSync => "nats-sync",
            Self::Rabbitmq => "rabbitmq",
            Self::KafkaSync => "kafka-sync",
            Self::Nats => "nats",
            Self::Kafka => "kafka",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Keylane => "Keylane",
            Self::PostgresBulk => "PostgreSQL, bulk",
            Self::PostgresLocks => "PostgreSQL, key locks",
            Self::Redis => "Redis Streams",
            Self::NatsSync => "NATS JetStream",
            Self::Rabbitmq => "RabbitMQ",
            Self::KafkaSync => "Kafka",
            Self::Nats => "NATS, no fsync",
            Self::Kafka => "Kafka, no fsync",
        }
    }

    /// Whether a confirmed push is on the disk.
    pub fn syncs(self) -> bool {
        !matches!(self, Self::Nats | Self::Kafka)
    }

    /// Whether it is slow until a just-in-time compiler has watched it work.
    pub fn needs_warm_up(self) -> bool {
        matches!(self, Self::KafkaSync | Self::Kafka)
    }

    /// The programs that it needs on `PATH`, and the package that has them.
    pub fn needs(self) -> (&'static [&'static str], &'static str) {
        match self {
            Self::Keylane => (&[], ""),
            Self::PostgresBulk | Self::PostgresLocks => (&["postgres", "initdb"], "postgresql"),
            Self::Redis => (&["redis-server"], "redis-server"),
            Self::NatsSync | Self::Nats => (&["nats-server"], "nats-server (2.12 or later)"),
            Self::Rabbitmq => (&["rabbitmq-server", "rabbitmqctl", "epmd"], "rabbitmq-server"),
            Self::KafkaSync | Self::Kafka => (&["java"], "Java 17 or later"),
        }
    }

    pub fn version(self, args: &Args) -> Result<String> {
        match self {
            Self::Keylane => process::output(Command::new(&args.keylane).arg("--version")),
            Self::Rabbitmq => rabbitmq::version(),
            Self::KafkaSync | Self::Kafka => kafka::version(&args.kafka),
            _ => process::output(Command::new(self.needs().0[0]).arg("--version")),
        }
    }

    pub fn client(self, port: u16) -> Arc<dyn System> {
        match self {
            Self::Keylane => Arc::new(keylane::Keylane::new(&[port])),
            Self::PostgresBulk => Arc::new(postgres::Postgres { port, locks: false }),
            Self::PostgresLocks => Arc::new(postgres::Postgres { port, locks: true }),
            Self::Redis => Arc::new(redis::Redis { port }),
            Self::NatsSync | Self::Nats => Arc::new(nats::Nats { port, syncs: self.syncs() }),
            Self::Rabbitmq => Arc::new(rabbitmq::Rabbitmq { port }),
            Self::KafkaSync | Self::Kafka => Arc::new(kafka::Kafka::new(port)),
        }
    }
}

/// A running server, on a loopback port and a temporary directory.
pub struct Server {
    pub kind: Kind,
    pub port: u16,
    pub system: Arc<dyn System>,
    /// The server, and then its helpers or the other nodes of its cluster.
    pub processes: Vec<Process>,
    /// It needs a warm-up, and has not had one.
    pub is_cold: bool,
    dir: TempDir,
}

impl Server {
    pub async fn start(kind: Kind, args: &Args) -> Result<Self> {
        let dir = new_dir(args)?;
        let (path, port) = (dir.path(), process::free_port()?);
        let processes = match kind {
            Kind::Keylane => keylane::start(&args.keylane, path, &[port])?,
            Kind::PostgresBulk | Kind::PostgresLocks => vec![postgres::start(path, port)?],
            Kind::Redis => vec![redis::start(path, port)?],
            Kind::NatsSync | Kind::Nats => vec![nats::start(path, port, kind.syncs())?],
            Kind::Rabbitmq => rabbitmq::start(path, port)?,
            Kind::KafkaSync | Kind::Kafka => {
                vec![kafka::start(&args.kafka, path, port, kind.syncs())?]
            }
        };
        Self {
            kind,
            port,
            system: kind.client(port),
            processes,
            is_cold: kind.needs_warm_up(),
            dir,
        }
        .ready()
        .await
    }

    /// Three nodes of Keylane.
    pub async fn start_cluster(args: &Args) -> Result<Self> {
        let (dir, ports) = (new_dir(args)?, process::free_ports::<3>()?);
        let processes = keylane::start(&args.keylane, dir.path(), &ports)?;
        let system = Arc::new(keylane::Keylane::new(&ports));
        Self { kind: Kind::Keylane, port: ports[0], system, processes, is_cold: false, dir }
            .ready()
            .await
    }

    /// Returns once it has made and deleted a queue.
    async fn ready(mut self) -> Result<Self> {
        let deadline = tokio::time::Instant::now() + STARTUP_TIMEOUT;
        loop {
            let queue = Queue::new(Handler::Instant, 1);
            let probe = async {
                self.system.create(&queue).await?;
                self.system.settle().await?;
                self.system.delete(&queue).await
            };
            let probed =
                tokio::time::timeout_at(deadline, probe).await.context("it did not answer");
            let Err(error) = probed.flatten() else { return Ok(self) };
            if deadline.elapsed() > Duration::ZERO
                || self.processes.iter_mut().any(Process::has_ended)
            {
                let log = std::fs::read_to_string(self.dir.path().join("log"))?;
                bail!("{} did not start: {error:#}\n{log}", self.kind.title());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

fn new_dir(args: &Args) -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix("keylane-compare-").tempdir_in(&args.dir)?)
}
