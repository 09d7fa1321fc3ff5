//! One lease in the inbox, from its arrival until the server has confirmed the last report on it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::term::Term;
use crate::{
    client::worker::{Failure, lease::Lease},
    proto as pb,
};

pub struct Held {
    pub lease: Arc<Lease>,
    /// The events whose acks are not confirmed. Those that have started keep only their id and attempt.
    pub events: VecDeque<pb::LeasedEvent>,
    /// How many of the lease's events have reached each stage. `reported` is for the present stream.
    pub started: u64,
    pub acked: u64,
    pub reported: u64,
    pub confirmed: u64,
    /// The id that an extension must follow.
    pub last_id: u64,
    /// The key's state, if an ack that is not confirmed changed it.
    pub state: Option<Bytes>,
    pub is_state_reported: bool,
    pub activity: Activity,
    pub keep_running: bool,
    /// Nothing more starts, and the lease is released if it has events left.
    pub is_recalled: bool,
    /// The server no longer honours it.
    pub is_void: bool,
    /// Its unconfirmed acks went out on a stream that broke before any drain began.
    pub predates_drain: bool,
    pub ending: Option<Box<Ending>>,
    /// The request that holds `ending`, or 0 if that is still to be sent.
    pub ending_sequence: u64,
    pub wants_renewal: bool,
    /// It is among the leases that have something to report.
    pub is_listed: bool,
    pub ttl: Duration,
    pub term: Term,
    pub renew_at: Instant,
    /// If no renewal is confirmed by then, the stream is taken for broken.
    pub stalls_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// It waits for a handler, or has no events to start.
    Idle,
    /// It is too old to start, until a renewal is confirmed.
    AwaitsRenewal,
    /// With the seat whose handler can be interrupted, if there is one.
    Running(Option<u32>),
}

pub enum Ending {
    Release { delay: Option<Duration>, unstarted: bool },
    Nack { id: u64, failure: Failure, shared: bool },
}

impl Held {
    pub fn is_running(&self) -> bool {
        matches!(self.activity, Activity::Running(_))
    }

    /// The place in `events` of the event at this position under the lease.
    pub fn index(&self, position: u64) -> usize {
        (position - self.confirmed) as usize
    }

    pub fn has_unstarted(&self) -> bool {
        self.events.len() > self.index(self.started)
    }

    pub fn drop_unstarted(&mut self) {
        self.events.truncate(self.index(self.started));
    }

    /// Whether the server has unfinished events under it, so that it can be renewed.
    pub fn is_open(&self) -> bool {
        !self.is_void && self.ending.is_none() && (self.is_running() || self.has_unstarted())
    }

    /// Tells its handler that the lease is lost. The handler's result will be ignored.
    pub fn lose(&mut self, now: Instant) {
        self.drop_unstarted();
        self.lease.lose(self.term.deadline().map(|at| at.min(now + self.term.notice())));
    }

    /// Forgets its events, and says how many had acks that may not have counted.
    pub fn void(&mut self, now: Instant) -> u64 {
        let in_doubt = self.acked - self.confirmed;
        self.lose(now);
        self.events.clear();
        (self.acked, self.reported, self.confirmed) = (self.started, self.started, self.started);
        self.is_void = true;
        in_doubt
    }

    pub fn end(&mut self, ending: Ending) {
        self.drop_unstarted();
        (self.ending, self.ending_sequence) = (Some(Box::new(ending)), 0);
    }

    /// Gives the lease back. No handler may be running on it.
    pub fn release(&mut self) {
        let unstarted = if self.is_void { self.started == 0 } else { self.started == self.acked };
        self.end(Ending::Release { delay: None, unstarted });
    }

    /// How the next stream's hello names it.
    pub fn to_resume(&self) -> pb::HeldLease {
        pb::HeldLease {
            key: self.lease.key.clone(),
            token: self.lease.token,
            ids: self.events.iter().map(|event| event.id).collect(),
            attempt: self.events.front().map_or(0, |event| event.attempt),
        }
    }
}
