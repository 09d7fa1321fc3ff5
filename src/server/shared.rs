//! What both ports and the background tasks of a running server share.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    layers::{access::Access, admission::Admission, replies::Replies},
    metrics::{Metrics, Vitals},
    slots::Slots,
};
use crate::{broker::Broker, history::History, raft};

#[derive(Clone)]
pub(super) struct Shared {
    pub broker: Broker,
    /// Of shard 0.
    pub status: watch::Receiver<raft::Status>,
    pub history: Option<History>,
    pub access: Access,
    pub admission: Arc<Admission>,
    pub metrics: Arc<Metrics>,
    /// Of the gRPC port.
    pub slots: Arc<Slots>,
    pub replies: Arc<Replies>,
    /// The server has been told to stop, and reports itself not ready.
    pub stopping: CancellationToken,
    /// The shard has stopped. The ports close, and clients are asked to go.
    pub draining: CancellationToken,
}

impl Shared {
    pub fn is_ready(&self) -> bool {
        self.status.borrow().ready && !self.stopping.is_cancelled()
    }

    /// Whether a client that connects now would be served. The probes report this.
    pub fn takes_clients(&self) -> bool {
        self.is_ready() && !self.slots.is_full()
    }

    /// The cluster's leader alone reports on queues, so that no figure is counted twice.
    pub fn leads(&self) -> bool {
        self.status.borrow().leader == raft::Leader::Here
    }

    pub fn vitals(&self) -> Vitals {
        Vitals {
            ready: self.takes_clients(),
            node: self.status.borrow().clone(),
            pool: self.broker.shards().held(),
            slots: self.slots.clone(),
            replies: self.replies.budget.clone(),
            history_dropped: self.history.as_ref().map_or(0, History::dropped),
        }
    }
}
