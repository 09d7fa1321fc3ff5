//! `POST /v1/queues/QUEUE/events` stores its body as it is.

use keylane_core::limits::PAYLOAD_BYTES;
use serde_json::json;

use super::{CREATE_QUEUE, LIST_QUEUES, PULL, RAW_PUSH, client::Http};
use crate::support::{Embedded, calls::pull};

#[tokio::test]
async fn body_and_parameters_become_the_event() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let path = "/v1/queues/a%3Ab/events?type=paid&key=%7Bacme%7D+%C3%A9%26%2B=";
    let headers = [("idempotency-key", "7"), ("content-type", "application/x-www-form-urlencoded")];
    let payload: Vec<u8> = (0..=255).cycle().take(PAYLOAD_BYTES).collect();
    for duplicate in [false, true] {
        let reply = http.send("POST", path, &headers, payload.clone()).await;
        assert_eq!(reply.ok(), json!({ "id": "1", "duplicate": duplicate }));
    }
    let lease = pull(&server.channel().await, "a:b", "").await;
    let [event] = &lease.events[..] else { panic!("{} events", lease.events.len()) };
    assert_eq!((&*lease.key, &*event.r#type, &*event.dedup_id), ("{acme} é&+=", "paid", "7"));
    assert!(event.payload == payload);
}

#[tokio::test]
async fn delayed_event_waits_and_one_without_a_key_does_not() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    http.call("/v1/queues/q/events?key=a&delay=1h", "later").await;
    let pushed = http.call("/v1/queues/q/events?key=", "").await;
    let pulled = http.call(PULL, json!({ "queue": "q", "maxKeys": 2, "wait": "30s" })).await;
    assert_eq!(pulled["leases"].as_array().unwrap().len(), 1);
    assert_eq!(pulled["leases"][0]["events"][0]["id"], pushed["id"]);
}

#[tokio::test]
async fn timer_is_set_and_cancelled() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    http.call("/v1/queues/q/events?key=a&after=3d&timer=remind", "later").await;
    http.call("/v1/queues/q/events?key=a&at=2020-01-31T10:00:00+01:00", "now").await;
    let pulled = http.call(PULL, json!({ "queue": "q", "wait": "30s" })).await;
    assert_eq!(pulled["leases"][0]["events"][0]["payload"], "bm93");
    let cancel = json!({ "queue": "q", "key": "a", "name": "remind" });
    let reply = http.call("/keylane.v1.ProducerService/CancelTimer", cancel).await;
    assert_eq!(reply["cancelled"], true);
    for (query, cause) in
        [("timer=t", "needs one time"), ("at=noon", "RFC 3339"), ("after=3", "with a unit")]
    {
        http.post(&format!("/v1/queues/q/events?key=a&{query}"), "").await.refused(400, cause);
    }
}

#[tokio::test]
async fn refused_event_is_an_error() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let settings = json!({ "max_pending_per_key": "1" });
    http.call(CREATE_QUEUE, json!({ "queue": "q", "settings": settings })).await;
    http.call(RAW_PUSH, "first").await;
    let reply = http.post(RAW_PUSH, "second").await;
    assert_eq!(reply.refused(429, "max_pending_per_key")["details"].as_array().unwrap().len(), 2);
    assert_eq!(reply.headers["retry-after"], "1");
}

#[tokio::test]
async fn wrong_url_is_explained_and_creates_nothing() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    for (rest, words) in [
        ("q/events", "add ?key=KEY"),
        ("q/events?key=a&key=b", "`key` twice"),
        ("q/events?key=a&dely=1s", "no parameter `dely`"),
        ("q/events?key=%FF", "key is not UTF-8"),
        ("q/events?key=a&delay=5", "with a unit"),
        ("q/events?key=a&delay=11years", "ten years"),
        ("q/events?key=a&delay=18446744073709551615s", "ten years"),
        ("a%20b/events?key=a", "cannot name a queue"),
        ("/events?key=a", "cannot name a queue"),
        (&format!("q/events?key={}", "k".repeat(1025)), "the limit is 1024"),
    ] {
        http.post(&format!("/v1/queues/{rest}"), "x").await.refused(400, words);
    }
    assert_eq!(http.call(LIST_QUEUES, "").await, json!({}));
}
