//! Delays, times to live, rates, and a wall clock that jumps.

use keylane_core::balancer::KeyStatus;
use keylane_core::ledger::Time;
use keylane_core::shard::{KeyCommand, NewEvent};

use super::rig::*;

#[test]
fn delay_never_reorders_and_holds_up_no_other_key() {
    let mut rig = Rig::new("");
    rig.try_push(
        &[event("a:1"), NewEvent { delay: secs(5), ..event("a:2") }, event("a:3"), event("b:1")],
        None,
    )
    .unwrap();
    let due = rig.pull();
    assert_eq!(show(&due), "a: 1 | b: 1");
    due.iter().for_each(|lease| rig.settle(lease.ack(1)));
    rig.restart();
    rig.pass(ms(4999));
    assert_eq!((show(&rig.pull()).as_str(), rig.status("a")), ("", KeyStatus::Delayed));
    rig.pass(ms(1));
    assert_eq!(show(&rig.pull()), "a: 2 3");
}

#[test]
fn events_run_out_by_type_wherever_they_stand_with_no_worker_about() {
    let mut rig = Rig::new("event_ttl=1m event_ttl.reading=1s event_ttl.order=off");
    rig.push("a:1:order a:2:reading a:3 a:4:reading");
    rig.restart();
    rig.pass(secs(2));
    assert_eq!(rig.dead(), ["2", "4"]);
    rig.pass(secs(60));
    assert_eq!((rig.dead().len(), show(&rig.pull())), (3, "a: 1".into()));
}

#[test]
fn event_that_has_run_out_is_not_sent_even_before_the_sweep_finds_it() {
    let mut rig = Rig::new("event_ttl.reading=10ms");
    rig.push("a:1 a:2:reading a:3");
    rig.pass(ms(10));
    let mut worker = rig.join("w", 1, 10);
    let first = worker.take_one();
    rig.report(&worker, first.ack(1));
    assert_eq!(
        (first.payloads, worker.take_one().payloads),
        (vec!["1".to_owned()], vec!["3".to_owned()])
    );
}

#[test]
fn event_that_has_been_sent_does_not_run_out() {
    let mut rig = Rig::new("event_ttl=1s");
    rig.push("a:1 a:2 a:3");
    let lease = rig.pull_as("", 1, 2).remove(0);
    rig.pass(secs(5));
    rig.settle(lease.nack(0, Some(secs(5))));
    rig.pass(secs(5));
    assert_eq!((show(&rig.pull()), rig.dead()), ("a: 1 2".into(), vec!["3".to_owned()]));
}

#[test]
fn state_bans_and_dead_letters_run_out_and_leave_nothing() {
    let mut rig = Rig::new("state_ttl=10s dead_ttl=10s");
    rig.push("a:1 b:1");
    let lease = rig.pull_one();
    rig.settle(lease.ack_with(1, Some("state")));
    rig.on_key("b", KeyCommand::Skip);
    rig.on_key("c", KeyCommand::Ban(Some(secs(10))));
    rig.pass(secs(9));
    assert_eq!((rig.queue().lanes().count(), rig.dead().len()), (2, 1));
    rig.pass(secs(25));
    assert_eq!((rig.queue().memory(), rig.shard.next_wake()), (0, None));
}

#[test]
fn rate_per_key_paces_one_key_at_no_cost_to_another() {
    let mut rig = Rig::new("rate_per_key=10");
    let mut worker = rig.join("w", 1, 100);
    rig.push_many("a", 100);
    let mut handled = Vec::new();
    for step in 0..100 {
        if step == 55 {
            assert_eq!(rig.status("a"), KeyStatus::RateLimited);
            rig.push("b:1");
        }
        for lease in worker.take() {
            rig.report(&worker, lease.ack_all());
            handled.extend(lease.ids.iter().map(|_| (lease.key.clone(), step)));
        }
        rig.pass(ms(10));
    }
    assert!(handled.contains(&("b".into(), 55)));
    assert_eq!(handled.iter().filter(|(key, _)| key == "a").count(), 10);
}

#[test]
fn rate_per_key_holds_for_a_key_that_is_empty_between_events() {
    let mut rig = Rig::new("rate_per_key=1");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.settle(lease.ack(1));
    rig.push("a:2");
    assert_eq!(rig.status("a"), KeyStatus::RateLimited);
}

#[test]
fn clock_that_was_set_back_across_a_restart_delays_nothing() {
    let mut rig = Rig::new("lease_timeout=10s");
    rig.push("a:1");
    rig.now = Time::from_micros(rig.now.as_micros() - 3_600_000_000);
    rig.restart();
    let lease = rig.pull_one();
    rig.pass(ms(9900));
    assert_eq!(rig.status("a"), KeyStatus::Leased);
    rig.pass(ms(200));
    assert_eq!(rig.pull_one().ids, lease.ids);
}
