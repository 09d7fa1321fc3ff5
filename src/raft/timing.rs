//! Lengthens a group's timeouts when its nodes are far apart.
//!
//! openraft's timeouts are fixed, and suit nodes that are close. A leader therefore measures its round trips, derives a
//! *latency margin* from them, and sends it with every append (as `slack_millis`). A follower that accepts the append
//! *locks its vote*: for [`ELECTION_TIMEOUT_MAX`] plus the margin, it votes for no other node.
//!
//! The leader adds the margin to its [`LEADER_LEASE`] only for responses that imply such a lock. The lease is therefore
//! safe whatever round trips the other nodes have measured. Quiet groups rely on the same lock: see `quiet.rs`.

use std::time::Duration;

use tokio::time::Instant;

use super::types::{ELECTION_TIMEOUT_MAX, ELECTION_TIMEOUT_MIN, LEADER_LEASE, NodeId};

/// Round trips up to this length need no margin.
const NEARBY_ROUND_TRIP: Duration = Duration::from_millis(100);
/// The margin changes in steps of this size, because followers write each increase to disk.
const MARGIN_STEP: Duration = Duration::from_millis(250);
const MAX_MARGIN: Duration = Duration::from_secs(2);
/// A measured round trip is remembered for at least this long.
const WINDOW: Duration = Duration::from_secs(3);

/// The shortest recent round trip to one node. Using the shortest keeps a busy node from looking like a distant one.
#[derive(Clone, Copy)]
pub struct RoundTrip {
    /// The minimum of the previous window, and that of the current one.
    shortest: [Duration; 2],
    window_began: Instant,
}

impl RoundTrip {
    pub fn new(sample: Duration) -> Self {
        Self { shortest: [sample; 2], window_began: Instant::now() }
    }

    pub fn record(&mut self, sample: Duration) {
        if self.window_began.elapsed() >= WINDOW {
            (self.shortest, self.window_began) = ([self.shortest[1], sample], Instant::now());
        }
        self.shortest[1] = self.shortest[1].min(sample);
    }

    pub fn shortest(&self) -> Duration {
        self.shortest[0].min(self.shortest[1])
    }

    /// Twice the round trip, rounded up. Only one heartbeat is in flight at a time, so the last answered one can be
    /// that old.
    pub fn margin(&self) -> Duration {
        let shortest = self.shortest();
        if shortest <= NEARBY_ROUND_TRIP {
            return Duration::ZERO;
        }
        let steps = (2 * shortest.min(MAX_MARGIN)).as_millis().div_ceil(MARGIN_STEP.as_millis());
        (MARGIN_STEP * steps as u32).min(MAX_MARGIN)
    }
}

/// One replica's latency margin, vote lock and election delay.
#[derive(Default)]
pub struct Timing {
    /// The margin from this replica's own measurements.
    margin: Duration,
    /// A follower that answered a request sent after this time has locked its vote for the whole `margin`.
    locked_since: Option<Instant>,
    /// The margin that the last leader sent to this replica.
    leader_margin: Duration,
    /// The only node that this replica may vote for, and until when.
    vote_lock: Option<(NodeId, Instant)>,
    /// This replica starts no election before this time.
    next_campaign: Option<Instant>,
    /// While this is set, the leader sends nothing. See [`Self::set_time_without_quorum`].
    pub muted: bool,
}

impl Timing {
    pub fn margin(&self) -> Duration {
        self.margin
    }

    pub fn set_margin(&mut self, margin: Duration) {
        if margin > std::mem::replace(&mut self.margin, margin) {
            self.record_response_without_lock();
        }
    }

    /// Records a response that implies no vote lock: a vote, or a response from a release that has no locks. Call it
    /// before Raft sees the response.
    pub fn record_response_without_lock(&mut self) {
        self.locked_since = Some(Instant::now());
    }

    /// Returns the time until which no other node can be elected. `leader` is this replica, and a majority has answered
    /// the request that it sent at `answered`. The leader is part of that majority, so it locks its own vote too.
    pub fn leader_lease_end(&mut self, leader: NodeId, answered: Instant) -> Instant {
        if self.margin.is_zero() || Some(answered) <= self.locked_since {
            return answered + LEADER_LEASE;
        }
        self.extend_vote_lock(leader, answered + ELECTION_TIMEOUT_MAX + self.margin);
        answered + LEADER_LEASE + self.margin
    }

    /// Locks this replica's vote to `leader`. Call it before Raft answers the leader's append.
    pub fn lock_vote(&mut self, leader: NodeId, slack_millis: u32) {
        self.leader_margin = Duration::from_millis(slack_millis.into()).min(MAX_MARGIN);
        if self.leader_margin.is_zero() {
            // Without a margin, Raft's own election timeout is enough.
            self.vote_lock.take_if(|(former, _)| *former != leader);
        } else {
            let until = Instant::now() + ELECTION_TIMEOUT_MAX + self.leader_margin;
            self.extend_vote_lock(leader, until);
            self.postpone_campaign();
            self.next_campaign = self.next_campaign.map(|at| at + ELECTION_TIMEOUT_MAX);
        }
    }

    /// Does what Raft would do for a heartbeat from `leader`: refuses other candidates, and restarts the election
    /// timeout. Fails if the vote is locked to another node.
    pub fn lock_vote_while_quiet(&mut self, leader: NodeId) -> bool {
        let allowed = self.may_vote_for(leader);
        if allowed {
            let until = Instant::now() + ELECTION_TIMEOUT_MAX;
            let spread = (ELECTION_TIMEOUT_MAX - ELECTION_TIMEOUT_MIN).mul_f64(fastrand::f64());
            self.extend_vote_lock(leader, until);
            self.next_campaign = Some(until + ELECTION_TIMEOUT_MIN + spread);
        }
        allowed
    }

    fn extend_vote_lock(&mut self, leader: NodeId, until: Instant) {
        let before = self.vote_lock.filter(|(former, _)| *former == leader);
        self.vote_lock = before.max(Some((leader, until)));
    }

    /// Whether the vote lock allows a vote for `candidate`, which may be this replica.
    pub fn may_vote_for(&self, candidate: NodeId) -> bool {
        self.vote_lock.is_none_or(|(leader, until)| leader == candidate || Instant::now() >= until)
    }

    /// Gives an election that has begun time to finish. The random part keeps two nodes from campaigning at once.
    pub fn postpone_campaign(&mut self) {
        let margin = self.margin.max(self.leader_margin);
        if !margin.is_zero() {
            let wait = ELECTION_TIMEOUT_MIN + margin.mul_f64(1.0 + 2.0 * fastrand::f64());
            self.next_campaign = Some(Instant::now() + wait);
        }
    }

    /// When this replica may next start an election, unless it may already.
    pub fn next_campaign(&self) -> Option<Instant> {
        self.next_campaign.filter(|at| Instant::now() < *at)
    }

    /// Sets [`Self::muted`] on a leader that no majority has answered for `time`.
    ///
    /// A leader that can send but not receive would renew its followers' vote locks for ever. So it alternates: it
    /// stays silent for long enough that they can elect another leader, and then sends again for equally long.
    pub fn set_time_without_quorum(&mut self, time: Duration) {
        let lock_time = ELECTION_TIMEOUT_MAX + self.margin;
        let period = 3 * ELECTION_TIMEOUT_MAX + 5 * self.margin;
        let periods = time.checked_sub(lock_time).map(|over| over.as_millis() / period.as_millis());
        self.muted = periods.is_some_and(|periods| periods.is_multiple_of(2));
    }
}

#[cfg(test)]
mod tests;
