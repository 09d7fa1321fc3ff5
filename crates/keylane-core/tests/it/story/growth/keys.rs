//! What a key keeps when it moves, and what it waits for.

use keylane_core::balancer::{ClaimRequest, KeyStatus, Whereabouts};
use keylane_core::catalog::{CatalogChange, Floor};
use keylane_core::ledger::{Code, EventId, NotStored};
use keylane_core::shard::{Command, KeyCommand, NewEvent, PullRequest, Request};

use super::cluster::*;
use crate::story::rig::*;

fn ids(leases: &[Lease]) -> Vec<u64> {
    leases.iter().flat_map(|lease| &lease.ids).map(|id| id.0).collect()
}

#[test]
fn key_keeps_its_order_ids_state_and_attempts_through_two_growths() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 7, 8));
    let mut pushed = cluster.push(&format!("{key}:1 {key}:2 {key}:3"));
    let first = cluster.pull().remove(0);
    cluster.holder(&first).settle(first.ack_with(1, Some("kept")));
    cluster.holder(&first).settle(first.nack(1, Some(ms(1))));

    for (count, payload) in [(2, 4), (8, 5)] {
        cluster.switch_to(count);
        pushed.extend(cluster.push(&format!("{key}:{payload}")));
        cluster.finish_growth();
        cluster.shards.iter_mut().for_each(Rig::restart);
    }
    let pending: Vec<_> = cluster.shards.iter().map(Rig::pending).collect();
    assert_eq!(pending, [0, 0, 0, 0, 0, 0, 0, 4]);
    let lease = cluster.pull().remove(0);
    assert_eq!((&lease.payloads.join(" ")[..], &lease.state[..]), ("2 3 4 5", &b"kept"[..]));
    assert_eq!((lease.attempt, lease.redelivered), (2, 2));
    assert!(pushed.is_sorted() && lease.token > first.token);
    assert_eq!(ids(std::slice::from_ref(&lease)), pushed[1..]);

    // A new leader knows the lease by the same ids, and an ack may be repeated.
    cluster.holder(&lease).settle(lease.ack(1));
    cluster.holder(&lease).restart();
    cluster.holder(&lease).settle(lease.ack(1));
    cluster.holder(&lease).settle(lease.ack_all());
    assert_eq!(cluster.of(&key).pending(), 0);
}

#[test]
fn held_key_with_a_deep_backlog_moves_and_blocks_nobody() {
    let (mut cluster, [held, other, new]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.shards[0].checked = false;
    (0..10).for_each(|_| cluster.shards[0].push_many(&held, 20_000));
    let lease = cluster.pull().remove(0);
    cluster.holder(&lease).settle(lease.give_up());
    cluster.push(&format!("{other}:old"));

    cluster.switch_to(2);
    cluster.shards[1].checked = false;
    cluster.push(&format!("{held}:last {other}:new {new}:first"));
    let mut served = Vec::new();
    while served.len() < 3 {
        served.extend(cluster.work_for(STEP).into_iter().flat_map(|lease| lease.payloads));
    }
    assert!(cluster.shards[0].pending() > 0, "they came while the held key was on its way");
    served.retain(|payload| payload != "first");
    assert_eq!(served, ["old", "new"]);

    cluster.finish_growth();
    assert_eq!((cluster.shards[0].pending(), cluster.shards[1].pending()), (0, 200_001));
    assert_eq!(cluster.of(&held).status(&held), KeyStatus::Held);
    cluster.of(&held).on_key(&held, KeyCommand::Resume);
    let leases = cluster.work_for(secs(2));
    assert!(ids(&leases).len() == 200_001 && ids(&leases).is_sorted());
    assert_eq!(leases.last().unwrap().payloads.last().unwrap(), "last");
    assert_eq!(cluster.shards[1].queue().end_of_oldest_imports(), None, "the table is freed");
}

#[test]
fn key_that_has_stopped_being_served_does_not_wait_for_a_deep_one() {
    let (mut cluster, [slow, deep]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.shards[0].checked = false;
    cluster.push(&format!("{slow}:1"));
    (0..20).for_each(|_| cluster.shards[0].push_many(&deep, 20_000));
    cluster.switch_to(2);
    cluster.shards[1].checked = false;
    let (mut running, others): (Vec<_>, _) =
        cluster.pull().into_iter().partition(|it| it.key == slow);
    others.iter().for_each(|lease| cluster.holder(lease).settle(lease.give_up()));
    cluster.step_until("the first parcel", |it| it.shards[1].pending() > 0);
    let running = running.remove(0);
    cluster.holder(&running).settle(running.ack_all());
    cluster.push(&format!("{slow}:2"));
    while cluster.work_for(STEP).is_empty() {}
    assert!(cluster.shards[0].pending() > 100_000);
}

#[test]
fn limited_tenant_with_many_keys_moves_in_slices() {
    let settings = "concurrency_per_tenant=1";
    let (mut cluster, [tenant]) = (Cluster::new(1, settings), keys_of("t", 1, 2));
    cluster.shards[0].checked = false;
    let keys: Vec<_> = (0..60_000).map(|n| format!("{{{tenant}}}{n}")).collect();
    for keys in keys.chunks(10_000) {
        let events: Vec<_> = keys.iter().map(|key| NewEvent::new(key, b"")).collect();
        cluster.shards[0].try_push(&events, None).unwrap();
    }
    cluster.switch_to(2);
    cluster.shards[1].checked = false;
    assert!(cluster.pull().is_empty());
    cluster.finish_growth();
    assert_eq!([0, 1].map(|at| cluster.shards[at].pending()), [0, 60_000]);
    assert_eq!((cluster.shards[0].queue().lanes().count(), cluster.pull().len()), (0, 1));
}

#[test]
fn pushes_go_on_while_a_child_is_down_before_the_switch() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.push(&format!("{key}:1"));
    let lease = cluster.pull().remove(0);
    cluster.begin_growth(2);
    cluster.pass(ms(200));
    cluster.down = Some(1);
    cluster.pass(ms(200));
    cluster.holder(&lease).settle(lease.ack_all());
    cluster.pass(ms(200));
    cluster.push(&format!("{key}:2"));
    assert_eq!((cluster.payloads(), cluster.count), (vec!["2".to_owned()], 1));
    cluster.down = None;
    cluster.finish_growth();
}

#[test]
fn growth_waits_for_a_lease_from_before_it_and_pauses_nothing() {
    let (mut cluster, [slow, other]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.push(&format!("{slow}:1"));
    let lease = cluster.pull().remove(0);
    cluster.begin_growth(2);
    cluster.push(&format!("{other}:1"));
    assert_eq!((cluster.payloads(), cluster.count), (vec!["1".to_owned()], 1));
    assert_eq!(cluster.waits_for(), Some(format!("a handler is running key {slow:?}")));
    cluster.holder(&lease).settle(lease.ack_all());
    cluster.finish_growth();
}

#[test]
fn key_in_a_handler_moves_when_that_ends_and_only_it_waits() {
    let (mut cluster, [slow, other]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    cluster.push(&format!("{slow}:1"));
    cluster.switch_to(2);
    let lease = cluster.pull().remove(0);
    cluster.push(&format!("{slow}:2 {other}:3"));
    assert_eq!(cluster.payloads(), ["3"]);
    assert_eq!(cluster.shards[1].status(&slow), KeyStatus::Moving);
    assert_eq!(cluster.waits_for(), Some(format!("key {slow:?} is in a handler")));
    assert_eq!(
        cluster.shards[0].command(Command::FindKey(slow.clone())),
        Ok(Whereabouts::Here as u64)
    );

    // The child needs its parent no more for other keys.
    cluster.down = Some(1);
    cluster.shards[1].restart();
    cluster.push(&format!("{other}:4"));
    assert_eq!(cluster.payloads(), ["4"]);

    cluster.down = None;
    cluster.holder(&lease).settle(lease.ack_with(1, Some("late")));
    let next = cluster.work_for(ms(200)).remove(0);
    assert_eq!((&next.payloads[0][..], &next.state[..]), ("2", &b"late"[..]));
    cluster.finish_growth();
    let refusal = cluster.shards[0].command(Command::Key(slow, KeyCommand::Purge)).unwrap_err();
    assert_eq!(refusal.code, Code::Misrouted);
}

#[test]
fn child_that_is_down_delays_no_other_child() {
    let (mut cluster, [stuck], [free]) =
        (Cluster::new(1, ""), keys_of("k", 1, 3), keys_of("k", 2, 3));
    cluster.push(&format!("{stuck}:1 {free}:2"));
    cluster.switch_to(3);
    cluster.down = Some(1);
    cluster.pass(ms(300));
    assert_eq!(
        (cluster.shards[2].pending(), cluster.waits_for().unwrap()),
        (1, "no answer".into())
    );
    assert_eq!(cluster.payloads(), ["1", "2"], "the parent goes on serving the other key");
}

#[test]
fn settings_bans_and_tenants_apply_from_the_first_push() {
    let (mut cluster, [banned, tenant]) =
        (Cluster::new(1, "priority.urgent=3 order=priority"), keys_of("k", 1, 2));
    cluster.shards[0].on_key(&banned, KeyCommand::Ban(None));
    cluster.shards[0].pause_tenant(&tenant, true);
    cluster.push(&format!("{{{tenant}}}a:1 {{{tenant}}}a:2:urgent"));
    cluster.switch_to(2);
    let refused = cluster.push_event(NewEvent::new(&banned, b"")).not_stored;
    assert_eq!(refused, [(0, NotStored::KeyBanned(None))]);
    cluster.push(&format!("{{{tenant}}}a:3:urgent {{{tenant}}}a:4"));
    cluster.finish_growth();
    assert!(cluster.payloads().is_empty());
    assert_eq!(cluster.shards[0].queue().lanes().tenants().overrides().len(), 0);
    assert_eq!(cluster.shards[0].queue().lanes().count(), 0);
    cluster.shards[1].pause_tenant(&tenant, false);
    assert_eq!(cluster.payloads(), ["2", "3", "1", "4"]);
}

#[test]
fn tenants_concurrency_holds_across_its_two_partitions() {
    let (mut cluster, [tenant]) = (Cluster::new(1, "concurrency_per_tenant=1"), keys_of("t", 1, 2));
    cluster.push(&format!("{{{tenant}}}a:1 {{{tenant}}}b:2"));
    cluster.begin_growth(2);
    cluster.step();
    let running = cluster.pull().remove(0);
    cluster.step_until("the switch", |it| it.count == 2);
    cluster.push(&format!("{{{tenant}}}c:3"));
    assert!(cluster.payloads().is_empty());
    cluster.holder(&running).settle(running.ack_all());
    let mut rest = cluster.payloads();
    rest.sort();
    assert_eq!(rest, ["2", "3"]);
}

#[test]
fn newer_event_supersedes_one_that_moves() {
    let (mut cluster, [key]) = (Cluster::new(1, "keep.edit=latest"), keys_of("k", 1, 2));
    cluster.push(&format!("{key}:old:edit {key}:other"));
    cluster.switch_to(2);
    cluster.push(&format!("{key}:new:edit"));
    cluster.finish_growth();
    assert_eq!(cluster.payloads(), ["other", "new"]);
}

#[test]
fn sqs_message_keeps_its_count_of_receives() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    let receive = |rig: &mut Rig| {
        let claim = Some(ClaimRequest { visibility: ms(300), attempt: None, repeat_only: false });
        let mut answer = rig.begin_pull(PullRequest { claim, ..pull("") });
        answer.try_recv().unwrap().unwrap().remove(0).run
    };
    cluster.push(&format!("{key}:1"));
    let first = receive(&mut cluster.shards[0]);
    cluster.grow(2);
    assert!(cluster.now() >= ms(300), "a claim in flight keeps its key");
    let second = receive(&mut cluster.shards[1]);
    assert_eq!((second.events, second.claims[0].receives), (first.events, 2));
}

#[test]
fn dead_letter_stays_and_is_redriven_to_its_keys_new_partition() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    let pushed = cluster.push(&format!("{key}:stays {key}:moves"));
    cluster.shards[0].on_key(&key, KeyCommand::Skip);
    cluster.grow(2);
    assert_eq!(cluster.shards[1].on_key(&key, KeyCommand::Skip), pushed[1]);
    for (rig, id) in cluster.shards.iter_mut().zip(pushed) {
        let local = rig.queue().dead_letter_id(id);
        assert_eq!(rig.redrive(vec![local]), 1);
    }
    assert_eq!(cluster.payloads(), ["moves", "stays"]);
    assert_eq!(cluster.shards[0].counters().delivered, 0);
}

#[test]
fn damaged_payload_holds_its_key_until_it_is_replaced() {
    let (mut cluster, [key, other]) = (Cluster::new(1, ""), keys_of("k", 1, 2));
    let pushed = cluster.push(&format!("{key}:1 {key}:bad {key}:3 {other}:4"));
    let bad = cluster.shards[0].queue().own_id(pushed[1]);
    cluster.shards[0].damaged.push(bad);
    cluster.switch_to(2);
    cluster.pass(ms(300));
    assert_eq!(cluster.payloads(), ["4"]);
    assert_eq!(cluster.waits_for(), Some(format!("key {key:?} has a payload that cannot be read")));
    cluster.shards[0].replace(EventId(pushed[1]), &format!("{key}:2")).unwrap();
    cluster.shards[0].restart();
    cluster.finish_growth();
    let leases = cluster.work_for(ms(100));
    assert_eq!((show(&leases), ids(&leases)), (format!("{key}: 1 2 3"), pushed[..3].to_vec()));
}

#[test]
fn deleting_another_queue_does_not_use_up_the_numbers_of_one_that_has_grown() {
    let (mut cluster, [key]) = (Cluster::new(1, ""), keys_of("k", 0, 8));
    cluster.grow(8);
    let before = cluster.push(&format!("{key}:1"))[0];
    let first = cluster.pull().remove(0);
    let raise = CatalogChange::RaiseFloor(Floor { id: 1 << 50, token: 1 << 50 });
    cluster.shards[0].begin(|reply| Request::ChangeCatalog(raise, reply));
    cluster.holder(&first).settle(first.ack_all());
    cluster.shards[0].restart();
    assert_eq!(cluster.push(&format!("{key}:2"))[0], before + 8);
    let second = cluster.pull().remove(0);
    assert!((first.token.0 + 1..1 << 30).contains(&second.token.0), "{second:?}");
    cluster.holder(&second).settle(second.ack_all());
}

#[test]
fn shard_keeps_no_memory_for_a_deep_key_that_has_passed_through_it() {
    let (mut cluster, [staying], [passing]) =
        (Cluster::new(1, ""), keys_of("s", 1, 4), keys_of("p", 3, 4));
    cluster.shards[0].checked = false;
    cluster.push(&format!("{staying}:1"));
    cluster.shards[0].push_many(&passing, 20_000);
    for count in [2, 4] {
        cluster.switch_to(count);
        cluster.finish_growth();
    }
    assert_eq!((cluster.shards[1].pending(), cluster.shards[3].pending()), (1, 20_000));
    let memory = cluster.shards[1].queue().memory();
    assert!(memory < 20_000, "{memory} bytes");
    let leases = cluster.work_for(secs(2));
    assert_eq!(ids(&leases).len(), 20_001);
}
