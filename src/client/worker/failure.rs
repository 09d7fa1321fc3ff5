//! Why a handler did not finish an event, and what should happen to it.

use std::{any::Any, fmt, time::Duration};

use keylane_core::limits::LONGEST_DURATION;

use crate::{BoxError, client::cut_reason};

/// What a handler returns when it has not finished an event. Its key's later events wait behind it.
///
/// Any error or string converts into one, so `?` works in a handler, and means [`Failure::new`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Failure {
    pub(super) remedy: Remedy,
    pub(super) reason: String,
    pub(super) delay: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Remedy {
    Retry,
    GiveUp,
    Postpone,
}

impl Failure {
    /// Uses an attempt. The event comes again after the queue's backoff, up to `max_attempts`.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self { remedy: Remedy::Retry, reason: cut_reason(reason.to_string()), delay: None }
    }

    /// Does not try again: the queue's `on_exhausted` applies at once.
    pub fn give_up(reason: impl fmt::Display) -> Self {
        Self { remedy: Remedy::GiveUp, ..Self::new(reason) }
    }

    /// Uses no attempt. The event comes again after `delay`.
    pub fn postpone(delay: Duration) -> Self {
        Self { remedy: Remedy::Postpone, ..Self::new("") }.retry_in(delay)
    }

    /// Tries again after `delay` instead of the queue's backoff.
    pub fn retry_in(self, delay: Duration) -> Self {
        Self { delay: Some(delay.min(LONGEST_DURATION)), ..self }
    }

    pub(super) fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(format_args!("the handler panicked: {text}"))
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let first: &(dyn std::error::Error + 'static) = &*error;
        let causes = std::iter::successors(Some(first), |cause| cause.source());
        Self::new(causes.map(describe).collect::<Vec<_>>().join(": "))
    }
}

/// A reason goes to the history, and serde's messages about data quote the payload.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    match error.downcast_ref::<serde_json::Error>() {
        Some(json) if json.is_data() => {
            let (line, column) = (json.line(), json.column());
            format!("the JSON does not fit its type at line {line} column {column}")
        }
        _ => error.to_string(),
    }
}
