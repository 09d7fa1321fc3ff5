//! A request's body, watched as it arrives: a message reaches its decoder only once it is known to be within
//! its limits, and there is memory for it.
//!
//! tonic answers an oversized message with `OUT_OF_RANGE` and no remedy. This sees the message's
//! length first, and ends the body with the protocol's own error.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http_body::{Body, Frame};
use keylane_core::limits;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, Sleep, sleep, timeout},
};
use tonic::Status;

use super::method::{Load, Method, Need};
use crate::{
    proto::ErrorCode,
    server::{Config, slots::Activity},
    wire::{
        Error, Result,
        meter::Meter,
        shape::{Input, PROTOCOL},
    },
};

/// Before each gRPC message: a flag, and its length in four bytes.
const PREFIX: usize = 5;
/// A request this small is never refused for memory, so that an overloaded server can be inspected.
const SMALL_REQUEST: usize = 4 * limits::KIB;
/// The longest that a message keeps its memory for decoding. A stream whose replies are not read never asks for its
/// next message, and would otherwise keep it for ever.
const LONGEST_DECODING: Duration = Duration::from_secs(10);

/// The memory for requests, which all clients share.
pub struct RequestMemory {
    waiting: Semaphore,
    decoding: Arc<Semaphore>,
    /// The bytes of messages that have partly arrived and that `waiting` does not count.
    arriving: AtomicUsize,
    /// How long a request may pause once it has begun.
    longest_pause: Duration,
}

impl RequestMemory {
    pub fn new(config: &Config) -> Self {
        Self {
            waiting: Semaphore::new(limits::WAITING_REQUEST_BYTES),
            decoding: Arc::new(Semaphore::new(limits::SHARED_DECODING_BYTES)),
            arriving: AtomicUsize::new(0),
            longest_pause: 3 * config.keepalive,
        }
    }
}

/// One request's share of the memory for requests.
pub struct Reservation {
    memory: Arc<RequestMemory>,
    bytes: AtomicUsize,
    /// Dropping this gives back the memory for decoding.
    decoding: Mutex<Option<oneshot::Sender<()>>>,
}

impl Reservation {
    pub fn new(memory: Arc<RequestMemory>) -> Self {
        Self { memory, bytes: AtomicUsize::new(0), decoding: Mutex::new(None) }
    }

    fn grow(&self, bytes: usize) -> Result<()> {
        let share = self.memory.waiting.try_acquire_many(bytes.try_into().unwrap_or(u32::MAX));
        share.map_err(|_| Error::overloaded("too many large requests are waiting"))?.forget();
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    async fn wait_to_decode(self: Arc<Self>, bytes: usize) {
        let bytes = bytes.min(limits::SHARED_DECODING_BYTES) as u32;
        let permit = self.memory.decoding.clone().acquire_many_owned(bytes).await;
        let (held, released) = oneshot::channel();
        *self.decoding.lock() = Some(held);
        tokio::spawn(async move {
            _ = timeout(LONGEST_DECODING, released).await;
            drop(permit);
        });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.waiting.add_permits(*self.bytes.get_mut());
    }
}

pub struct RequestBody {
    body: axum::body::Body,
    activity: Arc<Activity>,
    method: Method,
    input: Option<&'static Input>,
    reservation: Arc<Reservation>,
    received: usize,
    /// As much of the next message's prefix as has come.
    prefix: Vec<u8>,
    /// What is still to come of the present message.
    left: usize,
    /// The present message's size, and how much of it is counted as arriving.
    size: usize,
    arriving: usize,
    meter: Option<Meter>,
    /// The extra memory that is needed to decode the messages that ended in the last chunk.
    excess: usize,
    /// Yields that chunk once the memory is available.
    withheld: Option<BoxFuture<'static, Frame<Bytes>>>,
    /// Runs while `paused`.
    deadline: Option<Pin<Box<Sleep>>>,
    paused: bool,
    /// An error to return on the next poll, after the valid messages that came in the same chunk.
    error: Option<Error>,
}

impl RequestBody {
    pub fn new(
        body: axum::body::Body,
        path: &str,
        activity: Arc<Activity>,
        reservation: Arc<Reservation>,
    ) -> Self {
        Self {
            body,
            activity,
            method: Method::at(path),
            input: PROTOCOL.input(path),
            reservation,
            received: 0,
            prefix: Vec::new(),
            left: 0,
            size: 0,
            arriving: 0,
            meter: None,
            excess: 0,
            withheld: None,
            deadline: None,
            paused: false,
            error: None,
        }
    }

    fn is_stream(&self) -> bool {
        self.input.is_none_or(|input| input.streaming)
    }

    /// Follows the messages through `chunk`, and cuts it short before one that is refused.
    fn scan(&mut self, chunk: &mut Bytes) -> Result<()> {
        let (mut at, mut whole) = (0, 0);
        while at < chunk.len() {
            match self.advance(&chunk[at..]) {
                Ok(taken) => at += taken,
                Err(status) => {
                    chunk.truncate(whole);
                    return Err(status);
                }
            }
            if self.left == 0 && self.prefix.is_empty() {
                self.excess += self.meter.take().map_or(0, |meter| meter.excess());
                whole = at;
            }
        }
        Ok(())
    }

    /// Takes some of `bytes`, but none beyond the end of a message, and says how many.
    fn advance(&mut self, bytes: &[u8]) -> Result<usize> {
        if self.left > 0 {
            let taken = self.left.min(bytes.len());
            self.left -= taken;
            self.meter.as_mut().map_or(Ok(()), |meter| meter.read(&bytes[..taken]))?;
            return Ok(taken);
        }
        let taken = bytes.len().min(PREFIX - self.prefix.len());
        self.prefix.extend(&bytes[..taken]);
        if let [compressed, a, b, c, d] = self.prefix[..] {
            self.prefix.clear();
            self.left = u32::from_be_bytes([a, b, c, d]) as usize;
            self.size = self.left;
            self.check_size(self.size)?;
            // tonic refuses a compressed one.
            let input = self.input.filter(|_| compressed == 0);
            self.meter = input.map(|input| Meter::new(&input.shape, self.left));
        }
        Ok(taken)
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let (limit, unit, name) = match self.method {
            Method { need: Need::Node, .. } => (limits::REPLICATION_BYTES, limits::MIB, "MiB"),
            Method { load: Load::Exempt, .. } => {
                (limits::CONTROL_REQUEST_BYTES, limits::KIB, "KiB")
            }
            _ => (limits::REQUEST_BYTES, limits::MIB, "MiB"),
        };
        if bytes <= limit {
            return Ok(());
        }
        let message = format!(
            "the request is {bytes} bytes, and the limit is {} {name}: send it in smaller batches",
            limit / unit
        );
        Err(Error::new(ErrorCode::Invalid, message, None))
    }

    fn set_arriving(&mut self, bytes: usize) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.arriving, bytes));
        if change != 0 {
            self.reservation.memory.arriving.fetch_add(change, Ordering::Relaxed);
            self.activity.arriving.fetch_add(change, Ordering::Relaxed);
        }
    }

    /// Counts the part of a message that has arrived. When memory is short, only connections that hold much of it are
    /// refused.
    fn count_arriving(&mut self) -> Result<()> {
        self.set_arriving(if self.left > 0 { self.size - self.left } else { 0 });
        if self.arriving > 0
            && self.activity.arriving.load(Ordering::Relaxed) > limits::ARRIVING_PER_CONNECTION
            && self.reservation.memory.arriving.load(Ordering::Relaxed) > limits::ARRIVING_BYTES
        {
            return Err(Error::overloaded("too many large requests have only partly arrived"));
        }
        Ok(())
    }

    /// Ready once a partly sent request has paused for too long. It would otherwise hold its memory for ever.
    fn poll_overdue(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        if self.is_stream() && self.left == 0 {
            return Poll::Pending;
        }
        let pause = self.reservation.memory.longest_pause;
        let deadline = self.deadline.get_or_insert_with(|| Box::pin(sleep(pause)));
        if !std::mem::replace(&mut self.paused, true) {
            deadline.as_mut().reset(Instant::now() + pause);
        }
        ready!(deadline.as_mut().poll(cx));
        let message = format!("the rest of the request did not come for {pause:?}: send it again");
        Poll::Ready(Error::new(ErrorCode::Unavailable, message, None))
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        self.set_arriving(0);
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(withheld) = &mut self.withheld {
            let frame = ready!(withheld.poll_unpin(cx));
            self.withheld = None;
            return Poll::Ready(Some(Ok(frame)));
        }
        if let Some(error) = &self.error {
            return Poll::Ready(Some(Err(error.clone().into())));
        }
        if self.is_stream() {
            // The reader is asking for more, so it has decoded the earlier messages.
            self.reservation.decoding.lock().take();
        }
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            return self.poll_overdue(cx).map(|error| Some(Err(error.into())));
        };
        self.paused = false;
        let Some(frame) = frame else { return Poll::Ready(None) };
        let mut frame = frame.map_err(|error| Status::from_error(error.into_inner()))?;
        if let Some(chunk) = frame.data_mut() {
            self.received = self.received.saturating_add(chunk.len());
            if self.method.load == Load::Unary && self.received > SMALL_REQUEST {
                self.reservation.grow(chunk.len())?;
            }
            self.error = self.scan(chunk).err();
            let exempt = self.method.load == Load::Unary || self.method.need == Need::Node;
            if self.error.is_none() && !exempt {
                self.error = self.count_arriving().err();
            }
        }
        if self.excess == 0 {
            return Poll::Ready(Some(Ok(frame)));
        }
        let memory = self.reservation.clone().wait_to_decode(std::mem::take(&mut self.excess));
        self.withheld = Some(memory.map(|()| frame).boxed());
        self.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.error.is_none() && self.withheld.is_none() && self.body.is_end_stream()
    }
}
