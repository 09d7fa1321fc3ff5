//! The one entry point behind every API.
//!
//! The broker checks the caller's rights, looks up the queue's partitions in the catalog, sends each partition its
//! share of the call, and merges the responses. It reaches a partition through a [`ShardClient`], so it does not
//! care which node leads it. A queue with one shard has one partition.
//!
//! - Events flow through any node. Admin calls run on the controller, to which another node forwards them.
//! - A queue that the catalog does not list is stored on shard 0. If it grows, its partition 0 stays there.
//! - Partition `i` of `n` gives out only ids and tokens `x` for which `x % n == i`, so a token says where its ack
//!   belongs.
//! - A queue gets a new *generation* each time that it is created. A node's copy of the catalog may be behind, so the
//!   broker adds the generation to pushes and workers' streams, and a shard refuses any other.
//! - A producer is told to start over under a new id only once its queue is known to be gone. Otherwise a push whose
//!   answer was lost would be stored twice.
//! - Partitions share no data. Partition 0 lends the queue's own rate and concurrency to the others (`peers.rs`).
//! - A worker has one stream, to any node. `worker_session/` joins it to every partition.

mod admin;
mod backup;
mod caller;
mod catalog;
mod claims;
mod growth;
mod moving_keys;
mod node_calls;
mod peers;
mod pull;
mod push;
mod rights;
mod settle;
mod split_push;
pub mod sqs;
mod transfers;
mod work;
mod worker_session;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use keylane_core::{
    catalog::{Layout, Stage},
    limits::LISTS_AT_ONCE,
    reply_budget::ReplyBudget,
    routing::Route,
};
use tokio::sync::{Mutex, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::{
    admin::AdminCall,
    caller::{Caller, Connection, FORWARDED},
    claims::{ClaimAction, ClaimChange, ClaimOutcome, DedupScope, Receive, Received},
    rights::{Grant, Right},
};
use crate::{
    cluster::{LEADER_WAIT, LocalShard, ShardClient, Shards},
    history::History,
    wire::{Call, Error, Result, internal::Target},
};

/// Shard 0. It holds the catalog, and every queue that the catalog does not list.
const SHARD_ZERO: Target = Target { shard: 0, generation: 0, count: 1 };
/// How long a call waits for a queue that is being created or deleted.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(3);

/// Serves the calls of one caller. It is cheap to clone.
#[derive(Clone)]
pub struct Broker {
    shared: Arc<Shared>,
    caller: Caller,
    /// Set while answering another node: every call then goes to this partition, on this node.
    pinned: Option<Target>,
}

#[derive(Default)]
pub struct Options {
    /// The least size of the pool. If it is not 0, every new queue goes there.
    pub shard_pool: u32,
    /// Whether a push to an unknown queue creates it in the pool. Shard 0 has a setting of its own.
    pub create_on_push: bool,
    pub history: Option<History>,
    pub reply_budget: ReplyBudget,
    /// Cancelled when the server begins to stop.
    pub stopping: CancellationToken,
}

struct Shared {
    shards: Arc<Shards>,
    options: Options,
    /// One of these is held while a queue is created or deleted. The hash of its name chooses which.
    name_locks: [Mutex<()>; 64],
    /// Held while a `fan_out` is checked for cycles and set.
    fan_out_lock: Mutex<()>,
    totals: admin::Totals,
    /// Limits the large responses that are being built at once.
    lists: Semaphore,
    /// A backup keeps files that compaction would delete, so only one runs at a time.
    backups: Arc<Semaphore>,
    sqs: sqs::State,
}

impl Broker {
    /// A broker for the server's own calls, which have every right.
    pub fn new(shards: Arc<Shards>, options: Options) -> Self {
        let shared = Shared {
            shards,
            options,
            name_locks: std::array::from_fn(|_| Mutex::default()),
            fan_out_lock: Mutex::default(),
            totals: admin::Totals::default(),
            lists: Semaphore::new(LISTS_AT_ONCE),
            backups: Arc::new(Semaphore::new(1)),
            sqs: sqs::State::default(),
        };
        Self { shared: Arc::new(shared), caller: Caller::default(), pinned: None }
    }

    pub fn on_behalf_of(&self, caller: Caller) -> Self {
        Self { shared: self.shared.clone(), caller, pinned: None }
    }

    /// A broker for another node's call to one partition. That node has checked the rights and will merge the
    /// responses.
    pub fn pinned_to(&self, target: Target) -> Self {
        Self { shared: self.shared.clone(), caller: Caller::default(), pinned: Some(target) }
    }

    pub fn shards(&self) -> &Arc<Shards> {
        &self.shared.shards
    }

    /// The queue's partitions, in order, according to this node's copy of the catalog.
    async fn partitions(&self, queue: &str) -> Result<Vec<Target>> {
        if let Some(target) = self.pinned {
            return Ok(vec![target]);
        }
        let mut catalog = self.shards().catalog_changes();
        let settled =
            catalog.wait_for(|it| it.queues.get(queue).is_none_or(|it| it.stage == Stage::Ready));
        let Ok(Ok(catalog)) = tokio::time::timeout(CATALOG_TIMEOUT, settled).await else {
            let message = format!("queue {queue:?} is being made or deleted: try again");
            return Err(Error::unavailable(message));
        };
        Ok(catalog.queues.get(queue).map_or_else(|| vec![SHARD_ZERO], |layout| targets(layout)))
    }

    /// Waits up to `timeout` for the partition's shard to have a leader.
    pub async fn client(&self, target: Target, timeout: Duration) -> Result<ShardClient> {
        if let Some(target) = self.pinned {
            return Ok(ShardClient::Local(self.shards().local(target)?));
        }
        let connections = || self.caller.connections(&self.shards().connections);
        self.shards().client(target, timeout, connections).await
    }

    /// Runs `handler` on one partition. See [`ShardClient::call`].
    async fn call<C: Call>(
        &self,
        target: Target,
        request: C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response>,
    ) -> Result<C::Response> {
        self.client(target, LEADER_WAIT).await?.call(request, handler).await
    }

    /// Runs `handler` on each of `targets`, even if some of them fail.
    async fn call_each<C: Call>(
        &self,
        targets: &[Target],
        request: &C,
        handler: impl AsyncFnOnce(LocalShard, C) -> Result<C::Response> + Copy,
    ) -> Vec<Result<C::Response>> {
        join_all(targets.iter().map(|target| self.call(*target, request.clone(), handler))).await
    }
}

fn targets(layout: &Layout) -> Vec<Target> {
    let (generation, count) = (layout.generation, layout.count());
    layout.shards.iter().map(|shard| Target { shard: *shard, generation, count }).collect()
}

/// The index of the partition that holds a key. It is `None` for the empty key.
fn partition_of_key(key: &str, partitions: usize) -> Option<usize> {
    Route::of_key(key).shard(partitions as u32).map(|index| index as usize)
}

/// The index of the partition that gave out an event id or a token.
fn partition_of(number: u64, partitions: usize) -> usize {
    (number % partitions as u64) as usize
}
