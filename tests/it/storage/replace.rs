//! A replaced payload is what restarts, backups and repairs keep.

use super::backup::{back_up, restored};
use super::{Calls, file, flip, offline, run};
use crate::support::Process;

/// A server whose first event has had its payload replaced.
async fn with_a_replaced_event() -> Process {
    let server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    let id = calls.push(&["ada:original", "ada:second"]).await.unwrap()[0].id;
    calls.admin.replace_event("q", "ada", id, "corrected").await.unwrap();
    server
}

#[tokio::test]
async fn a_replacement_survives_a_kill_a_checkpoint_and_a_backup() {
    let (mut server, folder) = (with_a_replaced_event().await, tempfile::tempdir().unwrap());
    server.kill().await;
    server.restart().await;
    let (_restored, calls) = restored(&back_up(&server, &folder).await).await;
    assert_eq!(calls.drain().await, ["ada:corrected", "ada:second"]);

    assert!(server.terminate().await.success());
    offline(&["data", "verify"], server.data()).await.expect(0, &["is sound: 2 events"]);
    server.restart().await;
    assert_eq!(Calls::to(server.address()).await.drain().await, ["ada:corrected", "ada:second"]);
}

#[tokio::test]
async fn a_repair_loses_the_event_only_if_its_new_payload_is_damaged() {
    for (damaged, kept) in
        [("original", &["ada:corrected", "ada:second"][..]), ("corrected", &["ada:second"][..])]
    {
        let mut server = with_a_replaced_event().await;
        server.kill().await;
        flip(&file(server.data(), "log"), damaged);
        let repaired =
            offline(&["data", "repair", "--yes"], server.data()).await.expect(0, &["repaired"]);
        assert_eq!(
            repaired.text.contains("lost: event 1 of key \"ada\""),
            kept.len() == 1,
            "{}",
            repaired.text
        );
        server.restart().await;
        assert_eq!(Calls::to(server.address()).await.drain().await, kept);
    }
}

#[tokio::test]
async fn a_damaged_event_is_replaced_while_the_server_runs() {
    let mut server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    calls.push(&["ada:original", "ada:second"]).await.unwrap();
    calls.push(&["bob:other"]).await.unwrap();
    server.kill().await;
    flip(&file(server.data(), "log"), "original");
    server.restart().await;
    let calls = Calls::to(server.address()).await;
    assert_eq!(calls.drain().await, ["bob:other"]);

    let replace = ["key", "replace", "q", "ada", "--data", "again", "--server", server.address()];
    run(&replace).await.expect(9, &["is damaged", "--type"]);
    run(&[&replace[..], &["--type", "order", "--header", "h=1"]].concat()).await.expect(0, &[]);
    let first = calls.admin.peek("q", None).all().await.unwrap().remove(0);
    assert_eq!((first.id, &*first.r#type, &*first.headers["h"]), (1, "order", "1"));
    let (_restored, copy) = restored(&back_up(&server, &tempfile::tempdir().unwrap()).await).await;
    for calls in [calls, copy] {
        assert_eq!(calls.drain().await, ["ada:again", "ada:second"]);
    }
}
