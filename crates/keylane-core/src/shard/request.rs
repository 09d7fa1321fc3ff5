//! The requests that a shard accepts. The caller has already checked their sizes and counts against the limits.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;

use super::leader::QueueStates;
use super::{Command, Delivery, Hold, IncomingShipment, IncomingTransfer, Mailbox};
use crate::balancer::{
    Allowance, Balancer, ClaimChange, ClaimOutcome, ClaimRequest, Hello, PeerMessage, SessionId,
    Settlement, ShipmentAnswer, ShipmentId, Stale, StreamEnd, TargetLayout, TransferEnd,
    TransferId,
};
use crate::batch::{Bodies, Damage};
use crate::catalog::CatalogChange;
use crate::ledger::{
    BatchNumber, EventId, Ledger, Outcome, PushSize, Queue, Receipt, Refusal, Time,
};

pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

pub enum Request {
    /// With [`Acks::None`] the receipt is empty, and its first id is 0.
    Push(PreparedPush, Reply<Receipt>),
    Pull(SessionId, PullRequest, Reply<Vec<Delivery>>),
    /// Acks, nacks, releases or renewals from a unary call. It is answered once they are durable.
    Settle {
        queue: String,
        settlement: Settlement,
        reply: Reply<Vec<Stale>>,
    },
    /// Deletes claimed events, or changes their timeouts. It is answered once that is durable.
    ChangeClaims {
        queue: String,
        changes: Vec<ClaimChange>,
        reply: Reply<Vec<ClaimOutcome>>,
    },
    /// Opens a worker's stream. The mailbox receives a message with the grace period, or a refusal. If the queue has
    /// other partitions, the worker gets no events until it has an allowance.
    Join {
        session: SessionId,
        queue: String,
        layout: TargetLayout,
        hello: Hello,
        mailbox: Mailbox,
    },
    /// Sets a worker's allowance. The last field is a sequence number to confirm, or 0.
    Allow(SessionId, Allowance, u64),
    /// A request on a worker's stream.
    Report {
        session: SessionId,
        sequence: u64,
        settlement: Settlement,
        drain: bool,
    },
    /// A worker's stream has ended, or a pull's caller has gone.
    Leave(SessionId, StreamEnd),
    /// An operator's command. It is answered with the number that its `Command` variant documents.
    Command {
        queue: String,
        /// How many partitions the caller takes the queue to have.
        partitions: u32,
        command: Command,
        reply: Reply<u64>,
    },
    ChangeCatalog(CatalogChange, Reply<u64>),
    /// A message from another partition of this generation of the queue. It is answered at once.
    Peer {
        queue: String,
        generation: u64,
        message: PeerMessage,
        reply: Reply<()>,
    },
    /// Events from an outbox. It is answered once they are durable.
    Transfer(IncomingTransfer, Reply<Outcome>),
    /// How one of this shard's own transfers has ended.
    EndTransfer(TransferId, TransferEnd),
    HoldTransfers(Hold, Reply<()>),
    /// What a partition sends to its child. It is answered once that is durable.
    Shipment(IncomingShipment, Reply<ShipmentAnswer>),
    /// How one of this shard's own shipments has ended. After an error, it may or may not have been stored.
    EndShipment(ShipmentId, Result<ShipmentAnswer, Refusal>),
    /// Reads bodies for an operator.
    Read(Vec<EventId>, Reply<Vec<Result<Bytes, Damage>>>),
    /// Reads the shard's state. The function runs on the shard's thread, so it must be quick.
    Inspect(Inspection),
}

pub type Inspection = Box<dyn FnOnce(Result<View<'_>, Refusal>) + Send>;

impl Request {
    pub fn refuse(self, refusal: Refusal) {
        match self {
            Self::Push(_, reply) => _ = reply.send(Err(refusal)),
            Self::Pull(_, _, reply) => _ = reply.send(Err(refusal)),
            Self::Settle { reply, .. } => _ = reply.send(Err(refusal)),
            Self::ChangeClaims { reply, .. } => _ = reply.send(Err(refusal)),
            Self::Join { mailbox, .. } => mailbox.close(refusal),
            Self::Command { reply, .. } | Self::ChangeCatalog(_, reply) => {
                _ = reply.send(Err(refusal))
            }
            Self::Peer { reply, .. } | Self::HoldTransfers(_, reply) => {
                _ = reply.send(Err(refusal))
            }
            Self::Transfer(_, reply) => _ = reply.send(Err(refusal)),
            Self::Shipment(_, reply) => _ = reply.send(Err(refusal)),
            Self::Read(_, reply) => _ = reply.send(Err(refusal)),
            Self::Inspect(inspect) => inspect(Err(refusal)),
            Self::Report { .. }
            | Self::Allow(..)
            | Self::Leave(..)
            | Self::EndTransfer(..)
            | Self::EndShipment(..) => {}
        }
    }
}

/// Described in `producer.proto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acks {
    None,
    Leader,
    #[default]
    Quorum,
    All,
}

/// Made by [`super::PushBuilder`].
#[derive(Clone, Debug)]
pub struct PreparedPush {
    pub(super) queue: String,
    pub(super) layout: TargetLayout,
    /// Whether an earlier batch of the same stream was sent to this partition.
    pub(super) follows: bool,
    /// Whether it creates its queue if that is missing, on a server that allows this.
    pub(super) creates_queue: bool,
    pub(super) number: Option<BatchNumber>,
    pub(super) acks: Acks,
    pub(super) push_size: PushSize,
    /// Whether the push can be refused as a whole if the queue is full. It cannot if an event might be a duplicate,
    /// or if the push is one share of a numbered batch.
    pub(super) refusable_as_whole: bool,
    pub(super) has_timers: bool,
    pub(super) record: Vec<u8>,
    pub(super) bodies: Bodies,
    /// Dropped when the shard takes the push from its channel.
    pub(super) _permit: Option<Arc<dyn Any + Send + Sync>>,
}

impl PreparedPush {
    /// Addresses the push to a partition of the queue with this layout. `split` says that the rest of its batch
    /// goes to other partitions, or that the batch is empty. A numbered batch is then not refused as a whole when the
    /// queue is full.
    pub fn for_partition(self, layout: TargetLayout, split: bool) -> Self {
        Self {
            layout,
            refusable_as_whole: self.refusable_as_whole && !(split && self.number.is_some()),
            ..self
        }
    }

    pub fn following(self, follows: bool) -> Self {
        Self { follows, ..self }
    }

    pub fn creating_queue(self, creates_queue: bool) -> Self {
        Self { creates_queue, ..self }
    }

    /// Keeps `permit` alive until the shard takes the push, so that the caller can bound the bytes that wait.
    pub fn holding(self, permit: impl Any + Send + Sync) -> Self {
        Self { _permit: Some(Arc::new(permit)), ..self }
    }

    pub fn size(&self) -> usize {
        self.record.len() + self.bodies.framed().len()
    }
}

/// A pull. Its counts are at least 1.
#[derive(Clone, Debug)]
pub struct PullRequest {
    pub queue: String,
    pub worker: String,
    pub max_keys: u32,
    pub max_events_per_key: u32,
    pub min_priority: u8,
    pub wait: Duration,
    /// Whether other shards have already granted leases to this pull.
    pub has_other_leases: bool,
    pub claim: Option<ClaimRequest>,
}

/// Read-only access to a leader's ledger and balancers.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub ledger: &'a Ledger,
    pub now: Time,
    pub(super) queues: &'a QueueStates,
}

impl<'a> View<'a> {
    pub fn queue(&self, name: &str) -> Result<(&'a Queue, &'a Balancer), Refusal> {
        let queue = self.ledger.queue_named(name)?;
        Ok((queue, self.balancer(queue)))
    }

    pub fn balancer(&self, queue: &Queue) -> &'a Balancer {
        &self.queues[&queue.id()].balancer
    }
}
