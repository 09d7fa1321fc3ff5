//! Finds out that this replica's disk was rolled back to an old copy, and keeps it from voting for a node that lacks
//! what it has forgotten.
//!
//! The leader tells all members each one's *position*: a committed entry that the member has synced. A log never again
//! ends before that entry, whatever crashes follow. Members remember the positions, and exchange them in elections. So a
//! replica that has gone back learns of it from any member that knew better, before it can vote.
//!
//! If no such member runs, committed entries can be lost. `divergence.rs` notices that later.

use futures_util::future::join_all;
use keylane_core::limits;
use prost::Message;
use tonic::Status;

use super::{
    convert::{self, pb},
    group::Group,
    network::Network,
    positions::{OwnLog, Positions},
    types::{LogId, Metrics, NodeId, is_alone, leader_term},
    versions,
};

impl Network {
    /// Adds the positions that another member knows, and compares this replica's own with its log.
    pub fn learn_positions(&self, message: Option<pb::Positions>) {
        let Some(message) = message else { return };
        let (own, mut positions) = (self.log.identity().node, self.positions.lock());
        // A member that is being replaced has two ids.
        for (id, position) in message.synced.into_iter().take(2 * limits::MEMBERS) {
            positions.raise(id, position.into());
        }
        let has_gone_back = positions.known.get(&own).copied() > self.log.last();
        if has_gone_back && positions.own_log == OwnLog::Unknown {
            positions.own_log = OwnLog::RolledBack;
            tracing::error!(
                shard = Some(self.shard).filter(|shard| *shard > 0),
                "this node's data was rolled back to an old copy: until it has caught up, it votes \
                 only if every other voter is running, so start them"
            );
        }
    }

    /// On a replica that was rolled back: refuses a candidate whose log ends at `last`, unless every voter answers and
    /// none has a later entry. That exception lets a cluster start whose disks were all restored.
    pub async fn check_nothing_is_lost(&self, last: Option<pb::LogId>) -> Result<(), Status> {
        let voters = match &*self.positions.lock() {
            Positions { own_log: OwnLog::RolledBack, voters, .. } => voters.clone(),
            _ => return Ok(()),
        };
        let has_no_more = |(id, address): (NodeId, String)| async move {
            self.hello(&address).await.is_ok_and(|hello| {
                hello.node == id
                    && hello.version > versions::FIRST
                    && hello.last.map(LogId::from) <= last.map(LogId::from)
            })
        };
        let answers = join_all(voters.into_iter().map(has_no_more)).await;
        match !answers.is_empty() && answers.into_iter().all(|answer| answer) {
            true => Ok(()),
            false => Err(Status::unavailable("this node's data was rolled back")),
        }
    }
}

impl Group {
    /// Follows the membership, records the positions if this replica leads, and saves them in the background.
    pub(super) fn update_positions(&self, metrics: &Metrics) {
        let (members, mut positions) = (&metrics.membership_config, self.network.positions.lock());
        let with_address = |id| Some((id, members.get_node(&id)?.clone()));
        positions.voters = members.voter_ids().filter_map(with_address).collect();
        positions.known.retain(|id, _| members.get_node(id).is_some());
        positions.diverged.retain(|id| members.get_node(id).is_some());
        if is_alone(metrics) {
            return;
        }
        for (id, matched) in metrics.replication.iter().flatten() {
            // A position in this term shows that the member has all that earlier leaders committed.
            let in_this_term = |at: &LogId| Some(convert::term_of(*at)) == leader_term(metrics);
            if let Some(position) = (*matched).min(metrics.last_applied).filter(in_this_term) {
                positions.raise(*id, position);
            }
        }
        if std::mem::take(&mut positions.unsaved) {
            let (storage, bytes) = (self.storage.clone(), positions.to_message().encode_to_vec());
            tokio::spawn(async move {
                let saved = storage.blocking(move |store| store.write_positions(&bytes)).await;
                if let Err(error) = saved.flatten() {
                    tracing::debug!("cannot save the members' positions: {error}");
                }
            });
        }
    }
}
