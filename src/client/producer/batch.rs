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
    /// All the events of this ticket, and how many they are.
    Whole(Arc<Ticket>, usize),
    Parts(Vec<Part>),
}

/// One event, taken out of its batch.
pub(super) struct Part {
    pub event: Event,
    pub ticket: Arc<Ticket>,
    pub position: usize,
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

impl Part {
    /// Its place among all the events that the producer has queued.
    pub fn ordinal(&self) -> u64 {
        self.ticket.first_ordinal + self.position as u64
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

    pub fn into_parts(self) -> Vec<Part> {
        let Self { mut encoded, deadline, origin } = self;
        let (ticket, count) = match origin {
            Origin::Parts(parts) => return parts,
            Origin::Whole(ticket, count) => (ticket, count),
        };
        let part = |position| {
            let before = encoded.len();
            let mut event = Event::decode(&mut encoded);
            // Or else one event that is held back would keep its whole batch in memory.
            event.payload = Bytes::copy_from_slice(&event.payload);
            Part {
                event,
                ticket: ticket.clone(),
                position,
                deadline,
                bytes: before - encoded.len(),
            }
        };
        (0..count).map(part).collect()
    }
}
