//! What each format version wrote is still read: `tests/formats/N` has a directory and a backup.
//!
//! The samples are never made again. `src/tests/format_sample.rs` writes the sample of a new version.

use std::path::{Path, PathBuf};

use keylane_storage::LATEST_FORMAT;

use super::calls::check_the_scene;
use super::{Calls, offline};
use crate::shards::growth::{await_growth, begin_growth};
use crate::support::{Process, copy_folder};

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
async fn queue_of_the_first_version_can_grow() {
    let mut server = Process::reserve();
    copy_folder(&sample(1).join("data"), server.data());
    server.restart().await;
    let calls = Calls::to(server.address()).await;
    begin_growth(&calls.admin, "q", 4).await;
    await_growth(&calls.admin, "q").await;
    assert_eq!(calls.admin.key("q", "late").await.unwrap().state, "only in the log");
    check_the_scene(&calls).await;
}
