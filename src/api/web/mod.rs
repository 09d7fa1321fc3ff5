//! The console: a web page that is compiled in, and fetches nothing from elsewhere.
//!
//! Both ports serve the same [files](file). On the `--listen` port the page calls the [HTTP API](super::http). On the
//! `--http` port it has only the [reads](read_only_routes), which change nothing and return no payload.

mod files;
mod reads;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde_json::json;
use tonic::Code;

pub use self::{files::file, reads::read_only_routes};
use crate::{broker::Caller, wire::Error};

/// Where the page asks what it may do. Like all paths under `/page/`, it is not a public interface.
pub const SESSION_PATH: &str = "/page/session";

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    // With `no-referrer`, a browser may send `Origin: null`, which a server without tokens refuses.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Adds the headers that keep other sites, and users' text, from taking control of the page.
pub fn protect(headers: &mut HeaderMap) {
    for (name, value) in HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
}

/// Tells the page on the `--listen` port which buttons to offer. The broker still checks each call.
pub fn session(caller: &Caller) -> Response {
    let admin = caller.grant.as_ref().map_or(json!(["*"]), |grant| json!(grant.admin));
    Json(json!({ "readOnlyPort": false, "name": caller.token_name(), "admin": admin }))
        .into_response()
}

/// A refusal on the `--http` port, where a browser logs in with the token as its password.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let message = format!("{}\n", self.message());
        let code = match self.code() {
            Code::Unauthenticated => {
                let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"keylane\"")];
                return (StatusCode::UNAUTHORIZED, challenge, message).into_response();
            }
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (code, message).into_response()
    }
}
