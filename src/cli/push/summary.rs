//! Counts the results of a file's rows, and tells the user how to resume a push that stopped.

use std::ops::RangeInclusive;

use anyhow::Result;
use keylane::{Error, ErrorKind, Receipt};
use serde_json::json;

use super::{Args, line_set::LineSet};
use crate::{
    cli::{exit::Exit, input, output},
    text::{count, shell_quote},
};

/// Why the push ended.
pub enum End {
    Complete,
    Bad(input::Error),
    Failed { line: u64, error: Error },
}

#[derive(Default)]
pub struct Summary {
    source: String,
    pub pushed: u64,
    duplicates: u64,
    pub skipped: u64,
    /// The first reason to end. It stays `None` if a signal stops the push.
    pub end: Option<End>,
    /// How many rows after the failed one were stored, and how many have an unknown result.
    stored_later: u64,
    unknown_later: u64,
    /// The lines that were stored after a failed row, by this push or by those that it resumes.
    pushed_lines: LineSet,
    /// The line to resume from if the push stops now.
    next_line: u64,
}

impl Summary {
    pub fn new(source: String, args: &Args, pushed_lines: LineSet) -> Self {
        let next_line = args.input.from_line.unwrap_or(1);
        Self { source, pushed_lines, next_line, ..Self::default() }
    }

    pub fn record(&mut self, lines: RangeInclusive<u64>, outcome: Result<Receipt, Error>) {
        match outcome {
            Ok(_) if self.end.is_some() => {
                self.stored_later += 1;
                self.pushed_lines.add(lines);
            }
            Err(error) if self.end.is_some() => {
                self.unknown_later += u64::from(error.fate_unknown())
            }
            Ok(receipt) => {
                self.duplicates += u64::from(receipt.duplicate);
                self.pushed += u64::from(!receipt.duplicate);
                self.next_line = lines.end() + 1;
            }
            Err(error) => self.end = Some(End::Failed { line: *lines.start(), error }),
        }
    }

    /// Prints the summary. Fails unless every row was pushed or skipped.
    pub fn report(mut self, args: &Args) -> Result<()> {
        let before = format!("{} went in before it", count(self.pushed, "event"));
        let (exit, message) = match self.end.take() {
            Some(End::Complete) => return self.print(args),
            Some(End::Bad(input::Error::Unusable(cause))) => (Exit::BadInput, cause),
            Some(End::Bad(
                ref error @ (input::Error::BadRow { line, .. } | input::Error::Fatal { line, .. }),
            )) => {
                let mut advice = format!("fix it and go on with --from-line {line}");
                if matches!(error, input::Error::BadRow { .. }) {
                    advice.push_str(", or add --skip-bad-rows to that");
                }
                (Exit::BadInput, format!("{error}; {before}; {advice}"))
            }
            Some(End::Failed { line, error }) => {
                let advice = self.resume_advice(line, &error, args);
                (error.kind().into(), format!("line {line}: {error}; {before}; {advice}"))
            }
            None => (Exit::Interrupted, self.stopped()),
        };
        Err(exit.error(format!("{}: {message}", self.source)))
    }

    /// The error after a second signal, when the push does not wait for the rows in flight.
    pub fn abort_error(&self) -> anyhow::Error {
        let (source, stopped) = (&self.source, self.stopped());
        Exit::Interrupted
            .error(format!("{source}: {stopped}, which may repeat rows that were under way"))
    }

    fn stopped(&self) -> String {
        let events = count(self.pushed, "event");
        format!("stopped after {events}; go on with --from-line {}", self.next_line)
    }

    fn resume_advice(&self, line: u64, error: &Error, args: &Args) -> String {
        use ErrorKind::{KeyFull, QueueFull, ServerFull};
        let mut advice = format!("go on with --from-line {line}");
        let mut repeats = self.unknown_later + u64::from(error.fate_unknown());
        if self.stored_later > 0 {
            match self.pushed_lines.save() {
                Ok(path) => advice.push_str(&format!(
                    " --except {} (it lists {} that went in meanwhile)",
                    shell_quote(&path.to_string_lossy()),
                    count(self.stored_later, "later row")
                )),
                Err(_) => repeats += self.stored_later,
            }
        } else if let Some(path) = &args.rows.except {
            advice.push_str(&format!(" --except {}", shell_quote(&path.to_string_lossy())));
        }
        if !args.wait && matches!(error.kind(), QueueFull | KeyFull | ServerFull) {
            advice.push_str(", and --wait to wait for room");
        }
        if repeats > 0 && args.input.dedup_field.is_none() {
            advice.push_str(&format!("; that may repeat up to {}", count(repeats, "row")));
        }
        advice
    }

    fn print(&self, args: &Args) -> Result<()> {
        let Self { pushed, duplicates, skipped, .. } = *self;
        if args.output.json {
            return output::json(
                &json!({"pushed": pushed, "duplicates": duplicates, "skipped": skipped}),
            );
        }
        let mut line = format!("pushed {} to queue {:?}", count(pushed, args.noun()), args.queue);
        if duplicates > 0 {
            line.push_str(&format!(", and dropped {}", count(duplicates, "duplicate")));
        }
        if skipped > 0 {
            line.push_str(&format!(", and left out {}", count(skipped, "bad row")));
        }
        if pushed + duplicates + skipped == 0 {
            line.push_str(&format!(": {} has no rows", self.source));
            line.extend(args.input.from_line.map(|from| format!(" from line {from} on")));
        }
        output::line(line)
    }
}
