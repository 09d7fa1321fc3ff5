//! [`Timer`], which keeps an event outside its lane until it is due.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use keylane_core::limits::{LONGEST_DURATION, NAME_BYTES};

use super::check_size;
use crate::{
    Error, ErrorKind,
    client::{from_wire, to_wire},
    proto::{self as pb, timer::When},
};

/// When an event joins its key's lane. Until then, it blocks none of the key's other events.
///
/// ```
/// use std::time::Duration;
/// use keylane::{Event, Timer};
///
/// let reminder = Timer::after(Duration::from_secs(3600)).name("remind");
/// let event: Event = Event::new("order-1", "still unpaid").timer(reminder);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Timer(pub(super) pb::Timer);

impl Timer {
    /// A timer that is due this long after the server stores it. The limit is ten years.
    pub fn after(wait: Duration) -> Self {
        Self(pb::Timer { name: String::new(), when: Some(When::After(to_wire(wait))) })
    }

    /// A timer that is due at this time, by the server's clock. A time in the past means now, and
    /// the limit is ten years ahead.
    pub fn at(time: SystemTime) -> Self {
        let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let seconds = since_epoch.as_secs().try_into().unwrap_or(i64::MAX);
        let time = prost_types::Timestamp { seconds, nanos: since_epoch.subsec_nanos() as i32 };
        Self(pb::Timer { name: String::new(), when: Some(When::At(time)) })
    }

    /// Names the timer, so that it replaces the key's timer of the same name. Until its event is
    /// sent to a worker, a [producer](crate::Producer::cancel_timer) or a
    /// [handler](crate::Delivery::cancel_timer) can cancel it. The event must have a key.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.name = name.into();
        self
    }
}

/// Checks the timer of an event with this key and these other fields.
pub(super) fn check(timer: &pb::Timer, key: &str, fields: &pb::Event) -> Result<(), Error> {
    let problem = if fields.delay.is_some() {
        "the event has both a timer and a delay: use one of them"
    } else if !fields.dead_reason.is_empty() {
        "the event has both a timer and a dead reason: use one of them"
    } else if key.is_empty() && !timer.name.is_empty() {
        "an event with an empty key cannot have a named timer: give it a key"
    } else if timer.when.is_some_and(|when| time_until(when) > LONGEST_DURATION) {
        "the timer is over the limit of ten years ahead"
    } else {
        return check_size("timer's name", timer.name.len(), NAME_BYTES);
    };
    Err(Error::new(ErrorKind::Invalid, problem))
}

fn time_until(when: When) -> Duration {
    match when {
        When::After(wait) => from_wire(wait),
        When::At(time) => SystemTime::try_from(time).map_or(Duration::MAX, |time| {
            time.duration_since(SystemTime::now()).unwrap_or_default()
        }),
    }
}

/// Checks the name of a timer to cancel.
pub(in crate::client) fn check_name(name: &str) -> Result<(), Error> {
    if name.is_empty() {
        let problem = "the timer's name is empty: only a named timer can be cancelled";
        return Err(Error::new(ErrorKind::Invalid, problem));
    }
    check_size("timer's name", name.len(), NAME_BYTES)
}
