//! On Apache Kafka: whatever happens to the log or to the queue, no record is dropped.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    ops::Range,
    os::unix::fs::FileExt,
    time::Duration,
};

use keylane::{Client, Event};
use rdkafka::{
    Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::Consumer,
    message::{Header, OwnedHeaders},
    producer::{BaseProducer, BaseRecord, Producer},
};
use rustix::process::Signal;
use tokio::process::Child;

use super::{
    broker::{PASSWORD, SHARED, SPARE, USER},
    fixture::{Fixture, Record, numbers, record, report, signal, stop},
};
use crate::support::{WAIT_TIMEOUT, eventually, keylane, within};

/// With this setting, a new source immediately replaces one that was killed.
const SAME_MEMBER: [&str; 2] = ["-X", "group.instance.id=only"];

impl Fixture {
    async fn on_kafka(topic: &str, settings: &[(&str, &str)]) -> Self {
        let fixture = Self::new(&SHARED.plain.address, topic, settings).await;
        fixture.create_topic(&[]).await;
        fixture
    }

    fn kafka_admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    async fn create_topic(&self, settings: &[(&str, &str)]) {
        let mut topic = NewTopic::new(&self.topic, 1, TopicReplication::Fixed(1));
        topic.config = settings.to_vec();
        let created = self.kafka_admin().create_topics([&topic], &AdminOptions::new()).await;
        created.unwrap().remove(0).unwrap();
        self.ends_at(0).await;
    }

    async fn ends_at(&self, end: i64) {
        let range = || self.observer().fetch_watermarks(&self.topic, 0, Duration::from_secs(2));
        eventually("the partition", async || range().ok().filter(|it| it.1 == end)).await;
    }

    async fn recreate_topic(&self) {
        let deleted = self.kafka_admin().delete_topics(&[&self.topic], &AdminOptions::new()).await;
        deleted.unwrap().remove(0).unwrap();
        eventually("the commit to go", async || {
            (self.committed(0) == Offset::Invalid).then_some(())
        })
        .await;
        self.create_topic(&[]).await;
    }

    /// Stores records as earlier releases did: under `GROUP/TOPIC/PARTITION`, with plain offsets.
    async fn push_with_legacy_positions(&self, offsets: Range<i32>, keys: i32) {
        let producer = Client::connect(self.server.address()).await.unwrap().producer("q").build();
        let source = format!("{}/{}/0", self.group(), self.topic);
        let event =
            |n: i32| Event::new((n % keys).to_string(), n.to_string()).position(&source, n as u64);
        drop(producer.send_batch(offsets.map(event)).await.unwrap());
        producer.close().await.unwrap();
    }

    async fn back_up(&self) -> tempfile::TempDir {
        let directory = tempfile::TempDir::new().unwrap();
        let mut command = keylane();
        command.args(["backup", "--server", self.server.address()]).arg(directory.path().join("b"));
        let output = within("a backup", command.output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        directory
    }

    async fn restore(&mut self, backup: &tempfile::TempDir) {
        self.server.kill().await;
        fs::remove_dir_all(self.server.data()).unwrap();
        let mut command = keylane();
        command.arg("restore").arg(backup.path().join("b")).arg("--data").arg(self.server.data());
        let output = within("a restore", command.output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        self.server.restart().await;
    }
}

/// Waits until the source has stored this many events, and has committed the topic.
async fn wait_until_stored(source: &mut Child, count: u64) {
    report(source, &[("stored", count)]).await;
    report(source, &[("lag", 0), ("partitions", 1)]).await;
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_recreated_topic_is_copied_from_its_start() {
    let fixture = Fixture::on_kafka("again", &[]).await;
    fixture.produce_numbers(0..100, 4);
    fixture.copy(&[]).await;
    fixture.recreate_topic().await;
    fixture.produce_numbers(100..220, 4);
    let last = fixture.copy(&[]).await;
    assert_eq!(last["stored"], 120, "{last}");

    // Also by a group that starts new topics at their ends.
    fixture.recreate_topic().await;
    fixture.produce_numbers(220..230, 4);
    fixture.copy(&["-X", "auto.offset.reset=latest"]).await;
    assert_eq!(fixture.lanes().await, numbers(230, 4));
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_topic_that_is_made_again_under_a_running_source_is_copied_from_its_start() {
    let fixture = Fixture::on_kafka("again-running", &[("shards", "3")]).await;
    fixture.produce_numbers(0..100, 8);
    let mut source = fixture.source(&[]);
    wait_until_stored(&mut source, 100).await;
    // First a longer log, in which the source's offset is valid. Then a shorter one.
    for new in [100..220, 220..230] {
        signal(&source, Signal::STOP);
        fixture.recreate_topic().await;
        fixture.produce_numbers(new.clone(), 8);
        signal(&source, Signal::CONT);
        wait_until_stored(&mut source, new.end as u64).await;
        assert_eq!(fixture.lanes().await, numbers(new.end, 8));
    }
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_truncated_log_is_copied_from_about_where_it_differs() {
    let mut broker = SPARE.lock().await;
    let running = Fixture::new(&broker.plain.address, "cut-running", &[]).await;
    let stopped = Fixture::new(&broker.plain.address, "cut-stopped", &[("shards", "3")]).await;
    let mut cuts = Vec::new();
    for fixture in [&running, &stopped] {
        fixture.create_topic(&[]).await;
        fixture.produce_numbers(0..1000, 8);
        let segment = broker.path(&format!("data/{}-0/{:020}.log", fixture.topic, 0));
        cuts.push((fs::metadata(&segment).unwrap().len(), segment));
        fixture.produce_numbers(1000..1020, 8);
    }
    let mut source = running.source(&[]);
    wait_until_stored(&mut source, 1020).await;
    stopped.copy(&[]).await;

    // The broker loses the last 20 records, and gives their offsets to others.
    signal(&source, Signal::STOP);
    broker.kill();
    for (length, segment) in cuts {
        fs::File::options().write(true).open(segment).unwrap().set_len(length).unwrap();
    }
    broker.start();
    for fixture in [&running, &stopped] {
        fixture.admin.purge_queue("q").await.unwrap();
        fixture.ends_at(1000).await;
        fixture.produce_numbers(2000..2050, 8);
    }
    signal(&source, Signal::CONT);
    running.caught_up().await;
    stopped.copy(&[]).await;

    for fixture in [&running, &stopped] {
        let payloads = fixture.lanes().await.into_values().flatten();
        let mut found: Vec<i32> = payloads.map(|payload| payload.parse().unwrap()).collect();
        found.sort_unstable();
        let (repeated, new) = found.split_at(found.partition_point(|number| *number < 2000));
        assert_eq!(new, Vec::from_iter(2000..2050), "{}", fixture.topic);
        assert!(repeated.len() <= 20, "{}: {repeated:?}", fixture.topic);
    }
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn each_cluster_has_its_own_positions() {
    let mut fixture = Fixture::on_kafka("moved", &[]).await;
    fixture.produce_numbers(0..100, 4);
    fixture.copy(&[]).await;

    let other = SPARE.lock().await;
    let first = std::mem::replace(&mut fixture.brokers, other.plain.address.clone());
    fixture.create_topic(&[]).await;
    fixture.produce_numbers(100..220, 4);
    fixture.copy(&["-X", "auto.offset.reset=latest"]).await;
    assert_eq!(fixture.lanes().await, numbers(220, 4));

    fixture.brokers = first;
    fixture.produce_numbers(220..230, 4);
    fixture.copy(&[]).await;
    assert_eq!(fixture.lanes().await, numbers(230, 4));
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn the_gap_after_a_restore_is_read_again() {
    for shards in ["1", "3"] {
        let mut fixture =
            Fixture::on_kafka(&format!("restored-{shards}"), &[("shards", shards)]).await;
        let empty = fixture.back_up().await;
        fixture.produce_numbers(0..100, 8);
        fixture.copy(&[]).await;
        let backup = fixture.back_up().await;
        fixture.produce_numbers(100..200, 8);
        fixture.copy(&[]).await;

        for (backup, kept, end) in [(backup, 100, 210), (empty, 0, 220)] {
            fixture.restore(&backup).await;
            fixture.produce_numbers(end - 10..end, 8);
            assert_eq!(fixture.copy(&[]).await["stored"], end - kept);
            assert_eq!(fixture.lanes().await, numbers(end, 8));
        }
    }
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_running_source_notices_a_restore() {
    let mut fixture = Fixture::on_kafka("restored-running", &[("shards", "2")]).await;
    let empty = fixture.back_up().await;
    fixture.produce_numbers(0..100, 8);
    let mut source = fixture.source(&[]);
    wait_until_stored(&mut source, 100).await;
    let backup = fixture.back_up().await;
    fixture.produce_numbers(100..200, 8);
    wait_until_stored(&mut source, 200).await;

    // It sees no outage, and has new records to push at once.
    signal(&source, Signal::STOP);
    fixture.restore(&backup).await;
    fixture.produce_numbers(200..210, 8);
    signal(&source, Signal::CONT);
    wait_until_stored(&mut source, 310).await;
    assert_eq!(fixture.lanes().await, numbers(210, 8));

    // It has nothing to push.
    fixture.restore(&empty).await;
    wait_until_stored(&mut source, 520).await;
    assert_eq!(fixture.lanes().await, numbers(210, 8));
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_shard_without_records_makes_nothing_be_read_again() {
    let fixture = Fixture::on_kafka("idle-shards", &[("shards", "4")]).await;
    fixture.produce_numbers(0..100, 1);
    fixture.copy(&[]).await;
    fixture.produce_numbers(100..110, 1);
    let last = fixture.copy(&[]).await;
    assert_eq!((&last["stored"], &last["replayed"]), (&10.into(), &0.into()));
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn compaction_is_not_taken_for_a_new_log() {
    let fixture = Fixture::new(&SHARED.plain.address, "compacted", &[]).await;
    let eager =
        [("cleanup.policy", "compact"), ("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    fixture.create_topic(&eager).await;
    fixture.produce([record(0, b"kept", b"first")]);
    fixture.produce_numbers(0..3, 3);
    fixture.copy(&[]).await;
    fixture.produce_numbers(3..6, 3);
    eventually("the last records that were copied to be compacted away", async || {
        // Only a closed segment is compacted.
        fixture.produce([record(0, b"filler", b"")]);
        let (reader, mut list) = (fixture.observer(), TopicPartitionList::new());
        list.add_partition_offset(&fixture.topic, 0, Offset::Offset(1)).unwrap();
        reader.assign(&list).unwrap();
        let offset = reader.poll(WAIT_TIMEOUT)?.ok()?.offset();
        (offset == 4).then_some(())
    })
    .await;
    fixture.copy(&[]).await;
    let mut lanes = fixture.lanes().await;
    lanes.remove("filler");
    assert_eq!(lanes.remove("kept").unwrap(), ["first"]);
    assert_eq!(lanes, numbers(6, 3));
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn records_that_retention_has_deleted_are_named() {
    let fixture = Fixture::on_kafka("retention", &[]).await;
    fixture.produce_numbers(0..10, 1);
    fixture.copy(&[]).await;
    fixture.produce_numbers(10..30, 1);
    let mut before = TopicPartitionList::new();
    before.add_partition_offset(&fixture.topic, 0, Offset::Offset(20)).unwrap();
    fixture.kafka_admin().delete_records(&before, &AdminOptions::new()).await.unwrap();

    let strict = fixture.source(&["-X", "auto.offset.reset=error"]).wait_with_output();
    let strict = within("an error", strict).await.unwrap();
    assert!(
        !strict.status.success() && String::from_utf8_lossy(&strict.stderr).contains("10 to 19")
    );
    let mut source = fixture.source(&[]);
    wait_until_stored(&mut source, 10).await;
    let (_, log) = stop(&mut source).await;
    assert!(log.contains("Kafka deleted offsets 10 to 19"), "{log}");
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_new_group_starts_where_it_is_told_to() {
    let taken_over = Fixture::on_kafka("taken-over", &[("shards", "2")]).await;
    taken_over.produce_numbers(0..30, 4);
    taken_over.commit(20);
    assert_eq!(taken_over.copy(&[]).await["stored"], 10);

    let latest = Fixture::on_kafka("latest", &[]).await;
    latest.produce_numbers(0..30, 4);
    assert_eq!(latest.copy(&["-X", "auto.offset.reset=latest"]).await["stored"], 0);
    latest.produce_numbers(30..35, 4);
    assert_eq!(latest.copy(&["-X", "auto.offset.reset=latest"]).await["stored"], 5);
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn legacy_positions_carry_over() {
    // The group's offset after a clean stop, after a kill, and after Keylane was restored.
    for (shards, committed) in [("1", 100), ("1", 60), ("3", 60), ("3", 130)] {
        let topic = format!("plain-{shards}-{committed}");
        let fixture = Fixture::on_kafka(&topic, &[("shards", shards)]).await;
        fixture.produce_numbers(0..150, 8);
        fixture.push_with_legacy_positions(0..100, 8).await;
        fixture.commit(committed);
        fixture.copy(&[]).await;
        assert_eq!(fixture.lanes().await, numbers(150, 8), "{topic}");
    }
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn legacy_positions_do_not_hide_the_records_of_a_recreated_topic() {
    let fixture = Fixture::on_kafka("plain-again", &[]).await;
    fixture.push_with_legacy_positions(0..100, 4).await;
    fixture.produce_numbers(100..220, 4);
    fixture.copy(&[]).await;
    assert_eq!(fixture.lanes().await, numbers(220, 4));
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_new_key_from_loses_nothing_while_shards_are_uneven() {
    let fixture = Fixture::on_kafka("key-from", &[("shards", "4")]).await;
    fixture.admin.ban_key("q", "5", None).await.unwrap();
    let texts: Vec<_> =
        (0..400).map(|n| ((n % 40).to_string(), format!(r#"{{"n":"n{n}"}}"#))).collect();
    fixture.produce(texts.iter().map(|(key, value)| record(0, key.as_bytes(), value.as_bytes())));
    let mut first = fixture.source(&SAME_MEMBER);
    report(&mut first, &[("paused", 1), ("lag", 395)]).await;
    first.kill().await.unwrap();

    fixture.copy(&[&SAME_MEMBER[..], &["--key-from", "field:n"]].concat()).await;
    let lanes = fixture.lanes().await;
    let copies = |value| lanes.values().flatten().filter(|payload| *payload == value).count();
    let lost: Vec<_> = texts.iter().filter(|(_, value)| copies(value) == 0).collect();
    assert!(lost.is_empty(), "{} were lost", lost.len());

    // After a clean stop, nothing is repeated either.
    fixture.produce_numbers(0..10, 2);
    assert_eq!(fixture.copy(&SAME_MEMBER).await["stored"], 10);
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn lag_reaches_zero_on_a_transactional_topic() {
    let fixture = Fixture::on_kafka("transactions", &[]).await;
    let producer: BaseProducer = fixture.config().set("transactional.id", "t").create().unwrap();
    producer.init_transactions(WAIT_TIMEOUT).unwrap();
    let transact = |value: &str, commits| {
        producer.begin_transaction().unwrap();
        producer
            .send(Record { topic: &fixture.topic, ..record(0, b"k", value.as_bytes()) })
            .unwrap();
        producer.flush(WAIT_TIMEOUT).unwrap();
        match commits {
            true => producer.commit_transaction(WAIT_TIMEOUT).unwrap(),
            false => producer.abort_transaction(WAIT_TIMEOUT).unwrap(),
        }
    };
    transact("aborted", false);
    fixture.ends_at(2).await;
    assert_eq!(fixture.copy(&[]).await["stored"], 0);

    transact("one", true);
    transact("aborted", false);
    fixture.ends_at(6).await;
    let mut source = fixture.source(&[]);
    wait_until_stored(&mut source, 1).await;
    stop(&mut source).await;
    transact("two", true);
    fixture.ends_at(8).await;
    fixture.copy(&[]).await;
    assert_eq!(fixture.lanes().await["k"], ["one", "two"]);
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn nothing_is_committed_past_an_oversize_record_without_asking() {
    let fixture = Fixture::on_kafka("oversize", &[("max_bytes_per_key", "64KiB")]).await;
    let (over_the_queue, over_the_limit) = (vec![b'x'; 100_000], vec![b'x'; (1 << 20) + 1]);
    let large = OwnedHeaders::new().insert(Header { key: "h", value: Some(&over_the_queue) });
    fixture.produce([
        record(0, b"k", b"first"),
        record(0, b"a", &over_the_queue),
        record(0, b"b", &over_the_limit),
        record(0, b"c", b"").headers(large),
        record(0, b"k", b"last"),
    ]);
    let mut source = fixture.source(&[]);
    report(&mut source, &[("stored", 1), ("paused", 1), ("lag", 4)]).await;
    fixture.admin.update_queue("q", &[("max_bytes_per_key", "default")]).await.unwrap();
    report(&mut source, &[("stored", 2), ("dead", 0), ("paused", 1), ("lag", 3)]).await;
    stop(&mut source).await;

    let mut source = fixture.source(&[]);
    report(&mut source, &[("paused", 1)]).await;
    let (_, log) = stop(&mut source).await;
    assert!(log.contains("at offset 2") && log.contains("--on-oversize skip"), "{log}");
    assert_eq!(fixture.committed(0), Offset::Offset(2));

    // An operator moves the group past one record, and the flag passes the other.
    fixture.commit(3);
    let last = fixture.copy(&["--on-oversize", "skip"]).await;
    assert_eq!((&last["stored"], &last["dead"]), (&1.into(), &1.into()));
    let letter = fixture.admin.dead_letters("q", None).all().await.unwrap().remove(0);
    assert!(letter.key == "c" && letter.reason.contains("only in Kafka"), "{letter:?}");
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn binary_and_repeated_headers_are_kept() {
    let fixture = Fixture::on_kafka("headers", &[]).await;
    let given: [(&str, &[u8]); 4] =
        [("raw", b"\xff\x00"), ("hop", b"a"), ("hop", b"b"), ("hop", b"c")];
    let add = |all: OwnedHeaders, (key, value)| all.insert(Header { key, value: Some(value) });
    fixture
        .produce([record(0, b"k", b"v").headers(given.into_iter().fold(OwnedHeaders::new(), add))]);
    fixture.copy(&[]).await;
    let event = fixture.admin.peek("q", None).all().await.unwrap().remove(0);
    let expected = [("raw-bin", "/wA="), ("hop", "c"), ("hop.1", "b"), ("hop.2", "a")];
    assert_eq!(event.headers, expected.map(|(name, value)| (name.into(), value.into())).into());
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_tombstone_is_an_event_of_its_records_key() {
    let fixture = Fixture::on_kafka("tombstones", &[]).await;
    let value = br#"{"id":7,"op":"set"}"#;
    fixture.produce([record(0, b"7", value), BaseRecord::to("").key(&b"7"[..])]);
    let last = fixture.copy(&["--key-from", "field:id", "--type-from", "field:op"]).await;
    assert_eq!((&last["stored"], &last["dead"]), (&2.into(), &0.into()));
    let events = fixture.admin.peek("q", Some("7")).all().await.unwrap();
    assert!(events[0].headers.is_empty() && events[1].payload.is_empty());
    assert_eq!(events[1].headers["kafka-tombstone"], "true");
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn it_logs_in_with_scram_over_tls() {
    let mut fixture = Fixture::on_kafka("secure", &[]).await;
    fixture.produce_numbers(0..20, 2);
    fixture.brokers = SHARED.secure.address.clone();
    let file = tempfile::NamedTempFile::new().unwrap();
    let settings = format!(
        "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\nssl.ca.location={}\n\
         sasl.username={USER}\nsasl.password={PASSWORD}\n",
        SHARED.path("ca.pem").display()
    );
    fs::write(&file, settings).unwrap();
    let right = ["--settings-file", file.path().to_str().unwrap()];
    let refused = fixture.source(&[&right[..], &["-X", "sasl.password=mistyped"]].concat());
    wait_until_stored(&mut fixture.source(&right), 20).await;
    assert_eq!(fixture.lanes().await, numbers(20, 2));

    let refused = within("a refusal", refused.wait_with_output()).await.unwrap();
    let log = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && log.contains("invalid credentials"), "{log}");
    assert!(!log.contains("mistyped"), "{log}");
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn a_record_that_is_damaged_on_the_brokers_disk_is_neither_stored_nor_passed() {
    let fixture = Fixture::on_kafka("damaged", &[]).await;
    fixture.produce([record(0, b"acme", b"total=100")]);
    fixture.produce([record(0, b"acme", b"next")]);
    let segment = SHARED.path(&format!("data/damaged-0/{:020}.log", 0));
    let at = fs::read(&segment).unwrap().windows(9).position(|it| it == b"total=100").unwrap();
    let file = fs::File::options().write(true).open(segment).unwrap();
    file.write_all_at(b"total=900", at as u64).unwrap();

    let output = within("a failure", fixture.source(&[]).wait_with_output()).await.unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && log.contains("CRC32C"), "{log}");
    assert_eq!(fixture.pending().await, 0);
    assert!(matches!(fixture.committed(0), Offset::Invalid | Offset::Offset(0)));
}

/// A Produce request for one record whose header has this name. No client library would send it.
fn produce_with_header_name(fixture: &Fixture, name: &[u8]) {
    let string = |text: &str| [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat();
    let sized = |bytes: &[u8]| [&(bytes.len() as i32).to_be_bytes(), bytes].concat();
    // In a record, a short length `n` is the byte `2 * n`.
    let short = |bytes: &[u8]| [&[2 * bytes.len() as u8], bytes].concat();
    let record = [&[0; 3], &*short(b"k"), &short(b"v"), &[2], &short(name), &short(b"")].concat();
    // No attributes, offset delta or timestamps; no producer id, epoch or sequence; one record.
    let records = [&[0; 22][..], &[0xff; 14], &[0, 0, 0, 1], &short(&record)].concat();
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    let crc32c = !records.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift));
    let batch = [&[0xff; 4][..], &[2], &crc32c.to_be_bytes(), &records].concat();
    let batch = [&[0; 8], &*sized(&batch)].concat();
    // Version 3, with no client id or transaction; acks=1, a timeout, and one topic.
    let head = [0, 0, 0, 3, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff, 0, 1, 0, 0, 0xff, 0, 0, 0, 0, 1];
    let partition = [0, 0, 0, 1, 0, 0, 0, 0];
    let request = [&head, &*string(&fixture.topic), &partition, &sized(&batch)].concat();
    let mut stream = TcpStream::connect(&fixture.brokers).unwrap();
    stream.write_all(&sized(&request)).unwrap();
    stream.read_exact(&mut [0; 4]).unwrap();
}

#[tokio::test]
#[ignore = "needs Java and tests/kafka/fetch"]
async fn nothing_is_committed_past_a_header_name_that_cannot_be_read() {
    let fixture = Fixture::on_kafka("header-names", &[]).await;
    produce_with_header_name(&fixture, b"fine");
    produce_with_header_name(&fixture, b"\xff");
    fixture.ends_at(2).await;
    let mut source = fixture.source(&[]);
    report(&mut source, &[("stored", 1), ("paused", 1), ("lag", 1)]).await;
    let (_, log) = stop(&mut source).await;
    assert!(log.contains("at offset 1") && log.contains("name is not UTF-8"), "{log}");
    // The source's own count would not do, because a push that it has to repeat counts as replayed.
    let report = fixture.copy(&["--on-oversize", "skip"]).await;
    assert_eq!(fixture.admin.dead_letters("q", None).all().await.unwrap().len(), 1, "{report}");
}
