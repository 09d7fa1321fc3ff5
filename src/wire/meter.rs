//! Scans a protobuf message as its bytes arrive, and estimates the memory that decoding it would take.
//!
//! An entry of a list can be two bytes on the wire and a hundred in memory. A message with too many is refused here,
//! before any of it is decoded, and usually before all of it has come.

use keylane_core::{
    ledger::Refusal,
    limits::{BATCH_EVENTS, DECODING_BYTES, FREE_DECODING_BYTES, MIB},
};

use super::shape::{Field, PROTOCOL, Shape};
use crate::codec::{self, Value};

/// A message's list entries may take this many times its size in memory. With the encoded message and the copies of
/// its strings, that comes to four times its size.
const ENTRY_FACTOR: usize = 2;

pub struct Meter {
    size: usize,
    /// Bytes that have been read.
    at: usize,
    /// The innermost message that is open, and where it ends.
    inner: (&'static Shape, usize),
    outer: Vec<(&'static Shape, usize)>,
    next: Next,
    /// As much of a varint as has come: its value and its bits.
    varint: (u64, u32),
    /// The entries of each list, in the whole message.
    counts: Vec<(&'static Field, usize)>,
    entry_bytes: usize,
}

/// What the next bytes are.
#[derive(Clone, Copy)]
enum Next {
    Key,
    Number,
    Length(Option<&'static Field>),
    Skip(usize),
    Packed(&'static Field, usize),
}

/// Checks a message that one node has wrapped in another. `name` is without its package.
pub fn check(name: &str, message: &[u8]) -> Result<(), Refusal> {
    PROTOCOL.message(name).map_or(Ok(()), |shape| Meter::new(shape, message.len()).read(message))
}

impl Meter {
    pub fn new(shape: &'static Shape, size: usize) -> Self {
        Self {
            size,
            at: 0,
            inner: (shape, size),
            outer: Vec::new(),
            next: if shape.is_flat() { Next::Skip(size) } else { Next::Key },
            varint: (0, 0),
            counts: Vec::new(),
            entry_bytes: 0,
        }
    }

    /// The memory that decoding needs beyond what a message of this size may use without a reservation.
    pub fn excess(&self) -> usize {
        self.entry_bytes.saturating_sub(ENTRY_FACTOR * self.size + FREE_DECODING_BYTES)
    }

    /// Takes the message's next bytes.
    pub fn read(&mut self, mut bytes: &[u8]) -> Result<(), Refusal> {
        while let [byte, ref rest @ ..] = *bytes {
            if let Next::Skip(left) | Next::Packed(_, left) = self.next {
                let (taken, rest) = bytes.split_at(left.min(bytes.len()));
                (bytes, self.at) = (rest, self.at + taken.len());
                self.pass(taken, left - taken.len())?;
                continue;
            }
            if let Some((field, length)) = self.entry_without_lists(bytes) {
                (bytes, self.at) = (&bytes[length..], self.at + length);
                self.count(field, 1)?;
                self.end_field();
                continue;
            }
            (bytes, self.at) = (rest, self.at + 1);
            let (value, bits) = self.varint;
            if bits > 63 || self.at > self.inner.1 {
                return Err(malformed());
            }
            self.varint = (value | u64::from(byte & 0x7f) << bits, bits + 7);
            if byte < 0x80 {
                let (value, _) = std::mem::take(&mut self.varint);
                self.take_varint(value)?;
            }
        }
        Ok(())
    }

    /// The list and the length of the entry at the start of `bytes`, if it is whole and needs no closer look. Most
    /// events and acks are, and passing them at once is faster than a byte at a time.
    #[inline]
    fn entry_without_lists(&self, bytes: &[u8]) -> Option<(&'static Field, usize)> {
        let (Next::Key, (_, 0)) = (self.next, self.varint) else { return None };
        let available = bytes.len().min(self.inner.1 - self.at);
        let mut rest = &bytes[..available];
        let (number, Value::Bytes(mut entry)) = codec::field(&mut rest)? else { return None };
        let field = self.inner.0.field(number).filter(|it| it.entry_bytes > 0 && !it.numeric)?;
        while !field.shape.is_flat() && !entry.is_empty() {
            codec::field(&mut entry).filter(|(number, _)| field.shape.field(*number).is_none())?;
        }
        Some((field, available - rest.len()))
    }

    /// Skips part of a value. `left` of its bytes are still to come.
    fn pass(&mut self, bytes: &[u8], left: usize) -> Result<(), Refusal> {
        self.next = match self.next {
            Next::Packed(field, _) => {
                self.count(field, bytes.iter().filter(|byte| **byte < 0x80).count())?;
                Next::Packed(field, left)
            }
            _ => Next::Skip(left),
        };
        if left == 0 {
            self.end_field();
        }
        Ok(())
    }

    fn take_varint(&mut self, value: u64) -> Result<(), Refusal> {
        match self.next {
            Next::Key => self.take_key(value)?,
            Next::Length(field) => self.begin_value(field, value)?,
            _ => self.end_field(),
        }
        Ok(())
    }

    fn take_key(&mut self, key: u64) -> Result<(), Refusal> {
        let (field, wire_type) = (self.inner.0.field(key >> 3), key & 7);
        if let Some(field) =
            field.filter(|it| it.entry_bytes > 0 && !(it.numeric && wire_type == 2))
        {
            self.count(field, 1)?;
        }
        match wire_type {
            0 => self.next = Next::Number,
            1 => self.begin_value(None, 8)?,
            2 => self.next = Next::Length(field),
            5 => self.begin_value(None, 4)?,
            // Groups, which proto3 does not have.
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn begin_value(&mut self, field: Option<&'static Field>, length: u64) -> Result<(), Refusal> {
        let fits = |length: &usize| *length <= self.inner.1 - self.at;
        let length = usize::try_from(length).ok().filter(fits).ok_or_else(malformed)?;
        match field {
            _ if length == 0 => self.end_field(),
            Some(field) if field.numeric => self.next = Next::Packed(field, length),
            Some(field) if !field.shape.is_flat() => {
                self.outer.push(self.inner);
                (self.inner, self.next) = ((&field.shape, self.at + length), Next::Key);
            }
            _ => self.next = Next::Skip(length),
        }
        Ok(())
    }

    fn end_field(&mut self) {
        self.next = Next::Key;
        while self.at == self.inner.1
            && let Some(outer) = self.outer.pop()
        {
            self.inner = outer;
        }
    }

    fn count(&mut self, field: &'static Field, entries: usize) -> Result<(), Refusal> {
        let known = self.counts.iter().position(|(known, _)| std::ptr::eq(*known, field));
        let at = known.unwrap_or_else(|| {
            self.counts.push((field, 0));
            self.counts.len() - 1
        });
        self.counts[at].1 += entries;
        self.entry_bytes += entries * field.entry_bytes;
        if field.public && self.counts[at].1 > BATCH_EVENTS {
            return Err(too_many(field));
        }
        if self.excess() > DECODING_BYTES {
            return Err(too_dense(self.size));
        }
        Ok(())
    }
}

#[cold]
fn too_many(Field { name, .. }: &Field) -> Refusal {
    Refusal::invalid(format!(
        "the request has too many {name}, and the limit is {BATCH_EVENTS}: send fewer at once"
    ))
}

#[cold]
fn too_dense(size: usize) -> Refusal {
    Refusal::invalid(format!(
        "the request has so many entries in {size} bytes that it would take over {} MiB more than \
         four times that in memory: send fewer at once",
        DECODING_BYTES / MIB
    ))
}

#[cold]
fn malformed() -> Refusal {
    Refusal::invalid("the request is not a valid protobuf message of this method's type")
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prop_assert_eq, proptest, sample::select};

    use super::*;

    proptest! {
        #[test]
        fn the_estimate_is_the_same_whether_the_bytes_arrive_together_or_one_by_one(
            // Keys of lists and of plain fields, short lengths, and a byte that continues a varint.
            message in vec(select(&[0u8, 0, 1, 2, 2, 4, 0x0a, 0x10, 0x12, 0x12, 0x2a, 0x32, 0x80][..]), 0..12)
        ) {
            let estimate = |chunk_bytes| {
                let mut meter = Meter::new(PROTOCOL.message("WorkRequest").unwrap(), message.len());
                let read = message.chunks(chunk_bytes).try_for_each(|chunk| meter.read(chunk));
                (read.is_ok(), meter.entry_bytes)
            };
            prop_assert_eq!(estimate(1), estimate(usize::MAX));
        }
    }
}
