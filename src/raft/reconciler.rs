//! Brings a shard of the pool to where the map wants it. Its leader does that, one step at a time, each read off
//! the membership and the plan, so that whoever leads next carries on.
//!
//! A newcomer is made a voter before anybody leaves, so a shard is never on fewer nodes for being moved.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Weak,
    time::Duration,
};

use futures_util::future::join_all;
use keylane_core::{catalog::Catalog, ledger::Refusal};
use openraft::ChangeMembers;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{
    group::{Group, is_alone, led_term},
    membership::{PACE, change, enrol, promote, silent},
    types::{HEARTBEAT, Membership, NodeId},
};

/// Between looks at a shard that is where it should be.
const REST: Duration = Duration::from_secs(1);
/// A leader gives way to the planned one only after this long, so that a sick node costs few leases.
const TENURE: Duration = Duration::from_secs(3);

/// What a shard of the pool needs of its node.
#[derive(Clone)]
pub struct Pooled {
    /// Shard 0.
    pub home: Weak<Group>,
    pub map: watch::Receiver<Catalog>,
}

/// Never returns.
pub async fn run(group: &Group, Pooled { home, mut map }: Pooled) {
    let (mut troubled, mut since) = (false, (None, Instant::now()));
    loop {
        let changed = group.members_changed();
        let plan = map.borrow_and_update().pool.plan.get(&group.options.number).cloned();
        let metrics = group.metrics();
        if since.0 != led_term(&metrics) {
            since = (led_term(&metrics), Instant::now());
        }
        let home = home.upgrade().map(|home| (home.address(), home.cluster_id()));
        let pause = match (plan.filter(|plan| since.0.is_some() && !plan.is_empty()), home) {
            (Some(plan), Some((own, cluster))) if !own.is_empty() => {
                let reconciler = Reconciler { group, plan: &plan, own: &own, cluster };
                let done = reconciler.step(since.1.elapsed() >= TENURE).await;
                // Once for each spell of trouble: dozens of shards may have the same.
                if let (Err(problem), false) =
                    (&done, std::mem::replace(&mut troubled, done.is_err()))
                {
                    tracing::warn!(shard = group.options.number, "{problem}");
                }
                Some(done.map_or(REST / 2, |done| if done { REST } else { PACE }))
            }
            // A node that has been removed knows no address of its own, and must not go on leading.
            (Some(_), _) if !is_alone(&metrics) => {
                let successor = group.followers.lock().successor();
                if let Some(successor) = successor.filter(|_| since.1.elapsed() >= TENURE) {
                    group.hand_over(successor).await;
                }
                Some(REST)
            }
            _ => None,
        };
        tokio::select! {
            () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            () = changed => {}
            Ok(()) = map.changed(), if pause != Some(PACE) => {}
        }
    }
}

struct Reconciler<'a> {
    group: &'a Group,
    plan: &'a [String],
    own: &'a str,
    cluster: u64,
}

impl Reconciler<'_> {
    /// Returns whether there is nothing left to do.
    async fn step(&self, may_give_way: bool) -> Result<bool, Refusal> {
        let Self { group, plan, own, cluster } = *self;
        let members = group.metrics().membership_config.membership().clone();
        let planned = |id: &NodeId| members.get_node(id).is_some_and(|at| plan.contains(at));
        let strays: BTreeSet<_> = members.non_write_voter_ids().filter(|id| !planned(id)).collect();
        let chore = if members.get_node(&group.id).is_some_and(String::is_empty) {
            Some(ChangeMembers::SetNodes(BTreeMap::from([(group.id, own.to_owned())])))
        } else if let [_, goal] = &members.get_joint_config()[..] {
            Some(ChangeMembers::ReplaceAllVoters(goal.clone()))
        } else {
            (!strays.is_empty()).then_some(ChangeMembers::RemoveNodes(strays))
        };
        if let Some(chore) = chore {
            return change(group, chore).await.map(|()| false);
        }

        let answers = |address| members.nodes().any(|(id, at)| at == address && group.answers(*id));
        let missing: Vec<_> = plan.iter().filter(|address| !answers(*address)).collect();
        let found = join_all(missing.iter().map(|at| group.network.invite(at, cluster))).await;
        let mut unreached = None;
        for (address, hello) in missing.iter().zip(found) {
            match hello {
                Ok(hello) if members.get_node(&hello.node).is_none() => {
                    return enrol(group, &members, address, &hello).await.map(|()| false);
                }
                Ok(_) => {}
                Err(cause) => unreached = Some(silent(address, &cause)),
            }
        }
        if *group.metrics().membership_config.membership() != members
            || promote(group, &members).await?
        {
            return Ok(false);
        }

        let staying: BTreeSet<_> = members.voter_ids().filter(planned).collect();
        let done = if staying.len() < members.voter_ids().count() {
            self.shed(&members, staying).await.map(|()| false)?
        } else if plan[0] != own {
            if may_give_way {
                self.give_way(&members, &plan[..1]).await;
            }
            false
        } else {
            staying.len() == plan.len() && members.non_write_voter_ids().next().is_none()
        };
        unreached.map_or(Ok(done), Err)
    }

    async fn shed(&self, members: &Membership, staying: BTreeSet<NodeId>) -> Result<(), Refusal> {
        let group = self.group;
        let sound = staying.iter().filter(|id| **id == group.id || self.can_lead(**id)).count();
        let of_use = members.voter_ids().any(|id| !staying.contains(&id) && group.answers(id));
        let needed = if of_use { self.plan.len() } else { self.plan.len() / 2 + 1 };
        if staying.len() < self.plan.len() || sound < needed {
            return Ok(());
        }
        if !staying.contains(&group.id) {
            self.give_way(members, self.plan).await;
            return Ok(());
        }
        change(group, ChangeMembers::ReplaceAllVoters(staying)).await
    }

    fn can_lead(&self, id: NodeId) -> bool {
        let replica = self.group.followers.lock().get(id);
        replica.is_some_and(|it| {
            it.can_lead()
                && it.heard.is_some_and(|at| at.elapsed() < 3 * HEARTBEAT + self.group.slack())
        })
    }

    /// To the first of these that can take over. One that is stopping refuses the invitation.
    async fn give_way(&self, members: &Membership, candidates: &[String]) {
        for address in candidates {
            let able = members.nodes().find(|(id, at)| *at == address && self.can_lead(**id));
            if let Some((id, _)) = able
                && self.group.network.invite(address, self.cluster).await.is_ok()
            {
                self.group.hand_over(*id).await;
                return;
            }
        }
    }
}
