//! Counts what the source has copied, and reports how far behind it is.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::Serialize;

use super::group::Member;

/// The counts are of records, since this process started.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Report {
    pub stored: u64,
    /// Records that were dropped because they had been stored before.
    pub replayed: u64,
    pub dead: u64,
    /// How many partitions this process has, and how many of their offsets are not committed.
    /// Both are `None` if Kafka does not answer.
    pub partitions: Option<usize>,
    pub lag: Option<u64>,
    pub paused: usize,
}

impl Report {
    pub(super) fn count(&mut self, duplicate: bool, dead: bool) {
        match (duplicate, dead) {
            (true, _) => self.replayed += 1,
            (false, true) => self.dead += 1,
            (false, false) => self.stored += 1,
        }
    }
}

/// Reports on a source from another thread. It does not keep the source in its consumer group.
#[derive(Clone)]
pub struct Monitor {
    pub(super) member: Weak<Member>,
    pub(super) report: Arc<Mutex<Report>>,
}

impl Monitor {
    /// Blocks while it asks the brokers for the lag.
    pub fn report(&self) -> Report {
        let (partitions, lag) = self.member.upgrade().and_then(|it| it.lag().ok()).unzip();
        Report { partitions, lag, ..*self.report.lock() }
    }
}
