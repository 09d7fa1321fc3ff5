//! Operators' commands for a queue, a key or a worker.

use super::end_lease::EndReason;
use super::lane_state::Place;
use super::{ActiveBalancer, Effect, KeyStatus, Note, WorkerId};
use crate::batch::Bodies;
use crate::ledger::{Code, Key, LaneChange, LaneId, QueueChange, Refusal, TenantSetting};

impl ActiveBalancer<'_> {
    /// Proposes a change to a key, as the last record of the next batch. If the change removes the leased events or
    /// their state, the lease is ended first.
    pub fn change_key(&mut self, key: &str, change: LaneChange<'_>) {
        let lane = self.open_lane(Key::Named(key));
        let ends_lease = match &change {
            LaneChange::DeadLetter { events, .. } => !events.is_empty(),
            other => matches!(other, LaneChange::Skip | LaneChange::Purge | LaneChange::ClearState),
        };
        if ends_lease {
            if let Place::Leased(at) = self.state.lane_states[lane].place {
                self.end_lease(at, EndReason::Revoked);
            }
            self.state.lane_states[lane].returning = false;
        }
        if change == LaneChange::Resume {
            self.retry_damaged(|it| it == lane);
        }
        self.change_lane(lane, change);
        self.place(lane);
    }

    /// Proposes to skip a key's first event, if it has this external id. The record names the event, so it skips
    /// nothing else if that event is finished before the record is applied.
    pub fn skip_event(&mut self, key: &str, external_id: u64) {
        let lane = self.open_lane(Key::Named(key));
        let (lane, id) = (&self.queue.lanes()[lane], self.queue.local_id(key, external_id));
        let first = lane.events(self.queue.settings().order).next().map(|(event, _)| event);
        let events = first.into_iter().filter(|event| event.id == id).collect();
        let reason = lane.skip_reason();
        self.change_key(key, LaneChange::DeadLetter { events, reason: &reason, failed: false });
    }

    /// Proposes a new body for a key's first event, as the last record of the next batch. The event must have this
    /// external id.
    pub fn replace_event(
        &mut self,
        key: &str,
        external_id: u64,
        body: Bodies,
    ) -> Result<(), Refusal> {
        let (lane, event) = self.queue.find_first(key, external_id)?;
        self.check_not_running(lane)?;
        self.retry_damaged(|it| it == lane);
        let size = body.body_at(0).len() as u32;
        self.state.lane_states[lane].pending_batch =
            self.propose(QueueChange::ReplaceBody { key, id: event.id, size });
        self.context.draft.add_bodies(body);
        self.place(lane);
        Ok(())
    }

    /// Checks that no handler can have a lane's first event. Its ack would finish the event with the old payload.
    fn check_not_running(&self, id: LaneId) -> Result<(), Refusal> {
        let (lane, key) = (&self.queue.lanes()[id], self.queue.lanes()[id].key().as_str());
        let status = match self.state.lane_states[id].place {
            Place::Leased(_) => Some(KeyStatus::Leased),
            _ => self.state.blocked_by(self.queue, id, lane, self.now).map(|(status, _)| status),
        };
        match status {
            Some(KeyStatus::Leased | KeyStatus::InFlight | KeyStatus::Handover) => {
                Err(Refusal::invalid(format!(
                    "key {key:?} is in a handler, which has the old payload: try again once it is held, or pause the \
                     queue and wait for the handler to end"
                )))
            }
            Some(KeyStatus::Held) => Ok(()),
            _ if self.now < self.state.opens_at(self.queue) => {
                let message = format!(
                    "the server has just taken over, and a worker may still be running key {key:?}: try again"
                );
                Err(Refusal::new(Code::Unavailable, message))
            }
            _ => Ok(()),
        }
    }

    /// Proposes a change to the queue, as the last record of the next batch.
    pub fn change_queue(&mut self, change: QueueChange<'_>) {
        match &change {
            QueueChange::Delete => {
                self.revoke_all();
                self.state.pending_batch = self.context.draft.sequence();
            }
            QueueChange::Pause(false) => self.end_throttle(None),
            QueueChange::Tenant(name, changes)
                if changes.contains(&TenantSetting::Paused(false)) =>
            {
                self.end_throttle(Some(name))
            }
            _ => {}
        }
        self.propose(change);
    }

    pub fn move_key(&mut self, key: &str, name: &str) -> Result<(), Refusal> {
        let named = self.workers_named(name)?;
        let eligible = named
            .into_iter()
            .find(|id| self.state.workers[*id].status == super::WorkerStatus::Active);
        let worker = eligible.ok_or_else(|| {
            Refusal::invalid(format!("worker {name:?} takes no keys now: pick an active one"))
        })?;
        let lane = self.open_lane(Key::Named(key));
        self.assign(lane, Some(worker));
        self.note(Note::MOVED, Some(lane), Some(worker), "an operator moved it");
        self.place(lane);
        Ok(())
    }

    pub fn drain_workers(&mut self, name: &str) -> Result<(), Refusal> {
        for worker in self.workers_named(name)? {
            self.state.workers[worker].asked_to_drain = true;
            self.effect(Effect::Drain(worker));
            self.drain(worker);
        }
        Ok(())
    }

    pub fn evict_workers(&mut self, name: &str) -> Result<(), Refusal> {
        self.workers_named(name)?
            .into_iter()
            .for_each(|worker| self.evict(worker, "an operator evicted it"));
        Ok(())
    }

    fn workers_named(&self, name: &str) -> Result<Vec<WorkerId>, Refusal> {
        let named = self.state.select_workers(|it| it.name == name && !name.is_empty());
        if named.is_empty() {
            let message = format!(
                "queue {:?} has no worker {name:?}: see `keylane workers`",
                self.queue.name()
            );
            return Err(Refusal::new(Code::NotFound, message));
        }
        Ok(named)
    }

    pub(super) fn retry_damaged(&mut self, chosen: impl Fn(LaneId) -> bool) {
        let damaged = self
            .state
            .unlogged_waits
            .iter()
            .filter(|(lane, wait)| wait.damage.is_some() && chosen(**lane));
        for lane in damaged.map(|(lane, _)| *lane).collect::<Vec<_>>() {
            self.state.unlogged_waits.remove(&lane);
            self.place(lane);
        }
    }
}
