//! A hasher for lease tokens, which are consecutive numbers and are mostly removed in the order they were added.

use std::hash::{BuildHasherDefault, Hasher};

pub type SerialState = BuildHasherDefault<SerialHasher>;

/// Maps each group of eight consecutive numbers to adjacent buckets, so that they share CPU cache lines. It relies
/// on the table taking the bucket from the low bits of a hash, and the tag from the top seven.
#[derive(Default)]
pub struct SerialHasher(u64);

impl Hasher for SerialHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.0 = self.0.rotate_left(8) ^ u64::from(*byte));
    }

    fn write_u64(&mut self, number: u64) {
        self.0 = number;
    }

    fn finish(&self) -> u64 {
        let row = (self.0 >> 3).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((row ^ row >> 32) << 3 | self.0 & 7) ^ self.0 << 57
    }
}
