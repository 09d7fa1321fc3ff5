//! A request's body, watched as it arrives.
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
};

use bytes::Bytes;
use http_body::{Body, Frame};
use tokio::sync::Semaphore;
use tonic::Status;

use super::{admission::overloaded, grpc};
use crate::{limits, proto::ErrorCode};

/// Before each gRPC message: a flag, and its length in four bytes.
const PREFIX: usize = 5;
/// A request this small is never refused for memory, so that an overloaded server can be inspected.
const SMALL: usize = 4 * limits::KIB;

/// One request's share of the memory for waiting requests.
pub(super) struct Reservation {
    pool: Arc<Semaphore>,
    bytes: AtomicUsize,
}

impl Reservation {
    pub fn new(pool: Arc<Semaphore>) -> Self {
        Self { pool, bytes: AtomicUsize::new(0) }
    }

    fn grow(&self, bytes: usize) -> Result<(), Status> {
        let share = self.pool.try_acquire_many(bytes.try_into().unwrap_or(u32::MAX));
        share.map_err(|_| overloaded("too many large requests are waiting"))?.forget();
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.add_permits(*self.bytes.get_mut());
    }
}

pub(super) struct Upload {
    body: axum::body::Body,
    reservation: Option<Arc<Reservation>>,
    received: usize,
    /// As much of the next message's prefix as has come.
    prefix: Vec<u8>,
    /// What is still to come of the present message.
    left: usize,
    /// Held back for one poll, behind the good messages that came in the same chunk.
    fault: Option<Status>,
}

impl Upload {
    pub fn new(body: axum::body::Body, reservation: Option<Arc<Reservation>>) -> Self {
        Self { body, reservation, received: 0, prefix: Vec::new(), left: 0, fault: None }
    }

    /// Follows the messages through `chunk`, and cuts it short before one that is too long.
    fn scan(&mut self, chunk: &mut Bytes) -> Result<(), Status> {
        let mut at = 0;
        while at < chunk.len() {
            if self.left > 0 {
                let skipped = self.left.min(chunk.len() - at);
                (at, self.left) = (at + skipped, self.left - skipped);
                continue;
            }
            self.prefix.push(chunk[at]);
            at += 1;
            if let [_, a, b, c, d] = self.prefix[..] {
                self.prefix.clear();
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                if self.left > limits::REQUEST_BYTES {
                    chunk.truncate(at.saturating_sub(PREFIX));
                    return Err(too_large(self.left));
                }
            }
        }
        Ok(())
    }
}

fn too_large(bytes: usize) -> Status {
    let message = format!(
        "the request is {bytes} bytes, and the limit is {} MiB: send it in smaller batches",
        limits::REQUEST_BYTES / limits::MIB
    );
    grpc::status(ErrorCode::Invalid, message, None)
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(fault) = &self.fault {
            return Poll::Ready(Some(Err(fault.clone())));
        }
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)) else {
            return Poll::Ready(None);
        };
        let mut frame = frame.map_err(|error| Status::from_error(error.into_inner()))?;
        if let Some(chunk) = frame.data_mut() {
            self.received = self.received.saturating_add(chunk.len());
            if let Some(reservation) = self.reservation.as_ref().filter(|_| self.received > SMALL) {
                reservation.grow(chunk.len())?;
            }
            self.fault = self.scan(chunk).err();
        }
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.fault.is_none() && self.body.is_end_stream()
    }
}
