//! Limits on queues, lanes and the server.

use keylane_core::disk_room::DiskRoom;
use keylane_core::ledger::{BatchNumber, Code, NotStored::*};
use keylane_core::shard::{Command, KeyCommand, Options, Request};

use super::rig::*;

pub fn number(sequence: u64, seen: u64) -> Option<BatchNumber> {
    Some(BatchNumber { producer: [7; 16], sequence, seen })
}

#[test]
fn full_queue_refuses_a_whole_push_and_takes_it_once_there_is_room() {
    for limit in ["max_pending=3", "max_bytes=40B"] {
        let mut rig = Rig::new(limit);
        rig.push("a:1 b:1");
        let refusal = rig.try_push(&["c:1", "d:1"].map(event), None).unwrap_err();
        assert_eq!(
            (refusal.code, refusal.retry_after.is_some(), rig.pending()),
            (Code::QueueFull, true, 2)
        );
        assert!(refusal.message.contains(limit.split('=').next().unwrap()), "{refusal}");
        let lease = rig.pull_one();
        rig.settle(lease.ack(1));
        rig.push("c:1 d:1");
    }
}

#[test]
fn push_that_can_never_fit_is_told_not_to_retry() {
    let mut rig = Rig::new("max_pending=1 max_bytes_per_key=20B");
    assert_eq!(rig.try_push(&["a:1", "b:1"].map(event), None).unwrap_err().retry_after, None);
    assert_eq!(
        rig.try_push(&[event("a:far-more-than-twenty-bytes")], None).unwrap().not_stored,
        [(0, TooLarge)]
    );
}

#[test]
fn numbered_batch_is_stored_as_far_as_it_fits() {
    let mut rig = Rig::new("max_pending=2");
    let receipt = rig.try_push(&["a:1", "b:1", "c:1", "d:1"].map(event), number(1, 0)).unwrap();
    assert_eq!(receipt.not_stored, [(2, QueueFull), (3, QueueFull)]);
}

#[test]
fn full_lane_refuses_only_its_own_key_and_nothing_of_it_overtakes() {
    let mut rig = Rig::new("max_bytes_per_key=30B");
    let receipt = rig.try_push(&["a:1", "a:too-long", "b:1", "a:3"].map(event), None).unwrap();
    assert_eq!(receipt.not_stored, [(1, KeyFull), (3, BehindRefused)]);
    assert_eq!(show(&rig.pull()), "a: 1 | b: 1");
}

#[test]
fn refused_key_stays_refused_until_the_producer_has_seen_that_even_across_a_restart() {
    let mut rig = Rig::new("max_pending_per_key=1");
    assert_eq!(
        rig.try_push(&["a:1", "a:2"].map(event), number(1, 0)).unwrap().not_stored,
        [(1, KeyFull)]
    );
    let lease = rig.pull_one();
    rig.settle(lease.ack(1));
    rig.restart();
    assert_eq!(
        rig.try_push(&["a:3", "b:1"].map(event), number(2, 0)).unwrap().not_stored,
        [(0, BehindRefused)]
    );
    assert_eq!(
        rig.try_push(&[event("a:4")], number(3, 1)).unwrap().not_stored,
        [(0, BehindRefused)]
    );
    assert_eq!(rig.try_push(&[event("a:2")], number(4, 3)).unwrap().not_stored, []);
}

#[test]
fn batch_cannot_overtake_one_that_was_refused_whole() {
    for earlier in [0, 1] {
        let mut rig = Rig::new("");
        if earlier == 1 {
            rig.try_push(&[event("a:0")], number(1, 0)).unwrap();
        }
        rig.shard.set_disk_room(DiskRoom::NONE);
        assert_eq!(
            rig.try_push(&[event("a:1")], number(earlier + 1, 0)).unwrap_err().code,
            Code::ServerFull
        );
        rig.shard.set_disk_room(DiskRoom::UNLIMITED);
        assert_eq!(
            rig.try_push(&[event("a:2")], number(earlier + 2, 0)).unwrap_err().code,
            Code::OutOfSequence
        );
    }
}

#[test]
fn dead_letters_count_toward_the_queues_limits() {
    let mut rig = Rig::new("max_pending=1");
    rig.push("a:1");
    rig.on_key("a", KeyCommand::Skip);
    assert!(rig.try_push(&[event("a:2")], None).unwrap_err().message.contains("dead letters"));
}

#[test]
fn memory_budget_refuses_pushes_until_the_backlog_is_worked_off() {
    let mut rig = Rig::with(Options { memory_budget: 100_000, ..Options::default() }, "");
    rig.checked = false;
    let refusal =
        (0..1000).find_map(|n| rig.try_push(&[event(&format!("k{n}:1"))], None).err()).unwrap();
    assert_eq!((refusal.code, refusal.retry_after.is_some()), (Code::ServerFull, true));
    rig.pull().iter().for_each(|lease| rig.settle(lease.ack(1)));
    rig.push("a:1");
}

#[test]
fn queues_are_limited_and_made_by_a_push_only_if_that_is_allowed() {
    let mut rig =
        Rig::with(Options { max_queues: 1, create_on_push: false, ..Options::default() }, "");
    let mut another = rig.begin(|reply| Request::Command {
        partitions: 1,
        queue: "another".into(),
        command: Command::Create(Vec::new()),
        reply,
    });
    assert_eq!(another.try_recv().unwrap().unwrap_err().code, Code::ServerFull);
    assert_eq!(rig.command(Command::Create(Vec::new())).unwrap_err().code, Code::QueueExists);
    rig.command(Command::Delete).unwrap();
    assert_eq!(rig.try_push(&[event("a:1")], None).unwrap_err().code, Code::QueueNotFound);
}
