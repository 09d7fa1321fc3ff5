//! What `tests/simulated.rs` needs to run nodes on a simulated disk and network. This is not a stable API.

use std::{error::Error, sync::Arc};

use keylane_storage::Storage;
use tonic::{service::Routes, transport::Channel};

pub use crate::raft::endpoint;
use crate::{api, broker::Broker, cluster::Node, raft::ReplicaOptions};

/// Starts a node that has only shard 0, on the caller's runtime, which must have one thread. It keeps no log for
/// followers to catch up from, so snapshots are frequent. `dial` makes a channel to one of the `seeds`.
///
/// Returns the node's gRPC services, and a future that owns the node and completes if it fails.
pub async fn start_node(
    storage: Storage,
    seeds: Vec<String>,
    dial: fn(&str) -> Result<Channel, String>,
) -> Result<(Routes, impl Future<Output = Box<dyn Error>>), Box<dyn Error>> {
    let mut options = ReplicaOptions::new("");
    (options.seeds, options.dialer, options.log_kept) = (seeds, Arc::new(dial), 0);
    let node = Node::spawn(storage, options).await?;
    let routes = api::grpc::routes(&Broker::new(node.shards(), Default::default()));
    Ok((routes, async move { node.shard_zero().failed().await.into() }))
}
