//! Encodes and decodes event bodies, and prepares a push for the log.
//!
//! A body is the time of the push, the type, the dedup id and the headers, in postcard's wire format, and then the
//! payload. The ledger never sees it. This code runs on the listener's threads, so that the shard's thread only
//! moves finished bytes.

use std::time::Duration;

use compact_str::CompactString;

use super::{Acks, PreparedPush, TargetLayout};
use crate::batch::{Bodies, BodiesBuilder};
use crate::ledger::{
    BatchNumber, Digest, Due, NewTimer, Push, PushOptions, PushSize, PushedEvent, Time, append,
};

/// A stored event. Its text was checked to be UTF-8 when it was pushed, and is not checked again.
#[derive(Debug, Default)]
pub struct Body<'a> {
    pub pushed: Time,
    pub kind: &'a [u8],
    pub dedup_id: &'a [u8],
    pub headers: Headers<'a>,
    pub payload: &'a [u8],
}

/// The name and value of each header of a [`Body`], sorted by name.
#[derive(Debug, Default)]
pub struct Headers<'a>(&'a [u8]);

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((take_text(&mut self.0)?, take_text(&mut self.0)?))
    }
}

impl<'a> Body<'a> {
    /// `None` if the bytes are not a body.
    #[inline]
    pub fn decode(mut rest: &'a [u8]) -> Option<Self> {
        let pushed = Time::from_micros(take_number(&mut rest)?);
        let (kind, dedup_id) = (take_text(&mut rest)?, take_text(&mut rest)?);
        let count = take_number(&mut rest)?;
        let mut after_headers = Headers(rest);
        for _ in 0..count {
            after_headers.next()?;
        }
        let (headers, payload) = rest.split_at(rest.len() - after_headers.0.len());
        Some(Self { pushed, kind, dedup_id, headers: Headers(headers), payload })
    }

    /// The type of the event with this body.
    #[inline]
    pub(super) fn kind_of(mut body: &[u8]) -> &str {
        let kind = take_number(&mut body).and_then(|_pushed| take_text(&mut body));
        kind.and_then(|kind| str::from_utf8(kind).ok()).unwrap_or_default()
    }
}

/// Takes a varint off `rest`.
#[inline(always)]
fn take_number(rest: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *rest.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

#[inline(always)]
fn take_text<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_number(rest)?).ok()?;
    rest.split_off(..length)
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
    /// Whether an event of another key can be its duplicate.
    pub dedup_across_keys: bool,
    pub delay: Duration,
    pub position: Option<(&'a str, u64)>,
    pub dead_reason: Option<&'a str>,
    pub timer: Option<NewTimer<'a>>,
}

impl<'a> NewEvent<'a> {
    pub fn new(key: &'a str, payload: &'a [u8]) -> Self {
        Self { key, payload, ..Self::default() }
    }
}

pub(super) fn write_body(pushed: Time, event: &NewEvent<'_>, body: &mut Vec<u8>) {
    append(&pushed, body);
    write_body_after_time(event, body);
}

#[inline(always)]
fn write_body_after_time(event: &NewEvent<'_>, body: &mut Vec<u8>) {
    append(&(event.kind, event.dedup_id, &event.headers), body);
    body.extend_from_slice(event.payload);
}

/// Encodes a push one event at a time, as a log record and the bodies beside it.
pub struct PushBuilder {
    /// The start of every body: the time of the push.
    pushed: Vec<u8>,
    events: Vec<u8>,
    bodies: BodiesBuilder,
    push_size: PushSize,
    has_options: bool,
    /// The position, name and due time of each event that has a timer.
    timers: Vec<(u32, CompactString, Due)>,
}

impl PushBuilder {
    /// `events` and `bytes` are the expected number of events and their size, for preallocation.
    pub fn new(pushed: Time, events: usize, bytes: usize) -> Self {
        let mut builder = Self {
            pushed: Vec::new(),
            events: Vec::with_capacity(32 * events),
            bodies: BodiesBuilder::with_capacity(bytes + events * (Bodies::FRAME + 12)),
            push_size: PushSize::default(),
            has_options: false,
            timers: Vec::new(),
        };
        append(&pushed, &mut builder.pushed);
        builder
    }

    pub fn add(&mut self, event: &NewEvent<'_>) {
        let NewEvent { key, kind, dedup_id, delay, position, dead_reason, .. } = *event;
        let size = self.bodies.push(|body| {
            body.extend_from_slice(&self.pushed);
            write_body_after_time(event, body);
        });
        if let Some(NewTimer { name, due }) = event.timer {
            self.timers.push((self.push_size.events as u32, name.into(), due));
        }
        let scope = if event.dedup_across_keys { "" } else { key };
        let dedup = (!dedup_id.is_empty()).then(|| Digest::new(scope, dedup_id));
        let options = Some(PushOptions { dedup, delay, position, dead_reason })
            .filter(|options| *options != PushOptions::default());
        let event = PushedEvent { key, kind, size, options };
        append(&event, &mut self.events);
        self.push_size = self.push_size.plus(&event);
        self.has_options |= event.options.is_some();
    }

    pub fn finish(self, queue: &str, number: Option<BatchNumber>, acks: Acks) -> PreparedPush {
        let mut record = Vec::with_capacity(64 + queue.len() + self.events.len());
        let timers = self.timers.iter().map(|(at, name, due)| (*at, NewTimer { name, due: *due }));
        Push::encode_head(
            queue,
            number,
            self.push_size.events as usize,
            timers.collect(),
            &mut record,
        );
        record.extend_from_slice(&self.events);
        PreparedPush {
            queue: queue.to_owned(),
            layout: TargetLayout::UNPARTITIONED,
            follows: false,
            creates_queue: true,
            number,
            acks,
            push_size: self.push_size,
            refusable_as_whole: !self.has_options,
            has_timers: !self.timers.is_empty(),
            record,
            bodies: self.bodies.finish(),
            _permit: None,
        }
    }
}
