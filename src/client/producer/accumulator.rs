//! The bounded buffer between `send` and the background tasks, and the state that they share.
//!
//! There is a `BatchBuffer` for each shard. Until a server reports the shard count, there is only one.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use keylane_core::limits::SHARDS;
use tokio::{sync::Notify, time::Instant};

use super::{
    batch::{Batch, OrderingKey},
    batch_buffer::BatchBuffer,
    confirmation::BatchResults,
    interceptor::Observer,
    options::Options,
};
use crate::{Error, ErrorKind, Event, client::lock};

/// A bit for each shard.
type ShardSet = u64;
const _: () = assert!(SHARDS <= ShardSet::BITS);

pub(super) struct Accumulator {
    pub options: Options,
    /// The interceptors, if there are any.
    pub observer: Option<Arc<dyn Observer>>,
    /// Wakes a shard's task.
    pub wake_shard: [Notify; SHARDS as usize],
    /// Wakes the callers that wait for room, for a flush or for the producer to close.
    progress: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    buffers: Vec<BatchBuffer>,
    /// The shard of the last event that could go to any shard.
    round_robin: usize,
    /// The queue's shard count, if a server has reported one that differs from `buffers.len()`.
    new_shard_count: Option<usize>,
    /// The shards that have nothing in flight, and wait for the resharding.
    idle: ShardSet,
    /// The number of events queued so far.
    next_ordinal: u64,
    /// The batches that still lack results, by first ordinal, with the number of results they have.
    incomplete: BTreeMap<u64, usize>,
    /// The size of all events that have no result yet.
    bytes: usize,
    /// The keys in retry queues, with the number of shards on which they are, and their total size.
    retrying_keys: HashMap<OrderingKey, usize>,
    retry_bytes: usize,
    closed: Option<Error>,
    /// Set by `stop_on_failure`: unsent events from this ordinal on fail with this error.
    stop: Option<(u64, Error)>,
    first_failure: Option<Error>,
    finished: bool,
}

impl State {
    /// Ordinary events may fill half of the buffer. Events that wait for a retry may use the other
    /// half, so that a refused key does not block the others.
    fn has_room(&self, events: &[Event], options: &Options) -> bool {
        let half = options.buffer_bytes / 2;
        self.bytes < half
            || (self.bytes - self.retry_bytes.min(half).min(self.bytes) < half
                && !events
                    .iter()
                    .any(|event| self.retrying_keys.contains_key(&OrderingKey::of(event))))
    }

    /// Returns the event's shard if it must be woken, because a batch was opened or sealed.
    fn append(
        &mut self,
        event: &Event,
        options: &Options,
        on_placed: impl FnOnce(&Arc<BatchResults>, usize),
    ) -> ShardSet {
        let shard = shard_of(event, self.buffers.len(), &mut self.round_robin);
        let buffer = &mut self.buffers[shard];
        let opens = buffer.linger_end().is_none();
        if opens {
            self.incomplete.insert(self.next_ordinal, 0);
        }
        self.bytes += buffer.add(event, self.next_ordinal, options, on_placed);
        self.next_ordinal += 1;
        ShardSet::from(opens || buffer.linger_end().is_none()) << shard
    }

    fn seal(&mut self, options: &Options) {
        self.buffers.iter_mut().for_each(|buffer| buffer.seal(options));
    }

    fn all_shards(&self) -> ShardSet {
        ShardSet::MAX >> (ShardSet::BITS as usize - self.buffers.len())
    }

    /// The ordinal below which every event has a result.
    fn first_incomplete(&self) -> u64 {
        self.incomplete.keys().next().copied().unwrap_or(self.next_ordinal)
    }
}

/// Picks an event's shard. Events that can go to any shard are spread round-robin.
pub(super) fn shard_of(event: &Event, count: usize, round_robin: &mut usize) -> usize {
    if count == 1 {
        return 0;
    }
    let next_in_turn = || {
        *round_robin = (*round_robin + 1) % count;
        *round_robin
    };
    event.route().shard(count as u32).map_or_else(next_in_turn, |shard| shard as usize)
}

/// The methods that `Producer` calls.
impl Accumulator {
    pub fn new(options: Options, observer: Option<Arc<dyn Observer>>) -> Self {
        let state = State { buffers: vec![BatchBuffer::default()], ..State::default() };
        let wake_shard = [const { Notify::const_new() }; SHARDS as usize];
        Self { options, observer, wake_shard, progress: Notify::new(), state: Mutex::new(state) }
    }

    /// Waits for room, and queues all of `events`. `on_placed` gets the batch and position of each.
    pub async fn append(
        &self,
        events: &[Event],
        mut on_placed: impl FnMut(&Arc<BatchResults>, usize),
    ) -> Result<(), Error> {
        // Yield now and then, so that a loop of sends cannot starve the background task.
        tokio::task::coop::consume_budget().await;
        let appended = self.wait_for(|state| {
            if let Some(closed) = &state.closed {
                return Some(Err(closed.clone()));
            }
            if !state.has_room(events, &self.options) {
                // Nothing can be added to the open batches, so lingering would only waste time.
                self.end_linger(state);
                return None;
            }
            let append =
                |to_wake, event| state.append(event, &self.options, &mut on_placed) | to_wake;
            Some(Ok(events.iter().fold(0, append)))
        });
        self.wake(appended.await?);
        Ok(())
    }

    /// Ends the linger of all open batches.
    pub fn flush_soon(&self) {
        self.end_linger(&mut lock(&self.state));
    }

    fn end_linger(&self, state: &mut State) {
        let now = Instant::now();
        for (buffer, wake_shard) in state.buffers.iter_mut().zip(&self.wake_shard) {
            if buffer.end_linger(now) {
                wake_shard.notify_one();
            }
        }
    }

    pub async fn flush(&self) {
        let (next_ordinal, shards) = {
            let mut state = lock(&self.state);
            state.seal(&self.options);
            (state.next_ordinal, state.all_shards())
        };
        self.wake(shards);
        self.wait_for(|state| (state.first_incomplete() >= next_ordinal).then_some(())).await;
    }

    pub fn close(&self) {
        self.close_with(Error::new(ErrorKind::Closed, "the producer is closed"));
    }

    fn close_with(&self, error: Error) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert(error);
        state.seal(&self.options);
        self.wake(state.all_shards());
        self.progress.notify_waiters();
    }

    /// Waits for the background task to end, and returns the first failure of any event.
    pub async fn finished(&self) -> Result<(), Error> {
        let failure =
            self.wait_for(|state| state.finished.then(|| state.first_failure.clone())).await;
        failure.map_or(Ok(()), Err)
    }

    fn wake(&self, mut shards: ShardSet) {
        while shards != 0 {
            self.wake_shard[shards.trailing_zeros() as usize].notify_one();
            shards &= shards - 1;
        }
    }

    async fn wait_for<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let progress = {
                let mut state = lock(&self.state);
                match attempt(&mut state) {
                    Some(value) => return value,
                    None => self.progress.notified(),
                }
            };
            progress.await;
        }
    }
}

/// A snapshot of one shard's buffer.
pub(super) struct BufferStatus {
    /// The ordinal of the buffer's first event, or the next ordinal if it is empty.
    pub first_ordinal: u64,
    pub is_empty: bool,
    pub is_closed: bool,
    /// When the linger of the open batch ends.
    pub linger_end: Option<Instant>,
}

/// The methods that the background task calls.
impl Accumulator {
    /// Moves a shard's sealed batches to `ready`. The open batch follows `extra_time` after its linger.
    pub fn take(&self, shard: usize, ready: &mut VecDeque<Batch>, extra_time: Duration) {
        let buffer = &mut lock(&self.state).buffers[shard];
        if buffer.linger_end().is_some_and(|end| end + extra_time <= Instant::now()) {
            buffer.seal(&self.options);
        }
        ready.append(&mut buffer.sealed);
    }

    pub fn take_all(&self, shard: usize, ready: &mut VecDeque<Batch>) {
        let buffer = &mut lock(&self.state).buffers[shard];
        buffer.seal(&self.options);
        ready.append(&mut buffer.sealed);
    }

    pub fn status(&self, shard: usize) -> BufferStatus {
        let state = lock(&self.state);
        let buffer = &state.buffers[shard];
        BufferStatus {
            first_ordinal: buffer.first_ordinal().unwrap_or(state.next_ordinal),
            is_empty: buffer.first_ordinal().is_none(),
            is_closed: state.closed.is_some(),
            linger_end: buffer.linger_end(),
        }
    }

    /// Records the shard count that a server has reported.
    pub fn set_shard_count(&self, count: usize) {
        // A later server may allow more shards than this client. It then splits the batches itself.
        let count = if count > SHARDS as usize { 1 } else { count };
        let mut state = lock(&self.state);
        if count != state.buffers.len() {
            state.new_shard_count = Some(count);
            self.wake(state.all_shards());
        }
    }

    pub fn new_shard_count(&self) -> Option<usize> {
        lock(&self.state).new_shard_count
    }

    /// Records that a shard has stopped sending, and returns whether all shards have.
    pub fn set_idle(&self, shard: usize) -> bool {
        let mut state = lock(&self.state);
        let (before, all) = (state.idle, state.all_shards());
        state.idle |= 1 << shard;
        if state.idle == all && before != all {
            self.wake(all);
        }
        state.idle == all
    }

    /// Replaces the buffers with `count` empty ones, and returns the batches of the old ones.
    pub fn replace_buffers(&self, count: usize) -> Vec<VecDeque<Batch>> {
        let mut state = lock(&self.state);
        state.seal(&self.options);
        // Start at a random shard, or all producers that send only one event would pick the same one.
        (state.round_robin, state.new_shard_count, state.idle) =
            (fastrand::usize(..count), None, 0);
        let buffers = (0..count).map(|_| BatchBuffer::new(count > 1)).collect();
        std::mem::replace(&mut state.buffers, buffers)
            .into_iter()
            .map(|buffer| buffer.sealed)
            .collect()
    }

    /// Records a failure, and returns the ordinal that the next event will get.
    pub fn on_failure(&self, error: &Error) -> u64 {
        let mut state = lock(&self.state);
        state.first_failure.get_or_insert_with(|| error.clone());
        state.next_ordinal
    }

    /// Closes the producer, and makes every shard fail its unsent events from this ordinal on.
    pub fn stop(&self, from: u64, error: &Error) {
        let mut state = lock(&self.state);
        if state.stop.as_ref().is_none_or(|(earlier, _)| from < *earlier) {
            state.stop = Some((from, error.clone()));
        }
        drop(state);
        self.close_with(error.clone());
    }

    pub fn stopped(&self) -> Option<(u64, Error)> {
        lock(&self.state).stop.clone()
    }

    /// Records that `count` more events of a batch have their results, which frees `bytes`.
    pub fn on_complete(&self, results: &BatchResults, count: usize, bytes: usize) {
        let mut state = lock(&self.state);
        state.bytes -= bytes;
        let completed = state.incomplete.entry(results.first_ordinal).or_default();
        *completed += count;
        if results.count.get() == Some(completed) {
            state.incomplete.remove(&results.first_ordinal);
        }
        self.progress.notify_waiters();
    }

    /// Records that a key has entered or left one shard's retry queue.
    pub fn set_retrying(&self, key: &OrderingKey, is_retrying: bool) {
        let keys = &mut lock(&self.state).retrying_keys;
        let shards = keys.entry(key.clone()).or_default();
        *shards = if is_retrying { *shards + 1 } else { *shards - 1 };
        if *shards == 0 {
            keys.remove(key);
            self.progress.notify_waiters();
        }
    }

    /// Records that the size of one shard's retry queue has changed.
    pub fn update_retry_bytes(&self, before: usize, bytes: usize) {
        let mut state = lock(&self.state);
        state.retry_bytes = state.retry_bytes - before + bytes;
        if before < bytes {
            self.progress.notify_waiters();
        }
    }

    pub fn has_unconfirmed(&self) -> bool {
        !lock(&self.state).incomplete.is_empty()
    }

    /// The background task has ended.
    pub fn finish(&self) {
        self.observer.iter().for_each(|observer| observer.closed());
        lock(&self.state).finished = true;
        self.progress.notify_waiters();
    }
}
