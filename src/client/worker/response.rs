//! Decodes a `WorkResponse` faster than prost alone does.
//!
//! The fields that every lease and event has are read here, and prost merges in the rest. This saves
//! a quarter to a third of the decoding time. Anything unexpected is left to prost entirely.

use bytes::Bytes;
use prost::{DecodeError, Message};

use crate::{
    codec::{Decode, Value, field},
    proto as pb,
};

pub(super) struct Response(pub pb::WorkResponse);

impl Decode for Response {
    fn read(bytes: Bytes) -> Result<Self, DecodeError> {
        response(&bytes).map_or_else(|| pb::WorkResponse::decode(bytes), Ok).map(Self)
    }
}

/// Passes each field to `take`, and lets prost merge those for which it returns `None`.
#[inline(always)]
fn merge<'a, M: Message>(
    message: &mut M,
    mut rest: &'a [u8],
    mut take: impl FnMut(&mut M, u64, Value<'a>) -> Option<()>,
) -> Option<()> {
    while !rest.is_empty() {
        let before = rest;
        let (number, value) = field(&mut rest)?;
        if take(message, number, value).is_none() {
            message.merge(&before[..before.len() - rest.len()]).ok()?;
        }
    }
    Some(())
}

fn response(bytes: &Bytes) -> Option<pb::WorkResponse> {
    let mut response = pb::WorkResponse::default();
    response.leases.reserve_exact(count(bytes, 1));
    merge(&mut response, bytes, |response, number, value| {
        let (1, Value::Bytes(encoded)) = (number, value) else { return None };
        response.leases.push(lease(bytes, encoded)?);
        Some(())
    })?;
    Some(response)
}

fn lease(whole: &Bytes, encoded: &[u8]) -> Option<pb::Lease> {
    let mut lease = pb::Lease::default();
    lease.events.reserve_exact(count(encoded, 5));
    merge(&mut lease, encoded, |lease, number, value| {
        match (number, value) {
            (1, Value::Bytes(key)) => lease.key = str::from_utf8(key).ok()?.to_owned(),
            (2, Value::Number(token)) => lease.token = token,
            (3, Value::Bytes(ttl)) => {
                let span = lease.ttl.get_or_insert_default();
                time(ttl, &mut span.seconds, &mut span.nanos)?;
            }
            (5, Value::Bytes(encoded)) => lease.events.push(event(whole, encoded)?),
            _ => return None,
        }
        Some(())
    })?;
    Some(lease)
}

#[inline(always)]
fn event(whole: &Bytes, encoded: &[u8]) -> Option<pb::LeasedEvent> {
    let mut event = pb::LeasedEvent::default();
    merge(&mut event, encoded, |event, number, value| {
        match (number, value) {
            (1, Value::Number(id)) => event.id = id,
            (2, Value::Bytes(payload)) => event.payload = whole.slice_ref(payload),
            (5, Value::Number(attempt)) => event.attempt = attempt as u32,
            (6, Value::Bytes(pushed)) => {
                let at = event.push_time.get_or_insert_default();
                time(pushed, &mut at.seconds, &mut at.nanos)?;
            }
            _ => return None,
        }
        Some(())
    })?;
    Some(event)
}

/// Decodes a `Timestamp` or a `Duration`.
#[inline(always)]
fn time(mut rest: &[u8], seconds: &mut i64, nanos: &mut i32) -> Option<()> {
    while !rest.is_empty() {
        match field(&mut rest)? {
            (1, Value::Number(value)) => *seconds = value as i64,
            (2, Value::Number(value)) => *nanos = value as i32,
            _ => return None,
        }
    }
    Some(())
}

/// Counts the entries of a repeated field.
fn count(mut rest: &[u8], wanted: u64) -> usize {
    std::iter::from_fn(|| field(&mut rest)).filter(|(number, _)| *number == wanted).count()
}
