//! The calls between nodes that concern the pool: founding a shard's group, and reporting on the groups that exist.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use keylane_core::ledger::{Code, Refusal};
use openraft::LogIdOptionExt;

use super::{
    Group, Groups, ShardHandle,
    convert::pb::{self, Report},
    identity,
    membership::silent,
    network::Client,
    types::Metrics,
};

/// How long it may take to create a new shard's replicas and elect its first leader, while dozens of others do too.
const FOUNDING_TIMEOUT: Duration = Duration::from_secs(20);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

fn unavailable(why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::Unavailable, format!("a shard cannot be founded now ({why}): try again"))
}

/// Asks one of `nodes` to found a shard's group. It asks once, because two founders would make two groups.
pub async fn request_founding(
    groups: Arc<dyn Groups>,
    shard: u32,
    nodes: &[String],
) -> Result<(), Refusal> {
    let home = groups.group(0).ok_or_else(ShardHandle::stopped)?;
    let (network, cluster, members) = (home.network.clone(), home.cluster_id(), home.members());
    drop(home);
    let answers = |node: &&String| members.iter().any(|it| it.address == **node && it.answers);
    let Some(founder) = nodes.iter().find(answers).or(nodes.first()) else {
        // A single server has no addresses.
        return found(groups, shard, nodes).await;
    };
    let request = pb::FoundRequest { cluster, shard, nodes: nodes.to_vec() };
    let call = async |mut client: Client| client.found(request).await;
    let founded = network.ask(founder, FOUNDING_TIMEOUT, call).await;
    founded.map(drop).map_err(|cause| unavailable(silent(founder, &cause)))
}

/// Founds a shard's group with this node as its leader, among those of `nodes` that answer.
pub(super) async fn found(
    groups: Arc<dyn Groups>,
    shard: u32,
    nodes: &[String],
) -> Result<(), Refusal> {
    let home = groups.group(0).map(|home| (home.address(), home.cluster_id()));
    let (own, cluster) = home.ok_or_else(ShardHandle::stopped)?;
    let group = groups.admit(shard).await.map_err(unavailable)?;
    let others = nodes.iter().filter(|at| **at != own);
    let answers = join_all(others.clone().map(|at| invite(&group, at, cluster))).await;
    let mut voters = BTreeMap::from([(group.id, own.clone())]);
    voters.extend(others.zip(answers).filter_map(|(at, id)| Some((id?, at.clone()))));
    if voters.len() <= nodes.len() / 2 || group.cluster_id() != 0 {
        return Err(unavailable(format!("too few of {} answer", nodes.join(", "))));
    }
    let id = identity::new_id();
    group.log.amend(|identity| identity.cluster = id).await.map_err(unavailable)?;
    group.raft.initialize(voters).await.map_err(unavailable)?;
    let elected = |now: &Metrics| {
        now.last_applied.is_some_and(|it| it.index > 0) && now.current_leader.is_some()
    };
    let elected = group.raft.wait(Some(FOUNDING_TIMEOUT)).metrics(elected, "founded").await;
    elected.map(drop).map_err(|_| unavailable("no leader was elected"))
}

/// Asks a node to create an empty replica, and returns that replica's id.
async fn invite(group: &Group, address: &str, cluster: u64) -> Option<u64> {
    let hello = group.network.greet(address, cluster, FOUNDING_TIMEOUT / 2).await.ok()?;
    (hello.cluster == 0).then_some(hello.node)
}

impl Group {
    /// On shard 0: asks another node which replicas it runs and leads. A node that does not answer has none.
    pub fn survey(&self, address: String) -> impl Future<Output = pb::SurveyResponse> + use<> {
        let (network, request) =
            (self.network.clone(), pb::SurveyRequest { cluster: self.cluster_id() });
        let call = async move |mut client: Client| client.survey(request).await;
        async move { network.ask(&address, SURVEY_TIMEOUT, call).await.unwrap_or_default() }
    }

    /// On the leader: the group's members, and how far they have replicated its log.
    pub fn report(&self) -> Report {
        let metrics = self.metrics();
        let (members, committed) =
            (&metrics.membership_config, &metrics.committed_membership_config);
        let at = |id| members.get_node(&id).cloned();
        let followers = members.nodes().filter(|(id, _)| **id != self.id);
        let followers: Vec<_> = followers.map(|(id, _)| self.followers.lock().get(*id)).collect();
        let behind =
            followers.iter().map(|it| it.and_then(|it| it.matched).map_or(0, |at| at + 1)).min();
        let end = metrics.last_log_index.map_or(0, |index| index + 1);
        Report {
            shard: self.options.number,
            term: metrics.current_term,
            leader: self.address(),
            voters: members.voter_ids().filter_map(at).collect(),
            learners: members.membership().non_write_voter_ids().filter_map(at).collect(),
            nodes: members.nodes().chain(committed.nodes()).map(|(id, _)| *id).collect(),
            lag: behind.map_or(0, |behind| end.saturating_sub(behind)),
            committed: metrics.last_applied.map(Into::into),
            steady: members.log_id().index() == committed.log_id().index()
                && members.membership().get_joint_config().len() == 1
                && followers.iter().all(|it| it.is_some_and(|it| it.can_lead())),
        }
    }
}
