//! Decides when a key of a growing queue stops being served by its old partition, and when it may leave that.
//!
//! A key leaves only while no handler can be running it, and nothing that it has emitted could be overtaken.

use std::time::Duration;

use compact_str::CompactString;

use super::lane_state::{Place, Transit};
use super::mover::Step;
use super::{ActiveBalancer, Balancer};
use crate::ledger::{Emitter, EventId, Key, LaneId, Queue, QueueChange, Time};
use crate::routing;

/// The set of emitters is rebuilt after this time, and later still if the outbox is large.
const EMITTERS_AGE: Duration = Duration::from_millis(20);

/// Where the events and timers of a key are, after its partition has been sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    /// Only its new partition has any.
    Gone,
    /// Its oldest are here, and cannot leave now.
    Here,
    /// They are about to leave, or on their way.
    Moving,
}

impl Balancer {
    /// Why a key may not leave now, as the end of a sentence about it.
    pub(super) fn reason_to_stay(
        &self,
        queue: &Queue,
        key: &str,
        now: Time,
    ) -> Option<&'static str> {
        if let Some(id) = queue.lanes().find(Key::Named(key)) {
            let until = self.fences.until(id).max(queue.claimed_until(&queue.lanes()[id]));
            if matches!(self.lane_states[id].place, Place::Leased(_)) || until > Some(now) {
                return Some("is in a handler");
            } else if self.is_damaged(id) {
                return Some("has a payload that cannot be read");
            }
        }
        let emitters = &self.mover.emitters.0;
        if !emitters.is_empty() && Emitter::of(key).is_some_and(|it| emitters.contains(&it)) {
            return Some("has emitted events that are still in the outbox");
        }
        self.uses_concurrency(queue, key)
            .then_some("has a tenant with a concurrency, and a running handler")
    }

    fn is_damaged(&self, lane: LaneId) -> bool {
        self.unlogged_waits.get(&lane).is_some_and(|wait| wait.damage.is_some())
    }

    /// Whether a key's tenant counts running handlers here, which the child would not know of.
    pub(super) fn uses_concurrency(&self, queue: &Queue, key: &str) -> bool {
        queue.lanes().tenants().find(routing::tenant(key)).is_some_and(|id| {
            queue.tenant_settings(Some(id)).concurrency.is_some()
                && self.busy_keys_of(queue.lanes(), id) > 0
        })
    }
}

impl ActiveBalancer<'_> {
    /// Finds out where a key is, and makes it leave as soon as it can.
    pub fn find_leaving_key(&mut self, key: &str) -> Whereabouts {
        let Some(split) = self.queue.split().filter(|_| self.queue.is_leaving(key)) else {
            return Whereabouts::Gone;
        };
        let index = self.queue.home_of(key, split.count);
        let is_planned = self.state.mover.children.get(&index).is_some_and(|child| {
            matches!(&child.step, Step::Reading(plan) | Step::Packing(plan) if plan.lists(key))
        });
        let is_packed =
            self.parcel_for(index).is_some_and(|it| it.keys.iter().any(|it| it.key == key));
        if is_planned || is_packed {
            return Whereabouts::Moving;
        }
        let (is_whole, lane) =
            (!split.partly_packed.contains(key), self.queue.lanes().find(Key::Named(key)));
        let stays =
            self.state.reason_to_stay(self.queue, key, self.now).is_some() || !self.may_pack();
        if !self.queue.has_key(key) && !self.has_pending_change(key) {
            return Whereabouts::Gone;
        }
        self.hurry(key);
        match (stays && is_whole) || lane.is_some_and(|lane| self.state.is_damaged(lane)) {
            true => Whereabouts::Here,
            false => Whereabouts::Moving,
        }
    }

    /// Stops serving a key that is leaving, and puts it ahead of the scan.
    pub(super) fn hurry(&mut self, key: &str) {
        let Some(split) = self.queue.split() else { return };
        let child =
            self.state.mover.children.entry(self.queue.home_of(key, split.count)).or_default();
        child.selection.add_urgent(key);
        if child.error.is_none() {
            child.not_before = Time::ZERO;
        }
        self.state.mover.next_wake = Some(self.now);
        self.stop_serving(key);
    }

    /// Called before a lane is leased. Returns true if it must wait for its new partition instead.
    pub(super) fn must_leave_first(&mut self, id: LaneId) -> bool {
        let (lane, Some(split)) = (&self.queue.lanes()[id], self.queue.split()) else {
            return false;
        };
        let key = CompactString::from(lane.key().as_str());
        let Some(seal) = split.seal.as_ref().filter(|_| self.queue.is_leaving(&key)) else {
            return false;
        };
        // Two partitions would each allow a tenant its whole limit.
        let settings = self.queue.tenant_settings(self.queue.lanes().tenants().of(id));
        let must_leave = settings.rate.is_some()
            || settings.concurrency.is_some()
            // The child may have a timer that replaces such an event.
            || lane.timer_marks(EventId(0)).next().is_some()
            || split.partly_packed.contains(&key)
            || self.queue.external_token(self.context.tokens.start) >= seal.floor.token;
        let child = self.state.mover.children.get(&self.queue.home_of(&key, split.count));
        if must_leave && child.is_some_and(|child| child.selection.leaves_to_scan(id)) {
            self.state.lane_states[id].transit = Transit::Parked;
        } else if must_leave {
            self.hurry(&key);
        }
        must_leave
    }

    /// Notes that an ack of this key has emitted events or set timers.
    pub fn note_emitter(&mut self, key: &str) {
        if self.queue.is_leaving(key) {
            self.state.mover.emitters.0.extend(Emitter::of(key));
            // Such a timer cancels the child's of its name. See `cancel_in_child`.
            if self.queue.timers().has_key(key) {
                self.hurry(key);
            }
        }
    }

    /// Makes an ack's cancel reach a timer that has been set since the seal. The key's next handler runs in the
    /// child, after the cancel has arrived, so that a timer which it sets is safe.
    pub(super) fn cancel_in_child(&mut self, key: &str, name: &str) {
        if self.queue.is_leaving(key) {
            self.propose(QueueChange::CancelInChild { key, name });
            self.hurry(key);
        }
    }

    pub(super) fn stop_serving(&mut self, key: &str) {
        let Some(lane) = self.queue.lanes().find(Key::Named(key)) else { return };
        self.fit_lane_states();
        if std::mem::replace(&mut self.state.lane_states[lane].transit, Transit::Leaving)
            != Transit::Leaving
        {
            self.place(lane);
        }
    }

    /// A new leader does not know the leases until its wait for the workers is over.
    pub(super) fn may_pack(&self) -> bool {
        self.state.obstacle_of_takeover(self.queue, self.now).is_none()
            && !self.state.is_recounting
            && self.state.pending_batch <= self.context.applied
    }

    fn has_pending_change(&self, key: &str) -> bool {
        let lane = self.queue.lanes().find(Key::Named(key));
        lane.is_some_and(|lane| self.state.lane_states[lane].pending_batch > self.context.applied)
    }

    pub(super) fn can_leave(&self, key: &str) -> bool {
        !self.has_pending_change(key)
            && self.state.reason_to_stay(self.queue, key, self.now).is_none()
    }

    pub(super) fn review_emitters(&mut self) {
        if self.now < self.state.mover.emitters.1 {
            return;
        }
        let (outbox, partition) = (self.queue.outbox(), self.queue.partition());
        let events = outbox.targets().values().flat_map(|backlog| backlog.iter());
        let leaves = |emitter: &Emitter| emitter.home(partition.count()) != partition.index();
        let emitters = events.filter_map(|event| event.emitter).filter(leaves).collect();
        let age = EMITTERS_AGE + Duration::from_micros(outbox.size().events);
        self.state.mover.emitters = (emitters, self.now + age);
    }
}
