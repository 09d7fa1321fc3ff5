//! The services that carry events: `ProducerService` and `WorkerService`.

use futures_util::{StreamExt, TryStreamExt, stream};
use keylane_core::limits::STREAM_CREDIT;
use tonic::{Request, Streaming};

use super::{
    Grpc, Reply, ReplyStream,
    event_services::{
        producer_service_server::ProducerService, worker_service_server::WorkerService,
    },
    reply_stream,
};
use crate::{
    proto as pb,
    wire::{Error, PushBatch, WithLeases},
};

#[tonic::async_trait]
impl ProducerService for Grpc {
    type PushStreamStream = ReplyStream<pb::PushStreamResponse>;

    async fn push(&self, request: Request<PushBatch>) -> Reply<pb::PushResponse> {
        let (broker, batch) = self.accept(request);
        Ok(broker.push(batch).await?.into())
    }

    async fn cancel_timer(
        &self,
        request: Request<pb::CancelTimerRequest>,
    ) -> Reply<pb::CancelTimerResponse> {
        let (broker, request) = self.accept(request);
        Ok(broker.cancel_timer(request).await?.into())
    }

    async fn push_stream(
        &self,
        request: Request<Streaming<PushBatch>>,
    ) -> Reply<Self::PushStreamStream> {
        let (broker, batches) = self.accept(request);
        let credit = pb::PushStreamResponse { credit: STREAM_CREDIT, ..Default::default() };
        let responses = broker.push_stream(batches.map_err(Error::unreadable));
        reply_stream(stream::iter([Ok(credit)]).chain(responses))
    }
}

#[tonic::async_trait]
impl WorkerService for Grpc {
    type WorkStream = ReplyStream<WithLeases<pb::WorkResponse>>;

    async fn work(&self, request: Request<Streaming<pb::WorkRequest>>) -> Reply<Self::WorkStream> {
        let (broker, requests) = self.accept(request);
        reply_stream(broker.work(requests.map_err(Error::unreadable)).await?)
    }

    async fn pull(&self, request: Request<pb::PullRequest>) -> Reply<WithLeases<pb::PullResponse>> {
        let (broker, request) = self.accept(request);
        let leases = broker.pull(request).await?;
        Ok(WithLeases::new(leases.encoded, pb::PullResponse::default()).into())
    }

    async fn ack(&self, request: Request<pb::AckRequest>) -> Reply<pb::AckResponse> {
        let (broker, request) = self.accept(request);
        Ok(broker.ack(request).await?.into())
    }

    async fn nack(&self, request: Request<pb::NackRequest>) -> Reply<pb::NackResponse> {
        let (broker, request) = self.accept(request);
        Ok(broker.nack(request).await?.into())
    }

    async fn renew(&self, request: Request<pb::RenewRequest>) -> Reply<pb::RenewResponse> {
        let (broker, request) = self.accept(request);
        Ok(broker.renew(request).await?.into())
    }

    async fn release(&self, request: Request<pb::ReleaseRequest>) -> Reply<pb::ReleaseResponse> {
        let (broker, request) = self.accept(request);
        Ok(broker.release(request).await?.into())
    }
}
