//! Chooses which ready lane is leased next, and to which worker.

use std::time::Duration;

use smallvec::SmallVec;

use super::lane_state::Place;
use super::limits::is_paced;
use super::rescan::SLICE;
use super::{ActiveBalancer, Worker, WorkerId, WorkerStatus};
use crate::ledger::{LaneId, OnOverflow, Queue, WARM_BATCH};

/// A dispatch stops after it finds this many expired events, and continues once their records are applied.
/// Otherwise a whole backlog could end up in one batch.
const EXPIRED_AT_ONCE: u64 = 16_384;

/// How long other keys are kept out of an inbox to make room for a suspect, and again while the suspect runs.
///
/// The time doubles each time the suspect is lost together with other events. So an event that is merely slow
/// delays the others only briefly, while one that slowly kills its worker is eventually alone when it does.
pub(super) fn isolation_time(queue: &Queue, lane: LaneId) -> Duration {
    let shared_losses =
        queue.lanes()[lane].retry_state().map_or(0, |retry_state| retry_state.shared_losses);
    Duration::from_millis(100) * (1 << shared_losses.min(20))
}

/// Keeps lower priorities from starving while higher ones are ready.
#[derive(Default)]
pub(super) struct PriorityShares {
    /// The share that the lower priorities have earned and not used, in hundredths of an event.
    owed: i64,
    /// The lower priority that was served last. They take turns.
    last: u8,
}

impl PriorityShares {
    /// Picks the priority to serve next. `priorities` has a bit set for each one with ready lanes.
    fn pick(&self, priorities: u16, share: u32) -> Option<u8> {
        let top = priorities.checked_ilog2()?;
        let lower = priorities & !(1 << top);
        if self.owed < i64::from(100 - share) {
            return Some(top as u8);
        }
        let below_last = lower & ((1 << self.last) - 1);
        Some(below_last.checked_ilog2().or(lower.checked_ilog2()).unwrap_or(top) as u8)
    }

    fn served(&mut self, priorities: u16, priority: u8, events: u32, share: u32) {
        if priorities >> priority > 1 {
            self.owed -= i64::from(events) * i64::from(100 - share);
            self.last = priority;
        } else if priorities.count_ones() > 1 {
            self.owed += i64::from(events) * i64::from(share);
        } else {
            self.owed = 0;
        }
    }
}

/// What to do with the first ready lane.
enum Choice {
    Worker(WorkerId),
    /// Its worker is full, and `on_overflow` is `defer`.
    Defer,
    /// This worker is full, and `on_overflow` is `stop`.
    Stop(WorkerId),
    /// It waits for more room in the emptiest inbox, which is this worker's.
    MoreRoom(WorkerId),
    /// It is paced, and waits for a handler.
    FreeHandler,
}

impl ActiveBalancer<'_> {
    pub(super) fn dispatch(&mut self) {
        let mut extendable = std::mem::take(&mut self.state.extendable);
        extendable.retain(|token| {
            self.state
                .leases
                .find(*token)
                .inspect(|at| self.state.leases[*at].extendable = false)
                .is_some()
        });
        self.state.credit_requests.isolating = None;
        self.state.borrower.begin_dispatch();
        self.measure_reply_room();
        if self.granting_enabled() && !self.is_stopped() {
            self.state.dead_letter_limit = self.state.counters.dead_lettered + EXPIRED_AT_ONCE;
            let isolating = self.serve_suspects();
            self.state.isolating_until.take_if(|_| isolating.is_none());
            self.review_tenants();
            // Critical lanes are extended before ready lanes are served. Other leases get only the room that is
            // left.
            extendable.retain(|token| !self.extend(*token, true, isolating));
            self.serve_ready(isolating);
            self.review_tenants();
            if self.state.stopped_by.is_none() && isolating.is_none() {
                extendable.iter().for_each(|token| _ = self.extend(*token, false, None));
            }
        }
        if std::mem::take(&mut self.state.mover.passed_over) >= SLICE {
            self.state.mover.next_wake = Some(self.now);
        }
        for worker in std::mem::take(&mut self.state.served) {
            self.deliver(worker);
        }
        self.answer_overdue_pulls();
        self.await_reply_room();
    }

    fn is_stopped(&mut self) -> bool {
        let settings = self.queue.settings();
        let worker = self.state.stopped_by.and_then(|worker| self.state.workers.get(worker));
        let full =
            worker.is_some_and(|it| it.is_listening() && !it.has_room(settings.inbox_target));
        self.state.stopped_by.take_if(|_| !full || settings.on_overflow != OnOverflow::Stop);
        self.state.stopped_by.is_some()
    }

    /// Sends suspects to inboxes that are small enough. If there is no such inbox, it returns a worker that must
    /// get nothing else until its inbox has shrunk, or until the suspect's [`isolation_time`] has passed.
    fn serve_suspects(&mut self) -> Option<WorkerId> {
        // The loop needs a bound, because a suspect that no worker may take goes to the back of the list.
        for _ in 0..self.state.suspects.count().min(1024) {
            let id = self.state.suspects.first().filter(|_| self.may_grant())?;
            let (tenant, since) =
                (self.queue.lanes().tenants().of(id), self.state.lane_states[id].time);
            if tenant.is_some_and(|it| self.state.tenant_room(self.queue, it, self.now).is_err()) {
                self.state.relink(self.queue.lanes(), id, Place::Suspect, since);
                continue;
            }
            let lane = &self.queue.lanes()[id];
            let isolation_limit =
                lane.retry_state().and_then(|retry_state| retry_state.isolation_limit).unwrap_or(1);
            let eligible = self
                .state
                .workers
                .iter()
                .filter(|(_, it)| it.is_listening() && it.min_priority <= lane.top_priority())
                // A stream without a name takes no leases. It only watches for ready keys on behalf of a waiting
                // pull.
                .filter(|(_, it)| !(it.streaming && it.name.is_empty()));
            let fits = |it: &Worker| {
                it.inbox < isolation_limit
                    && it.credit() > 0
                    && (isolation_limit > 1 || !it.shares_inbox())
            };
            let asked =
                |it: &Worker| it.share.as_ref().is_some_and(|share| share.last_request.alone);
            // Prefer a worker without a suspect, because this suspect would have to wait for that one.
            let emptiest = eligible
                .min_by_key(|(_, it)| (!fits(it), !it.suspects.is_empty(), !asked(it), it.inbox));
            // Holding keys back from a pulling worker would only idle it, so that is done only once the suspect is
            // overdue. Otherwise a worker that always pulls before it acks would never get the suspect.
            let overdue = since + self.queue.settings().lease_timeout <= self.now;
            let waited = self.state.isolating_until.is_some_and(|until| until <= self.now);
            let target = self.queue.settings().inbox_target;
            match emptiest {
                Some((worker, it)) if fits(it) || (waited && it.has_room(target)) => {
                    if !self.queue_allows_lease() {
                        break;
                    }
                    self.state.isolating_until = None;
                    self.grant(id, worker);
                }
                Some((worker, it)) if it.streaming || overdue => {
                    self.state
                        .isolating_until
                        .get_or_insert(self.now + isolation_time(self.queue, id));
                    self.state.credit_requests.isolating =
                        Some(worker).filter(|_| isolation_limit == 1);
                    return Some(worker);
                }
                None if !self.state.workers.values().any(Worker::is_listening) => break,
                _ => self.state.relink(self.queue.lanes(), id, Place::Suspect, since),
            }
        }
        None
    }

    fn serve_ready(&mut self, isolating: Option<WorkerId>) {
        let settings = self.queue.settings();
        let share = settings.low_priority_share.0;
        if settings.on_overflow == OnOverflow::Defer {
            self.serve_deferred(isolating);
            self.review_tenants();
        }
        if self.state.ready.occupied() == 0 {
            return;
        }
        let (mut warm, mut ahead, may_serve) = (0, 1, |id| Some(id) != isolating);
        while self.may_grant() {
            self.reindex_workers();
            self.review_tenants();
            // Priorities that no worker with room would take are left out.
            let least_choosy = self.state.workers.with_room().find(|(id, _)| may_serve(*id));
            let Some(lowest) = least_choosy.map(|(_, it)| it.min_priority) else { break };
            let priorities = self.state.ready.occupied() >> lowest << lowest;
            let Some(priority) = self.state.priority_shares.pick(priorities, share) else { break };
            let lane = self.state.ready.list(priority).first().expect("an occupied list");

            // Warm twice as many lanes each time, because the number that will be granted is unknown.
            if warm == 0 {
                let next =
                    self.state.ready.list(priority).iter(&self.state.lane_states).take(ahead);
                let next: SmallVec<[_; WARM_BATCH]> = next.collect();
                self.queue.lanes().warm_fronts(&next);
                self.state.tenants.warm(self.queue.lanes(), &next);
                (warm, ahead) = (ahead, WARM_BATCH.min(2 * ahead));
            }
            warm -= 1;

            let worker = match self.choose_worker(lane, priority, isolating) {
                Choice::Worker(worker) => worker,
                Choice::Defer => {
                    let place = Place::Deferred(priority);
                    self.state.relink(self.queue.lanes(), lane, place, self.now);
                    continue;
                }
                Choice::Stop(owner) => {
                    self.state.stopped_by = Some(owner);
                    break;
                }
                Choice::MoreRoom(worker) if self.let_small_tenant_pass(priority, worker) => {
                    continue;
                }
                // Every handler is busy, so the lanes behind this one lose only their prefetch.
                Choice::MoreRoom(_) | Choice::FreeHandler => break,
            };
            if !self.queue_allows_lease() {
                break;
            }
            let events = self.grant(lane, worker);
            self.state.priority_shares.served(priorities, priority, events, share);
        }
    }

    /// Some worker other than `isolating` has room, and takes this priority.
    #[inline]
    fn choose_worker(&self, lane: LaneId, priority: u8, isolating: Option<WorkerId>) -> Choice {
        let (settings, workers) = (self.queue.settings(), &self.state.workers);
        let is_paced = is_paced(self.queue, lane);
        let can_start = |it: &Worker| !is_paced || it.takes_paced(settings.limits_every_key());
        let needs_more_room = |it: &Worker| !is_paced && self.needs_more_room(lane, it);
        let owner = self.state.lane_states[lane].owner.filter(|id| Some(*id) != isolating);
        if let Some((id, it)) =
            owner.map(|id| (id, &workers[id])).filter(|(_, it)| it.min_priority <= priority)
        {
            let is_waited_for = it.streaming && it.status == WorkerStatus::Active;
            let has_room = it.has_room(settings.inbox_target) && can_start(it);
            match settings.on_overflow {
                OnOverflow::Defer | OnOverflow::Stop if has_room => return Choice::Worker(id),
                OnOverflow::Defer if is_waited_for => return Choice::Defer,
                OnOverflow::Stop if is_waited_for => return Choice::Stop(id),
                _ if has_room && !needs_more_room(it) => return Choice::Worker(id),
                _ => {}
            }
        }
        match workers.least_loaded(priority, |id| Some(id) != isolating && can_start(&workers[id]))
        {
            Some(id) if needs_more_room(&workers[id]) => Choice::MoreRoom(id),
            Some(id) => Choice::Worker(id),
            None => Choice::FreeHandler,
        }
    }

    /// With `on_overflow = defer`: gives each worker the lanes that waited for it, unless lanes of higher priority
    /// are ready.
    fn serve_deferred(&mut self, isolating: Option<WorkerId>) {
        let settings = self.queue.settings();
        let (target, share) = (settings.inbox_target, settings.low_priority_share.0);
        let waited_for = self.state.select_workers(|it| it.deferred.occupied() != 0);
        for worker in waited_for.into_iter().filter(|id| Some(*id) != isolating) {
            while self.may_grant() && self.state.workers[worker].has_room(target) {
                let deferred = &self.state.workers[worker].deferred;
                let priorities = deferred.occupied() | self.state.ready.occupied();
                let Some(priority) = self.state.priority_shares.pick(priorities, share) else {
                    break;
                };
                let Some(lane) =
                    deferred.list(priority).first().or_else(|| self.fallback(worker, priority))
                else {
                    break;
                };
                let all_are_paced = self.queue.settings().limits_every_key();
                let must_wait = is_paced(self.queue, lane)
                    && !self.state.workers[worker].takes_paced(all_are_paced);
                if must_wait || !self.queue_allows_lease() {
                    break;
                }
                let events = self.grant(lane, worker);
                self.state.priority_shares.served(priorities, priority, events, share);
                self.review_tenants();
            }
        }
    }

    /// Chooses a lane when it is `priority`'s turn and the worker has no deferred lane of that priority. It returns
    /// the next ready lane of that priority if the worker may take it, or else the worker's highest deferred lane.
    fn fallback(&self, worker: WorkerId, priority: u8) -> Option<LaneId> {
        let it = &self.state.workers[worker];
        let next = self.state.ready.list(priority).first()?;
        let wanted = it.min_priority <= priority
            && self.state.lane_states[next].owner.is_none_or(|owner| owner == worker);
        if wanted {
            Some(next)
        } else {
            it.deferred.list(it.deferred.occupied().checked_ilog2()? as u8).first()
        }
    }
}
