//! A single node through restarts, checkpoints and a failing disk.

use std::{path::Path, pin::pin, time::Duration};

use futures_util::poll;
use keylane_core::catalog::CatalogChange;
use keylane_storage::{Directory, Storage, simulated::SimulatedDisk};
use prost::Message;
use tempfile::TempDir;
use tonic::Code;

use super::{push, shard_zero};
use crate::{
    cluster::Node,
    proto::{Ack, AckRequest, Lease, PullRequest, PullResponse, Release, ReleaseRequest},
    raft::{Error, ReplicaOptions, ShardHandle},
    support::{copy_folder, eventually, within},
    wire::{self, internal::PullPart},
};

const SEGMENT: u64 = 64 << 10;

fn options(data: &Path) -> ReplicaOptions {
    let mut options = ReplicaOptions::new(data);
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

async fn try_pull(node: &Node, max_events_per_key: u32) -> Result<Vec<Lease>, wire::Error> {
    let wait = Duration::from_secs(60).try_into().ok();
    let pull = PullRequest { queue: "q".into(), max_events_per_key, wait, ..Default::default() };
    let leases = shard_zero(node).pull(PullPart { pull: Some(pull), accompanied: false }).await?;
    Ok(PullResponse::decode(leases.encoded).unwrap().leases)
}

async fn pull(node: &Node) -> Lease {
    try_pull(node, 100).await.unwrap().remove(0)
}

async fn ack(node: &Node, lease: &Lease) {
    let through_id = lease.events.last().unwrap().id;
    let ack = Ack { key: lease.key.clone(), token: lease.token, through_id, ..Default::default() };
    let request = AckRequest { queue: "q".into(), acks: vec![ack] };
    let answer = shard_zero(node).ack(request).await.unwrap();
    assert!(answer.stale.is_empty());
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
        let request = ReleaseRequest { queue: "q".into(), leases: vec![release] };
        shard_zero(&node).release(request).await.unwrap();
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
    let _leased = pull(&node).await;
    let mut waiting = Box::pin(try_pull(&node, 0));
    assert!(poll!(&mut waiting).is_pending());
    push(&node, "behind the pull").await.unwrap();
    disk.fail_sync_after(Some(0));
    // The sync that fails may be one of storage's own, after this push.
    let mut confirmed = 2;
    while push(&node, "around").await.is_ok() {
        confirmed += 1;
    }
    let failure = within("the node to fail", node.shard_zero().failed()).await;
    assert!(matches!(failure, Error::Storage(keylane_storage::Error::Stopped(_))), "{failure}");
    let told = within("the pull to end", waiting).await.unwrap_err();
    assert!(told.message().starts_with(&failure.to_string()), "{told:?}");
    assert_eq!(push(&node, "after").await.unwrap_err().code(), Code::Unavailable);
    assert!(!node.shard_zero().status.borrow().ready);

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
    within("a full disk", node.shard_zero().status.clone().wait_for(|status| status.disk_full))
        .await
        .unwrap();
    assert_eq!(push(&node, "refused").await.unwrap_err().code(), Code::ResourceExhausted);
    ack(&node, &pull(&node).await).await;

    disk.leave_free(None);
    within("room", node.shard_zero().status.clone().wait_for(|status| !status.disk_full))
        .await
        .unwrap();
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
    let seed = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    seeded.seeds = vec![seed.local_addr().unwrap().to_string()];
    assert!(matches!(Node::open(seeded).await.err(), Some(Error::Refused(_))));
    assert_eq!(payloads(&pull(&open(&data).await).await), ["kept"]);
}

#[tokio::test]
async fn a_start_does_not_wait_for_shards_that_it_discards() {
    let data = tempfile::tempdir().unwrap();
    let folder = |shard: u32| data.path().join(format!("shard-{shard}"));
    let node = Node::open(ReplicaOptions::new(data.path())).await.unwrap();
    node.ready().await.unwrap();
    node.shards().grow(1).await.unwrap();
    // As after a crash: shards 2 to 5 exist on disk, never entered the plan, and the next growth abandoned them.
    for count in [4, 1] {
        node.shards().change_catalog(CatalogChange::ReserveShards(count)).await.unwrap();
    }
    node.stop().await.unwrap();
    drop(node);
    for shard in 2..=5 {
        copy_folder(&folder(1), &folder(shard));
    }

    let node = Node::open(ReplicaOptions::new(data.path())).await.unwrap();
    let mut ready = pin!(futures_util::future::maybe_done(node.ready()));
    _ = poll!(&mut ready);
    let gone = async || (2..=5).all(|shard| !folder(shard).exists()).then_some(());
    eventually("the shards to be discarded", gone).await;
    within("the start", &mut ready).await;
    ready.take_output().unwrap().unwrap();
    assert_eq!(node.shards().pool_statuses().iter().map(|it| it.shard).collect::<Vec<_>>(), [1]);
}

#[tokio::test]
async fn a_stopped_node_does_not_wait_for_an_election() {
    let data = tempfile::tempdir().unwrap();
    let node = open(&data).await;
    node.ready().await.unwrap();
    node.stop().await.unwrap();
    let shards = node.shards();
    let found = within("the refusal", shards.find_leader(0, Duration::from_secs(3600))).await;
    assert_eq!(found.err(), Some(ShardHandle::stopped()));
}

#[tokio::test]
async fn pool_keeps_the_new_shards_of_a_caller_that_gives_up() {
    let data = tempfile::tempdir().unwrap();
    let node = open(&data).await;
    node.ready().await.unwrap();
    let shards = node.shards();
    let mut catalog = shards.catalog_changes();
    catalog.mark_unchanged();
    // The first change reserves the numbers.
    tokio::select! {
        biased;
        changed = catalog.changed() => changed.unwrap(),
        _ = shards.grow(3) => panic!("the shards were added before they were reserved"),
    }
    let pool = shards.grow(3).await.unwrap().pool;
    assert_eq!(Vec::from_iter(pool.plan.keys()), [&1, &2, &3]);
}
