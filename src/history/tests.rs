//! Queries and limits of the history. `tests/it/history.rs` tests what a server records in it.

use std::{path::Path, time::Duration};

use super::{Content, Entry, History, Minute, Options, Query, Record, Subject};

const HOUR: u64 = 3_600_000_000;

fn open(path: &Path, max_entries: u64) -> (History, super::Thread) {
    let retention = Duration::from_micros(24 * HOUR);
    History::start(Options { path: path.join("history"), retention, max_entries }).unwrap()
}

fn record(at: u64, key: &str, worker: &str, actor: Option<&str>) -> Record {
    let (key, worker, actor) = (Some(key.into()), Some(worker.into()), actor.map(Into::into));
    Record {
        at,
        queue: "q".into(),
        content: Content::Entry(Entry { key, worker, actor, ..Entry::default() }),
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

#[tokio::test]
async fn query_finds_exactly_its_key_worker_and_time_newest_first() {
    let directory = tempfile::tempdir().unwrap();
    let (history, _thread) = open(directory.path(), 1000);
    let start = super::now() - HOUR;
    // Out of order, of two sorts, and in pairs of the same microsecond so that pages end between them.
    for n in (0..900).map(|n| n * 7 % 900) {
        let (key, worker) = (format!("k{}", n % 3), format!("w{}", n % 5));
        history.add(record(start + n / 2, &key, &worker, (n % 11 == 0).then_some("ada")));
    }
    history.add(Record { queue: "other".into(), ..record(start, "k0", "w0", None) });
    history.add(Record {
        at: start,
        queue: "q".into(),
        content: Content::Minute(Minute::default()),
    });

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
    let start = super::now() - HOUR;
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
