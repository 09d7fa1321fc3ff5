//! The settings of a replica.

use std::{path::PathBuf, sync::Arc, time::Duration};

use keylane_core::{limits, shard};
use tokio::sync::mpsc;

use super::{
    budget::Budget,
    connection_pool::{Dialer, endpoint},
};

#[derive(Clone)]
pub struct ReplicaOptions {
    pub data: PathBuf,
    pub shard: shard::Options,
    pub storage: keylane_storage::Options,
    /// Receives the shard's notes for the history. A note is dropped if the channel is full.
    pub notes: Option<mpsc::Sender<shard::Note>>,
    /// Receives the messages for other partitions. A message is dropped if the channel is full.
    pub envelopes: Option<mpsc::Sender<shard::Envelope>>,
    /// Receives what the shards send to other partitions, each with the number of its shard. The shard bounds it.
    pub freight: Option<mpsc::UnboundedSender<(u32, Freight)>>,
    /// The addresses of the cluster's nodes, including this one. They are used only until the node has joined. Without
    /// any, a new node runs as a single server.
    pub seeds: Vec<String>,
    pub dialer: Dialer,
    /// A replica that has not caught up for this long is no longer in sync.
    pub replica_lag_max: Duration,
    /// Pushes with `acks = all` are refused while fewer nodes are in sync, the leader included.
    pub min_in_sync: usize,
    /// How many bytes of log a cluster's replica keeps, so that others can catch up without a snapshot.
    pub log_kept: u64,
    /// How many nodes hold each shard of the pool.
    pub replicas: usize,
    /// The shard's number.
    pub number: u32,
    pub(super) budget: Budget,
}

impl ReplicaOptions {
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            shard: shard::Options::default(),
            storage: keylane_storage::Options::default(),
            notes: None,
            envelopes: None,
            freight: None,
            seeds: Vec::new(),
            dialer: Arc::new(|address| Ok(endpoint(address, None)?.connect_lazy())),
            replica_lag_max: Duration::from_secs(30),
            min_in_sync: 1,
            log_kept: limits::LOG_KEPT,
            replicas: 3,
            number: 0,
            budget: Budget::default(),
        }
    }
}

/// Events that a shard sends to another partition.
pub enum Freight {
    Transfer(shard::Transfer),
    Shipment(shard::Shipment),
}
