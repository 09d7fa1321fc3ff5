//! Checks and converts the fields that several messages have.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use keylane_core::ledger::{Code, EventId, Refusal, Time};
use keylane_core::limits::{
    BATCH_EVENTS, KEY_BYTES, LONGEST_DURATION, NAME_BYTES, PAGE_SIZE, REASON_BYTES, TOP_PRIORITY,
};

pub fn queue(name: &str) -> Result<(), Refusal> {
    keylane_core::queue_name::check(name).map_err(Refusal::invalid)
}

#[inline]
pub fn at_most(
    what: &str,
    size: usize,
    limit: usize,
    unit: &str,
    remedy: &str,
) -> Result<(), Refusal> {
    if size <= limit {
        return Ok(());
    }
    Err(Refusal::invalid(format!("{what} has {size} {unit}, and the limit is {limit}: {remedy}")))
}

pub fn key(key: &str) -> Result<(), Refusal> {
    at_most("the key", key.len(), KEY_BYTES, "bytes", "use a shorter one, such as its hash")
}

pub fn worker_name(name: &str) -> Result<(), Refusal> {
    at_most("the worker's name", name.len(), NAME_BYTES, "bytes", "shorten it")
}

pub fn timer_name(name: &str) -> Result<(), Refusal> {
    at_most("the timer's name", name.len(), NAME_BYTES, "bytes", "shorten it")
}

pub fn batch(entries: usize, unit: &str) -> Result<(), Refusal> {
    at_most("the batch", entries, BATCH_EVENTS, unit, "send fewer at once")
}

pub fn settings(given: &BTreeMap<String, String>) -> Result<Vec<(String, String)>, Refusal> {
    at_most("the request", given.len(), PAGE_SIZE, "settings", "send fewer at once")?;
    Ok(given.clone().into_iter().collect())
}

pub fn min_priority(priority: u32) -> Result<u8, Refusal> {
    let valid = u8::try_from(priority).ok().filter(|priority| *priority <= TOP_PRIORITY);
    valid.ok_or_else(|| {
        Refusal::invalid(format!("min_priority is {priority}: it must be from 0 to {TOP_PRIORITY}"))
    })
}

pub fn duration(
    what: &str,
    span: Option<prost_types::Duration>,
) -> Result<Option<Duration>, Refusal> {
    let Some(span) = span else { return Ok(None) };
    let parts = u64::try_from(span.seconds)
        .ok()
        .zip(u32::try_from(span.nanos).ok().filter(|nanos| *nanos < 1_000_000_000));
    let valid = parts
        .map(|(seconds, nanos)| Duration::new(seconds, nanos))
        .filter(|span| *span <= LONGEST_DURATION);
    valid.map(Some).ok_or_else(|| {
        Refusal::invalid(format!("{what} is out of range: it must be from zero to ten years"))
    })
}

/// A timer's time. One before 1970 becomes 1970, which is just as much in the past.
pub fn due_time(time: prost_types::Timestamp) -> Result<Time, Refusal> {
    let nanos = u32::try_from(time.nanos).ok().filter(|nanos| *nanos < 1_000_000_000);
    let time = nanos.map(|nanos| Time::ZERO + Duration::new(time.seconds.max(0) as u64, nanos));
    time.filter(|time| *time <= now() + LONGEST_DURATION).ok_or_else(|| {
        Refusal::invalid("the timer's `at` is out of range: it can be at most ten years ahead")
    })
}

pub fn now() -> Time {
    Time::ZERO + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A failure's reason, cut to its limit.
pub fn reason(text: &str) -> &str {
    &text[..text.floor_char_boundary(REASON_BYTES)]
}

pub fn wire_duration(span: Duration) -> prost_types::Duration {
    prost_types::Duration { seconds: span.as_secs() as i64, nanos: span.subsec_nanos() as i32 }
}

pub fn seconds(duration: Option<prost_types::Duration>) -> f64 {
    duration.map_or(0., |duration| duration.seconds as f64 + f64::from(duration.nanos) / 1e9)
}

pub fn timestamp(time: Time) -> prost_types::Timestamp {
    let prost_types::Duration { seconds, nanos } = wire_duration(time.since(Time::ZERO));
    prost_types::Timestamp { seconds, nanos }
}

pub fn unreadable_body(id: EventId) -> Refusal {
    Refusal::new(Code::Damaged, format!("event {} cannot be read: run `keylane data verify`", id.0))
}
