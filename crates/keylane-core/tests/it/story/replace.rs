//! An operator replaces the payload of a key's first event.

use keylane_core::balancer::KeyStatus;
use keylane_core::disk_room::DiskRoom;
use keylane_core::ledger::{Code, EventId};
use keylane_core::limits::REPLACED_EVENTS;
use keylane_core::shard::{Command, KeyCommand, Options};

use super::rig::*;

/// A rig whose key `a` is held at the first of two events, and the ids of those.
fn held(settings: &str) -> (Rig, Vec<EventId>) {
    let mut rig = Rig::new(settings);
    // The event that is never sent keeps the old body in the cache.
    let ids = rig.push("a:bad a:2");
    let lease = rig.pull_as("", 1, 1).remove(0);
    rig.settle(lease.give_up());
    assert_eq!(rig.status("a"), KeyStatus::Held);
    (rig, ids)
}

#[test]
fn replaced_event_keeps_its_id_and_place_and_its_key_resumes() {
    let (mut rig, ids) = held("");
    let mut worker = rig.join("w", 1, 10);
    rig.replace(ids[0], "a:good").unwrap();
    let first = worker.take().remove(0);
    assert_eq!((first.ids[0], &*first.payloads[0], first.attempt), (ids[0], "good", 2));
}

#[test]
fn last_replacement_survives_restarts_and_only_its_body_is_kept() {
    let (mut rig, ids) = held("");
    let bytes = rig.queue().stored_bytes();
    rig.replace(ids[0], "a:x").unwrap();
    rig.replace(ids[0], "a:better").unwrap();
    assert_eq!(rig.queue().stored_bytes(), bytes + 3);
    rig.restart();
    assert_eq!((rig.stored_bodies(), rig.take_all()), (2, "a: better 2".into()));
    rig.restart();
    assert_eq!((rig.stored_bodies(), rig.queue().stored_bytes()), (0, 0));
    assert_eq!(rig.shard.ledger().body_of(ids[0]), ids[0]);
}

#[test]
fn replaced_event_gets_all_its_attempts() {
    let mut rig = Rig::new("max_attempts=2");
    let id = rig.push("a:bad")[0];
    for payload in ["a:still-bad", "a:worse"] {
        let lease = rig.pull_one();
        rig.settle(lease.nack(0, Some(secs(60))));
        assert_eq!(rig.status("a"), KeyStatus::Backoff);
        rig.replace(id, payload).unwrap();
    }
}

#[test]
fn replacement_follows_its_event_through_the_dead_letters() {
    let (mut rig, ids) = held("");
    rig.replace(ids[0], "a:good").unwrap();
    rig.on_key("a", KeyCommand::Skip);
    rig.restart();
    assert_eq!(rig.dead(), ["good"]);
    rig.redrive(vec![ids[0]]);
    rig.restart();
    assert_eq!(rig.take_all(), "a: 2 good");
}

#[test]
fn damaged_event_is_delivered_once_it_is_replaced() {
    let mut rig = Rig::new("");
    rig.damaged = vec![rig.push("a:1 a:2")[0]];
    rig.restart();
    assert_eq!((rig.take_all(), rig.status("a")), ("".into(), KeyStatus::Held));
    rig.replace(rig.damaged[0], "a:again").unwrap();
    assert_eq!(rig.take_all(), "a: again 2");
}

#[test]
fn only_the_first_event_can_be_replaced() {
    let (mut rig, ids) = held("");
    for (id, event) in [(ids[1], "a:x"), (ids[0], "b:x"), (EventId(0), "a:x")] {
        assert_eq!(rig.replace(id, event).unwrap_err().code, Code::NotFound);
    }
    assert_eq!(rig.status("a"), KeyStatus::Held);
}

#[test]
fn event_that_a_handler_may_have_is_not_replaced() {
    let mut rig = Rig::new("");
    let id = rig.push("a:1")[0];
    let mut worker = rig.join("w", 1, 1);
    worker.take_one();
    assert!(rig.replace(id, "a:x").unwrap_err().message.contains("is in a handler"));
    rig.restart();
    assert_eq!(rig.replace(id, "a:x").unwrap_err().code, Code::Unavailable);
    rig.pass(secs(6));
    rig.replace(id, "a:x").unwrap();
    assert_eq!(rig.take_all(), "a: x");
}

#[test]
fn old_payload_is_not_sent_while_its_replacement_is_on_the_way() {
    let mut rig = Rig::new("");
    let id = rig.push("a:old")[0];
    rig.disk_stalled = true;
    rig.begin_command(Command::replace(id.0, rig.now, &event("a:new")));
    let mut worker = rig.join("w", 1, 1);
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(show(&worker.take()), "a: new");
}

#[test]
fn replacement_behind_a_skip_in_the_log_harms_no_other_event() {
    let (mut rig, ids) = held("");
    rig.disk_stalled = true;
    rig.begin_command(Command::Key("a".into(), KeyCommand::Skip));
    let mut answer = rig.begin_command(Command::replace(ids[0].0, rig.now, &event("a:late")));
    rig.begin_push(&[event("a:3")], None);
    rig.disk_stalled = false;
    rig.run();
    assert_eq!(answer.try_recv().unwrap().unwrap_err().code, Code::NotFound);
    assert_eq!((rig.dead(), rig.take_all()), (vec!["bad".to_owned()], "a: 2 3".into()));
}

#[test]
fn replaced_event_that_a_higher_priority_overtakes_keeps_its_payload() {
    let mut rig = Rig::new("order=priority priority.urgent=5");
    let low = rig.push("a:1")[0];
    rig.replace(low, "a:one").unwrap();
    let high = rig.push("a:2:urgent")[0];
    rig.replace(high, "a:two").unwrap();
    rig.restart();
    assert_eq!(rig.take_all(), "a: two one");
}

#[test]
fn full_key_can_be_repaired_but_not_on_a_full_disk() {
    let (mut rig, ids) = held("");
    rig.set("max_bytes_per_key=1 max_bytes=1");
    rig.shard.set_disk_room(DiskRoom::NONE);
    assert_eq!(rig.replace(ids[0], "a:longer").unwrap_err().code, Code::ServerFull);
    rig.shard.set_disk_room(DiskRoom::UNLIMITED);
    rig.replace(ids[0], "a:longer").unwrap();
}

#[test]
fn finished_events_do_not_count_toward_the_limit() {
    let mut rig = Rig::new("");
    rig.checked = false;
    let events: Vec<_> = (0..=REPLACED_EVENTS).map(|key| format!("{key}:x")).collect();
    let ids = rig.push(&events.join(" "));
    for (id, event) in ids.iter().zip(&events).skip(1) {
        rig.replace(*id, event).unwrap();
    }
    assert_eq!(rig.replace(ids[0], "0:y").unwrap_err().code, Code::ServerFull);
    rig.replace(ids[1], "1:again").unwrap();
    rig.on_key("1", KeyCommand::Purge);
    rig.replace(ids[0], "0:y").unwrap();
}

#[test]
fn replacing_needs_every_node_to_be_upgraded() {
    let mut rig = Rig::at_version(1, Options::default(), "");
    let id = rig.push("a:1")[0];
    assert!(rig.replace(id, "a:x").unwrap_err().message.ends_with("upgrade or start old:7420"));
}
