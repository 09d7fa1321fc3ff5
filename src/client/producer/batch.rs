//! Events on their way to the server: together as they were queued, or singly after a refusal.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::confirmation::Ticket;
use crate::Event;

/// The events of one push.
pub(super) struct Batch {
    /// Their encoding, as a request's `events`.
    pub encoded: Bytes,
    /// When the first of them is given up.
    pub deadline: Instant,
    pub origin: Origin,
}

pub(super) enum Origin {
    /// All the events of this ticket. If their ordinals have no gaps, those may be left out.
    Whole { ticket: Arc<Ticket>, count: usize, ordinals: Vec<u64> },
    /// By ordinal.
    Parts(Vec<Part>),
}

/// One event, taken out of its batch.
pub(super) struct Part {
    pub event: Event,
    pub ticket: Arc<Ticket>,
    pub position: usize,
    /// Its place among all the events that the producer has queued.
    pub ordinal: u64,
    pub deadline: Instant,
    /// What it counts for in the producer's buffer.
    pub bytes: usize,
}

/// What an event is kept in order with.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Key(String),
    /// A later offset that overtook would make the server drop the earlier one, whatever its key.
    Source(String),
}

impl Lane {
    pub fn of(event: &Event) -> Self {
        match event.source() {
            Some(source) => Self::Source(source.to_owned()),
            None => Self::Key(event.key.clone()),
        }
    }
}

impl Batch {
    /// `None` if there are no parts.
    pub fn from_parts(parts: Vec<Part>) -> Option<Self> {
        let deadline = parts.iter().map(|part| part.deadline).min()?;
        let mut encoded = Vec::with_capacity(parts.iter().map(|part| part.bytes).sum());
        parts.iter().for_each(|part| part.event.encode(&mut encoded));
        Some(Self { encoded: encoded.into(), deadline, origin: Origin::Parts(parts) })
    }

    /// Divides it into batches of at most this size. A larger event gets a batch to itself.
    pub fn split(self, most_bytes: usize) -> Vec<Self> {
        let (mut batches, mut parts) = (Vec::new(), self.into_parts().into_iter().peekable());
        while let Some(first) = parts.next() {
            let (mut bytes, mut batch) = (first.bytes, vec![first]);
            while let Some(part) = parts.next_if(|part| bytes + part.bytes <= most_bytes) {
                bytes += part.bytes;
                batch.push(part);
            }
            batches.extend(Self::from_parts(batch));
        }
        batches
    }

    pub fn count(&self) -> usize {
        match &self.origin {
            Origin::Whole { count, .. } => *count,
            Origin::Parts(parts) => parts.len(),
        }
    }

    pub fn first_ordinal(&self) -> u64 {
        match &self.origin {
            Origin::Whole { ticket, .. } => ticket.first_ordinal,
            Origin::Parts(parts) => parts.first().map_or(0, |part| part.ordinal),
        }
    }

    pub fn into_parts(self) -> Vec<Part> {
        let Self { mut encoded, deadline, origin } = self;
        let (ticket, count, ordinals) = match origin {
            Origin::Parts(parts) => return parts,
            Origin::Whole { ticket, count, ordinals } => (ticket, count, ordinals),
        };
        let part = |position: usize| {
            let before = encoded.len();
            let mut event = Event::decode(&mut encoded);
            // Or else one event that is held back would keep its whole batch in memory.
            event.payload = Bytes::copy_from_slice(&event.payload);
            Part {
                event,
                ticket: ticket.clone(),
                position,
                ordinal: *ordinals
                    .get(position)
                    .unwrap_or(&(ticket.first_ordinal + position as u64)),
                deadline,
                bytes: before - encoded.len(),
            }
        };
        (0..count).map(part).collect()
    }
}
