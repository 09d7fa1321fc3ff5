//! Builds the HTTP request for one attempt to deliver an event.

use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, header};
use http_body_util::Full;
use keylane::Delivery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest;
use serde::de::IgnoredAny;

use super::{endpoint::Endpoint, secrets::Signer};

const USER_AGENT: &str = concat!("keylane/", env!("CARGO_PKG_VERSION"));
/// Everything except the unreserved characters of RFC 3986.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// `is_trusted` says that the operator chose the URL. Only then is `tracestate` passed on, since it
/// can describe the sender's systems.
pub fn build(
    queue: &str,
    event: &Delivery,
    endpoint: &Endpoint,
    signer: Option<&Signer>,
    is_trusted: bool,
) -> Request<Full<Bytes>> {
    let id = webhook_id(queue, event);
    let timestamp = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    // An event's header is left out if HTTP does not allow its value.
    let passed_on = |name| event_header(event, name).and_then(|it| HeaderValue::from_str(it).ok());
    let content_type = passed_on("content-type").unwrap_or_else(|| content_type(event.payload()));
    let encode = |text| utf8_percent_encode(text, ENCODED).to_string();

    let mut request = Request::builder()
        .method(Method::POST)
        .uri(endpoint.target.clone())
        .header(header::HOST, &endpoint.host_header)
        .header(header::USER_AGENT, HeaderValue::from_static(USER_AGENT))
        .header(header::CONTENT_TYPE, content_type)
        // hyper would leave it out for an empty payload, which some servers refuse.
        .header(header::CONTENT_LENGTH, event.payload().len())
        .header("webhook-id", &id)
        .header("webhook-timestamp", timestamp)
        .header("keylane-key", encode(event.key()))
        .header("keylane-id", event.id())
        .header("keylane-attempt", event.attempt());
    if let Some(signer) = signer {
        request = request.header("webhook-signature", signer.sign(&id, timestamp, event.payload()));
    }
    if !event.event_type().is_empty() {
        request = request.header("keylane-type", encode(event.event_type()));
    }
    if let Some(authorization) = &endpoint.authorization {
        request = request.header(header::AUTHORIZATION, authorization);
    }
    if let Some(parent) = passed_on("traceparent") {
        request = request.header("traceparent", parent);
        if let Some(state) = passed_on("tracestate").filter(|_| is_trusted) {
            request = request.header("tracestate", state);
        }
    }
    request.body(Full::new(event.payload().clone())).expect("each header is checked or encoded")
}

/// The value of an event's header. Its name may be in any case, as in HTTP.
pub fn event_header<'a>(event: &'a Delivery, name: &str) -> Option<&'a str> {
    event.header(name).or_else(|| {
        let found = event.headers().iter().find(|(it, _)| it.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    })
}

/// The same for every attempt. An event's id is unique only within one queue, until that queue is
/// deleted, so the queue's name and the time of the push are hashed with it.
///
/// Receivers remember these ids. A change here would repeat webhooks during an upgrade.
fn webhook_id(queue: &str, event: &Delivery) -> String {
    let pushed = event.push_time().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    let identity = format!("{queue} {} {pushed} {}", event.id(), event.key());
    let hash = digest::digest(&digest::SHA256, identity.as_bytes());
    let start = hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes");
    format!("msg_{:032x}", u128::from_be_bytes(*start))
}

/// The type of a payload whose event names none.
fn content_type(payload: &[u8]) -> HeaderValue {
    let is_json =
        str::from_utf8(payload).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
    HeaderValue::from_static(if is_json { "application/json" } else { "application/octet-stream" })
}
