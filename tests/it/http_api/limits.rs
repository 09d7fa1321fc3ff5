//! The limits on a request and on the server hold for HTTP as they do for gRPC.

use std::{convert::Infallible, num::NonZeroU32, time::Duration};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use keylane::server::Http as HttpPort;
use keylane_core::limits::{
    BATCH_EVENTS, KIB, MIB, PAYLOAD_BYTES, REQUEST_BYTES, WAITING_REQUEST_BYTES,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    task::JoinSet,
};

use super::{
    ACK, CREATE_QUEUE, LIST_QUEUES, PULL, PUSH, RAW_PUSH,
    calls::acks_of,
    client::{Http, JSON, VERSIONS},
};
use crate::{
    overload::metric,
    support::{Embedded, eventually, within},
};

fn head(path: &str, length: usize) -> String {
    format!(
        "POST {path} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n"
    )
}

async fn status_line(socket: TcpStream) -> String {
    let mut line = String::new();
    within("a status", BufReader::new(socket).read_line(&mut line)).await.unwrap();
    line
}

/// A body without a declared length, which never ends.
fn unfinished(start: Vec<u8>) -> Body {
    Body::from_stream(stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending()))
}

#[tokio::test]
async fn oversized_body_is_refused_before_it_is_sent() {
    let server = Embedded::start().await;
    let cluster = "/keylane.v1.ClusterService/GetCluster";
    for (path, limit) in [(PUSH, REQUEST_BYTES), (RAW_PUSH, PAYLOAD_BYTES), (cluster, 16 * KIB)] {
        let mut socket = TcpStream::connect(server.address()).await.unwrap();
        socket.write_all(head(path, limit + 1).as_bytes()).await.unwrap();
        assert!(status_line(socket).await.contains(" 400 "), "{path}");
    }
    for version in VERSIONS {
        let mut http = Http::connect_as(version, server.address()).await;
        let body = unfinished(vec![0; PAYLOAD_BYTES + 1]);
        http.send("POST", RAW_PUSH, &[], body).await.refused(400, "the limit of 1 MiB");
    }
}

#[tokio::test]
async fn client_that_sends_everything_first_still_gets_its_refusal() {
    let server = Embedded::start().await;
    let mut socket = TcpStream::connect(server.address()).await.unwrap();
    // More than the sockets' buffers hold.
    let request = [head(RAW_PUSH, 12 * MIB).into_bytes(), vec![0; 12 * MIB]].concat();
    within("the upload", socket.write_all(&request)).await.unwrap();
    assert!(status_line(socket).await.contains(" 400 "));
}

#[tokio::test]
async fn deep_or_dense_json_is_refused_and_the_longest_list_is_not() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let push =
        |events: usize| format!(r#"{{"queue":"q","events":[{}]}}"#, vec!["{}"; events].join(","));
    let headers = vec![r#""a":"""#; BATCH_EVENTS].join(",");
    for (request, words) in [
        ("[".repeat(MIB), "nested"),
        (r#"{"events":["#.repeat(1000), "nested"),
        (push(BATCH_EVENTS + 1), "too many events"),
        (push(10 * BATCH_EVENTS), "too many values"),
        (format!(r#"{{"events":[{{"headers":{{{headers}}}}}]}}"#), "too many values"),
    ] {
        http.post(PUSH, request).await.refused(400, words);
    }
    assert_eq!(http.call(LIST_QUEUES, "").await, json!({}));

    let pushed = http.call(PUSH, push(BATCH_EVENTS)).await;
    assert_eq!(pushed["results"].as_array().unwrap().len(), BATCH_EVENTS);
    let brackets = format!("\\\"{}", "[{".repeat(100));
    http.call(PUSH, json!({ "queue": "q", "events": [{ "key": brackets }] })).await;
}

#[tokio::test]
async fn request_that_pauses_is_ended() {
    let server = Embedded::start_with(|config| config.keepalive = Duration::from_millis(100)).await;
    let mut http = Http::connect(server.address()).await;
    http.send("POST", PUSH, &[JSON], unfinished(b"{".into())).await.refused(503, "did not come");
}

#[tokio::test]
async fn calls_beyond_the_rate_are_refused_but_acks_are_not() {
    let server = Embedded::start_with(|config| config.max_call_rate = NonZeroU32::new(1)).await;
    let mut http = Http::connect(server.address()).await;
    http.call(RAW_PUSH, "x").await;
    let mut until = async |status: u16, path: &str| {
        let probe = async || {
            Some(http.post(path, r#"{"queue":"q"}"#).await).filter(|it| it.status == status)
        };
        eventually("the status", probe).await
    };
    let pulled = until(200, PULL).await.ok();
    let refusal = until(429, RAW_PUSH).await;
    refusal.refused(429, "--max-call-rate");
    assert_eq!(refusal.headers["retry-after"], "1");
    assert_eq!(http.call(ACK, acks_of(&pulled)).await, json!({}));
}

#[tokio::test]
async fn waiting_pull_counts_as_a_call_and_a_connection_until_its_client_hangs_up() {
    for (flag, calls, connections) in [("--max-calls", 1, 10), ("--max-connections", 10, 1)] {
        let server = Embedded::start_with(|config| {
            (config.max_calls, config.max_connections) = (calls, connections);
            config.http = HttpPort::Auto;
        })
        .await;
        let mut http = Http::connect(server.address()).await;
        http.call(CREATE_QUEUE, json!({ "queue": "q" })).await;
        let pull = r#"{"queue":"q","wait":"300s"}"#;
        let mut socket = TcpStream::connect(server.address()).await.unwrap();
        socket.write_all((head(PULL, pull.len()) + pull).as_bytes()).await.unwrap();
        let busy = async || metric(&server.http_address(), "keylane_busy_connections").await;
        eventually("the pull", async || (busy().await == 1).then_some(())).await;

        http.post(RAW_PUSH, "x").await.refused(429, flag);
        drop(socket);
        eventually("room", async || (http.post(RAW_PUSH, "x").await.status == 200).then_some(()))
            .await;
    }
}

#[tokio::test]
async fn large_requests_are_shed_while_their_memory_is_used_up() {
    let server = Embedded::start_with(|config| config.keepalive = Duration::from_secs(3600)).await;
    let upload = bytes::Bytes::from(vec![b' '; 15 * MIB]);
    let mut stalled = JoinSet::new();
    for _ in 0..=WAITING_REQUEST_BYTES / upload.len() {
        let (mut socket, upload) =
            (TcpStream::connect(server.address()).await.unwrap(), upload.clone());
        stalled.spawn(async move {
            socket.write_all(head(PUSH, upload.len() + 1).as_bytes()).await.unwrap();
            socket.write_all(&upload).await.unwrap();
            status_line(socket).await
        });
    }
    assert!(within("a refusal", stalled.join_next()).await.unwrap().unwrap().contains(" 429 "));
    let mut http = Http::connect(server.address()).await;
    http.call(RAW_PUSH, "small").await;

    drop(stalled);
    let mut large = async || http.post(RAW_PUSH, "x".repeat(MIB)).await.status;
    eventually("the memory to come back", async || (large().await == 200).then_some(())).await;
}

#[tokio::test]
async fn client_that_does_not_read_its_replies_is_disconnected() {
    let server = Embedded::start_with(|config| {
        (config.memory_budget, config.http) = (64 * MIB as u64, HttpPort::Auto);
    })
    .await;
    Http::connect(server.address()).await.call(RAW_PUSH, "x".repeat(MIB)).await;
    let (peek, mut unread) = (r#"{"queue":"q"}"#, Vec::new());
    // More replies than the sockets' buffers hold.
    let requests = (head("/keylane.v1.AdminService/Peek", peek.len()) + peek).repeat(20);
    for _ in 0..2 {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(4096).unwrap();
        let mut socket = socket.connect(server.address().parse().unwrap()).await.unwrap();
        socket.write_all(requests.as_bytes()).await.unwrap();
        unread.push(socket);
    }
    let value = async |series| metric(&server.http_address(), series).await;
    let closed = r#"keylane_connections_closed_total{reason="unread"}"#;
    eventually("a disconnection", async || (value(closed).await > 0).then_some(())).await;
    drop(unread);
    eventually("the memory", async || (value("keylane_unread_bytes").await == 0).then_some(()))
        .await;
}
