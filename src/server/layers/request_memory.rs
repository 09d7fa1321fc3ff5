//! The memory that requests hold while they arrive, are decoded, and wait for their answers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use keylane_core::limits;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};

use crate::{
    proto::ErrorCode,
    server::{Config, slots::Activity},
    wire::{Error, Result},
};

/// A request this small is never refused for memory, so that an overloaded server can be inspected.
const SMALL_REQUEST: usize = 4 * limits::KIB;
/// The longest that a message keeps its memory for decoding. A stream whose replies are not read never asks for its
/// next message, and would otherwise keep it for ever.
const LONGEST_DECODING: Duration = Duration::from_secs(10);

/// The memory for requests, which all clients share.
pub struct RequestMemory {
    waiting: Semaphore,
    decoding: Arc<Semaphore>,
    conversions: Arc<Semaphore>,
    /// The bytes of messages that have partly arrived and that `waiting` does not count.
    arriving: AtomicUsize,
    /// How long a request may pause once it has begun.
    pub longest_pause: Duration,
}

impl RequestMemory {
    pub fn new(config: &Config) -> Self {
        Self {
            waiting: Semaphore::new(limits::WAITING_REQUEST_BYTES),
            decoding: Arc::new(Semaphore::new(limits::SHARED_DECODING_BYTES)),
            conversions: Arc::new(Semaphore::new(limits::JSON_CONVERSIONS)),
            arriving: AtomicUsize::new(0),
            longest_pause: 3 * config.keepalive,
        }
    }

    pub fn paused_too_long(&self) -> Error {
        let pause = self.longest_pause;
        let message = format!("the rest of the request did not come for {pause:?}: send it again");
        Error::new(ErrorCode::Unavailable, message, None)
    }

    /// Converts a message of up to `size` bytes to or from JSON, or decompresses it. Large messages take turns, on
    /// threads of their own.
    pub async fn convert<T: Send + 'static>(
        &self,
        size: usize,
        conversion: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if size <= limits::INLINE_JSON_BYTES {
            return conversion();
        }
        let turn = self.conversions.clone().acquire_owned().await;
        // The thread keeps the turn, because it goes on even if the caller hangs up.
        let convert = move || {
            let _turn = turn;
            conversion()
        };
        tokio::task::spawn_blocking(convert).await?
    }
}

/// One request's share of the memory for requests.
pub struct Reservation {
    pub memory: Arc<RequestMemory>,
    bytes: AtomicUsize,
    /// Dropping this gives back the memory for decoding.
    decoding: Mutex<Option<oneshot::Sender<()>>>,
}

impl Reservation {
    pub fn new(memory: Arc<RequestMemory>) -> Self {
        Self { memory, bytes: AtomicUsize::new(0), decoding: Mutex::new(None) }
    }

    /// Reserves memory for a chunk of a unary request, which brings the request to `received` bytes.
    pub fn grow(&self, chunk: usize, received: usize) -> Result<()> {
        if received <= SMALL_REQUEST {
            return Ok(());
        }
        let share = self.memory.waiting.try_acquire_many(chunk.try_into().unwrap_or(u32::MAX));
        share.map_err(|_| Error::overloaded("too many large requests are waiting"))?.forget();
        self.bytes.fetch_add(chunk, Relaxed);
        Ok(())
    }

    pub async fn wait_to_decode(self: Arc<Self>, bytes: usize) {
        let bytes = bytes.min(limits::SHARED_DECODING_BYTES) as u32;
        let permit = self.memory.decoding.clone().acquire_many_owned(bytes).await;
        let (held, released) = oneshot::channel();
        *self.decoding.lock() = Some(held);
        tokio::spawn(async move {
            _ = timeout(LONGEST_DECODING, released).await;
            drop(permit);
        });
    }

    pub fn end_decoding(&self) {
        self.decoding.lock().take();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.waiting.add_permits(*self.bytes.get_mut());
    }
}

/// The part of a message that has arrived, for a call whose whole messages are never refused for memory.
pub struct Arriving {
    memory: Arc<RequestMemory>,
    activity: Arc<Activity>,
    bytes: usize,
}

impl Arriving {
    pub fn new(memory: Arc<RequestMemory>, activity: Arc<Activity>) -> Self {
        Self { memory, activity, bytes: 0 }
    }

    /// When memory is short, this fails only on connections that hold much of it.
    pub fn set(&mut self, bytes: usize) -> Result<()> {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if change != 0 {
            self.memory.arriving.fetch_add(change, Relaxed);
            self.activity.arriving.fetch_add(change, Relaxed);
        }
        if bytes > 0
            && self.activity.arriving.load(Relaxed) > limits::ARRIVING_PER_CONNECTION
            && self.memory.arriving.load(Relaxed) > limits::ARRIVING_BYTES
        {
            return Err(Error::overloaded("too many large requests have only partly arrived"));
        }
        Ok(())
    }
}

impl Drop for Arriving {
    fn drop(&mut self) {
        _ = self.set(0);
    }
}
