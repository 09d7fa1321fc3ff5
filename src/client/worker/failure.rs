//! Why a handler did not finish an event, and what should happen to it.

use std::{any::Any, fmt, time::Duration};

use keylane_core::limits::LONGEST_DURATION;

use crate::{BoxError, client::truncate_reason, proto::DelayScope};

/// What a handler returns when it could not finish an event. The key's later events wait behind it.
///
/// Any error or string converts into a [`Failure::new`], so `?` works in a handler.
#[derive(Clone, Debug)]
#[must_use]
pub struct Failure {
    pub(super) action: Action,
    pub(super) reason: String,
    pub(super) delay: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Retry,
    GiveUp,
    Postpone(DelayScope),
}

impl Failure {
    /// Uses an attempt. The event is retried after the queue's backoff, up to `max_attempts`.
    pub fn new(reason: impl fmt::Display) -> Self {
        Self { action: Action::Retry, reason: truncate_reason(reason.to_string()), delay: None }
    }

    /// Does not retry the event. The queue's `on_exhausted` applies at once.
    pub fn give_up(reason: impl fmt::Display) -> Self {
        Self { action: Action::GiveUp, ..Self::new(reason) }
    }

    /// Uses no attempt. The event is delivered again after `delay`.
    pub fn postpone(delay: Duration) -> Self {
        Self::postpone_all(DelayScope::Unspecified, delay)
    }

    /// Like [`postpone`](Self::postpone), but every key of the event's tenant waits for `delay`.
    /// Handlers that are already running are not stopped.
    ///
    /// ```
    /// use keylane::{Delivery, Failure};
    ///
    /// async fn handle(event: Delivery) -> Result<(), Failure> {
    ///     match call_customers_api(&event).await {
    ///         Some(retry_after) => Err(Failure::throttle_tenant(retry_after)),
    ///         None => Ok(()),
    ///     }
    /// }
    /// # async fn call_customers_api(_: &Delivery) -> Option<std::time::Duration> { None }
    /// ```
    ///
    /// A batch handler that returns this throttles every tenant in its batch. To throttle only one,
    /// pass it to [`Delivery::fail`](crate::Delivery::fail).
    pub fn throttle_tenant(delay: Duration) -> Self {
        Self::postpone_all(DelayScope::Tenant, delay)
    }

    /// Like [`throttle_tenant`](Self::throttle_tenant), but every key of the queue waits for `delay`.
    pub fn throttle_queue(delay: Duration) -> Self {
        Self::postpone_all(DelayScope::Queue, delay)
    }

    fn postpone_all(scope: DelayScope, delay: Duration) -> Self {
        Self { action: Action::Postpone(scope), ..Self::new("") }.retry_in(delay)
    }

    /// Retries after `delay` instead of the queue's backoff.
    pub fn retry_in(self, delay: Duration) -> Self {
        Self { delay: Some(delay.min(LONGEST_DURATION)), ..self }
    }

    /// Gives the event back at once, without using an attempt.
    pub(super) fn release() -> Self {
        Self::postpone(Duration::ZERO)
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

/// Reasons are stored in the history, so this avoids serde's messages that quote the payload.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    match error.downcast_ref::<serde_json::Error>() {
        Some(json) if json.is_data() => {
            let (line, column) = (json.line(), json.column());
            format!("the JSON does not fit its type at line {line} column {column}")
        }
        _ => error.to_string(),
    }
}
