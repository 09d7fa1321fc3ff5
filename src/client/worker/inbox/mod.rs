//! The leases that a worker holds. This file handles what the server sends. `calls` gives events to
//! handlers, `reports` builds the requests to the server, and `timers` renews and expires leases.
//!
//! The inbox does no I/O and reads no clock. It guarantees that no key runs twice at once, even after
//! its lease is lost, and that no event starts under a lease that is about to expire.

mod calls;
mod entry;
mod reports;
mod timers;
mod validity;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use keylane_core::{limits::UNCONFIRMED_EMIT_BYTES, serial_hash::SerialState};
use tokio::time::Instant;

pub(super) use self::{
    calls::{BatchSize, Call},
    reports::MAX_REPORT_BYTES,
    timers::{LossCause, Problems},
};
use self::{
    entry::{Activity, EndReport, HeldEvent, LeaseEntry},
    reports::Reports,
    validity::{Times, Validity},
};
use super::{
    interrupt::Interrupt,
    lease::Lease,
    response::{ReceivedLease, Response, ResponseData},
};
use crate::{client::from_wire, proto as pb};

#[derive(Default)]
pub(super) struct Inbox {
    queue: String,
    /// By token.
    leases: std::collections::HashMap<u64, Box<LeaseEntry>, SerialState>,
    /// The tokens of the leases that wait for a handler, in order. Some may have ended since.
    ready: VecDeque<u64>,
    /// How many leases at the front of `ready` have been loaded into the CPU cache.
    prefetched: usize,
    /// The hashes of the keys on which a handler is running, even under a lost lease.
    running: HashSet<u64>,
    /// By key hash, the tokens that wait for the handler of an earlier lease to return.
    blocked: HashMap<u64, Vec<u64>>,
    /// Indexed by slot.
    interrupts: Vec<Arc<Interrupt>>,
    /// How long leases outlast a broken stream.
    grace: Duration,
    /// No timer of any lease is due before this.
    next_timer: Option<Instant>,
    draining: bool,
    cancelled: bool,
    /// How many events were handled during the drain and may still be delivered again.
    in_doubt: u64,
    /// The size of the emitted events in all unconfirmed acks.
    emit_bytes: usize,
    problems: Problems,
    reports: Reports,
}

impl Inbox {
    pub fn new(queue: &str) -> Self {
        Self { queue: queue.into(), ..Self::default() }
    }

    /// Handles a response, and returns the number of events whose acks it confirms.
    pub fn receive(&mut self, response: Response, now: Instant) -> u64 {
        let Response { leases, data, rest: response } = response;
        if let Some(grace) = response.grace {
            self.set_grace(from_wire(grace), now);
        }
        if response.drain {
            self.drain();
        }
        self.reports.set_shard_count(response.confirmed_by_shard.len());
        let mut times = None;
        for lease in &leases {
            match lease.follows_id {
                0 => self.admit(lease, &data, &mut times, now),
                _ => self.extend(lease, &data, now),
            }
        }
        response.lost.into_iter().for_each(|token| self.on_lost(token, now));
        response.recalled.into_iter().for_each(|token| self.recall(token));
        self.confirm(response.confirmed, &response.confirmed_by_shard)
    }

    /// A shorter grace applies at once. A longer one applies from each lease's next renewal.
    fn set_grace(&mut self, grace: Duration, now: Instant) {
        if std::mem::replace(&mut self.grace, grace) == grace || grace.is_zero() {
            return;
        }
        for entry in self.leases.values_mut().filter(|entry| entry.times.validity.duration > grace)
        {
            let times = Arc::make_mut(&mut entry.times);
            times.validity = Validity::new(times.validity.since, times.ttl, grace);
            (times.renew_at, times.confirm_by) = (now, now + times.validity.confirm_timeout());
            entry.lease.set_deadline(times.validity.deadline);
        }
        self.schedule_check(now);
    }

    /// `times` caches the times that were computed for the previous lease. Most leases share them.
    fn admit(
        &mut self,
        lease: &ReceivedLease,
        data: &Arc<ResponseData>,
        times: &mut Option<Arc<Times>>,
        now: Instant,
    ) {
        let (token, keep_running) = (lease.token, lease.keep_running);
        let since = self.reports.last_confirmed(token).filter(|_| !self.grace.is_zero());
        let since = since.unwrap_or(now);
        times.take_if(|times| (times.validity.since, times.ttl) != (since, lease.ttl));
        let times =
            times.get_or_insert_with(|| Times::new(since, lease.ttl, self.grace, now).into());
        let Some(entry) = LeaseEntry::new(lease, data, times.clone()) else { return };
        self.schedule_check(entry.times.renew_at);
        if let Some(mut old) = self.leases.insert(token, Box::new(entry)) {
            // A server whose data was wiped issues old tokens again.
            self.emit_bytes -= old.acks.remove_before(old.acked);
            old.lease.lose(old.times.validity.has_grace.then_some(now));
            if let (Activity::Running(Some(slot)), true) =
                (old.activity, old.times.validity.has_grace)
            {
                self.interrupts[slot as usize].raise();
            }
        }
        self.enqueue(token, keep_running);
    }

    fn extend(&mut self, extension: &ReceivedLease, data: &Arc<ResponseData>, now: Instant) {
        let token = extension.token;
        // Ignore an extension of a lease that was nacked, released or lost.
        let is_valid =
            |entry: &&mut Box<LeaseEntry>| entry.end_report.is_none() && !entry.lease.is_lost();
        let Some(entry) = self.leases.get_mut(&token).filter(is_valid) else { return };
        if entry.last_id != extension.follows_id {
            // Events are missing, so give the lease up although the server may still honour it.
            entry.lose(now);
            return if entry.is_running() {
                self.schedule_check(now)
            } else {
                self.reports.release(entry)
            };
        }
        let Some(last) = data.events[extension.events.clone()].last() else { return };
        (entry.last_id, entry.keep_running) = (last.id, extension.keep_running);
        let was_finished = !entry.is_open();
        entry.events.extend(HeldEvent::all_of(extension, data));
        if was_finished {
            if entry.times.renew_at <= now {
                self.reports.renew(entry, now);
            }
            let (renew_at, is_recalled) = (entry.times.renew_at, entry.is_recalled);
            self.schedule_check(renew_at);
            if is_recalled {
                self.recall(token)
            } else {
                self.enqueue(token, extension.keep_running)
            }
        }
    }

    /// Queues a lease that has unstarted events and no running handler.
    fn enqueue(&mut self, token: u64, first: bool) {
        if self.draining {
            self.recall(token);
        } else if first {
            self.ready.push_front(token);
        } else {
            self.ready.push_back(token);
        }
    }

    /// Starts no more of a lease's events, and releases it as soon as no handler runs on it.
    fn recall(&mut self, token: u64) {
        let Some(entry) = self.leases.get_mut(&token) else { return };
        entry.is_recalled = true;
        if !entry.is_running() && entry.has_unstarted() {
            self.reports.release(entry);
        }
    }

    /// The server has reported a token as lost. It keeps the key until the worker releases the lease.
    fn on_lost(&mut self, token: u64, now: Instant) {
        self.reports.ping();
        let Some(entry) = self.leases.get_mut(&token).filter(|entry| !entry.is_revoked) else {
            return;
        };
        if entry.is_running() && !entry.lease.is_lost() {
            self.problems.add(LossCause::Revoked, &entry.lease);
        }
        let in_doubt = entry.revoke(now, &mut self.emit_bytes);
        if self.draining && !entry.predates_drain {
            self.in_doubt += in_doubt;
        }
        if entry.is_running() {
            self.schedule_check(now);
        } else if !matches!(entry.end_report.as_deref(), Some(EndReport::Release { .. })) {
            self.reports.release(entry);
        }
    }

    /// Starts no more events, and releases every lease that is not running.
    pub fn drain(&mut self) {
        if !std::mem::replace(&mut self.draining, true) {
            self.reports.drain();
            let tokens: Vec<_> = self.leases.keys().copied().collect();
            tokens.into_iter().for_each(|token| self.recall(token));
            self.ready.clear();
        }
    }

    /// Drains, and also marks the running leases as lost.
    pub fn cancel(&mut self, now: Instant) {
        self.drain();
        self.cancelled = true;
        self.leases
            .values_mut()
            .filter(|entry| entry.is_running())
            .for_each(|entry| entry.lose(now));
    }

    /// The stream has ended. Only leases with a running handler or an unconfirmed report are kept,
    /// and without a grace none are.
    pub fn disconnect(&mut self, now: Instant) {
        if self.grace.is_zero() {
            return self.close(now);
        }
        self.ready.clear();
        self.blocked.clear();
        self.leases.retain(|_, entry| {
            entry.drop_unstarted();
            entry.last_id = entry.events.back().map_or(0, |event| event.id);
            entry.is_recalled = false;
            entry.predates_drain = !self.draining && entry.reported > entry.confirmed;
            entry.is_running() || !entry.events.is_empty() || entry.is_revoked
        });
    }

    /// Ends every lease. Entries with a running handler stay, so that their keys wait for that handler.
    pub fn close(&mut self, now: Instant) {
        self.ready.clear();
        self.blocked.clear();
        self.leases.retain(|_, entry| {
            let was_running = entry.is_running() && !entry.lease.is_lost();
            if was_running {
                self.problems.add(LossCause::Disconnected, &entry.lease);
            }
            let in_doubt = entry.revoke(now, &mut self.emit_bytes) + u64::from(was_running);
            self.in_doubt += if self.draining { in_doubt } else { 0 };
            entry.is_running()
        });
        self.schedule_check(now);
    }

    /// Prepares for a new stream whose hello is sent now, and returns the leases to list in it.
    pub fn resume(&mut self, now: Instant) -> Vec<pb::HeldLease> {
        self.reports = Reports::after_hello(now);
        if self.draining {
            self.reports.drain();
        }
        for entry in self.leases.values_mut() {
            (entry.reported, entry.end_sequence) = (entry.confirmed, 0);
            entry.is_queued = false;
            entry.times_mut().confirm_by = now + entry.times.validity.confirm_timeout();
            // The hello also renews the lease, but an older server would not say if it is lost.
            self.reports.renew(entry, now);
        }
        self.leases.values().map(|entry| entry.to_resume()).collect()
    }

    /// Registers a slot, and returns its index.
    pub fn add_slot(&mut self, interrupt: Arc<Interrupt>) -> u32 {
        self.interrupts.push(interrupt);
        self.interrupts.len() as u32 - 1
    }

    pub fn grace(&self) -> Duration {
        self.grace
    }

    /// Whether a new stream could save a lease or deliver a report.
    pub fn can_resume(&self) -> bool {
        !self.grace.is_zero() && !self.leases.is_empty()
    }

    /// The shortest renewal interval among the leases that are still valid, if there are any.
    pub fn renewal_interval(&self, now: Instant) -> Option<Duration> {
        let valid = self
            .leases
            .values()
            .filter(|entry| !entry.is_revoked && now < entry.times.validity.end());
        valid.map(|entry| entry.times.validity.renewal_interval()).min()
    }

    pub fn in_doubt(&self) -> u64 {
        self.in_doubt
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    /// Whether a handler may find an event to start. None starts while too many emitted events wait for
    /// the server.
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty() && self.emit_bytes < UNCONFIRMED_EMIT_BYTES
    }

    pub fn has_running(&self) -> bool {
        !self.running.is_empty()
    }
}
