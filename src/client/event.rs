//! [`Event`], which producers send: its builder, its limits and its encoding.

mod timer;

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use keylane_core::{limits, routing::Route};
use prost::{Message, encoding::decode_key};

pub use self::timer::Timer;
pub(super) use self::timer::check_name as check_timer_name;
use super::{
    Error, ErrorKind,
    encoding::{bytes_size, put_bytes, start_message},
    from_wire,
    headers::EncodedHeaders,
    to_wire,
};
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
    extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug, Default)]
struct Extras {
    /// Has no key or payload. The headers move here once they cannot stay encoded, as after `headers_mut`.
    fields: pb::Event,
    headers: EncodedHeaders,
}

impl<T> Event<T> {
    /// Creates an event with only a key and a payload.
    pub fn new(key: impl Into<String>, payload: impl Into<T>) -> Self {
        Self { key: key.into(), payload: payload.into(), extras: None }
    }

    /// Prefixes the key with `{group}`. Keys of one group belong to the tenant of that name and share
    /// a shard, but remain separate lanes.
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

    /// Sets the event's type, which selects the queue's `priority.TYPE`, `event_ttl.TYPE` and
    /// `keep.TYPE`.
    pub fn event_type(mut self, name: impl Into<String>) -> Self {
        self.extras().r#type = name.into();
        self
    }

    /// Adds a header, or replaces the one of this name.
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers([(name.into(), value.into())])
    }

    /// Like [`header`](Self::header) for each pair. It only borrows the text, so it is faster.
    ///
    /// ```
    /// # use keylane::Event;
    /// let event: Event = Event::new("order-1", "paid").headers([("tenant", "acme"), ("v", "2")]);
    /// ```
    pub fn headers(
        mut self,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        for (name, value) in headers {
            self.extras.get_or_insert_default().insert_header(name.as_ref(), value.as_ref());
        }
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

    /// Keeps the event outside its lane until the [`Timer`] is due, so the key's later events do not
    /// wait for it. It cannot be combined with [`delay`](Self::delay) or
    /// [`dead_reason`](Self::dead_reason). The receipt has the timer's id, and the event gets another.
    pub fn timer(mut self, timer: Timer) -> Self {
        self.extras().timer = Some(timer.0);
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
        self.extras.get_or_insert_default().header_map()
    }

    fn extras(&mut self) -> &mut pb::Event {
        &mut self.extras.get_or_insert_default().fields
    }

    /// Whether the event has this header.
    #[cfg(feature = "opentelemetry")]
    pub(super) fn has_header(&self, name: &str) -> bool {
        let has = |it: &Extras| it.headers.contains(name) || it.fields.headers.contains_key(name);
        self.extras.as_deref().is_some_and(has)
    }

    #[cfg(feature = "opentelemetry")]
    pub(super) fn insert_header(&mut self, name: &str, value: &str) {
        self.extras.get_or_insert_default().insert_header(name, value);
    }

    pub(super) fn try_map<E>(self, f: impl FnOnce(T) -> Result<Bytes, E>) -> Result<Event, E> {
        Ok(Event { key: self.key, payload: f(self.payload)?, extras: self.extras })
    }
}

impl Extras {
    fn insert_header(&mut self, name: &str, value: &str) {
        // Encoded headers cannot be replaced, and would be slow to search if there were thousands.
        let has_room = self.fields.headers.is_empty() && self.headers.count < limits::HEADERS;
        if has_room && !self.headers.contains(name) {
            self.headers.push(name, value);
        } else {
            self.header_map().insert(name.into(), value.into());
        }
    }

    fn header_map(&mut self) -> &mut BTreeMap<String, String> {
        self.fields.headers.append(&mut std::mem::take(&mut self.headers).to_map());
        &mut self.fields.headers
    }

    fn check(&self, key: &str) -> Result<(), Error> {
        let Self { fields, headers } = self;
        check_size("type", fields.r#type.len(), limits::NAME_BYTES)?;
        check_size("dedup id", fields.dedup_id.len(), limits::NAME_BYTES)?;
        let in_map: usize = fields.headers.iter().map(|(name, it)| name.len() + it.len()).sum();
        check_size("set of headers", headers.text_bytes + in_map, limits::HEADER_BYTES)?;
        let invalid = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        let (count, limit) = (headers.count + fields.headers.len(), limits::HEADERS);
        if count > limit {
            return invalid(format!("the event has {count} headers, and the limit is {limit}"));
        }
        if fields.delay.is_some_and(|delay| from_wire(delay) > limits::LONGEST_DURATION) {
            return invalid("the delay is over the limit of ten years".into());
        }
        if let Some(timer) = &fields.timer {
            timer::check(timer, key, fields)?;
        }
        match &fields.position {
            Some(at) if at.source.is_empty() => invalid("the position's source has no name".into()),
            Some(at) => check_size("source's name", at.source.len(), limits::NAME_BYTES),
            None => Ok(()),
        }
    }
}

impl Event {
    /// Checks the event against the server's limits, as sending it does.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        check_size("key", self.key.len(), limits::KEY_BYTES)?;
        check_size("payload", self.payload.len(), limits::PAYLOAD_BYTES)?;
        self.extras.as_ref().map_or(Ok(()), |extras| extras.check(&self.key))
    }

    /// Checks an event that a handler emits.
    pub(super) fn check_for_emit(&self) -> Result<(), Error> {
        let field = match self.extras.as_ref().map(|extras| &extras.fields) {
            Some(fields) if fields.position.is_some() => "a position",
            Some(fields) if !fields.dead_reason.is_empty() => "a dead reason",
            _ => return self.check(),
        };
        let message = format!("an emitted event cannot have {field}: send it with a producer");
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// The size of the event as a protobuf message.
    #[inline]
    pub(super) fn encoded_len(&self) -> usize {
        let extras = self.extras.as_deref();
        bytes_size(self.key.len())
            + bytes_size(self.payload.len())
            + extras.map_or(0, |extras| extras.headers.encoded.len() + extras.fields.encoded_len())
    }

    /// Appends the event to an encoded message as field 2: a push's `events`, or an `Emit`'s `event`.
    ///
    /// This avoids building a `pb::Event` for each event. Protobuf merges concatenated messages, so
    /// `extras` can simply follow the key and the payload.
    pub(super) fn encode(&self, message: &mut Vec<u8>) {
        start_message(message, 2, self.encoded_len());
        put_bytes(message, 1, self.key.as_bytes());
        put_bytes(message, 2, &self.payload);
        if let Some(Extras { fields, headers }) = self.extras.as_deref() {
            message.extend_from_slice(&headers.encoded);
            fields.encode_raw(message);
        }
    }

    /// Removes the first event from bytes that `encode` wrote.
    pub(super) fn decode(push: &mut Bytes) -> Self {
        let mut fields = decode_key(push)
            .and_then(|_| pb::Event::decode_length_delimited(push))
            .expect("the producer encoded this itself");
        let (key, payload) = (std::mem::take(&mut fields.key), std::mem::take(&mut fields.payload));
        let has_extras = fields.encoded_len() > 0;
        let extras = has_extras.then(|| Box::new(Extras { fields, ..Extras::default() }));
        Self { key, payload, extras }
    }

    pub(super) fn route(&self) -> Route<'_> {
        let fields = self.extras.as_ref().map(|extras| &extras.fields);
        let dedup_id = fields.map_or("", |fields| &fields.dedup_id).as_bytes();
        let position = fields.and_then(|fields| fields.position.as_ref());
        let position = position.map(|at| (at.source.as_bytes(), at.offset));
        Route { key: self.key.as_bytes(), dedup_id, position }
    }

    pub(super) fn timer_name(&self) -> Option<&str> {
        Some(&*self.extras.as_ref()?.fields.timer.as_ref()?.name).filter(|name| !name.is_empty())
    }

    pub(super) fn source(&self) -> Option<&str> {
        Some(&self.extras.as_ref()?.fields.position.as_ref()?.source)
    }
}

#[inline]
pub(super) fn check_size(what: &str, bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes <= limit { Ok(()) } else { Err(too_long(what, bytes, limit)) }
}

#[cold]
fn too_long(what: &str, bytes: usize, limit: usize) -> Error {
    let message = format!("the {what} is {bytes} bytes long, and the limit is {limit}: shorten it");
    Error::new(ErrorKind::Invalid, message)
}
