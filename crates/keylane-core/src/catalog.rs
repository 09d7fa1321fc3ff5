//! Where everything is: the pool's shards with their nodes, and the queues that are spread over them.
//!
//! Shard 0's ledger keeps it. That shard is on every node, so every node has a copy, which may trail. A queue
//! that is not in the map is on shard 0 itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// For each shard, the addresses of the nodes that are meant to hold it, the leader first. On a single server
/// there are none.
pub type Plan = BTreeMap<u32, Vec<String>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub pool: Arc<Pool>,
    pub queues: Arc<BTreeMap<Arc<str>, Arc<Layout>>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub plan: Plan,
    /// Members that are to hold none of it.
    pub drained: BTreeSet<String>,
    /// The numbers of shards that are being founded. No number is given out twice.
    reserved: Range<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Tells the queue from earlier ones of its name. 0 for a queue on shard 0.
    pub generation: u64,
    /// The shard of each part.
    pub shards: Vec<u32>,
    pub stage: Stage,
}

/// Making and removing take a step on each shard. Whoever finds either unfinished removes the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Creating,
    Ready,
    Deleting,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CatalogChange {
    /// Sets so many numbers aside, gives up those that were before, and answers with the first.
    ReserveShards(u32),
    /// The shards that were reserved last have been founded.
    AddShards(Plan),
    SetPlan {
        plan: Plan,
        drained: BTreeSet<String>,
    },
    /// Starts making a queue, and answers with its generation.
    BeginCreate {
        name: String,
        shards: Vec<u32>,
    },
    /// Moves a queue on to a later stage or, with `None`, out of the map.
    SetStage {
        name: String,
        generation: u64,
        to: Option<Stage>,
    },
    /// Shard 0 goes on above the ids and tokens of a queue that is being removed, and so does every later queue.
    RaiseFloor(Floor),
}

/// An id and a token that are above all that were used.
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
    /// Whether a shard with this number was begun and never finished. It has held nothing, and never will.
    pub fn has_abandoned(&self, number: u32) -> bool {
        number < self.reserved.start && !self.plan.contains_key(&number)
    }
}

impl Layout {
    /// Of a queue that is on shard 0.
    pub fn on_shard_zero() -> Self {
        Self { generation: 0, shards: vec![0], stage: Stage::Ready }
    }

    pub fn count(&self) -> u32 {
        self.shards.len() as u32
    }
}

impl Catalog {
    /// Whether nothing has changed since `earlier` was cloned from it.
    pub fn is_same(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &earlier.pool) && Arc::ptr_eq(&self.queues, &earlier.queues)
    }

    /// How many queues have a part on each shard of the pool.
    pub fn partitions_per_shard(&self) -> BTreeMap<u32, u32> {
        let mut counts: BTreeMap<_, _> = self.pool.plan.keys().map(|it| (*it, 0)).collect();
        for shard in self.queues.values().flat_map(|layout| &layout.shards) {
            *counts.entry(*shard).or_default() += 1;
        }
        counts
    }

    /// `generation` is for a queue that it begins.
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
            // No checkpoint could hold it.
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
