//! Acks that emit events, and what becomes of those in the outbox.

use keylane_core::balancer::{KeyStatus, Settlement};
use keylane_core::disk_room::DiskRoom;
use keylane_core::ledger::{Due, EventId, NewTimer};
use keylane_core::shard::{
    Command, EmitBuilder, Hold, KeyCommand, NewEvent, Options, Request, TransferEnd,
};

use super::rig::*;

/// A rig whose queue has one event for the key `a`, and that event's lease. The queue `next` has these settings.
fn start(next: &str) -> (Rig, Lease) {
    let mut rig = Rig::new("");
    rig.create("next", next);
    rig.push("a:in");
    let lease = rig.pull_one();
    (rig, lease)
}

fn outbox(rig: &mut Rig) -> u64 {
    rig.on(QUEUE).queue().outbox().size().events
}

fn dead_ids(rig: &mut Rig) -> Vec<EventId> {
    rig.on(QUEUE).queue().dead().iter().map(|(id, _)| id).collect()
}

fn reminder<'a>(key: &'a str, payload: &'a str) -> NewEvent<'a> {
    let timer = Some(NewTimer { name: "remind", due: Due::After(secs(10)) });
    NewEvent { timer, ..NewEvent::new(key, payload.as_bytes()) }
}

#[test]
fn emitted_events_arrive_in_order_and_create_their_queue() {
    let (mut rig, lease) = start("");
    rig.settle(lease.emit("new", "x:1 y:2 x:3"));
    assert_eq!((rig.pending(), outbox(&mut rig)), (0, 3));
    assert_eq!(rig.carry().on("new").take_all(), "x: 1 3 | y: 2");
    let counters = rig.on(QUEUE).counters();
    assert_eq!((outbox(&mut rig), counters.emitted, counters.forwarded), (0, 3, 3));
}

#[test]
fn repeated_or_stale_ack_emits_nothing() {
    let mut rig = Rig::new("lease_timeout=1s retry_min=0s");
    rig.push("a:1 a:2 b:1");
    let [a, b] = rig.pull().try_into().unwrap();
    let first = Settlement { acks: a.ack(1).acks, ..a.emit("next", "x:a1") };
    rig.settle(first.clone());
    rig.settle(first);
    rig.pass(secs(2));
    assert!(rig.is_stale(b.emit("next", "x:stale")));
    assert_eq!(rig.carry().on("next").take_all(), "x: a1");
}

#[test]
fn stale_ack_among_valid_ones_leaves_the_others_their_own_events() {
    let mut rig = Rig::new("");
    rig.push("a:1 b:1 c:1");
    let leases = rig.pull();
    rig.on_key("b", KeyCommand::Purge);
    let mut emitted = EmitBuilder::new(rig.now, 0);
    for (ack, text) in [(0, "x:a1"), (0, "x:a2"), (1, "x:b"), (2, "x:c")] {
        emitted.add(ack, "next", &event(text));
    }
    let acks = leases.iter().flat_map(|lease| lease.ack_all().acks).collect();
    assert!(rig.is_stale(Settlement { acks, emitted: emitted.finish(), ..Settlement::default() }));
    assert_eq!(rig.carry().on("next").take_all(), "x: a1 a2 c");
}

#[test]
fn ack_and_its_events_are_lost_or_kept_together() {
    let (mut rig, lease) = start("");
    rig.disk_stalled = true;
    rig.begin_settle(lease.emit("next", "x:lost"));
    rig.restart();
    assert_eq!((rig.pending(), outbox(&mut rig)), (1, 0));
    rig.settle(lease.emit("next", "x:kept"));
    rig.transfers.clear();
    rig.restart();
    assert_eq!((rig.pending(), outbox(&mut rig)), (0, 1));
    assert_eq!(rig.carry().on("next").take_all(), "x: kept");
}

#[test]
fn transfer_whose_answer_is_lost_in_a_restart_is_not_stored_again() {
    let (mut rig, lease) = start("");
    rig.settle(lease.emit("next", "x:1"));
    let probe = rig.transfers.pop().unwrap();
    let (id, end) = (probe.id().clone(), rig.take_transfer(probe));
    rig.request(Request::EndTransfer(id, end));
    let transfer = rig.transfers.pop().unwrap();
    rig.take_transfer(transfer);
    assert_eq!(rig.on("next").take_all(), "x: 1");
    rig.restart();
    assert_eq!((outbox(&mut rig), outbox(rig.carry())), (1, 0));
    assert_eq!(rig.on("next").take_all(), "");
}

#[test]
fn transfer_of_an_earlier_leader_is_refused_when_it_comes_late() {
    let (mut rig, lease) = start("");
    rig.settle(lease.emit("next", "x:1"));
    let probe = rig.transfers.pop().unwrap();
    let (id, end) = (probe.id().clone(), rig.take_transfer(probe));
    rig.request(Request::EndTransfer(id, end));
    let late = rig.transfers.pop().unwrap();
    rig.restart();
    assert!(matches!(rig.carry().take_transfer(late), TransferEnd::Failed(_)));
    assert_eq!(rig.on("next").take_all(), "x: 1");
}

#[test]
fn queue_that_is_made_again_is_not_taken_for_the_old_one() {
    let (mut rig, lease) = start("");
    rig.settle(lease.emit("next", "x:1"));
    for (name, payload) in [(QUEUE, "2"), ("next", "3")] {
        rig.carry().on("next").take_all();
        rig.on(name).command(Command::Delete).unwrap();
        rig.create(name, "");
        rig.on(QUEUE).push("a:in");
        let lease = rig.pull_one();
        rig.settle(lease.emit("next", &format!("x:{payload}")));
        assert_eq!(rig.carry_for(secs(1)).on("next").take_all(), format!("x: {payload}"));
    }
}

#[test]
fn full_lane_of_the_target_holds_up_no_other_key() {
    let (mut rig, lease) = start("max_pending_per_key=2");
    rig.settle(lease.emit("next", "x:1 x:2 x:3 y:1 x:4 x:5 z:1"));
    assert_eq!(outbox(rig.carry_for(secs(10))), 3);
    let error = rig.look(|view| view.queue(QUEUE).unwrap().1.target_error("next")).unwrap();
    assert!(error.starts_with("key \"x\": the key's lane is full"), "{error}");
    assert_eq!(rig.on("next").take_all(), "x: 1 2 | y: 1 | z: 1");
    assert_eq!(rig.carry_for(secs(5)).take_all(), "x: 3 4");
    assert_eq!(rig.carry_for(secs(5)).take_all(), "x: 5");
}

#[test]
fn full_target_is_sent_little_and_delays_no_other() {
    let (mut rig, lease) = start("max_pending=1");
    let events =
        (0..1000).map(|_| ("next", event("x:0123456789"))).chain([("other", event("y:1"))]);
    rig.settle(lease.emit_all(&events.collect::<Vec<_>>()));
    let written = rig.carry().log.len();
    assert_eq!(rig.carry_for(secs(10)).on("other").take_all(), "y: 1");
    assert!(rig.log[written..].iter().all(|batch| batch.body_count() == 0));
    rig.on("next").set("max_pending=default");
    assert_eq!(rig.carry_for(secs(1)).pending(), 1000);
}

#[test]
fn only_keys_whose_own_events_are_stuck_wait_for_a_full_outbox() {
    let mut rig = Rig::new("max_outbox=2 max_events_per_lease=1");
    rig.create("next", "max_pending_per_key=1");
    rig.push("a:1 a:2 b:1 b:2");
    let [a, b] = rig.pull().try_into().unwrap();
    rig.settle(a.emit("next", "x:1 x:2 x:3 x:4"));
    rig.settle(b.emit("next", "y:1"));
    assert_eq!([rig.status("a"), rig.status("b")], [KeyStatus::OutboxFull; 2]);
    assert_eq!(rig.carry_for(secs(1)).take_all(), "b: 2");
    rig.on("next").set("max_pending_per_key=default");
    assert_eq!(rig.carry_for(secs(5)).on(QUEUE).take_all(), "a: 2");
}

#[test]
fn full_queue_that_emits_to_itself_keeps_moving() {
    let mut rig = Rig::new("max_pending=2 max_outbox=1");
    rig.push("a:0 b:0");
    for round in 1..5 {
        for lease in rig.pull() {
            rig.settle(lease.emit(QUEUE, &format!("{}:{round}", lease.key)));
            assert!(rig.try_push(&[event("c:0")], None).is_err());
        }
        assert_eq!(rig.carry().pending(), 2);
    }
    assert_eq!(rig.take_all(), "a: 4 | b: 4");
}

#[test]
fn next_ack_cancels_the_timer_that_its_key_has_just_emitted() {
    let mut rig = Rig::new("max_events_per_lease=1");
    rig.push("a:placed a:paid b:placed");
    for lease in rig.pull() {
        rig.settle(lease.emit_all(&[(QUEUE, reminder(&lease.key, "remind"))]));
    }
    let mut paid = rig.pull_one().ack_all();
    paid.acks[0].cancel_timers.push("remind".into());
    rig.settle(paid);
    assert_eq!(rig.carry_for(secs(11)).take_all(), "b: remind");
}

#[test]
fn ack_that_cancels_and_emits_one_timer_replaces_it() {
    let (mut rig, lease) = start("");
    rig.try_push(&[reminder("a", "old")], None).unwrap();
    let mut settlement = lease.emit_all(&[(QUEUE, reminder("a", "new"))]);
    settlement.acks[0].cancel_timers.push("remind".into());
    rig.settle(settlement);
    assert_eq!(rig.carry_for(secs(11)).take_all(), "a: new");
}

#[test]
fn delays_and_timers_count_from_the_ack_and_dedup_ids_apply() {
    let (mut rig, lease) = start("");
    let once = NewEvent { dedup_id: "7", ..event("once:1") };
    let late = NewEvent { delay: secs(10), ..event("late:1") };
    let events = [once.clone(), once, late, reminder("timed", "1")];
    rig.settle(lease.emit_all(&events.map(|event| ("next", event))));
    rig.pass(secs(6));
    assert_eq!(rig.carry_for(secs(3)).on("next").take_all(), "once: 1");
    assert_eq!(rig.carry_for(ms(1100)).take_all(), "late: 1 | timed: 1");
}

#[test]
fn event_that_can_never_arrive_is_a_dead_letter_whose_redrive_goes_to_its_target() {
    let (mut rig, lease) = start("max_bytes_per_key=40B");
    rig.on("next").on_key("banned", KeyCommand::Ban(None));
    rig.on_key("later", KeyCommand::Ban(Some(secs(2))));
    let large = "L".repeat(50);
    rig.on(QUEUE).settle(lease.emit("next", &format!("x:{large} x:2 banned:3 later:4")));
    assert_eq!(rig.carry_for(secs(7)).on("next").take_all(), "x: 2 | later: 4");
    rig.restart();
    assert_eq!(rig.on(QUEUE).dead(), [&large, "3"]);
    let (_, letter) = rig.queue().dead().iter().last().unwrap();
    assert!(letter.reason.contains("to queue \"next\": the key is banned"), "{}", letter.reason);

    rig.on("next").set("max_bytes_per_key=default");
    rig.on_key("banned", KeyCommand::Unban);
    let ids = dead_ids(&mut rig);
    assert_eq!((rig.redrive(ids), rig.carry().pending()), (2, 0));
    assert_eq!(rig.on("next").take_all(), format!("x: {large} | banned: 3"));
}

#[test]
fn missing_queue_that_may_not_be_created_makes_dead_letters() {
    let mut rig = Rig::with(Options { create_on_push: false, ..Options::default() }, "");
    rig.push("a:in");
    let lease = rig.pull_one();
    rig.settle(lease.emit("next", "x:1 x:2"));
    assert_eq!(rig.carry().dead(), ["1", "2"]);
    rig.create("next", "");
    let ids = dead_ids(&mut rig);
    rig.redrive(ids);
    assert_eq!(rig.carry().on("next").take_all(), "x: 1 2");
}

#[test]
fn damaged_event_holds_its_key_in_order_and_no_other() {
    let (mut rig, lease) = start("");
    rig.settle(lease.emit("next", "x:1 y:1 x:2"));
    let first = rig.queue().outbox().targets()["next"].iter().next().unwrap().id();
    rig.damaged.push(first);
    rig.restart();
    assert_eq!(rig.carry_for(secs(1)).on("next").take_all(), "y: 1");
    rig.damaged.clear();
    assert_eq!(rig.carry_for(secs(5)).take_all(), "x: 1 2");
}

#[test]
fn on_a_full_disk_an_ack_that_emits_is_put_back_without_using_an_attempt() {
    let mut rig = Rig::new("lease_timeout=1s");
    rig.push("a:1 b:1");
    let [a, b] = rig.pull().try_into().unwrap();
    rig.shard.set_disk_room(DiskRoom::NONE);
    assert!(rig.is_stale(a.emit("next", "x:1")));
    rig.settle(b.ack_all());
    assert_eq!((outbox(&mut rig), rig.status("a")), (0, KeyStatus::Delayed));
    rig.shard.set_disk_room(DiskRoom::UNLIMITED);
    rig.pass(secs(6));
    let again = rig.pull_one();
    assert_eq!((again.attempt, again.redelivered), (1, 1));
    rig.settle(again.emit("next", "x:1"));
    assert_eq!(rig.carry().on("next").take_all(), "x: 1");
}

#[test]
fn outbox_drains_on_a_server_that_is_at_its_memory_budget() {
    let mut rig = Rig::new("");
    rig.push_many("a", 1000);
    let lease = rig.pull_one();
    rig.shard.set_memory(rig.queue().memory(), 1 << 20);
    assert!(rig.try_push(&[event("b:1")], None).is_err());
    rig.settle(lease.emit("next", "x:1"));
    assert_eq!(rig.carry().on("next").take_all(), "x: 1");
}

#[test]
fn nothing_leaves_the_outbox_while_a_backup_holds_it() {
    let (mut rig, lease) = start("");
    let hold =
        |rig: &mut Rig, hold| rig.begin(|it| Request::HoldTransfers(hold, it)).try_recv().unwrap();
    rig.settle(lease.emit("next", "x:1"));
    let probe = rig.transfers.pop().unwrap();
    let (id, end) = (probe.id().clone(), rig.take_transfer(probe));
    rig.request(Request::EndTransfer(id, end));
    hold(&mut rig, Hold::Start).unwrap();
    assert_eq!(outbox(rig.carry_for(secs(1))), 1);
    hold(&mut rig, Hold::End).unwrap();
    assert_eq!((outbox(rig.carry()), rig.on("next").take_all()), (0, "x: 1".into()));

    hold(&mut rig, Hold::Start).unwrap();
    rig.restart();
    assert!(hold(&mut rig, Hold::End).is_err());
}

#[test]
fn emit_is_refused_until_every_node_is_upgraded() {
    let mut rig = Rig::at_version(1, Options::default(), "");
    rig.push("a:1");
    let lease = rig.pull_one();
    let refusal = rig.begin_settle(lease.emit("next", "x:1")).try_recv().unwrap().unwrap_err();
    assert!(refusal.message.contains("upgrade or start old:7420"), "{refusal}");
    assert_eq!(rig.pending(), 1);
}

#[test]
fn key_that_emits_to_its_own_full_lane_keeps_moving() {
    for settings in
        ["max_pending_per_key=2", "max_pending_per_tenant=2", "max_pending=3 fan_out.audit=other"]
    {
        let mut rig = Rig::new(&format!("{settings} max_outbox=1 max_events_per_lease=1"));
        let timer = Some(NewTimer { name: "", due: Due::After(secs(1)) });
        for _ in 0..3 {
            rig.try_push(&[NewEvent { timer, ..event("a:1") }], None).unwrap();
            rig.pass(secs(2));
        }
        for _ in 0..5 {
            while let Some(lease) = rig.pull().pop() {
                rig.settle(lease.emit(QUEUE, "a:1"));
            }
            assert_eq!((outbox(rig.carry()), rig.pending()), (0, 3), "{settings}");
        }
    }
}

#[test]
fn many_refused_keys_write_little_and_delay_no_other() {
    for (limit, most_bytes) in
        [("max_pending_per_tenant", 100_000), ("max_pending_per_key", 25 << 20)]
    {
        let (mut rig, lease) = start(&format!("{limit}=1"));
        rig.checked = false;
        let (keys, payload): (Vec<_>, _) =
            ((0..2000).map(|n| format!("{{big}}{n}")).collect(), [b'x'; 10_000]);
        let events = keys.iter().chain(&keys).map(|key| ("next", NewEvent::new(key, &payload)));
        rig.settle(lease.emit_all(&events.chain([("next", event("small:1"))]).collect::<Vec<_>>()));
        assert_eq!(rig.carry().on("next").status("small"), KeyStatus::Ready);
        let written = rig.carry_for(secs(5)).log.len();
        let bytes: usize = rig.carry_for(secs(10)).log[written..].iter().map(|it| it.size()).sum();
        assert!(bytes < most_bytes, "{limit}: {bytes}");
        rig.set(&format!("{limit}=default"));
        assert_eq!(outbox(rig.carry_for(secs(6))), 0);
    }
}
