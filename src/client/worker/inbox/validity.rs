//! For how long the worker may rely on a lease, by its own clock.

use std::time::Duration;

use tokio::time::Instant;

/// The server keeps the key for this worker until at least `since + hold`.
#[derive(Clone, Copy)]
pub struct Term {
    pub since: Instant,
    pub hold: Duration,
    /// Whether that is so even if the stream breaks.
    pub has_grace: bool,
    /// A handler that started after this would have too little time to see a renewal through.
    pub start_by: Instant,
}

impl Term {
    pub fn new(since: Instant, ttl: Duration, grace: Duration) -> Self {
        let has_grace = !grace.is_zero();
        let hold = if has_grace { ttl.min(grace) } else { ttl };
        Self { since, hold, has_grace, start_by: since + hold / 2 }
    }

    /// The time between renewals.
    pub fn step(&self) -> Duration {
        self.hold / 5
    }

    /// For how long a report may go unconfirmed before another stream is tried.
    pub fn patience(&self) -> Duration {
        self.step() * 2
    }

    /// When a running handler is told that the lease is lost.
    pub fn lost_at(&self) -> Instant {
        if self.has_grace { self.end() - self.step() } else { self.end() }
    }

    /// How long a handler has to stop, once it has been told.
    pub fn notice(&self) -> Duration {
        self.hold / 20 * 3
    }

    /// When the handler must have stopped. Without a grace there is no such time, since the server
    /// may give the key away before the worker knows.
    pub fn deadline(&self) -> Option<Instant> {
        self.has_grace.then(|| self.since + self.hold / 20 * 19)
    }

    pub fn end(&self) -> Instant {
        self.since + self.hold
    }
}
