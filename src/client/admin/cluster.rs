//! The methods of [`Admin`] that inspect and change a cluster.

use super::{Admin, Cluster, Pool, ShardMove};
use crate::{Error, ErrorKind, proto as pb};

impl Admin {
    /// Returns the cluster's members, as its leader sees them. A single server is a cluster of one.
    pub async fn cluster(&self) -> Result<Cluster, Error> {
        self.call(pb::GetClusterRequest {}).await
    }

    /// Adds a node that was started with `--cluster` and an empty data directory. The node becomes a
    /// voter automatically once it has caught up.
    pub async fn add_member(&self, address: &str) -> Result<(), Error> {
        self.call(pb::AddMemberRequest { address: address.into() }).await.map(drop)
    }

    /// Removes a member. A running member that holds shards of the pool must be drained first.
    pub async fn remove_member(&self, address: &str) -> Result<(), Error> {
        let was_member = self.cluster().await?.members.iter().any(|it| it.address == address);
        match self.call(pb::RemoveMemberRequest { address: address.into() }).await {
            // The call was retried, and an earlier try had succeeded.
            Err(error) if was_member && error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.map(drop),
        }
    }

    /// Makes a member the leader. With `None`, picks the most up-to-date voter. Returns the new
    /// leader's address.
    pub async fn transfer_leadership(&self, address: Option<&str>) -> Result<String, Error> {
        let address = address.unwrap_or_default().into();
        Ok(self.call(pb::TransferLeadershipRequest { address }).await?.leader)
    }

    /// Returns the current and the planned placement of each shard in the pool.
    pub async fn pool(&self) -> Result<Pool, Error> {
        self.call(pb::ListShardsRequest {}).await
    }

    /// Returns the moves that [`rebalance`](Self::rebalance) would make.
    pub async fn plan_rebalance(&self, drain: Option<&str>) -> Result<Vec<ShardMove>, Error> {
        let drain = drain.unwrap_or_default().into();
        Ok(self.call(pb::RebalanceRequest { drain, apply: false }).await?.moves)
    }

    /// Starts to spread the pool's replicas and leaders evenly, leaving none on the member `drain`.
    /// It does not wait for the moves: [`pool`](Self::pool) shows their progress.
    pub async fn rebalance(&self, drain: Option<&str>) -> Result<Vec<ShardMove>, Error> {
        let drain = drain.unwrap_or_default().into();
        Ok(self.call(pb::RebalanceRequest { drain, apply: true }).await?.moves)
    }
}
