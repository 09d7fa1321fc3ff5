//! `keylane workers` lists workers, and `keylane worker` drains or evicts one.

use anyhow::Result;
use keylane::admin::Worker;
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    render,
};
use crate::text;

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

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Ask every worker of this name to finish what it has started, and leave
    Drain { queue: String, worker: String },
    /// Disconnect every worker of this name and end its leases now, using no attempts
    Evict { queue: String, worker: String },
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        match self {
            Self::Drain { queue, worker } => {
                admin.drain_worker(&queue, &worker).await?;
                output::line(format_args!("asked worker {worker:?} to drain"))
            }
            Self::Evict { queue, worker } => {
                admin.evict_worker(&queue, &worker).await?;
                output::line(format_args!("evicted worker {worker:?}; it may connect again"))
            }
        }
    }
}

impl ListItem for Worker {
    const COLUMNS: &[Column<Self>] = &[
        ("WORKER", |it| it.name.clone()),
        ("STATUS", |it| render::status(it.status().as_str_name())),
        ("HANDLERS", |it| it.concurrency.to_string()),
        ("INBOX", |it| format!("{}/{}", it.inbox, it.inbox_capacity)),
        ("LEASED", |it| text::number(it.leased_keys.into())),
        ("KEYS", |it| text::number(it.assigned_keys)),
        ("ACKED", |it| text::number(it.acked)),
        ("PACE/S", |it| text::rate(it.pace)),
        ("AGE", |it| render::duration(it.age)),
    ];

    fn json(&self) -> serde_json::Value {
        json!({
            "name": self.name,
            "status": render::status(self.status().as_str_name()),
            "streaming": self.streaming,
            "concurrency": self.concurrency,
            "min_priority": self.min_priority,
            "inbox": self.inbox,
            "inbox_capacity": self.inbox_capacity,
            "leased_keys": self.leased_keys,
            "assigned_keys": self.assigned_keys,
            "acked": self.acked,
            "pace": self.pace,
            "age_seconds": render::seconds(self.age),
        })
    }
}
