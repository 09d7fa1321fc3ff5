//! The timer flags of `keylane push`, `keylane timer` and `keylane schedule`.

use std::time::{Duration, SystemTime};

use super::{Fixture, assert_contains, column, finish, json_lines};

#[tokio::test]
async fn timers_are_pushed_listed_cancelled_and_purged() {
    let fixture = Fixture::start().await;
    let tomorrow = humantime::format_rfc3339(SystemTime::now() + Duration::from_hours(24));
    let date = &tomorrow.to_string()[..10];
    let at = format!("push q --key a --data 1 --timer 007 --at {date}T23:30:00+05:30");
    assert!(fixture.ok(&at).await.starts_with("pushed timer "));
    let rows = fixture.pipe("id\nb\nc\n", "push q --key-field id --after 90h --timer remind").await;
    assert_eq!(rows.ok(), "pushed 2 timers to queue \"q\"\n");

    assert_eq!(column(&fixture.json("timer list q").await, "name"), ["007", "remind", "remind"]);
    let due = column(&fixture.json("timer list q --key a").await, "due_time");
    assert_eq!(due, [format!("{date}T18:00:00.000Z")]);
    assert_contains(&fixture.ok("key show q b").await, &["TIMER", "remind", "3d 17h"]);
    let queue = fixture.json("queue show q").await;
    assert_eq!([&queue["timers"], &queue["pending"]], [3, 0]);
    assert_eq!(fixture.ok("work q --until-empty").await, "");

    assert_eq!(fixture.ok("timer cancel q a 007").await, "cancelled timer \"007\" of key \"a\"\n");
    assert_contains(&fixture.ok("timer cancel q a 007").await, &["has no timer \"007\""]);
    assert_eq!(fixture.json("timer cancel q a 007").await["cancelled"], false);
    fixture.run("key purge q b").await.fails(9, &["0 events and 1 timer"]);
    fixture.run("queue purge q").await.fails(9, &["0 events and 2 timers"]);
}

#[tokio::test]
async fn timer_flags_that_do_not_fit_together_push_nothing() {
    let fixture = Fixture::start().await;
    for (flags, words) in [
        ("--timer remind", "--after"),
        ("--after 1h --delay 1h", "--delay"),
        ("--after 1h --at 2030-01-31T09:00:00Z", "--at"),
        ("--at 2030-01-31T09:00:00", "with its offset"),
        ("--after 11years", "ten years"),
    ] {
        let finished = fixture.run(&format!("push q --key a --data 1 {flags}")).await;
        assert!(finished.status == Some(2) && finished.err.contains(words), "{finished:?}");
    }
    assert_eq!(fixture.json("queue list").await, serde_json::json!([]));
}

#[tokio::test]
async fn command_cancels_a_timer_only_with_its_ack() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1").await;
    for key in ["acks", "fails"] {
        let push = format!("push q --key {key} --data 1 --after 1h --timer");
        fixture.run_with(&push, &["pay now"]).await.ok();
    }
    fixture.push("acks:1 fails:1").await;
    let script = r#"echo cancel-timer pay now >> "$KEYLANE_REPLY"; [ "$KEYLANE_KEY" = acks ]"#;
    finish(fixture.work("--until-empty", script)).await.ok();
    assert_eq!(column(&fixture.json("timer list q").await, "key"), ["fails"]);
}

#[tokio::test]
async fn schedule_is_created_fires_and_is_deleted() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q").await;
    let create = "schedule create q tick --key a --data 007 --type t --tz Asia/Tokyo --cron";
    fixture.run_with(create, &["often"]).await.fails(2, &["often"]);
    let created = fixture.run_with(create, &["* * * * * *"]).await.ok();
    assert_contains(&created, &["created schedule \"tick\": its next occurrence is at 2"]);
    assert_contains(&fixture.ok("schedule list q").await, &["* * * * * *", "Asia/Tokyo"]);
    assert_eq!(column(&fixture.json("schedule list q").await, "payload"), ["007"]);
    fixture.until("peek q", "/0/type", "t").await;

    fixture.run("schedule delete q tick").await.fails(9, &["\"tick\"", "--yes"]);
    assert_eq!(fixture.ok("schedule delete q tick --yes").await, "deleted schedule \"tick\"\n");
    for words in ["schedule delete q tick", "schedule delete q tick --yes"] {
        fixture.run(words).await.fails(4, &["has no schedule \"tick\""]);
    }
    let events = json_lines(&fixture.ok("work q --until-empty").await);
    assert_eq!(events[0]["headers"]["keylane-schedule"], "tick");
}
