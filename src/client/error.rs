//! The SDK's error type, and the conversion of a gRPC status to it.

use std::{error::Error as _, fmt, sync::Arc, time::Duration};

use keylane_core::limits::LONGEST_DURATION;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::proto::{self as pb, ErrorCode};

/// The error type that serializers and interceptors return.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Something is missing, malformed or over its limit.
    Invalid,
    /// There is no such queue.
    QueueNotFound,
    /// A queue with this name already exists.
    QueueExists,
    /// The queue is at one of its limits.
    QueueFull,
    /// The key's lane is at one of its limits.
    KeyFull,
    /// The key is banned, so its pushes are refused.
    KeyBanned,
    /// An earlier event of the same key or source failed, and this one may not overtake it.
    BehindRefused,
    /// The batch's number does not follow the last one that the server has from this producer.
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
    /// The token does not have the right that this call needs.
    Forbidden,
    /// An address, a certificate or an option of the client is unusable.
    Config,
    /// There was no answer in time.
    TimedOut,
    /// The producer has been closed, by the program or by `stop_on_failure`. Or the handler that would
    /// emit has returned.
    Closed,
    /// Any other cause. See the message.
    Other,
}

/// An error from the server or the SDK. Its text says what to do about it. Cheap to clone.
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
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            retry_after: None,
            fate_unknown: false,
            from_server: false,
        }))
    }

    fn with(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// The cause, for programs to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// How long the server asks the client to wait before retrying.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// Whether the same call may succeed later. Check [`fate_unknown`](Self::fate_unknown) first.
    pub fn is_retryable(&self) -> bool {
        let overloaded = self.kind() == ErrorKind::ServerFull && !self.is_from_server();
        self.0.retry_after.is_some() || self.is_outage() || overloaded
    }

    /// Whether the event or change may have been stored despite the error. If false, it was not.
    pub fn fate_unknown(&self) -> bool {
        self.0.fate_unknown
    }

    /// Whether the call failed because no server could serve it, rather than being refused.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut)
    }

    /// Whether the error came from Keylane, rather than from the network or a proxy.
    pub(super) fn is_from_server(&self) -> bool {
        self.0.from_server
    }

    pub(super) fn with_unknown_fate(self) -> Self {
        self.with(|details| details.fate_unknown = true)
    }

    /// Converts the server's reason for refusing one event of a push.
    pub(super) fn from_refusal(refusal: pb::Error) -> Self {
        Self::new(kind_of(refusal.code()), refusal.message).with(|details| {
            details.retry_after = refusal.retry_after.map(super::from_wire);
            details.from_server = true;
        })
    }

    /// Converts the status of a failed call to `address`.
    pub(super) fn from_status(status: &Status, address: &str) -> Self {
        // A status has a source only if tonic created it locally, from a transport error.
        if let Some(source) = status.source() {
            let message = format!(
                "the connection to {address} broke ({}): check that Keylane runs there, and that \
                 the TLS settings match",
                root_cause(source)
            );
            return Self::new(ErrorKind::Unavailable, message);
        }
        let details = status.get_error_details();
        let code = details
            .error_info()
            .filter(|info| info.domain == "keylane")
            .and_then(|info| ErrorCode::from_str_name(&format!("ERROR_CODE_{}", info.reason)));
        let error = match code {
            Some(code) => Self::new(kind_of(code), status.message()),
            None if status.code() == Code::Unimplemented => Self::new(
                ErrorKind::Other,
                format!(
                    "{address} does not know this call ({}): check that this is Keylane's API port (7420 by \
                     default), and that the server is recent enough",
                    status.message()
                ),
            ),
            None => Self::new(
                guess_kind(status.code()),
                format!("{address} answered {:?}: {}", status.code(), status.message()),
            ),
        };
        let retry_after = details.retry_info().and_then(|info| info.retry_delay);
        error.with(|details| {
            details.retry_after = retry_after.map(|delay| delay.min(LONGEST_DURATION));
            details.from_server = code.is_some();
        })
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

/// Readable, because this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// The innermost cause of an error. The outer layers only say "transport error".
pub(super) fn root_cause(mut error: &(dyn std::error::Error + 'static)) -> String {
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

/// Classifies a status that has no Keylane details, which comes from gRPC itself or a proxy.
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
