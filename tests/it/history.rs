//! The history: what it records, how it is queried, its limits, and that losing it loses no event.

use std::{fs, path::Path, time::Duration};

use keylane::{
    Admin, Client,
    admin::{HistoryEntry, HistoryFilter},
    history::{self, Entry, History, Minute, Options, Query, Record, Subject, What},
    proto::{self as pb, worker_service_client::WorkerServiceClient},
    server::{Http, chronicle::Minutes},
};
use keylane_core::limits;

use crate::support::{
    Embedded,
    calls::{OpenWorker, http_get, pull, push},
    eventually, keylane,
};

const HOUR: u64 = 3_600_000_000;

fn open(path: &Path, max_entries: u64) -> (History, history::Thread) {
    let retention = Duration::from_micros(24 * HOUR);
    History::start(Options { path: path.join("history"), retention, max_entries }).unwrap()
}

fn record(at: u64, key: &str, worker: &str, actor: Option<&str>) -> Record {
    let (key, worker, actor) = (Some(key.into()), Some(worker.into()), actor.map(Into::into));
    Record {
        at,
        queue: "q".into(),
        what: What::Entry(Entry { key, worker, actor, ..Entry::default() }),
    }
}

fn everything(subject: Subject) -> Query {
    Query { queue: "q".into(), subject, during: 0..u64::MAX, before: None, limit: 7 }
}

fn about(key: Option<&str>, worker: Option<&str>) -> Query {
    everything(Subject::Entries { key: key.map(Into::into), worker: worker.map(Into::into) })
}

/// The times of all that matches, through every page.
async fn times(history: &History, mut query: Query) -> Vec<u64> {
    let mut times = Vec::new();
    loop {
        let page = history.query(query.clone()).await.unwrap();
        times.extend(page.records.iter().map(|record| record.at));
        query.before = page.next;
        if page.next.is_none() {
            return times;
        }
    }
}

async fn admin(server: &Embedded) -> Admin {
    Client::connect(server.address()).await.unwrap().admin()
}

async fn entry_of(admin: &Admin, filter: HistoryFilter, kind: &str) -> HistoryEntry {
    let entries = async || admin.history("q", filter.clone()).all().await.unwrap();
    eventually(kind, async || entries().await.into_iter().find(|entry| entry.kind == kind)).await
}

#[tokio::test]
async fn query_finds_exactly_its_key_worker_and_time_newest_first() {
    let directory = tempfile::tempdir().unwrap();
    let (history, _thread) = open(directory.path(), 1000);
    let start = history::now() - HOUR;
    // Out of order, of two sorts, and in pairs of the same microsecond so that pages end between them.
    for n in (0..900).map(|n| n * 7 % 900) {
        let (key, worker) = (format!("k{}", n % 3), format!("w{}", n % 5));
        history.add(record(start + n / 2, &key, &worker, (n % 11 == 0).then_some("ada")));
    }
    history.add(Record { queue: "other".into(), ..record(start, "k0", "w0", None) });
    history.add(Record { at: start, queue: "q".into(), what: What::Minute(Minute::default()) });

    let expected = |keep: fn(&u64) -> bool| {
        (0..900).rev().filter(keep).map(|n| start + n / 2).collect::<Vec<_>>()
    };
    assert_eq!(times(&history, about(None, None)).await, expected(|_| true));
    assert_eq!(times(&history, about(Some("k1"), None)).await, expected(|n| n % 3 == 1));
    assert_eq!(times(&history, about(None, Some("w2"))).await, expected(|n| n % 5 == 2));
    assert_eq!(times(&history, about(Some("k0"), Some("w0"))).await, expected(|n| n % 15 == 0));
    let during = |during| Query { during, ..about(None, None) };
    assert_eq!(
        times(&history, during(start + 10..start + 20)).await,
        expected(|n| (20..40).contains(n))
    );
    assert!(times(&history, during(start + 20..start + 10)).await.is_empty());
    assert_eq!(times(&history, everything(Subject::Minutes)).await, [start]);
}

#[tokio::test]
async fn old_entries_go_and_a_flood_spares_operators_actions() {
    let directory = tempfile::tempdir().unwrap();
    let start = history::now() - HOUR;
    for run in 0..2 {
        let (history, _thread) = open(directory.path(), 1000);
        history.add(record(start - 24 * HOUR, "expired", "w", Some("ada")));
        history.add(record(start + run, "action", "w", Some("ada")));
        let flood = (0..2000).map(|n| start + 2000 * (run + 1) + n);
        flood.for_each(|at| history.add(record(at, "a key that fails again and again", "w", None)));
    }
    let (history, _thread) = open(directory.path(), 1000);
    let kept = times(&history, Query { limit: 300, ..about(None, Some("w")) }).await;
    let flood = kept.len() - 2;
    assert!((800..=1000).contains(&flood), "{flood}");
    assert!(kept.into_iter().eq((0..6000).rev().take(flood).chain([1, 0]).map(|n| start + n)));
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

#[test]
fn minutes_hold_what_happened_in_them_and_idle_ones_are_left_out() {
    let mut minutes = Minutes::default();
    let mut close = |pushed, acked| {
        let (mut queue, mut counters) = (pb::Queue::default(), pb::QueueCounters::default());
        (counters.pushed, counters.acked) = (pushed, acked);
        (queue.pending, queue.counters) = (pushed - acked, Some(counters));
        minutes
            .close(vec![queue])
            .pop()
            .map(|(_, minute)| (minute.pushed, minute.acked, minute.pending))
    };
    assert_eq!(close(10, 4), Some((10, 4, 6)));
    assert_eq!(close(10, 4), Some((0, 0, 6)));
    assert_eq!(close(15, 15), Some((5, 11, 0)));
    assert_eq!(close(15, 15), None);
    // The queue was deleted and made again.
    assert_eq!(close(3, 1), Some((3, 1, 2)));
}
