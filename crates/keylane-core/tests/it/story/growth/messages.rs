//! Pushes, acks and transfers that meet a growth.

use keylane_core::ledger::{BatchNumber, Code, EventId, NotStored, Time};
use keylane_core::shard::{Acks, Hold, NewEvent, PushBuilder, Request, TargetLayout};

use super::cluster::*;
use crate::story::rig::*;

#[test]
fn duplicates_are_found_after_the_move_with_their_original_ids() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 3, 4));
    let by_id = NewEvent { dedup_id: "once", ..NewEvent::new(&key, b"1") };
    let by_position = NewEvent { position: Some(("log", 7)), ..NewEvent::new(&key, b"2") };
    let number = Some(BatchNumber { producer: [1; 16], sequence: 1, seen: 0 });
    let original = cluster.push_event(by_id.clone()).first_id;
    cluster.push_event(by_position.clone());
    let receipt = cluster.shards[0].try_push(&[NewEvent::new(&key, b"3")], number).unwrap();
    cluster.grow(2);
    cluster.grow(4);
    cluster.shards.iter_mut().for_each(Rig::restart);

    assert_eq!(cluster.push_event(by_id).not_stored, [(0, NotStored::Duplicate(Some(original)))]);
    assert_eq!(cluster.push_event(by_position).not_stored, [(0, NotStored::Duplicate(None))]);
    for rig in &mut cluster.shards {
        assert_eq!(rig.try_push(&[], number).as_ref(), Ok(&receipt));
    }
    assert_eq!(receipt.partitions, 1);
    assert_eq!(cluster.payloads(), ["1", "2", "3"]);
}

#[test]
fn child_keeps_dedup_ids_for_the_queues_window_before_it_has_the_settings() {
    let (mut cluster, [key]) = (Cluster::new(1, "dedup_window=24h"), keys_of("k", 1, 2));
    let event = NewEvent { dedup_id: "once", ..NewEvent::new(&key, b"1") };
    cluster.push_event(event.clone());
    cluster.shards.iter_mut().chain([&mut cluster.sink]).for_each(|rig| rig.pass(secs(3600)));
    let lease = cluster.pull().remove(0);
    cluster.begin_growth(2);
    cluster.pass(secs(5));
    cluster.holder(&lease).settle(lease.ack_all());
    cluster.finish_growth();
    assert_eq!(cluster.push_event(event).not_stored.len(), 1);
}

#[test]
fn child_gets_only_the_dedup_ids_of_its_own_keys() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 3));
    cluster.push_event(NewEvent { dedup_id: "once", ..NewEvent::new(&key, b"1") });
    cluster.grow(3);
    assert_eq!([1, 2].map(|at| cluster.shards[at].queue().has_expiring_entries()), [true, false]);
}

#[test]
fn what_is_routed_by_the_old_count_is_refused_and_has_no_effect() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.grow(2);
    let mut push = PushBuilder::new(Time::ZERO, 1, 0);
    push.add(&NewEvent::new(&key, b"1"));
    let old = TargetLayout { generation: 1, count: 1 };
    let push = push.finish(QUEUE, None, Acks::Quorum).for_partition(old, false).following(true);
    let refused = cluster.shards[0].begin(|reply| Request::Push(push, reply)).try_recv().unwrap();
    assert_eq!((refused.unwrap_err().code, cluster.shards[0].pending()), (Code::Misrouted, 0));

    cluster.push(&format!("{key}:2"));
    let lease = cluster.pull().remove(0);
    let refused = cluster.shards[0].begin_settle(lease.ack_all()).try_recv().unwrap();
    assert_eq!(refused.unwrap_err().code, Code::Misrouted);
    cluster.holder(&lease).settle(lease.ack_all());
}

#[test]
fn what_a_key_emits_after_its_move_does_not_overtake_what_it_emitted_before() {
    let (mut cluster, [key, other]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.sink_is_down = true;
    cluster.push(&format!("{key}:1"));
    let lease = cluster.pull().remove(0);
    cluster.holder(&lease).settle(lease.emit(SINK, "x:first"));
    cluster.switch_to(2);
    cluster.push(&format!("{key}:2 {other}:3"));
    assert_eq!(cluster.payloads(), ["3"]);

    cluster.sink_is_down = false;
    cluster.finish_growth();
    assert_eq!(cluster.sink.take_all(), "x: first");
    assert_eq!(cluster.payloads(), ["2"]);
}

#[test]
fn fan_out_keeps_each_key_in_order() {
    let (mut cluster, [key]) = (Cluster::new(1, "fan_out=sink"), keys_of("k", 1, 2));
    cluster.sink_is_down = true;
    cluster.push(&format!("{key}:1"));
    cluster.switch_to(2);
    // The parent now tries less often than the child would.
    cluster.pass(secs(2));
    cluster.sink_is_down = false;
    cluster.push(&format!("{key}:2"));
    cluster.finish_growth();
    cluster.pass(ms(100));
    assert_eq!(cluster.sink.take_all(), format!("{key}: 1 2"));
}

#[test]
fn transfer_whose_answer_was_lost_is_not_stored_again_in_a_child() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.sink.push("x:1");
    let lease = cluster.sink.pull_one();
    cluster.sink.settle(lease.emit(QUEUE, &format!("{key}:once")));
    cluster.sink.checked = false;
    cluster.step_until("the transfer", |it| it.shards[0].pending() == 1);
    // The sender cannot log the answer, and its next leader starts after the growth.
    cluster.sink.disk_stalled = true;
    cluster.grow(2);
    cluster.sink.restart();
    assert_eq!(cluster.sink.queue().outbox().size().events, 1);
    assert_eq!(cluster.payloads(), ["once"]);
    assert_eq!(cluster.sink.queue().outbox().size().events, 0);
}

#[test]
fn backup_cannot_begin_in_the_switch() {
    let mut cluster = Cluster::new(1, "");
    cluster.begin_growth(2);
    cluster.step_until("the seal", |it| it.shards[0].queue().seal().is_some());
    let mut held = cluster.shards[0].begin(|reply| Request::HoldTransfers(Hold::Start, reply));
    assert_eq!(held.try_recv().unwrap().unwrap_err().code, Code::Unavailable);
    cluster.finish_growth();
}

#[test]
fn nothing_moves_while_a_backup_takes_its_snapshots() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    let id = cluster.push(&format!("{key}:1"))[0];
    cluster.switch_to(2);
    cluster.shards[0].begin(|reply| Request::HoldTransfers(Hold::Start, reply));
    cluster.pass(ms(500));
    assert_eq!([0, 1].map(|at| cluster.shards[at].pending()), [1, 0]);
    cluster.shards[0].begin(|reply| Request::HoldTransfers(Hold::End, reply));
    cluster.finish_growth();
    assert_eq!(cluster.pull().remove(0).ids, [EventId(id)]);
}
