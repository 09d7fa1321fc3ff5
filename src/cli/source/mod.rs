//! `keylane source`: copies events from another system into a queue.

#[cfg(feature = "kafka")]
mod kafka;
mod postgres;

use std::time::Duration;

use anyhow::Result;

use super::{connection::Connection, exit::Exit, output::Format};

/// Each report of the Kafka source costs the brokers three requests.
const SHORTEST_REPORT: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Move the rows of a PostgreSQL outbox table into a queue, each once and in its key's order
    Postgres(Box<postgres::Args>),
    /// Copy Kafka topics into a queue, each record once and in order
    #[cfg(feature = "kafka")]
    Kafka(Box<kafka::Args>),
    #[cfg(not(feature = "kafka"))]
    #[command(hide = true, disable_help_flag = true)]
    Kafka {
        #[arg(allow_hyphen_values = true)]
        _ignored: Vec<String>,
    },
}

impl Verb {
    pub async fn run(self, connection: Connection) -> Result<()> {
        match self {
            Self::Postgres(args) => args.run(connection).await,
            #[cfg(feature = "kafka")]
            Self::Kafka(args) => args.run(connection).await,
            #[cfg(not(feature = "kafka"))]
            Self::Kafka { .. } => Err(Exit::Invalid
                .error("this build has no Kafka source: build it with `--features kafka`")),
        }
    }
}

// How a source reports its progress.
#[derive(clap::Args)]
struct Reports {
    /// How often to print the counts and the lag
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    report_every: Duration,
    #[command(flatten)]
    format: Format,
}

impl Reports {
    fn interval(&self) -> Result<Duration> {
        if self.report_every < SHORTEST_REPORT {
            return Err(Exit::Invalid.error("--report-every must be at least 100ms"));
        }
        Ok(self.report_every)
    }
}
