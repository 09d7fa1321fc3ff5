//! What shard 0's leader does for the pool: it founds shards, and keeps the plan of where they belong.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use keylane_core::{
    catalog::{Catalog, CatalogChange, Plan, Pool},
    ledger::{Code, Refusal},
};
use openraft::async_runtime::WatchReceiver;

use super::{
    Leader, group::Group, host::Shards, network::Client, origin, placement, steward::silent,
    types::Metrics, wire::pb,
};
use crate::proto;

/// For a new shard's replicas to be made and its first leader elected, while dozens of others are too.
const FOUNDING: Duration = Duration::from_secs(20);

fn unavailable(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::Unavailable, format!("a shard cannot be founded now ({why}): try again"))
}

/// Mends the plan whenever the members change. Returns when the node stops.
pub async fn run(shards: &Shards) {
    let Some(mut members) = shards.home.upgrade().map(|home| home.raft.server_metrics()) else {
        return;
    };
    let (mut map, mut status) = (shards.map_changes(), shards.status());
    loop {
        drop(members.borrow_and_update());
        map.mark_unchanged();
        let leads = status.borrow_and_update().leader == Leader::Here;
        let failed = leads && shards.has_pool() && shards.mend().await.is_err();
        tokio::select! {
            () = tokio::time::sleep(Duration::from_millis(200)), if failed => {}
            Ok(()) = members.changed() => {}
            Ok(()) = map.changed() => {}
            changed = status.changed() => if changed.is_err() { return },
        }
    }
}

impl Shards {
    /// The voters of shard 0, those that answer first. A single server has no address, and so there are none.
    fn members(&self) -> Result<Vec<String>, Refusal> {
        let home = self.home.upgrade().ok_or_else(crate::cluster::Handle::stopped)?;
        let members = home.metrics().membership_config;
        let voters = members.voter_ids().filter_map(|id| Some((id, members.get_node(&id)?)));
        let mut voters: Vec<_> = voters.map(|(id, at)| (!home.answers(id), at.clone())).collect();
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
            self.change_map(CatalogChange::SetPlan { plan, drained }).await?;
        }
        Ok(())
    }

    async fn mend(&self) -> Result<(), Refusal> {
        let _turn = self.planning.lock().await;
        let pool = self.current_map().await?.pool;
        let (nodes, drained) = self.eligible(&pool)?;
        self.place(&pool, placement::mend(&pool.plan, &nodes, self.options.replicas), drained).await
    }

    /// Lets a member that was drained hold shards again.
    pub(super) async fn welcome(&self, address: &str) -> Result<(), Refusal> {
        let _turn = self.planning.lock().await;
        let pool = self.current_map().await?.pool;
        let drained = pool.drained.iter().filter(|it| *it != address).cloned().collect();
        self.place(&pool, pool.plan.clone(), drained).await
    }

    pub(super) async fn rebalance(
        &self,
        proto::RebalanceRequest { drain, apply }: proto::RebalanceRequest,
    ) -> Result<Vec<proto::ShardMove>, Refusal> {
        let _turn = self.planning.lock().await;
        let pool = self.current_map().await?.pool;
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

    pub(super) async fn list(&self) -> Result<proto::ListShardsResponse, Refusal> {
        let map = self.current_map().await?;
        let (mut reports, tenants) = (self.survey().await, map.partitions_per_shard());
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
        let map = self.current_map().await?;
        if lacking(&map) == 0 {
            return Ok(map);
        }
        let _turn = self.planning.lock().await;
        let map = self.current_map().await?;
        if lacking(&map) > 0 {
            let first = self.change_map(CatalogChange::ReserveShards(lacking(&map))).await? as u32;
            let mut plan = map.pool.plan.clone();
            plan.extend((first..first + lacking(&map)).map(|number| (number, Vec::new())));
            let (nodes, _) = self.eligible(&map.pool)?;
            let replicas = self.options.replicas;
            let plan = match map.pool.plan.is_empty() {
                true => placement::even_out(&plan, &nodes, replicas),
                false => placement::mend(&plan, &nodes, replicas).split_off(&first),
            };
            try_join_all(plan.iter().map(|(number, nodes)| self.have_founded(*number, nodes)))
                .await?;
            self.change_map(CatalogChange::AddShards(plan)).await?;
        }
        self.current_map().await
    }

    /// Asks one node, once: two founders would make two groups.
    async fn have_founded(self: &Arc<Self>, shard: u32, nodes: &[String]) -> Result<(), Refusal> {
        let home = self.home.upgrade().ok_or_else(crate::cluster::Handle::stopped)?;
        let (network, cluster) = (home.network.clone(), home.log.identity().cluster);
        let members = home.metrics().membership_config;
        let answers = |at: &&String| members.nodes().any(|it| it.1 == *at && home.answers(*it.0));
        let founder = nodes.iter().find(answers).or(nodes.first());
        drop(home);
        let Some(founder) = founder else { return self.clone().found(shard, nodes).await };
        let request = pb::FoundRequest { cluster, shard, nodes: nodes.to_vec() };
        let call = async |mut client: Client| client.found(request).await;
        let founded = network.ask(founder, FOUNDING, call).await;
        founded.map(drop).map_err(|cause| unavailable(silent(founder, &cause)))
    }

    /// Founds a shard with this node as its leader, among those of `nodes` that answer.
    pub(super) async fn found(
        self: Arc<Self>,
        shard: u32,
        nodes: &[String],
    ) -> Result<(), Refusal> {
        let home = self.home.upgrade().ok_or_else(crate::cluster::Handle::stopped)?;
        let (own, cluster) = (home.address(), home.log.identity().cluster);
        drop(home);
        let group = self.admit(shard).await.map_err(unavailable)?;
        let others = nodes.iter().filter(|at| **at != own);
        let answers = join_all(others.clone().map(|at| invite(&group, at, cluster))).await;
        let mut voters = BTreeMap::from([(group.id, own.clone())]);
        voters.extend(others.zip(answers).filter_map(|(at, id)| Some((id?, at.clone()))));
        if voters.len() <= nodes.len() / 2 || group.log.identity().cluster != 0 {
            return Err(unavailable(format!("too few of {} answer", nodes.join(", "))));
        }
        let id = origin::new_id();
        group.log.amend(|identity| identity.cluster = id).await.map_err(unavailable)?;
        group.raft.initialize(voters).await.map_err(unavailable)?;
        let elected = |now: &Metrics| {
            now.last_applied.is_some_and(|it| it.index > 0) && now.current_leader.is_some()
        };
        let elected = group.raft.wait(Some(FOUNDING)).metrics(elected, "founded").await;
        elected.map(drop).map_err(|_| unavailable("no leader was elected"))
    }
}

/// The id of a node's new replica. A node that is making many takes its time.
async fn invite(group: &Group, address: &str, cluster: u64) -> Option<u64> {
    let hello = group.network.greet(address, cluster, FOUNDING / 2).await.ok()?;
    (hello.cluster == 0).then_some(hello.node)
}
