//! The timers of leases: when to renew them, when they are lost, and when to cancel their handlers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Activity, Inbox, Lease};

/// What has gone wrong since the timers last ran, for the session to log or act on.
#[derive(Default)]
pub struct Problems {
    /// For each cause, the number of leases with a running handler, and one of them as an example.
    pub losses: BTreeMap<LossCause, (usize, Arc<Lease>)>,
    /// How late the timers ran.
    pub lateness: Duration,
    /// Reports have been unconfirmed for so long that another stream should be tried.
    pub is_stalled: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum LossCause {
    /// The server reported the lease as lost.
    Revoked,
    /// The stream ended, and the lease could not be resumed.
    Disconnected,
    /// No renewal was confirmed in time.
    Expired,
    /// The lease was lost earlier, and its handler is still running at the deadline.
    Overdue,
}

impl Problems {
    pub(super) fn add(&mut self, cause: LossCause, lease: &Arc<Lease>) {
        self.losses.entry(cause).or_insert_with(|| (0, lease.clone())).0 += 1;
    }
}

impl Inbox {
    pub(super) fn schedule_check(&mut self, at: Instant) {
        self.next_timer = Some(self.next_timer.map_or(at, |next| next.min(at)));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.next_timer
    }

    /// Acts on the timers that are due, and returns the problems so far. `None` if no timer is due.
    pub fn run_timers(&mut self, now: Instant) -> Option<Problems> {
        self.problems.lateness = now - self.next_timer.filter(|at| *at <= now)?;
        let mut next: Option<Instant> = None;
        // Returns whether `at` has passed. If not, it schedules the next check for no later than `at`.
        let mut is_due = |at: Instant| {
            if at > now {
                next = Some(next.map_or(at, |next| next.min(at)));
            }
            at <= now
        };
        for entry in self.leases.values_mut() {
            let validity = entry.times.validity;
            if entry.is_open() && !entry.lease.is_lost() && is_due(validity.lost_at()) {
                if entry.is_running() {
                    entry.lose(now);
                    self.problems.add(LossCause::Expired, &entry.lease);
                    self.in_doubt += u64::from(self.draining);
                } else if !validity.has_grace {
                    self.reports.release(entry);
                }
            }
            // Renew even a lease that the worker has given up, to keep the key until its handler stops.
            if entry.is_open() {
                // Include leases that are nearly due, so that renewals share requests.
                if entry.times.renew_at <= now + validity.renewal_interval() / 2 {
                    self.reports.renew(entry, now);
                }
                is_due(entry.times.renew_at);
            }
            if validity.has_grace && entry.started > entry.confirmed && now < validity.end() {
                self.problems.is_stalled |= is_due(entry.times.confirm_by);
            }
            if let Activity::Running(Some(slot)) = entry.activity
                && entry.lease.is_lost()
                && entry.lease.deadline().is_some_and(&mut is_due)
            {
                entry.activity = Activity::Running(None);
                self.interrupts[slot as usize].raise();
                self.problems.add(LossCause::Overdue, &entry.lease);
            }
        }
        self.next_timer = next;
        // While all handlers are stuck, nothing else removes ended leases from these lists.
        let waits = |token: &u64| self.leases.get(token).is_some_and(|entry| entry.has_unstarted());
        self.ready.retain(waits);
        self.blocked.values_mut().for_each(|tokens| tokens.retain(waits));
        Some(std::mem::take(&mut self.problems))
    }
}
