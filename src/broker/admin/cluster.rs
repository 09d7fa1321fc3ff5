//! The admin calls that concern the cluster: its members, its leader, and the pool of shards.

use crate::{broker::Broker, proto::*, wire::Result};

impl Broker {
    pub(super) async fn get_cluster(&self, _: GetClusterRequest) -> Result<GetClusterResponse> {
        let leader = self.shards().status().borrow().leader.clone();
        Ok(self.shards().shard_zero()?.describe(leader))
    }

    pub(super) async fn add_member(&self, request: AddMemberRequest) -> Result<AddMemberResponse> {
        self.shards().undrain(&request.address).await?;
        self.shards().shard_zero()?.add_member(request.address).await?;
        Ok(AddMemberResponse {})
    }

    pub(super) async fn remove_member(
        &self,
        request: RemoveMemberRequest,
    ) -> Result<RemoveMemberResponse> {
        self.shards().check_drained(&request.address).await?;
        self.shards().shard_zero()?.remove_member(request.address).await?;
        Ok(RemoveMemberResponse {})
    }

    pub(super) async fn transfer_leadership(
        &self,
        request: TransferLeadershipRequest,
    ) -> Result<TransferLeadershipResponse> {
        let leader = self.shards().shard_zero()?.transfer_leadership(request.address).await?;
        Ok(TransferLeadershipResponse { leader })
    }

    pub(super) async fn locate_queue(
        &self,
        request: LocateQueueRequest,
    ) -> Result<LocateQueueResponse> {
        Ok(LocateQueueResponse { leaders: self.shards().leaders_of(&request.queue).await })
    }

    pub(super) async fn list_shards(&self, _: ListShardsRequest) -> Result<ListShardsResponse> {
        Ok(self.shards().list().await?)
    }

    pub(super) async fn rebalance(&self, request: RebalanceRequest) -> Result<RebalanceResponse> {
        Ok(RebalanceResponse { moves: self.shards().rebalance(request).await? })
    }
}
