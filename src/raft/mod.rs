//! Runs one replica of a shard as a member of a Raft group. On a single server the group has one member.
//!
//! This is the only module that uses openraft. `replica.rs` starts a replica's thread, and `driver.rs` is its loop:
//!
//! ```text
//! requests -> driver -> shard -> proposer -> Raft -> log -> storage
//!                         ^                   |  \-> peer -> another node's service
//!                         +-- state machine <-+
//! ```
//!
//! Every node has a replica of shard 0, so the members of that group are the members of the cluster, and its leader is
//! the *controller*. `membership.rs` maintains that group. The other shards form the *pool*. `pool.rs` bootstraps their
//! groups, and `reconciler.rs` moves them to the nodes that the catalog names.
//!
//! A group that has nothing to replicate becomes *quiet*, and its threads sleep: see `quiet.rs`.
//!
//! Raft assumes that a disk never forgets. `rollback.rs` and `divergence.rs` guard against one that is restored from an
//! old copy.

mod admin;
mod backup;
mod budget;
mod catch_up;
mod clock;
mod connection_pool;
mod convert;
mod divergence;
mod driver;
mod error;
mod executor;
mod followers;
mod group;
mod handle;
mod heartbeat;
mod identity;
mod lineage;
mod log;
mod membership;
mod network;
mod node_heartbeat;
mod options;
mod peer;
mod pool;
mod positions;
mod proposer;
mod quiet;
mod quiet_state;
mod reconciler;
mod replica;
mod request_groups;
mod retention;
mod rollback;
mod service;
mod state_machine;
mod status;
mod timing;
mod types;
mod versions;

pub use connection_pool::{ConnectionPool, Traffic, endpoint};
pub use error::Error;
pub use group::{Group, NodeContext};
pub use handle::ShardHandle;
pub use identity::recover;
pub use node_heartbeat::send_node_heartbeats;
pub use options::{Freight, ReplicaOptions};
pub use pool::{Groups, request_bootstrap};
pub use replica::Replica;
#[cfg(feature = "bench")]
pub use request_groups::Requests;
pub use service::{ReplicationServer, replication_server};
pub use status::{Leader, Status};
#[cfg(test)]
pub use timing::Timing;
