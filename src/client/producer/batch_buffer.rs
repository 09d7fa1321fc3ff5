//! Collects one shard's events into batches, until the background task takes them.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::Instant;

use super::{
    batch::{Batch, Contents},
    confirmation::BatchResults,
    options::Options,
};
use crate::Event;

#[derive(Default)]
pub(super) struct BatchBuffer {
    open: Option<OpenBatch>,
    pub sealed: VecDeque<Batch>,
    /// True if there are other shards, so that the ordinals in a batch are not consecutive.
    has_gaps: bool,
    /// The capacity to allocate for the next batch, estimated from the last one.
    last_size: usize,
}

/// The batch that is being filled.
struct OpenBatch {
    encoded: Vec<u8>,
    count: usize,
    ordinals: Vec<u64>,
    results: Arc<BatchResults>,
    created: Instant,
    linger_end: Instant,
}

impl BatchBuffer {
    pub fn new(has_gaps: bool) -> Self {
        Self { has_gaps, ..Self::default() }
    }

    /// Adds an event and returns its encoded size. `on_placed` gets the event's batch and position.
    pub fn add(
        &mut self,
        event: &Event,
        ordinal: u64,
        options: &Options,
        on_placed: impl FnOnce(&Arc<BatchResults>, usize),
    ) -> usize {
        let open = self.open.get_or_insert_with(|| {
            let created = Instant::now();
            OpenBatch {
                encoded: Vec::with_capacity(self.last_size),
                count: 0,
                ordinals: Vec::new(),
                results: BatchResults::new(ordinal),
                created,
                linger_end: created + options.linger,
            }
        });
        let before = open.encoded.len();
        event.encode(&mut open.encoded);
        on_placed(&open.results, open.count);
        open.count += 1;
        if self.has_gaps {
            open.ordinals.push(ordinal);
        }
        let after = open.encoded.len();
        if open.count >= options.batch_events || after >= options.batch_bytes {
            self.seal(options);
        }
        after - before
    }

    pub fn seal(&mut self, options: &Options) {
        let Some(OpenBatch { mut encoded, count, ordinals, results, created, .. }) =
            self.open.take()
        else {
            return;
        };
        self.last_size = encoded.len() + encoded.len() / 16;
        if encoded.capacity() > 2 * encoded.len() {
            encoded.shrink_to_fit();
        }
        let _ = results.count.set(count);
        self.sealed.push_back(Batch {
            encoded: encoded.into(),
            deadline: created + options.delivery_timeout,
            contents: Contents::Original { results, count, ordinals },
        });
    }

    /// When the open batch's `linger` ends, if there is an open batch.
    pub fn linger_end(&self) -> Option<Instant> {
        self.open.as_ref().map(|open| open.linger_end)
    }

    /// Ends the open batch's linger now, and returns false if it had already ended. The batch is not
    /// sealed, so that it can still grow while the shard is busy.
    pub fn end_linger(&mut self, now: Instant) -> bool {
        self.open
            .as_mut()
            .filter(|open| open.linger_end > now)
            .map(|open| open.linger_end = now)
            .is_some()
    }

    pub fn first_ordinal(&self) -> Option<u64> {
        let open = || self.open.as_ref().map(|open| open.results.first_ordinal);
        self.sealed.front().map(Batch::first_ordinal).or_else(open)
    }
}
