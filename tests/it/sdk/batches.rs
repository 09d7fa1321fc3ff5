//! Handlers that take many events at once.

use super::{
    scripted::{ScriptedStream, lease},
    *,
};

fn names(call: &Call<Vec<Delivery>>) -> String {
    call.given.iter().map(|event| text(event.payload())).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn batch_spans_keys_and_a_run_does_not() {
    for (across, expected) in
        [(true, ["a1 a2 b1", "b2 c1"].as_slice()), (false, &["a1 a2", "b1 b2", "c1"])]
    {
        let (mut calls, handler) = Calls::new();
        let (script, _worker) = ScriptedStream::with(|worker| match across {
            true => Running::start(worker, |it| it.run_batches(3, handler)),
            false => Running::start(worker, |it| it.concurrency(1).run_per_key(3, handler)),
        })
        .await;
        script.grant([lease(1, "a1 a2"), lease(2, "b1 b2"), lease(3, "c1")]);
        for expected in expected {
            let call = calls.next().await;
            let mut got: Vec<_> = names(&call).split(' ').map(String::from).collect();
            got.sort_by_key(|name| name.chars().next());
            assert_eq!(got.join(" "), *expected);
            call.ack();
        }
    }
}

#[tokio::test]
async fn event_that_fails_within_a_batch_leaves_the_state_of_the_one_before() {
    let (mut calls, handler) = Calls::<Vec<Delivery>>::new();
    let (mut script, _worker) =
        ScriptedStream::with(|it| Running::start(it, |it| it.run_batches(9, handler))).await;
    script.grant([lease(1, "a1 a2 a3"), lease(2, "b1")]);
    let call = calls.next().await;
    for event in &call.given {
        event.set_state([event.state(), event.payload().clone()].concat()).unwrap();
    }
    assert_eq!(call.given[2].state(), "a1a2a3");
    call.given[1].fail("bad row");
    call.ack();

    let request = script.next().await;
    let acks = request
        .acks
        .iter()
        .map(|ack| (ack.token, ack.through_id, text(ack.state.as_ref().unwrap())));
    assert_eq!(acks.collect::<Vec<_>>(), [(1, 1, "a1".into()), (2, 1, "b1".into())]);
    let nacks: Vec<_> =
        request.nacks.iter().map(|nack| (nack.token, nack.id, &*nack.reason)).collect();
    assert_eq!(nacks, [(1, 2, "bad row")]);
}

#[tokio::test]
async fn event_that_fails_whole_batches_is_the_only_one_exhausted() {
    for (across, failure) in
        [(true, Failure::new("no")), (false, Failure::new("no")), (true, Failure::give_up("no"))]
    {
        let backoff = [("retry_min", "1ms"), ("retry_max", "2ms")];
        let exhaustion = [("max_attempts", "3"), ("on_exhausted", "skip")];
        let setup = Setup::new(&[backoff, exhaustion].concat()).await;
        let names = ('a'..='t').map(|key| format!("{key}1 {key}2 {key}3"));
        setup.push(&names.collect::<Vec<_>>().join(" ")).await;
        let write = move |rows: Vec<Delivery>| {
            let is_bad = rows.iter().any(|row| row.payload() == "k2");
            std::future::ready(if is_bad { Err(failure.clone()) } else { Ok(()) })
        };
        let worker = setup.client.worker(QUEUE);
        let worker = match across {
            true => Running::start(worker, |it| it.run_batches(1000, write)),
            false => Running::start(worker, |it| it.run_per_key(1000, write)),
        };
        assert_eq!(setup.emptied().await.dead, 1);
        worker.drain().await;
        let dead = setup.admin.dead_letters(QUEUE, None).all().await.unwrap();
        assert_eq!(setup.admin.dead_letter(QUEUE, dead[0].id).await.unwrap().1.payload, "k2");
    }
}

#[tokio::test]
async fn slow_handler_gets_full_batches_from_a_backlog() {
    for (across, keys) in [(false, 1), (true, 1), (true, 100), (true, 5000)] {
        let setup = Setup::new(&[]).await;
        let producer = setup.client.producer(QUEUE).build();
        let backlog = (0..5000).map(|n| Event::new((n % keys).to_string(), ""));
        producer.send_batch(backlog).await.unwrap().await;
        let (mut calls, handler) = Calls::<Vec<Delivery>>::new();
        let worker = setup.client.worker(QUEUE);
        let _worker = match across {
            true => Running::start(worker, |it| it.run_batches(1000, handler)),
            false => Running::start(worker, |it| it.run_per_key(1000, handler)),
        };
        let mut sizes = Vec::new();
        while sizes.iter().sum::<usize>() < 5000 {
            let call = calls.next().await;
            sizes.push(call.given.len());
            // The first call takes what has arrived, and the last what is left.
            assert!(sizes.len() <= 10, "batches of {keys} keys are not full: {sizes:?}");
            tokio::time::sleep(ms(200)).await;
            call.ack();
        }
        assert!(sizes.contains(&1000), "{keys} keys: {sizes:?}");
    }
}
