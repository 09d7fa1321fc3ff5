//! When a node reports that it is ready. A Kubernetes StatefulSet relies on that.

use std::time::Duration;

use keylane::admin::Role;

use super::harness::{QUEUE, TestCluster};
use crate::support::{Process, calls::http_get, eventually, within};

async fn is_ready(node: &Process) -> bool {
    http_get(node.http_address(), "/readyz", &[]).await.status == 200
}

#[tokio::test]
async fn node_without_a_leader_is_ready_only_while_it_waits_for_names() {
    // A name with an empty label fails to resolve without any DNS query.
    let names = "keylane-0..invalid:7420,keylane-1..invalid:7420,keylane-2..invalid:7420";
    let unnamed = Process::start_with(&["--insecure", "--cluster", names]).await;
    eventually("readiness", async || is_ready(&unnamed).await.then_some(())).await;
    assert!(unnamed.log().contains("waiting for these names to resolve: keylane-0"));

    let mut cluster = TestCluster::reserve(3).await;
    cluster.seed(0, 0..3, &[]);
    cluster.restart(0).await;
    let node = &cluster.nodes[0];
    eventually("a first try", async || node.log().contains("cannot reach").then_some(())).await;
    assert!(!is_ready(node).await);
}

/// Returns as soon as `node` is ready.
async fn await_readiness(node: &Process) {
    within("readiness", async { while !is_ready(node).await {} }).await;
}

async fn is_catching_up(node: &Process) -> bool {
    let response = http_get(node.http_address(), "/readyz", &[]).await;
    response.status == 503 && response.body.contains("has not caught up")
}

#[tokio::test(flavor = "multi_thread")]
async fn restarted_or_replaced_node_is_ready_only_once_it_is_a_voter_in_sync() {
    let mut cluster = TestCluster::start(&["--replica-lag-max", "3s"]).await;
    let leader = cluster.settled(3).await;
    let node = cluster.others(leader)[0];
    let before = cluster.view(leader).await.unwrap().members;
    cluster.nodes[node].kill().await;
    cluster.push(leader, "k", "while it is down").await;
    eventually("the loss to be noticed", async || {
        cluster.view(leader).await?.members.iter().any(|it| !it.in_sync).then_some(())
    })
    .await;
    // Over slow links, a node knows its leader well before it has caught up.
    cluster.delay(Duration::from_millis(40));
    for replaced in [false, true] {
        if replaced {
            cluster.wipe(node).await;
        }
        cluster.restart(node).await;
        await_readiness(&cluster.nodes[node]).await;
        let members = cluster.view(leader).await.unwrap().members;
        let is_new = |id: &String| before.iter().all(|old| old.id != *id);
        let address = &cluster.addresses[node];
        let member = members.iter().find(|it| it.address == *address && is_new(&it.id) == replaced);
        assert!(member.is_some_and(|it| it.in_sync && it.role() != Role::Learner), "{members:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn readiness_waits_for_every_shard_after_a_start_and_never_again() {
    let mut cluster = TestCluster::start(&["--shard-pool", "3"]).await;
    for node in &cluster.nodes {
        await_readiness(node).await;
    }
    let admin = cluster.client().admin();
    let watch = async { while !is_catching_up(&cluster.nodes[1]).await {} };
    tokio::select! {
        created = admin.create_queue(QUEUE, &[("shards", "3")]) => drop(created.unwrap()),
        () = watch => panic!("new shards took a node out of service"),
    }

    let leaders = cluster.leaders().await;
    let controller = cluster.settled(3).await;
    let [node, other] = cluster.others(controller)[..] else { unreachable!() };
    assert!(leaders.contains(&other));
    cluster.nodes[node].terminate().await;
    cluster.cut(other, node, true);
    cluster.restart(node).await;
    // The controller's shards become quiet once the node has all of them.
    let node_process = &cluster.nodes[node];
    eventually("a quiet shard", async || {
        let metrics = http_get(node_process.http_address(), "/metrics", &[]).await.body;
        (!metrics.contains("\nkeylane_quiet_replicas 0")).then_some(())
    })
    .await;
    assert!(is_catching_up(node_process).await);
    cluster.cut(other, node, false);
    await_readiness(node_process).await;
}
