//! Passwords, TLS and poolers.

use std::process::Stdio;

use tokio::{net::TcpStream, process::Command};

use super::fixture::{Fixture, Source, assert_fails};
use crate::{
    encryption::Authority,
    support::{Port, calls::http_get, eventually, within},
};

async fn assert_connects(command: &mut Command) {
    let source = Source::spawn(command.arg("--create-table"));
    source.reports("state", "copying").await;
    source.stop().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn it_waits_for_a_server_that_is_down_when_it_starts_and_its_metrics_show_that() {
    let (mut fixture, port) = (Fixture::new(&[]).await, Port::reserve());
    let shows = async |line| http_get(&port.address, "/metrics", &[]).await.body.contains(line);
    fixture.postgres.stop();
    let (source, stopped) = (fixture.spawn(&["--http", &port.address]), fixture.spawn(&[]));
    let url = fixture.postgres.url();
    let mut mistyped = Source::spawn(&mut fixture.command(&url, &["--table", "mistyped"]));
    for waiting in [&source, &stopped, &mistyped] {
        waiting.logs("trying again").await;
    }
    stopped.stop().await;
    assert!(shows("keylane_source_connected{queue=\"q\"} 0\n").await);
    assert!(!shows("keylane_source_lag").await);
    assert_fails(&mut fixture.command(&url, &["--http", &port.address]), 2, "--http").await;

    fixture.postgres.restart().await;
    fixture.database = fixture.postgres.connect().await;
    assert_eq!(within("a failure", mistyped.child.wait()).await.unwrap().code(), Some(4));
    source.reports("state", "copying").await;
    fixture.insert(0..10, 2).await;
    fixture.assert_copied(10, 2).await;
    source.reports("stored", 10).await;
    assert!(shows("keylane_source_stored_total{queue=\"q\"} 10\n").await);
    assert!(shows("keylane_source_connected{queue=\"q\"} 1\n").await);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_password_comes_from_the_url_a_variable_or_a_file_and_is_never_shown() {
    let mut fixture = Fixture::new(&[]).await;
    fixture
        .sql("SET password_encryption = 'scram-sha-256'; ALTER USER app PASSWORD 'p@ss:word'")
        .await;
    fixture
        .postgres
        .write("data/pg_hba.conf", "host all admin all trust\nhost all app all scram-sha-256");
    fixture.postgres.restart().await;
    let (postgres, url) = (&fixture.postgres, fixture.postgres.url());
    let command = || fixture.command(&url, &[]);

    assert_fails(&mut command(), 7, "PGPASSWORD").await;
    let mut wrong = fixture.command(&url.replace("app@", "app:hunter2@"), &[]);
    let output = assert_fails(&mut wrong, 7, "password authentication failed").await;
    assert!(!format!("{output:?}").contains("hunter2"));
    let down = Port::reserve();
    let both = format!("postgres://app:wrong@127.0.0.1:{},{}/app", postgres.port(), down.address);
    assert_fails(&mut fixture.command(&both, &[]), 7, "password authentication failed").await;

    assert_connects(&mut fixture.command(&url.replace("app@", "app:p%40ss%3Aword@"), &[])).await;
    assert_connects(
        command().args(["--password-file", &postgres.write("password", "\u{feff}p@ss:word\r\n")]),
    )
    .await;
    postgres.write(".pgpass", "*:*:*:other:wrong\n127.0.0.1:*:app:app:p@ss\\:word\n");
    assert_connects(command().env("HOME", postgres.directory.path())).await;
    let variables = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", postgres.port()),
        ("PGUSER", "app"),
        ("PGPASSWORD", "p@ss:word"),
    ];
    assert_connects(fixture.command("postgres://", &[]).envs(variables)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn each_sslmode_checks_what_libpq_checks() {
    let mut fixture = Fixture::new(&[]).await;
    let base = fixture.postgres.url();
    assert_fails(
        &mut fixture.command(&format!("{base}?sslmode=require"), &[]),
        3,
        "does not support TLS",
    )
    .await;

    let (authority, postgres) = (Authority::new("ours"), &fixture.postgres);
    let (certificate, key) = authority.issue();
    postgres.write("data/server.crt", &certificate);
    postgres.write("data/server.key", &key);
    postgres.write("data/postgresql.auto.conf", "ssl = on");
    postgres.write("data/pg_hba.conf", "host all admin all trust\nhostssl all app all trust");
    let ours = postgres.write("ours.pem", &authority.0.pem());
    let theirs = postgres.write("theirs.pem", &Authority::new("theirs").0.pem());
    fixture.postgres.restart().await;
    let command = |query: &str| fixture.command(&format!("{base}?{query}"), &[]);
    let misnamed = format!("host=other.invalid&hostaddr=127.0.0.1&sslrootcert={ours}");

    for query in [
        String::new(),
        "sslmode=require".into(),
        format!("sslmode=verify-ca&{misnamed}"),
        format!("sslmode=verify-full&sslrootcert={ours}"),
    ] {
        assert_connects(&mut command(&query)).await;
    }
    for query in [
        "sslmode=verify-full".into(),
        format!("sslrootcert={theirs}"),
        format!("sslmode=require&sslrootcert={theirs}"),
        format!("sslmode=verify-ca&sslrootcert={theirs}"),
        format!("sslmode=verify-full&{misnamed}"),
    ] {
        assert_fails(&mut command(&query), 3, "invalid peer certificate").await;
    }
    assert_fails(&mut command("sslmode=disable"), 7, "no encryption").await;
    assert_fails(&mut command("sslmode=verify-ca"), 2, "needs an sslrootcert").await;

    fixture
        .postgres
        .write("data/pg_hba.conf", "host all admin all trust\nhostnossl all app all trust");
    fixture.postgres.restart().await;
    assert_connects(&mut fixture.command(&base, &[])).await;
    let mut required = fixture.command(&format!("{base}?sslmode=require"), &[]);
    assert_fails(&mut required, 7, "pg_hba.conf").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn pgbouncer_works_in_session_mode_and_is_refused_in_transaction_mode() {
    let (fixture, port) = (Fixture::new(&[]).await, Port::reserve());
    let target = format!("host=127.0.0.1 port={} dbname=app user=app", fixture.postgres.port());
    let settings = format!(
        "[databases]\nown = {target} pool_mode=session\nshared = {target} pool_mode=transaction\n\
        [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
        auth_type = trust\nauth_file = users\n",
        port.address.rsplit(':').next().unwrap()
    );
    fixture.postgres.write("users", "\"app\" \"\"\n");
    let mut pooler = Command::from(fixture.postgres.unprivileged("/usr/sbin/pgbouncer".into()));
    pooler.arg(fixture.postgres.write("pgbouncer.ini", &settings)).stderr(Stdio::null());
    let _pooler = pooler.kill_on_drop(true).spawn().unwrap();
    eventually("PgBouncer", async || TcpStream::connect(&port.address).await.ok()).await;
    let command = |pool| {
        fixture.command(&format!("postgres://app@{}/{pool}", port.address), &["--create-table"])
    };

    assert_fails(&mut command("shared"), 2, "session mode").await;
    assert_fails(&mut command("mistyped"), 4, "no such database").await;
    let source = Source::spawn(&mut command("own"));
    source.reports("state", "copying").await;
    fixture.insert(0..100, 3).await;
    fixture.assert_copied(100, 3).await;
}
