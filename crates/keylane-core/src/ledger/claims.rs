//! Claims: what an SQS receive takes in place of a lease.
//!
//! SQS consumers delete messages in any order, give each its own timeout, and may delete one after its timeout. So
//! each received event gets a claim, which stays in its lane until the event is removed or claimed again. A claim is
//! *in flight* until its timeout ends, and a lane with such a claim goes to nobody else.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Digest, EventId, EventRef, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub event: EventRef,
    /// The fencing token of the last receive.
    pub token: u64,
    /// When the timeout ends, on the clock of [`Queue::claim_time`](super::Queue::claim_time).
    pub until: Time,
    /// How many times the event has been received, and when it first was.
    pub receives: u32,
    pub first_receive: Time,
}

/// A receive that its caller may repeat, to get the same claims again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReceiveAttempt {
    pub id: Digest,
    pub started: Time,
}

/// The claims on one lane's events.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    /// The claims of one receive are together, in the order of delivery.
    pub list: SmallVec<[Claim; 1]>,
    /// The last receive, as long as none of the claims has changed since.
    pub attempt: Option<ReceiveAttempt>,
}

impl Claims {
    pub fn get(&self, id: EventId) -> Option<&Claim> {
        self.list.iter().find(|claim| claim.event.id == id)
    }

    pub fn last_token(&self) -> u64 {
        self.list.iter().map(|claim| claim.token).max().unwrap_or(0)
    }

    /// When the last timeout ends.
    pub fn until(&self) -> Time {
        self.list.iter().map(|claim| claim.until).max().unwrap_or(Time::ZERO)
    }

    /// Adds the claims of `newer`, in place of any on the same events.
    pub(super) fn merge(&mut self, newer: Self) {
        self.list.retain(|old| newer.get(old.event.id).is_none());
        self.list.extend(newer.list);
        self.attempt = newer.attempt;
    }

    /// Undoes a receive whose events were never sent.
    pub(super) fn withdraw(&mut self, token: u64) {
        for claim in self.list.iter_mut().filter(|claim| claim.token == token) {
            (claim.until, claim.receives) = (Time::ZERO, claim.receives.saturating_sub(1));
        }
        self.list.retain(|claim| claim.receives > 0);
        self.attempt = None;
    }

    /// Drops the claims on events that have left the lane.
    pub(super) fn retain(&mut self, is_pending: impl Fn(EventRef) -> bool) {
        let before = self.list.len();
        self.list.retain(|claim| is_pending(claim.event));
        self.attempt.take_if(|_| self.list.len() < before);
    }
}
