//! How fast a worker finishes events, measured only while it has some.

use std::time::Duration;

use crate::ledger::Time;

/// Decaying sums of events finished and of the time that handlers were occupied. Counting by handler, not
/// by worker, tells how long one key's run will take, and is right even when most handlers are free.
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
            // Long enough to span a few inboxes, short enough that a stalled worker soon gets no more.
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
        // One lucky round trip is no proof of great speed.
        self.events / self.handler_seconds.max(0.001)
    }
}
