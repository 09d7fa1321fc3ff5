//! Finds an event's key or type in a Kafka record, as `--key-from` and `--type-from` say.

use std::{collections::HashMap, str::FromStr};

use rdkafka::{Message, message::BorrowedMessage};
use serde_json::value::RawValue;

pub(super) type RawHeaders<'a> = Vec<(&'a str, &'a [u8])>;

/// Selects the part of a record that gives an event its key or type.
#[derive(Clone, Debug)]
pub enum Selector {
    /// The record's key, as text.
    Key,
    /// The record's key, in hexadecimal.
    KeyHex,
    Topic,
    Header(String),
    /// A field of the value, which is a JSON object. Dots lead into nested objects.
    Field(String),
}

impl FromStr for Selector {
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

impl Selector {
    /// A hash of the selector. It is part of stored source names, so it must never change.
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

    pub(super) fn find(
        &self,
        message: &BorrowedMessage<'_>,
        headers: &RawHeaders<'_>,
    ) -> Result<Option<String>, String> {
        let text = |bytes: Option<&[u8]>| bytes.map(|it| String::from_utf8(it.into())).transpose();
        match self {
            Self::Key => {
                text(message.key()).map_err(|_| "its key is not UTF-8: use key-hex".into())
            }
            Self::KeyHex => Ok(message.key().map(hex::encode)),
            Self::Topic => Ok(Some(message.topic().into())),
            Self::Header(name) => {
                let last = headers.iter().rfind(|(each, _)| each == name).map(|(_, value)| *value);
                text(last).map_err(|_| format!("its header {name:?} is not UTF-8"))
            }
            Self::Field(path) => message.payload().map_or(Ok(None), |json| field(json, path)),
        }
    }
}

/// Reads a JSON field. A number keeps its digits, since two long ones can be equal as floats.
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
