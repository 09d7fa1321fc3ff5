//! The client's one error type, and how a gRPC status becomes one.

use std::{error::Error as _, fmt, sync::Arc, time::Duration};

use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::proto::{self as pb, ErrorCode};

/// Any error, as serializers and interceptors return them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Something is missing, malformed or over its limit.
    Invalid,
    /// There is no such queue.
    QueueNotFound,
    /// A queue has this name already.
    QueueExists,
    /// The queue is at one of its limits.
    QueueFull,
    /// The key's lane is at one of its limits.
    KeyFull,
    /// The key's pushes are refused.
    KeyBanned,
    /// An earlier event of the same key or source failed, and this one may not overtake it.
    BehindRefused,
    /// The server does not know the producer's earlier batches.
    OutOfSequence,
    /// The server is out of disk or memory, or at a limit of its own.
    ServerFull,
    /// No server can be reached, or none can serve now.
    Unavailable,
    /// There is no such worker or dead letter.
    NotFound,
    /// The server closed this worker's stream.
    Evicted,
    /// Stored data fails its checksum.
    Damaged,
    /// The token is missing or wrong.
    Unauthenticated,
    /// The token lacks the right.
    Forbidden,
    /// An address, a certificate or an option of the client is unusable.
    Config,
    /// There was no answer in time.
    TimedOut,
    /// The producer has been closed, or has stopped at a failure.
    Closed,
    /// Anything else. The message says what.
    Other,
}

/// What happened, to what, and what to do about it. Cheap to clone.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    retry_after: Option<Duration>,
    fate_unknown: bool,
    from_server: bool,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details {
            kind,
            message,
            retry_after: None,
            fate_unknown: false,
            from_server: false,
        }))
    }

    /// The cause, for programs.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// How long the server asks to wait before trying again.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// Whether the same call may succeed later. See [`fate_unknown`](Self::fate_unknown) first.
    pub fn is_retryable(&self) -> bool {
        let overloaded = self.kind() == ErrorKind::ServerFull && !self.is_from_server();
        self.0.retry_after.is_some() || self.is_outage() || overloaded
    }

    /// Whether the event or change may have been stored all the same. If false, it was not.
    pub fn fate_unknown(&self) -> bool {
        self.0.fate_unknown
    }

    /// Whether a call that ended with this went unanswered, as opposed to being refused.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut)
    }

    /// Whether Keylane itself said this, and not the network or a proxy.
    pub(super) fn is_from_server(&self) -> bool {
        self.0.from_server
    }

    pub(super) fn with_unknown_fate(mut self) -> Self {
        Arc::make_mut(&mut self.0).fate_unknown = true;
        self
    }

    /// Why one event of a push was refused.
    pub(super) fn from_refusal(refusal: pb::Error) -> Self {
        Self(Arc::new(Details {
            kind: kind_of(refusal.code()),
            message: refusal.message,
            retry_after: refusal.retry_after.map(super::from_wire),
            fate_unknown: false,
            from_server: true,
        }))
    }

    /// The error that a call to `address` ended with.
    pub(super) fn from_status(status: &Status, address: &str) -> Self {
        // Only a status that was made on this side, from a transport error, has a source.
        if let Some(source) = status.source() {
            let message = format!(
                "the connection to {address} broke ({}): check that Keylane runs there, and that \
                 the TLS settings match",
                root_cause(source)
            );
            return Self::new(ErrorKind::Unavailable, message);
        }
        let details = status.get_error_details();
        let named = details
            .error_info()
            .filter(|info| info.domain == "keylane")
            .and_then(|info| ErrorCode::from_str_name(&format!("ERROR_CODE_{}", info.reason)));
        let (kind, message) = match named {
            Some(code) => (kind_of(code), status.message().to_owned()),
            None => (
                guess_kind(status.code()),
                format!("{address} answered {:?}: {}", status.code(), status.message()),
            ),
        };
        let retry_after = details.retry_info().and_then(|info| info.retry_delay);
        let retry_after = retry_after.map(|wait| wait.min(keylane_core::limits::LONGEST_DURATION));
        let from_server = named.is_some();
        Self(Arc::new(Details { kind, message, retry_after, fate_unknown: false, from_server }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if self.0.fate_unknown {
            f.write_str(" (it may or may not have been stored)")?;
        }
        Ok(())
    }
}

/// Reads well as the last words of a `main` that returns it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// The innermost cause: the layers around it only say "transport error".
pub(super) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

fn kind_of(code: ErrorCode) -> ErrorKind {
    match code {
        ErrorCode::Unspecified => ErrorKind::Other,
        ErrorCode::Invalid => ErrorKind::Invalid,
        ErrorCode::QueueNotFound => ErrorKind::QueueNotFound,
        ErrorCode::QueueExists => ErrorKind::QueueExists,
        ErrorCode::QueueFull => ErrorKind::QueueFull,
        ErrorCode::KeyFull => ErrorKind::KeyFull,
        ErrorCode::KeyBanned => ErrorKind::KeyBanned,
        ErrorCode::BehindRefused => ErrorKind::BehindRefused,
        ErrorCode::OutOfSequence => ErrorKind::OutOfSequence,
        ErrorCode::ServerFull => ErrorKind::ServerFull,
        ErrorCode::Unavailable => ErrorKind::Unavailable,
        ErrorCode::NotFound => ErrorKind::NotFound,
        ErrorCode::Evicted => ErrorKind::Evicted,
        ErrorCode::Damaged => ErrorKind::Damaged,
        ErrorCode::Unauthenticated => ErrorKind::Unauthenticated,
        ErrorCode::Forbidden => ErrorKind::Forbidden,
    }
}

/// For a status without Keylane's details: from gRPC itself, or from a proxy.
fn guess_kind(code: Code) -> ErrorKind {
    match code {
        Code::InvalidArgument | Code::OutOfRange => ErrorKind::Invalid,
        Code::Unauthenticated => ErrorKind::Unauthenticated,
        Code::PermissionDenied => ErrorKind::Forbidden,
        Code::ResourceExhausted => ErrorKind::ServerFull,
        Code::DataLoss => ErrorKind::Damaged,
        Code::Unavailable
        | Code::Cancelled
        | Code::Unknown
        | Code::Internal
        | Code::Aborted
        | Code::DeadlineExceeded => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    }
}
