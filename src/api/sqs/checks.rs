//! The limits that SQS defines, and the checks that several actions make.

use std::{ops::RangeInclusive, time::Duration};

use keylane_core::limits::MIB;

use super::{Error, Result, protocol::quote};

pub const BATCH_ENTRIES: usize = 10;
/// The body and attributes of one message, and of all the messages in a batch.
pub const MESSAGE_BYTES: usize = MIB;
pub const DELAY_SECONDS: RangeInclusive<u32> = 0..=900;
pub const VISIBILITY_SECONDS: RangeInclusive<u32> = 0..=43_200;
pub const WAIT_SECONDS: RangeInclusive<u32> = 0..=20;
/// A group id, a deduplication id or a receive's attempt id.
const ID_CHARS: usize = 128;
/// A queue's name, or the id of a batch's entry.
pub const NAME_CHARS: usize = 80;

/// Checks a number, if it is given.
pub fn number(name: &str, given: Option<i64>, range: RangeInclusive<u32>) -> Result<Option<u32>> {
    let Some(given) = given else { return Ok(None) };
    let valid = u32::try_from(given).ok().filter(|number| range.contains(number));
    valid.map(Some).ok_or_else(|| {
        let (least, most) = range.into_inner();
        Error::invalid(format!("{name} is {given}: it must be from {least} to {most}"))
    })
}

pub fn seconds(
    name: &str,
    given: Option<i64>,
    range: RangeInclusive<u32>,
) -> Result<Option<Duration>> {
    Ok(number(name, given, range)?.map(|seconds| Duration::from_secs(seconds.into())))
}

/// Checks a group id, a deduplication id or an attempt id, if it is given.
pub fn id(name: &str, given: Option<String>) -> Result<Option<String>> {
    let is_valid = |id: &str| {
        (1..=ID_CHARS).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
    };
    match given {
        Some(id) if !is_valid(&id) => Err(Error::invalid(format!(
            "{name} is {}: use 1 to {ID_CHARS} ASCII letters, digits and punctuation marks",
            quote(&id)
        ))),
        _ => Ok(given),
    }
}

/// Whether `text` can be a queue's name or the id of a batch's entry.
pub fn is_name(text: &str) -> bool {
    (1..=NAME_CHARS).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
