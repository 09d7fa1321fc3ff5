//! What happens between accepting an ack or nack and applying its record, and across restarts.

use keylane_core::balancer::KeyStatus;
use keylane_core::ledger::{Code, EventId, Ledger, Time};
use keylane_core::shard::{Command, KeyCommand, Options, Shard};

use super::rig::*;

#[test]
fn nothing_is_confirmed_or_delivered_before_it_is_durable() {
    let mut rig = Rig::new("");
    rig.disk_stalled = true;
    let mut push = rig.begin_push(&[event("a:1")], None);
    assert!(push.try_recv().is_err() && rig.pull().is_empty());
    rig.restart();
    assert_eq!(rig.pending(), 0);
}

#[test]
fn key_gets_no_new_lease_until_its_ack_or_nack_is_applied() {
    for nack in [false, true] {
        let mut rig = Rig::new("lease_timeout=1s");
        rig.push("a:1 a:2 a:3");
        let lease = rig.pull_as("", 1, 2).remove(0);
        rig.disk_stalled = true;
        let mut answer =
            rig.begin_settle(if nack { lease.nack(1, Some(ms(0))) } else { lease.ack(1) });
        // An ack that was accepted in time counts, however late it is applied.
        rig.pass(secs(5));
        assert!(answer.try_recv().is_err() && rig.pull().is_empty());
        rig.disk_stalled = false;
        rig.run();
        assert_eq!(answer.try_recv().unwrap(), Ok(Vec::new()));
        assert_eq!(show(&rig.pull()), "a: 2 3");
    }
}

#[test]
fn repeated_ack_changes_nothing_and_waits_for_the_first() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2");
    let lease = rig.pull_one();
    rig.disk_stalled = true;
    rig.begin_settle(lease.ack_with(1, Some("first")));
    assert!(rig.begin_settle(lease.ack_with(1, Some("second"))).try_recv().is_err());
    rig.disk_stalled = false;
    rig.settle(lease.release(ms(0)));
    assert_eq!(rig.pull_one().state, "first");
}

#[test]
fn id_that_was_not_sent_under_the_lease_fails_the_whole_call() {
    let mut rig = Rig::new("");
    let ids = rig.push("a:1 b:1 a:2 a:3");
    let [a, b] = rig.pull_as("", 2, 2).try_into().unwrap();
    for stranger in [ids[1], ids[3], EventId(0), EventId(u64::MAX)] {
        let forged = Lease { ids: vec![stranger], ..a.clone() };
        for mut settlement in [forged.ack(1), forged.nack(0, None)] {
            settlement.acks.extend(b.ack(1).acks);
            assert_eq!(
                rig.begin_settle(settlement).try_recv().unwrap().unwrap_err().code,
                Code::Invalid
            );
        }
    }
    assert_eq!(rig.pending(), 4);
}

/// A worker that has been fast enough to be sent runs of several events.
fn quick_worker(rig: &mut Rig) -> Stream {
    let mut worker = rig.join("w", 1, 100);
    rig.push("warm-up:1");
    let lease = worker.take_one();
    rig.report(&worker, lease.ack(1));
    worker
}

#[test]
fn extension_names_the_event_that_it_follows_and_falls_with_it() {
    let mut rig = Rig::new("");
    let mut worker = quick_worker(&mut rig);
    rig.push("a:1");
    rig.push("a:2 a:3");
    let [lease, more] = worker.take().try_into().unwrap();
    assert_eq!(
        (more.token, more.follows, more.payloads.join(" ")),
        (lease.token, Some(lease.ids[0]), "2 3".into())
    );
    rig.report(&worker, lease.nack(0, Some(secs(1))));
    assert!(rig.is_stale(more.ack(2)));
    assert_eq!(rig.pending(), 3);
}

#[test]
fn extension_that_is_still_being_read_does_not_cut_a_handover_short() {
    let mut rig =
        Rig::with(Options { cache_bytes: 0, ..Options::default() }, "handover=after-lease");
    let mut worker = quick_worker(&mut rig);
    rig.push("a:1");
    worker.take_one();
    rig.reads_stalled = true;
    rig.push("a:2");
    rig.kill(&worker);
    assert!(rig.read_one(0));
    rig.reads_stalled = false;
    assert_eq!((rig.pull().len(), rig.status("a")), (0, KeyStatus::Handover));
}

#[test]
fn unary_lease_never_gains_events() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    let lease = rig.pull_as("w", 1, 100).remove(0);
    let later = rig.push("a:2");
    assert!(rig.begin_settle(Lease { ids: later, ..lease }.ack(1)).try_recv().unwrap().is_err());
}

#[test]
fn max_events_per_lease_bounds_what_is_sent_and_not_durably_acked() {
    for most in [1, 3] {
        let mut rig = Rig::new(&format!("max_events_per_lease={most}"));
        let mut worker = quick_worker(&mut rig);
        rig.push_many("a", 10);
        let lease = worker.take_one();
        assert_eq!(lease.ids.len(), most);
        rig.disk_stalled = true;
        rig.report(&worker, lease.ack(1));
        assert_eq!(show(&worker.take()), "");
        rig.disk_stalled = false;
        rig.run();
        assert_eq!(show(&worker.take()), format!("a: {most}"));
    }
}

#[test]
fn lease_clock_starts_when_its_bodies_have_been_read() {
    let mut rig = Rig::with(Options { cache_bytes: 0, ..Options::default() }, "lease_timeout=1s");
    rig.push("a:1");
    rig.reads_stalled = true;
    let mut worker = rig.join("w", 1, 1);
    rig.pass(secs(5));
    rig.reads_stalled = false;
    rig.run();
    let lease = worker.take_one();
    rig.pass(ms(900));
    rig.settle(lease.ack(1));
    assert_eq!(lease.attempt, 1);
}

#[test]
fn slow_read_for_one_key_does_not_hold_up_another() {
    let mut rig = Rig::new("");
    rig.push("old:1");
    rig.restart();
    rig.push("new:1");
    rig.reads_stalled = true;
    assert_eq!(show(&rig.join("w", 2, 2).take()), "new: 1");
}

#[test]
fn damaged_body_holds_its_key_and_uses_no_attempt() {
    let mut rig = Rig::new("");
    rig.damaged = vec![rig.push("a:1 a:2 a:3 b:1")[1]];
    rig.restart();
    let sound = rig.pull();
    assert_eq!(show(&sound), "a: 1 | b: 1");
    rig.settle(sound[0].ack(1));
    assert_eq!((show(&rig.pull()).as_str(), rig.status("a")), ("", KeyStatus::Held));
    rig.on_key("a", KeyCommand::Skip);
    let rest = rig.pull_one();
    assert_eq!((rest.payloads, rest.attempt), (vec!["3".to_owned()], 1));
}

#[test]
fn tokens_and_ids_rise_across_restarts_and_across_deleting_the_queue() {
    let mut rig = Rig::new("");
    let mut seen = Vec::new();
    for round in 0..4 {
        let id = rig.push("a:1")[0];
        seen.push((id, rig.pull_one().token));
        if round % 2 == 0 {
            rig.restart();
            rig.pass(secs(31));
        } else {
            rig.command(Command::Delete).unwrap();
        }
    }
    assert!(seen.is_sorted_by(|old, new| old.0 < new.0 && old.1 < new.1), "{seen:?}");
}

#[test]
fn leader_without_proof_of_leadership_grants_nothing_and_confirms_no_renewal() {
    let mut rig = Rig::new("");
    rig.push("a:1 b:1");
    let lease = rig.pull_one();
    rig.shard.set_leader_lease(rig.now);
    let mut worker = rig.join("w", 1, 1);
    rig.disk_stalled = true;
    assert!(worker.take().is_empty() && rig.begin_settle(lease.renew()).try_recv().is_err());
    rig.shard.set_leader_lease(Time::MAX);
    rig.run();
    assert_eq!(show(&worker.take()), "b: 1");
}

#[test]
fn batch_that_does_not_follow_the_last_is_passed_over() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    rig.push("a:2");
    rig.push("a:3");
    let mut follower = Shard::new(Options::default(), Ledger::new(0));
    let missing = rig.log.len() - 2;
    for (_, batch) in rig.log.iter().enumerate().filter(|(at, _)| *at != missing) {
        follower.committed(rig.now, batch).unwrap();
    }
    assert_eq!(follower.ledger().queues().next().unwrap().lanes().totals().events, 1);
}

#[test]
fn checkpoint_is_of_the_moment_that_it_was_taken() {
    let mut rig = Rig::new("");
    let before = rig.push("a:1 b:1");
    let frozen = rig.shard.freeze();
    let lease = rig.pull_one();
    rig.settle(lease.ack(1));
    rig.push("b:2 c:1");
    let mut live = Vec::new();
    frozen.write(&mut std::io::sink(), &mut |id, _| live.push(EventId(id))).unwrap();
    assert_eq!(live, before);
}

#[test]
fn key_is_held_for_a_damaged_body_only_while_that_event_is_first() {
    for purged in [true, false] {
        let options = Options { cache_bytes: 0, ..Options::default() };
        let mut rig = Rig::with(options, "hold_retry=off");
        rig.damaged = rig.push("a:1");
        assert_eq!((show(&rig.pull()).as_str(), rig.status("a")), ("", KeyStatus::Held));
        rig.at_once(|rig| {
            rig.begin_command(if purged {
                Command::Purge
            } else {
                Command::Key("a".into(), KeyCommand::Skip)
            });
            rig.begin_push(&[event("a:2")], None);
        });
        rig.pass(secs(2));
        assert_eq!(show(&rig.pull()), "a: 2");
    }
}
