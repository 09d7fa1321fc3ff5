//! The operator's commands do what they say, and destroy nothing unasked.

use std::process::Stdio;

use keylane::proto::{Ack, AckRequest};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Site, column, finish, has};
use crate::support::within;

#[tokio::test]
async fn a_queue_is_created_changed_paused_purged_and_deleted() {
    let site = Site::start().await;
    assert_eq!(site.json("queue list").await, json!([]));
    site.ok("queue create q --set lease_timeout=10s --set max_attempts=3").await;
    site.run("queue create q").await.fails(5, &["\"q\""]);
    site.ok("queue update q --set max_attempts=default").await;
    site.push("a:1 a:2 b:1").await;
    site.lease("w").await;
    let queue = site.json("queue show q").await;
    assert_eq!([&queue["pending"], &queue["leased_keys"], &queue["dead"]], [3, 1, 0]);
    assert_eq!(
        [&queue["settings"]["lease_timeout"], &queue["settings"]["max_attempts"]],
        ["10s", "10"]
    );
    has(&site.ok("queue show q").await, &["3 events", "1 leased", "lease_timeout"]);

    site.ok("queue pause q").await;
    has(&site.ok("queue list").await, &["PENDING", "paused"]);
    site.ok("queue resume q").await;
    assert_eq!(site.json("queue list").await[0]["paused"], false);

    site.run("queue purge q").await.fails(9, &["3 events", "--yes"]);
    site.run("queue delete q").await.fails(9, &["3 events", "--yes"]);
    assert_eq!(site.ok("queue purge q --yes").await, "purged 3 events\n");
    site.ok("queue delete q --yes").await;
    site.run("queue show q").await.fails(4, &["\"q\""]);
}

#[tokio::test]
async fn keys_are_listed_resumed_skipped_banned_and_purged() {
    let site = Site::start().await;
    site.ok("queue create q --set max_attempts=1").await;
    site.push("old:1").await;
    site.fail_one("boom").await;
    site.push("deep:1 deep:2 deep:3").await;
    let keys = async |flags| column(&site.json(&format!("key list q {flags}")).await, "key");
    assert_eq!(keys("--sort depth").await, ["deep", "old"]);
    assert_eq!(keys("--sort age -n 1").await, ["old"]);
    assert_eq!(keys("--status held").await, ["old"]);
    has(&site.ok("key list q").await, &["held", "boom", "no-worker"]);

    assert_eq!(site.ok("key resume q --all").await, "resumed 1 key\n");
    has(&site.ok("key resume q old --yes").await, &["nothing was changed"]);
    site.ok("key skip q deep --yes").await;
    assert_eq!(site.pending("deep").await, ["2", "3"]);

    site.ok("key ban q deep --for 1h").await;
    site.run("push q --key deep --data 4").await.fails(6, &["banned"]);
    site.ok("key unban q deep").await;
    site.push("deep:4").await;
    site.run("key purge q deep").await.fails(9, &["3 events", "--yes"]);
    assert_eq!(site.ok("key purge q deep --yes").await, "purged 3 events\n");
    assert_eq!(site.pending("old").await, ["1"]);
}

#[tokio::test]
async fn key_state_is_shown_and_cleared() {
    let site = Site::start().await;
    site.push("a:1").await;
    let lease = site.lease("").await;
    let state = Some("balance=7".into());
    let acks =
        vec![Ack { key: lease.key, token: lease.token, through_id: lease.events[0].id, state }];
    site.unary().await.ack(AckRequest { queue: "q".into(), acks }).await.unwrap();

    site.run("key state q a --clear").await.fails(9, &["--yes"]);
    assert_eq!(site.ok("key state q a").await, "balance=7\n");
    site.ok("key state q a --clear --yes").await;
    assert_eq!(site.json("key state q a").await, json!({"key": "a", "state": ""}));
}

#[tokio::test]
async fn dead_letters_are_listed_shown_redriven_and_purged() {
    let site = Site::start().await;
    site.ok("queue create q --set max_attempts=1 --set on_exhausted=skip").await;
    for event in ["a:first", "b:second", "c:third", "c:fourth"] {
        site.push(event).await;
        site.fail_one("boom").await;
    }
    let letters = site.json("dead list q").await;
    assert_eq!(column(&letters, "key"), ["a", "b", "c", "c"]);
    has(&site.ok("dead list q --key b").await, &["REASON", "boom"]);
    let id = &letters[0]["id"];
    has(&site.ok(&format!("dead show q {id}")).await, &["boom", "first"]);
    assert_eq!(site.json(&format!("dead show q {id}")).await["event"]["payload"], "first");

    site.push("a:later").await;
    site.ok(&format!("dead redrive q {id}")).await;
    assert_eq!(site.pending("a").await, ["later", "first"]);
    site.run(&format!("dead show q {id}")).await.fails(4, &[&id.to_string()]);
    assert_eq!(site.run("dead purge q --yes").await.status, Some(2), "nothing is selected");
    site.run("dead purge q --key c").await.fails(9, &["2 dead letters", "--yes"]);
    assert_eq!(site.ok("dead purge q --key c --yes").await, "purged 2 dead letters\n");
    assert_eq!(site.ok("dead redrive q --all").await, "redrove 1 dead letter\n");
}

#[tokio::test]
async fn assignments_follow_moves_evictions_and_drains() {
    let site = Site::start().await;
    site.push("a:1").await;
    let one = site.work("--name one", "true");
    site.until("queue show q", "/pending", 0).await;
    let _two = site.work("--name two", "true");
    site.until("queue show q", "/workers", 2).await;
    has(&site.ok("workers q").await, &["one", "two", "active"]);
    has(&site.ok("assignments q --key a").await, &["WORKER", "one"]);

    let mut watch = site.command("assignments q --watch").spawn().unwrap();
    let mut changes = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut change = async || within("a change", changes.next_line()).await.unwrap().unwrap();
    has(&change().await, &["a  assigned to one"]);
    site.ok("key move q a two").await;
    has(&change().await, &["a  moved from one to two"]);
    assert_eq!(site.json("assignments q --worker one").await, json!([]));
    assert_eq!(column(&site.json("assignments q").await, "worker"), ["two"]);
    site.ok("worker evict q two").await;
    has(&change().await, &["a  left two"]);

    site.ok("worker drain q one").await;
    finish(one).await.ok();
    site.run("worker drain q nobody").await.fails(4, &["nobody"]);
}

#[tokio::test]
async fn a_list_longer_than_a_page_is_whole_and_may_be_cut_short() {
    let site = Site::start().await;
    let rows: String = (0..2500).map(|n| format!("{n}\n")).collect();
    site.pipe(format!("k\n{rows}"), "push q --key-field k").await.ok();
    let mut keys = column(&site.json("key list q").await, "key");
    keys.sort_by_key(|key| key.parse::<u32>().unwrap());
    assert_eq!(keys, rows.lines().collect::<Vec<_>>());

    let mut list = site.command("peek q --all").stdout(Stdio::piped()).spawn().unwrap();
    drop(list.stdout.take());
    let ran = finish(list).await;
    assert_eq!((ran.status, &*ran.err), (Some(0), ""));
}

#[tokio::test]
async fn users_text_cannot_steer_the_terminal() {
    let site = Site::start().await;
    let text = "a\u{1b}[2J\u{9b}\u{202e}\rb";
    site.ok("queue create q --set retry_min=1h --set retry_max=1h").await;
    for _ in 0..2 {
        site.run_with("push q", &["--key", text, "--data", text, "--type", text]).await.ok();
    }
    site.run_with("key skip q --yes", &[text]).await.ok();
    site.fail_one(text).await;
    let commands: [(&str, &[&str]); 4] =
        [("peek q", &[]), ("key list q", &[]), ("dead list q", &[]), ("key show q", &[text])];
    for (command, more) in commands {
        has(&site.run_with(command, more).await.ok(), &[r"a\u{1b}[2J\u{9b}\u{202e}\rb"]);
        for flag in ["", "--json"] {
            let out = site.run_with(&format!("{command} {flag}"), more).await.ok();
            assert!(
                out.chars().all(|c| c == '\n' || c == '…' || matches!(c, ' '..='~')),
                "{out:?}"
            );
        }
    }
    assert_eq!(site.json("key list q").await[0]["key"], text);
}

#[tokio::test]
async fn a_command_under_work_authenticates_with_the_token_file() {
    let mut site = Site::start().await;
    let hash: String = Sha256::digest("secret").iter().map(|byte| format!("{byte:02x}")).collect();
    let rights =
        ["push", "work", "read", "admin"].map(|right| format!("{right} = [\"*\"]\n")).concat();
    site.write("tokens.toml", format!("[[token]]\nname = \"ci\"\nsha256 = \"{hash}\"\n{rights}"));
    site.write("token", "secret\n");
    site.server.args.extend(["--tokens".into(), site.path("tokens.toml").display().to_string()]);
    site.server.restart().await;
    site.run("queue list").await.fails(7, &["token"]);
    site.run("work q --token wrong").await.fails(7, &["token"]);
    site.ok("push q --key a --data 1 --token-file token").await;

    let mut work = site.command("work q --until-empty --");
    work.arg(env!("CARGO_BIN_EXE_keylane"));
    work.args("push next --key a --data-file - --token-file token".split(' '));
    finish(work.env("KEYLANE_ACCESS_TOKEN", "secret").spawn().unwrap()).await.ok();
    assert_eq!(site.json("peek next --token secret").await[0]["payload"], "1");
    assert!(!site.ok("key show next a --token secret").await.contains("secret"));
}
