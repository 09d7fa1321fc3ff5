//! A whole node, with Raft and its threads, on a disk that loses power, fills up and fails to sync.

use std::sync::Arc;

use keylane::cluster::{Node, NodeOptions};
use keylane::proto::{
    admin_service_server::AdminServiceServer, backup_service_server::BackupServiceServer,
};
use keylane::server::grpc;
use keylane::server::grpc::hot::{
    producer_service_server::ProducerServiceServer, worker_service_server::WorkerServiceServer,
};
use keylane_storage::{Disk, Options, Storage, simulated::SimulatedDisk};
use tokio_stream::wrappers::TcpListenerStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use super::Calls;
use crate::support::{eventually, within};

const SEGMENT: u64 = 32 << 10;

pub struct Host {
    node: Node,
    pub address: String,
    pub calls: Calls,
    _serving: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl Host {
    async fn on(disk: &SimulatedDisk) -> Self {
        Self::start(disk.mount()).await
    }

    pub async fn start(disk: Arc<dyn Disk>) -> Self {
        let options = Options { segment_bytes: SEGMENT, ..Default::default() };
        let storage = Storage::open(disk, options).unwrap();
        let node = Node::spawn(storage, NodeOptions::new("")).await.unwrap();
        within("the node", node.status().wait_for(|status| status.ready)).await.unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let incoming =
            futures_util::TryStreamExt::inspect_ok(TcpListenerStream::new(listener), |socket| {
                socket.set_nodelay(true).unwrap();
            });
        let serving = tonic::transport::Server::builder()
            .add_service(ProducerServiceServer::new(grpc::Producer::new(node.handle())))
            .add_service(WorkerServiceServer::new(grpc::Worker::new(node.handle())))
            .add_service(AdminServiceServer::new(grpc::Admin::new(node.handle())))
            .add_service(BackupServiceServer::new(Backups(node.copier())))
            .add_service(keylane::proto::cluster_service_server::ClusterServiceServer::new(
                node.admin(),
            ))
            .serve_with_incoming(incoming);
        let _serving = AbortOnDropHandle::new(tokio::spawn(serving));
        Self { node, calls: Calls::to(&address).await, address, _serving }
    }
}

#[tokio::test]
async fn a_power_loss_takes_nothing_that_was_confirmed() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let (mut confirmed, mut in_doubt) = (Vec::new(), Vec::new());
    for round in 0..12 {
        let Host { calls, .. } = &Host::on(&disk).await;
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
        let host = Host::on(&disk).await;
        host.calls.push(&["a:1", "b:1"]).await.unwrap();
        let leases = host.calls.pull().await;
        disk.fail_sync_after(Some(0));
        assert_eq!(host.calls.push(&["a:2"]).await.unwrap_err().code(), Code::Unavailable);
        // The disk works again, and is not trusted again.
        assert_eq!(host.calls.push(&["a:3"]).await.unwrap_err().code(), Code::Unavailable);
        assert!(host.calls.ack(&leases[0], None).await.is_err());
        let failure = within("the node to stop", host.node.failed()).await.to_string();
        assert!(failure.contains("fsync of"), "{failure}");

        // Without a reboot, the cache still has what the disk never got.
        if power_lost {
            disk.lose_power()
        } else {
            disk.kill()
        }
        Host::on(&disk).await.calls.push(&["a:2"]).await.unwrap();
        disk.lose_power();
        let Host { calls, .. } = &Host::on(&disk).await;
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
    let Host { calls, .. } = &Host::on(&disk).await;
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
    let Host { calls, node, .. } = &Host::on(&disk).await;
    let mut stored: Vec<_> = (0..60).map(large).collect();
    for events in stored.chunks(6) {
        calls.push(events).await.unwrap();
    }
    let has_ballast =
        || disk.files().iter().any(|(name, size)| name == "ballast" && *size > 2 * SEGMENT);
    eventually("the ballast", async || has_ballast().then_some(())).await;
    disk.leave_free(Some(0));
    within("the disk to count as full", node.status().wait_for(|it| it.disk_full)).await.unwrap();
    assert_eq!(calls.push(&["a:1"]).await.unwrap_err().code(), Code::ResourceExhausted);
    stored.sort();
    assert_eq!(calls.drain().await, stored);
    eventually("pushes to resume", async || calls.push(&["a:1"]).await.ok()).await;
}

/// Shard 0 by itself.
struct Backups(keylane::cluster::Copier);

#[tonic::async_trait]
impl keylane::proto::backup_service_server::BackupService for Backups {
    type BackupStream = tokio_stream::wrappers::ReceiverStream<
        Result<keylane::proto::BackupResponse, tonic::Status>,
    >;

    async fn backup(
        &self,
        _: tonic::Request<keylane::proto::BackupRequest>,
    ) -> Result<tonic::Response<Self::BackupStream>, tonic::Status> {
        self.0.clone().copy().await.map(Into::into)
    }
}
