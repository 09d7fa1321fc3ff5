//! What operators do to queues, keys and workers.

use keylane_core::balancer::KeyStatus;
use keylane_core::ledger::Code;
use keylane_core::shard::{Command, KeyCommand, PullRequest, Request};

use super::rig::*;

#[test]
fn pause_stops_only_deliveries_and_survives_a_restart() {
    let mut rig = Rig::new("");
    rig.push("a:1");
    let lease = rig.pull_one();
    rig.command(Command::Pause(true)).unwrap();
    rig.settle(lease.ack(1));
    rig.push("a:2");
    rig.restart();
    let mut worker = rig.join("w", 1, 1);
    assert_eq!((worker.take().len(), rig.status("a")), (0, KeyStatus::Paused));
    rig.command(Command::Pause(false)).unwrap();
    assert_eq!(show(&worker.take()), "a: 2");
}

#[test]
fn purging_a_leased_key_or_its_queue_ends_the_lease_and_later_events_come() {
    for purge in [Command::Key("a".into(), KeyCommand::Purge), Command::Purge] {
        let mut rig = Rig::new("");
        rig.push("a:1 a:2 a:3");
        let lease = rig.pull_one();
        rig.settle(lease.ack_with(1, Some("kept")));
        assert_eq!(rig.command(purge), Ok(2));
        assert!(rig.is_stale(lease.ack(3)));
        rig.push("a:4");
        let later = rig.pull_one();
        assert_eq!(
            (later.payloads, later.attempt, later.state),
            (vec!["4".to_owned()], 1, "kept".into())
        );
    }
}

#[test]
fn nothing_is_leased_while_its_purge_is_on_the_way() {
    for command in [Command::Key("a".into(), KeyCommand::Purge), Command::Purge, Command::Delete] {
        let mut rig = Rig::new("");
        let mut worker = rig.join("w", 1, 1);
        rig.disk_stalled = true;
        rig.begin_push(&[event("a:1")], None);
        rig.begin(|reply| Request::Command { queue: QUEUE.into(), partitions: 1, command, reply });
        rig.disk_stalled = false;
        rig.run();
        assert_eq!(show(&worker.take()), "");
    }
}

#[test]
fn deleting_a_queue_ends_its_streams_and_pulls() {
    let mut rig = Rig::new("");
    let (mut worker, mut waiting) =
        (rig.join("w", 1, 1), rig.begin_pull(PullRequest { wait: secs(9), ..pull("") }));
    rig.command(Command::Delete).unwrap();
    assert_eq!(worker.read().error.clone().unwrap().code, Code::QueueNotFound);
    assert_eq!(waiting.try_recv().unwrap().unwrap_err().code, Code::QueueNotFound);
}

#[test]
fn skip_takes_the_first_event_from_under_its_lease() {
    let mut rig = Rig::new("");
    let ids = rig.push("a:1 a:2");
    let mut worker = rig.join("w", 1, 1);
    let lease = worker.take_one();
    assert_eq!(rig.on_key("a", KeyCommand::Skip), ids[0].0);
    rig.report(&worker, lease.ack(1));
    assert_eq!(
        (show(&worker.take()), &worker.lost, rig.dead()),
        ("a: 2".into(), &vec![lease.token; 2], vec!["1".to_owned()])
    );
    assert_eq!(rig.on_key("unknown", KeyCommand::Skip), 0);
}

#[test]
fn cleared_state_cannot_be_written_back_by_the_old_holder() {
    let mut rig = Rig::new("");
    rig.push("a:1 a:2");
    let lease = rig.pull_one();
    rig.settle(lease.ack_with(1, Some("wrong")));
    rig.on_key("a", KeyCommand::ClearState);
    assert!(rig.is_stale(lease.ack_with(2, Some("still wrong"))));
    assert_eq!(rig.pull_one().state, "");
}

#[test]
fn moved_key_goes_to_its_new_worker_once_its_lease_has_ended() {
    let mut rig = Rig::new("");
    let mut from = rig.join("from", 1, 100);
    rig.push("a:1 a:2");
    let mut to = rig.join("to", 1, 100);
    rig.command(Command::Move { key: "a".into(), worker: "to".into() }).unwrap();
    let lease = from.take_one();
    assert_eq!(show(&to.take()), "");
    rig.report(&from, lease.ack(1));
    assert_eq!(show(&to.take()), "a: 2");
    assert_eq!(
        rig.command(Command::Move { key: "a".into(), worker: "nobody".into() }).unwrap_err().code,
        Code::NotFound
    );
}

#[test]
fn drained_worker_is_asked_to_leave_and_gets_no_more() {
    let mut rig = Rig::new("");
    let mut worker = rig.join("w", 2, 2);
    rig.push("a:1");
    let lease = worker.take_one();
    rig.command(Command::Drain("w".into())).unwrap();
    rig.push("a:2 b:1");
    rig.report(&worker, lease.ack(1));
    assert_eq!((worker.take().len(), worker.asked_to_drain, rig.pending()), (0, true, 2));
}

#[test]
fn evicted_worker_loses_its_leases_and_no_attempt_is_used() {
    let mut rig = Rig::new("");
    let mut worker = rig.join("w", 1, 1);
    rig.push("a:1");
    rig.command(Command::Evict("w".into())).unwrap();
    rig.pass(secs(5));
    assert_eq!(
        (worker.read().error.clone().unwrap().code, rig.pull_one().attempt),
        (Code::Evicted, 1)
    );
}

#[test]
fn stopping_the_server_counts_no_lease_as_lost() {
    let mut rig = Rig::new("");
    let worker = rig.join("w", 1, 1);
    rig.push("a:1");
    rig.shard.follow();
    rig.kill(&worker);
    rig.restart();
    rig.pass(secs(5));
    assert_eq!(rig.pull_one().attempt, 1);
}

#[test]
fn drained_worker_that_pulls_is_told_and_its_name_is_free_again_in_time() {
    let mut rig = Rig::new("affinity_idle=5s");
    let open = rig.begin_pull(PullRequest { wait: secs(60), ..pull("w") });
    rig.command(Command::Drain("w".into())).unwrap();
    rig.push("a:1");
    assert_eq!(show(&leases(open)), "");
    for _ in 0..3 {
        let refusal = rig.begin_pull(pull("w")).try_recv().unwrap().unwrap_err();
        assert_eq!(refusal.code, Code::Evicted);
        rig.pass(secs(2));
    }
    assert_eq!(show(&rig.pull_as("w", 1, 1)), "a: 1");
}
