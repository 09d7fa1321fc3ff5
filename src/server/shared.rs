//! What both ports and the background tasks of a running server share.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    hosts::Hosts,
    layers::{access::Access, admission::Admission, metrics::CallMetrics, replies::Replies},
    slots::Slots,
};
use crate::{broker::Broker, history::History, raft};

#[derive(Clone)]
pub(super) struct Shared {
    pub broker: Broker,
    /// The status of this node's replica of shard 0.
    pub status: watch::Receiver<raft::Status>,
    pub history: Option<History>,
    pub access: Access,
    /// `None` on a server with tokens, which answers to every name.
    pub hosts: Option<Arc<Hosts>>,
    pub admission: Arc<Admission>,
    pub calls: Arc<CallMetrics>,
    /// The API port's connections.
    pub slots: Arc<Slots>,
    pub replies: Arc<Replies>,
    /// The server has been told to stop, and reports itself not ready.
    pub stopping: CancellationToken,
    /// The shards have stopped. The ports close, and clients are asked to disconnect.
    pub draining: CancellationToken,
}

impl Shared {
    pub fn is_ready(&self) -> bool {
        self.status.borrow().ready && !self.stopping.is_cancelled()
    }

    /// Whether a client that connects now would be served, and a rolling update may go on to the next node. The probes
    /// report this.
    pub fn accepts_clients(&self) -> bool {
        self.is_ready() && self.has_caught_up() && !self.slots.is_full()
    }

    pub fn has_caught_up(&self) -> bool {
        self.broker.shards().has_caught_up()
    }

    /// Only the controller reports on queues, so that no figure is counted twice.
    pub fn is_controller(&self) -> bool {
        self.status.borrow().leader == raft::Leader::Here
    }
}
