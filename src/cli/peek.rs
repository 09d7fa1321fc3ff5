//! `keylane peek`: shows unfinished events without leasing them.

use anyhow::Result;
use futures_util::StreamExt;

use super::{
    connection::Connection,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    queue: String,
    /// Only this key's events
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// The most events to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
    /// Show every event
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let events = self.connection.admin().await?.peek(&self.queue, self.key.as_deref());
        let limit = if self.all { usize::MAX } else { self.limit as usize };
        output::list(self.format, events.take(limit), "no events are pending").await
    }
}
