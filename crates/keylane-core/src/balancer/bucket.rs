//! The token bucket behind every rate limit of a tenant or a queue.
//!
//! The promise is at most `rate × T + max(1, rate / 10)` events in any `T` seconds. Tokens are spent when events are
//! sent, and not when they are granted, because the disk can delay a send. Until then they are only reserved.

use std::time::Duration;

use crate::ledger::{Rate, Time};

/// The bucket fills a little slower than the rate, and holds half of the permitted burst. That leaves a margin for
/// the network and the worker, which do not delay all events alike.
const PACE: f64 = 0.99;
const BURST: Duration = Duration::from_millis(50);
/// At a high rate, tokens are collected for this long, in place of a wake-up for each.
const LEAST_WAIT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bucket {
    /// The tokens that it had at `counted`. The default has been filling since 1970, so it is full.
    tokens: f64,
    counted: Time,
    pub reserved: u32,
}

impl Bucket {
    pub fn empty_at(counted: Time) -> Self {
        Self { counted, ..Self::default() }
    }

    pub fn drain(&mut self, now: Time) {
        (self.tokens, self.counted) = (0.0, now);
    }

    /// How many more events may be reserved.
    pub fn available(&self, rate: Rate, now: Time) -> u32 {
        (self.tokens(rate, now) as u32).saturating_sub(self.reserved)
    }

    /// When one more event may be reserved. It is never if that must wait for a reservation to end.
    pub fn next_token(&self, rate: Rate, now: Time) -> Time {
        match f64::from(self.reserved) + 1.0 {
            needed if needed > capacity(rate) => Time::MAX,
            needed => self.time_of(needed, rate).max(now + LEAST_WAIT),
        }
    }

    /// From this time on, the bucket is as good as new.
    pub fn full_at(&self, rate: Rate) -> Time {
        self.time_of(capacity(rate), rate)
    }

    /// Ends a reservation of `reserved` events, of which `sent` have been sent.
    pub fn settle(&mut self, reserved: u32, sent: u32, rate: Option<Rate>, now: Time) {
        self.reserved -= reserved;
        if let Some(rate) = rate.filter(|_| sent > 0) {
            self.tokens = (self.tokens(rate, now) - f64::from(sent.min(reserved))).max(0.0);
            self.counted = now;
        }
    }

    fn tokens(&self, rate: Rate, now: Time) -> f64 {
        (self.tokens + now.since(self.counted).as_secs_f64() * rate.0 * PACE).min(capacity(rate))
    }

    fn time_of(&self, tokens: f64, rate: Rate) -> Time {
        let seconds = (tokens - self.tokens).max(0.0) / (rate.0 * PACE);
        self.counted + Duration::from_micros((seconds * 1e6) as u64 + 1)
    }
}

fn capacity(rate: Rate) -> f64 {
    (0.5 + rate.0 * BURST.as_secs_f64()).max(1.0)
}
