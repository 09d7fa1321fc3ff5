//! Errors, in the Connect protocol's format.

use axum::response::{IntoResponse, Response};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use http::{HeaderValue, StatusCode, header};
use prost::Message;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::json_response;
use crate::wire::{Error, field::wire_duration};

/// Each gRPC code with its name and HTTP status in the Connect protocol.
pub(super) const CODES: [(Code, &str, u16); 16] = [
    (Code::Unknown, "unknown", 500),
    (Code::Cancelled, "canceled", 499),
    (Code::InvalidArgument, "invalid_argument", 400),
    (Code::DeadlineExceeded, "deadline_exceeded", 504),
    (Code::NotFound, "not_found", 404),
    (Code::AlreadyExists, "already_exists", 409),
    (Code::PermissionDenied, "permission_denied", 403),
    (Code::ResourceExhausted, "resource_exhausted", 429),
    (Code::FailedPrecondition, "failed_precondition", 400),
    (Code::Aborted, "aborted", 409),
    (Code::OutOfRange, "out_of_range", 400),
    (Code::Unimplemented, "unimplemented", 501),
    (Code::Internal, "internal", 500),
    (Code::Unavailable, "unavailable", 503),
    (Code::DataLoss, "data_loss", 500),
    (Code::Unauthenticated, "unauthenticated", 401),
];

/// The flag of the last message in a Connect stream.
const END_OF_STREAM: u8 = 2;

/// Why a request failed.
pub struct Failure {
    error: Error,
    form: Form,
}

enum Form {
    /// The error's code decides the status.
    Call,
    NotACall(StatusCode),
    /// Has the request's content type. A stream's status is always 200, and its last message holds the error.
    Stream(HeaderValue),
}

impl Failure {
    /// A request with a path, method or content type that the API does not have.
    pub(super) fn not_a_call(status: StatusCode, message: impl Into<String>) -> Self {
        Self { error: Status::unimplemented(message).into(), form: Form::NotACall(status) }
    }

    /// A Connect client has opened a stream. It would not show the message of a unary error.
    pub(super) fn unsupported_stream(content_type: HeaderValue, message: String) -> Self {
        Self { error: Status::unimplemented(message).into(), form: Form::Stream(content_type) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, form: Form::Call }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self { error, form } = self;
        let known = CODES.iter().find(|(code, ..)| *code == error.code());
        let (code, name, usual_status) = *known.unwrap_or(&CODES[0]);
        let body = json!({ "code": name, "message": error.message(), "details": details(&error) });
        let status = match form {
            Form::Call => StatusCode::from_u16(usual_status).expect("three digits"),
            Form::NotACall(status) => status,
            Form::Stream(content_type) => return end_of_stream(content_type, &body),
        };

        let mut response = (status, json_response(&body)).into_response();
        response.extensions_mut().insert(code);
        let hint = match status {
            StatusCode::UNAUTHORIZED => Some(("www-authenticate", "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => Some(("allow", "POST")),
            StatusCode::UNSUPPORTED_MEDIA_TYPE => {
                Some(("accept-post", "application/json, application/proto"))
            }
            StatusCode::NOT_IMPLEMENTED => Some(("accept-encoding", "gzip")),
            _ => None,
        };
        if let Some((name, value)) = hint {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        if let Some(delay) = error.get_details_retry_info().and_then(|info| info.retry_delay) {
            let seconds = delay.as_secs().saturating_add((delay.subsec_nanos() > 0).into());
            response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
        }
        response
    }
}

fn end_of_stream(content_type: HeaderValue, error: &Value) -> Response {
    let message = json!({ "error": error }).to_string();
    let length = (message.len() as u32).to_be_bytes();
    let body = [&[END_OF_STREAM], &length[..], message.as_bytes()].concat();
    ([(header::CONTENT_TYPE, content_type)], body).into_response()
}

/// The details that a gRPC client would get. `debug` repeats each one for those who do not decode protobuf.
fn details(error: &Error) -> Vec<Value> {
    let status = tonic_types::Status::decode(error.details()).unwrap_or_default();
    let detail = |any: prost_types::Any| {
        let name = any.type_url.rsplit('/').next().unwrap_or_default();
        let debug = match name {
            "google.rpc.ErrorInfo" => (error.get_details_error_info())
                .map(|info| json!({ "reason": info.reason, "domain": info.domain })),
            "google.rpc.RetryInfo" => (error.get_details_retry_info())
                .and_then(|info| info.retry_delay)
                .map(|delay| json!({ "retryDelay": wire_duration(delay).to_string() })),
            _ => None,
        };
        let value = BASE64_STANDARD_NO_PAD.encode(&any.value);
        json!({ "type": name, "value": value, "debug": debug.unwrap_or(json!({})) })
    };
    status.details.into_iter().map(detail).collect()
}
