//! openraft's type parameters and timeouts. `timing.rs` lengthens the timeouts for distant nodes.

use std::{fmt, time::Duration};

use keylane_storage::Batch;
use openraft::{
    ServerState, SnapshotPolicy,
    type_config::alias,
    vote::leader_id_std::{CommittedLeaderId, LeaderId},
};

/// A random number that is created with the data directory, so a node that loses its disk comes back as a new node.
pub type NodeId = u64;

openraft::declare_raft_types!(
    /// A term has at most one leader, so a term and an index identify an entry.
    pub Types:
        D = Proposal,
        R = (),
        Node = String,
        LeaderId = LeaderId<u64, NodeId>,
);

pub type Metrics = openraft::RaftMetrics<Types>;
pub type Term = CommittedLeaderId<u64>;
pub type Entry = openraft::Entry<Term, openraft::EntryPayload<Proposal, Membership>>;
pub type LogId = openraft::LogId<Term>;
pub type Vote = openraft::Vote<LeaderId<u64, NodeId>>;
pub type Membership = openraft::Membership<NodeId, String>;
pub type StoredMembership = openraft::StoredMembership<Term, Membership>;
pub type SnapshotMeta = openraft::SnapshotMeta<Term, Membership>;
pub type Watch<T> = alias::WatchReceiverOf<Types, T>;

/// A batch in Raft's log. It is wrapped so that openraft's log messages never show users' data.
pub struct Proposal(pub Batch);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a batch of {} bytes", self.0.size())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// After a follower has heard from its leader, it votes for no other node for this long. It then waits for a random
/// election timeout, of at most this length again, before it campaigns.
pub const ELECTION_TIMEOUT_MAX: Duration = Duration::from_millis(1000);
/// The shortest election timeout.
pub const ELECTION_TIMEOUT_MIN: Duration = Duration::from_millis(700);
/// For this long after the leader sent a request that a majority answered, no other node can have been elected. It is
/// below [`ELECTION_TIMEOUT_MIN`] because a follower of version 1 may vote as soon as that has passed after a restart.
pub const LEADER_LEASE: Duration = Duration::from_millis(650);
/// After this long without contact, a follower reports that it has no leader, and a leader stops serving.
pub const CONTACT_TIMEOUT: Duration = Duration::from_millis(2000);

pub fn config() -> openraft::Config {
    let config = openraft::Config {
        cluster_name: "keylane".into(),
        heartbeat_interval: HEARTBEAT_INTERVAL.as_millis() as u64,
        election_timeout_min: ELECTION_TIMEOUT_MIN.as_millis() as u64,
        election_timeout_max: ELECTION_TIMEOUT_MAX.as_millis() as u64,
        backoff: Some("20ms ...200ms".into()),
        // Raft blocks when this channel is full, and every commit adds to it while the shard is busy.
        state_machine_channel_size: Some(1 << 20),
        enable_pre_vote: Some(true),
        // Otherwise a former leader would raise its term as soon as it restarts, and so depose its successor.
        enable_leader_restore: Some(false),
        // The driver schedules checkpoints and purges by bytes, which openraft does not count.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Default::default()
    };
    config.validate().expect("these constants agree")
}

/// Whether this replica is the group's only member.
pub fn is_alone(metrics: &Metrics) -> bool {
    metrics.membership_config.nodes().map(|(id, _)| *id).eq([metrics.id])
}

/// The current term, if this replica is Raft's leader in it.
pub fn leader_term(metrics: &Metrics) -> Option<u64> {
    (metrics.state == ServerState::Leader).then_some(metrics.current_term)
}
