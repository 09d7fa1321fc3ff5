//! A shard that is busy for seconds delays none of Raft's messages.

use std::{sync::mpsc, time::Duration};

use keylane_core::shard::Request;
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::oneshot};

use super::serve_replication;
use crate::{
    cluster::Node,
    raft::{Leader, ReplicaOptions},
    support::{eventually, within},
};

/// Twice the time after which a silent leader is replaced.
const LONG: Duration = Duration::from_secs(4);

/// Three nodes, the leader first.
async fn cluster(data: &TempDir) -> Vec<Node> {
    let mut listeners = Vec::new();
    for _ in 0..3 {
        listeners.push(TcpListener::bind("127.0.0.1:0").await.unwrap());
    }
    let seeds: Vec<_> = listeners.iter().map(|it| it.local_addr().unwrap().to_string()).collect();
    let mut nodes = Vec::new();
    for (number, listener) in listeners.into_iter().enumerate() {
        let mut options = ReplicaOptions::new(data.path().join(number.to_string()));
        options.seeds.clone_from(&seeds);
        let node = Node::open(options).await.unwrap();
        serve_replication(&node, listener);
        nodes.push(node);
    }
    let ready = |node: &Node| node.shard_zero().status.borrow().ready;
    let leader = eventually("a leader", async || {
        let leader =
            nodes.iter().position(|node| node.shard_zero().status.borrow().leader == Leader::Here);
        leader.filter(|_| nodes.iter().all(ready))
    });
    let leader = leader.await;
    nodes.swap(0, leader);
    nodes
}

/// Blocks the shard's thread in the middle of a step, holding its lock, until the result is dropped.
async fn occupy(node: &Node) -> mpsc::Sender<()> {
    let ((begun, has_begun), (release, released)) = (oneshot::channel(), mpsc::channel());
    let work = Request::Inspect(Box::new(move |_| {
        begun.send(()).unwrap();
        _ = released.recv();
    }));
    node.shard_zero().handle.clone().send(work).await;
    within("the step to begin", has_begun).await.unwrap();
    release
}

async fn push(node: &Node) {
    super::push(node, "").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn long_step_causes_no_election_on_the_leader_or_on_its_followers() {
    let data = TempDir::new().unwrap();
    let nodes = cluster(&data).await;
    push(&nodes[0]).await;
    let mut status = nodes[0].shard_zero().status.clone();
    let term = status.borrow_and_update().term;

    let busy = occupy(&nodes[0]).await;
    tokio::time::sleep(LONG).await;
    drop(busy);
    push(&nodes[0]).await;

    // Each push needs a follower to take its entry, while the entries before it wait to be applied there.
    let busy = (occupy(&nodes[1]).await, occupy(&nodes[2]).await);
    for _ in 0..3 {
        push(&nodes[0]).await;
    }
    drop(busy);
    push(&nodes[0]).await;
    for node in &nodes {
        assert_eq!(node.shard_zero().status.borrow().term, term);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_step_of_a_quiet_leader_causes_no_election_even_if_a_follower_fails() {
    let data = TempDir::new().unwrap();
    let mut nodes = cluster(&data).await;
    let mut status = nodes[0].shard_zero().status.clone();
    let term = within("quiet", status.wait_for(|status| status.quiet)).await.unwrap().term;

    let busy = occupy(&nodes[0]).await;
    tokio::time::sleep(LONG / 2).await;
    drop(nodes.pop());
    tokio::time::sleep(LONG).await;
    assert!(nodes[1].shard_zero().status.borrow().ready);
    drop(busy);
    push(&nodes[0]).await;
    assert_eq!(status.borrow().term, term);
}
