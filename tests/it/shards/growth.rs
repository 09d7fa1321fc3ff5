//! A queue gets more shards while its clients go on. `cluster/faults.rs` does that under faults.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use keylane::{
    Admin, Client, Delivery, ErrorKind, Event, Failure, Stop,
    admin::{DeadLetters, KeyStatus},
    proto::{self as pb, producer_service_client::ProducerServiceClient},
};
use parking_lot::Mutex;

use super::{
    Calls, QUEUE, ack_of,
    data::run,
    event, keys_of,
    pushes::{batch, stream},
    sharded,
};
use crate::support::{Process, calls::http_get, eventually, within};

const LONG_LEASE: (&str, &str) = ("lease_timeout", "1h");

pub async fn begin_growth(admin: &Admin, queue: &str, shards: u32) {
    let shards = shards.to_string();
    let update = async || admin.update_queue(queue, &[("shards", &shards)]).await.ok();
    assert_eq!(eventually("a growth to begin", update).await.settings["shards"], shards);
}

pub async fn await_growth(admin: &Admin, queue: &str) {
    eventually("the queue to grow", async || {
        admin.queue(queue).await.ok().filter(|it| it.growth.is_none())
    })
    .await;
}

async fn grow(calls: &Calls, shards: u32) {
    begin_growth(&calls.admin, QUEUE, shards).await;
    await_growth(&calls.admin, QUEUE).await;
}

async fn await_wait(calls: &Calls, waits_for: &str) -> pb::Growth {
    let growth = async || {
        calls.admin.queue(QUEUE).await.unwrap().growth.filter(|it| it.waits_for.contains(waits_for))
    };
    eventually(waits_for, growth).await
}

/// Grows a queue with one shard to two, and leaves `key` in a handler on the first. Returns that lease.
async fn stop_in_the_move(calls: &Calls, key: &str) -> pb::Lease {
    calls.push([keys_of(0, 2).next().unwrap()]).await;
    let older = calls.pull(1, Duration::ZERO).await.remove(0);
    begin_growth(&calls.admin, QUEUE, 2).await;
    assert!(!await_wait(calls, "a handler is running").await.moving);
    calls.push([key]).await;
    let lease = calls.pull(1, Duration::ZERO).await.remove(0);
    calls.ack(vec![ack_of(&older)]).await;
    assert!(await_wait(calls, "is in a handler").await.moving);
    lease
}

#[tokio::test(flavor = "multi_thread")]
async fn producer_and_workers_go_on_from_one_shard_to_sixteen() {
    let (server, calls) = sharded(1, &[]).await;
    let (client, stop) = (Client::connect(server.address()).await.unwrap(), Stop::default());
    let handled = Arc::new(Mutex::new(BTreeMap::<String, Vec<u64>>::new()));
    let workers: tokio::task::JoinSet<_> = (0..2)
        .map(|_| {
            let handled = handled.clone();
            client.worker(QUEUE).concurrency(4).stop_with(stop.clone()).run(
                move |event: Delivery| {
                    handled.lock().entry(event.key().into()).or_default().push(event.id());
                    async { Ok::<_, Failure>(()) }
                },
            )
        })
        .collect();

    let (producer, is_done) = (client.producer(QUEUE).build(), AtomicBool::new(false));
    let mut pushed = BTreeMap::<String, Vec<u64>>::new();
    let produce = async {
        while !is_done.load(Relaxed) {
            let keys: Vec<_> = (0..20).map(|_| fastrand::u8(..100).to_string()).collect();
            let mut confirmations = Vec::new();
            for key in &keys {
                confirmations.push(producer.send(Event::new(key.clone(), "")).await.unwrap());
            }
            for (key, confirmation) in keys.into_iter().zip(confirmations) {
                pushed.entry(key).or_default().push(confirmation.await.unwrap().id);
            }
        }
    };
    let acked = async || calls.admin.queue(QUEUE).await.unwrap().counters.unwrap().acked;
    let grow = async {
        for shards in [Some(4), Some(16), None] {
            let before = acked().await;
            eventually("more acks", async || (acked().await > before + 200).then_some(())).await;
            if let Some(shards) = shards {
                grow(&calls, shards).await;
            }
        }
        is_done.store(true, Relaxed);
    };
    within("the growth", async { tokio::join!(produce, grow) }).await;
    eventually("an empty queue", async || {
        (calls.admin.queue(QUEUE).await.unwrap().pending == 0).then_some(())
    })
    .await;
    stop.drain();
    workers.join_all().await.into_iter().for_each(Result::unwrap);
    assert_eq!(*handled.lock(), pushed);
    assert!(pushed.values().all(|ids| ids.is_sorted()));
    assert_eq!(calls.admin.pool().await.unwrap().shards.len(), 15);
}

#[tokio::test(flavor = "multi_thread")]
async fn unary_pushes_never_fail_and_a_second_growth_follows_the_first() {
    let (_server, calls) = sharded(2, &[]).await;
    let (is_done, mut ids) = (AtomicBool::new(false), Vec::new());
    let produce = async {
        while !is_done.load(Relaxed) {
            ids.extend(calls.push(0..8).await);
        }
    };
    let grow = async {
        begin_growth(&calls.admin, QUEUE, 4).await;
        grow(&calls, 8).await;
        is_done.store(true, Relaxed);
    };
    tokio::join!(produce, grow);
    for (key, events) in calls.drain().await {
        let own = ids.iter().skip(key.parse().unwrap()).step_by(8);
        assert!(events.iter().map(|it| &it.id).eq(own), "{key}");
    }
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 0);
}

#[tokio::test]
async fn repeated_batch_gets_its_first_results_and_a_producer_may_keep_its_old_map() {
    let (_server, calls) = sharded(2, &[]).await;
    let keys = keys_of(1, 2).take(12).chain([String::new(), String::new()]);
    let events: Vec<_> = keys.map(|key| event(&key, "")).collect();
    let number = Some(pb::BatchNumber { producer_id: vec![1; 16].into(), sequence: 1, seen: 0 });
    let unary =
        pb::PushRequest { queue: QUEUE.into(), events: events.clone(), acks: 0, batch: number };
    let push = async || {
        let mut service = ProducerServiceClient::new(calls.channel.clone());
        service.push(unary.clone()).await.unwrap().into_inner().results
    };
    let sorted = |sequence| batch(sequence, events.clone(), Some((1, 2)));
    let (first, first_sorted) =
        (push().await, stream(&calls, vec![sorted(1)]).await.unwrap().remove(0));
    grow(&calls, 6).await;

    assert_eq!(push().await, first);
    let answers = stream(&calls, vec![sorted(1), sorted(2)]).await.unwrap();
    let ids = |at: usize| answers[at].exceptions.iter().map(|it| it.result.as_ref().unwrap().id);
    assert!(ids(0).eq((0..14).map(|position| first_sorted.first_id + 2 * position)));
    assert!(ids(1).count() == 14 && ids(1).min() > ids(0).max());
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 3 * 14);

    let misplaced = batch(3, vec![event(&keys_of(0, 2).next().unwrap(), "")], Some((1, 2)));
    let refusal = stream(&calls, vec![misplaced]).await.unwrap_err();
    assert!(refusal.message().contains("it belongs to shard 0, not 1"), "{refusal}");
}

#[tokio::test]
async fn waiting_pull_is_not_left_on_the_old_shards() {
    for (from, to) in [(1, 2), (2, 4)] {
        let (_server, calls) = sharded(from, &[]).await;
        let key = keys_of(to - 1, to).next().unwrap();
        let wait = async {
            loop {
                if let Some(lease) = calls.pull(1, Duration::from_secs(300)).await.pop() {
                    return lease.key;
                }
            }
        };
        let (pulled, _) = tokio::join!(wait, async {
            grow(&calls, to).await;
            calls.push([&key]).await
        });
        assert_eq!(pulled, key);
    }
}

#[tokio::test]
async fn operator_sees_and_changes_a_key_that_is_on_two_shards() {
    let server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    calls.create(1, &[LONG_LEASE]).await;
    let (admin, key) = (&calls.admin, keys_of(1, 2).next().unwrap());
    let lease = stop_in_the_move(&calls, &key).await;
    let newer = calls.push([&key]).await[0];

    let shown = admin.key(QUEUE, &key).await.unwrap();
    assert_eq!((shown.status(), shown.pending), (KeyStatus::Leased, 2));
    let peeked = admin.peek(QUEUE, Some(&key)).all().await.unwrap();
    assert!(peeked.iter().map(|it| it.id).eq([lease.events[0].id, newer]));
    let metrics = http_get(server.http_address(), "/metrics", &[]).await.body;
    assert!(metrics.contains("keylane_growth_remaining_ratio{queue=\"q\"} 0.01"), "{metrics}");
    let said = run(&["queue", "show", QUEUE, "--server", server.address()], None).await.unwrap();
    assert!(
        said.contains(&format!(
            "from 1 to 2 shards: 100% moved, waiting: key {key:?} is in a handler"
        )),
        "{said}"
    );
    let refusal = admin.update_queue(QUEUE, &[("fan_out.x", "other")]).await.unwrap_err();
    assert!(refusal.to_string().contains("is getting more shards"), "{refusal}");

    assert_eq!(admin.purge_key(QUEUE, &key).await.unwrap(), 2);
    assert_eq!(calls.ack(vec![ack_of(&lease)]).await, [0]);
    await_growth(admin, QUEUE).await;
    assert_eq!(admin.queue(QUEUE).await.unwrap().pending, 0);
}

#[tokio::test]
async fn page_token_from_before_a_growth_skips_nothing() {
    let (_server, calls) = sharded(1, &[]).await;
    let (admin, key) = (&calls.admin, keys_of(1, 2).next().unwrap());
    let ids = calls.push([&key; 3]).await;
    let first =
        pb::PeekRequest { queue: QUEUE.into(), key: Some(key), page_size: 1, ..Default::default() };
    let page_token = admin.call(first.clone()).await.unwrap().next_page_token;
    grow(&calls, 2).await;
    let rest = admin.call(pb::PeekRequest { page_token, page_size: 9, ..first }).await.unwrap();
    assert!(rest.events.iter().map(|it| it.id).eq(ids), "the key's new shard starts again");
}

#[tokio::test]
async fn dead_letters_are_found_by_their_old_ids() {
    let (_server, calls) = sharded(1, &[]).await;
    let (admin, key) = (&calls.admin, keys_of(2, 4).next().unwrap());
    let ids = calls.push([&key; 3]).await;
    admin.skip_key(QUEUE, &key).await.unwrap();
    grow(&calls, 4).await;
    admin.skip_key(QUEUE, &key).await.unwrap();
    for id in &ids[..2] {
        assert_eq!(admin.redrive_dead_letters(QUEUE, DeadLetters::Id(*id)).await.unwrap(), 1);
        eventually("the redrive", async || {
            (admin.queue(QUEUE).await.unwrap().outbox == 0).then_some(())
        })
        .await;
    }
    let missing = admin.redrive_dead_letters(QUEUE, DeadLetters::Id(ids[0])).await.unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::NotFound);
    assert!(calls.drain().await[&key].iter().map(|it| &it.payload).eq(["2", "0", "1"]));
}

#[tokio::test]
async fn growth_that_cannot_work_is_refused_and_changes_nothing() {
    let (_server, calls) = sharded(4, &[]).await;
    calls.admin.create_queue("q.fifo", &[]).await.unwrap();
    for (queue, shards, remedy) in [
        (QUEUE, "6", "choose a multiple of 4, such as 8"),
        (QUEUE, "2", "keep shards = 4"),
        (QUEUE, "128", "64"),
        ("q.fifo", "2", "also set sqs.dedup_scope=key"),
        ("missing", "2", "there is no queue"),
    ] {
        let changes = [("shards", shards), ("max_attempts", "77")];
        let refusal = calls.admin.update_queue(queue, &changes).await.unwrap_err().to_string();
        assert!(refusal.contains(remedy), "{refusal}");
    }
    let queue = calls.admin.queue(QUEUE).await.unwrap();
    assert!(queue.growth.is_none() && queue.settings["max_attempts"] != "77");
    calls
        .admin
        .update_queue("q.fifo", &[("shards", "2"), ("sqs.dedup_scope", "key")])
        .await
        .unwrap();
}

#[tokio::test]
async fn queue_that_is_deleted_while_it_grows_leaves_nothing_behind() {
    let (_server, calls) = sharded(1, &[LONG_LEASE]).await;
    let key = keys_of(1, 2).next().unwrap();
    let lease = stop_in_the_move(&calls, &key).await;
    let id = calls.push([&key]).await[0];
    calls.admin.delete_queue(QUEUE).await.unwrap();
    assert_eq!(calls.admin.queues().all().await.unwrap(), []);

    assert!(calls.push([&key]).await[0] > id);
    grow(&calls, 2).await;
    let leases = calls.pull(10, Duration::ZERO).await;
    assert!(leases.len() == 1 && leases[0].events.len() == 1 && leases[0].token > lease.token);
}

#[tokio::test]
async fn backup_of_a_growing_queue_restores_and_goes_on_growing() {
    let (server, folder) = (Process::start().await, tempfile::tempdir().unwrap());
    let (calls, key) = (Calls::to(server.address()).await, keys_of(1, 2).next().unwrap());
    calls.create(1, &[LONG_LEASE]).await;
    let lease = stop_in_the_move(&calls, &key).await;
    let newer = calls.push([&key]).await[0];
    let file = folder.path().join("backup");
    run(&["backup", file.to_str().unwrap(), "--server", server.address()], None).await.unwrap();

    let mut copy = Process::reserve();
    let said = run(&["restore", file.to_str().unwrap()], Some(copy.data())).await.unwrap();
    assert!(said.contains("2 events in 1 queue"), "{said}");
    copy.restart().await;
    await_growth(&Calls::to(copy.address()).await.admin, QUEUE).await;
    copy.terminate().await;
    assert!(
        run(&["data", "verify"], Some(copy.data())).await.unwrap().contains("is sound: 2 events")
    );

    copy.restart().await;
    let calls = Calls::to(copy.address()).await;
    calls.admin.resume_queue(QUEUE).await.unwrap();
    assert!(calls.drain().await[&key].iter().map(|it| it.id).eq([lease.events[0].id, newer]));
}
