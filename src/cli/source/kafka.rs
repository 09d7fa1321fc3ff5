//! `keylane source kafka`.

use std::{
    fs, panic,
    path::{Path, PathBuf},
    thread,
};

use anyhow::Result;
use futures_util::{FutureExt, future::join};
use keylane::Stop;
use tokio::{
    runtime::Handle,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::Reports;
use crate::{
    cli::{connection::Connection, exit::Exit, output},
    connectors::kafka::{self, Monitor, Options, Report, Source},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// A file of such settings, one on each line. Use it for passwords
    #[arg(long, value_name = "FILE")]
    settings_file: Option<PathBuf>,
    #[command(flatten)]
    reports: Reports,
}

impl Args {
    pub async fn run(self, connection: Connection) -> Result<()> {
        let every = self.reports.interval()?;
        let (options, client) = (self.options()?, connection.connect().await?);
        let source = on_own_thread(|| Source::connect(options)).await?.map_err(with_exit_status)?;
        let (monitor, stop) = (source.monitor(), Stop::on_signals()?);
        let copying = on_own_thread({
            let (runtime, stop) = (Handle::current(), stop.clone());
            move || source.run(&client, &runtime, &stop)
        });
        let copying = copying.inspect(|_| stop.drain());
        // Wait for this too. The consumer leaves its group only after a running report has released
        // it.
        let reporting = async {
            while timeout(every, stop.draining()).await.is_err() {
                // Keep copying even if standard output is closed.
                let _ = self.report(&monitor).await;
            }
        };
        tokio::select! {
            (copied, ()) = join(copying, reporting) => copied?.map_err(with_exit_status)?,
            () = stop.cancelled() => {
                return Err(Exit::Interrupted.error("stopped before the last commit: nothing is lost"));
            }
        }
        self.report(&monitor).await
    }

    fn options(&self) -> Result<Options> {
        let mut options = self.options.clone();
        if let Some(path) = &self.settings_file {
            // The file's settings go first, so that the flags override them.
            options.settings.splice(..0, read_settings(path)?);
        }
        Ok(options)
    }

    async fn report(&self, monitor: &Monitor) -> Result<()> {
        let monitor = monitor.clone();
        let report = on_own_thread(move || monitor.report()).await?;
        if self.reports.format.json {
            return output::line(serde_json::to_string(&report)?);
        }
        let Report { stored, replayed, dead, partitions, lag, paused } = report;
        let [stored, replayed, dead] = [stored, replayed, dead].map(text::number);
        let behind = partitions.zip(lag).map_or_else(String::new, |(partitions, lag)| {
            let partitions = text::count(partitions as u64, "partition");
            format!("; lag {} in {partitions}, {paused} paused", text::number(lag))
        });
        output::line(format_args!("{stored} stored, {replayed} replayed, {dead} dead{behind}"))
    }
}

/// Runs a librdkafka call on a new thread, and joins that thread. OpenSSL cleans up when a thread
/// that used it ends, and crashes if the process is exiting at that moment. Tokio's threads end
/// that late.
fn on_own_thread<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    spawn_blocking(|| {
        thread::spawn(call).join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

/// Reads a file of settings. An error gives only the line's number, because it may hold a password.
fn read_settings(path: &Path) -> Result<Vec<(String, String)>> {
    let text = fs::read_to_string(path)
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
        kafka::Error::Unreachable(message) => Exit::Unreachable.error(message),
        kafka::Error::Topic(message) => Exit::NotFound.error(message),
        other => other.into(),
    }
}
