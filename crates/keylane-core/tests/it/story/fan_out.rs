//! Queues that pass their events on to other queues.

use keylane_core::ledger::{Code, Due, NewTimer, Schedule};
use keylane_core::shard::{Command, KeyCommand, NewEvent, Options};

use super::rig::*;

fn take_each<const N: usize>(rig: &mut Rig, queues: [&'static str; N]) -> [String; N] {
    let taken = queues.map(|queue| rig.carry().on(queue).take_all());
    rig.on(QUEUE);
    taken
}

#[test]
fn each_event_reaches_the_targets_of_its_type_through_a_restart() {
    let mut rig = Rig::new("fan_out=a,b fan_out.refund=b,c");
    rig.push("k:1 k:2:refund k:3");
    rig.restart();
    assert_eq!(take_each(&mut rig, ["a", "b", "c"]), ["k: 1 3", "k: 1 2 3", "k: 2"]);
    assert_eq!(rig.queue().stored_events(), 0);
}

#[test]
fn without_a_default_the_other_types_stay_for_workers() {
    let mut rig = Rig::new("fan_out.refund=a");
    rig.push("k:1 k:2:refund");
    assert_eq!(take_each(&mut rig, [QUEUE, "a"]), ["k: 1", "k: 2"]);
}

#[test]
fn paused_or_full_target_delays_no_other() {
    let mut rig = Rig::new("fan_out=free,full,paused");
    rig.create("full", "max_pending=1");
    rig.create("paused", "");
    rig.on("paused").command(Command::Pause(true)).unwrap();
    rig.on(QUEUE).push("k:1 k:2 k:3");
    assert_eq!(take_each(&mut rig, ["free", "paused", "full"]), ["k: 1 2 3", "", "k: 1"]);
    rig.on("paused").command(Command::Pause(false)).unwrap();
    rig.on("full").set("max_pending=default");
    rig.carry_for(secs(1));
    assert_eq!(take_each(&mut rig, ["free", "paused", "full"]), ["", "k: 1 2 3", "k: 2 3"]);
}

#[test]
fn outbox_counts_toward_the_limits_and_a_pause_holds_it() {
    let mut rig = Rig::new("fan_out=a,b max_pending=4");
    rig.command(Command::Pause(true)).unwrap();
    rig.push("k:1 k:2");
    let refusal = rig.carry().try_push(&[event("k:3")], None).unwrap_err();
    assert!(refusal.code == Code::QueueFull && refusal.message.contains("outbox"), "{refusal}");
    rig.command(Command::Pause(false)).unwrap();
    assert_eq!(take_each(&mut rig, ["a", "b"]), ["k: 1 2", "k: 1 2"]);
}

#[test]
fn duplicates_are_dropped_at_the_source_only() {
    let mut rig = Rig::new("fan_out=a dedup_window=1s");
    let once = [NewEvent { dedup_id: "7", ..event("k:1") }];
    for wait in [0, 0, 2] {
        rig.pass(secs(wait));
        rig.try_push(&once, None).unwrap();
    }
    assert_eq!(take_each(&mut rig, ["a"]), ["k: 1 1"]);
}

#[test]
fn timers_schedules_delays_and_redrives_are_fanned_out_when_due() {
    let mut rig = Rig::new("fan_out=a fan_out.refund=b");
    let timer = Some(NewTimer { name: "t", due: Due::After(secs(5)) });
    let events = [
        NewEvent { timer, ..event("timer:1:refund") },
        NewEvent { delay: secs(5), ..event("delay:1") },
        NewEvent { dead_reason: Some("bad"), ..event("dead:1:refund") },
    ];
    rig.try_push(&events, None).unwrap();
    let (name, cron, zone) = ("s".into(), "*/7 * * * * *".into(), "UTC".into());
    let schedule =
        Schedule { name, cron, zone, key: "tick".into(), kind: "".into(), payload: "1".into() };
    rig.command(Command::CreateSchedule(Box::new(schedule))).unwrap();
    rig.redrive(rig.queue().dead().iter().map(|(id, _)| id).collect());
    assert_eq!(take_each(&mut rig, ["a", "b"]), ["", "dead: 1"]);
    rig.carry_for(secs(8));
    assert_eq!(take_each(&mut rig, ["a", "b"]), ["delay: 1 | tick: 1", "timer: 1"]);
}

#[test]
fn redrive_goes_only_to_the_targets_that_refused_the_event() {
    let mut rig =
        Rig::with(Options { create_on_push: false, ..Options::default() }, "fan_out=a,b,c");
    rig.create("a", "");
    rig.create("b", "");
    rig.on("b").on_key("k", KeyCommand::Ban(None));
    let ids = rig.on(QUEUE).push("k:1");
    rig.carry().restart();
    assert_eq!(rig.dead(), ["1"]);
    rig.create("c", "");
    rig.on("b").on_key("k", KeyCommand::Unban);
    rig.on(QUEUE).redrive(ids);
    assert_eq!(take_each(&mut rig, ["a", "b", "c"]), ["k: 1"; 3]);
}

#[test]
fn fan_out_strands_no_event_and_sends_workers_away() {
    let mut rig = Rig::new("");
    rig.push("k:1");
    let refusal = rig.command(Command::Configure(parse("fan_out=a"))).unwrap_err();
    assert!(refusal.message.contains("has unfinished events"), "{refusal}");
    rig.take_all();
    let mut connected = rig.join("w", 1, 0);
    rig.set("fan_out=a");
    for stream in [&mut connected, &mut rig.join("w", 1, 0)] {
        assert!(stream.read().error.as_ref().unwrap().message.contains("has no workers"));
    }
    assert!(rig.begin_pull(pull("")).try_recv().unwrap().is_err());
}

#[test]
fn list_of_targets_is_checked_and_shown_in_order() {
    let mut rig = Rig::new("");
    let set = |rig: &mut Rig, name: &str, value: &str| {
        rig.command(Command::Configure(vec![(name.into(), value.into())]))
    };
    set(&mut rig, "fan_out", " b, a ,b,").unwrap();
    assert!(rig.queue().settings().list().contains(&("fan_out".into(), "a,b".into())));
    let too_many: String = (0..65).map(|n| format!("q{n},")).collect();
    for (name, value) in
        [("fan_out", "a b"), ("fan_out", &too_many), ("fan_out.x", "off"), ("fan_out.x", "")]
    {
        assert_eq!(set(&mut rig, name, value).unwrap_err().code, Code::Invalid, "{value}");
    }
}

#[test]
fn push_without_a_number_is_stored_for_all_targets_or_for_none() {
    let mut rig = Rig::new("fan_out=a,b,c max_pending=10");
    assert_eq!(rig.try_push(&vec![event("k:1"); 4], None).unwrap_err().code, Code::QueueFull);
    assert_eq!(rig.queue().stored_events(), 0);
    rig.push("k:1 k:2 k:3");
}

#[test]
fn wide_fan_out_stays_within_the_memory_budget_and_drains_beyond_it() {
    let targets: Vec<_> = (0..64).map(|n| format!("t{n}")).collect();
    let options = Options { memory_budget: 1 << 20, ..Options::default() };
    let mut rig = Rig::with(options, &format!("fan_out={}", targets.join(",")));
    rig.checked = false;
    assert_eq!(rig.try_push(&vec![event("k:1"); 1000], None).unwrap_err().code, Code::ServerFull);

    let timer = Some(NewTimer { name: "", due: Due::After(secs(1)) });
    (0..8).for_each(|_| {
        _ = rig.try_push(&vec![NewEvent { timer, ..event("k:1") }; 100], None).unwrap()
    });
    rig.pass(secs(5));
    // One slice of timers has fired.
    assert_eq!(
        (rig.queue().timers().count(), rig.queue().outbox().size().events),
        (800 - 256, 256 * 64)
    );
    rig.shard.set_memory(1, 1 << 20);
    assert!(rig.carry().on("t63").pending() > 0);
}
