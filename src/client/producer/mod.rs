//! Sending events: [`Producer`] and its options.
//!
//! `send` encodes an event into its shard's `tray` in the `accumulator`. One background task, the
//! `sender`, takes batches from there through that shard's `outbox`, which numbers them and decides
//! what is sent again, to its `line`.
//! The cost of locks, wakings and timers is by the batch; only refused events are handled singly.

mod accumulator;
mod batch;
mod builder;
mod confirmation;
mod holds;
mod interceptor;
mod line;
mod outbox;
mod results;
mod sender;
mod sends;
mod serializer;
mod tray;

use std::sync::Arc;

use bytes::Bytes;

use self::accumulator::Accumulator;
pub(super) use self::sends::Sends;
pub use self::{
    builder::{Acks, ProducerBuilder},
    confirmation::{Confirmation, Confirmations, Receipt},
    interceptor::Interceptor,
    serializer::{Json, Protobuf, Raw, Serializer, Text},
};
use super::{BoxError, Error, ErrorKind, Event};

/// Sends events to one queue, in batches, each stored once and in its key's order.
///
/// Made by [`Client::producer`](crate::Client::producer). Clones share one buffer and its
/// connections. When the last is dropped, what was sent is still delivered, for as long as the
/// runtime lives; [`close`](Self::close) waits for that.
///
/// ```no_run
/// # async fn example(client: keylane::Client) -> Result<(), keylane::Error> {
/// use keylane::Event;
///
/// let producer = client.producer("orders").build();
/// let confirmation = producer.send(Event::new("customer-7", "paid")).await?;
/// println!("stored as {}", confirmation.await?.id);
/// producer.close().await
/// # }
/// ```
pub struct Producer<T = Bytes>(Arc<Front<T>>);

/// What the clones share, and the background task does not: dropping it closes the producer.
struct Front<T> {
    interceptors: Arc<Vec<Box<dyn Interceptor<T>>>>,
    serializer: Box<dyn Serializer<T>>,
    accumulator: Arc<Accumulator>,
}

impl<T: 'static> Producer<T> {
    /// Queues an event, waiting while the buffer is full, and gives the future of its confirmation.
    ///
    /// On an error, or if this call is dropped before it returns, the event was not queued.
    ///
    /// In a worker's handler the confirmation may be dropped: the handler's ack waits for it.
    pub async fn send(&self, event: Event<T>) -> Result<Confirmation, Error> {
        let event = self.prepare(event)?;
        let confirmation = self.0.accumulator.append_one(&event).await?;
        sends::note(&self.0.accumulator, [confirmation.span()]);
        Ok(confirmation)
    }

    /// Queues all of these events or, if one is invalid, none. Each is stored or refused singly.
    pub async fn send_batch(
        &self,
        events: impl IntoIterator<Item = Event<T>>,
    ) -> Result<Confirmations, Error> {
        let events = events.into_iter();
        let mut prepared = Vec::with_capacity(events.size_hint().0);
        for event in events {
            let named = |error| invalid(format!("event {} of the batch", prepared.len()), error);
            let event = self.prepare(event).map_err(|error| named(error.into()))?;
            prepared.push(event);
        }
        let confirmations = self.0.accumulator.append_all(&prepared).await?;
        sends::note(&self.0.accumulator, confirmations.spans());
        Ok(confirmations)
    }

    /// Sends without lingering, and waits until every event queued so far is confirmed or has failed.
    pub async fn flush(&self) {
        self.0.accumulator.flush().await;
    }

    /// Flushes, and ends this producer and its clones. If any event that it ever queued has failed,
    /// this gives the first such error, so that confirmations may be dropped unread.
    pub async fn close(&self) -> Result<(), Error> {
        self.0.accumulator.close();
        self.0.accumulator.ended().await
    }

    fn prepare(&self, mut event: Event<T>) -> Result<Event, Error> {
        super::trace::inject(&mut event);
        for interceptor in self.0.interceptors.iter() {
            let verdict = interceptor.on_send(&mut event);
            verdict.map_err(|error| invalid("an interceptor refused the event", error))?;
        }
        let event = event
            .try_map(|payload| self.0.serializer.serialize(payload))
            .map_err(|error| invalid("cannot serialize the payload", error))?;
        event.check()?;
        Ok(event)
    }
}

fn invalid(what: impl std::fmt::Display, cause: BoxError) -> Error {
    Error::new(ErrorKind::Invalid, format!("{what}: {cause}"))
}

impl<T> Clone for Producer<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Drop for Front<T> {
    fn drop(&mut self) {
        self.accumulator.close();
    }
}
