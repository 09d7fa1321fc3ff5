//! Writes the sample of a new storage format to `tests/formats/N`, where `tests/it/storage/format.rs` reads it.
//!
//! Raise `LATEST_FORMAT`, then run `cargo build && cargo test --lib make_the_sample -- --ignored`.

use std::{fs, path::Path};

use keylane_storage::{Directory, LATEST_FORMAT};
use tokio::process::Command;

use super::{calls::set_the_scene, disk_faults::ServedNode};
use crate::support::{copy_folder, eventually};

#[tokio::test]
#[ignore = "writes to the repository"]
async fn make_the_sample() {
    let sample =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{LATEST_FORMAT}"));
    let scratch = tempfile::tempdir().unwrap();
    // This test runs from `target/debug/deps`, and the binary is one folder up.
    let binary = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("keylane");
    assert!(binary.exists(), "{binary:?} is missing: run `cargo build` first");
    assert!(!sample.exists(), "{sample:?} is there already");
    fs::create_dir_all(&sample).unwrap();
    let directory = Directory::open(scratch.path()).unwrap();
    directory.raise_format(LATEST_FORMAT).unwrap();
    let disk = directory.shard(0).unwrap();
    let ServedNode { calls, address, .. } = &ServedNode::start(disk.clone()).await;
    let finish = async |event: &str, state| {
        calls.push(&[event]).await.unwrap();
        let leases = calls.pull().await;
        for lease in leases {
            if event.starts_with(&lease.key) {
                calls.ack(&lease, state).await.unwrap()
            } else {
                calls.release(lease).await
            }
        }
    };
    set_the_scene(calls).await;
    // Once this large event is acked, compaction moves the other events into a pack.
    finish(&format!("filler:{:8000}", ""), None).await;
    let packed = || !disk.list().unwrap().iter().any(|name| name == "log-0000000001");
    eventually("a pack", async || packed().then_some(())).await;
    let mut backup = Command::new(binary);
    backup.arg("backup").arg(sample.join("backup")).args(["--server", address]);
    assert!(backup.status().await.unwrap().success());
    finish("late:1", Some("only in the log")).await;

    copy_folder(scratch.path(), &sample.join("data"));
    for empty in ["lock", "shard-0/ballast"] {
        fs::remove_file(sample.join("data").join(empty)).unwrap();
    }
}
