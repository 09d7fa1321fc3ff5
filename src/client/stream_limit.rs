//! Learns how many bytes one stream may carry, for proxies that cut a stream at some size.
//!
//! No proxy announces its limit, so it is inferred from cuts. There is none until two streams have been
//! cut with requests unanswered. A limit is doubled now and then, in case the cuts had another cause.

use keylane_core::limits::KIB;

/// Any proxy is taken to pass this much.
pub(super) const ASSUMED_BYTES: usize = 32 * KIB;
/// How many streams must reach the limit before it is doubled: at first, and at most.
const FIRST_PATIENCE: u32 = 4;
const LONGEST_PATIENCE: u32 = 1024;

pub(super) struct StreamSize {
    /// The bytes written to the present stream, and how many of them the server has answered.
    written: usize,
    answered: usize,
    /// The most that a stream has carried to the server.
    proven: usize,
    limit: Option<usize>,
    /// What had been written at the last cut, until a stream carries more than that.
    last_cut: Option<usize>,
    /// How many streams have reached the present limit, and how many must.
    filled: u32,
    patience: u32,
}

impl Default for StreamSize {
    fn default() -> Self {
        Self {
            written: 0,
            answered: 0,
            proven: ASSUMED_BYTES,
            limit: None,
            last_cut: None,
            filled: 0,
            patience: FIRST_PATIENCE,
        }
    }
}

impl StreamSize {
    /// A request of this size gets through, if it is the first of its stream.
    pub fn proven(&self) -> usize {
        self.proven
    }

    /// How much more the present stream may carry.
    pub fn room(&self) -> usize {
        self.limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.written))
    }

    pub fn is_unused(&self) -> bool {
        self.written == 0
    }

    /// Counts a request, and gives the offset of its end in the stream.
    pub fn wrote(&mut self, bytes: usize) -> usize {
        self.written = self.written.saturating_add(bytes);
        self.written
    }

    /// The server has answered the request that ends at this offset.
    pub fn answered(&mut self, offset: usize) {
        self.answered = offset;
        self.proven = self.proven.max(offset);
        self.last_cut.take_if(|cut| *cut <= offset);
    }

    /// The stream has ended, and it was not the server that ended it.
    pub fn cut(&mut self) {
        if self.written <= self.answered.max(ASSUMED_BYTES) {
            return;
        }
        if self.last_cut.replace(self.written).is_some() {
            if self.written <= self.proven {
                // The way to the server has changed.
                self.proven = self.answered.max(self.written / 2).max(ASSUMED_BYTES);
            }
            self.limit = Some(self.proven);
            (self.filled, self.patience) = (0, LONGEST_PATIENCE.min(2 * self.patience));
        }
    }

    /// The stream is being left because it has no more room.
    pub fn filled(&mut self) {
        self.filled += 1;
        if self.filled >= self.patience {
            (self.filled, self.limit) = (0, self.limit.map(|limit| limit.saturating_mul(2)));
        }
    }

    /// Goes on with the next stream.
    pub fn restart(&mut self) {
        (self.written, self.answered) = (0, 0);
    }
}
