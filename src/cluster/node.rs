//! All the shards that one server holds: shard 0, and its replicas of the pool's.

use std::{
    collections::BTreeMap,
    convert::Infallible,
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
use tokio::{sync::watch, task::spawn_blocking};
use tokio_util::task::AbortOnDropHandle;

use super::{LocalShard, leader_cache::LeaderCache, names, planner};
use crate::{
    raft::{
        self, ConnectionPool, Error, Group, Groups, Leader, Pooled, Replica, ReplicaOptions,
        ShardHandle, Status,
    },
    wire::internal::{self as pb, Target},
};

/// Between looks at a replica that the map no longer wants here.
const LEAVE: Duration = Duration::from_millis(500);

/// Dropping it stops every shard without a handover or a checkpoint.
pub struct Node {
    tasks: Vec<AbortOnDropHandle<()>>,
    shards: Arc<Shards>,
    home: Replica,
}

/// The way to a server's shards, and to the leaders of all others.
pub struct Shards {
    home: Weak<Group>,
    pub(super) options: ReplicaOptions,
    pub(super) leaders: LeaderCache,
    /// Held while the pool is grown or its plan is changed.
    pub(super) planning: tokio::sync::Mutex<()>,
    pub(super) names_missing: AtomicBool,
    handle: ShardHandle,
    status: watch::Receiver<Status>,
    map: watch::Receiver<Catalog>,
    pool: RwLock<BTreeMap<u32, Replica>>,
    /// `None` once the server is stopping.
    directory: Mutex<Option<Directory>>,
    /// Held while a replica is opened or discarded.
    opening: tokio::sync::Mutex<()>,
}

impl Node {
    /// Locks the directory, and recovers every shard in it.
    pub async fn open(mut options: ReplicaOptions) -> Result<Self, Error> {
        let path = options.data.clone();
        let directory = spawn_blocking(move || Directory::open(&path)).await??;
        options.connections = Some(ConnectionPool::new(options.dialer.clone()));
        let home = Replica::open(directory.clone(), options.clone()).await?;
        let node = Self::around(home, Some(directory.clone()), options)?;
        directory.remove_discarded()?;
        let numbers = directory.shards()?.into_iter().filter(|number| *number > 0);
        try_join_all(numbers.map(|number| node.shards.open(number))).await?;
        Ok(node.start_tasks())
    }

    /// A node that has only shard 0, on this storage and on the caller's runtime, which must have one thread.
    #[cfg(any(test, feature = "simulation"))]
    pub async fn spawn(
        storage: keylane_storage::Storage,
        mut options: ReplicaOptions,
    ) -> Result<Self, Error> {
        options.connections = Some(ConnectionPool::new(options.dialer.clone()));
        Self::around(Replica::spawn(storage, options.clone()).await?, None, options)
    }

    fn around(
        home: Replica,
        directory: Option<Directory>,
        options: ReplicaOptions,
    ) -> Result<Self, Error> {
        let map = home.group.upgrade().ok_or_else(stopping)?.catalog();
        let shards = Arc::new(Shards {
            home: home.group.clone(),
            options,
            leaders: LeaderCache::default(),
            planning: Default::default(),
            names_missing: AtomicBool::new(false),
            handle: home.handle(),
            status: home.status(),
            map,
            pool: RwLock::default(),
            directory: Mutex::new(directory),
            opening: Default::default(),
        });
        Ok(Self { tasks: Vec::new(), shards, home })
    }

    fn start_tasks(mut self) -> Self {
        let [a, b, c] = std::array::from_fn(|_| self.shards());
        let tasks = [
            tokio::spawn(async move { _ = a.keep_house().await }),
            tokio::spawn(async move { planner::run(&b).await }),
            tokio::spawn(async move { names::run(&c).await }),
        ];
        self.tasks = tasks.map(AbortOnDropHandle::new).into();
        self
    }

    /// Shard 0, which also fails when any other does.
    pub fn home(&self) -> &Replica {
        &self.home
    }

    pub fn shards(&self) -> Arc<Shards> {
        self.shards.clone()
    }

    /// Returns once every shard can answer, or has been discarded. For a single server.
    pub async fn ready(&self) -> Result<(), Error> {
        let single = |node: &&Replica| node.is_single();
        let mut shards = vec![self.home.ready()];
        shards.extend(self.shards.pool.read().values().filter(single).map(Replica::ready));
        tokio::select! {
            ready = try_join_all(shards) => ready.map(drop),
            failure = self.home.failed() => Err(failure),
        }
    }

    /// Hands every leadership over, writes checkpoints, and lets go of the directory.
    pub async fn stop(&self) -> Result<(), Error> {
        self.shards.directory.lock().take();
        let _opened = self.shards.opening.lock().await;
        let pool: Vec<_> = self.shards.pool.read().values().map(Replica::stop).collect();
        let (pool, home) = tokio::join!(join_all(pool), self.home.stop());
        home.and(pool.into_iter().collect())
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
    /// This node's copy, which may trail.
    pub fn catalog(&self) -> Catalog {
        self.map.borrow().clone()
    }

    pub fn catalog_changes(&self) -> watch::Receiver<Catalog> {
        self.map.clone()
    }

    pub fn has_pool(&self) -> bool {
        !self.map.borrow().pool.plan.is_empty()
    }

    /// Only shard 0's leader can tell.
    pub async fn current_catalog(&self) -> Result<Catalog, Refusal> {
        self.handle.inspect(|view| Ok(view.ledger.catalog().clone())).await
    }

    /// Only shard 0's leader can.
    pub async fn change_catalog(&self, change: CatalogChange) -> Result<u64, Refusal> {
        self.handle.call(|reply| Request::ChangeCatalog(change, reply)).await
    }

    /// Of shard 0.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    /// Whether this node has no leader, and can get none until more of the cluster's names resolve.
    pub fn awaits_names(&self) -> bool {
        self.names_missing.load(Relaxed)
    }

    pub fn connections(&self) -> &ConnectionPool {
        self.options.connections.as_ref().expect("the host makes them")
    }

    /// This node's replica of shard 0.
    pub fn home(&self) -> Result<Arc<Group>, Refusal> {
        self.home.upgrade().ok_or_else(ShardHandle::stopped)
    }

    /// A partition on this node's replica of its shard, whether that leads or not.
    pub fn local(&self, target: Target) -> Result<LocalShard, Refusal> {
        let found = match target.shard {
            0 => Some((self.handle.clone(), self.home.clone())),
            shard => self.pool.read().get(&shard).map(|it| (it.handle(), it.group.clone())),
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
    pub fn held(&self) -> Vec<Status> {
        self.pool.read().values().map(|node| node.status().borrow().clone()).collect()
    }

    /// The addresses of the cluster's other members.
    pub fn other_nodes(&self) -> Vec<String> {
        let Some(home) = self.home.upgrade() else { return Vec::new() };
        let own = home.address();
        let mut others: Vec<_> = home.members().into_iter().map(|it| it.address).collect();
        others.retain(|address| *address != own);
        others.sort();
        others.dedup();
        others
    }

    /// Whether shard 0 has a queue of this name, as far as this node knows.
    pub async fn is_at_home(&self, queue: &str) -> bool {
        let Some(home) = self.home.upgrade() else { return false };
        home.inspect_ledger(|ledger| ledger.find(queue).is_ok()).await
    }

    /// Who leads a shard and in which term, as this node's replica sees it.
    pub(super) fn view(&self, number: u32) -> Option<(u64, Leader)> {
        let pool = self.pool.read();
        let status = if number == 0 { self.status() } else { pool.get(&number)?.status() };
        let status = status.borrow();
        Some((status.term, status.leader.clone()))
    }

    async fn open(&self, number: u32) -> Result<(), Error> {
        let directory = self.directory.lock().clone().ok_or_else(stopping)?;
        let mut options = self.options.clone();
        options.number = number;
        options.pooled = Some(Pooled { home: self.home.clone(), map: self.map.clone() });
        options.shard.create_on_push = false;
        // A server may hold dozens, and each keeps some segments of disk and a tail of memory in hand.
        options.storage.segment_bytes = options.storage.segment_bytes.min(16 * MIB as u64);
        options.storage.tail_bytes = options.storage.tail_bytes.min(4 * MIB);
        options.storage.salt = fastrand::u32(..);
        options.log_kept /= 4;
        let node = Replica::open(directory, options).await?;
        let (ended, home) = (node.ended(), self.home.clone());
        tokio::spawn(async move {
            if let (Err(error), Some(home)) = (ended.await, home.upgrade()) {
                home.alarm.raise(error);
            }
        });
        let mut pool = self.pool.write();
        self.directory.lock().as_ref().ok_or_else(stopping)?;
        pool.insert(number, node);
        Ok(())
    }

    /// Discards the replicas that are of no more use.
    async fn keep_house(self: Arc<Self>) -> Option<Infallible> {
        let mut map = self.map.clone();
        loop {
            let (pool, own) =
                (map.borrow_and_update().pool.clone(), self.home.upgrade()?.address());
            let (held, mut waiting): (Vec<_>, _) =
                (self.pool.read().keys().copied().collect(), false);
            for number in held {
                let elsewhere = |nodes: &Vec<String>| !nodes.is_empty() && !nodes.contains(&own);
                let unwanted = !own.is_empty() && pool.plan.get(&number).is_some_and(elsewhere);
                // A map that was repaired may have forgotten a shard that was in use.
                let abandoned = match self.group(number).filter(|_| pool.has_abandoned(number)) {
                    Some(group) => group.inspect_ledger(|ledger| ledger.queues().len() == 0).await,
                    None => false,
                };
                if abandoned || (unwanted && self.is_dismissed(number).await) {
                    if let Err(error) = self.discard(number).await {
                        tracing::warn!(shard = number, "cannot discard a replica: {error}");
                    }
                } else {
                    waiting |= unwanted;
                }
            }
            // A leader whose map trails may bring a replica here at any time.
            let pause = if waiting { LEAVE } else { 20 * LEAVE };
            match pool.plan.is_empty() {
                true => map.changed().await.ok()?,
                false => drop(tokio::time::timeout(pause, map.changed()).await),
            }
        }
    }

    /// Whether the shard's leader has committed all that this node's replica knows, and does without it.
    async fn is_dismissed(self: &Arc<Self>, number: u32) -> bool {
        let Some(report) = self.report_on(number).await else { return false };
        let Some(group) = self.group(number) else { return false };
        let committed = report.committed.map(|pb::LogId { term, index }| (term, index));
        !report.nodes.contains(&group.id)
            && group.storage.last().map(|last| (last.term, last.index)) <= committed
    }

    async fn discard(&self, number: u32) -> Result<(), Error> {
        let _turn = self.opening.lock().await;
        let directory = self.directory.lock().clone().ok_or_else(stopping)?;
        let node = self.pool.write().remove(&number);
        spawn_blocking(move || {
            drop(node);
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
        if number == 0 {
            self.home.upgrade()
        } else {
            self.pool.read().get(&number)?.group.upgrade()
        }
    }

    async fn admit(self: Arc<Self>, number: u32) -> Result<Arc<Group>, Error> {
        if let Some(group) = self.group(number).filter(|_| self.directory.lock().is_some()) {
            return Ok(group);
        }
        // A caller that hangs up must not leave a shard's thread running unowned.
        let opened = tokio::spawn(async move {
            let _turn = self.opening.lock().await;
            if self.group(number).is_none() {
                self.open(number).await?;
            }
            self.group(number).filter(|_| self.directory.lock().is_some()).ok_or_else(stopping)
        });
        opened.await?
    }

    fn survey(&self) -> pb::SurveyResponse {
        let mut answer = pb::SurveyResponse::default();
        for status in self.held() {
            let Some(group) = self.group(status.shard) else { continue };
            answer.replicas.push(group.id);
            answer.reports.extend((status.leader == Leader::Here).then(|| group.report()));
        }
        answer
    }
}
