//! The operator's commands have their stated effect, and ask before they destroy anything.

use std::process::Stdio;

use keylane::proto::{Ack, AckRequest};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Fixture, assert_contains, column, finish};
use crate::support::within;

#[tokio::test]
async fn a_queue_is_created_changed_paused_purged_and_deleted() {
    let fixture = Fixture::start().await;
    assert_eq!(fixture.json("queue list").await, json!([]));
    fixture.ok("queue create q --set lease_timeout=10s --set max_attempts=3").await;
    fixture.run("queue create q").await.fails(5, &["\"q\""]);
    fixture.ok("queue update q --set max_attempts=default").await;
    fixture.push("a:1 a:2 b:1").await;
    fixture.lease("w").await;
    let queue = fixture.json("queue show q").await;
    assert_eq!([&queue["pending"], &queue["leased_keys"], &queue["dead"]], [3, 1, 0]);
    assert_eq!(
        [&queue["settings"]["lease_timeout"], &queue["settings"]["max_attempts"]],
        ["10s", "10"]
    );
    assert_contains(&fixture.ok("queue show q").await, &["3 events", "1 leased", "lease_timeout"]);

    fixture.ok("queue pause q").await;
    assert_contains(&fixture.ok("queue list").await, &["PENDING", "paused"]);
    fixture.ok("queue resume q").await;
    assert_eq!(fixture.json("queue list").await[0]["paused"], false);

    fixture.run("queue purge q").await.fails(9, &["3 events", "--yes"]);
    fixture.run("queue delete q").await.fails(9, &["3 events", "--yes"]);
    assert_eq!(fixture.ok("queue purge q --yes").await, "purged 3 events\n");
    fixture.ok("queue delete q --yes").await;
    fixture.run("queue show q").await.fails(4, &["\"q\""]);
}

#[tokio::test]
async fn keys_are_listed_resumed_skipped_banned_and_purged() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1").await;
    fixture.push("old:1").await;
    fixture.fail_one("boom").await;
    fixture.push("deep:1 deep:2 deep:3").await;
    let keys = async |flags| column(&fixture.json(&format!("key list q {flags}")).await, "key");
    assert_eq!(keys("--sort depth").await, ["deep", "old"]);
    assert_eq!(keys("--sort age -n 1").await, ["old"]);
    assert_eq!(keys("--status held").await, ["old"]);
    assert_contains(&fixture.ok("key list q").await, &["held", "boom", "no-worker"]);

    assert_eq!(fixture.ok("key resume q --all").await, "resumed 1 key\n");
    assert_contains(&fixture.ok("key resume q old --yes").await, &["nothing was changed"]);
    fixture.ok("key skip q deep --yes").await;
    assert_eq!(fixture.pending("deep").await, ["2", "3"]);

    fixture.ok("key ban q deep --for 1h").await;
    fixture.run("push q --key deep --data 4").await.fails(6, &["banned"]);
    fixture.ok("key unban q deep").await;
    fixture.push("deep:4").await;
    fixture.run("key purge q deep").await.fails(9, &["3 events", "--yes"]);
    assert_eq!(fixture.ok("key purge q deep --yes").await, "purged 3 events\n");
    assert_eq!(fixture.pending("old").await, ["1"]);
}

#[tokio::test]
async fn key_state_is_shown_and_cleared() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    let lease = fixture.lease("").await;
    let state = Some("balance=7".into());
    let acks = vec![Ack {
        key: lease.key,
        token: lease.token,
        through_id: lease.events[0].id,
        state,
        ..Default::default()
    }];
    fixture.unary().await.ack(AckRequest { queue: "q".into(), acks }).await.unwrap();

    fixture.run("key state q a --clear").await.fails(9, &["--yes"]);
    assert_eq!(fixture.ok("key state q a").await, "balance=7\n");
    fixture.ok("key state q a --clear --yes").await;
    assert_eq!(fixture.json("key state q a").await, json!({"key": "a", "state": ""}));
}

#[tokio::test]
async fn dead_letters_are_listed_shown_redriven_and_purged() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1 --set on_exhausted=skip").await;
    for event in ["a:first", "b:second", "c:third", "c:fourth"] {
        fixture.push(event).await;
        fixture.fail_one("boom").await;
    }
    let letters = fixture.json("dead list q").await;
    assert_eq!(column(&letters, "key"), ["a", "b", "c", "c"]);
    assert_contains(&fixture.ok("dead list q --key b").await, &["REASON", "boom"]);
    let id = &letters[0]["id"];
    assert_contains(&fixture.ok(&format!("dead show q {id}")).await, &["boom", "first"]);
    assert_eq!(fixture.json(&format!("dead show q {id}")).await["event"]["payload"], "first");

    fixture.push("a:later").await;
    fixture.ok(&format!("dead redrive q {id}")).await;
    assert_eq!(fixture.pending("a").await, ["later", "first"]);
    fixture.run(&format!("dead show q {id}")).await.fails(4, &[&id.to_string()]);
    assert_eq!(fixture.run("dead purge q --yes").await.status, Some(2), "nothing is selected");
    fixture.run("dead purge q --key c").await.fails(9, &["2 dead letters", "--yes"]);
    assert_eq!(fixture.ok("dead purge q --key c --yes").await, "purged 2 dead letters\n");
    assert_eq!(fixture.ok("dead redrive q --all").await, "redrove 1 dead letter\n");
}

#[tokio::test]
async fn assignments_follow_moves_evictions_and_drains() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    let one = fixture.work("--name one", "true");
    fixture.until("queue show q", "/pending", 0).await;
    let _two = fixture.work("--name two", "true");
    fixture.until("queue show q", "/workers", 2).await;
    assert_contains(&fixture.ok("workers q").await, &["one", "two", "active"]);
    assert_contains(&fixture.ok("assignments q --key a").await, &["WORKER", "one"]);

    let mut watch = fixture.command("assignments q --watch").spawn().unwrap();
    let mut changes = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut change = async || within("a change", changes.next_line()).await.unwrap().unwrap();
    assert_contains(&change().await, &["a  assigned to one"]);
    fixture.ok("key move q a two").await;
    assert_contains(&change().await, &["a  moved from one to two"]);
    assert_eq!(fixture.json("assignments q --worker one").await, json!([]));
    assert_eq!(column(&fixture.json("assignments q").await, "worker"), ["two"]);
    fixture.ok("worker evict q two").await;
    assert_contains(&change().await, &["a  left two"]);

    fixture.ok("worker drain q one").await;
    finish(one).await.ok();
    fixture.run("worker drain q nobody").await.fails(4, &["nobody"]);
}

#[tokio::test]
async fn a_list_longer_than_a_page_is_whole_and_may_be_cut_short() {
    let fixture = Fixture::start().await;
    let rows: String = (0..2500).map(|n| format!("{n}\n")).collect();
    fixture.pipe(format!("k\n{rows}"), "push q --key-field k").await.ok();
    let mut keys = column(&fixture.json("key list q").await, "key");
    keys.sort_by_key(|key| key.parse::<u32>().unwrap());
    assert_eq!(keys, rows.lines().collect::<Vec<_>>());

    let mut list = fixture.command("peek q --all").stdout(Stdio::piped()).spawn().unwrap();
    drop(list.stdout.take());
    let finished = finish(list).await;
    assert_eq!((finished.status, &*finished.err), (Some(0), ""));
}

#[tokio::test]
async fn users_text_cannot_steer_the_terminal() {
    let fixture = Fixture::start().await;
    let text = "a\u{1b}[2J\u{9b}\u{202e}\rb";
    fixture.ok("queue create q --set retry_min=1h --set retry_max=1h").await;
    for _ in 0..2 {
        fixture.run_with("push q", &["--key", text, "--data", text, "--type", text]).await.ok();
    }
    fixture.run_with("key skip q --yes", &[text]).await.ok();
    fixture.fail_one(text).await;
    let commands: [(&str, &[&str]); 4] =
        [("peek q", &[]), ("key list q", &[]), ("dead list q", &[]), ("key show q", &[text])];
    for (command, more) in commands {
        assert_contains(
            &fixture.run_with(command, more).await.ok(),
            &[r"a\u{1b}[2J\u{9b}\u{202e}\rb"],
        );
        for flag in ["", "--json"] {
            let out = fixture.run_with(&format!("{command} {flag}"), more).await.ok();
            assert!(
                out.chars().all(|c| c == '\n' || c == '…' || matches!(c, ' '..='~')),
                "{out:?}"
            );
        }
    }
    assert_eq!(fixture.json("key list q").await[0]["key"], text);
}

#[tokio::test]
async fn a_command_under_work_authenticates_with_the_token_file() {
    let mut fixture = Fixture::start().await;
    let hash: String = Sha256::digest("secret").iter().map(|byte| format!("{byte:02x}")).collect();
    let rights =
        ["push", "work", "read", "admin"].map(|right| format!("{right} = [\"*\"]\n")).concat();
    fixture
        .write("tokens.toml", format!("[[token]]\nname = \"ci\"\nsha256 = \"{hash}\"\n{rights}"));
    fixture.write("token", "\u{feff}secret\r\n");
    fixture.write("empty", "\n");
    fixture
        .server
        .args
        .extend(["--tokens".into(), fixture.path("tokens.toml").display().to_string()]);
    fixture.server.restart().await;
    fixture.run("queue list").await.fails(7, &["token"]);
    fixture.run("queue list --token-file empty").await.fails(7, &["is empty"]);
    fixture.run("work q --token wrong").await.fails(7, &["token"]);
    fixture.ok("push q --key a --data 1 --token-file token").await;

    let mut work = fixture.command("work q --until-empty --");
    work.arg(env!("CARGO_BIN_EXE_keylane"));
    work.args("push next --key a --data-file - --token-file token".split(' '));
    finish(work.env("KEYLANE_ACCESS_TOKEN", "secret").spawn().unwrap()).await.ok();
    assert_eq!(fixture.json("peek next --token secret").await[0]["payload"], "1");
    assert!(!fixture.ok("key show next a --token secret").await.contains("secret"));
}
