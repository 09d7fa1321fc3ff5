//! The HTTP API reads any JSON as prost-reflect does on a whole message, or refuses it, and it reads any URL.

#![no_main]

// These are private modules of the `keylane` crate.
#[path = "../../src/api/http/json/mod.rs"]
mod json;
#[allow(dead_code)]
#[path = "../../src/api/http/push_target.rs"]
mod push_target;

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};

/// The requests of the last release.
static REQUESTS: LazyLock<Vec<MessageDescriptor>> = LazyLock::new(|| {
    let pool = DescriptorPool::decode(&include_bytes!("../../tests/formats/protocol.binpb")[..]);
    pool.unwrap().all_messages().filter(|message| message.name().ends_with("Request")).collect()
});

fn parse(message: &MessageDescriptor, text: &[u8]) -> serde_json::Result<DynamicMessage> {
    let mut parser = serde_json::Deserializer::from_slice(text);
    let parsed = DynamicMessage::deserialize(message.clone(), &mut parser)?;
    parser.end().map(|()| parsed)
}

fn canonical(message: &DynamicMessage) -> serde_json::Value {
    serde_json::to_value(message).unwrap()
}

fn check(message: &MessageDescriptor, text: &[u8]) {
    let expected = parse(message, text);
    let encoded = match json::to_protobuf(message, text) {
        Ok(encoded) => encoded,
        Err(refusal) => {
            assert!(expected.is_err() || refusal.message.contains("too many"), "{refusal:?}");
            return assert!(refusal.message.len() < 4096);
        }
    };
    let decoded = canonical(&DynamicMessage::decode(message.clone(), &encoded[..]).unwrap());
    let written = json::from_protobuf(message, &encoded).unwrap();
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&written).unwrap(), decoded);
    // Of a list that is given twice, the API keeps both parts, and prost-reflect only the last.
    let fields = serde_json::from_slice::<Names>(text).map_or(Vec::new(), |names| names.0);
    if !fields.is_empty() && (1..fields.len()).all(|at| !fields[..at].contains(&fields[at])) {
        assert_eq!(decoded, canonical(&expected.unwrap()));
    }
}

/// The names in a JSON object, with their repeats.
struct Names(Vec<String>);

impl<'de> serde::Deserialize<'de> for Names {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> serde::de::Visitor<'de> for Names {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, serde::de::IgnoredAny)) = map.next_entry()? {
            self.0.push(name);
        }
        Ok(self)
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choice, text)) = data.split_first() else { return };
    check(&REQUESTS[usize::from(*choice) % REQUESTS.len()], text);
    if let Ok(url) = str::from_utf8(text) {
        let (path, query) = url.split_once('?').unwrap_or(("", url));
        _ = push_target::PushTarget::parse(path, query);
    }
});
