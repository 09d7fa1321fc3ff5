//! Calls with a single request, on the client's shared connection, with or without retries.

use std::sync::Arc;

use http::uri::PathAndQuery;
use tokio::time::{Instant, sleep};
use tonic::{Status, Streaming};
#[cfg(feature = "cli")]
use tonic_health::pb as health;

use super::{Client, Error, ErrorKind, backoff::Backoff, connection::Connection};
use crate::{
    codec::Codec,
    proto::{BatchNumber, PushRequest, PushResult, PushStreamRequest, PushStreamResponse, Rpc},
};

#[cfg(feature = "cli")]
impl Rpc for health::HealthCheckRequest {
    const PATH: &str = "/grpc.health.v1.Health/Check";
    type Response = health::HealthCheckResponse;
}

impl Connection {
    pub async fn unary<R: Rpc>(&self, request: R) -> Result<R::Response, Status> {
        let (path, codec) = (PathAndQuery::from_static(R::PATH), Codec::default());
        Ok(self.grpc().await?.unary(self.request(request), path, codec).await?.into_inner())
    }
}

impl Client {
    /// Sends one push and never retries it. Returns, for each event, whether it was a duplicate or
    /// why it was refused. Most programs should use a [`Producer`](super::Producer) instead.
    pub async fn push_once(&self, request: PushRequest) -> Result<Vec<Result<bool, Error>>, Error> {
        let outcome = |result: PushResult| match result.error {
            Some(refusal) => Err(Error::from_refusal(refusal)),
            None => Ok(result.duplicate),
        };
        let response = self.try_once(async |to| to.unary(request).await).await??;
        Ok(response.results.into_iter().map(outcome).collect())
    }

    /// Sends an empty batch under this number to every shard of a queue, and never retries it. A
    /// batch with the same number that has not been stored by then never will be.
    pub async fn fence_batch(&self, queue: &str, number: BatchNumber) -> Result<(), Error> {
        let empty =
            PushStreamRequest { queue: queue.into(), batch: Some(number), ..<_>::default() };
        let call = async |to: Arc<Connection>| {
            let path = PathAndQuery::from_static("/keylane.v1.ProducerService/PushStream");
            let request = to.request(tokio_stream::once(empty));
            let opened = to.grpc().await?.streaming(request, path, Codec::default()).await?;
            let mut responses: Streaming<PushStreamResponse> = opened.into_inner();
            // The first response has only the stream's credit.
            responses.message().await?;
            responses.message().await?.ok_or_else(|| Status::unavailable("the stream has ended"))
        };
        self.try_once(call).await?.map(drop)
    }

    /// Runs the standard gRPC health check on the first server that accepts a connection.
    #[cfg(feature = "cli")]
    pub async fn is_serving(&self) -> Result<bool, Error> {
        use health::health_check_response::ServingStatus;

        let check = self.try_once(async |to| to.unary(health::HealthCheckRequest::default()).await);
        Ok(check.await??.status() == ServingStatus::Serving)
    }

    /// Makes a call once. The outer error means that the request was never sent.
    pub(super) async fn try_once<T, F: Future<Output = Result<T, Status>>>(
        &self,
        call: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<Result<T, Error>, Error> {
        let connection = self.shared_connection().await?;
        let result = self.await_response(&connection, call(connection.clone())).await;
        if result.as_ref().is_err_and(Error::is_outage) {
            self.drop_shared_connection().await;
        }
        Ok(result)
    }

    /// Makes an idempotent call, and retries it on the next server while servers are unavailable.
    /// It waits through an election, but fails as soon as no server can be reached.
    pub(super) async fn retry<T, F: Future<Output = Result<T, Status>>>(
        &self,
        call: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.timeout();
        let mut backoff = Backoff::default();
        // One extra, because the shared connection may have broken long before this call.
        let mut connections_left = self.address_count() + 1;
        loop {
            let error = match self.try_once(&call).await? {
                Err(error) if error.kind() == ErrorKind::Unavailable => error,
                result => return result,
            };
            connections_left -= usize::from(!error.is_from_server());
            if connections_left == 0 || Instant::now() >= deadline {
                return Err(error);
            }
            sleep(backoff.next()).await;
        }
    }
}
