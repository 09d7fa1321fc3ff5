//! What `benches/raft.rs` needs to call a shard without gRPC. This is not a stable API.

use std::{path::Path, sync::Arc};

use prost::Message;

pub use crate::raft::Requests;
use crate::{
    cluster::{LocalShard, Node},
    proto::{AckRequest, AckResponse, PullRequest, PullResponse, PushRequest},
    raft::{ReplicaOptions, ShardHandle},
    wire::{PushBatch, internal::PullPart},
};

/// Makes calls to one shard, and panics if one fails.
#[derive(Clone)]
pub struct ShardCaller {
    handle: ShardHandle,
    _node: Option<Arc<Node>>,
}

impl ShardCaller {
    /// Calls shard 0 of a single server, which runs on `data` until the last clone is dropped.
    pub async fn with_raft(data: &Path) -> Self {
        let node = Node::open(ReplicaOptions::new(data)).await.expect("the node starts");
        Self { handle: node.shard_zero().handle.clone(), _node: Some(Arc::new(node)) }
    }

    /// Calls a shard that the benchmark runs itself, with the requests from the returned channel.
    pub fn without_raft() -> (Self, Requests) {
        let (handle, requests) = ShardHandle::channel();
        (Self { handle, _node: None }, requests)
    }

    pub async fn push(&self, request: PushRequest) {
        let batch = PushBatch::from_bytes(request.encode_to_vec().into()).expect("a valid push");
        self.shard().push(batch).await.expect("the push succeeds");
    }

    pub async fn pull(&self, request: PullRequest) -> PullResponse {
        let leases = self.shard().pull(PullPart { pull: Some(request), accompanied: false }).await;
        PullResponse::decode(leases.expect("the pull succeeds").encoded).expect("valid leases")
    }

    pub async fn ack(&self, request: AckRequest) -> AckResponse {
        self.shard().ack(request).await.expect("the ack succeeds")
    }

    fn shard(&self) -> LocalShard {
        LocalShard::without_replica(self.handle.clone())
    }
}
