//! Decodes a `WorkResponse`. Its events are neither copied nor moved afterwards: they stay in one
//! list, which the inbox and the deliveries point into. Their text stays in the response's bytes.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use keylane_core::limits::LONGEST_DURATION;
use prost::{DecodeError, Message};

use crate::{
    client::encoding::{Fields, entries, values},
    codec::{Decode, Value},
    proto as pb,
};

/// The number of `headers` in the `LeasedEvent` message.
const HEADERS: u64 = 4;
/// The list of events is first sized as if all were as large as the first, up to this many.
const MAX_EXPECTED_EVENTS: usize = 4096;

pub(super) struct Response {
    pub leases: Vec<ReceivedLease>,
    pub data: Arc<ResponseData>,
    /// The other fields.
    pub rest: pb::WorkResponse,
}

/// The events of all of a response's leases, and the bytes that their spans refer to.
pub(super) struct ResponseData {
    bytes: Bytes,
    pub events: Vec<ReceivedEvent>,
}

/// A part of a response's bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    start: u32,
    end: u32,
}

/// A `Lease` message.
#[derive(Default)]
pub(super) struct ReceivedLease {
    pub key: Span,
    pub token: u64,
    pub ttl: Duration,
    pub state: Span,
    /// Indices into [`ResponseData::events`].
    pub events: Range<usize>,
    pub follows_id: u64,
    pub keep_running: bool,
    pub returning: bool,
}

/// A `LeasedEvent` message.
#[derive(Default)]
pub(super) struct ReceivedEvent {
    pub id: u64,
    pub payload: Bytes,
    pub event_type: Span,
    /// The fields from the first header to the last.
    headers: Span,
    pub attempt: u32,
    /// In nanoseconds since the Unix epoch.
    pub push_time: u64,
    pub dedup_id: Span,
    pub redelivered: bool,
}

impl Decode for Response {
    fn read(bytes: Bytes) -> Result<Self, DecodeError> {
        let mut leases = Vec::with_capacity(values(&bytes, 1).count());
        let (mut events, mut rest) = (Vec::new(), pb::WorkResponse::default());
        let (mut fields, mut before) = (Fields(&bytes), &bytes[..]);
        while let Some(field) = fields.try_next()? {
            match field {
                (1, Value::Bytes(lease)) => {
                    leases.push_mut(ReceivedLease::default()).decode(&bytes, lease, &mut events)?;
                }
                _ => rest.merge(&before[..before.len() - fields.0.len()])?,
            }
            before = fields.0;
        }
        Ok(Self { leases, data: Arc::new(ResponseData { bytes, events }), rest })
    }
}

impl ResponseData {
    pub fn get(&self, span: Span) -> &[u8] {
        &self.bytes[span.start as usize..span.end as usize]
    }

    /// The names and values of an event's headers.
    pub fn headers(&self, event: &ReceivedEvent) -> impl Iterator<Item = (&[u8], &[u8])> {
        entries(self.get(event.headers), HEADERS)
    }
}

impl Span {
    /// `part` must lie within `response`.
    #[inline(always)]
    fn of(response: &[u8], part: &[u8]) -> Self {
        let start = part.as_ptr().addr() - response.as_ptr().addr();
        Self { start: start as u32, end: (start + part.len()) as u32 }
    }
}

// Both messages are decoded in their final place, because moving them would take as long as decoding.

impl ReceivedLease {
    /// `encoded` is a part of `response`. The lease's events are appended to `events`.
    #[inline(always)]
    fn decode(
        &mut self,
        response: &Bytes,
        encoded: &[u8],
        events: &mut Vec<ReceivedEvent>,
    ) -> Result<(), DecodeError> {
        (self.ttl, self.events.start) = (LONGEST_DURATION, events.len());
        let mut fields = Fields(encoded);
        while let Some(field) = fields.try_next()? {
            match field {
                (1, Value::Bytes(key)) => self.key = Span::of(response, key),
                (2, Value::Number(token)) => self.token = token,
                (3, Value::Bytes(ttl)) => {
                    self.ttl = Duration::from_nanos(decode_time(ttl)?).min(LONGEST_DURATION);
                }
                (4, Value::Bytes(state)) => self.state = Span::of(response, state),
                (5, Value::Bytes(event)) => {
                    if events.is_empty() {
                        let expected = response.len() / event.len().max(1);
                        events.reserve_exact(expected.min(MAX_EXPECTED_EVENTS));
                    }
                    events.push_mut(ReceivedEvent::default()).decode(response, event)?;
                }
                (6, Value::Number(id)) => self.follows_id = id,
                (7, Value::Number(flag)) => self.keep_running = flag != 0,
                (8, Value::Number(flag)) => self.returning = flag != 0,
                _ => {}
            }
        }
        self.events.end = events.len();
        Ok(())
    }
}

impl ReceivedEvent {
    /// `encoded` is a part of `response`.
    #[inline(always)]
    fn decode(&mut self, response: &Bytes, encoded: &[u8]) -> Result<(), DecodeError> {
        let (mut fields, mut before) = (Fields(encoded), encoded);
        while let Some(field) = fields.try_next()? {
            match field {
                (1, Value::Number(id)) => self.id = id,
                (2, Value::Bytes(payload)) => self.payload = response.slice_ref(payload),
                (3, Value::Bytes(name)) => self.event_type = Span::of(response, name),
                (HEADERS, Value::Bytes(entry)) => {
                    if self.headers.end == 0 {
                        self.headers.start = Span::of(response, before).start;
                    }
                    self.headers.end = Span::of(response, entry).end;
                }
                (5, Value::Number(attempt)) => self.attempt = attempt as u32,
                (6, Value::Bytes(time)) => self.push_time = decode_time(time)?,
                (7, Value::Bytes(id)) => self.dedup_id = Span::of(response, id),
                (8, Value::Number(flag)) => self.redelivered = flag != 0,
                _ => {}
            }
            before = fields.0;
        }
        Ok(())
    }
}

/// Decodes a `Timestamp` or a `Duration` to nanoseconds. A negative one becomes 0.
#[inline(always)]
fn decode_time(encoded: &[u8]) -> Result<u64, DecodeError> {
    let (mut fields, mut seconds, mut nanos) = (Fields(encoded), 0, 0);
    while let Some(field) = fields.try_next()? {
        match field {
            (1, Value::Number(number)) => seconds = number as i64,
            (2, Value::Number(number)) => nanos = number as i64,
            _ => {}
        }
    }
    Ok(seconds.saturating_mul(1_000_000_000).saturating_add(nanos).max(0) as u64)
}

#[cfg(test)]
mod tests;
