//! Workers that other shards serve too. Whoever joins them to the queue's parts divides their room: a balancer
//! says when it could use more, and keeps within what it is allowed.

use std::time::Duration;

use super::{ActiveBalancer, Effect, Worker, WorkerId};
use crate::ledger::{OnOverflow, Time};

/// While keys go on waiting, the number of workers that have been asked doubles this often.
const ASK_MORE: Duration = Duration::from_millis(4);

/// How much of a worker one shard may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    /// Leases that count as having a handler.
    pub handlers: u32,
    /// Events that suit the worker's pace.
    pub prefetch: u32,
    /// Events, whatever its pace.
    pub credit: u32,
    /// No other shard has events in the inbox, or may send any.
    pub alone: bool,
}

/// What a shard would like of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CreditRequest {
    /// Keys wait that the worker could take.
    pub waiting: bool,
    /// A suspect is to be tried, or is being tried, with no other event in the inbox.
    pub alone: bool,
    pub inbox_target: Duration,
}

#[derive(Debug, Default)]
pub(super) struct SharedWorker {
    pub allowance: Allowance,
    pub last_request: CreditRequest,
    /// The worker's whole concurrency.
    pub concurrency: u32,
}

#[derive(Default)]
pub(super) struct CreditRequests {
    /// How many workers are to have been asked by now, and when that doubles.
    quota: usize,
    pub again: Option<Time>,
    /// Some worker has been told of an appetite that still stands, or is yet to be told anything.
    pub outstanding: bool,
    /// Leases sit unstarted, and would be recalled if this shard knew of a free handler.
    pub has_unstarted: bool,
    /// The worker that the next suspect waits for.
    pub isolating: Option<WorkerId>,
}

impl ActiveBalancer<'_> {
    pub fn allow(&mut self, id: WorkerId, allowance: Allowance) {
        let target = self.queue.settings().inbox_target;
        let Some(worker) = self.state.workers.get_mut(id) else { return };
        worker.measure(self.now, target);
        let Some(share) = &mut worker.share else { return };
        share.allowance = allowance;
        (worker.concurrency, worker.max_inbox) = (allowance.handlers, allowance.credit);
    }

    /// After a dispatch. A few keys are no reason to ask a thousand workers, so it begins with as many as wait.
    pub(super) fn request_credit(&mut self) {
        if self.queue.partition().count() == 1 {
            return;
        }
        let open = self.is_open();
        let state = &mut *self.state;
        let credit_requests = &mut state.credit_requests;
        credit_requests.has_unstarted &= !state.leases.is_empty();
        let waiting = state.ready.count()
            + state.suspects.count()
            + usize::from(credit_requests.has_unstarted);
        let waiting = if open { waiting } else { 0 };
        let defers = self.queue.settings().on_overflow == OnOverflow::Defer;
        if waiting == 0 && !credit_requests.outstanding && !defers {
            (credit_requests.quota, credit_requests.again) = (0, None);
            return;
        }
        let doubled = credit_requests.again.take_if(|at| *at <= self.now).is_some();
        credit_requests.quota =
            if waiting == 0 { 0 } else { waiting.max(credit_requests.quota << doubled as u32) };

        let only_ready = state.suspects.count() == 0 && !credit_requests.has_unstarted;
        let top = state.ready.occupied().checked_ilog2().filter(|_| only_ready).unwrap_or(u32::MAX);
        let eligible =
            |it: &Worker| waiting > 0 && it.is_listening() && u32::from(it.min_priority) <= top;
        let asked = |it: &Worker| it.share.as_ref().is_some_and(|share| share.last_request.waiting);
        let (mut fresh, mut outstanding) = (0, 0);
        for worker in state.workers.values().filter(|it| eligible(it)) {
            *(if asked(worker) { &mut outstanding } else { &mut fresh }) += 1;
        }
        let mut more = credit_requests.quota.saturating_sub(outstanding).min(fresh);
        credit_requests.again =
            (more < fresh).then(|| credit_requests.again.unwrap_or(self.now + ASK_MORE));
        credit_requests.outstanding = false;
        for (id, worker) in &mut state.workers {
            let mut waiting = eligible(worker);
            if waiting && !asked(worker) {
                // Each of those that are left is as likely to be chosen.
                waiting = self.context.random.usize(..fresh) < more;
                (fresh, more) = (fresh - 1, more - usize::from(waiting));
            }
            let isolating = open && credit_requests.isolating == Some(id);
            let its_own = worker.deferred.occupied() != 0 || state.stopped_by == Some(id);
            let credit_request = CreditRequest {
                waiting: waiting || isolating || (open && its_own),
                alone: isolating || worker.suspects.contains(&1),
                inbox_target: self.queue.settings().inbox_target,
            };
            let Some(share) = &mut worker.share else { continue };
            credit_requests.outstanding |= credit_request.waiting || credit_request.alone;
            if std::mem::replace(&mut share.last_request, credit_request) != credit_request {
                self.context.effects.push(Effect::CreditRequest(id, credit_request));
            }
        }
    }
}
