//! The loop that runs a shard: it brings it requests, payloads and the time, tells it whether it
//! leads, and carries out its effects. Committed batches reach it through [`super::Machine`].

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
    budget::{Claim, Usage},
    error::Error,
    group::{Group, Leaving, is_alone, led_term},
    proposer::Proposer,
    retention::Retention,
    status::{Leader, Status},
    types::{Metrics, SILENCE, Watch},
    versions,
};

/// How often checkpoints and purges are considered. This is an idle driver's only timer.
const CHORES: Duration = Duration::from_millis(250);
/// The same for a single server whose log is resting.
const RESTING_CHORES: Duration = Duration::from_secs(4);
/// Requests in one round, so that commits and heartbeats get their turn.
const ROUND: usize = 256;

type Fetched = (u64, Vec<Result<Bytes, Damage>>);

pub struct Driver {
    group: Arc<Group>,
    metrics: Watch<Metrics>,
    requests: mpsc::Receiver<Request>,
    /// The shard bounds the fetches that it has out.
    fetched: (mpsc::UnboundedSender<Fetched>, mpsc::UnboundedReceiver<Fetched>),
    status: watch::Sender<Status>,
    proposer: Option<Proposer>,
    /// Requests wait in their channel, because the shard is about to serve or about to stop.
    holding: bool,
    retention: Retention,
    next_chores: Instant,
    resting: bool,
    claim: Claim,
    /// The ledger's memory, and the entry through which that was counted.
    memory: (u64, Option<u64>),
    /// The term that Raft has this node lead, and since when.
    elected: (Option<u64>, Instant),
    /// `None` on a simulated disk.
    directory: Option<Directory>,
    /// What the directory has been marked with.
    version: u32,
}

impl Driver {
    pub fn new(
        group: Arc<Group>,
        requests: mpsc::Receiver<Request>,
        status: watch::Sender<Status>,
        directory: Option<Directory>,
    ) -> Self {
        Self {
            metrics: group.raft.metrics(),
            retention: Retention::new(group.options.log_kept),
            claim: group.options.budget.claim(),
            memory: (0, None),
            elected: (None, Instant::now()),
            directory,
            version: versions::FIRST,
            group,
            requests,
            fetched: mpsc::unbounded_channel(),
            status,
            proposer: None,
            holding: true,
            next_chores: Instant::now(),
            resting: false,
        }
    }

    pub async fn run(mut self) -> Result<Infallible, Error> {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            let (request, fetched) = self.wait(timer.as_mut()).await?;
            self.heed_raft()?;
            self.heed_versions();
            self.step(request, fetched);
            self.publish();
            let roused = self.resting && !self.group.storage.is_idle();
            if roused || Instant::now() >= self.next_chores {
                self.do_chores().await?;
            }
        }
    }

    /// Waits for anything to happen, and returns the input that did, if it was one.
    async fn wait(
        &mut self,
        mut timer: std::pin::Pin<&mut Sleep>,
    ) -> Result<(Option<Request>, Option<Fetched>), Error> {
        let machine = &self.group.machine;
        let (open, wake) = {
            let shard = &machine.state().shard;
            (!self.holding && shard.has_room(), shard.next_wake())
        };
        let wake = wake.map_or(self.next_chores, |wake| {
            machine.clock.instant(wake.min(machine.clock.time(self.next_chores)))
        });
        // Timers are rounded up to a millisecond, which work that is due must not wait for.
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

    /// Begins or ends the proposer, and passes the proof of leadership on.
    fn heed_raft(&mut self) -> Result<(), Error> {
        let (group, metrics) = (&self.group, self.metrics.borrow_and_update());
        metrics.running_state.clone()?;
        group.followers.lock().observe(&metrics);

        let (now, clock) = (Instant::now(), group.machine.clock);
        let (alone, led) = (is_alone(&metrics), led_term(&metrics));
        let sole_voter = metrics.membership_config.voter_ids().eq([group.id]);
        let answered = metrics.last_quorum_acked.and_then(|at| now.checked_sub(at.elapsed()));
        let backed = sole_voter || answered.is_some_and(|at| now < at + SILENCE + group.slack());
        let leaving = group.leaving.lock().filter(|(term, _)| *term == metrics.current_term);
        let leaving = leaving.map(|(_, step)| step);
        // A leader that has been removed is handed over by Raft, whatever its mandate.
        let staying = leaving != Some(Leaving::Resigned)
            && metrics.membership_config.get_node(&group.id).is_some();
        let synced = metrics.replication.as_ref().and_then(|nodes| nodes.get(&group.id)?.index());
        // Raft cannot go on while its metrics are borrowed, and the shard may take long.
        drop(metrics);

        let term = led.filter(|_| backed && staying);
        if self.proposer.as_ref().map(|proposer| proposer.term) != term {
            // The old one ends before the new one begins.
            self.proposer = None;
            self.proposer = term.map(|term| Proposer::begin(group.clone(), term));
        }
        if self.elected.0 != led {
            self.elected = (led, now);
        }
        let last_backed = answered.unwrap_or(self.elected.1);
        let unanswered = Some(now - last_backed).filter(|_| led.is_some() && !sole_voter);
        // A single server has no use for heartbeats, which would keep it from idling.
        self.set_timers(!(alone && term.is_some()), unanswered.unwrap_or_default());

        let shard = &mut group.machine.state().shard;
        if let Some(proposer) = &self.proposer {
            shard.progress(proposer.progress(synced));
            let proven = answered.map(|at| group.network.timing.lock().mandate(group.id, at));
            let proven = proven.map_or(Time::ZERO, |until| clock.time(until));
            shard.set_leader_lease(if sole_voter { Time::MAX } else { proven });
        }
        self.holding = match leaving {
            Some(step) => step == Leaving::Draining,
            None => !shard.is_serving() && (term.is_some() || alone),
        };
        Ok(())
    }

    /// `unanswered` is for how long this node has led without hearing from a majority.
    fn set_timers(&self, heartbeats: bool, unanswered: Duration) {
        let (timers, mut timing) =
            (self.group.raft.runtime_config(), self.group.network.timing.lock());
        timing.unanswered_for(unanswered);
        // Setting either wakes Raft, even to the same value.
        if timers.is_tick_enabled() != heartbeats {
            timers.tick(heartbeats);
        }
        if timers.is_elect_enabled() != timing.may_campaign() {
            timers.elect(timing.may_campaign());
        }
    }

    /// Until the shard has this node's version, tells it how far the members would let it rise.
    fn heed_versions(&mut self) {
        let (group, version) = (&self.group, self.group.machine.version());
        if version < VERSION && self.proposer.is_some() {
            let members = self.metrics.borrow_watched().membership_config.clone();
            let (mut lowest, mut outdated) =
                group.network.versions.lock().lowest(group.id, members.membership());
            // Any node may be given a replica, so a shard of the pool waits for the whole cluster.
            if let Some(pooled) = &group.options.pooled {
                let cluster = pooled.home.upgrade().map_or(version, |home| home.machine.version());
                lowest = lowest.min(cluster);
                if cluster < VERSION && outdated.is_empty() {
                    outdated.push("the older nodes in `keylane cluster status`".into());
                }
            }
            group.machine.state().shard.set_members_version(lowest, outdated);
        }
        // An older release then refuses the directory at once. It would stop at the first new record anyway.
        if std::mem::replace(&mut self.version, version) < version
            && let Some(Err(error)) = self.directory.as_ref().map(|it| it.raise_format(version))
        {
            tracing::warn!("cannot mark the data directory as version {version}: {error}");
        }
    }

    fn step(&mut self, mut request: Option<Request>, mut fetched: Option<Fetched>) {
        let (group, now) = (&self.group, self.group.machine.clock.now());
        let shard = &mut group.machine.state().shard;
        shard.set_disk_room(group.disk_room());
        while let Some((ticket, bodies)) = fetched.take().or_else(|| self.fetched.1.try_recv().ok())
        {
            shard.fetched(now, ticket, bodies);
        }
        for _ in 0..ROUND {
            let open = !self.holding && shard.has_room();
            let next = request.take().or_else(|| open.then(|| self.requests.try_recv().ok())?);
            let Some(next) = next else { break };
            shard.request(now, next);
        }

        let effects = shard.step(now);
        if let Some(proposer) = &self.proposer {
            effects.proposals.into_iter().for_each(|batch| proposer.propose(batch));
        }
        if !effects.garbage.is_empty() {
            tokio::task::spawn_blocking(|| drop(effects.garbage));
        }
        for fetch in effects.fetches {
            let done = self.fetched.0.clone();
            group.storage.fetch(fetch.ids, move |bodies| _ = done.send((fetch.ticket, bodies)));
        }
        if let Some(notes) = &group.options.notes {
            effects.notes.into_iter().for_each(|note| _ = notes.try_send(note));
        }
    }

    fn publish(&self) {
        let (group, metrics) = (&self.group, self.metrics.borrow_watched());
        let serving = group.machine.state().shard.is_serving() && !self.holding;
        let status = Status::of(group, &metrics, serving, self.proposer.is_some());
        self.status.send_if_modified(|old| {
            if old.leader != status.leader && !is_alone(&metrics) {
                status.log();
            }
            std::mem::replace(old, status.clone()) != status
        });
    }

    /// Tells the server's other shards what this one takes, and leaves them what they do.
    fn share(&mut self) {
        let (group, mut state) = (&self.group, self.group.machine.state());
        if self.memory.1 != state.applied.index() {
            let memory = state.shard.ledger().queues().map(|queue| queue.memory()).sum();
            self.memory = (memory, state.applied.index());
        }
        let reserve = group.storage.usage().reserve_bytes;
        let shards = u64::from(self.proposer.is_some() && state.shard.live_bytes() > 0);
        let others = self.claim.update(Usage { shards, memory: self.memory.0, reserve });
        group.reserved_elsewhere.store(others.reserve, Relaxed);
        let whole = &group.options.shard;
        let cache = whole.cache_bytes / (others.shards + 1);
        state.shard.set_memory(whole.memory_budget.saturating_sub(others.memory), cache);
    }

    async fn do_chores(&mut self) -> Result<(), Error> {
        self.resting = self.group.storage.is_idle() && is_alone(&self.group.metrics());
        self.next_chores = Instant::now() + if self.resting { RESTING_CHORES } else { CHORES };
        self.share();
        let (group, metrics) = (&self.group, self.group.metrics());
        let others = metrics.membership_config.nodes().filter(|(id, _)| **id != group.id);
        let slack = others.map(|(_, address)| group.network.connections.slack(address)).max();
        group.network.timing.lock().set_slack(slack.unwrap_or_default());
        if let Some(failure) = group.storage.failure() {
            return Err(failure.into());
        }
        let live = {
            let state = group.machine.state();
            self.retention.mark(state.applied.index(), state.applied_bytes);
            state.shard.live_bytes()
        };
        // Raft purges only as far as a checkpoint that it knows of, and a backup's it does not.
        let unknown =
            group.storage.last_checkpoint().map(|it| it.last.index) > metrics.snapshot.index();
        if unknown || group.storage.checkpoint_due(live) {
            group.raft.trigger().snapshot().await?;
        }
        let spare = if is_alone(&metrics) || group.storage.is_full() {
            Some(u64::MAX)
        } else {
            self.retention.spare(group.followers.lock().needs(), live)
        };
        if let Some(index) = spare.min(metrics.snapshot.index())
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
