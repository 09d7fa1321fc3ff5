//! SQS's two wire protocols. Both are decoded to the same [`Request`], and one [`Writer`] encodes for both.
//!
//! Nothing here knows the broker, so the fuzz target can include this folder.

mod error;
mod json;
mod query;
pub mod request;
mod writer;

#[cfg(test)]
mod tests;

pub use self::{
    error::{Code, Error, Result, quote},
    query::parameters,
    request::Request,
    writer::Writer,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The action is in the `X-Amz-Target` header, and the request and the response are JSON.
    Json,
    /// The action and its parameters are a form, in the URL or the body. The response is XML.
    Query,
}

/// `target` is the `X-Amz-Target` header, and `url_query` is the part of the URL after `?`.
pub fn decode(target: Option<&[u8]>, url_query: &str, body: &[u8]) -> Result<Request> {
    match target {
        Some(target) => json::decode(target, body),
        None => query::decode(url_query.as_bytes(), body),
    }
}

/// Whether SQS allows `text` in a message. It allows the characters that XML 1.0 can hold.
pub fn is_valid_text(text: &str) -> bool {
    // The first test has no early exit, so that it compiles to vector instructions.
    let is_plain = text.bytes().fold(true, |plain, byte| plain & (b' '..0x80).contains(&byte));
    is_plain || text.chars().all(is_valid_char)
}

fn is_valid_char(char: char) -> bool {
    matches!(char, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}
