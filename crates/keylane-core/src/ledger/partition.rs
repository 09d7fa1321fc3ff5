//! What makes a queue of a ledger one part of a queue that has several.
//!
//! Each shard counts its own ids and tokens. Users see them stretched, so that part `i` of `n` has those that
//! leave `i` when divided by `n`: they are unique in the queue, and each says where it belongs.

use serde::{Deserialize, Serialize};

use super::EventId;
use crate::catalog::Floor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// As in the map.
    pub generation: u64,
    /// The queue is being removed, and takes no more pushes or workers.
    pub retired: bool,
    pub ids: Numbering,
    pub tokens: Numbering,
}

/// Turns a shard's own numbers into those that users see, and back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numbering {
    step: std::num::NonZeroU32,
    /// Wraps, since it may be below zero.
    offset: u64,
}

impl Numbering {
    const IDENTITY: Self = Self { step: std::num::NonZeroU32::MIN, offset: 0 };

    /// Shows `next` as the first number of the part from `floor` on.
    fn new(index: u32, count: u32, next: u64, floor: u64) -> Self {
        let step = count.try_into().unwrap_or(std::num::NonZeroU32::MIN);
        let stride = u64::from(step.get());
        let first = floor.div_ceil(stride).wrapping_mul(stride).wrapping_add(index.into());
        Self { step, offset: first.wrapping_sub(next.wrapping_mul(stride)) }
    }

    pub fn to_external(self, local: u64) -> u64 {
        local.wrapping_mul(self.step.get().into()).wrapping_add(self.offset)
    }

    /// `None` if the number is another part's.
    pub fn to_local(self, external: u64) -> Option<u64> {
        let (scaled, step) = (external.wrapping_sub(self.offset) as i64, self.step.get().into());
        (scaled.rem_euclid(step) == 0).then(|| scaled.div_euclid(step) as u64)
    }
}

impl Partition {
    /// A queue that is all on shard 0.
    pub const UNPARTITIONED: Self = Self {
        generation: 0,
        retired: false,
        ids: Numbering::IDENTITY,
        tokens: Numbering::IDENTITY,
    };

    /// `next` is the shard's next id and token, and `floor` what users must see at least.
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

    pub fn external_id(&self, id: EventId) -> u64 {
        self.ids.to_external(id.0)
    }

    /// No event has the id 0.
    pub fn local_id(&self, external: u64) -> EventId {
        EventId(self.ids.to_local(external).unwrap_or(0))
    }
}
