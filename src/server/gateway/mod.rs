//! Makes many shards look like one. Any node is a gateway: it finds a queue's parts in the map, sends each its
//! share of a call, here or on another node, and puts the answers together.
//!
//! A queue on shard 0 is the same with one part.

mod admin;
mod backup;
mod calls;
mod catalog;
pub mod dealer;
mod history;
mod inbox;
mod lists;
mod merge;
mod producer;
mod pull;
mod relay;
mod service;
mod worker;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use keylane_core::{
    catalog::{Layout, Stage},
    ledger::{Code, Refusal},
    limits,
};
use prost::Message;
use tokio::sync::{Mutex, Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status, transport::Channel};

use self::calls::Call;
use super::{Config, connection::Peer, history_service::Historian, replies::Replies};
use crate::server::grpc::refused;
use crate::{
    cluster::Handle,
    cluster::{
        Links, Shards, Traffic, Whereabouts,
        pb::{CallRequest, Target, shard_service_client::ShardServiceClient},
    },
};

/// How long a call waits for a shard's election. A handover takes far less.
const ELECTION: Duration = Duration::from_secs(1);
/// How long it waits for a queue that is being made or deleted.
const MAKING: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) struct Gateway {
    shards: Arc<Shards>,
    links: Links,
    common: Arc<Common>,
}

struct Common {
    /// The least size of the pool. If it is not 0, every new queue goes there.
    pool: u32,
    create_on_push: bool,
    historian: Historian,
    replies: Arc<Replies>,
    stopping: CancellationToken,
    /// One of these is held while a queue is made or removed, by the hash of its name.
    names: [Mutex<()>; 64],
    totals: merge::Totals,
    /// A backup keeps files that compaction is done with, so there is one at a time.
    backup: Arc<Semaphore>,
}

enum Way {
    Here(Handle),
    There(Remote),
}

/// Another node, which is thought to lead a shard.
#[derive(Clone)]
struct Remote {
    gateway: Gateway,
    shard: u32,
    address: String,
}

impl Gateway {
    pub fn new(
        shards: Arc<Shards>,
        config: &Config,
        historian: Historian,
        replies: Arc<Replies>,
        stopping: CancellationToken,
    ) -> Self {
        let common = Common {
            pool: config.shard_pool,
            create_on_push: config.create_on_push,
            historian,
            replies,
            stopping,
            names: std::array::from_fn(|_| Mutex::default()),
            totals: merge::Totals::default(),
            backup: Arc::new(Semaphore::new(1)),
        };
        Self { links: shards.links().clone(), shards, common: Arc::new(common) }
    }

    pub fn replies(&self) -> &Replies {
        &self.common.replies
    }

    /// With the connections that the request's client has to itself.
    fn serving<T>(&self, request: &Request<T>) -> Self {
        let peer = request.extensions().get::<Arc<Peer>>().filter(|_| self.shards.has_pool());
        let links = peer.map_or(&self.links, |peer| peer.upstream(&self.links)).clone();
        Self { links, shards: self.shards.clone(), common: self.common.clone() }
    }

    /// A queue that is not in the map is on shard 0, if it is anywhere.
    async fn parts(&self, queue: &str) -> Result<Vec<Target>, Status> {
        let mut map = self.shards.map_changes();
        let settled =
            map.wait_for(|it| it.queues.get(queue).is_none_or(|it| it.stage == Stage::Ready));
        match tokio::time::timeout(MAKING, settled).await {
            Ok(Ok(map)) => {
                Ok(targets(map.queues.get(queue).map_or(&Layout::on_shard_zero(), |it| it)))
            }
            _ => Err(unavailable(format!("queue {queue:?} is being made or deleted: try again"))),
        }
    }

    async fn way(&self, shard: u32, patience: Duration) -> Result<Way, Status> {
        Ok(match self.shards.find(shard, patience).await.map_err(refused)? {
            Whereabouts::Here(handle) => Way::Here(handle),
            Whereabouts::At(address) => {
                Way::There(Remote { gateway: self.clone(), shard, address })
            }
        })
    }

    async fn call<C: Call>(&self, part: Target, request: C) -> Result<C::Answer, Status> {
        self.call_within(ELECTION, part, request).await
    }

    /// `patience` is for finding a leader.
    async fn call_within<C: Call>(
        &self,
        patience: Duration,
        part: Target,
        request: C,
    ) -> Result<C::Answer, Status> {
        match self.way(part.shard, patience).await? {
            Way::Here(_) => request.run(self, part).await,
            Way::There(remote) => remote.call(part, request).await,
        }
    }

    /// Every part gets the call, even if another fails it.
    async fn call_each<C: Call>(
        &self,
        parts: &[Target],
        request: C,
    ) -> Vec<Result<C::Answer, Status>> {
        join_all(parts.iter().map(|part| self.call(*part, request.clone()))).await
    }

    async fn call_all<C: Call>(
        &self,
        parts: &[Target],
        request: C,
    ) -> Result<Vec<C::Answer>, Status> {
        self.call_each(parts, request).await.into_iter().collect()
    }
}

impl Remote {
    fn client(&self, traffic: Traffic) -> Result<ShardServiceClient<Channel>, Status> {
        let client = ShardServiceClient::new(self.gateway.links.to(&self.address, traffic)?);
        Ok(client.max_decoding_message_size(limits::REPLICATION_BYTES))
    }

    async fn call<C: Call>(&self, part: Target, request: C) -> Result<C::Answer, Status> {
        let mut encoded = Vec::with_capacity(request.size());
        request.write(&mut encoded);
        drop(request);
        let (kind, request) = (C::KIND.into(), encoded.into());
        let answer = self
            .client(Traffic::Calls)?
            .call(CallRequest { target: Some(part), kind, request })
            .await;
        let answer = answer.map_err(|status| self.failed(status))?.into_inner().response;
        C::Answer::decode(answer).map_err(|cause| Status::internal(cause.to_string()))
    }

    /// What to tell the client of a call that ended so. Only a refusal has details.
    fn failed(&self, status: Status) -> Status {
        let Self { gateway, shard, address } = self;
        let refused = !status.details().is_empty();
        if !refused || status.code() == tonic::Code::Unavailable {
            gateway.shards.doubt(*shard, address);
        }
        if refused {
            return Status::with_details(
                status.code(),
                status.message(),
                status.details().to_vec().into(),
            );
        }
        if status.code() == tonic::Code::DataLoss {
            return status;
        }
        gateway.links.failed(address, status);
        unavailable(format!(
            "the leader of shard {shard}, at {address}, cannot be reached: try again"
        ))
    }
}

fn targets(layout: &Layout) -> Vec<Target> {
    let (generation, count) = (layout.generation, layout.count());
    layout.shards.iter().map(|shard| Target { shard: *shard, generation, count }).collect()
}

/// The part that an id or a token is from.
fn index_of(number: u64, parts: usize) -> usize {
    (number % parts as u64) as usize
}

fn unavailable(message: impl Into<String>) -> Status {
    refused(Refusal::new(Code::Unavailable, message))
}

fn trailing() -> Status {
    unavailable("this node trails the cluster: try another")
}
