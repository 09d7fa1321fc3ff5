//! Builds a worker's requests (acks, nacks, releases and renewals), and tracks their confirmation.
//!
//! A request is built from the leases' current state at the moment it is sent. So several acks of one
//! lease are merged into one, and a new stream resends whatever the last one left unconfirmed. A lease
//! whose acks emit events can have several acks, as `pending_acks` explains. Its nack or release follows
//! the last of them.

use std::{collections::VecDeque, mem::take, time::Duration};

use keylane_core::limits::{KEY_BYTES, REASON_BYTES, STATE_BYTES};
use tokio::time::Instant;

use super::{Activity, EndReport, Inbox, LeaseEntry, Validity};
use crate::{
    client::{
        to_wire,
        worker::{failure::Action, pending_acks::PendingAck, request::Request},
    },
    proto as pb,
};

/// An upper bound on the size of an ack, nack, release or renewal, without its key, effects and reason.
const ENTRY_BYTES: usize = 32;
/// The most that one lease adds to a request, apart from emitted events and timers to cancel.
pub const MAX_REPORT_BYTES: usize = 2 * (KEY_BYTES + ENTRY_BYTES) + STATE_BYTES + REASON_BYTES;
/// The least time between renewals, however short the lease.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(1);

/// The reports of one stream.
#[derive(Default)]
pub struct Reports {
    /// The tokens that have something to report.
    queued: VecDeque<u64>,
    /// A request must be sent, even if it is empty.
    has_pending: bool,
    wants_drain: bool,
    /// The sequence of the last request sent, and of the last one that every shard has confirmed.
    sent: u64,
    confirmed: u64,
    hello_at: Option<Instant>,
    /// Has one entry until the server reports the shard count.
    shards: Vec<Shard>,
}

#[derive(Default)]
struct Shard {
    /// Sorted by sequence.
    unconfirmed: VecDeque<Report>,
    /// When the last report that the shard has confirmed was sent.
    confirmed_at: Option<Instant>,
}

/// What one request reported about one lease.
struct Report {
    sequence: u64,
    sent_at: Instant,
    token: u64,
    /// How many of the lease's events will be acked in total once this is confirmed.
    acked: u64,
    renews: bool,
}

impl Reports {
    /// The hello has the sequence 1.
    pub fn after_hello(now: Instant) -> Self {
        Self { sent: 1, hello_at: Some(now), shards: vec![Shard::default()], ..Self::default() }
    }

    /// Records that a lease has something to report.
    pub fn enqueue(&mut self, entry: &mut LeaseEntry) {
        if !std::mem::replace(&mut entry.is_queued, true) {
            self.queued.push_back(entry.lease.token);
            self.has_pending = true;
        }
    }

    pub fn renew(&mut self, entry: &mut LeaseEntry, now: Instant) {
        entry.wants_renewal = true;
        entry.times_mut().renew_at =
            now + entry.times.validity.renewal_interval().max(MIN_RENEWAL_INTERVAL);
        self.enqueue(entry);
    }

    pub fn release(&mut self, entry: &mut LeaseEntry) {
        entry.release();
        self.enqueue(entry);
    }

    pub fn drain(&mut self) {
        (self.has_pending, self.wants_drain) = (true, true);
    }

    /// Sends a request even if it is empty, to show the server that the worker is alive.
    pub fn ping(&mut self) {
        self.has_pending = true;
    }

    /// The send time of the last request that this token's shard has confirmed, or else of the hello.
    pub fn last_confirmed(&self, token: u64) -> Option<Instant> {
        self.shards.get(self.shard_of(token))?.confirmed_at.or(self.hello_at)
    }

    /// A `count` of 0 means that the response did not include it.
    pub fn set_shard_count(&mut self, count: usize) {
        if count == 0 || count == self.shards.len() {
            return;
        }
        let mut reports: Vec<_> = self.shards.drain(..).flat_map(|it| it.unconfirmed).collect();
        reports.sort_by_key(|report| report.sequence);
        self.shards.resize_with(count, Shard::default);
        reports.into_iter().for_each(|report| self.await_confirmation(report));
    }

    fn shard_of(&self, token: u64) -> usize {
        if self.shards.len() <= 1 { 0 } else { (token % self.shards.len() as u64) as usize }
    }

    fn await_confirmation(&mut self, report: Report) {
        let shard = self.shard_of(report.token);
        self.shards[shard].unconfirmed.push_back(report);
    }
}

impl Inbox {
    pub fn has_reports(&self) -> bool {
        self.reports.has_pending
    }

    /// Whether every request that was sent is confirmed.
    pub fn is_confirmed(&self) -> bool {
        self.reports.confirmed >= self.reports.sent
    }

    /// Returns the request to send now, if any, and an upper bound on its size. It adds no more leases
    /// once the size reaches `bytes`.
    pub fn take_request(&mut self, bytes: usize, now: Instant) -> Option<(Request, usize)> {
        let reports = &mut self.reports;
        if !reports.has_pending {
            return None;
        }
        reports.sent += 1;
        let (sequence, drain) = (reports.sent, take(&mut reports.wants_drain));
        let rest = pb::WorkRequest { sequence, drain, ..Default::default() };
        let mut request = Request::new(rest, bytes.min(reports.queued.len() * ENTRY_BYTES));
        let mut size = ENTRY_BYTES;
        while let Some(token) = reports.queued.pop_front() {
            let Some(entry) = self.leases.get_mut(&token) else { continue };
            let mut added = add_acks(&mut request, entry, bytes.saturating_sub(size));
            let mut renews = false;
            if entry.reported < entry.acked {
                // The request is full.
                reports.queued.push_front(token);
            } else {
                entry.is_queued = false;
                // After a lease's last ack, the server would report a renewal as stale.
                renews = take(&mut entry.wants_renewal) && entry.is_open();
                added += add_other_entries(&mut request.rest, entry, renews);
            }
            if added > 0 {
                let acked = entry.reported;
                reports.await_confirmation(Report { sequence, sent_at: now, token, acked, renews });
            }
            size += added;
            if size >= bytes {
                break;
            }
        }
        reports.has_pending = !reports.queued.is_empty();
        Some((request, size))
    }

    /// Applies the shards' confirmations, and returns the number of events whose acks are now durable.
    pub(super) fn confirm(&mut self, by_all: u64, by_shard: &[u64]) -> u64 {
        self.reports.confirmed = self.reports.confirmed.max(by_all);
        let mut durable = 0;
        for index in 0..self.reports.shards.len() {
            let through = by_shard.get(index).map_or(by_all, |own| by_all.max(*own));
            let is_confirmed = |report: &mut Report| report.sequence <= through;
            while let Some(report) =
                self.reports.shards[index].unconfirmed.pop_front_if(is_confirmed)
            {
                self.reports.shards[index].confirmed_at = Some(report.sent_at);
                durable += self.confirm_report(&report);
            }
        }
        durable
    }

    fn confirm_report(&mut self, report: &Report) -> u64 {
        let Some(entry) = self.leases.get_mut(&report.token) else { return 0 };
        // This is 0 for a lease that the server reported as lost, because its acks may have been stale.
        let durable = report.acked.min(entry.reported).saturating_sub(entry.confirmed);
        entry.events.drain(..durable as usize);
        entry.confirmed += durable;
        self.emit_bytes -= entry.acks.remove_before(entry.confirmed);
        if entry.confirmed == entry.acked {
            entry.predates_drain = false;
        }
        let is_over = match entry.end_report {
            Some(_) => entry.end_sequence == report.sequence,
            None => entry.events.is_empty() && !entry.is_running(),
        };
        if is_over {
            self.leases.remove(&report.token);
            return durable;
        }
        let is_renewed = report.renews && !entry.is_revoked;
        if is_renewed {
            let validity = Validity::new(report.sent_at, entry.times.ttl, self.grace);
            let times = entry.times_mut();
            times.validity = validity;
            times.confirm_by =
                report.sent_at + validity.renewal_interval() + validity.confirm_timeout();
            entry.lease.set_deadline(validity.deadline);
        }
        let has_stopped_waiting = match entry.activity {
            Activity::AwaitsRenewal => is_renewed,
            Activity::AwaitsCancellation => !entry.is_cancelling(),
            Activity::Idle | Activity::Running(_) => false,
        };
        if has_stopped_waiting {
            entry.activity = Activity::Idle;
            let first = entry.keep_running;
            self.enqueue(report.token, first);
        }
        durable
    }
}

/// An upper bound on the size of an ack's effects. Each timer and emitted event counts as an entry, so
/// that a request's size also keeps their numbers within the server's limit.
fn effect_bytes(ack: &PendingAck) -> usize {
    ack.effect_bytes() + ENTRY_BYTES * (ack.cancel_timers.len() + ack.emits.count)
}

/// Adds a lease's unsent acks to the request, and returns an upper bound on their size. It adds at least
/// one, and no more once the size reaches `room`.
fn add_acks(request: &mut Request, entry: &mut LeaseEntry, room: usize) -> usize {
    let mut bytes = 0;
    while entry.reported < entry.acked && bytes < room.max(1) {
        let effects = entry.acks.next_to_send(entry.reported, entry.acked);
        entry.reported = effects.map_or(entry.acked, |ack| ack.end);
        let through_id = entry.events[(entry.reported - entry.confirmed) as usize - 1].id;
        bytes += ENTRY_BYTES + entry.lease.key.len() + effects.map_or(0, effect_bytes);
        request.add_ack(&entry.lease.key, entry.lease.token, through_id, effects);
    }
    bytes
}

/// Adds a lease's nack, release and renewal to the request, and returns an upper bound on their size.
fn add_other_entries(request: &mut pb::WorkRequest, entry: &mut LeaseEntry, renews: bool) -> usize {
    let (token, mut bytes) = (entry.lease.token, 0);
    let mut key = |extra: usize| {
        bytes += ENTRY_BYTES + entry.lease.key.len() + extra;
        entry.lease.key.as_str()
    };
    if let (Some(end_report), 0) = (entry.end_report.as_deref(), entry.end_sequence) {
        entry.end_sequence = request.sequence;
        match *end_report {
            EndReport::Release { delay, scope, unstarted } => {
                let (key, delay, scope) = (key(0).into(), delay.map(to_wire), scope.into());
                request.releases.push(pb::Release { key, token, delay, unstarted, scope });
            }
            EndReport::Nack { id, ref failure, shared } => request.nacks.push(pb::Nack {
                key: key(failure.reason.len()).into(),
                token,
                id,
                delay: failure.delay.map(to_wire),
                reason: failure.reason.clone(),
                no_retry: failure.action == Action::GiveUp && !shared,
                shared,
            }),
        }
    }
    if renews {
        request.renewals.push(pb::Renewal { key: key(0).into(), token });
    }
    bytes
}
