//! Order and leases.

use keylane_core::balancer::{KeyStatus, Settlement, StreamEnd};
use keylane_core::shard::{PullRequest, Request};

use super::rig::*;

#[test]
fn nacked_event_keeps_its_place_ahead_of_those_sent_with_it() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3");
    let lease = rig.pull_one();
    rig.settle(lease.nack(0, Some(ms(0))));
    let again = rig.pull();
    assert_eq!((show(&again).as_str(), again[0].attempt), ("a: 1 2 3", 2));
}

#[test]
fn nack_finishes_the_events_before_it_and_spares_those_behind() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3");
    let lease = rig.pull_one();
    rig.settle(lease.nack(1, Some(ms(0))));
    let second = rig.pull_as("", 1, 1);
    assert_eq!((show(&second).as_str(), second[0].attempt), ("a: 2", 2));
    rig.settle(second[0].ack(1));
    assert_eq!(rig.pull_one().attempt, 1);
}

#[test]
fn leased_key_goes_to_nobody_else_whoever_comes_and_goes_and_whatever_is_pushed() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    let lease = rig.pull_one();
    let (leaver, mut stayer) = (rig.join("leaver", 4, 100), rig.join("stayer", 4, 100));
    rig.push("a:2");
    rig.kill(&leaver);
    assert_eq!((show(&stayer.take()), show(&rig.pull())), (String::new(), String::new()));
    rig.settle(lease.ack(1));
    assert_eq!(show(&stayer.take()), "a: 2");
}

#[test]
fn ten_thousand_events_of_one_key_in_one_push_come_in_that_order() {
    let mut rig = Rig::new("");
    rig.push(&(0..10_000).map(|n| format!("a:{n} other{}:x ", n % 7)).collect::<String>());
    let mut seen = Vec::new();
    while rig.pending() > 0 {
        for lease in rig.pull() {
            rig.settle(lease.ack_all());
            seen.extend(lease.payloads.into_iter().filter(|_| lease.key == "a"));
        }
    }
    assert_eq!(seen, (0..10_000).map(|n| n.to_string()).collect::<Vec<_>>());
}

#[test]
fn old_holder_is_stale_and_changes_nothing() {
    let mut rig = Rig::new("lease_timeout=1s");
    rig.push("a:1 a:2");
    let old = rig.pull_one();
    rig.pass(secs(2));
    let new = rig.pull_one();
    assert!(new.token > old.token && new.attempt == 2);
    for word in [old.ack_with(2, Some("old")), old.nack(0, None), old.renew(), old.release(ms(0))] {
        assert!(rig.is_stale(word));
    }
    assert_eq!((rig.pending(), rig.status("a")), (2, KeyStatus::Leased));
    rig.settle(new.ack(1));
}

#[test]
fn token_is_valid_only_with_its_own_key() {
    let mut rig = Rig::new("");
    rig.push("a:1 b:1");
    let lease = rig.pull_one();
    assert!(rig.is_stale(Lease { key: "b".into(), ..lease }.ack(1)));
}

#[test]
fn lease_is_stale_from_the_moment_that_it_runs_out() {
    let mut rig = Rig::new("lease_timeout=1003ms");
    rig.push("a:1 a:2");
    let lease = rig.pull_one();
    rig.pass(ms(1002));
    rig.settle(lease.renew());
    rig.pass(ms(1002));
    rig.settle(lease.ack(1));
    rig.pass(ms(1003));
    assert!(rig.is_stale(lease.ack(2)));
}

#[test]
fn killed_workers_inbox_goes_to_the_others_first_and_in_order() {
    let mut rig = Rig::new("");
    let doomed = rig.join("doomed", 3, 3);
    rig.push("a:1 b:1 c:1 d:1 e:1");
    rig.kill(&doomed);
    rig.pass(ms(5100));
    assert_eq!(show(&rig.pull()), "a: 1 | b: 1 | c: 1 | d: 1 | e: 1");
}

#[test]
fn workers_that_timed_out_are_served_again_when_they_ask() {
    let mut rig = Rig::new("lease_timeout=1s");
    rig.push("a:1 b:1");
    let mut stream = rig.join("stream", 1, 1);
    let lease = stream.take_one();
    assert_eq!(rig.pull_as("puller", 1, 1).len(), 1);
    rig.pass(secs(5));
    assert_eq!((stream.take().len(), &stream.lost, rig.owner("a")), (0, &vec![lease.token], None));
    rig.report(&stream, Settlement::default());
    assert_eq!((stream.take().len(), rig.pull_as("puller", 1, 1).len()), (1, 1));
}

#[test]
fn lease_whose_reply_was_lost_expires_although_its_worker_goes_on_pulling() {
    let mut rig = Rig::new("lease_timeout=1s");
    rig.push("a:1");
    rig.pull_as("w", 1, 1);
    for _ in 0..9 {
        rig.pass(ms(100));
        assert_eq!(show(&rig.pull_as("w", 1, 1)), "");
    }
    rig.pass(ms(200));
    assert_eq!(show(&rig.pull_as("w", 1, 1)), "a: 1");
}

#[test]
fn pull_whose_caller_has_gone_takes_nothing() {
    let mut rig = Rig::new("");
    drop(rig.begin_pull(PullRequest { wait: secs(60), ..pull("gone") }));
    rig.push("a:1");
    assert_eq!(rig.pull_one().attempt, 1);
}

#[test]
fn waiting_pull_is_answered_by_a_push_or_at_its_deadline() {
    let mut rig = Rig::new("");
    let [first, mut second] =
        ["x", "y"].map(|name| rig.begin_pull(PullRequest { wait: secs(5), ..pull(name) }));
    rig.push("a:1");
    assert_eq!(show(&leases(first)), "a: 1");
    rig.pass(ms(4999));
    assert!(second.try_recv().is_err());
    rig.pass(ms(1));
    assert_eq!(show(&leases(second)), "");
}

#[test]
fn handler_timeout_takes_a_key_from_a_worker_that_only_renews() {
    let mut rig = Rig::new("lease_timeout=1s handler_timeout=3s max_attempts=1");
    rig.push("a:1 a:2");
    let lease = rig.pull_one();
    for half_second in 1..=9 {
        rig.pass(ms(500));
        // Progress at two seconds starts the count again.
        rig.settle(if half_second == 4 { lease.ack(1) } else { lease.renew() });
    }
    rig.pass(ms(600));
    assert!(rig.is_stale(lease.renew()));
    rig.pass(secs(1));
    assert_eq!(rig.status("a"), KeyStatus::Held);
}

#[test]
fn draining_worker_hands_back_at_once_and_uses_no_attempt() {
    let mut rig = Rig::new("handover=after-lease");
    let mut old = rig.join("old", 2, 2);
    rig.push("a:1 b:1");
    let [started, unstarted] = old.take().try_into().unwrap();
    let mut new = rig.join("new", 2, 2);
    rig.drain(&old, unstarted.release(ms(0)));
    assert_eq!(new.take_one().attempt, 1);
    rig.push("a:2");
    rig.report(&old, started.ack(1));
    assert_eq!((show(&old.take()), show(&new.take())), (String::new(), "a: 2".into()));
}

#[test]
fn after_lease_waits_for_a_broken_stream_but_not_for_a_goodbye() {
    let mut rig = Rig::new("handover=after-lease lease_timeout=10s");
    rig.push("a:1 b:1");
    let (broken, mut polite) = (rig.join("broken", 1, 1), rig.join("polite", 1, 1));
    rig.request(Request::Leave(broken.session, StreamEnd::Closed));
    let release = polite.take_one().release(ms(0));
    rig.drain(&polite, release);
    rig.request(Request::Leave(polite.session, StreamEnd::Closed));
    let b = rig.pull();
    assert_eq!((show(&b).as_str(), rig.status("a")), ("b: 1", KeyStatus::Handover));
    rig.settle(b[0].ack(1));
    rig.pass(ms(9900));
    assert_eq!(show(&rig.pull()), "");
    rig.pass(ms(200));
    assert_eq!(show(&rig.pull()), "a: 1");
}

#[test]
fn after_lease_makes_a_restarted_server_wait_for_the_longest_lease() {
    let mut rig = Rig::new("handover=after-lease lease_timeout=10s");
    rig.push("a:1");
    let _old = rig.join("old", 1, 1);
    rig.set("lease_timeout=1s");
    rig.restart();
    rig.restart();
    let mut worker = rig.join("w", 1, 1);
    rig.pass(ms(9999));
    assert_eq!((worker.take().len(), rig.status("a")), (0, KeyStatus::Handover));
    rig.pass(ms(1));
    assert_eq!(worker.take().len(), 1);
}

#[test]
fn clock_that_is_set_forward_between_two_restarts_shortens_no_wait_for_old_leases() {
    // The first restart may still use the shorter lease timeout.
    for (on_loss, change) in [("drop", "lease_timeout=10s"), ("retry", "lease_timeout=1s")] {
        let mut rig =
            Rig::new(&format!("handover=after-lease lease_timeout=10s on_loss={on_loss}"));
        rig.push("a:1");
        let _old = rig.join("old", 1, 1);
        rig.set(change);
        rig.restart();
        rig.now = rig.now + secs(3600);
        rig.restart();
        rig.push("a:2");
        let mut worker = rig.join("w", 1, 1);
        rig.pass(ms(9999));
        assert_eq!((worker.take().len(), rig.status("a")), (0, KeyStatus::Handover), "{change}");
        rig.pass(ms(1));
        assert_eq!(worker.take().len(), 1, "{change}");
    }
}

#[test]
fn event_that_arrives_as_the_last_is_acked_is_delivered() {
    for push_first in [true, false] {
        let mut rig = Rig::new("");
        rig.push("a:1");
        let lease = rig.pull_one();
        rig.disk_stalled = true;
        if push_first {
            rig.begin_push(&[event("a:2")], None);
        }
        rig.begin_settle(lease.ack(1));
        if !push_first {
            rig.begin_push(&[event("a:2")], None);
        }
        rig.disk_stalled = false;
        rig.run();
        assert_eq!(show(&rig.pull()), "a: 2");
    }
}

#[test]
fn events_without_a_key_are_lanes_of_their_own() {
    let mut rig = Rig::new("");
    rig.push(":1 :2");
    let [first, second] = rig.pull_as("w", 10, 10).try_into().unwrap();
    rig.settle(first.nack(0, Some(ms(0))));
    rig.settle(second.ack(1));
    rig.restart();
    assert_eq!(show(&rig.pull()), ": 1");
}

#[test]
fn key_state_comes_with_each_lease_and_changes_only_with_an_ack() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2 a:3 a:4");
    let states = [Some("one"), None, Some(""), None].map(|state| {
        let lease = rig.pull_as("", 1, 1).remove(0);
        rig.settle(lease.ack_with(1, state));
        rig.restart();
        lease.state
    });
    assert_eq!(states, ["", "one", "one", ""]);
    assert_eq!(rig.queue().lanes().count(), 0);
}
