//! Leases outlast a broken stream, and a handler stops before its key moves.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};
use std::time::Instant;

use super::{
    relay::Relay,
    runs::{LONG_GRACE, Runs},
    *,
};
use crate::support::Process;

/// Starts a worker that runs the first of two events of eight keys, and then one that is idle.
async fn busy_and_idle(busy: &Client, idle: &Client) -> (Runs, [Running; 2]) {
    let runs = Runs::default();
    for payload in ["slow", "next"] {
        Runs::push(idle, Runs::keys("k", 8), payload).await;
    }
    let first = runs.start(busy.worker(QUEUE));
    runs.started(8).await;
    let second = runs.start(idle.worker(QUEUE));
    let joined = async || idle.admin().queue(QUEUE).await.ok().filter(|it| it.workers == 2);
    eventually("the second worker", joined).await;
    (runs, [first, second])
}

#[tokio::test]
async fn handlers_go_on_while_a_proxy_drops_the_connection() {
    for shards in ["1", "4"] {
        let setup = Setup::new(&[&LONG_GRACE[..], &[("shards", shards)]].concat()).await;
        let relay = Relay::to(setup.server.address()).await;
        let (runs, _workers) = busy_and_idle(&relay.client, &setup.client).await;
        relay.set_down(true);
        tokio::time::sleep(ms(1000)).await;
        relay.set_down(false);
        Runs::push(&setup.client, Runs::keys("other", 8), "").await;
        runs.started(16).await;
        runs.finish_with_no_repeat(&setup.admin, 24).await;
    }
}

#[tokio::test]
async fn handlers_go_on_while_the_server_restarts() {
    for (shards, is_clean) in [("1", true), ("4", false)] {
        let mut server = Process::start().await;
        let client = Client::connect(server.address()).await.unwrap();
        let settings = [&LONG_GRACE[..], &[("shards", shards)]].concat();
        client.admin().create_queue(QUEUE, &settings).await.unwrap();
        let (runs, _workers) = busy_and_idle(&client, &client).await;
        if is_clean {
            server.terminate().await;
        }
        server.restart().await;
        // These start only once the server grants leases again.
        Runs::push(&client, Runs::keys("other", 8), "").await;
        runs.started(16).await;
        runs.finish_with_no_repeat(&client.admin(), 24).await;
    }
}

#[tokio::test]
async fn outcomes_from_an_outage_count_even_if_the_worker_is_draining() {
    let setup = Setup::new(&LONG_GRACE).await;
    let relay = Relay::to(setup.server.address()).await;
    setup.push("a1 a2 b1 c1").await;
    let (mut calls, worker) = Calls::of(relay.client.worker(QUEUE));
    let running = [calls.next().await, calls.next().await, calls.next().await];
    relay.set_down(true);
    worker.stop.drain();
    tokio::time::sleep(ms(50)).await;
    for call in running {
        call.given.set_state("set").unwrap();
        match call.given.key() {
            "b" => call.fail(Failure::give_up("bad")),
            _ => call.ack(),
        }
    }
    relay.set_down(false);
    worker.ended().await.unwrap();
    for (key, state, pending, failures) in [("a", "set", 1, 0), ("b", "", 1, 1), ("c", "set", 0, 0)]
    {
        let key = setup.admin.key(QUEUE, key).await.unwrap();
        assert_eq!((&*text(&key.state), key.pending, key.failures), (state, pending, failures));
    }
}

#[tokio::test]
async fn worker_leaves_a_stream_that_confirms_nothing_in_time_to_keep_its_leases() {
    // The connection's own pings would notice only after 15 seconds.
    let setup = Setup::new(&[("handover_grace", "10s")]).await;
    let relay = Relay::to(setup.server.address()).await;
    let (runs, _workers) = busy_and_idle(&relay.client, &setup.client).await;
    relay.stall();
    let (event, later) = (runs.started(1).await.remove(0).event, Instant::now() + ms(10_000));
    let renewed = async || {
        assert!(!event.is_lost());
        event.deadline().filter(|deadline| *deadline > later)
    };
    eventually("a renewal on another stream", renewed).await;
    runs.finish_with_no_repeat(&setup.admin, 16).await;
}

#[tokio::test]
async fn handlers_of_a_worker_that_is_cut_off_end_before_their_keys_move() {
    let setup = Setup::new(&[]).await;
    let relay = Relay::to(setup.server.address()).await;
    let (runs, _workers) = busy_and_idle(&relay.client, &setup.client).await;
    relay.set_down(true);
    let log = runs.started(16).await;
    for new in &log[8..] {
        let old = log.iter().find(|old| old.event.id() == new.event.id()).unwrap();
        assert!(old.event.is_lost() && old.ended.is_some_and(|end| end <= new.began), "{old:?}");
        assert!(old.event.deadline().unwrap() <= new.began);
        assert!(new.event.redelivered() && !old.event.redelivered());
    }
    runs.finish();
    setup.emptied().await;
}

#[tokio::test]
async fn stale_ack_is_not_counted_as_durable() {
    let setup = Setup::new(&LONG_GRACE).await;
    let relay = Relay::to(setup.server.address()).await;
    setup.push("a1 b1").await;
    let durable = Arc::new(AtomicU64::new(0));
    let counted = durable.clone();
    let worker = relay.client.worker(QUEUE).on_confirm(move |n| _ = counted.fetch_add(n, SeqCst));
    let (mut calls, worker) = Calls::of(worker);
    let running = [calls.next().await, calls.next().await];
    relay.set_down(true);
    worker.stop.drain();
    setup.admin.purge_key(QUEUE, "a").await.unwrap();
    running.into_iter().for_each(Call::ack);
    tokio::time::sleep(ms(50)).await;
    relay.set_down(false);
    let error = worker.ended().await.unwrap_err().to_string();
    assert!(error.starts_with("1 handled events may be delivered again"), "{error}");
    assert_eq!((durable.load(SeqCst), setup.emptied().await.pending), (1, 0));
}
