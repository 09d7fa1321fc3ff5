//! An event as a handler gets it.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use keylane_core::limits::STATE_BYTES;

use super::{Failure, lease::Lease};
use crate::{Error, client::event::within, proto as pb};

/// An event to handle, under a lease on its key.
pub struct Delivery {
    pub(super) lease: Arc<Lease>,
    pub(super) position: u64,
    pub(super) event: pb::LeasedEvent,
}

impl Delivery {
    /// Empty if the event was pushed without a key.
    pub fn key(&self) -> &str {
        &self.lease.key
    }

    /// The same on every delivery of this event, so it tells a replay. Rises within a key, with gaps.
    pub fn id(&self) -> u64 {
        self.event.id
    }

    /// The bytes that were pushed. A clone keeps the server's whole response in memory, so copy
    /// what is to be kept for long.
    pub fn payload(&self) -> &Bytes {
        &self.event.payload
    }

    /// The payload, read as JSON.
    pub fn json<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(self.payload())
    }

    /// Empty if it has none.
    pub fn event_type(&self) -> &str {
        &self.event.r#type
    }

    /// The headers that it was pushed with.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        &self.event.headers
    }

    /// Empty if it has none.
    pub fn dedup_id(&self) -> &str {
        &self.event.dedup_id
    }

    /// From 1.
    pub fn attempt(&self) -> u32 {
        self.event.attempt
    }

    /// Whether a handler may have seen this event before, even if that used no attempt. If false,
    /// none has.
    pub fn redelivered(&self) -> bool {
        self.event.redelivered
    }

    /// When it was stored, by the server's clock.
    pub fn push_time(&self) -> SystemTime {
        self.event.push_time.and_then(|time| time.try_into().ok()).unwrap_or(UNIX_EPOCH)
    }

    /// The fencing token: higher than that of every earlier lease of this key.
    pub fn token(&self) -> u64 {
        self.lease.token
    }

    /// The key's state, as this event and those before it have left it. Empty if it has none.
    pub fn state(&self) -> Bytes {
        self.lease.state(self.position)
    }

    /// Replaces the key's state if and only if this event is acked. Empty clears it. Fails if it is
    /// over 16 KiB. Once the handler has returned, it has no effect.
    pub fn set_state(&self, state: impl Into<Bytes>) -> Result<(), Error> {
        let state = state.into();
        within("key's state", state.len(), STATE_BYTES)?;
        self.lease.set_state(self.position, state);
        Ok(())
    }

    /// Fails this event alone, in a batch whose handler returns `Ok`. Its key's earlier events are
    /// acked. Its key's later ones come again, so skip them.
    pub fn fail(&self, failure: impl Into<Failure>) {
        self.lease.fail(self.position, failure.into());
    }

    /// Whether the lease is lost. If so, the handler's result will be ignored.
    pub fn is_lost(&self) -> bool {
        self.lease.is_lost()
    }

    /// Waits until the lease is lost. The handler then has until the [`deadline`](Self::deadline) to
    /// stop by itself: 750 ms with a queue's default settings.
    pub async fn lost(&self) {
        self.lease.lost().await;
    }

    /// The time by which the handler must have stopped, because another worker may get the key after
    /// it. An async handler that still runs then is dropped. It moves on with each renewal, until the
    /// lease is lost. `None` if the queue's `handover` is `on-disconnect`.
    pub fn deadline(&self) -> Option<Instant> {
        self.lease.deadline().map(|at| at.into_std())
    }
}

/// Leaves out the payload, which may be large or secret.
impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("key", &self.key())
            .field("id", &self.id())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
