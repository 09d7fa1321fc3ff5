//! One lease in the inbox, from its arrival until the server confirms the last report about it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::validity::Times;
use crate::{
    client::worker::{
        Failure,
        lease::Lease,
        pending_acks::PendingAcks,
        response::{ReceivedLease, ResponseData},
    },
    proto as pb,
};

/// There is one for nearly every event, so what most leases share or lack is behind a pointer.
pub struct LeaseEntry {
    pub lease: Arc<Lease>,
    /// The events whose acks are not confirmed yet.
    pub events: VecDeque<HeldEvent>,
    /// How many of the lease's events have reached each stage. `reported` restarts with each stream.
    pub started: u64,
    pub acked: u64,
    pub reported: u64,
    pub confirmed: u64,
    /// The id that an extension must follow.
    pub last_id: u64,
    /// What the unconfirmed acks do besides finishing events.
    pub acks: PendingAcks,
    pub activity: Activity,
    pub keep_running: bool,
    /// The server wants it back: no more events start, and any that are left are released.
    pub is_recalled: bool,
    /// The server no longer accepts reports under this lease.
    pub is_revoked: bool,
    /// Its unconfirmed acks were sent on a stream that broke before the drain began. If they turn out
    /// to be stale, the drain does not count as failed.
    pub predates_drain: bool,
    pub end_report: Option<Box<EndReport>>,
    /// The sequence of the request that carried `end_report`, or 0 if it has not been sent.
    pub end_sequence: u64,
    pub wants_renewal: bool,
    /// It is in the queue of leases that have something to report.
    pub is_queued: bool,
    pub times: Arc<Times>,
}

pub struct HeldEvent {
    pub id: u64,
    pub attempt: u32,
    /// The event's index in `response`.
    pub index: u32,
    pub response: Option<Arc<ResponseData>>,
}

impl HeldEvent {
    pub fn all_of(
        lease: &ReceivedLease,
        data: &Arc<ResponseData>,
    ) -> impl ExactSizeIterator<Item = Self> {
        lease.events.clone().map(|index| {
            let (event, response) = (&data.events[index], Some(data.clone()));
            Self { id: event.id, attempt: event.attempt, index: index as u32, response }
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// It waits for a handler, or has no events to start.
    Idle,
    /// Too little of its validity is left to start an event, so it waits for a confirmed renewal.
    AwaitsRenewal,
    /// An ack that cancels timers is not confirmed yet. The next event waits for that, because the ack
    /// would also cancel a timer that the event's handler sets under one of those names.
    AwaitsCancellation,
    /// Holds the handler's slot, unless the handler has already returned or been interrupted.
    Running(Option<u32>),
}

/// The report that ends a lease which has unfinished events.
pub enum EndReport {
    Release { delay: Option<Duration>, scope: pb::DelayScope, unstarted: bool },
    Nack { id: u64, failure: Failure, shared: bool },
}

impl LeaseEntry {
    /// Returns `None` if the lease has no events.
    #[inline]
    pub fn new(lease: &ReceivedLease, data: &Arc<ResponseData>, times: Arc<Times>) -> Option<Self> {
        let last_id = data.events[lease.events.clone()].last()?.id;
        Some(Self {
            events: HeldEvent::all_of(lease, data).collect(),
            keep_running: lease.keep_running,
            lease: Arc::new(Lease::new(lease, data, last_id, times.validity.deadline)),
            started: 0,
            acked: 0,
            reported: 0,
            confirmed: 0,
            last_id,
            acks: PendingAcks::default(),
            activity: Activity::Idle,
            is_recalled: false,
            is_revoked: false,
            predates_drain: false,
            end_report: None,
            end_sequence: 0,
            wants_renewal: false,
            is_queued: false,
            times,
        })
    }

    pub fn times_mut(&mut self) -> &mut Times {
        Arc::make_mut(&mut self.times)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.activity, Activity::Running(_))
    }

    /// Converts a position in the lease to an index into `events`.
    pub fn index(&self, position: u64) -> usize {
        (position - self.confirmed) as usize
    }

    pub fn has_unstarted(&self) -> bool {
        self.events.len() > self.index(self.started)
    }

    /// Whether an unconfirmed ack cancels timers.
    pub fn is_cancelling(&self) -> bool {
        self.acks.is_cancelling(self.confirmed)
    }

    pub fn drop_unstarted(&mut self) {
        self.events.truncate(self.index(self.started));
    }

    /// Whether the server still has unfinished events under this lease, so that it can be renewed.
    pub fn is_open(&self) -> bool {
        !self.is_revoked && self.end_report.is_none() && (self.is_running() || self.has_unstarted())
    }

    /// Tells its handler that the lease is lost. The handler's result will be ignored.
    pub fn lose(&mut self, now: Instant) {
        self.drop_unstarted();
        self.lease.lose(
            self.times.validity.deadline.map(|at| at.min(now + self.times.validity.stop_time())),
        );
    }

    /// Drops all events, and returns how many of them had acks that may not have counted. The size of
    /// those acks' emitted events is taken off `emit_bytes`.
    pub fn revoke(&mut self, now: Instant, emit_bytes: &mut usize) -> u64 {
        *emit_bytes -= self.acks.remove_before(self.acked);
        let in_doubt = self.acked - self.confirmed;
        self.lose(now);
        self.events.clear();
        (self.acked, self.reported, self.confirmed) = (self.started, self.started, self.started);
        self.is_revoked = true;
        in_doubt
    }

    pub fn end(&mut self, end_report: EndReport) {
        self.drop_unstarted();
        (self.end_report, self.end_sequence) = (Some(Box::new(end_report)), 0);
    }

    /// Gives the lease back. No handler may be running on it.
    pub fn release(&mut self) {
        let unstarted =
            if self.is_revoked { self.started == 0 } else { self.started == self.acked };
        self.end(EndReport::Release { delay: None, scope: pb::DelayScope::Unspecified, unstarted });
    }

    /// Describes the lease for the hello of the next stream.
    pub fn to_resume(&self) -> pb::HeldLease {
        pb::HeldLease {
            key: self.lease.key.clone(),
            token: self.lease.token,
            ids: self.events.iter().map(|event| event.id).collect(),
            attempt: self.events.front().map_or(0, |event| event.attempt),
        }
    }
}
