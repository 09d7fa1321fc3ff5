//! What became of a file's rows, and how to go on if not all went in.

use std::ops::RangeInclusive;

use anyhow::Result;
use keylane::{Error, ErrorKind, Receipt};
use serde_json::json;

use super::{Args, done::Done};
use crate::cli::{
    exit::Exit,
    input, output,
    text::{count, shell_word},
};

/// Why reading ended.
pub enum End {
    Complete,
    Bad(input::Error),
    Unsent { line: u64, error: Error },
}

#[derive(Default)]
pub struct Tally {
    source: String,
    pub pushed: u64,
    duplicates: u64,
    pub skipped: u64,
    /// `None` if a signal or a failure came first.
    pub end: Option<End>,
    /// The first row that failed.
    failure: Option<(u64, Error)>,
    /// Rows behind that one that were under way, and were stored, or may have been.
    stored_later: u64,
    unknown_later: u64,
    /// The lines of those that were, in this push and in those that it goes on from.
    done: Done,
    /// Where to go on if the push ends now.
    next_line: u64,
}

impl Tally {
    pub fn new(source: String, args: &Args, done: Done) -> Self {
        Self { source, done, next_line: args.input.from_line.unwrap_or(1), ..Self::default() }
    }

    pub fn count(&mut self, lines: RangeInclusive<u64>, outcome: Result<Receipt, Error>) {
        match outcome {
            Ok(_) if self.has_failed() => {
                self.stored_later += 1;
                self.done.add(lines);
            }
            Err(error) if self.has_failed() => {
                self.unknown_later += u64::from(error.fate_unknown())
            }
            Ok(receipt) => {
                self.duplicates += u64::from(receipt.duplicate);
                self.pushed += u64::from(!receipt.duplicate);
                self.next_line = lines.end() + 1;
            }
            Err(error) => self.failure = Some((*lines.start(), error)),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Prints the outcome, and fails unless every row was dealt with.
    pub fn report(mut self, args: &Args) -> Result<()> {
        let end = match self.failure.take() {
            Some((line, error)) => Some(End::Unsent { line, error }),
            None => self.end.take(),
        };
        let before = format!("{} went in before it", count(self.pushed, "event"));
        let (exit, message) = match end {
            Some(End::Complete) => return self.print(args),
            Some(End::Bad(input::Error::Unusable(cause))) => (Exit::BadInput, cause),
            Some(End::Bad(input::Error::BadRow { line, cause })) => (
                Exit::BadInput,
                format!(
                    "line {line}: {cause}; {before}; fix it and go on with --from-line {line}, or \
                     add --skip-bad-rows to that"
                ),
            ),
            Some(End::Bad(input::Error::Fatal { line, cause })) => (
                Exit::BadInput,
                format!("line {line}: {cause}; {before}; fix it and go on with --from-line {line}"),
            ),
            Some(End::Unsent { line, error }) => {
                let how = self.how_to_go_on(line, &error, args);
                (error.kind().into(), format!("line {line}: {error}; {before}; {how}"))
            }
            None => {
                let (events, line) = (count(self.pushed, "event"), self.next_line);
                (
                    Exit::Interrupted,
                    format!("stopped after {events}; go on with --from-line {line}"),
                )
            }
        };
        Err(exit.because(format!("{}: {message}", self.source)))
    }

    /// The error for a push that is not allowed to wait for the rows under way.
    pub fn abandon(&self) -> anyhow::Error {
        Exit::Interrupted.because(format!(
            "{}: stopped after {}; go on with --from-line {}, which may repeat rows that were under way",
            self.source,
            count(self.pushed, "event"),
            self.next_line
        ))
    }

    fn how_to_go_on(&self, line: u64, error: &Error, args: &Args) -> String {
        use ErrorKind::{KeyFull, QueueFull, ServerFull};
        let mut how = format!("go on with --from-line {line}");
        let mut repeats = self.unknown_later + u64::from(error.fate_unknown());
        if self.stored_later > 0 {
            match self.done.save() {
                Ok(path) => how.push_str(&format!(
                    " --except {} (it lists {} that went in meanwhile)",
                    shell_word(&path.to_string_lossy()),
                    count(self.stored_later, "later row")
                )),
                Err(_) => repeats += self.stored_later,
            }
        } else if let Some(path) = &args.rows.except {
            how.push_str(&format!(" --except {}", shell_word(&path.to_string_lossy())));
        }
        if !args.wait && matches!(error.kind(), QueueFull | KeyFull | ServerFull) {
            how.push_str(", and --wait to wait for room");
        }
        if repeats > 0 && args.input.dedup_field.is_none() {
            how.push_str(&format!("; that may repeat up to {}", count(repeats, "row")));
        }
        how
    }

    fn print(&self, args: &Args) -> Result<()> {
        let Self { pushed, duplicates, skipped, .. } = *self;
        if args.output.json {
            return output::json(
                &json!({"pushed": pushed, "duplicates": duplicates, "skipped": skipped}),
            );
        }
        let mut line = format!("pushed {} to queue {:?}", count(pushed, "event"), args.queue);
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
