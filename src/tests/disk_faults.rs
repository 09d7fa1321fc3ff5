//! A whole node, with Raft and its threads, on a disk that loses power, fills up and fails to sync.

use std::sync::Arc;

use keylane_storage::{Disk, Options, Storage, simulated::SimulatedDisk};
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Code,
    transport::{Server, server::TcpIncoming},
};

use super::calls::Calls;
use crate::{
    api,
    broker::Broker,
    cluster::Node,
    raft::ReplicaOptions,
    support::{eventually, within},
};

const SEGMENT: u64 = 32 << 10;

/// A node that serves gRPC on a port of its own.
pub struct ServedNode {
    node: Node,
    pub address: String,
    pub calls: Calls,
    _serving: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl ServedNode {
    async fn on(disk: &SimulatedDisk) -> Self {
        Self::start(disk.mount()).await
    }

    pub async fn start(disk: Arc<dyn Disk>) -> Self {
        let options = Options { segment_bytes: SEGMENT, ..Default::default() };
        let storage = Storage::open(disk, options).unwrap();
        let node = Node::spawn(storage, ReplicaOptions::new("")).await.unwrap();
        within("the node", node.shard_zero().status.clone().wait_for(|status| status.ready))
            .await
            .unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let routes = api::grpc::routes(&Broker::new(node.shards(), Default::default()));
        let serving = Server::builder().add_routes(routes).serve_with_incoming(incoming);
        let _serving = AbortOnDropHandle::new(tokio::spawn(serving));
        Self { node, calls: Calls::to(&address).await, address, _serving }
    }
}

#[tokio::test]
async fn a_power_loss_takes_nothing_that_was_confirmed() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let (mut confirmed, mut in_doubt) = (Vec::new(), Vec::new());
    for round in 0..12 {
        let ServedNode { calls, .. } = &ServedNode::on(&disk).await;
        let mut found = if round > 0 { calls.drain().await } else { Vec::new() };
        found.retain(|event| !in_doubt.contains(event));
        assert_eq!(found, confirmed, "round {round}");

        confirmed = vec![format!("a:{round}")];
        calls.push(&confirmed).await.unwrap();
        disk.kill_after(Some(round));
        for number in 0.. {
            in_doubt = vec![format!("a:{round}.{number}")];
            if calls.push(&in_doubt).await.is_err() {
                break;
            }
            confirmed.append(&mut in_doubt);
        }
        disk.lose_power();
    }
}

#[tokio::test]
async fn a_failed_sync_confirms_nothing_more_and_a_retry_is_stored_once() {
    for power_lost in [false, true] {
        let disk = SimulatedDisk::new(2, 1 << 30);
        let served = ServedNode::on(&disk).await;
        served.calls.push(&["a:1", "b:1"]).await.unwrap();
        let leases = served.calls.pull().await;
        disk.fail_sync_after(Some(0));
        assert_eq!(served.calls.push(&["a:2"]).await.unwrap_err().code(), Code::Unavailable);
        // The disk works again, and is not trusted again.
        assert_eq!(served.calls.push(&["a:3"]).await.unwrap_err().code(), Code::Unavailable);
        assert!(served.calls.ack(&leases[0], None).await.is_err());
        let failure =
            within("the node to stop", served.node.shard_zero().failed()).await.to_string();
        assert!(failure.contains("fsync of"), "{failure}");

        // Without a reboot, the cache still has what the disk never got.
        if power_lost {
            disk.lose_power()
        } else {
            disk.kill()
        }
        ServedNode::on(&disk).await.calls.push(&["a:2"]).await.unwrap();
        disk.lose_power();
        let ServedNode { calls, .. } = &ServedNode::on(&disk).await;
        for lease in leases {
            calls.release(lease).await;
        }
        assert_eq!(calls.drain().await, ["a:1", "a:2", "b:1"]);
    }
}

fn large(number: usize) -> String {
    format!("k{}:{number:04000}", number % 7)
}

#[tokio::test]
async fn a_full_disk_refuses_pushes_lets_acks_through_and_recovers_by_itself() {
    let disk = SimulatedDisk::new(3, 32 * SEGMENT);
    let ServedNode { calls, .. } = &ServedNode::on(&disk).await;
    let mut stored = Vec::new();
    let refusal = loop {
        match calls.push(&[large(stored.len())]).await {
            Ok(_) => stored.push(large(stored.len())),
            Err(refusal) => break refusal,
        }
    };
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.message().contains("disk is full") && stored.len() > 100, "{}", stored.len());
    stored.sort();
    assert_eq!(calls.drain().await, stored);
    eventually("pushes to resume", async || calls.push(&["a:1"]).await.ok()).await;
}

#[tokio::test]
async fn a_disk_that_something_else_has_filled_can_still_be_drained() {
    let disk = SimulatedDisk::new(4, 1 << 30);
    let ServedNode { calls, node, .. } = &ServedNode::on(&disk).await;
    let mut stored: Vec<_> = (0..60).map(large).collect();
    for events in stored.chunks(6) {
        calls.push(events).await.unwrap();
    }
    let has_ballast =
        || disk.files().iter().any(|(name, size)| name == "ballast" && *size > 2 * SEGMENT);
    eventually("the ballast", async || has_ballast().then_some(())).await;
    disk.leave_free(Some(0));
    within(
        "the disk to count as full",
        node.shard_zero().status.clone().wait_for(|it| it.disk_full),
    )
    .await
    .unwrap();
    assert_eq!(calls.push(&["a:1"]).await.unwrap_err().code(), Code::ResourceExhausted);
    stored.sort();
    assert_eq!(calls.drain().await, stored);
    eventually("pushes to resume", async || calls.push(&["a:1"]).await.ok()).await;
}
