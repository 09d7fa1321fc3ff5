//! `keylane work`: a worker that runs a command or sends a webhook for each event, or prints events.

mod command;
mod forward;
pub(super) mod guard;
mod line_writer;
mod print;
mod processes;
mod reply;

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use futures_util::FutureExt;
use keylane::{Admin, Failure, Stop};
use keylane_core::limits::{INBOX_EVENTS, TOP_PRIORITY};
use tokio_util::task::TaskTracker;

use self::{command::Command, print::Printer};
use super::{connection::Connection, exit::Exit, output, prompt::Confirm, serve::raise_file_limit};
use crate::{connectors::webhook, text};

/// How often `--until-empty` checks the queue.
const EMPTY_POLL: Duration = Duration::from_millis(100);
/// The most events that are printed and then acked together.
const PRINT_BATCH_EVENTS: usize = 1000;
/// After a second signal, how long to wait for the killed commands to exit.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// The variables that hold Keylane's credentials or say where they are. Commands do not get them.
const CREDENTIALS: [&str; 7] = [
    "KEYLANE_ACCESS_TOKEN",
    "KEYLANE_ACCESS_TOKEN_FILE",
    "KEYLANE_TLS_CERT",
    "KEYLANE_TLS_KEY",
    "KEYLANE_SERVE_TLS_CERT",
    "KEYLANE_SERVE_TLS_KEY",
    "KEYLANE_SERVE_TOKENS",
];

#[derive(clap::Args)]
#[command(after_help = "\
COMMAND gets the payload on standard input, and KEYLANE_QUEUE, KEYLANE_KEY, KEYLANE_TENANT, KEYLANE_ID, \
KEYLANE_TYPE, KEYLANE_ATTEMPT, KEYLANE_REDELIVERED (1 or 0) and KEYLANE_TOKEN (the lease's fencing \
token). It does not get this worker's credentials. Exit status 0 acks the event, 65 fails it for good, \
and any other has it tried again.

COMMAND may also write these lines to the file that KEYLANE_REPLY names:
  {JSON}                    emit an event with the members queue, key and payload, if this one is acked
  cancel-timer NAME         cancel the key's timer, if the event is acked
  postpone DURATION         retry the event later, whatever the exit status, using no attempt
  throttle-tenant DURATION  the same, and every key of the tenant waits too
  throttle-queue DURATION   the same, and every key of the queue waits too")]
pub struct Args {
    queue: String,
    /// The name that operators see [default: made up]
    #[arg(long)]
    name: Option<String>,
    /// How many events are handled at once, each for another key [default: 1, or 64 with --url, or
    /// 256 with --url-header]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(INBOX_EVENTS)))]
    concurrency: Option<u32>,
    /// Take only keys with an event of at least this priority
    #[arg(long, value_name = "0-9", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=i64::from(TOP_PRIORITY)))]
    min_priority: u8,
    /// End when the queue has nothing pending but held keys. Timers and schedules do not count
    #[arg(long)]
    until_empty: bool,
    /// Add the last line of a failed command's standard error to the reason, which the server keeps
    /// in its history and shows on its web page
    #[arg(long, requires = "command")]
    stderr_in_reason: bool,
    #[command(flatten)]
    confirm: Confirm,
    /// Run once for each event. With no command and no URL, each event is printed as a line of JSON,
    /// and acked
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    webhook: webhook::Options,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let webhook_concurrency = self.webhook.default_concurrency();
        let concurrency = self.concurrency.or(webhook_concurrency).unwrap_or(1) as usize;
        let sender = webhook_concurrency.map(|_| self.webhook_sender(concurrency)).transpose()?;
        let client = self.connection.connect_with_wait().await?;
        if self.until_empty {
            ignore_outage(client.admin().queue(&self.queue).await)?;
        }
        if sender.is_none() && self.command.is_empty() && io::stdout().is_terminal() {
            let queue = &self.queue;
            self.confirm
                .ask(&format!("print and consume the events of {queue:?} (`peek` only looks)"))?;
        }
        let shutdown = Shutdown::on_signals()?;
        let mut worker = client.worker(&self.queue).min_priority(self.min_priority);
        worker = worker.stop_with(shutdown.worker.clone());
        if let Some(name) = &self.name {
            worker = worker.name(name);
        }
        if self.until_empty {
            tokio::spawn(stop_when_empty(client.admin(), self.queue.clone(), shutdown.clone()));
        }
        if let Some(sender) = sender {
            worker.concurrency(concurrency).run(move |event| sender.clone().send(event)).await?;
        } else if self.command.is_empty() {
            let printer = Arc::new(Printer::new(shutdown.clone())?);
            let print = move |events| printer.clone().print(events);
            worker.concurrency(1).run_batches(PRINT_BATCH_EVENTS, print).await?;
        } else {
            let worker = worker.concurrency(concurrency);
            let command = Arc::new(Command::new(self, shutdown.clone())?);
            worker.run(move |event| command.clone().run(event)).await?;
        }
        shutdown.result()
    }

    fn webhook_sender(&self, concurrency: usize) -> Result<Arc<webhook::Sender>> {
        raise_file_limit();
        let sender = webhook::Sender::new(&self.webhook, &self.queue, concurrency);
        sender.map(Arc::new).map_err(|error| Exit::Invalid.error(format!("{error:#}")))
    }
}

/// Stops the worker, after a signal or after an error that no event caused.
#[derive(Clone)]
struct Shutdown {
    signals: Stop,
    worker: Stop,
    /// Counts the commands that are running.
    commands: TaskTracker,
    error: Arc<Mutex<Option<anyhow::Error>>>,
}

impl Shutdown {
    /// Passes signals on to the worker. A cancelled worker releases its keys, so a second signal is
    /// passed on only after the commands have been killed.
    fn on_signals() -> io::Result<Self> {
        let shutdown = Self {
            signals: Stop::on_signals()?,
            worker: Stop::new(),
            commands: TaskTracker::new(),
            error: Arc::default(),
        };
        let Self { signals, worker, commands, .. } = shutdown.clone();
        tokio::spawn(async move {
            signals.draining().await;
            worker.drain();
            signals.cancelled().await;
            commands.close();
            let _ = tokio::time::timeout(KILL_TIMEOUT, commands.wait()).await;
            worker.cancel();
        });
        Ok(shutdown)
    }

    /// Stops the worker with `error`, and gives the event back.
    fn fail(&self, error: anyhow::Error) -> Failure {
        self.error.lock().expect("no holder panics").get_or_insert(error);
        self.worker.drain();
        return_event()
    }

    fn result(&self) -> Result<()> {
        match self.error.lock().expect("no holder panics").take() {
            Some(error) => Err(error),
            None if self.signals.cancelled().now_or_never().is_some() => {
                Err(Exit::Interrupted.error("stopped at once: unfinished events will come again"))
            }
            None => Ok(()),
        }
    }
}

/// Returns the event to the queue without using an attempt.
fn return_event() -> Failure {
    Failure::postpone(Duration::ZERO)
}

async fn stop_when_empty(admin: Admin, queue: String, shutdown: Shutdown) {
    loop {
        match ignore_outage(admin.queue(&queue).await) {
            Ok(Some(queue)) if queue.pending <= queue.held_events => {
                if queue.held_events > 0 {
                    output::stderr_line(format_args!(
                        "held keys still have {}: `keylane key list {} --status held` shows them",
                        text::count(queue.held_events, "event"),
                        queue.name
                    ));
                }
                return shutdown.worker.drain();
            }
            Ok(_) => tokio::time::sleep(EMPTY_POLL).await,
            Err(error) => return drop(shutdown.fail(error)),
        }
    }
}

/// Turns a retryable error into `None`. The worker itself reports an outage and waits for its end.
fn ignore_outage<T>(result: Result<T, keylane::Error>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_retryable() => Ok(None),
        result => Ok(Some(result?)),
    }
}
