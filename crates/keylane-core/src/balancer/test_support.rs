//! Checks that a balancer is consistent. Tests call this after every step.

use std::collections::BTreeSet;

use super::Balancer;
use super::lane_state::{LaneState, Place};
use super::lease::{Lease, Leases};
use crate::ledger::{LaneId, Queue, TenantId, Time};
use crate::limits::TOP_PRIORITY;

impl Balancer {
    /// Panics unless every list, count and lease agrees with the ledger.
    pub fn check_invariants(&self, queue: &Queue, applied: u64, now: Time) {
        assert_eq!(self.counters.sweep_wakes, 0, "the sweep had to wake a lane");
        let count = |place: Place| {
            self.lane_states.iter().filter(|(_, lane_state)| lane_state.place == place).count()
        };
        let mut lists = vec![(&self.idle, Place::Idle), (&self.suspects, Place::Suspect)];
        lists.extend(
            (0..=TOP_PRIORITY).map(|priority| (self.ready.list(priority), Place::Ready(priority))),
        );
        for (list, place) in lists {
            assert!(list.iter(&self.lane_states).all(|lane| self.lane_states[lane].place == place));
            assert_eq!(
                (list.iter(&self.lane_states).count(), list.count()),
                (count(place), count(place)),
                "{place:?}"
            );
        }
        let timed = self.lane_states.iter().filter(|(_, lane_state)| {
            lane_state.place == Place::Waiting && lane_state.time != Time::MAX
        });
        assert_eq!(
            timed.map(|(lane, lane_state)| (lane_state.time, lane)).collect::<BTreeSet<_>>(),
            self.wakeups
        );
        self.check_tenants(queue, now);

        for (id, lane) in queue.lanes().iter() {
            assert!(
                !self.is_misplaced(queue, id, applied, now),
                "{lane:?} stands at {:?}",
                self.lane_states[id]
            );
        }
        for (id, lane_state) in self.lane_states.iter() {
            assert!(
                queue.lanes().get(id).is_some()
                    || (lane_state.place == Place::Nowhere && lane_state.owner.is_none())
            );
            if let Place::Leased(at) = lane_state.place {
                assert_eq!(self.leases[at].lane, id);
            }
        }
        for (&(lane, token), fence) in &self.fences.by_lane {
            assert!(queue.lanes().get(lane).is_some() && self.workers.get(fence.holder).is_some());
            assert_eq!(self.leases.find(token), None);
        }
        for lease in self.leases.iter() {
            assert_eq!(
                Some(self.lane_states[lease.lane].place),
                self.leases.find(lease.token).map(Place::Leased)
            );
            let mut pending =
                queue.lanes()[lease.lane].events(queue.settings().order).map(|(event, _)| event);
            let last = lease.run.last().expect("a lease has events").0;
            assert!(
                pending.any(|event| event == last),
                "{lease:?} has an event that its lane has not"
            );
        }
        let with_room: BTreeSet<_> = self.workers.with_room().map(|(id, _)| id).collect();
        let busy = self.workers.busy();
        for (id, worker) in self.workers.iter() {
            assert_eq!(with_room.contains(&id), worker.has_room(queue.settings().inbox_target));
            assert_eq!(busy.contains(&id), worker.is_busy());
            let held = || self.leases.iter().filter(|lease| lease.worker == id);
            assert_eq!(worker.leases as usize, held().count());
            assert_eq!(
                worker.inbox as usize,
                held().map(|lease| lease.run.len() - lease.acked).sum::<usize>()
            );
            let bytes = held().flat_map(|lease| {
                lease.run[lease.acked..].iter().map(|(_, size)| *size).chain([lease.head_bytes])
            });
            assert_eq!(worker.inbox_bytes, bytes.map(|size| size as usize).sum::<usize>());
            assert_eq!(worker.classes.iter().sum::<u32>(), worker.leases);
            assert_eq!(worker.critical as usize, held().filter(|lease| lease.critical).count());
            assert_eq!(
                worker.suspects.len(),
                held().filter(|lease| lease.isolation_limit.is_some()).count()
            );
            assert_eq!(
                worker.assigned as usize,
                self.lane_states
                    .iter()
                    .filter(|(_, lane_state)| lane_state.owner == Some(id))
                    .count()
            );
            assert_eq!(worker.fences as usize, self.fences.held_by(id).len());
            assert!(!worker.is_unused(), "{worker:?} is still known");
            // An allowance can be cut below what has been sent, and so can the credit of a worker that resumes.
            assert!(worker.inbox <= worker.max_inbox || worker.share.is_some() || worker.resumes);
            assert!(worker.outgoing.is_empty());
        }
    }

    /// A tenant with ready lanes has a head unless it is at a limit, and its counts agree with its lanes.
    fn check_tenants(&self, queue: &Queue, now: Time) {
        let (lanes, mut queued, mut heads) = (queue.lanes(), 0, (0, 0));
        let count = |test: &dyn Fn(LaneId, &LaneState) -> bool| {
            self.lane_states.iter().filter(|(lane, state)| test(*lane, state)).count()
        };
        assert_eq!(self.busy_keys as usize, count(&|_, state| state.busy));
        assert!(self.leases.iter().all(|lease| self.lane_states[lease.lane].busy));
        for id in (0..lanes.tenants().bound() as u32).map(TenantId) {
            let Some(tenant) = self.tenants.get(lanes, id) else { continue };
            let is_own = |lane| lanes.tenants().of(lane) == Some(id);
            assert_eq!(tenant.busy as usize, count(&|lane, state| is_own(lane) && state.busy));
            let is_queued = |state: &LaneState| matches!(state.place, Place::Queued(_));
            assert_eq!(tenant.queued(), count(&|lane, state| is_own(lane) && is_queued(state)));
            let reserved = self.leases.iter().filter(|lease| is_own(lease.lane));
            assert_eq!(
                tenant.pacing.as_ref().map_or(0, |pacing| pacing.bucket.reserved),
                reserved.map(|lease| lease.reservation.of_tenant).sum::<u32>()
            );
            for ready in &tenant.ready {
                assert_eq!(ready.head.is_none(), tenant.is_blocked);
                let Some((lane, weight)) = ready.head else { continue };
                assert_eq!(self.lane_states[lane].place, Place::Ready(ready.priority));
                heads = (heads.0 + 1, heads.1 + u64::from(weight));
            }
            let wakes = tenant.pacing.as_ref().is_some_and(|pacing| pacing.wakeup.is_some());
            let is_stuck = tenant.is_blocked && self.tenant_room(queue, id, now).is_ok() && !wakes;
            assert!(!is_stuck || tenant.queued() == 0 || self.placing.is_due(), "{id:?} is stuck");
            queued += if tenant.is_blocked { 0 } else { tenant.queued() };
        }
        assert_eq!((self.tenants.queued, self.tenants.heads), (queued, heads));
    }
}

impl Leases {
    fn iter(&self) -> impl Iterator<Item = &Lease> {
        self.table.iter().map(|(_, lease)| lease)
    }
}
