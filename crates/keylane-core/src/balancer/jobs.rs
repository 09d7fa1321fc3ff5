//! Jobs: operators' commands that can affect millions of lanes or dead letters.
//!
//! Applying one record for all of them would stall every replica for seconds. So a job logs one slice at a time,
//! and starts each slice when the previous one is applied.

use std::collections::VecDeque;

use super::end_lease::EndReason;
use super::rescan::SLICE;
use super::{ActiveBalancer, Effect};
use crate::ledger::{
    Code, EventId, LaneChange, LaneId, QueueChange, Refusal, Selection, TENANT_VERSION, Time,
};
use crate::limits::JOBS;

/// A slice of a purge ends once it has this many events.
const SLICE_EVENTS: u64 = 500_000;

#[derive(Clone, Debug)]
pub enum JobKind {
    /// Returns the number of events.
    Purge,
    /// Returns the number of keys.
    ResumeAll,
    /// Purges the dead letters of one key, or of all keys. Returns how many.
    PurgeDead(Option<String>),
}

struct Job {
    kind: JobKind,
    /// Events after `last_id`, and dead letters that are newer than `started`, are not affected.
    last_id: EventId,
    started: Time,
    /// The next lane, or the next dead letter's id. `None` once all have been visited.
    cursor: Option<u64>,
    count: u64,
}

/// A queue's jobs. They run one at a time, and each ends with an [`Effect::JobDone`].
#[derive(Default)]
pub(super) struct Jobs {
    waiting: VecDeque<Job>,
    /// The batch with the newest records of a job. The next slice waits until it is applied.
    pending_batch: u64,
}

impl Jobs {
    pub fn is_purging(&self) -> bool {
        self.waiting.iter().any(|job| matches!(job.kind, JobKind::Purge))
    }

    pub fn is_due(&self, applied: u64) -> bool {
        !self.waiting.is_empty() && self.pending_batch <= applied
    }
}

impl ActiveBalancer<'_> {
    pub fn start_job(&mut self, kind: JobKind) -> Result<(), Refusal> {
        if self.state.jobs.waiting.len() >= JOBS {
            let name = self.queue.name();
            let message = format!(
                "queue {name:?} has {JOBS} purges or resumes under way: try again when they are done"
            );
            return Err(Refusal::new(Code::ServerFull, message));
        }
        let last_id = EventId(self.context.draft.next_id().0 - 1);
        let job =
            Job { kind: kind.clone(), last_id, started: Time::ZERO, cursor: Some(0), count: 0 };
        self.state.jobs.waiting.push_back(job);
        match kind {
            JobKind::Purge => {
                self.revoke_all();
                if self.context.version >= TENANT_VERSION {
                    self.propose(QueueChange::PurgeTimers);
                }
            }
            JobKind::ResumeAll => self.retry_damaged(|_| true),
            JobKind::PurgeDead(_) => {}
        }
        // This record is only a barrier. Once it is applied, so is everything that was accepted before the command.
        self.state.jobs.pending_batch = self.propose(QueueChange::Cleanup);
        Ok(())
    }

    pub(super) fn revoke_all(&mut self) {
        for at in self.state.leases.select(|_| true) {
            self.end_lease(at, EndReason::Revoked);
        }
    }

    pub(super) fn continue_job(&mut self) {
        if !self.state.jobs.is_due(self.context.applied) {
            return;
        }
        let Some(mut job) = self.state.jobs.waiting.pop_front() else { return };
        let (records, count) = (self.context.draft.record_count(), job.count);
        if let Some(cursor) = job.cursor {
            job.cursor = match job.kind {
                JobKind::PurgeDead(_) => self.purge_dead_slice(&mut job, cursor),
                JobKind::Purge | JobKind::ResumeAll => self.change_lanes_slice(&mut job, cursor),
            };
        }
        if self.context.draft.record_count() > records {
            self.state.jobs.pending_batch = self.context.draft.sequence();
        } else if job.cursor.is_none() {
            return self.effect(Effect::JobDone(count));
        }
        self.state.jobs.waiting.push_front(job);
    }

    fn change_lanes_slice(&mut self, job: &mut Job, cursor: u64) -> Option<u64> {
        let (bound, limit) = (self.queue.lanes().bound() as u64, job.count + SLICE_EVENTS);
        let mut next = cursor;
        while next < bound.min(cursor + SLICE as u64) && job.count < limit {
            let id = LaneId(next as u32);
            next += 1;
            let Some(lane) = self.queue.lanes().get(id) else { continue };
            let (count, change) = match job.kind {
                JobKind::ResumeAll => (u32::from(lane.is_held()), LaneChange::Resume),
                _ => {
                    let through = lane.through(job.last_id);
                    let count = lane.events_after(self.queue.settings().order, &through).passed();
                    (count, LaneChange::Finish { through, state: None })
                }
            };
            if count > 0 {
                job.count += u64::from(count);
                self.state.lane_states[id].returning &= matches!(job.kind, JobKind::ResumeAll);
                self.change_lane(id, change);
                self.place(id);
            }
        }
        (next < bound).then_some(next)
    }

    fn purge_dead_slice(&mut self, job: &mut Job, cursor: u64) -> Option<u64> {
        if cursor == 0 {
            job.started = self.now;
        }
        let key = if let JobKind::PurgeDead(key) = &job.kind { key.as_deref() } else { None };
        let mut letters = self.queue.dead().starting_at(EventId(cursor));
        let chosen = letters.by_ref().take(SLICE).filter(|(_, letter)| {
            letter.died <= job.started && key.is_none_or(|key| letter.key == key)
        });
        let ids: Vec<_> = chosen.map(|(id, _)| id).collect();
        let next = letters.map(|(id, _)| id.0).next();
        if !ids.is_empty() {
            job.count += ids.len() as u64;
            self.propose(QueueChange::PurgeDead(Selection::Ids(ids)));
        }
        next
    }
}
