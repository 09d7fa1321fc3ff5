//! What a worker has yet to tell the server, and what it has told and awaits confirmation of.
//!
//! A request is made from the leases as they stand when it is sent. So a lease's acks become one, and
//! a new stream sends again whatever the last one left unconfirmed.

use std::{collections::VecDeque, mem::take, time::Duration};

use keylane_core::limits::{KEY_BYTES, REASON_BYTES, STATE_BYTES};
use tokio::time::Instant;

use super::{Activity, Ending, Held, Inbox, Term};
use crate::{
    client::{to_wire, worker::failure::Remedy},
    proto as pb,
};

/// The most that an ack, nack, release or renewal takes beyond its key, state and reason.
const ENTRY_BYTES: usize = 32;
/// The most that one lease adds to a request.
pub const LONGEST_REPORT: usize = 2 * (KEY_BYTES + ENTRY_BYTES) + STATE_BYTES + REASON_BYTES;
/// A renewal is never due again sooner than this, however short the lease.
const SHORTEST_STEP: Duration = Duration::from_millis(1);

/// The reports of one stream.
#[derive(Default)]
pub struct Reports {
    /// The tokens that have something to report.
    listed: VecDeque<u64>,
    /// A request is to be sent, even if it is empty.
    is_due: bool,
    wants_drain: bool,
    /// The sequences of the last request, and of the last that every shard has confirmed.
    sent: u64,
    confirmed: u64,
    hello_at: Option<Instant>,
    /// There is one, until the server has said how many.
    shards: Vec<Shard>,
}

#[derive(Default)]
struct Shard {
    /// By sequence.
    unconfirmed: VecDeque<Report>,
    /// When the last report that it has confirmed was sent.
    confirmed_at: Option<Instant>,
}

/// What one request says of one lease.
struct Report {
    sequence: u64,
    sent_at: Instant,
    token: u64,
    /// How many of the lease's events are acked once it is confirmed.
    acked: u64,
    renews: bool,
}

impl Reports {
    /// The hello has the sequence 1.
    pub fn after_hello(now: Instant) -> Self {
        Self { sent: 1, hello_at: Some(now), shards: vec![Shard::default()], ..Self::default() }
    }

    /// Notes that a lease has something to report.
    pub fn list(&mut self, held: &mut Held) {
        if !std::mem::replace(&mut held.is_listed, true) {
            self.listed.push_back(held.lease.token);
            self.is_due = true;
        }
    }

    pub fn renew(&mut self, held: &mut Held, now: Instant) {
        held.wants_renewal = true;
        held.renew_at = now + held.term.step().max(SHORTEST_STEP);
        self.list(held);
    }

    pub fn drain(&mut self) {
        (self.is_due, self.wants_drain) = (true, true);
    }

    /// Shows the server that this worker is alive.
    pub fn ping(&mut self) {
        self.is_due = true;
    }

    /// When the last request that this token's shard has confirmed was sent, or else the hello.
    pub fn last_confirmed(&self, token: u64) -> Option<Instant> {
        self.shards.get(self.shard_of(token))?.confirmed_at.or(self.hello_at)
    }

    /// 0 means that a response does not say.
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
        self.reports.is_due
    }

    /// Whether every request that was sent is confirmed.
    pub fn is_confirmed(&self) -> bool {
        self.reports.confirmed >= self.reports.sent
    }

    /// The request to send now, if any, and a bound on its size. No lease is added once it has `bytes`.
    pub fn take_request(&mut self, bytes: usize, now: Instant) -> Option<(pb::WorkRequest, usize)> {
        let reports = &mut self.reports;
        if !reports.is_due {
            return None;
        }
        reports.sent += 1;
        let (sequence, drain) = (reports.sent, take(&mut reports.wants_drain));
        let acks = Vec::with_capacity(reports.listed.len().min(bytes / ENTRY_BYTES));
        let mut request = pb::WorkRequest { sequence, drain, acks, ..Default::default() };
        let mut size = ENTRY_BYTES;
        while let Some(token) = reports.listed.pop_front() {
            let Some(held) = self.leases.get_mut(&token) else { continue };
            held.is_listed = false;
            // Behind a lease's last ack, a renewal would be stale.
            let renews = take(&mut held.wants_renewal) && held.is_open();
            let added = add_entries(&mut request, held, renews);
            if added > 0 {
                let acked = held.acked;
                reports.await_confirmation(Report { sequence, sent_at: now, token, acked, renews });
            }
            size += added;
            if size >= bytes {
                break;
            }
        }
        reports.is_due = !reports.listed.is_empty();
        Some((request, size))
    }

    /// Acts on what the shards have confirmed, and says how many events' acks that makes durable.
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
        let Some(held) = self.leases.get_mut(&report.token) else { return 0 };
        // This is 0 for a lease that the server has called lost: its acks may have been stale.
        let durable = report.acked.min(held.reported).saturating_sub(held.confirmed);
        held.events.drain(..durable as usize);
        held.confirmed += durable;
        if held.confirmed == held.acked {
            (held.state, held.predates_drain) = (None, false);
        }
        let is_over = match held.ending {
            Some(_) => held.ending_sequence == report.sequence,
            None => held.events.is_empty() && !held.is_running(),
        };
        if is_over {
            self.leases.remove(&report.token);
        } else if report.renews && !held.is_void {
            held.term = Term::new(report.sent_at, held.ttl, self.grace);
            held.stalls_at = report.sent_at + held.term.step() + held.term.patience();
            held.lease.set_deadline(held.term.deadline());
            if held.activity == Activity::AwaitsRenewal {
                held.activity = Activity::Idle;
                let first = held.keep_running;
                self.enqueue(report.token, first);
            }
        }
        durable
    }
}

/// Adds what a lease has to report, and gives a bound on its size.
fn add_entries(request: &mut pb::WorkRequest, held: &mut Held, renews: bool) -> usize {
    let (token, mut bytes) = (held.lease.token, 0);
    let mut key = |extra: usize| {
        bytes += ENTRY_BYTES + held.lease.key.len() + extra;
        held.lease.key.clone()
    };
    if held.reported < held.acked {
        let through_id = held.events[held.index(held.acked) - 1].id;
        let state = held.state.clone().filter(|_| !held.is_state_reported);
        (held.reported, held.is_state_reported) = (held.acked, true);
        let key = key(state.as_ref().map_or(0, |state| state.len()));
        request.acks.push(pb::Ack { key, token, through_id, state });
    }
    if let (Some(ending), 0) = (held.ending.as_deref(), held.ending_sequence) {
        held.ending_sequence = request.sequence;
        match *ending {
            Ending::Release { delay, unstarted } => {
                let (key, delay) = (key(0), delay.map(to_wire));
                request.releases.push(pb::Release { key, token, delay, unstarted });
            }
            Ending::Nack { id, ref failure, shared } => request.nacks.push(pb::Nack {
                key: key(failure.reason.len()),
                token,
                id,
                delay: failure.delay.map(to_wire),
                reason: failure.reason.clone(),
                no_retry: failure.remedy == Remedy::GiveUp && !shared,
                shared,
            }),
        }
    }
    if renews {
        request.renewals.push(pb::Renewal { key: key(0), token });
    }
    bytes
}
