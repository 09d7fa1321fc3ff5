//! `keylane key replace`, and the flags that show a whole payload.

use std::fs::File;

use keylane_core::limits::PAYLOAD_BYTES;
use serde_json::json;

use super::{Fixture, assert_contains, column, finish};

async fn fixture_with_a_held_key(payload: &[u8]) -> Fixture {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1 --set shards=2").await;
    fixture
        .pipe(payload, "push q --key a --type order --header h=1 --dedup-id d --data-file -")
        .await
        .ok();
    fixture.push("a:healthy").await;
    fixture.fail_one("boom").await;
    fixture
}

#[tokio::test]
async fn only_the_payload_changes_and_the_history_does_not_hold_it() {
    let fixture = fixture_with_a_held_key(b"bad").await;
    let mut expected = fixture.json("peek q").await;
    expected[0]["payload"] = json!("secret");
    assert_contains(&fixture.ok("key replace q a --data secret").await, &["resumed key \"a\""]);
    assert_eq!(fixture.json("peek q").await, expected);

    let history = fixture.until("history q --key a", "/0/kind", "replace-event").await;
    assert_contains(history[0]["actor"].as_str().unwrap(), &["127.0.0.1"]);
    assert!(!history.to_string().contains("secret"), "{history}");
    let event = fixture.lease("w").await.events.remove(0);
    assert_eq!((json!(event.id), &event.payload[..]), (expected[0]["id"].clone(), &b"secret"[..]));
}

#[tokio::test]
async fn a_payload_is_saved_and_put_back_byte_for_byte() {
    let payload: Vec<u8> = (0..=255).cycle().take(PAYLOAD_BYTES).collect();
    let fixture = fixture_with_a_held_key(&payload).await;
    let save = async |words: &str| {
        let file = File::create(fixture.path("FILE")).unwrap();
        finish(fixture.command(words).stdout(file).spawn().unwrap()).await.ok();
        std::fs::read(fixture.path("FILE")).unwrap()
    };
    assert!(save("key show q a --raw").await == payload);
    let edited = [b"\r\n", &payload[2..]].concat();
    fixture.write("FILE", &edited);
    let shown = fixture.json("key show q a").await;
    let remedy = shown["remedies"][2]["command"].as_str().unwrap();
    fixture.ok(remedy.trim_start_matches("keylane ")).await;
    assert!(save("peek q --key a --raw").await == edited);
    fixture.run("key show q nobody --raw").await.fails(4, &["no unfinished events"]);
}

#[tokio::test]
async fn a_whole_payload_is_shown_as_text() {
    let payload = format!("{}\n\x1b[2Jend", "x".repeat(70_000));
    let fixture = fixture_with_a_held_key(payload.as_bytes()).await;
    let lines = format!("    {}\n    \\u{{1b}}[2Jend\n", "x".repeat(70_000));
    assert_contains(&fixture.ok("key show q a --full").await, &[&lines, "h=1", "is held"]);
    assert_contains(&fixture.ok("peek q --full").await, &[&lines, "h=1", "    healthy\n"]);
}

#[tokio::test]
async fn a_mistake_changes_nothing() {
    let fixture = fixture_with_a_held_key(b"bad").await;
    let second = fixture.json("peek q").await[1]["id"].clone();
    let large = vec![b'x'; PAYLOAD_BYTES + 1];
    fixture.pipe("", "key replace q a").await.fails(8, &["is empty", "--data ''"]);
    fixture.pipe(large, "key replace q a").await.fails(2, &["larger than a payload"]);
    fixture.run("key replace q a --data x --type other").await.fails(2, &["is not damaged"]);
    fixture.run("key replace q b --data x").await.fails(4, &["no unfinished events"]);
    fixture
        .run(&format!("key replace q a --data x --id {second}"))
        .await
        .fails(4, &["not the first"]);
    assert_eq!(fixture.pending("a").await, ["bad", "healthy"]);

    fixture.ok("key skip q a").await;
    fixture.pipe("x", "key replace q a").await.fails(9, &["never failed", "--yes"]);
    fixture.lease("w").await;
    fixture.pipe("x", "key replace q a --yes").await.fails(2, &["is in a handler"]);
    assert_eq!(fixture.pending("a").await, ["healthy"]);
}

#[tokio::test]
async fn a_dead_letter_has_the_new_payload() {
    let fixture = fixture_with_a_held_key(b"bad").await;
    fixture.pipe("better", "key replace q a").await.ok();
    fixture.ok("key skip q a").await;
    let id = fixture.json("dead list q").await[0]["id"].clone();
    assert_eq!(fixture.json(&format!("dead show q {id}")).await["event"]["payload"], "better");
    fixture.ok("dead redrive q --all").await;
    assert_eq!(column(&fixture.json("peek q").await, "payload"), ["healthy", "better"]);
}
