//! The cluster's version, and running alongside nodes of the previous release.

use std::{env, fs, path::Path, time::Duration};

use keylane::proto::Acks;
use keylane_core::ledger::VERSION;
use serde_json::Value;
use tokio::process::Command;

use super::{clients::Clients, harness::TestCluster};
use crate::shards::{event, pipelines::emit, timers::timed};
use crate::support::internal::{self as pb, replication_service_client::ReplicationServiceClient};
use crate::support::{LastSeen, Process, eventually, keylane, within};

/// With these flags, a node of either release that is down even briefly needs a snapshot.
const ARGS: [&str; 2] = ["--log-kept", "0B"];
const NEW_FEATURE: [(&str, &str); 1] = [("handover", "after-grace")];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("set {name}, as .ci/run does"))
}

/// Runs the previous release on a data directory, and returns the error that it prints.
async fn previous_refuses(args: &[&str], data: &Path) -> String {
    let mut command = Command::new(variable("KEYLANE_PREVIOUS_BINARY"));
    command.args(args).arg("--data").arg(data).kill_on_drop(true);
    let output = within("the previous release to stop", command.output()).await.unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && !complaint.contains("panicked"), "{complaint}");
    complaint
}

async fn await_versions(cluster: &TestCluster, node: usize, version: u32, members: &[u32]) {
    let mut seen = LastSeen::default();
    eventually("the versions", async || {
        let view = seen.note(cluster.view(node).await?);
        let mut versions: Vec<_> = view.members.iter().filter_map(|it| it.version).collect();
        versions.sort_unstable();
        (view.version == version && versions == members).then_some(())
    })
    .await;
}

async fn await_version_on_disk(process: &Process) {
    let format = || fs::read_to_string(process.data().join("format")).unwrap();
    let raised = format!("keylane data format {VERSION}\n");
    eventually("the format to rise", async || (format() == raised).then_some(())).await;
}

#[tokio::test]
async fn new_cluster_has_this_version_and_shows_it() {
    let cluster = TestCluster::start(&[]).await;
    await_versions(&cluster, 0, VERSION, &[VERSION; 3]).await;
    let status: Value = cluster.command(1, &["status", "--json"]).await.unwrap().parse().unwrap();
    assert_eq!(status["version"], VERSION);
    assert_eq!(status["members"][2]["version"], VERSION);
    assert!(cluster.command(1, &["status"]).await.unwrap().contains("VERSION"));
    for node in &cluster.nodes {
        await_version_on_disk(node).await;
    }
}

/// The test acts as the leader.
#[tokio::test]
async fn replica_stops_at_an_entry_that_it_cannot_apply() {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.seed(0, 0..3, &[]);
    cluster.restart(0).await;
    let mut follower = ReplicationServiceClient::new(cluster.channel(0));
    let node = follower.hello(pb::HelloRequest::default()).await.unwrap().get_ref().node;
    let id = Some(pb::LogId { term: 1, index: 0 });
    let batch = pb::Batch { records: vec![0xff; 16].into(), ..Default::default() };
    let append = pb::AppendRequest {
        recipient: Some(pb::Recipient { cluster: 7, node, shard: 0 }),
        vote: Some(pb::Vote { term: 1, node: 1, won: true }),
        entries: vec![pb::Entry { id, payload: Some(pb::entry::Payload::Batch(batch)) }],
        committed: id,
        ..Default::default()
    };
    let _answers = follower.append(tokio_stream::iter([append])).await;
    assert!(!cluster.nodes[0].wait().await.success());
    let log = cluster.nodes[0].log();
    assert!(log.contains("entry 0 of the log") && log.contains("run that release"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the previous release"]
async fn previous_release_is_replaced_a_node_at_a_time_under_load() {
    upgrade(1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the previous release"]
async fn previous_release_with_shards_is_replaced_a_node_at_a_time_under_load() {
    upgrade(4).await;
}

async fn upgrade(shards: u32) {
    let mut cluster = TestCluster::reserve(3).await;
    cluster.nodes.iter_mut().for_each(|node| node.use_previous_release(true));
    cluster.form(3, &ARGS).await;
    let (nodes, pace) =
        ((0..3).map(|node| cluster.channel(node)).collect(), Duration::from_millis(50));
    let clients =
        within("a queue", Clients::start(nodes, "q", shards, Acks::Quorum, pace, 1)).await;
    let admin = cluster.client().admin();

    replace(&mut cluster, &clients, 0, false).await;
    lead(&cluster, &clients, 0).await;
    await_versions(&cluster, 0, 1, &[1, 1, VERSION]).await;
    let refusal = admin.update_queue("q", &NEW_FEATURE).await.unwrap_err().to_string();
    assert!(cluster.addresses[1..].iter().all(|old| refusal.contains(old)), "{refusal}");
    // A shard that an old node leads would deliver the event at once.
    let timer = timed("a", "", Duration::from_secs(3600));
    let refusal = cluster.calls(0).await.try_push(vec![timer]).await.unwrap_err();
    assert!(refusal.message().contains("a timer needs every node"), "{refusal}");
    // Such a shard would also ack an event, and drop what it emits.
    let acks = vec![keylane::proto::Ack {
        emit: vec![emit("next", event("a", ""))],
        ..Default::default()
    }];
    let ack = keylane::proto::AckRequest { queue: "q".into(), acks };
    let refusal = cluster.calls(0).await.service().ack(ack).await.unwrap_err();
    assert!(refusal.message().contains("emitting an event needs every node"), "{refusal}");
    // Until the version rises, any node can be downgraded again, even one that has led.
    replace(&mut cluster, &clients, 0, true).await;

    replace(&mut cluster, &clients, 0, false).await;
    replace(&mut cluster, &clients, 1, false).await;
    // A member that does not answer might be of any release.
    assert!(cluster.nodes[2].terminate().await.success());
    assert!(cluster.nodes[0].terminate().await.success());
    assert!(cluster.nodes[1].terminate().await.success());
    cluster.restart(0).await;
    cluster.restart(1).await;
    await_pushes(&clients).await;
    await_versions(&cluster, 0, 1, &[VERSION; 2]).await;

    cluster.nodes[2].use_previous_release(false);
    cluster.restart(2).await;
    await_versions(&cluster, 0, VERSION, &[VERSION; 3]).await;
    eventually("the new default", async || {
        let settings = admin.queue("q").await.ok()?.settings;
        (settings["handover"] == "after-grace").then_some(())
    })
    .await;
    eventually("the new feature", async || admin.update_queue("q", &NEW_FEATURE).await.ok()).await;
    await_pushes(&clients).await;
    let counts = within("the queue to drain", clients.finish()).await.unwrap();
    println!("{counts:?}");
}

async fn await_pushes(clients: &Clients) {
    let before = clients.confirmed();
    eventually("pushes to go on", async || (clients.confirmed() > before + 50).then_some(())).await;
}

async fn replace(cluster: &mut TestCluster, clients: &Clients, node: usize, previous: bool) {
    assert!(cluster.nodes[node].terminate().await.success());
    await_pushes(clients).await;
    cluster.nodes[node].use_previous_release(previous);
    cluster.restart(node).await;
    cluster.settled(3).await;
    cluster.placed().await;
    await_pushes(clients).await;
}

async fn lead(cluster: &TestCluster, clients: &Clients, node: usize) {
    let (admin, address) = (cluster.client().admin(), &cluster.addresses[node]);
    let transfer = async || admin.transfer_leadership(Some(address)).await.ok();
    eventually("a handover", async || transfer().await.filter(|leader| leader == address)).await;
    await_pushes(clients).await;
}

#[tokio::test]
#[ignore = "needs the previous release"]
async fn previous_release_cannot_join_a_newer_cluster() {
    let mut cluster = TestCluster::reserve(2).await;
    cluster.restart(0).await;
    await_versions(&cluster, 0, VERSION, &[VERSION]).await;
    cluster.nodes[1].use_previous_release(true);
    cluster.seed(1, 0..2, &[]);
    cluster.restart(1).await;
    let refusal = cluster.command(0, &["add", &cluster.addresses[1]]).await.unwrap_err();
    assert!(
        refusal.contains(&format!("{} runs an older release", cluster.addresses[1])),
        "{refusal}"
    );
    assert_eq!(cluster.view(0).await.unwrap().members.len(), 1);
}

#[tokio::test]
#[ignore = "needs the previous release"]
async fn previous_release_refuses_newer_data_and_harms_none_of_it() {
    let mut cluster = TestCluster::reserve(1).await;
    cluster.restart(0).await;
    cluster.push(0, "k", "kept").await;
    await_version_on_disk(&cluster.nodes[0]).await;
    let (scratch, data) = (tempfile::tempdir().unwrap(), cluster.nodes[0].data().to_owned());
    let backup = scratch.path().join("backup").into_os_string().into_string().unwrap();
    let made =
        keylane().args(["backup", &backup, "--server", &cluster.addresses[0]]).output().await;
    assert!(made.unwrap().status.success());
    let complaint = previous_refuses(&["restore", &backup], &scratch.path().join("old")).await;
    assert!(complaint.contains("newer"), "{complaint}");

    let (serve, restored) = (["serve", "--listen", "127.0.0.1:0"], scratch.path().join("new"));
    let made = keylane().args(["restore", &backup, "--data"]).arg(&restored).output().await;
    assert!(made.unwrap().status.success());
    cluster.nodes[0].kill().await;
    for data in [&data, &restored] {
        let complaint = previous_refuses(&serve, data).await;
        assert!(complaint.contains("use a newer keylane"), "{complaint}");
    }
    // As after a crash between logging the version and marking the directory.
    fs::write(data.join("format"), "keylane data format 1\n").unwrap();
    let complaint = previous_refuses(&serve, &data).await;
    assert!(complaint.contains("newer"), "{complaint}");

    cluster.restart(0).await;
    assert_eq!(super::harness::payloads(&cluster.pull(0).await), ["kept"]);
}

#[tokio::test]
#[ignore = "needs the previous release"]
async fn previous_release_of_the_python_sdk_works() {
    let server = Process::start().await;
    let sdk = Path::new(&variable("KEYLANE_PREVIOUS_SOURCE")).join("clients/python/src");
    let mut python = Command::new(variable("PYTHON"));
    python.args(["-B", "-c", include_str!("previous_sdk.py"), server.address()]);
    let output = python.env("PYTHONPATH", &sdk).kill_on_drop(true).output();
    let output = within("the program to end", output).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let imported = String::from_utf8(output.stdout).unwrap();
    assert!(Path::new(&imported).starts_with(&sdk), "{imported}");
}
