//! The way to a shard's leader, whether it is on this node or on another.
//!
//! Between nodes, the streams have other names than in the public API: `Feed` is `PushStream`, `Attend` is `Work`,
//! and `Copy` is `Backup`. See `proto/keylane/replication/v1/shard.proto`.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, future::BoxFuture, stream};
use tokio::sync::{Mutex, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{LocalShard, RemoteShard, Shards, leader_cache::Location};
use crate::{
    proto::{BackupResponse, PushStreamResponse},
    raft::{ConnectionPool, Traffic},
    wire::{
        Call, Error, PushBatch, Responses, Result,
        internal::{AttendRequest, AttendResponse, CopyRequest, FeedRequest, Target},
    },
};

/// Reaches one partition of a queue, on the leader of its shard.
pub enum ShardClient {
    Local(LocalShard),
    Remote(RemoteShard),
}

/// The response to a batch that has been submitted.
pub type PendingPush = BoxFuture<'static, Result<PushStreamResponse>>;

impl Shards {
    /// Waits up to `timeout` for the shard to have a leader. `connections` is asked only if that is another node.
    pub async fn client(
        self: &Arc<Self>,
        target: Target,
        timeout: Duration,
        connections: impl FnOnce() -> ConnectionPool,
    ) -> Result<ShardClient> {
        Ok(match self.find_leader(target.shard, timeout).await? {
            Location::Here => ShardClient::Local(self.local(target)?),
            Location::At(address) => {
                let remote = RemoteShard::leader(self.clone(), connections(), target, address);
                ShardClient::Remote(remote)
            }
        })
    }
}

impl ShardClient {
    /// Runs `handler` on the shard's leader. If that is another node, the request is sent there, and that node's
    /// broker runs the same handler.
    pub async fn call<C: Call>(
        self,
        request: C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response>,
    ) -> Result<C::Response> {
        match self {
            Self::Local(shard) => handler(shard, request).await,
            Self::Remote(shard) => shard.call(request).await,
        }
    }

    /// Opens a stream of batches, which the shard stores in the order in which they are sent.
    pub fn push_stream(self) -> Result<PushStream> {
        let shard = match self {
            Self::Local(shard) => return Ok(PushStream::Local { shard, follows: false }),
            Self::Remote(shard) => shard,
        };
        let (batches, unsent) = mpsc::unbounded_channel();
        let (target, mut client) = (shard.target(), shard.grpc(Traffic::Calls)?);
        let open = async move { client.feed(UnboundedReceiverStream::new(unsent)).await };
        let responses = stream::once(shard.open(open)).try_flatten();
        let responses = responses.map_ok(|response| response.results.unwrap_or_default()).boxed();
        Ok(PushStream::Remote { target, batches, responses: Arc::new(Mutex::new(responses)) })
    }

    /// Opens a worker's stream. `first` holds its hello.
    pub async fn work(
        self,
        first: AttendRequest,
        rest: impl Stream<Item = AttendRequest> + Send + Unpin + 'static,
    ) -> Result<Responses<AttendResponse>> {
        match self {
            Self::Local(shard) => shard.work(first, rest),
            Self::Remote(shard) => {
                let mut client = shard.grpc(Traffic::Workers)?;
                shard.open(client.attend(stream::iter([first]).chain(rest))).await
            }
        }
    }

    /// Streams a snapshot of the whole shard.
    pub async fn backup(self) -> Result<Responses<BackupResponse>> {
        match self {
            Self::Local(shard) => shard.backup().await,
            Self::Remote(shard) => {
                let request = CopyRequest { shard: shard.target().shard };
                let mut client = shard.grpc(Traffic::Calls)?;
                let chunks = shard.open(client.copy(request)).await?;
                Ok(chunks.map_ok(|chunk| chunk.piece.unwrap_or_default()).boxed())
            }
        }
    }
}

/// One producer's batches for one partition.
pub enum PushStream {
    Local {
        shard: LocalShard,
        /// Whether a batch has been sent before.
        follows: bool,
    },
    Remote {
        target: Target,
        /// The credit of the producer's stream bounds this.
        batches: mpsc::UnboundedSender<FeedRequest>,
        responses: Arc<Mutex<Responses<PushStreamResponse>>>,
    },
}

impl PushStream {
    /// Returns once the batch is queued. The responses must be awaited in the order of their batches.
    pub async fn send(&mut self, batch: PushBatch) -> Result<PendingPush> {
        match self {
            Self::Local { shard, follows } => {
                shard.push_on_stream(batch, std::mem::replace(follows, true)).await
            }
            Self::Remote { target, batches, responses } => {
                _ = batches.send(FeedRequest { target: Some(*target), batch: batch.into_bytes() });
                let responses = responses.clone();
                let ended = || Err(Error::unavailable("a shard's leader has stopped: try again"));
                Ok(async move { responses.lock().await.next().await.unwrap_or_else(ended) }.boxed())
            }
        }
    }
}
