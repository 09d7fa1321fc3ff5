//! A whole node, with Raft and its threads, on a disk that loses power, fills up and fails to sync.

use std::sync::Arc;

use keylane::proto as pb;
use keylane_storage::{Disk, Options, Storage, simulated::SimulatedDisk};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Code,
    transport::{Server, server::TcpIncoming},
};

use super::calls::{Calls, event};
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
    _carrying: AbortOnDropHandle<()>,
}

impl ServedNode {
    async fn on(disk: &SimulatedDisk) -> Self {
        Self::start(disk.mount()).await
    }

    pub async fn start(disk: Arc<dyn Disk>) -> Self {
        let options = Options { segment_bytes: SEGMENT, ..Default::default() };
        let storage = Storage::open(disk, options).unwrap();
        let (sender, freight) = mpsc::unbounded_channel();
        let mut options = ReplicaOptions::new("");
        options.freight = Some(sender);
        let node = Node::spawn(storage, options).await.unwrap();
        within("the node", node.shard_zero().status.clone().wait_for(|status| status.ready))
            .await
            .unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let broker = Broker::new(node.shards(), Default::default());
        let routes = api::grpc::routes(&broker);
        let _carrying = AbortOnDropHandle::new(tokio::spawn(broker.carry_freight(freight)));
        let serving = Server::builder().add_routes(routes).serve_with_incoming(incoming);
        let _serving = AbortOnDropHandle::new(tokio::spawn(serving));
        Self { node, calls: Calls::to(&address).await, address, _serving, _carrying }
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

/// Pushes until the disk is full. Returns the stored events, sorted.
async fn fill(calls: &Calls, event: impl Fn(&str) -> pb::Event) -> Vec<String> {
    let mut stored = Vec::new();
    let refusal = loop {
        match calls.push_events(vec![event(&large(stored.len()))]).await {
            Ok(_) => stored.push(large(stored.len())),
            Err(refusal) => break refusal,
        }
    };
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.message().contains("disk is full") && stored.len() > 100, "{}", stored.len());
    stored.sort();
    stored
}

#[tokio::test]
async fn a_full_disk_refuses_pushes_lets_acks_through_and_recovers_by_itself() {
    let disk = SimulatedDisk::new(3, 32 * SEGMENT);
    let ServedNode { calls, .. } = &ServedNode::on(&disk).await;
    let stored = fill(calls, event).await;
    assert_eq!(calls.drain().await, stored);
    eventually("pushes to resume", async || calls.push(&["a:1"]).await.ok()).await;
}

#[tokio::test]
async fn a_disk_that_is_full_of_timers_can_be_drained() {
    let disk = SimulatedDisk::new(5, 32 * SEGMENT);
    let ServedNode { calls, .. } = &ServedNode::on(&disk).await;
    let after = pb::timer::When::After(prost_types::Duration { seconds: 5, nanos: 0 });
    let timer = pb::Timer { name: String::new(), when: Some(after) };
    let stored = fill(calls, |text| pb::Event { timer: Some(timer.clone()), ..event(text) }).await;
    let mut fired = Vec::new();
    while fired.len() < stored.len() {
        let more = async || Some(calls.drain().await).filter(|it| !it.is_empty());
        fired.extend(eventually("more timers to fire", more).await);
    }
    fired.sort();
    assert_eq!(fired, stored);
}

#[tokio::test]
async fn a_pipeline_drains_a_full_disk() {
    let disk = SimulatedDisk::new(6, 32 * SEGMENT);
    let ServedNode { calls, address, .. } = &ServedNode::on(&disk).await;
    calls.admin.create_queue("next", &[("max_attempts", "1")]).await.unwrap();
    let stored = fill(calls, event).await;
    let client = keylane::Client::connect(address).await.unwrap();
    let first = client
        .worker("q")
        .max_inbox(1)
        .run(async |event| Ok(event.emit("next", event.key(), event.payload().clone())?));
    let (sender, mut arrivals) = mpsc::unbounded_channel();
    let second = client.worker("next").run(move |event| {
        let text = format!("{}:{}", event.key(), String::from_utf8_lossy(event.payload()));
        std::future::ready(sender.send(text).map_err(keylane::Failure::new))
    });
    let _workers = [tokio::spawn(first), tokio::spawn(second)].map(AbortOnDropHandle::new);
    let mut arrived = Vec::new();
    while arrived.len() < stored.len() {
        arrived.extend(within("an emitted event", arrivals.recv()).await);
    }
    arrived.sort();
    assert_eq!(arrived, stored);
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
