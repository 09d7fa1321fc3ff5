//! An event is exhausted only by its own failures, and a failing key barely slows the others.

use std::time::Duration;

use keylane_core::balancer::{BatchSize, Hello};
use keylane_core::shard::Command;

use super::handover::hello;
use super::rig::{Rig, event, ms, secs, show};

#[test]
fn key_whose_handler_hangs_goes_to_another_worker() {
    let mut rig = Rig::new("handler_timeout=1s max_attempts=3 on_exhausted=skip");
    let mut stuck = rig.join_with(hello(1, 1, vec![]));
    rig.push("a:hang a:next");
    let lease = stuck.take_one();
    rig.pass(secs(60));
    assert_eq!((stuck.take().len(), stuck.lost.clone()), (0, vec![lease.token]));

    let mut other = rig.join_with(hello(2, 1, vec![]));
    rig.pass(ms(100));
    let again = other.take_one();
    assert_eq!((again.ids[0], again.attempt, rig.dead().len()), (lease.ids[0], 2, 0));
}

#[test]
fn worker_whose_handlers_all_hang_gets_nothing_until_one_returns() {
    let mut rig = Rig::new("handler_timeout=1s");
    let mut stuck = rig.join_with(Hello { concurrency: 1, ..hello(1, 1, vec![]) });
    rig.push("a:hang");
    let lease = stuck.take_one();
    rig.pass(secs(10));
    rig.push("b:1");
    assert!(stuck.take().is_empty());
    rig.report(&stuck, lease.release(Duration::ZERO));
    assert_eq!((stuck.take().len(), stuck.lost.len()), (1, 1));
}

#[test]
fn failures_in_a_shared_call_exhaust_nothing() {
    let mut rig = Rig::new("max_attempts=2 on_exhausted=skip retry_max=100ms");
    rig.push("a:1");
    for attempt in 1..=7 {
        let lease = rig.pull_one();
        assert_eq!((lease.attempt, rig.dead().len()), (attempt, 0));
        let mut nack = lease.nack(0, None);
        nack.nacks[0].shared = attempt <= 5;
        rig.settle(nack);
        rig.pass(ms(200));
    }
    assert_eq!(rig.dead(), ["1"]);
}

#[test]
fn batch_that_times_out_exhausts_nothing_until_its_events_run_alone() {
    let mut rig = Rig::new("handler_timeout=1s max_attempts=1 on_exhausted=skip");
    let batch = BatchSize { events: 4, keys: 4 };
    let mut worker = rig.join_with(Hello { batch, ..hello(1, 1, vec![]) });
    rig.push("a:1 b:1");
    for dead in [0, 2] {
        let leases = worker.take();
        rig.pass(ms(1100));
        assert_eq!((leases.len(), rig.dead().len()), (2, dead));
        rig.pass(secs(1));
        leases.iter().for_each(|lease| rig.report(&worker, lease.release(Duration::ZERO)));
    }
}

#[test]
fn slow_batch_handler_gets_full_calls() {
    for keys in [1, 1000] {
        let mut rig = Rig::new("");
        rig.push_many("a", 5000);
        let batch = BatchSize { events: 1000, keys };
        let hello = Hello { batch, concurrency: keys, max_inbox: 20_000, ..hello(1, 1, vec![]) };
        let mut worker = rig.join_with(hello);
        let mut inbox = worker.take_one();
        for _ in 0..5 {
            assert!(inbox.ids.len() >= 1000, "{}", inbox.ids.len());
            rig.pass(ms(200));
            rig.report(&worker, inbox.ack(1000));
            inbox.ids.drain(..1000);
            for more in worker.take() {
                inbox.token = more.token;
                inbox.ids.extend(more.ids);
            }
        }
        assert_eq!(rig.pending(), 0);
    }
}

#[test]
fn pause_asks_every_lease_back_and_reports_no_ready_keys() {
    let mut rig = Rig::new("");
    let mut worker = rig.join("w", 2, 10);
    rig.push("a:1 b:1 c:1");
    let mut tokens: Vec<_> = worker.take().iter().map(|lease| lease.token).collect();
    let ready = |rig: &mut Rig| {
        rig.look(|view| view.queue("q").map(|(queue, it)| it.ready_keys(queue)).unwrap())
    };
    assert_eq!(ready(&mut rig), 1);
    rig.command(Command::Pause(true)).unwrap();
    rig.pass(ms(30));
    tokens.reverse();
    assert_eq!((&worker.read().recalled, ready(&mut rig)), (&tokens, 0));
}

/// Makes the first event of key `a` a suspect that must be tried alone.
fn with_suspect(settings: &str) -> Rig {
    let mut rig = Rig::new(&format!("handover=on-disconnect retry_max=100ms {settings}"));
    rig.push("a:suspect");
    for _ in 0..2 {
        let worker = rig.join("w", 4, 100);
        rig.kill(&worker);
    }
    rig
}

#[test]
fn slow_suspect_holds_up_a_lone_workers_other_keys_only_briefly() {
    let mut rig = with_suspect("");
    rig.pass(secs(1));
    let mut worker = rig.join("w", 4, 100);
    rig.push("b:1");
    assert_eq!(show(&worker.take()), "a: suspect");
    rig.pass(ms(250));
    assert_eq!(show(&worker.take()), "b: 1");
}

#[test]
fn suspect_that_waits_for_a_slow_handler_holds_up_other_keys_only_briefly() {
    let mut rig = with_suspect("");
    let mut worker = rig.join("w", 4, 100);
    rig.push("slow:1");
    rig.pass(ms(150));
    rig.push("b:1");
    rig.pass(ms(500));
    assert_eq!(show(&worker.take()), "slow: 1 | a: suspect | b: 1");
}

#[test]
fn event_that_takes_long_to_kill_its_worker_is_still_exhausted_alone() {
    let mut rig = with_suspect("on_exhausted=skip max_attempts=3");
    for round in 0..12 {
        rig.pass(secs(1));
        let mut worker = rig.join("w", 4, 100);
        rig.push(&format!("bystander{round}:1"));
        for _ in 0..200 {
            rig.pass(ms(50));
            let others = worker.take().into_iter().filter(|lease| lease.key != "a");
            others.for_each(|lease| rig.report(&worker, lease.ack_all()));
            rig.push("busy:1");
        }
        rig.kill(&worker);
    }
    assert_eq!(rig.dead(), ["suspect"]);
}

#[test]
fn lease_that_runs_out_while_the_disk_keeps_renewals_waiting_uses_no_attempt() {
    let mut rig = Rig::new("lease_timeout=1s");
    rig.push("a:1");
    rig.pull_one();
    rig.disk_stalled = true;
    let large = format!("b:{}", "x".repeat(1 << 20));
    while rig.shard.has_room() {
        rig.begin_push(&[event(&large)], None);
    }
    rig.pass(secs(2));
    rig.disk_stalled = false;
    rig.run();
    let again = rig.pull_one();
    assert_eq!((again.key.as_str(), again.attempt), ("a", 1));
}
