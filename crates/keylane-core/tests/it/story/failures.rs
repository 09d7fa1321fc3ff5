//! Backoff, holds, dead letters, and events that kill workers.

use keylane_core::balancer::KeyStatus;
use keylane_core::shard::{Command, DeadSelection, KeyCommand};

use super::rig::*;

/// Nacks the key's first event, and returns how long it then takes to come again.
fn wait_after_nack(rig: &mut Rig, lease: &Lease) -> (u64, Lease) {
    rig.settle(lease.nack(0, None));
    (0..)
        .find_map(|waited| {
            rig.pull().pop().map(|again| (waited, again)).or_else(|| {
                rig.pass(ms(1));
                None
            })
        })
        .unwrap()
}

#[test]
fn backoff_doubles_with_jitter_between_its_bounds() {
    let mut rig = Rig::new("retry_min=20ms retry_max=200ms");
    rig.push("a:1");
    let mut lease = rig.pull_one();
    let mut waits = Vec::new();
    for step in [20, 40, 80, 160, 200, 200, 200] {
        let (waited, again) = wait_after_nack(&mut rig, &lease);
        assert!(
            (20.max(step * 3 / 4)..=200.min(step * 5 / 4)).contains(&waited),
            "{waited} for {step}"
        );
        waits.push(waited);
        lease = again;
    }
    assert_ne!(waits, [20, 40, 80, 160, 200, 200, 200]);
}

fn fail(rig: &mut Rig, times: usize) {
    for _ in 0..times {
        let lease = rig.pull_one();
        rig.settle(lease.nack(0, Some(ms(0))));
    }
}

#[test]
fn exhausted_event_holds_its_key_alone_and_is_tried_again_by_itself() {
    let mut rig = Rig::new("max_attempts=2 hold_retry=1m");
    rig.push("a:1 a:2");
    fail(&mut rig, 2);
    rig.restart();
    rig.push("b:1");
    let b = rig.pull();
    assert_eq!((show(&b).as_str(), rig.status("a")), ("b: 1", KeyStatus::Held));
    rig.settle(b[0].ack(1));
    rig.pass(secs(60));
    fail(&mut rig, 1);
    assert_eq!(rig.status("a"), KeyStatus::Held);
    rig.pass(secs(60));
    let healed = rig.pull_one();
    rig.settle(healed.ack(2));
    assert_eq!((healed.attempt, rig.queue().lanes().totals().held_keys), (4, 0));
}

#[test]
fn resume_gives_a_held_event_all_its_attempts_back() {
    let mut rig = Rig::new("max_attempts=2 hold_retry=off");
    rig.push("a:1");
    fail(&mut rig, 2);
    assert_eq!(rig.on_key("a", KeyCommand::Resume), 1);
    fail(&mut rig, 2);
    assert_eq!(
        (rig.status("a"), rig.command(Command::ResumeAll), rig.pull_one().attempt),
        (KeyStatus::Held, Ok(1), 5)
    );
}

#[test]
fn skip_sends_an_event_to_the_dead_letters_and_its_key_goes_on() {
    let mut rig = Rig::new("max_attempts=2 on_exhausted=skip");
    let bad = rig.push("a:bad a:2")[0];
    fail(&mut rig, 2);
    rig.restart();
    let letter = rig.queue().dead().get(bad).unwrap();
    assert_eq!((letter.key.as_str(), letter.attempts, &*letter.reason), ("a", 2, "it broke"));
    rig.push("a:3");
    assert_eq!(rig.redrive(vec![bad]), 1);
    let lease = rig.pull_one();
    assert_eq!(
        (lease.payloads.join(" "), lease.attempt, lease.ids.is_sorted()),
        ("2 3 bad".into(), 1, true)
    );
    assert_eq!((rig.redrive(vec![bad]), rig.dead().len()), (0, 0));
}

#[test]
fn do_not_retry_exhausts_at_once_and_for_good() {
    let mut rig = Rig::new("hold_retry=1s");
    rig.push("a:1 b:1");
    let [a, b] = rig.pull().try_into().unwrap();
    rig.settle(a.give_up());
    rig.set("on_exhausted=skip");
    rig.settle(b.give_up());
    rig.pass(secs(10));
    assert_eq!((rig.status("a"), rig.dead().len()), (KeyStatus::Held, 1));
    assert_eq!(rig.command(Command::PurgeDead(DeadSelection::Key("a".into()))), Ok(0));
    assert_eq!(rig.command(Command::PurgeDead(DeadSelection::Key("b".into()))), Ok(1));
}

#[test]
fn release_with_a_delay_uses_no_attempt_and_survives_a_restart() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.settle(lease.release(secs(10)));
    rig.restart();
    rig.pass(ms(9999));
    assert_eq!(rig.status("a"), KeyStatus::Delayed);
    rig.pass(ms(1));
    assert_eq!(rig.pull_one().attempt, 1);
}

/// Runs workers that crash, and lose their whole inbox, whenever it holds the payload "poison". Returns the
/// crashes.
fn run_with_poison(rig: &mut Rig, concurrency: u32) -> u32 {
    for deaths in 0..100 {
        let mut worker = rig.join("w", concurrency, 10_000);
        loop {
            let leases = worker.take();
            if leases.is_empty() {
                return deaths;
            }
            if leases.iter().any(|lease| lease.payloads.contains(&"poison".to_owned())) {
                rig.kill(&worker);
                break rig.pass(rig.queue().settings().retry_max);
            }
            leases.iter().for_each(|lease| rig.report(&worker, lease.ack_all()));
        }
    }
    panic!("the poison was never found out");
}

#[test]
fn event_that_kills_workers_is_exhausted_and_its_bystanders_never_are() {
    for (concurrency, attempts) in [(1, 3), (8, 1), (200, 2), (200, 10)] {
        let mut rig = Rig::new(&format!("max_attempts={attempts} on_exhausted=skip"));
        rig.checked = concurrency < 100;
        let bystanders =
            |from: u32| (from..from + 100).map(|n| format!("k{n}:1 k{n}:2 ")).collect::<String>();
        rig.push(&format!("{} p:1 p:2 p:poison p:4 {}", bystanders(0), bystanders(100)));
        let deaths = run_with_poison(&mut rig, concurrency);
        assert_eq!((rig.dead(), rig.pending()), (vec!["poison".to_owned()], 0));
        assert!(deaths <= attempts + 10, "{deaths} deaths");
    }
}

#[test]
fn held_killer_is_not_tried_again_on_a_timer() {
    let mut rig = Rig::new("max_attempts=2 hold_retry=1s");
    rig.push("a:poison");
    assert_eq!(run_with_poison(&mut rig, 4), 2);
    rig.pass(secs(10));
    assert_eq!(rig.status("a"), KeyStatus::Held);
}

#[test]
fn connection_that_flaps_does_not_exhaust_a_lone_event() {
    let mut rig = Rig::new("handover=on-disconnect");
    rig.push("a:1");
    let mut delivered = Vec::new();
    for flap in 0..1000 {
        let mut worker = rig.join("w", 1, 1);
        delivered.extend(worker.take().iter().map(|_| flap));
        rig.kill(&worker);
        rig.pass(ms(10));
    }
    // The first crash causes no backoff.
    assert_eq!(delivered[..2], [0, 1]);
    assert_eq!(rig.status("a"), KeyStatus::Backoff, "{delivered:?}");
    rig.pass(rig.queue().settings().retry_max);
    assert_eq!(rig.pull_one().attempt as usize, delivered.len() + 1);
}

#[test]
fn one_death_does_not_make_a_large_inbox_drain_serially() {
    let mut rig = Rig::new("max_attempts=1");
    rig.push(&(0..100).map(|n| format!("k{n}:1 ")).collect::<String>());
    let first = rig.join("first", 100, 100);
    rig.kill(&first);
    rig.pass(ms(5100));
    assert_eq!(rig.join("second", 100, 100).take().len(), 100);
}

#[test]
fn last_of_several_leases_to_expire_was_not_alone() {
    let mut rig = Rig::new("max_attempts=1 lease_timeout=1s");
    rig.join("silent", 2, 2);
    rig.push("a:1");
    rig.pass(ms(500));
    rig.push("b:1");
    rig.pass(secs(2));
    assert_eq!([rig.status("a"), rig.status("b")], [KeyStatus::Ready; 2]);
}

#[test]
fn suspect_is_not_starved_by_a_busy_worker() {
    let mut rig = Rig::new("handover=on-disconnect");
    rig.push("suspect:1");
    for _ in 0..2 {
        rig.command(Command::Pause(false)).unwrap();
        let doomed = rig.join("doomed", 1, 1);
        rig.command(Command::Pause(true)).unwrap();
        rig.kill(&doomed);
    }
    rig.on_key("suspect", KeyCommand::Resume);
    rig.command(Command::Pause(false)).unwrap();
    let lease = rig.pull_one();
    rig.settle(lease.release(secs(1)));
    rig.push(&(0..50).map(|n| format!("k{n}:1 ")).collect::<String>());
    let mut busy = rig.join("busy", 4, 4);
    rig.pass(secs(1));
    assert_eq!(rig.status("suspect"), KeyStatus::Suspect);
    busy.take().iter().for_each(|lease| rig.report(&busy, lease.ack(1)));
    let alone = busy.take_one();
    rig.report(&busy, alone.ack(1));
    assert_eq!((alone.key.as_str(), busy.take().len()), ("suspect", 4));
}

#[test]
fn on_loss_drop_never_sends_an_event_twice() {
    for restart in [false, true] {
        let mut rig = Rig::new("on_loss=drop lease_timeout=1s");
        rig.push("a:1 a:2 a:3 a:4");
        let lease = rig.pull_as("", 1, 3).remove(0);
        rig.settle(lease.ack(1));
        if restart {
            rig.restart();
        }
        rig.pass(secs(2));
        assert_eq!((show(&rig.pull()), rig.dead().join(" ")), ("a: 4".into(), "2 3".into()));
    }
}

#[test]
fn on_loss_drop_sends_only_what_the_log_knows_and_keeps_what_is_handed_back() {
    let mut rig = Rig::new("on_loss=drop");
    rig.push("a:1");
    rig.disk_stalled = true;
    let mut worker = rig.join("w", 1, 1);
    assert_eq!(show(&worker.take()), "");
    rig.restart();
    let lease = rig.pull_one();
    rig.settle(lease.release(ms(0)));
    rig.restart();
    assert_eq!(show(&rig.pull()), "a: 1");
}

#[test]
fn suspect_is_not_starved_by_a_worker_that_pulls_before_it_acks() {
    let mut rig = Rig::new("lease_timeout=1s");
    rig.push("suspect:1");
    rig.pull_one();
    rig.pass(ms(1100));
    rig.pull_one();
    rig.pass(ms(900));
    let mut held = Vec::new();
    let served = (0..20).any(|n| {
        rig.push(&format!("k{n}:1"));
        let next = rig.pull_as("w", 1, 1);
        std::mem::replace(&mut held, next).iter().for_each(|lease| rig.settle(lease.ack(1)));
        rig.pass(ms(200));
        show(&held) == "suspect: 1"
    });
    assert!(served);
}

#[test]
fn held_event_is_not_retried_before_the_delay_of_its_last_nack() {
    for (delay, retried_after) in [(10, 60), (600, 600)] {
        let mut rig = Rig::new("max_attempts=1 hold_retry=1m");
        rig.push("a:1");
        let lease = rig.pull_one();
        rig.settle(lease.nack(0, Some(secs(delay))));
        rig.pass(secs(retried_after - 1));
        assert_eq!(rig.status("a"), KeyStatus::Held);
        rig.pass(secs(1));
        assert_eq!(rig.take_all(), "a: 1");
    }
}
