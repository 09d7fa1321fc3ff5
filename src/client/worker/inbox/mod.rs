//! The leases that a worker holds. This file takes in what the server sends; `turns` gives events to
//! handlers, `reports` tells the server of outcomes, and `timers` renews leases and gives them up.
//!
//! It does no I/O and reads no clock. It promises that no key runs twice at once, whatever becomes
//! of its lease, and that nothing starts under a lease that may soon be over.

mod held;
mod reports;
mod term;
mod timers;
mod turns;

use std::{collections::VecDeque, hash::BuildHasher, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet, quality::FixedState};
use keylane_core::{limits::LONGEST_DURATION, serial_hash::SerialState};
use tokio::time::Instant;

use self::{
    held::{Activity, Ending, Held},
    reports::Reports,
    term::Term,
};
pub(super) use self::{
    reports::LONGEST_REPORT,
    timers::Trouble,
    turns::{Shape, Turn},
};
use super::{interrupt::Interrupt, lease::Lease};
use crate::{client::from_wire, proto as pb};

/// A lease that is due for renewal on arrival waits this long, in which a quick handler finishes it.
const FIRST_RENEWAL_WAIT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Inbox {
    /// By token.
    leases: std::collections::HashMap<u64, Box<Held>, SerialState>,
    /// The tokens that wait for a handler, in turn. Some may have ended since.
    ready: VecDeque<u64>,
    /// How many of them were brought into the processor's cache, and have not started since.
    warm_leases: usize,
    /// The lanes on which a handler runs, even if its lease is lost.
    running: HashSet<u64>,
    /// By lane, the tokens that wait for the handler of an earlier lease to return.
    blocked: HashMap<u64, Vec<u64>>,
    /// By seat.
    interrupts: Vec<Arc<Interrupt>>,
    /// How long leases outlast a broken stream.
    grace: Duration,
    /// No timer of any lease is due before this.
    next_check: Option<Instant>,
    draining: bool,
    cancelled: bool,
    /// How many events that the drain was to finish may come again.
    in_doubt: u64,
    trouble: Trouble,
    reports: Reports,
}

impl Inbox {
    /// Takes in a response, and says how many events' acks it confirms.
    pub fn receive(&mut self, response: pb::WorkResponse, now: Instant) -> u64 {
        if let Some(grace) = response.grace {
            self.set_grace(from_wire(grace), now);
        }
        if response.drain {
            self.drain();
        }
        self.reports.set_shard_count(response.confirmed_by_shard.len());
        for lease in response.leases {
            match lease.follows_id {
                0 => self.admit(lease, now),
                _ => self.extend(lease, now),
            }
        }
        response.lost.into_iter().for_each(|token| self.lost(token, now));
        response.recalled.into_iter().for_each(|token| self.recall(token));
        self.confirm(response.confirmed, &response.confirmed_by_shard)
    }

    /// A shorter grace counts at once, and a longer one from each lease's next renewal.
    fn set_grace(&mut self, grace: Duration, now: Instant) {
        if std::mem::replace(&mut self.grace, grace) == grace || grace.is_zero() {
            return;
        }
        for held in self.leases.values_mut().filter(|held| held.term.hold > grace) {
            held.term = Term::new(held.term.since, held.ttl, grace);
            held.lease.set_deadline(held.term.deadline());
            (held.renew_at, held.stalls_at) = (now, now + held.term.patience());
        }
        self.check_by(now);
    }

    fn admit(&mut self, lease: pb::Lease, now: Instant) {
        let pb::Lease { key, token, ttl, state, events, keep_running, returning, .. } = lease;
        let Some(last_id) = events.last().map(|event| event.id) else { return };
        let hasher = FixedState::default();
        let lane = if key.is_empty() { hasher.hash_one(last_id) } else { hasher.hash_one(&key) };
        let ttl = ttl.map_or(LONGEST_DURATION, from_wire).min(LONGEST_DURATION);
        let since = self.reports.last_confirmed(token).filter(|_| !self.grace.is_zero());
        let term = Term::new(since.unwrap_or(now), ttl, self.grace);
        let renew_at =
            (term.since + term.step()).max(now + FIRST_RENEWAL_WAIT.min(term.step() / 4));
        let held = Held {
            lease: Arc::new(Lease::new(key, token, lane, state, returning, term.deadline())),
            events: events.into(),
            started: 0,
            acked: 0,
            reported: 0,
            confirmed: 0,
            last_id,
            state: None,
            is_state_reported: false,
            activity: Activity::Idle,
            keep_running,
            is_recalled: false,
            is_void: false,
            predates_drain: false,
            ending: None,
            ending_sequence: 0,
            wants_renewal: false,
            is_listed: false,
            ttl,
            term,
            renew_at,
            stalls_at: renew_at + term.patience(),
        };
        self.check_by(renew_at);
        if let Some(old) = self.leases.insert(token, Box::new(held)) {
            // A server that was set up anew gives out old tokens again.
            old.lease.lose(old.term.has_grace.then_some(now));
            if let (Activity::Running(Some(seat)), true) = (old.activity, old.term.has_grace) {
                self.interrupts[seat as usize].raise();
            }
        }
        self.enqueue(token, keep_running);
    }

    fn extend(&mut self, extension: pb::Lease, now: Instant) {
        let token = extension.token;
        // An extension of a lease that was nacked, released or lost is void.
        let is_valid = |held: &&mut Box<Held>| held.ending.is_none() && !held.lease.is_lost();
        let Some(held) = self.leases.get_mut(&token).filter(is_valid) else { return };
        if held.last_id != extension.follows_id {
            return self.give_up(token, now);
        }
        let Some(last) = extension.events.last() else { return };
        (held.last_id, held.keep_running) = (last.id, extension.keep_running);
        let was_finished = !held.is_open();
        held.events.extend(extension.events);
        if was_finished {
            if held.renew_at <= now {
                self.reports.renew(held, now);
            }
            let (renew_at, is_recalled) = (held.renew_at, held.is_recalled);
            self.check_by(renew_at);
            if is_recalled {
                self.recall(token)
            } else {
                self.enqueue(token, extension.keep_running)
            }
        }
    }

    /// Lines up a lease that has events and no handler.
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
        let Some(held) = self.leases.get_mut(&token) else { return };
        held.is_recalled = true;
        if !held.is_running() && held.has_unstarted() {
            held.release();
            self.reports.list(held);
        }
    }

    /// The server says that a token is no longer valid. Its key waits for the release.
    fn lost(&mut self, token: u64, now: Instant) {
        self.reports.ping();
        let Some(held) = self.leases.get_mut(&token).filter(|held| !held.is_void) else { return };
        if held.is_running() && !held.lease.is_lost() {
            self.trouble.taken.add(&held.lease);
        }
        let in_doubt = held.void(now);
        if self.draining && !held.predates_drain {
            self.in_doubt += in_doubt;
        }
        if held.is_running() {
            self.check_by(now);
        } else if !matches!(held.ending.as_deref(), Some(Ending::Release { .. })) {
            held.release();
            self.reports.list(held);
        }
    }

    /// Gives up a lease that the server may still honour.
    fn give_up(&mut self, token: u64, now: Instant) {
        let Some(held) = self.leases.get_mut(&token) else { return };
        held.lose(now);
        if held.is_running() {
            self.check_by(now);
        } else {
            held.release();
            self.reports.list(held);
        }
    }

    /// Starts nothing more, and hands back all that is not running.
    pub fn drain(&mut self) {
        if !std::mem::replace(&mut self.draining, true) {
            self.reports.drain();
            let tokens: Vec<_> = self.leases.keys().copied().collect();
            tokens.into_iter().for_each(|token| self.recall(token));
            self.ready.clear();
        }
    }

    /// Drains, and gives up what is running too.
    pub fn cancel(&mut self, now: Instant) {
        self.drain();
        self.cancelled = true;
        self.leases.values_mut().filter(|held| held.is_running()).for_each(|held| held.lose(now));
    }

    /// The stream has ended. Only running handlers and unconfirmed reports keep their leases, and
    /// without a grace not even they do.
    pub fn disconnect(&mut self, now: Instant) {
        if self.grace.is_zero() {
            return self.close(now);
        }
        self.ready.clear();
        self.blocked.clear();
        self.leases.retain(|_, held| {
            held.drop_unstarted();
            held.last_id = held.events.back().map_or(0, |event| event.id);
            held.is_recalled = false;
            held.predates_drain = !self.draining && held.reported > held.confirmed;
            held.is_running() || !held.events.is_empty() || held.is_void
        });
    }

    /// Ends every lease. Those with a running handler are kept, so that their keys can wait for it.
    pub fn close(&mut self, now: Instant) {
        self.ready.clear();
        self.blocked.clear();
        self.leases.retain(|_, held| {
            let was_running = held.is_running() && !held.lease.is_lost();
            if was_running {
                self.trouble.disconnected.add(&held.lease);
            }
            let in_doubt = held.void(now) + u64::from(was_running);
            self.in_doubt += if self.draining { in_doubt } else { 0 };
            held.is_running()
        });
        self.check_by(now);
    }

    /// Begins a stream whose hello is sent now, and gives the leases for that to name.
    pub fn resume(&mut self, now: Instant) -> Vec<pb::HeldLease> {
        self.reports = Reports::after_hello(now);
        if self.draining {
            self.reports.drain();
        }
        for held in self.leases.values_mut() {
            (held.reported, held.ending_sequence) = (held.confirmed, 0);
            (held.is_state_reported, held.is_listed) = (false, false);
            held.stalls_at = now + held.term.patience();
            // The hello renews it too, but only a server that knows of resuming would say if it is lost.
            self.reports.renew(held, now);
        }
        self.leases.values().map(|held| held.to_resume()).collect()
    }

    /// Adds a handler's place, and gives its number.
    pub fn add_seat(&mut self, interrupt: Arc<Interrupt>) -> u32 {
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

    /// While a lease is still valid, the time between its renewals.
    pub fn urgency(&self, now: Instant) -> Option<Duration> {
        let valid = self.leases.values().filter(|held| !held.is_void && now < held.term.end());
        valid.map(|held| held.term.step()).min()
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

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn has_running(&self) -> bool {
        !self.running.is_empty()
    }
}
