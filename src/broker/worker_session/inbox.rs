//! Tracks the leases that a worker holds from one partition, so that its session can count what each
//! report frees.

use std::collections::hash_map;

use foldhash::HashMap;
use smallvec::SmallVec;

/// What an entry of a request does to its lease. An ack holds its `through_id`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Entry {
    Ack(u64),
    Nack,
    Release,
    Renewal,
}

/// The leases by token.
#[derive(Default)]
pub(super) struct Inbox(HashMap<u64, Lease>);

#[derive(Default)]
struct Lease {
    ids: SmallVec<[u64; 2]>,
    /// How many of `ids` are finished.
    finished: usize,
    /// It was nacked or released, so the worker will drop any extension that is on its way.
    ended: bool,
    /// The round of the last report about it. The lease is remembered until that is confirmed.
    last_report: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub leases: u32,
    pub events: u32,
}

impl Lease {
    fn unfinished(&self) -> Count {
        let events = (self.ids.len() - self.finished) as u32;
        Count { leases: u32::from(events > 0), events }
    }
}

impl Inbox {
    /// Adds the runs of an `AttendResponse`. Each is a token, a number of events, and their ids.
    pub fn add_runs(&mut self, mut runs: &[u64]) -> Count {
        let mut total = Count::default();
        while let [token, length, rest @ ..] = runs
            && let Some((ids, rest)) = rest.split_at_checked(*length as usize)
        {
            let added = self.add_run(*token, ids);
            total.leases += added.leases;
            total.events += added.events;
            runs = rest;
        }
        total
    }

    /// Adds a new lease or an extension, and returns how much the inbox has grown.
    pub fn add_run(&mut self, token: u64, ids: &[u64]) -> Count {
        let lease = self.0.entry(token).or_default();
        if lease.ended || ids.is_empty() {
            return Count::default();
        }
        let added = Count { leases: 1 - lease.unfinished().leases, events: ids.len() as u32 };
        lease.ids.drain(..std::mem::take(&mut lease.finished));
        lease.ids.extend_from_slice(ids);
        added
    }

    /// Applies an entry of the report in `round`. Returns what that frees, and whether the lease has
    /// no unfinished events left.
    pub fn apply(&mut self, token: u64, entry: Entry, round: u64) -> (Count, bool) {
        let lease = self.0.entry(token).or_default();
        let before = lease.unfinished();
        match entry {
            Entry::Ack(through) => {
                let position = lease.ids[lease.finished..].iter().position(|id| *id == through);
                lease.finished += position.map_or(0, |position| position + 1);
            }
            Entry::Nack | Entry::Release => (lease.finished, lease.ended) = (lease.ids.len(), true),
            Entry::Renewal => {}
        }
        lease.last_report = round;
        let after = lease.unfinished();
        let freed =
            Count { leases: before.leases - after.leases, events: before.events - after.events };
        (freed, after.events == 0)
    }

    /// Forgets a finished lease whose report in `round` is confirmed, unless it has been used since.
    pub fn confirm(&mut self, token: u64, round: u64) {
        if let hash_map::Entry::Occupied(lease) = self.0.entry(token)
            && lease.get().last_report <= round
            && lease.get().unfinished().events == 0
        {
            lease.remove();
        }
    }

    /// Forgets a lease, and returns what that frees.
    pub fn remove(&mut self, token: u64) -> Count {
        self.0.remove(&token).map(|lease| lease.unfinished()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Includes the leases that have ended, but whose last report is not confirmed.
    pub fn tokens(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }
}
