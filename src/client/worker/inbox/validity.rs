//! How long the worker may rely on a lease, measured by its own clock.

use std::time::Duration;

use tokio::time::Instant;

/// A lease that arrives due for renewal waits this long first, since a fast handler may finish it.
const FIRST_RENEWAL_DELAY: Duration = Duration::from_millis(50);

/// A lease's validity and timers. Leases that arrive together share them until one is renewed.
#[derive(Clone)]
pub struct Times {
    pub ttl: Duration,
    pub validity: Validity,
    pub renew_at: Instant,
    /// If no renewal is confirmed by this time, the stream counts as stalled.
    pub confirm_by: Instant,
}

impl Times {
    /// For a lease that arrives now, and whose validity counts from `since`.
    pub fn new(since: Instant, ttl: Duration, grace: Duration, now: Instant) -> Self {
        let validity = Validity::new(since, ttl, grace);
        let interval = validity.renewal_interval();
        let renew_at = (since + interval).max(now + FIRST_RENEWAL_DELAY.min(interval / 4));
        Self { ttl, validity, renew_at, confirm_by: renew_at + validity.confirm_timeout() }
    }
}

/// The server keeps the key for this worker until at least `since + duration`.
#[derive(Clone, Copy)]
pub struct Validity {
    pub since: Instant,
    pub duration: Duration,
    /// Whether that holds even if the stream breaks.
    pub has_grace: bool,
    /// No event starts after this, because a renewal might not be confirmed before the lease is lost.
    pub start_by: Instant,
    /// When the handler must have stopped. Without a grace there is no such time, because the server
    /// can give the key to another worker before this one knows.
    pub deadline: Option<Instant>,
}

impl Validity {
    pub fn new(since: Instant, ttl: Duration, grace: Duration) -> Self {
        let has_grace = !grace.is_zero();
        let duration = if has_grace { ttl.min(grace) } else { ttl };
        let deadline = has_grace.then(|| since + duration / 20 * 19);
        Self { since, duration, has_grace, start_by: since + duration / 2, deadline }
    }

    pub fn renewal_interval(&self) -> Duration {
        self.duration / 5
    }

    /// How long a report may stay unconfirmed before another stream is tried.
    pub fn confirm_timeout(&self) -> Duration {
        self.renewal_interval() * 2
    }

    /// When a running handler is told that the lease is lost.
    pub fn lost_at(&self) -> Instant {
        if self.has_grace { self.end() - self.renewal_interval() } else { self.end() }
    }

    /// How long a handler has to stop, after it is told that the lease is lost.
    pub fn stop_time(&self) -> Duration {
        self.duration / 20 * 3
    }

    pub fn end(&self) -> Instant {
        self.since + self.duration
    }
}
