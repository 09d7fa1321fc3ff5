//! `keylane source postgres`.

use std::sync::Arc;

use anyhow::Result;
use futures_util::TryFutureExt;
use keylane::Stop;

use super::{
    metrics::Metric,
    reporting::{Progress, Reporting},
};
use crate::{
    cli::{connection::Connection, exit::Exit},
    connectors::postgres::{Error, Options, Report, Source, State},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    reporting: Reporting,
}

impl Args {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let queue = self.options.queue.clone();
        let source = Arc::new(Source::new(self.options).map_err(with_exit_status)?);
        let (client, stop) = (connection.connect().await?, Stop::on_signals()?);
        let copying = source.run(&client, &stop).map_err(with_exit_status);
        let monitor = source.clone();
        self.reporting.run(&queue, &stop, copying, move || monitor.report()).await
    }
}

impl Progress for Report {
    fn summary(&self) -> String {
        let [stored, recovered, lag] = [self.stored, self.recovered, self.lag].map(text::number);
        let state = match self.state {
            State::Connecting => "connecting".into(),
            State::Standby => "standing by".into(),
            State::Copying => format!("lag {lag}, {} blocked", text::count(self.blocked, "key")),
        };
        let first = self.blocked_rows.first().map_or_else(String::new, |row| format!("; {row}"));
        format!("{stored} stored, {recovered} recovered; {state}{first}")
    }

    #[rustfmt::skip]
    fn metrics(&self) -> Vec<Metric> {
        let if_copying = |value| (self.state == State::Copying).then_some(value);
        vec![
            ("keylane_source_connected", "1 while it is copying or standing by.", Some((self.state != State::Connecting).into())),
            ("keylane_source_standby", "1 while another source has the table.", Some((self.state == State::Standby).into())),
            ("keylane_source_stored_total", "Rows that it has pushed and deleted.", Some(self.stored)),
            ("keylane_source_recovered_total", "Rows that were pushed before a failure, and that it only deleted.", Some(self.recovered)),
            ("keylane_source_lag", "About how many rows wait to be read.", if_copying(self.lag)),
            ("keylane_source_blocked_keys", "Keys whose first row cannot be pushed.", if_copying(self.blocked)),
        ]
    }
}

fn with_exit_status(error: Error) -> anyhow::Error {
    let exit = match error {
        Error::Setting(_) => Exit::Invalid,
        Error::Unavailable(_) | Error::Protocol(_) => Exit::Unreachable,
        Error::Missing(_) => Exit::NotFound,
        Error::Denied(_) => Exit::Denied,
        Error::Database(_) | Error::Changed => Exit::Failed,
        Error::Keylane(error) => {
            return anyhow::Error::new(error).context("cannot push to Keylane");
        }
    };
    exit.error(error.to_string())
}
