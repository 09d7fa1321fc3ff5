//! A request that would be far larger in memory than on the wire is refused before it is decoded.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{join_all, select_all},
    stream,
};
use keylane::{
    Client,
    proto::{self as pb, producer_service_client::ProducerServiceClient},
};
use keylane_core::limits::{ARRIVING_BYTES, BATCH_EVENTS, HEADERS, MIB};
use prost::Message;
use tonic::{Code, Status};

use crate::support::{
    Embedded,
    calls::{pull, push},
    raw::{call, field, framed, open, status_of},
    within,
};

#[track_caller]
fn assert_invalid(status: &Status, naming: &str) {
    assert!(
        status.code() == Code::InvalidArgument && status.message().contains(naming),
        "{status}"
    );
}

fn empty(number: u32, count: usize) -> Vec<u8> {
    field(number, []).repeat(count)
}

/// Each request lacks its last byte, so a server that had to decode it would never answer.
#[tokio::test]
async fn every_overlong_list_is_refused_before_its_request_has_arrived() {
    let server = Embedded::start().await;
    let (channel, many) = (server.channel().await, BATCH_EVENTS + 10);
    let resume = |leases: Vec<u8>| field(1, field(6, leases));
    for (method, message, naming) in [
        ("v1.ProducerService/Push", empty(2, many), "too many events"),
        ("v1.ProducerService/PushStream", empty(2, many), "too many events"),
        ("v1.WorkerService/Ack", empty(2, many), "too many acks"),
        ("v1.WorkerService/Nack", empty(2, many), "too many nacks"),
        ("v1.WorkerService/Renew", empty(2, many), "too many leases"),
        ("v1.WorkerService/Release", empty(2, many), "too many leases"),
        ("v1.WorkerService/Work", empty(6, many), "too many renewals"),
        ("v1.WorkerService/Work", resume(empty(3, many)), "too many leases"),
        (
            "v1.WorkerService/Work",
            resume(field(3, field(3, vec![1; many / 2])).repeat(3)),
            "too many ids",
        ),
        ("v1.WorkerService/Work", resume(field(3, [3 << 3, 1].repeat(many))), "too many ids"),
        (
            "v1.WorkerService/Work",
            [3, 4, 5, 6].map(|list| empty(list, BATCH_EVENTS)).concat(),
            "in memory",
        ),
        ("v1.AdminService/CreateQueue", empty(2, many), "too many settings"),
        ("v1.AdminService/UpdateQueue", empty(2, many), "too many settings"),
        ("replication.v1.ShardService/Attend", field(3, empty(3, many)), "too many acks"),
        ("replication.v1.ReplicationService/Found", empty(3, 10 * many), "in memory"),
    ] {
        let mut bytes = framed(message);
        bytes.truncate(bytes.len() - 1);
        let unfinished = stream::iter([bytes]).chain(stream::pending());
        let reply = within(method, open(&channel, method, unfinished)).await.unwrap();
        assert_invalid(&within(method, status_of(reply)).await, naming);
    }
    push(&channel, "q", &["still served"]).await.unwrap();
}

#[tokio::test]
async fn a_call_that_one_node_wraps_for_another_is_checked_too() {
    let server = Embedded::start().await;
    let channel = server.channel().await;
    for (kind, list, naming) in [
        ("AckRequest", 2, "too many acks"),
        ("PushRequest", 2, "too many events"),
        ("CreatePart", 3, "in memory"),
    ] {
        let request = [field(2, kind), field(3, empty(list, 3 * BATCH_EVENTS))].concat();
        assert_invalid(&call(&channel, "replication.v1.ShardService/Call", request).await, naming);
    }
}

#[tokio::test]
async fn the_longest_lists_of_the_smallest_entries_are_served_in_turn() {
    let server = Embedded::start().await;
    let channel = server.channel().await;
    push(&channel, "q", &["a"]).await.unwrap();
    // Together they need more than the memory that such requests share.
    let acks = [field(1, "q"), empty(2, BATCH_EVENTS)].concat();
    let calls = (0..10).map(|_| call(&channel, "v1.WorkerService/Ack", &acks));
    for status in within("the acks", join_all(calls)).await {
        assert_eq!(status.code(), Code::Ok, "{status}");
    }
}

#[tokio::test]
async fn a_request_is_read_the_same_wherever_it_is_cut() {
    let server = Embedded::start().await;
    let channel = server.channel().await;
    let held = pb::HeldLease { key: "k".into(), token: 1 << 40, ids: vec![1, 1 << 30], attempt: 1 };
    let resume = pb::Resume { worker_id: vec![7; 16].into(), stream: 1, leases: vec![held; 2] };
    let hello = pb::Hello { queue: "gone".into(), resume: Some(resume), ..Default::default() };
    let request = pb::WorkRequest { hello: Some(hello), sequence: 300, ..Default::default() };
    let bytes = framed(request.encode_to_vec());
    let one_by_one = stream::iter(bytes).map(|byte| Bytes::from(vec![byte]));
    let reply = open(&channel, "v1.WorkerService/Work", one_by_one).await.unwrap();
    let status = within("the answer", status_of(reply)).await;
    assert_eq!(status.code(), Code::NotFound, "{status}");
}

#[tokio::test]
async fn events_are_read_as_protobuf_reads_them() {
    let server = Embedded::start().await;
    let channel = server.channel().await;
    let header = |name, value| field(4, [field(1, name), field(2, value)].concat());
    let unknown = [field(99, "new"), vec![14 << 3 | 5, 1, 2, 3, 4], vec![15 << 3, 1]].concat();
    let event = [
        field(2, "payload"),
        header("z", "old"),
        field(1, "overwritten"),
        unknown.clone(),
        header("a", ""),
        header("z", "new"),
        field(1, "ключ"),
        field(3, "kind"),
        field(5, "id"),
    ]
    .concat();
    let request = [field(2, &event), unknown, field(1, "q")].concat();
    assert_eq!(call(&channel, "v1.ProducerService/Push", request).await.code(), Code::Ok);

    let (sent, lease) = (pb::Event::decode(&event[..]).unwrap(), pull(&channel, "q", "").await);
    let got = &lease.events[0];
    assert_eq!(
        (&lease.key, &got.payload, &got.r#type, &got.headers, &got.dedup_id),
        (&sent.key, &sent.payload, &sent.r#type, &sent.headers, &sent.dedup_id)
    );
}

#[tokio::test]
async fn a_malformed_push_is_invalid_and_stores_nothing() {
    let server = Embedded::start().await;
    let (channel, client) = (server.channel().await, Client::connect(server.address()).await);
    let admin = client.unwrap().admin();
    let headers: Vec<_> = (0..1000).flat_map(|n| field(4, field(1, n.to_string()))).collect();
    for (queue, shards) in [("one", "1"), ("two", "2")] {
        admin.create_queue(queue, &[("shards", shards)]).await.unwrap();
        for (bad, naming) in [
            (field(2, field(1, [0xff])), "event 1 of the push: its key is not UTF-8"),
            (field(2, [1 << 3, 1]), "wrong wire type"),
            (field(2, [1 << 3 | 2, 9]), "not a keylane.v1.Event"),
            (field(2, &headers), "at least 65 headers"),
            (vec![2 << 3 | 2, 100], "not a valid protobuf message"),
            (vec![0xff; 11], "not a valid protobuf message"),
        ] {
            let request = [field(1, queue), field(2, field(1, "good")), bad].concat();
            assert_invalid(&call(&channel, "v1.ProducerService/Push", request).await, naming);
        }
        assert_eq!(admin.queue(queue).await.unwrap().pending, 0);
    }
}

#[tokio::test]
async fn a_push_with_every_header_on_every_event_is_stored() {
    let server = Embedded::start().await;
    let channel = server.channel().await;
    let headers: BTreeMap<_, _> = (0..HEADERS).map(|n| (n.to_string(), String::new())).collect();
    let event = pb::Event { key: "k".into(), headers: headers.clone(), ..Default::default() };
    let events = vec![event; 2 * BATCH_EVENTS / HEADERS];
    let request = pb::PushRequest { queue: "q".into(), events, ..Default::default() };
    ProducerServiceClient::new(channel.clone()).push(request).await.unwrap();
    assert_eq!(pull(&channel, "q", "").await.events[0].headers, headers);
}

#[tokio::test]
async fn a_connection_with_many_unfinished_messages_is_refused_and_others_are_not() {
    let server = Embedded::start_with(|config| config.keepalive = Duration::from_secs(600)).await;
    let (greedy, most) = (server.channel().await, framed(field(9, vec![0; 15 * MIB])));
    let calls = (0..=ARRIVING_BYTES / (14 * MIB)).map(|_| {
        let unfinished = stream::iter([most.slice(..14 * MIB)]).chain(stream::pending());
        let reply = open(&greedy, "v1.WorkerService/Ack", unfinished);
        Box::pin(async { status_of(reply.await.unwrap()).await })
    });
    let (refusal, _, _unfinished) = within("a refusal", select_all(calls)).await;
    assert!(refusal.message().contains("partly arrived"), "{refusal}");

    let channel = server.channel().await;
    push(&channel, "q", &["a"]).await.unwrap();
    let ack = [field(1, "q"), field(9, vec![0; MIB])].concat();
    assert_eq!(call(&channel, "v1.WorkerService/Ack", ack).await.code(), Code::Ok);
}

#[tokio::test]
async fn a_request_that_stops_halfway_is_ended() {
    let server = Embedded::start_with(|config| config.keepalive = Duration::from_secs(2)).await;
    let (channel, half) = (server.channel().await, framed(field(1, [b'q'; 100])).slice(..50));
    let calls = ["v1.WorkerService/Ack", "v1.ProducerService/PushStream"].map(async |method| {
        let unfinished = stream::iter([half.clone()]).chain(stream::pending());
        status_of(open(&channel, method, unfinished).await.unwrap()).await
    });
    for status in within("the calls to end", join_all(calls)).await {
        assert!(status.message().contains("the rest of the request did not come"), "{status}");
    }
}
