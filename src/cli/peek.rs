//! `keylane peek`: shows unfinished events without leasing them.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt};

use super::{
    connection::Connection,
    output::{self, Format},
    payload::{self, PayloadFlags},
};

const NO_EVENTS: &str = "no events are pending";

#[derive(clap::Args)]
pub struct Args {
    queue: String,
    /// Only this key's events
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// The most events to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20, conflicts_with = "raw")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Show every event
    #[arg(long, conflicts_with_all = ["limit", "raw"])]
    all: bool,
    #[command(flatten)]
    payload: PayloadFlags,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let (admin, key) = (self.connection.admin().await?, self.key.as_deref());
        if self.payload.raw {
            return payload::print_raw(&admin, &self.queue, key).await;
        }
        let limit = if self.all { usize::MAX } else { self.limit as usize };
        let mut events = admin.peek(&self.queue, key).take(limit);
        if self.payload.full {
            let mut is_empty = true;
            while let Some(event) = events.try_next().await? {
                if !std::mem::take(&mut is_empty) {
                    output::line("")?;
                }
                payload::print_event(&event)?;
            }
            if is_empty {
                output::stderr_line(NO_EVENTS);
            }
            return Ok(());
        }
        output::list(self.format, events, NO_EVENTS).await
    }
}
