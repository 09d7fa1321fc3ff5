//! How much of its log a node of a cluster keeps, so that others catch up without a snapshot.

use std::collections::VecDeque;

use keylane_core::limits;

pub struct Retention {
    kept: u64,
    /// Indexes, each with the bytes applied through it. Oldest first.
    marks: VecDeque<(u64, u64)>,
    total: u64,
}

impl Retention {
    pub fn new(kept: u64) -> Self {
        Self { kept, marks: VecDeque::new(), total: 0 }
    }

    /// Notes that `total` bytes have been applied, through `index`.
    pub fn mark(&mut self, index: Option<u64>, total: u64) {
        self.total = total;
        let far_enough = self.marks.back().is_none_or(|(_, last)| total - last > self.kept / 16);
        if let Some(index) = index.filter(|_| far_enough) {
            if self.marks.len() == MARKS {
                self.marks.pop_front();
            }
            self.marks.push_back((index, total));
        }
    }

    /// The last entry that may go. `needed` is the first that a follower who answers still lacks.
    /// It is kept until the log is so long that a snapshot of `live` bytes is the shorter way.
    pub fn spare(&self, needed: Option<u64>, live: u64) -> Option<u64> {
        let confirmed = needed.map_or(Some(u64::MAX), |first| first.checked_sub(1));
        let most = self.kept + limits::LOG_HELD + 2 * live;
        self.before(self.kept).min(confirmed).max(self.before(most))
    }

    /// The last entry that at least `bytes` follow.
    fn before(&self, bytes: u64) -> Option<u64> {
        self.marks.iter().rfind(|(_, at)| self.total - at >= bytes).map(|(index, _)| *index)
    }
}

/// At the default spacing, these span a terabyte.
const MARKS: usize = 65_536;
