//! The channel from the shard to a worker's stream. Messages are gathered during a step and sent at its end. The
//! channel counts unread bytes, so that the shard can disconnect a worker that does not read.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::mpsc;
use futures_core::Stream;

use crate::balancer::{CreditRequest, Run, Token};
use crate::ledger::Refusal;
use crate::limits::{OUTBOX_BYTES, SENT_EVENT_OVERHEAD};

/// A message is filled to this size, so that it stays in the CPU cache while it is encoded and decoded.
const MESSAGE_BYTES: usize = 256 << 10;
/// What a token adds to a message, at most.
const TOKEN_BYTES: usize = 10;

/// A run, with a body for each of its events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub run: Run,
    pub bodies: smallvec::SmallVec<[Bytes; 1]>,
}

/// `WorkResponse` in `worker.proto`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outgoing {
    pub deliveries: Vec<Delivery>,
    pub lost: Vec<Token>,
    pub recalled: Vec<Token>,
    pub confirmed: u64,
    pub drain: bool,
    /// If it has changed.
    pub credit_request: Option<CreditRequest>,
    /// If it has changed.
    pub grace: Option<Duration>,
}

/// A message, and the bytes that it counts as while it is unread.
type Envelope = (Result<Outgoing, Refusal>, usize);

/// The sending half. Dropping it ends the stream without an error.
pub struct Outbox {
    sender: mpsc::UnboundedSender<Envelope>,
    /// The bytes that have been sent and not read. The channel is bounded by this, and not by a number of messages.
    unread: Arc<AtomicUsize>,
    next: Outgoing,
    next_bytes: usize,
}

/// The receiving half.
pub struct OutboxReceiver {
    receiver: mpsc::UnboundedReceiver<Envelope>,
    unread: Arc<AtomicUsize>,
}

impl Outbox {
    pub fn new() -> (Self, OutboxReceiver) {
        let ((sender, receiver), unread) = (mpsc::unbounded(), Arc::<AtomicUsize>::default());
        (
            Self { sender, unread: unread.clone(), next: Outgoing::default(), next_bytes: 0 },
            OutboxReceiver { receiver, unread },
        )
    }

    pub(super) fn deliver(&mut self, delivery: Delivery) {
        // A worker processes a message's leases before its losses. It must learn that a lease is lost before it
        // gets the key's next one.
        if !self.next.lost.is_empty() {
            self.send_message();
        }
        let Delivery { run, bodies } = &delivery;
        let bodies = bodies.iter().map(|body| body.len() + SENT_EVENT_OVERHEAD).sum::<usize>();
        self.with_room(bodies + run.key.len() + run.state.len() + SENT_EVENT_OVERHEAD)
            .deliveries
            .push(delivery);
    }

    /// The message to which one token or other small field is about to be added.
    pub(super) fn next_message(&mut self) -> &mut Outgoing {
        self.with_room(TOKEN_BYTES)
    }

    /// Sends what has been gathered, if anything has.
    pub(super) fn flush(&mut self) {
        if self.next_bytes > 0 {
            self.send_message();
        }
    }

    pub(super) fn send_message(&mut self) {
        let bytes = std::mem::take(&mut self.next_bytes) + size_of::<Envelope>();
        self.unread.fetch_add(bytes, Ordering::Relaxed);
        _ = self.sender.unbounded_send((Ok(std::mem::take(&mut self.next)), bytes));
    }

    pub(super) fn is_overflowing(&self) -> bool {
        self.unread.load(Ordering::Relaxed) > OUTBOX_BYTES
    }

    /// Ends the stream with an error.
    pub(super) fn close(mut self, refusal: Refusal) {
        self.flush();
        _ = self.sender.unbounded_send((Err(refusal), 0));
    }

    fn with_room(&mut self, bytes: usize) -> &mut Outgoing {
        if self.next_bytes + bytes > MESSAGE_BYTES {
            self.flush();
        }
        self.next_bytes += bytes;
        &mut self.next
    }
}

impl OutboxReceiver {
    /// Returns `None` when the stream has ended.
    pub fn poll_next(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Outgoing, Refusal>>> {
        Pin::new(&mut self.receiver)
            .poll_next(context)
            .map(|envelope| envelope.map(|envelope| self.open(envelope)))
    }

    fn open(&self, (message, bytes): Envelope) -> Result<Outgoing, Refusal> {
        self.unread.fetch_sub(bytes, Ordering::Relaxed);
        message
    }
}
