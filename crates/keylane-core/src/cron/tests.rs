use super::*;

/// The next `count` occurrences after `start`, in UTC.
fn occurrences(expression: &str, zone: &str, start: &str, count: usize) -> Vec<String> {
    let start = Time::from_micros(start.parse::<Timestamp>().unwrap().as_microsecond() as u64);
    let next = |now: &Time| Some(next_occurrence(expression, zone, *now).unwrap());
    let show =
        |time: Time| Timestamp::from_microsecond(time.as_micros() as i64).unwrap().to_string();
    std::iter::successors(Some(start), next).skip(1).take(count).map(show).collect()
}

#[test]
fn five_fields_count_minutes_and_six_count_seconds() {
    assert_eq!(
        occurrences("30 9 * * MON-FRI", "Asia/Tokyo", "2027-01-01T00:30:00Z", 2),
        ["2027-01-04T00:30:00Z", "2027-01-05T00:30:00Z"]
    );
    assert_eq!(
        occurrences("*/20 * * * * *", "UTC", "2027-01-01T00:00:39.9Z", 2),
        ["2027-01-01T00:00:40Z", "2027-01-01T00:01:00Z"]
    );
}

#[test]
fn skipped_time_fires_at_the_end_of_the_gap() {
    // Berlin's clocks jump from 02:00 to 03:00 at 01:00 UTC.
    assert_eq!(
        occurrences("30 2 * * *", "Europe/Berlin", "2027-03-27T12:00:00Z", 2),
        ["2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"]
    );
    assert_eq!(
        occurrences("0,30 2 * * *", "Europe/Berlin", "2027-03-27T12:00:00Z", 2),
        ["2027-03-28T01:00:00Z", "2027-03-29T00:00:00Z"]
    );
}

#[test]
fn repeated_time_fires_once() {
    // Berlin's clocks go back from 03:00 to 02:00 at 01:00 UTC.
    assert_eq!(
        occurrences("30 2 * * *", "Europe/Berlin", "2027-10-30T12:00:00Z", 2),
        ["2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"]
    );
    assert_eq!(
        occurrences("30 2 * * *", "Europe/Berlin", "2027-10-31T01:10:00Z", 1),
        ["2027-11-01T01:30:00Z"]
    );
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    for (expression, zone, cause) in [
        ("* * *", "UTC", "five fields"),
        ("", "UTC", "five fields"),
        ("61 * * * *", "UTC", "not a cron expression"),
        ("*/0 * * * *", "UTC", "not a cron expression"),
        ("é * * * \u{0}", "UTC", "not a cron expression"),
        ("0 0 0 1 1 * 2030", "UTC", "not a cron expression"),
        ("0 0 30 2 *", "UTC", "never occurs"),
        ("* * * * *", "Mars/Olympus", "no time zone"),
        ("* * * * *", "../etc/passwd", "no time zone"),
    ] {
        let refusal = next_occurrence(expression, zone, Time::ZERO).unwrap_err();
        assert!(refusal.message.contains(cause), "{expression}: {refusal}");
    }
}
