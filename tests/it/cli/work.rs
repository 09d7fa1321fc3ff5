//! `keylane work` acks exactly the events that succeeded, and keeps its credentials from commands.

use std::{collections::HashSet, process::Stdio};

use rustix::process::Signal;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{Fixture, assert_contains, column, finish, json_lines, signal, until_file};
use crate::support::within;

#[tokio::test]
async fn a_command_gets_each_event_in_order_until_it_succeeds() {
    let fixture = Fixture::start().await;
    fixture.push("a:1 a:2").await;
    let id = fixture.json("peek q").await[0]["id"].clone();
    let script = r#"echo "$KEYLANE_QUEUE $KEYLANE_KEY $(cat) $KEYLANE_ATTEMPT $KEYLANE_ID $KEYLANE_TOKEN"
        [ -e failed ] || { touch failed; exit 1; }"#;
    let out = finish(fixture.work("--until-empty", script)).await.ok();
    let runs: Vec<Vec<_>> = out.lines().map(|line| line.split(' ').collect()).collect();
    let starts: Vec<_> = runs.iter().map(|run| run[..4].join(" ")).collect();
    assert_eq!(starts, ["q a 1 1", "q a 1 2", "q a 2 1"]);
    assert_eq!(runs[0][4], id.to_string());
    assert!(runs[0][5].parse::<u64>().unwrap() < runs[1][5].parse().unwrap());
    assert_eq!(fixture.json("queue show q").await["pending"], 0);
}

#[tokio::test]
async fn status_65_is_not_retried_and_standard_error_is_in_the_reason_on_request() {
    let fixture = Fixture::start().await;
    fixture.push("bad:1 bad:2 good:1").await;
    let script =
        r#"[ $KEYLANE_KEY = good ] || { printf 'one\nno such account\n\n' >&2; exit 65; }"#;
    let finished = finish(fixture.work("--until-empty --stderr-in-reason", script)).await;
    assert_contains(&finished.err, &["one\nno such account\n", "exit status 65"]);
    finished.ok();
    let key = fixture.json("key show q bad").await;
    assert_eq!(
        (&key["status"], &key["failures"], &key["pending"]),
        (&json!("held"), &json!(1), &json!(2))
    );
    assert_eq!(key["last_failure"], "exit status 65: no such account");
    assert!(fixture.pending("good").await.is_empty());
}

#[tokio::test]
async fn standard_error_does_not_reach_the_server() {
    let fixture = Fixture::start().await;
    fixture.push("a:s3cret").await;
    assert_contains(
        &finish(fixture.work("--until-empty", "cat >&2; exit 65")).await.err,
        &["s3cret"],
    );
    assert_eq!(fixture.json("key show q a").await["last_failure"], "exit status 65");
    assert_eq!(fixture.json("history q --key -1 -n 1").await, serde_json::json!([]));
    let noted = async || Some(fixture.ok("history q").await).filter(|it| it.contains("status 65"));
    let history = crate::support::eventually("the failure to be in the history", noted).await;
    assert!(!(history + &fixture.server.log()).contains("s3cret"));
}

#[tokio::test]
async fn a_command_gets_none_of_the_workers_credentials() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    fixture.write("s3cret.token", "s3cret");
    let mut work = fixture.command("work q --until-empty -- env");
    work.env("KEYLANE_ACCESS_TOKEN", "s3cret").env("KEYLANE_ACCESS_TOKEN_FILE", "s3cret.token");
    work.env("KEYLANE_SERVE_TLS_KEY", "s3cret.pem").env("KEYLANE_MINE", "kept");
    let out = finish(work.spawn().unwrap()).await.ok();
    assert_contains(&out, &["KEYLANE_SERVER=", "KEYLANE_MINE=kept"]);
    assert!(!out.contains("s3cret"));
}

#[tokio::test]
async fn a_large_payload_passes_through_a_command_unchanged() {
    let fixture = Fixture::start().await;
    let payload: String = (0..1400).map(|n| format!("{}\n", "x".repeat(n))).collect();
    fixture.pipe(&payload, "push q --key a --data-file -").await.ok();
    assert!(fixture.ok("work q --until-empty -- cat").await == payload);
}

#[tokio::test]
async fn a_command_need_not_read_a_large_payload_and_may_leave_a_child() {
    let fixture = Fixture::start().await;
    fixture.pipe(vec![b'x'; 1 << 20], "push q --key a --data-file -").await.ok();
    let script = format!("exec 3<&0; ({}) >/dev/null &", until_file("never"));
    finish(fixture.work("--until-empty", &script)).await.ok();
    assert_eq!(fixture.json("queue show q").await["pending"], 0);
}

#[tokio::test]
async fn a_command_that_cannot_run_uses_no_attempt() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    fixture.run("work q -- ./missing").await.fails(2, &["cannot run \"./missing\""]);
    assert_eq!(fixture.json("peek q").await[0]["attempt"], 1);
}

#[tokio::test]
async fn commands_run_side_by_side_and_keep_their_leases_past_the_timeout() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set lease_timeout=3s").await;
    fixture.push("a:1 b:1").await;
    let script = format!("echo $KEYLANE_ATTEMPT >> $KEYLANE_KEY; {}", until_file("go"));
    let worker = fixture.work("--concurrency 2 --until-empty", &script);
    tokio::join!(fixture.written("a"), fixture.written("b"));
    crate::support::eventually("the lease to grow old", async || {
        let age = fixture.json("key show q a").await["lease"]["age_seconds"].as_f64();
        age.filter(|&age| age > 4.0)
    })
    .await;
    fixture.write("go", "");
    finish(worker).await.ok();
    assert_eq!([fixture.read("a"), fixture.read("b")], ["1\n", "1\n"]);
}

#[tokio::test]
async fn sigterm_finishes_what_has_started_and_hands_back_the_rest() {
    let fixture = Fixture::start().await;
    fixture.push("a:1 a:2").await;
    let worker = fixture.work("", &format!("echo > started; {}", until_file("go")));
    fixture.written("started").await;
    signal(&worker, Signal::TERM);
    fixture.until("workers q", "/0/status", "draining").await;
    fixture.write("go", "");
    finish(worker).await.ok();
    let left = fixture.json("peek q").await;
    assert_eq!((column(&left, "payload"), &left[0]["attempt"]), (vec!["2".into()], &json!(1)));
}

#[tokio::test]
async fn until_empty_outlasts_a_restart_of_the_server() {
    let mut fixture = Fixture::start().await;
    fixture.ok("queue create q --set handover_grace=2m --set lease_timeout=2m").await;
    fixture.push("a:1 a:2").await;
    let script = format!("echo > started; {}; cat", until_file("go"));
    let worker = fixture.work("--until-empty", &script);
    fixture.written("started").await;
    fixture.server.restart().await;
    fixture.write("go", "");
    assert_eq!(finish(worker).await.ok(), "12");
    assert_eq!(fixture.json("queue show q").await["pending"], 0);
}

#[tokio::test]
async fn a_worker_waits_for_its_queue_and_takes_only_its_priorities() {
    let fixture = Fixture::start().await;
    let mut worker = fixture.work("--min-priority 5", "echo $KEYLANE_TYPE >> seen");
    within("a warning", worker.stderr.as_mut().unwrap().read_u8()).await.unwrap();
    fixture.ok("queue create q --set priority.alarm=9").await;
    fixture.ok("push q --key a --data 1 --type reading").await;
    fixture.ok("push q --key b --data 1 --type alarm").await;
    fixture.until("queue show q", "/pending", 1).await;
    assert_eq!(fixture.read("seen"), "alarm\n");
}

#[tokio::test]
async fn printed_events_are_json_lines_that_cannot_steer_a_terminal() {
    let fixture = Fixture::start().await;
    fixture.run_with("push q --key k --data", &["é\n\u{1b}\u{9b}"]).await.ok();
    fixture.pipe(b"\xff", "push q --key k --data-file -").await.ok();
    let ids = fixture.json("peek q").await;
    let out = fixture.ok("work q --until-empty").await;
    assert!(!out.contains(['\u{1b}', '\u{9b}']));
    let expected = [
        json!({"key": "k", "id": ids[0]["id"], "attempt": 1, "redelivered": false, "payload": "é\n\u{1b}\u{9b}"}),
        json!({"key": "k", "id": ids[1]["id"], "attempt": 1, "redelivered": false, "payload_base64": "/w=="}),
    ];
    assert_eq!(json_lines(&out), expected);
}

#[tokio::test]
async fn what_cannot_be_printed_is_not_acked() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let finished = finish(fixture.command("work q").stdout(writer).spawn().unwrap()).await;
    assert_eq!((finished.status, &*finished.err), (Some(0), ""));
    if let Ok(full) = std::fs::File::options().write(true).open("/dev/full") {
        let finished = finish(fixture.command("work q").stdout(full).spawn().unwrap()).await;
        finished.fails(1, &["cannot write to standard output"]);
    }
    assert_eq!(fixture.json("peek q").await[0]["attempt"], 1);
}

#[tokio::test]
async fn workers_that_share_a_pipe_write_whole_lines() {
    let fixture = Fixture::start().await;
    let rows: String = (0..3000).map(|n| format!("{},{n:0200}\n", n % 300)).collect();
    fixture.pipe(format!("k,n\n{rows}"), "push q --key-field k").await.ok();
    let (reader, writer) = std::io::pipe().unwrap();
    let start = |_| {
        let out = Stdio::from(writer.try_clone().unwrap());
        fixture.command("work q --until-empty").stdout(out).spawn().unwrap()
    };
    let _workers = [0, 1, 2].map(start);
    drop(writer);
    let out = tokio::task::spawn_blocking(|| std::io::read_to_string(reader).unwrap());
    let lines = json_lines(&within("the workers to end", out).await.unwrap());
    assert_eq!(column(&lines.into(), "payload").into_iter().collect::<HashSet<_>>().len(), 3000);
}
