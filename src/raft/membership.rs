//! Forms a cluster, and brings new nodes into it.
//!
//! Every node but the founders enters as a learner, and becomes a voter once it is in sync, in the
//! place of any older member at its address. Each step is read off the membership, so whoever leads
//! next carries on.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::ledger::{Code, Refusal};
use openraft::ChangeMembers;

use super::{
    convert::pb::HelloResponse,
    group::{Group, is_alone, led_term},
    identity,
    types::{Membership, NodeId},
    versions,
};

pub const PACE: Duration = Duration::from_millis(100);
/// A change that takes longer has lost its majority. It may still be committed.
const CHANGE: Duration = Duration::from_secs(10);

/// Never returns.
pub async fn run(group: &Group) {
    let mut complaint = None;
    loop {
        let changed = group.members_changed();
        let metrics = group.metrics();
        let members = metrics.membership_config.membership();
        let unknown = members.get_node(&group.id).is_some_and(String::is_empty);
        let done = if group.cluster_id() == 0 {
            found(group).await
        } else if led_term(&metrics).is_some() && unknown && !group.options.seeds.is_empty() {
            grow(group).await
        } else if led_term(&metrics).is_some() && !is_alone(&metrics) {
            tend(group).await
        } else {
            changed.await;
            continue;
        };
        let problem = done.err().map(|refusal| refusal.message);
        if let Some(problem) = problem.as_ref().filter(|_| problem != complaint) {
            tracing::warn!("{problem}");
        }
        complaint = problem;
        tokio::time::sleep(PACE).await;
    }
}

/// The nodes at the seeds, once all of them are up and all but this one are new.
async fn muster(group: &Group) -> Result<BTreeMap<NodeId, String>, Refusal> {
    let seeds = &group.options.seeds;
    let answers = join_all(seeds.iter().map(|address| group.network.hello(address))).await;
    let wait = |why| Err(Refusal::invalid(why));
    let settled = |answer: &HelloResponse| answer.node != group.id && answer.cluster != 0;
    if let Some(at) = answers.iter().position(|answer| answer.as_ref().is_ok_and(settled)) {
        return wait(format!(
            "{} is in a cluster already: if it does not take this node in by itself, run `keylane \
             cluster add` with this node's address",
            seeds[at]
        ));
    }
    let mut nodes = BTreeMap::new();
    for (address, answer) in seeds.iter().zip(answers) {
        let answer = answer.map_err(|cause| silent(address, &cause))?;
        check_version(group, address, &answer)?;
        // Otherwise two founders could each count the same node.
        if answer.seeds != *seeds {
            return wait(format!("{address} was started with another --cluster list"));
        }
        if let Some(twin) = nodes.insert(answer.node, address.clone()) {
            return wait(format!("--cluster names one node twice: {twin} and {address}"));
        }
    }
    if !nodes.contains_key(&group.id) {
        return wait("no address in --cluster leads to this node: add its own".into());
    }
    Ok(nodes)
}

pub fn silent(address: &str, cause: &tonic::Status) -> Refusal {
    let root = std::iter::successors(std::error::Error::source(cause), |it| it.source()).last();
    let why = root.map_or(cause.message().into(), ToString::to_string);
    Refusal::invalid(format!("cannot reach {address}: {why}"))
}

/// Only the node with the first address founds, and only if every node is new. So a node that comes
/// back with an empty disk can never start a second cluster beside its old one.
async fn found(group: &Group) -> Result<(), Refusal> {
    let nodes = muster(group).await?;
    if nodes[&group.id] == group.options.seeds[0] {
        let cluster = identity::new_id();
        group.log.amend(|identity| identity.cluster = cluster).await.map_err(failed)?;
        group.raft.initialize(nodes).await.map_err(failed)?;
        tracing::info!("formed the cluster {cluster:016x}");
    }
    Ok(())
}

/// A single server that was started with seeds takes them on.
async fn grow(group: &Group) -> Result<(), Refusal> {
    let nodes = muster(group).await?;
    let _turn = group.changing.lock().await;
    change(group, ChangeMembers::SetNodes(nodes)).await
}

async fn tend(group: &Group) -> Result<(), Refusal> {
    let members = || group.metrics().membership_config.membership().clone();
    let before = members();
    let answering: BTreeSet<_> =
        before.nodes().filter(|(id, _)| group.answers(**id)).map(|it| it.1).collect();
    let mut missing: Vec<_> = before.nodes().map(|it| it.1).collect();
    missing.retain(|address| !answering.contains(address));
    let found = join_all(missing.iter().map(|address| group.network.hello(address))).await;

    let _turn = group.changing.lock().await;
    if members() != before {
        return Ok(());
    }
    if let [_, goal] = &before.get_joint_config()[..] {
        return change(group, ChangeMembers::ReplaceAllVoters(goal.clone())).await;
    }
    // A node that is turned away must not hold up the others.
    let mut refused = Ok(());
    for (address, hello) in missing.into_iter().zip(found) {
        if let Some(hello) = hello.ok().filter(|hello| before.get_node(&hello.node).is_none()) {
            match check_newcomer(group, address, &hello) {
                Ok(()) => return enrol(group, &before, address, &hello).await,
                refusal => refused = refusal,
            }
        }
    }
    promote(group, &before).await.and(refused)
}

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

/// Makes the node that gave `hello` a learner. The caller holds [`Group::changing`].
pub async fn enrol(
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

/// Returns whether any learner was ready.
pub async fn promote(group: &Group, members: &Membership) -> Result<bool, Refusal> {
    let ready =
        |id: &_| group.followers.lock().get(*id).is_some_and(|it| it.in_sync() && it.answers());
    let ready: BTreeSet<_> = members.non_write_voter_ids().filter(ready).collect();
    if ready.is_empty() {
        return Ok(false);
    }
    let taken = |id: &_| ready.iter().any(|new| members.get_node(new) == members.get_node(id));
    let voters = members.voter_ids().filter(|id| !taken(id)).chain(ready.iter().copied());
    change(group, ChangeMembers::ReplaceAllVoters(voters.collect())).await?;
    for address in ready.iter().filter_map(|id| members.get_node(id)) {
        tracing::info!(shard = group.pool_number(), "{address} has caught up, and is a voter");
    }
    Ok(true)
}

/// The caller holds [`Group::changing`].
pub async fn change(group: &Group, change: ChangeMembers<NodeId, String>) -> Result<(), Refusal> {
    let changed = tokio::time::timeout(CHANGE, group.raft.change_membership(change, false)).await;
    changed.map_err(|_| failed("no majority has confirmed it"))?.map(drop).map_err(failed)
}

fn failed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::Unavailable, format!("the members cannot be changed now: {cause}"))
}
