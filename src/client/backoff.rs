//! The delay between retries.

use std::time::Duration;

use super::Error;

const MIN_DELAY: Duration = Duration::from_millis(10);
/// Kept short so that work resumes soon after a restart or an election.
const MAX_DELAY: Duration = Duration::from_secs(1);

/// Exponential backoff with jitter, so that clients that failed together do not retry together.
#[derive(Default)]
pub(super) struct Backoff {
    last: Duration,
}

impl Backoff {
    pub fn next(&mut self) -> Duration {
        self.last = (self.last * 2).clamp(MIN_DELAY, MAX_DELAY);
        self.last.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// The delay that the server asked for when it refused a request, or else the next backoff.
    pub fn after(&mut self, error: &Error) -> Duration {
        error.retry_after().filter(|_| !error.is_outage()).unwrap_or_else(|| self.next())
    }
}
