//! The reasons why a replica cannot start, or has stopped.

use std::{io, sync::Arc};

use tokio::sync::SetOnce;

use super::{convert::Malformed, types::Types};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Storage(#[from] keylane_storage::Error),
    /// The checksum is right, but this release cannot interpret the data.
    #[error("{0}: if a newer release of keylane wrote it, run that release")]
    Unreadable(String),
    #[error("{0}")]
    Refused(String),
    #[error("the server has stopped on an internal error: {0}")]
    Internal(String),
}

impl Error {
    pub(super) fn internal(cause: impl ToString) -> Self {
        Self::Internal(cause.to_string())
    }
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

/// The first error that stops a replica. It is kept here because openraft wraps errors in layers of its own text.
#[derive(Clone, Default)]
pub struct FatalError(Arc<SetOnce<Error>>);

impl FatalError {
    /// Stops the replica, and returns the error in the form that openraft expects.
    pub fn set(&self, error: impl Into<Error>) -> io::Error {
        let error = error.into();
        _ = self.0.set(error.clone());
        io::Error::other(error)
    }

    /// Calls [`Self::set`] if `result` is an error.
    pub fn check<T>(&self, result: Result<T, impl Into<Error>>) -> io::Result<T> {
        result.map_err(|error| self.set(error))
    }

    pub fn get(&self) -> Option<Error> {
        self.0.get().cloned()
    }

    pub async fn wait(&self) -> Error {
        self.0.wait().await.clone()
    }
}

/// The error with which a replica stops, and refuses to start, once it has diverged from its group: see `divergence.rs`.
pub(super) fn diverged(shard: u32) -> Error {
    Error::Refused(format!(
        "this node has confirmed changes to shard {shard} that the other nodes have lost, because a \
         disk was rolled back to an old copy: keep this data directory, and follow \"If confirmed \
         events were lost\" in docs/guides/recover-cluster.md"
    ))
}
