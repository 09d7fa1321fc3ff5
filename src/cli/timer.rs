//! `keylane timer`: lists and cancels the timers that have not fired.

use anyhow::Result;
use futures_util::StreamExt;
use keylane::admin::StoredTimer;
use serde_json::json;

use super::{
    connection::Connection,
    output::{self, Column, Format, ListItem},
    render,
};
use crate::text;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List the timers that have not fired
    List {
        queue: String,
        /// Only this key's timers
        #[arg(long, allow_hyphen_values = true)]
        key: Option<String>,
        /// The most timers to show [default: all]
        #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        limit: Option<u32>,
        #[command(flatten)]
        format: Format,
    },
    /// Cancel a named timer, unless a worker has been sent its event
    Cancel {
        queue: String,
        #[arg(allow_negative_numbers = true)]
        key: String,
        #[arg(allow_negative_numbers = true)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let admin = connection.admin().await?;
        match self {
            Self::List { queue, key, limit, format } => {
                let limit = limit.map_or(usize::MAX, |limit| limit as usize);
                let timers = admin.timers(&queue, key.as_deref()).take(limit);
                output::list(format, timers, "there are no such timers").await
            }
            Self::Cancel { queue, key, name, format } => {
                let cancelled = admin.cancel_timer(&queue, &key, &name).await?;
                let line = match cancelled {
                    true => format!("cancelled timer {name:?} of key {key:?}"),
                    false => format!(
                        "key {key:?} has no timer {name:?}, or its event has been sent: nothing was changed"
                    ),
                };
                format.print(json!({"cancelled": cancelled}), line)
            }
        }
    }
}

impl ListItem for StoredTimer {
    const COLUMNS: &[Column<Self>] = &[
        ("KEY", |it| it.key.clone()),
        ("TIMER", |it| if it.name.is_empty() { "-".into() } else { it.name.clone() }),
        ("ID", |it| it.id.to_string()),
        ("DUE", |it| render::time(it.due_time).unwrap_or_default()),
        ("IN", |it| render::time_until(it.due_time)),
        ("SIZE", |it| text::size(it.bytes.into())),
    ];

    fn json(&self) -> serde_json::Value {
        json!({
            "key": self.key,
            "name": (!self.name.is_empty()).then_some(&self.name),
            "id": self.id,
            "due_time": render::time(self.due_time),
            "bytes": self.bytes,
        })
    }
}
