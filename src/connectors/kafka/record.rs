//! How a Kafka record becomes an event, or a dead letter if it cannot be read.

use std::{
    collections::HashMap,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    str::{self, FromStr},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use keylane::proto as pb;
use keylane_core::{
    limits::{HEADER_BYTES, HEADERS, KEY_BYTES, NAME_BYTES, PAYLOAD_BYTES},
    routing::Route,
};
use prost::Message as _;
use rdkafka::{
    Message,
    message::{BorrowedMessage, Headers},
};
use serde_json::value::RawValue;

use super::position::Fingerprint;

/// Tells a tombstone from a record whose value is empty.
const TOMBSTONE_HEADER: &str = "kafka-tombstone";
/// Holds the key of a record that could not be read.
const KEY_HEADER: &str = "kafka-key";

/// Where in a record a key or a type is found.
#[derive(Clone, Debug)]
pub enum Origin {
    /// The record's key, as text.
    Key,
    /// The record's key, in hexadecimal.
    KeyHex,
    Topic,
    Header(String),
    /// A field of the value, which is a JSON object. Dots lead into nested objects.
    Field(String),
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.split_once(':')) {
            ("key", _) => Ok(Self::Key),
            ("key-hex", _) => Ok(Self::KeyHex),
            ("topic", _) => Ok(Self::Topic),
            (_, Some(("header", name))) if !name.is_empty() => Ok(Self::Header(name.into())),
            (_, Some(("field", name))) if !name.is_empty() => Ok(Self::Field(name.into())),
            _ => Err("write key, key-hex, topic, header:NAME or field:NAME"),
        }
    }
}

/// Where events get their keys and types.
#[derive(Clone, Debug)]
pub struct Mapping {
    pub key: Origin,
    pub event_type: Option<Origin>,
}

/// A record, ready to be pushed.
pub(super) struct Record {
    pub fingerprint: Fingerprint,
    /// It is durable, and stays only because an earlier record, for another shard, is not.
    pub is_stored: bool,
    event: pb::Event,
    fate: Fate,
}

enum Fate {
    Live,
    Dead(String),
    /// No event can hold all of it.
    Oversize(String),
    /// Dead, and with nothing left but its key, because it was too large.
    Bare(String),
}

type RawHeaders<'a> = Vec<(&'a str, &'a [u8])>;

impl Mapping {
    pub(super) fn read(&self, message: &BorrowedMessage<'_>) -> Record {
        let payload = Bytes::copy_from_slice(message.payload().unwrap_or_default());
        let mut record = Record {
            fingerprint: Fingerprint::of(message),
            is_stored: false,
            event: pb::Event { payload, ..Default::default() },
            fate: Fate::Live,
        };
        let Some(headers) = headers(message) else {
            record.fate = Fate::Oversize("a header's name is not UTF-8".into());
            return record;
        };
        // Backwards, so that the last header of a name keeps that name.
        for (name, value) in headers.iter().rev().take(HEADERS + 1) {
            record.add_header(name, value);
        }
        if message.payload().is_none() {
            record.add_header(TOMBSTONE_HEADER, b"true");
        }
        if let Err(reason) = self.fill(&mut record.event, message, &headers) {
            record.condemn(&reason);
            if let Some(key) = message.key().filter(|key| *key != record.key().as_bytes()) {
                record.add_header(KEY_HEADER, key);
            }
        }
        if let Err(reason) = check_content(&record.event) {
            record.fate = Fate::Oversize(reason);
        }
        record
    }

    fn fill(
        &self,
        event: &mut pb::Event,
        message: &BorrowedMessage<'_>,
        headers: &RawHeaders<'_>,
    ) -> Result<(), String> {
        let key = match (self.key.find(message, headers)?, &self.key) {
            (Some(key), _) => key,
            // A tombstone is about its record key, and often has nothing else.
            (None, _) if message.payload().is_none() => {
                let key = message.key().unwrap_or_default();
                str::from_utf8(key).map_or_else(|_| hex(key), Into::into)
            }
            (None, Origin::Header(name)) => return Err(format!("it has no header {name:?}")),
            (None, Origin::Field(name)) => return Err(format!("it has no field {name:?}")),
            // Kafka promises no order for a record without a key, either.
            (None, _) => String::new(),
        };
        within("key", key.len(), KEY_BYTES)?;
        event.key = key;
        if let Some(origin) = &self.event_type
            && let Some(name) = origin.find(message, headers)?
        {
            within("type", name.len(), NAME_BYTES)?;
            event.r#type = name;
        }
        Ok(())
    }
}

fn check_content(event: &pb::Event) -> Result<(), String> {
    within("value", event.payload.len(), PAYLOAD_BYTES)?;
    if event.headers.len() > HEADERS {
        return Err(format!("it has more than {HEADERS} headers"));
    }
    let bytes = event.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    within("set of headers", bytes, HEADER_BYTES)
}

fn within(what: &str, bytes: usize, limit: usize) -> Result<(), String> {
    if bytes > limit {
        return Err(format!("the {what} is {bytes} bytes long, and the limit is {limit}"));
    }
    Ok(())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `None` if a name is not UTF-8, which Kafka's protocol forbids.
fn headers<'a>(message: &'a BorrowedMessage<'_>) -> Option<RawHeaders<'a>> {
    let Some(headers) = message.headers() else { return Some(Vec::new()) };
    let read = || headers.iter().map(|it| (it.key, it.value.unwrap_or_default())).collect();
    // rdkafka panics at such a name, and offers no other way to look at it.
    catch_unwind(AssertUnwindSafe(read)).ok()
}

impl Origin {
    /// It is part of stored names, so it never changes.
    pub(super) fn checksum(&self) -> u32 {
        let text = match self {
            Self::Key => "key".into(),
            Self::KeyHex => "key-hex".into(),
            Self::Topic => "topic".into(),
            Self::Header(name) => format!("header:{name}"),
            Self::Field(path) => format!("field:{path}"),
        };
        crc32fast::hash(text.as_bytes())
    }

    fn find(
        &self,
        message: &BorrowedMessage<'_>,
        headers: &RawHeaders<'_>,
    ) -> Result<Option<String>, String> {
        let text = |bytes: Option<&[u8]>| bytes.map(|it| String::from_utf8(it.into())).transpose();
        match self {
            Self::Key => {
                text(message.key()).map_err(|_| "its key is not UTF-8: use key-hex".into())
            }
            Self::KeyHex => Ok(message.key().map(hex)),
            Self::Topic => Ok(Some(message.topic().into())),
            Self::Header(name) => {
                let last = headers.iter().rfind(|(each, _)| each == name).map(|(_, value)| *value);
                text(last).map_err(|_| format!("its header {name:?} is not UTF-8"))
            }
            Self::Field(path) => message.payload().map_or(Ok(None), |json| field(json, path)),
        }
    }
}

/// A number keeps its digits: read as a float, two long ones could become one key.
fn field(json: &[u8], path: &str) -> Result<Option<String>, String> {
    let fields: HashMap<String, &RawValue> =
        serde_json::from_slice(json).map_err(|_| format!("{path:?} is not in a JSON object"))?;
    let Some(value) = fields.get(path).map(|value| value.get()) else {
        let nested = path.split_once('.').and_then(|(head, rest)| Some((fields.get(head)?, rest)));
        return nested.map_or(Ok(None), |(inner, rest)| field(inner.get().as_bytes(), rest));
    };
    match value.as_bytes().first() {
        Some(b'"') => serde_json::from_str(value).map_err(|_| format!("{path:?} is not Unicode")),
        Some(b'{' | b'[') => Err(format!("{path:?} is not a string or a number")),
        Some(b'n') => Ok(None),
        _ => Ok(Some(value.into())),
    }
}

impl Record {
    pub fn key(&self) -> &str {
        &self.event.key
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        self.event.encoded_len()
    }

    /// Its shard, if it is pushed with this position.
    pub fn shard(&self, (source, position): (&str, u64), shards: u32) -> u32 {
        let position = Some((source.as_bytes(), position));
        let route = Route { key: self.key().as_bytes(), position, ..Route::default() };
        route.shard(shards).unwrap_or_default()
    }

    pub fn is_dead(&self) -> bool {
        !matches!(self.fate, Fate::Live)
    }

    pub fn is_bare(&self) -> bool {
        matches!(self.fate, Fate::Bare(_))
    }

    /// Why it cannot be pushed, if so.
    pub fn oversize(&self) -> Option<&str> {
        if let Fate::Oversize(reason) = &self.fate { Some(reason) } else { None }
    }

    /// Keeps every byte: a value that is not text is encoded, and a name that is taken is numbered.
    fn add_header(&mut self, name: &str, value: &[u8]) {
        let (name, value) = match str::from_utf8(value) {
            Ok(text) => (name.to_owned(), text.to_owned()),
            Err(_) => (format!("{name}-bin"), BASE64_STANDARD.encode(value)),
        };
        let (mut free, mut number) = (name.clone(), 0);
        while self.event.headers.contains_key(&free) {
            number += 1;
            free = format!("{name}.{number}");
        }
        self.event.headers.insert(free, value);
    }

    /// Has it go to the dead letters. The first reason stands.
    pub fn condemn(&mut self, reason: &impl Display) {
        if !self.is_dead() {
            self.fate = Fate::Dead(reason.to_string());
        }
    }

    /// Has it go to the dead letters empty. A cut payload, once redriven, could pass for a whole one.
    pub fn strip(&mut self, reason: &impl Display) {
        self.event = pb::Event { key: self.key().into(), ..Default::default() };
        self.fate = Fate::Bare(format!("its content is only in Kafka, since {reason}"));
    }

    /// `partition` names the record's place to whoever reads a dead letter.
    pub fn to_event(&self, source: &str, partition: &str) -> pb::Event {
        let (source, offset) = (source.into(), self.fingerprint.position());
        let dead_reason = match &self.fate {
            Fate::Live => String::new(),
            Fate::Dead(reason) | Fate::Oversize(reason) | Fate::Bare(reason) => {
                format!("{partition} at offset {}: {reason}", self.fingerprint.offset)
            }
        };
        let position = Some(pb::SourcePosition { source, offset });
        pb::Event { position, dead_reason, ..self.event.clone() }
    }
}
