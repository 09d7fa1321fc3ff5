//! The memory for replies that have been made and not yet written to a socket, shared by all of a node's clients.
//!
//! A run is charged from the moment it is granted, before its payloads are read. Each stage that it then passes
//! holds a [`Charge`] for as long as it holds the bytes.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::limits::{MAX_REPLY_BYTES, MIN_REPLY_BYTES};

/// A count of bytes that have not been read.
#[derive(Clone, Debug, Default)]
pub struct Unread(Arc<AtomicUsize>);

impl Unread {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

#[derive(Clone, Debug)]
pub struct ReplyBudget {
    unread: Unread,
    limit: usize,
}

/// One without a limit.
impl Default for ReplyBudget {
    fn default() -> Self {
        Self { unread: Unread::default(), limit: usize::MAX }
    }
}

impl ReplyBudget {
    /// The replies' share of a node's memory budget.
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
        Charge { bytes, counts: SmallVec::new() }.also_to(&self.unread)
    }

    /// The same bytes, which are charged until their last slice is dropped.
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

/// The same bytes, which keep `guard` until their last slice is dropped.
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
