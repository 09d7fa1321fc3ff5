//! The Amazon SQS API, in its JSON and Query protocols. `docs/sqs.md` is its reference.
//!
//! A request is [decoded](decoder) to a [`Request`], which an [`Endpoint`] runs on the broker. The [`Reply`] or the
//! error is then [encoded](encode) in the request's protocol. What SQS needs beyond the wire format, such as moving
//! messages to a dead-letter queue, is in `broker/sqs/`.

mod batch;
mod change;
mod checks;
mod digest;
mod endpoint;
mod message;
mod move_tasks;
mod protocol;
mod queue_attributes;
mod queues;
mod receipt;
mod receive;
mod reply;
mod send;
mod signature;
mod tags;

use axum::{body::Body, response::Response};
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header, request::Parts};

use self::protocol::{Protocol, Writer};
pub use self::{
    endpoint::Endpoint,
    protocol::{Code, Error, Request, Result},
    reply::Reply,
    signature::Signature,
};
use crate::{broker::sqs::uuid, proto::ErrorCode, wire};

const TARGET: &str = "x-amz-target";

/// Whether a request on the `--listen` port is meant for this API.
pub fn is_request(head: &Parts) -> bool {
    let has_action = || head.uri.query().is_some_and(|query| query.contains("Action="));
    let is_call = head.method == Method::POST || (head.method == Method::GET && has_action());
    is_call && (head.uri.path() == "/" || endpoint::is_queue_path(head.uri.path()))
}

/// Returns a function that decodes the request. It borrows nothing, so that it can run on another thread.
pub fn decoder(head: &Parts, body: Bytes) -> impl FnOnce() -> Result<Request> + use<> {
    let (target, url) = (head.headers.get(TARGET).cloned(), head.uri.clone());
    move || {
        let target = target.as_ref().map(HeaderValue::as_bytes);
        protocol::decode(target, url.query().unwrap_or_default(), &body)
    }
}

/// The response to the request with this `head`. A reply comes with the name of its action.
pub fn encode(head: &Parts, outcome: Result<(&str, Reply)>) -> Response {
    let (protocol, content_type) = match head.headers.contains_key(TARGET) {
        true => (Protocol::Json, "application/x-amz-json-1.0"),
        false => (Protocol::Query, "text/xml"),
    };
    let request_id = uuid(fastrand::u64(..), fastrand::u64(..));
    let response = Response::builder()
        .header(header::CONTENT_TYPE, HeaderValue::from_static(content_type))
        .header("x-amzn-requestid", &request_id);
    let response = match outcome {
        Ok((action, reply)) => {
            let result = (!matches!(reply, Reply::Done)).then_some(|out: &mut _| reply.write(out));
            response.body(Body::from(Writer::response(protocol, action, &request_id, result)))
        }
        Err(error) => response
            .status(error.code.status())
            .header("x-amzn-query-error", format!("{};{}", error.code.name(), error.code.fault()))
            .extension(metrics_code(error.code))
            .body(Body::from(Writer::error(protocol, &error, &request_id))),
    };
    response.expect("the status and the headers are valid")
}

/// The gRPC code under which a failed call is counted.
fn metrics_code(code: Code) -> tonic::Code {
    match code {
        Code::AccessDenied => tonic::Code::PermissionDenied,
        Code::InternalFailure => tonic::Code::Internal,
        Code::MessageNotInflight => tonic::Code::FailedPrecondition,
        Code::QueueDoesNotExist | Code::ResourceNotFound => tonic::Code::NotFound,
        Code::QueueNameExists => tonic::Code::AlreadyExists,
        Code::RequestThrottled => tonic::Code::ResourceExhausted,
        Code::ServiceUnavailable => tonic::Code::Unavailable,
        Code::InvalidAction | Code::UnsupportedOperation => tonic::Code::Unimplemented,
        Code::IncompleteSignature => tonic::Code::Unauthenticated,
        _ if code.status() == StatusCode::FORBIDDEN => tonic::Code::Unauthenticated,
        _ => tonic::Code::InvalidArgument,
    }
}

impl From<wire::Error> for Error {
    fn from(error: wire::Error) -> Self {
        error.for_event().into()
    }
}

impl From<crate::proto::Error> for Error {
    fn from(error: crate::proto::Error) -> Self {
        let code = match error.code() {
            ErrorCode::Invalid => Code::InvalidParameterValue,
            ErrorCode::QueueNotFound => Code::QueueDoesNotExist,
            ErrorCode::QueueExists => Code::QueueNameExists,
            ErrorCode::NotFound => Code::ResourceNotFound,
            // The SDKs retry this one, with a backoff.
            ErrorCode::QueueFull
            | ErrorCode::KeyFull
            | ErrorCode::KeyBanned
            | ErrorCode::BehindRefused
            | ErrorCode::ServerFull => Code::RequestThrottled,
            ErrorCode::Unavailable | ErrorCode::OutOfSequence | ErrorCode::Evicted => {
                Code::ServiceUnavailable
            }
            ErrorCode::Unauthenticated | ErrorCode::Forbidden => Code::AccessDenied,
            ErrorCode::Unspecified | ErrorCode::Damaged => Code::InternalFailure,
        };
        code.because(error.message)
    }
}
