//! The types that openraft is set up with, and its timing. `timing.rs` lengthens that for distant nodes.

use std::{fmt, time::Duration};

use keylane_storage::Batch;
use openraft::{
    SnapshotPolicy,
    type_config::alias,
    vote::leader_id_std::{CommittedLeaderId, LeaderId},
};

/// Random, and made with the data directory: a node that loses its disk comes back as another.
pub type NodeId = u64;

openraft::declare_raft_types!(
    /// A term has at most one leader, so a term and an index name an entry.
    pub Types:
        D = Proposal,
        R = (),
        Node = String,
        LeaderId = LeaderId<u64, NodeId>,
);

pub type Raft = openraft::Raft<Types, super::Machine>;
pub type Metrics = openraft::RaftMetrics<Types>;
type Term = CommittedLeaderId<u64>;
pub type Entry = openraft::Entry<Term, openraft::EntryPayload<Proposal, Membership>>;
pub type LogId = openraft::LogId<Term>;
pub type Vote = openraft::Vote<LeaderId<u64, NodeId>>;
pub type Membership = openraft::Membership<NodeId, String>;
pub type StoredMembership = openraft::StoredMembership<Term, Membership>;
pub type SnapshotMeta = openraft::SnapshotMeta<Term, Membership>;
pub type Snapshot = openraft::Snapshot<Term, Membership, super::machine::Image>;
pub type Watch<T> = alias::WatchReceiverOf<Types, T>;

/// A batch that never shows users' data in a log message.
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

pub const HEARTBEAT: Duration = Duration::from_millis(200);
/// A follower votes for nobody else for this long after it has heard from its leader. It then waits
/// between [`LEAST_PATIENCE`] and as long again before it stands itself.
pub const LOYALTY: Duration = Duration::from_millis(1000);
pub const LEAST_PATIENCE: Duration = Duration::from_millis(700);
/// How long after a majority's last answer no other node can have been elected. It is below
/// [`LEAST_PATIENCE`] because a follower of version 1 forgets its loyalty when it restarts.
pub const LEADER_LEASE: Duration = Duration::from_millis(650);
/// A node that has not heard from its leader, or a leader from a majority, says so to its clients.
pub const SILENCE: Duration = Duration::from_millis(2000);

pub fn config() -> openraft::Config {
    let config = openraft::Config {
        cluster_name: "keylane".into(),
        heartbeat_interval: HEARTBEAT.as_millis() as u64,
        election_timeout_min: LEAST_PATIENCE.as_millis() as u64,
        election_timeout_max: LOYALTY.as_millis() as u64,
        backoff: Some("20ms ...200ms".into()),
        // Raft stops when this is full, and each commit adds to it while the shard is busy.
        state_machine_channel_size: Some(1 << 20),
        enable_pre_vote: Some(true),
        // A former leader that restarts would raise its term at once, and so depose its successor.
        enable_leader_restore: Some(false),
        // The driver decides on checkpoints and purges by bytes, which openraft does not count.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Default::default()
    };
    config.validate().expect("these constants agree")
}
