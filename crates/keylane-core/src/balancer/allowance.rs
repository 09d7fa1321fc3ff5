//! Shares a worker among the partitions of a queue.
//!
//! The node that serves the worker's stream divides its handlers and credit. Each balancer stays within its
//! [`Allowance`], and sends a [`CreditRequest`] when it could use more.

use std::time::Duration;

use super::lease::Class;
use super::{ActiveBalancer, Effect, Worker, WorkerId};
use crate::ledger::{OnOverflow, Time};

/// While keys keep waiting, the number of workers that are asked for credit doubles this often.
const ASK_MORE: Duration = Duration::from_millis(4);

/// How much of a worker one shard may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    /// The handlers that this shard may keep busy.
    pub handlers: u32,
    /// How many events the shard should keep in the inbox, given the worker's speed.
    pub prefetch: u32,
    /// The most events that the shard may have in the inbox.
    pub credit: u32,
    /// No other shard has events in the inbox, or may send any.
    pub alone: bool,
    /// Some shard's request has `crowds`.
    pub crowded: bool,
}

/// What a shard needs from a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CreditRequest {
    /// Keys that the worker could take are waiting.
    pub waiting: bool,
    /// The shard needs the whole inbox, to try a suspect with no other event.
    pub alone: bool,
    pub inbox_target: Duration,
    /// The weight of the tenants that wait. It is 0 in a request from an older node, which counts as 1.
    pub weight: u32,
    /// One of the shard's tenants has more keys in the inbox than the worker has handlers.
    pub crowds: bool,
}

/// The state of a worker that other partitions use too.
#[derive(Debug, Default)]
pub(super) struct SharedWorker {
    pub allowance: Allowance,
    pub last_request: CreditRequest,
    /// The worker's concurrency over all partitions.
    pub concurrency: u32,
}

#[derive(Default)]
pub(super) struct CreditRequests {
    /// How many workers should have been asked for credit by now, and when that number doubles.
    quota: usize,
    pub again: Option<Time>,
    /// Whether some worker has a request that is still open, or has not been sent its first one.
    pub outstanding: bool,
    /// Whether some leases wait for a handler, and would be recalled if this shard had a free one.
    pub has_unstarted: bool,
    /// The worker that the next suspect waits for.
    pub isolating: Option<WorkerId>,
    weight: u32,
}

impl ActiveBalancer<'_> {
    pub fn allow(&mut self, id: WorkerId, allowance: Allowance) {
        let target = self.queue.settings().inbox_target;
        let Some(worker) = self.state.workers.get_mut(id) else { return };
        worker.measure(self.now, target);
        // The worker's heartbeats may have been confirmed without this shard, before it had joined.
        worker.heard_from(self.now);
        let Some(share) = &mut worker.share else { return };
        share.allowance = allowance;
        (worker.concurrency, worker.max_inbox) = (allowance.handlers, allowance.credit);
    }

    /// Updates each worker's credit request after a dispatch. It starts by asking one worker for each waiting key,
    /// so that a few keys do not cause requests to a thousand workers.
    pub(super) fn request_credit(&mut self, ticked: bool) {
        if self.queue.partition().count() == 1 {
            return;
        }
        let open = self.granting_enabled();
        let state = &mut *self.state;
        if ticked || state.leases.is_empty() {
            state.credit_requests.weight = state.ready_weight();
        }
        let ready = state.ready_count();
        let credit_requests = &mut state.credit_requests;
        credit_requests.has_unstarted &= !state.leases.is_empty();
        let waiting = ready + state.suspects.count() + usize::from(credit_requests.has_unstarted);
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
        let mut changed = Vec::new();
        for (id, worker) in state.workers.iter() {
            let mut waiting = eligible(worker);
            if waiting && !asked(worker) {
                // Choose uniformly among the workers that have not been asked.
                waiting = self.context.random.usize(..fresh) < more;
                (fresh, more) = (fresh - 1, more - usize::from(waiting));
            }
            let isolating = open && credit_requests.isolating == Some(id);
            let its_own = worker.deferred.occupied() != 0 || state.stopped_by == Some(id);
            let credit_request = CreditRequest {
                waiting: waiting || isolating || (open && its_own),
                alone: isolating || worker.suspects.contains(&1),
                inbox_target: self.queue.settings().inbox_target,
                weight: if waiting { credit_requests.weight } else { 0 },
                crowds: worker.classes[Class::Bulk as usize] > 0,
            };
            let Some(share) = &worker.share else { continue };
            credit_requests.outstanding |=
                credit_request.waiting || credit_request.alone || credit_request.crowds;
            changed.extend((share.last_request != credit_request).then_some((id, credit_request)));
        }
        for (id, credit_request) in changed {
            state.workers[id].share.iter_mut().for_each(|it| it.last_request = credit_request);
            self.context.effects.push(Effect::CreditRequest(id, credit_request));
        }
    }
}
