//! Handling events: [`Worker`] and its `run` methods.
//!
//! A `session` keeps a stream to the server open, and puts the leases that arrive in the `inbox`.
//! Handlers, which are the tasks of a `pool` or `threads`, take events from the inbox and put their
//! outcomes back. The session then reports those outcomes to the server.

mod cancellations;
mod delivery;
mod emits;
mod failure;
mod inbox;
mod interrupt;
mod lease;
mod pending_acks;
mod pool;
mod request;
mod response;
mod session;
mod shared;
mod stop;
mod threads;

use std::sync::Arc;

use keylane_core::limits::{DEFAULT_INBOX_EVENTS, INBOX_EVENTS};
use tracing::Instrument;

use self::inbox::BatchSize;
pub use self::{delivery::Delivery, failure::Failure, stop::Stop, threads::Listener};
use super::{Client, Error, ErrorKind, trace};
use crate::proto as pb;

/// Handles a queue's events: those of one key in order, and different keys concurrently.
///
/// The worker renews leases, acks in batches, reconnects indefinitely, and waits for a queue that
/// does not exist yet. Handlers keep running through a short outage, and are cancelled before another
/// worker can get their keys: see [`Delivery::lost`]. An ack waits until the events that its handler
/// sent are stored.
///
/// Delivery is at least once. The `run` methods return `Ok` after a [`Stop`] or an operator's drain.
/// They return an error if the server refuses the worker permanently, or if its last acks could not
/// be confirmed.
///
/// ```no_run
/// # async fn example(client: keylane::Client) -> Result<(), Box<dyn std::error::Error>> {
/// use keylane::{Delivery, Stop};
///
/// let worker = client.worker("orders").concurrency(64).stop_with(Stop::on_signals()?);
/// worker
///     .run(|event: Delivery| async move {
///         let order: serde_json::Value = event.json()?; // An error is a nack.
///         println!("{}: {order}", event.key());
///         Ok(())
///     })
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    client: Client,
    queue: String,
    name: String,
    concurrency: Option<usize>,
    max_inbox: Option<usize>,
    min_priority: u8,
    stop: Stop,
    on_confirm: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

impl Client {
    /// A worker for this queue. To serve several queues, run a worker for each.
    pub fn worker(&self, queue: impl Into<String>) -> Worker {
        Worker {
            client: self.clone(),
            queue: queue.into(),
            name: String::new(),
            concurrency: None,
            max_inbox: None,
            min_priority: 0,
            stop: Stop::new(),
            on_confirm: None,
        }
    }
}

impl Worker {
    /// The name that operators see. By default the server generates one.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How many calls of the handler may run at once: 16 by default, or 1 with `run_batches`.
    pub fn concurrency(self, calls: usize) -> Self {
        Self { concurrency: Some(calls), ..self }
    }

    /// The most events to hold, whether started or not. The default is 20,000, or two batches for
    /// each concurrent call if that is more. Within this limit, the server sends about 100 ms of work.
    pub fn max_inbox(self, events: usize) -> Self {
        Self { max_inbox: Some(events), ..self }
    }

    /// Takes only keys that have an event of at least this priority.
    pub fn min_priority(self, priority: u8) -> Self {
        Self { min_priority: priority, ..self }
    }

    /// Stops when told to by `stop`, which any number of workers may share.
    pub fn stop_with(self, stop: Stop) -> Self {
        Self { stop, ..self }
    }

    /// Calls `hook` with the number of events whose acks have just become durable. An ack under a
    /// lost lease is never counted, even if it was stored. The hook must not block.
    pub fn on_confirm(self, hook: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { on_confirm: Some(Arc::new(hook)), ..self }
    }

    /// Calls `handler` for each event. `Ok` acks it; an error or a panic nacks it.
    pub async fn run<H, F>(self, handler: H) -> Result<(), Error>
    where
        H: Fn(Delivery) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let calls = self.concurrency.unwrap_or(16);
        let call = move |events: &mut Vec<Delivery>| {
            let event = events.pop().expect("a call has an event");
            let span = trace::span(&event);
            span.in_scope(|| handler(event)).instrument(span)
        };
        pool::run(self, calls, BatchSize::SINGLE, call).await
    }

    /// Calls `handler` with up to `max_events` consecutive events of one key. The result has the
    /// same meaning as in [`run_batches`](Self::run_batches).
    pub async fn run_per_key<H, F>(self, max_events: usize, handler: H) -> Result<(), Error>
    where
        H: Fn(Vec<Delivery>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let calls = self.concurrency.unwrap_or(16);
        let call = move |events: &mut _| handler(take_batch(events));
        pool::run(self, calls, BatchSize { events: max_events, keys: 1 }, call).await
    }

    /// Calls `handler` with up to `max_events` events of any keys. Each key's events are adjacent and
    /// in order. The worker takes the events that have arrived, and does not wait for a batch to fill.
    ///
    /// `Ok` acks all events except those marked with [`Delivery::fail`]. An error acks none, and
    /// fails the first event of each key. Failed events are retried in smaller and smaller batches,
    /// and only an event that fails alone can run out of attempts.
    pub async fn run_batches<H, F>(self, max_events: usize, handler: H) -> Result<(), Error>
    where
        H: Fn(Vec<Delivery>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let calls = self.concurrency.unwrap_or(1);
        let call = move |events: &mut _| handler(take_batch(events));
        pool::run(self, calls, BatchSize { events: max_events, keys: max_events }, call).await
    }

    /// Runs handlers on `threads` threads, for code that blocks or keeps caches. Each thread creates
    /// its listener by calling `make` with its index, and has its own connection and its own keys.
    pub async fn run_threads<L: Listener>(
        self,
        threads: usize,
        make: impl Fn(usize) -> L + Send + Sync + 'static,
    ) -> Result<(), Error> {
        threads::run(self, threads, make).await
    }

    fn hello(&self, calls: usize, size: BatchSize) -> Result<pb::Hello, Error> {
        let calls = check_range("concurrency", calls, INBOX_EVENTS as usize)?;
        let events = check_range("batch size", size.events, INBOX_EVENTS as usize)?;
        // The server's `concurrency` counts keys, because it measures the pace for each running key.
        let at_once = calls.saturating_mul(size.keys as u32).min(INBOX_EVENTS);
        let max_inbox = match self.max_inbox {
            Some(events) => check_range("max_inbox", events, INBOX_EVENTS as usize)?,
            None => calls.saturating_mul(2 * events).clamp(DEFAULT_INBOX_EVENTS, INBOX_EVENTS),
        };
        Ok(pb::Hello {
            queue: self.queue.clone(),
            worker: self.name.clone(),
            concurrency: at_once.min(max_inbox),
            max_inbox,
            min_priority: self.min_priority.into(),
            resume: None,
            batch: (events > 1).then_some(pb::BatchSize { events, keys: size.keys as u32 }),
        })
    }
}

/// Takes the events of a call, and leaves room for as many in the next.
fn take_batch(events: &mut Vec<Delivery>) -> Vec<Delivery> {
    std::mem::replace(events, Vec::with_capacity(events.len()))
}

fn check_range(what: &str, value: usize, limit: usize) -> Result<u32, Error> {
    if (1..=limit).contains(&value) {
        return Ok(value as u32);
    }
    let message = format!("a worker's {what} must be from 1 to {limit}, not {value}");
    Err(Error::new(ErrorKind::Config, message))
}
