//! `keylane push`: sends one event from the arguments, or one event for each row of a file.

mod line_set;
mod rows;
mod summary;
pub(super) mod timer;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use keylane::{Event, Producer};
use serde_json::json;

use self::timer::TimerFlags;
use super::{connection::Connection, exit::Exit, file::read_payload, input, output};
use crate::text;

#[derive(clap::Args)]
#[command(
    override_usage = "keylane push [OPTIONS] <QUEUE> [FILE] --key-field <NAME>\n       \
                      keylane push [OPTIONS] <QUEUE> --key <KEY> --data <TEXT>",
    group = clap::ArgGroup::new("keyed").args(["key", "key_field"]),
    group = clap::ArgGroup::new("single").args(["data", "data_file"]).conflicts_with_all(["input", "Rows", "file"]),
)]
pub struct Args {
    /// Created if it does not exist
    queue: String,
    /// CSV, TSV or JSON Lines [default: -, standard input]
    file: Option<PathBuf>,
    /// The key of every event
    #[arg(long, allow_hyphen_values = true)]
    key: Option<String>,
    /// The type of every event
    #[arg(long = "type", value_name = "TYPE", conflicts_with = "type_field")]
    event_type: Option<String>,
    /// A header for every event. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = text::pair)]
    header: Vec<(String, String)>,
    /// Deliver nothing before this has passed, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// How durable an event must be to count as pushed
    #[arg(long, default_value = "quorum")]
    acks: Acks,
    /// When the queue or a key is full, wait for room instead of stopping
    #[arg(long)]
    wait: bool,
    /// How long an event may wait for a server that went away, or for room
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    output: output::Format,
    #[command(flatten)]
    timer: TimerFlags,
    #[command(flatten)]
    single: SingleEvent,
    #[command(flatten)]
    input: input::Options,
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "One event")]
struct SingleEvent {
    /// Push one event, with this payload
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    data: Option<OsString>,
    /// Push one event, with this whole file as its payload (- for standard input)
    #[arg(long, value_name = "FILE")]
    data_file: Option<PathBuf>,
    /// Drop the event if one with this key and id went in within the queue's dedup_window
    #[arg(long, value_name = "ID", requires = "single")]
    dedup_id: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "An event for each row")]
struct Rows {
    /// Leave out the lines in this list, which a push that was refused writes for going on
    #[arg(long, value_name = "FILE", requires = "from_line")]
    except: Option<PathBuf>,
    /// Name each bad row and leave it out, instead of stopping at the first
    #[arg(long)]
    skip_bad_rows: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Acks {
    /// Received: a crash or a later refusal goes unreported
    None,
    /// Synced on the leader
    Leader,
    /// Synced on a majority, or on the one server
    Quorum,
    /// Synced on a majority and every replica that is in sync
    All,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        if self.key.is_none() && self.input.key_field.is_none() {
            return Err(Exit::Invalid.error(
                "each event needs a key: give one with --key KEY, or name the column or member of \
                 a file's rows that holds it with --key-field NAME",
            ));
        }
        // Check the parts that all events share, so that a mistake in them is not blamed on a row.
        self.event("any row's key".into(), Bytes::new()).check()?;
        let payload = match (&self.single.data, &self.single.data_file) {
            (Some(data), _) => data.as_encoded_bytes().to_vec(),
            (_, Some(path)) => read_payload(path)?,
            _ => return rows::run(self).await,
        };
        let mut event = self.event(String::new(), payload.into());
        if let Some(id) = &self.single.dedup_id {
            event = event.dedup_id(id);
        }
        event.check()?;
        let receipt = self.producer().await?.send(event).await?.await?;
        if self.output.json {
            let id = (receipt.id != 0).then_some(receipt.id);
            return output::json(&json!({"id": id, "duplicate": receipt.duplicate}));
        }
        let noun = self.noun();
        output::line(match (receipt.id, receipt.duplicate) {
            (0, _) => format!("pushed 1 {noun}"),
            (id, false) => format!("pushed {noun} {id}"),
            (id, true) => format!("dropped as a duplicate of {noun} {id}"),
        })
    }

    /// What the output calls the things that are pushed.
    fn noun(&self) -> &'static str {
        if self.timer.timer().is_some() { "timer" } else { "event" }
    }

    async fn producer(&self) -> Result<Producer> {
        let acks = match self.acks {
            Acks::None => keylane::Acks::None,
            Acks::Leader => keylane::Acks::Leader,
            Acks::Quorum => keylane::Acks::Quorum,
            Acks::All => keylane::Acks::All,
        };
        let producer = self.connection.connect_with_wait().await?.producer(&self.queue).acks(acks);
        let producer = producer.retry_refused(self.wait).delivery_timeout(self.timeout);
        Ok(producer.stop_on_failure(true).build())
    }

    /// Builds an event with the type, delay, timer and headers from the flags. `--key` overrides `key`.
    fn event(&self, key: String, payload: Bytes) -> Event {
        let mut event = Event::new(self.key.clone().unwrap_or(key), payload);
        if let Some(event_type) = &self.event_type {
            event = event.event_type(event_type);
        }
        if let Some(delay) = self.delay {
            event = event.delay(delay);
        }
        if let Some(timer) = self.timer.timer() {
            event = event.timer(timer);
        }
        self.header.iter().fold(event, |event, (name, value)| event.header(name, value))
    }
}
