//! Tests of whole nodes that need more than the public API: a simulated disk, small segments, or a shard's thread.

mod busy_shard;
#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../tests/it/storage/calls.rs"]
mod calls;
mod disk_faults;
mod distant_leader;
mod format_sample;
mod single_node;

use prost::Message;
use tokio::net::TcpListener;
use tonic::transport::{Server, server::TcpIncoming};

use crate::{
    cluster::{LocalShard, Node},
    proto::{Event, PushRequest},
    support::within,
    wire::{self, PushBatch, internal::Target},
};

fn shard_zero(node: &Node) -> LocalShard {
    node.shards().local(Target { shard: 0, generation: 0, count: 1 }).unwrap()
}

/// Pushes one event for key "k" of queue "q", and returns its id.
async fn push(node: &Node, payload: impl Into<Vec<u8>>) -> wire::Result<u64> {
    let event = Event { key: "k".into(), payload: payload.into().into(), ..Default::default() };
    let request = PushRequest { queue: "q".into(), events: vec![event], ..Default::default() };
    let batch = PushBatch::from_bytes(request.encode_to_vec().into())?;
    Ok(within("a push", shard_zero(node).push(batch)).await?.results[0].id)
}

/// Answers Raft's calls to `node` until the test ends.
fn serve_replication(node: &Node, listener: TcpListener) {
    let server = Server::builder().add_service(node.shards().replication_service());
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));
}
