//! Which events a handler gets next, and what its result means.

use std::{hint::black_box, ops::Range, sync::Arc};

use tokio::time::Instant;

use super::{Activity, Ending, Held, Inbox};
use crate::client::worker::{
    Delivery, Failure,
    failure::Remedy,
    lease::{Lease, Outcome},
};
use crate::proto as pb;

const WARMED: usize = 32;

/// The most that one call of a handler takes.
#[derive(Clone, Copy)]
pub struct Shape {
    pub events: usize,
    pub keys: usize,
}

impl Shape {
    pub const SINGLE: Self = Self { events: 1, keys: 1 };

    /// A quarter as many for each failed attempt, so that a bad event soon fails alone.
    fn events_at(self, attempt: u32) -> usize {
        let shift = attempt.saturating_sub(1).saturating_mul(2);
        self.events.checked_shr(shift).unwrap_or(0).max(1)
    }
}

/// What one call of a handler was given. A handler keeps one and uses it again and again.
#[derive(Default)]
pub struct Turn {
    runs: Vec<(Arc<Lease>, Range<u64>)>,
    /// How many events the runs have together.
    events: usize,
}

impl Turn {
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
    /// Fills an empty turn, and `events`, from the leases that are next.
    pub fn start(
        &mut self,
        seat: u32,
        shape: Shape,
        turn: &mut Turn,
        events: &mut Vec<Delivery>,
        now: Instant,
    ) {
        if self.warm_leases == 0 {
            self.warm();
        }
        let mut room = shape.events;
        while turn.events < room
            && turn.runs.len() < shape.keys
            && let Some(token) = self.ready.pop_front()
        {
            let Some(held) = self.leases.get_mut(&token) else { continue };
            let next = held.events.get(held.index(held.started));
            let (Some(next), Activity::Idle) = (next, held.activity) else { continue };
            if held.term.start_by < now {
                held.activity = Activity::AwaitsRenewal;
                self.reports.renew(held, now);
                continue;
            }
            room = room.min(shape.events_at(next.attempt));
            if turn.events >= room {
                self.ready.push_front(token);
                break;
            }
            if !self.running.insert(held.lease.lane) {
                self.blocked.entry(held.lease.lane).or_default().push(token);
                continue;
            }
            self.warm_leases = self.warm_leases.saturating_sub(usize::from(held.started == 0));
            held.activity = Activity::Running(Some(seat));
            let first = held.started;
            held.lease.begin(first);
            while turn.events < room
                && let Some(place) = held.events.get_mut((held.started - held.confirmed) as usize)
            {
                let kept =
                    pb::LeasedEvent { id: place.id, attempt: place.attempt, ..Default::default() };
                let event = std::mem::replace(place, kept);
                turn.events += 1;
                events.push(Delivery { lease: held.lease.clone(), position: held.started, event });
                held.started += 1;
            }
            turn.runs.push((held.lease.clone(), first..held.started));
        }
    }

    /// Brings the leases that are next into the processor's cache. In loops that do little else, their
    /// misses overlap.
    fn warm(&mut self) {
        let mut next = [None; WARMED];
        for (held, token) in next.iter_mut().zip(&self.ready) {
            *held = self.leases.get(token).map(|held| &**held);
        }
        let read = |held: &&Held| {
            let event = held.events.front().map_or(0, |it| it.id ^ it.payload.len() as u64);
            event ^ held.lease.lane ^ Arc::strong_count(&held.lease) as u64
        };
        black_box(next.iter().flatten().map(read).fold(0, |all, part| all ^ part));
        self.warm_leases = self.ready.len().min(WARMED);
    }

    /// Notes that a turn's handler has returned and its seat goes on, though its result is not known yet.
    pub fn detach(&mut self, turn: &Turn) {
        for (lease, _) in &turn.runs {
            if let Some(held) = self.leases.get_mut(&lease.token)
                && Arc::ptr_eq(&held.lease, lease)
            {
                held.activity = Activity::Running(None);
            }
        }
    }

    /// Empties a turn whose handler has returned `result`. If it `stays`, its lease is next again.
    pub fn finish(&mut self, turn: &mut Turn, result: &Result<(), Failure>, stays: bool) {
        let is_batch = turn.events > 1;
        for (lease, positions) in turn.runs.drain(..) {
            self.finish_run(&lease, lease.settle(positions, result), is_batch, stays);
        }
        turn.events = 0;
    }

    fn finish_run(&mut self, lease: &Arc<Lease>, outcome: Outcome, is_batch: bool, stays: bool) {
        let Outcome { done, state, failure, failed_whole } = outcome;
        self.running.remove(&lease.lane);
        if !self.blocked.is_empty() {
            let unblocked = self.blocked.remove(&lease.lane).unwrap_or_default();
            unblocked.into_iter().for_each(|token| self.ready.push_front(token));
        }

        // The token alone would not do: a server that was set up anew gives out old ones again.
        let held = self.leases.get_mut(&lease.token).filter(|it| Arc::ptr_eq(&it.lease, lease));
        let Some(held) = held else { return };
        held.activity = Activity::Idle;
        self.reports.list(held);
        if lease.is_lost() {
            return held.release();
        }
        held.acked += done as u64;
        held.predates_drain = false;
        if state.is_some() {
            (held.state, held.is_state_reported) = (state, false);
        }
        match failure {
            Some(Failure { remedy: Remedy::Postpone, delay, .. }) => {
                held.end(Ending::Release { delay, unstarted: false });
            }
            Some(failure) => {
                let id = held.events[held.index(held.acked)].id;
                held.end(Ending::Nack { id, failure, shared: failed_whole && is_batch });
            }
            None if !held.has_unstarted() => {}
            None if held.is_recalled => held.release(),
            None => {
                let first = held.keep_running || stays;
                self.enqueue(lease.token, first);
            }
        }
    }
}
