//! `--max-connections` holds back producers and workers, and never an operator or another node.

use keylane::Client;
use keylane_core::limits;
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tonic::Code;

use super::metric;
use crate::support::{
    Process,
    calls::{OpenWorker, http_get, push},
    eventually, keylane,
};

/// What an HTTP/2 client opens with, and empty settings.
const HANDSHAKE_TIMEOUT: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn idle_connections(address: &str, count: usize, greeting: &[u8]) -> Vec<TcpStream> {
    let mut connections = Vec::new();
    for _ in 0..count {
        let mut connection = TcpStream::connect(address).await.unwrap();
        // It may have been closed already, for a later one.
        _ = connection.write_all(greeting).await;
        connections.push(connection);
    }
    connections
}

#[tokio::test]
async fn idle_connections_give_way_on_both_ports() {
    let server = Process::start_with(&["--max-connections", "2", "--keepalive", "1h"]).await;
    let http = server.http_address();
    push(&server.channel().await, "q", &["a"]).await.unwrap();
    let mut worker = OpenWorker::with_lease(server.channel().await, "q", None).await;

    let most = 2 + limits::SPARE_CONNECTIONS;
    let idle = idle_connections(server.address(), most + 10, HANDSHAKE_TIMEOUT).await;
    let admin = Client::connect(server.address()).await.unwrap().admin();
    assert_eq!(admin.queue("q").await.unwrap().workers, 1);
    push(&server.channel().await, "q", &["b"]).await.unwrap();
    assert_eq!(http_get(http, "/readyz", &[]).await.status, 200);
    assert!(metric(http, "keylane_connections").await <= most);
    assert!(metric(http, r#"keylane_connections_closed_total{reason="idle"}"#).await >= 10);
    admin.drain_worker("q", "open").await.unwrap();
    while !worker.responses.message().await.unwrap().expect("an open stream").drain {}

    drop(idle);
    let _idle = idle_connections(http, limits::HTTP_CONNECTIONS + 10, b"").await;
    assert_eq!(http_get(http, "/livez", &[]).await.status, 200);
}

#[tokio::test]
async fn a_full_server_says_so_and_still_serves_operators() {
    let server = Process::start_with(&["--max-connections", "1"]).await;
    let (http, client) = (server.http_address(), Client::connect(server.address()).await.unwrap());
    client.admin().create_queue("q", &[]).await.unwrap();
    let worker = OpenWorker::greeted(server.channel().await, "q", None).await;

    let channel = server.channel().await;
    let refusal = push(&channel, "q", &["a"]).await.unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal}");
    let run = async |args: &str| {
        let mut command = keylane();
        command.args(args.split(' ')).env("KEYLANE_SERVER", server.address());
        command.output().await.unwrap()
    };
    let pushed = run("push q --key a --data x --timeout 5s").await;
    let error = String::from_utf8_lossy(&pushed.stderr);
    assert!(error.contains("--max-connections") && !error.contains("TLS"), "{error}");
    assert!(run("queue show q").await.status.success());

    let readiness = http_get(http, "/readyz", &[]).await;
    assert!(readiness.status == 503 && readiness.body.contains("--max-connections"));
    assert!(!run("health").await.status.success());
    assert_eq!(metric(http, "keylane_ready").await, 0);
    assert_eq!(metric(http, "keylane_busy_connections").await, 1);
    assert_eq!(metric(http, r#"keylane_workers{queue="q"}"#).await, 1);
    assert!(metric(http, "keylane_connections_refused_total").await >= 2);

    drop(worker);
    eventually("room", async || push(&channel, "q", &["a"]).await.ok()).await;
    eventually("health", async || run("health").await.status.success().then_some(())).await;
    assert_eq!(http_get(http, "/readyz", &[]).await.status, 200);
}

#[tokio::test]
async fn a_full_leader_still_takes_what_other_nodes_pass_on() {
    let mut nodes = [(); 3].map(|()| Process::reserve());
    let seeds = nodes.each_ref().map(Process::address).join(",");
    for node in &mut nodes {
        node.args = ["--cluster", &seeds, "--max-connections", "1"].map(String::from).into();
        node.restart().await;
    }
    let first = nodes[0].channel().await;
    eventually("a leader", async || push(&first, "q", &["a"]).await.ok()).await;
    let leader = eventually("the leader's metrics", async || {
        for (at, node) in nodes.iter().enumerate() {
            if metric(node.http_address(), "keylane_leader").await == 1 {
                return Some(at);
            }
        }
        None
    })
    .await;
    nodes.swap(0, leader);
    let _worker = OpenWorker::greeted(nodes[0].channel().await, "q", None).await;
    let refusal = push(&nodes[0].channel().await, "q", &["b"]).await.unwrap_err();
    assert!(refusal.message().contains("--max-connections"), "{refusal}");
    for follower in &nodes[1..] {
        let channel = follower.channel().await;
        eventually("a push", async || push(&channel, "q", &["b"]).await.ok()).await;
    }
}
