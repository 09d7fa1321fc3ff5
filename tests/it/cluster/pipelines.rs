//! A pipeline over several nodes, while they and its worker are killed.

use std::{collections::BTreeMap, time::Duration};

use keylane::Event;
use tokio::task::JoinSet;

use super::harness::TestCluster;
use crate::{
    shards::QUEUE,
    support::{eventually, within},
};

const KEYS: u32 = 40;
const ROUND_EVENTS: u32 = 300;
const ROUNDS: u32 = 3;

#[tokio::test(flavor = "multi_thread")]
async fn each_emitted_event_arrives_once_and_in_order_while_leaders_and_workers_die() {
    let mut cluster = TestCluster::start(&[]).await;
    let (client, calls) = (cluster.client(), cluster.calls(0).await);
    calls
        .create(3, &[("handover_grace", "1s"), ("max_attempts", "1000"), ("retry_max", "100ms")])
        .await;
    calls
        .admin
        .create_queue("split", &[("shards", "2"), ("fan_out", "wide,narrow")])
        .await
        .unwrap();
    calls.admin.create_queue("wide", &[("shards", "3")]).await.unwrap();
    let (producer, admin) = (client.producer(QUEUE).build(), client.admin());

    let (mut workers, mut pushed) = (JoinSet::new(), BTreeMap::<_, Vec<_>>::new());
    for round in 0..ROUNDS {
        // Aborting a worker drops its connection with acks in flight.
        workers.abort_all();
        workers.spawn(client.worker(QUEUE).concurrency(4).run(async |event| {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Ok(event.emit("split", event.key(), event.payload().clone())?)
        }));
        for number in round * ROUND_EVENTS..(round + 1) * ROUND_EVENTS {
            let key = format!("k{}", number % KEYS);
            drop(producer.send(Event::new(&key, number.to_string())).await.unwrap());
            pushed.entry(key).or_default().push(number.to_string());
        }
        let arrived = u64::from(round * ROUND_EVENTS + fastrand::u32(..ROUND_EVENTS / 2));
        eventually("some of the round's events", async || {
            admin.queue("wide").await.ok().filter(|it| it.pending > arrived)
        })
        .await;
        // Every node leads some partitions of the sources and some of the targets.
        let victim = round as usize % 3;
        cluster.nodes[victim].kill().await;
        cluster.restart(victim).await;
    }
    within("the producer", producer.close()).await.unwrap();
    for queue in [QUEUE, "split"] {
        eventually("a drained queue", async || {
            admin.queue(queue).await.ok().filter(|it| it.pending + it.outbox == 0)
        })
        .await;
    }
    let calls = cluster.calls(cluster.settled(3).await).await;
    for target in ["wide", "narrow"] {
        assert!(calls.lanes_of(target).await == pushed, "{target} differs from what was pushed");
    }
}
