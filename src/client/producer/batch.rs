//! Batches of queued events.
//!
//! A batch normally stays encoded from `send` until it is confirmed. It is unpacked into single
//! events only when they need different treatment, such as after a refusal.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::confirmation::BatchResults;
use crate::Event;

/// The events of one push request.
pub(super) struct Batch {
    /// The request's `events` field.
    pub encoded: Bytes,
    /// When `delivery_timeout` expires for the oldest event.
    pub deadline: Instant,
    pub contents: Contents,
}

pub(super) enum Contents {
    /// Exactly the events of `results`. `ordinals` may be empty if they are consecutive.
    Original { results: Arc<BatchResults>, count: usize, ordinals: Vec<u64> },
    /// Events from any number of original batches, sorted by ordinal.
    Repacked(Vec<QueuedEvent>),
}

/// One event that has been unpacked from its batch.
pub(super) struct QueuedEvent {
    pub event: Event,
    /// The results of its original batch, and its position in that batch.
    pub results: Arc<BatchResults>,
    pub position: usize,
    /// How many events the producer had queued before this one.
    pub ordinal: u64,
    pub deadline: Instant,
    /// Its encoded size, which counts toward `buffer_bytes`.
    pub bytes: usize,
}

/// Events with the same ordering key must be stored in the order in which they were queued.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum OrderingKey {
    Key(String),
    /// If a later offset were stored first, the server would drop the earlier one as a duplicate.
    Source(String),
}

impl OrderingKey {
    pub fn of(event: &Event) -> Self {
        match event.source() {
            Some(source) => Self::Source(source.to_owned()),
            None => Self::Key(event.key.clone()),
        }
    }
}

impl Batch {
    /// Returns `None` if there are no events.
    pub fn pack(events: Vec<QueuedEvent>) -> Option<Self> {
        let deadline = events.iter().map(|queued| queued.deadline).min()?;
        let mut encoded = Vec::with_capacity(events.iter().map(|queued| queued.bytes).sum());
        events.iter().for_each(|queued| queued.event.encode(&mut encoded));
        Some(Self { encoded: encoded.into(), deadline, contents: Contents::Repacked(events) })
    }

    /// Packs events into as many batches as it takes. `fits` gets the events of the current batch
    /// and their size, and decides whether the next event joins them.
    pub fn pack_while(
        events: Vec<QueuedEvent>,
        fits: impl Fn(&[QueuedEvent], usize, &QueuedEvent) -> bool,
    ) -> Vec<Self> {
        let (mut batches, mut events) = (Vec::new(), events.into_iter().peekable());
        while let Some(first) = events.next() {
            let (mut bytes, mut batch) = (first.bytes, vec![first]);
            while let Some(next) = events.next_if(|next| fits(&batch, bytes, next)) {
                bytes += next.bytes;
                batch.push(next);
            }
            batches.extend(Self::pack(batch));
        }
        batches
    }

    pub fn count(&self) -> usize {
        match &self.contents {
            Contents::Original { count, .. } => *count,
            Contents::Repacked(events) => events.len(),
        }
    }

    pub fn first_ordinal(&self) -> u64 {
        match &self.contents {
            Contents::Original { results, .. } => results.first_ordinal,
            Contents::Repacked(events) => events.first().map_or(0, |queued| queued.ordinal),
        }
    }

    pub fn unpack(self) -> Vec<QueuedEvent> {
        let Self { mut encoded, deadline, contents } = self;
        let (results, count, ordinals) = match contents {
            Contents::Repacked(events) => return events,
            Contents::Original { results, count, ordinals } => (results, count, ordinals),
        };
        let unpack = |position: usize| {
            let before = encoded.len();
            let mut event = Event::decode(&mut encoded);
            // Without a copy, one event that waits for a retry would keep its whole batch in memory.
            event.payload = Bytes::copy_from_slice(&event.payload);
            let consecutive = results.first_ordinal + position as u64;
            let ordinal = ordinals.get(position).copied().unwrap_or(consecutive);
            let bytes = before - encoded.len();
            QueuedEvent { event, results: results.clone(), position, ordinal, deadline, bytes }
        };
        (0..count).map(unpack).collect()
    }
}
