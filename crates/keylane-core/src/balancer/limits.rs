//! Enforces a tenant's pause, rate and concurrency, and the throttles that handlers ask for. The limits of the whole
//! queue are in `lender.rs` and `borrower.rs`.
//!
//! A key is *busy*, and counts toward a concurrency, as long as a handler may be running it: while it is leased,
//! fenced, or has claims in flight.

use std::time::Duration;

use super::bucket::Bucket;
use super::lane_state::Place;
use super::rescan::SLICE;
use super::{ActiveBalancer, Balancer, Effect, Note, PeerMessage};
use crate::ledger::{
    Key, LaneId, Lanes, Mark, Queue, QueueChange, Rate, TENANT_VERSION, TenantId, Time,
};
use crate::routing;

/// Under a rate limit, one run holds at most the events that the rate allows in this time.
const RUN_TIME: Duration = Duration::from_millis(20);

/// Described in `admin.proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Limit {
    TenantPaused,
    TenantThrottled,
    TenantRate,
    TenantConcurrency,
    QueueThrottled,
    QueueRate,
    QueueConcurrency,
}

/// `DelayScope` in `worker.proto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DelayScope {
    #[default]
    Key,
    Tenant,
    Queue,
}

/// The tokens that a lease has reserved, until it is sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Reservation {
    pub of_tenant: u32,
    pub of_queue: u32,
}

pub(super) fn longest_run(rate: Rate) -> u32 {
    ((rate.0 * RUN_TIME.as_secs_f64()) as u32).max(1)
}

impl Balancer {
    /// How many events a tenant's next run may have. If it may have none: the limit, and when that ends by itself.
    pub(super) fn tenant_room(
        &self,
        queue: &Queue,
        id: TenantId,
        now: Time,
    ) -> Result<u32, (Limit, Time)> {
        let settings = queue.tenant_settings(Some(id));
        let pacing = self.tenants.get(queue.lanes(), id).and_then(|it| it.pacing.as_deref());
        if settings.paused {
            return Err((Limit::TenantPaused, Time::MAX));
        }
        if let Some(pacing) = pacing.filter(|pacing| now < pacing.throttled_until) {
            return Err((Limit::TenantThrottled, pacing.throttled_until));
        }
        if settings.concurrency.is_some_and(|limit| self.busy_keys_of(queue.lanes(), id) >= limit) {
            return Err((Limit::TenantConcurrency, Time::MAX));
        }
        let Some(rate) = settings.rate else { return Ok(u32::MAX) };
        let bucket = pacing.map_or(Bucket::empty_at(self.took_over), |pacing| pacing.bucket);
        match bucket.available(rate, now) {
            0 => Err((Limit::TenantRate, bucket.next_token(rate, now))),
            events => Ok(events.min(longest_run(rate))),
        }
    }

    pub(super) fn busy_keys_of(&self, lanes: &Lanes, id: TenantId) -> u32 {
        let plain = || lanes.tenants()[id].plain_lane().is_some_and(|it| self.lane_states[it].busy);
        self.tenants.get(lanes, id).map_or_else(|| plain().into(), |tenant| tenant.busy)
    }

    #[inline]
    pub(super) fn set_busy(&mut self, lanes: &Lanes, lane: LaneId, busy: bool) {
        if self.lane_states[lane].busy == busy {
            return;
        }
        let count = |keys: &mut u32| *keys = if busy { *keys + 1 } else { *keys - 1 };
        if let Some(id) = lanes.tenants().of(lane) {
            count(&mut self.tenants.change(lanes, &self.lane_states, id).busy);
        }
        count(&mut self.busy_keys);
        self.lane_states[lane].busy = busy;
    }

    /// Whether a lane's tenant or queue is paused or throttled, so that its handlers should start nothing more.
    pub(super) fn is_halted(&self, queue: &Queue, lane: LaneId, now: Time) -> bool {
        let limit = |id| self.tenant_room(queue, id, now).err().map(|(limit, _)| limit);
        let limit = queue.lanes().tenants().of(lane).and_then(limit);
        queue.is_paused()
            || now < self.throttled_until
            || matches!(limit, Some(Limit::TenantPaused | Limit::TenantThrottled))
    }
}

/// Whether a lane has a limit on its rate or concurrency.
#[inline]
pub(super) fn is_limited(queue: &Queue, lane: LaneId) -> bool {
    let has_own = |id| {
        let settings = queue.tenant_settings(Some(id));
        settings.rate.is_some() || settings.concurrency.is_some()
    };
    queue.settings().limits_every_key() || queue.lanes().tenants().of(lane).is_some_and(has_own)
}

/// Whether a lane must not wait in an inbox. There it would hold its limit's tokens or places unused, and then start
/// in a bunch with others. An event with `keep = latest` could no longer be superseded.
#[inline]
pub(super) fn is_paced(queue: &Queue, id: LaneId) -> bool {
    let lane = &queue.lanes()[id];
    let first_mark = || lane.mark_of(lane.events(queue.settings().order).next()?.0);
    is_limited(queue, id) || (lane.has_marks() && matches!(first_mark(), Some(Mark::Latest(_))))
}

impl ActiveBalancer<'_> {
    /// The lane's tenant, if it has an entry. A plain key gets one here, if it needs one to keep its rate.
    #[inline]
    pub(super) fn tenant_for_grant(&mut self, lane: LaneId) -> Option<TenantId> {
        match self.queue.settings().rate_per_tenant {
            Some(_) => self.open_tenant_of(lane),
            None => self.queue.lanes().tenants().of(lane),
        }
    }

    /// `None` for an event without a key.
    fn open_tenant_of(&mut self, lane: LaneId) -> Option<TenantId> {
        self.queue.lanes().tenants().of(lane).or_else(|| {
            let Key::Named(key) = self.queue.lanes()[lane].key() else { return None };
            let name = routing::tenant(key).to_owned();
            Some(self.queue.lanes_mut().open_tenant(&name))
        })
    }

    /// Counts a new lease toward the limits of its tenant and its queue.
    #[inline]
    pub(super) fn reserve(&mut self, lane: LaneId, events: u32) -> Reservation {
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        let mut reservation = Reservation::default();
        if let Some(id) = lanes.tenants().of(lane)
            && self.queue.tenant_settings(Some(id)).rate.is_some()
        {
            let tenant = state.tenants.change(lanes, &state.lane_states, id);
            tenant.pacing(state.took_over).bucket.reserved += events;
            reservation.of_tenant = events;
        }
        if self.queue.settings().has_queue_limit() {
            reservation.of_queue = state.borrower.take(events, self.queue.settings());
        }
        reservation
    }

    /// Ends a lease's reservation, now that `sent` of its events have been sent, and the others will not be.
    #[inline]
    pub(super) fn end_reservation(&mut self, lane: LaneId, reservation: Reservation, sent: u32) {
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        state.borrower.settle(reservation.of_queue, sent);
        let Some(id) = lanes.tenants().of(lane) else { return };
        state.tenants.open(lanes, &state.lane_states, id).meter.add(sent, self.now);
        if reservation.of_tenant > 0 {
            let rate = self.queue.tenant_settings(Some(id)).rate;
            let pacing =
                state.tenants.change(lanes, &state.lane_states, id).pacing(state.took_over);
            pacing.bucket.settle(reservation.of_tenant, sent, rate, self.now);
        }
    }

    /// Whether a send has changed something that [`Self::advance`] must act on.
    pub fn has_limits_to_review(&self) -> bool {
        !self.state.tenants.changed.is_empty() || self.state.borrower.has_loan()
    }

    /// Sets a tenant's next review: when its limit ends, or else when its bucket need no longer be remembered.
    pub(super) fn schedule_tenant(&mut self, id: TenantId, blocked_until: Option<Time>) {
        let (state, rate) = (&mut *self.state, self.queue.tenant_settings(Some(id)).rate);
        let tenant = state.tenants.open(self.queue.lanes(), &state.lane_states, id);
        let pacing = tenant.pacing(state.took_over);
        let full_at = rate.map_or(Time::ZERO, |rate| pacing.bucket.full_at(rate));
        let forget_at = Some(full_at.max(pacing.throttled_until)).filter(|at| self.now < *at);
        let (old, new) = (pacing.wakeup, blocked_until.or(forget_at));
        // An earlier wake-up stays, because it only causes another review.
        if old.is_none() || new.is_some_and(|new| Some(new) < old) {
            pacing.wakeup = new;
            old.map(|old| state.tenants.wakeups.remove(&(old, id)));
            state.tenants.wakeups.extend(new.map(|new| (new, id)));
            self.queue.lanes_mut().tenants_mut().hold(id, new.is_some());
        }
    }

    pub(super) fn wake_tenants(&mut self) {
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        for _ in 0..SLICE {
            let due = state.tenants.wakeups.first().filter(|(due, _)| *due <= self.now);
            let Some(&(due, id)) = due else { break };
            state.tenants.wakeups.remove(&(due, id));
            state.tenants.change(lanes, &state.lane_states, id).pacing(state.took_over).wakeup =
                None;
        }
        state.tenants.shrink(lanes.tenants().bound());
    }

    /// Acts on a change to a tenant's settings, once it is applied.
    pub fn tenant_changed(&mut self, name: &str) {
        let (state, lanes) = (&mut *self.state, self.queue.lanes());
        let Some(id) = lanes.tenants().find(name) else { return };
        state.tenants.change(lanes, &state.lane_states, id);
        // A plain key that was ready before its tenant had an entry is not yet among the tenant's lanes.
        if let Some(lane) = lanes.tenants()[id].plain_lane()
            && let place @ Place::Ready(_) = state.lane_states[lane].place
        {
            state.relink(lanes, lane, place, self.now);
        }
    }

    /// Stops a lane's tenant or queue for a time, because its handler has asked for that. Returns whether it did.
    pub(super) fn throttle(&mut self, lane: LaneId, scope: DelayScope, delay: Duration) -> bool {
        let (tenant, detail) = match scope {
            DelayScope::Key => return false,
            _ if delay.is_zero() => return false,
            DelayScope::Queue => (None, "its queue"),
            DelayScope::Tenant => match self.open_tenant_of(lane) {
                Some(id) => {
                    (Some(self.queue.lanes().tenants()[id].name().to_owned()), "its tenant")
                }
                None => return false,
            },
        };
        self.state.counters.throttles += 1;
        let detail = format!("{detail} waits for {}", humantime::format_duration(delay));
        self.note(Note::THROTTLED, Some(lane), None, &detail);
        self.extend_throttle(tenant.as_deref(), delay);
        let partition = *self.queue.partition();
        if tenant.is_none() && self.context.version >= TENANT_VERSION {
            for other in (0..partition.count()).filter(|index| *index != partition.index()) {
                self.effect(Effect::Peer(other, PeerMessage::Throttle(delay)));
            }
        }
        true
    }

    /// Makes the throttle of a tenant, or of this partition, last at least for `delay`.
    pub(super) fn extend_throttle(&mut self, tenant: Option<&str>, delay: Duration) {
        let until = self.now + delay;
        if *self.throttle_end(tenant) < until {
            self.set_throttle(tenant, until);
        }
    }

    /// Ends the throttle of a tenant, or of this partition, if it has one.
    pub(super) fn end_throttle(&mut self, tenant: Option<&str>) {
        let until = *self.throttle_end(tenant);
        if self.now < until {
            self.set_throttle(tenant, Time::ZERO);
        }
    }

    /// It takes effect at once. The record is only for the next leader.
    fn set_throttle(&mut self, tenant: Option<&str>, until: Time) {
        *self.throttle_end(tenant) = until;
        if self.context.version >= TENANT_VERSION {
            self.propose(QueueChange::Throttle(tenant, until));
        }
    }

    /// Continues the throttles that earlier leaders logged.
    pub(super) fn inherit_throttles(&mut self) {
        for (name, until) in self.queue.throttles().clone().iter() {
            *self.throttle_end(Some(name.as_str()).filter(|name| !name.is_empty())) = *until;
        }
    }

    fn throttle_end(&mut self, tenant: Option<&str>) -> &mut Time {
        let state = &mut *self.state;
        let Some(name) = tenant else { return &mut state.throttled_until };
        let id = self.queue.lanes_mut().open_tenant(name);
        // The tenant's review lets the entry go again, unless it has a throttle.
        self.queue.lanes_mut().tenants_mut().hold(id, true);
        let tenant = state.tenants.change(self.queue.lanes(), &state.lane_states, id);
        &mut tenant.pacing(state.took_over).throttled_until
    }
}
