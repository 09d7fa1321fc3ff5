//! The error for a request that was not carried out. Its message tells the user what to do next.

use std::time::Duration;

use crate::catalog::CatalogError;
use crate::limits::SHARDS;

/// Mirrors `ErrorCode` in `error.proto`, which describes each code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Invalid,
    QueueNotFound,
    QueueExists,
    QueueFull,
    KeyFull,
    KeyBanned,
    BehindRefused,
    OutOfSequence,
    ServerFull,
    Unavailable,
    /// The request was routed as if the queue had not grown, and had no effect. Clients see `Unavailable`.
    Misrouted,
    NotFound,
    Evicted,
    Damaged,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
    /// Set if the same request may succeed later.
    pub retry_after: Option<Duration>,
}

impl Refusal {
    /// The default for `retry_after`.
    pub const RETRY: Duration = Duration::from_millis(100);

    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let transient = matches!(
            code,
            Code::QueueFull
                | Code::KeyFull
                | Code::BehindRefused
                | Code::ServerFull
                | Code::Unavailable
                | Code::Misrouted
                | Code::Evicted
        );
        Self { code, message: message.into(), retry_after: transient.then_some(Self::RETRY) }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::Invalid, message)
    }

    pub fn schedule_exists(queue: &str, name: &str) -> Self {
        Self::invalid(format!(
            "queue {queue:?} has another schedule named {name:?}: remove it first with `keylane schedule delete`"
        ))
    }

    /// The refusal to turn `fan_out` on while events wait for workers.
    pub fn has_backlog(queue: &str) -> Self {
        Self::invalid(format!(
            "queue {queue:?} has unfinished events, and with fan_out it would have no workers for them: let its \
             workers finish them first, or purge it"
        ))
    }

    pub fn fans_out(queue: &str) -> Self {
        Self::invalid(format!(
            "queue {queue:?} has fan_out, so it has no workers: work on one of its targets, which `keylane queue show` lists"
        ))
    }

    /// Checks that a queue with `now` shards can be given `wanted`.
    pub fn check_shards(queue: &str, now: u32, wanted: u32) -> Result<(), Self> {
        if wanted.is_multiple_of(now) {
            return Ok(());
        }
        let remedy = match wanted.next_multiple_of(now.max(1)).max(2 * now) {
            _ if wanted < now => format!("keep shards = {now}"),
            next @ ..=SHARDS => format!("choose a multiple of {now}, such as {next}"),
            _ if 2 * now <= SHARDS => format!("choose a multiple of {now}, up to {SHARDS}"),
            _ => "make a new queue".into(),
        };
        Err(Self::invalid(format!(
            "queue {queue:?} has {now} shards, and can only grow by splitting each, so it cannot have {wanted}: {remedy}"
        )))
    }

    pub fn misrouted(queue: &str) -> Self {
        Self::new(Code::Misrouted, format!("queue {queue:?} is getting more shards: try again"))
    }

    pub fn no_queue(name: &str) -> Self {
        let message = format!(
            "there is no queue {name:?}: see `keylane queue list`, or make it with `keylane queue create`"
        );
        Self::new(Code::QueueNotFound, message)
    }
}

impl From<CatalogError> for Refusal {
    fn from(error: CatalogError) -> Self {
        match error {
            CatalogError::Superseded => Self::new(Code::Unavailable, error.to_string()),
            CatalogError::NoShards => Self::invalid(error.to_string()),
        }
    }
}
