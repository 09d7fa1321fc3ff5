//! The PostgreSQL source's rate and latency. It needs PostgreSQL, which runs with its default settings.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use tokio::{process::Child, time::sleep};

use crate::{
    site::{Crew, Site, Waits, ms},
    support::{eventually, keylane, postgres::Postgres},
};

const BACKLOG: u64 = 1_000_000;

pub async fn postgres_outbox() {
    let (site, postgres) = (Site::start().await, Postgres::start(&[]).await);
    let database = postgres.connect().await;
    let sql = async |statements: &str| database.batch_execute(statements).await.unwrap();
    let insert = |rows: u64| {
        format!(
            "INSERT INTO keylane_outbox (key, payload)
            SELECT n % 10000, convert_to(repeat('x', 128), 'UTF8') FROM generate_series(1, {rows}) AS n"
        )
    };
    let source = |queue: &str| -> Child {
        let mut command = keylane();
        command.args([
            "source",
            "postgres",
            queue,
            "--create-table",
            "--database",
            &postgres.url(),
        ]);
        command.args(["--server", site.server.address()]).stdout(Stdio::null()).spawn().unwrap()
    };
    sql("CREATE TABLE keylane_outbox (id bigserial PRIMARY KEY, key text, payload bytea)").await;

    for shards in ["1", "4"] {
        let queue = format!("backlog-{shards}");
        site.create(&queue, &[("shards", shards)]).await;
        sql(&insert(BACKLOG)).await;
        let (start, mut source) = (Instant::now(), source(&queue));
        site.until(&queue, |it| it.pending == BACKLOG).await;
        let rate = BACKLOG as f64 / start.elapsed().as_secs_f64();
        println!("  a backlog of rows of 128 bytes, shards={shards}: {rate:.0} rows/s");
        let any =
            async || database.query_opt("SELECT FROM keylane_outbox LIMIT 1", &[]).await.unwrap();
        eventually("the last delete", async || any().await.is_none().then_some(())).await;
        source.kill().await.unwrap();
    }

    // From here on, a snapshot keeps vacuum from removing the deleted rows, as a long backup would.
    let backup = postgres.connect().await;
    backup.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    site.create("q", &[]).await;
    let (_source, start) = (source("q"), Instant::now());
    for _ in 0..BACKLOG / 1000 {
        sql(&insert(1000)).await;
    }
    site.until("q", |it| it.pending == BACKLOG).await;
    let rate = BACKLOG as f64 / start.elapsed().as_secs_f64();
    println!("  while they are inserted, and vacuum is held back: {rate:.0} rows/s");
    site.drain("q").await;

    let (mut crew, waits) = (Crew::default(), Waits::new());
    site.hire(&mut crew, "q", 16, Duration::ZERO, waits.recorder());
    let lone = "INSERT INTO keylane_outbox (key, payload) VALUES ('lone', $1)";
    let lone = database.prepare(lone).await.unwrap();
    let measure = async |when: &str| {
        for _ in 0..300 {
            database.execute(&lone, &[&&waits.stamped("").payload[..]]).await.unwrap();
            sleep(ms(30)).await;
        }
        println!("  a lone row, from before its INSERT to its handler, {when}: {}", waits.report());
    };
    measure("behind those deleted rows").await;
    backup.batch_execute("COMMIT").await.unwrap();
    sql("VACUUM keylane_outbox").await;
    measure("after a vacuum").await;
    crew.stop().await;
}
