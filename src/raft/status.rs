//! A replica's status for the rest of the server: whether requests can be answered, and by which node.

use super::{
    group::Group,
    types::{CONTACT_TIMEOUT, Metrics, is_alone},
};

const NO_MAJORITY: &str = "this node reaches no majority of the cluster";
const NO_GROUP: &str = "this node's replica of the shard is not in the shard's group yet";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub shard: u32,
    /// Requests can be answered, either by this replica or by a leader that it knows.
    pub ready: bool,
    /// At some time since it started, this replica was a voter that had every committed entry.
    pub caught_up: bool,
    /// Its disk was rolled back, and it has not caught up since.
    pub rolled_back: bool,
    /// The number of members that have stopped because they have committed entries which this replica lacks.
    pub diverged: usize,
    pub disk_full: bool,
    pub leader: Leader,
    pub term: u64,
    pub members: usize,
    /// The number of voters in sync, including this one. It is 0 unless this replica leads.
    pub in_sync: usize,
    /// The group is idle, and shares its node's heartbeat.
    pub quiet: bool,
}

/// The node that answers the shard's requests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Leader {
    Here,
    At(String),
    /// No leader is known. The text says why.
    Unknown(&'static str),
}

impl Default for Leader {
    fn default() -> Self {
        Self::Unknown("this node is starting")
    }
}

impl Status {
    /// `elected` means that the replica has a proposer, and `serving` that its shard also accepts requests.
    pub(super) fn of(group: &Group, metrics: &Metrics, serving: bool, elected: bool) -> Self {
        let members = &metrics.membership_config;
        let contact = group.last_contact.lock().is_some_and(|at| at.elapsed() < CONTACT_TIMEOUT);
        let other = metrics.current_leader.filter(|leader| *leader != group.id && contact);
        let stepping_down =
            group.stepping_down.lock().is_some_and(|(term, _)| term == metrics.current_term);
        let is_member = members.get_node(&group.id).is_some();
        let leader = match other.and_then(|id| members.get_node(&id)) {
            Some(address) => Leader::At(address.clone()),
            None if serving || is_alone(metrics) => Leader::Here,
            None if !is_member && group.options.number > 0 => Leader::Unknown(NO_GROUP),
            None if !is_member => {
                Leader::Unknown("this node is not a member of a cluster, and waits to become one")
            }
            None if elected || contact || stepping_down => {
                Leader::Unknown("an election is under way")
            }
            None => Leader::Unknown(NO_MAJORITY),
        };
        let caught_up = group.catch_up.lock().update(metrics, serving);
        let (rolled_back, diverged) = {
            let mut positions = group.network.positions.lock();
            if caught_up {
                positions.set_caught_up();
            }
            (positions.is_rolled_back(), positions.diverged.len())
        };
        Self {
            shard: group.options.number,
            ready: serving || matches!(leader, Leader::At(_)),
            caught_up,
            rolled_back,
            diverged,
            disk_full: group.storage.room().for_pushes == 0,
            leader,
            term: metrics.current_term,
            members: members.nodes().count(),
            in_sync: if serving { 1 + group.followers.lock().in_sync(None).0 } else { 0 },
            quiet: group.is_quiet(),
        }
    }

    pub(super) fn log(&self) {
        let (shard, term) = (Some(self.shard).filter(|shard| *shard > 0), self.term);
        match &self.leader {
            Leader::Here => tracing::info!(shard, term, "this node leads"),
            Leader::At(address) => tracing::info!(shard, term, "{address} leads"),
            Leader::Unknown(NO_MAJORITY) => tracing::warn!(shard, "{NO_MAJORITY}"),
            // Every new replica of the pool starts like this.
            Leader::Unknown(NO_GROUP) => tracing::debug!(shard, "{NO_GROUP}"),
            Leader::Unknown(why) => tracing::info!(shard, "{why}"),
        }
    }
}
