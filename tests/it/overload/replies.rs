//! Replies that are not read take no more than their share of the memory budget, and hold up nobody who reads.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use keylane::{
    Client,
    proto::{self as pb, producer_service_client::ProducerServiceClient},
};
use keylane_core::limits::{KIB, MIB, MIN_REPLY_BYTES, UNREAD_REPLY_TIMEOUT};
use prost::Message;
use tonic::{Code, body::Body, transport::Channel};

use super::metric;
use crate::support::{
    Process,
    calls::{OpenWorker, pull, push},
    eventually,
    raw::{framed, narrow_channel, open, status_of},
    within,
};

const CLOSED: &str = r#"keylane_connections_closed_total{reason="unread"}"#;
const PAYLOAD: usize = 256 * KIB;
/// Three times what the replies may take.
const EVENTS: usize = 3 * MIN_REPLY_BYTES / PAYLOAD;

/// A server whose replies have [`MIN_REPLY_BYTES`], and whose queue `q` has [`EVENTS`] keys.
async fn backlog(shards: &str) -> Process {
    let server = Process::start_with(&["--memory-budget", "64MiB", "--keepalive", "1h"]).await;
    let admin = Client::connect(server.address()).await.unwrap().admin();
    admin.create_queue("q", &[("shards", shards), ("lease_timeout", "1h")]).await.unwrap();
    let mut producer = ProducerServiceClient::new(server.channel().await);
    let event = |key: usize| pb::Event {
        key: key.to_string(),
        payload: vec![0; PAYLOAD].into(),
        ..Default::default()
    };
    for keys in Vec::from_iter(0..EVENTS).chunks(16) {
        let events = keys.iter().copied().map(event).collect();
        let request = pb::PushRequest { queue: "q".into(), events, ..Default::default() };
        producer.push(request).await.unwrap();
    }
    server
}

async fn leased_bytes(server: &Process) -> usize {
    metric(server.http_address(), r#"keylane_leases_total{queue="q"}"#).await * PAYLOAD
}

async fn unread_worker(channel: &Channel) -> http::Response<Body> {
    let hello = pb::Hello { queue: "q".into(), concurrency: 1000, ..Default::default() };
    let hello = pb::WorkRequest { hello: Some(hello), ..Default::default() };
    let requests = stream::iter([framed(hello.encode_to_vec())]).chain(stream::pending());
    open(channel, "v1.WorkerService/Work", requests).await.unwrap()
}

async fn disconnection(server: &Process) {
    let closed = async || {
        let unread = metric(server.http_address(), "keylane_unread_bytes").await;
        assert!(unread < 2 * MIN_REPLY_BYTES, "{unread}");
        (metric(server.http_address(), CLOSED).await > 0).then_some(())
    };
    eventually("a disconnection", closed).await;
    assert!(server.log().contains("clients that do not read their replies"));
}

async fn all_freed(server: &Process) {
    let unread = async || metric(server.http_address(), "keylane_unread_bytes").await;
    eventually("the memory to come back", async || (unread().await == 0).then_some(())).await;
}

#[tokio::test]
async fn a_worker_that_does_not_read_is_sent_little_and_the_others_get_the_rest() {
    let server = backlog("1").await;
    let _unread = unread_worker(&narrow_channel(server.url()).await).await;
    eventually("its leases", async || (leased_bytes(&server).await > 0).then_some(())).await;

    let channel = server.channel().await;
    for _ in 0..EVENTS / 2 {
        pull(&channel, "q", "reader").await;
    }
    assert!(leased_bytes(&server).await - EVENTS / 2 * PAYLOAD < MIN_REPLY_BYTES / 2);
}

#[tokio::test]
async fn workers_that_do_not_read_are_disconnected_and_one_that_reads_is_not() {
    for shards in ["1", "2"] {
        let server = backlog(shards).await;
        let (reading, narrow) = (server.channel().await, narrow_channel(server.url()).await);
        push(&reading, "other", &["a"]).await.unwrap();
        let mut reader = OpenWorker::with_lease(reading.clone(), "other", None).await;
        let unread = join_all((0..20).map(|_| unread_worker(&narrow))).await;

        disconnection(&server).await;
        for reply in unread {
            assert_ne!(within("its end", status_of(reply)).await.code(), Code::Ok);
        }
        all_freed(&server).await;
        let admin = Client::connect(server.address()).await.unwrap().admin();
        admin.drain_worker("other", "open").await.unwrap();
        while !reader.responses.message().await.unwrap().expect("an open stream").drain {}
    }
}

#[tokio::test]
async fn pulls_that_are_not_read_stop_at_the_budget_and_give_way() {
    let server = backlog("1").await;
    let narrow = narrow_channel(server.url()).await;
    let wait = Duration::from_secs(120).try_into().ok();
    let request = pb::PullRequest { queue: "q".into(), wait, ..Default::default() };
    let request = || stream::iter([framed(request.encode_to_vec())]);
    // There is a key for each. Those that get none wait, until their connection is closed.
    let pulls = (0..EVENTS).map(|_| open(&narrow, "v1.WorkerService/Pull", request()));
    let unread = within("the pulls", join_all(pulls)).await;
    let answered = unread.iter().filter(|reply| reply.is_ok()).count();
    assert!((1..=(MIN_REPLY_BYTES + 2 * MIB) / PAYLOAD).contains(&answered), "{answered}");

    disconnection(&server).await;
    pull(&server.channel().await, "q", "reader").await;
}

#[tokio::test]
async fn lists_that_are_not_read_are_refused_but_another_operators_are_not() {
    let server = backlog("1").await;
    let narrow = narrow_channel(server.url()).await;
    let request = pb::PeekRequest { queue: "q".into(), ..Default::default() };
    let peek = async |channel| {
        let request = stream::iter([framed(request.encode_to_vec())]);
        open(channel, "v1.AdminService/Peek", request).await.unwrap()
    };
    let mut unread = Vec::new();
    let refusal = eventually("a refusal", async || {
        let reply = peek(&narrow).await;
        let refusal = tonic::Status::from_header_map(reply.headers());
        unread.push(reply);
        refusal
    })
    .await;
    assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal}");
    assert!(refusal.message().contains("has not read its earlier replies"), "{refusal}");

    let reading = server.channel().await;
    assert_eq!(status_of(peek(&reading).await).await.code(), Code::Ok);
    disconnection(&server).await;
    all_freed(&server).await;
}

#[tokio::test]
async fn producers_that_do_not_read_their_confirmations_are_disconnected() {
    let server = Process::start_with(&["--memory-budget", "64MiB", "--keepalive", "1h"]).await;
    let (narrow, mut unread) = (narrow_channel(server.url()).await, Vec::new());
    // Duplicates, whose answers are long.
    let event = pb::Event { key: "k".into(), dedup_id: "same".into(), ..Default::default() };
    for producer in 0..3 {
        let number =
            pb::BatchNumber { producer_id: vec![producer; 16].into(), sequence: 1, seen: 0 };
        let (queue, events, batch) = ("q".into(), vec![event.clone(); 1000], Some(number));
        let batch = pb::PushStreamRequest { queue, events, batch, ..Default::default() };
        let batches = stream::iter([framed(batch.encode_to_vec())]).chain(stream::pending());
        unread.push(open(&narrow, "v1.ProducerService/PushStream", batches).await.unwrap());
    }
    disconnection(&server).await;
    all_freed(&server).await;
}

#[tokio::test]
async fn a_late_reader_loses_nothing_while_there_is_room() {
    let server = backlog("1").await;
    let narrow = narrow_channel(server.url()).await;
    let request = pb::PullRequest { queue: "q".into(), ..Default::default() };
    let request = stream::iter([framed(request.encode_to_vec())]);
    let reply = open(&narrow, "v1.WorkerService/Pull", request).await.unwrap();
    tokio::time::sleep(UNREAD_REPLY_TIMEOUT + Duration::from_secs(1)).await;

    assert!(metric(server.http_address(), "keylane_unread_bytes").await >= PAYLOAD);
    assert_eq!(within("the reply", status_of(reply)).await.code(), Code::Ok);
    all_freed(&server).await;
}
