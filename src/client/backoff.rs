//! How long to wait between tries.

use std::time::Duration;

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
}
