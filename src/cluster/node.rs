//! Opens, owns and discards this node's replicas: one of shard 0, and some of the pool's shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use keylane_core::{
    catalog::{Catalog, CatalogChange},
    ledger::{Code, Refusal},
    limits::MIB,
    shard::Request,
};
use keylane_storage::Directory;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::watch,
    task::{JoinSet, spawn_blocking},
};

use super::{LocalShard, dns, leader_cache::LeaderCache, planner};
use crate::{
    raft::{
        self, ConnectionPool, Error, Group, Groups, Leader, NodeContext, Replica, ReplicaOptions,
        ShardHandle, Status,
    },
    wire::internal::{self as pb, Target},
};

/// How often to check whether a replica that the plan has moved elsewhere can be discarded.
const DISCARD_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Owns the node's replicas. Dropping it stops them without a leadership transfer or a checkpoint.
pub struct Node {
    tasks: JoinSet<()>,
    shards: Arc<Shards>,
    shard_zero: Replica,
}

/// Finds this node's replicas, and the leaders of all shards.
pub struct Shards {
    shard_zero: Weak<Group>,
    pub(super) options: ReplicaOptions,
    pub connections: ConnectionPool,
    pub(super) leaders: LeaderCache,
    /// Held while the pool is grown or its plan is changed.
    pub(super) planning: tokio::sync::Mutex<()>,
    /// See [`Self::is_waiting_for_dns`].
    pub(super) waiting_for_dns: AtomicBool,
    /// See [`Self::has_caught_up`].
    caught_up: AtomicBool,
    /// The handle of shard 0.
    handle: ShardHandle,
    /// The status of shard 0.
    status: watch::Receiver<Status>,
    catalog: watch::Receiver<Catalog>,
    pool: RwLock<BTreeMap<u32, Replica>>,
    /// `None` once the server is stopping.
    directory: Mutex<Option<Directory>>,
    /// Held while a replica is opened or discarded.
    opening: tokio::sync::Mutex<()>,
}

impl Node {
    /// Locks the directory, and recovers every shard in it.
    pub async fn open(options: ReplicaOptions) -> Result<Self, Error> {
        let path = options.data.clone();
        let directory = spawn_blocking(move || Directory::open(&path)).await??;
        let context = NodeContext::for_shard_zero(&options);
        let shard_zero = Replica::open(directory.clone(), options.clone(), context).await?;
        let mut node = Self::new(shard_zero, Some(directory.clone()), options)?;
        directory.remove_discarded()?;
        let numbers = directory.shards()?.into_iter().filter(|number| *number > 0);
        try_join_all(numbers.map(|number| node.shards.open(number))).await?;
        node.tasks.spawn(node.shards().discard_unused_replicas());
        node.tasks.spawn(planner::run(node.shards()));
        node.tasks.spawn(dns::run(node.shards()));
        Ok(node)
    }

    /// A node that has only shard 0, on this storage and on the caller's runtime, which must have one thread.
    #[cfg(any(test, feature = "simulation"))]
    pub async fn spawn(
        storage: keylane_storage::Storage,
        options: ReplicaOptions,
    ) -> Result<Self, Error> {
        let context = NodeContext::for_shard_zero(&options);
        Self::new(Replica::spawn(storage, options.clone(), context).await?, None, options)
    }

    fn new(
        shard_zero: Replica,
        directory: Option<Directory>,
        options: ReplicaOptions,
    ) -> Result<Self, Error> {
        let group = shard_zero.group.upgrade().ok_or_else(stopping)?;
        let shards = Arc::new(Shards {
            shard_zero: shard_zero.group.clone(),
            options,
            leaders: LeaderCache::default(),
            planning: Default::default(),
            waiting_for_dns: AtomicBool::new(false),
            caught_up: AtomicBool::new(false),
            handle: shard_zero.handle.clone(),
            status: shard_zero.status.clone(),
            catalog: group.catalog(),
            connections: group.network.connections.clone(),
            pool: RwLock::default(),
            directory: Mutex::new(directory),
            opening: Default::default(),
        });
        let mut tasks = JoinSet::new();
        let connections = shards.connections.clone();
        tasks.spawn(raft::send_node_heartbeats(shards.clone(), connections, shards.status()));
        Ok(Self { tasks, shards, shard_zero })
    }

    /// The replica of shard 0. It fails if any other replica of this node does.
    pub fn shard_zero(&self) -> &Replica {
        &self.shard_zero
    }

    pub fn shards(&self) -> Arc<Shards> {
        self.shards.clone()
    }

    /// On a single server: returns once every shard can answer requests or has been discarded.
    pub async fn ready(&self) -> Result<(), Error> {
        let single = |replica: &&Replica| replica.is_single();
        let mut shards = vec![self.shard_zero.ready()];
        shards.extend(self.shards.pool.read().values().filter(single).map(Replica::ready));
        tokio::select! {
            ready = try_join_all(shards) => ready.map(drop),
            failure = self.shard_zero.failed() => Err(failure),
        }
    }

    /// Transfers every leadership, writes checkpoints, and releases the directory.
    pub async fn stop(&self) -> Result<(), Error> {
        self.shards.directory.lock().take();
        let _opened = self.shards.opening.lock().await;
        let pool: Vec<_> = self.shards.pool.read().values().map(Replica::stop).collect();
        let (pool, shard_zero) = tokio::join!(join_all(pool), self.shard_zero.stop());
        shard_zero.and(pool.into_iter().collect())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shards.directory.lock().take();
        let pool = std::mem::take(&mut *self.shards.pool.write());
        drop(pool);
    }
}

#[cfg(feature = "bench")]
impl LocalShard {
    /// An unpartitioned shard that is reached only through `handle`. It cannot be backed up.
    pub fn without_replica(handle: ShardHandle) -> Self {
        Self { handle, group: Weak::new(), target: Target { shard: 0, generation: 0, count: 1 } }
    }
}

fn stopping() -> Error {
    Error::Refused("this node is stopping".into())
}

impl Shards {
    /// This node's copy of the catalog, which may be behind the controller's.
    pub fn catalog(&self) -> Catalog {
        self.catalog.borrow().clone()
    }

    pub fn catalog_changes(&self) -> watch::Receiver<Catalog> {
        self.catalog.clone()
    }

    pub fn has_pool(&self) -> bool {
        !self.catalog.borrow().pool.plan.is_empty()
    }

    /// The up-to-date catalog. Fails unless this node is the controller.
    pub async fn current_catalog(&self) -> Result<Catalog, Refusal> {
        self.handle.inspect(|view| Ok(view.ledger.catalog().clone())).await
    }

    /// Returns once this node's copy has the change too. Fails unless this node is the controller.
    pub async fn change_catalog(&self, change: CatalogChange) -> Result<u64, Refusal> {
        let answer = self.handle.call(|reply| Request::ChangeCatalog(change, reply)).await?;
        // The copy is replaced just after that answer, and before the shard takes another request.
        _ = self.current_catalog().await;
        Ok(answer)
    }

    /// The status of shard 0.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    /// Whether this node has caught up on every shard that it holds or is to hold, so that another node may be stopped.
    /// Once true, it stays true: a node that falls behind, or is given a new shard, can still serve clients.
    pub fn has_caught_up(&self) -> bool {
        if !self.caught_up.load(Relaxed) && self.is_caught_up_now() {
            self.caught_up.store(true, Relaxed);
        }
        self.caught_up.load(Relaxed)
    }

    fn is_caught_up_now(&self) -> bool {
        let status = self.status.borrow().clone();
        let Some(shard_zero) = self.shard_zero.upgrade().filter(|_| status.caught_up) else {
            return false;
        };
        let (own, catalog, pool) = (shard_zero.address(), self.catalog(), self.pool.read());
        let has_shard = |(number, nodes): (&u32, &Vec<String>)| match pool.get(number) {
            Some(replica) => replica.status.borrow().caught_up,
            None => !nodes.contains(&own),
        };
        status.members == 1 || catalog.pool.plan.iter().all(has_shard)
    }

    /// Whether this node cannot get a leader, or cannot catch up, until more of the cluster's host names resolve.
    pub fn is_waiting_for_dns(&self) -> bool {
        self.waiting_for_dns.load(Relaxed)
    }

    /// This node's replica of shard 0.
    pub fn shard_zero(&self) -> Result<Arc<Group>, Refusal> {
        self.shard_zero.upgrade().ok_or_else(ShardHandle::stopped)
    }

    /// A partition on this node's replica of its shard, whether or not that replica leads.
    pub fn local(&self, target: Target) -> Result<LocalShard, Refusal> {
        let found = match target.shard {
            0 => Some((self.handle.clone(), self.shard_zero.clone())),
            shard => self.pool.read().get(&shard).map(|it| (it.handle.clone(), it.group.clone())),
        };
        let moved = || format!("shard {} has moved: try again", target.shard);
        let (handle, group) = found.ok_or_else(|| Refusal::new(Code::Unavailable, moved()))?;
        Ok(LocalShard { handle, group, target })
    }

    /// The gRPC service through which other nodes replicate to this one.
    pub fn replication_service(self: &Arc<Self>) -> raft::ReplicationServer {
        raft::replication_server(self.clone())
    }

    /// The status of each replica of the pool that this node holds.
    pub fn pool_statuses(&self) -> Vec<Status> {
        self.pool.read().values().map(|replica| replica.status.borrow().clone()).collect()
    }

    /// The addresses of the cluster's other members.
    pub fn other_nodes(&self) -> Vec<String> {
        let Some(shard_zero) = self.shard_zero.upgrade() else { return Vec::new() };
        let all: BTreeSet<_> = shard_zero.members().into_iter().map(|it| it.address).collect();
        let own = shard_zero.address();
        all.into_iter().filter(|address| *address != own).collect()
    }

    /// Whether shard 0 has a queue of this name, as far as this node knows.
    pub async fn is_on_shard_zero(&self, queue: &str) -> bool {
        let Some(shard_zero) = self.shard_zero.upgrade() else { return false };
        shard_zero.inspect_ledger(|ledger| ledger.find(queue).is_ok()).await
    }

    /// Whether this node's replica of shard 0 has ended. The node then learns of no more elections.
    pub(super) fn has_stopped(&self) -> bool {
        self.status.has_changed().is_err()
    }

    /// A shard's term and leader, according to this node's replica. `None` if this node has no replica of it.
    pub(super) fn local_view(&self, number: u32) -> Option<(u64, Leader)> {
        let pool = self.pool.read();
        let status = if number == 0 { &self.status } else { &pool.get(&number)?.status };
        let status = status.borrow();
        Some((status.term, status.leader.clone()))
    }

    /// Opens this node's replica of a shard of the pool, or creates an empty one.
    async fn open(&self, number: u32) -> Result<(), Error> {
        let directory = self.directory.lock().clone().ok_or_else(stopping)?;
        let mut options = self.options.clone();
        options.number = number;
        options.shard.create_on_push = false;
        // Use smaller sizes, because a node may hold dozens of shards, and each keeps spare segments and a cached tail.
        options.storage.segment_bytes = options.storage.segment_bytes.min(16 * MIB as u64);
        options.storage.tail_bytes = options.storage.tail_bytes.min(4 * MIB);
        options.storage.salt = fastrand::u32(..);
        options.log_kept /= 4;
        let (connections, shard_zero) = (self.connections.clone(), self.shard_zero.clone());
        let context = NodeContext { connections, shard_zero };
        let replica = Replica::open(directory, options, context).await?;
        let (ended, shard_zero) = (replica.ended(), self.shard_zero.clone());
        tokio::spawn(async move {
            if let (Err(error), Some(shard_zero)) = (ended.await, shard_zero.upgrade()) {
                shard_zero.fatal_error.set(error);
            }
        });
        let mut pool = self.pool.write();
        self.directory.lock().as_ref().ok_or_else(stopping)?;
        pool.insert(number, replica);
        Ok(())
    }

    /// Discards the replicas that have been moved to other nodes, and those of shards that never entered the pool.
    async fn discard_unused_replicas(self: Arc<Self>) {
        let mut catalog = self.catalog.clone();
        while let Ok(own) = self.shard_zero().map(|it| it.address()) {
            let pool = catalog.borrow_and_update().pool.clone();
            let numbers: Vec<_> = self.pool.read().keys().copied().collect();
            let elsewhere = |nodes: &Vec<String>| !nodes.is_empty() && !nodes.contains(&own);
            let is_moved =
                |number: &u32| !own.is_empty() && pool.plan.get(number).is_some_and(elsewhere);
            let has_moved_replicas = numbers.iter().any(is_moved);
            // A leader that has lost entries can be in an earlier term than this replica. `find_leader` would skip
            // it, so ask every node.
            let reports =
                if has_moved_replicas { self.survey_all().await } else { BTreeMap::new() };
            for &number in &numbers {
                // Check that it is empty, because a repaired catalog may have lost a shard that was in use.
                let abandoned = match self.group(number).filter(|_| pool.has_abandoned(number)) {
                    Some(group) => group.inspect_ledger(|ledger| ledger.queues().len() == 0).await,
                    None => false,
                };
                let removed = match reports.get(&number).filter(|_| is_moved(&number)) {
                    Some(report) => self.was_removed_from_group(report).await,
                    None => false,
                };
                if (abandoned || removed)
                    && let Err(error) = self.discard(number).await
                {
                    tracing::warn!(shard = number, "cannot discard a replica: {error}");
                }
            }
            // Keep checking: a leader with an outdated catalog may create a replica here at any time.
            let pause = if has_moved_replicas {
                DISCARD_CHECK_INTERVAL
            } else {
                20 * DISCARD_CHECK_INTERVAL
            };
            if !pool.plan.is_empty() {
                _ = tokio::time::timeout(pause, catalog.changed()).await;
            } else if catalog.changed().await.is_err() {
                return;
            }
        }
    }

    /// Whether the shard's leader has removed this node's replica, and has committed at least as much as the replica
    /// holds.
    async fn was_removed_from_group(&self, report: &pb::Report) -> bool {
        let Some(group) = self.group(report.shard) else { return false };
        let committed = report.committed.map(|pb::LogId { term, index }| (term, index));
        // The logs are compared first, because a leader that has lost entries may never reach this replica's term.
        !report.nodes.contains(&group.id)
            && group.agrees_with(&report.leader).await
            && group.storage.last().map(|last| (last.term, last.index)) <= committed
    }

    async fn discard(&self, number: u32) -> Result<(), Error> {
        let _guard = self.opening.lock().await;
        let directory = self.directory.lock().clone().ok_or_else(stopping)?;
        let replica = self.pool.write().remove(&number);
        spawn_blocking(move || {
            drop(replica);
            directory.discard(number)
        })
        .await??;
        tracing::info!(shard = number, "this node no longer holds a replica");
        Ok(())
    }
}

#[tonic::async_trait]
impl Groups for Shards {
    fn group(&self, number: u32) -> Option<Arc<Group>> {
        match number {
            0 => self.shard_zero.upgrade(),
            _ => self.pool.read().get(&number)?.group.upgrade(),
        }
    }

    fn all(&self) -> Vec<Arc<Group>> {
        let pool = self.pool.read();
        let groups = pool.values().map(|replica| &replica.group).chain([&self.shard_zero]);
        groups.filter_map(Weak::upgrade).collect()
    }

    async fn open_or_create(self: Arc<Self>, number: u32) -> Result<Arc<Group>, Error> {
        if let Some(group) = self.group(number).filter(|_| self.directory.lock().is_some()) {
            return Ok(group);
        }
        // In a task of its own, so that a caller that disconnects cannot leave a replica's thread without an owner.
        let opened = tokio::spawn(async move {
            let _guard = self.opening.lock().await;
            if self.group(number).is_none() {
                self.open(number).await?;
            }
            self.group(number).filter(|_| self.directory.lock().is_some()).ok_or_else(stopping)
        });
        opened.await?
    }

    fn survey(&self) -> pb::SurveyResponse {
        let mut response = pb::SurveyResponse::default();
        for status in self.pool_statuses() {
            let Some(group) = self.group(status.shard) else { continue };
            response.replicas.push(group.id);
            response.reports.extend((status.leader == Leader::Here).then(|| group.report()));
        }
        response
    }
}
