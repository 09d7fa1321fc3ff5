//! The systems that are compared: how each is started, and driven through its usual Rust client.
//!
//! Only Keylane and PostgreSQL with locks keep order by key. For the others, keys are hashed to
//! partitions with one consumer each. No peer holds a failing key: its events are tried once and dropped.

mod keylane;
mod nats;
mod postgres;
mod rabbitmq;
mod redis;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use tempfile::TempDir;

use crate::load::BatchStream;
use crate::process::{self, Process};
use crate::recorder::{Handler, Recorder};

/// Batches that a producer may have unconfirmed, where its client leaves that to the caller.
const IN_FLIGHT: usize = 4;
const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Kind {
    Keylane,
    PostgresBulk,
    PostgresLocks,
    Redis,
    NatsSync,
    Rabbitmq,
    Nats,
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
}

impl Queue {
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

    /// Passes events to the recorder and acks them, until the future is dropped.
    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()>;

    async fn delete(&self, queue: &Queue) -> Result<()>;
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
            Self::Nats => "nats",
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
            Self::Nats => "NATS, no fsync",
        }
    }

    /// Whether a confirmed push is on the disk.
    pub fn syncs(self) -> bool {
        self != Self::Nats
    }

    /// The programs that it needs on `PATH`, and the package that has them.
    pub fn needs(self) -> (&'static [&'static str], &'static str) {
        match self {
            Self::Keylane => (&[], ""),
            Self::PostgresBulk | Self::PostgresLocks => (&["postgres", "initdb"], "postgresql"),
            Self::Redis => (&["redis-server"], "redis-server"),
            Self::NatsSync | Self::Nats => (&["nats-server"], "nats-server (2.12 or later)"),
            Self::Rabbitmq => (&["rabbitmq-server", "rabbitmqctl", "epmd"], "rabbitmq-server"),
        }
    }

    pub fn version(self, keylane: &Path) -> Result<String> {
        match self {
            Self::Keylane => process::output(Command::new(keylane).arg("--version")),
            Self::Rabbitmq => rabbitmq::version(),
            _ => process::output(Command::new(self.needs().0[0]).arg("--version")),
        }
    }

    pub fn client(self, port: u16) -> Arc<dyn System> {
        match self {
            Self::Keylane => Arc::new(keylane::Keylane { port }),
            Self::PostgresBulk => Arc::new(postgres::Postgres { port, locks: false }),
            Self::PostgresLocks => Arc::new(postgres::Postgres { port, locks: true }),
            Self::Redis => Arc::new(redis::Redis { port }),
            Self::NatsSync | Self::Nats => Arc::new(nats::Nats { port, syncs: self.syncs() }),
            Self::Rabbitmq => Arc::new(rabbitmq::Rabbitmq { port }),
        }
    }
}

/// A running server, on a loopback port and a temporary directory.
pub struct Server {
    pub kind: Kind,
    pub port: u16,
    pub system: Arc<dyn System>,
    /// The server, and then its helpers.
    pub processes: Vec<Process>,
    dir: TempDir,
}

impl Server {
    /// Returns once it has made and deleted a queue.
    pub async fn start(kind: Kind, keylane: &Path, parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("keylane-compare-").tempdir_in(parent)?;
        let (path, port) = (dir.path(), process::free_port()?);
        let processes = match kind {
            Kind::Keylane => vec![keylane::start(keylane, path, port)?],
            Kind::PostgresBulk | Kind::PostgresLocks => vec![postgres::start(path, port)?],
            Kind::Redis => vec![redis::start(path, port)?],
            Kind::NatsSync | Kind::Nats => vec![nats::start(path, port, kind.syncs())?],
            Kind::Rabbitmq => rabbitmq::start(path, port)?,
        };
        let mut server = Self { kind, port, system: kind.client(port), processes, dir };
        let queue =
            Queue { name: "probe".into(), consumers: 1, handler: Handler::Instant, batch: 1 };
        let began = Instant::now();
        while let Err(error) = server.system.create(&queue).await {
            if began.elapsed() > STARTUP_TIMEOUT
                || server.processes.iter_mut().any(Process::has_ended)
            {
                let log = std::fs::read_to_string(server.dir.path().join("log"))?;
                bail!("{} did not start: {error:#}\n{log}", kind.title());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        server.system.delete(&queue).await.context("cannot delete a queue")?;
        Ok(server)
    }
}
