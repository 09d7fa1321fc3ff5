//! What time does to leases: renewals, the loss of those that could not be renewed, and deadlines.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Activity, Inbox, Lease};

/// What has gone wrong since the session last asked.
#[derive(Default)]
pub struct Trouble {
    /// Leases that were lost under a running handler: the server took them, their stream ended, or
    /// no renewal was confirmed in time.
    pub taken: Tally,
    pub disconnected: Tally,
    pub expired: Tally,
    /// Lost leases whose handlers still ran at the deadline.
    pub overdue: Tally,
    /// How long after its time the last check came.
    pub lateness: Duration,
    /// Reports have gone unconfirmed for so long that another stream should be tried.
    pub is_stalled: bool,
}

/// A number of leases, and one of them as an example.
#[derive(Default)]
pub struct Tally(pub Option<(usize, Arc<Lease>)>);

impl Tally {
    pub fn add(&mut self, lease: &Arc<Lease>) {
        self.0.get_or_insert_with(|| (0, lease.clone())).0 += 1;
    }
}

impl Inbox {
    pub(super) fn check_by(&mut self, at: Instant) {
        self.next_check = Some(self.next_check.map_or(at, |next| next.min(at)));
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    /// Acts on the timers that are due. If any could be, it also says what has gone wrong.
    pub fn check(&mut self, now: Instant) -> Option<Trouble> {
        self.trouble.lateness = now - self.next_check.filter(|at| *at <= now)?;
        let mut next: Option<Instant> = None;
        // Says whether a time has come, and otherwise sees to a check at that time.
        let mut has_come = |at: Instant| {
            if at > now {
                next = Some(next.map_or(at, |next| next.min(at)));
            }
            at <= now
        };
        for held in self.leases.values_mut() {
            let term = held.term;
            if held.is_open() && !held.lease.is_lost() && has_come(term.lost_at()) {
                if held.is_running() {
                    held.lose(now);
                    self.trouble.expired.add(&held.lease);
                    self.in_doubt += u64::from(self.draining);
                } else if !term.has_grace {
                    held.release();
                    self.reports.list(held);
                }
            }
            // A lease that was given up is renewed too: its key is best kept until its handler stops.
            if held.is_open() {
                // Those that are nearly due go along, so that leases are renewed in few requests.
                if held.renew_at <= now + term.step() / 2 {
                    self.reports.renew(held, now);
                }
                has_come(held.renew_at);
            }
            if term.has_grace && held.started > held.confirmed && now < term.end() {
                self.trouble.is_stalled |= has_come(held.stalls_at);
            }
            if let Activity::Running(Some(seat)) = held.activity
                && held.lease.is_lost()
                && held.lease.deadline().is_some_and(&mut has_come)
            {
                held.activity = Activity::Running(None);
                self.interrupts[seat as usize].raise();
                self.trouble.overdue.add(&held.lease);
            }
        }
        self.next_check = next;
        // Ended leases pile up in these while every handler is stuck.
        let waits = |token: &u64| self.leases.get(token).is_some_and(|held| held.has_unstarted());
        self.ready.retain(waits);
        self.blocked.values_mut().for_each(|tokens| tokens.retain(waits));
        Some(std::mem::take(&mut self.trouble))
    }
}
