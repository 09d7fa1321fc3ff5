//! The part of a lease that handlers can see: its key, the key's state, and whether it is lost.

use std::{
    hash::BuildHasher,
    ops::Range,
    sync::{
        Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::*},
    },
};

use bytes::Bytes;
use foldhash::quality::FixedState;
use tokio::{sync::Notify, time::Instant};

use super::{
    Failure,
    cancellations::Cancellations,
    response::{ReceivedLease, ResponseData},
};
use crate::{
    Error,
    client::{encoding::text, lock},
};

/// Events are identified by their position in the lease, from 0. With `order = priority`, their ids
/// are not in order.
pub(super) struct Lease {
    pub key: String,
    pub token: u64,
    /// Identifies the key in the set of running keys. A collision only makes one key wait for another.
    pub key_hash: u64,
    /// The key's previous lease was on the same stream.
    pub returning: bool,
    lost: AtomicBool,
    /// When the handler must have stopped. It no longer changes once the lease is lost.
    deadline: Mutex<Option<Instant>>,
    /// The position of the first event of the latest handler call.
    call_start: AtomicU64,
    /// Whether there are `changes`, `cancellations` or `failures`. Most calls have none, and so need
    /// not lock.
    is_dirty: AtomicBool,
    extras: OnceLock<Box<Extras>>,
}

/// What most leases never need. It is created on first use.
#[derive(Default)]
struct Extras {
    on_lost: Notify,
    mutable: Mutex<Mutable>,
}

#[derive(Default)]
struct Mutable {
    /// The state after the last event that succeeded.
    state: Bytes,
    /// The states that running events have set since then, sorted by position.
    changes: Vec<(u64, Bytes)>,
    cancellations: Cancellations,
    failures: Vec<(u64, Failure)>,
}

/// What an ack does besides finishing events.
pub(super) struct AckEffects {
    /// The key's new state, if it changes.
    pub state: Option<Bytes>,
    /// The names of the timers to cancel, each once.
    pub cancel_timers: Vec<String>,
}

/// The result of one handler call for the events of one lease.
pub(super) struct Outcome {
    /// How many events succeeded, and what else their ack does, if anything.
    pub done: usize,
    pub effects: Option<Box<AckEffects>>,
    /// The failure of the next event, if any.
    pub failure: Option<Failure>,
    /// The handler returned an error, so in a batch this event may not be the cause.
    pub whole_call_failed: bool,
}

impl Lease {
    /// `last_id` stands in for the key of an event that has none.
    #[inline]
    pub fn new(
        lease: &ReceivedLease,
        data: &ResponseData,
        last_id: u64,
        deadline: Option<Instant>,
    ) -> Self {
        let (key, hasher) = (text(data.get(lease.key)), FixedState::default());
        let new = Self {
            key: key.to_owned(),
            token: lease.token,
            key_hash: if key.is_empty() { hasher.hash_one(last_id) } else { hasher.hash_one(key) },
            returning: lease.returning,
            lost: AtomicBool::new(false),
            deadline: Mutex::new(deadline),
            call_start: AtomicU64::new(0),
            is_dirty: AtomicBool::new(false),
            extras: OnceLock::new(),
        };
        if !data.get(lease.state).is_empty() {
            // A copy, so that a state that is kept does not keep the whole response in memory.
            new.mutable().state = Bytes::copy_from_slice(data.get(lease.state));
        }
        new
    }

    fn extras(&self) -> &Extras {
        self.extras.get_or_init(Box::default)
    }

    fn mutable(&self) -> MutexGuard<'_, Mutable> {
        lock(&self.extras().mutable)
    }

    pub fn deadline(&self) -> Option<Instant> {
        *lock(&self.deadline)
    }

    pub fn set_deadline(&self, deadline: Option<Instant>) {
        if !self.is_lost() {
            *lock(&self.deadline) = deadline;
        }
    }

    pub fn lose(&self, deadline: Option<Instant>) {
        self.set_deadline(deadline);
        self.lost.store(true, Release);
        self.extras().on_lost.notify_waiters();
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(Acquire)
    }

    pub async fn lost(&self) {
        let notified = self.extras().on_lost.notified();
        if !self.is_lost() {
            notified.await;
        }
    }

    pub fn state(&self, position: u64) -> Bytes {
        let mutable = self.mutable();
        let after = mutable.changes.partition_point(|(at, _)| *at <= position);
        mutable.changes[..after].last().map_or(&mutable.state, |(_, state)| state).clone()
    }

    pub fn set_state(&self, position: u64, state: Bytes) {
        if position < self.call_start.load(Acquire) {
            return;
        }
        let changes = &mut self.mutable().changes;
        match changes.binary_search_by_key(&position, |(at, _)| *at) {
            Ok(index) => changes[index].1 = state,
            Err(index) => changes.insert(index, (position, state)),
        }
        self.is_dirty.store(true, Release);
    }

    pub fn cancel_timer(&self, position: u64, name: String) -> Result<(), Error> {
        let mut mutable = self.mutable();
        if position >= self.call_start.load(Acquire) && !self.key.is_empty() {
            mutable.cancellations.add(position, name)?;
            self.is_dirty.store(true, Release);
        }
        Ok(())
    }

    pub fn fail(&self, position: u64, failure: Failure) {
        self.mutable().failures.push((position, failure));
        self.is_dirty.store(true, Release);
    }

    /// Starts a call at this position. A `Delivery` from an earlier call has no effect on it.
    pub fn begin(&self, position: u64) {
        self.call_start.store(position, Release);
        if self.is_dirty.load(Acquire) {
            let mut mutable = self.mutable();
            self.is_dirty.store(false, Release);
            mutable.changes.clear();
            mutable.cancellations = Cancellations::default();
            mutable.failures.clear();
        }
    }

    /// Works out the outcome of the events at `positions`, whose handler returned `result`.
    #[inline]
    pub fn outcome(&self, positions: Range<u64>, result: &Result<(), Failure>) -> Outcome {
        let Range { start, mut end } = positions;
        if let Err(failure) = result {
            let failure = Some(failure.clone());
            return Outcome { done: 0, effects: None, failure, whole_call_failed: true };
        }
        let (mut effects, mut failure) = (None, None);
        if self.is_dirty.load(Acquire) {
            let mutable = &mut *self.mutable();
            self.is_dirty.store(false, Release);
            for (at, failed) in mutable.failures.drain(..) {
                if (start..end).contains(&at) {
                    (end, failure) = (at, Some(failed));
                }
            }
            let last = mutable.changes.drain(..).rfind(|(at, _)| (start..end).contains(at));
            let state = last.map(|(_, state)| state).inspect(|state| mutable.state = state.clone());
            let cancel_timers = mutable.cancellations.take(start..end);
            if state.is_some() || !cancel_timers.is_empty() {
                effects = Some(Box::new(AckEffects { state, cancel_timers }));
            }
        }
        Outcome { done: (end - start) as usize, effects, failure, whole_call_failed: false }
    }
}
