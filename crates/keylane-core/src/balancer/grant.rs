//! Grants a lease on a run of events from a lane, or extends a lease with more events.

use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;

use super::end_lease::EndReason;
use super::lane_state::{Place, Transit, UnloggedWait};
use super::lease::{Class, Lease, Purpose, RunEvents};
use super::limits::{is_limited, is_paced};
use super::rescan::SLICE;
use super::{ActiveBalancer, Effect, Note, Run, Token, Worker, WorkerId};
use crate::ledger::{Claim, LaneChange, LaneId, LanePosition, Mark, OnLoss, TenantId};
use crate::limits::{RESPONSE_BYTES, SENT_EVENT_OVERHEAD};

/// With `rate_per_key`, one run holds the events that the rate allows in this time.
const RATE_STEP: Duration = Duration::from_millis(50);

impl ActiveBalancer<'_> {
    /// Whether anything may be granted now.
    pub(super) fn granting_enabled(&self) -> bool {
        self.context.has_leader_lease
            && self.may_deliver()
            && self.state.takeover.is_none()
            && self.state.opens_at(self.queue).max(self.state.throttled_until) <= self.now
            && !(self.state.is_recounting && self.may_limit_concurrency())
    }

    fn may_limit_concurrency(&self) -> bool {
        self.queue.settings().limits_every_key()
            || !self.queue.lanes().tenants().overrides().is_empty()
    }

    /// Whether the queue is running, and is not being purged or deleted.
    pub(super) fn may_deliver(&self) -> bool {
        !self.queue.is_paused()
            && self.state.pending_batch <= self.context.applied
            && !self.state.jobs.is_purging()
    }

    pub(super) fn may_grant(&self) -> bool {
        !self.context.tokens.is_empty()
            && self.state.reply_room > 0
            && self.state.counters.dead_lettered < self.state.dead_letter_limit
            && self.state.mover.passed_over < SLICE
    }

    /// Leases a ready lane to a worker with room, and returns the length of the run.
    ///
    /// It returns 0 if the lane's tenant is at a limit, if its first events have expired or are superseded, or if
    /// every worker with room is fenced out. In all cases the lane leaves the ready list.
    pub(super) fn grant(&mut self, lane: LaneId, mut worker: WorkerId) -> u32 {
        let tenant = self.tenant_for_grant(lane);
        let Some(allowed) = self.admit(lane, tenant) else { return 0 };
        if self.state.fences.keeps_out(lane, worker) {
            let Some(other) = self.substitute(lane) else { return 0 };
            worker = other;
        }
        let (settings, it) = (self.queue.settings(), &self.state.workers[worker]);
        let (ttl, rate) = (settings.lease_timeout, settings.rate_per_key);
        let (taken, state_ttl) = (settings.on_loss == OnLoss::Drop, settings.state_ttl);
        let claim = it.pulls.front().and_then(|pull| pull.claim);
        let retry_state = self.queue.lanes()[lane].retry_state();
        let (isolation_limit, failures) = retry_state
            .map_or((None, 0), |retry_state| (retry_state.isolation_limit, retry_state.failures));
        let critical = self.state.lane_states[lane].critical && it.prefetches;
        let class = self.class_of(lane, it);
        let starts_first = it.starts_first(class);
        let limit = (self.run_limit(it, critical).min(allowed))
            .min(isolation_limit.map_or(u32::MAX, |limit| limit.saturating_sub(it.inbox)));
        let run = self.select_run(lane, worker, &LanePosition::default(), limit.max(1));
        if run.is_empty() {
            // Unlink the lane first, so that even a bug cannot make the dispatch retry it forever.
            self.state.relink(self.queue.lanes(), lane, Place::Nowhere, self.now);
            self.drop_superseded(lane, true);
            self.expire_events(lane);
            return 0;
        }

        let token = Token(self.context.tokens.next().expect("a token is left"));
        let events = run.len() as u32;
        self.take_turn(lane, events, self.queue.tenant_settings(tenant).weight);
        self.state.burst_starts.remove(&lane);
        if class == Class::Bulk {
            self.state.tenants.passes = 0;
        }
        let reservation = self.reserve(lane, events);
        if let Some(rate) = rate {
            let until = self.now + Duration::from_secs_f64(f64::from(events) / rate.0);
            self.state.unlogged_waits.insert(lane, UnloggedWait { until, damage: None });
        }
        if let Some(request) = claim {
            let at = self.claim(lane, worker, token, run, request);
            self.state.leases[at].reservation = reservation;
            return events;
        }

        let state =
            self.queue.lanes()[lane].state(state_ttl, self.now).cloned().unwrap_or_default();
        let head_bytes = (self.queue.lanes()[lane].key().as_str().len() + state.len()) as u32;
        let returning = self.assign_on_grant(lane, worker);
        let lease = Lease::new(lane, token, worker, ttl, self.now, run);
        let logged = !self.state.workers[worker].streaming && self.logs_holders();
        let attempt = failures.saturating_add(1);
        if taken {
            self.change_lane(lane, LaneChange::Take(lease.end.clone()));
        }
        if logged {
            self.log_pulled(&lease, lease.run.iter().map(|(event, _)| event.id).collect(), attempt);
        }
        if taken || logged {
            self.state.workers[worker].logged_batch = self.context.draft.sequence();
        }
        let at = self.start_lease(Lease {
            class,
            starts_first,
            reservation,
            head_bytes,
            isolation_limit,
            logged,
            taken,
            critical,
            ..lease
        });
        self.state.counters.leases += 1;
        self.enqueue_run(at, state, attempt, returning, Box::default());
        events
    }

    /// How many events the limits allow for a lane's next run. If it may have none, the lane is moved out of the way.
    #[inline]
    fn admit(&mut self, lane: LaneId, tenant: Option<TenantId>) -> Option<u32> {
        let room =
            tenant.map_or(Ok(u32::MAX), |id| self.state.tenant_room(self.queue, id, self.now));
        if self.queue.lanes()[lane].has_marks() {
            self.drop_superseded(lane, false);
        }
        let is_moving = self.queue.is_growing()
            && (self.must_await_parent(lane) || self.must_leave_first(lane));
        self.state.mover.passed_over += usize::from(is_moving);
        let lane_state = &mut self.state.lane_states[lane];
        let is_free = lane_state.pending_batch <= self.context.applied && !is_moving;
        if let Some(room) = room.ok().filter(|_| is_free) {
            return Some(room.min(self.state.borrower.room(self.queue.settings())));
        }
        lane_state.critical = false;
        self.state.relink(self.queue.lanes(), lane, Place::Nowhere, self.now);
        self.place(lane);
        None
    }

    /// The most events for a new lease on this worker, by its pace and the queue's settings.
    fn run_limit(&self, worker: &Worker, critical: bool) -> u32 {
        let settings = self.queue.settings();
        let target = settings.inbox_target;
        // A critical lease gets extra events, because with a single one it would end before it could be extended.
        let room = if critical { worker.spare_credit() } else { worker.room(target) };
        let for_batch =
            if worker.has_free_handler() { self.run_for_handler_batch(worker) } else { 0 };
        let by_rate = settings.rate_per_key.map(|rate| (rate.0 * RATE_STEP.as_secs_f64()) as u32);
        (worker.run_length(target).min(room).max(for_batch.min(worker.spare_credit() + 1)))
            .min(settings.max_events_per_lease)
            .min(by_rate.unwrap_or(u32::MAX))
    }

    #[inline]
    fn class_of(&self, lane: LaneId, worker: &Worker) -> Class {
        match is_paced(self.queue, lane) {
            true => Class::Paced,
            false if self.is_bulk(lane, worker) => Class::Bulk,
            false => Class::Plain,
        }
    }

    /// Adds a lease to the table, its lane and its worker. The caller adds its events to the worker's inbox.
    #[inline(always)]
    pub(super) fn start_lease(&mut self, lease: Lease) -> u32 {
        let (lane, worker) = (lease.lane, &mut self.state.workers[lease.worker]);
        worker.measure(self.now, self.queue.settings().inbox_target);
        if worker.leases == 0 {
            worker.progressed(self.now);
        }
        worker.leases += 1;
        worker.classes[lease.class as usize] += 1;
        worker.critical += u32::from(lease.critical);
        worker.suspects.extend(lease.isolation_limit);
        worker.inbox_bytes += lease.head_bytes as usize;
        let at = self.state.leases.insert(lease);
        self.state.relink(self.queue.lanes(), lane, Place::Leased(at), self.now);
        at
    }

    /// How many events of each key are needed to fill one call of a batch handler, given the number of available
    /// keys.
    fn run_for_handler_batch(&self, worker: &Worker) -> u32 {
        if worker.batch.events <= 1 {
            return 0;
        }
        let keys = self.state.ready_count() as u32 + worker.leases;
        worker.batch.events / keys.clamp(1, worker.batch.keys.max(1))
    }

    /// Assigns the lane to the worker that is getting it. Returns whether that worker also had its previous lease.
    fn assign_on_grant(&mut self, lane: LaneId, worker: WorkerId) -> bool {
        let (lane_state, named) =
            (self.state.lane_states[lane], !self.state.workers[worker].name.is_empty());
        let kept = lane_state.owner == Some(worker);
        if !kept {
            let keyed = !self.queue.lanes()[lane].key().as_str().is_empty();
            self.assign(lane, Some(worker).filter(|_| named && keyed));
            if lane_state.owner.is_some() {
                self.state.counters.moves += 1;
                self.note(Note::MOVED, Some(lane), Some(worker), "its worker had no room");
            } else if named && keyed {
                self.note(Note::ASSIGNED, Some(lane), Some(worker), "it was the least loaded");
            }
        }
        self.state.lane_states[lane].returning = true;
        kept && lane_state.returning
    }

    /// Marks a lease for extension in the next dispatch, because its lane may have more events. Only a worker that
    /// prefetches is sent extensions.
    pub(super) fn offer_more(&mut self, at: u32) {
        let lease = &mut self.state.leases[at];
        if !lease.extendable && self.state.workers[lease.worker].prefetches {
            lease.extendable = true;
            self.state.extendable.push(lease.token);
        }
    }

    /// Sends more events under an existing lease, so that a busy key is not limited to one run per round trip.
    /// Returns false if the lease has ended, or if whether it is critical differs from `critical`.
    pub(super) fn extend(
        &mut self,
        token: Token,
        critical: bool,
        isolating: Option<WorkerId>,
    ) -> bool {
        let Some(at) =
            self.state.leases.find(token).filter(|at| self.state.leases[*at].critical == critical)
        else {
            return false;
        };
        let (settings, lease) = (self.queue.settings(), &self.state.leases[at]);
        let (worker, target) = (&self.state.workers[lease.worker], settings.inbox_target);
        let may_extend = !lease.taken
            && settings.on_loss == OnLoss::Retry
            && settings.rate_per_key.is_none()
            && settings.debounce.is_none()
            && !is_limited(self.queue, lease.lane)
            && !self.state.is_halted(self.queue, lease.lane, self.now)
            && !self.queue.lanes()[lease.lane].has_marks()
            && !self.state.stalls.contains(self.queue.lanes()[lease.lane].key())
            && !self.delays_growth(lease)
            && lease.isolation_limit.is_none();
        let staying = !lease.truncated
            && lease.recalled.is_none()
            && self.state.lane_states[lease.lane].owner == Some(lease.worker);
        // A lease that never ends must not keep other keys waiting, in this inbox or outside it.
        let has_handler_each = worker.leases <= worker.concurrency;
        let fair = match critical {
            _ if isolating == Some(lease.worker) => false,
            // The leases that a critical lane keeps from starting are recalled.
            true => has_handler_each || worker.critical <= worker.concurrency,
            false => {
                has_handler_each
                    && (self.state.ready.occupied() | worker.deferred.occupied())
                        >> worker.min_priority
                        == 0
            }
        };
        if !(may_extend
            && staying
            && fair
            && lease.sent == lease.run.len()
            && self.state.reply_room > 0)
        {
            return true;
        }
        let not_durable =
            self.queue.lanes()[lease.lane].events_after(settings.order, &lease.end).passed();
        // The next handler call starts when this one returns, so its events must have arrived by then.
        let ahead = worker.run_length(target).max(2 * self.run_for_handler_batch(worker));
        let limit = (settings.max_events_per_lease.saturating_sub(not_durable))
            .min(ahead.saturating_sub(lease.outstanding().len() as u32))
            .min(worker.spare_credit());
        // This partition cannot see the keys that wait in others, so it leaves them the rest of the inbox.
        let limit = match worker.share.is_some() && !critical {
            true => limit.min(worker.capacity(target).saturating_sub(worker.inbox)),
            false => limit,
        };
        let more = self.select_run(lease.lane, lease.worker, &lease.end, limit);
        if !more.is_empty() {
            let lease = &mut self.state.leases[at];
            lease.trim();
            more.iter().for_each(|(event, _)| lease.end.pass(*event));
            lease.run.extend(more);
            self.enqueue_run(at, Bytes::new(), 1, true, Box::default());
        }
        true
    }

    /// Whether the queue's growth waits for this lease to end.
    #[inline]
    pub(super) fn delays_growth(&self, lease: &Lease) -> bool {
        self.queue.split().is_some_and(|split| {
            lease.token.0 < split.first_token
                || self.state.lane_states[lease.lane].transit == Transit::Leaving
        })
    }

    /// Selects up to `limit` events after a position that may be sent now.
    fn select_run(
        &self,
        id: LaneId,
        worker: WorkerId,
        from: &LanePosition,
        limit: u32,
    ) -> RunEvents {
        let (lane, settings, worker) =
            (&self.queue.lanes()[id], self.queue.settings(), &self.state.workers[worker]);
        let mut events = lane.events_after(settings.order, from);
        events.warm(limit as usize);
        let mut run =
            RunEvents::with_capacity((limit as usize).min(lane.depth() - events.passed() as usize));
        let (mut bytes, room, expires) = (0, worker.room_bytes(), settings.has_expiry());
        let has_marks = lane.has_marks();
        // A worker with a `min_priority` takes lower events only if they are ahead of events that it wants.
        while run.len() < limit as usize
            && (worker.min_priority == 0 || events.top_priority() >= Some(worker.min_priority))
        {
            let Some((event, slot)) = events.next() else { break };
            if has_marks && lane.mark_of(event).is_some() {
                if lane.superseded().is_some_and(|superseded| superseded.contains(&event)) {
                    continue;
                } else if !run.is_empty() {
                    // Once it is sent, the events before it can no longer cancel it, nor later ones supersede it.
                    break;
                }
            }
            bytes += slot.size() as usize + SENT_EVENT_OVERHEAD;
            if self.now < slot.due()
                || (bytes > room && !run.is_empty())
                || (expires && self.has_expired(id, event, slot))
            {
                break;
            }
            run.push((event, slot.size()));
        }
        run
    }

    /// Adds the unsent part of a lease's run to its worker's inbox and outgoing runs.
    pub(super) fn enqueue_run(
        &mut self,
        at: u32,
        state: Bytes,
        attempt: u32,
        returning: bool,
        claims: Box<[Claim]>,
    ) {
        // An event that has been sent never expires and cannot be cancelled, so the log must record the send before
        // the worker gets it.
        let lease = &self.state.leases[at];
        let mark = self.queue.lanes()[lease.lane].mark_of(lease.run[lease.sent].0);
        if self.queue.settings().has_event_ttl() || matches!(mark, Some(Mark::Timer(_))) {
            let worker = lease.worker;
            if self.log_sent(lease.lane, lease.end.clone()) {
                self.state.workers[worker].logged_batch = self.context.draft.sequence();
            }
        }
        let lease = &self.state.leases[at];
        let (id, events) = (lease.worker, &lease.run[lease.sent..]);
        let redelivered = self.count_maybe_seen(lease.lane, events.iter().map(|(event, _)| *event));
        let key = CompactString::new(self.queue.lanes()[lease.lane].key().as_str());
        let worker = &mut self.state.workers[id];
        if worker.outgoing.is_empty() {
            self.state.served.push(id);
        }
        let bytes = worker.add_to_inbox(events);
        worker.reported_inbox = worker.inbox;
        let size = bytes + key.len() + state.len() + (events.len() + 1) * SENT_EVENT_OVERHEAD;
        worker.outgoing_bytes += size;
        worker.outgoing.push(Run {
            key,
            token: lease.token,
            ttl: lease.ttl,
            state,
            events: events.iter().map(|(event, _)| event.id).collect(),
            attempt,
            redelivered,
            follows: lease.run[..lease.sent].last().map(|(event, _)| event.id),
            keep_running: lease.critical || lease.starts_first,
            returning: returning && worker.streaming,
            claims,
        });
        let full = |pull: &super::Pull| {
            worker.outgoing.len() >= pull.max_keys as usize
                || pull.max_events_per_key == 0
                || worker.outgoing_bytes >= RESPONSE_BYTES
        };
        if worker.pulls.front().is_some_and(full) {
            self.deliver(id);
        }
        self.use_reply_room(id, size);
    }

    /// Passes a worker's granted runs to the shard. For a pulling worker, this answers its oldest open pull.
    pub(super) fn deliver(&mut self, to: WorkerId) {
        let worker = &mut self.state.workers[to];
        if worker.outgoing.is_empty() {
            return;
        }
        let (runs, pull) = (std::mem::take(&mut worker.outgoing), worker.pulls.pop_front());
        let bytes = std::mem::take(&mut worker.outgoing_bytes);
        let charge = self.context.replies.charge(bytes).also_to(&worker.unread);
        if let Some(pull) = &pull {
            self.state.pull_deadlines.remove(&(pull.deadline, pull.id));
        }
        let (pull, after_batch) = (pull.map(|pull| pull.id), worker.logged_batch);
        self.effect(Effect::Deliver { to, pull, runs, after_batch, charge });
    }

    /// The shard calls this when it has a run's bodies. Returns whether the run should still be sent. The timeout
    /// of a new lease starts now.
    pub fn send(&mut self, token: Token) -> bool {
        let Some(at) = self.state.leases.find(token) else { return false };
        let lease = &mut self.state.leases[at];
        if lease.sent == lease.run.len() {
            return false;
        }
        if lease.reservation.of_queue > 0 && self.state.borrower.has_expired(self.now) {
            self.end_lease(at, EndReason::Withdrawn);
            return false;
        }
        if lease.sent == 0 {
            (lease.expires, lease.progress) = (self.now + lease.ttl, self.now);
        }
        let (lane, purpose, count) = (lease.lane, lease.purpose, lease.run.len() - lease.sent);
        let reservation = std::mem::take(&mut lease.reservation);
        lease.sent = lease.run.len();
        self.state.counters.delivered += count as u64;
        self.end_reservation(lane, reservation, count as u32);
        if purpose != Purpose::Work {
            self.end_lease(at, EndReason::Claimed);
        }
        true
    }
}
