//! `keylane source kafka` stores each record once and in order, whatever is killed or refused.
//! Here Kafka is librdkafka's mock cluster, over real sockets. In `apache` it is the real one.

mod apache;
mod broker;
mod fixture;

use std::time::Duration;

use keylane_core::routing::Route;
use rdkafka::{
    Offset,
    message::{Header, OwnedHeaders},
    producer::BaseRecord,
};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use self::fixture::{Fixture, numbers, record, report, signal};
use crate::support::{Port, calls::http_get, eventually, within};

#[tokio::test]
async fn kills_and_rebalances_lose_and_repeat_nothing() {
    copy_through_kills_and_rebalances("1").await;
}

#[tokio::test]
async fn kills_and_rebalances_lose_and_repeat_nothing_on_several_shards() {
    copy_through_kills_and_rebalances("3").await;
}

async fn copy_through_kills_and_rebalances(shards: &str) {
    const KEYS: i32 = 40;
    const STEP: i32 = 500;
    let mut fixture = Fixture::on_mock(4, &[("shards", shards)]).await;
    let (seed, mut produced) = (fastrand::u64(..), 0);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut sources = [fixture.source(&[]), fixture.source(&[])];
    for round in 0..6 {
        for _ in 0..random.u32(2..6) {
            fixture.produce_numbers(produced..produced + STEP, KEYS);
            produced += STEP;
        }
        let mark = u64::try_from(produced - random.i32(0..STEP)).unwrap();
        eventually("progress", async || (fixture.pending().await >= mark).then_some(())).await;
        // Produce more, so that records are in flight when the process is killed.
        fixture.produce_numbers(produced..produced + STEP, KEYS);
        produced += STEP;
        let victim = &mut sources[random.usize(..2)];
        match round {
            1 => fixture.server.restart().await,
            // It wakes up with records of partitions that are no longer its own.
            3 => signal(victim, Signal::STOP),
            _ => {
                victim.kill().await.unwrap();
                *victim = fixture.source(&[]);
            }
        }
        if round == 3 {
            let all = produced as u64;
            eventually("a takeover", async || (fixture.pending().await >= all).then_some(())).await;
            sources.iter().for_each(|source| signal(source, Signal::CONT));
        }
    }
    let end = Offset::Offset(i64::from(produced / 4));
    eventually("every commit", async || (0..4).all(|n| fixture.committed(n) == end).then_some(()))
        .await;
    assert!(
        fixture.lanes().await == numbers(produced, KEYS),
        "records were lost, repeated or moved"
    );
}

#[tokio::test]
async fn it_goes_on_from_the_queues_position_when_nothing_was_committed() {
    let fixture = Fixture::on_mock(1, &[]).await;
    fixture.produce_numbers(0..100, 3);
    let mut first = fixture.source(&["-X", "auto.commit.interval.ms=0"]);
    report(&mut first, &[("stored", 100), ("lag", 100)]).await;
    first.kill().await.unwrap();
    fixture.admin.purge_queue("q").await.unwrap();

    fixture.produce_numbers(100..101, 3);
    let mut second = fixture.source(&["-X", "auto.commit.interval.ms=600000"]);
    report(&mut second, &[("stored", 1), ("replayed", 0)]).await;
    signal(&second, Signal::TERM);
    assert!(within("a clean stop", second.wait()).await.unwrap().success());
    assert_eq!((fixture.pending().await, fixture.committed(0)), (1, Offset::Offset(101)));
}

#[tokio::test]
async fn a_full_queue_pauses_and_nothing_beyond_it_is_committed() {
    let fixture = Fixture::on_mock(1, &[("max_pending", "30")]).await;
    fixture.produce_numbers(0..25_000, 7);
    let mut source = fixture.source(&["--on-refused", "dead-letter"]);
    report(&mut source, &[("stored", 30), ("paused", 1), ("lag", 24_970)]).await;
    fixture.produce_numbers(25_000..25_010, 7);
    report(&mut source, &[("stored", 30), ("lag", 24_980)]).await;
    assert_eq!(fixture.committed(0), Offset::Offset(30));

    fixture.admin.update_queue("q", &[("max_pending", "default")]).await.unwrap();
    report(&mut source, &[("stored", 25_010), ("dead", 0), ("paused", 0), ("lag", 0)]).await;
    assert!(fixture.lanes().await == numbers(25_010, 7));
}

#[tokio::test]
async fn a_refused_key_pauses_only_its_partition_also_through_a_rebalance() {
    let fixture = Fixture::on_mock(2, &[]).await;
    fixture.admin.ban_key("q", "2", None).await.unwrap();
    fixture.produce_numbers(0..40, 4);
    let mut source = fixture.source(&[]);
    report(&mut source, &[("stored", 21), ("paused", 1), ("lag", 19)]).await;

    let mut second = fixture.source(&[]);
    report(&mut second, &[("partitions", 1)]).await;
    signal(&second, Signal::TERM);
    within("it to leave", second.wait()).await.unwrap();
    fixture.admin.unban_key("q", "2").await.unwrap();
    report(&mut source, &[("partitions", 2), ("paused", 0), ("lag", 0)]).await;
    assert_eq!(fixture.lanes().await, numbers(40, 4));
}

#[tokio::test]
async fn nothing_is_committed_past_a_refused_record_while_other_shards_store_later_ones() {
    let fixture = Fixture::on_mock(1, &[("shards", "4")]).await;
    fixture.admin.ban_key("q", "5", None).await.unwrap();
    fixture.produce_numbers(0..400, 40);
    let shard = |key: i32| Route { key: key.to_string().as_bytes(), ..Route::default() }.shard(4);
    let stored = (0..400).filter(|n| *n < 5 || shard(n % 40) != shard(5)).count() as u64;
    let mut first = fixture.source(&[]);
    // A round may end anywhere, and nothing is read after the one with the refusal.
    let paused = report(&mut first, &[("paused", 1), ("lag", 395)]).await;
    let ahead = paused["stored"].as_u64().unwrap();
    assert!((6..=stored).contains(&ahead), "{paused}");
    assert_eq!((fixture.pending().await, fixture.committed(0)), (ahead, Offset::Offset(5)));
    first.kill().await.unwrap();

    let mut second = fixture.source(&[]);
    report(&mut second, &[("paused", 1)]).await;
    fixture.admin.unban_key("q", "5").await.unwrap();
    let end = [("stored", 400 - ahead), ("paused", 0), ("lag", 0)];
    report(&mut second, &end).await;
    assert_eq!(fixture.lanes().await, numbers(400, 40));
}

#[tokio::test]
async fn records_without_a_key_and_dead_letters_are_stored_once_on_several_shards() {
    let fixture = Fixture::on_mock(1, &[("shards", "4")]).await;
    fixture.admin.ban_key("q", "1", None).await.unwrap();
    fixture.produce_numbers(0..80, 8);
    fixture.produce((0..50).map(|_| BaseRecord::to("t").partition(0)));
    let uncommitted = ["--on-refused", "dead-letter", "-X", "auto.commit.interval.ms=0"];
    let mut first = fixture.source(&uncommitted);
    report(&mut first, &[("stored", 120), ("dead", 10), ("replayed", 0)]).await;
    first.kill().await.unwrap();
    let mut second = fixture.source(&["--on-refused", "dead-letter"]);
    report(&mut second, &[("stored", 0), ("dead", 0), ("lag", 0), ("partitions", 1)]).await;
    assert_eq!(fixture.pending().await, 120);
}

#[tokio::test]
async fn a_refused_key_can_go_to_the_dead_letters_instead() {
    let fixture = Fixture::on_mock(1, &[("max_pending_per_key", "5")]).await;
    fixture.admin.ban_key("q", "1", Some(Duration::from_secs(600))).await.unwrap();
    fixture.produce_numbers(0..16, 2);
    fixture.produce([record(0, b"other", b"last")]);
    let mut source = fixture.source(&["--on-refused", "dead-letter"]);
    report(&mut source, &[("stored", 6), ("dead", 11), ("lag", 0)]).await;
    let lanes = fixture.lanes().await;
    assert_eq!((&lanes["0"], lanes["other"].len()), (&numbers(10, 2)["0"], 1));
}

#[tokio::test]
async fn keys_and_types_are_found_and_unreadable_records_go_to_the_dead_letters() {
    let fixture = Fixture::on_mock(1, &[]).await;
    let headers = OwnedHeaders::new().insert(Header { key: "kind", value: Some("paid") });
    let long_key = format!(r#"{{"user":{{"id":"{}"}}}}"#, "k".repeat(2000));
    let unreadable = [
        ("not JSON", "not in a JSON object"),
        ("{}", "no field"),
        (r#"{"user":{"id":[]}}"#, "not a string or a number"),
        (&long_key, "the key is 2000 bytes"),
    ];
    fixture.produce(unreadable.map(|(value, _)| record(0, b"\xff", value.as_bytes())));
    fixture
        .produce([record(0, b"", br#"{"user":{"id":123456789012345678901234}}"#).headers(headers)]);
    let mut source = fixture.source(&["--key-from", "field:user.id", "--type-from", "header:kind"]);
    report(&mut source, &[("stored", 1), ("dead", 4), ("lag", 0)]).await;

    let event = fixture.admin.peek("q", None).all().await.unwrap().remove(0);
    assert_eq!((&*event.key, &*event.r#type), ("123456789012345678901234", "paid"));
    assert_eq!(event.headers, [("kind".into(), "paid".into())].into());
    let letters = fixture.admin.dead_letters("q", None).all().await.unwrap();
    for (offset, (letter, (value, reason))) in letters.iter().zip(unreadable).enumerate() {
        let place = format!("keylane-q/t/0 at offset {offset}: ");
        assert!(letter.reason.starts_with(&place) && letter.reason.contains(reason), "{letter:?}");
        let (_, event) = fixture.admin.dead_letter("q", letter.id).await.unwrap();
        assert_eq!((&*event.payload, &*event.headers["kafka-key-bin"]), (value.as_bytes(), "/w=="));
    }
}

#[tokio::test]
async fn binary_and_missing_keys_and_tombstones_are_copied() {
    let fixture = Fixture::on_mock(1, &[]).await;
    fixture.produce([record(0, b"\x00\xff", b"binary"), BaseRecord::to("t").partition(0)]);
    let mut source = fixture.source(&["--key-from", "key-hex", "--type-from", "topic"]);
    report(&mut source, &[("stored", 2)]).await;
    let lanes = [("".into(), vec!["".into()]), ("00ff".into(), vec!["binary".into()])];
    assert_eq!(fixture.lanes().await, lanes.into());
}

#[tokio::test]
async fn bad_settings_are_refused_without_showing_their_values() {
    let fixture = Fixture::on_mock(1, &[]).await;
    let missing = rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    fixture.mock.as_ref().unwrap().topic_error("gone", missing).unwrap();
    for (arguments, status, message) in [
        (["--topic", "t", "-X", "sasl.pasword=secret"], 2, "sasl.pasword"),
        (["--topic", "t", "-X", "enable.auto.offset.store=true"], 2, "leave it out"),
        (["--topic", "t", "--key-from", "value"], 2, "field:NAME"),
        (["--topic", "t", "-X", "auto.offset.reset=oldest"], 2, "earliest, latest or error"),
        (["--topic", "t", "--topic", "gone"], 4, "\"gone\""),
    ] {
        let output = within("a refusal", fixture.command(&arguments).output()).await.unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{error}");
        assert!(error.contains(message) && !error.contains("secret"), "{error}");
    }
}

#[tokio::test]
async fn it_waits_for_brokers_that_are_down_when_it_starts_and_its_metrics_show_that() {
    let (fixture, port) = (Fixture::on_mock(1, &[]).await, Port::reserve());
    let mock = fixture.mock.as_ref().unwrap();
    let shows = async |line| http_get(&port.address, "/metrics", &[]).await.body.contains(line);
    fixture.produce_numbers(0..10, 2);
    mock.broker_down(1).unwrap();
    let mut source = fixture.source(&["--http", &port.address]);
    let mut log = BufReader::new(source.stderr.as_mut().unwrap()).lines();
    while !within("a warning", log.next_line()).await.unwrap().unwrap().ends_with("trying again") {}
    assert!(shows("keylane_source_connected{queue=\"q\"} 0\n").await);
    assert!(!shows("keylane_source_lag").await);

    mock.broker_up(1).unwrap();
    report(&mut source, &[("stored", 10), ("lag", 0)]).await;
    assert!(shows("keylane_source_stored_total{queue=\"q\"} 10\n").await);
    assert!(shows("keylane_source_lag{queue=\"q\"} 0\n").await);
}

#[tokio::test]
async fn long_group_names_that_begin_alike_keep_their_own_positions() {
    let fixture = Fixture::on_mock(1, &[]).await;
    fixture.produce_numbers(0..10, 1);
    for end in ["a", "b"] {
        let mut source = fixture.source(&["--group", &("g".repeat(250) + end)]);
        report(&mut source, &[("stored", 10)]).await;
    }
    assert_eq!(fixture.pending().await, 20);
}
