//! The shards that this node holds, and access to the shards that other nodes lead.
//!
//! This is the only module that knows whether a shard is on this node. The broker asks [`Shards`] for a
//! [`ShardClient`], and uses it in the same way in both cases.
//!
//! Every node holds shard 0, which stores the catalog. The node that leads shard 0 is the *controller*. The other
//! shards form the *pool*, and the catalog's *plan* says which nodes hold each of them.

mod dns;
mod leader_cache;
mod local_partition;
mod local_shard;
mod node;
mod placement;
mod planner;
mod remote_shard;
mod shard_client;

pub use local_shard::LocalShard;
pub use node::{Node, Shards};
pub use remote_shard::{LEADER_WAIT, RemoteShard, leader_changed};
pub use shard_client::{PendingPush, PushStream, ShardClient};
