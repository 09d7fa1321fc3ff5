//! Sending events: [`Producer`] and its options.
//!
//! `send` encodes an event into a batch in the `accumulator`. The `sender` has a task for each shard,
//! which moves its batches to a `send_queue`, which numbers them, and from there to a `push_stream`.
//! When the server answers, the `completer` sets the results that `confirmation`s wait for. Events
//! that the server refuses wait in a `retry_queue`.
//!
//! Locks, wake-ups and timers are per batch. Only refused events are handled one by one.

mod accumulator;
mod batch;
mod batch_buffer;
mod builder;
mod completer;
mod confirmation;
mod handler_sends;
mod interceptor;
mod options;
mod push_stream;
mod retry_queue;
mod send_queue;
mod sender;
mod serializer;

use std::sync::Arc;

use bytes::Bytes;

pub(super) use self::handler_sends::HandlerSends;
use self::{accumulator::Accumulator, confirmation::BatchResults};
pub use self::{
    builder::ProducerBuilder,
    confirmation::{Confirmation, Confirmations, Receipt},
    interceptor::Interceptor,
    options::Acks,
    serializer::{Json, Protobuf, Raw, Serializer, Text},
};
use super::{Admin, BoxError, Error, ErrorKind, Event};

/// Sends events to one queue in batches. Each event is stored once, in the order of its key.
///
/// Created by [`Client::producer`](crate::Client::producer). Clones share one buffer and the same
/// connections. After the last clone is dropped, queued events are still sent for as long as the
/// runtime lives. Call [`close`](Self::close) to wait for them.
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
pub struct Producer<T = Bytes>(Arc<ProducerInner<T>>);

/// Shared by the clones but not by the background task, so that dropping it closes the producer.
struct ProducerInner<T> {
    interceptors: Arc<Vec<Box<dyn Interceptor<T>>>>,
    serializer: Box<dyn Serializer<T>>,
    accumulator: Arc<Accumulator>,
    /// Cancels timers.
    admin: Admin,
}

impl<T: 'static> Producer<T> {
    /// Queues an event, and returns a future of its result. Waits while the buffer is full.
    ///
    /// If this call fails, or is dropped before it returns, the event was not queued.
    ///
    /// A worker's handler may drop the confirmation, because the handler's ack waits for the event.
    pub async fn send(&self, event: Event<T>) -> Result<Confirmation, Error> {
        let event = self.prepare(event)?;
        let mut confirmation = None;
        let on_placed = |batch: &Arc<BatchResults>, position| {
            confirmation = Some(Confirmation::new(batch.clone(), position));
        };
        self.0.accumulator.append(std::slice::from_ref(&event), on_placed).await?;
        let confirmation = confirmation.expect("the event has been placed");
        handler_sends::record(&self.0.accumulator, [confirmation.range()]);
        Ok(confirmation)
    }

    /// Queues all of these events, or none if one is invalid. The server stores or refuses each
    /// event separately.
    pub async fn send_batch(
        &self,
        events: impl IntoIterator<Item = Event<T>>,
    ) -> Result<Confirmations, Error> {
        let events = events.into_iter();
        let mut prepared = Vec::with_capacity(events.size_hint().0);
        for event in events {
            let with_index =
                |error| invalid(format!("event {} of the batch", prepared.len()), error);
            let event = self.prepare(event).map_err(|error| with_index(error.into()))?;
            prepared.push(event);
        }
        let mut confirmations = Confirmations::default();
        self.0.accumulator.append(&prepared, |batch, at| confirmations.push(batch, at)).await?;
        handler_sends::record(&self.0.accumulator, confirmations.ranges());
        Ok(confirmations)
    }

    /// Sends without lingering, and waits until every event queued so far is confirmed or has failed.
    pub async fn flush(&self) {
        self.0.accumulator.flush().await;
    }

    /// Cancels a key's named [`Timer`](crate::Timer). If this returns true, the timer's event is never
    /// delivered. False means that the key has no such timer, or that a worker has been sent its event.
    ///
    /// It [flushes](Self::flush) first, so that it finds a timer that this producer has just queued.
    /// The errors of those events still go to their confirmations and to [`close`](Self::close).
    ///
    /// The request is sent only once. If it gets no response, the error's
    /// [`fate_unknown`](Error::fate_unknown) is true, and a repeat may find nothing to cancel.
    ///
    /// ```no_run
    /// # async fn example(producer: keylane::Producer) -> Result<(), keylane::Error> {
    /// if !producer.cancel_timer("order-1", "remind").await? {
    ///     println!("no reminder was waiting");
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn cancel_timer(&self, key: &str, name: &str) -> Result<bool, Error> {
        self.flush().await;
        self.0.admin.cancel_timer(&self.0.accumulator.options.queue, key, name).await
    }

    /// Flushes, and closes this producer and its clones. Returns the first error of any event that
    /// the producer has queued, so a program that calls this need not await each confirmation.
    pub async fn close(&self) -> Result<(), Error> {
        self.0.accumulator.close();
        self.0.accumulator.finished().await
    }

    fn prepare(&self, mut event: Event<T>) -> Result<Event, Error> {
        super::trace::inject(&mut event);
        for interceptor in self.0.interceptors.iter() {
            let result = interceptor.on_send(&mut event);
            result.map_err(|error| invalid("an interceptor refused the event", error))?;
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

impl<T> Drop for ProducerInner<T> {
    fn drop(&mut self) {
        self.accumulator.close();
    }
}
