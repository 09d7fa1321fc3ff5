//! The controller's work for the pool: it creates shards, and maintains the plan of which nodes hold them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use keylane_core::{
    catalog::{Catalog, CatalogChange, Plan, Pool},
    ledger::{Code, Refusal},
};

use super::{Shards, placement};
use crate::{
    proto,
    raft::{self, Leader, ShardHandle},
    wire::internal as pb,
};

/// Repairs the plan whenever the members change. Returns when the node stops.
pub async fn run(shards: Arc<Shards>) {
    let (mut catalog, mut status) = (shards.catalog_changes(), shards.status());
    while let Ok(members_changed) = shards.shard_zero().map(|it| it.members_changed()) {
        catalog.mark_unchanged();
        let leads = status.borrow_and_update().leader == Leader::Here;
        let failed = leads && shards.has_pool() && shards.repair().await.is_err();
        tokio::select! {
            () = tokio::time::sleep(Duration::from_millis(200)), if failed => {}
            () = members_changed => {}
            Ok(()) = catalog.changed() => {}
            changed = status.changed() => if changed.is_err() { return },
        }
    }
}

impl Shards {
    /// The addresses of shard 0's voters, the reachable ones first. A single server has no address, so it gets none.
    fn members(&self) -> Result<Vec<String>, Refusal> {
        let voters = self.shard_zero()?.members().into_iter().filter(|member| member.voter);
        let mut voters: Vec<_> = voters.map(|voter| (!voter.reachable, voter.address)).collect();
        voters.sort();
        let mut seen = BTreeSet::from([String::new()]);
        Ok(voters.into_iter().map(|(_, at)| at).filter(|at| seen.insert(at.clone())).collect())
    }

    /// Returns the members that may hold shards, and the drained ones. If all are drained, all may hold shards.
    fn eligible(&self, pool: &Pool) -> Result<(Vec<String>, BTreeSet<String>), Refusal> {
        let members = self.members()?;
        let (drained, free): (Vec<_>, _) =
            members.iter().cloned().partition(|at| pool.drained.contains(at));
        Ok(match free.is_empty() {
            true => (members, BTreeSet::new()),
            false => (free, drained.into_iter().collect()),
        })
    }

    /// Commits the plan, if it has changed.
    async fn commit_plan(
        &self,
        pool: &Pool,
        plan: Plan,
        drained: BTreeSet<String>,
    ) -> Result<(), Refusal> {
        if (&plan, &drained) != (&pool.plan, &pool.drained) {
            self.change_catalog(CatalogChange::SetPlan { plan, drained }).await?;
        }
        Ok(())
    }

    async fn repair(&self) -> Result<(), Refusal> {
        let _guard = self.planning.lock().await;
        let pool = self.current_catalog().await?.pool;
        let (nodes, drained) = self.eligible(&pool)?;
        let plan = placement::repair(&pool.plan, &nodes, self.options.replicas);
        self.commit_plan(&pool, plan, drained).await
    }

    /// Lets a member that was drained hold shards again.
    pub async fn undrain(&self, address: &str) -> Result<(), Refusal> {
        if !self.has_pool() {
            return Ok(());
        }
        let _guard = self.planning.lock().await;
        let pool = self.current_catalog().await?.pool;
        let drained = pool.drained.iter().filter(|it| *it != address).cloned().collect();
        self.commit_plan(&pool, pool.plan.clone(), drained).await
    }

    /// Returns the moves that spread the shards evenly, after draining the node `drain` if one is named. They are
    /// carried out only if `apply` is set.
    pub async fn rebalance(
        &self,
        proto::RebalanceRequest { drain, apply }: proto::RebalanceRequest,
    ) -> Result<Vec<proto::ShardMove>, Refusal> {
        let _guard = self.planning.lock().await;
        let pool = self.current_catalog().await?.pool;
        let (mut nodes, mut drained) = self.eligible(&pool)?;
        if !drain.is_empty() {
            if !self.members()?.contains(&drain) {
                let message =
                    format!("no voter has the address {drain}: see `keylane cluster status`");
                return Err(Refusal::new(Code::NotFound, message));
            }
            nodes.retain(|node| *node != drain);
            if nodes.is_empty() {
                let message =
                    format!("{drain} is the last member that may hold shards: add another");
                return Err(Refusal::invalid(message));
            }
            drained.insert(drain);
        }
        // Sort, so that the plan that is applied is the one that was previewed, even if other nodes are reachable by
        // then.
        nodes.sort();
        let plan = placement::even_out(&pool.plan, &nodes, self.options.replicas);
        let moved =
            plan.iter().zip(pool.plan.values()).filter(|((_, after), before)| after != before);
        let moves = moved.map(|((number, after), before)| proto::ShardMove {
            number: *number,
            before: before.clone(),
            after: after.clone(),
        });
        let moves = moves.collect();
        if apply {
            self.commit_plan(&pool, plan, drained).await?;
        }
        Ok(moves)
    }

    /// The plan and the actual state of each shard of the pool.
    pub async fn list(&self) -> Result<proto::ListShardsResponse, Refusal> {
        let catalog = self.current_catalog().await?;
        let (mut reports, partitions) = (self.survey_all().await, catalog.partitions_per_shard());
        let shards = catalog.pool.plan.iter().map(|(number, planned)| {
            let report = reports.remove(number);
            let leader = report.as_ref().map(|report| report.leader.clone());
            let pb::Report { mut voters, learners, lag, steady, .. } = report.unwrap_or_default();
            voters.sort();
            let placed = voters.len() == planned.len().max(1)
                && planned.iter().all(|node| voters.contains(node))
                && planned.first().is_none_or(|first| Some(first) == leader.as_ref());
            let (number, planned, queues) = (*number, planned.clone(), partitions[number]);
            let settled = steady && placed;
            proto::Shard { number, leader, voters, learners, lag, planned, settled, queues }
        });
        let drained = catalog.pool.drained.iter().cloned().collect();
        Ok(proto::ListShardsResponse { shards: shards.collect(), drained })
    }

    /// Returns the catalog once the pool has at least `size` shards. A shard enters the plan only after its group has
    /// been bootstrapped.
    pub async fn grow(self: &Arc<Self>, size: u32) -> Result<Catalog, Refusal> {
        let catalog = self.current_catalog().await?;
        if catalog.pool.plan.len() >= size as usize {
            return Ok(catalog);
        }
        // It goes on if the caller gives up. Otherwise each retry on a slow cluster would discard the new shards, and
        // start over.
        let task = tokio::spawn(self.clone().add_shards(size));
        task.await.map_err(|_| ShardHandle::stopped())?
    }

    async fn add_shards(self: Arc<Self>, size: u32) -> Result<Catalog, Refusal> {
        let _guard = self.planning.lock().await;
        let catalog = self.current_catalog().await?;
        let count = size.saturating_sub(catalog.pool.plan.len() as u32);
        if count > 0 {
            let first = self.change_catalog(CatalogChange::ReserveShards(count)).await? as u32;
            let mut plan = catalog.pool.plan.clone();
            plan.extend((first..first + count).map(|number| (number, Vec::new())));
            let ((nodes, _), replicas) = (self.eligible(&catalog.pool)?, self.options.replicas);
            let plan = match catalog.pool.plan.is_empty() {
                true => placement::even_out(&plan, &nodes, replicas),
                false => placement::repair(&plan, &nodes, replicas).split_off(&first),
            };
            let groups = plan.iter().map(|(id, at)| raft::request_bootstrap(self.clone(), *id, at));
            try_join_all(groups).await?;
            self.change_catalog(CatalogChange::AddShards(plan)).await?;
        }
        self.current_catalog().await
    }

    /// Refuses to remove a running member that still holds shards: draining it first keeps every shard fully
    /// replicated. Also refuses while one of the member's shards has no leader.
    pub async fn check_drained(&self, address: &str) -> Result<(), Refusal> {
        if !self.has_pool() {
            return Ok(());
        }
        let is_running =
            self.shard_zero()?.members().iter().any(|it| it.address == address && it.reachable);
        let holds = |shard: &&proto::Shard| {
            [&shard.planned, &shard.voters].iter().any(|nodes| nodes.iter().any(|at| at == address))
        };
        let pool = self.list().await?.shards;
        let held: Vec<_> = pool.iter().filter(holds).collect();
        if let Some(proto::Shard { number, .. }) = held.iter().find(|shard| shard.leader.is_none())
        {
            return Err(Refusal::invalid(format!(
                "shard {number} has no majority without {address}: first start the nodes that hold it"
            )));
        }
        if is_running && !held.is_empty() {
            return Err(Refusal::invalid(format!(
                "{address} still holds {} of the pool's shards: first run `keylane cluster drain {address}`",
                held.len()
            )));
        }
        Ok(())
    }
}
