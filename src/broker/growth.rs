//! Grows a queue: the controller's part of the steps that `ledger/split.rs` in the core describes.
//!
//! The controller keeps nothing in memory. It asks the partitions how far they have come, and takes the next step. So
//! a growth goes on after any crash.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use keylane_core::{
    balancer::{SplitReport, SplitStage},
    catalog::{Catalog, CatalogChange, Growth, Layout, Stage},
};
use tokio::time::{Instant, sleep};

use super::{Broker, CATALOG_TIMEOUT, targets};
use crate::{
    cluster::LocalShard,
    raft::Leader,
    wire::{
        Error, Result,
        internal::{GrowPart, GrowStep, Target},
    },
};

/// How often the partitions are asked. The shorter time applies while pushes wait for the answer.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
pub(super) const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(5);

impl Broker {
    /// Starts growing a queue to `goal` partitions, or raises the goal of its growth. The caller has checked the number
    /// and the cluster's version.
    pub(super) async fn grow(&self, name: &str, goal: u32) -> Result<()> {
        let _lock = self.name_lock(name).lock().await;
        let catalog = self.shards().current_catalog().await?;
        let added = match catalog.growths.contains_key(name) {
            true => Vec::new(),
            false => self.choose_added_shards(&catalog, name, goal).await?,
        };
        self.shards()
            .change_catalog(CatalogChange::BeginGrowth { name: name.into(), added, goal })
            .await?;
        Ok(())
    }

    async fn choose_added_shards(
        &self,
        catalog: &Catalog,
        name: &str,
        goal: u32,
    ) -> Result<Vec<u32>> {
        let own = Some(catalog.shards_of(name)).filter(|it| !it.is_empty()).unwrap_or(&[0]);
        let pool_size = goal - u32::from(own.contains(&0));
        self.least_used_shards(goal.saturating_sub(own.len() as u32), pool_size, own).await
    }

    /// Takes every growing queue through its steps while this node is the controller. Returns when the node stops.
    pub async fn run_growths(self) {
        let (mut catalog, mut status) = (self.shards().catalog_changes(), self.shards().status());
        loop {
            let growths = catalog.borrow_and_update().growths.clone();
            if status.borrow_and_update().leader == Leader::Here && !growths.is_empty() {
                // Whatever fails is tried again. The partitions tell operators what they wait for.
                join_all(growths.keys().map(|name| self.advance_growth(name))).await;
                sleep(POLL_INTERVAL).await;
                continue;
            }
            tokio::select! {
                Ok(()) = catalog.changed() => {}
                changed = status.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn advance_growth(&self, name: &str) -> Result<()> {
        let catalog = self.shards().current_catalog().await?;
        let (Some(layout), Some(growth)) = (catalog.queues.get(name), catalog.growths.get(name))
        else {
            return Ok(());
        };
        let (generation, count) = (layout.generation, growth.count());
        let all = grown_targets(layout, growth);
        let (parents, children) = all.split_at(growth.from as usize);
        let (mut slowest, fastest) = self.stages(name, parents, GrowStep::Unspecified).await?;

        if layout.count() == count {
            if slowest == SplitStage::Done {
                let added = match growth.goal > count {
                    true => self.choose_added_shards(&catalog, name, growth.goal).await?,
                    false => Vec::new(),
                };
                let end = CatalogChange::EndGrowth { name: name.into(), generation, count, added };
                self.shards().change_catalog(end).await?;
                tracing::info!(queue = name, "a queue has grown to {count} shards");
            }
        } else if slowest == SplitStage::NotStarted {
            // Without the lock, a child could be left behind by a queue that is being deleted.
            let _lock = self.name_lock(name).lock().await;
            if self.shards().current_catalog().await?.queues.get(name) == Some(layout) {
                self.split_reports(name, children, growth.from, GrowStep::CreateChild).await?;
                self.split_reports(name, parents, 0, GrowStep::Prepare).await?;
            }
        } else if slowest >= SplitStage::ReadyToSeal || fastest >= SplitStage::Sealed {
            // Pushes wait from here until the layout is switched.
            let deadline = Instant::now() + CATALOG_TIMEOUT;
            while slowest < SplitStage::Moving {
                if deadline < Instant::now() {
                    return Ok(());
                }
                (slowest, _) = self.stages(name, parents, GrowStep::Seal).await?;
                sleep(SHORT_POLL_INTERVAL).await;
            }
            let switch = CatalogChange::SwitchLayout { name: name.into(), generation, count };
            self.shards().change_catalog(switch).await?;
        }
        Ok(())
    }

    /// Takes a step on the queue's former partitions. Returns the lowest and the highest of their stages.
    async fn stages(
        &self,
        name: &str,
        parents: &[Target],
        step: GrowStep,
    ) -> Result<(SplitStage, SplitStage)> {
        let reports = self.split_reports(name, parents, 0, step).await?;
        let stages = reports.iter().map(|report| report.stage);
        Ok(stages.clone().min().zip(stages.max()).expect("a queue has a partition"))
    }

    /// Takes a step on consecutive partitions, of which the first has the index `first`.
    pub(super) async fn split_reports(
        &self,
        name: &str,
        partitions: &[Target],
        first: u32,
        step: GrowStep,
    ) -> Result<Vec<SplitReport>> {
        let calls = (first..).zip(partitions).map(|(index, target)| async move {
            let request = GrowPart { queue: name.into(), step: step.into(), index };
            let state = self.call(*target, request, LocalShard::grow_partition).await?;
            postcard::from_bytes(&state.report).map_err(Error::unreadable_answer)
        });
        try_join_all(calls.collect::<Vec<_>>()).await
    }
}

/// A growing queue's partitions, as they are going to be.
pub(super) fn grown_targets(layout: &Layout, growth: &Growth) -> Vec<Target> {
    targets(&Layout { shards: growth.shards.clone(), stage: Stage::Ready, ..*layout })
}
