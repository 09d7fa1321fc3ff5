//! Limits the memory used by replies that have not yet been written to a socket. All clients of a node share it.
//!
//! A run of events is charged from the moment it is granted, before its payloads are read. Each later stage holds a
//! [`Charge`] for as long as it holds the bytes.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::limits::{MAX_REPLY_BYTES, MIN_REPLY_BYTES};

/// A shared counter of reply bytes that clients have not read.
#[derive(Clone, Debug, Default)]
pub struct Unread(Arc<AtomicUsize>);

impl Unread {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        Charge { bytes, counts: SmallVec::new() }.also_to(self)
    }
}

#[derive(Clone, Debug)]
pub struct ReplyBudget {
    unread: Unread,
    limit: usize,
}

/// The default budget is unlimited.
impl Default for ReplyBudget {
    fn default() -> Self {
        Self { unread: Unread::default(), limit: usize::MAX }
    }
}

impl ReplyBudget {
    /// A budget of a quarter of the node's memory budget, within fixed bounds.
    pub fn within(memory_budget: u64) -> Self {
        let limit = (memory_budget / 4).clamp(MIN_REPLY_BYTES as u64, MAX_REPLY_BYTES as u64);
        Self { unread: Unread::default(), limit: limit as usize }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.unread.bytes()
    }

    pub fn free(&self) -> usize {
        self.limit.saturating_sub(self.used())
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.unread.charge(bytes)
    }

    /// Charges `bytes` to the budget until their last slice is dropped.
    pub fn hold(&self, bytes: Bytes) -> Bytes {
        if bytes.is_empty() { bytes } else { with_guard(self.charge(bytes.len()), bytes) }
    }
}

/// Bytes that count as unread until this is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    bytes: usize,
    counts: SmallVec<[Unread; 2]>,
}

impl Charge {
    /// Counts the same bytes in a second counter, such as that of one worker.
    pub fn also_to(mut self, count: &Unread) -> Self {
        count.0.fetch_add(self.bytes, Relaxed);
        self.counts.push(count.clone());
        self
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.counts.iter().for_each(|count| _ = count.0.fetch_sub(self.bytes, Relaxed));
    }
}

/// Wraps `bytes` so that `guard` is dropped together with their last slice.
pub fn with_guard(guard: impl Send + 'static, bytes: Bytes) -> Bytes {
    struct Owner<G> {
        bytes: Bytes,
        _guard: G,
    }
    impl<G> AsRef<[u8]> for Owner<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Owner { bytes, _guard: guard })
}
