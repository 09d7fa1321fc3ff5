//! One situation, and the five outcomes of `on_overflow`.

use keylane_core::balancer::{Hello, KeyStatus};
use keylane_core::ledger::{Code, NotStored};
use keylane_core::shard::Command;

use super::rig::*;

#[derive(Debug, PartialEq)]
struct Outcome {
    /// What the other worker gets at once, and after `overflow_after`.
    at_once: String,
    later: String,
    evicted: bool,
    flood_banned: bool,
}

/// "stuck" owns the keys "flood" and "quiet", and its inbox is full with an event of "flood" that it keeps
/// renewing. Then "quiet" and a new key become ready.
fn overflow(policy: &str) -> (Rig, Stream, Stream, Outcome) {
    let mut rig = Rig::new(&format!("on_overflow={policy} overflow_after=2s ban_duration=1m"));
    let mut stuck = rig.join("stuck", 1, 1);
    rig.push_many("flood", 10);
    let mut other = rig.join("other", 10, 10);
    rig.command(Command::Move { key: "quiet".into(), worker: "stuck".into() }).unwrap();
    rig.push("quiet:1 new:1");
    let at_once = show(&other.take());
    rig.pass(secs(3));
    let (later, evicted) = (
        show(&other.take()),
        stuck.read().error.as_ref().is_some_and(|it| it.code == Code::Evicted),
    );
    let exceptions = rig.try_push(&[event("flood:more")], None).unwrap().not_stored;
    let flood_banned = matches!(exceptions[..], [(0, NotStored::KeyBanned(_))]);
    (rig, stuck, other, Outcome { at_once, later, evicted, flood_banned })
}

fn outcome(at_once: &str, later: &str, evicted: bool, flood_banned: bool) -> Outcome {
    Outcome { at_once: at_once.into(), later: later.into(), evicted, flood_banned }
}

#[test]
fn move_gives_the_key_to_another_worker() {
    let (mut rig, .., seen) = overflow("move");
    assert_eq!(seen, outcome("quiet: 1 | new: 1", "", false, false));
    assert_eq!(rig.owner("quiet").unwrap(), "other");
}

#[test]
fn defer_makes_only_that_key_wait_for_its_worker() {
    let (mut rig, mut stuck, _, seen) = overflow("defer");
    assert_eq!(seen, outcome("new: 1", "", false, false));
    let lease = stuck.take_one();
    rig.report(&stuck, lease.ack(1));
    assert_eq!(show(&stuck.take()), "quiet: 1");
}

#[test]
fn stop_delivers_nothing_until_that_inbox_has_room() {
    let (mut rig, mut stuck, mut other, seen) = overflow("stop");
    assert_eq!(seen, outcome("", "", false, false));
    let lease = stuck.take_one();
    rig.report(&stuck, lease.ack(1));
    assert_eq!((show(&stuck.take()), show(&other.take())), ("quiet: 1".into(), "new: 1".into()));
}

#[test]
fn evict_disconnects_a_worker_that_stays_full_without_progress() {
    let (mut rig, _, mut other, seen) = overflow("evict");
    assert_eq!(seen, outcome("quiet: 1 | new: 1", "", true, false));
    rig.pass(secs(5));
    assert_eq!(show(&other.take()), "flood: 0");
}

#[test]
fn evict_spares_a_full_worker_that_makes_progress() {
    let mut rig = Rig::new("on_overflow=evict overflow_after=2s");
    let mut worker = rig.join("w", 1, 1);
    rig.push_many("a", 10);
    for _ in 0..10 {
        rig.pass(secs(1));
        let lease = worker.take_one();
        rig.report(&worker, lease.ack(1));
    }
    assert_eq!((rig.pending(), worker.read().error.clone()), (0, None));
}

#[test]
fn ban_refuses_the_flooding_key_for_a_while_and_keeps_what_it_accepted() {
    let (mut rig, stuck, other, seen) = overflow("ban");
    assert_eq!(seen, outcome("quiet: 1 | new: 1", "", false, true));
    rig.kill(&stuck);
    rig.kill(&other);
    rig.restart();
    assert_eq!(rig.try_push(&[event("flood:more")], None).unwrap().not_stored.len(), 1);
    rig.pass(secs(60));
    rig.push("flood:welcome");
    assert_eq!(rig.pending(), 13);
}

#[test]
fn keys_that_wait_for_a_worker_move_when_it_dies_or_the_policy_changes() {
    for policy in ["defer", "stop"] {
        let (mut rig, stuck, mut other, _) = overflow(policy);
        rig.kill(&stuck);
        assert!(show(&other.take()).contains("quiet: 1"));
        let (mut rig, _stuck, mut other, _) = overflow(policy);
        rig.set("on_overflow=move");
        assert!(show(&other.take()).contains("quiet: 1"));
    }
}

#[test]
fn deferred_key_that_is_no_longer_urgent_leaves_a_worker_that_takes_only_urgent_ones() {
    let mut rig = Rig::new("on_overflow=defer priority.alarm=9");
    let hello = Hello {
        name: "urgent".into(),
        concurrency: 1,
        max_inbox: 1,
        min_priority: 9,
        ..Hello::default()
    };
    let mut urgent = rig.join_with(hello);
    rig.push("a:1:alarm");
    let first = urgent.take_one();
    rig.report(&urgent, first.ack(1));
    rig.push("b:1:alarm a:2:alarm");
    assert_eq!(rig.status("a"), KeyStatus::Deferred);
    assert_eq!(show(&rig.pull()), "");
    rig.at_once(|rig| {
        rig.begin_command(Command::Purge);
        rig.begin_push(&[event("a:3")], None);
    });
    assert_eq!(show(&rig.pull()), "a: 3");
}
