//! Nodes that are far apart.

use std::time::{Duration, Instant};

use keylane::cluster::{
    Timing,
    pb::{self, replication_service_client::ReplicationServiceClient},
};

use super::rig::{Rig, payloads};
use crate::support::eventually;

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

/// The test speaks for a distant leader, and then for its rival. The follower has measured nothing itself.
#[tokio::test]
async fn follower_outwaits_the_mandate_of_a_distant_leader_even_through_a_restart() {
    const SLACK: Duration = Duration::from_secs(2);
    let mut rig = Rig::reserve(3).await;
    rig.seed(0, 0..3, &[]);
    rig.restart(0).await;
    for (term, restart) in [(1, false), (2, true)] {
        let mut follower = ReplicationServiceClient::new(rig.channel(0));
        let node = follower.hello(pb::HelloRequest::default()).await.unwrap().get_ref().node;
        let recipient = Some(pb::Recipient { cluster: 7, node, shard: 0 });
        let mut leader = Timing::default();
        leader.set_slack(SLACK);
        tokio::time::sleep(Duration::from_millis(1)).await;
        let sent = Instant::now();
        let append = pb::AppendRequest {
            recipient,
            vote: Some(pb::Vote { term, node: 1, won: true }),
            slack_millis: SLACK.as_millis() as u32,
            ..Default::default()
        };
        let mut answers = follower.append(tokio_stream::iter([append])).await.unwrap().into_inner();
        answers.message().await.unwrap().unwrap();
        let mandate = leader.mandate(1, sent.into()).into_std();
        assert!(mandate > sent + SLACK);

        if restart {
            rig.restart(0).await;
        }
        let vote = Some(pb::Vote { term: term + 1, node: 2, won: false });
        let ballot = pb::ElectRequest { recipient, vote, pre_vote: true, ..Default::default() };
        eventually("a vote for the rival", async || {
            follower.elect(ballot).await.ok().filter(|answer| answer.get_ref().granted)
        })
        .await;
        assert!(Instant::now() > mandate);
    }
}

#[tokio::test]
async fn mandate_is_longer_only_for_answers_that_came_with_a_promise() {
    let later = async || {
        tokio::time::sleep(Duration::from_millis(1)).await;
        tokio::time::Instant::now()
    };
    let (mut timing, slack, early) = (Timing::default(), Duration::from_secs(1), later().await);
    let usual = timing.mandate(1, early) - early;
    timing.set_slack(slack);
    assert_eq!(timing.mandate(1, early), early + usual);

    let asked = later().await;
    assert_eq!(timing.mandate(1, asked), asked + usual + slack);
    timing.answered_without_promise();
    assert_eq!(timing.mandate(1, asked), asked + usual);
}
