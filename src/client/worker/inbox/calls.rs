//! Picks the events for each handler call, and turns the call's result into acks, nacks and releases.

use std::{hint::black_box, ops::Range, sync::Arc};

use tokio::time::Instant;

use super::{Activity, EndReport, Inbox, LeaseEntry};
use crate::client::worker::{
    Delivery, Failure,
    failure::Action,
    lease::{Lease, Outcome},
};

const PREFETCHED: usize = 32;

/// The most events and keys that one handler call takes.
#[derive(Clone, Copy)]
pub struct BatchSize {
    pub events: usize,
    pub keys: usize,
}

impl BatchSize {
    pub const SINGLE: Self = Self { events: 1, keys: 1 };

    /// The limit shrinks to a quarter with each failed attempt, so that a bad event soon fails alone.
    fn events_at(self, attempt: u32) -> usize {
        let shift = attempt.saturating_sub(1).saturating_mul(2);
        self.events.checked_shr(shift).unwrap_or(0).max(1)
    }
}

/// The events of one handler call, as a range of positions for each lease. A slot reuses its `Call`.
#[derive(Default)]
pub struct Call {
    runs: Vec<(Arc<Lease>, Range<u64>)>,
    /// The total number of events in `runs`.
    events: usize,
}

impl Call {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Waits until all its leases are lost.
    pub async fn lost(&self) {
        for (lease, _) in &self.runs {
            lease.lost().await;
        }
    }
}

impl Inbox {
    /// Fills an empty `call`, and `events`, from the leases at the front of the ready queue.
    pub fn start(
        &mut self,
        slot: u32,
        size: BatchSize,
        call: &mut Call,
        events: &mut Vec<Delivery>,
        now: Instant,
    ) {
        if !self.has_ready() {
            return;
        }
        if self.prefetched == 0 {
            self.prefetch();
        }
        let mut room = size.events;
        while call.events < room
            && call.runs.len() < size.keys
            && let Some(token) = self.ready.pop_front()
        {
            let Some(entry) = self.leases.get_mut(&token) else { continue };
            let next = entry.events.get(entry.index(entry.started));
            let (Some(next), Activity::Idle) = (next, entry.activity) else { continue };
            if entry.is_cancelling() {
                entry.activity = Activity::AwaitsCancellation;
                continue;
            }
            if entry.times.validity.start_by < now {
                entry.activity = Activity::AwaitsRenewal;
                self.reports.renew(entry, now);
                continue;
            }
            room = room.min(size.events_at(next.attempt));
            if call.events >= room {
                self.ready.push_front(token);
                break;
            }
            if !self.running.insert(entry.lease.key_hash) {
                self.blocked.entry(entry.lease.key_hash).or_default().push(token);
                continue;
            }
            self.prefetched = self.prefetched.saturating_sub(usize::from(entry.started == 0));
            entry.activity = Activity::Running(Some(slot));
            let first = entry.started;
            entry.lease.begin_call();
            while call.events < room
                && let Some(held) = entry.events.get_mut((entry.started - entry.confirmed) as usize)
                && let Some(response) = held.response.take()
            {
                call.events += 1;
                events.push(Delivery::new(
                    entry.lease.clone(),
                    entry.started,
                    response,
                    held.index,
                ));
                entry.started += 1;
            }
            call.runs.push((entry.lease.clone(), first..entry.started));
        }
    }

    /// Loads the next ready leases into the CPU cache. In these tight loops the cache misses overlap,
    /// which is faster than one miss in each handler call.
    fn prefetch(&mut self) {
        let mut next = [None; PREFETCHED];
        for (entry, token) in next.iter_mut().zip(&self.ready) {
            *entry = self.leases.get(token).map(|entry| &**entry);
        }
        let read = |entry: &&LeaseEntry| {
            let event = entry.events.front().map_or(0, |it| it.id);
            event ^ entry.lease.key_hash ^ Arc::strong_count(&entry.lease) as u64
        };
        black_box(next.iter().flatten().map(read).fold(0, |all, part| all ^ part));
        self.prefetched = self.ready.len().min(PREFETCHED);
    }

    /// Frees the slot of a call whose handler has returned, but whose result is not known yet.
    pub fn detach(&mut self, call: &Call) {
        for (lease, _) in &call.runs {
            if let Some(entry) = self.leases.get_mut(&lease.token)
                && Arc::ptr_eq(&entry.lease, lease)
            {
                entry.activity = Activity::Running(None);
            }
        }
    }

    /// Applies a handler's result and empties `call`. With `same_key`, its lease goes first again.
    pub fn finish(&mut self, call: &mut Call, result: &Result<(), Failure>, same_key: bool) {
        let is_batch = call.events > 1;
        for (lease, positions) in call.runs.drain(..) {
            self.finish_run(&lease, lease.end_call(&positions, result), is_batch, same_key);
        }
        call.events = 0;
    }

    fn finish_run(&mut self, lease: &Arc<Lease>, outcome: Outcome, is_batch: bool, same_key: bool) {
        let Outcome { done, failure, whole_call_failed } = outcome;
        self.running.remove(&lease.key_hash);
        if !self.blocked.is_empty() {
            let unblocked = self.blocked.remove(&lease.key_hash).unwrap_or_default();
            unblocked.into_iter().for_each(|token| self.ready.push_front(token));
        }

        // Compare more than the token, because a server whose data was wiped issues old tokens again.
        let entry = self.leases.get_mut(&lease.token).filter(|it| Arc::ptr_eq(&it.lease, lease));
        let Some(entry) = entry else { return };
        entry.activity = Activity::Idle;
        self.reports.enqueue(entry);
        let is_lost = lease.is_lost();
        let acked = entry.acked..entry.acked + if is_lost { 0 } else { done };
        entry.acked = acked.end;
        self.emit_bytes += lease.move_effects(acked, &self.queue, &mut entry.acks);
        if is_lost {
            return entry.release();
        }
        entry.predates_drain = false;
        match failure {
            Some(Failure { action: Action::Postpone(scope), delay, .. }) => {
                entry.end(EndReport::Release { delay, scope, unstarted: false });
            }
            Some(failure) => {
                let id = entry.events[entry.index(entry.acked)].id;
                entry.end(EndReport::Nack { id, failure, shared: whole_call_failed && is_batch });
            }
            None if !entry.has_unstarted() => {}
            None if entry.is_recalled => entry.release(),
            None => {
                let first = entry.keep_running || same_key;
                self.enqueue(lease.token, first);
            }
        }
    }
}
