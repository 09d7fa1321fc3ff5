//! The server's settings, declared as flags.
//!
//! Each flag is also an environment variable and an entry of the settings file. For example,
//! `--max-queues` is `KEYLANE_SERVE_MAX_QUEUES` and `max_queues`.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use clap::{Arg, ArgAction, builder::BoolishValueParser};
use keylane::server::{Config, Http};
use keylane_core::ledger::{Size, Value};
use tracing::level_filters::LevelFilter;

pub const VARIABLE_PREFIX: &str = "KEYLANE_SERVE_";
const LIMITS: &str = "Limits";
const CLUSTER: &str = "Cluster and shards";
const SECURITY: &str = "Security";
const HISTORY: &str = "History, logs and traces";

#[derive(clap::Args)]
#[command(mut_args = add_variable)]
pub struct Flags {
    /// A TOML file of these settings, under the same names
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The directory for everything durable
    #[arg(long, value_name = "DIR", default_value = "keylane-data")]
    data: PathBuf,
    /// The address for the gRPC and HTTP APIs. Port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value_t = defaults().listen)]
    listen: String,
    /// The address for metrics, health routes and the web page [default: port 9420 beside gRPC on
    /// 7420, otherwise a free one]
    #[arg(long, value_name = "HOST:PORT|off")]
    http: Option<String>,
    /// Without --tokens, further host names that the web page and the metrics answer to
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    http_hosts: Vec<String>,
    /// Disconnect a client that answers no ping for this long
    #[arg(long, value_name = "TIME")]
    #[arg(value_parser = parse::<Duration>, default_value = show(defaults().keepalive))]
    keepalive: Duration,
    /// Whether a push to an unknown queue creates it
    #[arg(long, value_name = "BOOL", action = ArgAction::Set)]
    #[arg(default_value_t = defaults().create_on_push)]
    create_on_push: bool,

    /// Memory for recent payloads
    #[arg(long, value_name = "SIZE", help_heading = LIMITS)]
    #[arg(value_parser = parse::<Size>, default_value = show(Size(defaults().cache_size)))]
    cache_size: Size,
    /// Memory for lanes, their bookkeeping and unread replies. Beyond it, pushes are refused
    #[arg(long, value_name = "SIZE", help_heading = LIMITS)]
    #[arg(value_parser = parse::<Size>, default_value = show(Size(defaults().memory_budget)))]
    memory_budget: Size,
    /// The most queues
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    #[arg(default_value_t = defaults().max_queues)]
    max_queues: usize,
    /// The most connections that push or work at once
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    #[arg(default_value_t = defaults().max_connections)]
    max_connections: usize,
    /// The most open calls on one connection
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    #[arg(default_value_t = defaults().max_streams)]
    max_streams: u32,
    /// The most calls waiting for their answers. Beyond it, new ones are refused
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    #[arg(default_value_t = defaults().max_calls)]
    max_calls: usize,
    /// The most calls a second from one token or address [default: no limit]
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    max_call_rate: Option<NonZeroU32>,

    /// The addresses of a new cluster's nodes, this one included
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', help_heading = CLUSTER)]
    cluster: Vec<String>,
    /// A node that lags for this long is no longer in sync
    #[arg(long, value_name = "TIME", help_heading = CLUSTER)]
    #[arg(value_parser = parse::<Duration>, default_value = show(defaults().replica_lag_max))]
    replica_lag_max: Duration,
    /// Refuse pushes with acks=all while fewer nodes are in sync
    #[arg(long, value_name = "N", help_heading = CLUSTER)]
    #[arg(default_value_t = defaults().min_in_sync)]
    min_in_sync: usize,
    /// Log to keep, so that a node that was away needs no snapshot
    #[arg(long, value_name = "SIZE", help_heading = CLUSTER)]
    #[arg(value_parser = parse::<Size>, default_value = show(Size(defaults().log_kept)))]
    log_kept: Size,
    /// Spread all new queues over at least this many shards. With 0, only those that ask for several are
    #[arg(long, value_name = "N", help_heading = CLUSTER)]
    #[arg(default_value_t = defaults().shard_pool)]
    shard_pool: u32,
    /// How many nodes hold each shard of the pool
    #[arg(long, value_name = "N", help_heading = CLUSTER)]
    #[arg(default_value_t = defaults().replicas)]
    replicas: usize,

    /// The server's certificate chain, in PEM. Turns TLS on
    #[arg(long, value_name = "FILE", help_heading = SECURITY)]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(long, value_name = "FILE", help_heading = SECURITY)]
    tls_key: Option<PathBuf>,
    /// Require client certificates that these authorities signed
    #[arg(long, value_name = "FILE", help_heading = SECURITY)]
    tls_client_ca: Option<PathBuf>,
    /// The authorities that sign the certificates of a cluster's nodes, and no others
    #[arg(long, value_name = "FILE", help_heading = SECURITY)]
    tls_cluster_ca: Option<PathBuf>,
    /// Require the tokens in this file, which `keylane token create` writes
    #[arg(long, value_name = "FILE", help_heading = SECURITY)]
    tokens: Option<PathBuf>,
    /// Allow listening beyond loopback without TLS and authentication
    #[arg(long, value_parser = BoolishValueParser::new(), help_heading = SECURITY)]
    insecure: bool,

    /// How long the history is kept. 0s turns it off
    #[arg(long, value_name = "TIME", help_heading = HISTORY)]
    #[arg(value_parser = parse::<Duration>, default_value = show(defaults().history_retention))]
    history_retention: Duration,
    /// The most history entries of each sort
    #[arg(long, value_name = "N", help_heading = HISTORY)]
    #[arg(default_value_t = defaults().history_entries)]
    history_entries: u64,
    /// off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = HISTORY)]
    pub log_level: LevelFilter,
    /// How log lines are written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = HISTORY)]
    pub log_format: LogFormat,
    /// Export a span for each call to this OTLP/gRPC collector
    #[arg(long, value_name = "URL", help_heading = HISTORY)]
    pub otlp_endpoint: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Flags {
    pub fn into_config(self) -> Config {
        let mut config = Config::new(self.data);
        config.listen = self.listen;
        config.http = match self.http {
            None => Http::Auto,
            Some(off) if off == "off" => Http::Off,
            Some(address) => Http::At(address),
        };
        config.http_hosts = self.http_hosts.iter().map(|name| name.trim().into()).collect();
        config.cache_size = self.cache_size.0;
        config.memory_budget = self.memory_budget.0;
        config.keepalive = self.keepalive;
        config.create_on_push = self.create_on_push;
        config.max_queues = self.max_queues;
        config.max_connections = self.max_connections;
        config.max_streams = self.max_streams;
        config.max_calls = self.max_calls;
        config.max_call_rate = self.max_call_rate;
        config.history_retention = self.history_retention;
        config.history_entries = self.history_entries;
        config.tokens = self.tokens;
        config.tls_cert = self.tls_cert;
        config.tls_key = self.tls_key;
        config.tls_client_ca = self.tls_client_ca;
        config.tls_cluster_ca = self.tls_cluster_ca;
        config.cluster = self.cluster.iter().map(|address| address.trim().into()).collect();
        config.replica_lag_max = self.replica_lag_max;
        config.min_in_sync = self.min_in_sync;
        config.log_kept = self.log_kept.0;
        config.shard_pool = self.shard_pool;
        config.replicas = self.replicas;
        config.insecure = self.insecure;
        config
    }
}

fn add_variable(flag: Arg) -> Arg {
    let name = format!("{VARIABLE_PREFIX}{}", flag.get_id().as_str().to_uppercase());
    flag.env(&*name.leak())
}

fn defaults() -> Config {
    Config::new("")
}

fn parse<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text).map_err(|expected| format!("expected {expected}"))
}

/// Formats a default value. clap needs a static string.
fn show(value: impl Value) -> &'static str {
    value.show().leak()
}
