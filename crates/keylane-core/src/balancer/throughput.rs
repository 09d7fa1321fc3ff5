//! Estimates how fast a worker finishes events. Only the time during which it has work counts.

use std::time::Duration;

use crate::ledger::Time;

/// Exponentially decaying sums of finished events and of busy handler time.
///
/// The rate is per handler, and not per worker. That predicts how long one key's run takes, even when most handlers
/// are idle.
#[derive(Clone, Debug, Default)]
pub struct Throughput {
    events: f64,
    handler_seconds: f64,
    until: Time,
}

impl Throughput {
    /// Accounts for the time since the last call, during which `busy` handlers had work.
    pub fn advance(&mut self, now: Time, busy: u32, target: Duration) {
        if now > self.until && busy > 0 {
            // The window covers a few inboxes, but is short enough that a stalled worker soon gets no more events.
            let memory = 3.0 * target.as_secs_f64();
            let kept = (-now.since(self.until).as_secs_f64() / memory).exp();
            self.events *= kept;
            self.handler_seconds =
                self.handler_seconds * kept + f64::from(busy) * memory * (1.0 - kept);
        }
        self.until = now;
    }

    pub fn finished(&mut self, events: u32) {
        self.events += f64::from(events);
    }

    /// Events per second, for one handler.
    pub fn per_handler(&self) -> f64 {
        // The lower bound keeps one very fast event from inflating the estimate.
        self.events / self.handler_seconds.max(0.001)
    }
}
