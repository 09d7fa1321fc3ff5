//! The producer and the worker on a queue with several shards.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use keylane::{Confirmation, ErrorKind, Producer};
use keylane_core::{limits::MIN_STREAM_CREDIT, routing::Route};
use serde_json::Value;

use super::{relay::Relay, *};

const KEYS: u64 = 40;

/// Each key's payloads and ids, in order.
type Lanes = BTreeMap<String, Vec<(String, u64)>>;

fn numbered(n: u64) -> Event {
    Event::new(format!("k{}", n % KEYS), n.to_string())
}

async fn send(producer: &Producer, numbers: std::ops::Range<u64>) -> Vec<(u64, Confirmation)> {
    let mut sent = Vec::new();
    for n in numbers {
        sent.push((n, within("room", producer.send(numbered(n))).await.unwrap()));
    }
    sent
}

async fn confirmed(sent: Vec<(u64, Confirmation)>) -> Lanes {
    let mut lanes = Lanes::new();
    for (n, confirmation) in sent {
        let receipt = within("a confirmation", confirmation).await.unwrap();
        assert!(!receipt.duplicate, "{n} was taken for a duplicate");
        lanes.entry(numbered(n).key).or_default().push((n.to_string(), receipt.id));
    }
    lanes
}

async fn stored(admin: &Admin) -> Lanes {
    let mut lanes = Lanes::new();
    for event in admin.peek(QUEUE, None).all().await.unwrap() {
        lanes.entry(event.key).or_default().push((text(&event.payload), event.id));
    }
    lanes
}

pub fn shard_of(key: &str, count: u32) -> u32 {
    Route { key: key.as_bytes(), ..Route::default() }.shard(count).unwrap()
}

/// The cases that every implementation of the hash must pass.
pub fn vectors() -> Vec<Value> {
    serde_json::from_str(include_str!("../../routing.json")).unwrap()
}

#[test]
fn hash_passes_the_shared_vectors() {
    assert!(vectors().len() > 20);
    for case in vectors() {
        let field = |name: &str| case[name].as_str().unwrap_or("").as_bytes();
        let position = case["offset"].as_u64().map(|offset| (field("source"), offset));
        let route = Route { key: field("key"), dedup_id: field("dedup_id"), position };
        for (count, shard) in case["shards"].as_object().unwrap() {
            assert_eq!(
                route.shard(count.parse().unwrap()).map(u64::from),
                shard.as_u64(),
                "{case}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_keep_their_order_and_receipts_name_the_delivered_events() {
    let setup = Setup::new(&[("shards", "5")]).await;
    let producer = setup.client.producer(QUEUE).batch_events(50).build();
    // Some events are queued before the shard count is known, and the rest after.
    let mut sent = send(&producer, 0..500).await;
    within("the flush", producer.flush()).await;
    assert!(sent.iter().all(|(_, confirmation)| confirmation.is_ready()));
    sent.extend(send(&producer, 500..3000).await);
    let mut expected = confirmed(sent).await;
    let results = producer.send_batch((3000..4000).map(numbered)).await.unwrap();
    for (n, result) in (3000..).zip(within("the results", results).await) {
        expected.get_mut(&numbered(n).key).unwrap().push((n.to_string(), result.unwrap().id));
    }

    let got = Arc::new(Mutex::new(Lanes::new()));
    let noted = got.clone();
    let worker = Running::start(setup.client.worker(QUEUE), |worker| {
        worker.run(move |event| {
            let mut lanes = noted.lock().unwrap();
            lanes.entry(event.key().into()).or_default().push((text(event.payload()), event.id()));
            async { Ok(()) }
        })
    });
    setup.emptied().await;
    worker.drain().await;
    assert!(*got.lock().unwrap() == expected);
}

#[tokio::test]
async fn group_is_part_of_the_key_and_a_bad_one_is_refused() {
    for (key, group, fault) in [("a", "", "is empty"), ("a", "x}", "`}`"), ("", "x", "empty key")] {
        let error = Event::<String>::new(key, "").group(group).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(fault), "{error}");
    }
    let setup = Setup::new(&[("shards", "8")]).await;
    let producer = setup.client.producer(QUEUE).build();
    let events = (0..KEYS).map(|n| numbered(n).group("acme").unwrap());
    let results = within("the results", producer.send_batch(events).await.unwrap()).await;
    // Consecutive ids of one shard differ by the shard count.
    let residues: Vec<_> = results.into_iter().map(|result| result.unwrap().id % 8).collect();
    assert_eq!(residues, [residues[0]; KEYS as usize]);
    assert_eq!(setup.stored("{acme}k7").await, ["7"]);
}

#[tokio::test]
async fn events_without_a_key_spread_evenly_and_their_duplicates_are_found() {
    let setup = Setup::new(&[("shards", "4")]).await;
    let producer = setup.client.producer(QUEUE).build();
    // Once before the shard count is known, and once after.
    for _ in 0..2 {
        let results = producer.send_batch((0..400).map(|_| Event::new("", ""))).await.unwrap();
        let mut shares = [0; 4];
        for result in within("the results", results).await {
            shares[result.unwrap().id as usize % 4] += 1;
        }
        assert_eq!(shares, [100; 4]);
    }
    let by_id = (0..50).map(|n| Event::new("", "").dedup_id((n % 25).to_string()));
    let by_position = (0..50).map(|n| Event::new("", "").position("s", n % 25));
    let results = producer.send_batch(by_id.chain(by_position)).await.unwrap();
    for (n, result) in within("the results", results).await.into_iter().enumerate() {
        assert_eq!(result.unwrap().duplicate, n % 50 >= 25, "{n}");
    }
}

#[tokio::test]
async fn refused_key_fails_alone() {
    let setup = Setup::new(&[("shards", "4")]).await;
    setup.admin.ban_key(QUEUE, "k3", None).await.unwrap();
    let producer = setup.client.producer(QUEUE).batch_events(7).build();
    let sent = send(&producer, 0..400).await;
    assert_eq!(
        within("the close", producer.close()).await.unwrap_err().kind(),
        ErrorKind::KeyBanned
    );
    let (banned, others): (Vec<_>, _) = sent.into_iter().partition(|(n, _)| n % KEYS == 3);
    for (_, confirmation) in banned {
        assert!(!confirmation.await.unwrap_err().fate_unknown());
    }
    assert!(confirmed(others).await == stored(&setup.admin).await);
}

#[tokio::test]
async fn full_shard_holds_up_no_other() {
    let setup = Setup::new(&[("shards", "4"), ("max_pending", "400")]).await;
    let producer = setup.client.producer(QUEUE).delivery_timeout(Duration::MAX).build();
    let flood = (0..500).map(|n| numbered(n).group("acme").unwrap());
    let flood = producer.send_batch(flood).await.unwrap();
    let refused =
        async || setup.admin.queue(QUEUE).await.ok()?.counters.filter(|it| it.refused > 0);
    eventually("a refusal", refused).await;
    for n in (0..KEYS).filter(|n| shard_of(&numbered(*n).key, 4) != shard_of("acme", 4)) {
        within("another shard's event", producer.send(numbered(n)).await.unwrap()).await.unwrap();
    }
    setup.admin.update_queue(QUEUE, &[("max_pending", "default")]).await.unwrap();
    assert!(within("the full shard's events", flood).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn stop_at_a_failure_spares_what_was_queued_before_it_on_other_shards() {
    let setup = Setup::new(&[("shards", "4")]).await;
    setup.admin.ban_key(QUEUE, "b", None).await.unwrap();
    let producer = setup.client.producer(QUEUE).stop_on_failure(true).batch_events(1).build();
    // Enough events that most are still unsent when the refusal arrives.
    let before = (0..2000).filter(|n| shard_of(&numbered(*n).key, 4) != shard_of("b", 4));
    let before: Vec<_> = before.map(numbered).collect();
    let events = before.iter().cloned().chain([event("b")]).chain((2000..4000).map(numbered));
    let results = within("the results", producer.send_batch(events).await.unwrap()).await;
    let kinds: Vec<_> = results.iter().map(|it| it.as_ref().err().map(Error::kind)).collect();
    assert_eq!(kinds.iter().position(Option::is_some), Some(before.len()));
    assert_eq!(kinds[before.len()], Some(ErrorKind::KeyBanned));
    assert_eq!(kinds[kinds.len() - KEYS as usize..], [Some(ErrorKind::Closed); KEYS as usize]);
    let went_in = kinds.iter().filter(|kind| kind.is_none()).count();
    assert_eq!(setup.admin.queue(QUEUE).await.unwrap().pending, went_in as u64);
}

#[tokio::test]
async fn lingering_batches_go_when_the_buffer_is_full_or_flushed() {
    let setup = Setup::new(&[("shards", "4")]).await;
    let producer = setup.client.producer(QUEUE).linger(ms(3_600_000)).buffer_bytes(2000).build();
    let sent = send(&producer, 0..1000).await;
    within("the flush", producer.flush()).await;
    assert!(confirmed(sent).await == stored(&setup.admin).await);
}

/// Under a stale count, one source's events on several streams would overtake each other, and be dropped.
#[tokio::test(flavor = "multi_thread")]
async fn producer_follows_its_queue_being_made_again_with_another_count() {
    let setup = Setup::new(&[("shards", "8")]).await;
    let producer = setup.client.producer(QUEUE).batch_events(5).build();
    // Only one of the eight streams has been used, so the server does not know the other producer ids.
    confirmed(send(&producer, 0..1).await).await;
    for count in ["3", "1", "4", "6"] {
        setup.admin.delete_queue(QUEUE).await.unwrap();
        setup.admin.create_queue(QUEUE, &[("shards", count)]).await.unwrap();
        let mut sent = Vec::new();
        for n in 0..600 {
            sent.push((n, producer.send(numbered(n).position("s", n)).await.unwrap()));
        }
        assert!(confirmed(sent).await == stored(&setup.admin).await, "with {count} shards");
    }
    within("the close", producer.close()).await.unwrap();
}

#[tokio::test]
async fn batches_whose_replies_are_lost_are_stored_once() {
    let setup = Setup::new(&[("shards", "6")]).await;
    let relay = Relay::to(setup.server.address()).await;
    let producer = relay.client.producer(QUEUE).batch_events(1).build();
    let mut sent = send(&producer, 0..KEYS).await;
    within("the flush", producer.flush()).await;
    relay.lose_replies();
    sent.extend(send(&producer, KEYS..10 * KEYS).await);
    let unanswered = 6 * u64::from(MIN_STREAM_CREDIT);
    let pushed =
        async || setup.admin.queue(QUEUE).await.ok().filter(|it| it.pending >= KEYS + unanswered);
    eventually("the pushes", pushed).await;
    relay.cut();
    assert!(confirmed(sent).await == stored(&setup.admin).await);
}
