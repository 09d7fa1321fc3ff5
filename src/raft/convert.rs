//! Converts between openraft's types and Keylane's own. Only the latter are stored or sent, so upgrading openraft
//! cannot change a format.

use bytes::Bytes;
use keylane_storage::{Batch, Bodies, Checkpoint, Payload};
use openraft::{EntryPayload, vote::RaftLeaderId};
use prost::Message;

use super::types::{Entry, LogId, Membership, Proposal, SnapshotMeta, StoredMembership, Vote};
pub use crate::wire::internal as pb;

/// A message or stored value that lacks a field or contradicts itself.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{0} is malformed")]
pub struct Malformed(pub &'static str);

impl From<Malformed> for tonic::Status {
    fn from(malformed: Malformed) -> Self {
        Self::invalid_argument(malformed.to_string())
    }
}

pub fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(term.into(), index)
}

pub fn term_of(id: LogId) -> u64 {
    id.committed_leader_id().term
}

impl From<LogId> for pb::LogId {
    fn from(id: LogId) -> Self {
        Self { term: term_of(id), index: id.index }
    }
}

impl From<pb::LogId> for LogId {
    fn from(id: pb::LogId) -> Self {
        log_id(id.term, id.index)
    }
}

pub fn stored_id(id: LogId) -> keylane_storage::LogId {
    keylane_storage::LogId { term: term_of(id), index: id.index }
}

pub fn raft_id(id: keylane_storage::LogId) -> LogId {
    log_id(id.term, id.index)
}

impl From<Vote> for pb::Vote {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, node: vote.leader_id.voted_for, won: vote.committed }
    }
}

impl From<pb::Vote> for Vote {
    fn from(vote: pb::Vote) -> Self {
        Self { leader_id: RaftLeaderId::new(vote.term, vote.node), committed: vote.won }
    }
}

pub fn vote(vote: Option<pb::Vote>) -> Result<Vote, Malformed> {
    vote.map(Vote::from).ok_or(Malformed("a vote"))
}

impl From<&Membership> for pb::Membership {
    fn from(membership: &Membership) -> Self {
        let sets = membership.get_joint_config().iter();
        Self {
            voters: sets.map(|set| pb::Voters { nodes: set.iter().copied().collect() }).collect(),
            addresses: membership.nodes().map(|(id, address)| (*id, address.clone())).collect(),
        }
    }
}

impl TryFrom<pb::Membership> for Membership {
    type Error = Malformed;

    fn try_from(membership: pb::Membership) -> Result<Self, Malformed> {
        let sets = membership.voters.into_iter().map(|set| set.nodes.into_iter().collect());
        Self::new(sets.collect(), membership.addresses).map_err(|_| Malformed("a membership"))
    }
}

pub fn stored_entry(entry: Entry) -> keylane_storage::Entry {
    let payload = match entry.payload {
        EntryPayload::Blank => Payload::Blank,
        EntryPayload::Normal(Proposal(batch)) => Payload::Batch(batch),
        EntryPayload::Membership(membership) => {
            Payload::Membership(pb::Membership::from(&membership).encode_to_vec().into())
        }
    };
    keylane_storage::Entry { id: stored_id(entry.log_id), payload }
}

pub fn raft_entry(entry: keylane_storage::Entry) -> Result<Entry, Malformed> {
    let payload = match entry.payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::Batch(batch) => EntryPayload::Normal(Proposal(batch)),
        Payload::Membership(bytes) => {
            EntryPayload::Membership(decode::<pb::Membership>(bytes)?.try_into()?)
        }
    };
    Ok(Entry { log_id: raft_id(entry.id), payload })
}

impl From<Entry> for pb::Entry {
    fn from(entry: Entry) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Membership(members) => {
                Some(pb::entry::Payload::Membership((&members).into()))
            }
            EntryPayload::Normal(Proposal(batch)) => Some(pb::entry::Payload::Batch(pb::Batch {
                first_id: batch.first_id,
                records: batch.records,
                bodies: batch.bodies.iter().map(|piece| piece.framed().clone()).collect(),
            })),
        };
        Self { id: Some(entry.log_id.into()), payload }
    }
}

impl TryFrom<pb::Entry> for Entry {
    type Error = Malformed;

    fn try_from(entry: pb::Entry) -> Result<Self, Malformed> {
        let payload = match entry.payload {
            None => EntryPayload::Blank,
            Some(pb::entry::Payload::Membership(members)) => {
                EntryPayload::Membership(members.try_into()?)
            }
            Some(pb::entry::Payload::Batch(pb::Batch { first_id, records, bodies })) => {
                let bodies = bodies.into_iter().map(Bodies::from_framed).collect::<Option<_>>();
                let bodies = bodies.ok_or(Malformed("a batch"))?;
                EntryPayload::Normal(Proposal(Batch { first_id, records, bodies }))
            }
        };
        Ok(Self { log_id: entry.id.ok_or(Malformed("an entry"))?.into(), payload })
    }
}

pub fn checkpoint(
    last: LogId,
    membership: &StoredMembership,
    lineage: Vec<pb::TermSpan>,
) -> Checkpoint {
    let meta = pb::CheckpointMeta {
        membership_id: membership.log_id().map(Into::into),
        membership: Some(membership.membership().into()),
        lineage,
    };
    Checkpoint { last: stored_id(last), meta: meta.encode_to_vec().into() }
}

pub fn snapshot_meta(checkpoint: Checkpoint) -> Result<SnapshotMeta, Malformed> {
    let meta: pb::CheckpointMeta = decode(checkpoint.meta)?;
    let membership = meta.membership.unwrap_or_default().try_into()?;
    Ok(SnapshotMeta {
        last_log_id: Some(raft_id(checkpoint.last)),
        last_membership: StoredMembership::new(meta.membership_id.map(Into::into), membership),
    })
}

pub fn term_spans(checkpoint: &Checkpoint) -> Result<Vec<pb::TermSpan>, Malformed> {
    Ok(decode::<pb::CheckpointMeta>(checkpoint.meta.clone())?.lineage)
}

pub fn decode<T: Message + Default>(bytes: Bytes) -> Result<T, Malformed> {
    T::decode(bytes).map_err(|_| Malformed("what is stored about the cluster"))
}
