//! The part of a lease that its handlers see: its key, its state, and whether it is lost.

use std::{
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::*},
    },
};

use bytes::Bytes;
use tokio::{sync::Notify, time::Instant};

use super::Failure;
use crate::client::lock;

/// Events are named by their position under the lease, from 0: with priorities, ids are in no order.
pub(super) struct Lease {
    pub key: String,
    pub token: u64,
    /// Stands for the key among those that are running. A collision would only make one wait.
    pub lane: u64,
    /// The key's previous lease was on the same stream.
    pub returning: bool,
    lost: AtomicBool,
    on_lost: Notify,
    /// The position of the first event of the latest turn.
    turn_start: AtomicU64,
    /// Whether `notes` has anything for `settle`, so that most events need not lock it.
    noted: AtomicBool,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    /// When its handler must have stopped. It stays as it is once the lease is lost.
    deadline: Option<Instant>,
    /// The state after the last event that succeeded.
    state: Bytes,
    /// What running events have set since, by rising position.
    changes: Vec<(u64, Bytes)>,
    failures: Vec<(u64, Failure)>,
}

/// What became of a handler's events of one lease.
pub(super) struct Outcome {
    /// How many succeeded, and the state that they left if they changed it.
    pub done: usize,
    pub state: Option<Bytes>,
    /// Of the event after those.
    pub failure: Option<Failure>,
    /// The failure is that of the whole call, and does not name this event.
    pub failed_whole: bool,
}

impl Lease {
    pub fn new(
        key: String,
        token: u64,
        lane: u64,
        state: Bytes,
        returning: bool,
        deadline: Option<Instant>,
    ) -> Self {
        Self {
            key,
            token,
            lane,
            returning,
            lost: AtomicBool::new(false),
            on_lost: Notify::new(),
            turn_start: AtomicU64::new(0),
            noted: AtomicBool::new(false),
            notes: Mutex::new(Notes { deadline, state, ..Notes::default() }),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        lock(&self.notes).deadline
    }

    pub fn set_deadline(&self, deadline: Option<Instant>) {
        if !self.is_lost() {
            lock(&self.notes).deadline = deadline;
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
        let notes = lock(&self.notes);
        let after = notes.changes.partition_point(|(at, _)| *at <= position);
        notes.changes[..after].last().map_or(&notes.state, |(_, state)| state).clone()
    }

    pub fn set_state(&self, position: u64, state: Bytes) {
        if position < self.turn_start.load(Acquire) {
            return;
        }
        let changes = &mut lock(&self.notes).changes;
        match changes.binary_search_by_key(&position, |(at, _)| *at) {
            Ok(index) => changes[index].1 = state,
            Err(index) => changes.insert(index, (position, state)),
        }
        self.noted.store(true, Release);
    }

    pub fn fail(&self, position: u64, failure: Failure) {
        lock(&self.notes).failures.push((position, failure));
        self.noted.store(true, Release);
    }

    /// Starts a turn at this position. A `Delivery` that outlived its handler has no effect on it.
    pub fn begin(&self, position: u64) {
        self.turn_start.store(position, Release);
        if self.noted.load(Acquire) {
            let mut notes = lock(&self.notes);
            self.noted.store(false, Release);
            notes.changes.clear();
            notes.failures.clear();
        }
    }

    /// Sums up the events at `positions`, whose handler returned `result`.
    pub fn settle(&self, positions: Range<u64>, result: &Result<(), Failure>) -> Outcome {
        let Range { start, mut end } = positions;
        if let Err(failure) = result {
            return Outcome {
                done: 0,
                state: None,
                failure: Some(failure.clone()),
                failed_whole: true,
            };
        }
        let (mut state, mut failure) = (None, None);
        if self.noted.load(Acquire) {
            let notes = &mut *lock(&self.notes);
            self.noted.store(false, Release);
            for (at, noted) in notes.failures.drain(..) {
                if (start..end).contains(&at) {
                    (end, failure) = (at, Some(noted));
                }
            }
            let last = notes.changes.drain(..).rfind(|(at, _)| (start..end).contains(at));
            state = last.map(|(_, state)| state).inspect(|state| notes.state = state.clone());
        }
        Outcome { done: (end - start) as usize, state, failure, failed_whole: false }
    }
}
