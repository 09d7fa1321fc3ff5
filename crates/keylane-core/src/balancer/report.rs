//! Read-only views of a balancer, for operators. A worker's `Request::Report` is handled in `settle.rs`.

use std::time::Duration;

use super::lane_state::Place;
use super::{Balancer, Limit, Token, Worker, WorkerStatus};
use crate::ledger::{LaneId, OnOverflow, Queue, TenantId, Time};

/// Described in `admin.proto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub pushed: u64,
    pub duplicates: u64,
    pub refused: u64,
    pub delivered: u64,
    pub acked: u64,
    pub nacked: u64,
    pub lost: u64,
    pub dead_lettered: u64,
    pub leases: u64,
    pub moves: u64,
    pub sweep_wakes: u64,
    pub fired: u64,
    pub superseded: u64,
    pub throttles: u64,
    pub emitted: u64,
    pub forwarded: u64,
}

/// Described in `admin.proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyStatus {
    Empty,
    Ready,
    Leased,
    Backoff,
    Delayed,
    Held,
    RateLimited,
    Paused,
    NoWorker,
    Deferred,
    Handover,
    Suspect,
    InFlight,
    Debounced,
    Limited(Limit),
    OutboxFull,
    Moving,
}

/// Described in `admin.proto`.
#[derive(Clone, Copy, Debug, Default)]
pub struct TenantReport {
    pub busy_keys: u32,
    /// When its oldest event became due.
    pub oldest: Option<Time>,
    pub delivery_rate: f64,
    /// The limit that it is at, and when that ends by itself.
    pub limit: Option<(Limit, Time)>,
}

pub struct KeyReport<'a> {
    pub status: KeyStatus,
    /// When that wait ends by itself, if it does.
    pub until: Option<Time>,
    pub owner: Option<&'a Worker>,
    pub lease: Option<LeaseReport<'a>>,
    /// What is wrong with its first event's body.
    pub damage: Option<&'a str>,
}

pub struct LeaseReport<'a> {
    pub worker: &'a Worker,
    pub token: Token,
    pub events: u32,
    pub age: Duration,
    pub expires_in: Duration,
}

impl Balancer {
    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.workers.values()
    }

    /// The worker that a lane is assigned to.
    pub fn owner(&self, lane: LaneId) -> Option<&Worker> {
        self.lane_states.get(lane)?.owner.map(|owner| &self.workers[owner])
    }

    /// The lowest priority that some worker takes.
    pub fn lowest_priority_taken(&self) -> Option<u8> {
        self.workers()
            .filter(|it| it.status == WorkerStatus::Active)
            .map(|it| it.min_priority)
            .min()
    }

    /// The keys that wait only for a worker.
    pub fn ready_keys(&self, queue: &Queue) -> u64 {
        if queue.is_paused() {
            return 0;
        }
        let deferred: usize = self.workers().map(|it| it.deferred.count()).sum();
        (self.ready_count() + self.suspects.count() + deferred) as u64
    }

    pub fn leased_keys(&self) -> u64 {
        self.leases.count() as u64
    }

    /// The number of keys that are held for an exhausted or damaged event, and the number of their events.
    pub fn held(&self, queue: &Queue) -> (u64, u64) {
        let (lanes, totals) = (queue.lanes(), queue.lanes().totals());
        let damaged = self
            .unlogged_waits
            .iter()
            .filter(|(lane, wait)| wait.damage.is_some() && !lanes[**lane].is_held());
        damaged.fold((totals.held_keys, totals.held_events), |(keys, events), (lane, _)| {
            (keys + 1, events + lanes[*lane].depth() as u64)
        })
    }

    pub fn tenant(&self, queue: &Queue, id: TenantId, now: Time) -> TenantReport {
        let (lanes, state) = (queue.lanes(), self.tenants.get(queue.lanes(), id));
        let oldest = state.and_then(|state| state.oldest.get(self.sweep.round));
        TenantReport {
            busy_keys: self.busy_keys_of(lanes, id),
            oldest: oldest.filter(|_| lanes.tenants()[id].pending() > 0),
            delivery_rate: state.map_or(0.0, |state| state.meter.rate(now)),
            limit: self.tenant_room(queue, id, now).err(),
        }
    }

    /// The same for a plain key whose tenant has no entry.
    pub fn plain_tenant(&self, queue: &Queue, lane: LaneId) -> TenantReport {
        let (busy_keys, oldest) =
            (self.lane_states[lane].busy.into(), queue.lanes()[lane].oldest());
        TenantReport { busy_keys, oldest, ..TenantReport::default() }
    }

    /// The limit that keeps a ready lane from being leased, and when that ends by itself.
    fn limit(&self, queue: &Queue, lane: LaneId, now: Time) -> Option<(Limit, Time)> {
        let tenant = queue.lanes().tenants().of(lane);
        let of_queue = || match now < self.throttled_until {
            true => Some((Limit::QueueThrottled, self.throttled_until)),
            false => Some((self.borrower.waits_for(queue.settings(), self.busy_keys)?, Time::MAX)),
        };
        tenant.and_then(|id| self.tenant_room(queue, id, now).err()).or_else(of_queue)
    }

    /// Describes one key. `lowest_taken` is [`Self::lowest_priority_taken`], which the caller computes once for
    /// many keys.
    pub fn key(
        &self,
        queue: &Queue,
        id: LaneId,
        lowest_taken: Option<u8>,
        now: Time,
    ) -> KeyReport<'_> {
        let (lane, lane_state) = (&queue.lanes()[id], self.lane_states[id]);
        let lease =
            if let Place::Leased(at) = lane_state.place { Some(&self.leases[at]) } else { None };
        // A lane moves to its worker's deferred list only when another worker has room, so also check whether its
        // worker is full.
        let full = |it: &Worker| it.streaming && !it.has_room(queue.settings().inbox_target);
        let deferred = matches!(lane_state.place, Place::Deferred(_))
            || (queue.settings().on_overflow == OnOverflow::Defer
                && self.owner(id).is_some_and(full));
        let (status, until) = match (lease, self.blocked_by(queue, id, lane, now)) {
            (Some(lease), _) if self.workers[lease.worker].status == WorkerStatus::Gone => {
                (KeyStatus::Handover, lease.expires)
            }
            (Some(_), _) => (KeyStatus::Leased, Time::MAX),
            _ if lane.depth() == 0 => (KeyStatus::Empty, Time::MAX),
            (_, Some(blocked_by)) => blocked_by,
            _ if queue.is_paused() => (KeyStatus::Paused, Time::MAX),
            _ if now < self.opens_at(queue) => (KeyStatus::Handover, self.opens_at(queue)),
            _ if let Some((limit, until)) = self.limit(queue, id, now) => {
                (KeyStatus::Limited(limit), until)
            }
            _ if lowest_taken.is_none_or(|lowest| lane.top_priority() < lowest) => {
                (KeyStatus::NoWorker, Time::MAX)
            }
            _ if lane_state.place == Place::Suspect => (KeyStatus::Suspect, Time::MAX),
            _ if deferred || self.stopped_by.is_some() => (KeyStatus::Deferred, Time::MAX),
            _ => (KeyStatus::Ready, Time::MAX),
        };
        KeyReport {
            status,
            until: until.finite(),
            owner: self.owner(id),
            lease: lease.map(|lease| LeaseReport {
                worker: &self.workers[lease.worker],
                token: lease.token,
                events: lease.outstanding().len() as u32,
                age: now.since(lease.granted),
                expires_in: lease.expires.since(now).min(lease.ttl),
            }),
            damage: self
                .unlogged_waits
                .get(&id)
                .and_then(|wait| Some(wait.damage.as_ref()?.1.as_str())),
        }
    }
}
