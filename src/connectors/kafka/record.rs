//! Converts a Kafka record into an event, or into a dead letter if its key or type cannot be read.

use std::{
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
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

use super::{
    options::{OnOversize, Options},
    position::Fingerprint,
    selector::{RawHeaders, Selector},
};

/// The header that distinguishes a tombstone from a record with an empty value.
const TOMBSTONE_HEADER: &str = "kafka-tombstone";
/// The header that keeps the Kafka key of a record that could not be read.
const KEY_HEADER: &str = "kafka-key";

/// A record, ready to be pushed.
pub(super) struct Record {
    pub fingerprint: Fingerprint,
    /// Whether it is stored. It stays in memory while an earlier record for another shard is not.
    pub is_stored: bool,
    event: pb::Event,
    disposition: Disposition,
}

enum Disposition {
    Live,
    Dead(String),
    /// It is too large for an event, and cannot be pushed.
    Oversize(String),
    /// It was too large, and is pushed as a dead letter that has only its key.
    Stripped(String),
}

impl Record {
    pub fn new(message: &BorrowedMessage<'_>, options: &Options) -> Self {
        let mut record = Self::convert(message, options);
        if options.on_oversize == OnOversize::Skip
            && let Some(reason) = record.oversize().map(str::to_owned)
        {
            record.strip(&reason);
        }
        record
    }

    fn convert(message: &BorrowedMessage<'_>, options: &Options) -> Self {
        let payload = Bytes::copy_from_slice(message.payload().unwrap_or_default());
        let mut record = Self {
            fingerprint: Fingerprint::of(message),
            is_stored: false,
            event: pb::Event { payload, ..Default::default() },
            disposition: Disposition::Live,
        };
        let Some(headers) = headers(message) else {
            record.disposition = Disposition::Oversize("a header's name is not UTF-8".into());
            return record;
        };
        // Go backwards, so that the last of several headers with one name keeps that name.
        for (name, value) in headers.iter().rev().take(HEADERS + 1) {
            record.add_header(name, value);
        }
        if message.payload().is_none() {
            record.add_header(TOMBSTONE_HEADER, b"true");
        }
        if let Err(reason) = record.set_key_and_type(message, &headers, options) {
            record.dead_letter(&reason);
            if let Some(key) = message.key().filter(|key| *key != record.key().as_bytes()) {
                record.add_header(KEY_HEADER, key);
            }
        }
        if let Err(reason) = check_content(&record.event) {
            record.disposition = Disposition::Oversize(reason);
        }
        record
    }

    fn set_key_and_type(
        &mut self,
        message: &BorrowedMessage<'_>,
        headers: &RawHeaders<'_>,
        options: &Options,
    ) -> Result<(), String> {
        let key = match (options.key_from.find(message, headers)?, &options.key_from) {
            (Some(key), _) => key,
            // A tombstone often has nothing but its Kafka key, so use that.
            (None, _) if message.payload().is_none() => {
                let key = message.key().unwrap_or_default();
                str::from_utf8(key).map_or_else(|_| hex::encode(key), Into::into)
            }
            (None, Selector::Header(name)) => return Err(format!("it has no header {name:?}")),
            (None, Selector::Field(name)) => return Err(format!("it has no field {name:?}")),
            // Kafka promises no order for a record without a key, either.
            (None, _) => String::new(),
        };
        check_size("key", key.len(), KEY_BYTES)?;
        self.event.key = key;
        if let Some(selector) = &options.type_from
            && let Some(name) = selector.find(message, headers)?
        {
            check_size("type", name.len(), NAME_BYTES)?;
            self.event.r#type = name;
        }
        Ok(())
    }

    pub fn key(&self) -> &str {
        &self.event.key
    }

    /// Its approximate size in memory.
    pub fn bytes(&self) -> usize {
        self.event.encoded_len()
    }

    /// The shard that it goes to when it is pushed with this source name and position.
    pub fn shard(&self, (source, position): (&str, u64), shards: u32) -> u32 {
        let position = Some((source.as_bytes(), position));
        let route = Route { key: self.key().as_bytes(), position, ..Route::default() };
        route.shard(shards).unwrap_or_default()
    }

    pub fn is_dead(&self) -> bool {
        !matches!(self.disposition, Disposition::Live)
    }

    pub fn is_stripped(&self) -> bool {
        matches!(self.disposition, Disposition::Stripped(_))
    }

    /// The reason why it is too large to push, if it is.
    pub fn oversize(&self) -> Option<&str> {
        if let Disposition::Oversize(reason) = &self.disposition { Some(reason) } else { None }
    }

    /// Adds a header without loss. A binary value is base64-encoded, and a repeated name is
    /// numbered.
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

    /// Marks it as a dead letter. If it is one already, it keeps its first reason.
    pub fn dead_letter(&mut self, reason: &impl Display) {
        if !self.is_dead() {
            self.disposition = Disposition::Dead(reason.to_string());
        }
    }

    /// Marks it as a dead letter and drops all of its content. A truncated payload could be
    /// mistaken for a complete one after a redrive.
    pub fn strip(&mut self, reason: &impl Display) {
        self.event = pb::Event { key: self.key().into(), ..Default::default() };
        self.disposition =
            Disposition::Stripped(format!("its content is only in Kafka, since {reason}"));
    }

    /// Builds the event to push. `partition` tells the reader of a dead letter where it came from.
    pub fn to_event(&self, source: &str, partition: &str) -> pb::Event {
        let (source, offset) = (source.into(), self.fingerprint.position());
        let dead_reason = match &self.disposition {
            Disposition::Live => String::new(),
            Disposition::Dead(reason)
            | Disposition::Oversize(reason)
            | Disposition::Stripped(reason) => {
                format!("{partition} at offset {}: {reason}", self.fingerprint.offset)
            }
        };
        let position = Some(pb::SourcePosition { source, offset });
        pb::Event { position, dead_reason, ..self.event.clone() }
    }
}

fn check_content(event: &pb::Event) -> Result<(), String> {
    check_size("value", event.payload.len(), PAYLOAD_BYTES)?;
    if event.headers.len() > HEADERS {
        return Err(format!("it has more than {HEADERS} headers"));
    }
    let bytes = event.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    check_size("set of headers", bytes, HEADER_BYTES)
}

fn check_size(what: &str, bytes: usize, limit: usize) -> Result<(), String> {
    if bytes > limit {
        return Err(format!("the {what} is {bytes} bytes long, and the limit is {limit}"));
    }
    Ok(())
}

/// The record's headers. `None` if a name is not UTF-8, which Kafka's protocol forbids.
fn headers<'a>(message: &'a BorrowedMessage<'_>) -> Option<RawHeaders<'a>> {
    let Some(headers) = message.headers() else { return Some(Vec::new()) };
    let read = || headers.iter().map(|it| (it.key, it.value.unwrap_or_default())).collect();
    // rdkafka panics on such a name, and has no other way to read it.
    catch_unwind(AssertUnwindSafe(read)).ok()
}
