//! Pushing a file: one thread reads and sends rows, while a task counts what becomes of them.
//!
//! The thread may block on its input for ever, so the task decides when the push is over.

use std::{
    io::{self, IsTerminal},
    ops::RangeInclusive,
    sync::Arc,
    thread,
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use keylane::{Confirmation, Producer, Stop};
use keylane_core::limits::UNCOUNTED_ROWS;
use tokio::{runtime::Handle, sync::mpsc};

use super::{
    Args, Source,
    done::Done,
    tally::{End, Tally},
};
use crate::cli::{exit::Exit, input, output, text};

/// What the thread tells the task, in the input's order.
enum Step {
    Sent { lines: RangeInclusive<u64>, confirmation: Confirmation },
    Skipped(input::Error),
    Note(String),
    End(End),
}

pub async fn run(args: Args) -> Result<()> {
    let source = Source::open(args.file.as_deref())?;
    if args.file.is_none() && io::stdin().is_terminal() {
        return Err(Exit::Invalid.because("name a FILE, pipe rows in, or give --data"));
    }
    let done = args.rows.except.as_deref().map(Done::load).transpose()?.unwrap_or_default();
    let producer = args.producer().await?;
    let stop = Stop::on_signals()?;
    let progress = progress_bar(source.bytes);
    let mut tally = Tally::new(source.name, &args, done.clone());

    let args = Arc::new(args);
    let (steps, mut received) = mpsc::channel(UNCOUNTED_ROWS);
    let feeder = Feeder { args: args.clone(), done, producer, steps };
    let (runtime, input) = (Handle::current(), progress.wrap_read(source.read));
    thread::spawn(move || runtime.block_on(feeder.run(input)));

    let mut batch = Vec::new();
    loop {
        tokio::select! {
            biased;
            // The rows that are under way are still counted, so that the user can go on exactly.
            () = stop.draining(), if !received.is_closed() => received.close(),
            count = received.recv_many(&mut batch, UNCOUNTED_ROWS / 16) => if count == 0 { break },
        }
        for step in batch.drain(..) {
            match step {
                Step::Sent { lines, confirmation } if confirmation.is_ready() => {
                    tally.count(lines, confirmation.await);
                }
                Step::Sent { lines, confirmation } => tokio::select! {
                    outcome = confirmation => tally.count(lines, outcome),
                    () = stop.cancelled() => return Err(tally.abandon()),
                },
                Step::Skipped(error) => {
                    tally.skipped += 1;
                    progress.suspend(|| output::note(format_args!("warning: left out {error}")));
                }
                Step::Note(note) => progress.suspend(|| output::note(format_args!("note: {note}"))),
                Step::End(end) => tally.end = Some(end),
            }
        }
        if tally.has_failed() {
            received.close();
        }
        progress.set_message(text::count(tally.pushed, "event"));
    }
    progress.finish_and_clear();
    tally.report(&args)
}

/// Drawn only if standard error is a terminal.
fn progress_bar(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{bar:30} {percent:>3}%  {msg}  {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read  {msg}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

struct Feeder {
    args: Arc<Args>,
    done: Done,
    producer: Producer,
    steps: mpsc::Sender<Step>,
}

impl Feeder {
    /// Ends early once the task has stopped listening.
    async fn run(self, input: impl io::Read + 'static) -> Option<()> {
        let mut reader = match input::Reader::open(input, self.args.input.clone()) {
            Ok(reader) => reader,
            Err(error) => return self.steps.send(Step::End(End::Bad(error))).await.ok(),
        };
        loop {
            let row = reader.next();
            for note in std::mem::take(&mut reader.notes) {
                self.steps.send(Step::Note(note)).await.ok()?;
            }
            // Taken first, so that no row is sent whose outcome the task would not wait for.
            let place = self.steps.reserve().await.ok()?;
            let step = match row {
                Some(Ok(row)) if self.done.has(row.line) => continue,
                Some(Ok(row)) => self.send(row).await,
                Some(Err(error)) => self.bad(error),
                None => Step::End(End::Complete),
            };
            let last = matches!(step, Step::End(_));
            place.send(step);
            if last {
                return None;
            }
        }
    }

    async fn send(&self, row: input::Row) -> Step {
        let input::Row { line, last_line, key, event_type, dedup_id, payload } = row;
        let mut event = self.args.event(key, payload.into());
        if !dedup_id.is_empty() {
            event = event.dedup_id(dedup_id);
        }
        if !event_type.is_empty() {
            event = event.event_type(event_type);
        }
        if let Err(error) = event.check() {
            return self.bad(input::Error::BadRow { line, cause: error.to_string() });
        }
        match self.producer.send(event).await {
            Ok(confirmation) => Step::Sent { lines: line..=last_line, confirmation },
            Err(error) => Step::End(End::Unsent { line, error }),
        }
    }

    fn bad(&self, error: input::Error) -> Step {
        match error {
            input::Error::BadRow { .. } if self.args.rows.skip_bad_rows => Step::Skipped(error),
            _ => Step::End(End::Bad(error)),
        }
    }
}
