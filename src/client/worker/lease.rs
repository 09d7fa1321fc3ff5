//! The part of a lease that handlers can see: its key, the key's state, whether it is lost, and what the
//! running events have asked their acks to do.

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
    emits::EmitBuffer,
    pending_acks::PendingAcks,
    response::{ReceivedLease, ResponseData},
};
use crate::{
    Error, ErrorKind, Event,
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
    /// The handler calls of the events before this position have ended.
    call_start: AtomicU64,
    /// Whether there are `changes`, `cancellations`, `emits` or `failures`. Most calls have none, and so
    /// need not lock.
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
    /// What running events have emitted, sorted by position.
    emits: Vec<(u64, EmitBuffer)>,
    failures: Vec<(u64, Failure)>,
}

/// The result of one handler call for the events of one lease.
pub(super) struct Outcome {
    /// How many events succeeded.
    pub done: u64,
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

    /// Locks the effects of the call that has the event at `position`, unless that call has ended.
    fn running_call(&self, position: u64) -> Option<MutexGuard<'_, Mutable>> {
        let mutable = self.mutable();
        // Either this sees that the call has ended, or `end_call` sees the flag and waits for the lock.
        self.is_dirty.store(true, SeqCst);
        (position >= self.call_start.load(SeqCst)).then_some(mutable)
    }

    pub fn set_state(&self, position: u64, state: Bytes) {
        let Some(mut mutable) = self.running_call(position) else { return };
        let changes = &mut mutable.changes;
        match changes.binary_search_by_key(&position, |(at, _)| *at) {
            Ok(index) => changes[index].1 = state,
            Err(index) => changes.insert(index, (position, state)),
        }
    }

    pub fn cancel_timer(&self, position: u64, name: &str) -> Result<(), Error> {
        if let Some(mut mutable) = self.running_call(position).filter(|_| !self.key.is_empty()) {
            mutable.cancellations.add(position, name)?;
            if let Ok(index) = mutable.emits.binary_search_by_key(&position, |(at, _)| *at) {
                mutable.emits[index].1.cancel_timer(name);
            }
        }
        Ok(())
    }

    pub fn emit(&self, position: u64, queue: &str, event: &Event) -> Result<(), Error> {
        let Some(mut mutable) = self.running_call(position) else {
            let message =
                "the event's handler has returned, so nothing can be emitted with its ack";
            return Err(Error::new(ErrorKind::Closed, message));
        };
        let emits = &mut mutable.emits;
        match emits.binary_search_by_key(&position, |(at, _)| *at) {
            Ok(index) => emits[index].1.add(queue, event, &self.key)?,
            Err(index) => {
                let mut first = EmitBuffer::default();
                first.add(queue, event, &self.key)?;
                emits.insert(index, (position, first));
            }
        }
        Ok(())
    }

    pub fn fail(&self, position: u64, failure: Failure) {
        self.mutable().failures.push((position, failure));
        self.is_dirty.store(true, Release);
    }

    /// Starts a call. It discards what a delivery of the last call did while that call was ending.
    #[inline]
    pub fn begin_call(&self) {
        if self.is_dirty.load(Acquire) {
            let mutable = &mut *self.mutable();
            self.is_dirty.store(false, Release);
            *mutable = Mutable { state: mutable.state.clone(), ..Mutable::default() };
        }
    }

    /// Ends the call of the events at `positions`, whose handler returned `result`, and works out its
    /// outcome. Its deliveries have no effect from now on.
    #[inline]
    pub fn end_call(&self, positions: &Range<u64>, result: &Result<(), Failure>) -> Outcome {
        let Range { start, mut end } = *positions;
        self.call_start.store(end, SeqCst);
        if let Err(failure) = result {
            return Outcome { done: 0, failure: Some(failure.clone()), whole_call_failed: true };
        }
        let mut failure = None;
        if self.is_dirty.load(SeqCst) {
            for (at, failed) in self.mutable().failures.drain(..) {
                if (start..end).contains(&at) {
                    (end, failure) = (at, Some(failed));
                }
            }
        }
        Outcome { done: end - start, failure, whole_call_failed: false }
    }

    /// Moves the effects of the `acked` events to their acks, and discards those of all other events.
    /// Returns the size of the emitted events that it has moved. `queue` is the worker's own.
    #[inline]
    pub fn move_effects(&self, acked: Range<u64>, queue: &str, acks: &mut PendingAcks) -> usize {
        if !self.is_dirty.load(Acquire) {
            return 0;
        }
        let mutable = &mut *self.mutable();
        self.is_dirty.store(false, Release);
        let mut emit_bytes = 0;
        for (at, emits) in mutable.emits.drain(..).filter(|(at, _)| acked.contains(at)) {
            let (emits, sets_timer) = emits.finish(queue);
            emit_bytes += emits.encoded.len();
            acks.add_emits(at, emits, sets_timer);
        }
        for (at, state) in mutable.changes.drain(..).filter(|(at, _)| acked.contains(at)) {
            mutable.state = state.clone();
            acks.set_state(at, state);
        }
        for (name, positions) in mutable.cancellations.take() {
            positions.range(acked.clone()).for_each(|at| acks.cancel_timer(*at, &name));
        }
        emit_bytes
    }
}
