//! Decides when a replica that has just started can stand in for another voter.
//!
//! Knowing a leader is not enough: the replica may lack entries that only two other nodes have. Nor is the leader's word
//! enough, because it counts a follower as in sync for `replica_lag_max` after that follower has stopped.

use super::types::{LogId, Metrics};

#[derive(Default)]
pub struct CatchUp {
    /// The first commit index that a leader has sent since this replica started.
    target: Option<LogId>,
    /// Whether the leader's last message counted this replica as a voter that is in sync.
    in_sync: bool,
    done: bool,
}

impl CatchUp {
    /// Records a message from the leader. `committed` must be of that leader's term: until it has committed an entry of
    /// its own, a leader may not know all that is committed.
    pub fn record(&mut self, committed: Option<LogId>, in_sync: bool) {
        (self.target, self.in_sync) = (self.target.or(committed), in_sync);
    }

    /// Returns whether the replica has caught up at any time since it started. `serving` means that it leads, and
    /// accepts requests.
    pub fn update(&mut self, metrics: &Metrics, serving: bool) -> bool {
        let is_voter = || {
            let sets = metrics.committed_membership_config.membership().get_joint_config();
            sets.iter().all(|voters| voters.contains(&metrics.id))
        };
        let has_target = self.target.is_some() && metrics.last_applied >= self.target;
        self.done = self.done || serving || (self.in_sync && has_target && is_voter());
        self.done
    }
}
