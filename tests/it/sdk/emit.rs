//! What handlers emit reaches a real server's queues once and in order, and only with the ack.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use keylane::{ErrorKind, Listener, Timer};
use keylane_core::limits::{EMITS, KEY_BYTES, PAYLOAD_BYTES};

use super::{relay::Relay, *};

const NEXT: &str = "next";

/// Waits until `q` has no more events and its outbox is empty.
async fn forwarded(admin: &Admin) {
    emptied(admin).await;
    let is_empty = async || admin.queue(QUEUE).await.ok().filter(|queue| queue.outbox == 0);
    eventually("the outbox to empty", is_empty).await;
}

/// The payloads of a key of `next`, once all have been forwarded.
async fn arrived(admin: &Admin, key: &str) -> Vec<String> {
    forwarded(admin).await;
    let events = admin.peek(NEXT, Some(key)).all().await.unwrap();
    events.iter().map(|event| text(&event.payload)).collect()
}

fn pass_on(event: &Delivery) -> Result<(), Failure> {
    Ok(event.emit(NEXT, event.key(), event.payload().clone())?)
}

#[tokio::test]
async fn only_the_call_that_is_acked_emits() {
    let setup = Setup::new(&[]).await;
    setup.push("a1").await;
    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE).name("w"));
    for failure in [Failure::new("no").retry_in(ms(1)), Failure::postpone(ms(1))] {
        let call = calls.expect("a1").await;
        call.given.emit(NEXT, "a", "failed").unwrap();
        call.fail(failure);
    }
    let call = calls.expect("a1").await;
    call.given.emit(NEXT, "a", "lost").unwrap();
    setup.admin.evict_worker(QUEUE, "w").await.unwrap();
    within("the lease to be lost", call.given.lost()).await;
    // The worker may have dropped the handler by now.
    let _ = call.result.send(Ok(()));

    let call = calls.expect("a1").await;
    call.given.emit(NEXT, "a", "first").unwrap();
    call.given.emit(NEXT, "a", "second").unwrap();
    call.ack();
    assert_eq!(arrived(&setup.admin, "a").await, ["first", "second"]);
}

#[tokio::test]
async fn whole_event_keeps_its_fields_and_can_set_a_timer() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    producer.send(Event::new("", "keyless")).await.unwrap();
    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE));
    let call = calls.expect("keyless").await;
    let timer = Timer::after(ms(3_600_000)).name("remind");
    call.given.emit_event(NEXT, event("t1").timer(timer)).unwrap();
    call.given.emit_event(NEXT, event("d1").delay(ms(3_600_000))).unwrap();
    for name in ["a1", "a2"] {
        let event = event(name).event_type("paid").header("h", "v").dedup_id("once");
        call.given.emit_event(NEXT, event).unwrap();
    }
    call.ack();

    assert_eq!(arrived(&setup.admin, "a").await, ["a1"]);
    let stored = setup.admin.peek(NEXT, Some("a")).all().await.unwrap().remove(0);
    assert_eq!((&*stored.r#type, &*stored.headers["h"], &*stored.dedup_id), ("paid", "v", "once"));
    assert_eq!(setup.admin.timers(NEXT, Some("t")).all().await.unwrap()[0].name, "remind");
    let delayed = setup.admin.key(NEXT, "d").await.unwrap();
    assert_eq!(delayed.status(), keylane::admin::KeyStatus::Delayed);
}

#[tokio::test]
async fn timer_of_the_own_key_follows_the_order_of_its_emits_and_cancels() {
    let setup = Setup::new(&[]).await;
    // An event lists its handler's calls: `s` sets the timer, `c` cancels it, and `f` fails the event.
    let cases = [
        ("sc", false),
        ("cs", true),
        ("scs", true),
        ("s c", false),
        ("c s", true),
        ("c s c", false),
        ("s cf", true),
    ];
    let producer = setup.client.producer(QUEUE).build();
    let events = cases.iter().flat_map(|(key, _)| key.split(' ').map(|it| Event::new(*key, it)));
    producer.send_batch(events).await.unwrap();
    producer.close().await.unwrap();
    setup.admin.update_queue(QUEUE, &[("on_exhausted", "skip")]).await.unwrap();
    let handler = async |events: Vec<Delivery>| {
        for (event, call) in
            events.iter().flat_map(|it| it.payload().iter().map(move |call| (it, call)))
        {
            let timer = Event::new(event.key(), "").timer(Timer::after(ms(3_600_000)).name("t"));
            match call {
                b's' => {
                    [QUEUE, NEXT].iter().try_for_each(|it| event.emit_event(it, timer.clone()))?
                }
                b'c' => event.cancel_timer("t")?,
                _ => event.fail(Failure::give_up("planned")),
            }
        }
        Ok(())
    };
    let _worker = Running::start(setup.client.worker(QUEUE), |it| it.run_batches(99, handler));
    forwarded(&setup.admin).await;
    for (key, is_set) in cases {
        let count = async |queue| setup.admin.timers(queue, Some(key)).all().await.unwrap().len();
        assert_eq!((count(QUEUE).await, count(NEXT).await), (is_set.into(), 1), "{key}");
    }
}

#[tokio::test]
async fn invalid_emit_fails_at_the_call_and_leaves_the_ack_valid() {
    let setup = Setup::new(&[]).await;
    setup.push("a1 a2").await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE));
    let Call { given: first, result } = calls.expect("a1").await;
    let refused = |handled: &Delivery, queue: &str, event: Event, words: &str| {
        let error = handled.emit_event(queue, event).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    };
    for queue in ["", "-next", "two words"] {
        refused(&first, queue, event("a0"), "cannot name a queue");
    }
    refused(&first, &"n".repeat(129), event("a0"), "the limit is 128");
    refused(&first, NEXT, Event::new("k".repeat(KEY_BYTES + 1), ""), "the key");
    refused(&first, NEXT, Event::new("a", vec![0; PAYLOAD_BYTES + 1]), "the payload");
    refused(&first, NEXT, event("a0").position("log", 1), "a position");
    refused(&first, NEXT, event("a0").dead_reason("bad"), "a dead reason");
    refused(&first, NEXT, event("a0").delay(ms(1)).timer(Timer::after(ms(1))), "both");
    (0..EMITS).for_each(|number| first.emit(NEXT, "a", number.to_string()).unwrap());
    refused(&first, NEXT, event("a0"), "at most 1000 events");
    result.send(Ok(())).unwrap();

    let second = calls.expect("a2").await;
    assert_eq!(first.emit(NEXT, "a", "late").unwrap_err().kind(), ErrorKind::Closed);
    let large = Event::new("large", vec![b'x'; PAYLOAD_BYTES]);
    (0..3).for_each(|_| second.given.emit_event(NEXT, large.clone()).unwrap());
    refused(&second.given, NEXT, large, "the limit is 4194304");
    second.ack();

    assert_eq!(arrived(&setup.admin, "a").await, Vec::from_iter((0..EMITS).map(|n| n.to_string())));
    assert_eq!(setup.admin.key(NEXT, "large").await.unwrap().pending, 3);
    worker.drain().await;
}

#[tokio::test]
async fn partly_failed_batch_emits_for_each_event_once() {
    let setup = Setup::new(&[]).await;
    setup.push("a1 a2 a3 b1").await;
    let handler = async |events: Vec<Delivery>| {
        events.iter().rev().try_for_each(pass_on)?;
        let fails = |event: &&Delivery| event.payload() == "a2" && event.attempt() == 1;
        events.iter().filter(fails).for_each(|it| it.fail(Failure::new("no").retry_in(ms(1))));
        Ok(())
    };
    let _worker = Running::start(setup.client.worker(QUEUE), |it| it.run_batches(9, handler));
    assert_eq!(arrived(&setup.admin, "a").await, ["a1", "a2", "a3"]);
    assert_eq!(arrived(&setup.admin, "b").await, ["b1"]);
}

#[tokio::test]
async fn listener_emits_nothing_when_it_panics() {
    struct Step;
    impl Listener for Step {
        fn handle(&mut self, event: &Delivery) -> Result<(), Failure> {
            pass_on(event)?;
            assert!(event.payload() != "a2" || event.attempt() > 1, "a planned panic");
            Ok(())
        }
    }
    let setup = Setup::new(&[("retry_min", "1ms")]).await;
    setup.push("a1 a2 a3").await;
    let _worker = Running::start(setup.client.worker(QUEUE), |it| it.run_threads(2, |_| Step));
    assert_eq!(arrived(&setup.admin, "a").await, ["a1", "a2", "a3"]);
}

#[tokio::test]
async fn lost_confirmations_and_broken_streams_repeat_no_emitted_event() {
    let setup = Setup::new(&[("shards", "2")]).await;
    let names = |key| (0..300).map(move |number| format!("{key}{number}"));
    let keys = ["a", "b", "c", "d"];
    setup.push(&Vec::from_iter(keys.into_iter().flat_map(names)).join(" ")).await;
    let relay = Arc::new(Relay::to(setup.server.address()).await);
    let (faulty, calls) = (relay.clone(), AtomicUsize::new(0));
    let handler = move |event: Delivery| {
        let call = calls.fetch_add(1, Relaxed) + 1;
        let relay = faulty.clone();
        async move {
            pass_on(&event)?;
            if call % 200 == 0 {
                // Other keys' acks are sent meanwhile, and their confirmations are lost.
                relay.lose_replies();
                tokio::time::sleep(ms(10)).await;
                relay.cut();
            } else if call % 10 == 0 {
                tokio::time::sleep(ms(1)).await;
            }
            Ok(())
        }
    };
    let _worker = Running::start(relay.client.worker(QUEUE), |it| it.run(handler));
    for key in keys {
        assert_eq!(arrived(&setup.admin, key).await, Vec::from_iter(names(key)));
    }
}
