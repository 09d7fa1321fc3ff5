//! Bootstraps the cluster, and adds new nodes to it.
//!
//! After the bootstrap, a node joins as a learner. Once it is in sync it becomes a voter, and replaces any older member
//! that has the same address. Each step follows from the current membership alone, so the next leader can continue a
//! change that was interrupted.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::ledger::{Code, Refusal};
use openraft::{
    ChangeMembers,
    errors::{ClientWriteError, RaftError},
};

use super::{
    convert::pb::HelloResponse,
    group::Group,
    identity,
    types::{Membership, NodeId, is_alone, leader_term},
    versions,
};

/// The pause between two steps of a membership change.
pub const STEP_INTERVAL: Duration = Duration::from_millis(100);
/// A change that takes longer than this has lost its majority. It may still be committed later.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);

/// Maintains the members of shard 0. Never returns.
pub async fn run(group: &Group) {
    let mut last_problem = None;
    loop {
        let changed = group.members_changed();
        let metrics = group.metrics();
        let members = metrics.membership_config.membership();
        let unknown = members.get_node(&group.id).is_some_and(String::is_empty);
        let done = if group.cluster_id() == 0 {
            bootstrap(group).await
        } else if leader_term(&metrics).is_some() && unknown && !group.options.seeds.is_empty() {
            expand_single_server(group).await
        } else if group.is_quiet() {
            // In a quiet group every member is a voter that answers.
            group.awake().await;
            continue;
        } else if leader_term(&metrics).is_some() && !is_alone(&metrics) {
            maintain_members(group).await
        } else {
            changed.await;
            continue;
        };
        let problem = done.err().map(|refusal| refusal.message);
        if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
            tracing::warn!("{problem}");
        }
        last_problem = problem;
        tokio::time::sleep(STEP_INTERVAL).await;
    }
}

/// Returns the id of the node at each seed address. Fails unless all of them are up, and all others are new.
async fn discover_seeds(group: &Group) -> Result<BTreeMap<NodeId, String>, Refusal> {
    let seeds = &group.options.seeds;
    let responses = join_all(seeds.iter().map(|address| group.network.hello(address))).await;
    let wait = |why| Err(Refusal::invalid(why));
    let in_cluster = |response: &HelloResponse| response.node != group.id && response.cluster != 0;
    if let Some(at) = responses.iter().position(|response| response.as_ref().is_ok_and(in_cluster))
    {
        return wait(format!(
            "{} is in a cluster already: if it does not take this node in by itself, run `keylane \
             cluster add` with this node's address",
            seeds[at]
        ));
    }
    let mut nodes = BTreeMap::new();
    for (address, response) in seeds.iter().zip(responses) {
        let response = response.map_err(|cause| cannot_reach(address, &cause))?;
        check_version(group, address, &response)?;
        // With different lists, two clusters could be bootstrapped that both include the same node.
        if response.seeds != *seeds {
            return wait(format!("{address} was started with another --cluster list"));
        }
        if let Some(duplicate) = nodes.insert(response.node, address.clone()) {
            return wait(format!("--cluster names one node twice: {duplicate} and {address}"));
        }
    }
    if !nodes.contains_key(&group.id) {
        return wait("no address in --cluster leads to this node: add its own".into());
    }
    Ok(nodes)
}

/// The error for a failed call to another node, with its root cause.
pub fn cannot_reach(address: &str, cause: &tonic::Status) -> Refusal {
    let root = std::iter::successors(std::error::Error::source(cause), |it| it.source()).last();
    let why = root.map_or(cause.message().into(), ToString::to_string);
    Refusal::invalid(format!("cannot reach {address}: {why}"))
}

/// Starts a new cluster, if this node has the first seed address and every node is new. A node that comes back with an
/// empty disk therefore never starts a second cluster beside its old one.
async fn bootstrap(group: &Group) -> Result<(), Refusal> {
    let nodes = discover_seeds(group).await?;
    if nodes[&group.id] == group.options.seeds[0] {
        let cluster = identity::new_id();
        group.log.update_identity(|identity| identity.cluster = cluster).await.map_err(failed)?;
        group.raft.initialize(nodes).await.map_err(failed)?;
        tracing::info!("formed the cluster {cluster:016x}");
    }
    Ok(())
}

/// Adds the seeds as learners, on a single server that has been restarted with `--cluster`.
async fn expand_single_server(group: &Group) -> Result<(), Refusal> {
    let nodes = discover_seeds(group).await?;
    let _guard = group.change_lock.lock().await;
    change(group, ChangeMembers::SetNodes(nodes)).await
}

/// Takes one step on the leader: completes a joint configuration, replaces a member that has lost its disk, or promotes
/// learners.
async fn maintain_members(group: &Group) -> Result<(), Refusal> {
    let members = || group.metrics().membership_config.membership().clone();
    let before = members();
    let reachable: BTreeSet<_> =
        before.nodes().filter(|(id, _)| group.is_reachable(**id)).map(|it| it.1).collect();
    let mut missing: Vec<_> = before.nodes().map(|it| it.1).collect();
    missing.retain(|address| !reachable.contains(address));
    let responses = join_all(missing.iter().map(|address| group.network.hello(address))).await;

    let _guard = group.change_lock.lock().await;
    if members() != before {
        return Ok(());
    }
    if let [_, goal] = &before.get_joint_config()[..] {
        return change(group, ChangeMembers::ReplaceAllVoters(goal.clone())).await;
    }
    // A node that is refused must not keep the others from joining.
    let mut refused = Ok(());
    for (address, hello) in missing.into_iter().zip(responses) {
        if let Some(hello) = hello.ok().filter(|hello| before.get_node(&hello.node).is_none()) {
            match check_newcomer(group, address, &hello) {
                Ok(()) => return add_learner(group, &before, address, &hello).await,
                refusal => refused = refusal,
            }
        }
    }
    promote_learners(group, &before).await.and(refused)
}

/// Refuses a node that belongs to another cluster, or that runs too old a release.
pub fn check_newcomer(group: &Group, address: &str, hello: &HelloResponse) -> Result<(), Refusal> {
    if [0, group.cluster_id()].contains(&hello.cluster) {
        return check_version(group, address, hello);
    }
    Err(Refusal::invalid(format!(
        "{address} is a single server or in another cluster: start it with --cluster and an empty \
         data directory"
    )))
}

/// Refuses a node that could not apply the log.
fn check_version(group: &Group, address: &str, hello: &HelloResponse) -> Result<(), Refusal> {
    let (known, needed) = (hello.version.max(versions::FIRST), group.machine.version());
    if known >= needed {
        return Ok(());
    }
    Err(Refusal::invalid(format!(
        "{address} runs an older release, of version {known}, and cannot join a cluster of version \
         {needed}: upgrade it first"
    )))
}

/// Adds the node that sent `hello` as a learner, in place of any other learner at its address. On shard 0, the caller
/// holds [`Group::change_lock`].
pub async fn add_learner(
    group: &Group,
    members: &Membership,
    address: &str,
    hello: &HelloResponse,
) -> Result<(), Refusal> {
    check_newcomer(group, address, hello)?;
    tracing::info!(
        shard = group.pool_number(),
        "{address} joins as the learner {:016x}",
        hello.node
    );
    let gone = members
        .non_write_voter_ids()
        .filter(|id| members.get_node(id).is_some_and(|it| it == address));
    let changes = vec![
        ChangeMembers::RemoveNodes(gone.collect()),
        ChangeMembers::AddNodes(BTreeMap::from([(hello.node, address.to_owned())])),
    ];
    change(group, ChangeMembers::Batch(changes)).await
}

/// Turns the learners that are in sync into voters. Returns whether there were any.
pub async fn promote_learners(group: &Group, members: &Membership) -> Result<bool, Refusal> {
    let ready = |id: &_| {
        group.followers.lock().get(*id).is_some_and(|it| it.in_sync() && it.is_reachable())
    };
    let ready: BTreeSet<_> = members.non_write_voter_ids().filter(ready).collect();
    if ready.is_empty() {
        return Ok(false);
    }
    let replaced = |id: &_| ready.iter().any(|new| members.get_node(new) == members.get_node(id));
    let voters = members.voter_ids().filter(|id| !replaced(id)).chain(ready.iter().copied());
    change(group, ChangeMembers::ReplaceAllVoters(voters.collect())).await?;
    for address in ready.iter().filter_map(|id| members.get_node(id)) {
        tracing::info!(shard = group.pool_number(), "{address} has caught up, and is a voter");
    }
    Ok(true)
}

/// Commits a membership change. On shard 0, the caller holds [`Group::change_lock`].
pub async fn change(group: &Group, change: ChangeMembers<NodeId, String>) -> Result<(), Refusal> {
    group.renew_raft_lease().await;
    let changed =
        tokio::time::timeout(CHANGE_TIMEOUT, group.raft.change_membership(change, false)).await;
    match changed.map_err(|_| failed("no majority has confirmed it"))? {
        Err(RaftError::APIError(
            ClientWriteError::ForwardToLeader(_) | ClientWriteError::LogEntryDiscarded(_),
        )) => Err(failed("the leader has changed; check `keylane cluster status` and try again")),
        changed => changed.map(drop).map_err(failed),
    }
}

fn failed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::Unavailable, format!("the members cannot be changed now: {cause}"))
}
