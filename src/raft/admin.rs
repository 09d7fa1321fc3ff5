//! What operators can do with a group: describe it, change its members, and move its leadership.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::{
    ledger::{Code, Refusal, VERSION},
    limits,
};
use openraft::ChangeMembers;

use super::{
    Leader, ShardHandle,
    connection_pool::endpoint,
    group::{Group, led_term},
    membership,
    types::{Membership, NodeId},
};
use crate::proto::{self, Member, member::Role};

/// For the first call to a node that is being added, which may be far away and must first be connected to.
const FIRST_HELLO: Duration = Duration::from_secs(4);

impl Group {
    pub async fn add_member(self: Arc<Self>, address: String) -> Result<(), Refusal> {
        self.change(async move |group: Arc<_>, members| add(&group, &members, &address).await).await
    }

    pub async fn remove_member(self: Arc<Self>, address: String) -> Result<(), Refusal> {
        self.change(async move |group: Arc<_>, members| remove(&group, &members, &address).await)
            .await
    }

    /// Returns the new leader's address. With an empty `address`, the best successor is chosen.
    pub async fn transfer_leadership(self: Arc<Self>, address: String) -> Result<String, Refusal> {
        self.change(async move |group: Arc<_>, members| transfer(&group, &members, &address).await)
            .await
    }

    /// `leader` is who leads, as this node sees it.
    pub fn describe(&self, leader: Leader) -> proto::GetClusterResponse {
        let metrics = self.metrics();
        // Until a promotion is committed in full, the old voters are still needed for a majority. Showing it
        // sooner would tell an operator that the leader can be lost when it cannot.
        let committed = metrics.committed_membership_config.membership().get_joint_config();
        let counts = |id: &_| committed.iter().all(|voters| voters.contains(id));
        let voters: Vec<_> = metrics.membership_config.voter_ids().filter(counts).collect();
        let end = |index: Option<u64>| index.map_or(0, |index| index + 1);
        let members = metrics.membership_config.nodes().map(|(id, address)| {
            let mut member = Member { id: hex(*id), address: address.clone(), ..Member::default() };
            member.version =
                if *id == self.id { Some(VERSION) } else { self.network.versions.lock().of(*id) };
            member.set_role(if voters.contains(id) { Role::Voter } else { Role::Learner });
            if *id == self.id && leader == Leader::Here {
                member.set_role(Role::Leader);
                (member.in_sync, member.lag) = (true, Some(0));
            } else if let Some(replica) = self.followers.lock().get(*id) {
                let lag = end(metrics.last_log_index).saturating_sub(end(replica.matched));
                (member.in_sync, member.lag) = (replica.in_sync(), replica.heard.map(|_| lag));
                member.silence = replica.heard.and_then(|at| at.elapsed().try_into().ok());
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

    /// Runs `change` on the leader, by itself, and to its end even if the caller hangs up.
    async fn change<T, F>(
        self: Arc<Self>,
        change: impl FnOnce(Arc<Group>, Membership) -> F + Send + 'static,
    ) -> Result<T, Refusal>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send,
    {
        let group = self;
        let task = group.runtime.clone().spawn(async move {
            let _turn = group.changing.lock().await;
            let metrics = group.metrics();
            led_term(&metrics)
                .ok_or_else(|| Refusal::new(Code::Unavailable, "this node no longer leads"))?;
            change(group.clone(), metrics.membership_config.membership().clone()).await
        });
        task.await.map_err(|_| ShardHandle::stopped())?
    }
}

fn at(members: &Membership, address: &str) -> Result<BTreeSet<NodeId>, Refusal> {
    endpoint(address, None).map_err(Refusal::invalid)?;
    let ids: BTreeSet<_> = members.nodes().filter(|it| it.1 == address).map(|it| *it.0).collect();
    if ids.is_empty() {
        let message = format!("no member has the address {address}: see `keylane cluster status`");
        return Err(Refusal::new(Code::NotFound, message));
    }
    Ok(ids)
}

async fn add(group: &Group, members: &Membership, address: &str) -> Result<(), Refusal> {
    endpoint(address, None).map_err(Refusal::invalid)?;
    let hello = group.network.greet(address, 0, FIRST_HELLO).await;
    let hello = hello.map_err(|it| membership::silent(address, &it))?;
    match members.get_node(&hello.node) {
        Some(known) if known == address => return Ok(()),
        Some(_) => return Err(Refusal::invalid(format!("{address} is a member already"))),
        None if members.nodes().count() >= limits::MEMBERS => {
            let message = format!("a cluster has at most {} members: remove one", limits::MEMBERS);
            return Err(Refusal::invalid(message));
        }
        None => membership::check_newcomer(group, address, &hello)?,
    }
    // A single server does not know how others reach it, but the newcomer was told.
    if members.get_node(&group.id).is_some_and(String::is_empty) {
        let seeds = hello.seeds.iter().take(limits::MEMBERS);
        let answers = join_all(seeds.clone().map(|seed| group.network.hello(seed))).await;
        let own =
            seeds.zip(answers).find(|(_, it)| it.as_ref().is_ok_and(|it| it.node == group.id));
        let Some((own, _)) = own else {
            return Err(Refusal::invalid(format!(
                "the --cluster list of {address} has no address that leads to this server: add it"
            )));
        };
        let own = BTreeMap::from([(group.id, own.clone())]);
        membership::change(group, ChangeMembers::SetNodes(own)).await?;
    }
    membership::enrol(group, members, address, &hello).await
}

async fn remove(group: &Group, members: &Membership, address: &str) -> Result<(), Refusal> {
    let ids = at(members, address)?;
    let voters: BTreeSet<_> = members.voter_ids().filter(|id| !ids.contains(id)).collect();
    if voters.iter().filter(|id| group.answers(**id)).count() <= voters.len() / 2 {
        return Err(Refusal::invalid(format!(
            "without {address}, no majority would be running: first start, add or remove other members"
        )));
    }
    let learners: BTreeSet<_> =
        members.non_write_voter_ids().filter(|id| ids.contains(id)).collect();
    if !learners.is_empty() {
        membership::change(group, ChangeMembers::RemoveNodes(learners)).await?;
    }
    membership::change(group, ChangeMembers::ReplaceAllVoters(voters)).await?;
    tracing::info!("{address} was removed from the cluster");
    Ok(())
}

async fn transfer(group: &Group, members: &Membership, address: &str) -> Result<String, Refusal> {
    let successor = if address.is_empty() {
        let best = group.followers.lock().successor();
        best.ok_or_else(|| Refusal::invalid("no other voter is running"))?
    } else {
        let ids = at(members, address)?;
        if ids.contains(&group.id) {
            return Ok(address.into());
        }
        let able = |id: &_| group.followers.lock().get(*id).is_some_and(|it| it.can_lead());
        ids.into_iter().find(able).ok_or_else(|| {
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
