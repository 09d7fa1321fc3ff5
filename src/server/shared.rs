//! What both ports and the background tasks of a running server share.

use std::sync::Arc;

use keylane_core::limits;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    access::{Access, Caller},
    admission::Admission,
    gateway::Gateway,
    metrics::{Metrics, Vitals},
    operator::Operator,
    replies::Replies,
    slots::Slots,
};
use crate::{
    cluster,
    history::History,
    proto::{ListQueuesRequest, Queue, admin_service_server::AdminService},
};

#[derive(Clone)]
pub(super) struct Parts {
    pub gateway: Gateway,
    pub shards: Arc<cluster::Shards>,
    /// Of shard 0.
    pub status: watch::Receiver<cluster::Status>,
    pub replication: cluster::Replication,
    pub members: cluster::Admin,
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

impl Parts {
    pub fn is_ready(&self) -> bool {
        self.status.borrow().ready && !self.stopping.is_cancelled()
    }

    /// Whether a client that connects now would be served. The probes report this.
    pub fn takes_clients(&self) -> bool {
        self.is_ready() && !self.slots.is_full()
    }

    pub fn admin(&self) -> Operator {
        Operator { gateway: self.gateway.clone(), history: self.history.clone() }
    }

    /// The cluster's leader alone reports on queues, so that no figure is counted twice.
    pub fn leads(&self) -> bool {
        self.status.borrow().leader == cluster::Leader::Here
    }

    pub fn vitals(&self) -> Vitals {
        Vitals {
            ready: self.takes_clients(),
            node: self.status.borrow().clone(),
            pool: self.shards.held(),
            slots: self.slots.clone(),
            replies: self.replies.budget.clone(),
            history_dropped: self.history.as_ref().map_or(0, History::dropped),
        }
    }

    /// Every queue that `caller` may read. With no caller, every queue.
    pub async fn queues(&self, caller: Option<&Caller>) -> Result<Vec<Queue>, Status> {
        let (mut queues, mut page_token) = (Vec::new(), String::new());
        loop {
            let request = ListQueuesRequest { page_size: limits::PAGE_SIZE as u32, page_token };
            let page = self.admin().list_queues(tonic::Request::new(request)).await?.into_inner();
            let visible = |queue: &Queue| caller.is_none_or(|caller| caller.may_use(&queue.name));
            queues.extend(page.queues.into_iter().filter(visible));
            if page.next_page_token.is_empty() {
                return Ok(queues);
            }
            page_token = page.next_page_token;
        }
    }
}
