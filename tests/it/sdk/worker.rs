//! The worker against a real server: failures, state, leases, reconnection and stopping.

use keylane::{ErrorKind, admin::KeyStatus};

use super::{
    relay::Relay,
    scripted::{ScriptedStream, lease},
    *,
};

#[tokio::test]
async fn each_kind_of_failure_has_its_effect_and_the_event_keeps_its_place() {
    let setup = Setup::new(&[("retry_min", "1ms"), ("on_exhausted", "skip")]).await;
    setup.push("a1 a2").await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE));
    for (attempt, failure) in [
        (1, Failure::postpone(ms(10))),
        (1, std::io::Error::other("no route").into()),
        (2, Failure::new("é".repeat(5000)).retry_in(ms(1))),
        (3, Failure::give_up("for good")),
    ] {
        let call = calls.expect("a1").await;
        assert_eq!(call.given.attempt(), attempt);
        call.fail(failure);
    }
    calls.expect("a2").await.ack();
    worker.drain().await;
    assert_eq!(setup.admin.dead_letters(QUEUE, None).all().await.unwrap()[0].reason, "for good");
}

#[tokio::test]
async fn panic_is_a_nack_and_the_handler_goes_on() {
    let setup = Setup::new(&[("max_attempts", "1")]).await;
    setup.push("a1 b1 c1").await;
    let worker = Running::start(setup.client.worker(QUEUE).concurrency(1), |worker| {
        worker.run(|event| {
            assert!(event.key() != "a", "before the future");
            async move { if event.key() == "b" { panic!("within the future") } else { Ok(()) } }
        })
    });
    let settled = async || {
        setup.admin.queue(QUEUE).await.ok().filter(|it| (it.held_keys, it.pending) == (2, 2))
    };
    eventually("two held keys", settled).await;
    worker.drain().await;
    assert!(setup.admin.key(QUEUE, "a").await.unwrap().last_failure.contains("before the future"));
    assert!(setup.admin.key(QUEUE, "b").await.unwrap().last_failure.contains("within the future"));
}

#[tokio::test]
async fn state_changes_only_with_the_ack_of_the_event_that_set_it() {
    let setup = Setup::new(&[("retry_min", "1ms")]).await;
    setup.push("a1 a2 a3").await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE));
    let Call { given: first, result } = calls.expect("a1").await;
    first.set_state("one").unwrap();
    assert_eq!(first.set_state(vec![0; 20_000]).unwrap_err().kind(), ErrorKind::Invalid);
    result.send(Ok(())).unwrap();

    let call = calls.expect("a2").await;
    call.given.set_state("failed").unwrap();
    call.fail(Failure::new("no"));
    let call = calls.expect("a2").await;
    assert_eq!(call.given.state(), "one");
    call.ack();
    let call = calls.expect("a3").await;
    first.set_state("too late").unwrap();
    assert_eq!(call.given.state(), "one");
    call.ack();
    worker.drain().await;
    assert_eq!(setup.admin.key(QUEUE, "a").await.unwrap().state, "one");
}

#[tokio::test]
async fn delivery_that_outlives_its_handler_changes_nothing_for_the_next() {
    let (mut calls, handler) = Calls::<Delivery>::new();
    let (script, _worker) =
        ScriptedStream::with(|it| Running::start(it, |it| it.run(handler))).await;
    script.grant([lease(1, "a1 a2")]);
    let Call { given: first, result } = calls.expect("a1").await;
    result.send(Ok(())).unwrap();
    let second = calls.expect("a2").await;
    first.set_state("too late").unwrap();
    assert_eq!(second.given.state(), "");
}

#[tokio::test]
async fn reason_for_json_of_the_wrong_type_does_not_quote_the_payload() {
    let setup = Setup::new(&[("max_attempts", "1")]).await;
    let producer = setup.client.producer(QUEUE).build();
    producer.send(Event::new("a", r#""secret""#)).await.unwrap();
    let handler = async |event: Delivery| Ok(event.json::<u32>().map(drop)?);
    let _worker = Running::start(setup.client.worker(QUEUE), |it| it.run(handler));
    let failed = async || setup.admin.key(QUEUE, "a").await.ok().filter(|it| it.failures > 0);
    let reason = eventually("the failure", failed).await.last_failure;
    assert!(reason.contains("line 1 column 8") && !reason.contains("secret"), "{reason}");
}

#[tokio::test]
async fn pause_recalls_the_events_behind_a_running_one() {
    let setup = Setup::new(&[("inbox_target", "10s")]).await;
    setup.push(&(0..2000).map(|n| format!("a{n} b{n}")).collect::<Vec<_>>().join(" ")).await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE).concurrency(1));
    for _ in 0..200 {
        calls.next().await.ack();
    }
    let running = calls.next().await;
    setup.admin.pause_queue(QUEUE).await.unwrap();
    let leased = async |key| setup.admin.key(QUEUE, key).await.unwrap().lease.is_some();
    let (key, other) = if running.given.key() == "a" { ("a", "b") } else { ("b", "a") };
    eventually("the recall", async || (!leased(other).await).then_some(())).await;
    running.ack();
    eventually("the release", async || (!leased(key).await).then_some(())).await;
    assert!(calls.0.is_empty());

    setup.admin.resume_queue(QUEUE).await.unwrap();
    let next = calls.next().await;
    assert_eq!((next.given.attempt(), next.given.redelivered()), (1, false));
    worker.stop.cancel();
}

#[tokio::test]
async fn event_behind_one_that_hangs_is_not_exhausted() {
    let settings = [("handler_timeout", "2s"), ("max_attempts", "3"), ("on_exhausted", "skip")];
    let setup = Setup::new(&settings).await;
    setup.push("a-hang a-next").await;
    let (seen, mut calls) = mpsc::unbounded_channel();
    let handler = move |event: Delivery| {
        let hangs = event.payload() == "a-hang" && event.attempt() == 1;
        seen.send(text(event.payload())).unwrap();
        async move { if hangs { std::future::pending().await } else { Ok(()) } }
    };
    let worker = Running::start(setup.client.worker(QUEUE).concurrency(1), |it| it.run(handler));
    assert_eq!(setup.emptied().await.dead, 0);
    worker.drain().await;
    let calls: Vec<_> = std::iter::from_fn(|| calls.try_recv().ok()).collect();
    assert_eq!(calls, ["a-hang", "a-hang", "a-next"]);
}

#[tokio::test]
async fn hung_handler_learns_that_handler_timeout_took_its_key() {
    let setup = Setup::new(&[("handler_timeout", "300ms"), ("retry_min", "1ms")]).await;
    setup.push("a1").await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE));
    let hung = calls.expect("a1").await;
    within("the loss", hung.given.lost()).await;
    setup.admin.update_queue(QUEUE, &[("handler_timeout", "off")]).await.unwrap();
    let token = hung.given.token();
    hung.ack();
    let again = calls.expect("a1").await;
    assert!(again.given.attempt() > 1 && again.given.token() > token);
    again.ack();
    worker.drain().await;
}

#[tokio::test]
async fn key_does_not_run_twice_at_once_across_a_reconnection_without_a_grace() {
    let setup = Setup::new(&[("retry_min", "1ms"), ("handover", "on-disconnect")]).await;
    let relay = Relay::to(setup.server.address()).await;
    setup.push("a1").await;
    let (mut calls, worker) = Calls::of(relay.client.worker(QUEUE));
    let old = calls.expect("a1").await;
    relay.cut();
    within("the loss", old.given.lost()).await;
    assert_eq!(old.given.deadline(), None);

    // The new stream is working. If `a` could have started, it would have come first.
    setup.push("b1").await;
    calls.expect("b1").await.ack();
    old.ack();
    calls.expect("a1").await.ack();
    setup.emptied().await;
    worker.drain().await;
}

#[tokio::test]
async fn drain_finishes_what_has_started_and_hands_back_the_rest_with_no_attempt() {
    let setup = Setup::new(&[]).await;
    setup.push(&(0..50).map(|n| format!("a{n} b{n}")).collect::<Vec<_>>().join(" ")).await;
    let (mut calls, leaving) = Calls::of(setup.client.worker(QUEUE).concurrency(1));
    for _ in 0..10 {
        calls.next().await.ack();
    }
    let started = calls.next().await;
    leaving.stop.drain();

    let (mut others, _other) = Calls::of(setup.client.worker(QUEUE));
    let moved = others.next().await;
    assert!(moved.given.key() != started.given.key() && moved.given.attempt() == 1);
    assert!(!leaving.task.is_finished() && !started.given.is_lost());
    started.ack();
    leaving.ended().await.unwrap();
    assert_eq!(others.next().await.given.attempt(), 1);
    let queue = setup.admin.queue(QUEUE).await.unwrap();
    assert_eq!((queue.pending, queue.counters.unwrap().lost), (89, 0));
}

#[tokio::test]
async fn cancel_drops_handlers_and_uses_no_attempt() {
    let setup = Setup::new(&[]).await;
    setup.push("a1").await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE));
    let call = calls.expect("a1").await;
    worker.stop.cancel();
    worker.ended().await.unwrap();
    assert!(call.given.is_lost() && call.result.is_closed());
    let key = setup.admin.key(QUEUE, "a").await.unwrap();
    assert_eq!((key.status(), key.failures, key.pending), (KeyStatus::NoWorker, 0, 1));
}

#[tokio::test]
async fn stop_says_when_the_last_acks_were_not_confirmed() {
    let setup = Setup::new(&[("handover_grace", "3s")]).await;
    let relay = Relay::to(setup.server.address()).await;
    setup.push("a1").await;
    let (mut calls, worker) = Calls::of(relay.client.worker(QUEUE));
    let call = calls.expect("a1").await;
    relay.lose_replies();
    worker.stop.drain();
    call.ack();
    setup.emptied().await;
    relay.set_down(true);
    assert!(worker.ended().await.unwrap_err().to_string().contains("delivered again"));
}

#[tokio::test]
async fn worker_returns_after_an_eviction_and_leaves_after_an_operators_drain() {
    let setup = Setup::new(&[]).await;
    setup.push("a1").await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE).name("w"));
    let call = calls.expect("a1").await;
    setup.admin.evict_worker(QUEUE, "w").await.unwrap();
    within("the loss", call.given.lost()).await;
    call.ack();
    let call = calls.expect("a1").await;
    setup.admin.drain_worker(QUEUE, "w").await.unwrap();
    call.ack();
    worker.ended().await.unwrap();
    assert_eq!(setup.admin.queue(QUEUE).await.unwrap().pending, 0);
}

#[tokio::test]
async fn workers_wait_for_their_server_and_their_queues() {
    let mut server = Embedded::start().await;
    server.stop().await;
    let client = Client::builder(server.address()).connect_lazy().unwrap();
    let workers = ["one", "two"].map(|queue| (queue, Calls::of(client.worker(queue))));
    server.restart().await;
    for (queue, (mut calls, worker)) in workers {
        client.producer(queue).build().send(event(queue)).await.unwrap().await.unwrap();
        calls.expect(queue).await.ack();
        worker.drain().await;
    }
}

#[tokio::test]
async fn worker_that_can_never_work_says_why() {
    let setup = Setup::new(&[]).await;
    let worker = || setup.client.worker(QUEUE);
    for (worker, kind) in [
        (worker().concurrency(0), ErrorKind::Config),
        (worker().max_inbox(usize::MAX), ErrorKind::Config),
        (worker().min_priority(10), ErrorKind::Invalid),
        (worker().name("x".repeat(1000)), ErrorKind::Invalid),
        (setup.client.worker("not a name"), ErrorKind::Invalid),
    ] {
        assert_eq!(Calls::of(worker).1.ended().await.unwrap_err().kind(), kind);
    }
}

#[tokio::test]
async fn events_without_a_key_run_side_by_side_up_to_the_concurrency() {
    let setup = Setup::new(&[]).await;
    let producer = setup.client.producer(QUEUE).build();
    producer.send_batch((0..4).map(|_| Event::new("", ""))).await.unwrap().await;
    let (mut calls, _worker) = Calls::of(setup.client.worker(QUEUE).concurrency(3));
    let running = [calls.next().await, calls.next().await, calls.next().await];
    assert_eq!(setup.admin.queue(QUEUE).await.unwrap().pending, 4);
    assert!(calls.0.is_empty());
    running.into_iter().for_each(Call::ack);
    calls.next().await.ack();
    setup.emptied().await;
}
