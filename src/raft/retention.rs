//! Decides how much log a cluster's replica keeps, so that followers can catch up without a snapshot.

use std::collections::VecDeque;

use keylane_core::limits;

pub struct Retention {
    kept: u64,
    /// Samples of a log index and the total bytes applied up to it, oldest first.
    samples: VecDeque<(u64, u64)>,
    total: u64,
}

impl Retention {
    pub fn new(kept: u64) -> Self {
        Self { kept, samples: VecDeque::new(), total: 0 }
    }

    /// Records that `total` bytes have been applied up to `index`.
    pub fn record(&mut self, index: Option<u64>, total: u64) {
        self.total = total;
        let far_enough = self.samples.back().is_none_or(|(_, last)| total - last > self.kept / 16);
        if let Some(index) = index.filter(|_| far_enough) {
            if self.samples.len() == MAX_SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back((index, total));
        }
    }

    /// The last index that may be purged. `needed` is the first index that a reachable follower lacks. That entry is
    /// kept until the log is so long that sending a snapshot of `live` bytes would be cheaper.
    pub fn purgeable(&self, needed: Option<u64>, live: u64) -> Option<u64> {
        let confirmed = needed.map_or(Some(u64::MAX), |first| first.checked_sub(1));
        let max_bytes = self.kept + limits::LOG_HELD + 2 * live;
        self.before(self.kept).min(confirmed).max(self.before(max_bytes))
    }

    /// The last sampled index that is followed by at least `bytes` of log.
    fn before(&self, bytes: u64) -> Option<u64> {
        self.samples.iter().rfind(|(_, at)| self.total - at >= bytes).map(|(index, _)| *index)
    }
}

/// The most samples that are kept. At the default spacing they cover a terabyte of log.
const MAX_SAMPLES: usize = 65_536;
