//! The headers of an event that is to be sent. They are encoded as they are added, into one buffer.

use std::{collections::BTreeMap, fmt};

use super::encoding::{bytes_size, entries, put_bytes, start_message, text};

/// The number of `headers` in the `Event` message.
const FIELD: u8 = 4;
/// Enough for a trace context and a few other headers.
const FIRST_CAPACITY: usize = 256;

/// Entries of a protobuf map, each with a different name.
#[derive(Clone, Default)]
pub(super) struct EncodedHeaders {
    pub encoded: Vec<u8>,
    pub count: usize,
    /// The size of the names and values together.
    pub text_bytes: usize,
    /// A bit for the length of each name, modulo 64. It usually shows that a name is new.
    name_lengths: u64,
}

impl EncodedHeaders {
    pub fn contains(&self, name: &str) -> bool {
        self.name_lengths & length_bit(name) != 0
            && entries(&self.encoded, FIELD.into()).any(|(known, _)| known == name.as_bytes())
    }

    /// The name must be new.
    pub fn push(&mut self, name: &str, value: &str) {
        if self.encoded.is_empty() {
            self.encoded = Vec::with_capacity(FIRST_CAPACITY);
        }
        start_message(&mut self.encoded, FIELD, bytes_size(name.len()) + bytes_size(value.len()));
        put_bytes(&mut self.encoded, 1, name.as_bytes());
        put_bytes(&mut self.encoded, 2, value.as_bytes());
        self.count += 1;
        self.text_bytes += name.len() + value.len();
        self.name_lengths |= length_bit(name);
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        let owned = |(name, value)| (text(name).to_owned(), text(value).to_owned());
        entries(&self.encoded, FIELD.into()).map(owned).collect()
    }
}

fn length_bit(name: &str) -> u64 {
    1 << (name.len() % 64)
}

impl fmt::Debug for EncodedHeaders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_map().fmt(f)
    }
}
