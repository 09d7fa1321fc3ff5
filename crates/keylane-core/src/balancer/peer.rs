//! The messages with which a queue's partitions keep its limits together.
//!
//! Partition 0 is the *lender*: it owns the queue's rate and concurrency. Every partition, that one included, is a
//! *borrower*. A borrower with keys to lease asks for a [`Loan`], uses it at once, and reports its [`Usage`]. So no
//! partition sits on a share that another could use.
//!
//! Messages can be lost, repeated and reordered, and either side can change its leader. Each side therefore sends its
//! whole state, and repeats it until it is answered.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ActiveBalancer, Limit};
use crate::ledger::{Epoch, Time};

/// An unanswered message is sent again after this time.
pub(super) const REPEAT: Duration = Duration::from_millis(200);
/// The events of a loan must be sent within this time after the borrower asked for them. So the lender need not wait
/// longer for a borrower that has gone.
pub(super) const LOAN_TIME: Duration = Duration::from_secs(2);

/// Orders the messages of one side, over all of its leaders.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial {
    pub(super) epoch: Epoch,
    pub(super) number: u64,
}

/// They are sent in postcard's wire format, so add variants at the end and never change one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerMessage {
    Usage(Usage),
    Loan(Loan),
    /// The lender has nothing now. It remembers what the borrower wants.
    Denial(Limit),
    /// A handler has throttled the queue for this long.
    Throttle(Duration),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub(super) from: u32,
    pub(super) serial: Serial,
    /// On the borrower's clock.
    pub(super) time: Time,
    /// The borrower uses no more of this loan or of any earlier one.
    pub(super) repaid: Serial,
    /// How many of that loan's events it has sent.
    pub(super) sent: u32,
    pub(super) busy_keys: u32,
    /// How many more keys it would like to lease.
    pub(super) wanted_keys: u32,
}

/// A loan of nothing only asks for the borrower's usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loan {
    pub(super) serial: Serial,
    /// The borrower's leader that may use it, and until when on that leader's clock.
    pub(super) to: Epoch,
    pub(super) until: Time,
    pub(super) events: u32,
    pub(super) keys: u32,
}

impl PeerMessage {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector has room")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl ActiveBalancer<'_> {
    /// Handles a message from a partition of the same queue.
    pub fn receive(&mut self, message: PeerMessage) {
        match message {
            PeerMessage::Usage(usage) => self.receive_usage(usage),
            PeerMessage::Loan(loan) => self.receive_loan(loan),
            PeerMessage::Denial(limit) => self.state.borrower.deny(limit),
            PeerMessage::Throttle(delay) => self.extend_throttle(None, delay),
        }
    }
}
