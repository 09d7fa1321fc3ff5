//! Why a node cannot start, or has stopped.

use std::io;

use super::{convert::Malformed, types::Types};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Storage(#[from] keylane_storage::Error),
    /// The bytes are as they were written, and yet make no sense.
    #[error("{0}: if a newer release of keylane wrote it, run that release")]
    Unreadable(String),
    #[error("{0}")]
    Refused(String),
    #[error("the server has stopped on an internal error: {0}")]
    Internal(String),
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Self::Unreadable(malformed.to_string())
    }
}

impl From<openraft::errors::Fatal<Types>> for Error {
    fn from(fatal: openraft::errors::Fatal<Types>) -> Self {
        Self::Internal(fatal.to_string())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(panic: tokio::task::JoinError) -> Self {
        Self::Internal(panic.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Keeps the first cause of a stop. What passes through openraft comes out as a nest of messages.
#[derive(Clone, Default)]
pub struct Alarm(tokio::sync::watch::Sender<Option<Error>>);

impl Alarm {
    /// Stops the node, and returns the error in the form that openraft takes.
    pub fn raise(&self, error: impl Into<Error>) -> io::Error {
        let error = error.into();
        self.0.send_modify(|first| _ = first.get_or_insert_with(|| error.clone()));
        error.into()
    }

    pub fn cause(&self) -> Option<Error> {
        self.0.borrow().clone()
    }

    pub async fn raised(&self) -> Error {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
        self.cause().expect("an alarm is never taken back")
    }
}
