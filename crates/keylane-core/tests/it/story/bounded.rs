//! State that must not grow without bound. The benchmarks measure the same in bytes, at full size.

use keylane_core::ledger::Code;
use keylane_core::limits::{IDLE_ASSIGNMENTS, MIB, UNAPPLIED_BYTES};
use keylane_core::shard::NewEvent;

use super::rig::*;

#[test]
fn keys_that_are_used_once_leave_nothing_behind() {
    let mut rig = Rig::new("");
    rig.checked = false;
    let mut worker = rig.join("w", 10_000, 10_000);
    for round in 0..IDLE_ASSIGNMENTS / 10_000 + 1 {
        rig.push(&(0..10_000).map(|n| format!("k{round}-{n}:1 ")).collect::<String>());
        let mut acks = keylane_core::balancer::Settlement::default();
        acks.acks.extend(worker.take().iter().flat_map(|lease| lease.ack(1).acks));
        rig.report(&worker, acks);
    }
    assert_eq!((rig.pending(), rig.queue().lanes().count()), (0, IDLE_ASSIGNMENTS));
    rig.pass(secs(63));
    assert_eq!(
        (rig.queue().lanes().bound(), rig.queue().memory(), rig.shard.next_wake()),
        (0, 0, None)
    );
}

#[test]
fn nacking_again_and_again_keeps_one_timer_and_one_record_of_trouble_for_each_key() {
    // The rig's invariants compare the timers with the lanes that wait.
    let mut rig = Rig::new("max_attempts=1000 retry_max=1s");
    rig.push("a:1 b:1 c:1");
    let memory = [0; 2].map(|_| {
        for _ in 0..50 {
            rig.pull().iter().for_each(|lease| rig.settle(lease.nack(0, None)));
            rig.pass(secs(1));
        }
        rig.queue().memory()
    });
    assert_eq!((memory[0], rig.counters().nacked), (memory[1], 300));
}

#[test]
fn worker_that_never_reads_is_disconnected_before_much_waits_for_it() {
    let mut rig = Rig::new("lease_timeout=1s max_attempts=1000 retry_min=0s");
    rig.try_push(&[NewEvent::new("a", &vec![b'x'; MIB])], None).unwrap();
    let mut deaf = rig.join("deaf", 1, 1);
    for _ in 0..200 {
        rig.pass(ms(1100));
        rig.report(&deaf, Default::default());
    }
    assert!(rig.counters().delivered <= 130);
    assert_eq!(deaf.read().error.clone().unwrap().code, Code::Evicted);
}

#[test]
fn stalled_disk_stops_the_shard_taking_requests() {
    let mut rig = Rig::new("");
    rig.disk_stalled = true;
    let payload = vec![b'x'; MIB];
    let mut taken = 0;
    while rig.shard.has_room() {
        rig.begin_push(&[NewEvent::new("a", &payload)], None);
        taken += MIB;
        assert!(taken <= UNAPPLIED_BYTES);
    }
    rig.disk_stalled = false;
    rig.run();
    assert!(rig.shard.has_room());
}

#[test]
fn state_for_an_event_without_a_key_is_not_kept() {
    let mut rig = Rig::new("");
    rig.push(":1");
    let lease = rig.pull_one();
    rig.settle(lease.ack_with(1, Some("nobody can read this")));
    assert_eq!(rig.queue().lanes().count(), 0);
}

#[test]
fn backlog_that_has_run_out_is_buried_a_part_at_a_time() {
    let mut rig = Rig::new("event_ttl=1s");
    rig.checked = false;
    let keys: Vec<_> = (0..40).map(|n| n.to_string()).collect();
    keys.iter().for_each(|key| _ = rig.try_push(&vec![NewEvent::new(key, b""); 2000], None));
    rig.now = rig.now + secs(60);
    let before = rig.log.len();
    rig.join("w", 1, 1);
    let sizes: Vec<_> = rig.log[before..].iter().map(|batch| batch.records.len()).collect();
    assert_eq!(rig.pending(), 0);
    assert!(sizes.iter().all(|size| 2 * size < sizes.iter().sum()), "{sizes:?}");
}

#[test]
fn queue_with_only_idle_assignments_wakes_seldom_and_drops_them_on_time() {
    let mut rig = Rig::new("affinity_idle=31s");
    let mut worker = rig.join("w", 1, 1);
    rig.push("a:1");
    let lease = worker.take_one();
    rig.report(&worker, lease.ack_all());
    let (start, mut wakes) = (rig.now, 0);
    while rig.owner("a").is_some() {
        rig.pass(rig.shard.next_wake().unwrap().since(rig.now));
        wakes += 1;
    }
    assert!(wakes < 25, "{wakes}");
    assert!((secs(31)..=ms(31_250)).contains(&rig.now.since(start)));
}
