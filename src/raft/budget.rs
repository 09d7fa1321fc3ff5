//! Tracks how much memory, cache and disk the shards of this node use, so that they can share one budget.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// The sums of the three fields of [`Usage`], over all shards.
#[derive(Clone, Default)]
pub struct Budget(Arc<[AtomicU64; 3]>);

/// The usage of one shard, or the sum for several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The number of shards that lead and hold events. These divide the cache equally.
    pub shards: u64,
    pub memory: u64,
    /// Disk space that is kept free, so that acks can still be written when the disk is full.
    pub reserve: u64,
}

/// One shard's entry in the budget. Dropping it removes the shard's usage.
pub struct Share {
    budget: Budget,
    own: [u64; 3],
}

impl Budget {
    pub fn share(&self) -> Share {
        Share { budget: self.clone(), own: [0; 3] }
    }
}

impl Share {
    /// Records this shard's usage, and returns the total of all other shards.
    pub fn update(&mut self, usage: Usage) -> Usage {
        let now = [usage.shards, usage.memory, usage.reserve];
        let before = std::mem::replace(&mut self.own, now);
        let [shards, memory, reserve] = std::array::from_fn(|at| {
            self.budget.0[at].fetch_add(now[at].wrapping_sub(before[at]), Relaxed) - before[at]
        });
        Usage { shards, memory, reserve }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.update(Usage::default());
    }
}
