//! The calls between nodes that concern the pool: bootstrapping a shard's group, and reporting on existing groups.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use keylane_core::ledger::{Code, Refusal};
use openraft::{LogIdOptionExt, LogIndexOptionExt};

use super::{
    convert::pb::{self, Report},
    error::Error,
    group::Group,
    handle::ShardHandle,
    identity,
    membership::cannot_reach,
    network::Client,
    types::Metrics,
};

/// The time allowed to create a new shard's replicas and elect its first leader. Dozens of shards may do so at once.
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(20);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

/// All replicas on this node. `cluster::Shards` implements it.
#[tonic::async_trait]
pub trait Groups: Send + Sync {
    /// This node's replica of a shard.
    fn group(&self, shard: u32) -> Option<Arc<Group>>;

    /// Every replica that runs on this node, including that of shard 0.
    fn all(&self) -> Vec<Arc<Group>>;

    /// As [`Self::group`], but creates an empty replica if there is none.
    async fn open_or_create(self: Arc<Self>, shard: u32) -> Result<Arc<Group>, Error>;

    /// The replicas of the pool that this node runs, with a report from each that leads.
    fn survey(&self) -> pb::SurveyResponse;
}

fn unavailable(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::Unavailable, format!("a shard cannot be founded now ({why}): try again"))
}

/// Asks one of `nodes` to bootstrap a shard's group. It never asks a second, which could create a second group.
pub async fn request_bootstrap(
    groups: Arc<dyn Groups>,
    shard: u32,
    nodes: &[String],
) -> Result<(), Refusal> {
    let shard_zero = groups.group(0).map(|it| (it.network.clone(), it.cluster_id(), it.members()));
    let (network, cluster, members) = shard_zero.ok_or_else(ShardHandle::stopped)?;
    let reachable = |node: &&String| members.iter().any(|it| it.address == **node && it.reachable);
    let Some(chosen) = nodes.iter().find(reachable).or(nodes.first()) else {
        // A single server's plan has no addresses, so the group is bootstrapped here.
        return bootstrap(groups, shard, nodes).await;
    };
    let request = pb::FoundRequest { cluster, shard, nodes: nodes.to_vec() };
    let call = async |mut client: Client| client.found(request).await;
    let response = network.call(chosen, BOOTSTRAP_TIMEOUT, call).await;
    response.map(drop).map_err(|cause| unavailable(cannot_reach(chosen, &cause)))
}

/// Bootstraps a shard's group from this node and the reachable ones of `nodes`, and waits for its first leader.
pub(super) async fn bootstrap(
    groups: Arc<dyn Groups>,
    shard: u32,
    nodes: &[String],
) -> Result<(), Refusal> {
    let shard_zero = groups.group(0).map(|it| (it.address(), it.cluster_id()));
    let (own, cluster) = shard_zero.ok_or_else(ShardHandle::stopped)?;
    let group = groups.open_or_create(shard).await.map_err(unavailable)?;
    let others = nodes.iter().filter(|at| **at != own);
    let responses = join_all(others.clone().map(|at| invite(&group, at, cluster))).await;
    let mut voters = BTreeMap::from([(group.id, own.clone())]);
    voters.extend(others.zip(responses).filter_map(|(at, id)| Some((id?, at.clone()))));
    if voters.len() <= nodes.len() / 2 || group.cluster_id() != 0 {
        return Err(unavailable(format!("too few of {} answer", nodes.join(", "))));
    }
    let id = identity::new_id();
    group.log.update_identity(|identity| identity.cluster = id).await.map_err(unavailable)?;
    group.raft.initialize(voters).await.map_err(unavailable)?;
    let elected = |now: &Metrics| {
        now.last_applied.is_some_and(|it| it.index > 0) && now.current_leader.is_some()
    };
    let elected = group.raft.wait(Some(BOOTSTRAP_TIMEOUT)).metrics(elected, "founded").await;
    elected.map(drop).map_err(|_| unavailable("no leader was elected"))
}

/// Asks a node to create an empty replica, and returns that replica's id.
async fn invite(group: &Group, address: &str, cluster: u64) -> Option<u64> {
    let hello = group.network.send_hello(address, cluster, BOOTSTRAP_TIMEOUT / 2).await.ok()?;
    (hello.cluster == 0).then_some(hello.node)
}

impl Group {
    /// On shard 0: asks another node which replicas it runs and leads. If it does not answer, the response is empty.
    pub fn survey(&self, address: String) -> impl Future<Output = pb::SurveyResponse> + use<> {
        let (network, request) =
            (self.network.clone(), pb::SurveyRequest { cluster: self.cluster_id() });
        let call = async move |mut client: Client| client.survey(request).await;
        async move { network.call(&address, SURVEY_TIMEOUT, call).await.unwrap_or_default() }
    }

    /// On the leader: the group's members, and how far they have replicated its log.
    pub fn report(&self) -> Report {
        let metrics = self.metrics();
        let (members, committed) =
            (&metrics.membership_config, &metrics.committed_membership_config);
        let at = |id| members.get_node(&id).cloned();
        let followers = members.nodes().filter(|(id, _)| **id != self.id);
        let followers: Vec<_> = followers.map(|(id, _)| self.followers.lock().get(*id)).collect();
        let whole_log = metrics.last_log_index.next_index();
        let lags = followers.iter().map(|it| it.map_or(whole_log, |it| it.lag(&metrics)));
        Report {
            shard: self.options.number,
            term: metrics.current_term,
            leader: self.address(),
            voters: members.voter_ids().filter_map(at).collect(),
            learners: members.membership().non_write_voter_ids().filter_map(at).collect(),
            nodes: members.nodes().chain(committed.nodes()).map(|(id, _)| *id).collect(),
            lag: lags.max().unwrap_or(0),
            committed: metrics.last_applied.map(Into::into),
            steady: members.log_id().index() == committed.log_id().index()
                && members.membership().get_joint_config().len() == 1
                && followers.iter().all(|it| it.is_some_and(|it| it.can_lead())),
        }
    }
}
