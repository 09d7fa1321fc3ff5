//! The flags with which `keylane push` gives its events a timer.

use std::time::{Duration, SystemTime};

use clap::builder::NonEmptyStringValueParser;
use keylane::Timer;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Timer",
    group = clap::ArgGroup::new("due").args(["after", "at"]).conflicts_with("delay"),
)]
pub struct TimerFlags {
    /// Add each event to its lane only after this long, such as 2h. Unlike --delay, this lets the
    /// key's later events go first
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    after: Option<Duration>,
    /// Like --after, but at this time, such as 2030-01-31T09:00:00+01:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<SystemTime>,
    /// Name the timer, so that it can be cancelled. It replaces the key's timer of that name
    #[arg(long = "timer", value_name = "NAME", requires = "due")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    timer_name: Option<String>,
}

impl TimerFlags {
    pub fn timer(&self) -> Option<Timer> {
        let timer = self.after.map(Timer::after).or(self.at.map(Timer::at))?;
        Some(timer.name(self.timer_name.as_deref().unwrap_or_default()))
    }
}

pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    // RFC 3339 allows lower case, and a space in place of the T.
    parse_rfc3339(&text.trim().to_ascii_uppercase().replacen(' ', "T", 1)).ok_or(
        "write a time since 1970 in RFC 3339 format, with its offset, such as \
         2030-01-31T09:00:00Z or 2030-01-31T09:00:00+01:00",
    )
}

/// `humantime` reads only UTC, so this applies the offset itself.
fn parse_rfc3339(text: &str) -> Option<SystemTime> {
    let (local, offset) = text.split_at(text.rfind(['Z', '+', '-'])?);
    if !local.ends_with(|last: char| last.is_ascii_digit()) || local.contains(['Z', '+']) {
        return None;
    }
    let time = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
    match offset.split_at(1) {
        ("Z", "") => Some(time),
        ("+", ahead) => time.checked_sub(parse_offset(ahead)?),
        ("-", behind) => time.checked_add(parse_offset(behind)?),
        _ => None,
    }
}

/// Reads `HH:MM`.
fn parse_offset(text: &str) -> Option<Duration> {
    let below = |limit, digits: &str| {
        digits.parse().ok().filter(|number: &u64| digits.len() == 2 && *number < limit)
    };
    let (hours, minutes) = text.split_once(':')?;
    Some(Duration::from_mins(60 * below(24, hours)? + below(60, minutes)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offset_gives_the_same_instant() {
        let expected = humantime::parse_rfc3339("2030-01-31T09:00:00Z").unwrap();
        for text in [
            "2030-01-31T09:00:00Z",
            "2030-01-31t09:00:00.000z",
            "2030-01-31 10:00:00+01:00",
            "2030-01-31T14:30:00+05:30",
            "2030-01-30T23:00:00-10:00",
            "2030-01-31T09:00:00-00:00",
        ] {
            assert_eq!(parse_time(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn time_without_a_valid_date_and_offset_is_refused() {
        for text in [
            "",
            "-",
            "tomorrow",
            "2030-01-31",
            "2030-01-31T09:00:00",
            "2030-02-30T09:00:00Z",
            "2030-01-31T09:00:00+24:00",
            "2030-01-31T09:00:00+1:00",
            "2030-01-31T09:00:00Z+01:00",
            "2030-01-31T09:00:00+00:00+01:00",
            "2030-01-31T09:00:00+é:00",
        ] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
