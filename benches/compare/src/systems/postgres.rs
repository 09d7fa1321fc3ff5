//! PostgreSQL, in two ways. Both wake their consumers with `NOTIFY`.
//!
//! In bulk, a consumer holds an advisory lock on a partition, reads it in order and deletes ranges. That
//! is right only with one producer, whose ids commit in order. With locks, any consumer takes any key by
//! locking its first row with `SKIP LOCKED`, and deletes what it has handled in the same transaction.
//!
//! With many producers, ids commit out of order, so a consumer takes all the rows that its partition has.
//! It polls, because commits that notify take a global lock and so cannot share a sync.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use rustix::process::{Signal, geteuid};
use tokio::sync::{Notify, mpsc};
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, NoTls, Statement};

use super::{Pusher, Queue, System};
use crate::event::Event;
use crate::load::BatchStream;
use crate::process::{self, Process};
use crate::recorder::{Handler, Recorder};

/// Commits stay synchronous. The planner is kept to indexes, since it sees the tables while they are empty.
const SETTINGS: &str = "
    listen_addresses = '127.0.0.1'
    unix_socket_directories = ''
    max_connections = 1200
    shared_buffers = 2GB
    wal_buffers = 64MB
    max_wal_size = 16GB
    checkpoint_timeout = 30min
    wal_level = minimal
    max_wal_senders = 0
    jit = off
    enable_seqscan = off
    enable_bitmapscan = off";
/// For many producers: a commit waits this many microseconds for others to share its sync.
const GROUP_COMMIT: &str = "SET commit_delay = 1000";
const NOBODY: u32 = 65534;
/// `COPY` takes more round trips than `INSERT`, and pays from about this many rows.
const COPY_ROWS: usize = 50;
/// Consumers poll, because PostgreSQL sends no notification when a lock is released.
const POLL: Duration = Duration::from_millis(10);

pub fn start(dir: &Path, port: u16) -> Result<Process> {
    // It refuses to run as root.
    let user = geteuid().is_root().then_some(NOBODY);
    std::os::unix::fs::chown(dir, user, user)?;
    let command = |program| {
        let mut command = Command::new(program);
        user.map(|user| command.uid(user).gid(user));
        command.current_dir(dir).args(["-D", "data"]);
        command
    };
    process::output(command("initdb").args(["-U", "compare", "--no-sync", "--locale=C"]))?;
    std::fs::write(dir.join("data/postgresql.auto.conf"), format!("port = {port}{SETTINGS}\n"))?;
    let mut process = Process::start(&mut command("postgres"), dir)?;
    process.stop_signal = Some(Signal::QUIT);
    Ok(process)
}

pub struct Postgres {
    pub port: u16,
    pub locks: bool,
}

impl Postgres {
    /// Connects, and also returns the handle that the connection's notifications wake.
    async fn connect(&self) -> Result<(Client, Arc<Notify>)> {
        let address = format!("host=127.0.0.1 port={} user=compare dbname=postgres", self.port);
        let (client, mut connection) = tokio_postgres::connect(&address, NoTls).await?;
        let news = Arc::new(Notify::new());
        let heard = news.clone();
        tokio::spawn(async move {
            let mut messages = stream::poll_fn(|context| connection.poll_message(context));
            while let Some(Ok(_)) = messages.next().await {
                heard.notify_one();
            }
        });
        Ok((client, news))
    }

    async fn read_partition(&self, queue: &Queue, number: i32, recorder: &Recorder) -> Result<()> {
        let (Queue { name, batch, .. }, (client, news)) = (queue, self.connect().await?);
        let lock = format!("LISTEN {name}; SELECT pg_advisory_lock(hashtext('{name}'), {number})");
        client.batch_execute(&lock).await?;
        let rest = format!("FROM {name} WHERE part = {number} AND id > $1");
        let read = format!("SELECT id, payload {rest} ORDER BY id LIMIT {batch}");
        let read = client.prepare(&read).await?;
        // Acks have a connection of their own, so that reading never waits for their syncs.
        let (acks, _) = self.connect().await?;
        let delete = acks.prepare(&format!("DELETE {rest} AND id <= $2")).await?;
        let (handled, mut unacked) = mpsc::unbounded_channel();

        let reading = async {
            let mut last = 0i64;
            loop {
                let rows = client.query(&read, &[&last]).await?;
                for row in &rows {
                    recorder.handle(row.get(1)).await;
                }
                if let Some(row) = rows.last() {
                    last = row.get(0);
                    handled.send(last)?;
                }
                if rows.len() < *batch {
                    news.notified().await;
                }
            }
        };
        let acking = async {
            let (mut acked, mut ends) = (0i64, Vec::new());
            while unacked.recv_many(&mut ends, usize::MAX).await > 0 {
                let through = ends.drain(..).max().unwrap_or(acked);
                recorder.acked(acks.execute(&delete, &[&acked, &through]).await? as usize);
                acked = through;
            }
            Ok(())
        };
        tokio::select! { ended = reading => ended, ended = acking => ended }
    }

    async fn take_partition(&self, queue: &Queue, number: i32, recorder: &Recorder) -> Result<()> {
        let (name, (client, _)) = (&queue.name, self.connect().await?);
        client.batch_execute(GROUP_COMMIT).await?;
        let take = format!(
            "WITH taken AS (DELETE FROM {name} WHERE part = {number} RETURNING id, payload)
             SELECT payload FROM taken ORDER BY id"
        );
        let take = client.prepare(&take).await?;
        loop {
            client.batch_execute("BEGIN").await?;
            let rows = client.query(&take, &[]).await?;
            for row in &rows {
                recorder.handle(row.get(0)).await;
            }
            client.batch_execute("COMMIT").await?;
            recorder.acked(rows.len());
            queue.linger_after(rows.len()).await;
        }
    }

    async fn lock_keys(&self, queue: &Queue, recorder: &Recorder) -> Result<()> {
        let (Queue { name, batch, .. }, (mut client, news)) = (queue, self.connect().await?);
        client.batch_execute(&format!("LISTEN {name}")).await?;
        // Slow handlers take one key and 100 ms of its work at a time.
        let (keys, events) =
            if queue.handler == Handler::Slow { (1, 10) } else { (*batch, *batch) };
        // Looking only at the oldest rows keeps a claim cheap however long the backlog is.
        let claim = format!(
            "SELECT key FROM {name} WHERE id = ANY(ARRAY(
                 SELECT min(id) FROM (SELECT id, key FROM {name} ORDER BY id LIMIT {}) AS oldest
                 GROUP BY key))
             ORDER BY id LIMIT {keys} FOR UPDATE SKIP LOCKED",
            batch * queue.consumers
        );
        let take = format!(
            "WITH taken AS (
                 DELETE FROM {name} WHERE ctid = ANY(ARRAY(
                     SELECT run.ctid FROM unnest($1::text[]) AS claimed, LATERAL (
                         SELECT ctid FROM {name} WHERE key = claimed ORDER BY id LIMIT $2) AS run))
                 RETURNING id, payload)
             SELECT payload FROM taken ORDER BY id"
        );
        let (claim, take) = (client.prepare(&claim).await?, client.prepare(&take).await?);
        loop {
            let transaction = client.transaction().await?;
            let claimed = transaction.query(&claim, &[]).await?;
            if claimed.is_empty() {
                transaction.commit().await?;
                let _ = tokio::time::timeout(POLL, news.notified()).await;
                continue;
            }
            let claimed: Vec<&str> = claimed.iter().map(|row| row.get(0)).collect();
            let run = (events / claimed.len()).max(10) as i64;
            let rows = transaction.query(&take, &[&claimed, &run]).await?;
            for row in &rows {
                recorder.handle(row.get(0)).await;
            }
            transaction.commit().await?;
            recorder.acked(rows.len());
        }
    }
}

struct Inserter {
    client: Client,
    insert: Statement,
    partitions: usize,
}

#[async_trait]
impl Pusher for Inserter {
    async fn push(&mut self, event: Event) -> Result<()> {
        let (part, key) = (event.partition(self.partitions) as i32, event.key.to_string());
        self.client.execute(&self.insert, &[&part, &key, &&event.payload[..]]).await?;
        Ok(())
    }
}

#[async_trait]
impl System for Postgres {
    async fn create(&self, Queue { name, is_crowded, .. }: &Queue) -> Result<()> {
        let indexes: &[_] = if self.locks { &["id", "key, id"] } else { &["part, id"] };
        let indexes = indexes.iter().map(|columns| format!("CREATE INDEX ON {name} ({columns});"));
        let trigger = format!("CREATE TRIGGER wake AFTER INSERT ON {name} EXECUTE FUNCTION wake()");
        let trigger = if *is_crowded { "" } else { &trigger };
        let schema = format!(
            "CREATE TABLE {name} (
                 id bigint GENERATED ALWAYS AS IDENTITY (CACHE 1000), part int, key text, payload bytea);
             ALTER TABLE {name} ALTER payload SET STORAGE EXTERNAL;
             {}
             CREATE OR REPLACE FUNCTION wake() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN PERFORM pg_notify(TG_TABLE_NAME, NULL); RETURN NULL; END';
             {trigger}",
            indexes.collect::<String>()
        );
        Ok(self.connect().await?.0.batch_execute(&schema).await?)
    }

    async fn produce(&self, queue: &Queue, mut stream: BatchStream) -> Result<()> {
        let (table, (client, _)) =
            (format!("{} (part, key, payload)", queue.name), self.connect().await?);
        let copy = client.prepare(&format!("COPY {table} FROM STDIN BINARY")).await?;
        let insert =
            format!("INSERT INTO {table} SELECT * FROM unnest($1::int[], $2::text[], $3::bytea[])");
        let insert = client.prepare(&insert).await?;
        while let Some(batch) = stream.next().await {
            let parts: Vec<_> =
                batch.iter().map(|it| it.partition(queue.consumers) as i32).collect();
            let keys: Vec<_> = batch.iter().map(|it| it.key.to_string()).collect();
            let payloads: Vec<_> = batch.iter().map(|it| &it.payload[..]).collect();
            if batch.len() < COPY_ROWS {
                client.execute(&insert, &[&parts, &keys, &payloads]).await?;
                continue;
            }
            let types = [Type::INT4, Type::TEXT, Type::BYTEA];
            let mut writer = pin!(BinaryCopyInWriter::new(client.copy_in(&copy).await?, &types));
            for ((part, key), payload) in parts.iter().zip(&keys).zip(&payloads) {
                writer.as_mut().write(&[part, key, payload]).await?;
            }
            writer.finish().await?;
        }
        Ok(())
    }

    async fn pusher(&self, queue: &Queue) -> Result<Box<dyn Pusher>> {
        let (client, _) = self.connect().await?;
        client.batch_execute(GROUP_COMMIT).await?;
        let insert = format!("INSERT INTO {} (part, key, payload) VALUES ($1, $2, $3)", queue.name);
        let insert = client.prepare(&insert).await?;
        Ok(Box::new(Inserter { client, insert, partitions: queue.consumers }))
    }

    async fn consume(&self, queue: &Queue, number: usize, recorder: Arc<Recorder>) -> Result<()> {
        match self.locks {
            true => self.lock_keys(queue, &recorder).await,
            false if queue.is_crowded => self.take_partition(queue, number as i32, &recorder).await,
            false => self.read_partition(queue, number as i32, &recorder).await,
        }
    }

    async fn delete(&self, queue: &Queue) -> Result<()> {
        Ok(self.connect().await?.0.batch_execute(&format!("DROP TABLE {}", queue.name)).await?)
    }
}
