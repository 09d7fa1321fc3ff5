//! Priorities between keys and within one.

use keylane_core::shard::PullRequest;

use super::rig::*;

#[test]
fn alarm_pulls_its_keys_earlier_events_forward() {
    let mut rig = Rig::new("priority.alarm=9 priority.warning=5 low_priority_share=0%");
    rig.push("a:1 b:1 c:1 c:2:warning b:2:alarm b:3");
    rig.restart();
    assert_eq!(show(&rig.pull()), "b: 1 2 3 | c: 1 2 | a: 1");
}

#[test]
fn with_priority_order_an_alarm_overtakes_and_through_means_position() {
    let mut rig = Rig::new("priority.alarm=9 priority.warning=5 order=priority");
    rig.push("a:1 a:2:warning a:3:alarm a:4 a:5:alarm");
    let lease = rig.pull_one();
    assert_eq!(lease.payloads, ["3", "5", "2", "1", "4"]);
    rig.settle(lease.ack(3));
    rig.restart();
    rig.settle(lease.release(Default::default()));
    assert_eq!(show(&rig.pull()), "a: 1 4");
}

#[test]
fn leased_run_is_never_reordered_and_a_failed_event_keeps_its_place() {
    let mut rig = Rig::new("priority.alarm=9 order=priority");
    rig.push("a:1 a:2 a:3");
    let lease = rig.pull_one();
    rig.push("a:alarm:alarm");
    rig.settle(lease.nack(1, Some(ms(0))));
    rig.restart();
    assert_eq!(show(&rig.pull()), "a: 2 alarm 3");
}

#[test]
fn lower_priorities_keep_their_share_and_take_turns_at_it() {
    for (share, expected) in [("0%", [0, 0, 200]), ("10%", [10, 10, 180]), ("50%", [50, 50, 100])] {
        let mut rig =
            Rig::new(&format!("priority.high=9 priority.middle=4 low_priority_share={share}"));
        rig.checked = false;
        let kinds = ["low", "middle", "high"];
        rig.push(
            &(0..300)
                .flat_map(|n| kinds.map(|kind| format!("{kind}{n}:x:{kind} ")))
                .collect::<String>(),
        );
        let served: Vec<_> = (0..200).map(|_| rig.pull_one().key).collect();
        assert_eq!(
            kinds.map(|kind| served.iter().filter(|key| key.starts_with(kind)).count()),
            expected
        );
    }
}

#[test]
fn worker_with_a_min_priority_takes_only_what_leads_up_to_urgent_events() {
    let mut rig = Rig::new("priority.alarm=9");
    rig.push("slow:1 a:1 a:2:alarm a:3");
    let urgent = PullRequest { min_priority: 5, max_keys: 10, ..pull("fast") };
    let lease = leases(rig.begin_pull(urgent.clone()));
    assert_eq!(show(&lease), "a: 1 2");
    rig.settle(lease[0].ack(2));
    assert_eq!(show(&leases(rig.begin_pull(urgent))), "");
    assert_eq!(show(&rig.pull()), "slow: 1 | a: 3");
}
