//! The periodic checks that run while leases exist: lease deadlines, recalls, full inboxes and critical lanes.
//!
//! There are few leases compared with events, so scanning them all is cheaper than a timer for each.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::dispatch::isolation_time;
use super::end_lease::EndReason;
use super::lane_state::Place;
use super::lease::Lease;
use super::limits::is_limited;
use super::place::is_deep;
use super::rescan::SLICE;
use super::{ActiveBalancer, Effect, Note, WorkerId, WorkerStatus};
use crate::ledger::{LaneChange, LaneId, OnOverflow};

impl ActiveBalancer<'_> {
    pub(super) fn tick_period(&self) -> Duration {
        (self.queue.settings().inbox_target / 8)
            .clamp(Duration::from_millis(2), Duration::from_millis(25))
    }

    /// The checks that run before a dispatch.
    pub(super) fn tick(&mut self) {
        let target = self.queue.settings().inbox_target;
        self.reindex_workers();
        for id in self.state.workers.busy() {
            self.state.workers[id].measure(self.now, target);
        }
        for at in self.state.leases.select(|lease| self.is_overdue(lease)) {
            self.end_if_overdue(at);
        }
        self.end_isolations();
        self.review_deep_lanes();
    }

    /// Lifts the inbox limit of each suspect whose isolation time has passed.
    fn end_isolations(&mut self) {
        let over = |lease: &Lease| {
            lease.isolation_limit.is_some()
                && self.state.workers[lease.worker].is_listening()
                && lease.granted + isolation_time(self.queue, lease.lane) <= self.now
        };
        for at in self.state.leases.select(over) {
            let lease = &mut self.state.leases[at];
            self.state.workers[lease.worker].lift_isolation(lease.isolation_limit.take());
            // Never extend the lease, so that the suspect stays alone if no other key arrives.
            self.truncate_lease(at, usize::MAX);
        }
    }

    /// Recalls leases and applies `on_overflow`. It runs after a dispatch, when every inbox is as full as it can
    /// be.
    pub(super) fn handle_full_inboxes(&mut self) {
        self.reindex_workers();
        self.recall();
        let settings = self.queue.settings();
        let (target, policy, timeout) =
            (settings.inbox_target, settings.on_overflow, settings.overflow_after);
        let mut overflowing = Vec::new();
        for id in self.state.workers.busy() {
            let worker = &mut self.state.workers[id];
            let full = worker.streaming
                && worker.leases > 0
                && worker.is_listening()
                && !worker.has_room(target);
            worker.full_since = full.then(|| worker.full_since.unwrap_or(self.now));
            if worker.full_since.is_some_and(|since| since + timeout <= self.now) {
                overflowing.push((id, worker.progress + timeout <= self.now));
            }
        }
        for (worker, stalled) in overflowing {
            match policy {
                OnOverflow::Evict if stalled => {
                    self.evict(worker, "its inbox stayed full with no progress for overflow_after")
                }
                // If the worker is not reading its stream, no key is the cause.
                OnOverflow::Ban if !self.state.workers[worker].backed_up => {
                    self.ban_dominant_key(worker)
                }
                _ => {}
            }
        }
        // Grant the keys that an eviction freed.
        if policy == OnOverflow::Evict {
            self.dispatch();
        }
    }

    fn is_overdue(&self, lease: &Lease) -> bool {
        lease.expires.min(lease.progress.after(self.queue.settings().handler_timeout)) <= self.now
    }

    pub(super) fn end_if_overdue(&mut self, at: u32) -> bool {
        let lease = &self.state.leases[at];
        if !self.is_overdue(lease) {
            return false;
        }
        // If the shard has been blocked, the worker's renewal or ack may be among the waiting requests.
        let server_blocked =
            self.context.blocked_since.is_some_and(|since| since + lease.ttl / 10 <= self.now);
        if self.now < lease.expires {
            self.end_lease(
                at,
                if server_blocked { EndReason::Evicted } else { EndReason::TimedOut },
            );
            return true;
        }
        let id = lease.worker;
        let worker = &mut self.state.workers[id];
        let reason = match worker.name.as_str() {
            "" => "the lease expired".to_owned(),
            name if worker.streaming && worker.status == WorkerStatus::Gone => {
                format!("worker {name:?} died or lost its connection")
            }
            name => format!("the lease of worker {name:?} expired"),
        };
        // An open pull shows that the worker is alive.
        if worker.status == WorkerStatus::Active && worker.pulls.is_empty() {
            worker.status = WorkerStatus::Silent;
        }
        let ending = if worker.ended_by_server || server_blocked {
            EndReason::Evicted
        } else {
            EndReason::Lost(&reason)
        };
        self.unassign_all(id, "its worker let a lease expire");
        self.end_lease(at, ending);
        true
    }

    /// Asks workers to return leases that seem not to have started.
    ///
    /// That happens when another worker could start them now, when critical lanes occupy every handler, or when
    /// half of `handler_timeout` has passed. A queue or tenant that is paused or throttled recalls all leases.
    fn recall(&mut self) {
        let (settings, workers) = (self.queue.settings(), &self.state.workers);
        let is_behind = |id: &WorkerId| workers[*id].has_queued_leases() && workers[*id].stalled;
        self.state.credit_requests.has_unstarted = workers.busy().iter().any(is_behind);
        let idle = workers.with_room().find(|(_, it)| !it.streaming || it.has_free_handler());
        let movable = self.granting_enabled()
            && !matches!(settings.on_overflow, OnOverflow::Defer | OnOverflow::Stop);
        let wanted_from = idle.map(|(_, it)| it.min_priority).filter(|_| movable);
        let asked = self.state.leases.select(|lease| {
            let worker = &workers[lease.worker];
            let queued = worker.has_queued_leases();
            let wanted = queued
                && wanted_from.is_some_and(|priority| {
                    priority <= self.queue.lanes()[lease.lane].top_priority()
                });
            let urgent = self.state.is_halted(self.queue, lease.lane, self.now)
                || (queued && !lease.critical && worker.has_only_critical_leases());
            let timeout = if urgent && lease.recalled.is_none() {
                Some(Duration::ZERO)
            } else if wanted || urgent || self.delays_growth(lease) {
                Some(settings.inbox_target)
            } else {
                settings.handler_timeout.map(|it| it / 2)
            };
            let since = lease.recalled.unwrap_or(lease.progress);
            worker.prefetches && since.after(timeout) <= self.now
        });
        for at in asked {
            let lease = &mut self.state.leases[at];
            lease.recalled = Some(self.now);
            self.context.effects.push(Effect::Recall(lease.worker, lease.token));
        }
    }

    /// Bans the key that makes up most of a worker's backlog, if one does.
    fn ban_dominant_key(&mut self, worker: WorkerId) {
        self.state.workers[worker].full_since = None;
        let (lanes, lane_states) = (self.queue.lanes(), &self.state.lane_states);
        // In a large queue, estimate the lanes that are not deep from a sample.
        let stride = lanes.bound().div_ceil(4 * SLICE).max(1);
        let sample = (0..lanes.bound() as u32).step_by(stride).map(LaneId);
        let sample = sample.filter(|lane| !lane_states[*lane].deep).map(|lane| (lane, stride));
        let deep: BTreeSet<_> =
            self.state.deep.iter().copied().filter(|it| lane_states[*it].deep).collect();
        let all = sample.chain(deep.into_iter().map(|lane| (lane, 1)));
        let owned: Vec<_> =
            all.filter(|(lane, _)| lane_states[*lane].owner == Some(worker)).collect();
        let backlog: usize = owned.iter().map(|(lane, weight)| lanes[*lane].depth() * weight).sum();
        let Some((lane, _)) = owned.into_iter().find(|(it, _)| 2 * lanes[*it].depth() > backlog)
        else {
            return;
        };
        if self.queue.lanes()[lane].banned_until() <= self.now {
            self.note(
                Note::BANNED,
                Some(lane),
                Some(worker),
                "it made up most of the backlog of a full inbox",
            );
            self.change_lane(
                lane,
                LaneChange::Ban { until: self.now + self.queue.settings().ban_duration },
            );
            self.place(lane);
        }
    }

    /// Finds the critical lanes. A lane is critical if one handler needs about as long for it as all handlers need
    /// for the whole backlog.
    ///
    /// If such a lane only took turns, it would still be running when everything else was done. Critical lanes get
    /// at most half of the handlers, so that other keys do not wait, and a tenant has at most one.
    fn review_deep_lanes(&mut self) {
        let mut deep = std::mem::take(&mut self.state.deep);
        let (lanes, lane_states) = (self.queue.lanes(), &mut self.state.lane_states);
        deep.retain(|lane| lanes.get(*lane).is_some() && lane_states[*lane].deep);
        if deep.is_empty() {
            return;
        }
        deep.sort_unstable_by_key(|lane| (Reverse(lanes[*lane].depth()), *lane));
        deep.dedup();

        let waiting = |lane: &LaneId| lane_states[*lane].place == Place::Waiting;
        let backlog = lanes.totals().events;
        let moving = backlog
            - deep
                .iter()
                .filter(|lane| waiting(lane))
                .map(|lane| lanes[*lane].depth() as u64)
                .sum::<u64>();
        let streams = self.state.workers.values().filter(|it| it.streaming && it.is_listening());
        // Handlers that take only high priorities do not help with the rest of the backlog.
        let lowest = streams.clone().map(|it| it.min_priority).min();
        let streams = streams.filter(|it| Some(it.min_priority) == lowest);
        let handlers: u64 = streams.map(|it| u64::from(it.concurrency)).sum();
        let strict =
            matches!(self.queue.settings().on_overflow, OnOverflow::Defer | OnOverflow::Stop);
        let mut handlers_left = if strict { 0 } else { handlers / 2 };

        let mut favoured = BTreeSet::new();
        for lane in deep {
            let tenant = self.queue.lanes().tenants().of(lane);
            // Keeping a handler would undo a limit, a pause or the tenants' weights.
            let takes_turns = is_limited(self.queue, lane)
                || !self.queue.lanes().tenants().overrides().is_empty()
                || self.state.is_halted(self.queue, lane, self.now);
            let (depth, lane_state) =
                (self.queue.lanes()[lane].depth(), &mut self.state.lane_states[lane]);
            lane_state.deep = is_deep(depth, backlog);
            let critical = lane_state.deep
                && handlers_left > 0
                && lane_state.place != Place::Waiting
                && 5 * depth as u64 * handlers >= 4 * moving
                && !takes_turns
                && tenant.is_none_or(|tenant| favoured.insert(tenant));
            handlers_left -= u64::from(critical);
            self.state.deep.extend(lane_state.deep.then_some(lane));
            if std::mem::replace(&mut lane_state.critical, critical) == critical {
                continue;
            }
            match lane_state.place {
                place @ (Place::Ready(_) | Place::Queued(_)) if critical => {
                    self.state.relink(self.queue.lanes(), lane, place, self.now)
                }
                Place::Leased(at) => {
                    let lease = &mut self.state.leases[at];
                    let worker = &mut self.state.workers[lease.worker];
                    worker.critical -= u32::from(lease.critical);
                    lease.critical = critical && worker.prefetches;
                    worker.critical += u32::from(lease.critical);
                }
                _ => {}
            }
        }
    }
}
