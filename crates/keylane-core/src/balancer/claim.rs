//! Grants and changes [claims](crate::ledger::Claims), for the SQS API.
//!
//! A receive is a pull. It gets its events under a lease like any other, but that lease lasts only while the claims
//! are logged and the bodies are read. From then on the ledger alone keeps the key from other consumers.

use std::time::Duration;

use bytes::Bytes;

use super::end_lease::EndReason;
use super::lane_state::Place;
use super::lease::{Lease, Purpose, RunEvents};
use super::{ActiveBalancer, Token, WorkerId};
use crate::ledger::{Claim, Claims, Digest, EventId, Key, LaneChange, LaneId, ReceiveAttempt};
use crate::limits::RECEIVE_ATTEMPT_MEMORY;

/// Makes a pull take claims. Its `max_events_per_key` then limits the events of all its keys together.
#[derive(Clone, Copy, Debug)]
pub struct ClaimRequest {
    pub visibility: Duration,
    /// If an earlier pull with this id has claims in flight that are unchanged, this one gets the same.
    pub attempt: Option<Digest>,
    /// The pull takes no new claims.
    pub repeat_only: bool,
}

#[derive(Clone, Debug)]
pub struct ClaimChange {
    pub key: String,
    pub id: EventId,
    pub token: Token,
    pub action: ClaimAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimAction {
    Delete,
    /// Sets a new timeout, counted from now.
    Hide(Duration),
    /// Deletes an event that the server has copied to another queue. No consumer saw it, so its receive can still be
    /// repeated.
    DeleteMoved,
    /// Ends the timeout of an event that no consumer saw, and does not count its receive.
    Release,
}

/// Nothing has changed unless it is `Changed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimOutcome {
    Changed,
    /// The event is no longer in its lane.
    Gone,
    /// The event has been received again, or a worker holds it.
    Superseded,
    /// The timeout has ended, so it cannot be changed.
    NotInFlight,
}

impl ActiveBalancer<'_> {
    /// Claims a run of a ready lane for a worker's open pull. Returns the position of the lease.
    pub(super) fn claim(
        &mut self,
        lane: LaneId,
        worker: WorkerId,
        token: Token,
        run: RunEvents,
        request: ClaimRequest,
    ) -> u32 {
        let until = self.queue.claim_time(self.now) + request.visibility;
        let earlier = self.queue.lanes()[lane].claims();
        let claim = |&(event, _): &(_, u32)| {
            let new = Claim { event, token: token.0, until, receives: 1, first_receive: self.now };
            let old = earlier.and_then(|claims| claims.get(event.id));
            old.filter(|old| old.receives > 0).map_or(new, |old| Claim {
                receives: old.receives.saturating_add(1),
                first_receive: old.first_receive,
                ..new
            })
        };
        let attempt = request.attempt.map(|id| ReceiveAttempt { id, started: self.now });
        let claims = Claims { list: run.iter().map(claim).collect(), attempt };
        self.state.counters.leases += 1;
        self.state.counters.lost += u64::from(claims.list[0].receives > 1);
        self.send_claims(lane, worker, run, claims, Purpose::Claim)
    }

    /// Answers a worker's only open pull with the claims that an earlier one with the same attempt id took, if there
    /// are any. Their timeouts start again.
    pub(super) fn repeat_claims(&mut self, worker: WorkerId, request: ClaimRequest) {
        let Some(attempt) = request.attempt.filter(|_| self.may_deliver()) else { return };
        let now = self.queue.claim_time(self.now);
        for id in self.queue.lanes().claimed_by(attempt) {
            let Some(pull) = self.state.workers[worker].pulls.front() else { return };
            let (lane, state) = (&self.queue.lanes()[id], self.state.lane_states[id]);
            let recent = |it: ReceiveAttempt| self.now < it.started + RECEIVE_ATTEMPT_MEMORY;
            let Some(claims) = lane.claims().filter(|it| it.attempt.is_some_and(recent)) else {
                continue;
            };
            let token = claims.last_token();
            let last = claims.list.iter().filter(|claim| claim.token == token && now < claim.until);
            let renewed = last.map(|claim| Claim { until: now + request.visibility, ..*claim });
            let claims = Claims { list: renewed.collect(), attempt: claims.attempt };
            // Renewing only some of a lane's claims would change their order.
            if (1..=pull.max_events_per_key as usize).contains(&claims.list.len())
                && !matches!(state.place, Place::Leased(_))
                && state.pending_batch <= self.context.applied
            {
                let sized = |it: &Claim| Some((it.event, lane.slot(it.event)?.size()));
                let run = claims.list.iter().filter_map(sized).collect();
                self.send_claims(id, worker, run, claims, Purpose::RepeatClaim);
            }
        }
        self.deliver(worker);
    }

    /// Logs the claims of one receive on one lane. The run is sent once they are durable.
    fn send_claims(
        &mut self,
        lane: LaneId,
        id: WorkerId,
        run: RunEvents,
        claims: Claims,
        purpose: Purpose,
    ) -> u32 {
        let (token, list) = (Token(claims.list[0].token), claims.list[..].into());
        self.change_lane(lane, LaneChange::Claim(Box::new(claims)));
        let worker = &mut self.state.workers[id];
        worker.logged_batch = self.context.draft.sequence();
        if let Some(pull) = worker.pulls.front_mut() {
            pull.max_events_per_key -= run.len() as u32;
        }
        let lease = Lease::new(lane, token, id, self.queue.settings().lease_timeout, self.now, run);
        let at = self.start_lease(Lease { purpose, ..lease });
        self.enqueue_run(at, Bytes::new(), 1, false, list);
        at
    }

    /// Deletes a claimed event or changes its claim. Like an ack, the change is judged once, here.
    pub fn change_claim(&mut self, change: &ClaimChange) -> ClaimOutcome {
        let lanes = self.queue.lanes();
        let found = lanes.find(Key::of(&change.key, change.id));
        let Some(lane) = found.filter(|lane| lanes[*lane].contains(change.id)) else {
            return ClaimOutcome::Gone;
        };
        let claims = lanes[lane].claims();
        let attempt = claims.and_then(|claims| claims.attempt);
        let claim = claims.and_then(|claims| claims.get(change.id));
        let Some(&claim) = claim.filter(|claim| claim.token == change.token.0) else {
            return ClaimOutcome::Superseded;
        };
        if let Place::Leased(at) = self.state.lane_states[lane].place {
            let lease = &self.state.leases[at];
            if lease.token == change.token {
                // The consumer has the first response, so it does not need the repeat.
                self.end_lease(at, EndReason::Withdrawn);
            } else if lease.run.iter().any(|(event, _)| *event == claim.event) {
                return ClaimOutcome::Superseded;
            } else {
                // The lease must not be extended to an event that is about to be deleted.
                self.truncate_lease(at, usize::MAX);
            }
        }
        let now = self.queue.claim_time(self.now);
        let replace = |list: &[Claim], attempt| {
            LaneChange::Claim(Box::new(Claims { list: list.into(), attempt }))
        };
        let record = match change.action {
            ClaimAction::Delete | ClaimAction::DeleteMoved => {
                self.state.counters.acked += 1;
                LaneChange::Remove(claim.event)
            }
            _ if claim.until <= now => return ClaimOutcome::NotInFlight,
            ClaimAction::Hide(timeout) => replace(&[Claim { until: now + timeout, ..claim }], None),
            ClaimAction::Release => {
                let receives = claim.receives.saturating_sub(1);
                replace(&[Claim { until: now, receives, ..claim }], None)
            }
        };
        self.change_lane(lane, record);
        if change.action == ClaimAction::DeleteMoved && attempt.is_some() {
            self.change_lane(lane, replace(&[], attempt));
        }
        self.place(lane);
        ClaimOutcome::Changed
    }
}
