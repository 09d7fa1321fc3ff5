//! One handler for each key under the default settings, through broken streams and changes of leader.

use std::time::Duration;

use keylane_core::balancer::{Hello, KeyStatus, Resume, StreamEnd};
use keylane_core::ledger::{HeldLease, StreamNumber, WorkerUid};
use keylane_core::shard::{Command, DeadSelection, KeyCommand, Request};

use super::rig::{Lease, Rig, Stream, ms, secs, show};

/// The hello of worker `uid` on its stream with this number.
pub fn hello(uid: u128, stream: u64, leases: Vec<HeldLease>) -> Hello {
    let stream = StreamNumber { worker: stream, attempt: 0 };
    let resume = Some(Resume { uid: WorkerUid(uid), stream, leases });
    Hello { name: format!("w{uid}"), concurrency: 4, max_inbox: 100, resume, ..Hello::default() }
}

/// A lease as a resuming worker lists it, when it has started this many of its events.
fn started(lease: &Lease, count: usize) -> HeldLease {
    let (key, ids) = (lease.key.clone(), lease.ids[..count].to_vec());
    HeldLease { key, token: lease.token.0, ids, attempt: lease.attempt }
}

/// Worker 1 runs the first event of key a, and worker 2 is idle.
fn two_workers(settings: &str) -> (Rig, Stream, Lease, Stream) {
    let mut rig = Rig::new(settings);
    let mut first = rig.join_with(hello(1, 1, vec![]));
    rig.push("a:1 a:2");
    let lease = first.take_one();
    let second = rig.join_with(hello(2, 1, vec![]));
    (rig, first, lease, second)
}

#[test]
fn worker_that_comes_back_in_time_keeps_its_lease() {
    let (mut rig, first, lease, mut second) = two_workers("");
    rig.kill(&first);
    rig.pass(ms(4900));
    assert_eq!(rig.status("a"), KeyStatus::Handover);

    let mut first = rig.join_with(hello(1, 2, vec![started(&lease, 1)]));
    rig.pass(secs(10));
    assert_eq!((first.read().grace, first.lost.len(), second.take().len()), (Some(secs(5)), 0, 0));
    rig.settle(lease.ack(1));
    let next = [first.take(), second.take()].concat();
    assert_eq!((show(&next), next[0].attempt, next[0].redelivered), ("a: 2".into(), 1, 0));
}

#[test]
fn key_moves_when_the_grace_is_over_and_says_it_is_a_repeat() {
    let (mut rig, first, lease, mut second) = two_workers("");
    rig.kill(&first);
    rig.pass(ms(4990));
    assert!(second.take().is_empty());
    rig.pass(ms(50));
    let again = second.take_one();
    assert_eq!((again.ids[0], again.attempt, again.redelivered), (lease.ids[0], 2, 1));

    let mut late = rig.join_with(hello(1, 2, vec![started(&lease, 1)]));
    assert_eq!(late.read().lost, [lease.token]);
    assert!(rig.is_stale(lease.ack(1)));
}

#[test]
fn stream_that_the_server_ended_uses_no_attempt() {
    let (mut rig, first, _, mut second) = two_workers("");
    rig.request(Request::Leave(first.session, StreamEnd::ByServer));
    rig.pass(ms(5100));
    let again = second.take_one();
    assert_eq!((again.attempt, again.redelivered), (1, 1));
}

#[test]
fn leases_that_are_not_named_move_at_once_as_new() {
    let (mut rig, _open, _, mut second) = two_workers("");
    let mut first = rig.join_with(hello(1, 2, vec![]));
    let again = [first.take(), second.take()].concat();
    assert_eq!((show(&again), again[0].attempt, again[0].redelivered), ("a: 1".into(), 1, 0));
}

#[test]
fn delayed_hello_does_not_replace_a_later_one() {
    let (mut rig, _, lease, _second) = two_workers("");
    let _third = rig.join_with(hello(1, 3, vec![started(&lease, 1)]));
    assert!(rig.join_with(hello(1, 2, vec![])).read().error.is_some());
    rig.restart();
    assert!(rig.join_with(hello(1, 2, vec![])).read().error.is_some());
    assert_eq!(rig.status("a"), KeyStatus::Handover);
}

#[test]
fn stream_that_is_closed_on_a_draining_worker_is_no_goodbye() {
    let (mut rig, first, lease, mut second) = two_workers("");
    rig.drain(&first, Default::default());
    rig.request(Request::Leave(first.session, StreamEnd::Closed));
    assert!(second.take().is_empty());
    rig.settle(lease.ack(1));
    assert_eq!(show(&second.take()), "a: 2");
}

#[test]
fn new_leader_waits_until_every_worker_is_back() {
    for settings in ["", "on_loss=drop"] {
        let (mut rig, _, lease, _) = two_workers(settings);
        rig.push("b:1");
        rig.restart();
        let mut second = rig.join_with(hello(2, 2, vec![]));
        rig.pass(secs(1));
        assert!(second.take().is_empty());

        let mut first = rig.join_with(hello(1, 2, vec![started(&lease, 1)]));
        let granted = [first.take(), second.take()].concat();
        assert_eq!((show(&granted), granted[0].redelivered), ("b: 1".into(), 0));
        rig.settle(lease.ack(1));
        assert_eq!(show(&[first.take(), second.take()].concat()), "a: 2");
        assert_eq!((first.lost.len(), rig.dead().len()), (0, 0));
    }
}

#[test]
fn new_leader_waits_out_the_grace_of_a_worker_that_stays_away() {
    let (mut rig, ..) = two_workers("");
    rig.restart();
    let mut second = rig.join_with(hello(2, 2, vec![]));
    rig.pass(ms(4990));
    assert!(second.take().is_empty());
    rig.pass(ms(20));
    let again = second.take_one();
    assert_eq!((again.attempt, again.redelivered), (1, 1));

    // The next leader does not wait for that worker again, but remembers which events it may have seen.
    rig.restart();
    assert_eq!(rig.join_with(hello(2, 3, vec![])).take_one().redelivered, 1);
}

#[test]
fn with_no_workers_before_a_restart_there_is_no_wait() {
    let mut rig = Rig::new("");
    let gone = rig.join("w", 1, 10);
    rig.kill(&gone);
    rig.push("a:1");
    rig.restart();
    assert_eq!(rig.pull_one().redelivered, 0);
}

#[test]
fn worker_is_sent_nothing_until_the_log_knows_of_it() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    rig.disk_stalled = true;
    let mut worker = rig.join("w", 1, 10);
    assert!(worker.take().is_empty());
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(show(&worker.take()), "a: 1");
}

#[test]
fn ack_whose_confirmation_was_lost_is_not_stale_when_it_is_sent_again() {
    for restart in [false, true] {
        let (mut rig, first, lease, _second) = two_workers("");
        rig.report(&first, lease.ack(1));
        if restart {
            rig.restart();
        }
        let mut first = rig.join_with(hello(1, 2, vec![started(&lease, 1)]));
        rig.report(&first, lease.ack(1));
        assert_eq!((first.read().lost.len(), rig.pending()), (0, 1));
    }
}

#[test]
fn nack_whose_confirmation_was_lost_counts_once() {
    let (mut rig, first, lease, _) = two_workers("");
    rig.report(&first, lease.nack(0, Some(secs(1))));
    rig.restart();
    let mut first = rig.join_with(hello(1, 2, vec![started(&lease, 1)]));
    rig.report(&first, lease.nack(0, Some(secs(1))));
    rig.pass(secs(6));
    assert_eq!((first.take_one().attempt, first.lost[0]), (2, lease.token));
}

#[test]
fn pulled_lease_holds_across_restarts_and_stops_no_other_key() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 :keyless");
    let (lease, keyless) = (rig.pull_one(), rig.pull_one());
    rig.push("b:1 a:3");
    rig.restart();
    rig.restart();
    assert_eq!(show(&rig.pull()), "b: 1");
    rig.pass(secs(29));
    rig.settle(lease.ack(1));
    rig.settle(lease.ack_all());
    rig.settle(keyless.ack_all());
    assert_eq!(show(&rig.pull()), "a: 3");
}

#[test]
fn pulled_lease_that_runs_out_after_a_restart_uses_no_attempt() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    rig.pull_one();
    rig.restart();
    rig.pass(ms(29_900));
    assert!(rig.pull().is_empty());
    rig.pass(ms(200));
    let again = rig.pull_one();
    assert_eq!((again.attempt, again.redelivered), (1, 1));
}

#[test]
fn key_that_is_taken_away_waits_for_its_handler_to_stop() {
    let commands = [
        Command::Key("a".into(), KeyCommand::Skip),
        Command::Key("a".into(), KeyCommand::Purge),
        Command::Purge,
        Command::Evict("w1".into()),
    ];
    for (command, released) in commands.iter().flat_map(|it| [(it, false), (it, true)]) {
        let (mut rig, mut first, lease, mut second) = two_workers("");
        rig.command(command.clone()).unwrap();
        rig.push("a:3");
        rig.pass(ms(4900));
        assert_eq!(first.take().len() + second.take().len(), 0, "{command:?}");
        match released {
            true => assert!(rig.is_stale(lease.release(Duration::ZERO))),
            false => rig.pass(ms(200)),
        }
        assert_eq!(first.take().len() + second.take().len(), 1, "{command:?}");
    }
}

#[test]
fn pulled_key_that_is_purged_waits_for_its_ttl_also_across_a_restart() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.on_key("a", KeyCommand::Purge);
    rig.push("a:2");
    rig.restart();
    rig.pass(secs(29));
    assert!(rig.pull().is_empty());
    assert!(rig.is_stale(lease.ack_all()));
    assert_eq!(show(&rig.pull()), "a: 2");
}

#[test]
fn longer_grace_applies_at_once_and_a_shorter_one_to_later_workers() {
    let (mut rig, mut first, _, mut second) = two_workers("");
    rig.set("handover_grace=10s");
    rig.set("handover_grace=1s");
    assert_eq!(first.read().grace, Some(secs(10)));
    assert_eq!(
        rig.join_with(Hello { min_priority: 9, ..hello(3, 1, vec![]) }).read().grace,
        Some(secs(1))
    );
    rig.kill(&first);
    rig.pass(secs(9));
    assert!(second.take().is_empty());
}

#[test]
fn event_that_was_sent_never_runs_out_of_time_whatever_restarts() {
    let mut rig = Rig::new("event_ttl=1s handover=on-disconnect");
    rig.push("a:1 a:2");
    rig.pull_one();
    rig.push("a:3");
    rig.restart();
    rig.pass(secs(5));
    assert_eq!((show(&rig.pull()), rig.dead()), ("a: 1 2".into(), vec!["3".into()]));
}

#[test]
fn ack_that_never_arrived_is_stale_once_another_worker_has_had_the_event() {
    let (mut rig, first, lease, mut second) = two_workers("");
    rig.kill(&first);
    rig.pass(secs(6));
    let again = second.take_one();
    rig.report(&second, again.ack(1));
    assert_eq!(rig.join_with(hello(1, 2, vec![started(&lease, 1)])).read().lost, [lease.token]);
}

#[test]
fn lease_that_its_worker_gave_up_is_a_repeat_or_is_dropped() {
    for (restart, drop) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut rig, _first, lease, mut second) =
            two_workers(if drop { "on_loss=drop" } else { "" });
        if restart {
            rig.restart();
            second = rig.join_with(hello(2, 2, vec![]));
        }
        let mut first = rig.join_with(hello(1, 2, vec![started(&lease, 0)]));
        assert_eq!((second.take().len(), first.read().lost[0]), (0, lease.token));
        rig.report(&first, lease.release(Duration::ZERO));
        let next = [first.take(), second.take()].concat().remove(0);
        let expected = if drop { ("2", 1) } else { ("1", 1) };
        assert_eq!((next.payloads[0].as_str(), next.attempt), expected);
        assert!(drop || next.redelivered == 1);
    }
}

#[test]
fn old_lease_of_a_stuck_worker_does_not_cost_the_next_holder_its_own() {
    let (mut rig, _first, stuck, mut second) = two_workers("handler_timeout=10s");
    rig.pass(secs(16));
    let lease = second.take_one();
    rig.restart();
    rig.disk_stalled = true;
    let _first = rig.join_with(hello(1, 2, vec![started(&stuck, 0)]));
    assert_eq!(rig.join_with(hello(2, 2, vec![started(&lease, 1)])).read().lost, []);
}

#[test]
fn purged_key_waits_for_its_handler_also_across_a_restart() {
    let (mut rig, ..) = two_workers("");
    rig.command(Command::Purge).unwrap();
    rig.restart();
    rig.push("a:3");
    assert!(rig.join_with(hello(2, 2, vec![])).take().is_empty());
}

#[test]
fn drain_that_was_not_heard_is_asked_for_again() {
    let (mut rig, first, lease, _second) = two_workers("");
    rig.kill(&first);
    rig.command(Command::Drain("w1".into())).unwrap();
    assert!(rig.join_with(hello(1, 2, vec![started(&lease, 1)])).read().asked_to_drain);
}

#[test]
fn pulled_lease_that_was_taken_away_stays_stale_after_a_restart() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2");
    let lease = rig.pull_one();
    rig.on_key("a", KeyCommand::Skip);
    rig.command(Command::PurgeDead(DeadSelection::All)).unwrap();
    rig.restart();
    assert!(rig.pull().is_empty() && rig.is_stale(lease.ack_all()));
    assert_eq!(show(&rig.pull()), "a: 2");
}

#[test]
fn new_leader_counts_an_ack_as_stored_only_if_nothing_else_can_have_removed_its_event() {
    for cause in ["its ack", "a purge", "a redrive", "another worker"] {
        let (mut rig, _first, lease, mut second) = two_workers("handler_timeout=10s");
        match cause {
            "its ack" => rig.settle(lease.ack(1)),
            "another worker" => {
                rig.pass(secs(16));
                rig.settle(second.take_one().ack(1));
            }
            _ => {}
        }
        rig.restart();
        match cause {
            "a purge" => _ = rig.command(Command::Purge).unwrap(),
            "a redrive" => {
                rig.on_key("a", KeyCommand::Skip);
                assert_eq!(rig.redrive(vec![lease.ids[0]]), 1);
            }
            _ => {}
        }
        let mut first = rig.join_with(hello(1, 2, vec![started(&lease, 1)]));
        assert_eq!(first.read().lost.contains(&lease.token), cause != "its ack", "{cause}");
    }
}

#[test]
fn purge_that_a_crash_cuts_short_repeats_nothing_that_may_run_only_once() {
    let (mut rig, _first, lease, _second) = two_workers("on_loss=drop");
    rig.disk_stalled = true;
    let _answer = rig.begin_command(Command::Purge);
    assert!(rig.commit_one());
    rig.restart();
    assert_eq!(rig.pending(), 2, "the purge has not begun");
    rig.pass(secs(6));
    assert!(rig.pull().iter().all(|next| !next.ids.contains(&lease.ids[0])));
    assert_eq!(rig.dead().len(), lease.ids.len());
}

#[test]
fn lease_that_was_taken_away_is_not_resumed_by_a_new_leader() {
    let (mut rig, _first, lease, _second) = two_workers("");
    rig.command(Command::Evict("w1".into())).unwrap();
    rig.restart();
    assert_eq!(rig.join_with(hello(1, 2, vec![started(&lease, 1)])).read().lost, [lease.token]);
    assert!(rig.is_stale(lease.ack(1)));
}
