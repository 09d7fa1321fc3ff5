//! Dedup ids, numbered batches and source positions.

use keylane_core::ledger::{Code, EventId, NotStored::*};
use keylane_core::shard::{KeyCommand, NewEvent};

use super::limits::number;
use super::rig::*;

fn once<'a>(text: &'a str, dedup_id: &'a str) -> NewEvent<'a> {
    NewEvent { dedup_id, ..event(text) }
}

fn at(text: &str, offset: u64) -> NewEvent<'_> {
    NewEvent { position: Some(("topic/0", offset)), ..event(text) }
}

#[test]
fn duplicate_is_dropped_from_the_middle_of_a_push_and_the_rest_is_delivered() {
    let mut rig = Rig::new("");
    let receipt = rig
        .try_push(&[once("a:1", "x"), once("a:again", "x"), once("b:1", "x"), event("a:2")], None)
        .unwrap();
    assert_eq!(receipt.not_stored, [(1, Duplicate(Some(receipt.first_id)))]);
    assert_eq!(show(&rig.pull()), "a: 1 2 | b: 1");
}

#[test]
fn dedup_id_outlives_its_event_and_a_restart_but_not_its_window() {
    let mut rig = Rig::new("dedup_window=10s");
    rig.try_push(&[once("a:1", "x")], None).unwrap();
    let lease = rig.pull_one();
    rig.settle(lease.ack(1));
    rig.restart();
    rig.pass(ms(9999));
    assert_eq!(
        rig.try_push(&[once("a:1", "x")], None).unwrap().not_stored,
        [(0, Duplicate(Some(lease.ids[0])))]
    );
    rig.pass(ms(1));
    assert_eq!(rig.try_push(&[once("a:1", "x")], None).unwrap().not_stored, []);
}

#[test]
fn retry_of_a_write_that_failed_or_was_refused_is_stored_once() {
    let mut rig = Rig::new("");
    rig.disk_stalled = true;
    rig.begin_push(&[once("a:1", "x")], None);
    rig.restart();
    rig.on_key("a", KeyCommand::Ban(None));
    assert_eq!(rig.try_push(&[once("a:1", "x")], None).unwrap().not_stored, [(0, KeyBanned(None))]);
    rig.on_key("a", KeyCommand::Unban);
    rig.disk_stalled = true;
    let mut tries = [(); 2].map(|()| rig.begin_push(&[once("a:1", "x")], None));
    assert!(
        tries[1].try_recv().is_err(),
        "a duplicate is answered only once its original is durable"
    );
    rig.disk_stalled = false;
    assert_eq!(
        show(&{
            rig.run();
            rig.pull()
        }),
        "a: 1"
    );
}

#[test]
fn full_dedup_memory_refuses_instead_of_forgetting_early() {
    let mut rig = Rig::new("max_dedup_ids=1 dedup_window=10s");
    rig.try_push(&[once("a:1", "x")], None).unwrap();
    assert_eq!(rig.try_push(&[once("a:2", "y")], None).unwrap_err().code, Code::QueueFull);
    assert!(matches!(
        rig.try_push(&[once("a:1", "x")], None).unwrap().not_stored[..],
        [(0, Duplicate(_))]
    ));
    rig.pass(secs(10));
    assert_eq!(rig.try_push(&[once("a:2", "y")], None).unwrap().not_stored, []);
}

#[test]
fn batch_that_is_sent_again_gets_its_first_answer_even_from_a_full_queue() {
    let mut rig = Rig::new("max_pending=2 max_pending_per_key=1");
    let batches =
        [(["a:1", "a:2"].map(event), number(1, 0)), (["b:1", "c:1"].map(event), number(2, 0))];
    let first = batches.clone().map(|(events, number)| rig.try_push(&events, number));
    rig.restart();
    assert_eq!(batches.map(|(events, number)| rig.try_push(&events, number)), first);
    assert_eq!((rig.pending(), rig.counters().duplicates), (2, 4));
}

#[test]
fn replay_from_a_source_is_dropped_however_late_and_gaps_are_fine() {
    let mut rig = Rig::new("dedup_window=1s");
    rig.try_push(&[at("a:1", 0), at("b:1", 7)], None).unwrap();
    rig.pass(secs(5));
    rig.restart();
    let receipt = rig.try_push(&[at("a:1", 0), at("b:1", 7), at("a:2", 20)], None).unwrap();
    assert_eq!(receipt.not_stored, [(0, Duplicate(None)), (1, Duplicate(None))]);
}

#[test]
fn source_never_moves_past_an_event_that_was_refused() {
    let mut rig = Rig::new("");
    rig.on_key("a", KeyCommand::Ban(None));
    let receipt = rig.try_push(&[at("a:1", 1), at("b:1", 2)], None).unwrap();
    assert_eq!(receipt.not_stored, [(0, KeyBanned(None)), (1, BehindRefused)]);
    let receipt = rig
        .try_push(&[NewEvent { dead_reason: Some("banned"), ..at("a:1", 1) }, at("b:1", 2)], None)
        .unwrap();
    assert_eq!((receipt.not_stored, rig.pending()), (vec![], 1));
    assert_eq!(&*rig.queue().dead().get(EventId(receipt.first_id.0)).unwrap().reason, "banned");
}
