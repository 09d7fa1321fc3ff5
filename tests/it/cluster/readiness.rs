//! Readiness when a node's DNS name is published only once it is ready, as in a Kubernetes StatefulSet.

use super::harness::TestCluster;
use crate::support::{Process, calls::http_get, eventually};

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
