//! What each choice of `acks` waits for.

use keylane::proto::{self as pb, Acks, producer_service_client::ProducerServiceClient};
use tonic::Code;

use super::rig::{QUEUE, Rig, payloads, served};
use crate::support::{calls::push_of, eventually};

#[tokio::test]
async fn none_and_leader_do_not_wait_for_a_majority_and_can_be_lost() {
    let rig = Rig::start(&[]).await;
    let old = rig.settled(3).await;
    let numbered = async |node, acks: Acks, sequence| {
        let producer_id = vec![acks as u8; 16].into();
        let batch = Some(pb::BatchNumber { producer_id, sequence, seen: sequence - 1 });
        let request = pb::PushRequest { acks: acks.into(), batch, ..push_of(QUEUE, &["n"]) };
        ProducerServiceClient::new(rig.channel(node)).push(request).await
    };
    for acks in [Acks::None, Acks::Leader] {
        numbered(old, acks, 1).await.unwrap();
    }
    rig.push(old, "n", "kept").await;

    rig.isolate(old, true, true);
    let (none, leader, quorum) = tokio::join!(
        numbered(old, Acks::None, 2),
        numbered(old, Acks::Leader, 2),
        rig.try_push(old, "n", "lost", Acks::Quorum),
    );
    assert_eq!([none, leader].map(|answer| answer.unwrap().get_ref().results[0].id), [0, 0]);
    assert_eq!(quorum.unwrap_err().code(), Code::Unavailable);

    let node = rig.others(old)[0];
    rig.successor(node, old).await;
    // The producer learns of the loss at its next batch, instead of losing that one too.
    for acks in [Acks::None, Acks::Leader] {
        let refusal = served(async || match numbered(node, acks, 3).await {
            Err(status) if status.code() != Code::Unavailable => Ok(status),
            other => other.map(|_| panic!("a batch after a gap was confirmed")),
        });
        assert_eq!(refusal.await.code(), Code::FailedPrecondition);
    }
    assert_eq!(payloads(&rig.pull(node).await), ["payload", "payload", "kept"]);
}

#[tokio::test]
async fn all_waits_for_a_replica_until_it_is_out_of_sync() {
    let rig = Rig::start(&["--replica-lag-max", "3s"]).await;
    let leader = rig.settled(3).await;
    let slow = rig.others(leader)[0];
    let in_sync = async || {
        let mut members = rig.view(leader).await.unwrap().members.into_iter();
        members.find(|member| member.address == rig.addresses[slow]).unwrap().in_sync
    };
    assert!(rig.try_push(leader, "k", "1", Acks::All).await.unwrap().id > 0);

    rig.isolate(slow, true, true);
    rig.try_push(leader, "k", "2", Acks::All).await.unwrap();
    assert!(!in_sync().await, "it was confirmed without a replica that was in sync");

    rig.isolate(slow, false, false);
    eventually("the replica to return", async || in_sync().await.then_some(())).await;
}

#[tokio::test]
async fn all_is_refused_below_min_in_sync_while_quorum_goes_on() {
    let mut rig = Rig::start(&["--replica-lag-max", "2s", "--min-in-sync", "3"]).await;
    let leader = rig.settled(3).await;
    let lost = rig.others(leader)[0];
    rig.nodes[lost].kill().await;
    // The first may be stored before the replica is given up. The second is not.
    for payload in ["in doubt", "refused"] {
        let refusal = rig.try_push(leader, payload, payload, Acks::All).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
        assert!(refusal.message().contains("needs 3 nodes in sync, and has 2"), "{refusal}");
    }
    assert!(!rig.push(leader, "refused", "refused").await.duplicate);

    rig.restart(lost).await;
    served(async || rig.try_push(leader, "k", "again", Acks::All).await).await;
}
