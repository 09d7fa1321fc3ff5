//! Fits a group's timeouts to the distance between its nodes.
//!
//! openraft's timeouts are fixed, and suit nodes that are close. For distant ones, a leader derives a *slack* from
//! the round trips that it measures, and sends it with every append. A follower that takes the append promises to
//! help elect nobody else for [`LOYALTY`] and that slack. The leader adds the slack to its [`LEADER_LEASE`] only for answers
//! that came with the promise, so the mandate is safe whatever the other nodes have measured.

use std::time::Duration;

use tokio::time::Instant;

use super::types::{LEADER_LEASE, LEAST_PATIENCE, LOYALTY, NodeId};

/// The fixed timeouts have room for a round trip of this length.
const CLOSE: Duration = Duration::from_millis(100);
/// The slack moves in steps, since followers write each increase to disk.
const STEP: Duration = Duration::from_millis(250);
const MOST_SLACK: Duration = Duration::from_secs(2);
/// A round trip counts for at least this long.
const WINDOW: Duration = Duration::from_secs(3);

/// The shortest recent round trip to one node. The shortest, so that a busy node does not pass for a distant one.
#[derive(Clone, Copy)]
pub struct RoundTrip {
    /// In the last window and in this one.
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

    /// Twice the round trip: with one heartbeat on its way at a time, the last that was answered gets that old.
    pub fn slack(&self) -> Duration {
        let shortest = self.shortest[0].min(self.shortest[1]);
        if shortest <= CLOSE {
            return Duration::ZERO;
        }
        (STEP * (2 * shortest.min(MOST_SLACK)).as_millis().div_ceil(STEP.as_millis()) as u32)
            .min(MOST_SLACK)
    }
}

/// One node's part in one group.
pub struct Timing {
    /// From this node's own measurements.
    slack: Duration,
    /// Whoever answered a request that was sent after this has promised `slack`.
    promised_since: Instant,
    /// What the last leader asked of this node.
    asked: Duration,
    /// The only node that this one helps to elect, and until when.
    loyal_to: Option<(NodeId, Instant)>,
    next_campaign: Instant,
    /// A leader that hears from no majority sends nothing for a while.
    pub quiet: bool,
}

impl Default for Timing {
    fn default() -> Self {
        let (now, none) = (Instant::now(), Duration::ZERO);
        Self {
            slack: none,
            promised_since: now,
            asked: none,
            loyal_to: None,
            next_campaign: now,
            quiet: false,
        }
    }
}

impl Timing {
    pub fn slack(&self) -> Duration {
        self.slack
    }

    pub fn set_slack(&mut self, slack: Duration) {
        if slack > std::mem::replace(&mut self.slack, slack) {
            self.answered_without_promise();
        }
    }

    /// To be called before Raft learns of a vote, or of an answer from a node too old to promise.
    pub fn answered_without_promise(&mut self) {
        self.promised_since = Instant::now();
    }

    /// Until when no other can be elected, given that a majority has answered what `leader`, this node, sent at
    /// `answered`. The leader is one of that majority, so it makes the same promise.
    pub fn mandate(&mut self, leader: NodeId, answered: Instant) -> Instant {
        if self.slack.is_zero() || answered <= self.promised_since {
            return answered + LEADER_LEASE;
        }
        self.stay_loyal(leader, answered + LOYALTY + self.slack);
        answered + LEADER_LEASE + self.slack
    }

    /// To be called before Raft answers the leader.
    pub fn promise(&mut self, leader: NodeId, slack_millis: u32) {
        self.asked = Duration::from_millis(slack_millis.into()).min(MOST_SLACK);
        if self.asked.is_zero() {
            // Raft's own promise is enough.
            self.loyal_to.take_if(|(former, _)| *former != leader);
        } else {
            self.stay_loyal(leader, Instant::now() + LOYALTY + self.asked);
            self.postpone_campaign();
            self.next_campaign += LOYALTY;
        }
    }

    fn stay_loyal(&mut self, leader: NodeId, until: Instant) {
        let before = self.loyal_to.filter(|(former, _)| *former == leader);
        self.loyal_to = before.max(Some((leader, until)));
    }

    /// Whether no promise keeps this node from voting for `candidate`, which may be itself.
    pub fn may_elect(&self, candidate: NodeId) -> bool {
        self.loyal_to.is_none_or(|(leader, until)| leader == candidate || Instant::now() >= until)
    }

    /// Leaves time for an election that has begun to end. The random part keeps two nodes from standing at once.
    pub fn postpone_campaign(&mut self) {
        let slack = self.slack.max(self.asked);
        if !slack.is_zero() {
            let wait = LEAST_PATIENCE + slack.mul_f64(1.0 + 2.0 * fastrand::f64());
            self.next_campaign = Instant::now() + wait;
        }
    }

    pub fn may_campaign(&self) -> bool {
        Instant::now() >= self.next_campaign
    }

    /// Sets [`Self::quiet`], for a leader that no majority has answered for this long. One that is heard but hears
    /// nothing would keep its followers loyal for ever, so it is quiet for long enough that they elect another, then
    /// tries for as long, and so on.
    pub fn unanswered_for(&mut self, time: Duration) {
        let loyalty = LOYALTY + self.slack;
        let spell = 3 * LOYALTY + 5 * self.slack;
        let spells = time.checked_sub(loyalty).map(|over| over.as_millis() / spell.as_millis());
        self.quiet = spells.is_some_and(|spells| spells.is_multiple_of(2));
    }
}

#[cfg(test)]
mod tests;
