//! A PostgreSQL server, a Keylane server with the queue `q`, and sources between them.

use std::{
    collections::BTreeMap,
    fs,
    ops::Range,
    process::{Output, Stdio},
};

use keylane::{Admin, Client};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use crate::support::{LastSeen, Process, eventually, keylane, postgres::Postgres, within};

/// The payloads of each key, in order.
pub type Lanes = BTreeMap<String, Vec<String>>;

pub struct Fixture {
    pub postgres: Postgres,
    pub database: tokio_postgres::Client,
    pub server: Process,
    /// The Keylane that new sources push to.
    pub address: String,
    pub admin: Admin,
}

pub struct Source {
    pub child: Child,
    /// Its reports and its log.
    output: NamedTempFile,
}

impl Fixture {
    pub async fn new(settings: &[(&str, &str)]) -> Self {
        Self::on(Postgres::start(&["fsync=off"]).await, settings).await
    }

    pub async fn on(postgres: Postgres, settings: &[(&str, &str)]) -> Self {
        let (database, server) = (postgres.connect().await, Process::start().await);
        let address = server.address().to_owned();
        let admin = Client::connect(&address).await.unwrap().admin();
        admin.create_queue("q", settings).await.unwrap();
        Self { postgres, database, server, address, admin }
    }

    pub fn command(&self, url: &str, arguments: &[&str]) -> Command {
        let mut command = keylane();
        command.env_clear().args(["source", "postgres", "q", "--server", &self.address]);
        command.args(["--database", url, "--json", "--report-every", "100ms"]).args(arguments);
        command
    }

    /// Starts a source that creates the table if it is missing.
    pub fn spawn(&self, arguments: &[&str]) -> Source {
        Source::spawn(self.command(&self.postgres.url(), arguments).arg("--create-table"))
    }

    /// The same, and waits until it holds the lock.
    pub async fn source(&self, arguments: &[&str]) -> Source {
        let source = self.spawn(arguments);
        source.reports("state", "copying").await;
        source
    }

    pub async fn sql(&self, statements: &str) {
        self.database.batch_execute(statements).await.unwrap();
    }

    /// Row `n` has the key `n % keys` and the payload `n`.
    pub async fn insert(&self, numbers: Range<i32>, keys: i32) {
        self.sql(&insert(numbers, keys)).await;
    }

    pub async fn until(&self, condition: &str) {
        let sql = format!("SELECT {condition}");
        let holds =
            async || self.database.query_one(&sql, &[]).await.ok()?.get::<_, bool>(0).then_some(());
        eventually(condition, holds).await;
    }

    pub async fn until_rows_left(&self, count: u32) {
        self.until(&format!("count(*) = {count} FROM keylane_outbox")).await;
    }

    pub async fn until_pending(&self, count: u64) {
        let mut seen = LastSeen::default();
        let reached =
            async || (seen.note(self.admin.queue("q").await.ok()?.pending) >= count).then_some(());
        eventually("events in the queue", reached).await;
    }

    pub async fn lanes(&self) -> Lanes {
        let mut lanes = Lanes::new();
        for event in self.admin.peek("q", None).all().await.unwrap() {
            lanes
                .entry(event.key)
                .or_default()
                .push(String::from_utf8_lossy(&event.payload).into());
        }
        lanes
    }

    /// Waits until the table is empty, and checks that the queue has each of the numbers once.
    pub async fn assert_copied(&self, count: i32, keys: i32) {
        self.until_rows_left(0).await;
        let mut expected = Lanes::new();
        for n in 0..count {
            expected.entry((n % keys).to_string()).or_default().push(n.to_string());
        }
        let lanes = self.lanes().await;
        let found: usize = lanes.values().map(Vec::len).sum();
        assert!(lanes == expected, "rows were lost, repeated or moved: {found} of {count} arrived");
    }

    /// Has a source push the table's rows, and kills it before it can delete them.
    pub async fn kill_between_push_and_delete(&self) {
        let blocker = self.postgres.connect().await;
        blocker.batch_execute("BEGIN; SELECT FROM keylane_outbox FOR UPDATE").await.unwrap();
        let mut source = self.spawn(&[]);
        self.until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)").await;
        source.child.kill().await.unwrap();
        self.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted").await;
        self.until("NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory')").await;
        blocker.batch_execute("ROLLBACK").await.unwrap();
    }
}

pub fn insert(numbers: Range<i32>, keys: i32) -> String {
    let (first, last) = (numbers.start, numbers.end - 1);
    format!(
        "INSERT INTO keylane_outbox (key, payload)
        SELECT n % {keys}, n FROM generate_series({first}, {last}) AS n;"
    )
}

/// Runs a source that must end at once with this status and this text in its message.
pub async fn assert_fails(command: &mut Command, status: i32, text: &str) -> Output {
    let output = within("the source to fail", command.output()).await.unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && message.contains(text), "{text}: {output:?}");
    output
}

impl Source {
    pub fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || Stdio::from(fs::File::options().append(true).open(&output).unwrap());
        Self { child: command.stdout(file()).stderr(file()).spawn().unwrap(), output }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    pub async fn logs(&self, text: &str) {
        let mut seen = LastSeen::default();
        eventually(text, async || seen.note(self.output()).contains(text).then_some(())).await;
    }

    /// Waits until its latest report has this value, and returns that report.
    pub async fn reports(&self, name: &str, value: impl Into<Value>) -> Value {
        let (value, mut seen) = (value.into(), LastSeen::default());
        eventually(&format!("a report with {name} at {value}"), async || {
            let output = self.output();
            let mut reports = output.lines().rev().map(serde_json::from_str::<Value>);
            let log: Vec<_> = output.lines().filter(|line| !line.starts_with('{')).collect();
            let (latest, _) = seen.note((reports.find_map(Result::ok), log));
            latest.filter(|report| report[name] == value)
        })
        .await
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    pub async fn stop(mut self) {
        self.signal(Signal::TERM);
        assert!(
            within("a clean stop", self.child.wait()).await.unwrap().success(),
            "{}",
            self.output()
        );
    }
}
