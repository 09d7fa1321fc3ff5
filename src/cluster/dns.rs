//! Notices that a node has no leader because the cluster's names do not resolve.
//!
//! Kubernetes publishes a pod's name only once the pod is ready. Nodes that waited for a leader before they were ready
//! would never find each other.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::join_all;

use super::Shards;

const PAUSE: Duration = Duration::from_secs(1);

/// Keeps [`Shards::awaits_names`] current. Returns when the node stops.
pub async fn run(shards: &Shards) {
    let mut status = shards.status();
    while status.wait_for(|status| !status.ready).await.is_ok() {
        let Some(missing) = missing(shards).await else { return };
        let before = shards.names_missing.swap(!missing.is_empty(), Relaxed);
        if !before && !missing.is_empty() {
            tracing::warn!("waiting for these names to resolve: {}", missing.join(", "));
        }
        if tokio::time::timeout(PAUSE, status.wait_for(|status| status.ready)).await.is_ok() {
            shards.names_missing.store(false, Relaxed);
            if status.has_changed().is_err() {
                return;
            }
        }
    }
}

/// The addresses that do not resolve, if they are what keeps this node out of a working cluster.
async fn missing(shards: &Shards) -> Option<Vec<String>> {
    let (own, members) = shards.home().ok().map(|home| (home.address(), home.members()))?;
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
    // A node that is no member yet needs every seed. A member needs its own name, and a majority.
    let needed = own.is_empty() || missing.contains(&own) || 2 * missing.len() >= addresses.len();
    Some(if needed { missing } else { Vec::new() })
}
