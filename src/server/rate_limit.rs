//! A rate limiter (the generic cell rate algorithm).

use std::time::{Duration, Instant};

/// Allows a steady rate, and a burst after a quiet period.
pub(super) struct RateLimit {
    /// The time by which everything that was allowed would have happened at the steady rate.
    caught_up: Instant,
}

impl RateLimit {
    pub fn new(now: Instant) -> Self {
        Self { caught_up: now }
    }

    /// Allows one occurrence, or returns how long to wait. A burst is `burst` worth of the steady rate.
    pub fn take(&mut self, now: Instant, per_second: u32, burst: Duration) -> Result<(), Duration> {
        let next = self.caught_up.max(now) + Duration::from_secs(1) / per_second.max(1);
        if next > now + burst {
            return Err(next - (now + burst));
        }
        self.caught_up = next;
        Ok(())
    }

    /// Whether it has fully recovered, and so can be dropped.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.caught_up <= now
    }
}
