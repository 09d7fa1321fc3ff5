//! `keylane source`: copies another system's log into a queue.

use std::{
    fs, panic,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::Result;
use futures_util::{FutureExt, future::join};
use keylane::Stop;
use tokio::{
    runtime::Handle,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::{
    connection::Connection,
    exit::Exit,
    output::{self, Format},
    text,
};
use crate::connectors::kafka::{self, Mapping, Monitor, Options, Origin, Report, Source};

/// Each report costs the brokers three requests.
const SHORTEST_REPORT: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    system: System,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum System {
    /// Copy Kafka topics into a queue, each record once and in order
    Kafka(KafkaArgs),
}

#[derive(clap::Args)]
struct KafkaArgs {
    /// The queue to push to
    queue: String,
    /// Kafka's bootstrap servers, separated by commas
    #[arg(long, env = "KEYLANE_KAFKA_BROKERS", value_name = "HOST:PORT")]
    brokers: String,
    /// A topic to read. Repeat it for several
    #[arg(long = "topic", required = true, value_name = "TOPIC")]
    topics: Vec<String>,
    /// The consumer group. A new one reads everything again [default: keylane-QUEUE]
    #[arg(long)]
    group: Option<String>,
    /// Where an event's key is: key, key-hex, topic, header:NAME or field:NAME
    #[arg(long, default_value = "key", value_name = "ORIGIN")]
    key_from: Origin,
    /// Where an event's type is, as for --key-from
    #[arg(long, value_name = "ORIGIN")]
    type_from: Option<Origin>,
    /// What to do when a key is full or banned
    #[arg(long, value_enum, default_value_t = OnRefused::Pause)]
    on_refused: OnRefused,
    /// What to do with a record that is too large for an event
    #[arg(long, value_enum, default_value_t = OnOversize::Pause)]
    on_oversize: OnOversize,
    /// A setting of librdkafka's. Repeat it for several
    #[arg(short = 'X', long = "set", value_name = "NAME=VALUE", value_parser = text::pair)]
    settings: Vec<(String, String)>,
    /// A file of such settings, one on each line. Use it for passwords
    #[arg(long, value_name = "FILE")]
    settings_file: Option<PathBuf>,
    /// How often to print the counts and the lag
    #[arg(long, default_value = "10s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    report_every: Duration,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnRefused {
    /// Stop its partition until the key takes events again
    Pause,
    /// Send the refused records to the dead letters, and go on
    DeadLetter,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnOversize {
    /// Stop its partition at that record
    Pause,
    /// Store a dead letter without the record's content, and go on
    Skip,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let System::Kafka(args) = self.system;
        let (options, client) = (args.options()?, self.connection.connect().await?);
        let source = on_own_thread(|| Source::connect(options)).await?.map_err(explain)?;
        let (monitor, stop) = (source.monitor(), Stop::on_signals()?);
        let copying = on_own_thread({
            let (runtime, stop) = (Handle::current(), stop.clone());
            move || source.run(&client, &runtime, &stop)
        });
        let copying = copying.inspect(|_| stop.drain());
        // Awaited too, since the group is left only once a report under way lets go of the consumer.
        let reporting = async {
            while timeout(args.report_every, stop.draining()).await.is_err() {
                // Copying goes on whether or not anybody reads the reports.
                let _ = args.report(&monitor).await;
            }
        };
        tokio::select! {
            (copied, ()) = join(copying, reporting) => copied?.map_err(explain)?,
            () = stop.cancelled() => {
                return Err(Exit::Interrupted.because("stopped before the last commit: nothing is lost"));
            }
        }
        args.report(&monitor).await
    }
}

impl KafkaArgs {
    fn options(&self) -> Result<Options> {
        let mut settings = self.settings_file.as_deref().map_or(Ok(Vec::new()), read_settings)?;
        settings.extend(self.settings.iter().cloned());
        if self.report_every < SHORTEST_REPORT {
            return Err(Exit::Invalid.because("--report-every must be at least 100ms"));
        }
        Ok(Options {
            brokers: self.brokers.clone(),
            group: self.group.clone().unwrap_or_else(|| format!("keylane-{}", self.queue)),
            topics: self.topics.clone(),
            settings,
            queue: self.queue.clone(),
            mapping: Mapping { key: self.key_from.clone(), event_type: self.type_from.clone() },
            dead_letter_refused: self.on_refused == OnRefused::DeadLetter,
            skip_oversize: self.on_oversize == OnOversize::Skip,
        })
    }

    async fn report(&self, monitor: &Monitor) -> Result<()> {
        let monitor = monitor.clone();
        let report = on_own_thread(move || monitor.report()).await?;
        if self.format.json {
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

/// For calls into librdkafka. OpenSSL cleans up when a thread that used it ends, and crashes if the
/// process is exiting just then. The runtime's threads end that late, and this one is waited for.
fn on_own_thread<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    spawn_blocking(|| {
        thread::spawn(call).join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

/// An error names the line and does not show it, since it may hold a password.
fn read_settings(path: &Path) -> Result<Vec<(String, String)>> {
    let text = fs::read_to_string(path)
        .map_err(|error| Exit::Invalid.because(format!("cannot read {path:?}: {error}")))?;
    let lines = (1..).zip(text.lines().map(str::trim));
    let setting = |(number, line): (u32, &str)| match line.split_once('=') {
        Some((name, value)) => Ok((name.trim().into(), value.trim().into())),
        None => Err(Exit::Invalid.because(format!("line {number} of {path:?} is not NAME=VALUE"))),
    };
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(setting).collect()
}

fn explain(error: kafka::Error) -> anyhow::Error {
    match error {
        kafka::Error::Setting(message) => Exit::Invalid.because(message),
        kafka::Error::Unreachable(message) => Exit::Unreachable.because(message),
        kafka::Error::Topic(message) => Exit::NotFound.because(message),
        other => other.into(),
    }
}
