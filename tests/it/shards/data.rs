//! Restarts, backups and damage, with several shards in the directory.

use std::{fs, path::Path, time::Duration};

use super::{Calls, QUEUE, ack_of};
use crate::support::{Process, eventually, keylane, within};

pub(super) async fn run(args: &[&str], data: Option<&Path>) -> Result<String, String> {
    let mut command = keylane();
    command.args(args).args(data.iter().flat_map(|data| ["--data".as_ref(), data.as_os_str()]));
    let output = within("the command", command.output()).await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

async fn filled() -> (Process, Calls, Vec<u64>) {
    let server = Process::start().await;
    let calls = Calls::to(server.address()).await;
    calls.create(3, &[]).await;
    calls.admin.create_queue("plain", &[]).await.unwrap();
    let ids = calls.push((0..90).map(|at| at % 30)).await;
    (server, calls, ids)
}

async fn drained_ids(calls: &Calls) -> Vec<u64> {
    let mut ids: Vec<_> = calls.drain().await.into_values().flatten().map(|it| it.id).collect();
    ids.sort_unstable();
    ids
}

#[tokio::test]
async fn a_killed_server_comes_back_with_every_shard() {
    let (mut server, calls, mut ids) = filled().await;
    let leases = calls.pull(10, Duration::ZERO).await;
    calls.ack(leases.iter().map(ack_of).collect()).await;
    ids.retain(|id| leases.iter().flat_map(|lease| &lease.events).all(|it| it.id != *id));
    ids.sort_unstable();
    server.kill().await;
    server.restart().await;
    assert_eq!(drained_ids(&Calls::to(server.address()).await).await, ids);
}

#[tokio::test]
async fn a_backup_has_every_shard_or_is_refused() {
    let ((server, calls, mut ids), folder) = (filled().await, tempfile::tempdir().unwrap());
    let file = folder.path().join("backup");
    let path = file.to_str().unwrap();
    let said = run(&["backup", path, "--server", server.address()], None).await.unwrap();
    assert!(said.contains("90 events"), "{said}");
    let later = (calls.push(["0"]).await[0], calls.pull(30, Duration::ZERO).await);

    let mut copy = Process::reserve();
    let whole = fs::read(&file).unwrap();
    let last_shard =
        whole.windows(8).rposition(|it| it == [255, 255, 255, 255, 3, 0, 0, 0]).unwrap();
    fs::write(&file, &whole[..last_shard]).unwrap();
    let refusal = run(&["restore", path], Some(copy.data())).await.unwrap_err();
    assert!(refusal.contains("a shard is missing"), "{refusal}");
    fs::write(&file, whole).unwrap();
    let said = run(&["restore", path], Some(copy.data())).await.unwrap();
    assert!(said.contains("90 events in 2 queues"), "{said}");

    copy.restart().await;
    let calls = Calls::to(copy.address()).await;
    assert!(calls.admin.queue(QUEUE).await.unwrap().paused);
    calls.admin.resume_queue(QUEUE).await.unwrap();
    ids.sort_unstable();
    assert_eq!(drained_ids(&calls).await, ids);
    assert!(calls.push(["0"]).await[0] > later.0);
    let token = calls.pull(1, Duration::ZERO).await[0].token;
    assert!(later.1.iter().all(|lease| lease.token < token) && token < 1 << 53);
}

#[tokio::test]
async fn damage_to_any_shard_is_found_and_repaired() {
    let (mut server, calls, _) = filled().await;
    let marked = super::event("victim", "a payload that is easy to find");
    let id = calls.try_push(vec![marked]).await.unwrap()[0].id;
    server.terminate().await;
    let data = Some(server.data());
    assert!(run(&["data", "verify"], data).await.unwrap().contains("91 events"));

    let folders = (1..=3).map(|shard| server.data().join(format!("shard-{shard}")));
    for file in folders.flat_map(|folder| fs::read_dir(folder).unwrap()) {
        let (path, needle) = (file.unwrap().path(), b"easy to find");
        let mut bytes = fs::read(&path).unwrap();
        if let Some(at) = bytes.windows(needle.len()).position(|it| it == needle) {
            bytes[at] ^= 1;
            fs::write(path, bytes).unwrap();
        }
    }
    let found = run(&["data", "verify"], data).await.unwrap_err();
    assert!(found.contains(&format!("event {id} of key \"victim\"")), "{found}");
    assert!(run(&["data", "repair", "--yes"], data).await.unwrap().contains("kept 90 events"));
    server.restart().await;
    assert_eq!(drained_ids(&Calls::to(server.address()).await).await.len(), 90);

    server.terminate().await;
    fs::remove_dir_all(server.data().join("shard-2")).unwrap();
    let missing = run(&["data", "verify"], Some(server.data())).await.unwrap_err();
    assert!(missing.contains("shard-2 is missing"), "{missing}");
}

#[tokio::test]
async fn a_queue_is_there_whole_or_not_at_all_after_a_kill() {
    let mut server = Process::start().await;
    for round in 0..8 {
        let calls = Calls::to(server.address()).await;
        let churn = async {
            loop {
                drop(
                    calls.admin.create_queue(QUEUE, &[("shards", &(2 + round).to_string())]).await,
                );
                drop(calls.admin.delete_queue(QUEUE).await);
            }
        };
        drop(tokio::time::timeout(Duration::from_millis(fastrand::u64(10..150)), churn).await);
        server.kill().await;
        server.restart().await;
        let calls = Calls::to(server.address()).await;
        // If it is not there, this makes it.
        let events: Vec<_> = (0..50).map(|at| super::event(&at.to_string(), at)).collect();
        eventually("a push", async || calls.try_push(events.clone()).await.ok()).await;
        assert_eq!(calls.drain().await.len(), 50);
        calls.admin.delete_queue(QUEUE).await.unwrap();
        assert!(calls.admin.pool().await.unwrap().shards.iter().all(|shard| shard.queues == 0));
    }
}

#[tokio::test]
async fn a_repair_that_would_lose_the_catalog_is_refused() {
    let (mut server, ..) = filled().await;
    server.terminate().await;
    for file in fs::read_dir(server.data().join("shard-0")).unwrap().flatten() {
        if ["checkpoint", "log"]
            .iter()
            .any(|kind| file.file_name().to_string_lossy().starts_with(kind))
        {
            fs::write(file.path(), vec![7; file.metadata().unwrap().len().min(4096) as usize])
                .unwrap();
        }
    }
    let refusal = run(&["data", "repair", "--yes"], Some(server.data())).await.unwrap_err();
    assert!(refusal.contains("the catalog has lost queue \"q\""), "{refusal}");
}

#[test]
fn no_restore_takes_a_partitions_numbers_beyond_a_double() {
    use keylane_core::{
        catalog::Floor,
        ledger::{EventId, Ledger, Partition, Record},
    };
    let (mut ledger, start) = (Ledger::new(0), Floor { id: 1, token: 1 });
    let partition = Partition::new(1, 63, 64, start, start);
    ledger.apply(
        Record::CreatePartition { name: QUEUE, settings: Vec::new(), partition },
        EventId(0),
        &mut Vec::new(),
    );
    for _ in 0..20 {
        let before = ledger.floor(&partition);
        ledger.restore(1 << 50);
        let after = ledger.floor(&partition);
        assert!(
            before.token < after.token
                && before.id < after.id
                && after.id.max(after.token) < 1 << 53
        );
    }
}
