//! Lets leases outlive a stream.
//!
//! A worker whose stream breaks keeps its leases for the grace period. When it reconnects, to the same leader or to
//! a new one, it lists the leases that it still holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::end_lease::EndReason;
use super::fence::Fence;
use super::lane_state::Place;
use super::lease::{Lease, RunEvents};
use super::{ActiveBalancer, Effect, Token, WorkerId, WorkerStatus};
use crate::ledger::{
    Code, EventId, HANDOVER_VERSION, HeldLease, HolderChange, Key, LaneId, LoggedWorker,
    PulledLease, QueueChange, Refusal, StreamNumber, Time, WorkerUid,
};

/// See `Resume` in `worker.proto`.
#[derive(Clone, Debug)]
pub struct Resume {
    pub uid: WorkerUid,
    pub stream: StreamNumber,
    pub leases: Vec<HeldLease>,
}

impl ActiveBalancer<'_> {
    /// Whether the workers and pulls that may hold leases are logged.
    pub(super) fn logs_holders(&self) -> bool {
        self.context.version >= HANDOVER_VERSION && !self.queue.settings().grace().is_zero()
    }

    pub(super) fn log_holders(&mut self, change: HolderChange) {
        self.propose(QueueChange::Holders(change));
    }

    /// Logs the lease of a pull, with these events and the attempt number of the first.
    pub(super) fn log_pulled(&mut self, lease: &Lease, ids: Vec<EventId>, attempt: u32) {
        let key = self.queue.lanes()[lease.lane].key().as_str().to_owned();
        let held = HeldLease { key, token: lease.token.0, ids, attempt };
        self.log_holders(HolderChange::Pulled(PulledLease { lease: held, ttl: lease.ttl }));
    }

    /// Logs that a lease was taken away, in case its worker lists it to a later leader.
    pub(super) fn log_taken_away(&mut self, lease: &Lease) {
        if self.logs_holders() && self.state.workers[lease.worker].resumes && lease.sent > 0 {
            let change = QueueChange::Holders(HolderChange::TakenAway(lease.token.0));
            self.state.lane_states[lease.lane].pending_batch = self.propose(change);
        }
    }

    /// Updates every worker's grace period, after a change to the settings or the ledger's version.
    pub(super) fn update_graces(&mut self) {
        self.log_maybe_sent();
        for id in self.state.select_workers(|it| it.streaming && it.status != WorkerStatus::Gone) {
            let before = self.state.workers[id].announced_grace();
            self.register(id);
            let grace = self.state.workers[id].announced_grace();
            if grace != before {
                self.effect(Effect::Grace(id, grace));
            }
        }
    }

    /// Sets a streaming worker's grace period, and logs the worker. It is sent nothing more until that record is
    /// applied.
    pub(super) fn register(&mut self, id: WorkerId) {
        let (worker, grace) = (&mut self.state.workers[id], self.queue.settings().grace());
        // The worker relies on the grace that it was told, and may not learn of a shorter one in time.
        worker.grace = worker.grace.max(grace);
        if !worker.resumes {
            let ttl = self.queue.settings().lease_timeout;
            let timeout = if grace.is_zero() { ttl } else { grace.min(ttl) };
            worker.heartbeat_timeout = Some(worker.heartbeat_timeout.unwrap_or(ttl).min(timeout));
            worker.heard_from(self.now);
        }
        let entry = LoggedWorker { stream: worker.stream, grace: worker.grace };
        // A stream without a name takes no leases. It only watches for ready keys on behalf of a waiting pull.
        let holds_leases = !worker.name.is_empty() && !worker.grace.is_zero();
        if !holds_leases || self.context.version < HANDOVER_VERSION || worker.logged == Some(entry)
        {
            return;
        }
        // No other leader has this token, so a uid that contains it is unique.
        let generated =
            u128::from(self.context.tokens.start) << 64 | u128::from(self.state.generated_uids);
        let uid = *worker.uid.get_or_insert(WorkerUid(generated));
        self.state.generated_uids += 1;
        (worker.logged, worker.logged_batch) = (Some(entry), self.context.draft.sequence());
        self.log_holders(HolderChange::Joined(uid, entry));
    }

    /// Refuses a hello that arrives after a later one from the same worker. Its outdated list would end leases that
    /// the worker is running.
    pub(super) fn check_order(&self, resume: &Resume) -> Result<(), Refusal> {
        let here = self.state.by_uid.get(&resume.uid).map(|id| self.state.workers[*id].stream);
        let logged = self.queue.holders().workers.get(&resume.uid).map(|worker| worker.stream);
        if here.max(logged).is_some_and(|latest| resume.stream <= latest) {
            let message =
                "this worker has opened a later stream: raise `Resume.stream` with each one";
            return Err(Refusal::new(Code::Unavailable, message));
        }
        Ok(())
    }

    /// Keeps the leases that a reconnecting worker lists, and ends its others. Returns the listed tokens that are
    /// no longer valid.
    pub(super) fn resume(&mut self, id: WorkerId, resume: Resume) -> Vec<Token> {
        let Resume { uid, stream, leases } = resume;
        self.state.by_uid.insert(uid, id);
        let former =
            self.state.takeover.as_mut().and_then(|it| Arc::make_mut(&mut it.absent).remove(&uid));
        let worker = &mut self.state.workers[id];
        (worker.uid, worker.stream, worker.resumes) = (Some(uid), stream, true);
        worker.grace = worker.grace.max(former.map(|it| it.grace).unwrap_or_default());
        self.register(id);

        if self.state.workers[id].asked_to_drain {
            self.effect(Effect::Drain(id));
            self.drain(id);
        }

        let named: BTreeMap<_, _> = leases.into_iter().map(|it| (Token(it.token), it)).collect();
        let unnamed = |lease: &Lease| lease.worker == id && !named.contains_key(&lease.token);
        // Without a grace period the worker has discarded its unsent reports, so it may have handled leases that it
        // does not list.
        let dropped_reports = self.state.workers[id].grace.is_zero();
        for at in self.state.leases.select(unnamed) {
            self.end_lease(
                at,
                if dropped_reports { EndReason::Evicted } else { EndReason::Unstarted },
            );
        }
        for (_, token) in self.state.fences.held_by(id) {
            if !named.contains_key(&token) {
                self.lift_fence(token);
            }
        }

        let mut lost = named;
        lost.retain(|_, held| !self.resume_lease(id, held, former.is_some()));
        let worker = &mut self.state.workers[id];
        worker.reported_inbox = worker.inbox;
        lost.into_keys().collect()
    }

    /// Resumes one lease, and returns whether the worker may keep it. `awaited` is whether this leader's takeover
    /// was waiting for the worker.
    fn resume_lease(&mut self, id: WorkerId, held: &HeldLease, awaited: bool) -> bool {
        let token = Token(held.token);
        if let Some(at) = self.valid_lease(&held.key, token) {
            return self.state.leases[at].worker == id && self.keep_started(at, held);
        }
        if let Some((_, fence)) = self.state.fences.get(token) {
            return fence.finished;
        }
        let unsent =
            self.state.leases.find(token).is_some() || token.0 >= self.context.tokens.start;
        let grace = self.state.workers[id].grace;
        if unsent || grace.is_zero() {
            return false;
        }
        let takeover = self.state.takeover.as_ref().filter(|it| awaited && token < it.first_token);
        let (inherited, first_id) = (takeover.is_some(), takeover.map(|it| it.first_id));
        let Some(lane) = self.lane_of(held) else {
            // The event has no key, and the worker gave no id, so its lane is unknown.
            self.state.takeover.iter_mut().for_each(|it| it.unnamed |= inherited);
            first_id.into_iter().for_each(|first_id| self.mark_maybe_sent_below(first_id));
            return false;
        };
        let ttl = self.queue.settings().lease_timeout.max(grace);
        let was_taken_away = self.queue.holders().taken_away.contains(&token.0);
        if inherited && !was_taken_away && self.adopt(id, lane, held, ttl).is_some() {
            return true;
        }
        // If the server did not end the lease and its events are gone, the worker's own ack must have arrived.
        let pending =
            |id: &EventId| self.queue.lanes()[lane].contains(*id) || self.is_dead_letter(*id);
        let was_left_alone = match inherited {
            _ if was_taken_away => false,
            true => held.ids.iter().all(|id| *id >= self.queue.holders().doubtful_below),
            false => token > self.state.last_taken_away,
        };
        let finished = was_left_alone && !held.ids.is_empty() && !held.ids.iter().any(pending);
        if let Some(first_id) = first_id.filter(|_| !finished) {
            self.log_given_up(lane, held, first_id);
        }
        let until = if inherited { self.now + grace } else { self.now };
        self.add_fence(lane, token, Fence { finished, ..self.fence_for(id, held, until) });
        self.place(lane);
        finished
    }

    /// Shortens a lease to the events that its worker has started, and renews it.
    fn keep_started(&mut self, at: u32, held: &HeldLease) -> bool {
        let Some(count) = held.ids.last().and_then(|last| self.count_through(at, *last)) else {
            self.end_lease(at, EndReason::Evicted);
            return false;
        };
        let lease = &mut self.state.leases[at];
        if count <= lease.acked {
            // The worker's ack arrived, and it had started nothing after that.
            let (lane, token, id) = (lease.lane, lease.token, lease.worker);
            let fence = Fence { finished: true, ..self.fence_for(id, held, self.now) };
            self.add_fence(lane, token, fence);
            self.end_lease(at, EndReason::Unstarted);
            return true;
        }
        (lease.sent, lease.expires) = (count, self.now + lease.ttl);
        self.truncate_lease(at, 0);
        true
    }

    /// Recreates a lease that an earlier leader granted, if its unfinished events are still first in their lane.
    pub(super) fn adopt(
        &mut self,
        id: WorkerId,
        lane: LaneId,
        held: &HeldLease,
        ttl: Duration,
    ) -> Option<u32> {
        let (lane_state, it) = (self.state.lane_states[lane], &self.queue.lanes()[lane]);
        let (finished, rest) = held.ids.split_at(held.ids.iter().position(|id| it.contains(*id))?);
        let mut events = it.events(self.queue.settings().order);
        let run = rest.iter().map(|id| events.pass_event(*id).map(|(it, slot)| (it, slot.size())));
        let run = run.collect::<Option<RunEvents>>()?;
        // If the event has failed since, the old leader had ended the lease.
        let failures =
            it.retry_state().filter(|it| it.event == run[0].0).map_or(0, |it| it.failures);
        let attempt = if finished.is_empty() { held.attempt } else { 1 };
        let changing =
            lane_state.pending_batch > self.context.applied || self.state.jobs.is_purging();
        // The old leader had also ended it if one of its events is a dead letter.
        let has_dead_letter = finished.iter().any(|id| self.is_dead_letter(*id));
        let claimed_since = it.claims().is_some_and(|claims| claims.last_token() > held.token);
        if changing || has_dead_letter || claimed_since || failures.saturating_add(1) != attempt {
            return None;
        }
        let (token, taken) = (Token(held.token), it.taken().is_some());
        if let Place::Leased(other) = lane_state.place {
            if token < self.state.leases[other].token {
                return None;
            }
            self.end_lease(other, EndReason::Withdrawn);
        }
        let lease = Lease {
            expires: self.now + ttl,
            progress: self.now,
            sent: run.len(),
            trimmed: finished.iter().copied().min().zip(finished.iter().copied().max()),
            taken,
            truncated: true,
            ..Lease::new(lane, token, id, ttl, self.now, run)
        };
        self.state.workers[id].add_to_inbox(&lease.run);
        Some(self.start_lease(lease))
    }

    pub(super) fn lane_of(&mut self, held: &HeldLease) -> Option<LaneId> {
        let key = match (held.key.as_str(), held.ids.first()) {
            ("", None) => return None,
            (key, id) => Key::of(key, id.copied().unwrap_or_default()),
        };
        Some(self.open_lane(key))
    }

    pub(super) fn fence_for(&self, holder: WorkerId, held: &HeldLease, until: Time) -> Fence {
        let last = held.ids.last().copied().unwrap_or_default();
        Fence { holder, until, last, finished: false, logged: false }
    }
}
