//! Nodes that are far apart.

use std::time::Duration;

use super::rig::{Rig, payloads};

#[tokio::test(flavor = "multi_thread")]
async fn distant_nodes_elect_keep_and_replace_a_leader() {
    let mut rig = Rig::reserve(3).await;
    rig.delay(Duration::from_millis(350));
    rig.form(3, &[]).await;
    let leader = rig.settled(3).await;
    let term = rig.view(leader).await.unwrap().term;
    rig.push(leader, "k", "before").await;
    // An idle leader's last answer is 0.7 to 1.6 seconds old, which the usual timeouts take for a lost majority.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let lease = rig.pull(leader).await;
    assert_eq!(payloads(&lease), ["before"]);
    assert!(rig.try_ack(leader, &lease).await.unwrap());
    assert_eq!(rig.view(leader).await.unwrap().term, term);

    rig.push(leader, "k", "kept").await;
    rig.nodes[leader].kill().await;
    let successor = rig.successor(rig.others(leader)[0], leader).await;
    assert_eq!(payloads(&rig.pull(successor).await), ["kept"]);
}
