//! Converts a request from JSON to protobuf.

use std::fmt;

use keylane_core::ledger::Refusal;
use prost::{Message, encoding};
use prost_reflect::{DynamicMessage, MessageDescriptor};
use serde::de::{
    DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor,
    value::MapAccessDeserializer,
};

use super::{entry_type, explain, field_named, measure};

/// An empty body stands for `{}`.
pub fn to_protobuf(message: &MessageDescriptor, json: &[u8]) -> Result<Vec<u8>, Refusal> {
    let mut encoded = Vec::new();
    if json.is_empty() {
        return Ok(encoded);
    }
    measure::check(json)?;
    let (mut parser, mut track) =
        (serde_json::Deserializer::from_slice(json), serde_path_to_error::Track::new());
    serde_path_to_error::Deserializer::new(&mut parser, &mut track)
        .deserialize_map(Request { message, encoded: &mut encoded })
        .and_then(|()| parser.end())
        .map_err(|cause| explain::refusal(message, &track.path(), &cause))?;
    Ok(encoded)
}

/// Appends a request to `encoded`: first its lists, and then its other fields.
struct Request<'a> {
    message: &'a MessageDescriptor,
    encoded: &'a mut Vec<u8>,
}

impl<'de> Visitor<'de> for Request<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<(), A::Error> {
        let others = OtherFields { fields, message: self.message, encoded: self.encoded };
        let others = MapAccessDeserializer::new(others);
        DynamicMessage::deserialize(self.message.clone(), others)?.encode_raw(self.encoded);
        Ok(())
    }
}

/// Yields a request's fields except its lists of messages. It appends those to `encoded` as it passes them.
struct OtherFields<'a, A> {
    fields: A,
    message: &'a MessageDescriptor,
    encoded: &'a mut Vec<u8>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for OtherFields<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        while let Some(name) = self.fields.next_key::<String>()? {
            let field = field_named(self.message, &name);
            let Some((number, entry)) = field.and_then(|it| Some((it.number(), entry_type(&it)?)))
            else {
                return seed.deserialize(name.into_deserializer()).map(Some);
            };
            self.fields.next_value_seed(List { number, entry, encoded: self.encoded })?;
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.fields.next_value_seed(seed)
    }
}

/// Appends each entry of a list to `encoded`, as the field `number`.
struct List<'a> {
    number: u32,
    entry: MessageDescriptor,
    encoded: &'a mut Vec<u8>,
}

impl<'de> DeserializeSeed<'de> for List<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for List<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    /// `null` stands for an empty list.
    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(entry) = entries.next_element_seed(self.entry.clone())? {
            encoding::message::encode(self.number, &entry, self.encoded);
        }
        Ok(())
    }
}
