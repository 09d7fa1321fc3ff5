//! How long to wait between tries.

use std::time::Duration;

use super::Error;

const FIRST: Duration = Duration::from_millis(10);
/// Short, so that work resumes soon after a restart or an election.
const LONGEST: Duration = Duration::from_secs(1);

/// Doubling waits with jitter, so that clients that failed together do not return together.
#[derive(Default)]
pub(super) struct Backoff {
    last: Duration,
}

impl Backoff {
    pub fn next(&mut self) -> Duration {
        self.last = (self.last * 2).clamp(FIRST, LONGEST);
        self.last.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// The wait that the server asked for, if it refused; otherwise the next one.
    pub fn after(&mut self, error: &Error) -> Duration {
        error.retry_after().filter(|_| !error.is_outage()).unwrap_or_else(|| self.next())
    }
}
