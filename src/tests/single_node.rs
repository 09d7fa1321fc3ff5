//! A node by itself: what its driver promises about restarts, checkpoints and a failing disk.

use std::{path::Path, time::Duration};

use keylane::{
    cluster::{Error, Node, NodeOptions},
    codec::{Decode, Encode},
    proto::{
        Ack, AckRequest, Event, Lease, PullRequest, PullResponse, PushRequest, Release,
        ReleaseRequest,
    },
    server::grpc::hot::{
        producer_service_server::ProducerService, worker_service_server::WorkerService,
    },
    server::grpc::{Producer, Worker},
};
use keylane_storage::{Directory, Storage, simulated::SimulatedDisk};
use tempfile::TempDir;
use tonic::{Code, Request, Status};

use crate::support::{eventually, within};

const SEGMENT: u64 = 64 << 10;

fn options(data: &Path) -> NodeOptions {
    let mut options = NodeOptions::new(data);
    options.storage.segment_bytes = SEGMENT;
    options
}

async fn open(data: &TempDir) -> Node {
    Node::open(options(data.path())).await.unwrap()
}

async fn on(disk: &SimulatedDisk) -> Node {
    let options = options(Path::new(""));
    let storage = Storage::open(disk.mount(), options.storage.clone()).unwrap();
    Node::spawn(storage, options).await.unwrap()
}

async fn push(node: &Node, payload: impl Into<Vec<u8>>) -> Result<u64, Status> {
    let event = Event { key: "k".into(), payload: payload.into().into(), ..Default::default() };
    let request = PushRequest { queue: "q".into(), events: vec![event], ..Default::default() };
    let producer = Producer::new(node.handle());
    Ok(within("a push", producer.push(Request::new(request.into()))).await?.get_ref().results[0].id)
}

async fn pull(node: &Node) -> Lease {
    let request = PullRequest {
        queue: "q".into(),
        max_events_per_key: 100,
        wait: Duration::from_secs(60).try_into().ok(),
        ..Default::default()
    };
    let pulled = Worker::new(node.handle()).pull(Request::new(request)).await.unwrap();
    let mut encoded = Vec::new();
    pulled.get_ref().write(&mut encoded);
    PullResponse::read(encoded.into()).unwrap().leases.remove(0)
}

async fn ack(node: &Node, lease: &Lease) {
    let through_id = lease.events.last().unwrap().id;
    let ack = Ack { key: lease.key.clone(), token: lease.token, through_id, state: None };
    let request = Request::new(AckRequest { queue: "q".into(), acks: vec![ack] });
    let answer = Worker::new(node.handle()).ack(request).await.unwrap();
    assert!(answer.get_ref().stale.is_empty());
}

fn payloads(lease: &Lease) -> Vec<&str> {
    lease.events.iter().map(|event| str::from_utf8(&event.payload).unwrap()).collect()
}

fn size(directory: &Path) -> u64 {
    let entries = std::fs::read_dir(directory).unwrap().flatten();
    let sizes = entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path())));
    sizes.map(|(about, path)| if about.is_dir() { size(&path) } else { about.len() }).sum()
}

#[tokio::test]
async fn restart_keeps_events_and_raises_tokens_with_or_without_a_checkpoint() {
    let data = TempDir::new().unwrap();
    let node = open(&data).await;
    push(&node, "acked").await.unwrap();
    let mut last = pull(&node).await;
    ack(&node, &last).await;
    let mut expected = Vec::new();
    drop(node);
    for (clean, payload) in [(true, "a"), (false, "b"), (false, "c"), (true, "d"), (true, "e")] {
        let node = open(&data).await;
        push(&node, payload).await.unwrap();
        expected.push(payload);
        // The last lease has outlasted the restart.
        let release = Release { key: last.key.clone(), token: last.token, ..Default::default() };
        let request = Request::new(ReleaseRequest { queue: "q".into(), leases: vec![release] });
        Worker::new(node.handle()).release(request).await.unwrap();
        let lease = pull(&node).await;
        assert_eq!(payloads(&lease), expected);
        assert!(lease.token > last.token);
        last = lease;
        if clean {
            node.stop().await.unwrap();
        }
    }
}

#[tokio::test]
async fn directory_is_refused_to_a_second_node_until_the_first_has_stopped() {
    let data = TempDir::new().unwrap();
    let first = open(&data).await;
    let second = Node::open(options(data.path())).await;
    assert!(matches!(second.err(), Some(Error::Storage(keylane_storage::Error::Refused(_)))));
    first.stop().await.unwrap();
    assert_eq!(push(&first, "late").await.unwrap_err().code(), Code::Unavailable);
    push(&open(&data).await, "again").await.unwrap();
}

#[tokio::test]
async fn finished_events_give_their_space_back_without_a_restart() {
    let data = TempDir::new().unwrap();
    let node = open(&data).await;
    for _ in 0..64 {
        push(&node, vec![7; SEGMENT as usize]).await.unwrap();
    }
    assert!(size(data.path()) >= 64 * SEGMENT);
    let mut left = 64;
    while left > 0 {
        let lease = pull(&node).await;
        ack(&node, &lease).await;
        left -= lease.events.len();
    }
    eventually("segments to go", async || (size(data.path()) < 16 * SEGMENT).then_some(())).await;
}

#[tokio::test]
async fn failed_sync_stops_the_node_and_confirms_nothing() {
    let disk = SimulatedDisk::new(1, 1 << 30);
    let node = on(&disk).await;
    push(&node, "before").await.unwrap();
    let (worker, wait) = (Worker::new(node.handle()), Duration::from_secs(60).try_into().ok());
    let _leased = pull(&node).await;
    let request = Request::new(PullRequest { queue: "q".into(), wait, ..Default::default() });
    let mut waiting = worker.pull(request);
    assert!(futures_util::poll!(&mut waiting).is_pending());
    push(&node, "behind the pull").await.unwrap();
    disk.fail_sync_after(Some(0));
    // The sync that fails may be one of storage's own, after this push.
    let mut confirmed = 2;
    while push(&node, "around").await.is_ok() {
        confirmed += 1;
    }
    let failure = within("the node to fail", node.failed()).await;
    assert!(matches!(failure, Error::Storage(keylane_storage::Error::Stopped(_))), "{failure}");
    let told = within("the pull to end", waiting).await.unwrap_err();
    assert!(told.message().starts_with(&failure.to_string()), "{told}");
    assert_eq!(push(&node, "after").await.unwrap_err().code(), Code::Unavailable);
    assert!(!node.status().borrow().ready);

    disk.lose_power();
    let lease = pull(&on(&disk).await).await;
    assert!((confirmed..=confirmed + 1).contains(&lease.events.len()), "{:?}", payloads(&lease));
}

#[tokio::test]
async fn full_disk_refuses_pushes_takes_acks_and_recovers_by_itself() {
    let disk = SimulatedDisk::new(2, 1 << 30);
    let node = on(&disk).await;
    push(&node, "before").await.unwrap();
    disk.leave_free(Some(SEGMENT));
    within("a full disk", node.status().wait_for(|status| status.disk_full)).await.unwrap();
    assert_eq!(push(&node, "refused").await.unwrap_err().code(), Code::ResourceExhausted);
    ack(&node, &pull(&node).await).await;

    disk.leave_free(None);
    within("room", node.status().wait_for(|status| !status.disk_full)).await.unwrap();
    push(&node, "after").await.unwrap();
    assert_eq!(payloads(&pull(&node).await), ["after"]);
}

#[tokio::test]
async fn data_without_an_identity_becomes_a_single_server_but_never_a_member() {
    let data = TempDir::new().unwrap();
    push(&open(&data).await, "kept").await.unwrap();
    let disk = Directory::open(data.path()).unwrap().shard(0).unwrap();
    let store = keylane_storage::Store::open(disk, Default::default()).unwrap();
    store.save_vote(Default::default()).unwrap();
    drop(store);

    let mut seeded = options(data.path());
    seeded.seeds = vec!["127.0.0.1:1".into()];
    assert!(matches!(Node::open(seeded).await.err(), Some(Error::Refused(_))));
    assert_eq!(payloads(&pull(&open(&data).await).await), ["kept"]);
}
