//! [`Delivery`]: an event as a handler receives it.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, OnceLock},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use keylane_core::limits::STATE_BYTES;

use super::{
    Failure,
    lease::Lease,
    response::{ReceivedEvent, ResponseData},
};
use crate::{
    Error, Event,
    client::{
        encoding::text,
        event::{check_size, check_timer_name},
        trace,
    },
};

/// An event to handle, under a lease on its key.
pub struct Delivery {
    pub(super) lease: Arc<Lease>,
    position: u64,
    response: Arc<ResponseData>,
    /// The index of the event in `response`.
    index: u32,
    /// Built by the first call of `headers`.
    #[expect(clippy::box_collection, reason = "it is seldom built, and a delivery is often moved")]
    headers: OnceLock<Box<BTreeMap<String, String>>>,
}

impl Delivery {
    pub(super) fn new(
        lease: Arc<Lease>,
        position: u64,
        response: Arc<ResponseData>,
        index: u32,
    ) -> Self {
        Self { lease, position, response, index, headers: OnceLock::new() }
    }

    fn event(&self) -> &ReceivedEvent {
        &self.response.events[self.index as usize]
    }

    /// The event's key. Empty if it was pushed without one.
    pub fn key(&self) -> &str {
        &self.lease.key
    }

    /// The event's id. It is the same on every delivery, so it can be used to detect repeats. Ids
    /// increase within a key, but are not consecutive.
    pub fn id(&self) -> u64 {
        self.event().id
    }

    /// The bytes that were pushed. A clone keeps the server's whole response in memory, so copy the
    /// bytes if you keep them for long.
    pub fn payload(&self) -> &Bytes {
        &self.event().payload
    }

    /// Parses the payload as JSON.
    pub fn json<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(self.payload())
    }

    /// The event's type. Empty if it has none.
    pub fn event_type(&self) -> &str {
        text(self.response.get(self.event().event_type))
    }

    /// The value of one header. It copies nothing, so it is faster than [`headers`](Self::headers).
    pub fn header(&self, name: &str) -> Option<&str> {
        let named = self.response.headers(self.event()).filter(|(it, _)| *it == name.as_bytes());
        named.last().map(|(_, value)| text(value))
    }

    /// The headers that the event was pushed with.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        let owned = |(name, value)| (text(name).to_owned(), text(value).to_owned());
        self.headers
            .get_or_init(|| Box::new(self.response.headers(self.event()).map(owned).collect()))
    }

    /// The event's `dedup_id`. Empty if it has none.
    pub fn dedup_id(&self) -> &str {
        text(self.response.get(self.event().dedup_id))
    }

    /// The number of this attempt, starting at 1.
    pub fn attempt(&self) -> u32 {
        self.event().attempt
    }

    /// Whether a handler may have seen this event before, even if that used no attempt. If this is
    /// false, no handler has seen it.
    pub fn redelivered(&self) -> bool {
        self.event().redelivered
    }

    /// When the event was stored, by the server's clock.
    pub fn push_time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.event().push_time)
    }

    /// The lease's fencing token. It is higher than that of every earlier lease of this key.
    pub fn token(&self) -> u64 {
        self.lease.token
    }

    /// The key's state, including the changes made by this and earlier events. Empty if it has none.
    pub fn state(&self) -> Bytes {
        self.lease.state(self.position)
    }

    /// Replaces the key's state, provided that this event is acked. An empty value clears the state.
    /// Fails if the value is over 16 KiB. It has no effect after the handler has returned.
    pub fn set_state(&self, state: impl Into<Bytes>) -> Result<(), Error> {
        let state = state.into();
        check_size("key's state", state.len(), STATE_BYTES)?;
        self.lease.set_state(self.position, state);
        Ok(())
    }

    /// Cancels the key's [`Timer`](crate::Timer) of this name, provided that this event is acked. The
    /// timer's event is then never delivered, even if it came due while this event was waiting.
    ///
    /// ```
    /// use keylane::{Delivery, Failure};
    ///
    /// async fn handle(event: Delivery) -> Result<(), Failure> {
    ///     if event.event_type() == "paid" {
    ///         event.cancel_timer("remind")?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// The ack also cancels a timer of this name that the same handler call has sent. To replace a
    /// timer, only send the new one. The key's next call starts once the server has confirmed the
    /// ack, so a timer that it sends is safe. A timer that is [emitted](Self::emit_event) is cancelled
    /// only if that happened before this call.
    ///
    /// Fails if the name is empty or over 256 bytes, or if the call cancels more than 50,000 names or
    /// 8 MiB of them for this key. It has no effect on an event without a key, or after the handler has
    /// returned.
    pub fn cancel_timer(&self, name: impl Into<String>) -> Result<(), Error> {
        let name = name.into();
        check_timer_name(&name)?;
        self.lease.cancel_timer(self.position, &name)
    }

    /// Pushes an event to `queue`, provided that this event is acked. The server stores both in one
    /// commit, so the new event arrives exactly once, however often the handler is run.
    ///
    /// ```
    /// use keylane::{Delivery, Failure};
    ///
    /// async fn handle(order: Delivery) -> Result<(), Failure> {
    ///     let invoice = format!("invoice for order {}", order.id());
    ///     order.emit("invoices", order.key(), invoice)?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// The events from one key to one key arrive in order. If the worker's token may not push to the
    /// queue, the worker stops with [`Forbidden`](crate::ErrorKind::Forbidden).
    ///
    /// Fails, and emits nothing, if the queue's name or the event is invalid, if this event would emit
    /// more than 1,000 events or 4 MiB, or if the handler has already returned.
    pub fn emit(
        &self,
        queue: &str,
        key: impl Into<String>,
        payload: impl Into<Bytes>,
    ) -> Result<(), Error> {
        self.emit_event(queue, Event::new(key, payload))
    }

    /// Like [`emit`](Self::emit), for an event with a type, headers, a dedup id, a delay or a timer. A
    /// delay or a timer counts from the ack. The event cannot have a position or a dead reason.
    ///
    /// ```
    /// use std::time::Duration;
    /// use keylane::{Delivery, Event, Failure, Timer};
    ///
    /// async fn handle(order: Delivery) -> Result<(), Failure> {
    ///     let timer = Timer::after(Duration::from_secs(3600)).name("remind");
    ///     order.emit_event("orders", Event::new(order.key(), "still unpaid").timer(timer))?;
    ///     Ok(())
    /// }
    /// ```
    pub fn emit_event(&self, queue: &str, mut event: Event) -> Result<(), Error> {
        trace::inject(&mut event);
        self.lease.emit(self.position, queue, &event)
    }

    /// Fails only this event, in a batch whose handler returns `Ok`. The key's earlier events are
    /// acked. Its later events will be delivered again, so the handler should skip them.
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
    /// that. An async handler that is still running then is dropped. Each renewal extends the
    /// deadline, until the lease is lost. `None` if the queue's `handover` is `on-disconnect`.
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
