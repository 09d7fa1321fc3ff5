//! A backup of a running server restores whole, paused, and ahead of every id and token.

use std::fs;

use super::calls::{check_the_scene, set_the_scene};
use super::{Calls, file, flip, offline, run};
use crate::support::Process;

pub async fn back_up(server: &Process, folder: &tempfile::TempDir) -> String {
    let path = folder.path().join("backup").to_str().unwrap().to_owned();
    run(&["backup", &path, "--server", server.address()]).await.expect(0, &["backed up"]);
    path
}

pub async fn restored(backup: &str) -> (Process, Calls) {
    let mut server = Process::reserve();
    offline(&["restore", backup], server.data()).await.expect(0, &["in 1 queue", "paused"]);
    server.restart().await;
    let calls = Calls::to(server.address()).await;
    assert!(calls.admin.queue("q").await.unwrap().paused);
    assert_eq!(calls.pull().await, []);
    calls.admin.resume_queue("q").await.unwrap();
    (server, calls)
}

#[tokio::test]
async fn a_restore_has_everything_and_clears_every_fence() {
    let (original, folder) = (Process::start().await, tempfile::tempdir().unwrap());
    let calls = Calls::to(original.address()).await;
    set_the_scene(&calls).await;
    let backup = back_up(&original, &folder).await;

    let fences = async |calls: &Calls| {
        let id = calls.push(&["later:1"]).await.unwrap()[0].id;
        (id, calls.pull().await.iter().map(|lease| lease.token).max().unwrap())
    };
    let mut last = fences(&calls).await;
    // The second must clear the first as well.
    for _ in 0..2 {
        let (_server, calls) = restored(&backup).await;
        check_the_scene(&calls).await;
        let next = fences(&calls).await;
        assert!(
            next.0 > last.0 + 1000 && next.1 > last.1 + 1000 && next.1 < 1 << 53,
            "{last:?} {next:?}"
        );
        last = next;
    }
}

#[tokio::test]
async fn a_backup_taken_under_load_is_one_moment() {
    let (original, folder) = (Process::start().await, tempfile::tempdir().unwrap());
    let calls = Calls::to(original.address()).await;
    let round = |number| ["a", "b"].map(|key| format!("{key}:{number:020000}"));
    for number in 0..100 {
        calls.push(&round(number)).await.unwrap();
    }
    let load = async {
        for number in 100.. {
            calls.push(&round(number)).await.unwrap();
        }
    };
    let backup = tokio::select! {
        backup = back_up(&original, &folder) => backup,
        () = load => unreachable!(),
    };
    let found = restored(&backup).await.1.drain().await;
    let mut expected: Vec<_> = (0..found.len() / 2).flat_map(round).collect();
    expected.sort();
    assert!(found.len() >= 200 && found == expected);
}

#[tokio::test]
async fn a_bad_backup_or_a_used_directory_is_refused_and_nothing_changes() {
    let (mut original, folder) = (Process::start().await, tempfile::tempdir().unwrap());
    Calls::to(original.address()).await.push(&["a:precious"]).await.unwrap();
    let backup = back_up(&original, &folder).await;
    run(&["backup", &backup, "--server", original.address()]).await.expect(2, &["exists already"]);
    original.terminate().await;
    offline(&["restore", &backup], original.data()).await.expect(1, &["holds data already"]);

    let (whole, target) = (fs::read(&backup).unwrap(), folder.path().join("target"));
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, complaint) in [
        (&flipped[..], "cannot be restored"),
        (&whole[..whole.len() - 1], "cut short"),
        (&whole[..whole.len() - 11], "cut short"),
        (b"keylane backup format 9\n", "use a newer keylane"),
        (b"", "was not made by `keylane backup`"),
    ] {
        fs::write(&backup, bytes).unwrap();
        offline(&["restore", &backup], &target).await.expect(1, &[complaint]);
        assert!(!target.join("shard-0").exists());
    }

    flip(&file(original.data(), "log"), "precious");
    original.restart().await;
    let second = folder.path().join("second");
    run(&["backup", second.to_str().unwrap(), "--server", original.address()])
        .await
        .expect(1, &["is damaged at offset"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}
