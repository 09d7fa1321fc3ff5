//! `keylane source kafka`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use keylane::Stop;
use keylane_core::limits::SETTINGS_FILE_BYTES;
use tokio::runtime::Handle;

use super::{
    metrics::Metric,
    reporting::{Progress, Reporting, on_own_thread},
};
use crate::{
    cli::{connection::Connection, exit::Exit},
    connectors::kafka::{self, Options, Report, Source},
    text, text_file,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// A file of such settings, one on each line. Use it for passwords
    #[arg(long, value_name = "FILE")]
    settings_file: Option<PathBuf>,
    #[command(flatten)]
    reporting: Reporting,
}

impl Args {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let Self { mut options, settings_file, reporting } = self;
        if let Some(path) = &settings_file {
            // The file's settings go first, so that the flags override them.
            options.settings.splice(..0, read_settings(path)?);
        }
        let (queue, client) = (options.queue.clone(), connection.connect().await?);
        let source = on_own_thread(|| Source::new(options)).await?.map_err(with_exit_status)?;
        let (monitor, stop) = (source.monitor(), Stop::on_signals()?);
        let copying = async {
            let (runtime, stop) = (Handle::current(), stop.clone());
            let copied = on_own_thread(move || source.run(&client, &runtime, &stop)).await?;
            copied.map_err(with_exit_status)
        };
        reporting.run(&queue, &stop, copying, move || monitor.report()).await
    }
}

impl Progress for Report {
    fn summary(&self) -> String {
        let Self { stored, replayed, dead, partitions, lag, paused } = *self;
        let [stored, replayed, dead] = [stored, replayed, dead].map(text::number);
        let behind = partitions.zip(lag).map_or_else(String::new, |(partitions, lag)| {
            let partitions = text::count(partitions as u64, "partition");
            format!("; lag {} in {partitions}, {paused} paused", text::number(lag))
        });
        format!("{stored} stored, {replayed} replayed, {dead} dead{behind}")
    }

    #[rustfmt::skip]
    fn metrics(&self) -> Vec<Metric> {
        vec![
            ("keylane_source_connected", "1 while Kafka answers.", Some(self.lag.is_some().into())),
            ("keylane_source_stored_total", "Records that it has stored as events.", Some(self.stored)),
            ("keylane_source_replayed_total", "Records that had been stored before.", Some(self.replayed)),
            ("keylane_source_dead_total", "Records that it has stored as dead letters.", Some(self.dead)),
            ("keylane_source_lag", "Offsets of its partitions that are not committed.", self.lag),
            ("keylane_source_partitions", "Partitions that are assigned to it.", self.partitions.map(|it| it as u64)),
            ("keylane_source_paused_partitions", "Partitions whose next record is not accepted.", Some(self.paused as u64)),
        ]
    }
}

/// Reads a file of settings. An error gives only the line's number, because it may hold a password.
fn read_settings(path: &Path) -> Result<Vec<(String, String)>> {
    let text = text_file::read(path, SETTINGS_FILE_BYTES)
        .map_err(|error| Exit::Invalid.error(format!("cannot read {path:?}: {error}")))?;
    let lines = (1..).zip(text.lines().map(str::trim));
    let setting = |(number, line): (u32, &str)| match line.split_once('=') {
        Some((name, value)) => Ok((name.trim().into(), value.trim().into())),
        None => Err(Exit::Invalid.error(format!("line {number} of {path:?} is not NAME=VALUE"))),
    };
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(setting).collect()
}

fn with_exit_status(error: kafka::Error) -> anyhow::Error {
    match error {
        kafka::Error::Setting(message) => Exit::Invalid.error(message),
        kafka::Error::Login(message) => Exit::Unreachable.error(message),
        kafka::Error::Topic(message) => Exit::NotFound.error(message),
        other => other.into(),
    }
}
