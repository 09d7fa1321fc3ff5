//! A follower's answers to requests that Raft could not cope with. The test acts as the leader.

use tonic::{Code, Status, transport::Channel};

use super::harness::TestCluster;
use crate::support::eventually;
use crate::support::internal::{self as pb, replication_service_client::ReplicationServiceClient};

struct Follower {
    cluster: TestCluster,
    client: ReplicationServiceClient<Channel>,
    recipient: Option<pb::Recipient>,
}

fn leader_of(term: u64) -> Option<pb::Vote> {
    Some(pb::Vote { term, node: 1, won: true })
}

fn id(term: u64, index: u64) -> Option<pb::LogId> {
    Some(pb::LogId { term, index })
}

impl Follower {
    /// Starts a node whose log has three entries of term 1, of which `committed` are committed.
    async fn start(committed: u64) -> Self {
        let mut cluster = TestCluster::reserve(3).await;
        cluster.seed(0, 0..3, &[]);
        cluster.restart(0).await;
        let mut client = ReplicationServiceClient::new(cluster.channel(0));
        let node = client.hello(pb::HelloRequest::default()).await.unwrap().get_ref().node;
        let recipient = Some(pb::Recipient { cluster: 7, node, shard: 0 });
        let mut follower = Self { cluster, client, recipient };
        let entries = (0..3).map(|index| pb::Entry { id: id(1, index), payload: None }).collect();
        let request =
            pb::AppendRequest { entries, committed: id(1, committed - 1), ..Default::default() };
        follower.append(1, request).await.unwrap();
        follower
    }

    async fn append(&mut self, term: u64, request: pb::AppendRequest) -> Result<(), Status> {
        let request =
            pb::AppendRequest { recipient: self.recipient, vote: leader_of(term), ..request };
        let mut responses = self.client.append(tokio_stream::once(request)).await?.into_inner();
        responses.message().await.map(drop)
    }

    async fn assert_stops_with(mut self, reason: &str) {
        assert!(!self.cluster.nodes[0].wait().await.success());
        assert!(self.cluster.nodes[0].log().contains(reason));
    }
}

#[tokio::test]
async fn follower_with_another_entry_in_place_of_a_confirmed_one_stops() {
    let mut follower = Follower::start(1).await;
    let request =
        pb::AppendRequest { previous: id(2, 1), confirmed: id(2, 1), ..Default::default() };
    follower.append(2, request).await.unwrap_err();
    follower.assert_stops_with("lacks entries that this node had confirmed").await;
}

/// A leader of the first release sends no lineage.
#[tokio::test]
async fn leader_may_replace_uncommitted_entries_but_no_committed_one() {
    let mut follower = Follower::start(2).await;
    let replace = |term, index| pb::AppendRequest {
        previous: id(1, index - 1),
        entries: vec![pb::Entry { id: id(term, index), payload: None }],
        ..Default::default()
    };
    follower.append(2, replace(2, 2)).await.unwrap();
    follower.append(3, replace(3, 1)).await.unwrap_err();
    follower.assert_stops_with("that the other nodes have lost").await;
}

#[tokio::test]
async fn snapshot_from_a_later_term_than_its_sender_is_refused() {
    let Follower { cluster: _cluster, mut client, recipient } = Follower::start(1).await;
    let request =
        pb::InstallRequest { recipient, vote: leader_of(1), last: id(2, 9), ..Default::default() };
    let refusal = client.install(tokio_stream::once(request)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
}

/// The snapshot ends far beyond the follower's log, so only the lineage shows what it would replace.
#[tokio::test]
async fn snapshot_that_would_replace_committed_entries_is_not_installed() {
    let mut follower = Follower::start(3).await;
    eventually("the entries to be applied", async || {
        let hello = follower.client.hello(pb::HelloRequest::default()).await.unwrap();
        hello.get_ref().lineage.iter().any(|span| span.last == 2).then_some(())
    })
    .await;
    let span = |term, first, last| pb::TermSpan { term, first, last, fingerprint: 0 };
    let request = pb::InstallRequest {
        recipient: follower.recipient,
        vote: leader_of(2),
        last: id(2, 900),
        lineage: vec![span(1, 0, 1), span(2, 2, 900)],
        ..Default::default()
    };
    follower.client.install(tokio_stream::once(request)).await.unwrap_err();
    follower.assert_stops_with("that the other nodes have lost").await;
}
