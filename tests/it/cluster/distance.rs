//! Nodes that are far apart.

use std::time::Duration;

use super::harness::{TestCluster, payloads};

#[tokio::test(flavor = "multi_thread")]
async fn distant_nodes_elect_keep_and_replace_a_leader() {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.delay(Duration::from_millis(350));
    cluster.form(3, &[]).await;
    let leader = cluster.settled(3).await;
    let term = cluster.view(leader).await.unwrap().term;
    cluster.push(leader, "k", "before").await;
    // The last response to an idle leader is 0.7 to 1.6 seconds old. Without a latency margin, the leader would
    // conclude that it has lost its majority.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let lease = cluster.pull(leader).await;
    assert_eq!(payloads(&lease), ["before"]);
    assert!(cluster.try_ack(leader, &lease).await.unwrap());
    assert_eq!(cluster.view(leader).await.unwrap().term, term);

    cluster.push(leader, "k", "kept").await;
    cluster.nodes[leader].kill().await;
    let successor = cluster.successor(cluster.others(leader)[0], leader).await;
    assert_eq!(payloads(&cluster.pull(successor).await), ["kept"]);
}
