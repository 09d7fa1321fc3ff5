//! `keylane workers` and `keylane worker`.

use anyhow::Result;
use keylane::admin::Worker;
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Format, Listed},
    text, wire,
};

#[derive(clap::Args)]
pub struct ListArgs {
    queue: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl ListArgs {
    pub async fn run(self) -> Result<()> {
        let workers = self.connection.admin().await?.workers(&self.queue);
        output::list(self.format, workers, "no workers are connected").await
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Ask every worker of this name to finish what it has started, and leave
    Drain { queue: String, worker: String },
    /// Disconnect every worker of this name and end its leases now, using no attempts
    Evict { queue: String, worker: String },
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let admin = self.connection.admin().await?;
        match self.verb {
            Verb::Drain { queue, worker } => {
                admin.drain_worker(&queue, &worker).await?;
                output::line(format_args!("asked worker {worker:?} to drain"))
            }
            Verb::Evict { queue, worker } => {
                admin.evict_worker(&queue, &worker).await?;
                output::line(format_args!("evicted worker {worker:?}; it may connect again"))
            }
        }
    }
}

impl Listed for Worker {
    const HEADING: &[&str] =
        &["WORKER", "STATUS", "HANDLERS", "INBOX", "LEASED", "KEYS", "ACKED", "PACE/S", "AGE"];

    fn row(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            wire::status(self.status().as_str_name()),
            self.concurrency.to_string(),
            format!("{}/{}", self.inbox, self.inbox_capacity),
            text::number(self.leased_keys.into()),
            text::number(self.assigned_keys),
            text::number(self.acked),
            text::rate(self.pace),
            wire::span(self.age),
        ]
    }

    fn json(&self) -> serde_json::Value {
        json!({
            "name": self.name,
            "status": wire::status(self.status().as_str_name()),
            "streaming": self.streaming,
            "concurrency": self.concurrency,
            "min_priority": self.min_priority,
            "inbox": self.inbox,
            "inbox_capacity": self.inbox_capacity,
            "leased_keys": self.leased_keys,
            "assigned_keys": self.assigned_keys,
            "acked": self.acked,
            "pace": self.pace,
            "age_seconds": wire::seconds(self.age),
        })
    }
}
