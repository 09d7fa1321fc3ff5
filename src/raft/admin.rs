//! An operator's calls to a group: describe it, change its members, and transfer its leadership.
//!
//! A change runs as a task of the replica, so it is completed even if the caller disconnects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::{
    ledger::{Code, Refusal, Setting, VERSION},
    limits,
};
use openraft::ChangeMembers;
use tokio::{sync::MutexGuard, task::JoinHandle};

use super::{
    connection_pool::endpoint,
    group::Group,
    handle::ShardHandle,
    membership,
    status::Leader,
    types::{Membership, NodeId, leader_term},
};
use crate::proto::{self, Member, member::Role};

/// The timeout of the first call to a node that is being added. It includes connecting, and the node may be far away.
const FIRST_HELLO_TIMEOUT: Duration = Duration::from_secs(4);

impl Group {
    /// Adds the node at `address` as a learner. It becomes a voter once it has caught up.
    pub async fn add_member(self: Arc<Self>, address: String) -> Result<(), Refusal> {
        join(self.runtime.spawn(add(self.clone(), address))).await
    }

    pub async fn remove_member(self: Arc<Self>, address: String) -> Result<(), Refusal> {
        join(self.runtime.spawn(remove(self.clone(), address))).await
    }

    /// Returns the new leader's address. With an empty `address`, the best successor is chosen.
    pub async fn transfer_leadership(self: Arc<Self>, address: String) -> Result<String, Refusal> {
        join(self.runtime.spawn(transfer(self.clone(), address))).await
    }

    /// The group's members, for `keylane cluster status`. `leader` comes from this replica's status.
    pub fn describe(&self, leader: Leader) -> proto::GetClusterResponse {
        let metrics = self.metrics();
        // A learner is shown as a voter only once its promotion is fully committed. Until then a majority of the old
        // voters is still needed, and an operator must not conclude that the leader can be shut down.
        let committed = metrics.committed_membership_config.membership().get_joint_config();
        let is_committed = |id: &_| committed.iter().all(|voters| voters.contains(id));
        let voters: Vec<_> = metrics.membership_config.voter_ids().filter(is_committed).collect();
        let members = metrics.membership_config.nodes().map(|(id, address)| {
            let mut member = Member { id: hex(*id), address: address.clone(), ..Member::default() };
            member.version =
                if *id == self.id { Some(VERSION) } else { self.network.versions.lock().of(*id) };
            member.set_role(if voters.contains(id) { Role::Voter } else { Role::Learner });
            if *id == self.id && leader == Leader::Here {
                member.set_role(Role::Leader);
                (member.in_sync, member.lag) = (true, Some(0));
            } else if let Some(follower) = self.followers.lock().get(*id) {
                let lag = follower.last_contact.map(|_| follower.lag(&metrics));
                (member.in_sync, member.lag) = (follower.in_sync(), lag);
                member.silence = follower.last_contact.and_then(|at| at.elapsed().try_into().ok());
            }
            member
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by(|a, b| (&a.address, a.role).cmp(&(&b.address, b.role)));
        let cluster = self.log.identity().cluster;
        proto::GetClusterResponse {
            id: if cluster == 0 { String::new() } else { hex(cluster) },
            term: metrics.current_term,
            members,
            version: self.machine.version(),
            problem: if let Leader::Unknown(why) = leader { why.into() } else { String::new() },
        }
    }

    /// On the controller: refuses settings that the cluster's version does not support yet. Each shard checks this too,
    /// but a shard that an older node leads would only report them as invalid.
    pub fn check_version(&self, settings: &[(String, String)]) -> Result<(), Refusal> {
        let (settings, version) = (Setting::parse_all(settings)?, self.machine.version());
        let Some(setting) = settings.iter().find(|it| it.version() > version) else {
            return Ok(());
        };
        let (name, value) = setting.show();
        self.require_version(setting.version(), &format!("{name}={value}"))
    }

    /// Whether every member can read the records of this `version`.
    pub fn has_version(&self, version: u32) -> bool {
        self.machine.version() >= version
    }

    /// Refuses a feature, with the names of the nodes to upgrade, unless all of them have this `version`.
    pub fn require_version(&self, version: u32, feature: &str) -> Result<(), Refusal> {
        if self.has_version(version) {
            return Ok(());
        }
        let members = self.metrics().membership_config;
        let (_, outdated) = self.network.versions.lock().lowest(self.id, members.membership());
        if outdated.is_empty() {
            // All nodes are upgraded, so the version is about to rise.
            return Ok(());
        }
        Err(Refusal::invalid(format!(
            "{feature} needs every node to run this version of Keylane: upgrade or start {}",
            outdated.join(", ")
        )))
    }

    /// Waits for any other change to end, and returns the members. Fails unless this replica leads.
    async fn begin_change(&self) -> Result<(MutexGuard<'_, ()>, Membership), Refusal> {
        let (guard, metrics) = (self.change_lock.lock().await, self.metrics());
        leader_term(&metrics)
            .ok_or_else(|| Refusal::new(Code::Unavailable, "this node no longer leads"))?;
        Ok((guard, metrics.membership_config.membership().clone()))
    }
}

async fn join<T>(change: JoinHandle<Result<T, Refusal>>) -> Result<T, Refusal> {
    change.await.map_err(|_| ShardHandle::stopped())?
}

/// The ids of the members at `address`. There are two while a node that lost its disk is being replaced.
fn ids_at(members: &Membership, address: &str) -> Result<BTreeSet<NodeId>, Refusal> {
    endpoint(address, None).map_err(Refusal::invalid)?;
    let ids: BTreeSet<_> = members.nodes().filter(|it| it.1 == address).map(|it| *it.0).collect();
    if ids.is_empty() {
        let message = format!("no member has the address {address}: see `keylane cluster status`");
        return Err(Refusal::new(Code::NotFound, message));
    }
    Ok(ids)
}

async fn add(group: Arc<Group>, address: String) -> Result<(), Refusal> {
    let (_guard, members) = group.begin_change().await?;
    endpoint(&address, None).map_err(Refusal::invalid)?;
    let hello = group.network.send_hello(&address, 0, FIRST_HELLO_TIMEOUT).await;
    let hello = hello.map_err(|it| membership::cannot_reach(&address, &it))?;
    match members.get_node(&hello.node) {
        Some(known) if *known == address => return Ok(()),
        Some(_) => return Err(Refusal::invalid(format!("{address} is a member already"))),
        None if members.nodes().count() >= limits::MEMBERS => {
            let message = format!("a cluster has at most {} members: remove one", limits::MEMBERS);
            return Err(Refusal::invalid(message));
        }
        None => membership::check_newcomer(&group, &address, &hello)?,
    }
    // A single server does not know its own address. It finds it in the new node's list of seeds.
    if members.get_node(&group.id).is_some_and(String::is_empty) {
        let seeds = hello.seeds.iter().take(limits::MEMBERS);
        let responses = join_all(seeds.clone().map(|seed| group.network.hello(seed))).await;
        let own =
            seeds.zip(responses).find(|(_, it)| it.as_ref().is_ok_and(|it| it.node == group.id));
        let Some((own, _)) = own else {
            return Err(Refusal::invalid(format!(
                "the --cluster list of {address} has no address that leads to this server: add it"
            )));
        };
        let own = BTreeMap::from([(group.id, own.clone())]);
        membership::change(&group, ChangeMembers::SetNodes(own)).await?;
    }
    membership::add_learner(&group, &members, &address, &hello).await
}

async fn remove(group: Arc<Group>, address: String) -> Result<(), Refusal> {
    let (_guard, members) = group.begin_change().await?;
    let ids = ids_at(&members, &address)?;
    let voters: BTreeSet<_> = members.voter_ids().filter(|id| !ids.contains(id)).collect();
    if voters.iter().filter(|id| group.is_reachable(**id)).count() <= voters.len() / 2 {
        return Err(Refusal::invalid(format!(
            "without {address}, no majority would be running: first start, add or remove other members"
        )));
    }
    let learners: BTreeSet<_> =
        members.non_write_voter_ids().filter(|id| ids.contains(id)).collect();
    if !learners.is_empty() {
        membership::change(&group, ChangeMembers::RemoveNodes(learners)).await?;
    }
    membership::change(&group, ChangeMembers::ReplaceAllVoters(voters)).await?;
    tracing::info!("{address} was removed from the cluster");
    Ok(())
}

async fn transfer(group: Arc<Group>, address: String) -> Result<String, Refusal> {
    let (_guard, members) = group.begin_change().await?;
    let successor = if address.is_empty() {
        let best = group.followers.lock().successor();
        best.ok_or_else(|| Refusal::invalid("no other voter is running"))?
    } else {
        let ids = ids_at(&members, &address)?;
        if ids.contains(&group.id) {
            return Ok(address);
        }
        let can_lead = |id: &_| group.followers.lock().get(*id).is_some_and(|it| it.can_lead());
        ids.into_iter().find(can_lead).ok_or_else(|| {
            Refusal::invalid(format!("{address} is not a running voter that is in sync"))
        })?
    };
    let leader = group.hand_over(successor).await.and_then(|id| members.get_node(&id).cloned());
    leader.ok_or_else(|| {
        Refusal::new(Code::Unavailable, "the leader has resigned, and no other is elected yet")
    })
}

fn hex(id: u64) -> String {
    format!("{id:016x}")
}
