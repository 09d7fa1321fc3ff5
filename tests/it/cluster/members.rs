//! Forming a cluster, and changing its members and its leader.

use std::{collections::BTreeSet, time::Duration};

use keylane::{Client, proto::Acks};
use serde_json::Value;

use super::{
    clients::Clients,
    harness::{QUEUE, TestCluster, payloads},
};
use crate::shards::growth::{await_growth, begin_growth};
use crate::support::{eventually, keylane, within};

#[tokio::test]
async fn single_server_takes_on_members_and_can_then_be_removed() {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.restart(0).await;
    cluster.push(0, "k", "from the start").await;
    assert!(cluster.command(0, &["status"]).await.unwrap().contains("a single server"));
    for node in [1, 2] {
        cluster.seed(node, 0..3, &[]);
        cluster.restart(node).await;
        for _ in 0..2 {
            cluster.command(0, &["add", &cluster.addresses[node]]).await.unwrap();
        }
    }
    assert_eq!(cluster.settled(3).await, 0);
    let status: Value = cluster.command(1, &["status", "--json"]).await.unwrap().parse().unwrap();
    assert_eq!(status["leader"], cluster.addresses[0]);
    assert_eq!(status["members"].as_array().unwrap().len(), 3);

    let said = cluster.command(2, &["transfer", &cluster.addresses[1]]).await.unwrap();
    assert_eq!(said.trim(), format!("{} leads", cluster.addresses[1]));
    // First a follower goes, and then the leader itself.
    for (node, left) in [(0, 2), (1, 1)] {
        cluster.command(2, &["remove", &cluster.addresses[node]]).await.unwrap();
        cluster.settled(left).await;
        cluster.nodes[node].kill().await;
    }
    cluster.restart(2).await;
    assert_eq!(payloads(&cluster.pull(2).await), ["from the start"]);
}

/// The steps of `docs/guides/grow.md`, with clients that never stop.
#[tokio::test(flavor = "multi_thread")]
async fn single_server_with_one_shard_becomes_three_nodes_with_eight() {
    let _turn = super::FIVE_NODES.lock().await;
    let mut cluster = TestCluster::reserve(3).await;
    cluster.nodes[0].args = vec!["--insecure".into()];
    cluster.restart(0).await;
    let admin = Client::connect(&cluster.addresses[0]).await.unwrap().admin();
    admin.create_queue(QUEUE, &Clients::SETTINGS).await.unwrap();
    let pace = Duration::from_millis(100);
    let clients = Clients::start(vec![cluster.channel(0)], QUEUE, 8, Acks::Quorum, pace, 1).await;
    clients.expect_pulls_to_last();
    for node in [1, 2] {
        cluster.seed(node, 0..3, &[]);
        cluster.restart(node).await;
        cluster.command(0, &["add", &cluster.addresses[node]]).await.unwrap();
    }
    cluster.settled(3).await;
    begin_growth(&admin, QUEUE, 8).await;
    await_growth(&admin, QUEUE).await;

    let pool = cluster.placed().await;
    assert!(pool.len() == 7 && pool.iter().all(|shard| shard.voters.len() == 3), "{pool:?}");
    assert_eq!(pool.iter().map(|shard| &shard.leader).collect::<BTreeSet<_>>().len(), 3);
    let before = clients.confirmed();
    eventually("more pushes", async || (clients.confirmed() > before + 50).then_some(())).await;
    within("the queue to drain", clients.finish()).await.unwrap();
}

#[tokio::test]
async fn single_server_that_restarts_with_cluster_keeps_its_data() {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.restart(1).await;
    cluster.push(1, "k", "from the start").await;
    cluster.form(3, &[]).await;
    cluster.nodes[1].kill().await;
    assert_eq!(payloads(&cluster.pull(0).await), ["from the start"]);
}

#[tokio::test]
async fn changes_that_would_do_harm_are_refused_with_the_reason() {
    let mut cluster = TestCluster::reserve(4).await;
    cluster.form(3, &[]).await;
    let leader = cluster.settled(3).await;
    let [dead, alive, stranger] = cluster.others(leader)[..] else { unreachable!() };
    let addresses = cluster.addresses.clone();
    let refused = async |cluster: &TestCluster, args: [&str; 2], why| {
        let complaint = cluster.command(leader, &args).await.unwrap_err();
        assert!(complaint.contains(why) && complaint.lines().count() == 1, "{complaint}");
    };
    refused(&cluster, ["add", "no-port"], "is not a HOST:PORT").await;
    refused(&cluster, ["add", &addresses[stranger]], "cannot reach").await;
    refused(&cluster, ["remove", &addresses[stranger]], "no member has").await;
    cluster.restart(stranger).await;
    refused(&cluster, ["add", &addresses[stranger]], "is a single server or in another").await;

    cluster.nodes[dead].kill().await;
    eventually("the loss to be noticed", async || {
        let members = cluster.view(leader).await?.members;
        members
            .iter()
            .any(|it| it.silence.is_some_and(|silence| silence.seconds >= 2))
            .then_some(())
    })
    .await;
    refused(&cluster, ["transfer", &addresses[dead]], "is not a running voter").await;
    refused(&cluster, ["remove", &addresses[alive]], "no majority would be running").await;
    cluster.command(leader, &["remove", &addresses[dead]]).await.unwrap();
    cluster.settled(2).await;
}

#[tokio::test]
async fn nodes_with_different_lists_form_nothing_and_say_why() {
    let mut cluster = TestCluster::reserve(3).await;
    for (node, seeds) in [(0, 0..3), (1, 0..2), (2, 0..3)] {
        cluster.seed(node, seeds, &[]);
        cluster.restart(node).await;
    }
    let complaint = format!("{} was started with another --cluster list", cluster.addresses[1]);
    eventually("the complaint", async || cluster.nodes[0].log().contains(&complaint).then_some(()))
        .await;
    assert_eq!(cluster.view(0).await.unwrap().id, "");
    cluster.seed(1, [2, 1, 0], &[]);
    cluster.restart(1).await;
    cluster.settled(3).await;
}

#[tokio::test]
async fn bad_cluster_flags_are_refused_in_one_line() {
    let data = tempfile::TempDir::new().unwrap();
    for (flags, why) in [
        (["--cluster", "127.0.0.1:1,127.0.0.1"], "is not a HOST:PORT"),
        (["--cluster", "127.0.0.1:1,127.0.0.1:1"], "twice"),
        (["--min-in-sync", "0"], "must be from 1 to 9"),
        (["--replica-lag-max", "10ms"], "must be from 1s to 1h"),
    ] {
        let mut command = keylane();
        command.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(data.path()).args(flags);
        let output = command.output().await.unwrap();
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && complaint.contains(why), "{complaint}");
        assert_eq!(complaint.lines().count(), 1);
    }
}
