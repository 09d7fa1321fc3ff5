//! Refusals as gRPC statuses, as `error.proto` describes them.

use std::collections::HashMap;
use std::time::Duration;

use keylane_core::ledger::{Code, Refusal};
use keylane_core::limits::REQUEST_BYTES;
use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use super::field;
use crate::proto::{self, ErrorCode};

/// A status with the details that clients read.
pub fn status(
    code: ErrorCode,
    message: impl Into<String>,
    retry_after: Option<Duration>,
) -> Status {
    let grpc = match code {
        ErrorCode::Unspecified => tonic::Code::Unknown,
        ErrorCode::Invalid => tonic::Code::InvalidArgument,
        ErrorCode::QueueNotFound | ErrorCode::NotFound => tonic::Code::NotFound,
        ErrorCode::QueueExists => tonic::Code::AlreadyExists,
        ErrorCode::QueueFull | ErrorCode::KeyFull | ErrorCode::ServerFull => {
            tonic::Code::ResourceExhausted
        }
        ErrorCode::KeyBanned | ErrorCode::BehindRefused | ErrorCode::OutOfSequence => {
            tonic::Code::FailedPrecondition
        }
        ErrorCode::Unavailable => tonic::Code::Unavailable,
        ErrorCode::Evicted => tonic::Code::Aborted,
        ErrorCode::Damaged => tonic::Code::DataLoss,
        ErrorCode::Unauthenticated => tonic::Code::Unauthenticated,
        ErrorCode::Forbidden => tonic::Code::PermissionDenied,
    };
    let reason = code.as_str_name().trim_start_matches("ERROR_CODE_");
    let mut details = ErrorDetails::with_error_info(reason, "keylane", HashMap::new());
    if retry_after.is_some() {
        details.set_retry_info(retry_after);
    }
    Status::with_error_details(grpc, message, details)
}

/// The way back, for an event that shares the fate of a call.
pub fn error_of(status: &Status) -> proto::Error {
    let details = status.get_error_details();
    let code = details
        .error_info()
        .and_then(|it| ErrorCode::from_str_name(&format!("ERROR_CODE_{}", it.reason)));
    proto::Error {
        code: code.unwrap_or(ErrorCode::Unavailable).into(),
        message: status.message().into(),
        retry_after: details.retry_info().and_then(|it| it.retry_delay).map(field::wire_duration),
    }
}

/// What to answer when a stream's next request cannot be read.
pub fn unreadable(error: Status) -> Status {
    match error.code() {
        tonic::Code::OutOfRange => refused(Refusal::invalid(format!(
            "a request is over {} MiB: send fewer events at once",
            REQUEST_BYTES >> 20
        ))),
        _ => error,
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
            Code::Unavailable => Self::Unavailable,
            Code::NotFound => Self::NotFound,
            Code::Evicted => Self::Evicted,
            Code::Damaged => Self::Damaged,
        }
    }
}

pub fn refused(refusal: Refusal) -> Status {
    status(refusal.code.into(), refusal.message, refusal.retry_after)
}

impl From<Refusal> for proto::Error {
    fn from(refusal: Refusal) -> Self {
        let retry_after = refusal.retry_after.map(field::wire_duration);
        Self { code: ErrorCode::from(refusal.code).into(), message: refusal.message, retry_after }
    }
}
