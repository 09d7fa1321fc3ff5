//! The end of a lease, whatever the cause, and what that means for its first event.

use std::time::Duration;

use super::fence::Fence;
use super::lease::Lease;
use super::list::Place;
use super::place::Pause;
use super::{Effect, Note, Token, Turn, Worker, WorkerStatus};
use crate::ledger::{
    HANDOVER_VERSION, Handover, HeldLease, HolderChange, LaneChange, LaneId, Mark, Marks,
    OnExhausted, PulledLease, Time, Trouble, Wait,
};

/// Each time that a suspect is lost again, its company shrinks by this factor.
const COMPANY_DIVISOR: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending<'a> {
    Acked,
    Nacked {
        delay: Option<Duration>,
        reason: &'a str,
        no_retry: bool,
        /// Other events were in the call that failed.
        shared: bool,
    },
    Released(Duration),
    /// It was released, and no handler has seen what goes back.
    Unstarted,
    /// It made no progress for `handler_timeout`.
    TimedOut,
    /// It expired or its worker died, for this reason. Nobody knows which event is to blame, if any.
    Lost(&'a str),
    /// Its worker was sent away or cut off, through no fault of its events.
    Evicted,
    /// An operator is changing its lane.
    Revoked,
    /// It could not be sent after all.
    Withdrawn,
}

impl Turn<'_> {
    /// The one way that a lease ends.
    pub(super) fn end_lease(&mut self, at: u32, ending: Ending<'_>) {
        let lease = self.state.leases.remove(at);
        let (lane, id) = (lease.lane, lease.worker);
        // Nothing can have happened to events that were never sent.
        let ending = if lease.sent == 0 { Ending::Withdrawn } else { ending };

        let worker = &mut self.state.workers[id];
        // A pull may go on to other shards, unless it has got a suspect that is to be tried alone.
        let strangers = match worker.streaming {
            true => worker.has_strangers(),
            false => self.queue.part().count() > 1 && lease.company != Some(1),
        };
        let company = if strangers { worker.company.max(2) } else { worker.company };
        let unfinished = &lease.run[lease.acked..];
        worker.measure(self.now, self.queue.settings().inbox_target);
        worker.leases -= 1;
        worker.pressing -= u32::from(lease.pressing);
        worker.inbox -= unfinished.len() as u32;
        worker.inbox_bytes -= unfinished.iter().map(|(_, size)| *size as usize).sum::<usize>();
        worker.inbox_bytes -= lease.head_bytes as usize;
        worker.acquit(lease.company);
        let by_worker = matches!(
            ending,
            Ending::Acked | Ending::Nacked { .. } | Ending::Released(_) | Ending::Unstarted
        );
        if by_worker {
            worker.company = worker.inbox;
        } else if worker.streaming && lease.sent > 0 {
            self.emit(Effect::Lost(id, lease.token));
        }
        self.state.relink(lane, Place::Nowhere, self.now);

        if let Some(&(first, _)) = lease.outstanding().first() {
            self.judge(&lease, first, ending, company);
            if !matches!(ending, Ending::Unstarted | Ending::Withdrawn) {
                self.log_sent(lane, lease.outstanding().iter().map(|(event, _)| *event).collect());
            }
        }
        let taken_away = !by_worker && ending != Ending::Withdrawn;
        if taken_away {
            self.state.last_taken_away = self.state.last_taken_away.max(lease.token);
        }
        let fenced = taken_away && self.fence(&lease);
        if lease.logged && !fenced {
            self.log_holders(HolderChange::Returned(lease.token.0));
        }
        if lease.taken && (ending != Ending::Acked || lease.cut_short) {
            self.record(lane, LaneChange::Take(Marks::default()));
        }

        let draining = self.state.workers[id].status == WorkerStatus::Draining;
        let handed_back = ending == Ending::Unstarted
            || (ending == Ending::Released(Duration::ZERO)
                && (lease.recalled.is_some() || draining));
        let spot = &mut self.state.spots[lane];
        spot.eager =
            handed_back || matches!(ending, Ending::Lost(_) | Ending::Evicted | Ending::Withdrawn);
        spot.warm &= by_worker;
        // A pause asks every lease back, and is no reason to move any key.
        let moves = (handed_back && !self.queue.is_paused()) || ending == Ending::TimedOut;
        if spot.owner == Some(id) && moves {
            let why =
                if handed_back { "it was handed back unstarted" } else { "its handler timed out" };
            self.note(Note::MOVED, Some(lane), Some(id), why);
            self.assign(lane, None);
        }
        self.place(lane);
        self.dismiss_if_done(id);
    }

    /// Fences the lane of a lease that was taken from its worker, unless the worker knows that already.
    fn fence(&mut self, lease: &Lease) -> bool {
        let worker = &self.state.workers[lease.worker];
        let until = self.known_lost_by(lease, worker);
        let needed = self.now < until || worker.releases_lost_leases();
        if needed {
            let (last, logged) = (lease.run[lease.sent - 1].0.id, lease.logged);
            let fence = Fence { holder: lease.worker, until, last, finished: false, logged };
            self.raise_fence(lease.lane, lease.token, fence);
            if logged {
                // No event has attempt 0, so a new leader keeps the fence and does not revive the lease.
                let key = self.queue.lanes()[lease.lane].key().as_str().to_owned();
                let held = HeldLease { key, token: lease.token.0, ids: vec![last], attempt: 0 };
                self.log_holders(HolderChange::Pulled(PulledLease { lease: held, ttl: lease.ttl }));
            }
        }
        needed
    }

    /// When the worker knows by its own clock that a lease is over, now that no renewal will be confirmed.
    fn known_lost_by(&self, lease: &Lease, worker: &Worker) -> Time {
        match self.queue.settings().handover {
            Handover::AfterLease => lease.expires,
            Handover::AfterGrace if !worker.streaming => lease.expires,
            Handover::AfterGrace | Handover::OnDisconnect => {
                lease.expires.min(self.now + worker.grace)
            }
        }
    }

    /// Logs that a handler may see, or may have seen, a lane's events before this position, if the log can hold that.
    pub(super) fn log_sent(&mut self, lane: LaneId, position: Marks) -> bool {
        let possible = self.context.version >= HANDOVER_VERSION;
        if possible {
            self.record(lane, LaneChange::Sent(position));
        }
        possible
    }

    /// Records what the ending means for the events that were sent and not acked.
    fn judge(&mut self, lease: &Lease, first: Mark, ending: Ending<'_>, company: u32) {
        let known =
            self.queue.lanes()[lease.lane].trouble().filter(|trouble| trouble.event == first);
        let mut trouble = known.cloned().unwrap_or_else(|| Trouble::new(first));
        let timed_out = "the handler made no progress within handler_timeout";
        match ending {
            Ending::Lost(reason) if lease.taken => self.drop_run(lease, reason),
            Ending::TimedOut if lease.taken => self.drop_run(lease, timed_out),
            Ending::Evicted if lease.taken => {
                self.drop_run(lease, "its worker was evicted or cut off")
            }
            Ending::Lost(reason) => self.lose(lease, trouble, reason, company),
            Ending::Nacked { delay, reason, shared: true, .. } => {
                self.fail_together(lease, trouble, reason, delay)
            }
            Ending::Nacked { delay, reason, no_retry, .. } => {
                self.fail(lease, trouble, reason, delay, no_retry)
            }
            Ending::TimedOut
                if company > 1
                    && self.state.workers[lease.worker].batch.is_shared_after(trouble.failures) =>
            {
                self.fail_together(lease, trouble, timed_out, None)
            }
            Ending::TimedOut => self.fail(lease, trouble, timed_out, None, false),
            Ending::Released(delay) if !delay.is_zero() => {
                trouble.wait = Wait::Delay { until: self.now + delay };
                self.record(lease.lane, LaneChange::Trouble(Box::new(trouble)));
            }
            Ending::Acked
            | Ending::Released(_)
            | Ending::Unstarted
            | Ending::Evicted
            | Ending::Revoked
            | Ending::Withdrawn => {}
        }
    }

    /// The event itself failed.
    fn fail(
        &mut self,
        lease: &Lease,
        mut trouble: Trouble,
        reason: &str,
        delay: Option<Duration>,
        no_retry: bool,
    ) {
        self.state.counters.nacked += 1;
        trouble.strikes = trouble.strikes.saturating_add(1);
        // Its worker lived to tell.
        trouble.company = None;
        let exhausted = no_retry || trouble.strikes >= self.queue.settings().max_attempts;
        trouble.wait = match exhausted {
            true => Wait::Hold { since: self.now, retry: !no_retry },
            false => Wait::Backoff {
                until: self.now + delay.unwrap_or_else(|| self.backoff(trouble.strikes)),
            },
        };
        self.record_failure(lease, trouble, reason);
    }

    /// The event was in a call that failed, with others. It is exhausted only by the failures that it has alone.
    fn fail_together(
        &mut self,
        lease: &Lease,
        mut trouble: Trouble,
        reason: &str,
        delay: Option<Duration>,
    ) {
        self.state.counters.nacked += 1;
        let delay = delay.unwrap_or_else(|| self.backoff(trouble.failures.saturating_add(1)));
        (trouble.company, trouble.wait) = (None, Wait::Backoff { until: self.now + delay });
        self.record_failure(lease, trouble, reason);
    }

    /// The event was in an inbox of `company` events that was lost.
    fn lose(&mut self, lease: &Lease, mut trouble: Trouble, reason: &str, company: u32) {
        self.state.counters.lost += 1;
        let alone = company <= 1;
        // One loss says nothing, and must not slow a large inbox down.
        if alone || trouble.losses > 0 || trouble.company.is_some() {
            let smaller = (company / COMPANY_DIVISOR).max(1);
            trouble.company = Some(smaller.min(trouble.company.unwrap_or(u32::MAX)))
                .filter(|_| trouble.failures > 0);
        }
        let count = if alone { &mut trouble.strikes } else { &mut trouble.losses };
        *count = count.saturating_add(1);
        let attempts = trouble.strikes.saturating_add(trouble.losses);
        trouble.wait = if !alone {
            Wait::None
        } else if attempts >= self.queue.settings().max_attempts {
            // Trying a killer again on a timer would go on killing workers for ever.
            Wait::Hold { since: self.now, retry: false }
        } else if trouble.strikes > 1 {
            // A connection that keeps breaking must not use up the attempts in a moment.
            Wait::Backoff { until: self.now + self.backoff(attempts) }
        } else {
            Wait::None
        };
        self.record_failure(lease, trouble, reason);
    }

    fn record_failure(&mut self, lease: &Lease, mut trouble: Trouble, reason: &str) {
        let exhausted = matches!(trouble.wait, Wait::Hold { .. });
        let skip = exhausted && self.queue.settings().on_exhausted == OnExhausted::Skip;
        let kind = if skip {
            Note::DEAD
        } else if exhausted {
            Note::HELD
        } else {
            Note::FAILED
        };
        self.note(kind, Some(lease.lane), Some(lease.worker), reason);
        if skip {
            return self.bury(lease.lane, vec![trouble.event], reason, true);
        }
        trouble.failures = trouble.failures.saturating_add(1);
        reason.clone_into(&mut trouble.reason);
        self.record(lease.lane, LaneChange::Trouble(Box::new(trouble)));
    }

    /// With `on_loss = drop`, what a worker may have started is never sent again.
    fn drop_run(&mut self, lease: &Lease, reason: &str) {
        self.state.counters.lost += 1;
        let reason = format!("{reason}, and on_loss is drop");
        self.note(Note::DEAD, Some(lease.lane), Some(lease.worker), &reason);
        self.bury(
            lease.lane,
            lease.outstanding().iter().map(|(event, _)| *event).collect(),
            &reason,
            true,
        );
    }

    pub(super) fn bury(&mut self, lane: LaneId, events: Vec<Mark>, reason: &str, failed: bool) {
        self.state.counters.dead_lettered += events.len() as u64;
        self.record(lane, LaneChange::Bury { events, reason, failed });
    }

    /// Doubles from `retry_min` to `retry_max`, with jitter so that keys that failed together do not return together.
    fn backoff(&mut self, strikes: u32) -> Duration {
        let (least, most) = (self.queue.settings().retry_min, self.queue.settings().retry_max);
        let step = least.saturating_mul(2u32.saturating_pow(strikes - 1)).min(most);
        step.mul_f64(0.75 + self.context.random.f64() / 2.0).min(most).max(least)
    }

    /// A run that was granted cannot be sent: its pull or stream has gone. What was sent before it may
    /// still be running, so that part of the lease stays.
    pub fn withdraw(&mut self, token: Token) {
        if let Some(at) = self.state.leases.find(token) {
            self.cut_off(at, 0);
        }
    }

    /// Only the first `sound` events of a run could be read. Those are sent; once the damaged one is
    /// first, its key is held, and no attempt is used.
    pub fn damaged(&mut self, token: Token, sound: usize, damage: &str) {
        let Some(at) = self.state.leases.find(token) else { return };
        let lease = &self.state.leases[at];
        if lease.sent + sound == 0 {
            let (lane, until) = (lease.lane, self.now.after(self.queue.settings().hold_retry));
            let pause = Pause { until, damage: Some((lease.run[0].0, damage.to_owned())) };
            self.state.pauses.insert(lane, pause);
            self.note(Note::HELD, Some(lane), None, damage);
        }
        self.cut_off(at, sound);
    }

    /// Takes back the events of a lease that are not yet sent, but for the first `kept`.
    pub(super) fn cut_off(&mut self, at: u32, kept: usize) {
        let lease = &mut self.state.leases[at];
        let kept = lease.sent.saturating_add(kept);
        if kept == 0 {
            return self.end_lease(at, Ending::Withdrawn);
        }
        let worker = &mut self.state.workers[lease.worker];
        for (_, size) in lease.run.drain(kept.min(lease.run.len())..) {
            worker.inbox -= 1;
            worker.inbox_bytes -= size as usize;
        }
        lease.cut_short = true;
    }
}
