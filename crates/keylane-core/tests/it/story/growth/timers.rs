//! Timers and schedules of keys that move.

use std::time::Duration;

use keylane_core::ledger::{Due, NewTimer, Schedule};
use keylane_core::shard::{Command, KeyCommand, NewEvent};

use super::cluster::*;
use crate::story::rig::*;

fn timer<'a>(key: &'a str, name: &'a str, payload: &'a str, after: Duration) -> NewEvent<'a> {
    let timer = Some(NewTimer { name, due: Due::After(after) });
    NewEvent { timer, ..NewEvent::new(key, payload.as_bytes()) }
}

fn every_minute(key: String) -> Command {
    let (name, cron, zone) = ("s".into(), "* * * * *".into(), "UTC".into());
    Command::CreateSchedule(Box::new(Schedule { name, cron, zone, key, ..Schedule::default() }))
}

#[test]
fn timers_fire_once_at_their_time_and_a_newer_one_of_the_same_name_wins() {
    let (mut cluster, [a, b, c, d]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    let [stays] = keys_of("k", 0, 2);
    cluster.push_event(timer(&a, "", "due in the move", ms(150)));
    cluster.push_event(timer(&stays, "", "stays", ms(160)));
    cluster.push_event(timer(&b, "remind", "replaced", secs(1)));
    cluster.push_event(timer(&c, "remind", "fired and replaced", ms(1)));
    cluster.push_event(timer(&d, "remind", "cancelled", secs(1)));
    cluster.push_event(timer(&d, "other", "later", secs(3)));
    cluster.switch_to(2);
    cluster.down = Some(1);
    cluster.push_event(timer(&b, "remind", "b", secs(2)));
    cluster.push_event(timer(&c, "remind", "c", ms(2100)));
    cluster.push(&format!("{a}:before"));
    assert_eq!(cluster.payloads(), ["stays"]);

    cluster.down = None;
    assert_eq!(cluster.payloads(), ["before", "due in the move"]);
    cluster.finish_growth();
    let cancel = Command::CancelTimer { key: d.clone(), name: "remind".into() };
    assert_eq!(cluster.of(&d).command(cancel), Ok(1));
    cluster.pass(secs(2));
    assert_eq!(cluster.payloads(), ["b", "c"]);
    cluster.pass(secs(1));
    assert_eq!(cluster.payloads(), ["later"]);
}

#[test]
fn schedule_fires_once_for_each_occurrence() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.shards[0].command(every_minute(key)).unwrap();
    cluster.grow(2);
    cluster.shards.iter_mut().for_each(|rig| rig.pass(secs(120)));
    assert_eq!([0, 1].map(|at| cluster.shards[at].pending()), [0, 2]);
    assert_eq!([0, 1].map(|at| cluster.shards[at].queue().schedules().count()), [0, 1]);
}

#[test]
fn occurrence_that_is_due_at_the_switch_fires_once_the_child_is_open() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.shards[0].command(every_minute(key)).unwrap();
    cluster.begin_growth(2);
    cluster.step_until("the copy", |it| {
        it.shards[0].queue().seal().is_some() && it.shards[1].queue().schedules().count() == 1
    });
    assert!(cluster.shards[1].queue().is_closed());
    cluster.shards[1].pass(secs(60));
    cluster.finish_growth();
    assert_eq!([0, 1].map(|at| cluster.shards[at].pending()), [0, 1]);
}

#[test]
fn ack_on_the_parent_cancels_or_replaces_a_timer_that_was_set_on_the_child() {
    let (mut cluster, [a, b]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.push(&format!("{a}:paid {b}:postponed"));
    cluster.switch_to(2);
    let leases = cluster.pull();
    cluster.push_event(timer(&a, "remind", "cancelled", ms(50)));
    cluster.push_event(timer(&b, "remind", "replaced", ms(50)));
    cluster.pass(ms(200));

    let later = NewEvent { dedup_id: "once", ..timer(&b, "remind", "later", secs(1)) };
    for lease in leases {
        let mut ack = lease.ack_all();
        match lease.key == a {
            true => ack.acks[0].cancel_timers.push("remind".into()),
            false => ack = lease.emit_all(&[(QUEUE, later.clone())]),
        }
        cluster.holder(&lease).settle(ack);
    }
    cluster.shards[0].restart();
    cluster.finish_growth();
    assert_eq!(cluster.push_event(later).not_stored.len(), 1, "the child has the dedup id");
    cluster.pass(secs(1));
    assert_eq!(cluster.payloads(), ["later"]);
}

#[test]
fn timer_of_the_child_waits_for_an_earlier_one_of_the_parent() {
    let (mut cluster, [key, new]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.push_event(timer(&key, "", "first", secs(1)));
    cluster.switch_to(2);
    cluster.down = Some(1);
    cluster.push_event(timer(&key, "", "second", secs(1)));
    cluster.push_event(timer(&new, "", "of a new key", secs(1)));
    cluster.pass(secs(2));
    cluster.down = None;
    let mut payloads = cluster.payloads();
    assert_eq!(payloads.extract_if(.., |it| it == "of a new key").count(), 1);
    assert_eq!(payloads, ["first", "second"]);
}

#[test]
fn replaced_timer_is_not_fanned_out() {
    let (mut cluster, [key]) = (Cluster::new(1, "fan_out=sink"), keys_of("k", 1, 2));
    cluster.push_event(timer(&key, "remind", "old", secs(1)));
    cluster.switch_to(2);
    cluster.down = Some(1);
    cluster.push_event(timer(&key, "remind", "new", ms(10)));
    cluster.pass(secs(2));
    cluster.down = None;
    cluster.finish_growth();
    cluster.pass(ms(200));
    assert_eq!(cluster.sink.take_all(), format!("{key}: new"));
}

#[test]
fn nothing_waits_longer_for_moving_to_a_shard_whose_clock_is_behind() {
    let (mut cluster, [failed, plain, timed, banned]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.shards[0].pass(secs(300));
    cluster.push(&format!("{failed}:retried"));
    let lease = cluster.pull().remove(0);
    cluster.holder(&lease).settle(lease.nack(0, Some(secs(2))));
    cluster.push(&format!("{plain}:plain"));
    cluster.push_event(timer(&timed, "", "fired", secs(4)));
    cluster.shards[0].on_key(&banned, KeyCommand::Ban(Some(secs(4))));
    cluster.grow(2);

    for expected in ["plain", "retried", "fired"] {
        assert_eq!(cluster.payloads(), [expected]);
        cluster.pass(secs(2));
    }
    cluster.push(&format!("{banned}:accepted"));
    assert_eq!(cluster.payloads(), ["accepted"]);
}
