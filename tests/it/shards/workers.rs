//! A worker sees one queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keylane::{admin::KeyStatus, proto as pb};
use tokio::task::JoinSet;
use tonic::Code;

use super::{QUEUE, ack_of, keys_of, shard_of, sharded};
use crate::support::{WAIT_TIMEOUT, eventually};

#[tokio::test]
async fn one_handler_serves_sixteen_shards_in_turn() {
    let (_server, calls) = sharded(16, &[]).await;
    calls.push((0..16).flat_map(|index| keys_of(index, 16).take(10))).await;
    let mut worker = calls.join("w", 1, 1).await;
    let mut served = Vec::new();
    for _ in 0..160 {
        served.push(shard_of(&worker.finish_one().await.key, 16));
    }
    assert_eq!(served[..80].iter().collect::<BTreeSet<_>>().len(), 16, "{served:?}");
    worker.until(|it| it.confirmed == it.sent).await;
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().pending, 0);
}

#[tokio::test]
async fn credit_holds_for_the_sum_and_goes_where_the_work_is() {
    let (_server, calls) = sharded(8, &[]).await;
    let mut worker = calls.join("w", 24, 24).await;
    for index in [3, 6, 0] {
        calls.push(keys_of(index, 8).take(30)).await;
        worker.until(|it| it.held.len() == 24).await;
        for _ in 0..30 {
            worker.finish_one().await;
        }
    }
    let mut worker = calls.join("fast", 4, 50).await;
    calls.admin.evict_worker(QUEUE, "w").await.unwrap();
    calls.push((0..4000).map(|at| at % 500)).await;
    let (mut done, mut last) = (0, BTreeMap::new());
    while done < 4000 {
        let lease = worker.finish_one().await;
        for event in lease.events.iter().filter(|_| !lease.key.starts_with('k')) {
            assert!(last.insert(lease.key.clone(), event.id) < Some(event.id));
            done += 1;
        }
    }
}

#[tokio::test]
async fn a_hundred_workers_serve_one_busy_shard() {
    let (_server, calls) = sharded(16, &[]).await;
    let mut workers = Vec::new();
    for name in 0..100 {
        workers.push(calls.join(&name.to_string(), 1, 1000).await);
    }
    calls.push(keys_of(9, 16).take(100)).await;
    let mut busy = JoinSet::new();
    for mut worker in workers {
        busy.spawn(async move {
            worker.until(|it| !it.held.is_empty()).await;
            worker
        });
    }
    assert!(busy.join_all().await.iter().all(|worker| worker.held.len() == 1));
}

#[tokio::test]
async fn a_busy_handler_is_given_nothing_by_other_shards() {
    let (_server, calls) = sharded(4, &[]).await;
    let mut stuck = calls.join("stuck", 1, 1000).await;
    calls.push(keys_of(0, 4).take(1)).await;
    stuck.until(|it| it.held.len() == 1).await;
    calls.push((1..4).flat_map(|index| keys_of(index, 4).take(5))).await;
    let mut other = calls.join("other", 1, 1000).await;
    for _ in 0..15 {
        assert_ne!(shard_of(&other.finish_one().await.key, 4), 0);
    }
}

#[tokio::test]
async fn leases_that_wait_behind_a_stuck_handler_are_asked_back() {
    let (_server, calls) = sharded(4, &[]).await;
    let mut fast = calls.join("fast", 1, 1000).await;
    calls.push(0..3000).await;
    while fast.held.iter().map(|lease| lease.token % 4).collect::<BTreeSet<_>>().len() < 3 {
        fast.finish_one().await;
        fast.read().await.unwrap();
    }
    let mut idle = calls.join("idle", 1, 1000).await;
    let _working = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            idle.finish_one().await;
        }
    }));
    let mut recalled = BTreeSet::new();
    while fast.held.iter().filter(|lease| !recalled.contains(&lease.token)).count() > 1 {
        recalled.extend(fast.read().await.unwrap().recalled);
    }
    assert!(recalled.len() >= 2);
}

#[tokio::test]
async fn a_dead_workers_keys_move_on_every_shard() {
    let (_server, calls) = sharded(4, &[]).await;
    calls.push(0..20).await;
    let mut doomed = calls.join("doomed", 20, 20).await;
    doomed.until(|it| it.held.len() == 20).await;
    let mut heir = calls.join("heir", 20, 20).await;
    let old: Vec<_> = doomed.held.iter().map(ack_of).collect();
    drop(doomed);
    heir.until(|it| it.held.len() == 20).await;
    assert!(heir.held.iter().all(|lease| lease.events[0].attempt == 2));
    heir.send(pb::WorkRequest { acks: old.clone(), ..Default::default() });
    heir.until(|it| it.confirmed == 1).await;
    assert_eq!(BTreeSet::from_iter(heir.lost), old.iter().map(|ack| ack.token).collect());
}

#[tokio::test]
async fn eviction_and_a_restart_use_no_attempt_and_deletion_ends_the_stream() {
    let (mut server, calls) = sharded(4, &[]).await;
    calls.push(0..20).await;
    for restart in [false, true] {
        let mut worker = calls.join("w", 20, 20).await;
        worker.until(|it| it.held.len() == 20).await;
        assert!(worker.held.iter().all(|lease| lease.events[0].attempt == 1));
        match restart {
            false => calls.admin.evict_worker(QUEUE, "w").await.unwrap(),
            true => server.restart().await,
        }
        while worker.read().await.is_ok() {}
    }
    let calls = super::Calls::to(server.address()).await;
    let mut worker = calls.join("w", 20, 20).await;
    worker.until(|it| it.held.len() == 20).await;
    assert!(worker.held.iter().all(|lease| lease.events[0].attempt == 1));
    calls.admin.delete_queue(QUEUE).await.unwrap();
    let end = eventually("the end", async || worker.read().await.err()).await;
    assert_eq!(end.code(), Code::NotFound);
}

#[tokio::test]
async fn an_event_that_kills_workers_takes_none_of_another_shard_with_it() {
    let settings =
        [("max_attempts", "2"), ("retry_min", "1ms"), ("retry_max", "1ms"), ("hold_retry", "off")];
    let (_server, calls) = sharded(4, &settings).await;
    let keys: Vec<_> = (0..4).flat_map(|index| keys_of(index, 4).take(1)).collect();
    calls.push(&keys).await;
    // The others finish only in an inbox that the killer is not in, and only once it has been lost often.
    let mut deaths = 0;
    while calls.admin.queue(QUEUE).await.unwrap().pending > 1
        || calls.admin.key(QUEUE, &keys[0]).await.unwrap().status() != KeyStatus::Held
    {
        let mut worker = calls.join("w", 4, 4).await;
        worker.until(|it| it.held.len() >= if deaths < 2 { 4 } else { 1 }).await;
        worker.send(pb::WorkRequest { drain: true, ..Default::default() });
        worker.until(|it| it.confirmed == 1).await;
        assert!(deaths < 2 || worker.held.len() == 1, "suspects in company: {:?}", worker.held);
        if worker.held.iter().any(|lease| lease.key == keys[0]) {
            deaths += 1;
        } else {
            worker.finish_one().await;
            worker.until(|it| it.confirmed == 2).await;
        }
        drop(worker);
        eventually("it to be gone", async || {
            calls.admin.workers(QUEUE).all().await.unwrap().is_empty().then_some(())
        })
        .await;
    }
    assert_eq!(calls.admin.queue(QUEUE).await.unwrap().held_keys, 1);
}

#[tokio::test]
async fn a_pull_takes_no_more_than_it_asks_and_waits_on_every_shard() {
    let (_server, calls) = sharded(8, &[]).await;
    assert_eq!(calls.pull(5, Duration::from_millis(20)).await, []);
    for key in (0..8).flat_map(|index| keys_of(index, 8).take(1)) {
        let status = async || calls.admin.key(QUEUE, "probe").await.unwrap().status();
        let (leases, _) = tokio::join!(calls.pull(5, WAIT_TIMEOUT), async {
            status().await;
            calls.push([&key]).await
        });
        assert_eq!(leases[0].key, key);
    }
    calls.push(0..100).await;
    let leases = calls.pull(30, WAIT_TIMEOUT).await;
    assert_eq!((leases.len(), calls.admin.queue(QUEUE).await.unwrap().leased_keys), (30, 38));

    let mut acks: Vec<_> = leases.iter().map(ack_of).collect();
    [3, 4, 17].into_iter().for_each(|at| acks[at].token += 1 + 1000 * at as u64);
    assert_eq!(calls.ack(acks).await, [3, 4, 17]);
}

#[tokio::test]
async fn a_pull_tries_suspects_of_different_shards_apart() {
    let settings = [
        ("lease_timeout", "50ms"),
        ("retry_min", "1ms"),
        ("retry_max", "1ms"),
        ("max_attempts", "2"),
    ];
    let (_server, calls) = sharded(2, &settings).await;
    calls.push((0..2).flat_map(|index| keys_of(index, 2).take(1))).await;
    // This worker crashes on every pull. Only a crash while it holds a single event may count towards `max_attempts`.
    let mut lone_deaths = BTreeMap::<String, u32>::new();
    while calls.admin.queue(QUEUE).await.unwrap().held_keys < 2 {
        if let [lease] = &calls.pull(8, Duration::ZERO).await[..] {
            *lone_deaths.entry(lease.key.clone()).or_default() += 1;
        }
        let expired =
            async || (calls.admin.queue(QUEUE).await.unwrap().leased_keys == 0).then_some(());
        eventually("the leases to expire", expired).await;
    }
    assert!(
        lone_deaths.len() == 2 && lone_deaths.values().all(|deaths| *deaths >= 2),
        "{lone_deaths:?}"
    );
}
