//! `keylane source`: copies events from another system into a queue.

#[cfg(feature = "kafka")]
mod kafka;
mod metrics;
mod postgres;
mod reporting;

use anyhow::Result;

use super::connection::Connection;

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
            Self::Kafka { .. } => Err(super::exit::Exit::Invalid
                .error("this build has no Kafka source: build it with `--features kafka`")),
        }
    }
}
