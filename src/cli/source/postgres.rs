//! `keylane source postgres`.

use anyhow::Result;
use futures_util::{FutureExt, future::join};
use keylane::Stop;
use tokio::{task::spawn_blocking, time::timeout};

use super::Reports;
use crate::{
    cli::{connection::Connection, exit::Exit, output},
    connectors::postgres::{Error, Options, Report, Source, State},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    reports: Reports,
}

impl Args {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let (every, json) = (self.reports.interval()?, self.reports.format.json);
        let source = Source::new(self.options).map_err(with_exit_status)?;
        let (client, stop) = (connection.connect().await?, Stop::on_signals()?);
        let copying = source.run(&client, &stop).inspect(|_| stop.drain());
        let reporting = async {
            while timeout(every, stop.draining()).await.is_err() {
                // Keep copying even if standard output is closed or full.
                let report = source.report();
                let _ = spawn_blocking(move || print(&report, json)).await;
            }
        };
        tokio::select! {
            (copied, ()) = join(copying, reporting) => copied.map_err(with_exit_status)?,
            () = stop.cancelled() => {
                return Err(Exit::Interrupted.error("stopped in the middle of a batch: nothing is lost"));
            }
        }
        print(&source.report(), json)
    }
}

fn print(report: &Report, json: bool) -> Result<()> {
    if json {
        return output::line(text::escape_json(&serde_json::to_string(report)?));
    }
    let [stored, recovered, lag] = [report.stored, report.recovered, report.lag].map(text::number);
    let state = match report.state {
        State::Connecting => "connecting".into(),
        State::Standby => "standing by".into(),
        State::Copying => format!("lag {lag}, {} blocked", text::count(report.blocked, "key")),
    };
    let first = report.blocked_rows.first();
    let first = first.map_or_else(String::new, |row| format!("; {row}"));
    let line = format!("{stored} stored, {recovered} recovered; {state}{first}");
    output::line(text::escape(&line))
}

fn with_exit_status(error: Error) -> anyhow::Error {
    let exit = match error {
        Error::Setting(_) => Exit::Invalid,
        Error::Unreachable(_) => Exit::Unreachable,
        Error::Missing(_) => Exit::NotFound,
        Error::Denied(_) => Exit::Denied,
        Error::Database(_) | Error::Changed => Exit::Failed,
        Error::Keylane(error) => {
            return anyhow::Error::new(error).context("cannot push to Keylane");
        }
    };
    exit.error(error.to_string())
}
