//! Commands emit events through their reply, and the operator's commands show the outbox.

use std::fs;

use keylane_core::limits::PAYLOAD_BYTES;
use serde_json::{Value, json};

use super::{Fixture, assert_contains, column, finish};
use crate::support::eventually;

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

/// Handles the events of `q` with a command that writes these lines, and waits for the outbox.
async fn emit(fixture: &Fixture, lines: &[Value]) {
    fixture.write("lines", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    finish(fixture.work("--until-empty", r#"cat lines > "$KEYLANE_REPLY""#)).await.ok();
    fixture.until("queue show q", "/outbox", 0).await;
}

#[tokio::test]
async fn command_emits_only_with_its_ack() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set retry_min=1ms --set retry_max=1ms").await;
    fixture.push("a:1").await;
    let script = r#"echo x >> runs; run=$(($(wc -l < runs)))
        printf '{"queue": "next", "key": "a", "payload": "run %s"}\n' $run > "$KEYLANE_REPLY"
        case $run in
            1) exit 1 ;;
            2) echo postpone 1ms >> "$KEYLANE_REPLY" ;;
            3) echo nonsense >> "$KEYLANE_REPLY" ;;
        esac"#;
    finish(fixture.work("--until-empty", script)).await.ok();
    let shown = fixture.until("queue show q", "/counters/forwarded", 1).await;
    assert_eq!((&shown["outbox"], &shown["counters"]["emitted"]), (&json!(0), &json!(1)));
    assert_eq!(column(&fixture.json("peek next").await, "payload"), ["run 4"]);
}

#[tokio::test]
async fn command_can_emit_any_key_and_payload_and_set_timers() {
    let fixture = Fixture::start().await;
    fixture.ok(&format!("push q --key a --data 1 --header traceparent={TRACEPARENT}")).await;
    let (awkward, largest) = ("é \"\\n\n\u{0}$(x)", "\u{1}".repeat(PAYLOAD_BYTES));
    let lines = [
        json!({"queue": "next", "key": awkward, "payload": awkward}),
        json!({"queue": "next", "key": 7, "payload": {"total": 42}, "type": "paid",
               "headers": {"traceparent": "own"}, "dedup_id": 12, "delay": null}),
        json!({"queue": "next", "key": "bytes", "payload_base64": "/w\nA=", "delay": "1h"}),
        json!({"queue": "large", "key": "a", "payload": largest}),
        json!({"queue": "q", "key": "a", "payload": "", "timer": "remind", "after": "1h"}),
        json!({"queue": "q", "key": "b", "payload": "", "at": "2030-01-31T09:00:00+01:00"}),
    ];
    emit(&fixture, &lines).await;

    let events = fixture.json("peek next").await;
    let of = |key: &str| events.as_array().unwrap().iter().find(|it| it["key"] == key).unwrap();
    assert_eq!(of(awkward)["payload"], awkward);
    assert_eq!(of(awkward)["headers"], json!({"traceparent": TRACEPARENT}));
    let typed = ["payload", "type", "dedup_id", "headers"].map(|member| of("7")[member].clone());
    assert_eq!(json!(typed), json!([r#"{"total":42}"#, "paid", "12", {"traceparent": "own"}]));
    assert_eq!(of("bytes")["payload_base64"], "/wA=");
    assert_eq!(fixture.json("key show next bytes").await["status"], "delayed");
    assert!(fixture.json("peek large").await[0]["payload"] == largest);
    assert_eq!(column(&fixture.json("timer list q --key a").await, "name"), ["remind"]);
    assert_contains(&fixture.ok("timer list q --key b --json").await, &["2030-01-31T08:00:00"]);
}

#[tokio::test]
async fn bad_emit_fails_the_event_with_a_warning_that_names_the_cause() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1").await;
    let cases = [
        ("{", "as `jq -c` does"),
        (r#"{"key":"a","payload":1}"#, "missing field `queue`"),
        (r#"{"queue":"a b","key":"a","payload":1}"#, "cannot name a queue"),
        (r#"{"queue":"n","key":null,"payload":1}"#, "`key` must be a string or a number"),
        (r#"{"queue":"n","key":"a","payload":null}"#, "exactly one of `payload`"),
        (r#"{"queue":"n","key":"a","payload_base64":"*"}"#, "is not base64"),
        (r#"{"queue":"n","key":"a","paylod":1}"#, "unknown field `paylod`"),
        (r#"{"queue":"n","key":"a","payload":1,"timer":"t"}"#, "either `after` or `at`"),
        (r#"{"queue":"n","key":"a","payload":1,"after":"soon"}"#, "`after` is not a duration"),
        (r#"{"queue":"n","key":"a","payload":1,"at":"noon"}"#, "RFC 3339"),
    ];
    for (key, (line, _)) in cases.iter().enumerate() {
        fixture.run_with(&format!("push q --key {key} --data"), &[line]).await.ok();
    }
    let finished = finish(fixture.work("--until-empty", r#"cat > "$KEYLANE_REPLY""#)).await;
    assert_contains(&finished.err, &cases.map(|(_, cause)| cause));
    let shown = fixture.json("queue show q").await;
    assert_eq!(shown["held_keys"], cases.len());
    assert_eq!(shown["counters"]["emitted"], 0);
}

#[tokio::test]
async fn reply_is_hidden_from_other_users_and_only_a_reply_needs_a_writable_folder() {
    let fixture = Fixture::start().await;
    fs::create_dir(fixture.path("tmp")).unwrap();
    let work = async |folder: &str, script: &str| {
        fixture.push("a:1").await;
        let mut command = fixture.command("work q --until-empty -- sh -c");
        finish(command.arg(script).env("TMPDIR", fixture.path(folder)).spawn().unwrap()).await.ok()
    };
    let listing = work("tmp", r#"echo > "$KEYLANE_REPLY"; ls -ld "${KEYLANE_REPLY%/*}""#).await;
    assert!(listing.starts_with("drwx------"), "{listing}");
    assert_eq!(fs::read_dir(fixture.path("tmp")).unwrap().count(), 0);
    assert_eq!(work("missing", "cat").await, "1");
}

#[tokio::test]
async fn worker_whose_token_may_not_push_to_the_target_stops_and_acks_nothing() {
    let mut fixture = Fixture::start().await;
    fixture.push("a:1").await;
    fixture.write("token", fixture.ok("token create step --work q --tokens tokens.toml").await);
    fixture.write(
        "admin",
        fixture.ok("token create admin --admin * --read * --tokens tokens.toml").await,
    );
    fixture.server.terminate().await;
    let tokens = fixture.path("tokens.toml").display().to_string();
    fixture.server.args.extend(["--tokens".into(), tokens]);
    fixture.server.restart().await;
    let script = r#"echo '{"queue": "next", "key": "a", "payload": 1}' > "$KEYLANE_REPLY""#;
    finish(fixture.work("--token-file token", script)).await.fails(7, &["next"]);
    assert_eq!(fixture.json("queue show q --token-file admin").await["pending"], 1);
}

#[tokio::test]
async fn outbox_of_a_full_target_is_shown_survives_a_purge_and_is_named_by_delete() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create next --set max_pending=1").await;
    fixture.ok("push next --key a --data old").await;
    fixture.push("a:1 a:2").await;
    let script =
        r#"echo "{\"queue\": \"next\", \"key\": \"a\", \"payload\": $(cat)}" > "$KEYLANE_REPLY""#;
    finish(fixture.work("--until-empty", script)).await.ok();
    let refused = async || {
        Some(fixture.json("queue show q").await)
            .filter(|it| it["targets"][0]["last_error"].is_string())
    };
    let shown = eventually("the target to refuse", refused).await;
    let target = &shown["targets"][0];
    assert_eq!(json!([shown["outbox"], target["queue"], target["events"]]), json!([2, "next", 2]));
    assert!(target["oldest_age_seconds"].is_f64(), "{target}");
    let table = fixture.ok("queue show q").await;
    assert_contains(&table, &["2 waiting, 2 emitted, 0 forwarded", "LAST ERROR", "is full"]);

    fixture.run("queue delete q").await.fails(9, &["the 2 events in its outbox"]);
    fixture.ok("queue purge q --yes").await;
    fixture.ok("queue update next --set max_pending=default").await;
    assert_eq!(fixture.until("queue show q", "/outbox", 0).await["targets"], json!([]));
    assert_eq!(column(&fixture.json("peek next").await, "payload"), ["old", "1", "2"]);
}
