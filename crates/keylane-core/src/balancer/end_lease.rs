//! Ends a lease, whatever the cause, and decides what that means for its first unfinished event.

use std::time::Duration;

use super::fence::Fence;
use super::lane_state::{Place, UnloggedWait};
use super::lease::{Lease, Purpose};
use super::{ActiveBalancer, Effect, Note, Token, Worker, WorkerStatus};
use crate::ledger::{
    EventRef, HANDOVER_VERSION, Handover, HolderChange, LaneChange, LaneId, LanePosition,
    OnExhausted, RetryState, Time, Wait,
};

/// Each time a suspect is lost again, its isolation limit shrinks by this factor.
const ISOLATION_DIVISOR: u32 = 8;
/// How long a key waits after the server has had no room for what it emitted. Its handler then runs again.
const NO_ROOM_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EndReason<'a> {
    Acked,
    Nacked(Failure<'a>),
    Released(Duration),
    /// The worker released it, and no handler has seen the released events.
    Unstarted,
    /// It made no progress for `handler_timeout`.
    TimedOut,
    /// It expired or its worker died, with this explanation. It is unknown whether one of its events was the cause.
    Lost(&'a str),
    /// The server evicted or disconnected its worker. Its events are not the cause.
    Evicted,
    /// An operator is changing its lane.
    Revoked,
    /// The server has no room for what its ack emits, with this explanation.
    NoRoom(&'a str),
    /// It was granted, but could not be sent.
    Withdrawn,
    /// It has been sent, and its claims take its place.
    Claimed,
}

/// A failed handler call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Failure<'a> {
    pub reason: &'a str,
    pub delay: Option<Duration>,
    pub no_retry: bool,
    /// The call had other events too.
    pub shared: bool,
}

impl ActiveBalancer<'_> {
    /// Ends a lease. Every lease ends through this function.
    pub(super) fn end_lease(&mut self, at: u32, ending: EndReason<'_>) {
        let lease = self.state.leases.remove(at);
        let (lane, id) = (lease.lane, lease.worker);
        // Nothing can have happened to events that were never sent.
        let ending = if lease.sent == 0 { EndReason::Withdrawn } else { ending };

        let worker = &mut self.state.workers[id];
        // A pull may also have got leases from other shards, unless it got a suspect that is tried alone.
        let shares_inbox = match worker.streaming {
            true => worker.shares_inbox(),
            false => self.queue.partition().count() > 1 && lease.isolation_limit != Some(1),
        };
        let inbox_size =
            if shares_inbox { worker.reported_inbox.max(2) } else { worker.reported_inbox };

        worker.measure(self.now, self.queue.settings().inbox_target);
        worker.leases -= 1;
        worker.classes[lease.class as usize] -= 1;
        worker.critical -= u32::from(lease.critical);
        worker.remove_from_inbox(&lease.run[lease.acked..]);
        worker.inbox_bytes -= lease.head_bytes as usize;
        worker.lift_isolation(lease.isolation_limit);
        let by_worker = matches!(
            ending,
            EndReason::Acked
                | EndReason::Nacked(_)
                | EndReason::Released(_)
                | EndReason::Unstarted
                | EndReason::Claimed
        );
        if by_worker {
            worker.reported_inbox = worker.inbox;
        } else if worker.streaming && lease.sent > 0 {
            self.effect(Effect::Lost(id, lease.token));
        }
        self.state.relink(self.queue.lanes(), lane, Place::Nowhere, self.now);
        // Its first event may be superseded, and can be removed now.
        self.state.dropping.1.remove(&lane);
        if lease.sent == 0 {
            self.end_reservation(lane, lease.reservation, 0);
        }

        if let Some(&(first, _)) = lease.outstanding().first() {
            self.record_outcome(&lease, first, ending, inbox_size);
            if !matches!(ending, EndReason::Unstarted | EndReason::Withdrawn | EndReason::Claimed) {
                self.log_sent(lane, lease.outstanding_events().collect());
            }
        }
        if ending == EndReason::Withdrawn && lease.purpose == Purpose::Claim {
            self.change_lane(lane, LaneChange::WithdrawClaims(lease.token.0));
        }
        let taken_away = !by_worker && ending != EndReason::Withdrawn;
        if taken_away {
            self.state.last_taken_away = self.state.last_taken_away.max(lease.token);
            self.log_taken_away(&lease);
        }
        let fenced = taken_away && self.fence(&lease);
        if lease.logged && !fenced {
            self.log_holders(HolderChange::Returned(lease.token.0));
        }
        // A purge takes several records, so its events stay taken in case a crash cuts it short.
        let is_purged = ending == EndReason::Revoked && self.state.jobs.is_purging();
        if lease.taken && !is_purged && (ending != EndReason::Acked || lease.truncated) {
            self.change_lane(lane, LaneChange::Take(LanePosition::default()));
        }

        let draining = self.state.workers[id].status == WorkerStatus::Draining;
        let handed_back = ending == EndReason::Unstarted
            || (ending == EndReason::Released(Duration::ZERO)
                && (lease.recalled.is_some() || draining));
        // A pause or a throttle recalls leases, but it should not move any key.
        let moves = (handed_back && !self.state.is_halted(self.queue, lane, self.now))
            || ending == EndReason::TimedOut;
        let lane_state = &mut self.state.lane_states[lane];
        lane_state.to_front = handed_back
            || matches!(ending, EndReason::Lost(_) | EndReason::Evicted | EndReason::Withdrawn);
        lane_state.returning &= by_worker;
        if lane_state.owner == Some(id) && moves {
            let reason =
                if handed_back { "it was handed back unstarted" } else { "its handler timed out" };
            self.note(Note::MOVED, Some(lane), Some(id), reason);
            self.assign(lane, None);
        }
        self.place(lane);
        self.remove_if_unused(id);
    }

    /// Fences the lane of a lease that was taken from its worker, unless the worker knows that already.
    fn fence(&mut self, lease: &Lease) -> bool {
        let worker = &self.state.workers[lease.worker];
        let until = self.known_lost_by(lease, worker).max(worker.may_run_until);
        let needed = self.now < until || worker.releases_lost_leases();
        if needed {
            let (last, logged) = (lease.run[lease.sent - 1].0.id, lease.logged);
            let fence = Fence { holder: lease.worker, until, last, finished: false, logged };
            self.add_fence(lease.lane, lease.token, fence);
            if logged {
                // No event has attempt 0, so a new leader keeps the fence and does not revive the lease.
                self.log_pulled(lease, vec![last], 0);
            }
        }
        needed
    }

    /// When the worker will know by its own clock that the lease is over, given that no more renewals are
    /// confirmed.
    fn known_lost_by(&self, lease: &Lease, worker: &Worker) -> Time {
        match self.queue.settings().handover {
            Handover::AfterLease => lease.expires,
            Handover::AfterGrace if !worker.streaming => lease.expires,
            Handover::AfterGrace | Handover::OnDisconnect => {
                lease.expires.min(self.now + worker.grace)
            }
        }
    }

    /// Logs that a handler may have seen a lane's events before `position`. Returns false if the ledger's version
    /// has no such record.
    pub(super) fn log_sent(&mut self, lane: LaneId, position: LanePosition) -> bool {
        let possible = self.context.version >= HANDOVER_VERSION;
        if possible {
            self.change_lane(lane, LaneChange::Sent(position));
        }
        possible
    }

    /// Proposes the record, if any, for the events that were sent and not acked. `inbox_size` is how many events
    /// the worker held.
    fn record_outcome(
        &mut self,
        lease: &Lease,
        first: EventRef,
        ending: EndReason<'_>,
        inbox_size: u32,
    ) {
        let known = self.queue.lanes()[lease.lane]
            .retry_state()
            .filter(|retry_state| retry_state.event == first);
        let mut retry_state = known.cloned().unwrap_or_else(|| RetryState::new(first));
        let timed_out = "the handler made no progress within handler_timeout";
        match ending {
            EndReason::Lost(reason) | EndReason::NoRoom(reason) if lease.taken => {
                self.drop_run(lease, reason)
            }
            EndReason::TimedOut if lease.taken => self.drop_run(lease, timed_out),
            EndReason::Evicted if lease.taken => {
                self.drop_run(lease, "its worker was evicted or cut off")
            }
            EndReason::Lost(reason) => self.lose(lease, retry_state, reason, inbox_size),
            EndReason::Nacked(failure) => self.fail(lease, retry_state, failure),
            EndReason::TimedOut => {
                let batch = self.state.workers[lease.worker].batch;
                let shared = inbox_size > 1 && batch.is_shared_after(retry_state.failures);
                let failure = Failure { reason: timed_out, delay: None, no_retry: false, shared };
                self.fail(lease, retry_state, failure)
            }
            EndReason::Released(delay) if !delay.is_zero() => {
                retry_state.wait = Wait::Delay { until: self.now + delay };
                self.change_lane(lease.lane, LaneChange::Retry(Box::new(retry_state)));
            }
            EndReason::NoRoom(reason) => {
                let detail = format!("its ack was refused, because it emits events and {reason}");
                self.note(Note::FAILED, Some(lease.lane), Some(lease.worker), &detail);
                retry_state.wait = Wait::Delay { until: self.now + NO_ROOM_DELAY };
                self.change_lane(lease.lane, LaneChange::Retry(Box::new(retry_state)));
            }
            EndReason::Acked
            | EndReason::Released(_)
            | EndReason::Unstarted
            | EndReason::Evicted
            | EndReason::Revoked
            | EndReason::Withdrawn
            | EndReason::Claimed => {}
        }
    }

    /// Handles the failure of a handler call. A call with several events uses no attempt: an event is exhausted
    /// only by failing alone.
    fn fail(&mut self, lease: &Lease, mut retry_state: RetryState, failure: Failure<'_>) {
        let Failure { reason, delay, no_retry, shared } = failure;
        self.state.counters.nacked += 1;
        // The worker survived to report the failure, so the event is no longer a suspect.
        retry_state.isolation_limit = None;
        let count = if shared { retry_state.failures } else { retry_state.own_failures };
        let count = count.saturating_add(1);
        if !shared {
            retry_state.own_failures = count;
        }
        let exhausted = !shared && (no_retry || count >= self.queue.settings().max_attempts);
        retry_state.wait = match exhausted {
            true => {
                // The retry comes `hold_retry` after `since`, and must not come before the nack's own delay is over.
                let hold_retry = self.queue.settings().hold_retry.unwrap_or(Duration::MAX);
                let since = self.now + delay.unwrap_or_default().saturating_sub(hold_retry);
                Wait::Hold { since, retry: !no_retry }
            }
            false => {
                Wait::Backoff { until: self.now + delay.unwrap_or_else(|| self.backoff(count)) }
            }
        };
        self.record_failure(lease, retry_state, reason);
    }

    /// Handles an event whose lease was lost while its worker's inbox held `inbox_size` events.
    fn lose(&mut self, lease: &Lease, mut retry_state: RetryState, reason: &str, inbox_size: u32) {
        self.state.counters.lost += 1;
        let alone = inbox_size <= 1;
        // A single loss is no evidence against the event, and must not slow down a large inbox.
        if alone || retry_state.shared_losses > 0 || retry_state.isolation_limit.is_some() {
            let smaller = (inbox_size / ISOLATION_DIVISOR).max(1);
            retry_state.isolation_limit =
                Some(smaller.min(retry_state.isolation_limit.unwrap_or(u32::MAX)))
                    .filter(|_| retry_state.failures > 0);
        }
        let count =
            if alone { &mut retry_state.own_failures } else { &mut retry_state.shared_losses };
        *count = count.saturating_add(1);
        let attempts = retry_state.own_failures.saturating_add(retry_state.shared_losses);
        retry_state.wait = if !alone {
            Wait::None
        } else if attempts >= self.queue.settings().max_attempts {
            // Do not retry on a timer, or the event would keep crashing workers.
            Wait::Hold { since: self.now, retry: false }
        } else if retry_state.own_failures > 1 {
            // A connection that keeps breaking must not use up the attempts in a moment.
            Wait::Backoff { until: self.now + self.backoff(attempts) }
        } else {
            Wait::None
        };
        self.record_failure(lease, retry_state, reason);
    }

    fn record_failure(&mut self, lease: &Lease, mut retry_state: RetryState, reason: &str) {
        let exhausted = matches!(retry_state.wait, Wait::Hold { .. });
        let skip = exhausted && self.queue.settings().on_exhausted == OnExhausted::Skip;
        let kind = match (skip, exhausted) {
            (true, _) => Note::DEAD,
            (false, true) => Note::HELD,
            (false, false) => Note::FAILED,
        };
        self.note(kind, Some(lease.lane), Some(lease.worker), reason);
        if skip {
            return self.dead_letter(lease.lane, vec![retry_state.event], reason, true);
        }
        retry_state.failures = retry_state.failures.saturating_add(1);
        reason.clone_into(&mut retry_state.reason);
        self.change_lane(lease.lane, LaneChange::Retry(Box::new(retry_state)));
    }

    /// With `on_loss = drop`: moves the events that a worker may have started to the dead letters.
    fn drop_run(&mut self, lease: &Lease, reason: &str) {
        self.state.counters.lost += 1;
        let reason = format!("{reason}, and on_loss is drop");
        self.note(Note::DEAD, Some(lease.lane), Some(lease.worker), &reason);
        self.dead_letter(lease.lane, lease.outstanding_events().collect(), &reason, true);
    }

    pub(super) fn dead_letter(
        &mut self,
        lane: LaneId,
        events: Vec<EventRef>,
        reason: &str,
        failed: bool,
    ) {
        self.state.counters.dead_lettered += events.len() as u64;
        self.change_lane(lane, LaneChange::DeadLetter { events, reason, failed });
    }

    /// The retry delay. It doubles from `retry_min` to `retry_max`, with jitter so that keys that failed together
    /// are not retried together.
    fn backoff(&mut self, failures: u32) -> Duration {
        let (least, limit) = (self.queue.settings().retry_min, self.queue.settings().retry_max);
        let step = least.saturating_mul(2u32.saturating_pow(failures - 1)).min(limit);
        step.mul_f64(0.75 + self.context.random.f64() / 2.0).min(limit).max(least)
    }

    /// Takes back a run that cannot be sent because its pull or stream has gone. Events sent earlier under the same
    /// lease may still be running, so that part of the lease stays.
    pub fn withdraw(&mut self, token: Token) {
        if let Some(at) = self.state.leases.find(token) {
            self.truncate_lease(at, 0);
        }
    }

    /// Handles a run of which only the first `readable` events could be read. Those are sent. Once the damaged
    /// event is first in its lane, the key is held, and no attempt is used.
    pub fn damaged(&mut self, token: Token, readable: usize, damage: &str) {
        let Some(at) = self.state.leases.find(token) else { return };
        let lease = &self.state.leases[at];
        if lease.sent + readable == 0 {
            let (lane, until) = (lease.lane, self.now.after(self.queue.settings().hold_retry));
            let wait = UnloggedWait { until, damage: Some((lease.run[0].0, damage.to_owned())) };
            self.state.unlogged_waits.insert(lane, wait);
            self.note(Note::HELD, Some(lane), None, damage);
        }
        self.truncate_lease(at, readable);
    }

    /// Takes back the unsent events of a lease, except for the first `kept` of them.
    pub(super) fn truncate_lease(&mut self, at: u32, kept: usize) {
        let lease = &mut self.state.leases[at];
        let kept = lease.sent.saturating_add(kept);
        if kept == 0 {
            return self.end_lease(at, EndReason::Withdrawn);
        }
        self.state.workers[lease.worker]
            .remove_from_inbox(lease.run.get(kept..).unwrap_or_default());
        lease.run.truncate(kept);
        lease.truncated = true;
    }
}
