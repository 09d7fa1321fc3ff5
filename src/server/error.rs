//! Why a server did not start, or stopped by itself.

use std::io;

/// Why a server did not start, or stopped by itself. Each is one line that names the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or a file that it names cannot be used.
    #[error("{0}")]
    Config(String),
    /// An address cannot be listened on.
    #[error("{0}")]
    Listen(String),
    /// The data directory is locked or damaged, or a write to it failed.
    #[error("{0}")]
    Data(String),
}

impl Error {
    /// `flag` is the setting that `address` came from.
    pub(super) fn listen(address: &str, flag: &str, cause: &io::Error) -> Self {
        let (cause, remedy) = match cause.kind() {
            io::ErrorKind::AddrInUse => {
                ("the port is in use".into(), "stop the program that has it, or pick another with")
            }
            io::ErrorKind::AddrNotAvailable => {
                ("this machine has no such address".into(), "name one of its own with")
            }
            io::ErrorKind::PermissionDenied => (cause.to_string(), "pick a port above 1023 with"),
            _ => (cause.to_string(), "give HOST:PORT to"),
        };
        Self::Listen(format!("cannot listen on {address:?}: {cause}; {remedy} {flag}"))
    }
}

impl From<crate::raft::Error> for Error {
    fn from(error: crate::raft::Error) -> Self {
        Self::Data(error.to_string())
    }
}
