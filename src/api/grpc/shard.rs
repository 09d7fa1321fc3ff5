//! `ShardService`: the receiving end of another node's [`RemoteShard`](crate::cluster::RemoteShard).

use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Request, Streaming};

use super::{Grpc, Reply, ReplyStream, reply_stream};
use crate::{
    cluster::LEADER_WAIT,
    wire::{
        PushBatch,
        internal::{self as pb, Target, shard_service_server::ShardService},
    },
};

#[tonic::async_trait]
impl ShardService for Grpc {
    type FeedStream = ReplyStream<pb::FeedResponse>;
    type AttendStream = ReplyStream<pb::AttendResponse>;
    type CopyStream = ReplyStream<pb::CopyResponse>;

    async fn call(&self, request: Request<pb::CallRequest>) -> Reply<pb::CallResponse> {
        let pb::CallRequest { target, kind, request } = request.into_inner();
        let broker = self.0.pinned_to(target.unwrap_or_default());
        Ok(pb::CallResponse { response: broker.answer_node(&kind, request).await? }.into())
    }

    async fn feed(&self, request: Request<Streaming<pb::FeedRequest>>) -> Reply<Self::FeedStream> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        let broker = self.0.pinned_to(first.target.unwrap_or_default());
        let requests = stream::iter([Ok(first)]).chain(requests);
        let results = broker.push_stream(requests.map(|it| PushBatch::from_bytes(it?.batch)));
        reply_stream(results.map_ok(|results| pb::FeedResponse { results: Some(results) }))
    }

    async fn attend(
        &self,
        request: Request<Streaming<pb::AttendRequest>>,
    ) -> Reply<Self::AttendStream> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        let target = first.target.unwrap_or_default();
        let shard = self.0.pinned_to(target).client(target, LEADER_WAIT).await?;
        let rest = requests.map(|it| it.unwrap_or_else(|_| pb::Parting::Broken.into()));
        reply_stream(shard.work(first, rest).await?)
    }

    async fn copy(&self, request: Request<pb::CopyRequest>) -> Reply<Self::CopyStream> {
        let target = Target { shard: request.get_ref().shard, ..Target::default() };
        let shard = self.0.pinned_to(target).client(target, LEADER_WAIT).await?;
        reply_stream(shard.backup().await?.map_ok(|piece| pb::CopyResponse { piece: Some(piece) }))
    }
}
