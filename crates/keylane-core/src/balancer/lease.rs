//! A lease, and the table of a queue's leases.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::WorkerId;
use super::limits::Reservation;
use crate::ledger::{EventId, EventRef, LaneId, LanePosition, Time};
use crate::serial_hash::SerialState;

/// The fencing token of a lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u64);

/// The events of a run, each with the size of its body.
pub(super) type RunEvents = SmallVec<[(EventRef, u32); 1]>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A worker holds the lease until it settles it.
    #[default]
    Work,
    /// The lease ends when it is sent, and leaves new claims behind.
    Claim,
    /// The same, for claims that an earlier receive took.
    RepeatClaim,
}

/// How a lease shares its worker's inbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Class {
    #[default]
    Plain,
    /// Its tenant had a key for each of the worker's handlers already, so other tenants' leases may start before it.
    Bulk,
    /// It must not wait in the inbox. See [`super::limits::is_paced`].
    Paced,
}

#[derive(Debug, Default)]
pub(super) struct Lease {
    pub purpose: Purpose,
    pub class: Class,
    /// The worker is asked to start it before the leases that wait in its inbox.
    pub starts_first: bool,
    pub reservation: Reservation,
    pub lane: LaneId,
    pub token: Token,
    pub worker: WorkerId,
    /// Fixed at the grant, because the worker schedules its renewals by the value that it was sent.
    pub ttl: Duration,
    pub granted: Time,
    /// `Time::MAX` until the lease is sent.
    pub expires: Time,
    /// When it was sent, or last finished an event.
    pub progress: Time,
    pub recalled: Option<Time>,

    /// Its events with their sizes: first those that are acked, then those that are sent, then those that wait for
    /// their bodies.
    pub run: RunEvents,
    pub acked: usize,
    pub sent: usize,
    /// The lowest and highest ids among the acked events that have been dropped from `run`.
    pub trimmed: Option<(EventId, EventId)>,
    /// Where the run ends in its lane.
    pub end: LanePosition,
    /// The size of its key and state, which count toward the inbox's bytes.
    pub head_bytes: u32,

    /// For a suspect, the limit that it puts on its worker's inbox.
    pub isolation_limit: Option<u32>,
    /// It was granted to a pull, and is logged in the ledger.
    pub logged: bool,
    /// With `on_loss = drop`: the ledger records its events as taken.
    pub taken: bool,
    /// Its lane is critical, so it keeps its handler and is extended first.
    pub critical: bool,
    /// Part of its run was taken back. `end` is then too far ahead, so the lease is never extended.
    pub truncated: bool,
    /// It is in [`super::Balancer::extendable`].
    pub extendable: bool,
}

impl Lease {
    /// A lease that has not been sent yet.
    #[inline(always)]
    pub fn new(
        lane: LaneId,
        token: Token,
        worker: WorkerId,
        ttl: Duration,
        now: Time,
        run: RunEvents,
    ) -> Self {
        Self {
            lane,
            token,
            worker,
            ttl,
            granted: now,
            expires: Time::MAX,
            progress: Time::MAX,
            end: run.iter().map(|(event, _)| *event).collect(),
            run,
            ..Self::default()
        }
    }

    /// The events that are sent and not acked.
    pub fn outstanding(&self) -> &[(EventRef, u32)] {
        &self.run[self.acked..self.sent]
    }

    pub fn outstanding_events(&self) -> impl Iterator<Item = EventRef> {
        self.outstanding().iter().map(|(event, _)| *event)
    }

    /// Reads fields from every part of the lease, to load it into the CPU cache. The result has no meaning.
    pub fn touch_memory(&self) -> u64 {
        self.token.0
            ^ self.ttl.as_secs()
            ^ (self.run.len() ^ self.sent) as u64
            ^ u64::from(self.lane.0)
    }

    /// How many of the run's events are up to and including `id`. `None` if that was never sent.
    pub fn count_through(&self, id: EventId) -> Option<usize> {
        let among = |events: &[(EventRef, u32)]| {
            events.iter().position(|(event, _)| event.id == id).map(|at| at + 1)
        };
        let outstanding = among(self.outstanding()).map(|count| self.acked + count);
        let trimmed =
            self.trimmed.filter(|(lowest, highest)| (*lowest..=*highest).contains(&id)).map(|_| 0);
        outstanding.or_else(|| among(&self.run[..self.acked])).or(trimmed)
    }

    /// The lowest id among all events that it has had.
    pub fn lowest_id(&self) -> Option<EventId> {
        self.run.iter().map(|(event, _)| event.id).chain(self.trimmed.map(|(it, _)| it)).min()
    }

    /// Drops the acked events, so that a lease that is extended indefinitely stays small.
    pub fn trim(&mut self) {
        for (event, _) in self.run.drain(..self.acked) {
            let (lowest, highest) = self.trimmed.unwrap_or((event.id, event.id));
            self.trimmed = Some((lowest.min(event.id), highest.max(event.id)));
        }
        (self.sent, self.acked) = (self.sent - self.acked, 0);
    }
}

#[derive(Default)]
pub(super) struct Leases {
    pub table: Slab<Lease>,
    by_token: HashMap<Token, u32, SerialState>,
}

impl Leases {
    pub fn count(&self) -> usize {
        self.table.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn find(&self, token: Token) -> Option<u32> {
        self.by_token.get(&token).copied()
    }

    /// Whether the lease that was found at this position is still there.
    pub fn holds(&self, at: u32, token: Token) -> bool {
        self.table.get(at as usize).is_some_and(|lease| lease.token == token)
    }

    /// The positions of the leases that pass `test`, newest first. If the caller moves each lane to the front of a
    /// list, the oldest ends up first.
    pub fn select(&self, test: impl Fn(&Lease) -> bool) -> Vec<u32> {
        let mut found: Vec<_> =
            self.table.iter().filter(|(_, lease)| test(lease)).map(|(at, _)| at as u32).collect();
        found.sort_unstable_by_key(|at| std::cmp::Reverse(self[*at].token));
        found
    }

    #[inline(always)]
    pub fn insert(&mut self, lease: Lease) -> u32 {
        let token = lease.token;
        let at = self.table.insert(lease) as u32;
        self.by_token.insert(token, at);
        at
    }

    pub fn remove(&mut self, at: u32) -> Lease {
        let lease = self.table.remove(at as usize);
        self.by_token.remove(&lease.token);
        lease
    }
}

impl Index<u32> for Leases {
    type Output = Lease;

    fn index(&self, at: u32) -> &Lease {
        &self.table[at as usize]
    }
}

impl IndexMut<u32> for Leases {
    fn index_mut(&mut self, at: u32) -> &mut Lease {
        &mut self.table[at as usize]
    }
}
