//! Timers: firing, replacing and cancelling them.

use std::time::Duration;

use keylane_core::disk_room::DiskRoom;
use keylane_core::ledger::{Code, Due, EventId, NewTimer, NotStored};
use keylane_core::shard::{Command, KeyCommand, NewEvent, Options, PullRequest};

use super::rig::*;

fn timer<'a>(text: &'a str, name: &'a str, after: Duration) -> NewEvent<'a> {
    NewEvent { timer: Some(NewTimer { name, due: Due::After(after) }), ..event(text) }
}

fn set(rig: &mut Rig, text: &str, name: &str, after: Duration) -> EventId {
    let receipt = rig.try_push(&[timer(text, name, after)], None).unwrap();
    assert_eq!(receipt.not_stored, []);
    receipt.first_id
}

fn cancellation(key: &str, name: &str) -> Command {
    Command::CancelTimer { key: key.into(), name: name.into() }
}

fn cancel(rig: &mut Rig, key: &str, name: &str) -> bool {
    rig.command(cancellation(key, name)).unwrap() == 1
}

#[test]
fn timer_blocks_nothing_and_joins_the_tail_with_a_new_id_after_a_restart() {
    let mut rig = Rig::new("priority.alarm=9");
    let id = set(&mut rig, "a:late", "", secs(60));
    set(&mut rig, ":keyless", "", secs(60));
    let at = NewTimer { name: "", due: Due::At(rig.now + secs(60)) };
    rig.try_push(&[event("a:1"), NewEvent { timer: Some(at), ..event("b:urgent:alarm") }], None)
        .unwrap();
    assert_eq!(
        (rig.pending(), rig.queue().timers().count(), rig.take_all()),
        (1, 3, "a: 1".into())
    );
    rig.restart();
    let later = rig.push("a:2")[0];
    rig.pass(ms(59_999));
    assert_eq!(rig.pending(), 1);
    rig.pass(ms(1));
    rig.restart();
    let leases = rig.pull();
    assert_eq!(show(&leases), "b: urgent | a: 2 late | : keyless");
    assert!(id < later && later < leases[1].ids[1]);
}

#[test]
fn waiting_timers_need_no_wake_up_before_they_are_due() {
    let mut rig = Rig::new("");
    set(&mut rig, "a:1", "t", secs(3600));
    rig.pass(secs(60));
    assert_eq!(rig.shard.next_wake(), Some(rig.now + secs(3540)));
}

#[test]
fn named_timer_is_replaced_until_its_event_is_sent() {
    let mut rig = Rig::new("");
    set(&mut rig, "a:first", "t", secs(1));
    set(&mut rig, "a:other", "u", secs(9));
    set(&mut rig, "b:same-name", "t", secs(9));
    set(&mut rig, "a:second", "t", secs(2));
    rig.pass(secs(2));
    rig.restart();
    assert_eq!(rig.pending(), 1);
    set(&mut rig, "a:third", "t", secs(1));
    assert_eq!(rig.take_all(), "");
    rig.pass(secs(1));
    let lease = rig.pull_one();
    set(&mut rig, "a:fourth", "t", secs(1));
    rig.settle(lease.nack(0, Some(ms(0))));
    rig.pass(secs(9));
    assert_eq!(
        [rig.take_all(), rig.take_all(), rig.take_all()],
        ["a: third | b: same-name", "a: fourth", "a: other"]
    );
}

#[test]
fn timer_that_is_cancelled_as_it_fires_is_either_delivered_or_cancelled() {
    let mut outcomes = Vec::new();
    // The cancel arrives after each of the steps from the read of the body to the send.
    for steps in 0..5 {
        let mut rig = Rig::new("");
        set(&mut rig, "a:1", "t", secs(1));
        rig.restart();
        let mut worker = rig.join("w", 1, 10);
        (rig.disk_stalled, rig.reads_stalled) = (true, true);
        rig.pass(secs(1));
        for _ in 0..steps {
            _ = rig.read_one(0) || rig.commit_one();
            rig.run();
        }
        let mut answer = rig.begin_command(cancellation("a", "t"));
        (rig.disk_stalled, rig.reads_stalled) = (false, false);
        rig.run();
        let cancelled = answer.try_recv().unwrap() == Ok(1);
        assert_eq!(worker.take().len(), usize::from(!cancelled), "after {steps} steps");
        assert_eq!(rig.queue().stored_events(), u64::from(!cancelled));
        outcomes.push(cancelled);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[test]
fn cancel_that_is_logged_before_the_send_takes_the_grant_back() {
    let mut rig = Rig::new("");
    set(&mut rig, "a:timer", "t", ms(0));
    rig.push("a:next");
    rig.disk_stalled = true;
    let mut answer = rig.begin_command(cancellation("a", "t"));
    let mut worker = rig.join("w", 1, 10);
    rig.disk_stalled = false;
    rig.run();
    assert_eq!((answer.try_recv().unwrap(), show(&worker.take())), (Ok(1), "a: next".into()));
}

#[test]
fn event_that_was_sent_cannot_be_cancelled_even_after_a_restart() {
    let mut rig = Rig::new("handover=on-disconnect");
    set(&mut rig, "a:1", "t", ms(0));
    assert_eq!(rig.join("w", 1, 10).take().len(), 1);
    rig.restart();
    assert!(!cancel(&mut rig, "a", "t") && !cancel(&mut rig, "b", "t"));
    assert_eq!(rig.take_all(), "a: 1");
}

#[test]
fn ack_cancels_a_timer_that_came_due_behind_it() {
    let mut rig = Rig::new("");
    rig.push("a:ordered a:paid");
    set(&mut rig, "a:remind", "remind", ms(0));
    rig.push("a:shipped");
    set(&mut rig, "a:survey", "survey", secs(5));
    let lease = rig.pull_one();
    assert_eq!(lease.payloads, ["ordered", "paid"]);
    rig.settle(lease.ack(1));
    // An ack that finishes nothing new cancels nothing.
    for (count, name) in [(1, "survey"), (2, "remind")] {
        let mut ack = lease.ack(count);
        ack.acks[0].cancel_timers = vec![name.into()];
        rig.settle(ack);
    }
    rig.restart();
    rig.pass(secs(5));
    assert_eq!([rig.take_all(), rig.take_all()], ["a: shipped", "a: survey"]);
}

#[test]
fn flood_of_due_timers_does_not_get_ahead_of_other_keys() {
    let mut rig = Rig::new("");
    rig.checked = false;
    let texts: Vec<_> = (0..20_000).map(|n| format!("k{n}:x")).collect();
    rig.try_push(&texts.iter().map(|it| timer(it, "", secs(1))).collect::<Vec<_>>(), None).unwrap();
    let answer = rig.begin_pull(PullRequest { wait: secs(9), ..pull("") });
    rig.pass(secs(1));
    let _held = leases(answer);
    rig.push("other:1");
    assert!(rig.pull_as("", 200, 1).iter().any(|lease| lease.key == "other"));
    let mut delivered = 0;
    while rig.queue().timers().count() > 0 {
        delivered += rig.pull().len();
    }
    assert!(delivered > 19_000);
}

#[test]
fn timers_count_toward_the_queues_limits_and_obey_a_ban() {
    let mut rig = Rig::new("max_pending=2");
    rig.on_key("banned", KeyCommand::Ban(None));
    let receipt = rig.try_push(&[timer("banned:1", "", secs(1))], None).unwrap();
    assert_eq!(receipt.not_stored, [(0, NotStored::KeyBanned(None))]);
    set(&mut rig, "a:1", "", secs(1));
    set(&mut rig, "a:2", "", secs(1));
    assert_eq!(rig.try_push(&[event("b:1")], None).unwrap_err().code, Code::QueueFull);
    rig.pass(secs(1));
    assert_eq!(rig.take_all(), "a: 1 2");
}

#[test]
fn tenant_cannot_fill_the_queue_with_timers() {
    for keys in [["a", "a"], ["{a}1", "{a}2"], ["a", "{a}1"]] {
        let mut rig = Rig::new("max_pending_per_tenant=40");
        let refused = |rig: &mut Rig, key: &str, name: &str| {
            rig.try_push(&[timer(&format!("{key}:x"), name, secs(9))], None).unwrap().not_stored
        };
        for number in 0..40 {
            set(&mut rig, &format!("{}:x", keys[number % 2]), &format!("t{number}"), secs(9));
        }
        rig.restart();
        assert_eq!(refused(&mut rig, keys[1], ""), [(0, NotStored::TenantFull)]);
        assert_eq!(refused(&mut rig, keys[0], "t0"), [], "it replaces one");
        assert_eq!(refused(&mut rig, "{b}1", ""), []);
        assert_eq!(rig.try_push(&[event("a:now")], None).unwrap().not_stored, []);

        keys.iter().for_each(|key| _ = rig.on_key(key, KeyCommand::Purge));
        (0..40).for_each(|_| assert_eq!(refused(&mut rig, keys[0], ""), []));
        assert_eq!(refused(&mut rig, keys[0], ""), [(0, NotStored::TenantFull)]);
    }
}

#[test]
fn purges_remove_timers() {
    let mut rig = Rig::new("");
    for text in ["a:1", "a:2", "b:1"] {
        set(&mut rig, text, "", secs(1));
    }
    rig.on_key("a", KeyCommand::Purge);
    assert_eq!(rig.queue().timers().count(), 1);
    rig.command(Command::Purge).unwrap();
    set(&mut rig, "c:1", "", secs(1));
    rig.restart();
    rig.pass(secs(1));
    assert_eq!(rig.take_all(), "c: 1");
}

#[test]
fn damaged_timer_becomes_a_dead_letter_and_the_others_fire() {
    let mut rig = Rig::new("");
    let id = set(&mut rig, "a:1", "", secs(1));
    set(&mut rig, "a:2", "", secs(1));
    rig.damaged.push(id);
    rig.pass(secs(1));
    assert_eq!((rig.take_all(), rig.dead()), ("a: 2".into(), vec!["1".into()]));
}

#[test]
fn timers_wait_while_the_disk_is_full() {
    let mut rig = Rig::new("");
    set(&mut rig, "a:1", "", secs(1));
    rig.shard.set_disk_room(DiskRoom::NONE);
    rig.pass(secs(5));
    assert_eq!(rig.pending(), 0);
    rig.shard.set_disk_room(DiskRoom::UNLIMITED);
    rig.pass(secs(1));
    assert_eq!(rig.take_all(), "a: 1");
}

#[test]
fn timers_use_the_room_for_draining_only_while_workers_have_nothing_else_to_do() {
    let mut rig = Rig::new("");
    set(&mut rig, "a:1", "", secs(1));
    rig.push("b:1");
    rig.shard.set_disk_room(DiskRoom { for_pushes: 0, for_draining: 1000 });
    rig.pass(secs(5));
    assert_eq!(rig.take_all(), "b: 1");
    rig.pass(secs(1));
    assert_eq!(rig.take_all(), "a: 1");
}

#[test]
fn timers_that_fill_the_memory_fire_beside_a_paused_tenant() {
    let mut rig = Rig::with(Options { memory_budget: 20_000, ..Options::default() }, "");
    rig.pause_tenant("paused", true);
    rig.push("paused:1");
    while rig.try_push(&[timer("a:1", "", secs(1))], None).is_ok() {}
    rig.shard.set_memory(10_000, 0);
    rig.pass(secs(1));
    assert_eq!(rig.queue().timers().count(), 0);
}

#[test]
fn named_timer_does_not_overtake_by_priority() {
    let mut rig = Rig::new("order=priority priority.remind=5");
    rig.push("a:paid");
    set(&mut rig, "a:late:remind", "t", ms(0));
    assert_eq!(rig.take_all(), "a: paid");
}

#[test]
fn event_ttl_of_a_late_timer_starts_when_it_fires() {
    let mut rig = Rig::new("event_ttl=1s");
    set(&mut rig, "a:1", "", secs(1));
    rig.now = rig.now + secs(60);
    rig.restart();
    assert_eq!(rig.take_all(), "a: 1");
}

#[test]
fn old_member_keeps_timers_and_tenants_out_of_the_log() {
    let mut rig = Rig::at_version(1, Options::default(), "");
    let refusals = [
        rig.try_push(&[timer("a:1", "", secs(1))], None).unwrap_err(),
        rig.command(cancellation("a", "t")).unwrap_err(),
        rig.command(Command::Tenant("a".into(), Vec::new())).unwrap_err(),
        rig.command(Command::Configure(parse("keep=latest"))).unwrap_err(),
    ];
    assert!(
        refusals.iter().all(|it| it.message.ends_with("upgrade or start old:7420")),
        "{refusals:?}"
    );
    rig.restart();
    assert_eq!(rig.queue().settings().max_pending_per_tenant, None);
}
