//! Pushes the rows of a file. A thread reads and sends the rows, and a task counts their results.
//!
//! The thread can block on its input for ever, so it is the task that decides when the push ends.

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
    Args,
    line_set::LineSet,
    summary::{End, Summary},
};
use crate::{
    cli::{exit::Exit, file::InputFile, input, output},
    text,
};

/// A message from the reading thread to the counting task. They arrive in the input's order.
enum Message {
    Sent { lines: RangeInclusive<u64>, confirmation: Confirmation },
    Skipped(input::Error),
    Note(String),
    End(End),
}

pub async fn run(args: Args) -> Result<()> {
    let file = InputFile::open(args.file.as_deref().unwrap_or("-".as_ref()))?;
    if args.file.is_none() && io::stdin().is_terminal() {
        return Err(Exit::Invalid.error("name a FILE, pipe rows in, or give --data"));
    }
    let pushed_lines =
        args.rows.except.as_deref().map(LineSet::load).transpose()?.unwrap_or_default();
    let producer = args.producer().await?;
    let stop = Stop::on_signals()?;
    let progress = progress_bar(file.size);
    let mut summary = Summary::new(file.name, &args, pushed_lines.clone());

    let args = Arc::new(args);
    let (messages, mut received) = mpsc::channel(UNCOUNTED_ROWS);
    let sender = RowSender { args: args.clone(), pushed_lines, producer, messages };
    let (runtime, input) = (Handle::current(), progress.wrap_read(file.reader));
    thread::spawn(move || runtime.block_on(sender.run(input)));

    let tell = |line| progress.suspend(|| output::stderr_line(line));
    let mut batch = Vec::new();
    loop {
        tokio::select! {
            biased;
            // Rows in flight are still counted, so that the user can resume at the exact line.
            () = stop.draining(), if !received.is_closed() => received.close(),
            count = received.recv_many(&mut batch, UNCOUNTED_ROWS / 16) => if count == 0 { break },
        }
        for message in batch.drain(..) {
            match message {
                Message::Sent { lines, confirmation } if confirmation.is_ready() => {
                    summary.record(lines, confirmation.await);
                }
                Message::Sent { lines, confirmation } => tokio::select! {
                    outcome = confirmation => summary.record(lines, outcome),
                    () = stop.cancelled() => return Err(summary.abort_error()),
                },
                Message::Skipped(error) => {
                    summary.skipped += 1;
                    tell(format!("warning: left out {error}"));
                }
                Message::Note(note) => tell(format!("note: {note}")),
                Message::End(end) => _ = summary.end.get_or_insert(end),
            }
        }
        if summary.end.is_some() {
            received.close();
        }
        progress.set_message(text::count(summary.pushed, "event"));
    }
    progress.finish_and_clear();
    summary.report(&args)
}

/// The bar is drawn only if standard error is a terminal.
fn progress_bar(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{bar:30} {percent:>3}%  {msg}  {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} read  {msg}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

struct RowSender {
    args: Arc<Args>,
    pushed_lines: LineSet,
    producer: Producer,
    messages: mpsc::Sender<Message>,
}

impl RowSender {
    /// Sends every row. Stops early if the counting task closes the channel.
    async fn run(self, input: impl io::Read + 'static) -> Option<()> {
        let mut reader = match input::Reader::open(input, self.args.input.clone()) {
            Ok(reader) => reader,
            Err(error) => return self.messages.send(Message::End(End::Bad(error))).await.ok(),
        };
        loop {
            let row = reader.next();
            for note in std::mem::take(&mut reader.notes) {
                self.messages.send(Message::Note(note)).await.ok()?;
            }
            // Reserve a slot first, so that the task waits for the result of every row that is
            // sent.
            let permit = self.messages.reserve().await.ok()?;
            let message = match row {
                Some(Ok(row)) if self.pushed_lines.contains(row.line) => continue,
                Some(Ok(row)) => self.send(row).await,
                Some(Err(error)) => self.on_error(error),
                None => Message::End(End::Complete),
            };
            let last = matches!(message, Message::End(_));
            permit.send(message);
            if last {
                return None;
            }
        }
    }

    async fn send(&self, row: input::Row) -> Message {
        let input::Row { line, last_line, key, event_type, dedup_id, payload } = row;
        let mut event = self.args.event(key, payload.into());
        if !dedup_id.is_empty() {
            event = event.dedup_id(dedup_id);
        }
        if !event_type.is_empty() {
            event = event.event_type(event_type);
        }
        if let Err(error) = event.check() {
            return self.on_error(input::Error::BadRow { line, cause: error.to_string() });
        }
        match self.producer.send(event).await {
            Ok(confirmation) => Message::Sent { lines: line..=last_line, confirmation },
            Err(error) => Message::End(End::Failed { line, error }),
        }
    }

    fn on_error(&self, error: input::Error) -> Message {
        match error {
            input::Error::BadRow { .. } if self.args.rows.skip_bad_rows => Message::Skipped(error),
            _ => Message::End(End::Bad(error)),
        }
    }
}
