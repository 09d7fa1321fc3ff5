//! The catalog: the pool of shards, the nodes that should hold each shard, and the shards of each queue.
//!
//! It is a state machine of its own, whose only input is [`CatalogChange`]. Its changes are records in shard 0's
//! log, and its state is part of shard 0's checkpoint. Every node holds shard 0, so every node has a copy of the
//! catalog, which may lag behind the leader's. A queue that is not in the catalog lives on shard 0.
//!
//! These types are encoded by position: add variants at the end, and never reorder fields.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// For each shard, the addresses of the nodes that should hold it, with the intended leader first. The lists are
/// empty on a single server.
pub type Plan = BTreeMap<u32, Vec<String>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub pool: Arc<Pool>,
    pub queues: Arc<BTreeMap<Arc<str>, Arc<Layout>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub plan: Plan,
    /// Members that an operator has drained. They should hold no shard of the pool.
    pub drained: BTreeSet<String>,
    /// The numbers of the shards that are being created. A number is never used twice.
    reserved: Range<u32>,
}

/// Where a queue's partitions are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Distinguishes the queue from earlier queues with the same name. It is 0 for a queue on shard 0.
    pub generation: u64,
    /// The shard of each partition.
    pub shards: Vec<u32>,
    pub stage: Stage,
}

/// Creating or deleting a queue takes one step on each of its shards. A leader that finds either unfinished deletes
/// the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Creating,
    Ready,
    Deleting,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CatalogChange {
    /// Reserves this many shard numbers, and abandons any earlier reservation. Returns the first number.
    ReserveShards(u32),
    /// Adds the reserved shards to the pool, now that they exist.
    AddShards(Plan),
    /// Changes which nodes should hold existing shards.
    SetPlan { plan: Plan, drained: BTreeSet<String> },
    /// Starts creating a queue. Returns its generation.
    BeginCreate { name: String, shards: Vec<u32> },
    /// Moves a queue to a later stage, or removes it from the catalog if `to` is `None`.
    SetStage { name: String, generation: u64, to: Option<Stage> },
    /// Raises shard 0's ids and tokens above those of a queue that is being deleted. Later queues start from shard
    /// 0's, so a queue that reuses the name never repeats an id or a token.
    RaiseFloor(Floor),
}

/// A lower bound for new ids and tokens: it is above all that have been used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floor {
    pub id: u64,
    pub token: u64,
}

impl Floor {
    pub fn highest(self, other: Self) -> Self {
        Self { id: self.id.max(other.id), token: self.token.max(other.token) }
    }
}

/// Why a change was not applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    /// Another leader changed the catalog after this change was planned.
    #[error("the leader has changed: try again")]
    Superseded,
    #[error("a queue needs at least one shard")]
    NoShards,
}

impl Pool {
    /// Whether this shard number was reserved and never added. Such a shard has no data, and never will.
    pub fn has_abandoned(&self, number: u32) -> bool {
        number < self.reserved.start && !self.plan.contains_key(&number)
    }
}

impl Layout {
    pub fn count(&self) -> u32 {
        self.shards.len() as u32
    }
}

impl Catalog {
    /// Whether nothing has changed since `earlier` was cloned from it.
    pub fn is_same(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &earlier.pool) && Arc::ptr_eq(&self.queues, &earlier.queues)
    }

    /// The number of partitions on each shard of the pool.
    pub fn partitions_per_shard(&self) -> BTreeMap<u32, u32> {
        let mut counts: BTreeMap<_, _> = self.pool.plan.keys().map(|it| (*it, 0)).collect();
        for shard in self.queues.values().flat_map(|layout| &layout.shards) {
            *counts.entry(*shard).or_default() += 1;
        }
        counts
    }

    /// Applies a committed change. `generation` is given to the queue if the change creates one.
    pub(crate) fn apply(
        &mut self,
        change: CatalogChange,
        generation: u64,
    ) -> Result<u64, CatalogError> {
        match change {
            CatalogChange::ReserveShards(count) => {
                let first = self.pool.reserved.end.max(1);
                Arc::make_mut(&mut self.pool).reserved = first..first.saturating_add(count);
                return Ok(first.into());
            }
            CatalogChange::AddShards(plan) => {
                if !plan.keys().copied().eq(self.pool.reserved.clone()) {
                    return Err(CatalogError::Superseded);
                }
                let pool = Arc::make_mut(&mut self.pool);
                pool.plan.extend(plan);
                pool.reserved.start = pool.reserved.end;
            }
            CatalogChange::SetPlan { mut plan, drained } => {
                let pool = Arc::make_mut(&mut self.pool);
                plan.retain(|number, _| pool.plan.contains_key(number));
                pool.plan.extend(plan);
                pool.drained = drained;
            }
            // A checkpoint with such a queue would be rejected when it is read.
            CatalogChange::BeginCreate { shards, .. } if shards.is_empty() => {
                return Err(CatalogError::NoShards);
            }
            CatalogChange::BeginCreate { name, shards } => {
                let layout = Layout { generation, shards, stage: Stage::Creating };
                Arc::make_mut(&mut self.queues).insert(name.into(), Arc::new(layout));
                return Ok(generation);
            }
            CatalogChange::SetStage { name, generation, to } => {
                let known = self.queues.get(&*name).filter(|it| {
                    it.generation == generation
                        && (it.stage == Stage::Creating || to != Some(Stage::Ready))
                });
                let layout = Layout::clone(known.ok_or(CatalogError::Superseded)?);
                let queues = Arc::make_mut(&mut self.queues);
                match to {
                    Some(stage) => queues.insert(name.into(), Arc::new(Layout { stage, ..layout })),
                    None => queues.remove(&*name),
                };
            }
            CatalogChange::RaiseFloor(_) => {}
        }
        Ok(0)
    }
}
