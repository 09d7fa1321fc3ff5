//! Acks that share a later batch's sync, and those that must not wait for one.

use keylane_core::balancer::{KeyStatus, Settlement};
use keylane_core::shard::Options;

use super::rig::*;

fn rig(settings: &str) -> Rig {
    Rig::with_exactly(Options::default(), settings)
}

#[test]
fn ack_that_empties_its_lane_shares_the_next_push_or_goes_a_moment_later() {
    let mut rig = rig("");
    let mut worker = rig.join("w", 1, 10);
    rig.push("a:1");
    let batches = rig.log.len();
    let lease = worker.take_one();
    rig.report(&worker, lease.ack_all());
    assert_eq!((rig.log.len(), rig.pending()), (batches, 1));

    rig.push("a:2");
    assert_eq!((rig.log.len(), rig.pending()), (batches + 1, 1));
    let lease = worker.take_one();
    assert_eq!(lease.payloads, ["2"]);
    rig.report(&worker, lease.ack_all());
    rig.pass(ms(5));
    assert_eq!((rig.log.len(), rig.pending()), (batches + 2, 0));
}

#[test]
fn ack_that_the_next_event_waits_for_goes_at_once() {
    let mut rig = rig("max_events_per_lease=1");
    let mut worker = rig.join("w", 1, 10);
    rig.push("a:1 a:2");
    let lease = worker.take_one();
    rig.report(&worker, lease.ack_all());
    assert_eq!(show(&worker.take()), "a: 2");
}

#[test]
fn event_that_was_on_its_way_hurries_the_ack_before_it() {
    let mut rig = rig("");
    let mut worker = rig.join("w", 1, 10);
    rig.push("a:1");
    let lease = worker.take_one();
    rig.disk_stalled = true;
    rig.begin_push(&[event("a:2")], None);
    rig.report(&worker, lease.ack_all());
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(show(&worker.take()), "a: 2");
}

#[test]
fn ack_of_a_key_that_is_far_from_its_turn_waits_half_of_inbox_target_at_most() {
    let mut rig = rig("max_events_per_lease=1 inbox_target=40ms");
    let mut worker = rig.join("w", 1, 1);
    rig.push("a:1 a:2 b:1 c:1 d:1");
    let lease = worker.take_one();
    rig.report(&worker, lease.ack_all());
    assert_eq!(show(&worker.take()), "b: 1");
    rig.pass(ms(19));
    assert_eq!(rig.pending(), 5);
    rig.pass(ms(1));
    assert_eq!((rig.pending(), rig.status("a")), (4, KeyStatus::Ready));
}

#[test]
fn unary_acks_renewals_and_a_worker_that_drains_never_wait() {
    let mut rig = rig("");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.settle(lease.ack_all());

    let mut worker = rig.join("w", 2, 10);
    rig.push("a:2 b:1");
    let [a, b] = worker.take().try_into().unwrap();
    rig.report(&worker, Settlement { renewals: b.renew().renewals, ..a.ack_all() });
    assert_eq!(rig.pending(), 1);
    rig.drain(&worker, b.ack_all());
    assert_eq!(rig.pending(), 0);
}
