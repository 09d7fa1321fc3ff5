//! [`Event`], which producers send: its builder, its limits and its encoding.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use keylane_core::{limits, routing::Route};

use super::{Error, ErrorKind, from_wire, to_wire};
use crate::proto as pb;

/// An event to send: a key, a payload and optional metadata.
#[derive(Clone, Debug)]
#[must_use]
pub struct Event<T = Bytes> {
    /// Events with the same key are handled in order. An empty key is ordered with no other event.
    pub key: String,
    /// The content. The producer's serializer turns it into bytes.
    pub payload: T,
    /// The other fields. Boxed, because most events have none and an event is moved several times.
    extras: Option<Box<pb::Event>>,
}

impl<T> Event<T> {
    /// Creates an event with only a key and a payload.
    pub fn new(key: impl Into<String>, payload: impl Into<T>) -> Self {
        Self { key: key.into(), payload: payload.into(), extras: None }
    }

    /// Prefixes the key with `{group}`. Keys of one group share a shard, but remain separate lanes.
    ///
    /// ```
    /// let event: keylane::Event = keylane::Event::new("order-1", "paid").group("acme")?;
    /// assert_eq!(event.key, "{acme}order-1");
    /// # Ok::<_, keylane::Error>(())
    /// ```
    pub fn group(mut self, group: &str) -> Result<Self, Error> {
        let problem = if group.is_empty() {
            "the group is empty: name one, or leave it out"
        } else if group.contains('}') {
            "the group has a `}`, which would end it: take that out"
        } else if self.key.is_empty() {
            "an event with an empty key cannot have a group: give it a key"
        } else {
            self.key = format!("{{{group}}}{}", self.key);
            return Ok(self);
        };
        Err(Error::new(ErrorKind::Invalid, problem))
    }

    /// Sets the event's type, which selects the queue's `priority.TYPE` and `event_ttl.TYPE`.
    pub fn event_type(mut self, name: impl Into<String>) -> Self {
        self.extras().r#type = name.into();
        self
    }

    /// Adds a header, or replaces the one of this name.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers_mut().insert(name.into(), value.into());
        self
    }

    /// The server drops the event if its key had one with this id within the queue's `dedup_window`.
    pub fn dedup_id(mut self, id: impl Into<String>) -> Self {
        self.extras().dedup_id = id.into();
        self
    }

    /// Delays the event's delivery. The key's later events wait behind it.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.extras().delay = Some(to_wire(delay));
        self
    }

    /// Sets the event's position in the log that it is copied from. The server drops an event at or
    /// below the highest offset of its source, so the producer keeps such events in order by source.
    pub fn position(mut self, source: impl Into<String>, offset: u64) -> Self {
        self.extras().position = Some(pb::SourcePosition { source: source.into(), offset });
        self
    }

    /// Sends the event straight to the dead letters, with this reason.
    pub fn dead_reason(mut self, reason: impl Into<String>) -> Self {
        self.extras().dead_reason = super::truncate_reason(reason.into());
        self
    }

    /// The headers, for an [`Interceptor`](crate::Interceptor) to read or change.
    pub fn headers_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.extras().headers
    }

    fn extras(&mut self) -> &mut pb::Event {
        self.extras.get_or_insert_default()
    }

    pub(super) fn try_map<E>(self, f: impl FnOnce(T) -> Result<Bytes, E>) -> Result<Event, E> {
        Ok(Event { key: self.key, payload: f(self.payload)?, extras: self.extras })
    }
}

impl Event {
    /// Checks the event against the server's limits, as sending it does.
    pub fn check(&self) -> Result<(), Error> {
        check_size("key", self.key.len(), limits::KEY_BYTES)?;
        check_size("payload", self.payload.len(), limits::PAYLOAD_BYTES)?;
        let Some(extras) = &self.extras else { return Ok(()) };
        check_size("type", extras.r#type.len(), limits::NAME_BYTES)?;
        check_size("dedup id", extras.dedup_id.len(), limits::NAME_BYTES)?;
        let headers = extras.headers.iter().map(|(name, value)| name.len() + value.len());
        check_size("set of headers", headers.sum(), limits::HEADER_BYTES)?;
        let invalid = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        if extras.headers.len() > limits::HEADERS {
            let (count, limit) = (extras.headers.len(), limits::HEADERS);
            return invalid(format!("the event has {count} headers, and the limit is {limit}"));
        }
        if extras.delay.is_some_and(|delay| from_wire(delay) > limits::LONGEST_DURATION) {
            return invalid("the delay is over the limit of ten years".into());
        }
        match &extras.position {
            Some(at) if at.source.is_empty() => invalid("the position's source has no name".into()),
            Some(at) => check_size("source's name", at.source.len(), limits::NAME_BYTES),
            None => Ok(()),
        }
    }

    /// Appends the event to an encoded push request, as one entry of its `events` field.
    ///
    /// This avoids building a `pb::Event` for each event. Protobuf merges concatenated messages, so
    /// `extras` can simply follow the key and the payload.
    pub(super) fn encode(&self, push: &mut Vec<u8>) {
        use prost::{Message, encoding::*};
        let length = string::encoded_len(1, &self.key)
            + bytes::encoded_len(2, &self.payload)
            + self.extras.as_ref().map_or(0, |extras| extras.encoded_len());
        encode_key(2, WireType::LengthDelimited, push);
        encode_varint(length as u64, push);
        string::encode(1, &self.key, push);
        encode_key(2, WireType::LengthDelimited, push);
        encode_varint(self.payload.len() as u64, push);
        push.extend_from_slice(&self.payload);
        if let Some(extras) = &self.extras {
            extras.encode_raw(push);
        }
    }

    /// Removes the first event from bytes that `encode` wrote.
    pub(super) fn decode(push: &mut Bytes) -> Self {
        use prost::{Message, encoding::decode_key};
        let mut extras = decode_key(push)
            .and_then(|_| pb::Event::decode_length_delimited(push))
            .expect("the producer encoded this itself");
        let (key, payload) = (std::mem::take(&mut extras.key), std::mem::take(&mut extras.payload));
        Self { key, payload, extras: (extras.encoded_len() > 0).then(|| Box::new(extras)) }
    }

    pub(super) fn route(&self) -> Route<'_> {
        let dedup_id = self.extras.as_ref().map_or("", |extras| &extras.dedup_id).as_bytes();
        let position = self.extras.as_ref().and_then(|extras| extras.position.as_ref());
        let position = position.map(|at| (at.source.as_bytes(), at.offset));
        Route { key: self.key.as_bytes(), dedup_id, position }
    }

    pub(super) fn source(&self) -> Option<&str> {
        Some(&self.extras.as_ref()?.position.as_ref()?.source)
    }
}

pub(super) fn check_size(what: &str, bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("the {what} is {bytes} bytes long, and the limit is {limit}: shorten it");
    Err(Error::new(ErrorKind::Invalid, message))
}
