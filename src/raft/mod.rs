//! Runs one replica of a shard as a member of a Raft group. On a single server the group has one member.
//!
//! This is the only module that uses openraft. `replica.rs` starts a replica's thread, and `driver.rs` is its loop:
//!
//! ```text
//! requests -> driver -> shard -> proposer -> Raft -> log -> storage
//!                         ^                   |  \-> peer -> another node's service
//!                         +----- machine <----+
//! ```

mod admin;
mod backup;
mod budget;
mod clock;
mod connection_pool;
mod convert;
mod driver;
mod error;
mod executor;
mod followers;
mod group;
mod handle;
mod heartbeat;
mod identity;
mod log;
mod machine;
mod membership;
mod network;
mod options;
mod peer;
mod pool;
mod proposer;
mod reconciler;
mod replica;
mod retention;
mod service;
mod status;
mod timing;
mod types;
mod versions;

pub use connection_pool::{ConnectionPool, Traffic, endpoint};
pub use error::Error;
pub use group::Group;
pub use handle::ShardHandle;
pub use identity::recover;
use machine::Machine;
pub use options::ReplicaOptions;
pub use pool::request_founding;
pub use reconciler::Pooled;
pub use replica::Replica;
pub use service::{Groups, ReplicationServer, replication_server};
pub use status::{Leader, Status};
#[cfg(test)]
pub use timing::Timing;
