//! The protocol's values as the commands show them.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use keylane::admin::KeyStatus;
use serde_json::Value;

use super::text;

pub fn duration(wire: Option<prost_types::Duration>) -> Option<Duration> {
    wire?.try_into().ok()
}

/// A duration for people; empty if it is unset.
pub fn span(wire: Option<prost_types::Duration>) -> String {
    duration(wire).map(text::duration).unwrap_or_default()
}

/// A duration for scripts.
pub fn seconds(wire: Option<prost_types::Duration>) -> Option<f64> {
    duration(wire).map(|duration| duration.as_secs_f64())
}

/// RFC 3339, in UTC.
pub fn time(wire: Option<prost_types::Timestamp>) -> Option<String> {
    // The formatter panics before 1970 and fails after 9999.
    let wire = wire.filter(|wire| (1..253_402_300_000).contains(&wire.seconds))?;
    Some(humantime::format_rfc3339_millis(SystemTime::try_from(wire).ok()?).to_string())
}

/// `rate-limited` for `KEY_STATUS_RATE_LIMITED`, and likewise for a worker's status.
pub fn status(wire_name: &str) -> String {
    let name = wire_name.split_once("_STATUS_").map_or(wire_name, |(_, name)| name);
    name.to_lowercase().replace('_', "-")
}

/// Every status that a key can have.
pub fn key_statuses() -> impl Iterator<Item = KeyStatus> {
    (1..).map_while(|number| KeyStatus::try_from(number).ok())
}

/// A JSON member for bytes: `name` if they are UTF-8, and otherwise `name_base64`.
pub fn bytes_member(name: &str, bytes: &[u8]) -> (String, Value) {
    match str::from_utf8(bytes) {
        Ok(text) => (name.into(), text.into()),
        Err(_) => (format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    }
}

/// Bytes for people: as text if they are UTF-8, and otherwise with escapes.
pub fn bytes_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), Into::into)
}
