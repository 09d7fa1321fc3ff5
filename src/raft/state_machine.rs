//! Raft's state machine: the shard, and the checkpoints that serve as Raft's snapshots.
//!
//! The shard's lock may be held for long, so no task of a runtime waits for it, or does long work under it: that
//! would hold up Raft's messages. Tasks use [`Machine::on_shard_thread`] and [`Machine::inspect`].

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
    error::{Alarm, Error},
    executor::Jobs,
    types::{Entry, LogId, Snapshot, SnapshotMeta, StoredMembership, Types},
};

/// The rest after a checkpoint that failed.
const CHECKPOINT_RETRY: Duration = Duration::from_secs(1);
/// How long a task may block its thread for the shard's lock, and how long it then sleeps before it tries again.
const LOCK_WAIT: Duration = Duration::from_millis(1);
const LOCK_RETRY: Duration = Duration::from_millis(5);
/// The most entries that are applied between two rounds of the driver.
const APPLIED_AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct Machine {
    storage: Storage,
    options: shard::Options,
    alarm: Alarm,
    pub(super) clock: Clock,
    state: Arc<Mutex<State>>,
    /// Tells the driver that the shard has something to do.
    pub(super) changed: Arc<Notify>,
    /// The ledger's map, for other threads.
    pub(super) map: watch::Sender<Catalog>,
    /// The ledger's version, likewise.
    version: Arc<AtomicU32>,
    jobs: Jobs,
    /// Held from freezing to writing, so that no checkpoint can replace a later one.
    checkpointing: Arc<tokio::sync::Mutex<()>>,
}

pub(super) struct State {
    pub shard: Shard,
    pub applied: Option<LogId>,
    /// The size of all that was applied since the node started.
    pub applied_bytes: u64,
    membership: StoredMembership,
    /// The term in which the shard leads.
    leading: Option<u64>,
}

/// A checkpoint, with the payloads that are live in it.
pub enum Image {
    /// Whichever is the newest in this storage.
    Stored(Storage),
    Arrived(Box<Import>),
}

impl Machine {
    /// Loads the checkpoint, which blocks.
    pub fn open(storage: Storage, options: shard::Options, alarm: Alarm) -> Result<Self, Error> {
        let state = Arc::new(Mutex::new(State::load(&storage, &options)?));
        let (changed, checkpointing) = Default::default();
        let (clock, map) =
            (Clock::start(), watch::Sender::new(state.lock().shard.ledger().catalog().clone()));
        let version = Arc::new(state.lock().shard.ledger().version().into());
        let jobs = Jobs::default();
        Ok(Self {
            storage,
            options,
            alarm,
            clock,
            state,
            changed,
            map,
            version,
            jobs,
            checkpointing,
        })
    }

    pub(super) fn with_jobs(self, jobs: Jobs) -> Self {
        Self { jobs, ..self }
    }

    pub(super) fn version(&self) -> u32 {
        self.version.load(Relaxed)
    }

    fn publish(&self, state: &State) {
        self.version.store(state.shard.ledger().version(), Relaxed);
        let map = state.shard.ledger().catalog();
        if !map.is_same(&self.map.borrow()) {
            self.map.send_replace(map.clone());
        }
    }

    /// Only for the driver, and within [`Self::on_shard_thread`].
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// For work that may take long, from a task of the node's own runtime.
    pub(super) async fn on_shard_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let machine = self.clone();
        self.jobs.run(move || work(&machine)).await
    }

    /// For a quick look, from any task.
    pub(super) async fn inspect<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        loop {
            if let Some(state) = self.state.try_lock_for(LOCK_WAIT) {
                return look(&state);
            }
            tokio::time::sleep(LOCK_RETRY).await;
        }
    }

    /// Does nothing if another leader's entries have been applied since.
    pub(super) fn lead(&self, term: u64) {
        let mut state = self.state();
        if state.applied.map(convert::term_of) == Some(term) {
            state.leading = Some(term);
            state.shard.lead(self.clock.now(), term);
            self.changed.notify_one();
        }
    }

    pub(super) fn follow(&self) {
        let mut state = self.state();
        if state.leading.take().is_some() {
            match self.alarm.cause().or_else(|| self.storage.failure().map(Error::from)) {
                Some(cause) => state.shard.step_down(&cause.to_string()),
                None => state.shard.follow(self.clock.now()),
            }
        }
    }

    fn apply_all(&self, entries: Vec<io::Result<EntryResponder<Types>>>) -> io::Result<()> {
        for entry in entries {
            let (entry, responder) = entry?;
            catch_unwind(AssertUnwindSafe(|| self.apply_one(entry)))
                .unwrap_or_else(|_| Err(Error::Internal("applying the log panicked".into())))
                .map_err(|error| self.alarm.raise(error))?;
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

    /// Freezes the ledger as it stands. The rest of a checkpoint is done on another thread.
    pub(super) async fn freeze(&self) -> Checkpointer {
        let turn = self.checkpointing.clone().lock_owned().await;
        let freeze = |state: &State| {
            Some((
                convert::checkpoint(state.applied?, &state.membership),
                state.shard.freeze(),
                turn,
            ))
        };
        let work = self.inspect(freeze).await;
        Checkpointer { machine: self.clone(), work: Mutex::new(work) }
    }

    fn snapshot(&self) -> Result<Option<Snapshot>, Error> {
        let Some(checkpoint) = self.storage.last_checkpoint() else { return Ok(None) };
        let snapshot = Image::Stored(self.storage.clone());
        Ok(Some(Snapshot { meta: convert::snapshot_meta(checkpoint)?, snapshot }))
    }

    async fn install(&self, image: Image) -> Result<(), Error> {
        let _turn = self.checkpointing.lock().await;
        let import = match image {
            Image::Arrived(import) => *import,
            Image::Stored(source) => {
                let mut import = self.storage.import()?;
                for chunk in source.export()?.into_iter().flatten() {
                    import.push(chunk?)?;
                }
                import
            }
        };
        self.storage.install(import).await?;
        let options = self.options.clone();
        let mut loaded = self.storage.blocking(move |store| State::load(store, &options)).await??;
        tracing::info!("installed a snapshot");
        let replace = move |machine: &Self| {
            machine.follow();
            loaded.applied_bytes = machine.state().applied_bytes;
            machine.publish(&loaded);
            std::mem::replace(&mut *machine.state(), loaded)
        };
        let old = self.on_shard_thread(replace).await;
        self.changed.notify_one();
        // Freeing a large ledger would hold up heartbeats.
        Ok(self.storage.blocking(|_| drop(old)).await?)
    }
}

impl State {
    fn load(store: &keylane_storage::Store, options: &shard::Options) -> Result<Self, Error> {
        let (meta, ledger) = match store.read_checkpoint()? {
            None => (SnapshotMeta::default(), Ledger::new(options.seed)),
            Some((checkpoint, mut reader)) => {
                let ledger = Ledger::read(&mut reader, options.seed).map_err(|cause| {
                    cause.downcast().map_or_else(
                        |cause| Error::Unreadable(format!("the checkpoint: {cause}")),
                        Error::Storage,
                    )
                })?;
                (convert::snapshot_meta(checkpoint)?, ledger)
            }
        };
        Ok(Self {
            shard: Shard::new(options.clone(), ledger),
            applied: meta.last_log_id,
            applied_bytes: 0,
            membership: meta.last_membership,
            leading: None,
        })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Image;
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

    async fn install_snapshot(&mut self, _: &SnapshotMeta, image: Image) -> io::Result<()> {
        self.install(image).await.map_err(|error| self.alarm.raise(error))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.snapshot().map_err(|error| self.alarm.raise(error))
    }
}

pub struct Checkpointer {
    machine: Machine,
    /// In a mutex only because openraft wants a builder that is `Sync`.
    work: Mutex<Option<(Checkpoint, Frozen, OwnedMutexGuard<()>)>>,
}

impl Checkpointer {
    pub(super) async fn write(&mut self) -> keylane_storage::Result<()> {
        let Some((checkpoint, frozen, _turn)) = self.work.get_mut().take() else { return Ok(()) };
        self.machine.storage.checkpoint(checkpoint, |out, live| frozen.write(out, live)).await
    }
}

impl RaftSnapshotBuilder<Types> for Checkpointer {
    type SnapshotData = Image;

    /// Gives the old checkpoint if a new one cannot be written: the log still has everything.
    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        if let Err(error) = self.write().await {
            tracing::warn!("cannot write a checkpoint: {error}");
            tokio::time::sleep(CHECKPOINT_RETRY).await;
        }
        let snapshot = self.machine.snapshot().map_err(|error| self.machine.alarm.raise(error))?;
        let nothing = Image::Stored(self.machine.storage.clone());
        Ok(snapshot.unwrap_or(Snapshot { meta: SnapshotMeta::default(), snapshot: nothing }))
    }
}
