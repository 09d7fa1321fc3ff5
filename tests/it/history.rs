//! The history: what a server records, what it drops, and that losing it loses no event.

use std::fs;

use keylane::{
    Admin, Client,
    admin::{HistoryEntry, HistoryFilter},
    proto::{self as pb, worker_service_client::WorkerServiceClient},
    server::Http,
};
use keylane_core::limits;

use crate::support::{
    Embedded,
    calls::{OpenWorker, http_get, pull, push},
    eventually, keylane,
};

async fn admin(server: &Embedded) -> Admin {
    Client::connect(server.address()).await.unwrap().admin()
}

async fn entry_of(admin: &Admin, filter: HistoryFilter, kind: &str) -> HistoryEntry {
    let entries = async || admin.history("q", filter.clone()).all().await.unwrap();
    eventually(kind, async || entries().await.into_iter().find(|entry| entry.kind == kind)).await
}

#[tokio::test]
async fn history_tells_who_had_a_key_why_it_failed_and_who_purged_it() {
    let mut server = Embedded::start().await;
    let (channel, admin) = (server.channel().await, admin(&server).await);
    push(&channel, "q", &["a"]).await.unwrap();
    drop(OpenWorker::with_lease(server.channel().await, "q", None).await);
    let lease = pull(&channel, "q", "second").await;
    let (id, reason) = (lease.events[0].id, "no such\x1b[2J\nproduct".into());
    let nacks =
        vec![pb::Nack { key: lease.key, token: lease.token, id, reason, ..Default::default() }];
    WorkerServiceClient::new(channel)
        .nack(pb::NackRequest { queue: "q".into(), nacks })
        .await
        .unwrap();
    admin.purge_key("q", "a").await.unwrap();

    let (key, worker) =
        (HistoryFilter::default().key("a"), |name| HistoryFilter::default().worker(name));
    assert_eq!(entry_of(&admin, worker("open"), "assigned").await.key.as_deref(), Some("a"));
    entry_of(&admin, worker("open"), "joined").await;
    assert_ne!(entry_of(&admin, worker("open"), "left").await.detail, "");
    assert!(entry_of(&admin, worker("second"), "failed").await.detail.contains("no such"));
    server.restart().await;
    let purge = entry_of(&admin, key, "purge-key").await;
    assert_eq!((&*purge.actor, &*purge.detail), ("127.0.0.1", "1 event"));

    let history = async |flags: &[&str]| {
        let output = keylane()
            .args(["history", "q", "--server", server.address()])
            .args(flags)
            .output()
            .await;
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert!(history(&["--key", "a", "--since", "1h"]).await.contains(r"no such\u{1b}[2J\nproduct"));
    assert_eq!(history(&["--until", "2001-01-01", "--json"]).await, "[]\n");
    let newest: serde_json::Value =
        serde_json::from_str(&history(&["--key=a", "--limit=1", "--json"]).await).unwrap();
    assert_eq!(newest.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn what_the_history_cannot_keep_up_with_is_dropped_and_counted() {
    let server = Embedded::start_with(|config| config.http = Http::Auto).await;
    let count = 5 * limits::HISTORY_RATE as usize * limits::HISTORY_BURST.as_secs() as usize;
    let keys: Vec<_> = (0..count).map(|n| n.to_string()).collect();
    let channel = server.channel().await;
    push(&channel, "q", &keys.iter().map(String::as_str).collect::<Vec<_>>()).await.unwrap();
    let request = pb::PullRequest {
        queue: "q".into(),
        worker: "w".into(),
        max_keys: count as u32,
        ..Default::default()
    };
    let leases =
        WorkerServiceClient::new(channel.clone()).pull(request).await.unwrap().into_inner().leases;

    let admin = admin(&server).await;
    eventually("every assignment to be kept or counted", async || {
        // The shard reports what it left out along with its next note.
        drop(OpenWorker::greeted(channel.clone(), "q", None).await);
        let metrics = http_get(&server.http_address(), "/metrics", &[]).await.body;
        let dropped =
            metrics.lines().find_map(|line| line.strip_prefix("keylane_history_dropped_total "));
        let dropped: usize = dropped.unwrap().parse().unwrap();
        let kept =
            admin.history("q", HistoryFilter::default().worker("w")).all().await.unwrap().len();
        (dropped > 0 && kept > 0 && kept + dropped >= leases.len()).then_some(())
    })
    .await;
}

#[tokio::test]
async fn damaged_history_is_set_aside_and_no_event_is_lost() {
    let mut server = Embedded::start().await;
    push(&server.channel().await, "q", &["a"]).await.unwrap();
    admin(&server).await.ban_key("q", "b", None).await.unwrap();
    server.stop().await;
    for file in server.data().join("history").read_dir().unwrap().map(|entry| entry.unwrap().path())
    {
        if file.is_file() {
            fs::write(file, [0x5a; 4096]).unwrap();
        }
    }

    server.restart().await;
    let admin = admin(&server).await;
    admin.unban_key("q", "b").await.unwrap();
    let entries = admin.history("q", HistoryFilter::default()).all().await.unwrap();
    assert_eq!(entries.iter().map(|entry| &entry.kind).collect::<Vec<_>>(), ["unban-key"]);
    assert!(server.data().join("history.damaged").is_dir());
    assert_eq!(pull(&server.channel().await, "q", "").await.key, "a");
}
