//! What shard 0's leader does for the pool: it founds shards, and keeps the plan of where they belong.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use keylane_core::{
    catalog::{Catalog, CatalogChange, Plan, Pool},
    ledger::{Code, Refusal},
};

use super::{Shards, placement};
use crate::{
    proto,
    raft::{self, Leader},
    wire::internal as pb,
};

/// Repairs the plan whenever the members change. Returns when the node stops.
pub async fn run(shards: &Shards) {
    let (mut map, mut status) = (shards.catalog_changes(), shards.status());
    while let Ok(members_changed) = shards.home().map(|home| home.members_changed()) {
        map.mark_unchanged();
        let leads = status.borrow_and_update().leader == Leader::Here;
        let failed = leads && shards.has_pool() && shards.mend().await.is_err();
        tokio::select! {
            () = tokio::time::sleep(Duration::from_millis(200)), if failed => {}
            () = members_changed => {}
            Ok(()) = map.changed() => {}
            changed = status.changed() => if changed.is_err() { return },
        }
    }
}

impl Shards {
    /// The voters of shard 0, those that answer first. A single server has no address, and so there are none.
    fn members(&self) -> Result<Vec<String>, Refusal> {
        let voters = self.home()?.members().into_iter().filter(|member| member.voter);
        let mut voters: Vec<_> = voters.map(|voter| (!voter.answers, voter.address)).collect();
        voters.sort();
        let mut seen = BTreeSet::from([String::new()]);
        Ok(voters.into_iter().map(|(_, at)| at).filter(|at| seen.insert(at.clone())).collect())
    }

    /// The members that may hold shards, and those that may not.
    fn eligible(&self, pool: &Pool) -> Result<(Vec<String>, BTreeSet<String>), Refusal> {
        let members = self.members()?;
        let (drained, free): (Vec<_>, _) =
            members.iter().cloned().partition(|at| pool.drained.contains(at));
        Ok(if free.is_empty() {
            (members, [].into())
        } else {
            (free, drained.into_iter().collect())
        })
    }

    async fn place(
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

    async fn mend(&self) -> Result<(), Refusal> {
        let _turn = self.planning.lock().await;
        let pool = self.current_catalog().await?.pool;
        let (nodes, drained) = self.eligible(&pool)?;
        self.place(&pool, placement::mend(&pool.plan, &nodes, self.options.replicas), drained).await
    }

    /// Lets a member that was drained hold shards again.
    pub async fn undrain(&self, address: &str) -> Result<(), Refusal> {
        if !self.has_pool() {
            return Ok(());
        }
        let _turn = self.planning.lock().await;
        let pool = self.current_catalog().await?.pool;
        let drained = pool.drained.iter().filter(|it| *it != address).cloned().collect();
        self.place(&pool, pool.plan.clone(), drained).await
    }

    pub async fn rebalance(
        &self,
        proto::RebalanceRequest { drain, apply }: proto::RebalanceRequest,
    ) -> Result<Vec<proto::ShardMove>, Refusal> {
        let _turn = self.planning.lock().await;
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
        // What is applied must be what was shown, whoever answers meanwhile.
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
            self.place(&pool, plan, drained).await?;
        }
        Ok(moves)
    }

    pub async fn list(&self) -> Result<proto::ListShardsResponse, Refusal> {
        let map = self.current_catalog().await?;
        let (mut reports, tenants) = (self.survey_all().await, map.partitions_per_shard());
        let shards = map.pool.plan.iter().map(|(number, planned)| {
            let report = reports.remove(number);
            let leader = report.as_ref().map(|report| report.leader.clone());
            let pb::Report { mut voters, learners, lag, steady, .. } = report.unwrap_or_default();
            voters.sort();
            let placed = voters.len() == planned.len().max(1)
                && planned.iter().all(|node| voters.contains(node))
                && planned.first().is_none_or(|first| Some(first) == leader.as_ref());
            let (number, planned, queues) = (*number, planned.clone(), tenants[number]);
            let settled = steady && placed;
            proto::Shard { number, leader, voters, learners, lag, planned, settled, queues }
        });
        let drained = map.pool.drained.iter().cloned().collect();
        Ok(proto::ListShardsResponse { shards: shards.collect(), drained })
    }

    /// Returns the map once the pool has at least `size` shards. A shard enters it only when it is replicated.
    pub async fn grow(self: &Arc<Self>, size: u32) -> Result<Catalog, Refusal> {
        let lacking = |map: &Catalog| size.saturating_sub(map.pool.plan.len() as u32);
        let map = self.current_catalog().await?;
        if lacking(&map) == 0 {
            return Ok(map);
        }
        let _turn = self.planning.lock().await;
        let map = self.current_catalog().await?;
        if lacking(&map) > 0 {
            let first =
                self.change_catalog(CatalogChange::ReserveShards(lacking(&map))).await? as u32;
            let mut plan = map.pool.plan.clone();
            plan.extend((first..first + lacking(&map)).map(|number| (number, Vec::new())));
            let (nodes, _) = self.eligible(&map.pool)?;
            let replicas = self.options.replicas;
            let plan = match map.pool.plan.is_empty() {
                true => placement::even_out(&plan, &nodes, replicas),
                false => placement::mend(&plan, &nodes, replicas).split_off(&first),
            };
            try_join_all(
                plan.iter()
                    .map(|(number, nodes)| raft::request_founding(self.clone(), *number, nodes)),
            )
            .await?;
            self.change_catalog(CatalogChange::AddShards(plan)).await?;
        }
        self.current_catalog().await
    }

    /// A member that runs can hand its shards on first, so that none is ever short of a replica.
    pub async fn check_drained(&self, address: &str) -> Result<(), Refusal> {
        if !self.has_pool() {
            return Ok(());
        }
        let runs = self.home()?.members().iter().any(|it| it.address == address && it.answers);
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
        if runs && !held.is_empty() {
            return Err(Refusal::invalid(format!(
                "{address} still holds {} of the pool's shards: first run `keylane cluster drain {address}`",
                held.len()
            )));
        }
        Ok(())
    }
}
