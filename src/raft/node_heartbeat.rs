//! Sends each other node one heartbeat for all the idle groups that this node leads: see `quiet.rs`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior},
};

use super::{
    connection_pool::ConnectionPool,
    convert::pb,
    group::Group,
    network::within,
    pool::Groups,
    status::Status,
    types::{HEARTBEAT_INTERVAL, LEADER_LEASE},
};

/// The groups in one heartbeat.
type Listed = Vec<(Weak<Group>, pb::QuietGroup)>;

/// Returns when the node stops. `status` is that of shard 0.
pub async fn send_node_heartbeats(
    groups: Arc<dyn Groups>,
    connections: ConnectionPool,
    mut status: watch::Receiver<Status>,
) {
    let mut ticks = tokio::time::interval(HEARTBEAT_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut unanswered = FuturesUnordered::new();
    // A single server has nobody to send to, and sleeps. A cluster that has just shrunk to one node may still have
    // quiet groups.
    let mut any_quiet = false;
    while status.wait_for(|status| status.members != 1 || any_quiet).await.is_ok() {
        tokio::select! {
            biased;
            Some(()) = unanswered.next() => continue,
            _ = ticks.tick() => {}
        }
        // Read the time before any vote is locked, because the leader lease counts from it.
        let sent = Instant::now();
        let mut heartbeats = BTreeMap::<String, Listed>::new();
        any_quiet = false;
        for group in groups.all() {
            group.check_quiet();
            any_quiet |= group.is_quiet();
            for (address, listing) in group.listings() {
                heartbeats.entry(address).or_default().push((Arc::downgrade(&group), listing));
            }
        }
        for (address, listed) in heartbeats {
            unanswered.push(send(&connections, address, listed, sent));
        }
    }
}

/// Sends one heartbeat, and records which listings were accepted. A release that has no quiet groups accepts none.
async fn send(connections: &ConnectionPool, address: String, listed: Listed, sent: Instant) {
    let quiet = listed.iter().map(|(_, listing)| *listing).collect();
    let request = pb::BeatRequest { quiet, ..Default::default() };
    let response = within(LEADER_LEASE, connections.send_heartbeat(&address, request)).await;
    let Ok(response) = response else { return };
    for ((group, listing), accepted) in listed.into_iter().zip(response.accepted) {
        if accepted
            && let (Some(group), Some(follower), Some(vote)) =
                (group.upgrade(), listing.recipient, listing.vote)
        {
            group.followers.lock().record_accepted(follower.node, vote.term, sent);
            group.network.versions.lock().announced(follower.node, response.version);
        }
    }
}
