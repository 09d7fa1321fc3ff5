//! Emit and fan-out between queues on different shards, through the unary calls.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use keylane::{Client, proto as pb, server::Http as HttpPort};
use prost::Message;
use serde_json::json;
use tonic::{Code, Status};

use super::{Calls, QUEUE, ack_of, event, keys_of, sharded};
use crate::{
    access::guarded_server,
    http_api::client::Http,
    support::{
        Embedded,
        calls::{http_get, push_of, with_token},
        eventually,
    },
};

pub fn emit(queue: &str, event: pb::Event) -> pb::Emit {
    pb::Emit { queue: queue.into(), event: event.encode_to_vec().into() }
}

impl Calls {
    /// Acks each lease, and emits its events to `target` under the same key.
    pub async fn pass_on(&self, leases: &[pb::Lease], target: &str) -> Result<(), Status> {
        let ack = |lease: &pb::Lease| {
            let copy = |it: &pb::LeasedEvent| pb::Event {
                payload: it.payload.clone(),
                ..event(&lease.key, "")
            };
            pb::Ack {
                emit: lease.events.iter().map(|it| emit(target, copy(it))).collect(),
                ..ack_of(lease)
            }
        };
        let request =
            pb::AckRequest { queue: QUEUE.into(), acks: leases.iter().map(ack).collect() };
        self.service().ack(request).await.map(drop)
    }

    pub async fn outbox_is_empty(&self, queue: &str) {
        let is_empty = async || self.admin.queue(queue).await.ok().filter(|it| it.outbox == 0);
        eventually("an empty outbox", is_empty).await;
    }

    /// The payloads that each key has in a queue.
    pub async fn lanes_of(&self, queue: &str) -> BTreeMap<String, Vec<String>> {
        let mut lanes = BTreeMap::<_, Vec<_>>::new();
        for event in self.admin.peek(queue, None).all().await.unwrap() {
            lanes
                .entry(event.key)
                .or_default()
                .push(String::from_utf8(event.payload.into()).unwrap());
        }
        lanes
    }
}

#[tokio::test]
async fn emitted_events_fan_out_over_shards_once_and_in_order() {
    let (mut server, calls) = sharded(3, &[]).await;
    calls.admin.create_queue("two", &[("shards", "2")]).await.unwrap();
    calls.admin.create_queue("split", &[("shards", "4"), ("fan_out", "two,new")]).await.unwrap();
    calls.admin.pause_queue("split").await.unwrap();
    calls.push((0..600).map(|n| format!("k{}", n % 30))).await;
    let (pushed, leases) = (calls.lanes_of(QUEUE).await, calls.hold(30).await);
    for _repeat in 0..2 {
        calls.pass_on(&leases, "split").await.unwrap();
    }
    server.restart().await;
    calls.outbox_is_empty(QUEUE).await;
    let split = calls.admin.queue("split").await.unwrap();
    let waiting: Vec<_> = split.targets.iter().map(|it| (&*it.queue, it.events)).collect();
    assert_eq!((split.pending, split.outbox, waiting), (0, 1200, vec![("new", 600), ("two", 600)]));

    calls.admin.resume_queue("split").await.unwrap();
    calls.outbox_is_empty("split").await;
    assert_eq!(
        [calls.lanes_of("two").await, calls.lanes_of("new").await],
        [pushed.clone(), pushed]
    );
}

#[tokio::test]
async fn event_keeps_its_fields_when_it_is_emitted_as_json() {
    let (server, calls) = sharded(1, &[]).await;
    calls.push(["a"]).await;
    let lease = calls.hold(1).await.remove(0);
    let event = json!({
        "key": "ключ", "payload": BASE64_STANDARD.encode("p"), "type": "t", "headers": {"h": "v"}, "dedupId": "d"
    });
    let emit = json!([{"queue": "next", "event": event}]);
    let ack =
        json!({"key": "a", "token": lease.token, "throughId": lease.events[0].id, "emit": emit});
    let mut http = Http::connect(server.address()).await;
    http.call("/keylane.v1.WorkerService/Ack", json!({"queue": QUEUE, "acks": [ack]})).await;
    calls.outbox_is_empty(QUEUE).await;
    let [got] = calls.admin.peek("next", None).all().await.unwrap().try_into().unwrap();
    assert_eq!([&*got.key, &got.r#type, &got.headers["h"], &got.dedup_id], ["ключ", "t", "v", "d"]);
    assert_eq!(got.payload, "p");
}

#[tokio::test]
async fn invalid_emit_fails_its_whole_request_on_every_shard() {
    let (_server, calls) = sharded(2, &[]).await;
    calls.push((0..2).flat_map(|shard| keys_of(shard, 2).take(1))).await;
    let leases = calls.hold(2).await;
    let position = Some(pb::SourcePosition { source: "s".into(), offset: 1 });
    for (bad, naming) in [
        (emit("no good", event("k", "")), "cannot name a queue"),
        (emit("next", event("k", "x".repeat(1 << 20 | 1))), "the payload has 1048577 bytes"),
        (emit("next", pb::Event { position, ..event("k", "") }), "has a position"),
        (pb::Emit { queue: "next".into(), event: vec![0xff].into() }, "not a keylane.v1.Event"),
    ] {
        let acks = vec![ack_of(&leases[0]), pb::Ack { emit: vec![bad], ..ack_of(&leases[1]) }];
        let error =
            calls.service().ack(pb::AckRequest { queue: QUEUE.into(), acks }).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(
            error.message().contains("that ack 1 emits") && error.message().contains(naming),
            "{error}"
        );
    }
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 2);
}

#[tokio::test]
async fn request_may_emit_as_many_tiny_events_as_a_push_may_hold() {
    let (_server, calls) = sharded(1, &[]).await;
    calls.push(["a"]).await;
    let lease = calls.hold(1).await.remove(0);
    let request = |count| {
        let ack = pb::Ack { emit: vec![emit("n", event("k", "")); count], ..ack_of(&lease) };
        pb::AckRequest { queue: QUEUE.into(), acks: vec![ack] }
    };
    let error = calls.service().ack(request(100_001)).await.unwrap_err();
    assert!(error.message().contains("100000"), "{error}");
    calls.service().ack(request(100_000)).await.unwrap();
    calls.outbox_is_empty(QUEUE).await;
    assert_eq!(calls.admin.queue("n").await.unwrap().pending, 100_000);
}

#[tokio::test]
async fn passing_events_on_needs_the_right_to_push_to_the_target() {
    let (server, _tokens) = guarded_server().await;
    let admin = async |token| {
        Client::builder(server.address()).token(token).connect().await.unwrap().admin()
    };
    for setting in ["fan_out", "fan_out.kind"] {
        let refusal = admin("admin").await.create_queue("mine", &[(setting, "mine2,other")]).await;
        assert!(
            refusal.unwrap_err().to_string().contains("lacks the push right on queue \"other\"")
        );
    }
    let mut producers =
        pb::producer_service_client::ProducerServiceClient::new(server.channel().await);
    producers.push(with_token(push_of("mine", &["a"]), Some("root"))).await.unwrap();
    let mut workers = pb::worker_service_client::WorkerServiceClient::new(server.channel().await);
    let pull = pb::PullRequest { queue: "mine".into(), ..Default::default() };
    let lease =
        workers.pull(with_token(pull, Some("work"))).await.unwrap().into_inner().leases.remove(0);
    let mut ack = async |token, target| {
        let acks = vec![pb::Ack { emit: vec![emit(target, event("k", ""))], ..ack_of(&lease) }];
        let request = with_token(pb::AckRequest { queue: "mine".into(), acks }, Some(token));
        workers.ack(request).await.map(|it| it.into_inner().stale).map_err(|it| it.code())
    };
    assert_eq!(ack("work", "mine").await, Err(Code::PermissionDenied));
    assert_eq!(ack("admin", "other").await, Err(Code::PermissionDenied));
    assert_eq!(ack("admin", "mine2").await, Ok(Vec::new()));
}

#[tokio::test]
async fn fan_out_that_forms_a_cycle_or_strands_events_is_refused() {
    let (_server, calls) = sharded(2, &[]).await;
    let admin = &calls.admin;
    admin.create_queue("a", &[("fan_out", "b,x")]).await.unwrap();
    admin.create_queue("b", &[("fan_out.refund", "c,x"), ("shards", "2")]).await.unwrap();
    let refusal = admin.create_queue("c", &[("fan_out", "a")]).await.unwrap_err().to_string();
    assert!(refusal.contains("(c -> a -> b -> c)"), "{refusal}");
    let refusal = admin.update_queue("a", &[("fan_out.t", "a")]).await.unwrap_err().to_string();
    assert!(refusal.contains("(a -> a)"), "{refusal}");

    admin.create_queue("y", &[]).await.unwrap();
    let (one, other) = ([("fan_out", "y")], [("fan_out", QUEUE)]);
    let both = tokio::join!(admin.update_queue(QUEUE, &one), admin.update_queue("y", &other));
    assert!(both.0.is_ok() != both.1.is_ok());

    admin.update_queue(QUEUE, &[("fan_out", "off")]).await.unwrap();
    calls.push(keys_of(1, 2).take(1)).await;
    let refusal = admin.update_queue(QUEUE, &[("fan_out", "x")]).await.unwrap_err().to_string();
    assert!(refusal.contains("has unfinished events"), "{refusal}");
    assert_eq!(admin.queue(QUEUE).await.unwrap().settings["fan_out"], "off");
}

#[tokio::test]
async fn undeliverable_event_is_found_by_its_own_key_and_redriven_to_its_target() {
    let server = Embedded::start_with(|config| {
        (config.create_on_push, config.http) = (false, HttpPort::Auto)
    })
    .await;
    let calls = Calls::to(server.address()).await;
    calls.create(2, &[]).await;
    let [from, to] = [0, 1].map(|shard| keys_of(shard, 2).next().unwrap());
    calls.push([from]).await;
    let ack = ack_of(&calls.pull(1, Duration::from_secs(60)).await[0]);
    calls.ack(vec![pb::Ack { emit: vec![emit("missing", event(&to, "p"))], ..ack }]).await;
    calls.outbox_is_empty(QUEUE).await;
    let [letter] =
        calls.admin.dead_letters(QUEUE, Some(&to)).all().await.unwrap().try_into().unwrap();
    assert!(letter.reason.contains("there is no queue \"missing\""), "{}", letter.reason);

    calls.admin.create_queue("missing", &[("shards", "2")]).await.unwrap();
    let redriven =
        calls.admin.redrive_dead_letters(QUEUE, keylane::admin::DeadLetters::Key(to.clone())).await;
    calls.outbox_is_empty(QUEUE).await;
    assert_eq!(
        (redriven.unwrap(), calls.lanes_of("missing").await),
        (1, [(to, vec!["p".into()])].into())
    );
    let metrics = http_get(&server.http_address(), "/metrics", &[]).await.body;
    for line in [
        "emitted_events_total{queue=\"q\"} 2",
        "forwarded_events_total{queue=\"q\"} 1",
        "outbox_events{queue=\"q\"} 0",
    ] {
        assert!(metrics.contains(line), "{line} is not in:\n{metrics}");
    }
}
