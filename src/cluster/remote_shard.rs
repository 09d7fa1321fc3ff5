//! Calls to a shard on another node. Every call that a node makes for a client goes through here.

use std::{
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use keylane_core::limits::REPLICATION_BYTES;
use prost::Message;
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Response, Status, Streaming, transport::Channel};

use super::Shards;
use crate::{
    codec::Codec,
    raft::{ConnectionPool, Leader, Traffic},
    wire::{
        Call, Error, Responses, Result,
        internal::{CallRequest, Target, shard_service_client::ShardServiceClient},
    },
};

/// How long a call waits for an election to end. A planned change of leader takes far less.
pub const LEADER_WAIT: Duration = Duration::from_secs(1);
/// How long to wait for the last responses of a leader that has stepped down.
const LAST_RESPONSES: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct RemoteShard {
    shards: Arc<Shards>,
    connections: ConnectionPool,
    target: Target,
    address: String,
    /// Whether calls end when that node stops leading. This node can tell only for shard 0, which it always holds.
    watch_leader: bool,
}

impl RemoteShard {
    /// The node at `address` is thought to lead the target's shard.
    pub(super) fn leader(
        shards: Arc<Shards>,
        connections: ConnectionPool,
        target: Target,
        address: String,
    ) -> Self {
        Self { shards, connections, target, address, watch_leader: target.shard == 0 }
    }

    /// For a call that any node can answer, whatever it leads.
    pub fn node(shards: Arc<Shards>, address: String) -> Self {
        let connections = shards.connections.clone();
        Self { shards, connections, target: Target::default(), address, watch_leader: false }
    }

    pub(super) fn target(&self) -> Target {
        self.target
    }

    pub(super) fn grpc(&self, traffic: Traffic) -> Result<ShardServiceClient<Channel>> {
        let client = ShardServiceClient::new(self.connections.to(&self.address, traffic)?);
        Ok(client.max_decoding_message_size(REPLICATION_BYTES))
    }

    /// Makes a unary call for this shard alone.
    pub async fn call<C: Call>(&self, request: C) -> Result<C::Response> {
        let mut encoded = Vec::with_capacity(request.size());
        request.write(&mut encoded);
        drop(request);
        let (target, kind, request) = (Some(self.target), C::KIND.into(), encoded.into());
        let mut client = self.grpc(Traffic::Calls)?;
        let response = self.send(client.call(CallRequest { target, kind, request })).await?;
        Ok(Message::decode(response.response).map_err(|it| Status::internal(it.to_string()))?)
    }

    /// Repeats a client's call on that node's public API. The call may be unary or have a stream of responses.
    pub async fn forward<Q, R>(
        self,
        path: &'static str,
        request: Request<Q>,
    ) -> Result<Responses<R>>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let channel = self.connections.to(&self.address, Traffic::Calls)?;
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(usize::MAX);
        let call = async move {
            client.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
            let path = http::uri::PathAndQuery::from_static(path);
            client.server_streaming(request, path, Codec::default()).await
        };
        self.open(call).await
    }

    /// Opens a stream of responses, which ends with an error if the leader is lost.
    pub(super) async fn open<T: 'static>(
        self,
        call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
    ) -> Result<Responses<T>> {
        let (responses, mut deposed) = (self.send(call).await?, Some(self.deposed().boxed()));
        let mut responses = responses.map_err(move |status| self.failed(status));
        let watched = stream::poll_fn(move |context| {
            let Some(leader) = &mut deposed else { return Poll::Ready(None) };
            if let Poll::Ready(next) = responses.poll_next_unpin(context) {
                return Poll::Ready(next);
            }
            ready!(leader.poll_unpin(context));
            deposed = None;
            Poll::Ready(Some(Err(leader_changed())))
        });
        Ok(watched.boxed())
    }

    async fn send<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
        let mut deposed = pin!(self.deposed());
        let status = tokio::select! {
            response = call => match response {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            },
            () = &mut deposed => return Err(leader_changed()),
        };
        if self.watch_leader && !is_answer(&status) {
            // The client's next try would fail before the election, and will succeed right after it.
            _ = timeout(LEADER_WAIT, deposed).await;
        }
        Err(self.failed(status))
    }

    /// Completes once that node no longer leads. A leader that hangs or is cut off closes no connection, so calls
    /// to it would otherwise wait for the keepalive.
    fn deposed(&self) -> impl Future<Output = ()> + Send + use<> {
        let watched = self.watch_leader.then(|| (self.shards.status(), self.address.clone()));
        async move {
            let Some((mut status, address)) = watched else { return std::future::pending().await };
            let leader = Leader::At(address);
            drop(status.wait_for(|status| status.leader != leader).await);
            sleep(LAST_RESPONSES).await;
        }
    }

    /// Returns the error to give the client, and forgets the leader or the connection if either is to blame.
    fn failed(&self, status: Status) -> Error {
        let (shard, address, answered) = (self.target.shard, &self.address, is_answer(&status));
        if !answered || status.code() == Code::Unavailable {
            self.shards.forget_leader(shard, address);
        }
        if answered {
            // A copy, without the other node's response headers.
            let details = status.details().to_vec().into();
            return Status::with_details(status.code(), status.message(), details).into();
        }
        self.connections.failed(address, status);
        Error::unavailable(format!(
            "the leader of shard {shard}, at {address}, cannot be reached: try again, or see \
             `keylane cluster status`"
        ))
    }
}

/// Whether the other node chose this status, and it is not the result of a broken connection.
fn is_answer(status: &Status) -> bool {
    use Code::{Aborted, DataLoss, ResourceExhausted, Unavailable, Unimplemented};
    let chosen = [Aborted, DataLoss, ResourceExhausted, Unavailable, Unimplemented];
    let from_transport = std::error::Error::source(status).is_some();
    !status.details().is_empty() || (!from_transport && chosen.contains(&status.code()))
}

pub fn leader_changed() -> Error {
    Error::unavailable("the leader has changed: try again, or see `keylane cluster status`")
}
