//! Why a session of the source ends.

use std::{
    error::Error as _,
    io::{self, ErrorKind},
};

use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    /// PostgreSQL is down, out of reach or too busy. This can end by itself.
    #[error("{0}")]
    Unavailable(String),
    /// The server answers, but TLS or its messages are not as the settings require.
    #[error("{0}")]
    Protocol(String),
    #[error("{0}")]
    Missing(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Database(String),
    #[error("the table has been altered, truncated or made again")]
    Changed,
    #[error("cannot push to Keylane: {0}")]
    Keylane(#[from] keylane::Error),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let cause = error.source().map_or_else(String::new, |cause| format!(": {cause}"));
            let message = format!("PostgreSQL: {error}{cause}");
            return match is_network_failure(&error) {
                true => Self::Unavailable(message),
                false => Self::Protocol(message),
            };
        };
        // The detail is left out, because it may quote a row.
        let (code, message) = (refusal.code(), format!("PostgreSQL: {}", refusal.message()));
        match *code {
            SqlState::INSUFFICIENT_PRIVILEGE => Self::Denied(format!(
                "{message}: grant the role the rights that docs/postgres-source.md lists"
            )),
            SqlState::INVALID_PASSWORD => Self::Denied(format!(
                "{message}: give the right password in PGPASSWORD or --password-file"
            )),
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION => Self::Denied(message),
            SqlState::INVALID_CATALOG_NAME
            | SqlState::INVALID_SCHEMA_NAME
            | SqlState::UNDEFINED_TABLE => Self::Missing(message),
            // PgBouncer has this one code for all its errors, also for a server that is down.
            SqlState::PROTOCOL_VIOLATION => match refusal.message() {
                text if text.contains("authentication failed") || text.contains("no such user") => {
                    Self::Denied(message)
                }
                text if text.contains("no such database") => Self::Missing(message),
                text if POOLER_OUTAGES.iter().any(|words| text.contains(words)) => {
                    Self::Unavailable(message)
                }
                _ => Self::Protocol(message),
            },
            SqlState::LOCK_NOT_AVAILABLE => Self::Unavailable(message),
            _ if PASSING_CLASSES.iter().any(|class| code.code().starts_with(class)) => {
                Self::Unavailable(message)
            }
            _ => Self::Database(message),
        }
    }
}

/// The classes of error codes for a broken connection, a deadlock, a lack of resources, and a server
/// that is starting, stopping or cancelling a statement.
const PASSING_CLASSES: [&str; 4] = ["08", "40", "53", "57"];
/// Words in PgBouncer's errors for a server that is down or busy.
const POOLER_OUTAGES: [&str; 3] = ["server", "timeout", "no more connections"];

/// rustls and the parsers also fail with I/O errors, of the two kinds that are left out here.
fn is_network_failure(error: &tokio_postgres::Error) -> bool {
    let kind = error.source().and_then(|it| it.downcast_ref()).map(io::Error::kind);
    error.is_closed()
        || kind.is_some_and(|it| !matches!(it, ErrorKind::InvalidData | ErrorKind::InvalidInput))
}
