//! What the ledger remembers about an event that has failed.

use serde::{Deserialize, Serialize};

use super::{EventRef, Time};

/// The failures of a lane's first event, and when it may be retried. The event stays first until it is finished or
/// becomes a dead letter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryState {
    pub event: EventRef,
    /// Counts all failures and lost leases. The next delivery is attempt `failures + 1`.
    pub failures: u32,
    /// Failures that this event certainly caused: nacks, and lost leases while it was alone in the inbox. An
    /// operator's resume resets the count.
    pub own_failures: u32,
    /// Lost leases while other events were in the same inbox, so that another event may be the cause. A resume
    /// resets this too.
    pub shared_losses: u32,
    /// Set if the event is a suspect, which means that it may be crashing workers. Its worker's inbox may then hold
    /// at most this many events, including this one.
    pub isolation_limit: Option<u32>,
    pub wait: Wait,
    pub reason: String,
}

/// Why a lane's first event must wait before its next delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    #[default]
    None,
    Backoff {
        until: Time,
    },
    /// A worker released the event with a delay.
    Delay {
        until: Time,
    },
    /// The event has used all its attempts. If `retry` is set, it is tried again after `hold_retry`.
    Hold {
        since: Time,
        retry: bool,
    },
}

impl RetryState {
    /// The state of an event that has not failed yet.
    pub fn new(event: EventRef) -> Self {
        Self { event, ..Self::default() }
    }
}
