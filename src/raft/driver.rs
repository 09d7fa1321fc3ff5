//! The loop that runs a shard. It passes requests, fetched payloads and the time to the shard, tells it whether it
//! leads, and carries out its effects. Committed batches reach the shard through `state_machine.rs`.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use keylane_core::{
    ledger::{Time, VERSION},
    shard::Request,
};
use keylane_storage::{Damage, Directory};
use openraft::{Instant as _, LogIdOptionExt, async_runtime::WatchReceiver};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, Sleep},
};

use super::{
    budget::{Share, Usage},
    error::Error,
    group::{Group, StepDown},
    options::Freight,
    proposer::Proposer,
    request_groups::Requests,
    retention::Retention,
    status::{Leader, Status},
    types::{CONTACT_TIMEOUT, Metrics, Watch, is_alone, leader_term},
    versions,
};

/// How often the driver considers a checkpoint and a purge of the log.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(250);
/// Replaces [`MAINTENANCE_INTERVAL`] if the log is idle, and the group is quiet or has one member.
const IDLE_MAINTENANCE_INTERVAL: Duration = Duration::from_secs(4);

/// A fetch's ticket, and the payloads that storage has read for it.
type Fetched = (u64, Vec<Result<Bytes, Damage>>);

pub struct Driver {
    group: Arc<Group>,
    metrics: Watch<Metrics>,
    requests: Requests,
    /// Needs no bound, because the shard limits its outstanding fetches.
    fetched: (mpsc::UnboundedSender<Fetched>, mpsc::UnboundedReceiver<Fetched>),
    status: watch::Sender<Status>,
    /// Exists while this replica acts as the leader.
    proposer: Option<Proposer>,
    /// If set, requests stay in their channel, because the shard is about to start or stop serving.
    holding_requests: bool,
    retention: Retention,
    next_maintenance: Instant,
    /// When to turn Raft's election timer back on.
    next_campaign: Option<Instant>,
    idle: bool,
    budget_share: Share,
    /// The ledger's memory use, and the log index at which it was measured.
    memory: (u64, Option<u64>),
    /// The term in which this replica is Raft's leader, and since when.
    elected: (Option<u64>, Instant),
    /// `None` on a simulated disk.
    directory: Option<Directory>,
    /// The format version that the directory has been marked with.
    version: u32,
}

impl Driver {
    pub fn new(
        group: Arc<Group>,
        requests: Requests,
        status: watch::Sender<Status>,
        directory: Option<Directory>,
    ) -> Self {
        Self {
            metrics: group.raft.metrics(),
            retention: Retention::new(group.options.log_kept),
            budget_share: group.options.budget.share(),
            memory: (0, None),
            elected: (None, Instant::now()),
            directory,
            version: versions::FIRST,
            group,
            requests,
            fetched: mpsc::unbounded_channel(),
            status,
            proposer: None,
            holding_requests: true,
            next_maintenance: Instant::now(),
            next_campaign: None,
            idle: false,
        }
    }

    pub async fn run(mut self) -> Result<Infallible, Error> {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            let (request, fetched) = self.wait(timer.as_mut()).await?;
            self.follow_raft_state()?;
            self.update_versions();
            self.step(request, fetched);
            self.publish_status();
            let no_longer_idle = self.idle && !self.is_idle();
            if no_longer_idle || Instant::now() >= self.next_maintenance {
                self.run_maintenance().await?;
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.group.storage.is_idle()
            && (self.group.is_quiet() || is_alone(&self.metrics.borrow_watched()))
    }

    /// Waits until there is something to do. Returns the request or the completed fetch, if that was the cause.
    async fn wait(
        &mut self,
        mut timer: std::pin::Pin<&mut Sleep>,
    ) -> Result<(Option<Request>, Option<Fetched>), Error> {
        let machine = &self.group.machine;
        let (open, wake) = {
            let shard = &machine.state().shard;
            (!self.holding_requests && shard.has_room(), shard.next_wake())
        };
        let latest = self.next_campaign.unwrap_or(self.next_maintenance).min(self.next_maintenance);
        let wake =
            wake.map_or(latest, |wake| machine.clock.instant(wake.min(machine.clock.time(latest))));
        // Tokio rounds timers up to a millisecond, and work that is already due must not wait for that.
        let due = wake <= Instant::now();
        if !due && timer.deadline() != wake {
            timer.as_mut().reset(wake);
        }
        let proposer = async { Some(self.proposer.as_mut()?.run().await) };
        tokio::select! {
            biased;
            Some(error) = proposer => return Err(error),
            Some(request) = self.requests.recv(), if open => return Ok((Some(request), None)),
            Some(fetched) = self.fetched.1.recv() => return Ok((None, Some(fetched))),
            () = machine.changed.notified() => {}
            changed = self.metrics.changed() => {
                changed.map_err(|_| Error::Internal("Raft has stopped".into()))?;
            }
            () = tokio::task::yield_now(), if due => {}
            () = timer, if !due => {}
        }
        Ok((None, None))
    }

    /// Starts or stops the proposer as Raft's state changes, and renews the shard's leader lease.
    fn follow_raft_state(&mut self) -> Result<(), Error> {
        let (group, metrics) = (&self.group, self.metrics.borrow_and_update());
        metrics.running_state.clone()?;
        group.followers.lock().observe(&metrics);
        let unsent = group.followers.lock().first_needed().unwrap_or(u64::MAX);
        group.storage.set_first_needed(unsent.min(metrics.last_applied.next_index()));

        let (now, clock) = (Instant::now(), group.machine.clock);
        let (alone, leader_in) = (is_alone(&metrics), leader_term(&metrics));
        let sole_voter = metrics.membership_config.voter_ids().eq([group.id]);
        group.log.records_commits.store(leader_in.is_some() && !sole_voter, Relaxed);
        let quorum_acked = metrics.last_quorum_acked.and_then(|at| now.checked_sub(at.elapsed()));
        let quorum_acked = quorum_acked.max(group.followers.lock().all_accepted());
        let has_quorum = sole_voter
            || quorum_acked.is_some_and(|at| now < at + CONTACT_TIMEOUT + group.margin());
        let stepping_down =
            group.stepping_down.lock().filter(|(term, _)| *term == metrics.current_term);
        let stepping_down = stepping_down.map(|(_, step)| step);
        // When a leader is removed from the group, Raft transfers its leadership without waiting for its lease to end.
        let staying = stepping_down != Some(StepDown::Done)
            && metrics.membership_config.get_node(&group.id).is_some();
        let synced = metrics.replication.as_ref().and_then(|nodes| nodes.get(&group.id)?.index());
        let term = leader_in.filter(|_| has_quorum && staying);
        group.update_quiet(&metrics, term.is_some() && stepping_down.is_none());
        // Raft is blocked while its metrics are borrowed, and the calls to the shard below may take a long time.
        drop(metrics);

        if self.proposer.as_ref().map(|proposer| proposer.term) != term {
            // Drop the old proposer first, because that makes the shard a follower.
            self.proposer = None;
            self.proposer = term.map(|term| Proposer::start(group.clone(), term));
        }
        if self.elected.0 != leader_in {
            self.elected = (leader_in, now);
        }
        let last_quorum = quorum_acked.unwrap_or(self.elected.1);
        let unanswered = Some(now - last_quorum).filter(|_| leader_in.is_some() && !sole_voter);
        // A single server and a quiet group need no heartbeats, which would keep waking them.
        let quiet = group.is_quiet();
        let heartbeats = term.is_none() || !(alone || quiet);
        let next_campaign = self.set_timers(heartbeats, unanswered.unwrap_or_default());
        self.next_campaign = next_campaign.filter(|_| !quiet);

        let shard = &mut group.machine.state().shard;
        if let Some(proposer) = &self.proposer {
            shard.progress(proposer.progress(synced));
            let lease_end =
                quorum_acked.map(|at| group.network.timing.lock().leader_lease_end(group.id, at));
            let lease_end = lease_end.map_or(Time::ZERO, |until| clock.time(until));
            shard.set_leader_lease(if sole_voter { Time::MAX } else { lease_end });
        }
        self.holding_requests = match stepping_down {
            Some(step) => step == StepDown::Draining,
            None => !shard.is_serving() && (term.is_some() || alone),
        };
        Ok(())
    }

    /// Turns Raft's heartbeat and election timers on or off. `unanswered` is how long this replica has led without
    /// hearing from a majority. If elections are off, returns until when.
    fn set_timers(&self, heartbeats: bool, unanswered: Duration) -> Option<Instant> {
        let (timers, mut timing) =
            (self.group.raft.runtime_config(), self.group.network.timing.lock());
        timing.set_time_without_quorum(unanswered);
        // Setting a timer wakes Raft even if the value is unchanged, so compare first.
        if timers.is_tick_enabled() != heartbeats {
            timers.tick(heartbeats);
        }
        let next_campaign = timing.next_campaign();
        if timers.is_elect_enabled() != next_campaign.is_none() {
            timers.elect(next_campaign.is_none());
        }
        next_campaign
    }

    /// Tells the shard which version all members support, until the shard has reached this release's version.
    fn update_versions(&mut self) {
        let (group, version) = (&self.group, self.group.machine.version());
        if version < VERSION && self.proposer.is_some() {
            let members = self.metrics.borrow_watched().membership_config.clone();
            let (mut lowest, mut outdated) =
                group.network.versions.lock().lowest(group.id, members.membership());
            // A shard of the pool may be moved to any node, so it waits until the whole cluster is upgraded.
            if group.options.number > 0 {
                let cluster = group.shard_zero.upgrade().map_or(version, |it| it.machine.version());
                lowest = lowest.min(cluster);
                if cluster < VERSION && outdated.is_empty() {
                    outdated.push("the older nodes in `keylane cluster status`".into());
                }
            }
            group.machine.state().shard.set_members_version(lowest, outdated);
        }
        // Mark the directory, so that an older release refuses it at once instead of failing on the first new record.
        if std::mem::replace(&mut self.version, version) < version
            && let Some(Err(error)) = self.directory.as_ref().map(|it| it.raise_format(version))
        {
            tracing::warn!("cannot mark the data directory as version {version}: {error}");
        }
    }

    /// Runs one step of the shard with a group of requests and all fetched payloads, and carries out its effects.
    fn step(&mut self, mut request: Option<Request>, mut fetched: Option<Fetched>) {
        let (group, now) = (&self.group, self.group.machine.clock.now());
        let shard = &mut group.machine.state().shard;
        shard.set_disk_room(group.storage.room());
        while let Some((ticket, bodies)) = fetched.take().or_else(|| self.fetched.1.try_recv().ok())
        {
            shard.fetched(now, ticket, bodies);
        }
        while let Some(next) = request.take() {
            shard.request(now, next);
            if !self.holding_requests && shard.has_room() {
                request = self.requests.next_in_group();
            }
        }

        let effects = shard.step(now);
        if let Some(proposer) = &self.proposer {
            effects.proposals.into_iter().for_each(|batch| proposer.propose(batch));
        }
        // A simulated replica has no directory. It drops its garbage here, because with a real thread a seed would
        // not replay.
        if !effects.garbage.is_empty() && self.directory.is_some() {
            tokio::task::spawn_blocking(|| drop(effects.garbage));
        }
        for fetch in effects.fetches {
            let done = self.fetched.0.clone();
            group.storage.fetch(fetch.ids, move |bodies| _ = done.send((fetch.ticket, bodies)));
        }
        if let Some(notes) = &group.options.notes {
            effects.notes.into_iter().for_each(|note| _ = notes.try_send(note));
        }
        if let Some(envelopes) = &group.options.envelopes {
            effects.envelopes.into_iter().for_each(|envelope| _ = envelopes.try_send(envelope));
        }
        if let Some(freight) = &group.options.freight {
            let transfers = effects.transfers.into_iter().map(Freight::Transfer);
            let all = transfers.chain(effects.shipments.into_iter().map(Freight::Shipment));
            all.for_each(|it| _ = freight.send((group.options.number, it)));
        }
    }

    fn publish_status(&self) {
        let (group, metrics) = (&self.group, self.metrics.borrow_watched());
        let serving = group.machine.state().shard.is_serving() && !self.holding_requests;
        let status = Status::of(group, &metrics, serving, self.proposer.is_some());
        self.status.send_if_modified(|old| {
            if old.leader != status.leader && !is_alone(&metrics) {
                status.log();
            }
            std::mem::replace(old, status.clone()) != status
        });
    }

    /// Reports this shard's usage to the node's budget, and limits the shard to what the other shards leave.
    fn update_budget(&mut self) {
        let (group, mut state) = (&self.group, self.group.machine.state());
        if self.memory.1 != state.applied.index() {
            let memory = state.shard.ledger().queues().map(|queue| queue.memory()).sum();
            self.memory = (memory, state.applied.index());
        }
        let reserve = group.storage.reserve_bytes();
        let shards = u64::from(self.proposer.is_some() && state.shard.live_bytes() > 0);
        let others = self.budget_share.update(Usage { shards, memory: self.memory.0, reserve });
        group.storage.set_reserved_elsewhere(others.reserve);
        let total = &group.options.shard;
        let cache = total.cache_bytes / (others.shards + 1);
        state.shard.set_memory(total.memory_budget.saturating_sub(others.memory), cache);
        // The cache keeps a push until its last event is sent, so it overflows at a backlog of about half its size.
        // Switching earlier lets the bodies that bypassed the page cache be sent before that.
        group.storage.set_expects_reads(state.shard.live_bytes() > cache / 4);
    }

    /// Updates the budget, the positions and the latency margin, and starts a checkpoint or a purge of the log if one is due.
    async fn run_maintenance(&mut self) -> Result<(), Error> {
        self.idle = self.is_idle();
        self.next_maintenance = Instant::now()
            + if self.idle { IDLE_MAINTENANCE_INTERVAL } else { MAINTENANCE_INTERVAL };
        self.update_budget();
        let (group, metrics) = (&self.group, self.group.metrics());
        group.update_positions(&metrics);
        let others = metrics.membership_config.nodes().filter(|(id, _)| **id != group.id);
        let margin = others.map(|(_, address)| group.network.connections.margin(address)).max();
        group.network.timing.lock().set_margin(margin.unwrap_or_default());
        if let Some(failure) = group.storage.failure() {
            return Err(failure.into());
        }
        let live = {
            let state = group.machine.state();
            self.retention.record(state.applied.index(), state.applied_bytes);
            state.shard.live_bytes()
        };
        // Raft purges only up to a checkpoint that it knows of, and it is not told of those that backups write.
        let unknown =
            group.storage.last_checkpoint().map(|it| it.last.index) > metrics.snapshot.index();
        if unknown || group.storage.checkpoint_due(live) {
            group.raft.trigger().snapshot().await?;
        }
        let purgeable = if is_alone(&metrics) || group.storage.is_full() {
            Some(u64::MAX)
        } else {
            self.retention.purgeable(group.followers.lock().first_needed(), live)
        };
        if let Some(index) = purgeable.min(metrics.snapshot.index())
            && Some(index) > metrics.purged.index()
        {
            group.raft.trigger().purge_log(index).await?;
        }
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let leader = Leader::Unknown("this node is stopping");
        self.status.send_modify(|status| (status.ready, status.leader) = (false, leader));
    }
}
