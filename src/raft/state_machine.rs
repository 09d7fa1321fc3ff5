//! Raft's state machine: the shard, and the checkpoints that serve as Raft's snapshots.
//!
//! The shard's lock may be held for a long time. An async task must not block on it or do long work under it, because
//! that would delay Raft's messages. Tasks use [`StateMachine::on_shard_thread`] or [`StateMachine::inspect`].

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{Stream, StreamExt};
use keylane_core::{
    catalog::Catalog,
    ledger::{Frozen, Ledger},
    shard::{self, Shard},
};
use keylane_storage::{Checkpoint, Import, Storage};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OwnedMutexGuard, watch};

use super::{
    clock::Clock,
    convert,
    error::{Error, FatalError},
    executor::Jobs,
    lineage::Lineage,
    types::{Entry, LogId, Membership, SnapshotMeta, StoredMembership, Term, Types},
};

/// The pause after a checkpoint has failed.
const CHECKPOINT_RETRY: Duration = Duration::from_secs(1);
/// How long a task may block its thread while it waits for the shard's lock.
const LOCK_WAIT: Duration = Duration::from_millis(1);
/// How long the task then sleeps before it tries again.
const LOCK_RETRY: Duration = Duration::from_millis(5);
/// The most entries that are applied between two steps of the driver.
const APPLIED_AT_ONCE: usize = 64;

pub type Raft = openraft::Raft<Types, StateMachine>;
pub type Snapshot = openraft::Snapshot<Term, Membership, SnapshotData>;

#[derive(Clone)]
pub struct StateMachine {
    storage: Storage,
    options: shard::Options,
    fatal_error: FatalError,
    pub(super) clock: Clock,
    state: Arc<Mutex<State>>,
    /// Tells the driver that the shard has something to do.
    pub(super) changed: Arc<Notify>,
    /// A copy of the ledger's catalog, for other threads.
    pub(super) catalog: watch::Sender<Catalog>,
    /// A copy of the ledger's version, for other threads.
    version: Arc<AtomicU32>,
    /// Changed only under the shard's lock, but readable without it.
    pub(super) lineage: Arc<Mutex<Lineage>>,
    jobs: Jobs,
    /// Held from freezing the ledger until its checkpoint is written, so that an older checkpoint never replaces a
    /// newer one.
    checkpointing: Arc<tokio::sync::Mutex<()>>,
}

pub(super) struct State {
    pub shard: Shard,
    pub applied: Option<LogId>,
    /// The total size of the batches that were applied since the replica started.
    pub applied_bytes: u64,
    membership: StoredMembership,
    /// The term in which the shard leads.
    leading: Option<u64>,
}

/// A snapshot's contents: a checkpoint, and the payloads of its unfinished events.
pub enum SnapshotData {
    /// The newest checkpoint in this storage.
    Stored(Storage),
    /// A snapshot that the leader has sent, and that is not installed yet.
    Received(Box<Import>),
}

impl StateMachine {
    /// Loads the checkpoint, which blocks the thread.
    pub fn open(
        storage: Storage,
        options: shard::Options,
        fatal_error: FatalError,
        jobs: Jobs,
    ) -> Result<Self, Error> {
        let (state, lineage) = State::load(&storage, &options)?;
        Ok(Self {
            catalog: watch::Sender::new(state.shard.ledger().catalog().clone()),
            version: Arc::new(state.shard.ledger().version().into()),
            state: Arc::new(Mutex::new(state)),
            lineage: Arc::new(Mutex::new(lineage)),
            clock: Clock::start(),
            changed: Arc::default(),
            checkpointing: Arc::default(),
            storage,
            options,
            fatal_error,
            jobs,
        })
    }

    pub(super) fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }

    fn publish(&self, state: &State) {
        self.version.store(state.shard.ledger().version(), Relaxed);
        let catalog = state.shard.ledger().catalog();
        if !catalog.is_same(&self.catalog.borrow()) {
            self.catalog.send_replace(catalog.clone());
        }
    }

    /// Blocks on the shard's lock. Call it only from the driver, or inside [`Self::on_shard_thread`].
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs `work`, which may take long, in the shard's turn. Call it only from the replica's own runtime.
    pub(super) async fn on_shard_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let machine = self.clone();
        self.jobs.run(move || work(&machine)).await
    }

    /// Reads the state from any task. `inspect` must be brief.
    pub(super) async fn inspect<T>(&self, inspect: impl FnOnce(&State) -> T) -> T {
        loop {
            if let Some(state) = self.state.try_lock_for(LOCK_WAIT) {
                return inspect(&state);
            }
            tokio::time::sleep(LOCK_RETRY).await;
        }
    }

    /// Makes the shard the leader for `term`, unless entries of another term have been applied since.
    pub(super) fn lead(&self, term: u64) {
        let mut state = self.state();
        if state.applied.map(convert::term_of) == Some(term) {
            state.leading = Some(term);
            state.shard.lead(self.clock.now(), term);
            self.changed.notify_one();
        }
    }

    /// Makes the shard a follower. If the replica has failed, the shard's callers are told the cause.
    pub(super) fn follow(&self) {
        let mut state = self.state();
        if state.leading.take().is_some() {
            match self.fatal_error.get().or_else(|| self.storage.failure().map(Error::from)) {
                Some(cause) => state.shard.step_down(&cause.to_string()),
                None => state.shard.follow(),
            }
        }
    }

    fn apply_all(&self, entries: Vec<io::Result<EntryResponder<Types>>>) -> io::Result<()> {
        for entry in entries {
            let (entry, responder) = entry?;
            catch_unwind(AssertUnwindSafe(|| self.apply_one(entry)))
                .unwrap_or_else(|_| Err(Error::Internal("applying the log panicked".into())))
                .map_err(|error| self.fatal_error.set(error))?;
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        self.changed.notify_one();
        Ok(())
    }

    fn apply_one(&self, entry: Entry) -> Result<(), Error> {
        if self.state().leading != Some(convert::term_of(entry.log_id)) {
            self.follow();
        }
        let mut state = self.state();
        self.lineage.lock().push(state.applied, &entry);
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(membership) => {
                state.membership = StoredMembership::new(Some(entry.log_id), membership);
            }
            EntryPayload::Normal(proposal) => {
                state.applied_bytes += proposal.0.size() as u64;
                state.shard.committed(self.clock.now(), &proposal.0).map_err(|cause| {
                    Error::Unreadable(format!("entry {} of the log: {cause}", entry.log_id.index))
                })?;
            }
        }
        state.applied = Some(entry.log_id);
        self.publish(&state);
        Ok(())
    }

    /// Freezes a copy of the ledger. [`Checkpointer::write`] then writes it on another thread.
    pub(super) async fn freeze(&self) -> Checkpointer {
        let guard = self.checkpointing.clone().lock_owned().await;
        let freeze = |state: &State| {
            let checkpoint =
                convert::checkpoint(state.applied?, &state.membership, self.lineage.lock().spans());
            Some((checkpoint, state.shard.freeze(), guard))
        };
        let work = self.inspect(freeze).await;
        Checkpointer { machine: self.clone(), work: Mutex::new(work) }
    }

    fn snapshot(&self) -> Result<Option<Snapshot>, Error> {
        let Some(checkpoint) = self.storage.last_checkpoint() else { return Ok(None) };
        let snapshot = SnapshotData::Stored(self.storage.clone());
        Ok(Some(Snapshot { meta: convert::snapshot_meta(checkpoint)?, snapshot }))
    }

    async fn install(&self, data: SnapshotData) -> Result<(), Error> {
        let _guard = self.checkpointing.lock().await;
        let import = match data {
            SnapshotData::Received(import) => *import,
            SnapshotData::Stored(source) => {
                let mut import = self.storage.import()?;
                for chunk in source.export()?.into_iter().flatten() {
                    import.push(chunk?)?;
                }
                import
            }
        };
        self.storage.install(import).await?;
        let options = self.options.clone();
        let (mut loaded, lineage) =
            self.storage.blocking(move |store| State::load(store, &options)).await??;
        tracing::info!("installed a snapshot");
        let replace = move |machine: &Self| {
            machine.follow();
            loaded.applied_bytes = machine.state().applied_bytes;
            machine.publish(&loaded);
            let mut state = machine.state();
            *machine.lineage.lock() = lineage;
            std::mem::replace(&mut *state, loaded)
        };
        let old = self.on_shard_thread(replace).await;
        self.changed.notify_one();
        // Free the old ledger on another thread, because a large one would delay heartbeats.
        Ok(self.storage.blocking(|_| drop(old)).await?)
    }
}

impl State {
    fn load(
        store: &keylane_storage::Store,
        options: &shard::Options,
    ) -> Result<(Self, Lineage), Error> {
        let (meta, lineage, ledger) = match store.read_checkpoint()? {
            None => (SnapshotMeta::default(), Lineage::default(), Ledger::new(options.seed)),
            Some((checkpoint, mut reader)) => {
                let ledger = Ledger::read(&mut reader, options.seed).map_err(|cause| {
                    cause.downcast().map_or_else(
                        |cause| Error::Unreadable(format!("the checkpoint: {cause}")),
                        Error::Storage,
                    )
                })?;
                let spans = convert::term_spans(&checkpoint)?;
                let lineage = Lineage::from_checkpoint(spans, convert::raft_id(checkpoint.last));
                (convert::snapshot_meta(checkpoint)?, lineage, ledger)
            }
        };
        let state = Self {
            shard: Shard::new(options.clone(), ledger),
            applied: meta.last_log_id,
            applied_bytes: 0,
            membership: meta.last_membership,
            leading: None,
        };
        Ok((state, lineage))
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Checkpointer;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok(self.inspect(|state| (state.applied, state.membership.clone())).await)
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut chunks = entries.ready_chunks(APPLIED_AT_ONCE);
        while let Some(chunk) = chunks.next().await {
            self.on_shard_thread(|machine| machine.apply_all(chunk)).await?;
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Checkpointer {
        self.freeze().await
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        self.fatal_error.check(self.install(data).await)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.fatal_error.check(self.snapshot())
    }
}

/// A frozen ledger that is ready to be written as a checkpoint.
pub struct Checkpointer {
    machine: StateMachine,
    /// The mutex is there only because openraft requires a snapshot builder to be `Sync`.
    work: Mutex<Option<(Checkpoint, Frozen, OwnedMutexGuard<()>)>>,
}

impl Checkpointer {
    pub(super) async fn write(&mut self) -> keylane_storage::Result<()> {
        let Some((checkpoint, frozen, _guard)) = self.work.get_mut().take() else { return Ok(()) };
        self.machine.storage.checkpoint(checkpoint, |out, live| frozen.write(out, live)).await
    }
}

impl RaftSnapshotBuilder<Types> for Checkpointer {
    type SnapshotData = SnapshotData;

    /// Returns the previous checkpoint if a new one cannot be written. Nothing is lost, because the log is not purged.
    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        if let Err(error) = self.write().await {
            tracing::warn!("cannot write a checkpoint: {error}");
            tokio::time::sleep(CHECKPOINT_RETRY).await;
        }
        let snapshot = self.machine.fatal_error.check(self.machine.snapshot())?;
        let nothing = SnapshotData::Stored(self.machine.storage.clone());
        Ok(snapshot.unwrap_or(Snapshot { meta: SnapshotMeta::default(), snapshot: nothing }))
    }
}
