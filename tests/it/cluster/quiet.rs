//! Idle shards sleep, and still do all that busy ones do.

use std::{
    fs,
    time::{Duration, Instant},
};

use keylane::proto::{self as pb, Acks, worker_service_client::WorkerServiceClient};
use rustix::process::Signal;
use tokio::time::sleep;
use tokio_stream::StreamExt;
use tonic::Code;

use super::harness::{QUEUE, TestCluster, payloads};
use crate::{
    shards::{Calls, keys_of},
    support::{
        LastSeen, Process,
        calls::http_get,
        eventually,
        internal::{self, replication_service_client::ReplicationServiceClient},
        within,
    },
};

/// With this setting a worker gets its leases without any write to the log.
const AT_ONCE: (&str, &str) = ("handover", "on-disconnect");

async fn gauge(node: &Process, name: &str) -> usize {
    let metrics = http_get(node.http_address(), "/metrics", &[]).await.body;
    let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("{name} is not in {metrics}"))
}

/// Waits until every replica on these nodes is quiet.
async fn await_quiet(nodes: &[Process]) {
    let mut seen = LastSeen::default();
    eventually("every replica to be quiet", async || {
        for node in nodes {
            let replicas = 1 + gauge(node, "keylane_shards_held").await;
            let quiet = seen.note(gauge(node, "keylane_quiet_replicas").await);
            (quiet == replicas).then_some(())?;
        }
        Some(())
    })
    .await;
}

/// Waits until three nodes are quiet, and returns the leader of shard 0.
async fn quiet_leader(cluster: &TestCluster) -> usize {
    cluster.settled(3).await;
    await_quiet(&cluster.nodes[..3]).await;
    cluster.settled(3).await
}

/// How often the threads of the node's replicas have gone to sleep.
fn wake_ups(node: &Process) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", node.pid())).unwrap().flatten();
    let statuses = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    let count = |status: String| {
        let line = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
        line.unwrap().trim().parse::<u64>().unwrap()
    };
    statuses.filter(|status| status.starts_with("Name:\tshard\n")).map(count).sum()
}

async fn sharded_cluster(shards: u32) -> TestCluster {
    let cluster = TestCluster::start(&[]).await;
    let calls = Calls { channel: cluster.channel(0), admin: cluster.client().admin() };
    calls.create(shards, &[]).await;
    cluster.placed().await;
    cluster
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_shards_sleep_and_stay_in_sync() {
    let cluster = sharded_cluster(3).await;
    await_quiet(&cluster.nodes).await;
    // With its own heartbeats, each of the 12 replicas would wake at least 10 times in this time.
    let mut seen = LastSeen::default();
    eventually("two seconds of sleep", async || {
        let total = || cluster.nodes.iter().map(wake_ups).sum::<u64>();
        let before = total();
        sleep(Duration::from_secs(2)).await;
        (1..=24).contains(&seen.note(total() - before)).then_some(())
    })
    .await;
    eventually("the shards to be in place while they are quiet", async || {
        cluster.placed().await;
        (gauge(&cluster.nodes[0], "keylane_quiet_replicas").await == 4).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn quiet_shard_confirms_a_workers_heartbeats_and_delivers_the_next_push() {
    let cluster = TestCluster::start(&[]).await;
    let calls = Calls { channel: cluster.channel(0), admin: cluster.client().admin() };
    calls.create(1, &[]).await;
    // An election on an overloaded machine ends the stream, and the test then starts over.
    let mut worker = eventually("heartbeats that leave the shard quiet", async || {
        let leader = cluster.settled(3).await;
        let calls = Calls { channel: cluster.channel(leader), admin: calls.admin.clone() };
        let mut worker = calls.join("idle", 1, 1).await;
        await_quiet(&cluster.nodes).await;
        // These take longer than the lease from Raft's last heartbeat.
        for _ in 0..5 {
            sleep(Duration::from_millis(300)).await;
            worker.send(pb::WorkRequest::default());
            while worker.confirmed < worker.sent {
                worker.read().await.ok()?;
            }
            (gauge(&cluster.nodes[leader], "keylane_quiet_replicas").await == 1).then_some(())?;
        }
        Some(worker)
    })
    .await;
    cluster.push(0, "k", "first").await;
    assert_eq!(payloads(&worker.finish_one().await), ["first"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn quiet_leader_that_is_killed_or_paused_is_replaced() {
    let mut cluster = TestCluster::start(&[]).await;
    for (round, signal) in [Signal::KILL, Signal::STOP].into_iter().enumerate() {
        cluster.push(0, "k", &round.to_string()).await;
        let old = quiet_leader(&cluster).await;
        let (node, start) = (cluster.others(old)[0], Instant::now());
        cluster.nodes[old].signal(signal);
        cluster.successor(node, old).await;
        println!("{signal:?}: replaced after {:?}", start.elapsed());
        cluster.restart(old).await;
    }
    assert_eq!(payloads(&cluster.pull(0).await), ["0", "1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn quiet_leader_that_is_cut_off_grants_and_confirms_nothing_and_is_replaced() {
    let cluster = TestCluster::start(&[]).await;
    cluster.client().admin().create_queue(QUEUE, &[AT_ONCE]).await.unwrap();
    cluster.push(0, "k", "ready").await;
    for (sending, receiving) in [(true, true), (true, false), (false, true)] {
        let old = quiet_leader(&cluster).await;
        let start = Instant::now();
        cluster.isolate(old, sending, receiving);
        // The leader lease has ended by then, but the leader still takes calls.
        sleep(Duration::from_millis(700)).await;
        let hello = pb::Hello { queue: QUEUE.into(), worker: "late".into(), ..Default::default() };
        let hello = pb::WorkRequest { hello: Some(hello), ..Default::default() };
        let heartbeat = pb::WorkRequest { sequence: 1, ..Default::default() };
        let requests = tokio_stream::iter([hello, heartbeat]).chain(tokio_stream::pending());
        let work = async {
            let mut service = WorkerServiceClient::new(cluster.channel(old));
            let mut responses = service.work(requests).await.ok()?.into_inner();
            while let Some(response) = responses.message().await.ok()? {
                assert_eq!((response.leases, response.confirmed), (Vec::new(), 0));
            }
            Some(())
        };
        let replaced = async {
            cluster.successor(cluster.others(old)[0], old).await;
            println!("cut {sending} {receiving}: replaced after {:?}", start.elapsed());
        };
        tokio::join!(within("the stream to end", work), replaced);
        let pushed = cluster.try_push(old, "k", "in doubt", Acks::Quorum).await;
        assert_eq!(pushed.unwrap_err().code(), Code::Unavailable);
        cluster.isolate(old, false, false);
    }
}

/// The test acts as a rival candidate. Raft itself would vote for it, having heard no heartbeat for over a second.
#[tokio::test(flavor = "multi_thread")]
async fn no_replica_of_a_quiet_shard_votes_for_a_rival() {
    let cluster = TestCluster::start(&[]).await;
    for node in 0..3 {
        let mut replica = ReplicationServiceClient::new(cluster.channel(node));
        let hello = replica.hello(internal::HelloRequest::default()).await.unwrap().into_inner();
        let recipient = internal::Recipient { cluster: hello.cluster, node: hello.node, shard: 0 };
        let ballot = internal::ElectRequest {
            recipient: Some(recipient),
            vote: Some(internal::Vote { term: 1000, node: 1, won: false }),
            last: Some(internal::LogId { term: 999, index: 999 }),
            pre_vote: true,
            ..Default::default()
        };
        eventually("a refusal", async || {
            await_quiet(&cluster.nodes).await;
            sleep(Duration::from_millis(1500)).await;
            let refusal = replica.elect(ballot.clone()).await.err();
            refusal.filter(|it| it.message().contains("still backs its leader"))
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn follower_of_quiet_shards_catches_up_after_a_restart_an_absence_and_a_lost_disk() {
    let mut cluster = sharded_cluster(2).await;
    let keys = || (0..2).flat_map(|shard| keys_of(shard, 2).take(1));
    await_quiet(&cluster.nodes).await;
    cluster.restart(2).await;
    await_quiet(&cluster.nodes).await;

    cluster.nodes[2].kill().await;
    for key in keys() {
        cluster.push(0, &key, &key).await;
    }
    cluster.restart(2).await;
    // A follower is quiet only if it has applied the leader's whole log.
    cluster.placed().await;
    await_quiet(&cluster.nodes).await;

    cluster.wipe(1).await;
    cluster.restart(1).await;
    cluster.settled(3).await;
    cluster.placed().await;
    await_quiet(&cluster.nodes).await;
    assert_eq!(gauge(&cluster.nodes[1], "keylane_shards_held").await, 2);

    // The two nodes that had to catch up are now the majority.
    cluster.wipe(0).await;
    let mut kept = [cluster.pull(1).await.key, cluster.pull(2).await.key];
    kept.sort_by_key(|key| keys().position(|it| it == *key));
    assert!(keys().eq(kept));
}

#[tokio::test(flavor = "multi_thread")]
async fn quiet_shard_changes_its_leader_and_its_members() {
    let mut cluster = TestCluster::reserve(4).await;
    cluster.form(3, &[]).await;
    cluster.seed(3, 0..4, &[]);
    cluster.restart(3).await;
    // Raft's own lease has ended by then. The calls are not retried, because an operator's would not be.
    let long_quiet = async |nodes| {
        await_quiet(nodes).await;
        sleep(Duration::from_millis(1500)).await;
    };

    let next = cluster.others(quiet_leader(&cluster).await)[0];
    long_quiet(&cluster.nodes[..3]).await;
    cluster.command(0, &["transfer", &cluster.addresses[next]]).await.unwrap();
    assert_eq!(cluster.settled(3).await, next);

    long_quiet(&cluster.nodes[..3]).await;
    cluster.command(0, &["add", &cluster.addresses[3]]).await.unwrap();
    cluster.settled(4).await;

    long_quiet(&cluster.nodes).await;
    cluster.command(0, &["remove", &cluster.addresses[3]]).await.unwrap();
    cluster.settled(3).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the previous release"]
async fn previous_release_gets_heartbeats_until_it_is_upgraded() {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.nodes[2].use_previous_release(true);
    cluster.form(3, &[]).await;
    let (admin, address) = (cluster.client().admin(), cluster.addresses[0].clone());
    eventually("five idle seconds without an election", async || {
        admin.transfer_leadership(Some(&address)).await.ok().filter(|it| *it == address)?;
        let term = cluster.view(0).await?.term;
        sleep(Duration::from_secs(5)).await;
        assert_eq!(gauge(&cluster.nodes[0], "keylane_quiet_replicas").await, 0);
        let view = cluster.view(2).await?;
        (view.term == term && cluster.leader_in(&view) == Some(0)).then_some(())
    })
    .await;
    cluster.nodes[2].use_previous_release(false);
    cluster.restart(2).await;
    await_quiet(&cluster.nodes).await;
}
