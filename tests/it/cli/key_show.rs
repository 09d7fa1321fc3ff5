//! For each reason that a key can wait, `key show` names it, and the command that it gives works.

use std::path::Path;

use keylane::proto::{Hello, WorkRequest};
use serde_json::Value;
use tokio::{process::Command, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;

use super::{Site, finish, has};

async fn site(settings: &str, events: &str) -> Site {
    let site = Site::start().await;
    let settings: String = settings.split_whitespace().map(|it| format!(" --set {it}")).collect();
    site.ok(&format!("queue create q{settings}")).await;
    site.push(events).await;
    site
}

/// Waits for the key to have `status`, and checks that people are told `words`.
async fn shows(site: &Site, key: &str, status: &str, words: &[&str]) -> Value {
    let json = site.until(&format!("key show q {key}"), "/status", status).await;
    has(&site.ok(&format!("key show q {key}")).await, words);
    json
}

/// Pastes the first command that `key show` gave into a shell.
async fn follow(site: &Site, shown: &Value) {
    let binary = Path::new(env!("CARGO_BIN_EXE_keylane"));
    let mut shell = Command::new("bash");
    shell.args([
        "-c",
        &format!(
            "keylane() {{ \"$0\" \"$@\"; }}; {}",
            shown["remedies"][0]["command"].as_str().unwrap()
        ),
    ]);
    shell.arg(binary).env("KEYLANE_SERVER", site.server.address()).current_dir(&site.directory);
    let output = shell.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// A worker with room for one event, which it never finishes. It lasts as long as the result.
async fn stalled_worker(site: &Site, name: &str) -> impl Sized + use<> {
    let hello =
        Hello { queue: "q".into(), worker: name.into(), max_inbox: 1, ..Default::default() };
    let (requests, sent) = mpsc::channel(1);
    requests.send(WorkRequest { hello: Some(hello), ..Default::default() }).await.unwrap();
    let mut responses =
        site.unary().await.work(ReceiverStream::new(sent)).await.unwrap().into_inner();
    responses.message().await.unwrap();
    (requests, responses)
}

#[tokio::test]
async fn empty_and_banned() {
    let site = site("", "other:1").await;
    assert_eq!(shows(&site, "a", "empty", &["Key \"a\" is empty"]).await["pending"], 0);
    site.ok("key ban q a").await;
    follow(&site, &shows(&site, "a", "empty", &["It is banned"]).await).await;
    site.push("a:1").await;
}

#[tokio::test]
async fn no_worker() {
    let site = site("", "a:hello").await;
    let words = ["no worker is connected", "hello", "keylane work q -- COMMAND"];
    assert_eq!(shows(&site, "a", "no-worker", &words).await["first_event"]["payload"], "hello");
    let _picky = site.work("--min-priority 5", "true");
    site.until("queue show q", "/workers", 1).await;
    shows(&site, "a", "no-worker", &["takes new work of priority 0"]).await;
}

#[tokio::test]
async fn leased_and_ready() {
    let site = site("", "a:1").await;
    let _worker = stalled_worker(&site, "slow one").await;
    let leased =
        shows(&site, "a", "leased", &["has been leased by worker \"slow one\" for "]).await;
    site.push("b:1").await;
    shows(&site, "b", "ready", &["waits for its turn", "1 ready key for 1 worker"]).await;
    follow(&site, &leased).await;
    site.until("key show q a", "/status", "no-worker").await;
}

#[tokio::test]
async fn backoff() {
    let site = site("retry_min=1h retry_max=1h", "a:1").await;
    site.fail_one("no such account").await;
    let words = ["is backing off", "failed 1 time, and is tried again in", "no such account"];
    follow(&site, &shows(&site, "a", "backoff", &words).await).await;
    assert_eq!(site.lease("").await.events[0].attempt, 2);
}

#[tokio::test]
async fn delayed() {
    let site = site("", "other:1").await;
    site.ok("push q --key a --data 1 --delay 3h").await;
    follow(&site, &shows(&site, "a", "delayed", &["is delayed", "is due in 2h 59m"]).await).await;
    assert_eq!(site.json("key show q a").await["status"], "empty");
}

#[tokio::test]
async fn held() {
    let site = site("max_attempts=1", "a:1").await;
    site.fail_one("boom").await;
    shows(&site, "a", "held", &["is held", "is tried again in 4m"]).await;
    site.until("key show q a", "/history/0/detail", "boom").await;
    site.ok("queue update q --set hold_retry=off").await;
    follow(&site, &shows(&site, "a", "held", &["until an operator acts", "boom"]).await).await;
    assert_eq!(site.lease("").await.key, "a");
}

#[tokio::test]
async fn rate_limited() {
    let site = site("rate_per_key=0.01", "a:1 a:2").await;
    let _worker = site.work("", "true");
    follow(&site, &shows(&site, "a", "rate-limited", &["rate_per_key is 0.01"]).await).await;
    site.until("queue show q", "/pending", 0).await;
}

#[tokio::test]
async fn paused() {
    let site = site("", "a:1").await;
    site.ok("queue pause q").await;
    follow(&site, &shows(&site, "a", "paused", &["the queue is paused"]).await).await;
    assert_eq!(site.lease("").await.key, "a");
}

#[tokio::test]
async fn deferred() {
    for (policy, words) in
        [("defer", "its worker \"full\" is full"), ("stop", "on_overflow is stop")]
    {
        let site = site(&format!("on_overflow={policy}"), "a:1").await;
        let _worker = stalled_worker(&site, "full").await;
        site.until("key show q a", "/status", "leased").await;
        site.push("b:1").await;
        site.ok("key move q b full").await;
        let _idle = site.work("", "true");
        follow(&site, &shows(&site, "b", "deferred", &["is deferred", words]).await).await;
        site.until("key show q b", "/status", "empty").await;
    }
}

#[tokio::test]
async fn handover() {
    let mut site = site("handover=after-lease lease_timeout=1h", "a:1").await;
    let _gone = stalled_worker(&site, "gone").await;
    site.until("key show q a", "/status", "leased").await;
    site.server.restart().await;
    follow(&site, &shows(&site, "a", "handover", &["waits for a handover", "more"]).await).await;
    assert_eq!(site.json("queue show q").await["settings"]["handover"], "after-grace");
}

#[tokio::test]
async fn suspect() {
    let settings = "retry_min=1ms retry_max=1ms max_attempts=100 handover=on-disconnect";
    let site = site(settings, "b:1").await;
    let _busy = stalled_worker(&site, "busy").await;
    site.until("key show q b", "/status", "leased").await;
    site.push("a:1").await;
    for _ in 0..3 {
        finish(site.work("", "kill -9 $PPID")).await;
        site.until("queue show q", "/workers", 1).await;
    }
    shows(&site, "a", "suspect", &["is a suspect", "lost with its worker 3 times"]).await;
}

#[tokio::test]
async fn the_command_is_safe_to_paste_whatever_the_key() {
    let site = site("max_attempts=1", "a:1").await;
    site.ok("key purge q a --yes").await;
    for key in ["-x $(touch hit) 'a' \"b\" `touch hit`; !é", "two\nlines\u{1b}7'; touch hit"] {
        site.run_with("push q --data 1 --key", &[key]).await.ok();
        site.fail_one("boom").await;
        let shown = site.run_with("key show --json q --", &[key]).await.ok();
        follow(&site, &serde_json::from_str(&shown).unwrap()).await;
        assert_eq!(site.lease("").await.key, key);
    }
    assert!(!site.path("hit").exists());
}
