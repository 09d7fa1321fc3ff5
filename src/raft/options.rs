//! How a node is set up.

use std::{path::PathBuf, sync::Arc, time::Duration};

use keylane_core::{limits, shard};
use tokio::sync::mpsc;

use super::{
    budget::Budget,
    connection_pool::{ConnectionPool, Dialer, endpoint},
    reconciler::Pooled,
};

#[derive(Clone)]
#[non_exhaustive]
pub struct ReplicaOptions {
    pub data: PathBuf,
    pub shard: shard::Options,
    pub storage: keylane_storage::Options,
    /// Where the shard's notes go. Those that find it full are dropped.
    pub notes: Option<mpsc::Sender<shard::Note>>,
    /// The addresses of a cluster's nodes, this one included. They matter only until the node is in
    /// a cluster; with none, a new node is a single server.
    pub seeds: Vec<String>,
    pub dialer: Dialer,
    /// A replica that has not caught up for this long is no longer in sync.
    pub replica_lag_max: Duration,
    /// Pushes with `acks = all` are refused while fewer nodes are in sync, the leader included.
    pub min_in_sync: usize,
    /// How much of its log a node of a cluster keeps for others to catch up from.
    pub log_kept: u64,
    /// How many nodes hold each shard of the pool.
    pub replicas: usize,
    /// Which shard.
    pub number: u32,
    pub pooled: Option<Pooled>,
    /// Made from `dialer` if there are none.
    pub connections: Option<ConnectionPool>,
    pub(super) budget: Budget,
}

impl ReplicaOptions {
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            shard: shard::Options::default(),
            storage: keylane_storage::Options::default(),
            notes: None,
            seeds: Vec::new(),
            dialer: Arc::new(|address| Ok(endpoint(address, None)?.connect_lazy())),
            replica_lag_max: Duration::from_secs(30),
            min_in_sync: 1,
            log_kept: limits::LOG_KEPT,
            replicas: 3,
            number: 0,
            pooled: None,
            connections: None,
            budget: Budget::default(),
        }
    }
}
