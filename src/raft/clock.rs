//! The shard's clock. It reads the wall clock once, at the start, and then follows the monotonic clock. Setting the
//! system time therefore cannot end a lease.

use std::time::{Duration, SystemTime};

use keylane_core::ledger::Time;
use tokio::time::Instant;

#[derive(Clone, Copy)]
pub struct Clock {
    wall: Time,
    started: Instant,
}

impl Clock {
    pub fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { wall: Time::from_micros(since_epoch.as_micros() as u64), started: Instant::now() }
    }

    pub fn now(&self) -> Time {
        self.time(Instant::now())
    }

    pub fn time(&self, instant: Instant) -> Time {
        self.wall + instant.saturating_duration_since(self.started)
    }

    pub fn instant(&self, time: Time) -> Instant {
        self.started + Duration::from_micros(time.as_micros().saturating_sub(self.wall.as_micros()))
    }
}
