//! Operators see one queue.

use std::{collections::BTreeSet, time::Duration};

use keylane::{
    ErrorKind,
    admin::{DeadLetters, HistoryFilter, KeyOrder, KeyStatus},
    proto::{self as pb, admin_service_client::AdminServiceClient},
    server::Http,
};

use super::{Calls, QUEUE, event, sharded};
use crate::support::{
    Embedded,
    calls::{self, http_get},
    eventually,
};

#[tokio::test]
async fn figures_and_lists_cover_every_shard_once() {
    let (_server, calls) = sharded(4, &[]).await;
    check_lists(&calls).await;
}

pub async fn check_lists(calls: &Calls) {
    let admin = &calls.admin;
    let ids = calls.push((0..2500).chain([7, 7, 7, 1000, 1000, 42])).await;
    let mut worker = calls.join("w", 10, 10).await;
    worker.until(|it| it.held.len() == 10).await;

    let queue = admin.queue(QUEUE).await.unwrap();
    assert_eq!((queue.pending, queue.keys, queue.leased_keys, queue.workers), (2506, 2500, 10, 1));
    assert_eq!((&*queue.settings["shards"], queue.counters.unwrap().pushed), ("4", 2506));
    assert_eq!(admin.queues().all().await.unwrap()[0].pending, 2506);
    let keys = admin.keys(QUEUE, None).all().await.unwrap();
    assert_eq!(
        (keys.len(), keys.iter().map(|it| &it.key).collect::<BTreeSet<_>>().len()),
        (2500, 2500)
    );
    let deepest = admin.top_keys(QUEUE, None, KeyOrder::Depth, 3).await.unwrap();
    assert_eq!(deepest.iter().map(|it| &*it.key).collect::<Vec<_>>(), ["7", "1000", "42"]);
    let peeked = admin.peek(QUEUE, None).all().await.unwrap();
    assert_eq!(
        peeked.iter().map(|it| it.id).collect::<BTreeSet<_>>(),
        ids.iter().copied().collect()
    );
    assert_eq!(admin.peek(QUEUE, Some("7")).all().await.unwrap().len(), 4);
    assert_eq!(admin.assignments(QUEUE, Some("w"), None).all().await.unwrap().len(), 10);
    let [shown] = &admin.workers(QUEUE).all().await.unwrap()[..] else { panic!("one worker") };
    assert_eq!((shown.concurrency, shown.inbox, shown.leased_keys), (10, 10, 10));
    for lease in &worker.held {
        let key = admin.key(QUEUE, &lease.key).await.unwrap();
        assert_eq!((key.first_id, key.lease.unwrap().token), (lease.events[0].id, lease.token));
    }
    let joined = async || {
        let entries = admin.history(QUEUE, HistoryFilter::default()).all().await.unwrap();
        let count = |kind| entries.iter().filter(|entry| entry.kind == kind).count();
        (count("assigned") == 10 && count("joined") > 0).then(|| count("joined"))
    };
    assert_eq!(eventually("the history", joined).await, 1);
    assert_eq!(admin.purge_queue(QUEUE).await.unwrap(), 2506);
}

#[tokio::test]
async fn changes_reach_every_shard() {
    let (_server, calls) = sharded(4, &[]).await;
    check_changes(&calls).await;
}

pub async fn check_changes(calls: &Calls) {
    let admin = &calls.admin;
    calls.push(0..40).await;
    admin.pause_queue(QUEUE).await.unwrap();
    assert_eq!(calls.pull(40, Duration::ZERO).await, []);
    assert_eq!(admin.key(QUEUE, "5").await.unwrap().status(), KeyStatus::Paused);
    admin.resume_queue(QUEUE).await.unwrap();
    admin.update_queue(QUEUE, &[("lease_timeout", "77s"), ("shards", "4")]).await.unwrap();
    let leases = calls.pull(40, Duration::ZERO).await;
    assert!(leases.len() == 40 && leases.iter().all(|lease| lease.ttl.unwrap().seconds == 77));

    for (shards, remedy) in [("5", "choose a multiple of 4"), ("default", "keep shards = 4")] {
        let refusal = admin.update_queue(QUEUE, &[("shards", shards)]).await.unwrap_err();
        assert!(refusal.to_string().contains(remedy), "{refusal}");
    }
    for (name, shards, kind) in [
        (QUEUE, "1", ErrorKind::QueueExists),
        (QUEUE, "9", ErrorKind::QueueExists),
        ("x", "65", ErrorKind::Invalid),
        ("", "9", ErrorKind::Invalid),
    ] {
        assert_eq!(admin.create_queue(name, &[("shards", shards)]).await.unwrap_err().kind(), kind);
    }
    assert_eq!(admin.pool().await.unwrap().shards.len(), 4);
    assert_eq!(admin.drain_worker(QUEUE, "nobody").await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn dead_letters_are_found_by_the_ids_that_users_saw() {
    let (_server, calls) = sharded(4, &[]).await;
    check_dead_letters(&calls).await;
}

pub async fn check_dead_letters(calls: &Calls) {
    let admin = &calls.admin;
    let ids = calls.push(0..12).await;
    for (key, id) in ids.iter().enumerate() {
        assert_eq!(admin.skip_key(QUEUE, &key.to_string()).await.unwrap(), Some(*id));
        let (letter, event) = admin.dead_letter(QUEUE, *id).await.unwrap();
        assert_eq!((letter.id, event.id, event.payload), (*id, *id, key.to_string().into()));
    }
    let listed = admin.dead_letters(QUEUE, None).all().await.unwrap();
    assert_eq!(
        listed.iter().map(|it| it.id).collect::<BTreeSet<_>>(),
        ids.iter().copied().collect()
    );
    assert_eq!(admin.purge_dead_letters(QUEUE, DeadLetters::Id(ids[0])).await.unwrap(), 1);
    assert_eq!(admin.redrive_dead_letters(QUEUE, DeadLetters::Id(ids[1])).await.unwrap(), 1);
    assert_eq!(admin.redrive_dead_letters(QUEUE, DeadLetters::Key("2".into())).await.unwrap(), 1);
    assert_eq!(admin.redrive_dead_letters(QUEUE, DeadLetters::All).await.unwrap(), 9);
    assert_eq!(calls.drain().await.len(), 11);
    for id in [0, ids[0], u64::MAX] {
        assert_eq!(admin.dead_letter(QUEUE, id).await.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

#[tokio::test]
async fn many_queues_share_the_pool_and_are_listed_in_order() {
    let mut server = Embedded::start().await;
    Calls::to(server.address()).await.admin.create_queue("q25-old", &[]).await.unwrap();
    (server.config.shard_pool, server.config.max_queues) = (3, 62);
    server.restart().await;
    let Calls { channel, admin } = Calls::to(server.address()).await;
    let mut names: Vec<_> = (0..60).map(|at| format!("q{at:02}")).collect();
    for name in &names {
        calls::push(&channel, name, &["a"]).await.unwrap();
    }
    admin.create_queue("q31-wide", &[("shards", "3")]).await.unwrap();
    names.extend(["q25-old".into(), "q31-wide".into()]);
    calls::push(&channel, "q25-old", &["a"]).await.unwrap();
    let refusal = calls::push(&channel, "one-more", &["a"]).await.unwrap_err();
    assert!(refusal.message().contains("--max-queues"), "{refusal}");

    let pool = admin.pool().await.unwrap().shards;
    assert_eq!(pool.iter().map(|it| (it.queues, it.settled)).collect::<Vec<_>>(), [(21, true); 3]);
    let folders = std::fs::read_dir(server.data()).unwrap().flatten();
    assert_eq!(
        folders.filter(|it| it.file_name().to_string_lossy().starts_with("shard-")).count(),
        4
    );
    let (mut listed, mut page_token) = (Vec::new(), String::new());
    while listed.is_empty() || !page_token.is_empty() {
        let request = pb::ListQueuesRequest { page_size: 7, page_token };
        let page = AdminServiceClient::new(channel.clone())
            .list_queues(request)
            .await
            .unwrap()
            .into_inner();
        assert!(page.queues.iter().all(|it| it.unavailable_shards == 0));
        listed.extend(page.queues.into_iter().map(|queue| queue.name));
        page_token = page.next_page_token;
    }
    names.sort();
    assert_eq!(listed, names);
    assert_eq!(calls::pull(&channel, "q07", "w").await.key, "a");
}

#[tokio::test]
async fn metrics_show_one_queue() {
    let server = Embedded::start_with(|config| config.http = Http::Auto).await;
    let calls = Calls::to(server.address()).await;
    calls.create(4, &[]).await;
    calls.try_push((0..50).map(|at| event(&at.to_string(), at)).collect()).await.unwrap();
    let metrics = http_get(&server.http_address(), "/metrics", &[]).await.body;
    for line in [
        r#"keylane_pending_events{queue="q"} 50"#,
        r#"keylane_pushed_events_total{queue="q"} 50"#,
        "keylane_shards_led 4",
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line} in {metrics}");
    }
}

#[tokio::test]
async fn each_shard_lists_its_highest_offset_of_each_source() {
    let (_server, calls) = sharded(3, &[]).await;
    let at = |shard, source: &str, offset| pb::Event {
        position: Some(pb::SourcePosition { source: source.into(), offset }),
        ..event(&super::keys_of(shard, 3).next().unwrap(), "")
    };
    let mut events = vec![at(0, "a/1", 4), at(2, "a/1", 5), at(0, "a/1", 9), at(1, "c", 1)];
    events.extend((0..1500).map(|number| at(1, &format!("b:{number:04}"), number)));
    calls.try_push(events).await.unwrap();

    let listed = async |prefix| {
        let sources = calls.admin.sources(QUEUE, prefix).all().await.unwrap().into_iter();
        sources.map(|it| (it.name, it.offset, it.shard, it.shards)).collect::<Vec<_>>()
    };
    assert_eq!(listed("a/").await, [("a/1".into(), 9, 0, 3), ("a/1".into(), 5, 2, 3)]);
    let paged: Vec<_> = (0..1500).map(|number| (format!("b:{number:04}"), number, 1, 3)).collect();
    assert!(listed("b").await == paged);
    assert_eq!((listed("").await.len(), listed("d").await.len()), (1503, 0));
}

#[tokio::test]
async fn single_server_logs_nothing_about_a_cluster_when_it_creates_shards() {
    let server = crate::support::Process::start().await;
    Calls::to(server.address()).await.create(4, &[]).await;
    assert!(!server.log().contains("cluster"), "{}", server.log());
}
