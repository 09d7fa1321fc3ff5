//! Finds out what a request asks for, from its method, path and headers.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode, header, request::Parts};

use super::{
    DESCRIPTORS, Failure, Format, Rpc, openapi, push_target,
    rpc::{METHODS, is_unary},
};
use crate::wire::{Error, Result};

pub enum Route {
    Rpc(Rpc),
    RawPush,
    OpenApi,
}

impl Route {
    pub fn of(head: &Parts) -> Result<Self, Failure> {
        let path = head.uri.path();
        if path == openapi::PATH && head.method.is_safe() {
            return Ok(Self::OpenApi);
        }
        if push_target::queue_in(path).is_some() {
            return check_post(head).map(|()| Self::RawPush);
        }
        let method = METHODS.get(path).ok_or_else(|| unknown_path(head))?;
        check_post(head)?;
        check_version(&head.headers)?;
        let (format, timeout) = (format(&head.headers)?, timeout(&head.headers)?);
        Ok(Self::Rpc(Rpc { method, format, timeout }))
    }
}

fn check_post(head: &Parts) -> Result<(), Failure> {
    if head.method != Method::POST {
        let message = "this path takes only POST: with curl, give the body with -d";
        return Err(Failure::not_a_call(StatusCode::METHOD_NOT_ALLOWED, message));
    }
    Ok(())
}

/// Only generated clients name the version.
fn check_version(headers: &HeaderMap) -> Result<()> {
    if headers.get("connect-protocol-version").is_some_and(|version| version != "1") {
        return Err(Error::invalid("connect-protocol-version must be 1, or be left out"));
    }
    Ok(())
}

fn format(headers: &HeaderMap) -> Result<Format, Failure> {
    let given = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let given = given.and_then(|it| it.split(';').next()).unwrap_or_default().trim();
    let mut formats = [Format::Json, Format::Protobuf].into_iter();
    formats.find(|format| given.eq_ignore_ascii_case(format.content_type())).ok_or_else(|| {
        let message = match given.starts_with("application/grpc") {
            true => "gRPC needs HTTP/2, and gRPC-Web is not served: use HTTP/2, or send application/json",
            false => "the content type must be application/json or application/proto: with curl, use --json instead of -d",
        };
        Failure::not_a_call(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
    })
}

fn timeout(headers: &HeaderMap) -> Result<Option<Duration>> {
    let Some(given) = headers.get("connect-timeout-ms") else { return Ok(None) };
    let millis = given.to_str().ok().filter(|it| it.len() <= 10).and_then(|it| it.parse().ok());
    let invalid = || Error::invalid("connect-timeout-ms must be a number of at most 10 digits");
    Ok(Some(Duration::from_millis(millis.ok_or_else(invalid)?)))
}

fn unknown_path(head: &Parts) -> Failure {
    let path = head.uri.path().trim_start_matches('/');
    let (service, name) = path.split_once('/').unwrap_or_default();
    let message = match DESCRIPTORS.get_service_by_name(service) {
        Some(service) if service.methods().any(|it| it.name() == name && !is_unary(&it)) => {
            format!(
                "{name} is a stream, which only gRPC carries: use gRPC, or a unary call such as Push or Pull"
            )
        }
        Some(service) => {
            let unary = service.methods().filter(is_unary);
            let names: Vec<_> = unary.map(|method| method.name().to_owned()).collect();
            format!(
                "{} has no such call: its unary calls are [{}]",
                service.name(),
                names.join(", ")
            )
        }
        None => format!(
            "there is no such path: POST to /v1/queues/QUEUE/events?key=KEY or to \
             /keylane.v1.SERVICE/METHOD, which {} lists. The console is at /. Metrics and health \
             routes are on the server's --http port",
            openapi::PATH
        ),
    };
    match head.headers.get(header::CONTENT_TYPE) {
        Some(content_type) if content_type.as_bytes().starts_with(b"application/connect+") => {
            Failure::unsupported_stream(content_type.clone(), message)
        }
        _ => Failure::not_a_call(StatusCode::NOT_FOUND, message),
    }
}
