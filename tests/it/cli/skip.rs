//! `keylane key skip` skips only one event, even if it is run several times.

use futures_util::future::join_all;
use keylane::Client;

use super::{Fixture, assert_contains, column};

async fn fixture_with_a_held_key() -> Fixture {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1").await;
    fixture.push("a:bad a:healthy").await;
    fixture.fail_one("boom").await;
    fixture
}

#[tokio::test]
async fn a_second_skip_asks_before_it_takes_a_healthy_event() {
    let fixture = fixture_with_a_held_key().await;
    assert_contains(&fixture.ok("key skip q a").await, &["to the dead letters"]);
    fixture.run("key skip q a").await.fails(9, &["never failed", "--yes"]);
    assert_eq!(fixture.pending("a").await, ["healthy"]);
    fixture.ok("key skip q a --yes").await;
    assert_eq!(
        column(&fixture.json("dead list q").await, "reason"),
        ["skipped by an operator, after: boom", "skipped by an operator"]
    );
}

#[tokio::test]
async fn the_printed_remedy_can_be_pasted_twice() {
    let fixture = fixture_with_a_held_key().await;
    let shown = fixture.json("key show q a").await;
    let remedy = shown["remedies"][1]["command"].as_str().unwrap().trim_start_matches("keylane ");
    assert_contains(&fixture.ok(remedy).await, &["to the dead letters"]);
    assert_contains(&fixture.ok(&format!("{remedy} --yes")).await, &["nothing was changed"]);
    assert_eq!(fixture.pending("a").await, ["healthy"]);
}

#[tokio::test]
async fn of_many_calls_that_name_one_event_one_skips_it() {
    for shards in [1, 2] {
        let fixture = Fixture::start().await;
        fixture.ok(&format!("queue create q --set shards={shards}")).await;
        fixture.push("a:1 a:2 a:3").await;
        let admin = Client::connect(fixture.server.address()).await.unwrap().admin();
        let events = admin.peek("q", Some("a")).all().await.unwrap();
        for other in [0, events[1].id, u64::MAX] {
            assert!(!admin.skip_event("q", "a", other).await.unwrap());
        }
        assert!(!admin.skip_event("q", "unknown", events[0].id).await.unwrap());
        let calls = join_all((0..8).map(|_| admin.skip_event("q", "a", events[0].id))).await;
        assert_eq!(calls.into_iter().filter(|skipped| *skipped.as_ref().unwrap()).count(), 1);
        assert_eq!(fixture.pending("a").await, ["2", "3"]);
    }
}

#[tokio::test]
async fn only_a_skip_of_the_named_event_ends_its_lease() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    let id = fixture.lease("w").await.events[0].id;
    let admin = Client::connect(fixture.server.address()).await.unwrap().admin();
    assert!(!admin.skip_event("q", "a", id + 1).await.unwrap());
    assert!(admin.key("q", "a").await.unwrap().lease.is_some());
    assert!(admin.skip_event("q", "a", id).await.unwrap());
    assert!(admin.key("q", "a").await.unwrap().lease.is_none());
}
