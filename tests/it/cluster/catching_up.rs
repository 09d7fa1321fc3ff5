//! Nodes that come back far behind, empty, damaged or from an old copy.

use std::{fs, path::Path};

use keylane::proto::Acks;
use tonic::Code;

use super::harness::{QUEUE, TestCluster, payloads};
use crate::support::{copy_folder, eventually, keylane, within};

impl TestCluster {
    /// Makes the leader delete its log, so that a node that is behind needs a snapshot. It needs `--log-kept 0B`.
    pub async fn shorten_log(&self, leader: usize) {
        // Purging events makes a checkpoint due, and the log before the checkpoint is then deleted.
        for n in 0..24 {
            self.push(leader, "ballast", &format!("{n}{}", "x".repeat(1_000_000))).await;
        }
        self.client().admin().purge_key(QUEUE, "ballast").await.unwrap();
        let data = self.nodes[leader].data().to_owned();
        eventually("the log to go", async || (log_bytes(&data) < 4 << 20).then_some(())).await;
    }
}

/// Makes `node` the leader, and checks that it alone has these events of the key `k`.
async fn has_everything(cluster: &TestCluster, node: usize, expected: &[&str]) {
    cluster.client().admin().transfer_leadership(Some(&cluster.addresses[node])).await.unwrap();
    assert_eq!(cluster.settled(3).await, node);
    assert_eq!(payloads(&cluster.pull(node).await), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn node_that_the_log_no_longer_reaches_gets_a_snapshot() {
    let mut cluster = TestCluster::start(&["--log-kept", "0B"]).await;
    let leader = cluster.settled(3).await;
    let [behind, empty] = cluster.others(leader)[..] else { unreachable!() };
    cluster.push(leader, "k", "1").await;
    cluster.nodes[behind].kill().await;
    cluster.push(leader, "k", "2").await;
    cluster.shorten_log(leader).await;
    cluster.push(leader, "k", "3").await;

    cluster.restart(behind).await;
    cluster.settled(3).await;
    cluster.wipe(empty).await;
    cluster.restart(empty).await;
    cluster.push(leader, "k", "4").await;
    cluster.settled(3).await;
    for node in [behind, empty] {
        assert!(cluster.nodes[node].log().contains("installed a snapshot"));
        cluster.restart(node).await;
        cluster.settled(3).await;
        has_everything(&cluster, node, &["1", "2", "3", "4"]).await;
    }
}

fn files(directory: &Path) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(directory).unwrap().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn segments(data: &Path) -> impl Iterator<Item = std::path::PathBuf> {
    let is_segment = |name: &str| name.starts_with("log-") && !name.ends_with(".index");
    files(data)
        .into_iter()
        .filter(move |path| is_segment(path.file_name().unwrap().to_str().unwrap()))
}

/// The bytes written to the log. Its files are longer, because they are allocated in advance.
fn log_bytes(data: &Path) -> usize {
    let contents = segments(data).filter_map(|path| fs::read(path).ok());
    contents
        .map(|bytes| bytes.iter().step_by(4096).filter(|byte| **byte == b'x').count() * 4096)
        .sum()
}

#[tokio::test]
async fn node_with_an_empty_disk_cannot_help_elect_one_that_lacks_events() {
    let mut cluster = TestCluster::start(&[]).await;
    let leader = cluster.settled(3).await;
    let [wiped, stale] = cluster.others(leader)[..] else { unreachable!() };
    cluster.nodes[stale].kill().await;
    cluster.push(leader, "k", "on two disks").await;
    cluster.nodes[leader].kill().await;
    cluster.wipe(wiped).await;
    cluster.restart(wiped).await;
    cluster.restart(stale).await;
    // Each try waits a second for a leader, so these outlast several elections.
    for node in [wiped, stale].repeat(2) {
        let refusal = cluster.try_push(node, "k", "too soon", Acks::Quorum).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
    }
    cluster.restart(leader).await;
    cluster.settled(3).await;
    has_everything(&cluster, wiped, &["on two disks"]).await;
}

#[tokio::test]
async fn node_with_a_damaged_disk_does_not_start_until_it_is_emptied() {
    let mut cluster = TestCluster::start(&[]).await;
    let leader = cluster.settled(3).await;
    let node = cluster.others(leader)[0];
    for payload in ["to be damaged", "after it"] {
        cluster.try_push(leader, "k", payload, Acks::All).await.unwrap();
    }
    cluster.nodes[node].kill().await;
    let segment = segments(cluster.nodes[node].data()).next().unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    let at = bytes.windows(13).position(|window| window == b"to be damaged").unwrap();
    bytes[at - 64..at].fill(0xff);
    fs::write(segment, bytes).unwrap();
    let mut serve = keylane();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(cluster.nodes[node].data());
    let output =
        within("the refusal", serve.args(&cluster.nodes[node].args).output()).await.unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("is damaged at offset"));

    cluster.wipe(node).await;
    cluster.restart(node).await;
    cluster.settled(3).await;
    has_everything(&cluster, node, &["to be damaged", "after it"]).await;
}

#[tokio::test]
async fn node_from_an_old_copy_is_found_out_and_rejoins_under_a_new_id() {
    let mut cluster = TestCluster::start(&[]).await;
    let leader = cluster.settled(3).await;
    let node = cluster.others(leader)[0];
    let (data, before) =
        (cluster.nodes[node].data().to_owned(), cluster.view(leader).await.unwrap());
    let copy = data.with_extension("copy");
    cluster.nodes[node].kill().await;
    copy_folder(&data, &copy);
    cluster.restart(node).await;
    cluster.settled(3).await;
    cluster.try_push(leader, "k", "after the copy", Acks::All).await.unwrap();

    cluster.wipe(node).await;
    fs::rename(copy, data).unwrap();
    cluster.restart(node).await;
    assert!(!cluster.nodes[node].wait().await.success());
    assert!(cluster.nodes[node].log().contains("lacks entries that this node had confirmed"));
    cluster.restart(node).await;
    cluster.settled(3).await;
    let after = cluster.view(leader).await.unwrap().members;
    assert_eq!(before.members.iter().zip(after).filter(|(old, new)| old.id != new.id).count(), 1);
    has_everything(&cluster, node, &["after the copy"]).await;
}

#[tokio::test]
async fn survivor_of_a_lost_majority_can_begin_a_new_cluster() {
    let mut cluster = TestCluster::start(&[]).await;
    let leader = cluster.settled(3).await;
    let (survivor, old) = (cluster.others(leader)[0], cluster.view(leader).await.unwrap().id);
    cluster.try_push(leader, "k", "kept", Acks::All).await.unwrap();
    let before = cluster.pull(leader).await.token;
    for node in cluster.others(survivor) {
        cluster.wipe(node).await;
    }
    let data = cluster.nodes[survivor].data().to_str().unwrap().to_owned();
    let running = cluster.command(survivor, &["recover", "--data", &data, "--yes"]).await;
    assert!(running.is_err());
    cluster.nodes[survivor].kill().await;
    cluster.command(survivor, &["recover", "--data", &data, "--yes"]).await.unwrap();

    cluster.form(3, &[]).await;
    assert_ne!(cluster.view(leader).await.unwrap().id, old);
    let lease = cluster.pull(leader).await;
    assert_eq!(payloads(&lease), ["kept"]);
    assert!(lease.token > before);
}
