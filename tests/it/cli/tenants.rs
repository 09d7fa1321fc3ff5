//! `keylane tenant`, and the throttles that a command of `keylane work` asks for.

use serde_json::json;

use super::{Fixture, assert_contains, column, finish};

#[tokio::test]
async fn tenants_are_ranked_updated_paused_and_resumed() {
    let fixture = Fixture::start().await;
    fixture.push("{007}a:1 {big}a:1 {big}a:2 {big}b:1 plain:1 plain:2").await;
    assert_eq!(column(&fixture.json("tenant list q").await, "name"), ["big", "plain", "007"]);
    fixture.until("tenant list q --by age -n 1", "/0/name", "007").await;
    assert_eq!(fixture.json("queue show q").await["tenants"], 2);

    fixture.ok("tenant update q big --set weight=3 --set rate=5").await;
    let updated = fixture.json("tenant update q big --set rate=default").await;
    assert_eq!(updated["overridden"], json!(["weight"]));
    fixture.run("tenant update q big --set weight=0").await.fails(2, &["weight"]);
    assert_eq!(fixture.ok("tenant pause q big").await, "paused tenant \"big\"\n");
    assert_contains(&fixture.ok("tenant list q").await, &["TENANT", "paused", "weight=3"]);
    let words = ["paused", "3 events", "2 (0 leased)", "off (default)"];
    assert_contains(&fixture.ok("tenant show q big").await, &words);
    fixture.ok("tenant resume q big").await;
    assert_eq!(fixture.json("tenant show q big").await["paused"], false);
    fixture.run("tenant show nowhere big").await.fails(4, &["\"nowhere\""]);
}

#[tokio::test]
async fn command_throttles_its_tenant_or_queue_without_using_an_attempt() {
    for (scope, status) in [("tenant", 0), ("queue", 1)] {
        let fixture = Fixture::start().await;
        fixture.push("{acme}a:1").await;
        let script = format!(
            r#"echo "$KEYLANE_TENANT" > tenant; echo throttle-{scope} 1h > "$KEYLANE_REPLY"; exit {status}"#
        );
        let _worker = fixture.work("", &script);
        fixture.until("queue show q", "/counters/throttles", 1).await;
        assert_eq!(fixture.read("tenant"), "acme\n");
        let key = fixture.json("key show q {acme}a").await;
        assert_eq!([&key["pending"], &key["failures"]], [1, 0]);

        fixture.push("{acme}b:1").await;
        let key = fixture.until("key show q {acme}b", "/limit", format!("{scope}-throttled")).await;
        assert_contains(key["explanation"].as_str().unwrap(), &["has throttled", "for 59m"]);
        let remedy = key["remedies"][0]["command"].as_str().unwrap();
        assert!(remedy.starts_with(&format!("keylane {scope} resume q")), "{remedy}");
    }
}

#[tokio::test]
async fn command_postpones_its_event_and_a_bad_reply_fails_it() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1").await;
    fixture.push("a:1").await;
    let script = r#"echo "$KEYLANE_ATTEMPT $KEYLANE_REPLY" >> seen
        if [ -e again ]; then echo postpone soon; else touch again; echo postpone 1ms; fi > "$KEYLANE_REPLY""#;
    let finished = finish(fixture.work("--until-empty", script)).await;
    assert_contains(&finished.err, &["line 1 of KEYLANE_REPLY is \"postpone soon\"", "30s"]);
    assert_eq!(fixture.json("key show q a").await["status"], "held");
    let seen = fixture.read("seen");
    assert_eq!(seen.lines().count(), 2);
    for (attempt, reply) in seen.lines().map(|line| line.split_once(' ').unwrap()) {
        assert!(attempt == "1" && !std::path::Path::new(reply).exists(), "{seen}");
    }
}
