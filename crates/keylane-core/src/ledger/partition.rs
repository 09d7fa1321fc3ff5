//! Partitions: a queue with `n` shards is stored as `n` separate queues, one in each shard's ledger.
//!
//! Each shard counts its own *local* ids and tokens. Users see *external* ones. Partition `i` of `n` uses the
//! external numbers for which `number % n == i`. So they are unique within the queue, and each identifies its
//! partition. `lineage.rs` has the conversions, which also cover the numbers from before a queue grew.

use serde::{Deserialize, Serialize};

use crate::catalog::Floor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// The queue's generation in the catalog.
    pub generation: u64,
    /// The queue is being deleted, and accepts no more pushes or workers.
    pub retired: bool,
    pub(super) ids: Numbering,
    pub(super) tokens: Numbering,
}

/// Converts between local and external numbers: `external = local * step + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Numbering {
    step: std::num::NonZeroU32,
    /// This may be negative, so the arithmetic wraps.
    offset: u64,
}

impl Numbering {
    const IDENTITY: Self = Self { step: std::num::NonZeroU32::MIN, offset: 0 };

    /// Maps the local number `next` to the first external number of partition `index` that is at least `floor`.
    pub(super) fn new(index: u32, count: u32, next: u64, floor: u64) -> Self {
        let step = count.try_into().unwrap_or(std::num::NonZeroU32::MIN);
        let stride = u64::from(step.get());
        let first = floor.div_ceil(stride).wrapping_mul(stride).wrapping_add(index.into());
        Self { step, offset: first.wrapping_sub(next.wrapping_mul(stride)) }
    }

    pub fn step(self) -> u32 {
        self.step.get()
    }

    pub fn to_external(self, local: u64) -> u64 {
        local.wrapping_mul(self.step.get().into()).wrapping_add(self.offset)
    }

    /// Returns `None` if the number belongs to another partition.
    pub fn to_local(self, external: u64) -> Option<u64> {
        let (scaled, step) = (external.wrapping_sub(self.offset) as i64, self.step.get().into());
        (scaled.rem_euclid(step) == 0).then(|| scaled.div_euclid(step) as u64)
    }
}

impl Partition {
    /// A queue that lives entirely on shard 0. Its local and external numbers are the same.
    pub const UNPARTITIONED: Self = Self {
        generation: 0,
        retired: false,
        ids: Numbering::IDENTITY,
        tokens: Numbering::IDENTITY,
    };

    /// `next` holds the shard's next local id and token. External ids and tokens start at `floor` or above.
    pub fn new(generation: u64, index: u32, count: u32, next: Floor, floor: Floor) -> Self {
        Self {
            generation,
            retired: false,
            ids: Numbering::new(index, count, next.id, floor.id),
            tokens: Numbering::new(index, count, next.token, floor.token),
        }
    }

    pub fn count(&self) -> u32 {
        self.ids.step.get()
    }

    pub fn index(&self) -> u32 {
        (self.ids.offset as i64).rem_euclid(self.count().into()) as u32
    }

    pub fn is_unpartitioned(&self) -> bool {
        self.generation == 0
    }
}
