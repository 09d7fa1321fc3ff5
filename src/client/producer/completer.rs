//! Sets the results of one shard's events, and fails the events that are queued behind a failed one.

use std::{collections::HashMap, sync::Arc};

use super::{
    Receipt,
    accumulator::Accumulator,
    batch::{Batch, Contents, OrderingKey, QueuedEvent},
    confirmation::Ids,
};
use crate::{Error, ErrorKind};

pub(super) struct Completer {
    accumulator: Arc<Accumulator>,
    /// For each key with a failed event: its events below this ordinal fail with this error. They
    /// were queued before the program could know of the failure.
    failed_keys: HashMap<OrderingKey, (u64, Error)>,
    /// Set by `stop_on_failure`: all events from this ordinal on fail with this error.
    stopped: Option<(u64, Error)>,
}

impl Completer {
    pub fn new(accumulator: Arc<Accumulator>) -> Self {
        Self { accumulator, failed_keys: HashMap::new(), stopped: None }
    }

    /// Completes a batch whose events were all stored.
    pub fn complete_batch(&self, batch: Batch, ids: Ids) {
        if let Contents::Original { results, count, .. } = &batch.contents
            && self.accumulator.observer.is_none()
        {
            results.set_all(ids);
            return self.accumulator.on_complete(results, *count, batch.encoded.len());
        }
        for (position, queued) in batch.unpack().into_iter().enumerate() {
            self.complete(queued, Ok(ids.receipt(position)));
        }
    }

    pub fn complete(&self, queued: QueuedEvent, result: Result<Receipt, Error>) {
        if let Some(observer) = &self.accumulator.observer {
            observer.acknowledged(&queued.event, &result);
        }
        queued.results.set(queued.position, result);
        self.accumulator.on_complete(&queued.results, 1, queued.bytes);
    }

    /// Fails an event permanently. The events of its key that are already queued will fail too.
    pub fn fail(&mut self, queued: QueuedEvent, error: &Error) {
        let next_ordinal = self.accumulator.on_failure(error);
        let is_ordered = !queued.event.key.is_empty() || queued.event.source().is_some();
        if is_ordered && self.inherited_error(&queued).is_none() {
            let message = format!("not sent, because an earlier event of its key failed: {error}");
            let behind = Error::new(ErrorKind::BehindRefused, message);
            self.failed_keys.insert(OrderingKey::of(&queued.event), (next_ordinal, behind));
        }
        if self.can_stop() {
            let message = format!("not sent, because the producer stopped at a failure: {error}");
            let (_, stopped) = self.stopped.insert((0, Error::new(ErrorKind::Closed, message)));
            // Other shards still send the events before this one, so that the first error in sending
            // order is a real failure and not `Closed`.
            self.accumulator.stop(queued.ordinal, stopped);
        }
        self.complete(queued, Err(error.clone()));
    }

    pub fn fail_batch(&mut self, batch: Batch, error: &Error) {
        batch.unpack().into_iter().for_each(|queued| self.fail(queued, error));
    }

    /// Fails events that were waiting for a retry, each with its inherited error or its last refusal.
    pub fn fail_refused(&mut self, events: Vec<(QueuedEvent, Error)>) {
        for (queued, refusal) in events {
            let error = self.inherited_error(&queued).unwrap_or(refusal);
            self.fail(queued, &error);
        }
    }

    /// The error that an event must fail with, instead of being sent, because of an earlier failure.
    pub fn inherited_error(&self, queued: &QueuedEvent) -> Option<Error> {
        let failed = self.failed_keys.get(&OrderingKey::of(&queued.event));
        let failed = failed.filter(|(below, _)| queued.ordinal < *below);
        let stopped = self.stopped.as_ref().filter(|(from, _)| queued.ordinal >= *from);
        failed.or(stopped).map(|(_, error)| error.clone())
    }

    /// Completes an event with its inherited error, or returns the event if it may be sent.
    pub fn filter(&self, queued: QueuedEvent) -> Option<QueuedEvent> {
        let Some(error) = self.inherited_error(&queued) else { return Some(queued) };
        self.complete(queued, Err(error));
        None
    }

    /// If false, no event has an inherited error.
    pub fn has_failures(&self) -> bool {
        !self.failed_keys.is_empty() || self.stopped.is_some()
    }

    pub fn stopped_from(&self) -> Option<u64> {
        self.stopped.as_ref().map(|(from, _)| *from)
    }

    /// Picks up a stop that a failure on another shard has caused.
    pub fn sync_stop(&mut self) {
        if self.can_stop() {
            self.stopped = self.accumulator.stopped();
        }
    }

    fn can_stop(&self) -> bool {
        self.accumulator.options.stop_on_failure && self.stopped_from() != Some(0)
    }

    /// Forgets the failures that can no longer affect any event.
    pub fn prune(&mut self, first_incomplete: u64) {
        self.failed_keys.retain(|_, (below, _)| *below > first_incomplete);
    }
}
