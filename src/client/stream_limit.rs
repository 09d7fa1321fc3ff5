//! Detects a proxy that cuts streams at a certain size, such as nginx with `client_max_body_size`.
//!
//! Proxies do not announce such a limit. It is inferred once two streams have been cut with requests
//! unanswered, and doubled from time to time in case those cuts had another cause.

use keylane_core::limits::KIB;

/// Every proxy is assumed to pass this many bytes.
pub(super) const ASSUMED_BYTES: usize = 32 * KIB;
/// The limit is doubled after this many streams have reached it. The number doubles with each cut.
const MIN_PROBE_INTERVAL: u32 = 4;
const MAX_PROBE_INTERVAL: u32 = 1024;

#[derive(Default)]
pub(super) struct StreamLimit {
    /// The bytes written to the current stream, and how many of them the server has answered.
    written: usize,
    answered: usize,
    /// The most bytes that one stream has carried to the server.
    proven: usize,
    limit: Option<usize>,
    /// The size of the last stream that was cut, until another stream carries more.
    last_cut: Option<usize>,
    /// How many streams have reached the current limit, and how many must before it is doubled.
    full_streams: u32,
    probe_interval: u32,
}

impl StreamLimit {
    /// The largest request that is known to get through as the first of its stream.
    pub fn proven(&self) -> usize {
        self.proven.max(ASSUMED_BYTES)
    }

    /// How many more bytes the current stream may carry.
    pub fn remaining(&self) -> usize {
        self.limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.written))
    }

    pub fn is_unused(&self) -> bool {
        self.written == 0
    }

    /// Counts a request, and returns the stream offset at which it ends.
    pub fn on_write(&mut self, bytes: usize) -> usize {
        self.written = self.written.saturating_add(bytes);
        self.written
    }

    /// The server has answered the request that ends at `offset`.
    pub fn on_response(&mut self, offset: usize) {
        self.answered = offset;
        self.proven = self.proven.max(offset);
        self.last_cut.take_if(|cut| *cut <= offset);
    }

    /// Something other than the server has ended the stream.
    pub fn on_cut(&mut self) {
        if self.written > self.answered.max(ASSUMED_BYTES)
            && self.last_cut.replace(self.written).is_some()
        {
            if self.written <= self.proven {
                // This much used to get through, so the route or the proxy's limit has changed.
                self.proven = self.answered.max(self.written / 2);
            }
            (self.limit, self.full_streams) = (Some(self.proven()), 0);
            self.probe_interval =
                MAX_PROBE_INTERVAL.min(2 * self.probe_interval.max(MIN_PROBE_INTERVAL));
        }
    }

    /// The client is closing the stream because it has reached the limit.
    pub fn on_full(&mut self) {
        self.full_streams += 1;
        if self.full_streams >= self.probe_interval {
            (self.full_streams, self.limit) = (0, self.limit.map(|limit| limit.saturating_mul(2)));
        }
    }

    pub fn on_new_stream(&mut self) {
        (self.written, self.answered) = (0, 0);
    }
}
