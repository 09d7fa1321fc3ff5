//! Finds the occurrences of a cron expression in a time zone.

use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::ledger::{Refusal, Time};

/// The first occurrence after `now`.
///
/// If daylight saving skips the time, the occurrence is at the end of the gap. If it repeats the time, only the first
/// one counts.
pub fn next_occurrence(expression: &str, zone: &str, now: Time) -> Result<Time, Refusal> {
    let parser = CronParser::builder()
        .year(Year::Disallowed)
        .sloppy_ranges(true)
        .fixed_time_rule(FixedTimeRule::All);
    let cron = parser.build().parse(expression).map_err(|cause| {
        Refusal::invalid(format!(
            "{expression:?} is not a cron expression ({cause}): give five fields, as in \"30 9 * * MON-FRI\", or six with seconds first"
        ))
    })?;
    let zone = TimeZone::get(zone).map_err(|_| {
        Refusal::invalid(format!(
            "there is no time zone {zone:?}: use an IANA name, such as Europe/Berlin or UTC"
        ))
    })?;
    let start = Timestamp::from_second(now.since(Time::ZERO).as_secs() as i64).ok();
    let next = start
        .and_then(|start| cron.find_next_occurrence(&start.to_zoned_datetime(zone), false).ok());
    next.map(|next| Time::from_micros(next.timestamp().as_microsecond() as u64)).ok_or_else(|| {
        Refusal::invalid(format!("{expression:?} never occurs: check its day and its month"))
    })
}

#[cfg(test)]
mod tests;
