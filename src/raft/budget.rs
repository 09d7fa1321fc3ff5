//! What a server's shards draw on together: memory, the cache and the disk.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

#[derive(Clone, Default)]
pub struct Budget(Arc<[AtomicU64; 3]>);

/// What some shards take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// How many of them lead and have events, and so a use for the cache.
    pub shards: u64,
    pub memory: u64,
    /// The disk space that they keep free, so that they can always be drained.
    pub reserve: u64,
}

/// One shard's usage, which counts until this is dropped.
pub struct Claim {
    budget: Budget,
    own: [u64; 3],
}

impl Budget {
    pub fn claim(&self) -> Claim {
        Claim { budget: self.clone(), own: [0; 3] }
    }
}

impl Claim {
    /// Returns what the other shards take.
    pub fn update(&mut self, usage: Usage) -> Usage {
        let now = [usage.shards, usage.memory, usage.reserve];
        let before = std::mem::replace(&mut self.own, now);
        let [shards, memory, reserve] = std::array::from_fn(|at| {
            self.budget.0[at].fetch_add(now[at].wrapping_sub(before[at]), Relaxed) - before[at]
        });
        Usage { shards, memory, reserve }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.update(Usage::default());
    }
}
