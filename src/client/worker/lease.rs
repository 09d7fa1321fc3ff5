//! The part of a lease that handlers can see: its key, the key's state, and whether it is lost.

use std::{
    hash::BuildHasher,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::*},
    },
};

use bytes::Bytes;
use foldhash::quality::FixedState;
use tokio::{sync::Notify, time::Instant};

use super::Failure;
use crate::{client::lock, proto as pb};

/// Events are identified by their position in the lease, from 0. With `order = priority`, their ids
/// are not in order.
#[derive(Default)]
pub(super) struct Lease {
    pub key: String,
    pub token: u64,
    /// Identifies the key in the set of running keys. A collision only makes one key wait for another.
    pub key_hash: u64,
    /// The key's previous lease was on the same stream.
    pub returning: bool,
    lost: AtomicBool,
    on_lost: Notify,
    /// The position of the first event of the latest handler call.
    call_start: AtomicU64,
    /// Whether there are `changes` or `failures`. Most calls have neither, and so need not lock.
    is_dirty: AtomicBool,
    mutable: Mutex<Mutable>,
}

#[derive(Default)]
struct Mutable {
    /// When the handler must have stopped. It no longer changes once the lease is lost.
    deadline: Option<Instant>,
    /// The state after the last event that succeeded.
    state: Bytes,
    /// The states that running events have set since then, sorted by position.
    changes: Vec<(u64, Bytes)>,
    failures: Vec<(u64, Failure)>,
}

/// The result of one handler call for the events of one lease.
pub(super) struct Outcome {
    /// How many events succeeded, and the key's new state if they changed it.
    pub done: usize,
    pub state: Option<Bytes>,
    /// The failure of the next event, if any.
    pub failure: Option<Failure>,
    /// The handler returned an error, so in a batch this event may not be the cause.
    pub whole_call_failed: bool,
}

impl Lease {
    /// `last_id` stands in for the key of an event that has none.
    pub fn new(lease: pb::Lease, last_id: u64, deadline: Option<Instant>) -> Self {
        let pb::Lease { key, token, state, returning, .. } = lease;
        let hasher = FixedState::default();
        let key_hash =
            if key.is_empty() { hasher.hash_one(last_id) } else { hasher.hash_one(&key) };
        let mutable = Mutex::new(Mutable { deadline, state, ..Mutable::default() });
        Self { key, token, key_hash, returning, mutable, ..Self::default() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        lock(&self.mutable).deadline
    }

    pub fn set_deadline(&self, deadline: Option<Instant>) {
        if !self.is_lost() {
            lock(&self.mutable).deadline = deadline;
        }
    }

    pub fn lose(&self, deadline: Option<Instant>) {
        self.set_deadline(deadline);
        self.lost.store(true, Release);
        self.on_lost.notify_waiters();
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(Acquire)
    }

    pub async fn lost(&self) {
        let notified = self.on_lost.notified();
        if !self.is_lost() {
            notified.await;
        }
    }

    pub fn state(&self, position: u64) -> Bytes {
        let mutable = lock(&self.mutable);
        let after = mutable.changes.partition_point(|(at, _)| *at <= position);
        mutable.changes[..after].last().map_or(&mutable.state, |(_, state)| state).clone()
    }

    pub fn set_state(&self, position: u64, state: Bytes) {
        if position < self.call_start.load(Acquire) {
            return;
        }
        let changes = &mut lock(&self.mutable).changes;
        match changes.binary_search_by_key(&position, |(at, _)| *at) {
            Ok(index) => changes[index].1 = state,
            Err(index) => changes.insert(index, (position, state)),
        }
        self.is_dirty.store(true, Release);
    }

    pub fn fail(&self, position: u64, failure: Failure) {
        lock(&self.mutable).failures.push((position, failure));
        self.is_dirty.store(true, Release);
    }

    /// Starts a call at this position. A `Delivery` from an earlier call has no effect on it.
    pub fn begin(&self, position: u64) {
        self.call_start.store(position, Release);
        if self.is_dirty.load(Acquire) {
            let mut mutable = lock(&self.mutable);
            self.is_dirty.store(false, Release);
            mutable.changes.clear();
            mutable.failures.clear();
        }
    }

    /// Works out the outcome of the events at `positions`, whose handler returned `result`.
    pub fn outcome(&self, positions: Range<u64>, result: &Result<(), Failure>) -> Outcome {
        let Range { start, mut end } = positions;
        if let Err(failure) = result {
            let failure = Some(failure.clone());
            return Outcome { done: 0, state: None, failure, whole_call_failed: true };
        }
        let (mut state, mut failure) = (None, None);
        if self.is_dirty.load(Acquire) {
            let mutable = &mut *lock(&self.mutable);
            self.is_dirty.store(false, Release);
            for (at, failed) in mutable.failures.drain(..) {
                if (start..end).contains(&at) {
                    (end, failure) = (at, Some(failed));
                }
            }
            let last = mutable.changes.drain(..).rfind(|(at, _)| (start..end).contains(at));
            state = last.map(|(_, state)| state).inspect(|state| mutable.state = state.clone());
        }
        Outcome { done: (end - start) as usize, state, failure, whole_call_failed: false }
    }
}
