//! Throttles, and the admin client's methods for tenants.

use keylane::admin::{KeyStatus, Limit, TenantOrder};

use super::*;

/// Pushes an event for each key, with that key as its payload.
async fn push(setup: &Setup, keys: &[&str]) {
    let producer = setup.client.producer(QUEUE).build();
    producer.send_batch(keys.iter().map(|key| Event::new(*key, key.to_string()))).await.unwrap();
    within("the push", producer.close()).await.unwrap();
}

async fn limited(setup: &Setup, key: &str, limit: Limit) {
    let probe = async || {
        let key = setup.admin.key(QUEUE, key).await.ok()?;
        (key.status() == KeyStatus::Limited && key.limit() == limit).then_some(())
    };
    eventually("the key to be limited", probe).await;
}

/// Has a handler of the key `{a}1` return `throttle`, and waits until the server knows.
async fn throttle(setup: &Setup, throttle: Failure) -> (Calls, Running) {
    push(setup, &["{a}1"]).await;
    let (mut calls, worker) = Calls::of(setup.client.worker(QUEUE));
    calls.expect("{a}1").await.fail(throttle);
    let probe =
        async || setup.admin.queue(QUEUE).await.ok()?.counters.filter(|it| it.throttles > 0);
    eventually("the throttle", probe).await;
    (calls, worker)
}

#[tokio::test]
async fn throttle_of_a_tenant_stops_only_its_keys_and_uses_no_attempt() {
    let setup = Setup::new(&[]).await;
    let (mut calls, _worker) = throttle(&setup, Failure::throttle_tenant(ms(3_600_000))).await;
    push(&setup, &["{a}2", "{b}1"]).await;
    calls.expect("{b}1").await.ack();
    limited(&setup, "{a}2", Limit::TenantThrottled).await;
    assert_eq!(setup.admin.key(QUEUE, "{a}1").await.unwrap().failures, 0);
    setup.admin.resume_tenant(QUEUE, "a").await.unwrap();
    while calls.next().await.given.key() != "{a}2" {}
}

#[tokio::test]
async fn throttle_of_the_queue_stops_other_tenants_too() {
    let setup = Setup::new(&[]).await;
    let (mut calls, _worker) = throttle(&setup, Failure::throttle_queue(ms(3_600_000))).await;
    push(&setup, &["{b}1"]).await;
    limited(&setup, "{b}1", Limit::QueueThrottled).await;
    assert!(calls.0.is_empty());
    setup.admin.resume_queue(QUEUE).await.unwrap();
    while calls.next().await.given.key() != "{b}1" {}
}

#[tokio::test]
async fn tenants_are_listed_ranked_updated_and_paused() {
    let setup = Setup::new(&[]).await;
    let admin = &setup.admin;
    push(&setup, &["{a}1", "{b}1", "{b}2", "plain"]).await;
    assert_eq!(admin.tenants(QUEUE).all().await.unwrap().len(), 3);
    let top = admin.top_tenants(QUEUE, TenantOrder::Backlog, 1).await.unwrap();
    assert_eq!(Vec::from_iter(top.iter().map(|it| (&*it.name, it.pending))), [("b", 2)]);

    let updated = admin.update_tenant(QUEUE, "a", &[("weight", "3")]).await.unwrap();
    assert_eq!((&*updated.settings["weight"], updated.overridden), ("3", vec!["weight".into()]));
    admin.pause_tenant(QUEUE, "a").await.unwrap();
    assert!(admin.tenant(QUEUE, "a").await.unwrap().paused);
}
