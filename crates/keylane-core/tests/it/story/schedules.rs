//! Schedules. The rig's clock starts on a full hour.

use keylane_core::ledger::{Refusal, Schedule};
use keylane_core::shard::Command;

use super::rig::*;

fn create(rig: &mut Rig, name: &str, cron: &str, key: &str) -> Result<u64, Refusal> {
    rig.command(Command::CreateSchedule(Box::new(Schedule {
        name: name.into(),
        cron: cron.into(),
        zone: "UTC".into(),
        key: key.into(),
        kind: String::new(),
        payload: name.to_owned().into(),
    })))
}

#[test]
fn each_occurrence_fires_once_even_if_the_leader_fails_as_it_fires() {
    let mut rig = Rig::new("");
    create(&mut rig, "tick", "* * * * *", "a").unwrap();
    for stalled in [false, true, false] {
        rig.pass(secs(59));
        assert_eq!(rig.pending(), 0);
        rig.disk_stalled = stalled;
        rig.pass(secs(1));
        rig.restart();
        assert_eq!(rig.take_all(), "a: tick");
    }
    assert_eq!(rig.command(Command::DeleteSchedule("tick".into())), Ok(1));
    rig.restart();
    rig.pass(secs(600));
    assert_eq!(rig.pending(), 0);
}

#[test]
fn occurrences_that_were_missed_fire_once_in_all() {
    let mut rig = Rig::new("");
    create(&mut rig, "tick", "* * * * *", "a").unwrap();
    rig.now = rig.now + secs(3630);
    rig.restart();
    rig.pass(secs(29));
    assert_eq!(rig.take_all(), "a: tick");
    rig.pass(secs(1));
    assert_eq!(rig.take_all(), "a: tick");
}

#[test]
fn occurrence_waits_for_room_in_its_lane_and_holds_up_no_other_schedule() {
    let mut rig = Rig::new("max_pending_per_key=1");
    create(&mut rig, "full", "0 * * * *", "a").unwrap();
    create(&mut rig, "free", "0 * * * *", "b").unwrap();
    rig.push("a:1");
    rig.pass(secs(3610));
    assert_eq!(rig.log.iter().map(|batch| batch.body_count()).sum::<u64>(), 2);
    assert_eq!(rig.take_all(), "a: 1 | b: free");
    rig.pass(secs(10));
    assert_eq!(rig.take_all(), "a: full");
}

#[test]
fn name_belongs_to_one_schedule() {
    let mut rig = Rig::new("");
    create(&mut rig, "tick", "* * * * *", "a").unwrap();
    create(&mut rig, "tick", "* * * * *", "a").unwrap();
    let refusal = create(&mut rig, "tick", "0 * * * *", "a").unwrap_err();
    assert!(refusal.message.contains("schedule delete"), "{refusal}");
    assert_eq!(rig.queue().schedules().count(), 1);
}
