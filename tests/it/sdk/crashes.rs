//! The client while its server is killed again and again.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::TryStreamExt;

use super::*;
use crate::support::Process;

#[tokio::test(flavor = "multi_thread")]
async fn each_confirmed_event_is_stored_once_and_in_order_through_ten_kills() {
    send_through_ten_kills("1").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_confirmed_event_is_stored_once_and_in_order_through_ten_kills_of_four_shards() {
    send_through_ten_kills("4").await;
}

/// `KEYLANE_TEST_SENDS=1000000` runs it at full size.
async fn send_through_ten_kills(shards: &str) {
    const KEYS: u64 = 100;
    let sends: u64 = std::env::var("KEYLANE_TEST_SENDS").map_or(30_000, |n| n.parse().unwrap());
    let mut server = Process::start().await;
    let client = Client::connect(server.address()).await.unwrap();
    client.admin().create_queue(QUEUE, &[("shards", shards)]).await.unwrap();
    let producer = client.producer(QUEUE).batch_events(100).delivery_timeout(Duration::MAX).build();

    // Sending runs ahead of confirming, so that each kill finds batches in flight.
    let (confirmations, mut queue) = mpsc::channel(sends as usize / 12);
    tokio::spawn(async move {
        for n in 0..sends {
            let event = Event::new((n % KEYS).to_string(), n.to_string());
            confirmations.send(producer.send(event).await.unwrap()).await.unwrap();
        }
    });
    let (mut ids, mut kills) = (Vec::new(), 0);
    while let Some(confirmation) = within("a send", queue.recv()).await {
        if kills < 10 && ids.len() as u64 >= (kills + 1) * sends / 11 {
            server.restart().await;
            kills += 1;
        }
        ids.push(within("a confirmation", confirmation).await.unwrap().id);
    }
    assert_eq!((kills, ids.len() as u64), (10, sends));

    let mut next: Vec<_> = (0..KEYS).collect();
    let mut stored = client.admin().peek(QUEUE, None);
    while let Some(event) = stored.try_next().await.unwrap() {
        let n = &mut next[event.key.parse::<usize>().unwrap()];
        assert_eq!((text(&event.payload), event.id), (n.to_string(), ids[*n as usize]));
        *n += KEYS;
    }
    assert!(next.iter().all(|&n| n >= sends), "events are missing");
}

/// A worker is killed by shutting down a runtime of its own, which closes its socket with no goodbye.
#[tokio::test(flavor = "multi_thread")]
async fn counter_in_key_state_is_exact_after_100_kills_of_workers_and_20_of_the_server() {
    const KEYS: u64 = 20;
    const ROUND: u64 = 200;
    let mut server = Process::start().await;
    let client = Client::connect(server.address()).await.unwrap();
    let settings = [("retry_min", "1ms"), ("retry_max", "5ms"), ("max_attempts", "1000")];
    // So that the keys of each killed worker do not wait for it.
    let settings = [&settings[..], &[("handover", "on-disconnect")]].concat();
    client.admin().create_queue(QUEUE, &settings).await.unwrap();
    let producer = client.producer(QUEUE).delivery_timeout(Duration::MAX).build();

    let (calls, address) = (Arc::new(AtomicU64::new(0)), server.address().to_owned());
    let start_worker = || {
        let (client, calls) = (Client::builder(&address).connect_lazy().unwrap(), calls.clone());
        let count = move |event: Delivery| {
            calls.fetch_add(1, Relaxed);
            async move {
                let count = text(&event.state()).parse().unwrap_or(0u64);
                event.set_state((count + 1).to_string())?;
                tokio::time::sleep(ms(1)).await;
                Ok(())
            }
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        runtime.spawn(client.worker(QUEUE).concurrency(4).run(count));
        runtime
    };

    let mut workers = [start_worker(), start_worker()];
    for round in 0..100 {
        let enough = calls.load(Relaxed) + fastrand::u64(1..ROUND);
        producer
            .send_batch((0..ROUND).map(|n| Event::new((n % KEYS).to_string(), "")))
            .await
            .unwrap();
        eventually("progress", async || (calls.load(Relaxed) >= enough).then_some(())).await;
        std::mem::replace(&mut workers[round % 2], start_worker()).shutdown_background();
        if round % 5 == 4 {
            server.restart().await;
        }
    }
    within("the close", producer.close()).await.unwrap();
    emptied(&client.admin()).await;
    workers.into_iter().for_each(|worker| worker.shutdown_background());

    for key in 0..KEYS {
        let state = client.admin().key(QUEUE, &key.to_string()).await.unwrap().state;
        assert_eq!(text(&state), (100 * ROUND / KEYS).to_string());
    }
    assert!(calls.load(Relaxed) > 100 * ROUND, "no kill made an event run again");
}
