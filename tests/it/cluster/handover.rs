//! The Rust worker keeps its leases when a node fails.

use std::time::{Duration, Instant};

use keylane::Client;
use rustix::process::Signal;

use super::harness::{QUEUE, TestCluster};
use crate::{
    sdk::runs::{LONG_GRACE, Runs},
    support::eventually,
};

#[tokio::test(flavor = "multi_thread")]
async fn handlers_go_on_while_their_leader_fails() {
    run_through_a_failover("1").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_go_on_while_the_leader_of_one_of_their_shards_fails() {
    run_through_a_failover("3").await;
}

/// A new cluster takes a `handover_grace` only once its nodes have announced their versions.
async fn create_queue(client: &Client, shards: &str, settings: &[(&str, &str)]) {
    let admin = client.admin();
    admin.create_queue(QUEUE, &[("shards", shards)]).await.unwrap();
    eventually("the settings", async || admin.update_queue(QUEUE, settings).await.ok()).await;
}

async fn run_through_a_failover(shards: &str) {
    let mut cluster = TestCluster::start(&[]).await;
    let (client, runs) = (cluster.client(), Runs::default());
    create_queue(&client, shards, &LONG_GRACE).await;
    cluster.placed().await;
    for payload in ["slow", "next"] {
        Runs::push(&client, Runs::keys("k", 12), payload).await;
    }
    let _busy = runs.start(client.worker(QUEUE));
    runs.started(12).await;
    let _idle = runs.start(client.worker(QUEUE));

    let leader = cluster.settled(3).await;
    cluster.nodes[leader].kill().await;
    // These start only once the new leader grants leases.
    Runs::push(&client, Runs::keys("other", 12), "").await;
    runs.started(24).await;
    runs.finish_with_no_repeat(&client.admin(), 36).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn stopped_node_costs_no_worker_its_leases() {
    let cluster = TestCluster::start(&[]).await;
    let (client, runs) = (cluster.client(), Runs::default());
    create_queue(&client, "3", &[("handover_grace", "20s")]).await;
    let stopped = cluster.placed().await.remove(0).leader.unwrap();
    let node = cluster.addresses.iter().position(|address| *address == stopped).unwrap();
    let healthy = cluster.addresses[cluster.others(node)[0]].clone();
    Runs::push(&client, Runs::keys("k", 24), "slow").await;

    // The second worker goes to the node that will stop, as it knows no other address for a leader's.
    let alias = healthy.replace("127.0.0.1", "localhost");
    let mut workers = Vec::new();
    for addresses in [healthy.clone(), format!("{stopped},{alias}")] {
        let client = Client::builder(addresses).connect_lazy().unwrap();
        workers.push(runs.start(client.worker(QUEUE).concurrency(12).max_inbox(12)));
    }
    let running = runs.started(24).await;
    cluster.nodes[node].signal(Signal::STOP);
    let later = Instant::now() + Duration::from_secs(20);
    let renewed = async || {
        assert!(running.iter().all(|run| !run.event.is_lost()));
        running.iter().all(|run| run.event.deadline() > Some(later)).then_some(())
    };
    eventually("every lease to be renewed", renewed).await;
    let admin = Client::connect(healthy).await.unwrap().admin();
    runs.finish_with_no_repeat(&admin, 24).await;
}
