//! Why a session of the source ends.

use std::error::Error as _;

use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    Unreachable(String),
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
            return Self::Unreachable(format!("PostgreSQL: {error}{cause}"));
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
            SqlState::CANNOT_CONNECT_NOW | SqlState::TOO_MANY_CONNECTIONS => {
                Self::Unreachable(message)
            }
            _ => Self::Database(message),
        }
    }
}
