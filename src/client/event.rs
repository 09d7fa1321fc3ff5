//! An event as a producer makes it, and the limits that it must keep.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use keylane_core::{limits, routing::Route};

use super::{Error, ErrorKind, from_wire, to_wire};
use crate::proto as pb;

/// An event to send: a payload with a key, and whatever else it needs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Event<T = Bytes> {
    /// What order is kept for. An event with an empty key is a lane of its own.
    pub key: String,
    /// What the handler gets, once it has been serialized.
    pub payload: T,
    /// Boxed, because most events have none of it and are moved several times.
    extras: Option<Box<pb::Event>>,
}

impl<T> Event<T> {
    /// An event with nothing but a key and a payload.
    pub fn new(key: impl Into<String>, payload: impl Into<T>) -> Self {
        Self { key: key.into(), payload: payload.into(), extras: None }
    }

    /// Puts `{group}` before the key. Keys of one group share a shard, and are still lanes of their own.
    ///
    /// ```
    /// let event: keylane::Event = keylane::Event::new("order-1", "paid").group("acme")?;
    /// assert_eq!(event.key, "{acme}order-1");
    /// # Ok::<_, keylane::Error>(())
    /// ```
    pub fn group(mut self, group: &str) -> Result<Self, Error> {
        let fault = if group.is_empty() {
            "the group is empty: name one, or leave it out"
        } else if group.contains('}') {
            "the group has a `}`, which would end it: take that out"
        } else if self.key.is_empty() {
            "an event with an empty key cannot have a group: give it a key"
        } else {
            self.key = format!("{{{group}}}{}", self.key);
            return Ok(self);
        };
        Err(Error::new(ErrorKind::Invalid, fault))
    }

    /// Selects the queue's `priority.TYPE` and `event_ttl.TYPE`.
    pub fn event_type(mut self, name: impl Into<String>) -> Self {
        self.extras().r#type = name.into();
        self
    }

    /// Adds a header, or replaces the one of this name.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers_mut().insert(name.into(), value.into());
        self
    }

    /// Drops the event if its key has had one with this id within the queue's `dedup_window`.
    pub fn dedup_id(mut self, id: impl Into<String>) -> Self {
        self.extras().dedup_id = id.into();
        self
    }

    /// Holds the event back for this long. Its key's later events wait behind it.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.extras().delay = Some(to_wire(delay));
        self
    }

    /// Says where the event stood in the log that it is copied from. The queue drops an event at or
    /// below its source's highest offset, so such events are kept in order by source, not by key.
    pub fn position(mut self, source: impl Into<String>, offset: u64) -> Self {
        self.extras().position = Some(pb::SourcePosition { source: source.into(), offset });
        self
    }

    /// Sends the event straight to the dead letters, with this reason.
    pub fn dead_reason(mut self, reason: impl Into<String>) -> Self {
        self.extras().dead_reason = super::cut_reason(reason.into());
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
        within("key", self.key.len(), limits::KEY_BYTES)?;
        within("payload", self.payload.len(), limits::PAYLOAD_BYTES)?;
        let Some(extras) = &self.extras else { return Ok(()) };
        within("type", extras.r#type.len(), limits::NAME_BYTES)?;
        within("dedup id", extras.dedup_id.len(), limits::NAME_BYTES)?;
        let headers = extras.headers.iter().map(|(name, value)| name.len() + value.len());
        within("set of headers", headers.sum(), limits::HEADER_BYTES)?;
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
            Some(at) => within("source's name", at.source.len(), limits::NAME_BYTES),
            None => Ok(()),
        }
    }

    /// The length of this event's `events` field in a push, without the field's own tag and length.
    pub(super) fn encoded_len(&self) -> usize {
        use prost::{Message, encoding::*};
        string::encoded_len(1, &self.key)
            + bytes::encoded_len(2, &self.payload)
            + self.extras.as_ref().map_or(0, |extras| extras.encoded_len())
    }

    /// Appends the event to a push. Encoded messages add up, so the extras simply follow.
    pub(super) fn encode(&self, push: &mut Vec<u8>) {
        use prost::{Message, encoding::*};
        encode_key(2, WireType::LengthDelimited, push);
        encode_varint(self.encoded_len() as u64, push);
        string::encode(1, &self.key, push);
        encode_key(2, WireType::LengthDelimited, push);
        encode_varint(self.payload.len() as u64, push);
        push.extend_from_slice(&self.payload);
        if let Some(extras) = &self.extras {
            extras.encode_raw(push);
        }
    }

    /// Takes the first event off what `encode` wrote.
    pub(super) fn decode(push: &mut Bytes) -> Self {
        use prost::{Message, encoding::decode_key};
        let mut extras = decode_key(push)
            .and_then(|_| pb::Event::decode_length_delimited(push))
            .expect("the producer encoded this itself");
        let (key, payload) = (std::mem::take(&mut extras.key), std::mem::take(&mut extras.payload));
        Self { key, payload, extras: (extras.encoded_len() > 0).then(|| Box::new(extras)) }
    }

    pub(super) fn route(&self) -> Route<'_> {
        let extras = self.extras.as_deref().map(route_of).unwrap_or_default();
        Route { key: self.key.as_bytes(), ..extras }
    }

    pub(super) fn source(&self) -> Option<&str> {
        Some(&self.extras.as_ref()?.position.as_ref()?.source)
    }
}

pub(super) fn within(what: &str, bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("the {what} is {bytes} bytes long, and the limit is {limit}: shorten it");
    Err(Error::new(ErrorKind::Invalid, message))
}

fn route_of(event: &pb::Event) -> Route<'_> {
    Route {
        key: event.key.as_bytes(),
        dedup_id: event.dedup_id.as_bytes(),
        position: event.position.as_ref().map(|it| (it.source.as_bytes(), it.offset)),
    }
}
