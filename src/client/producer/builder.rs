//! [`ProducerBuilder`], which sets a producer's options and starts it.

use std::{sync::Arc, time::Duration};

use keylane_core::limits::{BATCH_EVENTS, LONGEST_DURATION, REQUEST_BYTES};

use super::{
    Interceptor, Producer, ProducerInner, Raw, Serializer,
    accumulator::Accumulator,
    interceptor::Observer,
    options::{Acks, Options},
    sender::Sender,
};
use crate::Client;

/// Options for a [`Producer`]. A value beyond its limit is clamped to the limit.
#[must_use]
pub struct ProducerBuilder<T = bytes::Bytes> {
    client: Client,
    options: Options,
    interceptors: Vec<Box<dyn Interceptor<T>>>,
    serializer: Box<dyn Serializer<T>>,
}

impl Client {
    /// A producer of bytes for this queue. The first event creates the queue, if the server allows.
    pub fn producer(&self, queue: impl Into<String>) -> ProducerBuilder {
        self.producer_with(queue, Raw)
    }

    /// A producer of any payload type that `serializer` accepts, such as [`Json`](crate::Json).
    pub fn producer_with<T>(
        &self,
        queue: impl Into<String>,
        serializer: impl Serializer<T>,
    ) -> ProducerBuilder<T> {
        let options = Options::new(queue.into());
        let serializer = Box::new(serializer);
        ProducerBuilder { client: self.clone(), options, interceptors: Vec::new(), serializer }
    }
}

impl<T: 'static> ProducerBuilder<T> {
    /// How durable an event must be before it is confirmed. [`Acks::Quorum`] by default.
    pub fn acks(mut self, acks: Acks) -> Self {
        self.options.acks = acks;
        self
    }

    /// How long a batch that is not full waits for more events. The default is 0. Under load,
    /// batches fill anyway while earlier ones are in flight.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.options.linger = linger.min(LONGEST_DURATION);
        self
    }

    /// The most events in a batch. The default is 2,000, and the limit is 100,000.
    pub fn batch_events(mut self, events: usize) -> Self {
        self.options.batch_events = events.clamp(1, BATCH_EVENTS);
        self
    }

    /// The size at which a batch is full. The default is 1 MiB, and the limit is 8 MiB.
    pub fn batch_bytes(mut self, bytes: usize) -> Self {
        self.options.batch_bytes = bytes.clamp(1, REQUEST_BYTES / 2);
        self
    }

    /// The size of unconfirmed events at which `send` waits. The default is 32 MiB. Half of it is
    /// reserved for keys that the server refuses, so that they do not block other keys.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.options.buffer_bytes = bytes.max(2);
        self
    }

    /// How long after `send` an unconfirmed event fails. The default is two minutes, and
    /// `Duration::MAX` means never. If the stream broke before an event was answered, the event is
    /// resent for at most 50 minutes, because the server would soon not recognize it as a repeat.
    pub fn delivery_timeout(mut self, timeout: Duration) -> Self {
        self.options.delivery_timeout = timeout.min(LONGEST_DURATION);
        self
    }

    /// Whether to retry when a queue or key is full, or a key is banned temporarily. The default is
    /// true. If false, such events fail at once. The producer retries through outages either way.
    pub fn retry_refused(mut self, retry: bool) -> Self {
        self.options.retry_refused = retry;
        self
    }

    /// Whether the first failed event closes the producer. Batches in flight still get their results,
    /// and all other events fail with [`ErrorKind::Closed`](crate::ErrorKind::Closed). On a queue
    /// with several shards, the other shards still send what was queued before the failed event.
    pub fn stop_on_failure(mut self, stop: bool) -> Self {
        self.options.stop_on_failure = stop;
        self
    }

    /// Adds an interceptor.
    pub fn interceptor(mut self, interceptor: impl Interceptor<T>) -> Self {
        self.interceptors.push(Box::new(interceptor));
        self
    }

    /// Starts the producer. It connects when there is something to send.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn build(mut self) -> Producer<T> {
        self.interceptors.iter_mut().for_each(|each| each.configure(&self.options.queue));
        let interceptors = Arc::new(self.interceptors);
        let observer =
            (!interceptors.is_empty()).then(|| interceptors.clone() as Arc<dyn Observer>);
        let accumulator = Arc::new(Accumulator::new(self.options, observer));
        let admin = self.client.admin();
        tokio::spawn(Sender::new(accumulator.clone()).run(self.client));
        Producer(Arc::new(ProducerInner {
            interceptors,
            serializer: self.serializer,
            accumulator,
            admin,
        }))
    }
}
