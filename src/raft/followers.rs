//! The leader's view of its followers: how much of the log each has, and whether it is in sync.

use std::{collections::BTreeMap, time::Duration};

use openraft::{Instant as _, LogIdOptionExt, LogIndexOptionExt};
use tokio::time::Instant;

use super::types::{CONTACT_TIMEOUT, Metrics, NodeId, leader_term};

/// A follower gets in sync when it has, within this time, all that the leader's log held at the start of that time.
/// Voters are also presumed to be in sync for this long after an election.
const CATCH_UP_WINDOW: Duration = Duration::from_secs(1);

pub struct Followers {
    lag_max: Duration,
    term: Option<u64>,
    nodes: BTreeMap<NodeId, Follower>,
}

#[derive(Clone, Copy)]
pub struct Follower {
    pub voter: bool,
    /// The last entry that it has synced.
    pub matched: Option<u64>,
    /// The time at which the leader sent the last request that this follower answered.
    pub last_contact: Option<Instant>,
    /// The time at which the leader sent the last listing that this follower accepted: see `quiet.rs`.
    accepted: Option<Instant>,
    /// The index that it has to reach next, and the time at which that index was the end of the leader's log.
    target: (Option<u64>, Instant),
    in_sync_until: Instant,
}

impl Follower {
    pub fn in_sync(&self) -> bool {
        Instant::now() < self.in_sync_until
    }

    /// The number of entries that it lacks.
    pub fn lag(&self, leader: &Metrics) -> u64 {
        leader.last_log_index.next_index().saturating_sub(self.matched.next_index())
    }

    pub fn can_lead(&self) -> bool {
        self.voter && self.in_sync() && self.is_reachable()
    }

    pub fn is_reachable(&self) -> bool {
        self.last_contact.is_some_and(|at| at.elapsed() < CONTACT_TIMEOUT)
    }
}

impl Followers {
    pub fn new(lag_max: Duration) -> Self {
        Self { lag_max, term: None, nodes: BTreeMap::new() }
    }

    pub fn observe(&mut self, metrics: &Metrics) {
        let term = leader_term(metrics);
        if std::mem::replace(&mut self.term, term) != term {
            self.nodes.clear();
        }
        let (Some(progress), Some(heartbeats)) = (&metrics.replication, &metrics.heartbeat) else {
            return;
        };
        self.nodes.retain(|id, _| progress.contains_key(id));
        for (id, matched) in progress.iter().filter(|(id, _)| **id != metrics.id) {
            let now = Instant::now();
            let voter = metrics.membership_config.voter_ids().any(|voter| voter == *id);
            let follower = self.nodes.entry(*id).or_insert(Follower {
                voter,
                matched: None,
                last_contact: None,
                accepted: None,
                target: (metrics.last_log_index, now),
                in_sync_until: if voter { now + CATCH_UP_WINDOW } else { now },
            });
            let last_contact = heartbeats.get(id).copied().flatten();
            let last_contact = last_contact.and_then(|at| now.checked_sub(at.elapsed()));
            follower.last_contact = last_contact.max(follower.accepted);
            (follower.voter, follower.matched) = (voter, matched.index());
            let (target, set_at) = follower.target;
            if let Some(contact) = follower.last_contact.filter(|_| follower.matched >= target) {
                if follower.in_sync() || now < set_at + CATCH_UP_WINDOW {
                    follower.in_sync_until = set_at.min(contact) + self.lag_max;
                }
                follower.target = (metrics.last_log_index, now);
            }
        }
    }

    /// Records that a follower has accepted a listing, and so had the whole log at the time `sent`.
    pub fn record_accepted(&mut self, id: NodeId, term: u64, sent: Instant) {
        let follower = self.nodes.get_mut(&id).filter(|_| self.term == Some(term));
        if let Some(follower) = follower.filter(|it| it.accepted < Some(sent)) {
            follower.accepted = Some(sent);
            follower.last_contact = follower.last_contact.max(follower.accepted);
            follower.target.1 = follower.target.1.max(sent);
            follower.in_sync_until = follower.in_sync_until.max(sent + self.lag_max);
        }
    }

    /// Every follower has accepted a listing that was sent at this time or later.
    pub fn all_accepted(&self) -> Option<Instant> {
        self.nodes.values().map(|follower| follower.accepted).min()?
    }

    pub fn get(&self, id: NodeId) -> Option<Follower> {
        self.nodes.get(&id).copied()
    }

    /// Returns the number of other voters that are in sync, and the last index up to `synced` that all of them have.
    pub fn in_sync(&self, synced: Option<u64>) -> (usize, Option<u64>) {
        let voters = self.nodes.values().filter(|follower| follower.voter && follower.in_sync());
        voters.fold((0, synced), |(count, last), follower| (count + 1, last.min(follower.matched)))
    }

    /// The first index that some reachable follower still lacks.
    pub fn first_needed(&self) -> Option<u64> {
        let reachable = self.nodes.values().filter(|follower| follower.is_reachable());
        reachable.map(|follower| follower.matched.next_index()).min()
    }

    /// The best next leader: the voter with the longest log, among those that are reachable and in sync.
    pub fn successor(&self) -> Option<NodeId> {
        let candidates = self.nodes.iter().filter(|(_, it)| it.can_lead());
        candidates.max_by_key(|(_, it)| (it.matched, it.last_contact)).map(|(id, _)| *id)
    }
}
