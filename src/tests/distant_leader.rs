//! A follower of a leader that is far away. `tests/it/cluster/distance.rs` has whole clusters of distant nodes.

use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::net::TcpListener;
use tonic::transport::Channel;

use super::serve_replication;
use crate::{
    cluster::Node,
    raft::{ReplicaOptions, Timing, endpoint},
    support::eventually,
    wire::internal::{self as pb, replication_service_client::ReplicationServiceClient},
};

/// Starts a node that waits to join a cluster. Its other seed, `silent`, never answers.
async fn start(data: &TempDir, silent: &TcpListener) -> (Node, ReplicationServiceClient<Channel>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let [own, other] = [&listener, silent].map(|it| it.local_addr().unwrap().to_string());
    let channel = endpoint(&own, None).unwrap().connect_lazy();
    let mut options = ReplicaOptions::new(data.path());
    options.seeds = vec![own, other];
    let node = Node::open(options).await.unwrap();
    serve_replication(&node, listener);
    (node, ReplicationServiceClient::new(channel))
}

/// The test acts as a distant leader, and then as a rival candidate. The follower has measured no round trip itself.
#[tokio::test]
async fn follower_votes_for_no_rival_during_a_distant_leaders_lease_even_through_a_restart() {
    const MARGIN: Duration = Duration::from_secs(2);
    let (data, silent) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (mut running, mut follower) = start(&data, &silent).await;
    for (term, restart) in [(1, false), (2, true)] {
        let node = follower.hello(pb::HelloRequest::default()).await.unwrap().get_ref().node;
        let recipient = Some(pb::Recipient { cluster: 7, node, shard: 0 });
        let mut leader = Timing::default();
        leader.set_margin(MARGIN);
        tokio::time::sleep(Duration::from_millis(1)).await;
        let sent = Instant::now();
        let append = pb::AppendRequest {
            recipient,
            vote: Some(pb::Vote { term, node: 1, won: true }),
            slack_millis: MARGIN.as_millis() as u32,
            ..Default::default()
        };
        let mut answers = follower.append(tokio_stream::iter([append])).await.unwrap().into_inner();
        answers.message().await.unwrap().unwrap();
        let lease_end = leader.leader_lease_end(1, sent.into()).into_std();
        assert!(lease_end > sent + MARGIN);

        if restart {
            // Like a kill, this writes no checkpoint.
            drop(running);
            (running, follower) = start(&data, &silent).await;
        }
        let vote = Some(pb::Vote { term: term + 1, node: 2, won: false });
        let ballot = pb::ElectRequest { recipient, vote, pre_vote: true, ..Default::default() };
        eventually("a vote for the rival", async || {
            follower.elect(ballot.clone()).await.ok().filter(|answer| answer.get_ref().granted)
        })
        .await;
        assert!(Instant::now() > lease_end);
    }
}
