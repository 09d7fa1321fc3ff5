//! The channel from the shard to a worker's stream. Messages are gathered during a step and sent at its end. The
//! channel counts unread bytes, so that the shard can disconnect a worker that does not read.

use std::pin::Pin;

use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::mpsc;
use futures_core::Stream;

use crate::balancer::{CreditRequest, Run, Token};
use crate::ledger::Refusal;
use crate::limits::{MAILBOX_BYTES, SENT_EVENT_OVERHEAD};
use crate::reply_budget::{Charge, Unread};

/// A message is filled to this size, counting the most that each event can add. A larger one would not stay in the
/// CPU cache while it is encoded and decoded. Smaller ones slow down Python workers, which pay much for each message.
const MESSAGE_BYTES: usize = 512 << 10;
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

/// A message, and the charge that counts it as unread until the receiver takes it.
type Envelope = (Result<Outgoing, Refusal>, Charge);

/// The sending half. Dropping it ends the stream without an error.
pub struct Mailbox {
    sender: mpsc::UnboundedSender<Envelope>,
    /// The bytes that have been sent and not read. The channel is bounded by this, and not by a number of messages.
    unread: Unread,
    next: Outgoing,
    next_bytes: usize,
}

/// The receiving half.
pub struct MailboxReceiver(mpsc::UnboundedReceiver<Envelope>);

impl Mailbox {
    pub fn new() -> (Self, MailboxReceiver) {
        let (sender, receiver) = mpsc::unbounded();
        let mailbox =
            Self { sender, unread: Unread::default(), next: Outgoing::default(), next_bytes: 0 };
        (mailbox, MailboxReceiver(receiver))
    }

    pub(super) fn deliver(&mut self, deliveries: Vec<Delivery>) {
        // A worker processes a message's leases before its losses. It must learn that a lease is lost before it
        // gets the key's next one.
        if !self.next.lost.is_empty() && !deliveries.is_empty() {
            self.send_message();
        }
        for (left, delivery) in (1..=deliveries.len()).rev().zip(deliveries) {
            let Delivery { run, bodies } = &delivery;
            let bodies = bodies.iter().map(|body| body.len() + SENT_EVENT_OVERHEAD).sum::<usize>();
            let bytes = bodies + run.key.len() + run.state.len() + SENT_EVENT_OVERHEAD;
            let gathered = &mut self.with_room(bytes).deliveries;
            if gathered.is_empty() {
                gathered.reserve(left.min(MESSAGE_BYTES / bytes));
            }
            gathered.push(delivery);
        }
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
        let message = std::mem::take(&mut self.next);
        _ = self.sender.unbounded_send((Ok(message), self.unread.charge(bytes)));
    }

    pub(super) fn is_overflowing(&self) -> bool {
        self.unread.bytes() > MAILBOX_BYTES
    }

    /// Ends the stream with an error.
    pub(super) fn close(mut self, refusal: Refusal) {
        self.flush();
        _ = self.sender.unbounded_send((Err(refusal), Charge::default()));
    }

    fn with_room(&mut self, bytes: usize) -> &mut Outgoing {
        if self.next_bytes + bytes > MESSAGE_BYTES {
            self.flush();
        }
        self.next_bytes += bytes;
        &mut self.next
    }
}

impl MailboxReceiver {
    /// Returns `None` when the stream has ended.
    pub fn poll_next(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Outgoing, Refusal>>> {
        Pin::new(&mut self.0).poll_next(context).map(|next| next.map(|(message, _)| message))
    }
}
