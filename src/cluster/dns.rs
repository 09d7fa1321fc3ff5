//! Detects that this node has no leader because the cluster's host names do not resolve.
//!
//! Kubernetes publishes a pod's name only once the pod is ready. If every node waited for a leader before it reported
//! itself ready, the nodes would never find each other.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;

use super::Shards;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps [`Shards::is_waiting_for_dns`] up to date. Returns when the node stops.
pub async fn run(shards: Arc<Shards>) {
    let mut status = shards.status();
    while status.has_changed().is_ok() {
        if status.borrow().ready && shards.has_caught_up() {
            shards.waiting_for_dns.store(false, Relaxed);
            drop(status.wait_for(|status| !status.ready).await);
        }
        let Some(missing) = missing(&shards).await else { return };
        let before = shards.waiting_for_dns.swap(!missing.is_empty(), Relaxed);
        if !before && !missing.is_empty() {
            tracing::warn!("waiting for these names to resolve: {}", missing.join(", "));
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// The addresses that do not resolve, if they keep this node out of a working cluster. `None` once the node has
/// stopped.
async fn missing(shards: &Shards) -> Option<Vec<String>> {
    let (own, members) = shards.shard_zero().ok().map(|it| (it.address(), it.members()))?;
    let mut addresses: Vec<_> =
        members.into_iter().filter(|it| it.voter).map(|it| it.address).collect();
    if own.is_empty() {
        addresses.clone_from(&shards.options.seeds);
    } else if !addresses.contains(&own) {
        addresses.push(own.clone());
    }
    let found = join_all(addresses.iter().map(tokio::net::lookup_host)).await;
    let missing = addresses.iter().zip(found).filter(|(_, found)| found.is_err());
    let missing: Vec<_> = missing.map(|(address, _)| address.clone()).collect();
    // A node that is not yet a member needs every seed. A member needs its own name and those of a majority.
    let needed = own.is_empty() || missing.contains(&own) || 2 * missing.len() >= addresses.len();
    Some(if needed { missing } else { Vec::new() })
}
