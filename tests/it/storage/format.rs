//! What each format version wrote is still read: `tests/formats/N` has a directory and a backup.
//!
//! They are never made again. For a new version, raise `LATEST_FORMAT` and run
//! `cargo test --test it make_the_sample -- --ignored`.

use std::fs;
use std::path::{Path, PathBuf};

use keylane_storage::{Directory, LATEST_FORMAT};

use super::durability::{check_the_scene, set_the_scene};
use super::faults::Host;
use super::{Calls, offline, run};
use crate::support::{Process, copy_folder, eventually};

fn sample(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{version}"))
}

#[tokio::test]
async fn every_version_is_still_read() {
    for version in 1..=LATEST_FORMAT {
        let mut server = Process::reserve();
        copy_folder(&sample(version).join("data"), server.data());
        offline(&["data", "verify"], server.data()).await.expect(0, &["is sound: 6 events"]);
        server.restart().await;
        let calls = Calls::to(server.address()).await;
        assert_eq!(calls.admin.key("q", "late").await.unwrap().state, "only in the log");
        check_the_scene(&calls).await;

        let (mut server, backup) = (Process::reserve(), sample(version).join("backup"));
        offline(&["restore", backup.to_str().unwrap()], server.data())
            .await
            .expect(0, &["6 events"]);
        server.restart().await;
        let calls = Calls::to(server.address()).await;
        calls.admin.resume_queue("q").await.unwrap();
        check_the_scene(&calls).await;
    }
}

#[tokio::test]
#[ignore = "writes to the repository"]
async fn make_the_sample() {
    let (sample, scratch) = (sample(LATEST_FORMAT), tempfile::tempdir().unwrap());
    assert!(!sample.exists(), "{sample:?} is there already");
    fs::create_dir_all(&sample).unwrap();
    let directory = Directory::open(scratch.path()).unwrap();
    directory.raise_format(LATEST_FORMAT).unwrap();
    let disk = directory.shard(0).unwrap();
    let Host { calls, address, .. } = &Host::start(disk.clone()).await;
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
    // Once this is dead, the scene is worth compacting into a pack.
    finish(&format!("filler:{:8000}", ""), None).await;
    let packed = || !disk.list().unwrap().iter().any(|name| name == "log-0000000001");
    eventually("a pack", async || packed().then_some(())).await;
    run(&["backup", sample.join("backup").to_str().unwrap(), "--server", address])
        .await
        .expect(0, &[]);
    finish("late:1", Some("only in the log")).await;

    copy_folder(scratch.path(), &sample.join("data"));
    for empty in ["lock", "shard-0/ballast"] {
        fs::remove_file(sample.join("data").join(empty)).unwrap();
    }
}
