//! The producer: order, batching, its bounded buffer, resends, and its hooks.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use keylane::{Acks, BoxError, ErrorKind, Interceptor, Json, Protobuf, Receipt};
use keylane_core::limits;

use super::{relay::Relay, *};
use crate::support::Process;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(flavor = "multi_thread")]
async fn clones_keep_each_keys_order_and_receipts_name_the_stored_events() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).batch_events(7).buffer_bytes(4096).build();
    let tasks = ["a", "b", "c"].map(|key| {
        let producer = producer.clone();
        tokio::spawn(async move {
            let mut confirmations = Vec::new();
            for n in 0..500 {
                confirmations.push(producer.send(event(&format!("{key}{n}"))).await.unwrap());
            }
            (key, futures_util::future::try_join_all(confirmations).await.unwrap())
        })
    });
    for task in tasks {
        let (key, receipts) = within("the sends", task).await.unwrap();
        let stored = setup.admin.peek(QUEUE, Some(key)).all().await.unwrap();
        let stored: Vec<_> = stored.iter().map(|event| (event.id, text(&event.payload))).collect();
        let sent: Vec<_> =
            (0..).zip(receipts).map(|(n, it)| (it.id, format!("{key}{n}"))).collect();
        assert_eq!(stored, sent);
    }
}

#[tokio::test]
async fn every_field_of_an_event_reaches_the_handler() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    let full = || event("a1").event_type("t").header("h", "v").dedup_id("d").delay(ms(1));
    let copied = |offset| event("b1").position("s", offset).dead_reason("unreadable");
    let results = producer.send_batch([full(), full(), copied(5), copied(4)]).await.unwrap().await;
    let receipts: Vec<_> = results.into_iter().map(Result::unwrap).collect();
    assert_eq!(
        receipts.iter().map(|it| it.duplicate).collect::<Vec<_>>(),
        [false, true, false, true]
    );
    assert_eq!(receipts[0].id, receipts[1].id);
    let dead = setup.admin.dead_letters(QUEUE, None).all().await.unwrap();
    assert_eq!((dead.len(), &*dead[0].reason), (1, "unreadable"));

    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE));
    let got = calls.expect("a1").await.given;
    assert_eq!((got.key(), got.id(), got.attempt()), ("a", receipts[0].id, 1));
    assert_eq!((got.event_type(), got.dedup_id(), &*got.headers()["h"]), ("t", "d", "v"));
    assert!(got.push_time().elapsed().unwrap_or_default() < HOUR);
}

#[tokio::test]
async fn header_replaces_an_earlier_one_of_its_name_however_they_were_added() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    let long = "é".repeat(200);
    let long = long.as_str();
    let first = |name| event(name).headers([("a", "old"), ("b", long), ("", "")]);
    let mut edited = first("a3");
    edited.headers_mut().remove("a");
    let events = [
        event("a1").headers([("a", "new"), ("b", long), ("", "")]),
        first("a2").header("a", "new"),
        edited.header("a", "new"),
    ];
    producer.send_batch(events).await.unwrap();

    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE));
    for name in ["a1", "a2", "a3"] {
        let call = calls.expect(name).await;
        let all = call.given.headers().iter().map(|(name, value)| (&**name, &**value));
        assert_eq!(Vec::from_iter(all), [("", ""), ("a", "new"), ("b", long)]);
        let each = ["", "a", "b", "c"].map(|name| call.given.header(name));
        assert_eq!(each, [Some(""), Some("new"), Some(long), None]);
        call.ack();
    }
}

#[test]
fn limits_on_headers_count_each_name_once() {
    let numbered = |count| event("a1").headers((0..count).map(|n| (format!("h{n}"), "v")));
    assert!(numbered(64).header("h0", "w").check().is_ok());
    assert!(numbered(65).check().unwrap_err().to_string().contains("65 headers"));
    let half = "v".repeat(8192);
    assert!(event("a1").header("a", &half).header("a", &half).check().is_ok());
    let error = event("a1").header("a", &half).header("b", &half).check().unwrap_err();
    assert!(error.to_string().contains("16386 bytes"), "{error}");
}

#[tokio::test]
async fn lingering_batch_goes_when_it_is_full_or_flushed_or_closed() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).linger(HOUR).batch_events(2).build();
    producer.send(event("a1")).await.unwrap();
    let second = producer.send(event("a2")).await.unwrap();
    let third = producer.send(event("a3")).await.unwrap();
    within("a full batch", second).await.unwrap();
    assert_eq!(setup.stored("a").await, ["a1", "a2"]);
    assert!(!third.is_ready());
    within("the flush", producer.flush()).await;
    assert!(third.is_ready());

    let last = producer.send(event("a4")).await.unwrap();
    drop(producer);
    within("the last event", last).await.unwrap();

    let producer = setup.client.producer(QUEUE).linger(ms(20)).build();
    within("the linger to pass", producer.send(event("a5")).await.unwrap()).await.unwrap();
    producer.clone().close().await.unwrap();
    assert_eq!(producer.send(event("a6")).await.err().unwrap().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn send_waits_while_the_buffer_is_full_and_goes_on_when_a_server_appears() {
    let mut server = Embedded::start().await;
    server.stop().await;
    let client = Client::builder(server.address()).connect_lazy().unwrap();
    let producer = client.producer(QUEUE).buffer_bytes(10_000).linger(HOUR).build();
    let large = || Event::new("a", vec![0; 1000]);
    let mut queued = 0;
    while tokio::task::unconstrained(producer.send(large())).now_or_never().is_some() {
        queued += 1;
        assert!(queued <= 10, "the buffer has no bound");
    }
    server.restart().await;
    within("room", producer.send(large())).await.unwrap();
    within("the close", producer.close()).await.unwrap();
    assert_eq!(client.admin().queue(QUEUE).await.unwrap().pending, queued + 1);
}

#[tokio::test]
async fn batch_whose_reply_is_lost_is_stored_once() {
    let setup = Setup::new(&[]).await;
    let relay = Relay::to(setup.server.address()).await;
    let producer = relay.client.producer(QUEUE).batch_events(1).build();
    producer.send(event("a1")).await.unwrap().await.unwrap();
    relay.lose_replies();
    let confirmations = producer.send_batch(["a2", "a3"].map(event)).await.unwrap();
    eventually("the push", async || (setup.stored("a").await.len() == 3).then_some(())).await;
    relay.cut();
    producer.send(event("a4")).await.unwrap();
    within("the close", producer.close()).await.unwrap();
    assert_eq!(setup.stored("a").await, ["a1", "a2", "a3", "a4"]);
    let stored = setup.admin.peek(QUEUE, Some("a")).all().await.unwrap();
    assert_eq!(confirmations.await[1].as_ref().unwrap().id, stored[2].id);
}

#[tokio::test]
async fn event_that_times_out_unanswered_has_an_unknown_fate() {
    let setup = Setup::new(&[]).await;
    let relay = Relay::to(setup.server.address()).await;
    let producer = relay.client.producer(QUEUE).delivery_timeout(ms(3000)).build();
    producer.send(event("a1")).await.unwrap().await.unwrap();
    relay.lose_replies();
    let error = within("the timeout", producer.send(event("a2")).await.unwrap()).await.unwrap_err();
    assert_eq!((error.kind(), error.fate_unknown()), (ErrorKind::TimedOut, true));

    // Under the old id and number, the server would drop this as a duplicate.
    relay.cut();
    producer.send(event("a3")).await.unwrap().await.unwrap();
    assert_eq!(setup.stored("a").await, ["a1", "a2", "a3"]);
    assert!(producer.close().await.unwrap_err().fate_unknown());
}

#[tokio::test]
async fn event_that_times_out_unsent_is_known_not_to_be_stored() {
    let absent = Process::reserve();
    let client = Client::builder(absent.address()).connect_lazy().unwrap();
    let producer = client.producer(QUEUE).delivery_timeout(ms(200)).build();
    let error = within("the timeout", producer.send(event("a1")).await.unwrap()).await.unwrap_err();
    assert_eq!((error.kind(), error.fate_unknown()), (ErrorKind::TimedOut, false));
}

#[test]
fn confirmation_fails_if_the_runtime_shuts_down() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let absent = Process::reserve();
    let client = Client::builder(absent.address()).connect_lazy().unwrap();
    let mut sent = None;
    runtime.block_on(async { sent = client.producer(QUEUE).build().send(event("a1")).await.ok() });
    drop(runtime);
    assert_eq!(sent.unwrap().now_or_never().unwrap().unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn producer_outlives_its_queue_being_deleted() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).batch_events(1).build();
    producer.send_batch(["a1", "a2"].map(event)).await.unwrap().await;
    setup.admin.delete_queue(QUEUE).await.unwrap();
    producer.send_batch(["a3", "a4"].map(event)).await.unwrap();
    within("the close", producer.close()).await.unwrap();
    assert_eq!(setup.stored("a").await, ["a3", "a4"]);
}

#[tokio::test]
async fn events_over_a_limit_are_refused_at_once_and_those_at_it_are_stored() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    for over in [1, 0] {
        let long = |limit: usize| "x".repeat(limit + over);
        let many =
            (0..limits::HEADERS + over).fold(event("a"), |it, n| it.header(n.to_string(), ""));
        for event in [
            Event::new(long(limits::KEY_BYTES), ""),
            Event::new("a", long(limits::PAYLOAD_BYTES)),
            event("a").event_type(long(limits::NAME_BYTES)),
            event("a").dedup_id(long(limits::NAME_BYTES)),
            event("a").position(long(limits::NAME_BYTES), 1),
            event("a").header("h", long(limits::HEADER_BYTES - 1)),
            event("a").delay(if over == 1 { Duration::MAX } else { limits::LONGEST_DURATION }),
            many,
        ] {
            let refusal = producer.send_batch([super::event("b"), event]).await.err();
            assert_eq!(refusal.map(|it| it.kind()), (over == 1).then_some(ErrorKind::Invalid));
        }
    }
    within("the close", producer.close()).await.unwrap();
    assert_eq!(setup.admin.queue(QUEUE).await.unwrap().pending, 16);
}

#[tokio::test]
async fn every_level_of_acks_stores_the_events() {
    let setup = Setup::new(&[]).await;
    for (key, acks) in
        [("n", Acks::None), ("l", Acks::Leader), ("q", Acks::Quorum), ("a", Acks::All)]
    {
        let producer = setup.client.producer(QUEUE).acks(acks).batch_events(1).build();
        producer.send_batch((0..100).map(|n| Event::new(key, n.to_string()))).await.unwrap();
        within("the close", producer.close()).await.unwrap();
        let sent: Vec<_> = (0..100).map(|n| n.to_string()).collect();
        eventually("the events", async || (setup.stored(key).await == sent).then_some(())).await;
    }
}

struct Doubler(Arc<Mutex<Vec<String>>>);

impl Interceptor<u32> for Doubler {
    fn configure(&mut self, queue: &str) {
        self.0.lock().unwrap().push(format!("configure {queue}"));
    }

    fn on_send(&self, event: &mut Event<u32>) -> Result<(), BoxError> {
        event.payload = event.payload.checked_mul(2).ok_or("too large")?;
        Ok(())
    }

    fn on_acknowledgement(&self, event: &Event, result: &Result<Receipt, Error>) {
        self.0.lock().unwrap().push(format!("{} {}", text(&event.payload), result.is_ok()));
        panic!("a careless interceptor");
    }

    fn on_close(&self) {
        self.0.lock().unwrap().push("close".into());
    }
}

#[tokio::test]
async fn interceptors_run_before_the_serializer_and_see_every_result() {
    let (setup, log) = (Setup::new(&[]).await, Arc::default());
    setup.admin.ban_key(QUEUE, "b", None).await.unwrap();
    let producer =
        setup.client.producer_with(QUEUE, Json).interceptor(Doubler(Arc::clone(&log))).build();
    producer.send_batch([Event::new("a", 1u32), Event::new("b", 2u32)]).await.unwrap();
    let refusal = producer.send(Event::new("a", u32::MAX)).await.err().unwrap();
    assert!(refusal.to_string().contains("too large"));
    assert_eq!(producer.close().await.unwrap_err().kind(), ErrorKind::KeyBanned);
    assert_eq!(*log.lock().unwrap(), ["configure q", "2 true", "4 false", "close"]);
}

#[tokio::test]
async fn serializers_make_the_payload() {
    let setup = Setup::new(&[]).await;
    let prost = setup.client.producer_with::<String>(QUEUE, Protobuf).build();
    prost.send(Event::new("a", "hi")).await.unwrap().await.unwrap();
    let own = |n: u8| Ok(vec![b'0' + n].into());
    let own = setup.client.producer_with::<u8>(QUEUE, own).build();
    own.send(Event::new("a", 7)).await.unwrap().await.unwrap();
    assert_eq!(setup.stored("a").await, ["\n\x02hi", "7"]);
}
