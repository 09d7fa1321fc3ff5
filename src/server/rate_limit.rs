//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// Allows a steady rate, and after a quiet spell a burst of several seconds' worth.
pub(super) struct RateLimit {
    /// When all that has been allowed would have been done at the steady rate.
    caught_up: Instant,
}

impl RateLimit {
    pub fn new(now: Instant) -> Self {
        Self { caught_up: now }
    }

    /// Takes a turn, or says how long it is until the next.
    pub fn take(&mut self, now: Instant, per_second: u32, burst: Duration) -> Result<(), Duration> {
        let next = self.caught_up.max(now) + Duration::from_secs(1) / per_second.max(1);
        if next > now + burst {
            return Err(next - (now + burst));
        }
        self.caught_up = next;
        Ok(())
    }

    /// Whether it is no different from a new one.
    pub fn is_rested(&self, now: Instant) -> bool {
        self.caught_up <= now
    }
}
