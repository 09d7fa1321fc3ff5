//! Reports a source's progress while it runs: as lines on standard output, and as metrics.

use std::{panic, sync::Arc, thread, time::Duration};

use anyhow::Result;
use futures_util::{FutureExt, future::join};
use keylane::Stop;
use serde::Serialize;
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::metrics::{Metric, MetricsPort};
use crate::{
    cli::{
        exit::Exit,
        output::{self, Format},
    },
    text,
};

/// Each report of the Kafka source costs the brokers three requests.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

pub trait Progress: Serialize + Send + 'static {
    /// The line for people.
    fn summary(&self) -> String;

    fn metrics(&self) -> Vec<Metric>;
}

#[derive(clap::Args)]
pub struct Reporting {
    /// How often to print the counts and the lag, and to update the metrics
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = parse_interval)]
    report_every: Duration,
    /// Serve the counts and the lag to Prometheus, as /metrics at this address
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Reporting {
    /// Runs `copying`, which must end soon after `stop` begins to drain. `progress` may block.
    pub async fn run<P: Progress>(
        self,
        queue: &str,
        stop: &Stop,
        copying: impl Future<Output = Result<()>>,
        progress: impl Fn() -> P + Send + Sync + 'static,
    ) -> Result<()> {
        let (format, progress) = (self.format, Arc::new(progress));
        let measure = || {
            let progress = progress.clone();
            on_own_thread(move || progress())
        };
        let port = match &self.http {
            Some(address) => Some(MetricsPort::open(address, queue).await?),
            None => None,
        };
        if let Some(port) = &port {
            port.publish(measure().await?.metrics());
        }
        let reporting = async {
            let mut printing = None;
            while timeout(self.report_every, stop.draining()).await.is_err() {
                let Ok(report) = measure().await else { continue };
                if let Some(port) = &port {
                    port.publish(report.metrics());
                }
                // A standard output that is closed or full loses reports, and stops nothing.
                if printing.as_ref().is_none_or(JoinHandle::is_finished) {
                    printing = Some(spawn_blocking(move || print(&report, format)));
                }
            }
            printing
        };
        // Both must end. A Kafka consumer leaves its group only when no report is using it.
        let (copied, printing) = tokio::select! {
            both = join(copying.inspect(|_| stop.drain()), reporting) => both,
            () = stop.cancelled() => {
                return Err(Exit::Interrupted.error("stopped in the middle of a batch: nothing is lost"));
            }
        };
        copied?;
        if let Some(printing) = printing {
            printing.await??;
        }
        print(&measure().await?, format)
    }
}

fn print(report: &impl Progress, format: Format) -> Result<()> {
    match format.json {
        true => output::line(text::escape_json(&serde_json::to_string(report)?)),
        false => output::line(report.summary()),
    }
}

/// Runs a call on a new thread, and joins that thread. Calls of librdkafka need this: OpenSSL cleans
/// up when a thread that used it ends, and crashes if the process is exiting at that moment. Tokio's
/// threads end that late.
pub fn on_own_thread<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    spawn_blocking(|| {
        thread::spawn(call).join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if interval < SHORTEST_INTERVAL {
        return Err("it must be at least 100ms".into());
    }
    Ok(interval)
}
