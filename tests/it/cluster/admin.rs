//! Admin calls that a follower forwards to the controller, for a queue whose shards are led by all the nodes.

use std::collections::BTreeSet;

use bytes::Bytes;
use keylane::{
    Client,
    admin::HistoryFilter,
    proto::{self as pb, admin_service_client::AdminServiceClient},
};

use super::harness::TestCluster;
use crate::{
    shards::{
        Calls, QUEUE,
        admin::{check_changes, check_dead_letters, check_lists},
        keys_of,
    },
    support::eventually,
};

/// Creates the queue anew with four shards, and returns calls that go to a node that is not the controller.
async fn through_a_follower(cluster: &TestCluster) -> Calls {
    let follower = cluster.others(cluster.settled(3).await)[0];
    let admin = Client::connect(&cluster.addresses[follower]).await.unwrap().admin();
    _ = admin.delete_queue(QUEUE).await;
    let calls = Calls { channel: cluster.channel(follower), admin };
    calls.create(4, &[]).await;
    let leaders: BTreeSet<_> =
        cluster.placed().await.into_iter().map(|shard| shard.leader).collect();
    assert_eq!(leaders.len(), 3);
    calls
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_on_other_nodes_answer_as_local_ones_do() {
    let cluster = TestCluster::start(&[]).await;
    check_lists(&through_a_follower(&cluster).await).await;
    check_changes(&through_a_follower(&cluster).await).await;
    check_dead_letters(&through_a_follower(&cluster).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn change_is_recorded_once_with_its_client_however_many_nodes_it_passes() {
    let cluster = TestCluster::start(&[]).await;
    let calls = through_a_follower(&cluster).await;
    let mut service = AdminServiceClient::new(calls.channel.clone());
    service.pause_queue(pb::PauseQueueRequest { queue: QUEUE.into() }).await.unwrap();
    for key in (0..4).flat_map(|index| keys_of(index, 4).next()) {
        let request = pb::BanKeyRequest { queue: QUEUE.into(), key, duration: None };
        service.ban_key(request).await.unwrap();
    }

    let actions = eventually("the history", async || {
        let entries = calls.admin.history(QUEUE, HistoryFilter::default()).all().await.ok()?;
        let actions = entries.into_iter().filter(|entry| !entry.actor.is_empty());
        let actions: Vec<_> = actions.map(|entry| (entry.kind, entry.actor)).collect();
        Some(actions).filter(|actions| actions.len() >= 6)
    });
    let (kinds, actors): (Vec<_>, Vec<_>) = actions.await.into_iter().unzip();
    let expected = ["ban-key", "ban-key", "ban-key", "ban-key", "pause-queue", "create-queue"];
    assert_eq!(kinds, expected);
    assert_eq!(actors, ["127.0.0.1 via 127.0.0.1"; 6]);
}

#[tokio::test(flavor = "multi_thread")]
async fn replaced_payloads_of_every_shard_outlive_a_node() {
    let mut cluster = TestCluster::start(&[]).await;
    let calls = through_a_follower(&cluster).await;
    let keys: Vec<_> = (0..4).flat_map(|index| keys_of(index, 4).next()).collect();
    let ids = calls.push(&keys).await;
    for (key, id) in keys.iter().zip(&ids) {
        calls.admin.replace_event(QUEUE, key, *id, format!("new {key}")).await.unwrap();
    }
    let victim = cluster.leaders().await[0];
    cluster.nodes[victim].kill().await;

    let calls = cluster.calls(cluster.others(victim)[0]).await;
    let leases = calls.hold(4).await;
    let events = leases.iter().map(|it| (it.events[0].id, it.events[0].payload.clone()));
    let expected = ids.into_iter().zip(keys.iter().map(|key| Bytes::from(format!("new {key}"))));
    assert_eq!(events.collect::<BTreeSet<_>>(), expected.collect::<BTreeSet<_>>());
}
