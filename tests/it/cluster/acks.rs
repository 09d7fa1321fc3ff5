//! What each choice of `acks` waits for.

use keylane::proto::{self as pb, Acks, producer_service_client::ProducerServiceClient};
use tonic::Code;

use super::harness::{QUEUE, TestCluster, payloads, served};
use crate::support::{calls::push_of, eventually};

#[tokio::test]
async fn none_and_leader_do_not_wait_for_a_majority_and_can_be_lost() {
    let cluster = TestCluster::start(&[]).await;
    let old = cluster.settled(3).await;
    let numbered = async |node, acks: Acks, sequence| {
        let producer_id = vec![acks as u8; 16].into();
        let batch = Some(pb::BatchNumber { producer_id, sequence, seen: sequence - 1 });
        let request = pb::PushRequest { acks: acks.into(), batch, ..push_of(QUEUE, &["n"]) };
        ProducerServiceClient::new(cluster.channel(node)).push(request).await
    };
    for acks in [Acks::None, Acks::Leader] {
        numbered(old, acks, 1).await.unwrap();
    }
    cluster.push(old, "n", "kept").await;

    cluster.isolate(old, true, true);
    let (none, leader, quorum) = tokio::join!(
        numbered(old, Acks::None, 2),
        numbered(old, Acks::Leader, 2),
        cluster.try_push(old, "n", "lost", Acks::Quorum),
    );
    assert_eq!([none, leader].map(|answer| answer.unwrap().get_ref().results[0].id), [0, 0]);
    assert_eq!(quorum.unwrap_err().code(), Code::Unavailable);

    let node = cluster.others(old)[0];
    cluster.successor(node, old).await;
    // The producer learns of the loss at its next batch, instead of losing that one too.
    for acks in [Acks::None, Acks::Leader] {
        let refusal = served(async || match numbered(node, acks, 3).await {
            Err(status) if status.code() != Code::Unavailable => Ok(status),
            other => other.map(|_| panic!("a batch after a gap was confirmed")),
        });
        assert_eq!(refusal.await.code(), Code::FailedPrecondition);
    }
    assert_eq!(payloads(&cluster.pull(node).await), ["payload", "payload", "kept"]);
}

#[tokio::test]
async fn all_waits_for_a_replica_until_it_is_out_of_sync() {
    let cluster = TestCluster::start(&["--replica-lag-max", "3s"]).await;
    let leader = cluster.settled(3).await;
    let slow = cluster.others(leader)[0];
    let in_sync = async || {
        let mut members = cluster.view(leader).await.unwrap().members.into_iter();
        members.find(|member| member.address == cluster.addresses[slow]).unwrap().in_sync
    };
    assert!(cluster.try_push(leader, "k", "1", Acks::All).await.unwrap().id > 0);

    cluster.isolate(slow, true, true);
    cluster.try_push(leader, "k", "2", Acks::All).await.unwrap();
    assert!(!in_sync().await, "it was confirmed without a replica that was in sync");

    cluster.isolate(slow, false, false);
    eventually("the replica to return", async || in_sync().await.then_some(())).await;
}

#[tokio::test]
async fn all_is_refused_below_min_in_sync_while_quorum_goes_on() {
    let mut cluster = TestCluster::start(&["--replica-lag-max", "2s", "--min-in-sync", "3"]).await;
    let leader = cluster.settled(3).await;
    let lost = cluster.others(leader)[0];
    cluster.nodes[lost].kill().await;
    // The first push may be stored before the replica counts as out of sync. The second is refused.
    for payload in ["in doubt", "refused"] {
        let refusal = cluster.try_push(leader, payload, payload, Acks::All).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
        assert!(refusal.message().contains("needs 3 nodes in sync, and has 2"), "{refusal}");
    }
    assert!(!cluster.push(leader, "refused", "refused").await.duplicate);

    cluster.restart(lost).await;
    served(async || cluster.try_push(leader, "k", "again", Acks::All).await).await;
}
