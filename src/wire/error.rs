//! The error that a call ends with, as `error.proto` describes it.

use std::{collections::HashMap, ops::Deref, time::Duration};

use keylane_core::{
    ledger::{Code, Refusal},
    limits::REQUEST_BYTES,
};
use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use super::field;
use crate::proto::{self, ErrorCode};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The entry in an error's metadata that tells another node about [`Code::Misrouted`].
const MISROUTED: &str = "misrouted";

/// A gRPC status. It is a type of its own so that `?` can convert the core's [`Refusal`] to it.
#[derive(Clone, Debug)]
pub struct Error(Status);

impl Error {
    /// An error with the details that clients read.
    pub fn new(code: ErrorCode, message: impl Into<String>, retry_after: Option<Duration>) -> Self {
        Self::with_metadata(code, message.into(), retry_after, HashMap::new())
    }

    fn with_metadata(
        code: ErrorCode,
        message: String,
        retry_after: Option<Duration>,
        metadata: HashMap<String, String>,
    ) -> Self {
        use tonic::Code as Grpc;
        let grpc = match code {
            ErrorCode::Unspecified => Grpc::Unknown,
            ErrorCode::Invalid => Grpc::InvalidArgument,
            ErrorCode::QueueNotFound | ErrorCode::NotFound => Grpc::NotFound,
            ErrorCode::QueueExists => Grpc::AlreadyExists,
            ErrorCode::QueueFull | ErrorCode::KeyFull | ErrorCode::ServerFull => {
                Grpc::ResourceExhausted
            }
            ErrorCode::KeyBanned | ErrorCode::BehindRefused | ErrorCode::OutOfSequence => {
                Grpc::FailedPrecondition
            }
            ErrorCode::Unavailable => Grpc::Unavailable,
            ErrorCode::Evicted => Grpc::Aborted,
            ErrorCode::Damaged => Grpc::DataLoss,
            ErrorCode::Unauthenticated => Grpc::Unauthenticated,
            ErrorCode::Forbidden => Grpc::PermissionDenied,
        };
        let reason = code.as_str_name().trim_start_matches("ERROR_CODE_");
        let mut details = ErrorDetails::with_error_info(reason, "keylane", metadata);
        if retry_after.is_some() {
            details.set_retry_info(retry_after);
        }
        Self(Status::with_error_details(grpc, message, details))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Refusal::invalid(message).into()
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Refusal::new(Code::Unavailable, message).into()
    }

    pub fn overloaded(cause: &str) -> Self {
        let message = format!("the server is overloaded ({cause}): try again shortly");
        Refusal::new(Code::ServerFull, message).into()
    }

    /// The error for a stream whose next request cannot be read.
    pub fn unreadable(cause: Status) -> Self {
        if cause.code() != tonic::Code::OutOfRange {
            return Self(cause);
        }
        let limit = REQUEST_BYTES >> 20;
        Self::invalid(format!("a request is over {limit} MiB: send fewer events at once"))
    }

    /// The error for another node's answer that cannot be decoded.
    pub fn unreadable_answer(_: postcard::Error) -> Self {
        Self::invalid("this node cannot read the answer: upgrade it")
    }

    pub fn is_unavailable(&self) -> bool {
        self.code() == tonic::Code::Unavailable
    }

    /// Whether a shard has refused the call with [`Code::Misrouted`].
    pub fn is_misrouted(&self) -> bool {
        self.get_error_details().error_info().is_some_and(|it| it.metadata.contains_key(MISROUTED))
    }

    /// The same error as the result of one event, for the events of a call that failed.
    pub fn for_event(&self) -> proto::Error {
        let details = self.get_error_details();
        let name = details.error_info().map(|info| format!("ERROR_CODE_{}", info.reason));
        let code = name.and_then(|name| ErrorCode::from_str_name(&name));
        let retry_after = details.retry_info().and_then(|info| info.retry_delay);
        proto::Error {
            code: code.unwrap_or(ErrorCode::Unavailable).into(),
            message: self.message().into(),
            retry_after: retry_after.map(field::wire_duration),
        }
    }

    /// The same error for a shard whose transfer has failed with it. It needs to know only these codes.
    pub fn for_transfer(&self) -> Refusal {
        let error = self.for_event();
        let code = match error.code() {
            ErrorCode::QueueNotFound => Code::QueueNotFound,
            ErrorCode::QueueFull => Code::QueueFull,
            ErrorCode::ServerFull => Code::ServerFull,
            _ => Code::Unavailable,
        };
        let retry_after = error.retry_after.and_then(|delay| delay.try_into().ok());
        Refusal { code, message: error.message, retry_after }
    }

    pub fn into_http<B: Default>(self) -> http::Response<B> {
        self.0.into_http()
    }
}

impl Deref for Error {
    type Target = Status;

    fn deref(&self) -> &Status {
        &self.0
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(panic: tokio::task::JoinError) -> Self {
        // The details tell a forwarding node that this is an answer, and not a broken connection.
        let details = ErrorDetails::with_error_info("UNSPECIFIED", "keylane", HashMap::new());
        Self(Status::with_error_details(tonic::Code::Internal, panic.to_string(), details))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let Refusal { code, message, retry_after } = refusal;
        let mark = (code == Code::Misrouted).then(|| (MISROUTED.into(), "true".into()));
        Self::with_metadata(code.into(), message, retry_after, mark.into_iter().collect())
    }
}

impl From<Refusal> for proto::Error {
    fn from(refusal: Refusal) -> Self {
        let retry_after = refusal.retry_after.map(field::wire_duration);
        Self { code: ErrorCode::from(refusal.code).into(), message: refusal.message, retry_after }
    }
}

impl From<Code> for ErrorCode {
    fn from(code: Code) -> Self {
        match code {
            Code::Invalid => Self::Invalid,
            Code::QueueNotFound => Self::QueueNotFound,
            Code::QueueExists => Self::QueueExists,
            Code::QueueFull => Self::QueueFull,
            Code::KeyFull => Self::KeyFull,
            Code::KeyBanned => Self::KeyBanned,
            Code::BehindRefused => Self::BehindRefused,
            Code::OutOfSequence => Self::OutOfSequence,
            Code::ServerFull => Self::ServerFull,
            Code::Unavailable | Code::Misrouted => Self::Unavailable,
            Code::NotFound => Self::NotFound,
            Code::Evicted => Self::Evicted,
            Code::Damaged => Self::Damaged,
        }
    }
}
