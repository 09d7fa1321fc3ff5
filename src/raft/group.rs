//! The state that one replica's tasks and gRPC handlers share: its Raft instance, log, state machine and network.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use keylane_core::{catalog::Catalog, ledger::Ledger};
use keylane_storage::Storage;
use openraft::{LogIdOptionExt, async_runtime::WatchReceiver};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    catch_up::CatchUp,
    connection_pool::ConnectionPool,
    convert,
    error::{self, Error, FatalError},
    executor::Jobs,
    followers::Followers,
    identity,
    log::Log,
    network::Network,
    options::ReplicaOptions,
    quiet_state::Quiet,
    state_machine::{Raft, StateMachine},
    types::{self, Metrics, NodeId, is_alone, leader_term},
};

/// How long a leader that steps down waits for its proposals to be applied.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(1000);
/// How long it then waits for the next leader to be elected.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3);

/// What a replica needs from the node that holds it.
pub struct NodeContext {
    pub connections: ConnectionPool,
    /// The node's replica of shard 0, which has the catalog. It is empty for shard 0 itself.
    pub shard_zero: Weak<Group>,
}

impl NodeContext {
    /// Call it on the server's runtime, which will run the connections.
    pub fn for_shard_zero(options: &ReplicaOptions) -> Self {
        Self { connections: ConnectionPool::new(options.dialer.clone()), shard_zero: Weak::new() }
    }
}

/// This node's replica of one Raft group.
pub struct Group {
    pub id: NodeId,
    pub options: ReplicaOptions,
    /// See [`NodeContext::shard_zero`].
    pub shard_zero: Weak<Group>,
    pub(super) raft: Raft,
    pub log: Log,
    pub machine: StateMachine,
    pub storage: Storage,
    pub network: Network,
    pub fatal_error: FatalError,
    /// The replica's runtime, for work that must continue after its caller has gone.
    pub runtime: tokio::runtime::Handle,
    /// When a leader last contacted this replica.
    pub last_contact: Mutex<Option<Instant>>,
    /// Empty unless this replica leads.
    pub followers: Arc<Mutex<Followers>>,
    pub(super) catch_up: Mutex<CatchUp>,
    pub(super) quiet: Quiet,
    /// The last term in which this replica began to step down, and how far it has got.
    pub stepping_down: Mutex<Option<(u64, StepDown)>>,
    /// Held during a change of the members or of the leader.
    pub change_lock: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepDown {
    /// It accepts no new requests, and finishes those that it has accepted.
    Draining,
    Done,
}

/// A member of a group, as this replica sees it.
pub struct Member {
    /// Empty for a single server.
    pub address: String,
    pub voter: bool,
    /// See [`Group::is_reachable`].
    pub reachable: bool,
}

impl Group {
    /// Loads the checkpoint, which blocks the thread, and replays the entries that are known to be committed.
    pub async fn start(
        storage: Storage,
        mut options: ReplicaOptions,
        NodeContext { connections, shard_zero }: NodeContext,
        jobs: Jobs,
    ) -> Result<Arc<Self>, Error> {
        options.seeds.sort();
        let fatal_error = FatalError::default();
        let mut log = Log::open(storage.clone(), fatal_error.clone())?;
        if log.identity().diverged {
            return Err(error::diverged(options.number));
        }
        let machine =
            StateMachine::open(storage.clone(), options.shard.clone(), fatal_error.clone(), jobs)?;
        // An empty replica of the pool waits for its group to be bootstrapped, even on a single server.
        let seeded = !options.seeds.is_empty() || (options.number > 0 && storage.last().is_none());
        identity::ensure(&mut log, &storage, seeded).await?;

        let (id, config) = (log.identity().node, Arc::new(types::config()));
        let network = Network::new(log.clone(), machine.lineage.clone(), &options, connections);
        let saved = storage.read_positions().and_then(|bytes| convert::decode(bytes.into()).ok());
        network.learn_positions(saved);
        let raft = Raft::new(id, config, network.clone(), log.clone(), machine.clone()).await;
        let raft = raft.map_err(|cause| fatal_error.get().unwrap_or(Error::internal(cause)))?;
        let new = !raft.is_initialized().await?;
        if new && !seeded {
            let alone = BTreeMap::from([(id, String::new())]);
            raft.initialize(alone).await.map_err(Error::internal)?;
        }
        // Wait for the metrics to show the stored membership. They lag behind Raft's state, and all other code reads
        // them.
        let members = raft.with_raft_state(|state| *state.membership_state.effective().log_id());
        let members = members.await?;
        let current = |now: &Metrics| *now.membership_config.log_id() >= members;
        let metrics = raft.wait(None).metrics(current, "started").await;
        let metrics = metrics.map_err(Error::internal)?;
        if is_alone(&metrics) && !new {
            // No other node can be elected, so do not wait for an election timeout.
            raft.trigger().elect(false).await?;
        }
        Ok(Arc::new(Self {
            id,
            followers: network.followers.clone(),
            catch_up: Mutex::default(),
            options,
            shard_zero,
            raft,
            log,
            machine,
            storage,
            network,
            fatal_error,
            runtime: tokio::runtime::Handle::current(),
            last_contact: Mutex::default(),
            quiet: Quiet::default(),
            stepping_down: Mutex::default(),
            change_lock: Default::default(),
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
            reachable: self.is_reachable(*id),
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
        self.machine.catalog.subscribe()
    }

    /// 0 until the replica belongs to a group.
    pub fn cluster_id(&self) -> u64 {
        self.log.identity().cluster
    }

    /// The `shard` field of log messages. Shard 0 stands for the whole cluster, so its messages have none.
    pub fn pool_number(&self) -> Option<u32> {
        Some(self.options.number).filter(|number| *number > 0)
    }

    /// This node's address in the group. It is empty on a single server, and if the node is not a member.
    pub fn address(&self) -> String {
        let metrics = self.raft.metrics();
        metrics.borrow_watched().membership_config.get_node(&self.id).cloned().unwrap_or_default()
    }

    /// The time that is added to timeouts because a member is far away: see `timing.rs`.
    pub fn margin(&self) -> Duration {
        self.network.timing.lock().margin()
    }

    /// Whether the member is this replica, or a follower that has recently answered it.
    pub fn is_reachable(&self, id: NodeId) -> bool {
        id == self.id || self.followers.lock().get(id).is_some_and(|it| it.is_reachable())
    }

    /// Finishes the accepted requests and stops serving. Returns the term that it led, or `None` if it did not lead.
    pub async fn step_down(&self) -> Option<u64> {
        let term = leader_term(&self.metrics())?;
        self.set_step_down(term, StepDown::Draining);
        let settled = |now: &Metrics| now.last_applied.index() == now.last_log_index;
        let _ =
            self.raft.wait(Some(DRAIN_TIMEOUT + self.margin())).metrics(settled, "drained").await;
        self.set_step_down(term, StepDown::Done);
        // The shard must stop leading now, because the successor will not wait for this replica's leader lease to end.
        self.machine.on_shard_thread(StateMachine::follow).await;
        Some(term)
    }

    fn set_step_down(&self, term: u64, step: StepDown) {
        let mut stepping_down = self.stepping_down.lock();
        if *stepping_down != Some((term, StepDown::Done)) {
            *stepping_down = Some((term, step));
        }
        self.machine.changed.notify_one();
    }

    /// Steps down and asks `successor` to start an election. Returns the new leader, if one is elected in time.
    pub async fn hand_over(&self, successor: NodeId) -> Option<NodeId> {
        let term = self.step_down().await?;
        self.raft.trigger().transfer_leader(successor).await.ok()?;
        let succeeded = |now: &Metrics| now.current_term > term && now.current_leader.is_some();
        let wait = self.raft.wait(Some(TRANSFER_TIMEOUT + self.margin()));
        let metrics = wait.metrics(succeeded, "succeeded").await.ok()?;
        tracing::info!(shard = self.pool_number(), "handed over the leadership");
        metrics.current_leader
    }
}
