//! Holds back requests to a receiver that has said that it is overloaded.
//!
//! The queue's backoff slows only the key that failed. Without this, each of the receiver's other
//! keys would add a request, and lose an attempt.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use keylane_core::limits::{WEBHOOK_THROTTLE, WEBHOOK_THROTTLED_RECEIVERS};
use parking_lot::Mutex;

/// The wait if the response has no `Retry-After`.
const DEFAULT_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Throttle {
    /// When each wait ends, by a hash of the receiver's name, which can be a long URL.
    ends: Mutex<HashMap<u64, Instant>>,
    hasher: RandomState,
}

impl Throttle {
    pub fn start(&self, receiver: &str, retry_after: Option<Duration>) {
        let end = Instant::now() + retry_after.unwrap_or(DEFAULT_WAIT).min(WEBHOOK_THROTTLE);
        let mut ends = self.ends.lock();
        if ends.len() >= WEBHOOK_THROTTLED_RECEIVERS {
            // Most have ended. A receiver that is still overloaded will say so again.
            ends.clear();
        }
        let known = ends.entry(self.hasher.hash_one(receiver)).or_insert(end);
        *known = end.max(*known);
    }

    /// Fails with the time that the receiver's requests must still wait.
    pub fn check(&self, receiver: &str) -> Result<(), Duration> {
        let end = self.ends.lock().get(&self.hasher.hash_one(receiver)).copied();
        end.and_then(|end| end.checked_duration_since(Instant::now())).map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_and_the_number_of_receivers_are_limited() {
        let throttle = Throttle::default();
        throttle.start("a", Some(Duration::from_secs(3600)));
        throttle.start("a", None);
        assert!((DEFAULT_WAIT..=WEBHOOK_THROTTLE).contains(&throttle.check("a").unwrap_err()));
        assert!(throttle.check("b").is_ok());
        (0..WEBHOOK_THROTTLED_RECEIVERS).for_each(|n| throttle.start(&n.to_string(), None));
        assert!(throttle.ends.lock().len() <= WEBHOOK_THROTTLED_RECEIVERS);
    }
}
