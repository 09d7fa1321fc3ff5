//! Stops a replica that has committed entries which its group has lost, before Raft can overwrite them.
//!
//! That happens if a voter's disk was rolled back, and it helped elect a leader while no running node could know: see
//! `rollback.rs`. The replica's files are then the only copy of those entries, so it does not start again.

use tonic::{Code, Status};

use super::{
    convert::pb,
    error,
    group::Group,
    network::Network,
    types::{NodeId, Vote},
};

/// The message with which such a replica refuses its leader.
const REFUSAL: &str = "this node has committed entries that the leader lacks";

impl Group {
    /// Whether a leader's log contradicts what this replica has committed. `lineage` summarizes the leader's
    /// committed log, and `entries` are some of the entries of its whole log.
    pub(super) fn has_diverged_from(
        &self,
        leader: Vote,
        lineage: &[pb::TermSpan],
        mut entries: impl Iterator<Item = pb::LogId>,
    ) -> bool {
        // Read this before the vote. A leader has all that was committed in its own term and before.
        let committed = self.storage.committed();
        let is_current = self.log.identity().vote.is_none_or(|it| it.term <= leader.leader_id.term);
        let replaces_committed = |entry: pb::LogId| {
            committed.is_some_and(|committed| {
                entry.index <= committed.index
                    && (entry.term > committed.term || self.log.lacks(entry))
            })
        };
        (is_current && entries.any(replaces_committed)) || self.conflicts_with(lineage)
    }

    /// Call this before discarding the replica. Returns whether the replica at `address` answers, and has a log that
    /// agrees with this one. If it does not agree, this replica stops.
    pub async fn agrees_with(&self, address: &str) -> bool {
        let Ok(hello) = self.network.hello(address).await else { return false };
        let diverged = self.conflicts_with(&hello.lineage);
        if diverged {
            self.stop_diverged().await;
        }
        !diverged
    }

    pub(super) fn conflicts_with(&self, lineage: &[pb::TermSpan]) -> bool {
        !lineage.is_empty() && self.machine.lineage.lock().conflicts_with(lineage)
    }

    /// Returns the answer for the leader.
    pub(super) async fn stop_diverged(&self) -> Status {
        let marked = self.log.update_identity(|identity| identity.diverged = true).await;
        self.fatal_error.set(marked.err().unwrap_or(error::diverged(self.options.number)));
        Status::data_loss(REFUSAL)
    }
}

impl Network {
    /// On the leader: reports a follower, if `status` says that its log has diverged.
    pub fn report_if_diverged(&self, id: NodeId, address: &str, status: &Status) {
        let diverged = status.code() == Code::DataLoss && status.message() == REFUSAL;
        if diverged && self.positions.lock().diverged.insert(id) {
            tracing::error!(
                shard = Some(self.shard).filter(|shard| *shard > 0),
                "{address} has confirmed changes that the cluster has lost, and has stopped to keep \
                 them: see its log"
            );
        }
    }
}
