//! The errors of storage.

use std::io;

use super::Damage;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}: stop the server and run `keylane data verify`")]
    Damaged(Damage),
    /// The disk is full. Nothing was lost, and the call may be retried.
    #[error("the disk that holds {0} is full: free some space")]
    Full(String),
    /// A sync or a write of the log failed. The contents of the disk are unknown until the store is opened again.
    #[error("storage has stopped because {0}: check the disk, then restart the server")]
    Stopped(String),
    #[error("cannot use {file}: {cause}")]
    Io { file: String, cause: String },
    /// The request or the directory is not acceptable. Nothing was changed.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn closed() -> Self {
        Self::Stopped("it was closed".into())
    }

    /// Wraps an I/O error on `file`, and recognizes a full disk.
    pub fn io(file: String, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full(file),
            _ => match cause.downcast::<Self>() {
                Ok(ours) => ours,
                Err(cause) => Self::Io { file, cause: cause.to_string() },
            },
        }
    }
}

impl From<Damage> for Error {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
