//! Workers whose hello asks for no option: no prefetching and no resuming.

use keylane_core::balancer::{Settlement, StreamEnd};
use keylane_core::shard::{Command, Request};

use super::rig::{Rig, ms, secs, show};

#[test]
fn hot_key_comes_one_event_at_a_time_and_is_never_extended() {
    let mut rig = Rig::new("");
    let mut worker = rig.join("w", 4, 0);
    rig.push_many("hot", 2000);
    for n in 0..2000 {
        let lease = worker.take_one();
        assert_eq!(lease.payloads, [n.to_string()]);
        assert_eq!((lease.follows, lease.keep_running), (None, false));
        rig.pass(ms(1));
        rig.report(&worker, lease.ack_all());
    }
    assert_eq!(rig.pending(), 0);
}

#[test]
fn keys_wait_on_the_server_until_a_handler_is_free() {
    let mut rig = Rig::new("");
    let mut worker = rig.join("w", 2, 0);
    // A prefetching worker that is this fast would be sent many more keys than it has handlers.
    for _ in 0..200 {
        rig.push("a:1");
        rig.pass(ms(1));
        let lease = worker.take_one();
        rig.report(&worker, lease.ack_all());
    }
    rig.push("a:1 a:2 b:1 c:1 d:1");
    let leases = worker.take();
    assert_eq!(show(&leases), "a: 1 | b: 1");
    assert_eq!(show(&rig.join("other", 1, 0).take()), "c: 1");
    rig.report(&worker, leases[1].ack_all());
    assert_eq!(show(&worker.take()), "d: 1");
}

#[test]
fn lease_is_not_recalled_by_a_pause_or_a_slow_handler() {
    let mut rig = Rig::new("handler_timeout=10s");
    let mut worker = rig.join("w", 1, 0);
    rig.push("a:1 a:2");
    let lease = worker.take_one();
    rig.pass(secs(6));
    rig.command(Command::Pause(true)).unwrap();
    rig.pass(secs(1));
    rig.report(&worker, lease.ack_all());
    assert!(worker.take().is_empty() && worker.recalled.is_empty());
}

#[test]
fn grace_is_never_zero_or_longer_than_a_lease_and_never_rises() {
    let cases = [
        ("", 5),
        ("lease_timeout=2s", 2),
        ("handover=on-disconnect", 30),
        ("handover=after-lease", 30),
    ];
    for (settings, grace) in cases {
        let mut rig = Rig::new(settings);
        let mut worker = rig.join("w", 1, 0);
        assert_eq!(worker.read().grace, Some(secs(grace)), "{settings}");
        rig.set("lease_timeout=1s");
        assert_eq!(worker.read().grace, Some(secs(1)), "{settings}");
        rig.set("lease_timeout=1m");
        assert_eq!(worker.read().grace, Some(secs(1)), "{settings}");
    }
}

#[test]
fn expired_key_waits_for_the_grace_after_the_last_heartbeat() {
    let mut rig = Rig::new("lease_timeout=2s");
    let mut first = rig.join("first", 1, 0);
    rig.push("a:1");
    first.take_one();
    let mut second = rig.join("second", 1, 0);
    // The lease is slow to arrive, so this heartbeat does not renew it. The worker still counts from it.
    rig.pass(ms(1500));
    rig.report(&first, Settlement::default());
    rig.pass(ms(1990));
    assert!(second.take().is_empty());
    rig.pass(ms(50));
    assert_eq!(show(&second.take()), "a: 1");
}

#[test]
fn stream_that_closes_with_a_lease_is_no_goodbye_even_while_draining() {
    let mut rig = Rig::new("");
    let first = rig.join("first", 1, 0);
    rig.push("a:1");
    let mut second = rig.join("second", 1, 0);
    rig.drain(&first, Settlement::default());
    // A proxy that resets the stream looks like this, and the handler may still be running.
    rig.request(Request::Leave(first.session, StreamEnd::Closed));
    rig.pass(ms(4990));
    assert!(second.take().is_empty());
    rig.pass(ms(50));
    assert_eq!(show(&second.take()), "a: 1");
}
