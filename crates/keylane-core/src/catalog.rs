//! The catalog: the pool of shards, the nodes that should hold each shard, and the shards of each queue.
//!
//! It is a state machine of its own, whose only input is [`CatalogChange`]. Its changes are records in shard 0's
//! log, and its state is part of shard 0's checkpoint. Every node holds shard 0, so every node has a copy of the
//! catalog, which may lag behind the leader's. A queue that is not in the catalog lives on shard 0. If it
//! grows, it enters the catalog, and its partition 0 stays on shard 0.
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
    /// The queues that are growing. A checkpoint stores them in items of their own.
    #[serde(skip)]
    pub growths: Arc<BTreeMap<Arc<str>, Growth>>,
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

/// A queue on its way to more partitions. Its layout gets the new shards when they are ready for its pushes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    /// How many partitions it had.
    pub from: u32,
    /// The shard of each partition, starting with those.
    pub shards: Vec<u32>,
    /// How many it is to have in the end. If that is more than `shards`, another growth follows this one.
    pub goal: u32,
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
    /// Starts adding partitions on these shards, or raises the goal of the growth that is under way.
    BeginGrowth { name: String, added: Vec<u32>, goal: u32 },
    /// Gives a queue's layout the shards of its growth to `count` partitions.
    SwitchLayout { name: String, generation: u64, count: u32 },
    /// Ends that growth. If its goal is higher, the next one starts, with partitions on the `added` shards.
    EndGrowth { name: String, generation: u64, count: u32, added: Vec<u32> },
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

impl Growth {
    /// The growth of `layout` by the `added` shards, unless they give it no multiple of its partitions.
    fn new(layout: &Layout, added: Vec<u32>, goal: u32) -> Result<Self, CatalogError> {
        let growth =
            Self { from: layout.count(), shards: [&layout.shards[..], &added].concat(), goal };
        let is_valid = growth.count() == goal
            && goal > growth.from
            && goal.is_multiple_of(growth.from)
            && BTreeSet::from_iter(&growth.shards).len() == growth.shards.len();
        if is_valid { Ok(growth) } else { Err(CatalogError::Superseded) }
    }

    pub fn count(&self) -> u32 {
        self.shards.len() as u32
    }
}

impl Catalog {
    /// Whether nothing has changed since `earlier` was cloned from it.
    pub fn is_same(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.pool, &earlier.pool)
            && Arc::ptr_eq(&self.queues, &earlier.queues)
            && Arc::ptr_eq(&self.growths, &earlier.growths)
    }

    /// The shards that hold a queue's partitions, including those that its layout does not have yet.
    pub fn shards_of(&self, name: &str) -> &[u32] {
        let growing = self.growths.get(name).map(|growth| &growth.shards);
        growing.or(self.queues.get(name).map(|layout| &layout.shards)).map_or(&[], |it| it)
    }

    /// The number of partitions on each shard of the pool.
    pub fn partitions_per_shard(&self) -> BTreeMap<u32, u32> {
        let mut counts: BTreeMap<_, _> = self.pool.plan.keys().map(|it| (*it, 0)).collect();
        for shard in self.queues.keys().flat_map(|name| self.shards_of(name)) {
            counts.entry(*shard).and_modify(|count| *count += 1);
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
                let mut layout = Layout::clone(known.ok_or(CatalogError::Superseded)?);
                // Deleting a queue ends its growth, and covers the new partitions too.
                if let Some(growth) = Arc::make_mut(&mut self.growths).remove(&*name) {
                    layout.shards = growth.shards;
                }
                let queues = Arc::make_mut(&mut self.queues);
                match to {
                    Some(stage) => queues.insert(name.into(), Arc::new(Layout { stage, ..layout })),
                    None => queues.remove(&*name),
                };
            }
            CatalogChange::RaiseFloor(_) => {}
            CatalogChange::BeginGrowth { name, added, goal } => {
                let on_shard_zero = || Layout { generation, shards: vec![0], stage: Stage::Ready };
                let layout =
                    self.queues.get(&*name).cloned().unwrap_or_else(|| on_shard_zero().into());
                let growth = match self.growths.get(&*name) {
                    _ if layout.stage != Stage::Ready => Err(CatalogError::Superseded),
                    None => Growth::new(&layout, added, goal),
                    Some(it) if goal.is_multiple_of(it.goal) && goal > 0 => {
                        Ok(Growth { goal, ..it.clone() })
                    }
                    Some(_) => Err(CatalogError::Superseded),
                }?;
                Arc::make_mut(&mut self.growths).insert(name.as_str().into(), growth);
                Arc::make_mut(&mut self.queues).insert(name.into(), layout);
            }
            CatalogChange::SwitchLayout { name, generation, count } => {
                let (layout, growth) = self.growth_to(&name, generation, count)?;
                let layout = Layout { shards: growth.shards.clone(), ..*layout };
                Arc::make_mut(&mut self.queues).insert(name.into(), Arc::new(layout));
            }
            CatalogChange::EndGrowth { name, generation, count, added } => {
                let (layout, growth) = self.growth_to(&name, generation, count)?;
                let next = (growth.goal > count).then(|| Growth::new(layout, added, growth.goal));
                let growths = Arc::make_mut(&mut self.growths);
                match next.transpose()? {
                    Some(next) => growths.insert(name.into(), next),
                    None => growths.remove(&*name),
                };
            }
        }
        Ok(0)
    }

    fn growth_to(
        &self,
        name: &str,
        generation: u64,
        count: u32,
    ) -> Result<(&Layout, &Growth), CatalogError> {
        let layout = self.queues.get(name).filter(|layout| layout.generation == generation);
        let growth = self.growths.get(name).filter(|growth| growth.count() == count);
        layout.map(|it| &**it).zip(growth).ok_or(CatalogError::Superseded)
    }
}
