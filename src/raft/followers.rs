//! What a leader knows of the other nodes: how far each is, and whether it is in sync.

use std::{collections::BTreeMap, time::Duration};

use openraft::{Instant as _, LogIdOptionExt};
use tokio::time::Instant;

use super::{
    group::led_term,
    types::{Metrics, NodeId, SILENCE},
};

/// A node comes into sync by reaching, within this, what was the end of the log. The voters are
/// also presumed in sync for this long after an election.
const CLOSE_BEHIND: Duration = Duration::from_secs(1);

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
    /// When the last request that it answered was sent.
    pub heard: Option<Instant>,
    /// The end of the log that it is catching up with, and when that was the end.
    goal: (Option<u64>, Instant),
    in_sync_until: Instant,
}

impl Follower {
    pub fn in_sync(&self) -> bool {
        Instant::now() < self.in_sync_until
    }

    pub fn can_lead(&self) -> bool {
        self.voter && self.in_sync() && self.answers()
    }

    pub fn answers(&self) -> bool {
        self.heard.is_some_and(|at| at.elapsed() < SILENCE)
    }
}

impl Followers {
    pub fn new(lag_max: Duration) -> Self {
        Self { lag_max, term: None, nodes: BTreeMap::new() }
    }

    pub fn observe(&mut self, metrics: &Metrics) {
        let term = led_term(metrics);
        if std::mem::replace(&mut self.term, term) != term {
            self.nodes.clear();
        }
        let (Some(progress), Some(answers)) = (&metrics.replication, &metrics.heartbeat) else {
            return;
        };
        self.nodes.retain(|id, _| progress.contains_key(id));
        for (id, matched) in progress.iter().filter(|(id, _)| **id != metrics.id) {
            let now = Instant::now();
            let voter = metrics.membership_config.voter_ids().any(|voter| voter == *id);
            let replica = self.nodes.entry(*id).or_insert(Follower {
                voter,
                matched: None,
                heard: None,
                goal: (metrics.last_log_index, now),
                in_sync_until: if voter { now + CLOSE_BEHIND } else { now },
            });
            let heard = answers.get(id).copied().flatten();
            replica.heard = heard.and_then(|at| now.checked_sub(at.elapsed()));
            (replica.voter, replica.matched) = (voter, matched.index());
            let (goal, set) = replica.goal;
            if let Some(heard) = replica.heard.filter(|_| replica.matched >= goal) {
                if replica.in_sync() || now < set + CLOSE_BEHIND {
                    replica.in_sync_until = set.min(heard) + self.lag_max;
                }
                replica.goal = (metrics.last_log_index, now);
            }
        }
    }

    pub fn get(&self, id: NodeId) -> Option<Follower> {
        self.nodes.get(&id).copied()
    }

    /// How many other voters are in sync, and the last entry through `synced` that all of them have.
    pub fn in_sync(&self, synced: Option<u64>) -> (usize, Option<u64>) {
        let voters = self.nodes.values().filter(|replica| replica.voter && replica.in_sync());
        voters.fold((0, synced), |(count, last), replica| (count + 1, last.min(replica.matched)))
    }

    /// The first entry that a node which answers still lacks.
    pub fn needs(&self) -> Option<u64> {
        let answering = self.nodes.values().filter(|replica| replica.answers());
        answering.map(|replica| replica.matched.map_or(0, |index| index + 1)).min()
    }

    /// The voter that can take over soonest.
    pub fn successor(&self) -> Option<NodeId> {
        let able = self.nodes.iter().filter(|(_, replica)| replica.can_lead());
        able.max_by_key(|(_, replica)| (replica.matched, replica.heard)).map(|(id, _)| *id)
    }
}
