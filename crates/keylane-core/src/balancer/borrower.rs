//! A partition's side of the queue's limits: it leases keys only out of a loan. See `peer.rs`.

use std::time::Duration;

use super::limits::longest_run;
use super::peer::{Loan, REPEAT, Serial, Usage};
use super::{ActiveBalancer, Effect, Limit, PeerMessage};
use crate::ledger::{Settings, Time};

/// A pull that would return nothing waits this long for the lender's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Borrower {
    /// What is left of the newest loan.
    loan: Loan,
    /// Of its events: those that have been sent, and those that are granted and wait to be.
    sent: u32,
    unsent: u32,
    /// The last dispatch stopped for lack of a loan.
    is_short: bool,
    /// When it began to wait for an answer from the lender, if it does.
    asked: Option<Time>,
    denied_by: Option<Limit>,
    last_usage: Usage,
    /// The lender has asked for the usage again.
    must_report: bool,
}

impl Borrower {
    /// Whether the newest loan is not yet repaid.
    pub fn has_loan(&self) -> bool {
        self.last_usage.repaid < self.loan.serial
    }

    /// The most events that the next run may have.
    #[inline]
    pub fn room(&self, settings: &Settings) -> u32 {
        settings.rate_per_queue.map_or(u32::MAX, |rate| self.loan.events.min(longest_run(rate)))
    }

    /// Takes a new lease out of the loan. Returns how many events to [`Self::settle`] later.
    pub fn take(&mut self, events: u32, settings: &Settings) -> u32 {
        let events = if settings.rate_per_queue.is_some() { events } else { 0 };
        (self.loan.keys, self.loan.events) = (self.loan.keys - 1, self.loan.events - events);
        self.unsent += events;
        events
    }

    #[inline]
    pub fn settle(&mut self, reserved: u32, sent: u32) {
        self.unsent -= reserved;
        self.sent = self.sent.saturating_add(sent.min(reserved));
    }

    /// Whether it is too late to send the events that were granted out of the loan.
    pub fn has_expired(&self, now: Time) -> bool {
        self.loan.until <= now
    }

    pub fn deny(&mut self, limit: Limit) {
        (self.asked, self.denied_by) = (None, Some(limit));
    }

    pub fn begin_dispatch(&mut self) {
        self.is_short = false;
    }

    /// Until when pulls stay open beyond their deadlines.
    pub fn holds_pulls_until(&self) -> Time {
        self.asked.map_or(Time::ZERO, |asked| asked + ANSWER_TIMEOUT)
    }

    pub fn next_wake(&self) -> Option<Time> {
        (self.last_usage.wanted_keys > 0).then(|| self.last_usage.time + REPEAT)
    }

    /// The queue's limit that ready keys wait for, if they do.
    pub fn waits_for(&self, settings: &Settings, busy_keys: u32) -> Option<Limit> {
        match (settings.rate_per_queue, settings.concurrency_per_queue) {
            (_, Some(limit)) if busy_keys >= limit => Some(Limit::QueueConcurrency),
            _ if !self.is_short => None,
            (Some(_), Some(_)) => self.denied_by,
            (Some(_), None) => Some(Limit::QueueRate),
            (None, _) => Some(Limit::QueueConcurrency),
        }
    }
}

impl ActiveBalancer<'_> {
    /// Whether the queue's limits allow one more lease. Call it only with a lane and a worker at hand, because the
    /// partition asks for a loan if they do not.
    #[inline]
    pub(super) fn queue_allows_lease(&mut self) -> bool {
        let (borrower, settings) = (&mut self.state.borrower, self.queue.settings());
        let allowed = !settings.has_queue_limit()
            || (borrower.loan.keys > 0
                && borrower.room(settings) > 0
                && !borrower.has_expired(self.now));
        if !allowed {
            borrower.is_short = true;
            if borrower.last_usage.wanted_keys == 0 {
                borrower.asked.get_or_insert(self.now);
            }
        }
        allowed
    }

    pub(super) fn receive_loan(&mut self, loan: Loan) {
        let borrower = &mut self.state.borrower;
        if loan.serial <= borrower.loan.serial {
            borrower.must_report = true;
        } else if loan.to == self.context.draft.epoch() {
            (borrower.loan, borrower.sent) = (loan, 0);
        } else {
            // An earlier leader of this partition may have used all of it.
            (borrower.loan, borrower.sent) = (Loan { keys: 0, events: 0, ..loan }, u32::MAX);
        }
    }

    /// Gives up what the dispatch has left of the loan, and tells the lender if anything has changed.
    pub(super) fn report_usage(&mut self) {
        let (state, settings) = (&mut *self.state, self.queue.settings());
        // A new leader knows its busy keys only once the former workers have named their leases.
        let is_known = state.takeover.is_none()
            && !state.is_recounting
            && state.opens_at(self.queue) <= self.now;
        let ready = (state.ready_count() + state.suspects.count()).max(1) as u32;
        let (last, borrower) = (state.borrower.last_usage, &mut state.borrower);
        (borrower.loan.keys, borrower.loan.events) = (0, 0);
        borrower.asked.take_if(|_| !borrower.is_short);
        let repays = borrower.has_loan() && borrower.unsent == 0;
        let is_news = repays
            || borrower.must_report
            || borrower.is_short != (last.wanted_keys > 0)
            || (borrower.is_short && last.time + REPEAT <= self.now)
            || (settings.concurrency_per_queue.is_some() && state.busy_keys != last.busy_keys);
        if !(is_known && is_news) {
            return;
        }
        let (repaid, sent) =
            if repays { (borrower.loan.serial, borrower.sent) } else { (last.repaid, last.sent) };
        borrower.must_report = false;
        borrower.last_usage = Usage {
            from: self.queue.partition().index(),
            serial: Serial { epoch: self.context.draft.epoch(), number: last.serial.number + 1 },
            time: self.now,
            repaid,
            sent,
            busy_keys: state.busy_keys,
            wanted_keys: if borrower.is_short { ready } else { 0 },
        };
        self.context.effects.push(Effect::Peer(0, PeerMessage::Usage(borrower.last_usage)));
    }
}
