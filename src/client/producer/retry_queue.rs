//! The events of keys that the server has refused, waiting for a retry while other keys go on.
//!
//! After a refusal, the key's later events are diverted here too. Once every batch that was in flight
//! has been answered, none of the key's events is missing. They are then retried in order, one batch
//! at a time, until the key has caught up.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use tokio::time::Instant;

use super::{
    accumulator::Accumulator,
    batch::{OrderingKey, QueuedEvent},
};
use crate::Error;

pub(super) struct RetryQueue {
    accumulator: Arc<Accumulator>,
    keys: HashMap<OrderingKey, RefusedKey>,
    bytes: usize,
    /// The value of `bytes` that the accumulator was last given.
    reported_bytes: usize,
}

struct RefusedKey {
    /// By ordinal.
    events: BTreeMap<u64, QueuedEvent>,
    /// The serial of the last batch that may contain events of this key.
    last_batch: u64,
    retry_at: Instant,
    refusal: Error,
}

impl RefusedKey {
    fn first(&self) -> Option<&QueuedEvent> {
        self.events.values().next()
    }
}

impl RetryQueue {
    pub fn new(accumulator: Arc<Accumulator>) -> Self {
        Self { accumulator, keys: HashMap::new(), bytes: 0, reported_bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Adds a refused event. `last_batch` is the serial of the last batch that has been sent.
    pub fn add(&mut self, queued: QueuedEvent, refusal: Error, retry_at: Instant, last_batch: u64) {
        let key = self.keys.entry(OrderingKey::of(&queued.event)).or_insert_with_key(|key| {
            self.accumulator.set_retrying(key, true);
            RefusedKey { events: BTreeMap::new(), last_batch, retry_at, refusal: refusal.clone() }
        });
        // The refusal of the key's first event decides why the key waits, and for how long.
        if key.first().is_none_or(|first| queued.ordinal < first.ordinal) {
            (key.retry_at, key.refusal) = (retry_at, refusal);
        }
        self.bytes += queued.bytes;
        key.events.insert(queued.ordinal, queued);
    }

    /// Keeps an unsent event if its key is waiting for a retry, and otherwise returns it.
    pub fn divert(&mut self, queued: QueuedEvent) -> Option<QueuedEvent> {
        let Some(key) = self.keys.get_mut(&OrderingKey::of(&queued.event)) else {
            return Some(queued);
        };
        self.bytes += queued.bytes;
        key.events.insert(queued.ordinal, queued);
        None
    }

    /// Takes the events to retry in the batch with the serial `next`: up to `max_bytes`, or one event.
    pub fn take_due(
        &mut self,
        now: Instant,
        answered: u64,
        next: u64,
        max_bytes: usize,
    ) -> Vec<QueuedEvent> {
        let options = &self.accumulator.options;
        let (mut taken, mut bytes) = (Vec::new(), 0);
        let is_due = |key: &&mut RefusedKey| key.last_batch <= answered && key.retry_at <= now;
        let mut due: Vec<_> = self.keys.values_mut().filter(is_due).collect();
        // Oldest first, so that no key starves while the queue stays full.
        due.sort_by_cached_key(|key| key.first().map(|first| first.ordinal));
        for key in due {
            while taken.len() < options.batch_events
                && bytes < options.batch_bytes
                && let Some(first) = key.events.first_entry()
                && (taken.is_empty() || bytes + first.get().bytes <= max_bytes)
            {
                key.last_batch = next;
                bytes += first.get().bytes;
                taken.push(first.remove());
            }
        }
        self.bytes -= bytes;
        taken.sort_by_key(|queued| queued.ordinal);
        taken
    }

    /// Takes events in ordinal order, each with its key's refusal. `from` gets a key's first event,
    /// and returns the ordinal from which to take that key's events, if any.
    pub fn take(
        &mut self,
        from: impl Fn(&QueuedEvent) -> Option<u64>,
    ) -> Vec<(QueuedEvent, Error)> {
        let mut taken = Vec::new();
        for key in self.keys.values_mut() {
            let Some(ordinal) = key.first().and_then(&from) else { continue };
            let events = key.events.split_off(&ordinal).into_values();
            taken.extend(events.map(|queued| (queued, key.refusal.clone())));
        }
        self.bytes -= taken.iter().map(|(queued, _)| queued.bytes).sum::<usize>();
        taken.sort_by_key(|(queued, _)| queued.ordinal);
        taken
    }

    pub fn first_ordinal(&self) -> Option<u64> {
        self.keys.values().filter_map(|key| Some(key.first()?.ordinal)).min()
    }

    /// Forgets the keys that have caught up, and reports the queue's size to the accumulator.
    pub fn prune(&mut self, answered: u64) {
        if self.is_empty() {
            return;
        }
        let caught_up =
            self.keys.extract_if(|_, key| key.events.is_empty() && key.last_batch <= answered);
        caught_up.for_each(|(key, _)| self.accumulator.set_retrying(&key, false));
        let before = std::mem::replace(&mut self.reported_bytes, self.bytes);
        self.accumulator.update_retry_bytes(before, self.bytes);
    }

    /// When the next key is due for a retry or times out.
    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let timer = |key: &RefusedKey| {
            let deadline = key.first()?.deadline;
            Some(if key.retry_at > now { key.retry_at.min(deadline) } else { deadline })
        };
        self.keys.values().filter_map(timer).min()
    }
}
