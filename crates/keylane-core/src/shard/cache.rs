//! The bodies of recent pushes, kept until they are first sent, so that a queue that keeps up never reads.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::batch::Bodies;
use crate::ledger::{EventId, Time};

/// Events that wait longer than this are not in a hurry, or have been purged.
const LONGEST_STAY: Duration = Duration::from_secs(30);

/// The bodies of one push.
struct Piece {
    bodies: Bodies,
    /// Counts down as bodies are taken. One that is taken twice lets the piece go early, which costs a read.
    unsent: u32,
    added: Time,
}

impl Piece {
    fn weight(&self) -> u64 {
        (self.bodies.framed().len() + 4 * self.bodies.ends().len()) as u64
    }
}

/// A piece, and a frame in it.
struct Span {
    at: u32,
    start: u32,
    end: u32,
}

/// What a place in the cache costs, full or not.
const PLACE_BYTES: u64 = 128;

pub(super) struct Cache {
    /// The id of each piece's first body, rising. Apart from the pieces, so that a search reads little.
    first_ids: VecDeque<u64>,
    pieces: VecDeque<Option<Piece>>,
    bytes: u64,
    capacity: u64,
}

impl Cache {
    pub fn new(capacity: u64) -> Self {
        Self { first_ids: VecDeque::new(), pieces: VecDeque::new(), bytes: 0, capacity }
    }

    pub fn resize(&mut self, capacity: u64) {
        self.capacity = capacity;
    }

    /// `wanted` is how many of the bodies belong to events that were stored.
    pub fn insert(&mut self, first_id: EventId, bodies: Bodies, wanted: u32, now: Time) {
        if wanted == 0 {
            return;
        }
        let piece = Piece { bodies, unsent: wanted, added: now };
        self.bytes += piece.weight() + PLACE_BYTES;
        self.first_ids.push_back(first_id.0);
        self.pieces.push_back(Some(piece));
        self.trim(now);
    }

    /// The bodies of these events. One that is not here is empty.
    pub fn take(&mut self, ids: &[EventId]) -> impl Iterator<Item = Bytes> {
        // A lane's events lie far apart, so nearly every look misses the processor's cache. Those misses
        // overlap only in a loop that neither searches nor counts references.
        let found: Vec<_> = ids.iter().map(|id| self.find(*id)).collect();
        let span = |(at, start, end): (u32, &u32, &u32)| Span { at, start: *start, end: *end };
        let spans: Vec<_> = found.into_iter().map(|found| found.map(span)).collect();
        spans.into_iter().map(|span| span.and_then(|span| self.take_span(span)).unwrap_or_default())
    }

    fn find(&self, id: EventId) -> Option<(u32, &u32, &u32)> {
        let at = self.first_ids.partition_point(|first| *first <= id.0).checked_sub(1)?;
        let ends = self.pieces[at].as_ref()?.bodies.ends();
        let (end, earlier) = ends.get(..=(id.0 - self.first_ids[at]) as usize)?.split_last()?;
        Some((at as u32, earlier.last().unwrap_or(&0), end))
    }

    fn take_span(&mut self, Span { at, start, end }: Span) -> Option<Bytes> {
        let place = &mut self.pieces[at as usize];
        let piece = place.as_mut()?;
        let body = piece.bodies.framed().slice(start as usize + Bodies::FRAME..end as usize);
        piece.unsent -= 1;
        if let Some(spent) = place.take_if(|piece| piece.unsent == 0) {
            self.bytes -= spent.weight();
        }
        Some(body)
    }

    /// Lets the oldest go: those that are spent, too old, or over the capacity.
    pub fn trim(&mut self, now: Time) {
        let stale = |place: &mut Option<Piece>| {
            place.as_ref().is_none_or(|piece| piece.added + LONGEST_STAY <= now)
        };
        while let Some(place) =
            self.pieces.pop_front_if(|place| self.bytes > self.capacity || stale(place))
        {
            self.first_ids.pop_front();
            self.bytes -= place.map_or(0, |piece| piece.weight()) + PLACE_BYTES;
        }
        if self.pieces.is_empty() && self.pieces.capacity() > 4096 {
            *self = Self::new(self.capacity);
        }
    }

    pub fn next_trim(&self) -> Option<Time> {
        Some(self.pieces.front()?.as_ref()?.added + LONGEST_STAY)
    }
}
