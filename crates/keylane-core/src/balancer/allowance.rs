//! Workers that other shards serve too. Whoever joins them to the queue's parts divides their room: a balancer
//! says when it could use more, and keeps within what it is allowed.

use std::time::Duration;

use super::{Effect, Turn, Worker, WorkerId};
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
pub struct Appetite {
    /// Keys wait that the worker could take.
    pub waiting: bool,
    /// A suspect is to be tried, or is being tried, with no other event in the inbox.
    pub alone: bool,
    pub inbox_target: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Share {
    pub allowance: Allowance,
    pub told: Appetite,
    /// The worker's whole concurrency.
    pub concurrency: u32,
}

#[derive(Default)]
pub(super) struct Asking {
    /// How many workers are to have been asked by now, and when that doubles.
    quota: usize,
    pub again: Option<Time>,
    /// Some worker has been told of an appetite that still stands, or is yet to be told anything.
    pub standing: bool,
    /// Leases sit unstarted, and would be recalled if this shard knew of a free handler.
    pub crowded: bool,
    /// The worker that the next suspect waits for.
    pub clearing: Option<WorkerId>,
}

impl Turn<'_> {
    pub fn allow(&mut self, id: WorkerId, allowance: Allowance) {
        let target = self.queue.settings().inbox_target;
        let Some(worker) = self.state.workers.get_mut(id) else { return };
        worker.measure(self.now, target);
        let Some(share) = &mut worker.share else { return };
        share.allowance = allowance;
        (worker.concurrency, worker.max_inbox) = (allowance.handlers, allowance.credit);
    }

    /// After a dispatch. A few keys are no reason to ask a thousand workers, so it begins with as many as wait.
    pub(super) fn ask_for_room(&mut self) {
        if self.queue.part().count() == 1 {
            return;
        }
        let open = self.is_open();
        let state = &mut *self.state;
        let asking = &mut state.asking;
        asking.crowded &= !state.leases.is_empty();
        let waiting = state.ready.count() + state.suspects.count() + usize::from(asking.crowded);
        let waiting = if open { waiting } else { 0 };
        let patient = self.queue.settings().on_overflow == OnOverflow::Defer;
        if waiting == 0 && !asking.standing && !patient {
            (asking.quota, asking.again) = (0, None);
            return;
        }
        let doubled = asking.again.take_if(|at| *at <= self.now).is_some();
        asking.quota = if waiting == 0 { 0 } else { waiting.max(asking.quota << doubled as u32) };

        let only_ready = state.suspects.count() == 0 && !asking.crowded;
        let top = state.ready.occupied().checked_ilog2().filter(|_| only_ready).unwrap_or(u32::MAX);
        let able =
            |it: &Worker| waiting > 0 && it.is_listening() && u32::from(it.min_priority) <= top;
        let asked = |it: &Worker| it.share.as_ref().is_some_and(|share| share.told.waiting);
        let (mut fresh, mut standing) = (0, 0);
        for worker in state.workers.values().filter(|it| able(it)) {
            *(if asked(worker) { &mut standing } else { &mut fresh }) += 1;
        }
        let mut more = asking.quota.saturating_sub(standing).min(fresh);
        asking.again = (more < fresh).then(|| asking.again.unwrap_or(self.now + ASK_MORE));
        asking.standing = false;
        for (id, worker) in &mut state.workers {
            let mut waiting = able(worker);
            if waiting && !asked(worker) {
                // Each of those that are left is as likely to be chosen.
                waiting = self.context.random.usize(..fresh) < more;
                (fresh, more) = (fresh - 1, more - usize::from(waiting));
            }
            let clearing = open && asking.clearing == Some(id);
            let its_own = worker.deferred.occupied() != 0 || state.stopped_by == Some(id);
            let appetite = Appetite {
                waiting: waiting || clearing || (open && its_own),
                alone: clearing || worker.suspects.contains(&1),
                inbox_target: self.queue.settings().inbox_target,
            };
            let Some(share) = &mut worker.share else { continue };
            asking.standing |= appetite.waiting || appetite.alone;
            if std::mem::replace(&mut share.told, appetite) != appetite {
                self.context.effects.push(Effect::Appetite(id, appetite));
            }
        }
    }
}
