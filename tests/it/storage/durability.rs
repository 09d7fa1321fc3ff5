//! The real binary keeps what it confirmed through a stop of either kind.

use keylane::admin::KeyStatus;

use super::calls::{check_the_scene, set_the_scene};
use super::{Calls, offline};
use crate::support::Process;

#[tokio::test]
async fn a_restart_keeps_attempts_due_times_holds_dead_letters_and_settings() {
    // A clean stop comes back from its checkpoint, and a kill from its log.
    for clean in [true, false] {
        let mut server = Process::start().await;
        set_the_scene(&Calls::to(server.address()).await).await;
        if clean {
            assert!(server.terminate().await.success());
        }
        server.restart().await;
        let calls = Calls::to(server.address()).await;
        check_the_scene(&calls).await;
        for (key, status) in [("backoff", KeyStatus::Backoff), ("delayed", KeyStatus::Delayed)] {
            let key = calls.admin.key("q", key).await.unwrap();
            assert_eq!(key.status(), status);
            let waited = 300_000_000 - key.wait.unwrap().seconds;
            assert!((0..3600).contains(&waited), "{waited}");
        }
        assert!(calls.push(&["done:1"]).await.unwrap()[0].duplicate);
    }
}

#[tokio::test]
async fn events_behind_a_dropped_duplicate_are_delivered() {
    let mut server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    let original = calls.push(&["a:1"]).await.unwrap()[0].id;
    let results = calls.push(&["a:2", "a:1", "a:3"]).await.unwrap();
    assert_eq!((results[1].duplicate, results[1].id), (true, original));
    server.restart().await;
    assert_eq!(Calls::to(server.address()).await.drain().await, ["a:1", "a:2", "a:3"]);
}

#[tokio::test]
async fn a_directory_in_use_is_refused() {
    let server = Process::start().await;
    for command in [
        &["serve", "--listen", "127.0.0.1:0", "--http", "off"][..],
        &["data", "verify"],
        &["data", "repair", "--yes"],
    ] {
        offline(command, server.data()).await.expect(1, &["is in use by another keylane process"]);
    }
    let calls = Calls::to(server.address()).await;
    calls.push(&["a:1"]).await.unwrap();
    assert_eq!(calls.drain().await, ["a:1"]);
}
