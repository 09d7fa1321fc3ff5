//! `keylane assignments`: shows which worker each key is assigned to.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use futures_util::TryStreamExt;
use keylane::admin::Assignment;
use serde_json::json;

use super::{
    connection::Connection,
    exit::Exit,
    output::{self, Column, Format, ListItem},
    render,
};
use crate::text;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    queue: String,
    /// Only this worker's keys
    #[arg(long, value_name = "NAME")]
    worker: Option<String>,
    /// Only this key
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Print a line for each assignment, and then one whenever a key comes, moves or goes
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let admin = self.connection.admin().await?;
        let list = || admin.assignments(&self.queue, self.worker.as_deref(), self.key.as_deref());
        if !self.watch {
            return output::list(self.format, list(), "no keys are assigned").await;
        }
        let mut before = BTreeMap::new();
        let mut reachable = true;
        loop {
            match list().map_ok(|it| (it.key, it.worker)).try_collect().await {
                Ok(now) => {
                    self.print_changes(&before, &now)?;
                    (before, reachable) = (now, true);
                }
                Err(error) if Exit::from(error.kind()) != Exit::Unreachable => {
                    return Err(error.into());
                }
                Err(error) if std::mem::take(&mut reachable) => {
                    output::stderr_line(format_args!("warning: {error}"));
                }
                Err(_) => {}
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    }

    fn print_changes(&self, before: &WorkersByKey, now: &WorkersByKey) -> Result<()> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let gone = before.keys().filter(|key| !now.contains_key(*key));
        for key in now.keys().chain(gone) {
            let (previous, worker) = (before.get(key), now.get(key));
            let change = match (previous, worker) {
                _ if previous == worker => continue,
                _ if self.format.json => {
                    let change =
                        json!({"time": time, "key": key, "worker": worker, "previous": previous});
                    text::escape_json(&change.to_string()).into_owned()
                }
                (Some(from), Some(to)) => format!("{time}  {key}  moved from {from} to {to}"),
                (None, Some(to)) => format!("{time}  {key}  assigned to {to}"),
                (Some(from), None) => format!("{time}  {key}  left {from}"),
                (None, None) => continue,
            };
            output::line(change)?;
        }
        Ok(())
    }
}

type WorkersByKey = BTreeMap<String, String>;

impl ListItem for Assignment {
    const COLUMNS: &[Column<Self>] = &[
        ("KEY", |it| it.key.clone()),
        ("WORKER", |it| it.worker.clone()),
        ("STATUS", |it| render::status(it.status().as_str_name())),
        ("PENDING", |it| text::number(it.pending)),
    ];

    fn json(&self) -> serde_json::Value {
        let status = render::status(self.status().as_str_name());
        json!({"key": self.key, "worker": self.worker, "status": status, "pending": self.pending})
    }
}
