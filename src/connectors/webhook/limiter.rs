//! Limits the requests that one receiver has at once, so that a slow one cannot hold every handler.
//!
//! A request over the limit waits in its handler only if its turn is near. Otherwise its key goes
//! back to the server until about the time of its turn, and the handler is free for another key.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

/// The longest that a request waits in its handler.
const MAX_WAIT: Duration = Duration::from_millis(100);
/// The longest that a key is postponed, and so the longest that it lags once a receiver recovers.
const MAX_POSTPONEMENT: Duration = Duration::from_secs(30);

pub struct Limiter {
    limit: usize,
    /// Only the receivers that have a request running or waiting.
    receivers: Mutex<HashMap<String, Receiver>>,
}

struct Receiver {
    permits: Arc<Semaphore>,
    /// The requests that are running or waiting.
    requests: usize,
    /// How long the latest request took, and when it ended.
    latency: Duration,
    last_end: Instant,
    /// When the key that was postponed last will return.
    last_turn: Instant,
}

/// Counts as one of a receiver's requests until it is dropped.
pub struct Permit<'a> {
    limiter: &'a Limiter,
    name: String,
    /// `None` while the request waits.
    running: Option<(OwnedSemaphorePermit, Instant)>,
}

impl Limiter {
    pub fn new(limit: usize) -> Self {
        Self { limit, receivers: Mutex::default() }
    }

    /// Returns a permit for a request to the receiver `name`, or how long to postpone the event.
    pub async fn acquire(&self, name: String) -> Result<Permit<'_>, Duration> {
        let permits = {
            let mut receivers = self.receivers.lock();
            let receiver =
                receivers.entry(name.clone()).or_insert_with(|| Receiver::new(self.limit));
            let place_in_line = (receiver.requests + 1).saturating_sub(self.limit);
            if receiver.interval(self.limit) * place_in_line as u32 > MAX_WAIT {
                return Err(receiver.next_turn(self.limit));
            }
            receiver.requests += 1;
            receiver.permits.clone()
        };
        let mut permit = Permit { limiter: self, name, running: None };
        let Ok(Ok(acquired)) = timeout(MAX_WAIT, permits.acquire_owned()).await else {
            return Err(MAX_WAIT);
        };
        permit.running = Some((acquired, Instant::now()));
        Ok(permit)
    }
}

impl Receiver {
    fn new(limit: usize) -> Self {
        let (permits, now) = (Arc::new(Semaphore::new(limit)), Instant::now());
        Self { permits, requests: 0, latency: Duration::ZERO, last_end: now, last_turn: now }
    }

    /// The expected time from the end of one request to the end of the next.
    fn interval(&self, limit: usize) -> Duration {
        self.latency.max(self.last_end.elapsed()) / limit as u32
    }

    /// Spaces postponed keys out at the receiver's pace, so that each is seldom postponed twice.
    fn next_turn(&mut self, limit: usize) -> Duration {
        let now = Instant::now();
        let turn = self.last_turn.max(now + MAX_WAIT) + self.interval(limit);
        self.last_turn = turn.min(now + MAX_POSTPONEMENT);
        self.last_turn - now
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut receivers = self.limiter.receivers.lock();
        let receiver = receivers.get_mut(&self.name).expect("a receiver outlives its permits");
        if let Some((_, start)) = self.running.take() {
            (receiver.latency, receiver.last_end) = (start.elapsed(), Instant::now());
        }
        receiver.requests -= 1;
        if receiver.requests == 0 {
            receivers.remove(&self.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_request_over_the_limit_takes_the_next_permit_of_a_fast_receiver() {
        let limiter = Limiter::new(1);
        let first = limiter.acquire("a".into()).await.unwrap();
        limiter.receivers.lock().get_mut("a").unwrap().last_end += MAX_POSTPONEMENT;
        let mut second = Box::pin(limiter.acquire("a".into()));
        assert!((&mut second).now_or_never().is_none());
        drop(first);
        assert!(second.await.is_ok());
        assert!(limiter.receivers.lock().is_empty());
    }

    #[tokio::test]
    async fn the_keys_of_a_slow_receiver_are_postponed_at_once_and_spaced_out() {
        let limiter = Limiter::new(1);
        let _running = limiter.acquire("slow".into()).await.unwrap();
        limiter.receivers.lock().get_mut("slow").unwrap().latency = Duration::from_secs(12);
        let postpone = || limiter.acquire("slow".into()).now_or_never().unwrap().err().unwrap();
        let delays = [postpone(), postpone(), postpone()];
        assert!(delays[0] > Duration::from_secs(12) && delays[1] > delays[0], "{delays:?}");
        assert_eq!(delays[2], MAX_POSTPONEMENT);
        assert!(limiter.acquire("other".into()).await.is_ok());
    }
}
