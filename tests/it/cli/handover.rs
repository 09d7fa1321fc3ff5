//! `keylane work` keeps its commands through an outage, and ends them before their keys move.

use rustix::process::Signal;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    process::Child,
    sync::watch,
};

use super::{
    Fixture, assert_contains,
    commands::{is_alive, stubborn_script},
    finish, json_lines, signal, until_file,
};
use crate::support::{Process, eventually};

/// A timeout so long that no lease expires, even on a loaded machine.
const PATIENT_QUEUE: &str = "queue create q --set handover_grace=2m --set lease_timeout=2m";

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Up,
    /// Connections are closed.
    Down,
    /// Connections stay open, and carry nothing.
    Silent,
}

/// Starts a proxy in front of the server. Returns its address, and a switch for its link.
async fn proxy(fixture: &Fixture) -> (String, watch::Sender<Link>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (server, (switch, link)) = (fixture.server.address().to_owned(), watch::channel(Link::Up));
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let (server, mut link) = (server.clone(), link.clone());
            tokio::spawn(async move {
                let mut far = TcpStream::connect(server).await.unwrap();
                tokio::select! {
                    biased;
                    _ = link.wait_for(|link| *link != Link::Up) => {}
                    _ = copy_bidirectional(&mut near, &mut far) => return,
                }
                let _ = link.wait_for(|link| *link != Link::Silent).await;
            });
        }
    });
    (address, switch)
}

/// A worker whose commands note their start and end in the file `log`, and last until `go` exists.
fn slow_worker(fixture: &Fixture, flags: &str) -> Child {
    let script =
        format!("echo start $(cat) $KEYLANE_ATTEMPT >> log; {}; echo end >> log", until_file("go"));
    fixture.work(&format!("--until-empty {flags}"), &script)
}

/// Lets the commands end, and checks that each of the events 1 and 2 had a single, whole run.
async fn assert_undisturbed(fixture: &Fixture, workers: [Child; 2]) {
    fixture.write("go", "");
    for worker in workers {
        finish(worker).await.ok();
    }
    assert_eq!(fixture.read("log"), "start 1 1\nend\nstart 2 1\nend\n");
}

/// Starts a worker that takes the key `a`, and then one that is idle.
async fn busy_and_idle(fixture: &Fixture, busy_flags: &str, idle_flags: &str) -> [Child; 2] {
    fixture.ok(PATIENT_QUEUE).await;
    fixture.push("a:1 a:2").await;
    let busy = slow_worker(fixture, &format!("--name busy {busy_flags}"));
    fixture.written("log").await;
    let idle = slow_worker(fixture, idle_flags);
    fixture.until("queue show q", "/workers", 2).await;
    [busy, idle]
}

#[tokio::test]
async fn a_dropped_connection_ends_no_command() {
    let fixture = Fixture::start().await;
    let (address, link) = proxy(&fixture).await;
    let mut workers = busy_and_idle(&fixture, &format!("--server {address}"), "").await;
    link.send_replace(Link::Down);
    let warning = tokio::io::AsyncReadExt::read_u8(workers[0].stderr.as_mut().unwrap());
    crate::support::within("the worker to notice", warning).await.unwrap();
    link.send_replace(Link::Up);
    assert_undisturbed(&fixture, workers).await;
}

#[tokio::test]
async fn a_restart_of_the_server_ends_no_command() {
    for clean in [true, false] {
        let mut fixture = Fixture::start().await;
        let workers = busy_and_idle(&fixture, "", "").await;
        if clean {
            fixture.server.terminate().await;
        }
        fixture.server.restart().await;
        fixture.until("key show q a", "/status", "leased").await;
        assert_undisturbed(&fixture, workers).await;
    }
}

#[tokio::test]
async fn a_failover_ends_no_command() {
    let mut nodes: Vec<_> = (0..3).map(|_| Process::reserve()).collect();
    let members = nodes.iter().map(Process::address).collect::<Vec<_>>().join(",");
    for node in &mut nodes {
        node.args = ["--http", "off", "--insecure", "--cluster", &members].map(Into::into).into();
        node.restart().await;
    }
    let mut fixture = Fixture { server: nodes.remove(0), directory: tempfile::tempdir().unwrap() };
    let leader = async |fixture: &Fixture| {
        let status = fixture.run("cluster status --json").await.out;
        let status: serde_json::Value = serde_json::from_str(&status).ok()?;
        let voters = status["members"].as_array()?.iter().filter(|it| it["role"] != "learner");
        status["leader"].as_str().filter(|_| voters.count() == 3).map(String::from)
    };
    eventually("the cluster to form", async || leader(&fixture).await).await;
    let flags = format!("--server {members}");
    let workers = busy_and_idle(&fixture, &flags, &flags).await;

    let old = eventually("a leader", async || leader(&fixture).await).await;
    if old == fixture.server.address() {
        std::mem::swap(&mut fixture.server, &mut nodes[0]);
    }
    nodes.iter_mut().find(|node| node.address() == old).unwrap().kill().await;
    eventually("another leader", async || leader(&fixture).await.filter(|new| *new != old)).await;
    fixture.until("key show q a", "/status", "leased").await;
    assert_undisturbed(&fixture, workers).await;
}

/// Under the default settings, with a command that only SIGKILL ends.
#[tokio::test]
async fn a_worker_that_is_cut_off_ends_its_command_before_another_gets_the_key() {
    let check = async |cut| {
        let fixture = Fixture::start().await;
        if cut == Link::Silent {
            fixture.ok("queue create q --set lease_timeout=5s").await;
        }
        fixture.push("a:1").await;
        fixture.write("child.sh", stubborn_script("child"));
        let (address, link) = proxy(&fixture).await;
        let script = "trap 'echo > terminated' TERM; sh child.sh & wait";
        let _cut_off = fixture.work(&format!("--server {address}"), script);
        fixture.written("child").await;
        let script = format!(
            "if {}; then echo overlap; else echo alone $KEYLANE_REDELIVERED; fi",
            is_alive("child")
        );
        let successor = fixture.work("--until-empty", &script);
        fixture.until("queue show q", "/workers", 2).await;
        link.send_replace(cut);
        assert_eq!(finish(successor).await.ok(), "alone 1\n");
        assert!(fixture.path("terminated").exists());
    };
    tokio::join!(check(Link::Down), check(Link::Silent));
}

#[tokio::test]
async fn a_command_that_outlasts_the_handler_timeout_is_gone_before_the_retry() {
    let fixture = Fixture::start().await;
    fixture
        .ok("queue create q --set handler_timeout=2s --set retry_min=1ms --set retry_max=1ms")
        .await;
    fixture.push("a:1").await;
    fixture.write("child.sh", stubborn_script("child"));
    let script = format!(
        "[ -s child ] || exec sh child.sh; if {}; then echo overlap; else echo alone; fi",
        is_alive("child")
    );
    let finished = finish(fixture.work("--until-empty --concurrency 2", &script)).await;
    assert_contains(&finished.err, &["lease is lost"]);
    assert!(finished.ok().lines().eq(["alone"]));
}

#[tokio::test]
async fn until_empty_waits_for_the_keys_of_a_dead_worker_and_marks_them() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set handover_grace=2s").await;
    fixture.push("a:1").await;
    let dead =
        fixture.work("", &format!("echo $KEYLANE_REDELIVERED > seen; {}", until_file("never")));
    assert_eq!(fixture.written("seen").await, "0\n");
    signal(&dead, Signal::KILL);
    let lines = json_lines(&fixture.ok("work q --until-empty").await);
    assert_eq!((lines.len(), &lines[0]["redelivered"]), (1, &true.into()), "{lines:?}");
}
