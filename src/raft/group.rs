//! What a node's tasks and services share: Raft, and what this node knows beside it.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use keylane_core::{catalog::Catalog, ledger::Ledger};
use keylane_storage::Storage;
use openraft::{LogIdOptionExt, ServerState, async_runtime::WatchReceiver};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    connection_pool::ConnectionPool,
    error::{Alarm, Error},
    executor::Jobs,
    followers::Followers,
    identity,
    log::Log,
    machine::Machine,
    network::Network,
    options::ReplicaOptions,
    types::{self, Metrics, NodeId, Raft},
};

/// How long a leader that gives way waits for what it has proposed, and then for its successor.
const DRAIN: Duration = Duration::from_millis(1000);
const SUCCESSION: Duration = Duration::from_secs(3);

pub struct Group {
    pub id: NodeId,
    pub options: ReplicaOptions,
    pub(super) raft: Raft,
    pub log: Log,
    pub machine: Machine,
    pub storage: Storage,
    pub network: Network,
    pub alarm: Alarm,
    /// The node's own, for work that must outlive a caller.
    pub runtime: tokio::runtime::Handle,
    /// When a leader last reached this node.
    pub heard: Mutex<Option<Instant>>,
    /// The other nodes, while this one leads.
    pub followers: Mutex<Followers>,
    /// The last term in which this node began to give way, and how far it is.
    pub leaving: Mutex<Option<(u64, Leaving)>>,
    /// Held for a change of members or of the leader.
    pub changing: tokio::sync::Mutex<()>,
    /// The disk space that the server's other shards keep free.
    pub reserved_elsewhere: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leaving {
    /// Takes no requests, and answers those that it has taken.
    Draining,
    Resigned,
}

/// A member of a group, as this replica sees it.
pub struct Member {
    /// Empty for a single server.
    pub address: String,
    pub voter: bool,
    /// It is this node, or this node leads and is in touch with it.
    pub answers: bool,
}

impl Group {
    /// Loads the checkpoint, which blocks, and replays what is known to be committed.
    pub async fn start(
        storage: Storage,
        mut options: ReplicaOptions,
        jobs: Jobs,
    ) -> Result<Arc<Self>, Error> {
        options.seeds.sort();
        let alarm = Alarm::default();
        let mut log = Log::open(storage.clone(), alarm.clone())?;
        let machine =
            Machine::open(storage.clone(), options.shard.clone(), alarm.clone())?.with_jobs(jobs);
        // An empty replica of the pool waits for its group, even on a single server.
        let seeded = !options.seeds.is_empty() || (options.number > 0 && storage.last().is_none());
        identity::settle(&mut log, &storage, seeded).await?;

        let (id, config) = (log.identity().node, Arc::new(types::config()));
        let connections = options
            .connections
            .clone()
            .unwrap_or_else(|| ConnectionPool::new(options.dialer.clone()));
        let network = Network::new(log.clone(), options.number, connections);
        let raft = Raft::new(id, config, network.clone(), log.clone(), machine.clone()).await;
        let raft =
            raft.map_err(|cause| alarm.cause().unwrap_or(Error::Internal(cause.to_string())))?;
        let new = !raft.is_initialized().await?;
        if new && !seeded {
            let alone = BTreeMap::from([(id, String::new())]);
            raft.initialize(alone).await.map_err(|cause| Error::Internal(cause.to_string()))?;
        }
        // Everybody else goes by the metrics, which trail Raft's state.
        let members = raft.with_raft_state(|state| *state.membership_state.effective().log_id());
        let members = members.await?;
        let current = |now: &Metrics| *now.membership_config.log_id() >= members;
        let metrics = raft.wait(None).metrics(current, "started").await;
        let metrics = metrics.map_err(|cause| Error::Internal(cause.to_string()))?;
        if is_alone(&metrics) && !new {
            // Nobody else can be elected, so there is no timeout to wait for.
            raft.trigger().elect(false).await?;
        }
        Ok(Arc::new(Self {
            id,
            followers: Mutex::new(Followers::new(options.replica_lag_max)),
            options,
            raft,
            log,
            machine,
            storage,
            network,
            alarm,
            runtime: tokio::runtime::Handle::current(),
            heard: Mutex::default(),
            leaving: Mutex::default(),
            changing: Default::default(),
            reserved_elsewhere: AtomicU64::new(0),
        }))
    }

    pub(super) fn metrics(&self) -> Metrics {
        self.raft.metrics().borrow_watched().clone()
    }

    pub fn members(&self) -> Vec<Member> {
        let members = self.metrics().membership_config;
        let member = |(id, address): (&NodeId, &String)| Member {
            address: address.clone(),
            voter: members.voter_ids().any(|voter| voter == *id),
            answers: self.answers(*id),
        };
        members.nodes().map(member).collect()
    }

    /// Returns a future that completes when the members or the leader next change.
    pub fn members_changed(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.raft.server_metrics();
        drop(changes.borrow_and_update());
        async move {
            if changes.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Reads this replica's ledger, which may be behind the leader's. `inspect` must be brief.
    pub async fn inspect_ledger<T>(&self, inspect: impl FnOnce(&Ledger) -> T) -> T {
        self.machine.inspect(|state| inspect(state.shard.ledger())).await
    }

    /// On shard 0: this replica's copy of the catalog.
    pub fn catalog(&self) -> watch::Receiver<Catalog> {
        self.machine.map.subscribe()
    }

    /// 0 until the replica belongs to a group.
    pub fn cluster_id(&self) -> u64 {
        self.log.identity().cluster
    }

    /// For the log, which names no shard when it means the cluster.
    pub fn pool_number(&self) -> Option<u32> {
        Some(self.options.number).filter(|number| *number > 0)
    }

    /// Empty for a single server, and for a node that is no member.
    pub fn address(&self) -> String {
        let metrics = self.raft.metrics();
        metrics.borrow_watched().membership_config.get_node(&self.id).cloned().unwrap_or_default()
    }

    /// How many more bytes may be appended before pushes are refused.
    pub fn disk_room(&self) -> u64 {
        self.storage.room().saturating_sub(self.reserved_elsewhere.load(Relaxed))
    }

    /// How much longer than usual things may take, because a member is far away.
    pub fn slack(&self) -> Duration {
        self.network.timing.lock().slack()
    }

    /// Whether a member is this node, or is in touch with it as the leader.
    pub fn answers(&self, id: NodeId) -> bool {
        id == self.id || self.followers.lock().get(id).is_some_and(|replica| replica.answers())
    }

    /// Stops serving, once the requests that were taken are answered. `None` if it did not lead.
    pub async fn resign(&self) -> Option<u64> {
        let term = led_term(&self.metrics())?;
        self.leave(term, Leaving::Draining);
        let settled = |now: &Metrics| now.last_applied.index() == now.last_log_index;
        let _ = self.raft.wait(Some(DRAIN + self.slack())).metrics(settled, "drained").await;
        self.leave(term, Leaving::Resigned);
        // At once, since a successor will not wait for this node's mandate to run out.
        self.machine.on_shard_thread(Machine::follow).await;
        Some(term)
    }

    fn leave(&self, term: u64, step: Leaving) {
        let mut leaving = self.leaving.lock();
        if *leaving != Some((term, Leaving::Resigned)) {
            *leaving = Some((term, step));
        }
        self.machine.changed.notify_one();
    }

    /// Resigns in favour of `successor`, and returns the next leader if one is soon known.
    pub async fn hand_over(&self, successor: NodeId) -> Option<NodeId> {
        let term = self.resign().await?;
        self.raft.trigger().transfer_leader(successor).await.ok()?;
        let succeeded = |now: &Metrics| now.current_term > term && now.current_leader.is_some();
        let metrics = self
            .raft
            .wait(Some(SUCCESSION + self.slack()))
            .metrics(succeeded, "succeeded")
            .await
            .ok()?;
        tracing::info!(shard = self.pool_number(), "handed over the leadership");
        metrics.current_leader
    }
}

/// Whether the node is a single server.
pub fn is_alone(metrics: &Metrics) -> bool {
    metrics.membership_config.nodes().map(|(id, _)| *id).eq([metrics.id])
}

/// The term in which Raft has this node as its leader, if it does.
pub fn led_term(metrics: &Metrics) -> Option<u64> {
    (metrics.state == ServerState::Leader).then_some(metrics.current_term)
}
