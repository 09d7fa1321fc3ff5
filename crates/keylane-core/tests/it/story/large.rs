//! Work that affects every lane is done in slices, and the shard serves other requests in between.

use keylane_core::shard::{Command, DeadSelection};

use super::rig::{Rig, ms, secs, show};

/// More than two slices.
const KEYS: usize = 20_000;

fn large(settings: &str) -> Rig {
    let mut rig = Rig::new(settings);
    rig.checked = false;
    rig.push(&(0..KEYS).map(|key| format!("k{key}:x ")).collect::<String>());
    rig
}

/// Runs a command, and returns its count and how many batches it took.
fn run(rig: &mut Rig, command: Command) -> (u64, usize) {
    let (before, mut answer) = (rig.log.len(), rig.begin_command(command));
    rig.pass(ms(1));
    rig.shard.check_invariants();
    (answer.try_recv().unwrap().unwrap(), rig.log.len() - before)
}

#[test]
fn purge_goes_in_slices_and_spares_what_is_pushed_meanwhile() {
    let mut rig = large("");
    rig.disk_stalled = true;
    let mut purged = rig.begin_command(Command::Purge);
    let mut pushed = rig.begin_push(&[super::rig::event("k19999:later")], None);
    let mut left = Vec::new();
    while rig.commit_one() {
        left.push(rig.pending());
        rig.run();
    }
    assert!(left.windows(2).all(|pair| pair[0].saturating_sub(pair[1]) < 10_000), "{left:?}");
    assert_eq!(
        (purged.try_recv().unwrap(), pushed.try_recv().unwrap().is_ok()),
        (Ok(KEYS as u64), true)
    );
    rig.disk_stalled = false;
    rig.restart();
    assert_eq!(show(&rig.pull()), "k19999: later");
}

#[test]
fn resuming_every_key_and_purging_dead_letters_go_in_slices() {
    let mut rig = large("");
    let fail_all = |rig: &mut Rig| {
        for _ in 0..10 {
            let nacks = rig.pull().iter().flat_map(|lease| lease.give_up().nacks).collect();
            rig.settle(keylane_core::balancer::Settlement { nacks, ..Default::default() });
        }
    };
    fail_all(&mut rig);
    assert_eq!(run(&mut rig, Command::ResumeAll), (KEYS as u64, 4));
    rig.set("on_exhausted=skip");
    rig.pass(ms(1));
    fail_all(&mut rig);
    assert_eq!(run(&mut rig, Command::PurgeDead(DeadSelection::Key("k19999".into()))).0, 1);
    assert_eq!(run(&mut rig, Command::PurgeDead(DeadSelection::All)), (KEYS as u64 - 1, 4));
}

#[test]
fn new_leader_serves_before_it_has_placed_every_lane() {
    let mut rig = large("");
    rig.restart();
    let ready = |rig: &mut Rig| {
        rig.look(|view| view.queue("q").map(|(queue, it)| it.ready_keys(queue)).unwrap())
    };
    assert!((1..KEYS as u64).contains(&ready(&mut rig)));
    rig.pass(secs(1));
    assert_eq!(ready(&mut rig), KEYS as u64);
    rig.shard.check_invariants();
}

#[test]
fn worker_with_many_keys_is_forgotten_once_it_has_lost_them_all() {
    let mut rig = large("");
    let mut worker = rig.join("w", 10_000, 10_000);
    while rig.pending() > 0 {
        let acks = worker.take().iter().flat_map(|lease| lease.ack_all().acks).collect();
        rig.report(&worker, keylane_core::balancer::Settlement { acks, ..Default::default() });
    }
    rig.kill(&worker);
    rig.pass(ms(1));
    assert_eq!(rig.look(|view| view.queue("q").unwrap().1.workers().count()), 0);
    assert_eq!(rig.queue().lanes().count(), 0);
    rig.shard.check_invariants();
}
