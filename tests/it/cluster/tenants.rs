//! Limits, timers and schedules through the loss of a node.

use std::{collections::BTreeMap, time::Duration};

use keylane::proto as pb;

use super::harness::{TestCluster, served};
use crate::{
    shards::{
        QUEUE, ack_of, keys_of,
        timers::{schedule, timed},
    },
    support::eventually,
};

#[tokio::test(flavor = "multi_thread")]
async fn concurrency_holds_when_the_shard_that_keeps_it_loses_its_leader() {
    let mut cluster = TestCluster::start(&[]).await;
    let settings = [("concurrency_per_queue", "2"), ("lease_timeout", "1h")];
    cluster.calls(0).await.create(3, &settings).await;
    let lender = cluster.leaders().await[0];
    let calls = cluster.calls(cluster.others(lender)[0]).await;
    calls.push((0..3).flat_map(|shard| keys_of(shard, 3).take(2))).await;
    let mut held = calls.hold(2).await;
    cluster.nodes[lender].kill().await;
    for _ in 0..4 {
        let pull = pb::PullRequest { queue: QUEUE.into(), max_keys: 9, ..Default::default() };
        let more = served(async || calls.service().pull(pull.clone()).await).await.into_inner();
        assert_eq!((held.len(), more.leases.len()), (2, 0));
        let ack = pb::AckRequest { queue: QUEUE.into(), acks: vec![ack_of(&held.remove(0))] };
        served(async || calls.service().ack(ack.clone()).await).await;
        held.extend(calls.hold(1).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn timers_and_occurrences_fire_once_through_a_failover() {
    let mut cluster = TestCluster::start(&[]).await;
    cluster.calls(0).await.create(3, &[("lease_timeout", "500ms")]).await;
    let victim = cluster.leaders().await[0];
    let calls = cluster.calls(cluster.others(victim)[0]).await;
    let key = keys_of(0, 3).next().unwrap();
    calls.admin.call(schedule("tick", "* * * * * *", &key)).await.unwrap();
    let timers = (0..200).map(|n| timed(&format!("timer{n}"), "t", Duration::from_millis(10 * n)));
    calls.try_push(timers.collect()).await.unwrap();
    cluster.nodes[victim].kill().await;

    // A repeated delivery has the same id, and a second firing would have another.
    let (mut timers, mut occurrences) = (BTreeMap::new(), BTreeMap::new());
    eventually("every timer, and three occurrences", async || {
        let leases = calls.hold(1).await;
        for (lease, event) in
            leases.iter().flat_map(|it| it.events.iter().map(move |event| (it, event)))
        {
            let first = match lease.key == key {
                true => occurrences.entry(event.push_time.unwrap().seconds).or_insert(event.id),
                false => timers.entry(lease.key.clone()).or_insert(event.id),
            };
            assert_eq!(*first, event.id);
        }
        let ack = pb::AckRequest { queue: QUEUE.into(), acks: leases.iter().map(ack_of).collect() };
        served(async || calls.service().ack(ack.clone()).await).await;
        (timers.len() == 200 && occurrences.len() >= 3).then_some(())
    })
    .await;
}
