//! How rows become events, in what order, and what happens to those that cannot.

use std::{collections::BTreeMap, fs};

use super::fixture::{Fixture, Source, insert};
use crate::support::eventually;
use crate::support::postgres::Postgres;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_committed_insert_is_a_push_and_a_notification_wakes_the_source() {
    let fixture = Fixture::new(&[]).await;
    let source = fixture.source(&["--poll-interval", "1h"]).await;
    fixture.sql("BEGIN; INSERT INTO keylane_outbox (key) VALUES ('undone'); ROLLBACK").await;
    fixture
        .sql(r#"INSERT INTO keylane_outbox (key, payload) VALUES ('acme', '{"total": 42}')"#)
        .await;
    source.reports("stored", 1).await;
    fixture
        .sql(
            r#"INSERT INTO keylane_outbox (key, type, headers, delay) VALUES
            ('late', 'paid', '{"text": "é\n", "number": 1.50, "absent": null}', '1 hour')"#,
        )
        .await;
    fixture.until_rows_left(0).await;

    let events = fixture.admin.peek("q", None).all().await.unwrap();
    let of = |key| events.iter().find(|event| event.key == key).unwrap();
    assert_eq!((events.len(), &of("acme").payload[..]), (2, &br#"{"total": 42}"#[..]));
    let headers = [("text", "é\n"), ("number", "1.50")].map(|(name, it)| (name.into(), it.into()));
    assert_eq!((&*of("late").r#type, &of("late").headers), ("paid", &BTreeMap::from(headers)));
    assert_eq!(fixture.admin.queue("q").await.unwrap().ready_keys, 1, "the delay was lost");
    source.stop().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_low_id_that_commits_after_higher_ones_were_copied_is_copied() {
    commit_late("", "COMMIT").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_low_id_of_a_prepared_transaction_is_copied() {
    commit_late("PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'").await;
}

async fn commit_late(prepare: &str, commit: &str) {
    let postgres = Postgres::start(&["fsync=off", "max_prepared_transactions=1"]).await;
    let fixture = Fixture::on(postgres, &[]).await;
    let source = fixture.source(&["--poll-interval", "10ms"]).await;
    // High ids make the source skip the start of the table.
    fixture.sql("ALTER TABLE keylane_outbox ALTER id RESTART 1000000").await;
    let slow = fixture.postgres.connect().await;
    slow.batch_execute(&format!("BEGIN; {} {prepare}", insert(0..1, 1))).await.unwrap();
    // The source counts blocked rows when it moves its cursor, so this lets it move three times.
    for blocked in 1..=3 {
        fixture
            .sql("INSERT INTO keylane_outbox (key, headers) VALUES ('other', NULL), ('', '[]')")
            .await;
        assert_eq!(source.reports("blocked", blocked).await["stored"], blocked);
    }
    // The late row must also stay ahead of its key's next row.
    slow.batch_execute(commit).await.unwrap();
    fixture.insert(1..2, 1).await;
    source.reports("stored", 5).await;
    // This id was never drawn from the sequence.
    fixture.sql("INSERT INTO keylane_outbox OVERRIDING SYSTEM VALUE VALUES (7, '0', '2')").await;
    fixture.until_rows_left(3).await;
    assert_eq!(fixture.lanes().await["0"], ["0", "1", "2"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_invalid_row_is_kept_and_reported_and_blocks_only_its_key_until_it_is_fixed() {
    let fixture = Fixture::new(&[("shards", "3")]).await;
    let source = fixture.source(&["--poll-interval", "1h"]).await;
    fixture
        .sql(
            r#"ALTER TABLE keylane_outbox ALTER key DROP NOT NULL, ALTER id RESTART 1000000;
            INSERT INTO keylane_outbox (key, payload, type, headers, delay) VALUES
                ('0', repeat('x', 1048577), NULL, NULL, NULL),
                ('1', '1', repeat('x', 257), NULL, NULL),
                ('2', '2', NULL, '["secret"]', NULL),
                ('3', '3', NULL, '{"secret": {}}', NULL),
                ('4', '4', NULL, jsonb_build_object('a', repeat('x', 20000)), NULL),
                ('5', '5', NULL, NULL, '11 years'),
                (NULL, 'secret', NULL, NULL, NULL),
                (repeat('k', 1025), 'secret', NULL, NULL, NULL)"#,
        )
        .await;
    fixture.insert(6..1000, 10).await;
    source.reports("stored", 400).await;
    let rows = source.reports("blocked", 8).await["blocked_rows"].clone();
    assert_eq!(rows[0]["id"], 1_000_000);
    let causes = ["payload", "type", "JSON", "an object", "20001 bytes", "delay", "null", "key"];
    for (index, cause) in causes.into_iter().enumerate() {
        assert!(rows[index]["reason"].as_str().unwrap().contains(cause), "{cause}: {rows}");
    }
    assert!(source.output().contains("row 1000000 cannot") && !source.output().contains("secret"));
    assert!(fixture.lanes().await.into_keys().eq(["6", "7", "8", "9"]));

    fixture
        .sql(
            "DELETE FROM keylane_outbox WHERE payload = 'secret';
            UPDATE keylane_outbox SET payload = key, type = NULL, headers = NULL, delay = NULL
            WHERE id < 1000006",
        )
        .await;
    fixture.assert_copied(1000, 10).await;
    source.reports("blocked", 0).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn banned_and_full_keys_wait_in_the_table_while_the_others_flow() {
    let fixture = Fixture::new(&[("shards", "2"), ("max_pending_per_key", "15")]).await;
    for key in 0..100 {
        fixture.admin.ban_key("q", &key.to_string(), None).await.unwrap();
    }
    let source = fixture.source(&[]).await;
    fixture.sql("ALTER TABLE keylane_outbox ALTER id RESTART 1000000").await;
    fixture.insert(0..4000, 200).await;
    source.reports("stored", 1500).await;
    let report = source.reports("blocked", 200).await;
    assert!(report["blocked_rows"][0]["reason"].as_str().unwrap().contains("banned"), "{report}");

    fixture.admin.update_queue("q", &[("max_pending_per_key", "default")]).await.unwrap();
    for key in 0..100 {
        fixture.admin.unban_key("q", &key.to_string()).await.unwrap();
    }
    fixture.assert_copied(4000, 200).await;
    source.reports("blocked", 0).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_full_queue_leaves_the_rest_in_the_table() {
    let fixture = Fixture::new(&[("max_pending", "30")]).await;
    let source = fixture.source(&[]).await;
    fixture.insert(0..500, 7).await;
    fixture.until_rows_left(470).await;
    source.reports("lag", 469).await;
    eventually("a warning", async || source.output().find("is full")).await;
    fixture.admin.update_queue("q", &[("max_pending", "default")]).await.unwrap();
    fixture.assert_copied(500, 7).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn large_rows_are_read_a_few_at_a_time() {
    let fixture = Fixture::new(&[("max_pending", "3010")]).await;
    let source = fixture.source(&[]).await;
    // Small rows first, so that the source asks for many at once.
    fixture.insert(0..3000, 7).await;
    source.reports("stored", 3000).await;
    let before = peak_mib(&source);
    fixture
        .sql("CREATE TEMP TABLE large AS SELECT repeat('x', 1048576) AS payload;
            INSERT INTO keylane_outbox (key, payload) VALUES ('huge', repeat('x', 100000000));
            INSERT INTO keylane_outbox (key, payload) SELECT n, payload FROM large, generate_series(1, 300) AS n")
        .await;
    source.reports("stored", 3010).await;
    let growth = peak_mib(&source) - before;
    assert!(growth < 90, "400 MiB of rows took {growth} MiB");
}

fn peak_mib(source: &Source) -> u64 {
    let status =
        fs::read_to_string(format!("/proc/{}/status", source.child.id().unwrap())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}
