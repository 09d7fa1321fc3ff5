//! Where a node's name is published only once it is ready, as in a StatefulSet.

use super::rig::Rig;
use crate::support::{Process, calls::http_get, eventually};

async fn is_ready(node: &Process) -> bool {
    http_get(node.http_address(), "/readyz", &[]).await.status == 200
}

#[tokio::test]
async fn node_without_a_leader_is_ready_only_while_it_waits_for_names() {
    // A name with an empty label fails to resolve without a question to any server.
    let names = "keylane-0..invalid:7420,keylane-1..invalid:7420,keylane-2..invalid:7420";
    let unnamed = Process::start_with(&["--insecure", "--cluster", names]).await;
    eventually("readiness", async || is_ready(&unnamed).await.then_some(())).await;
    assert!(unnamed.log().contains("waiting for these names to resolve: keylane-0"));

    let mut rig = Rig::reserve(3).await;
    rig.seed(0, 0..3, &[]);
    rig.restart(0).await;
    let node = &rig.nodes[0];
    eventually("a first try", async || node.log().contains("cannot reach").then_some(())).await;
    assert!(!is_ready(node).await);
}
