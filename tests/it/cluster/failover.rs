//! Losing the leader loses nothing, and any node takes any request.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use keylane::{
    Delivery, Event, Stop,
    admin::KeyStatus,
    proto::{self as pb, Acks, worker_service_client::WorkerServiceClient},
};
use rustix::process::Signal;
use tonic::Code;

use super::harness::{QUEUE, TestCluster, payloads, served};
use crate::support::{calls::OpenWorker, eventually, within};

/// With this setting a new leader ends the old leader's leases at once, and only fencing tokens keep their holders out.
const AT_ONCE: (&str, &str) = ("handover", "on-disconnect");

#[tokio::test]
async fn any_node_takes_any_call() {
    let cluster = TestCluster::start(&[]).await;
    for node in 0..3 {
        cluster.push(node, "k", &node.to_string()).await;
    }
    let followers = cluster.others(cluster.settled(3).await);
    let lease = cluster.pull(followers[0]).await;
    assert_eq!(payloads(&lease), ["0", "1", "2"]);
    assert!(cluster.try_ack(followers[1], &lease).await.unwrap());

    let refusal = cluster.try_push(followers[0], &"k".repeat(2000), "x", Acks::Quorum).await;
    assert_eq!(refusal.unwrap_err().code(), Code::InvalidArgument);
    let large = "x".repeat(900_000);
    cluster.push(followers[0], "k", &large).await;
    assert_eq!(payloads(&cluster.pull(followers[1]).await), [large]);
}

#[tokio::test]
async fn new_leader_keeps_attempts_holds_dedup_and_state_and_fences_old_tokens() {
    let mut cluster = TestCluster::start(&[]).await;
    let (old, admin) = (cluster.settled(3).await, cluster.client().admin());
    let settings = [("max_attempts", "2"), ("retry_min", "1ms"), ("hold_retry", "off"), AT_ONCE];
    admin.create_queue(QUEUE, &settings).await.unwrap();
    let fail = async || {
        let lease = cluster.pull(old).await;
        let (key, id) = (lease.key, lease.events[0].id);
        let nacks = vec![pb::Nack { key, token: lease.token, id, ..Default::default() }];
        let request = pb::NackRequest { queue: QUEUE.into(), nacks };
        WorkerServiceClient::new(cluster.channel(old)).nack(request).await.unwrap();
    };
    cluster.push(old, "held", "h").await;
    fail().await;
    fail().await;
    let first = cluster.push(old, "k", "1").await;
    cluster.push(old, "k", "2").await;
    let mut lease = cluster.pull(old).await;
    lease.events.truncate(1);
    assert!(cluster.try_ack(old, &lease).await.unwrap());
    let release = pb::Release { key: "k".into(), token: lease.token, ..Default::default() };
    let request = pb::ReleaseRequest { queue: QUEUE.into(), leases: vec![release] };
    WorkerServiceClient::new(cluster.channel(old)).release(request).await.unwrap();
    fail().await;
    let stale = cluster.pull(old).await;

    cluster.nodes[old].kill().await;
    let node = cluster.others(old)[0];
    let again = cluster.push(node, "k", "1").await;
    assert_eq!((again.duplicate, again.id), (true, first.id));
    assert!(!served(async || cluster.try_ack(node, &stale).await).await);
    let lease = cluster.pull(node).await;
    assert_eq!((payloads(&lease), lease.events[0].attempt), (vec!["2"], 2));
    assert_eq!(lease.state, "acked");
    assert!(lease.token > stale.token);
    assert_eq!(admin.key(QUEUE, "held").await.unwrap().status(), KeyStatus::Held);
}

#[tokio::test]
async fn pulled_lease_outlives_its_leader_and_holds_up_no_other_key() {
    let mut cluster = TestCluster::start(&[]).await;
    let old = cluster.settled(3).await;
    let settings = [("handover", "after-grace"), ("lease_timeout", "10m")];
    cluster.client().admin().create_queue(QUEUE, &settings).await.unwrap();
    cluster.push(old, "leased", "1").await;
    let lease = cluster.pull(old).await;
    cluster.push(old, "free", "2").await;

    cluster.nodes[old].kill().await;
    let node = cluster.others(old)[0];
    assert_eq!(cluster.pull(node).await.key, "free");
    assert!(served(async || cluster.try_ack(node, &lease).await).await);
}

#[tokio::test]
async fn leader_that_is_cut_off_confirms_nothing_and_has_the_lower_tokens() {
    let cluster = TestCluster::start(&[]).await;
    cluster.client().admin().create_queue(QUEUE, &[AT_ONCE]).await.unwrap();
    for (round, (sending, receiving)) in
        [(true, true), (true, false), (false, true)].iter().enumerate()
    {
        let old = cluster.settled(3).await;
        let payload = format!("kept {round}");
        cluster.push(old, "k", &payload).await;
        let stale = cluster.pull(old).await;
        cluster.isolate(old, *sending, *receiving);

        let pushed = cluster.try_push(old, "k", "in doubt", Acks::Quorum).await;
        assert_eq!(pushed.unwrap_err().code(), Code::Unavailable);
        let node = cluster.others(old)[0];
        cluster.successor(node, old).await;
        let lease = cluster.pull(node).await;
        assert!(lease.token > stale.token);
        assert_eq!(payloads(&lease)[0], payload);

        let refusal = cluster.try_ack(old, &stale).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
        assert!(cluster.try_ack(node, &lease).await.unwrap());
        cluster.isolate(old, false, false);
    }
}

#[tokio::test]
async fn paused_leader_wakes_up_powerless_and_streams_through_others_end() {
    let cluster = TestCluster::start(&[]).await;
    cluster.client().admin().create_queue(QUEUE, &[AT_ONCE]).await.unwrap();
    let old = cluster.settled(3).await;
    let node = cluster.others(old)[0];
    cluster.push(old, "k", "1").await;
    let stale = cluster.pull(old).await;
    let mut worker = OpenWorker::greeted(cluster.channel(node), QUEUE, None).await;

    cluster.nodes[old].signal(Signal::STOP);
    let ended = within("the stream to end", worker.responses.message()).await;
    assert_eq!(ended.unwrap_err().code(), Code::Unavailable);
    cluster.successor(node, old).await;
    let lease = cluster.pull(node).await;
    // This call is queued when the old leader resumes, still believing that it leads.
    let (accepted, ()) = tokio::join!(cluster.try_ack(old, &stale), async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        cluster.nodes[old].signal(Signal::CONT);
    });
    assert!(!accepted.unwrap_or(false));
    assert!(lease.token > stale.token);
    assert!(served(async || cluster.try_ack(old, &lease).await).await);
}

#[tokio::test]
async fn without_a_majority_calls_fail_with_the_reason_and_resume_with_one() {
    let mut cluster = TestCluster::start(&[]).await;
    let leader = cluster.settled(3).await;
    let others = cluster.others(leader);
    cluster.push(leader, "k", "1").await;
    for lost in [[others[0], others[1]], [leader, others[1]]] {
        let left = (0..3).find(|node| !lost.contains(node)).unwrap();
        for node in lost {
            cluster.nodes[node].kill().await;
        }
        eventually("the reason", async || {
            let refusal = cluster.try_push(left, "k", "2", Acks::Quorum).await.unwrap_err();
            assert_eq!(refusal.code(), Code::Unavailable);
            refusal.message().contains("no majority").then_some(())
        })
        .await;
        assert!(cluster.command(left, &["status"]).await.unwrap().contains("no majority"));
        for node in lost {
            cluster.restart(node).await;
        }
        cluster.push(left, "k", "2").await;
    }
    assert_eq!(payloads(&cluster.pull(0).await), ["1", "2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn rolling_restart_under_load_fails_no_call_and_repeats_no_push() {
    restart_each_node_under_load(&[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rolling_restart_under_load_repeats_no_push_to_four_shards() {
    restart_each_node_under_load(&[("shards", "4")]).await;
}

async fn restart_each_node_under_load(settings: &[(&str, &str)]) {
    let mut cluster = TestCluster::start(&[]).await;
    let (client, stop, done) = (cluster.client(), Stop::new(), Stop::new());
    client.admin().create_queue(QUEUE, settings).await.unwrap();
    // For each key, the ids and numbers that were handled for the first time.
    let handled = Arc::new(Mutex::new(BTreeMap::<String, BTreeMap<u64, u64>>::new()));
    let (record, worker) = (handled.clone(), client.worker(QUEUE).stop_with(stop.clone()));
    let working = tokio::spawn(worker.run(move |event: Delivery| {
        let mut handled = record.lock().unwrap();
        let lane = handled.entry(event.key().into()).or_default();
        if !lane.contains_key(&event.id()) {
            assert!(lane.keys().last() < Some(&event.id()), "an event was overtaken");
            lane.insert(event.id(), event.json().unwrap());
        }
        async { Ok(()) }
    }));
    let (producer, enough) = (client.producer(QUEUE).build(), done.clone());
    let producing = tokio::spawn(async move {
        for round in 0u64.. {
            let events = (0..10).map(|key| Event::new(key.to_string(), round.to_string()));
            for confirmation in
                futures_util::future::join_all(events.map(|it| producer.send(it))).await
            {
                confirmation.unwrap().await.unwrap();
            }
            tokio::select! {
                () = enough.draining() => return round + 1,
                () = tokio::time::sleep(Duration::from_millis(5)) => {}
            }
        }
        unreachable!()
    });

    let count = || handled.lock().unwrap().values().map(BTreeMap::len).sum::<usize>();
    let first = cluster.settled(3).await;
    for node in [first].into_iter().chain(cluster.others(first)) {
        let before = count();
        eventually("work to go on", async || (count() > before).then_some(())).await;
        assert!(cluster.nodes[node].terminate().await.success());
        client.admin().queue(QUEUE).await.unwrap();
        cluster.restart(node).await;
        cluster.settled(3).await;
    }
    done.drain();
    let rounds = within("the producer", producing).await.unwrap();
    eventually("all to be handled", async || (count() >= 10 * rounds as usize).then_some(())).await;
    stop.drain();
    within("the worker", working).await.unwrap().unwrap();
    for lane in handled.lock().unwrap().values() {
        assert!(lane.values().copied().eq(0..rounds));
    }
    assert!(cluster.nodes[first].log().contains("handed over"));
}
