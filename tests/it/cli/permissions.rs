//! Files that hold payloads or secrets can be read only by their owner.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use super::{Fixture, finish};
use crate::support::{Process, eventually};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// `path` and all that is under it.
fn tree(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten();
    entries.flat_map(|entry| tree(&entry.unwrap().path())).chain([path.to_owned()]).collect()
}

#[track_caller]
fn assert_private(path: &Path) {
    for path in tree(path) {
        assert_eq!(mode(&path), if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
}

/// Gives a data directory the loose permissions that earlier releases used.
fn open_to_all(path: &Path) {
    tree(path).iter().for_each(|path| set_mode(path, if path.is_dir() { 0o755 } else { 0o644 }));
}

/// Waits until the history is open, and stops the server.
async fn stop(fixture: &mut Fixture) {
    fixture.ok("history q").await;
    assert!(fixture.server.terminate().await.success());
}

#[tokio::test]
async fn a_data_directory_is_made_private_and_an_old_one_is_tightened() {
    let mut fixture = Fixture::start().await;
    fixture.ok("queue create q --set shards=2").await;
    fixture.push("a:1").await;
    stop(&mut fixture).await;
    let data = fixture.server.data().to_owned();
    assert!(data.join("history/db").exists() && data.join("shard-1/manifest").exists());
    assert_private(&data);

    fs::create_dir(data.join("shard-0.damaged-1")).unwrap();
    fs::write(data.join("shard-0.damaged-1/log-1"), "payload").unwrap();
    open_to_all(&data);
    fixture.server.restart().await;
    assert_eq!(fixture.pending("a").await, ["1"]);
    stop(&mut fixture).await;
    assert_private(&data);
}

#[tokio::test]
async fn what_is_not_keylanes_keeps_its_permissions() {
    let mut fixture = Fixture::start().await;
    fixture.push("a:1").await;
    stop(&mut fixture).await;
    let data = fixture.server.data().to_owned();
    fs::write(data.join("notes.txt"), "").unwrap();
    fixture.write("elsewhere", "");
    symlink(fixture.path("elsewhere"), data.join("history/link")).unwrap();
    open_to_all(&data);
    fixture.server.restart().await;
    stop(&mut fixture).await;
    let modes =
        [data.clone(), data.join("notes.txt"), fixture.path("elsewhere")].map(|it| mode(&it));
    assert_eq!(modes, [0o755, 0o644, 0o644]);
    assert_private(&data.join("shard-0"));
}

/// Kubernetes mounts volumes like this: root owns the folder, and the server may write in it.
#[tokio::test]
async fn a_volume_of_another_user_is_left_as_it_is_and_the_data_in_it_is_private() {
    let mut server = Process::reserve();
    fs::create_dir(server.data()).unwrap();
    set_mode(server.data(), 0o777);
    // Only root can change a folder's owner. Other users test with a sticky folder, which also
    // counts as shared.
    if std::os::unix::fs::chown(server.data(), Some(u32::from(u16::MAX - 1)), None).is_err() {
        set_mode(server.data(), 0o1777);
    }
    server.args = vec!["--http".into(), "off".into()];
    server.restart().await;
    let history = server.data().join("history");
    eventually("the history", async || history.join("db").exists().then_some(())).await;
    assert!(server.terminate().await.success());
    assert_eq!(mode(server.data()), 0o777);
    fs::read_dir(server.data()).unwrap().for_each(|entry| assert_private(&entry.unwrap().path()));
}

#[tokio::test]
async fn backups_restores_and_tokens_are_private() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    fixture.ok("backup named.klb").await;
    for (words, name) in
        [("backup -", "piped.klb"), ("token create a --tokens tokens.toml --push q", "a.token")]
    {
        let out = File::create(fixture.path(name)).unwrap();
        set_mode(&fixture.path(name), 0o644);
        finish(fixture.command(words).stdout(out).spawn().unwrap()).await.ok();
    }
    fixture.ok("restore piped.klb --data new/restored").await;
    for name in ["named.klb", "piped.klb", "tokens.toml", "a.token", "new/restored"] {
        assert_private(&fixture.path(name));
    }
}
