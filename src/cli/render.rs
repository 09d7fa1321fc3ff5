//! Formats the protocol's durations, times, statuses and bytes for tables and JSON.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use keylane::admin::Limit;
use serde::{Serialize, Serializer};

use crate::text;

/// A duration for people, such as `3m 20s`. Empty if it is unset.
pub fn duration(value: Option<prost_types::Duration>) -> String {
    value.and_then(|it| it.try_into().ok()).map(text::duration).unwrap_or_default()
}

/// A duration for JSON.
pub fn seconds(value: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(value?).ok()?.as_secs_f64())
}

/// A time in RFC 3339 format, in UTC.
pub fn time(value: Option<prost_types::Timestamp>) -> Option<String> {
    // The formatter panics before 1970 and fails after 9999.
    let value = value.filter(|value| (1..253_402_300_000).contains(&value.seconds))?;
    Some(humantime::format_rfc3339_millis(SystemTime::try_from(value).ok()?).to_string())
}

/// How long it is until a time, by this machine's clock. `0ms` if it has passed.
pub fn time_until(value: Option<prost_types::Timestamp>) -> String {
    let time = value.and_then(|value| SystemTime::try_from(value).ok());
    let left = time.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
    left.map(text::duration).unwrap_or_default()
}

/// `tenant-rate` for `LIMIT_TENANT_RATE`, and `None` for no limit.
pub fn limit(limit: Limit) -> Option<String> {
    (limit != Limit::Unspecified).then(|| status(limit.as_str_name().trim_start_matches("LIMIT_")))
}

/// `rate-limited` for `KEY_STATUS_RATE_LIMITED`, and likewise for a worker's status.
pub fn status(proto_name: &str) -> String {
    let name = proto_name.split_once("_STATUS_").map_or(proto_name, |(_, name)| name);
    name.to_lowercase().replace('_', "-")
}

/// A JSON member, given by its name and bytes. Unless the bytes are UTF-8, they are encoded in
/// base64, and the name ends in `_base64`. Use it with `#[serde(flatten)]`.
pub struct JsonBytes<'a>(pub &'static str, pub &'a [u8]);

impl Serialize for JsonBytes<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self(name, bytes) = *self;
        match str::from_utf8(bytes) {
            Ok(text) => to.collect_map([(name, text)]),
            Err(_) => to.collect_map([(format!("{name}_base64"), BASE64_STANDARD.encode(bytes))]),
        }
    }
}

/// Bytes for people. They are shown as text if they are UTF-8, and otherwise with escapes.
pub fn bytes(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), Into::into)
}
