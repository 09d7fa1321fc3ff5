//! Reads and writes protobuf fields directly, for the messages that have an entry for each event.
//! Going through the generated types would allocate for every key and header.

use prost::{
    DecodeError,
    encoding::{DecodeContext, decode_key, encoded_len_varint, skip_field},
};

use crate::codec::{Value, field};

/// The fields of an encoded message, as numbers and values. It holds the bytes that are left.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// Skips fields of the wire types that the protocol does not use, as a later server might.
    #[inline(always)]
    pub fn try_next(&mut self) -> Result<Option<(u64, Value<'a>)>, DecodeError> {
        while !self.0.is_empty() {
            let before = self.0;
            match field(&mut self.0) {
                Some(field) => return Ok(Some(field)),
                None => self.0 = skip_first(before)?,
            }
        }
        Ok(None)
    }
}

#[cold]
fn skip_first(mut fields: &[u8]) -> Result<&[u8], DecodeError> {
    let (number, wire_type) = decode_key(&mut fields)?;
    skip_field(wire_type, number, &mut fields, DecodeContext::default())?;
    Ok(fields)
}

/// The values of a repeated field of strings or messages, in a message that is known to be valid.
#[inline]
pub(super) fn values(message: &[u8], wanted: u64) -> impl Iterator<Item = &[u8]> {
    let mut fields = Fields(message);
    std::iter::from_fn(move || {
        loop {
            if let (number, Value::Bytes(value)) = fields.try_next().ok()??
                && number == wanted
            {
                return Some(value);
            }
        }
    })
}

/// The names and values of a map field, in a message that is known to be valid.
#[inline]
pub(super) fn entries(message: &[u8], wanted: u64) -> impl Iterator<Item = (&[u8], &[u8])> {
    values(message, wanted).map(|entry| {
        let (mut fields, mut name, mut value) = (Fields(entry), &[][..], &[][..]);
        while let Ok(Some(field)) = fields.try_next() {
            match field {
                (1, Value::Bytes(bytes)) => name = bytes,
                (2, Value::Bytes(bytes)) => value = bytes,
                _ => {}
            }
        }
        (name, value)
    })
}

/// A string field's text. Both the producer and the server have checked that it is UTF-8.
#[inline]
pub(super) fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

// These functions take only field numbers below 16, whose keys are one byte long.

/// The size of what `put_number` writes.
#[inline]
pub(super) fn number_size(value: u64) -> usize {
    1 + encoded_len_varint(value)
}

/// The size of what `put_bytes` writes for a value of this length.
#[inline]
pub(super) fn bytes_size(length: usize) -> usize {
    number_size(length as u64) + length
}

#[inline(always)]
pub(super) fn put_number(out: &mut Vec<u8>, field: u8, value: u64) {
    put_key_and_varint(out, field << 3, value);
}

#[inline(always)]
pub(super) fn put_bytes(out: &mut Vec<u8>, field: u8, value: &[u8]) {
    start_message(out, field, value.len());
    out.extend_from_slice(value);
}

/// Starts a nested message. Exactly `length` bytes must follow.
#[inline(always)]
pub(super) fn start_message(out: &mut Vec<u8>, field: u8, length: usize) {
    put_key_and_varint(out, field << 3 | 2, length as u64);
}

#[inline(always)]
fn put_key_and_varint(out: &mut Vec<u8>, key: u8, mut value: u64) {
    let mut previous = key;
    while value >= 0x80 {
        out.push(previous);
        (previous, value) = (value as u8 | 0x80, value >> 7);
    }
    out.extend_from_slice(&[previous, value as u8]);
}
