//! A hash for tokens, which are handed out in a row and mostly end in a row.

use std::hash::{BuildHasherDefault, Hasher};

pub type SerialState = BuildHasherDefault<SerialHasher>;

/// Puts each eight numbers in a row side by side in a table, so that they share their misses of the
/// processor's cache. Tables take the bucket from the low bits of a hash, and a tag from the top seven.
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
