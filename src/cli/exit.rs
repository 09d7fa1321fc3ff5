//! Turns a command's result into its exit status, and an error into one line on standard error.

use std::process::ExitCode;

use keylane::{ErrorKind, server};

use super::output::{self, ClosedPipe};

/// The exit statuses of a command that failed. Scripts rely on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Failed = 1,
    Invalid = 2,
    Unreachable = 3,
    NotFound = 4,
    Exists = 5,
    Refused = 6,
    Denied = 7,
    BadInput = 8,
    Unconfirmed = 9,
    Interrupted = 130,
}

pub const HELP: &str = "\
Exit statuses:
    0  success
    1  a failure that is not listed here
    2  an argument or setting is wrong, or over its limit
    3  the server cannot be reached, or cannot serve now
    4  there is no such queue, event, worker, schedule or dead letter
    5  the queue exists already
    6  the queue, key or server is full, or the key is banned
    7  the token is missing or wrong, or lacks the right
    8  the input cannot be read, or has a bad row
    9  the command was not confirmed, and changed nothing
  130  a signal stopped the command before it was done";

/// An error with an explicit exit status.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ExitError {
    exit: Exit,
    message: String,
}

impl Exit {
    /// Makes an error that ends the command with this status.
    pub fn error(self, message: impl Into<String>) -> anyhow::Error {
        ExitError { exit: self, message: message.into() }.into()
    }

    /// The exit status for `error`. It is [`Exit::Failed`] if no cause implies another.
    pub fn of(error: &anyhow::Error) -> Self {
        let known = error.chain().find_map(|cause| {
            if let Some(server::Error::Config(_)) = cause.downcast_ref() {
                return Some(Self::Invalid);
            }
            match cause.downcast_ref::<ExitError>() {
                Some(failure) => Some(failure.exit),
                None => Some(cause.downcast_ref::<keylane::Error>()?.kind().into()),
            }
        });
        known.unwrap_or(Self::Failed)
    }
}

impl From<ErrorKind> for Exit {
    fn from(kind: ErrorKind) -> Self {
        use ErrorKind::*;
        match kind {
            Invalid | Config => Self::Invalid,
            Unavailable | TimedOut => Self::Unreachable,
            QueueNotFound | NotFound => Self::NotFound,
            QueueExists => Self::Exists,
            QueueFull | KeyFull | KeyBanned | BehindRefused | ServerFull => Self::Refused,
            Unauthenticated | Forbidden => Self::Denied,
            _ => Self::Failed,
        }
    }
}

pub(super) fn report(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader needs no more output, as with `| head`.
        Err(error) if error.is::<ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) => {
            output::stderr_line(format_args!("error: {error:#}"));
            ExitCode::from(Exit::of(&error) as u8)
        }
    }
}
