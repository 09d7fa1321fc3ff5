//! Handlers that take many events at once.

use super::{
    scripted::{Script, lease},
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
        let (script, _worker) = Script::with(|worker| match across {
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
        Script::with(|it| Running::start(it, |it| it.run_batches(9, handler))).await;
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
    let setup =
        Setup::new(&[("retry_min", "1ms"), ("retry_max", "2ms"), ("on_exhausted", "skip")]).await;
    setup
        .push(&('a'..='t').map(|key| format!("{key}1 {key}2 {key}3")).collect::<Vec<_>>().join(" "))
        .await;
    let write = async |rows: Vec<Delivery>| match rows.iter().any(|row| row.payload() == "k2") {
        true => Err("the bulk write failed".into()),
        false => Ok(()),
    };
    let worker =
        Running::start(setup.client.worker(QUEUE), |worker| worker.run_batches(100, write));
    assert_eq!(setup.emptied().await.dead, 1);
    worker.drain().await;
    let dead = setup.admin.dead_letters(QUEUE, None).all().await.unwrap();
    assert_eq!(setup.admin.dead_letter(QUEUE, dead[0].id).await.unwrap().1.payload, "k2");
}

#[tokio::test]
async fn slow_handler_gets_full_batches_from_a_backlog() {
    for across in [true, false] {
        let setup = Setup::new(&[("inbox_target", "5s")]).await;
        let producer = setup.client.producer(QUEUE).build();
        let backlog = (0..10_000).map(|n| Event::new((n % 100).to_string(), ""));
        producer.send_batch(backlog).await.unwrap().await;
        let (mut calls, handler) = Calls::<Vec<Delivery>>::new();
        let worker = setup.client.worker(QUEUE).concurrency(1);
        let _worker = match across {
            true => Running::start(worker, |it| it.run_batches(50, handler)),
            false => Running::start(worker, |it| it.run_per_key(50, handler)),
        };
        for calls_made in 0.. {
            let call = calls.next().await;
            if call.given.len() == 50 {
                break;
            }
            assert!(calls_made < 40, "batches do not grow");
            tokio::time::sleep(ms(10)).await;
            call.ack();
        }
    }
}
