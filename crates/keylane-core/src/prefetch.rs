//! Starts loading a value into the CPU cache, without waiting for it.

use prefetch_index::prefetch_index;

/// Covers the cache lines at both ends of the value.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    let value = std::slice::from_ref(value);
    prefetch_index(value, 0);
    prefetch_index(value, 1);
}
