//! The balancer's record of one worker, and the rules for how many more events its inbox may take.

use std::collections::VecDeque;
use std::time::Duration;

use super::allowance::SharedWorker;
use super::lane_state::PriorityLists;
use super::lease::Class;
use super::throughput::Throughput;
use super::{BatchSize, Pull, Run};
use crate::ledger::{EventRef, LoggedWorker, StreamNumber, Time, WorkerUid};
use crate::limits::{INBOX_BYTES, INBOX_EVENTS, RESPONSE_BYTES};
use crate::reply_budget::Unread;

slotmap::new_key_type! {
    /// Identifies a worker within one balancer. An id is never reused.
    pub struct WorkerId;
}

/// Described in `admin.proto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkerStatus {
    #[default]
    Active,
    Draining,
    Silent,
    Gone,
}

/// A sort key: the worker with the lowest value gets the next key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Load {
    fullness: u64,
    /// Ties go to the worker with fewer assigned keys.
    assigned: u64,
}

#[derive(Debug, Default)]
pub struct Worker {
    /// Empty for a worker that pulled without a name. Such a worker gets no assignments, and is removed when its
    /// leases end.
    pub name: String,
    pub status: WorkerStatus,
    pub streaming: bool,
    /// Its number of handlers. If other shards use the worker too, this is only this shard's share, which may be 0.
    pub concurrency: u32,
    pub min_priority: u8,
    /// Events that it has been granted and has not finished.
    pub inbox: u32,
    pub leases: u32,
    /// The number of keys assigned to it.
    pub assigned: u64,
    pub acked: u64,
    pub joined: Time,

    /// It sent a `Resume`, so it follows the handover rules in `worker.proto`.
    pub(super) resumes: bool,
    pub(super) uid: Option<WorkerUid>,
    pub(super) stream: StreamNumber,
    /// How long its leases outlast its stream.
    pub(super) grace: Duration,
    /// The grace that a stream without `Resume` was told. The worker stops all its handlers within this
    /// time after its last confirmed heartbeat. It never rises, so a new value is safe to apply at once.
    pub(super) heartbeat_timeout: Option<Duration>,
    /// Until this time, such a worker may be running any lease that it was sent.
    pub(super) may_run_until: Time,
    /// It has set `max_inbox`, so it accepts runs of several events, extensions and recalls.
    pub(super) prefetches: bool,
    /// The last entry that was logged for it.
    pub(super) logged: Option<LoggedWorker>,
    /// The last batch with a record about it or its leases. It is sent nothing until that batch is applied.
    pub(super) logged_batch: u64,
    /// The server ended its stream or restarted, so its events use no attempt if its leases expire.
    pub(super) ended_by_server: bool,
    /// An operator asked it to drain. The request is repeated when it resumes, because it may have been lost.
    pub(super) asked_to_drain: bool,
    /// Leases that it has lost and may still be running.
    pub(super) fences: u32,
    /// The pass over all lanes that drops its assignments, and the reason for that.
    pub(super) unassigned_by: (u64, &'static str),

    pub(super) batch: BatchSize,
    pub(super) max_inbox: u32,
    pub(super) inbox_bytes: usize,
    /// The bytes of its inbox that are reserved for other shards.
    pub(super) bytes_elsewhere: usize,
    pub(super) share: Option<SharedWorker>,
    pub(super) throughput: Throughput,
    /// When it last finished or failed an event, pulled, or went from idle to busy.
    pub(super) progress: Time,
    /// It has work and has finished nothing for `inbox_target`, so more events would only wait.
    pub(super) stalled: bool,
    pub(super) full_since: Option<Time>,
    /// The size of its inbox when it last reported or was sent events. Expiring leases do not reduce this, so that
    /// the last lease to expire is not mistaken for the only one it had.
    pub(super) reported_inbox: u32,
    /// For each suspect that it holds, the most events that its inbox may have.
    pub(super) suspects: Vec<u32>,
    /// The number of its leases that are critical.
    pub(super) critical: u32,
    /// The number of its leases of each [`Class`].
    pub(super) classes: [u32; 3],
    pub(super) deferred: PriorityLists,
    /// Its open pulls. Grants go to the first one.
    pub(super) pulls: VecDeque<Pull>,

    /// What it has been granted in this dispatch, and roughly its size on the wire.
    pub(super) outgoing: Vec<Run>,
    pub(super) outgoing_bytes: usize,
    /// The bytes of earlier grants that its stream has not taken yet.
    pub(super) unread: Unread,
    /// It has so many unread bytes that it is granted nothing more.
    pub(super) backed_up: bool,
}

impl Worker {
    /// The value of `WorkResponse.grace`.
    pub(super) fn announced_grace(&self) -> Duration {
        self.heartbeat_timeout.unwrap_or(self.grace)
    }

    /// Records a request from the worker, which may count as its last confirmed heartbeat.
    pub(super) fn heard_from(&mut self, now: Time) {
        if let Some(timeout) = self.heartbeat_timeout.filter(|_| !self.grace.is_zero()) {
            self.may_run_until = self.may_run_until.max(now + timeout);
        }
    }

    /// The events per second that it finishes with every handler busy.
    pub fn rate(&self) -> f64 {
        self.throughput.per_handler() * f64::from(self.concurrency.max(1))
    }

    /// Its concurrency over all shards.
    pub fn handlers(&self) -> u32 {
        self.share.as_ref().map_or(self.concurrency, |share| share.concurrency)
    }

    /// Whether other shards may have events in its inbox.
    pub(super) fn shares_inbox(&self) -> bool {
        self.share.as_ref().is_some_and(|share| !share.allowance.alone)
            || self.pulls.front().is_some_and(|pull| pull.has_other_leases)
    }

    /// Whether critical leases occupy all of its handlers.
    pub(super) fn has_only_critical_leases(&self) -> bool {
        self.critical >= self.concurrency.max(1)
    }

    fn max_inbox_bytes(&self) -> usize {
        INBOX_BYTES - self.bytes_elsewhere
    }

    /// How many events its inbox should hold: `target` of work, but at least one for each handler, and at most its
    /// `max_inbox`.
    pub fn capacity(&self, target: Duration) -> u32 {
        if !self.streaming {
            return INBOX_EVENTS;
        }
        if self.stalled {
            return self.concurrency;
        }
        if let Some(share) = &self.share {
            return share.allowance.prefetch.max(self.concurrency);
        }
        ((self.rate() * target.as_secs_f64()) as u32).clamp(self.concurrency, self.max_inbox)
    }

    pub(super) fn releases_lost_leases(&self) -> bool {
        self.resumes && !self.grace.is_zero() && self.status != WorkerStatus::Gone
    }

    /// The number of its handlers that are still running a lost lease.
    fn stuck(&self) -> u32 {
        if self.fences > 0 && self.releases_lost_leases() { self.fences } else { 0 }
    }

    pub(super) fn has_free_handler(&self) -> bool {
        self.leases + self.stuck() < self.concurrency
    }

    /// Whether some of its leases wait for a handler.
    pub(super) fn has_queued_leases(&self) -> bool {
        self.streaming && self.leases > 0 && self.leases + self.stuck() > self.concurrency
    }

    /// Counts events, each with its size, into the inbox. Returns their total size.
    pub(super) fn add_to_inbox(&mut self, events: &[(EventRef, u32)]) -> usize {
        let bytes = events.iter().map(|(_, size)| *size as usize).sum();
        self.inbox += events.len() as u32;
        self.inbox_bytes += bytes;
        bytes
    }

    pub(super) fn remove_from_inbox(&mut self, events: &[(EventRef, u32)]) {
        self.inbox -= events.len() as u32;
        self.inbox_bytes -= events.iter().map(|(_, size)| *size as usize).sum::<usize>();
    }

    pub(super) fn measure(&mut self, now: Time, target: Duration) {
        self.throughput.advance(now, self.leases.min(self.concurrency.max(1)), target);
        self.stalled = self.leases > 0 && self.progress + target <= now;
    }

    /// Whether a tick could change anything about it.
    pub(super) fn is_busy(&self) -> bool {
        self.leases > 0 || self.stalled || self.full_since.is_some()
    }

    pub(super) fn progressed(&mut self, now: Time) {
        (self.progress, self.stalled) = (now, false);
    }

    /// Whether it can be removed: it has left or is anonymous, and no lease, fence, assignment or pull refers to
    /// it.
    pub(super) fn is_unused(&self) -> bool {
        (self.status == WorkerStatus::Gone || (self.name.is_empty() && !self.streaming))
            && (self.leases, self.fences, self.assigned) == (0, 0, 0)
            && self.pulls.is_empty()
    }

    /// Whether it is active and can receive events, regardless of room.
    pub(super) fn is_listening(&self) -> bool {
        self.status == WorkerStatus::Active && (self.streaming || !self.pulls.is_empty())
    }

    /// How many more events its hard limits allow, regardless of its speed.
    pub(super) fn credit(&self) -> u32 {
        let limit = self.suspects.iter().copied().fold(self.max_inbox, u32::min);
        let bytes_left =
            !self.streaming || (self.inbox_bytes < self.max_inbox_bytes() && !self.backed_up);
        let eligible = self.is_listening() && self.stuck() < self.handlers().max(1);
        if eligible && bytes_left { limit.saturating_sub(self.inbox) } else { 0 }
    }

    /// The credit that extensions may use. They can be granted before new leases, so they must leave an event for
    /// each free handler.
    pub(super) fn spare_credit(&self) -> u32 {
        if self.inbox_bytes >= self.max_inbox_bytes() / 2 {
            return 0;
        }
        self.credit().saturating_sub(self.concurrency.saturating_sub(self.leases))
    }

    /// Whether it may be granted another lease now.
    pub(super) fn has_room(&self, target: Duration) -> bool {
        self.credit() > 0
            && (!self.streaming
                || self.has_free_handler()
                // A batch handler's next call starts when the last returns, so the keys for it must have arrived by
                // then.
                || (self.batch.keys > 1 && self.leases + self.stuck() < 2 * self.concurrency)
                || (self.inbox < self.capacity(target) && !self.has_only_critical_leases()))
    }

    /// Whether it can start a paced lane without much delay. Unless `all_are_paced`, other lanes keep its inbox full,
    /// so it may never have a free handler. It then gets a paced lease for each handler, to start first.
    pub(super) fn takes_paced(&self, all_are_paced: bool) -> bool {
        !self.streaming
            || self.has_free_handler()
            || (!all_are_paced && self.classes[Class::Paced as usize] < self.handlers())
    }

    /// Whether a new lease should overtake those that wait in its inbox.
    pub(super) fn starts_first(&self, class: Class) -> bool {
        let bulk = self.classes[Class::Bulk as usize];
        let is_crowded = bulk > 0 || self.share.as_ref().is_some_and(|it| it.allowance.crowded);
        let overtakes = match class {
            Class::Plain => is_crowded && self.leases - bulk < self.handlers(),
            Class::Bulk => false,
            Class::Paced => true,
        };
        overtakes && self.prefetches && !self.has_free_handler()
    }

    /// The most events of one key to have in its inbox: what one handler does in `target`.
    pub(super) fn run_length(&self, target: Duration) -> u32 {
        match self.pulls.front() {
            Some(pull) => pull.max_events_per_key,
            None if !self.prefetches => 1,
            None => ((self.throughput.per_handler() * target.as_secs_f64()) as u32).max(1),
        }
    }

    /// The events that one more run may take, leaving one for each free handler.
    pub(super) fn room(&self, target: Duration) -> u32 {
        let reserved = self.inbox + self.concurrency.saturating_sub(self.leases + 1);
        self.capacity(target).saturating_sub(reserved).max(1).min(self.credit())
    }

    /// The bytes that one more run may take, beyond its first event.
    pub(super) fn room_bytes(&self) -> usize {
        if self.streaming {
            RESPONSE_BYTES
        } else {
            RESPONSE_BYTES.saturating_sub(self.outgoing_bytes)
        }
    }

    pub(super) fn load(&self, target: Duration) -> Load {
        let (used, size) = match self.pulls.front() {
            Some(pull) => (self.outgoing.len() as u32, pull.max_keys),
            None => (self.inbox, self.capacity(target)),
        };
        // Prefer a worker with a free handler, because it starts the key at once however full its inbox is.
        let queued = u64::from(self.streaming && !self.has_free_handler()) << 32;
        let fullness = queued + (u64::from(used) << 16) / u64::from(size.max(1));
        Load { fullness, assigned: self.assigned }
    }

    /// Removes the limit that one suspect put on the inbox.
    pub(super) fn lift_isolation(&mut self, isolation_limit: Option<u32>) {
        if let Some(at) = self.suspects.iter().position(|it| Some(*it) == isolation_limit) {
            self.suspects.swap_remove(at);
        }
    }
}
