//! `keylane push` stores what it says, and says how to go on when it stops.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::{Fixture, SAMPLE, assert_contains, column, finish, signal};

#[tokio::test]
async fn the_sample_goes_in_once_with_its_keys_and_types() {
    let fixture = Fixture::start().await;
    let push = "push q --key-field customer --type-field step --dedup-field event_id";
    assert_eq!(fixture.run_with(push, &[SAMPLE]).await.ok(), "pushed 15 events to queue \"q\"\n");
    assert_contains(
        &fixture.run_with(push, &[SAMPLE]).await.ok(),
        &["pushed 0 events", "dropped 15 duplicates"],
    );

    let events = fixture.json("peek q --key birch").await;
    assert_eq!(column(&events, "type"), ["created", "cancelled"]);
    let row = r#"{"event_id":"e-02","customer":"birch","step":"created","order":"1002","amount":"19.90"}"#;
    assert_eq!(events[0]["payload"], row);
    assert_eq!(fixture.json("peek q -n 4").await.as_array().unwrap().len(), 4);
    assert_contains(&fixture.ok("peek q").await, &["PAYLOAD", "cobalt", "refunded"]);
}

#[tokio::test]
async fn one_event_takes_all_its_parts_from_flags() {
    let fixture = Fixture::start().await;
    let push =
        "push q --key k --data hi --type t --header a=b=c --dedup-id d --delay 1h --acks all";
    let id = fixture.json(push).await["id"].clone();
    assert_eq!(fixture.json(push).await, json!({"id": id, "duplicate": true}));
    let mut event = fixture.json("peek q").await[0].take();
    assert!(event["push_time"].take().is_string());
    let expected = json!({"key": "k", "id": id, "attempt": 1, "type": "t", "headers": {"a": "b=c"},
        "dedup_id": "d", "push_time": null, "payload": "hi"});
    assert_eq!(event, expected);
    assert_eq!(fixture.json("key show q k").await["status"], "delayed");

    fixture.pipe(b"\xff\x00", "push q --key binary --data-file -").await.ok();
    assert_eq!(fixture.json("peek q --key binary").await[0]["payload_base64"], "/wA=");
    fixture.pipe("{\"n\":1}\n{\"n\":2}\n", "push q --key same --format jsonl").await.ok();
    assert_eq!(fixture.pending("same").await, [r#"{"n":1}"#, r#"{"n":2}"#]);
}

#[tokio::test]
async fn a_bad_row_stops_the_push_and_the_advice_finishes_it() {
    let fixture = Fixture::start().await;
    fixture.write("f.csv", format!("k,n\na,1\na,2\n\na\na,3\n{},4\na,5\n", "k".repeat(2000)));
    let finished = fixture.run("push q f.csv --key-field k").await;
    finished.fails(8, &["f.csv: line 5", "1 cell", "2 events went in before it", "--from-line 5"]);
    assert_eq!(fixture.pending("a").await.len(), 2);

    let finished = fixture.run("push q f.csv --key-field k --from-line 5 --skip-bad-rows").await;
    assert_contains(&finished.err, &["left out line 5", "left out line 7"]);
    assert_contains(&finished.ok(), &["pushed 2 events", "left out 2 bad rows"]);
    assert_eq!(
        fixture.pending("a").await,
        [1, 2, 3, 5].map(|n| format!(r#"{{"k":"a","n":"{n}"}}"#))
    );
}

#[tokio::test]
async fn a_full_key_stops_the_push_unless_it_may_wait() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_pending_per_key=2").await;
    fixture.write("f.csv", "k,n\na,1\na,2\na,3\na,4\na,5\n");
    let finished = fixture.run("push q f.csv --key-field k").await;
    finished.fails(6, &["line 4", "2 events went in before it", "--from-line 4", "--wait"]);

    let _worker = fixture.work("", "cat >> seen; echo >> seen");
    assert_contains(
        &fixture.ok("push q f.csv --key-field k --from-line 4 --wait").await,
        &["pushed 3 events"],
    );
    fixture.until("queue show q", "/pending", 0).await;
    assert_eq!(
        column(&super::json_lines(&fixture.read("seen")).into(), "n"),
        ["1", "2", "3", "4", "5"]
    );
}

#[tokio::test]
async fn going_on_after_refused_keys_stores_each_row_once() {
    go_on_after_refused_keys(1).await;
}

#[tokio::test]
async fn going_on_stores_each_row_once_when_shards_answer_out_of_order() {
    go_on_after_refused_keys(8).await;
}

async fn go_on_after_refused_keys(shards: u32) {
    let fixture = Fixture::start().await;
    fixture.ok(&format!("queue create q --set shards={shards}")).await;
    let keys = ["a", "b", "c"];
    let rows: String = (0..300).map(|n| format!("{},{n}\n", keys[n % 3])).collect();
    fixture.write("f.csv", format!("k,n\n{rows}"));
    fixture.ok("key ban q a").await;
    fixture.ok("key ban q b").await;
    let mut advice = String::new();
    for key in ["a", "b"] {
        let mut push = fixture.command(&format!("push q f.csv --key-field k {advice}"));
        let finished = finish(push.env("TMPDIR", ".").spawn().unwrap()).await;
        finished.fails(6, &["banned"]);
        advice =
            finished.err.split("go on with ").nth(1).unwrap().split(" (").next().unwrap().into();
        fixture.ok(&format!("key unban q {key}")).await;
    }
    fixture.ok(&format!("push q f.csv --key-field k {advice}")).await;
    for (first, key) in keys.into_iter().enumerate() {
        let rows = (first..300).step_by(3).map(|n| format!(r#"{{"k":"{key}","n":"{n}"}}"#));
        assert_eq!(fixture.pending(key).await, rows.collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn rows_from_a_pipe_go_in_as_they_come_and_outlast_a_restart() {
    let mut fixture = Fixture::start().await;
    fixture.ok("queue create q").await;
    let mut push = fixture.command("push q --key-field k").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = push.stdin.take().unwrap();
    input.write_all(b"k,n\na,1\n").await.unwrap();
    fixture.until("queue show q", "/pending", 1).await;

    fixture.server.kill().await;
    input.write_all(b"a,\"two\nlines\"\n").await.unwrap();
    fixture.server.restart().await;
    fixture.until("queue show q", "/pending", 2).await;

    signal(&push, Signal::INT);
    let finished = finish(push).await;
    assert_eq!(finished.status, Some(130));
    assert_contains(&finished.err, &["stopped after 2 events", "--from-line 5"]);
}
