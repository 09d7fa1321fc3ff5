//! `keylane key show` names each reason for which a key can wait, and its suggested command works.

use std::path::Path;

use keylane::proto::{Hello, WorkRequest};
use serde_json::Value;
use tokio::{process::Command, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;

use super::{Fixture, assert_contains, finish};

async fn fixture(settings: &str, events: &str) -> Fixture {
    let fixture = Fixture::start().await;
    let settings: String = settings.split_whitespace().map(|it| format!(" --set {it}")).collect();
    fixture.ok(&format!("queue create q{settings}")).await;
    fixture.push(events).await;
    fixture
}

/// Waits for the key to have `status`, and checks that people are told `words`.
async fn assert_status(fixture: &Fixture, key: &str, status: &str, words: &[&str]) -> Value {
    let json = fixture.until(&format!("key show q {key}"), "/status", status).await;
    assert_contains(&fixture.ok(&format!("key show q {key}")).await, words);
    json
}

/// Pastes the first command that `key show` gave into a shell.
async fn run_first_remedy(fixture: &Fixture, shown: &Value) {
    let binary = Path::new(env!("CARGO_BIN_EXE_keylane"));
    let mut shell = Command::new("bash");
    shell.args([
        "-c",
        &format!(
            "keylane() {{ \"$0\" \"$@\"; }}; {}",
            shown["remedies"][0]["command"].as_str().unwrap()
        ),
    ]);
    shell
        .arg(binary)
        .env("KEYLANE_SERVER", fixture.server.address())
        .current_dir(&fixture.directory);
    let output = shell.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// A worker that takes one event and never finishes it. It stops when the result is dropped.
async fn stalled_worker(fixture: &Fixture, name: &str) -> impl Sized + use<> {
    let hello =
        Hello { queue: "q".into(), worker: name.into(), max_inbox: 1, ..Default::default() };
    let (requests, sent) = mpsc::channel(1);
    requests.send(WorkRequest { hello: Some(hello), ..Default::default() }).await.unwrap();
    let mut responses =
        fixture.unary().await.work(ReceiverStream::new(sent)).await.unwrap().into_inner();
    responses.message().await.unwrap();
    (requests, responses)
}

#[tokio::test]
async fn empty_and_banned() {
    let fixture = fixture("", "other:1").await;
    assert_eq!(assert_status(&fixture, "a", "empty", &["Key \"a\" is empty"]).await["pending"], 0);
    fixture.ok("key ban q a").await;
    run_first_remedy(&fixture, &assert_status(&fixture, "a", "empty", &["It is banned"]).await)
        .await;
    fixture.push("a:1").await;
}

#[tokio::test]
async fn no_worker() {
    let fixture = fixture("", "a:hello").await;
    let words = ["no worker is connected", "hello", "keylane work q -- COMMAND"];
    assert_eq!(
        assert_status(&fixture, "a", "no-worker", &words).await["first_event"]["payload"],
        "hello"
    );
    let _picky = fixture.work("--min-priority 5", "true");
    fixture.until("queue show q", "/workers", 1).await;
    assert_status(&fixture, "a", "no-worker", &["takes new work of priority 0"]).await;
}

#[tokio::test]
async fn leased_and_ready() {
    let fixture = fixture("", "a:1").await;
    let _worker = stalled_worker(&fixture, "slow one").await;
    let leased =
        assert_status(&fixture, "a", "leased", &["has been leased by worker \"slow one\" for "])
            .await;
    fixture.push("b:1").await;
    assert_status(&fixture, "b", "ready", &["waits for its turn", "1 ready key for 1 worker"])
        .await;
    run_first_remedy(&fixture, &leased).await;
    fixture.until("key show q a", "/status", "no-worker").await;
}

#[tokio::test]
async fn backoff() {
    let fixture = fixture("retry_min=1h retry_max=1h", "a:1").await;
    fixture.fail_one("no such account").await;
    let words = ["is backing off", "failed 1 time, and is tried again in", "no such account"];
    run_first_remedy(&fixture, &assert_status(&fixture, "a", "backoff", &words).await).await;
    assert_eq!(fixture.lease("").await.events[0].attempt, 2);
}

#[tokio::test]
async fn delayed() {
    let fixture = fixture("", "other:1").await;
    fixture.ok("push q --key a --data 1 --delay 3h").await;
    run_first_remedy(
        &fixture,
        &assert_status(&fixture, "a", "delayed", &["is delayed", "is due in 2h 59m"]).await,
    )
    .await;
    assert_eq!(fixture.json("key show q a").await["status"], "empty");
}

#[tokio::test]
async fn held() {
    let fixture = fixture("max_attempts=1", "a:1").await;
    fixture.fail_one("boom").await;
    assert_status(&fixture, "a", "held", &["is held", "is tried again in 4m"]).await;
    fixture.until("key show q a", "/history/0/detail", "boom").await;
    fixture.ok("queue update q --set hold_retry=off").await;
    run_first_remedy(
        &fixture,
        &assert_status(&fixture, "a", "held", &["until an operator acts", "boom"]).await,
    )
    .await;
    assert_eq!(fixture.lease("").await.key, "a");
}

#[tokio::test]
async fn rate_limited() {
    let fixture = fixture("rate_per_key=0.01", "a:1 a:2").await;
    let _worker = fixture.work("", "true");
    run_first_remedy(
        &fixture,
        &assert_status(&fixture, "a", "rate-limited", &["rate_per_key is 0.01"]).await,
    )
    .await;
    fixture.until("queue show q", "/pending", 0).await;
}

#[tokio::test]
async fn debounced() {
    let fixture = fixture("debounce=1h debounce_max=2h", "a:1").await;
    let shown = assert_status(&fixture, "a", "debounced", &["debounce is 1h", "due in 59m"]).await;
    assert_eq!(fixture.json("key list q --status debounced").await[0]["key"], "a");
    run_first_remedy(&fixture, &shown).await;
    assert_eq!(fixture.lease("").await.key, "a");
}

#[tokio::test]
async fn limited() {
    let fixture = fixture("lease_timeout=1h", "{acme}a:1").await;
    fixture.lease("").await;
    for (change, words) in [
        ("tenant pause q acme", "its tenant \"acme\" is paused"),
        ("queue update q --set concurrency_per_queue=1", "concurrency_per_queue is 1"),
        ("queue update q --set concurrency_per_tenant=1", "concurrency_per_tenant is 1"),
        ("tenant update q acme --set concurrency=1", "the tenant's concurrency is 1"),
    ] {
        fixture.ok(change).await;
        fixture.push("{acme}b:1").await;
        let shown = assert_status(&fixture, "{acme}b", "limited", &[words]).await;
        assert_eq!(shown["tenant"], "acme");
        assert_eq!(fixture.json("key list q --status limited").await[0]["key"], "{acme}b");
        run_first_remedy(&fixture, &shown).await;
        fixture.until("key list q --status limited", "", serde_json::json!([])).await;
    }
}

#[tokio::test]
async fn paused() {
    let fixture = fixture("", "a:1").await;
    fixture.ok("queue pause q").await;
    run_first_remedy(
        &fixture,
        &assert_status(&fixture, "a", "paused", &["the queue is paused"]).await,
    )
    .await;
    assert_eq!(fixture.lease("").await.key, "a");
}

#[tokio::test]
async fn deferred() {
    for (policy, words) in
        [("defer", "its worker \"full\" is full"), ("stop", "on_overflow is stop")]
    {
        let fixture = fixture(&format!("on_overflow={policy}"), "a:1").await;
        let _worker = stalled_worker(&fixture, "full").await;
        fixture.until("key show q a", "/status", "leased").await;
        fixture.push("b:1").await;
        fixture.ok("key move q b full").await;
        let _idle = fixture.work("", "true");
        run_first_remedy(
            &fixture,
            &assert_status(&fixture, "b", "deferred", &["is deferred", words]).await,
        )
        .await;
        fixture.until("key show q b", "/status", "empty").await;
    }
}

#[tokio::test]
async fn handover() {
    let mut fixture = fixture("handover=after-lease lease_timeout=1h", "a:1").await;
    let _gone = stalled_worker(&fixture, "gone").await;
    fixture.until("key show q a", "/status", "leased").await;
    fixture.server.restart().await;
    run_first_remedy(
        &fixture,
        &assert_status(&fixture, "a", "handover", &["waits for a handover", "more"]).await,
    )
    .await;
    assert_eq!(fixture.json("queue show q").await["settings"]["handover"], "after-grace");
}

#[tokio::test]
async fn suspect() {
    let settings = "retry_min=1ms retry_max=1ms max_attempts=100 handover=on-disconnect";
    let fixture = fixture(settings, "b:1").await;
    let _busy = stalled_worker(&fixture, "busy").await;
    fixture.until("key show q b", "/status", "leased").await;
    fixture.push("a:1").await;
    for _ in 0..3 {
        finish(fixture.work("", "kill -9 $PPID")).await;
        fixture.until("queue show q", "/workers", 1).await;
    }
    assert_status(&fixture, "a", "suspect", &["is a suspect", "lost with its worker 3 times"])
        .await;
}

#[tokio::test]
async fn the_command_is_safe_to_paste_whatever_the_key() {
    let fixture = fixture("max_attempts=1", "a:1").await;
    fixture.ok("key purge q a --yes").await;
    for key in ["-x $(touch hit) 'a' \"b\" `touch hit`; !é", "two\nlines\u{1b}7'; touch hit"] {
        fixture.run_with("push q --data 1 --key", &[key]).await.ok();
        fixture.fail_one("boom").await;
        let shown = fixture.run_with("key show --json q --", &[key]).await.ok();
        run_first_remedy(&fixture, &serde_json::from_str(&shown).unwrap()).await;
        assert_eq!(fixture.lease("").await.key, key);
    }
    assert!(!fixture.path("hit").exists());
}

#[tokio::test]
async fn outbox_full() {
    let fixture = fixture("max_outbox=1", "a:1").await;
    fixture.ok("queue create next --set max_pending=1").await;
    fixture.ok("push next --key a --data old").await;
    fixture.write("lines", "{\"queue\": \"next\", \"key\": \"a\", \"payload\": 1}\n".repeat(3));
    finish(fixture.work("--until-empty", r#"cat lines > "$KEYLANE_REPLY""#)).await.ok();
    fixture.push("a:2").await;
    let words = ["waits for the outbox", "for queue \"next\"", "queue show next"];
    let shown = assert_status(&fixture, "a", "outbox-full", &words).await;
    run_first_remedy(&fixture, &shown).await;
    fixture.ok("queue update next --set max_pending=default").await;
    assert_status(&fixture, "a", "no-worker", &[]).await;
}
