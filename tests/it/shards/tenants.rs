//! Tenants and the limits of a queue, over several shards.

use std::time::Duration;

use futures_util::FutureExt;
use keylane::{
    Client, Delivery,
    proto::{self as pb, KeyStatus, Limit, TenantOrder},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Calls, QUEUE, ack_of, keys_of, sharded};
use crate::support::{Process, calls::http_get, eventually, within};

impl Calls {
    async fn ranked(&self, order: TenantOrder, page_size: u32) -> Vec<String> {
        let (queue, order) = (QUEUE.into(), order.into());
        let request = pb::ListTenantsRequest { queue, order, page_size, ..Default::default() };
        self.admin.call(request).await.unwrap().tenants.into_iter().map(|it| it.name).collect()
    }

    /// Reads a list in pages of one item.
    pub async fn list_one_by_one<R: pb::Paged>(&self, request: R) -> Vec<R::Item> {
        let (mut all, mut token) = (Vec::new(), String::new());
        loop {
            let page = self.admin.call(request.clone().with_page(1, token)).await.unwrap();
            let (items, next) = R::split_page(page);
            all.extend(items);
            if next.is_empty() {
                return all;
            }
            token = next;
        }
    }

    /// Pulls until it holds `count` leases.
    pub async fn hold(&self, count: usize) -> Vec<pb::Lease> {
        let mut held = Vec::new();
        eventually("leases", async || {
            let wait = Duration::from_secs(1).try_into().ok();
            let pull =
                pb::PullRequest { queue: QUEUE.into(), max_keys: 100, wait, ..Default::default() };
            held.extend(self.service().pull(pull).await.ok()?.into_inner().leases);
            (held.len() >= count).then_some(())
        })
        .await;
        held
    }
}

#[tokio::test]
async fn tenants_are_listed_and_ranked_over_all_shards() {
    let (_server, calls) = sharded(4, &[]).await;
    calls.push(["{old}1"]).await;
    let has_age = async || {
        let age = calls.admin.tenant(QUEUE, "old").await.unwrap().oldest_age?;
        (Duration::try_from(age).ok()? > Duration::from_millis(5)).then_some(())
    };
    eventually("the sweep", has_age).await;
    calls
        .push([
            "{deep}1", "{deep}2", "{deep}2", "deep", "plain", "plain", "plain", "{fast}1",
            "{fast}2", "",
        ])
        .await;
    calls.admin.update_tenant(QUEUE, "{empty}", &[("weight", "7")]).await.unwrap();
    assert_eq!(calls.ranked(TenantOrder::Backlog, 3).await, ["deep", "plain", "fast"]);
    assert_eq!(calls.ranked(TenantOrder::Age, 1).await, ["old"]);

    let request = pb::ListTenantsRequest { queue: QUEUE.into(), ..Default::default() };
    let all = calls.list_one_by_one(request).await;
    let mut names: Vec<_> = all.iter().map(|it| (&*it.name, it.pending, it.keys)).collect();
    names.sort();
    assert_eq!(
        names,
        [("deep", 4, 3), ("empty", 0, 0), ("fast", 2, 2), ("old", 1, 1), ("plain", 3, 1)]
    );

    for paused in ["deep", "plain"] {
        calls.admin.pause_tenant(QUEUE, paused).await.unwrap();
    }
    assert_eq!(calls.hold(4).await.len(), 4);
    assert_eq!(calls.ranked(TenantOrder::Rate, 2).await, ["fast", "old"]);
    let key = calls.admin.key(QUEUE, "{deep}1").await.unwrap();
    assert_eq!(
        (key.status(), key.limit(), &*key.tenant),
        (KeyStatus::Limited, Limit::TenantPaused, "deep")
    );
}

#[tokio::test]
async fn only_the_largest_tenants_have_metrics() {
    let server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    calls.create(3, &[]).await;
    let keys =
        (1..=30).flat_map(|tenant| (0..tenant).map(move |key| format!("{{t{tenant}}}{key}")));
    calls.push(keys.chain((0..99).map(|key| format!("{{a\"\n}}{key}")))).await;
    let metrics = http_get(server.http_address(), "/metrics", &[]).await.body;
    let series: Vec<_> =
        metrics.lines().filter(|it| it.starts_with("keylane_tenant_pending_events")).collect();
    assert_eq!(series.len(), 10);
    for end in [r#"tenant="t22"} 22"#, r#"tenant="a%22%0A"} 99"#] {
        assert!(series.iter().any(|it| it.ends_with(end)), "{series:?}");
    }
    assert!(metrics.contains(r#"keylane_tenants{queue="q"} 31"#));
}

#[tokio::test]
async fn concurrency_of_a_queue_holds_over_its_shards() {
    let (_server, calls) = sharded(8, &[("concurrency_per_queue", "3")]).await;
    calls.push(keys_of(5, 8).take(6).chain(keys_of(2, 8).take(1))).await;
    let mut held = calls.hold(3).await;
    for _ in 0..4 {
        assert_eq!((held.len(), calls.pull(100, Duration::ZERO).await.len()), (3, 0));
        assert_eq!(calls.ack(vec![ack_of(&held.remove(0))]).await, [0; 0]);
        held.extend(calls.hold(1).await);
    }
}

#[tokio::test]
async fn throttle_stops_every_shard_until_the_queue_is_resumed() {
    let (_server, calls) = sharded(4, &[]).await;
    calls.push(keys_of(1, 4).take(1)).await;
    let lease = calls.hold(1).await.remove(0);
    let (delay, scope) = (Duration::from_secs(3600).try_into().ok(), pb::DelayScope::Queue.into());
    let leases = vec![pb::Release {
        key: lease.key,
        token: lease.token,
        delay,
        scope,
        ..Default::default()
    }];
    calls.service().release(pb::ReleaseRequest { queue: QUEUE.into(), leases }).await.unwrap();
    for key in (0..4).flat_map(|shard| keys_of(shard, 4).nth(1)) {
        calls.push([&key]).await;
        let limit = async || calls.admin.key(QUEUE, &key).await.unwrap().limit();
        eventually("the throttle", async || (limit().await == Limit::QueueThrottled).then_some(()))
            .await;
    }
    assert_eq!(calls.pull(100, Duration::ZERO).await, []);
    calls.admin.resume_queue(QUEUE).await.unwrap();
    assert_eq!(calls.drain().await.len(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_that_keep_every_handler_busy_leave_room_for_another_shards_key() {
    let (server, calls) = sharded(2, &[]).await;
    let (hot, other): (Vec<_>, _) =
        (keys_of(0, 2).take(4).collect(), keys_of(1, 2).next().unwrap());
    calls.push(hot.iter().cycle().take(40_000)).await;
    let (sender, mut handled) = tokio::sync::mpsc::unbounded_channel();
    let worker = Client::connect(server.address()).await.unwrap().worker(QUEUE).concurrency(4);
    let _worker = AbortOnDropHandle::new(tokio::spawn(worker.run(move |event: Delivery| {
        _ = sender.send(event.key().to_owned());
        // A handler that takes time, so that the leases are extended before they end.
        tokio::time::sleep(Duration::from_millis(1)).map(Ok)
    })));
    for _ in 0..1000 {
        within("an event", handled.recv()).await;
    }
    calls.push([&other]).await;
    let mut ahead = 0;
    while within("an event", handled.recv()).await.unwrap() != other {
        ahead += 1;
        assert!(ahead < 20_000, "the other shard's key waits for the whole backlog");
    }
}
