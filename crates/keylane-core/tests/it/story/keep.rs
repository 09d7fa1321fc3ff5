//! `keep = latest` and `debounce`.

use keylane_core::balancer::KeyStatus;

use super::handover::hello;
use super::rig::*;

#[test]
fn event_supersedes_its_keys_earlier_events_of_the_same_type() {
    let mut rig = Rig::new("keep=latest keep.payment=all");
    rig.push("a:1:edit a:2:payment a:3:edit a:4:payment b:1:edit a:5:move :1 :2");
    rig.restart();
    rig.push("a:6:edit");
    assert_eq!((rig.pending(), rig.counters().superseded), (7, 1));
    assert_eq!(
        [rig.take_all(), rig.take_all(), rig.take_all()],
        ["a: 2 4 | b: 1 | : 1 | : 2", "a: 5", "a: 6"]
    );
}

#[test]
fn event_in_a_handler_stays_and_the_newest_is_delivered_afterwards() {
    let mut rig = Rig::new("keep=latest");
    rig.push("a:1");
    let mut worker = rig.join("w", 1, 10);
    let lease = worker.take_one();
    rig.push("a:2");
    rig.push("a:3");
    assert_eq!((rig.pending(), worker.take().len()), (2, 0));
    rig.report(&worker, lease.ack_with(1, Some("counted")));
    let next = worker.take_one();
    assert_eq!((&next.payloads[0][..], &next.state[..]), ("3", &b"counted"[..]));
}

#[test]
fn event_that_a_former_worker_may_hold_stays_through_a_takeover() {
    let mut rig = Rig::new("keep=latest");
    rig.push("a:1");
    rig.join_with(hello(1, 1, vec![])).take_one();
    rig.restart();
    rig.push("a:2");
    rig.pass(secs(4));
    assert_eq!(rig.pending(), 2);
    rig.pass(secs(2));
    assert_eq!((rig.pending(), rig.take_all()), (1, "a: 2".into()));
}

#[test]
fn failed_event_is_superseded_with_its_failures() {
    let mut rig = Rig::new("keep=latest");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.settle(lease.give_up());
    rig.push("a:2");
    let next = rig.pull_one();
    assert_eq!((&next.payloads[0][..], next.attempt), ("2", 1));
}

#[test]
fn key_is_delivered_although_a_newer_event_is_always_on_its_way() {
    let mut rig = Rig::new("keep=latest");
    rig.disk_stalled = true;
    for payload in 1..=3 {
        rig.begin_push(&[event(&format!("a:{payload}"))], None);
    }
    rig.commit_one();
    rig.commit_one();
    let answer = rig.begin_pull(pull(""));
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(show(&leases(answer)), "a: 2");
}

#[test]
fn very_long_burst_leaves_one_event() {
    let mut rig = Rig::new("keep=latest");
    rig.checked = false;
    rig.push_many("a", 35_000);
    assert_eq!((rig.pending(), rig.take_all()), (1, "a: 34999".into()));
}

#[test]
fn interleaved_keys_are_each_cleared_by_one_record() {
    let mut rig = Rig::new("keep=latest");
    rig.push(&(0..2000).map(|n| format!("k{}:{n} ", n % 2)).collect::<String>());
    let logged: usize = rig.log.iter().map(|batch| batch.records.len()).sum();
    assert!(logged < 40_000, "{logged} bytes");
    assert_eq!(rig.take_all(), "k0: 1998 | k1: 1999");
}

#[test]
fn events_are_superseded_at_the_back_of_a_long_lane() {
    for (before, burst) in [(3, 3), (30, 25), (100, 40), (47, 2)] {
        let mut rig = Rig::new("keep.edit=latest");
        rig.push_many("a", before);
        rig.push(&format!("{}a:middle a:last:edit a:after", "a:old:edit ".repeat(burst)));
        rig.push("a:pushed");
        assert!(rig.take_all().ends_with(&format!(" {} middle", before - 1)));
        assert_eq!(rig.take_all(), "a: last after pushed");
    }
}

#[test]
fn debounce_holds_a_key_until_it_is_quiet() {
    let mut rig = Rig::new("debounce=1s");
    rig.push("a:1 b:1 :keyless");
    assert_eq!(rig.take_all(), ": keyless");
    rig.pass(ms(900));
    rig.push("a:2");
    rig.restart();
    rig.pass(ms(900));
    assert_eq!((rig.take_all(), rig.status("a")), ("b: 1".into(), KeyStatus::Debounced));
    rig.pass(ms(101));
    assert_eq!(rig.take_all(), "a: 1 2");
}

#[test]
fn key_that_never_goes_quiet_is_delivered_every_debounce_max() {
    for settings in ["debounce=1s debounce_max=5s keep=latest", "debounce=500ms keep=all"] {
        let (mut rig, mut delivered_at) = (Rig::new(settings), Vec::new());
        for tenth in 0..160 {
            rig.push(&format!("a:{tenth}"));
            let delivered = rig.take_all();
            assert!(delivered.is_empty() || delivered.ends_with(&format!(" {tenth}")));
            delivered_at.extend((!delivered.is_empty()).then_some(tenth));
            rig.pass(ms(100));
        }
        assert_eq!(delivered_at, [50, 101, 152], "{settings}");
    }
}
