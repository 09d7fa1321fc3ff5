//! A queue with several shards on a cluster that grows, shrinks and loses nodes.

use std::{collections::BTreeMap, time::Duration};

use keylane::{
    admin::HistoryFilter,
    proto::{self as pb, Acks, producer_service_client::ProducerServiceClient},
};
use rustix::process::Signal;
use tonic::{Code, Status};

use super::{
    clients::Clients,
    harness::{TestCluster, served},
};
use crate::{
    shards::{Calls, QUEUE, event, keys_of},
    support::{eventually, keylane, within},
};

impl TestCluster {
    pub async fn calls(&self, node: usize) -> Calls {
        Calls { channel: self.channel(node), admin: self.client().admin() }
    }

    /// How many replicas, and how many leaders, each node has once all is in place.
    async fn spread(&self) -> Vec<(usize, usize)> {
        let (shards, count) = (self.placed().await, self.nodes.len());
        let held = |at: &String| shards.iter().filter(|it| it.voters.contains(at)).count();
        let led = |at: &String| shards.iter().filter(|it| it.leader.as_ref() == Some(at)).count();
        let spread: Vec<_> = self.addresses.iter().map(|at| (held(at), led(at))).collect();
        let folders = |node: usize| {
            let names = std::fs::read_dir(self.nodes[node].data()).into_iter().flatten().flatten();
            names.filter(|it| it.file_name().to_string_lossy().starts_with("shard-")).count().max(1)
                - 1
        };
        let tidy = async || (0..count).all(|node| folders(node) == spread[node].0).then_some(());
        eventually("old replicas to be discarded", tidy).await;
        spread
    }

    /// The node that leads each of the queue's shards, which is the only queue.
    pub async fn leaders(&self) -> Vec<usize> {
        let node = |address: String| self.addresses.iter().position(|it| *it == address).unwrap();
        self.placed().await.into_iter().map(|shard| node(shard.leader.unwrap())).collect()
    }
}

fn is_even(counts: impl Iterator<Item = usize> + Clone, total: usize) -> bool {
    counts.clone().sum::<usize>() == total
        && counts.clone().max().unwrap() - counts.min().unwrap() <= 1
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_grows_to_five_and_shrinks_back_under_load() {
    let _turn = super::FIVE_NODES.lock().await;
    let mut cluster = TestCluster::reserve(5).await;
    cluster.form(3, &["--log-kept", "0B"]).await;
    let nodes = (0..3).map(|node| cluster.channel(node)).collect();
    let clients =
        Clients::start(nodes, QUEUE, 8, Acks::Quorum, Duration::from_millis(200), 1).await;
    for node in 3..5 {
        cluster.seed(node, 0..5, &["--log-kept", "0B"]);
        cluster.restart(node).await;
        cluster.command(0, &["add", &cluster.addresses[node]]).await.unwrap();
    }
    cluster.settled(5).await;
    let plan = cluster.command(0, &["rebalance", "--dry-run"]).await.unwrap();
    assert!(plan.contains(&cluster.addresses[4]), "{plan}");
    assert!(cluster.command(0, &["rebalance"]).await.unwrap_err().contains("--yes"));
    assert_eq!(cluster.spread().await[3..], [(0, 0); 2]);

    // The move continues after the command has ended and the controller has been replaced.
    cluster.command(0, &["rebalance", "--yes", "--no-wait"]).await.unwrap();
    cluster.nodes[0].kill().await;
    cluster.restart(0).await;
    let spread = cluster.spread().await;
    assert!(
        is_even(spread.iter().map(|it| it.0), 24) && is_even(spread.iter().map(|it| it.1), 8),
        "{spread:?}"
    );

    for node in 3..5 {
        let address = &cluster.addresses[node].clone();
        assert!(
            cluster.command(1, &["remove", address]).await.unwrap_err().contains("cluster drain")
        );
        let said = cluster.command(1, &["drain", address, "--yes"]).await.unwrap();
        assert!(said.contains("8 of 8 shards in place"), "{said}");
        assert_eq!(cluster.spread().await[node], (0, 0));
        cluster.command(1, &["remove", address]).await.unwrap();
        cluster.nodes[node].terminate().await;
    }
    assert_eq!(cluster.spread().await.iter().map(|it| it.0).collect::<Vec<_>>(), [8, 8, 8, 0, 0]);
    assert!(within("the queue to drain", clients.finish()).await.unwrap().confirmed > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn worker_loses_only_the_leases_of_the_shard_that_fails_over() {
    let mut cluster = TestCluster::start(&[]).await;
    let controller = cluster.settled(3).await;
    let calls = cluster.calls(controller).await;
    calls.create(3, &[]).await;
    let leaders = cluster.leaders().await;
    let doomed = leaders.iter().position(|node| *node != controller).unwrap();
    calls.push((0..3).flat_map(|index| keys_of(index, 3).take(4))).await;
    let mut worker = calls.join("w", 12, 12).await;
    worker.until(|it| it.held.len() == 12).await;
    let tokens: BTreeMap<_, _> = worker.held.iter().map(|it| (it.key.clone(), it.token)).collect();
    let before = calls.admin.queue(QUEUE).await.unwrap().counters.unwrap();

    cluster.nodes[leaders[doomed]].kill().await;
    worker.until(|it| it.lost.len() == 4 && it.held.len() == 12).await;
    for lease in &worker.held {
        let moved = lease.token % 3 == doomed as u64;
        assert_eq!((lease.token > tokens[&lease.key], lease.events[0].attempt), (moved, 1));
    }
    for _ in 0..12 {
        worker.finish_one().await;
    }
    worker.until(|it| it.confirmed == 12).await;
    let queue = calls.admin.queue(QUEUE).await.unwrap();
    let after = queue.counters.unwrap();
    assert_eq!((queue.pending, before.pushed, after.pushed, after.delivered), (0, 12, 12, 16));
}

#[tokio::test(flavor = "multi_thread")]
async fn shard_that_is_down_holds_up_no_other() {
    let mut cluster = TestCluster::start(&["--replicas", "1"]).await;
    let controller = cluster.settled(3).await;
    let calls = cluster.calls(controller).await;
    calls.create(3, &[]).await;
    let leaders = cluster.leaders().await;
    let down = leaders.iter().position(|node| *node != controller).unwrap() as u32;
    cluster.nodes[leaders[down as usize]].kill().await;

    let events = (0..3).flat_map(|index| keys_of(index, 3).take(1)).map(|key| event(&key, 0));
    let results = calls.try_push(events.collect()).await.unwrap();
    let failed: Vec<_> = results.iter().map(|result| result.error.is_some()).collect();
    assert_eq!(failed, (0..3).map(|index| index == down).collect::<Vec<_>>());
    let listed = calls.admin.queues().all().await.unwrap().remove(0);
    assert_eq!((listed.pending, listed.unavailable_shards), (2, 1));
    assert_eq!(calls.drain().await.len(), 2);
    let key = keys_of((down + 1) % 3, 3).next().unwrap();
    for (args, expected) in
        [(&["queue", "show", QUEUE][..], "1 shard down"), (&["key", "show", QUEUE, &key], "empty")]
    {
        let output = keylane()
            .args(args)
            .args(["--server", &cluster.addresses[controller]])
            .output()
            .await
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }
    assert!(cluster.command(controller, &["shards"]).await.unwrap().contains("without a leader"));
    let refusal = cluster
        .command(controller, &["remove", &cluster.addresses[leaders[down as usize]]])
        .await
        .unwrap_err();
    assert!(refusal.contains("has no majority without"), "{refusal}");
}

/// A producer that is told to start over would store its unanswered batch a second time.
#[tokio::test(flavor = "multi_thread")]
async fn node_whose_catalog_is_behind_lets_a_producer_keep_its_numbers() {
    let cluster = TestCluster::start(&["--replicas", "1"]).await;
    let controller = cluster.settled(3).await;
    let (calls, late) =
        (Calls::to(&cluster.addresses[controller]).await, cluster.others(controller)[0]);
    let channels: Vec<_> =
        (0..3).map(|node| ProducerServiceClient::new(cluster.channel(node))).collect();
    calls.create(2, &[]).await;
    calls.admin.rebalance(Some(&cluster.addresses[late])).await.unwrap();
    cluster.placed().await;
    let number = pb::BatchNumber { producer_id: vec![7; 16].into(), sequence: 1, seen: 0 };
    let (batch, events) = (Some(number), vec![event(&keys_of(0, 2).next().unwrap(), 0)]);
    let push = async |node: usize| {
        let (queue, events, batch) = (QUEUE.into(), events.clone(), batch.clone());
        let request = pb::PushRequest { queue, events, batch, ..Default::default() };
        Ok(channels[node].clone().push(request).await?.into_inner().results)
    };
    let stream = async |shard| -> Result<(), Status> {
        let (queue, events, batch) = (QUEUE.into(), events.clone(), batch.clone());
        let request = pb::PushStreamRequest { queue, events, batch, shard, ..Default::default() };
        let mut service = channels[late].clone();
        let mut answers = service.push_stream(tokio_stream::iter([request])).await?.into_inner();
        while answers.message().await?.is_some() {}
        Ok(())
    };

    // The node knows first of no such queue, and then of an earlier one, with the same count or another.
    for earlier in [None, Some(2), Some(1)] {
        calls.admin.delete_queue(QUEUE).await.unwrap();
        if let Some(shards) = earlier {
            calls.create(shards, &[]).await;
        }
        cluster.settled(3).await;
        cluster.nodes[late].signal(Signal::STOP);
        if earlier.is_some() {
            calls.admin.delete_queue(QUEUE).await.unwrap();
        }
        calls.create(2, &[]).await;
        let stored = served(async || push(controller).await).await;
        let choice = Some(pb::ShardChoice { index: 0, count: 2 });
        // When the node resumes, the pushes arrive together with the log entries that it has missed.
        let wake = async {
            served(async || push(controller).await).await;
            cluster.nodes[late].signal(Signal::CONT);
        };
        let answers = async { tokio::join!(push(late), stream(None), stream(choice), wake) };
        let (unary, split, chosen, ()) = within("the answers", answers).await;
        for status in [unary.err(), split.err(), chosen.err()].into_iter().flatten() {
            assert_eq!(status.code(), Code::Unavailable, "{earlier:?}: {status}");
        }
        assert_eq!(served(async || push(late).await).await, stored);
        assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 1);
    }
}

/// Operators wait for "in place" before they replace the next disk.
#[tokio::test(flavor = "multi_thread")]
async fn shard_is_not_in_place_from_the_moment_that_a_replica_is_lost() {
    let mut cluster = TestCluster::start(&[]).await;
    let controller = cluster.settled(3).await;
    let calls = cluster.calls(controller).await;
    calls.create(3, &[]).await;
    cluster.placed().await;

    let lost = cluster.others(controller)[0];
    cluster.wipe(lost).await;
    let shards = eventually("the shards", async || calls.admin.pool().await.ok()).await.shards;
    assert_eq!(shards.iter().map(|shard| shard.settled).collect::<Vec<_>>(), [false; 3]);
    cluster.restart(lost).await;
    assert_eq!(cluster.spread().await, [(3, 1); 3]);
}

#[tokio::test(flavor = "multi_thread")]
async fn single_server_takes_its_shards_into_a_cluster_and_out_again() {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.nodes[0].args = vec!["--insecure".into()];
    cluster.restart(0).await;
    let calls = cluster.calls(0).await;
    // So that the leases pulled below end with their servers.
    calls.create(3, &[("handover", "on-disconnect")]).await;
    calls.push(0..30).await;
    for node in 1..3 {
        cluster.seed(node, 0..3, &[]);
        cluster.restart(node).await;
        cluster.command(0, &["add", &cluster.addresses[node]]).await.unwrap();
    }
    cluster.settled(3).await;
    cluster.command(0, &["rebalance", "--yes"]).await.unwrap();
    assert_eq!(cluster.spread().await, [(3, 1); 3]);

    // Each node's history covers only the shards that it led, and all three nodes contribute to the backup.
    let leases = served(async || {
        let request = keylane::proto::PullRequest {
            queue: QUEUE.into(),
            worker: "w".into(),
            max_keys: 30,
            ..Default::default()
        };
        cluster.calls(2).await.service().pull(request).await
    });
    let pulled = leases.await.into_inner().leases.len();
    let assigned = async || {
        let entries = calls.admin.history(QUEUE, HistoryFilter::default()).all().await.unwrap();
        assert!(entries.is_sorted_by_key(|it| it.time.map(|at| (-at.seconds, -at.nanos))));
        (entries.iter().filter(|it| it.kind == "assigned").count() == pulled).then_some(())
    };
    eventually("the whole history", assigned).await;
    let output =
        keylane().args(["backup", "-", "--server", &cluster.addresses[1]]).output().await.unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("backed up 30 events"), "{output:?}");

    for node in 0..3 {
        cluster.nodes[node].kill().await;
    }
    let mut recover = keylane();
    recover.args(["cluster", "recover", "--yes", "--data"]).arg(cluster.nodes[1].data());
    assert!(recover.output().await.unwrap().status.success());
    cluster.nodes[1].args = vec!["--insecure".into()];
    cluster.restart(1).await;
    assert_eq!(cluster.calls(1).await.drain().await.len(), 30);
}
