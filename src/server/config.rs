//! A server's settings. `keylane serve` has a flag for each field.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use keylane_core::{limits, reply_budget::ReplyBudget};

use super::{Error, memory};
use crate::{
    history,
    raft::{self, ReplicaOptions},
};

/// The settings of a [`Server`](super::Server).
///
/// ```
/// use keylane::server::{Config, Http};
///
/// let mut config = Config::new("/var/lib/keylane");
/// config.listen = "127.0.0.1:7500".into();
/// config.http = Http::Off;
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The directory that holds everything durable. It is created if it is missing.
    pub data: PathBuf,
    /// The `HOST:PORT` for the gRPC and HTTP APIs. Port 0 picks a free one.
    pub listen: String,
    /// Where metrics, health routes and the web page are served.
    pub http: Http,
    /// Without tokens, further host names that the HTTP APIs, the page and the metrics answer to.
    pub http_hosts: Vec<String>,
    /// A client that answers no ping for this long is disconnected, and its keys move.
    pub keepalive: Duration,
    /// Bytes of recent payloads to keep in memory.
    pub cache_size: u64,
    /// Bytes of memory for lanes, their bookkeeping and unread replies. Beyond this, pushes are refused. By
    /// default, half of what the machine or container has.
    pub memory_budget: u64,
    /// Whether a push to an unknown queue creates it.
    pub create_on_push: bool,
    /// The most queues.
    pub max_queues: usize,
    /// The most connections that push or work at once. Idle ones are closed to make room for new ones.
    pub max_connections: usize,
    /// The most calls that one connection may have open. Further ones wait in the client.
    pub max_streams: u32,
    /// The most calls that may be waiting for their answers, open pulls included. Beyond this, new calls are refused,
    /// except acks, nacks, renewals and releases.
    pub max_calls: usize,
    /// The most calls a second from one token or, without tokens, from one address.
    pub max_call_rate: Option<NonZeroU32>,
    /// How long the history is kept. Zero turns it off.
    pub history_retention: Duration,
    /// The most entries that the history keeps of each sort: assignments, operators' actions, other
    /// entries, and minutes.
    pub history_entries: u64,
    /// The file of tokens. With it, every call but a health check needs one.
    pub tokens: Option<PathBuf>,
    /// The server's certificate chain, in PEM. With it, both ports speak only TLS.
    pub tls_cert: Option<PathBuf>,
    /// The private key of `tls_cert`, in PEM.
    pub tls_key: Option<PathBuf>,
    /// If set, clients must show a certificate that one of the authorities in this PEM file signed.
    pub tls_client_ca: Option<PathBuf>,
    /// The authorities, in PEM, that sign the `tls_cert` of a cluster's nodes and of nobody else.
    pub tls_cluster_ca: Option<PathBuf>,
    /// The addresses of a new cluster's nodes, this one included. With none, it is a single server.
    pub cluster: Vec<String>,
    /// A node that has not caught up with the leader for this long is no longer in sync.
    pub replica_lag_max: Duration,
    /// Pushes with `acks = all` are refused while fewer nodes are in sync, the leader included.
    pub min_in_sync: usize,
    /// Bytes of log that a node keeps, so that one that was away needs no snapshot.
    pub log_kept: u64,
    /// The least number of shards in the pool. If it is not 0, every new queue goes there, not only those that
    /// have several shards.
    pub shard_pool: u32,
    /// How many nodes hold each shard of the pool.
    pub replicas: usize,
    /// Allows listening beyond loopback without encryption and authentication.
    pub insecure: bool,
}

/// Where the HTTP port is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Http {
    /// On the host of [`Config::listen`]: port 9420 beside gRPC on 7420, otherwise any free port.
    Auto,
    /// Nowhere.
    Off,
    /// At this `HOST:PORT`.
    At(String),
}

impl Config {
    /// The default settings, with this data directory.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        let ReplicaOptions { shard, replica_lag_max, min_in_sync, log_kept, replicas, .. } =
            ReplicaOptions::new("");
        let share = |divisor: u64| memory::MEMORY.map(|memory| (memory / divisor) >> 20 << 20);
        Self {
            data: data.into(),
            listen: "127.0.0.1:7420".into(),
            http: Http::Auto,
            http_hosts: Vec::new(),
            keepalive: Duration::from_secs(10),
            cache_size: share(16).unwrap_or(u64::MAX).min(shard.cache_bytes),
            memory_budget: share(2).unwrap_or(shard.memory_budget),
            create_on_push: shard.create_on_push,
            max_queues: shard.max_queues,
            max_connections: 10_000,
            max_streams: 1024,
            max_calls: 50_000,
            max_call_rate: None,
            history_retention: Duration::from_secs(7 * 24 * 3600),
            history_entries: 500_000,
            tokens: None,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            tls_cluster_ca: None,
            cluster: Vec::new(),
            replica_lag_max,
            min_in_sync,
            log_kept,
            shard_pool: 0,
            replicas,
            insecure: false,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let counts = [
            ("--max-queues", self.max_queues),
            ("--max-connections", self.max_connections),
            ("--max-streams", self.max_streams as usize),
            ("--max-calls", self.max_calls),
        ];
        if let Some((flag, _)) =
            counts.iter().find(|(_, count)| !(1..=limits::SETTING_COUNT).contains(count))
        {
            return Err(Error::Config(format!(
                "{flag} must be from 1 to {}",
                limits::SETTING_COUNT
            )));
        }
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.keepalive) {
            return Err(Error::Config("--keepalive must be from 100ms to 1h".into()));
        }
        let is_name = |name: &&String| !name.contains('*') && host_of(name.as_bytes()).is_some();
        if let Some(name) = self.http_hosts.iter().find(|name| !is_name(name)) {
            return Err(Error::Config(format!(
                "--http-hosts takes whole host names, such as queue.example.com, and not {name:?}"
            )));
        }
        self.check_cluster().map_err(Error::Config)
    }

    fn check_cluster(&self) -> Result<(), String> {
        for (at, address) in self.cluster.iter().enumerate() {
            raft::endpoint(address, None).map_err(|cause| format!("--cluster: {cause}"))?;
            if self.cluster[..at].contains(address) {
                return Err(format!("--cluster names {address} twice"));
            }
        }
        let guarded = self.tokens.is_some() || self.tls_cert.is_some();
        Err(if self.cluster.len() > limits::MEMBERS {
            format!("--cluster may name at most {} nodes", limits::MEMBERS)
        } else if !(1..=limits::MEMBERS).contains(&self.min_in_sync) {
            format!("--min-in-sync must be from 1 to {}", limits::MEMBERS)
        } else if !(1..=limits::MEMBERS).contains(&self.replicas) {
            format!("--replicas must be from 1 to {}", limits::MEMBERS)
        } else if self.shard_pool > limits::SHARDS {
            format!("--shard-pool must be from 0 to {}", limits::SHARDS)
        } else if !(1..=3600).contains(&self.replica_lag_max.as_secs()) {
            "--replica-lag-max must be from 1s to 1h".into()
        } else if guarded && !self.cluster.is_empty() && self.tls_cluster_ca.is_none() {
            "with tokens or TLS, nodes know each other by their certificates: set --tls-cluster-ca"
                .into()
        } else if self.tls_cluster_ca.is_some() && self.tls_cluster_ca == self.tls_client_ca {
            "--tls-cluster-ca must not be the clients' authority, or every client would be a node"
                .into()
        } else {
            return Ok(());
        })
    }

    /// Refuses to listen beyond loopback without encryption and authentication, unless `insecure` is set.
    pub(super) fn check_exposure(&self, address: SocketAddr) -> Result<(), Error> {
        let encrypted = self.tls_cert.is_some();
        let guarded = self.tokens.is_some() || self.tls_client_ca.is_some();
        let (lacking, flags) = match (encrypted, guarded) {
            _ if address.ip().to_canonical().is_loopback() => return Ok(()),
            (true, true) => return Ok(()),
            (true, false) => ("authentication", "--tokens or --tls-client-ca"),
            (false, true) => ("encryption", "--tls-cert and --tls-key"),
            (false, false) => {
                ("encryption or authentication", "--tls-cert, --tls-key and --tokens")
            }
        };
        let risk = format!("{address} can be reached from other machines, with no {lacking}");
        if !self.insecure {
            return Err(Error::Config(format!(
                "{risk}: set {flags}, or accept that with --insecure"
            )));
        }
        tracing::warn!("{risk}");
        Ok(())
    }

    pub(super) fn history_options(&self) -> Option<history::Options> {
        (!self.history_retention.is_zero()).then(|| history::Options {
            path: self.data.join("history"),
            retention: self.history_retention,
            max_entries: self.history_entries,
        })
    }

    pub(super) fn node_options(&self) -> ReplicaOptions {
        let mut options = ReplicaOptions::new(&self.data);
        options.shard.cache_bytes = self.cache_size;
        options.shard.memory_budget = self.memory_budget;
        options.shard.replies = ReplyBudget::within(self.memory_budget);
        options.shard.create_on_push = self.create_on_push && self.shard_pool == 0;
        options.shard.max_queues = self.max_queues;
        options.seeds.clone_from(&self.cluster);
        options.replica_lag_max = self.replica_lag_max;
        options.min_in_sync = self.min_in_sync;
        options.log_kept = self.log_kept;
        options.replicas = self.replicas;
        options
    }
}

/// The host of `HOST` or `HOST:PORT`, in lower case.
pub(super) fn host_of(authority: &[u8]) -> Option<String> {
    let authority = http::uri::Authority::try_from(authority).ok()?;
    Some(authority.host().trim_matches(['[', ']']).to_ascii_lowercase())
}
