//! A gRPC request's body, watched as it arrives: a message reaches its decoder only once it is known to be within
//! its limits, and there is memory for it.
//!
//! tonic answers an oversized message with `OUT_OF_RANGE` and no remedy. This sees the message's
//! length first, and ends the body with the protocol's own error.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http_body::{Body, Frame};
use keylane_core::ledger::Size;
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;

use super::{
    method::{Load, Method, Need},
    request_memory::{Arriving, Reservation},
};
use crate::{
    proto::ErrorCode,
    server::slots::Activity,
    wire::{
        Error, Result,
        meter::Meter,
        shape::{Input, PROTOCOL},
    },
};

/// Before each gRPC message: a flag, and its length in four bytes.
const PREFIX: usize = 5;

pub struct RequestBody {
    body: axum::body::Body,
    method: Method,
    input: Option<&'static Input>,
    reservation: Arc<Reservation>,
    received: usize,
    /// As much of the next message's prefix as has come.
    prefix: Vec<u8>,
    /// What is still to come of the present message.
    left: usize,
    /// The present message's size.
    size: usize,
    arriving: Arriving,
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
            arriving: Arriving::new(reservation.memory.clone(), activity),
            method: Method::at(path),
            input: PROTOCOL.input(path),
            reservation,
            received: 0,
            prefix: Vec::new(),
            left: 0,
            size: 0,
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
        let limit = self.method.request_limit();
        if bytes <= limit {
            return Ok(());
        }
        let message = format!(
            "the request is {bytes} bytes, and the limit is {}: send it in smaller batches",
            Size(limit as u64)
        );
        Err(Error::new(ErrorCode::Invalid, message, None))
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
        Poll::Ready(self.reservation.memory.paused_too_long())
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
            self.reservation.end_decoding();
        }
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            return self.poll_overdue(cx).map(|error| Some(Err(error.into())));
        };
        self.paused = false;
        let Some(frame) = frame else { return Poll::Ready(None) };
        let mut frame = frame.map_err(|error| Status::from_error(error.into_inner()))?;
        if let Some(chunk) = frame.data_mut() {
            self.received = self.received.saturating_add(chunk.len());
            if self.method.load == Load::Unary {
                self.reservation.grow(chunk.len(), self.received)?;
            }
            self.error = self.scan(chunk).err();
            let exempt = self.method.load == Load::Unary || self.method.need == Need::Node;
            if self.error.is_none() && !exempt {
                let arrived = if self.left > 0 { self.size - self.left } else { 0 };
                self.error = self.arriving.set(arrived).err();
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
