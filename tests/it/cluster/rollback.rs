//! Nodes whose disks are rolled back to an old copy, as by restoring a volume's snapshot.

use std::{fs, path::PathBuf};

use keylane::{Client, proto::Acks};
use rustix::process::Signal;
use tonic::Code;

use super::harness::{QUEUE, TestCluster, payloads};
use crate::support::{Process, calls, copy_folder, eventually, keylane, within};

const DIVERGED: &str = "that the other nodes have lost";

/// A copy of a node's data directory.
struct Snapshot {
    data: PathBuf,
    copy: PathBuf,
}

impl Snapshot {
    fn of_stopped(node: &Process) -> Self {
        let (data, copy) = (node.data().to_owned(), node.data().with_extension("copy"));
        copy_folder(&data, &copy);
        Self { data, copy }
    }

    fn of_running(node: &Process) -> Self {
        node.signal(Signal::STOP);
        let snapshot = Self::of_stopped(node);
        node.signal(Signal::CONT);
        snapshot
    }

    fn restore(self) {
        fs::remove_dir_all(&self.data).unwrap();
        fs::rename(self.copy, self.data).unwrap();
    }

    fn restore_only(self, folder: &str) {
        Self { data: self.data.join(folder), copy: self.copy.join(folder) }.restore();
    }
}

async fn has_metric(node: &Process, line: &str) -> bool {
    calls::http_get(node.http_address(), "/metrics", &[]).await.body.lines().any(|it| it == line)
}

async fn await_metric(node: &Process, line: &str) {
    eventually(line, async || has_metric(node, line).await.then_some(())).await;
}

impl TestCluster {
    /// Waits until `shards` shards are quiet. By then, every node has heard how far the others' logs reach.
    async fn await_quiet(&self, shards: usize) {
        for node in &self.nodes {
            await_metric(node, &format!("keylane_quiet_replicas {shards}")).await;
        }
    }

    async fn kill_all(&mut self) {
        for node in &mut self.nodes {
            node.kill().await;
        }
    }

    async fn restart_each(&mut self, nodes: &[usize]) {
        for node in nodes {
            self.restart(*node).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn node_that_another_knows_to_be_rolled_back_elects_no_leader_that_lacks_events() {
    let mut cluster = TestCluster::start(&[]).await;
    let a = cluster.settled(3).await;
    let [b, c] = cluster.others(a)[..] else { unreachable!() };
    let snapshot = Snapshot::of_running(&cluster.nodes[b]);
    cluster.push(a, "k", "on all").await;
    cluster.await_quiet(1).await;
    cluster.nodes[c].kill().await;
    cluster.push(a, "k", "on a and b").await;
    cluster.kill_all().await;
    snapshot.restore();

    cluster.restart_each(&[b, c]).await;
    await_metric(&cluster.nodes[b], "keylane_rolled_back_replicas 1").await;
    // Each try waits a second for a leader, so these outlast an election.
    for node in [b, c, b] {
        let refusal = cluster.try_push(node, "k", "too soon", Acks::Quorum).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
    }
    cluster.restart(a).await;
    await_metric(&cluster.nodes[b], "keylane_rolled_back_replicas 0").await;
    // Now that it has caught up, it votes like any other node.
    cluster.nodes[a].kill().await;
    assert_eq!(payloads(&cluster.pull(b).await), ["on all", "on a and b"]);
    // The others were only killed.
    for node in [a, b, c] {
        assert_eq!(cluster.nodes[node].log().contains("rolled back to an old copy"), node == b);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rolled_back_node_votes_again_once_a_snapshot_has_caught_it_up() {
    let mut cluster = TestCluster::start(&["--log-kept", "0B"]).await;
    let a = cluster.settled(3).await;
    let [b, c] = cluster.others(a)[..] else { unreachable!() };
    let old_disk = Snapshot::of_running(&cluster.nodes[b]);
    cluster.push(a, "k", "kept").await;
    cluster.shorten_log(a).await;
    cluster.shorten_log(c).await;
    cluster.await_quiet(1).await;
    cluster.kill_all().await;
    old_disk.restore();

    cluster.restart_each(&[b, c]).await;
    await_metric(&cluster.nodes[b], "keylane_rolled_back_replicas 1").await;
    cluster.restart(a).await;
    await_metric(&cluster.nodes[b], "keylane_rolled_back_replicas 0").await;
    assert!(cluster.nodes[b].log().contains("installed a snapshot"));
    let leader = cluster.settled(3).await;
    cluster.nodes[if leader == b { a } else { leader }].kill().await;
    assert_eq!(payloads(&cluster.pull(b).await), ["kept"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn rollback_of_one_shards_folder_loses_nothing() {
    let mut cluster = TestCluster::start(&["--shard-pool", "2"]).await;
    let admin = cluster.client().admin();
    admin.create_queue(QUEUE, &[("shards", "2")]).await.unwrap();
    let push_to_both_shards = async |cluster: &TestCluster, round: &str| {
        for key in 0..8 {
            cluster.push(0, &key.to_string(), &format!("{round} {key}")).await;
        }
    };
    cluster.placed().await;
    let snapshot = Snapshot::of_running(&cluster.nodes[1]);
    push_to_both_shards(&cluster, "on all").await;
    cluster.await_quiet(3).await;
    cluster.nodes[2].terminate().await;
    push_to_both_shards(&cluster, "on two").await;
    cluster.kill_all().await;
    snapshot.restore_only("shard-1");

    cluster.restart_each(&[1, 2]).await;
    await_metric(&cluster.nodes[1], "keylane_rolled_back_replicas 1").await;
    cluster.restart(0).await;
    await_metric(&cluster.nodes[1], "keylane_rolled_back_replicas 0").await;
    eventually("every event", async || admin.queue(QUEUE).await.ok().filter(|it| it.pending == 16))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_whose_disks_are_all_restored_continues_from_the_newest() {
    let mut cluster = TestCluster::start(&[]).await;
    let mut snapshots = Vec::new();
    for (node, payload) in ["1", "2", "3"].into_iter().enumerate() {
        cluster.push(0, "k", payload).await;
        cluster.await_quiet(1).await;
        snapshots.push(Snapshot::of_running(&cluster.nodes[node]));
    }
    cluster.kill_all().await;
    snapshots.into_iter().for_each(Snapshot::restore);

    cluster.restart_each(&[2, 1]).await;
    await_metric(&cluster.nodes[1], "keylane_rolled_back_replicas 1").await;
    cluster.nodes[1].kill().await;
    cluster.restart(0).await;
    await_metric(&cluster.nodes[0], "keylane_rolled_back_replicas 1").await;
    cluster.restart(1).await;
    cluster.settled(3).await;
    assert_eq!(payloads(&cluster.pull(0).await), ["1", "2", "3"]);
}

/// Node `a` has the events "lost 1" and "lost 2", and the others have elected a leader without them.
async fn assert_loss_is_noticed_and_events_are_kept(mut cluster: TestCluster, a: usize) {
    let others = cluster.others(a);
    for payload in ["new 1", "new 2", "new 3"] {
        cluster.push(others[0], "k", payload).await;
    }
    // The others now know the old terms only from their checkpoints.
    for node in &others {
        cluster.nodes[*node].terminate().await;
    }
    cluster.restart_each(&others).await;
    cluster.push(others[0], "k", "new 4").await;

    cluster.restart(a).await;
    assert!(!cluster.nodes[a].wait().await.success());
    assert!(cluster.nodes[a].log().contains(DIVERGED));
    let mut asked = others.iter().copied().cycle();
    let leader = eventually("the leader's report", async || {
        let node = asked.next()?;
        has_metric(&cluster.nodes[node], "keylane_diverged_replicas 1").await.then_some(node)
    })
    .await;
    let data = cluster.nodes[a].data().to_str().unwrap().to_owned();
    let mut serve = keylane();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--data", &data]).args(&cluster.nodes[a].args);
    let output = within("the refusal", serve.output()).await.unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains(DIVERGED));

    // The steps of `docs/guides/recover-cluster.md`.
    let mut kept = Process::reserve();
    fs::rename(&data, kept.data()).unwrap();
    cluster.restart(a).await;
    let recover = ["recover", "--data", kept.data().to_str().unwrap(), "--yes"];
    cluster.command(a, &recover).await.unwrap();
    kept.restart().await;
    let lease = calls::pull(&kept.channel().await, QUEUE, "operator").await;
    let pending = Client::connect(kept.address()).await.unwrap().admin().queue(QUEUE).await;
    assert_eq!((payloads(&lease)[0], pending.unwrap().pending), ("lost 1", 2));
    cluster.settled(3).await;
    await_metric(&cluster.nodes[leader], "keylane_diverged_replicas 0").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn loss_that_nobody_could_prevent_is_noticed_and_the_events_are_kept() {
    let mut cluster = TestCluster::start(&[]).await;
    let a = cluster.settled(3).await;
    let [b, c] = cluster.others(a)[..] else { unreachable!() };
    cluster.nodes[c].kill().await;
    let snapshot = Snapshot::of_running(&cluster.nodes[b]);
    for payload in ["lost 1", "lost 2"] {
        cluster.push(a, "k", payload).await;
    }
    cluster.kill_all().await;
    snapshot.restore();
    cluster.restart_each(&[b, c]).await;
    assert_loss_is_noticed_and_events_are_kept(cluster, a).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn forgotten_vote_that_gives_a_term_two_leaders_is_noticed() {
    let mut cluster = TestCluster::start(&[]).await;
    let [a, b, c] = [0, 1, 2];
    cluster.await_quiet(1).await;
    cluster.kill_all().await;
    let snapshot = Snapshot::of_stopped(&cluster.nodes[b]);
    cluster.restart_each(&[a, b]).await;
    for payload in ["lost 1", "lost 2"] {
        cluster.push(a, "k", payload).await;
    }
    cluster.nodes[a].terminate().await;
    cluster.kill_all().await;
    snapshot.restore();
    cluster.restart_each(&[b, c]).await;
    assert_loss_is_noticed_and_events_are_kept(cluster, a).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn replica_that_was_moved_away_is_kept_if_it_has_lost_events() {
    let mut cluster = TestCluster::reserve(4).await;
    let [a, b, c, spare] = [0, 1, 2, 3];
    cluster.form(3, &["--shard-pool", "2"]).await;
    cluster.client().admin().create_queue(QUEUE, &[("shards", "2")]).await.unwrap();
    cluster.placed().await;
    cluster.nodes[c].kill().await;
    let snapshot = Snapshot::of_running(&cluster.nodes[b]);
    // Each restart raises the term, so that it ends ahead of the term of the next leader.
    for round in 0..3 {
        cluster.kill_all().await;
        cluster.restart_each(&[a, b]).await;
        for key in 0..16 {
            cluster.push(a, &key.to_string(), &format!("lost {round} {key}")).await;
        }
    }
    cluster.nodes[a].terminate().await;
    cluster.kill_all().await;
    snapshot.restore_only("shard-1");

    cluster.seed(spare, 0..4, &["--shard-pool", "2"]);
    cluster.restart_each(&[b, c, spare]).await;
    let commands =
        [&["add", &cluster.addresses[spare]][..], &["drain", &cluster.addresses[a], "--yes"]];
    for command in commands {
        eventually(command[0], async || cluster.command(b, command).await.ok()).await;
    }
    cluster.placed().await;
    cluster.restart(a).await;
    assert!(!cluster.nodes[a].wait().await.success());
    assert!(cluster.nodes[a].log().contains(DIVERGED));
    assert!(cluster.nodes[a].data().join("shard-1").is_dir());
}
