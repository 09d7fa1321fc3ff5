//! Moves a shard of the pool to the nodes that the catalog's plan names. The first of those nodes should lead it.
//!
//! The shard's leader does this one step at a time. Each step follows from the membership and the plan alone, so the
//! next leader can continue. A new node becomes a voter before an old one is removed, so a move never leaves the shard
//! with fewer replicas.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::{OptionFuture, join_all};
use keylane_core::ledger::Refusal;
use openraft::ChangeMembers;
use tokio::time::{Instant, sleep};

use super::{
    group::Group,
    membership::{STEP_INTERVAL, add_learner, cannot_reach, change, promote_learners},
    types::{HEARTBEAT_INTERVAL, Membership, NodeId, is_alone, leader_term},
};

/// How often a shard that matches its plan is checked, unless it is quiet.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A leader transfers to the planned leader only after leading for this long. Each transfer interrupts the workers, and
/// an unhealthy planned leader would otherwise cause many.
const MIN_TIME_AS_LEADER: Duration = Duration::from_secs(3);

/// Never returns.
pub async fn run(group: &Group) {
    let Some(mut catalog) = group.shard_zero.upgrade().map(|it| it.catalog()) else {
        return std::future::pending().await;
    };
    let (mut failing, mut term, mut elected_at) = (false, None, Instant::now());
    loop {
        let changed = group.members_changed();
        let plan = catalog.borrow_and_update().pool.plan.get(&group.options.number).cloned();
        let metrics = group.metrics();
        if term != leader_term(&metrics) {
            (term, elected_at) = (leader_term(&metrics), Instant::now());
        }
        let may_transfer = elected_at.elapsed() >= MIN_TIME_AS_LEADER;
        let cluster_changed = group.shard_zero.upgrade().map(|it| it.members_changed());
        let node = group.shard_zero.upgrade().map(|it| (it.address(), it.cluster_id()));
        let mut in_place = false;
        let pause = match (plan.filter(|plan| term.is_some() && !plan.is_empty()), node) {
            (Some(plan), Some((own, cluster))) if !own.is_empty() => {
                let reconciler = Reconciler { group, plan: &plan, own: &own, cluster };
                let done = reconciler.step(may_transfer).await;
                in_place = matches!(done, Ok(true));
                let was_failing = std::mem::replace(&mut failing, done.is_err());
                Some(match done {
                    Ok(true) => CHECK_INTERVAL,
                    Ok(false) => STEP_INTERVAL,
                    Err(problem) => {
                        // Warn only at the first of consecutive failures: dozens of shards may have the same one.
                        if !was_failing {
                            tracing::warn!(shard = group.options.number, "{problem}");
                        }
                        CHECK_INTERVAL / 2
                    }
                })
            }
            // This node has been removed from the cluster, so it has no address and must stop leading.
            (Some(_), _) if !is_alone(&metrics) => {
                let successor = group.followers.lock().successor();
                if let Some(successor) = successor.filter(|_| may_transfer) {
                    group.hand_over(successor).await;
                }
                Some(CHECK_INTERVAL)
            }
            _ => None,
        };
        let next_check = async {
            sleep(pause.unwrap_or_default()).await;
            if in_place {
                group.awake().await;
            }
        };
        tokio::select! {
            () = next_check, if pause.is_some() => {}
            () = changed => {}
            Some(()) = OptionFuture::from(cluster_changed), if in_place => {}
            Ok(()) = catalog.changed(), if pause != Some(STEP_INTERVAL) => {}
        }
    }
}

struct Reconciler<'a> {
    group: &'a Group,
    plan: &'a [String],
    /// This node's address.
    own: &'a str,
    cluster: u64,
}

impl Reconciler<'_> {
    /// Takes at most one step. Returns whether the shard matches its plan.
    async fn step(&self, may_transfer: bool) -> Result<bool, Refusal> {
        let Self { group, plan, own, cluster } = *self;
        let members = group.metrics().membership_config.membership().clone();
        let planned = |id: &NodeId| members.get_node(id).is_some_and(|at| plan.contains(at));
        let unplanned: BTreeSet<_> =
            members.non_write_voter_ids().filter(|id| !planned(id)).collect();
        let cleanup = if members.get_node(&group.id).is_some_and(String::is_empty) {
            Some(ChangeMembers::SetNodes(BTreeMap::from([(group.id, own.to_owned())])))
        } else if let [_, goal] = &members.get_joint_config()[..] {
            Some(ChangeMembers::ReplaceAllVoters(goal.clone()))
        } else {
            (!unplanned.is_empty()).then_some(ChangeMembers::RemoveNodes(unplanned))
        };
        if let Some(cleanup) = cleanup {
            return change(group, cleanup).await.map(|()| false);
        }

        let reachable =
            |address| members.nodes().any(|(id, at)| at == address && group.is_reachable(*id));
        let missing: Vec<_> = plan.iter().filter(|address| !reachable(*address)).collect();
        let responses = join_all(missing.iter().map(|at| group.network.invite(at, cluster))).await;
        let mut unreached = None;
        for (address, hello) in missing.iter().zip(responses) {
            match hello {
                Ok(hello) if members.get_node(&hello.node).is_none() => {
                    return add_learner(group, &members, address, &hello).await.map(|()| false);
                }
                Ok(_) => {}
                Err(cause) => unreached = Some(cannot_reach(address, &cause)),
            }
        }
        if *group.metrics().membership_config.membership() != members
            || promote_learners(group, &members).await?
        {
            return Ok(false);
        }

        let staying: BTreeSet<_> = members.voter_ids().filter(planned).collect();
        let done = if staying.len() < members.voter_ids().count() {
            self.remove_unplanned_voters(&members, staying).await.map(|()| false)?
        } else if plan[0] != own {
            if may_transfer {
                self.transfer_to_first(&members, &plan[..1]).await;
            }
            false
        } else {
            staying.len() == plan.len() && members.non_write_voter_ids().next().is_none()
        };
        unreached.map_or(Ok(done), Err)
    }

    /// Removes the voters that are not in `staying`, once all planned nodes are voters and enough of them are healthy.
    /// If this replica is to be removed, it transfers its leadership instead.
    async fn remove_unplanned_voters(
        &self,
        members: &Membership,
        staying: BTreeSet<NodeId>,
    ) -> Result<(), Refusal> {
        let group = self.group;
        let healthy = staying.iter().filter(|id| **id == group.id || self.can_lead(**id)).count();
        let leaver_is_reachable =
            members.voter_ids().any(|id| !staying.contains(&id) && group.is_reachable(id));
        let needed = if leaver_is_reachable { self.plan.len() } else { self.plan.len() / 2 + 1 };
        if staying.len() < self.plan.len() || healthy < needed {
            return Ok(());
        }
        if !staying.contains(&group.id) {
            self.transfer_to_first(members, self.plan).await;
            return Ok(());
        }
        change(group, ChangeMembers::ReplaceAllVoters(staying)).await
    }

    fn can_lead(&self, id: NodeId) -> bool {
        let recently = 3 * HEARTBEAT_INTERVAL + self.group.margin();
        let follower = self.group.followers.lock().get(id).filter(|it| it.can_lead());
        follower.and_then(|it| it.last_contact).is_some_and(|at| at.elapsed() < recently)
    }

    /// Transfers the leadership to the first candidate that can lead. The invitation fails on a node that is stopping.
    async fn transfer_to_first(&self, members: &Membership, candidates: &[String]) {
        for address in candidates {
            let candidate = members.nodes().find(|(id, at)| *at == address && self.can_lead(**id));
            if let Some((id, _)) = candidate
                && self.group.network.invite(address, self.cluster).await.is_ok()
            {
                self.group.hand_over(*id).await;
                return;
            }
        }
    }
}
