//! The calls of [`Admin`] that inspect and change a cluster.

use super::{
    Admin, Error, ErrorKind,
    admin::{Cluster, Pool, ShardMove},
};
use crate::proto::{self as pb, cluster_service_client::ClusterServiceClient};

impl Admin {
    /// The cluster's members, as its leader sees them. A single server is a cluster of one.
    pub async fn cluster(&self) -> Result<Cluster, Error> {
        let call =
            async |to| ClusterServiceClient::new(to).get_cluster(pb::GetClusterRequest {}).await;
        self.client.call(call).await
    }

    /// Takes in a node that was started with `--cluster` and an empty data directory. It becomes a
    /// voter by itself, once it has caught up.
    pub async fn add_member(&self, address: &str) -> Result<(), Error> {
        let request = || pb::AddMemberRequest { address: address.into() };
        let call = async |to| ClusterServiceClient::new(to).add_member(request()).await;
        self.client.call(call).await.map(drop)
    }

    /// Removes a member. One that runs and holds shards of the pool must be drained first.
    pub async fn remove_member(&self, address: &str) -> Result<(), Error> {
        let was_member = self.cluster().await?.members.iter().any(|it| it.address == address);
        let request = || pb::RemoveMemberRequest { address: address.into() };
        let call = async |to| ClusterServiceClient::new(to).remove_member(request()).await;
        match self.client.call(call).await {
            // An earlier try has removed it.
            Err(error) if was_member && error.kind() == ErrorKind::NotFound => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// Makes that member the leader or, with `None`, the voter that is furthest along. Returns the
    /// leader's address.
    pub async fn transfer_leadership(&self, address: Option<&str>) -> Result<String, Error> {
        let request = || pb::TransferLeadershipRequest { address: address.unwrap_or("").into() };
        let call = async |to| ClusterServiceClient::new(to).transfer_leadership(request()).await;
        Ok(self.client.call(call).await?.leader)
    }

    /// The pool's shards: where each is, and where it is meant to be.
    pub async fn pool(&self) -> Result<Pool, Error> {
        let call =
            async |to| ClusterServiceClient::new(to).list_shards(pb::ListShardsRequest {}).await;
        self.client.call(call).await
    }

    /// What [`rebalance`](Self::rebalance) would do.
    pub async fn plan_rebalance(&self, drain: Option<&str>) -> Result<Vec<ShardMove>, Error> {
        self.spread(drain, false).await
    }

    /// Has the nodes spread the pool's replicas and leaders evenly, with none on the member to `drain`. It returns
    /// at once: [`pool`](Self::pool) shows how far they are.
    pub async fn rebalance(&self, drain: Option<&str>) -> Result<Vec<ShardMove>, Error> {
        self.spread(drain, true).await
    }

    async fn spread(&self, drain: Option<&str>, apply: bool) -> Result<Vec<ShardMove>, Error> {
        let request = || pb::RebalanceRequest { drain: drain.unwrap_or("").into(), apply };
        let call = async |to| ClusterServiceClient::new(to).rebalance(request()).await;
        Ok(self.client.call(call).await?.moves)
    }
}
