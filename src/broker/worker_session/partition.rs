//! What a worker's session knows about its stream to one partition.

use std::{collections::VecDeque, time::Duration};

use tokio::{sync::mpsc, time::Instant};

use super::inbox::Inbox;
use crate::{
    proto::{HeldLease, Release, WorkRequest},
    wire::internal::{AttendRequest, Target},
};

#[derive(Default)]
pub(super) struct Partition {
    pub target: Target,
    pub state: State,
    /// `None` once the worker has closed its sending side. `UNCONFIRMED_BYTES` bounds this channel.
    pub requests: Option<mpsc::UnboundedSender<AttendRequest>>,
    /// How many streams have been opened to it.
    pub attempts: u64,
    /// It must receive the worker's next request, even if that has no entry for it.
    pub wants_next_request: bool,
    pub inbox: Inbox,
    pub unconfirmed: VecDeque<Unconfirmed>,
    /// The last of the worker's sequences that it has confirmed.
    pub confirmed: u64,
    pub resume: Resume,
    /// The highest token among the leases that the session gave up when a stream to the partition broke.
    pub abandoned_through: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum State {
    /// Its first stream has not responded yet.
    #[default]
    Joining,
    Up {
        grace: Duration,
    },
    /// Its stream broke, and the next one has not responded yet.
    Down,
}

/// The leases from the worker's earlier stream, kept until the partition has answered the hello.
#[derive(Default)]
pub(super) struct Resume {
    pub leases: Vec<HeldLease>,
    /// The requests to send after the hello, on each new stream to the partition.
    pub replay: Vec<AttendRequest>,
    /// The leases may still be valid, so reports about them wait for the partition even if it is down.
    pub is_pending: bool,
}

/// A request that the partition has not confirmed yet.
pub(super) struct Unconfirmed {
    pub round: u64,
    pub sent: Instant,
    /// The sequence of the worker's request that it came from, or 0.
    pub sequence: u64,
    pub bytes: usize,
    /// The leases that it ends. The inbox forgets them once it is confirmed.
    pub ended: Vec<u64>,
}

impl Partition {
    pub fn new(target: Target) -> Self {
        Self { target, ..Self::default() }
    }

    /// `None` unless it is up.
    pub fn grace(&self) -> Option<Duration> {
        if let State::Up { grace } = self.state { Some(grace) } else { None }
    }

    /// Whether reports for it are answered with `lost`, instead of being kept until it is back.
    pub fn is_unreachable(&self) -> bool {
        self.state == State::Down && !self.resume.is_pending
    }
}

impl Resume {
    /// Gives the leases up. The partition is still told about them and then sent their releases, or it
    /// would deliver their events as if no handler had seen them.
    pub fn abandon(&mut self) {
        let release = |lease: &mut HeldLease| {
            lease.ids.clear();
            Release { key: lease.key.clone(), token: lease.token, ..Default::default() }
        };
        let releases: Vec<_> = self.leases.iter_mut().map(release).collect();
        let report = (!releases.is_empty()).then(|| WorkRequest { releases, ..Default::default() });
        (self.replay, self.is_pending) = (Vec::from_iter(report.map(AttendRequest::from)), false);
    }
}
