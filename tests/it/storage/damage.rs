//! Damage is reported with its file and offset, never skipped and never delivered. `data repair` gives
//! up no more than it says.

use std::fs;
use std::path::Path;
use std::time::Duration;

use keylane::admin::KeyStatus;
use keylane::proto as pb;

use super::{Calls, Ran, file, flip, offline};
use crate::shards::timers::timed;
use crate::support::Process;

const EVENTS: [&str; 6] =
    ["ada:first", "ada:second", "ada:third", "bob:fourth", "cyd:fifth", "cyd:sixth"];

/// A stopped server that was pushed [`EVENTS`], one at a time.
async fn stopped(cleanly: bool) -> Process {
    let mut server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    for event in EVENTS {
        calls.push(&[event]).await.unwrap();
    }
    match cleanly {
        true => assert!(server.terminate().await.success()),
        false => server.kill().await,
    }
    server
}

async fn serve(data: &Path) -> Ran {
    offline(&["serve", "--listen", "127.0.0.1:0", "--http", "off"], data).await
}

async fn repair_and_drain(server: &mut Process) -> Vec<String> {
    offline(&["data", "repair", "--yes"], server.data()).await.expect(0, &["repaired"]);
    offline(&["data", "verify"], server.data()).await.expect(0, &["is sound"]);
    server.restart().await;
    Calls::to(server.address()).await.drain().await
}

fn without(lost: &str) -> Vec<&'static str> {
    EVENTS.into_iter().filter(|event| *event != lost).collect()
}

#[tokio::test]
async fn a_sound_directory_is_left_alone() {
    for cleanly in [true, false] {
        let server = stopped(cleanly).await;
        let before = fs::read(file(server.data(), "log")).unwrap();
        offline(&["data", "verify"], server.data()).await.expect(0, &["is sound: 6 events"]);
        offline(&["data", "repair"], server.data()).await.expect(0, &["needs no repair"]);
        assert_eq!(fs::read(file(server.data(), "log")).unwrap(), before);
    }
    let empty = tempfile::tempdir().unwrap();
    offline(&["data", "verify"], empty.path())
        .await
        .expect(1, &["is not a Keylane data directory"]);
    assert_eq!(fs::read_dir(empty.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_damaged_payload_holds_its_key_and_uses_no_attempt() {
    for cleanly in [true, false] {
        let mut server = stopped(cleanly).await;
        flip(&file(server.data(), "log"), "second");
        server.restart().await;
        let calls = Calls::to(server.address()).await;
        assert_eq!(calls.drain().await, ["ada:first", "bob:fourth", "cyd:fifth", "cyd:sixth"]);
        let ada = calls.admin.key("q", "ada").await.unwrap();
        assert_eq!((ada.status(), ada.pending, ada.failures), (KeyStatus::Held, 2, 0));
        assert!(ada.last_failure.contains("log-0000000001 is damaged at offset"), "{ada:?}");
        calls.admin.skip_key("q", "ada").await.unwrap();
        assert_eq!(calls.drain().await, ["ada:third"]);
    }
}

#[tokio::test]
async fn repair_gives_up_a_damaged_timer_and_keeps_the_others() {
    let mut server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    for (key, payload) in [("ada", "damaged-payload"), ("bob", "sound-payload")] {
        let timer = timed(key, "remind", Duration::from_secs(3600));
        calls.push_events(vec![pb::Event { payload: payload.into(), ..timer }]).await.unwrap();
    }
    server.kill().await;
    flip(&file(server.data(), "log"), "damaged-payload");
    offline(&["data", "repair", "--yes"], server.data()).await.expect(0, &["ada", "repaired"]);
    offline(&["data", "verify"], server.data()).await.expect(0, &["is sound"]);
    server.restart().await;
    let timers = Calls::to(server.address()).await.admin.timers("q", None).all().await.unwrap();
    assert_eq!(timers.iter().map(|timer| &timer.key).collect::<Vec<_>>(), ["bob"]);
}

#[tokio::test]
async fn repair_lists_what_it_gives_up_and_keeps_the_damaged_files() {
    let mut server = stopped(false).await;
    let log = file(server.data(), "log");
    let offset = flip(&log, "second");
    let damaged = fs::read(&log).unwrap();
    let lost = "lost: event 2 of key \"ada\" in queue \"q\"";
    offline(&["data", "verify"], server.data()).await.expect(1, &[lost, "keylane data repair"]);
    let json = offline(&["data", "verify", "--json"], server.data()).await.text;
    let json: serde_json::Value =
        serde_json::from_str(json.split_once("\nerror").unwrap().0).unwrap();
    let finding = &json["findings"][0];
    assert_eq!(
        (&finding["file"], &finding["keys"][0]["key"]),
        (&log.to_str().into(), &"ada".into())
    );
    assert!(
        (offset - 40..offset).contains(&(finding["offset"].as_u64().unwrap() as usize)),
        "{finding}"
    );

    offline(&["data", "repair"], server.data()).await.expect(9, &[lost, "add --yes"]);
    assert_eq!(fs::read(&log).unwrap(), damaged);
    assert_eq!(repair_and_drain(&mut server).await, without("ada:second"));
    let folders = fs::read_dir(server.data()).unwrap().map(|entry| entry.unwrap().path());
    let kept =
        folders.filter(|it| it.to_str().unwrap().contains("shard-0.damaged-")).last().unwrap();
    assert_eq!(fs::read(kept.join("log-0000000001")).unwrap(), damaged);
    assert!(fs::read_to_string(kept.join("given-up.json")).unwrap().contains("\"ada\""));
}

#[tokio::test]
async fn entries_behind_a_damaged_one_are_kept_and_tokens_go_on_rising() {
    let mut server = stopped(false).await;
    server.restart().await;
    let calls = Calls::to(server.address()).await;
    let leases = calls.pull().await;
    calls.ack(leases.iter().find(|lease| lease.key == "cyd").unwrap(), None).await.unwrap();
    server.kill().await;
    // A key is in the records, and not in the body.
    flip(&file(server.data(), "log"), "bob");
    serve(server.data()).await.expect(1, &["log-0000000001 is damaged at offset"]);
    offline(&["data", "verify"], server.data())
        .await
        .expect(1, &["1 log entry, whose keys are unknown"]);
    assert_eq!(repair_and_drain(&mut server).await, EVENTS[..3]);
    let calls = Calls::to(server.address()).await;
    assert!(calls.push(&["ada:more"]).await.unwrap()[0].id > 1 << 40);
    assert!(calls.pull().await[0].token > 1 << 40);
}

#[tokio::test]
async fn damage_to_the_last_entry_is_not_taken_for_a_torn_write() {
    let mut server = Process::start().await;
    Calls::to(server.address()).await.push(&["ada:last"]).await.unwrap();
    server.kill().await;
    flip(&file(server.data(), "log"), "ada");
    serve(server.data()).await.expect(1, &["had been synced"]);
}

#[tokio::test]
async fn a_damaged_checkpoint_is_made_up_for_by_a_whole_log() {
    let mut server = stopped(true).await;
    let checkpoint = file(server.data(), "checkpoint");
    flip(&checkpoint, "ada");
    let place = format!("{} is damaged at offset 0", checkpoint.display());
    serve(server.data()).await.expect(1, &[&place]);
    offline(&["data", "verify"], server.data())
        .await
        .expect(1, &[&place, "no unfinished event is lost"]);
    assert_eq!(repair_and_drain(&mut server).await, EVENTS);
}

#[tokio::test]
async fn a_damaged_copy_of_the_manifest_is_mended() {
    let mut server = stopped(true).await;
    let manifest = server.data().join("shard-0/manifest");
    let mut bytes = fs::read(&manifest).unwrap();
    bytes[3] ^= 1;
    fs::write(&manifest, &bytes).unwrap();
    offline(&["data", "verify"], server.data())
        .await
        .expect(0, &["manifest is damaged", "nothing is lost"]);
    server.restart().await;
    assert_eq!(Calls::to(server.address()).await.drain().await, EVENTS);
    server.kill().await;
    assert!(!offline(&["data", "verify"], server.data()).await.text.contains("damaged"));
    fs::remove_file(manifest).unwrap();
    serve(server.data()).await.expect(1, &["manifest is damaged at offset 0: the file is missing"]);
    offline(&["data", "repair", "--yes"], server.data())
        .await
        .expect(1, &["restore from a backup"]);
}

#[tokio::test]
async fn a_newer_format_is_refused_by_every_command() {
    let server = stopped(true).await;
    fs::write(server.data().join("format"), "keylane data format 99\n").unwrap();
    let newer = ["has data format 99", "use a newer keylane"];
    serve(server.data()).await.expect(1, &newer);
    offline(&["data", "repair", "--yes"], server.data()).await.expect(1, &newer);
}
