//! When the server refuses an event, no later event of its key overtakes it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use keylane::{ErrorKind, Receipt};

use super::{relay::Relay, *};

fn kinds(results: Vec<Result<Receipt, Error>>) -> Vec<Option<ErrorKind>> {
    results.into_iter().map(|result| Some(result.err()?.kind())).collect()
}

/// Sends 600 events through a queue with these limits, and checks that each key's all arrive in order.
async fn push_through_limits(settings: &[(&str, &str)], make: fn(&str, u64) -> Event) {
    let setup = Setup::new(settings).await;
    let relay = Relay::to(setup.server.address()).await;
    let got = Arc::new(Mutex::new(BTreeMap::<String, Vec<String>>::new()));
    let noted = got.clone();
    let worker = Running::start(setup.client.worker(QUEUE), |worker| {
        worker.run(move |event| {
            noted
                .lock()
                .unwrap()
                .entry(event.key().into())
                .or_default()
                .push(text(event.payload()));
            async { Ok(()) }
        })
    });
    let producer = relay.client.producer(QUEUE).batch_events(90).buffer_bytes(8000).build();
    let (mut sent, mut random) =
        (BTreeMap::<String, Vec<String>>::new(), fastrand::Rng::with_seed(7));
    for n in 0..600 {
        let key = random.choice(["a", "a", "a", "b", "c"]).unwrap();
        sent.entry(key.into()).or_default().push(n.to_string());
        within("room", producer.send(make(key, n))).await.unwrap();
        if n % 100 == 99 {
            relay.cut();
        }
    }
    within("the close", producer.close()).await.unwrap();
    assert!(setup.emptied().await.counters.unwrap().refused > 0, "the limits were never reached");
    worker.drain().await;
    assert_eq!(*got.lock().unwrap(), sent);
}

#[tokio::test]
async fn full_keys_are_retried_in_order() {
    push_through_limits(&[("max_pending_per_key", "25")], |key, n| Event::new(key, n.to_string()))
        .await;
}

#[tokio::test]
async fn full_queue_is_retried_in_order() {
    push_through_limits(&[("max_pending", "40")], |key, n| Event::new(key, n.to_string())).await;
}

#[tokio::test]
async fn refused_event_of_a_source_is_not_overtaken_by_other_keys() {
    let copied = |key: &str, n: u64| Event::new(key, n.to_string()).position("partition", n);
    push_through_limits(&[("max_pending_per_key", "25")], copied).await;
}

#[tokio::test]
async fn full_keys_and_shards_are_retried_in_order_and_by_source() {
    let copied = |key: &str, n: u64| Event::new(key, n.to_string()).position("partition", n);
    push_through_limits(&[("shards", "2"), ("max_pending_per_key", "25")], copied).await;
    push_through_limits(&[("shards", "2"), ("max_pending", "40")], copied).await;
}

#[tokio::test]
async fn full_key_does_not_hold_up_others_even_when_it_fills_the_buffer() {
    let setup = Setup::new(&[("max_pending_per_key", "1")]).await;
    let producer = setup.client.producer(QUEUE).buffer_bytes(10_000).build();
    let greedy = producer.clone();
    let greedy = tokio::spawn(async move {
        for _ in 0..100 {
            greedy.send(Event::new("a", vec![0; 1000])).await.unwrap();
        }
    });
    for n in 0..50 {
        let send = async { producer.send(Event::new(format!("k{n}"), vec![0; 1000])).await?.await };
        within("another key's event", send).await.unwrap();
    }
    assert!(!greedy.is_finished());

    setup.admin.update_queue(QUEUE, &[("max_pending_per_key", "default")]).await.unwrap();
    within("the full key's events", greedy).await.unwrap();
    within("the close", producer.close()).await.unwrap();
    assert_eq!(setup.admin.queue(QUEUE).await.unwrap().pending, 150);
}

#[tokio::test]
async fn failed_event_takes_its_keys_queued_events_with_it_and_no_others() {
    let setup = Setup::new(&[("max_bytes_per_key", "1KiB")]).await;
    let producer = setup.client.producer(QUEUE).batch_events(1).build();
    let mut events = vec![event("a1"), Event::new("a", vec![0; 2000]), event("b1")];
    events.extend((0..40).map(|_| event("a2")));
    let results = kinds(within("the results", producer.send_batch(events).await.unwrap()).await);
    assert_eq!(results[..3], [None, Some(ErrorKind::Invalid), None]);
    assert_eq!(results[3..], [Some(ErrorKind::BehindRefused); 40]);

    within("a later event", producer.send(event("a3")).await.unwrap()).await.unwrap();
    assert_eq!(setup.stored("a").await, ["a1", "a3"]);
}

#[tokio::test]
async fn refusal_is_final_at_once_without_retries_and_at_the_timeout_with_them() {
    let setup = Setup::new(&[("max_pending_per_key", "1")]).await;
    let at_once = setup.client.producer(QUEUE).retry_refused(false).delivery_timeout(Duration::MAX);
    let later = setup.client.producer(QUEUE).delivery_timeout(ms(3000));
    setup.push("a1").await;
    for producer in [at_once.build(), later.build()] {
        let results =
            within("the results", producer.send_batch(["a2", "a3"].map(event)).await.unwrap())
                .await;
        assert!(results.iter().all(|result| !result.as_ref().unwrap_err().fate_unknown()));
        assert_eq!(kinds(results), [Some(ErrorKind::KeyFull), Some(ErrorKind::BehindRefused)]);
    }
}

#[tokio::test]
async fn short_ban_is_waited_out() {
    let setup = Setup::new(&[]).await;
    setup.admin.ban_key(QUEUE, "a", Some(ms(300))).await.unwrap();
    setup.push("a1 b1 a2").await;
    assert_eq!(setup.stored("a").await, ["a1", "a2"]);
}

#[tokio::test]
async fn stopping_at_a_failure_says_exactly_which_events_went_in() {
    let setup = Setup::new(&[]).await;
    setup.admin.ban_key(QUEUE, "b", None).await.unwrap();
    let producer = setup.client.producer(QUEUE).stop_on_failure(true).batch_events(2).build();
    let names: Vec<_> =
        (0..200).map(|n| if n == 10 { "b".into() } else { format!("a{n}") }).collect();
    let sent = producer.send_batch(names.iter().map(|name| event(name))).await.unwrap();
    let results = kinds(within("the results", sent).await);
    assert_eq!(results.iter().position(Option::is_some), Some(10));
    assert_eq!(results[199], Some(ErrorKind::Closed));
    let confirmed = names.into_iter().zip(results).filter(|(_, failure)| failure.is_none());
    assert_eq!(setup.stored("a").await, confirmed.map(|(name, _)| name).collect::<Vec<_>>());
    assert_eq!(producer.send(event("c")).await.err().unwrap().kind(), ErrorKind::Closed);
    assert_eq!(producer.close().await.unwrap_err().kind(), ErrorKind::KeyBanned);
}

#[tokio::test]
async fn batch_that_is_refused_whole_fails_with_the_reason_and_leaves_the_producer_usable() {
    let server = Embedded::start_with(|config| config.create_on_push = false).await;
    let client = Client::connect(server.address()).await.unwrap();
    let producer = client.producer(QUEUE).batch_events(1).build();
    let results =
        within("the results", producer.send_batch(["a1", "b1"].map(event)).await.unwrap()).await;
    assert!(results.iter().all(|result| !result.as_ref().unwrap_err().fate_unknown()));
    assert_eq!(kinds(results), [Some(ErrorKind::QueueNotFound); 2]);
    client.admin().create_queue(QUEUE, &[]).await.unwrap();
    within("the push", producer.send(event("a2")).await.unwrap()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn results_match_what_is_stored_through_refusals_lost_replies_and_timeouts() {
    send_through_faults("1").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn results_match_what_is_stored_on_several_shards() {
    send_through_faults("3").await;
}

/// The outcome depends on timing, but the checks must hold for every outcome.
async fn send_through_faults(shards: &str) {
    let settings = [("shards", shards), ("max_pending_per_key", "150"), ("max_pending", "700")];
    let setup = Setup::new(&settings).await;
    let relay = Relay::to(setup.server.address()).await;
    let producer = relay.client.producer(QUEUE).batch_events(7).delivery_timeout(ms(250)).build();
    let (mut random, mut sent) = (fastrand::Rng::new(), Vec::new());
    for round in 1..=150 {
        for _ in 0..20 {
            let key = random.choice(["a", "a", "a", "b", "b", "c", "d"]).unwrap();
            sent.push(producer.send(Event::new(key, sent.len().to_string())).await.unwrap());
        }
        match random.u8(..20) {
            0 => relay.lose_replies(),
            1 | 2 => relay.cut(),
            3 => setup.admin.ban_key(QUEUE, "b", Some(ms(random.u64(1..400)))).await.unwrap(),
            _ => tokio::time::sleep(ms(random.u64(..20))).await,
        }
        if round % 25 == 0 {
            let (per_key, all) = ((round * 6).to_string(), (round * 12).to_string());
            let limits = [("max_pending_per_key", &*per_key), ("max_pending", &*all)];
            setup.admin.update_queue(QUEUE, &limits).await.unwrap();
        }
    }
    relay.cut();
    let results = within("the results", futures_util::future::join_all(sent)).await;

    let (mut stored, mut last_confirmed) = (BTreeMap::new(), BTreeMap::new());
    for event in setup.admin.peek(QUEUE, None).all().await.unwrap() {
        let n: usize = text(&event.payload).parse().unwrap();
        assert_eq!(stored.insert(n, event.id), None, "{n} was stored twice");
        if results[n].is_ok() {
            assert!(last_confirmed.insert(event.key, n) < Some(n), "{n} was overtaken");
        }
    }
    for (n, result) in results.iter().enumerate() {
        match result {
            Ok(receipt) => assert_eq!(stored.get(&n), Some(&receipt.id), "{n} was confirmed"),
            Err(error) => assert!(error.fate_unknown() || !stored.contains_key(&n), "{n}: {error}"),
        }
    }
    assert!(results.iter().any(Result::is_ok) && results.iter().any(Result::is_err));
}
