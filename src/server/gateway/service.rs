//! `ShardService`: what other nodes' gateways ask of the shards here.

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Status, Streaming};

use super::{Gateway, calls};
use crate::server::grpc::refused;
use crate::{
    cluster::pb::{self, shard_service_server::ShardService},
    server::{access::Caller, grpc},
};

type Answers<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl ShardService for Gateway {
    type FeedStream = Answers<pb::FeedResponse>;
    type AttendStream = Answers<pb::AttendResponse>;
    type CopyStream = Answers<pb::CopyResponse>;

    async fn call(
        &self,
        request: Request<pb::CallRequest>,
    ) -> Result<Response<pb::CallResponse>, Status> {
        let pb::CallRequest { target, kind, request } = request.into_inner();
        let response = calls::dispatch(self, target.unwrap_or_default(), &kind, request).await?;
        Ok(pb::CallResponse { response }.into())
    }

    async fn feed(
        &self,
        request: Request<Streaming<pb::FeedRequest>>,
    ) -> Result<Response<Self::FeedStream>, Status> {
        let (caller, mut requests) = (Caller::of(&request), request.into_inner());
        let first = requests.message().await?.unwrap_or_default();
        let producer = calls::producer(self, first.target.unwrap_or_default()).map_err(refused)?;
        let batches = stream::iter([Ok(first)]).chain(requests);
        let batches = batches.map(|request| grpc::StreamBatch::from_bytes(request?.batch));
        let answers = grpc::feed(caller, batches, producer);
        Ok(answers.map_ok(|results| pb::FeedResponse { results: Some(results) }).boxed().into())
    }

    async fn attend(
        &self,
        request: Request<Streaming<pb::AttendRequest>>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        let worker = calls::worker(self, first.target.unwrap_or_default()).map_err(refused)?;
        Ok(worker.attend(first, requests)?.into())
    }

    async fn copy(
        &self,
        request: Request<pb::CopyRequest>,
    ) -> Result<Response<Self::CopyStream>, Status> {
        let pieces = self.shards.copier(request.get_ref().shard).copy().await?;
        Ok(pieces.map_ok(|piece| pb::CopyResponse { piece: Some(piece) }).boxed().into())
    }
}
