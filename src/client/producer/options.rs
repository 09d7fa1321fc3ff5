//! The values of a producer's options, which its parts read.

use std::time::Duration;

use keylane_core::limits::MIB;

use crate::proto as pb;

/// How durable an event must be before it is confirmed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acks {
    /// Confirmed when the server receives it, without an id. A crash or a later refusal is not reported.
    None,
    /// Synced at least on the leader. The receipt may carry no id.
    Leader,
    /// Synced on a majority of the replicas, or on the server if there is only one.
    #[default]
    Quorum,
    /// Synced on a majority and on every replica that is in sync.
    All,
}

impl Acks {
    pub(super) fn to_wire(self) -> pb::Acks {
        match self {
            Self::None => pb::Acks::None,
            Self::Leader => pb::Acks::Leader,
            Self::Quorum => pb::Acks::Quorum,
            Self::All => pb::Acks::All,
        }
    }
}

pub(super) struct Options {
    pub queue: String,
    pub acks: Acks,
    pub linger: Duration,
    pub batch_events: usize,
    pub batch_bytes: usize,
    pub buffer_bytes: usize,
    pub delivery_timeout: Duration,
    pub retry_refused: bool,
    pub stop_on_failure: bool,
}

impl Options {
    /// The defaults.
    pub fn new(queue: String) -> Self {
        Self {
            queue,
            acks: Acks::default(),
            linger: Duration::ZERO,
            batch_events: 2000,
            batch_bytes: MIB,
            buffer_bytes: 32 * MIB,
            delivery_timeout: Duration::from_secs(120),
            retry_refused: true,
            stop_on_failure: false,
        }
    }
}
