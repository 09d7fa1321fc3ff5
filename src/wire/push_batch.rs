//! A push request whose events are decoded in place, one at a time.
//!
//! The generated `Event` type takes hundreds of bytes, however small the event was on the wire. Decoding a whole
//! batch into it would be slow, and would let a small request use much memory.

use bytes::{BufMut, Bytes};
use keylane_core::ledger::{Due, NewTimer, Refusal};
use keylane_core::limits::HEADERS;
use keylane_core::shard::NewEvent;
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use super::field::{due_time, duration, reason};
use crate::codec::{Decode, Encode, Value, field};
use crate::proto::{PushStreamRequest, Timer, timer::When};

/// The number of the field `events`.
const EVENTS: u32 = 2;

/// Which events can be duplicates of each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DedupScope {
    Key,
    Queue,
}

/// An encoded `PushStreamRequest`, or a `PushRequest`, which has the same fields except `shard`.
#[derive(Clone)]
pub struct PushBatch {
    /// The decoded request, without its events.
    pub request: PushStreamRequest,
    /// Set if the events are SQS messages, which have their own limit on size and never create their queue.
    pub messages: Option<DedupScope>,
    bytes: Bytes,
    count: usize,
    body_bytes: usize,
}

impl PushBatch {
    pub fn count(&self) -> usize {
        self.count
    }

    /// About the size of its events without their keys.
    pub fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    pub fn from_bytes(bytes: Bytes) -> super::Result<Self> {
        Self::read(bytes).map_err(|cause| super::Error::invalid(cause.to_string()))
    }

    pub fn of_messages(bytes: Bytes, scope: DedupScope) -> super::Result<Self> {
        Ok(Self { messages: Some(scope), ..Self::from_bytes(bytes)? })
    }

    /// Frees the events.
    pub fn into_queue(self) -> String {
        self.request.queue
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// Returns one batch for each partition. `destinations` has the index of each event's partition.
    pub fn split(self, destinations: &[usize], partitions: usize) -> Vec<Self> {
        let mut sizes = vec![self.request.encoded_len(); partitions];
        for (event, partition) in self.encoded_events().zip(destinations) {
            sizes[*partition] += 1 + prost::length_delimiter_len(event.len()) + event.len();
        }
        let mut messages: Vec<Vec<u8>> = sizes.into_iter().map(Vec::with_capacity).collect();
        messages.iter_mut().for_each(|message| self.request.encode_raw(message));
        for (event, partition) in self.encoded_events().zip(destinations) {
            let message = &mut messages[*partition];
            encoding::encode_key(EVENTS, WireType::LengthDelimited, message);
            encoding::encode_varint(event.len() as u64, message);
            message.extend_from_slice(event);
        }
        let shares = messages.into_iter().map(Self::of_encoded);
        shares.map(|share| Self { messages: self.messages, ..share }).collect()
    }

    fn of_encoded(message: Vec<u8>) -> Self {
        Self::read(message.into()).expect("the server encoded it")
    }

    pub(super) fn encoded_events(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            while !rest.is_empty() {
                if let (EVENTS, Some(Value::Bytes(event))) = next_field(&mut rest).ok()? {
                    return Some(event);
                }
            }
            None
        })
    }
}

impl Decode for PushBatch {
    fn read(bytes: Bytes) -> Result<Self, DecodeError> {
        let (mut request, mut count, mut body_bytes) = (PushStreamRequest::default(), 0, 0);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let before = rest;
            let (EVENTS, Some(Value::Bytes(event))) = next_field(&mut rest)? else {
                request.merge(&before[..before.len() - rest.len()])?;
                continue;
            };
            let mut after_key = event;
            let keyed = matches!(field(&mut after_key), Some((1, _)));
            body_bytes += if keyed { after_key.len() } else { event.len() };
            count += 1;
        }
        Ok(Self { request, messages: None, bytes, count, body_bytes })
    }
}

impl Encode for PushBatch {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn write(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.bytes);
    }
}

/// Takes a field off a message. It has no value if its wire type is one that the protocol does not use.
#[inline(always)]
fn next_field<'a>(rest: &mut &'a [u8]) -> Result<(u32, Option<Value<'a>>), DecodeError> {
    let before = *rest;
    if let Some((number @ 1..16, value)) = field(rest) {
        return Ok((number as u32, Some(value)));
    }
    *rest = before;
    skip_field(rest).map(|number| (number, None))
}

#[cold]
fn skip_field(rest: &mut &[u8]) -> Result<u32, DecodeError> {
    let (number, wire_type) = encoding::decode_key(rest)?;
    encoding::skip_field(wire_type, number, rest, DecodeContext::default())?;
    Ok(number)
}

/// Decodes an `Event` of `producer.proto`. It overwrites `event`, and reuses the memory of its headers.
#[inline(always)]
pub(super) fn read_event<'a>(mut rest: &'a [u8], event: &mut NewEvent<'a>) -> Result<(), Refusal> {
    event.headers.clear();
    *event = NewEvent { headers: std::mem::take(&mut event.headers), ..NewEvent::default() };
    let (mut delay, mut timer) = (None::<prost_types::Duration>, None);
    while !rest.is_empty() {
        match next_field(&mut rest).map_err(malformed)? {
            (1, Some(Value::Bytes(key))) => event.key = text("its key", key)?,
            (2, Some(Value::Bytes(payload))) => event.payload = payload,
            (3, Some(Value::Bytes(kind))) => event.kind = text("its type", kind)?,
            (4, Some(Value::Bytes(header))) => read_header(header, &mut event.headers)?,
            (5, Some(Value::Bytes(id))) => event.dedup_id = text("its dedup_id", id)?,
            (6, Some(Value::Bytes(span))) => {
                delay.get_or_insert_default().merge(span).map_err(malformed)?
            }
            (7, Some(Value::Bytes(position))) => {
                read_position(position, event.position.get_or_insert_default())?
            }
            (8, Some(Value::Bytes(why))) => {
                event.dead_reason =
                    Some(reason(text("its dead_reason", why)?)).filter(|why| !why.is_empty())
            }
            (9, Some(Value::Bytes(bytes))) => read_timer(bytes, timer.get_or_insert_default())?,
            (number @ 1..=9, _) => return Err(mistyped(number)),
            _ => {}
        }
    }
    if delay.is_some() {
        event.delay = duration("the delay", delay)?.unwrap_or_default();
    }
    if let Some((name, Timer { when, .. })) = timer {
        let due = match when {
            Some(When::After(wait)) => {
                Due::After(duration("the timer's `after`", Some(wait))?.unwrap_or_default())
            }
            Some(When::At(time)) => Due::At(due_time(time)?),
            None => return Err(Refusal::invalid("its timer has no time: set `after` or `at`")),
        };
        event.timer = Some(NewTimer { name, due });
    }
    Ok(())
}

/// Borrows the timer's name, and leaves its other fields to the generated code.
fn read_timer<'a>(mut rest: &'a [u8], (name, timer): &mut (&'a str, Timer)) -> Result<(), Refusal> {
    while !rest.is_empty() {
        let before = rest;
        match next_field(&mut rest).map_err(malformed)? {
            (1, Some(Value::Bytes(bytes))) => *name = text("its timer's name", bytes)?,
            _ => timer.merge(&before[..before.len() - rest.len()]).map_err(malformed)?,
        }
    }
    Ok(())
}

/// Keeps `headers` sorted by name. As in any protobuf map, a name's last value counts.
fn read_header<'a>(
    mut rest: &'a [u8],
    headers: &mut Vec<(&'a str, &'a str)>,
) -> Result<(), Refusal> {
    let (mut name, mut value) = ("", "");
    while !rest.is_empty() {
        match next_field(&mut rest).map_err(malformed)? {
            (1, Some(Value::Bytes(bytes))) => name = text("a header's name", bytes)?,
            (2, Some(Value::Bytes(bytes))) => value = text("a header's value", bytes)?,
            (number @ 1..=2, _) => return Err(mistyped(number)),
            _ => {}
        }
    }
    match headers.binary_search_by_key(&name, |(name, _)| name) {
        Ok(at) => headers[at].1 = value,
        Err(at) if headers.len() < HEADERS => headers.insert(at, (name, value)),
        Err(_) => {
            return Err(Refusal::invalid(format!(
                "it has at least {} headers, and the limit is {HEADERS}: move some into the payload",
                HEADERS + 1
            )));
        }
    }
    Ok(())
}

fn read_position<'a>(mut rest: &'a [u8], position: &mut (&'a str, u64)) -> Result<(), Refusal> {
    while !rest.is_empty() {
        match next_field(&mut rest).map_err(malformed)? {
            (1, Some(Value::Bytes(source))) => position.0 = text("its source", source)?,
            (2, Some(Value::Number(offset))) => position.1 = offset,
            (number @ 1..=2, _) => return Err(mistyped(number)),
            _ => {}
        }
    }
    Ok(())
}

#[inline(always)]
fn text<'a>(what: &str, bytes: &'a [u8]) -> Result<&'a str, Refusal> {
    str::from_utf8(bytes).map_err(|_| Refusal::invalid(format!("{what} is not UTF-8")))
}

#[cold]
fn mistyped(number: u32) -> Refusal {
    malformed(format!("field {number} has the wrong wire type"))
}

#[cold]
fn malformed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::invalid(format!("it is not a keylane.v1.Event: {cause}"))
}
