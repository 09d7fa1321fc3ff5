//! Tables that users define, and tables that are emptied, replaced or restored.

use std::process::Command;

use super::fixture::{Fixture, Source, assert_fails, insert};
use crate::support::postgres::program;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_payload_may_be_text_json_jsonb_or_bytea_and_names_are_quoted() {
    let fixture = Fixture::new(&[]).await;
    fixture.sql(r#"CREATE SCHEMA "My Schema""#).await;
    let cases: [(_, _, &[u8]); 4] = [
        ("text", "é", "é".as_bytes()),
        ("json", r#"{"a":1}"#, br#"{"a":1}"#),
        ("jsonb", r#"{"a":1}"#, br#"{"a": 1}"#),
        ("bytea", r"\x00ff", b"\x00\xff"),
    ];
    for (kind, value, expected) in cases {
        let table = format!(r#""My Schema"."{kind}""; DROP 'x' $$""#);
        fixture
            .sql(&format!(
                "CREATE TABLE {table} (id serial PRIMARY KEY, key varchar, payload {kind})"
            ))
            .await;
        let name = format!(r#"My Schema.{kind}"; DROP 'x' $$"#);
        let source = fixture.source(&["--table", &name, "--poll-interval", "1h"]).await;
        fixture
            .sql(&format!("INSERT INTO {table} (key, payload) VALUES ('{kind}', '{value}')"))
            .await;
        source.reports("stored", 1).await;
        assert_eq!(fixture.admin.peek("q", Some(kind)).all().await.unwrap()[0].payload, expected);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_unfit_table_is_refused_with_the_remedy() {
    let fixture = Fixture::new(&[]).await;
    let cases = [
        ("(id bigint, key text, payload text)", "PRIMARY KEY"),
        ("(key text, payload text)", "PRIMARY KEY"),
        ("(id bigserial PRIMARY KEY, key text)", "`payload`"),
        ("(id bigserial PRIMARY KEY, key text, payload text, delay int)", "interval"),
        (
            "(id bigint GENERATED ALWAYS AS IDENTITY (CACHE 9) PRIMARY KEY, key text, payload text)",
            "CACHE 1",
        ),
    ];
    let command = || fixture.command(&fixture.postgres.url(), &[]);
    assert_fails(&mut command(), 4, "--create-table").await;
    for (columns, remedy) in cases {
        fixture
            .sql(&format!(
                "DROP TABLE IF EXISTS keylane_outbox; CREATE TABLE keylane_outbox {columns}"
            ))
            .await;
        assert_fails(&mut command(), 2, remedy).await;
    }
    fixture.sql("ALTER TABLE keylane_outbox ALTER id SET CACHE 1; REVOKE DELETE ON keylane_outbox FROM app").await;
    assert_fails(&mut command(), 7, "SELECT and DELETE").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn new_rows_under_the_ids_of_an_interrupted_batch_are_pushed() {
    let fixture = Fixture::new(&[]).await;
    fixture.source(&[]).await.stop().await;
    fixture.insert(0..20, 4).await;
    fixture.kill_between_push_and_delete().await;
    fixture.sql(&format!("TRUNCATE keylane_outbox RESTART IDENTITY; {}", insert(20..40, 4))).await;
    let _source = fixture.source(&[]).await;
    fixture.assert_copied(40, 4).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_running_source_follows_a_table_that_is_truncated_dropped_or_altered() {
    let fixture = Fixture::new(&[]).await;
    let _source = fixture.source(&[]).await;
    let create = "CREATE TABLE keylane_outbox (id bigserial PRIMARY KEY, key text, payload text);";
    let changes = [
        "ALTER TABLE keylane_outbox ALTER id RESTART 1000000;".into(),
        "TRUNCATE keylane_outbox RESTART IDENTITY;".into(),
        format!("DROP TABLE keylane_outbox; {create}"),
        format!("DROP TABLE keylane_outbox, keylane_outbox_progress; {create}"),
        "ALTER TABLE keylane_outbox ADD type text DEFAULT 'new';".into(),
    ];
    for (first, change) in (0..).step_by(20).zip(changes) {
        fixture.sql(&(change + &insert(first..first + 20, 4))).await;
        fixture.assert_copied(first + 20, 4).await;
    }
    let events = fixture.admin.peek("q", None).all().await.unwrap();
    assert_eq!(events.iter().filter(|event| event.r#type == "new").count(), 20);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_restored_backup_loses_no_row_although_the_queue_has_moved_on() {
    let mut fixture = Fixture::new(&[]).await;
    fixture.source(&[]).await.stop().await;
    // The backups record a batch that the queue has refused.
    fixture.admin.ban_key("q", "0", None).await.unwrap();
    fixture.insert(0..10, 1).await;
    let source = fixture.source(&[]).await;
    source.reports("blocked", 1).await;
    source.stop().await;
    let dump =
        Command::new(program("pg_dump")).args(["--inserts", &fixture.postgres.url()]).output();
    let dump = String::from_utf8(dump.unwrap().stdout).unwrap();
    let dump: Vec<_> = dump.lines().filter(|line| !line.starts_with('\\')).collect();
    let admin = fixture.postgres.connect_to("admin", "postgres").await;
    fixture.database = fixture.postgres.connect_to("admin", "postgres").await;
    admin.batch_execute("CREATE DATABASE physical TEMPLATE app OWNER app").await.unwrap();
    admin.batch_execute("CREATE DATABASE logical OWNER app").await.unwrap();
    let logical = fixture.postgres.connect_to("app", "logical").await;
    logical.batch_execute(&dump.join("\n")).await.unwrap();

    fixture.database = fixture.postgres.connect().await;
    fixture.sql("UPDATE keylane_outbox SET key = 'other'").await;
    let source = fixture.source(&[]).await;
    source.reports("stored", 10).await;
    source.stop().await;
    fixture.admin.unban_key("q", "0").await.unwrap();

    for restored in ["physical", "logical"] {
        fixture.admin.purge_queue("q").await.unwrap();
        fixture.database = fixture.postgres.connect_to("app", restored).await;
        fixture.insert(10..20, 1).await;
        let url = format!("{}?dbname={restored}", fixture.postgres.url());
        let source = Source::spawn(&mut fixture.command(&url, &[]));
        fixture.assert_copied(20, 1).await;
        source.stop().await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_queue_that_lacks_the_interrupted_batch_gets_all_of_it() {
    let fixture = Fixture::new(&[]).await;
    fixture.source(&[]).await.stop().await;
    fixture.insert(0..20, 4).await;
    fixture.kill_between_push_and_delete().await;
    fixture.admin.delete_queue("q").await.unwrap();
    let _source = fixture.source(&[]).await;
    fixture.assert_copied(20, 4).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn two_copies_of_a_database_can_feed_one_queue() {
    let mut fixture = Fixture::new(&[]).await;
    fixture.source(&[]).await.stop().await;
    fixture.database = fixture.postgres.connect_to("admin", "postgres").await;
    fixture.sql("CREATE DATABASE twin TEMPLATE app OWNER app").await;
    let _first = fixture.source(&[]).await;
    let url = format!("{}?dbname=twin", fixture.postgres.url());
    let _second = Source::spawn(&mut fixture.command(&url, &[]));
    for (first, name) in (0..).step_by(20).zip(["app", "twin", "app", "twin"]) {
        fixture.database = fixture.postgres.connect_to("app", name).await;
        fixture.insert(first..first + 20, 4).await;
        fixture.assert_copied(first + 20, 4).await;
    }
}
