//! `keylane history`: lists what has happened in a queue.

use std::time::SystemTime;

use anyhow::Result;
use futures_util::StreamExt;
use keylane::admin::{HistoryEntry, HistoryFilter, Minute, Pages};
use serde_json::{Value, json};

use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    render,
};
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    queue: String,
    /// Only entries about this key
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// Only entries about this worker
    #[arg(long)]
    worker: Option<String>,
    /// From this time on: how long ago (90m), or in UTC (2031-05-01T14:00:00Z)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Show the figures for each minute instead
    #[arg(long, conflicts_with_all = ["key", "worker"])]
    minutes: bool,
    /// The most rows to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 100)]
    limit: usize,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let admin = self.connection.admin().await?;
        if self.minutes {
            return self.print(admin.minutes(&self.queue, self.since, self.until)).await;
        }
        let mut filter = HistoryFilter::default();
        filter = self.key.iter().fold(filter, HistoryFilter::key);
        filter = self.worker.iter().fold(filter, HistoryFilter::worker);
        filter = self.since.into_iter().fold(filter, HistoryFilter::since);
        filter = self.until.into_iter().fold(filter, HistoryFilter::until);
        self.print(admin.history(&self.queue, filter)).await
    }

    async fn print<T: ListItem>(&self, rows: Pages<T>) -> Result<()> {
        let if_empty = format!("the history has nothing like that for queue {:?}", self.queue);
        output::list(self.format, rows.take(self.limit), if_empty).await
    }
}

fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = |ago| SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH);
    let completed = ["", ":00", "T00:00:00"].map(|rest| format!("{text}{rest}"));
    let time = completed.iter().find_map(|time| humantime::parse_rfc3339_weak(time).ok());
    time.or_else(|| humantime::parse_duration(text).ok().map(ago))
        .ok_or("expected how long ago, such as 90m, or a time in UTC, such as 2031-05-01T14:00:00Z")
}

impl ListItem for HistoryEntry {
    const COLUMNS: &[Column<Self>] = &[
        ("TIME", |it| render::time(it.time).unwrap_or_default()),
        ("WHAT", |it| it.kind.clone()),
        ("KEY", |it| it.key.clone().unwrap_or_default()),
        ("WORKER", |it| it.worker.clone()),
        ("DETAIL", |it| match (&*it.detail, &*it.actor) {
            (detail, "") => detail.into(),
            ("", actor) => format!("by {actor}"),
            (detail, actor) => format!("{detail}, by {actor}"),
        }),
    ];

    fn json(&self) -> Value {
        let non_empty = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        json!({
            "time": render::time(self.time),
            "kind": self.kind,
            "key": self.key,
            "worker": non_empty(&self.worker),
            "detail": self.detail,
            "actor": non_empty(&self.actor),
        })
    }
}

impl ListItem for Minute {
    const COLUMNS: &[Column<Self>] = &[
        ("UNTIL", |it| render::time(it.time).unwrap_or_default().replace(".000", "")),
        ("PUSHED", |it| text::number(it.pushed)),
        ("ACKED", |it| text::number(it.acked)),
        ("NACKED", |it| text::number(it.nacked)),
        ("LOST", |it| text::number(it.lost)),
        ("DEAD", |it| text::number(it.dead_lettered)),
        ("PENDING", |it| text::number(it.pending)),
        ("OLDEST", |it| render::duration(it.oldest_age)),
        ("WORKERS", |it| it.workers.to_string()),
    ];

    fn json(&self) -> Value {
        json!({
            "time": render::time(self.time),
            "pushed": self.pushed,
            "acked": self.acked,
            "nacked": self.nacked,
            "lost": self.lost,
            "dead_lettered": self.dead_lettered,
            "pending": self.pending,
            "oldest_age_seconds": render::seconds(self.oldest_age),
            "workers": self.workers,
        })
    }
}
