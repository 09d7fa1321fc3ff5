//! Events on their way between queues, in a backup and in a damaged directory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{file, flip, offline, run};
use crate::shards::{Calls, QUEUE, event};
use crate::support::{Process, eventually};

#[tokio::test]
async fn backup_under_load_has_each_event_between_two_shards_exactly_once() {
    let (original, folder) = (Process::start().await, tempfile::tempdir().unwrap());
    let calls = Calls::to(original.address()).await;
    // One target is copied before the source, and one after it.
    calls.create(2, &[("fan_out", "before,after")]).await;
    calls.admin.create_queue("after", &[("shards", "4")]).await.unwrap();
    let (path, confirmed) = (folder.path().join("backup"), AtomicU64::new(0));
    let load = async {
        for number in 0.. {
            calls
                .try_push((0..8).map(|key| event(&format!("k{key}"), number)).collect())
                .await
                .unwrap();
            confirmed.store(number + 1, Relaxed);
        }
    };
    let backup = async {
        let before =
            eventually("some load", async || Some(confirmed.load(Relaxed)).filter(|it| *it > 20))
                .await;
        run(&["backup", path.to_str().unwrap(), "--server", original.address()])
            .await
            .expect(0, &[]);
        before
    };
    let before = tokio::select! { before = backup => before, () = load => unreachable!() };

    let mut restored = Process::reserve();
    offline(&["restore", path.to_str().unwrap()], restored.data()).await.expect(0, &[]);
    restored.restart().await;
    let calls = Calls::to(restored.address()).await;
    calls.admin.resume_queue(QUEUE).await.unwrap();
    calls.try_push((0..8).map(|key| event(&format!("k{key}"), "last")).collect()).await.unwrap();
    calls.outbox_is_empty(QUEUE).await;
    let lanes = calls.lanes_of("before").await;
    assert_eq!((lanes.len(), &lanes), (8, &calls.lanes_of("after").await));
    for payloads in lanes.values() {
        let numbers = (0..before.max(payloads.len() as u64 - 1)).map(|number| number.to_string());
        assert_eq!(*payloads, numbers.chain(["last".into()]).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn repair_gives_up_a_damaged_event_of_the_outbox_and_keeps_the_others() {
    let mut server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    calls.create(1, &[("fan_out", "a,b")]).await;
    calls.admin.pause_queue(QUEUE).await.unwrap();
    for (key, payload) in [("ada", "damaged-payload"), ("bob", "sound-payload")] {
        calls.try_push(vec![event(key, payload)]).await.unwrap();
    }
    server.kill().await;
    flip(&file(server.data(), "log"), "damaged-payload");
    offline(&["data", "repair", "--yes"], server.data()).await.expect(0, &["ada", "repaired"]);
    offline(&["data", "verify"], server.data()).await.expect(0, &["is sound"]);
    server.restart().await;
    let calls = Calls::to(server.address()).await;
    calls.admin.resume_queue(QUEUE).await.unwrap();
    calls.outbox_is_empty(QUEUE).await;
    for target in ["a", "b"] {
        assert_eq!(
            calls.lanes_of(target).await,
            [("bob".into(), vec!["sound-payload".into()])].into()
        );
    }
}
