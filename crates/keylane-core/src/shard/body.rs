//! Encodes and decodes event bodies, and prepares a push for the log.
//!
//! A body is its metadata in postcard's wire format, then the payload. The ledger never sees it. This code runs
//! on the listener's threads, so that the shard's thread only moves finished bytes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Acks, PreparedPush};
use crate::batch::{Bodies, BodiesBuilder};
use crate::ledger::{
    BatchNumber, Digest, Push, PushOptions, PushSize, PushedEvent, Record, Time, append,
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Body<'a> {
    pub pushed: Time,
    pub kind: &'a str,
    pub dedup_id: &'a str,
    pub headers: Vec<(&'a str, &'a str)>,
    /// All the bytes that follow the other fields.
    #[serde(skip)]
    pub payload: &'a [u8],
}

impl<'a> Body<'a> {
    /// `None` if the bytes are not a body.
    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        // Most events have no type, dedup id or headers: three lengths of zero.
        if let (pushed, [0, 0, 0, payload @ ..]) = postcard::take_from_bytes(bytes).ok()? {
            return Some(Self { pushed, kind: "", dedup_id: "", headers: Vec::new(), payload });
        }
        let (body, payload) = postcard::take_from_bytes(bytes).ok()?;
        Some(Self { payload, ..body })
    }
}

/// An event to push. The caller has checked it against the limits.
#[derive(Clone, Debug, Default)]
pub struct NewEvent<'a> {
    pub key: &'a str,
    pub payload: &'a [u8],
    pub kind: &'a str,
    /// Sorted by name, with no duplicates, so that it has the same encoding as a map.
    pub headers: Vec<(&'a str, &'a str)>,
    pub dedup_id: &'a str,
    pub delay: Duration,
    pub position: Option<(&'a str, u64)>,
    pub dead_reason: Option<&'a str>,
}

impl<'a> NewEvent<'a> {
    pub fn new(key: &'a str, payload: &'a [u8]) -> Self {
        Self { key, payload, ..Self::default() }
    }
}

pub struct PushBuilder<'a> {
    pushed: Time,
    events: Vec<PushedEvent<'a>>,
    bodies: BodiesBuilder,
}

impl<'a> PushBuilder<'a> {
    /// `events` and `bytes` are the expected number of events and their size, for preallocation.
    pub fn new(pushed: Time, events: usize, bytes: usize) -> Self {
        let bodies = BodiesBuilder::with_capacity(bytes + events * (Bodies::FRAME + 12));
        Self { pushed, events: Vec::with_capacity(events), bodies }
    }

    pub fn add(&mut self, event: NewEvent<'a>) {
        let NewEvent { key, payload, kind, headers, dedup_id, delay, position, dead_reason } =
            event;
        let size = self.bodies.push(|body| {
            append(&Body { pushed: self.pushed, kind, dedup_id, headers, payload }, body);
            body.extend_from_slice(payload);
        });
        let dedup = (!dedup_id.is_empty()).then(|| Digest::new(key, dedup_id));
        let options = Some(PushOptions { dedup, delay, position, dead_reason })
            .filter(|options| *options != PushOptions::default());
        self.events.push(PushedEvent { key, kind, size, options: options.map(Box::new) });
    }

    pub fn finish(self, queue: &'a str, number: Option<BatchNumber>, acks: Acks) -> PreparedPush {
        let push_size = PushSize::of(&self.events);
        let refusable_as_whole = self.events.iter().all(|event| event.options.is_none());
        let mut record = Vec::with_capacity(64 + 24 * self.events.len());
        Record::Push(Push { queue, number, events: self.events }).encode(&mut record);
        PreparedPush {
            queue: queue.to_owned(),
            generation: 0,
            follows: false,
            number,
            acks,
            push_size,
            refusable_as_whole,
            record,
            bodies: self.bodies.finish(),
            _permit: None,
        }
    }
}
