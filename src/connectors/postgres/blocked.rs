//! The keys whose first row cannot be pushed. Reads pass over their rows until they are released.
//!
//! This is only in memory. A new session meets the same rows first, and blocks the same keys.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use keylane_core::limits::POSTGRES_BLOCKED_KEYS;
use tracing::warn;

use super::{
    report::BlockedRow,
    row::{Lane, RowVersion},
    sink::SLOTS,
};
use crate::text::escape;

/// The wait before a refused key is tried again. It doubles while the same row is refused.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// The blocked rows that one summary lists, and that are logged in one [`WARNING_WINDOW`].
const LISTED: usize = 10;
const WARNING_WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Blocked {
    lanes: BTreeMap<Lane, Block>,
    /// When the recent warnings were logged.
    warnings: Vec<Instant>,
}

struct Block {
    row: RowVersion,
    reason: String,
    /// No row of the lane has a lower id.
    floor: i64,
    wait: Duration,
    until: Until,
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    /// The row is invalid, and waits for an operator.
    Changed,
    Time(Instant),
    /// The lane is being tried again.
    Released,
}

impl Blocked {
    /// Blocks a lane until its row is updated or deleted.
    pub fn invalid(&mut self, lane: Lane, row: RowVersion, floor: i64, reason: &str) {
        let reason = format!("{reason}: update or delete the row");
        self.insert(
            lane,
            Block { row, reason, floor, wait: Duration::ZERO, until: Until::Changed },
        );
    }

    /// Blocks a lane for a while, because the queue has refused its row.
    pub fn refused(&mut self, lane: Lane, row: RowVersion, floor: i64, reason: String) {
        let known = self.lanes.get(&lane).filter(|block| block.row == row);
        let wait = known.map_or(SHORTEST_WAIT, |block| LONGEST_WAIT.min(2 * block.wait));
        let until = Until::Time(Instant::now() + wait);
        self.insert(lane, Block { row, reason, floor, wait, until });
    }

    fn insert(&mut self, lane: Lane, block: Block) {
        let is_new = self.lanes.get(&lane).is_none_or(|known| known.row != block.row);
        self.warnings.retain(|at| at.elapsed() < WARNING_WINDOW);
        if is_new && self.warnings.len() < LISTED {
            self.warnings.push(Instant::now());
            warn!("{}", escape(&block.describe().to_string()));
        }
        self.lanes.insert(lane, block);
    }

    /// Whether no more lanes can be blocked. Nothing is read until one is released.
    pub fn is_full(&self) -> bool {
        self.lanes.values().filter(|it| it.until != Until::Released).count()
            >= POSTGRES_BLOCKED_KEYS
    }

    pub fn holds(&self, lane: Lane) -> bool {
        self.lanes.get(&lane).is_some_and(|block| block.until != Until::Released)
    }

    /// The lanes that a read must pass over.
    pub fn held(&self) -> Vec<Lane> {
        let held = self.lanes.iter().filter(|(_, block)| block.until != Until::Released);
        held.map(|(lane, _)| *lane).collect()
    }

    pub fn invalid_rows(&self) -> Vec<RowVersion> {
        self.lanes.values().filter(|it| it.until == Until::Changed).map(|it| it.row).collect()
    }

    /// Releases the lanes whose invalid row is not in `unchanged`. Returns the id to read from.
    pub fn release_changed(&mut self, unchanged: &HashSet<RowVersion>) -> Option<i64> {
        let changed = |it: &&mut Block| it.until == Until::Changed && !unchanged.contains(&it.row);
        self.lanes.values_mut().filter(changed).map(Block::release).min()
    }

    /// Releases the refused lanes that have waited longest, as many as one push can try. Returns the
    /// id to read from.
    pub fn release_due(&mut self) -> Option<i64> {
        let now = Instant::now();
        let if_due = |block: &Block| match block.until {
            Until::Time(time) if time <= now => Some(time),
            _ => None,
        };
        let mut due: Vec<_> = self.lanes.values_mut().filter(|it| if_due(it).is_some()).collect();
        due.sort_unstable_by_key(|block| if_due(block));
        due.into_iter().take(SLOTS).map(Block::release).min()
    }

    /// Forgets the released lanes whose row is at or below `id`. The caller has copied all such rows.
    pub fn forget_released(&mut self, id: i64) {
        self.lanes.retain(|_, block| block.until != Until::Released || block.row.id > id);
    }

    /// How many lanes are blocked, and the oldest of their rows.
    pub fn summarize(&self) -> (u64, Vec<BlockedRow>) {
        let mut oldest: Vec<_> = self.lanes.values().collect();
        oldest.sort_unstable_by_key(|block| block.row.id);
        (oldest.len() as u64, oldest.into_iter().take(LISTED).map(Block::describe).collect())
    }
}

impl Block {
    fn release(&mut self) -> i64 {
        self.until = Until::Released;
        self.floor
    }

    fn describe(&self) -> BlockedRow {
        BlockedRow { id: self.row.id, reason: self.reason.clone() }
    }
}
