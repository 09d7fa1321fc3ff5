//! Starts and stops a replica and its thread.
//!
//! The driver, Raft's core and the state machine share one thread, so a push wakes only that thread and the log's
//! writer. `executor.rs` keeps Raft running while the shard is busy.

use std::{
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, Weak},
    thread,
};

use futures_util::FutureExt;
use keylane_storage::{Directory, Storage};
use tokio::sync::{oneshot, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    driver::Driver,
    error::Error,
    executor::{Executor, Jobs},
    group::{Group, NodeContext},
    handle::ShardHandle,
    membership,
    options::ReplicaOptions,
    reconciler,
    request_groups::Requests,
    status::Status,
    types::is_alone,
};

/// Receives the result of the replica's thread. It is closed without one if the thread panics.
type Ended = watch::Receiver<Option<Result<(), Error>>>;

/// Owns a running replica. Dropping it stops the replica without a leadership transfer or a checkpoint.
pub struct Replica {
    pub handle: ShardHandle,
    /// Weak, so that a replica that has stopped releases its directory.
    pub group: Weak<Group>,
    pub status: watch::Receiver<Status>,
    /// Asks for a clean stop.
    stop: CancellationToken,
    /// Asks for an immediate stop.
    abort: CancellationToken,
    ended: Ended,
    thread: Option<thread::JoinHandle<()>>,
    _watchdog: Option<AbortOnDropHandle<()>>,
}

impl Replica {
    /// Recovers the shard from `directory`, and starts it on a thread of its own.
    pub async fn open(
        directory: Directory,
        options: ReplicaOptions,
        context: NodeContext,
    ) -> Result<Self, Error> {
        let executor = Executor::new().map_err(Error::internal)?;
        let (watchdog, jobs) = (executor.watchdog(), executor.jobs());
        let ((started, starting), (end, ended)) = (oneshot::channel(), watch::channel(None));
        let (result, channel) = (Self::wait_for_end(ended.clone()), ShardHandle::channel());
        let run = move || {
            let storage = Storage::open(directory.shard(options.number)?, options.storage.clone())?;
            let result = executor.block_on(async {
                let (replica, run) = Self::start(
                    storage.clone(),
                    Some(directory),
                    options,
                    context,
                    jobs,
                    channel,
                    ended,
                )
                .await?;
                _ = started.send(replica);
                run.await
            });
            storage.close();
            result
        };
        // The result is sent only after `run` has dropped the runtime and released the directory.
        let thread =
            thread::Builder::new().name("shard".into()).spawn(move || _ = end.send(Some(run())));
        let thread = thread.map_err(Error::internal)?;
        let Ok(mut replica) = starting.await else {
            return Err(result.await.expect_err("only a failure prevents the start"));
        };
        replica.thread = Some(thread);
        if let Some(group) = replica.group.upgrade() {
            let watchdog = run_watchdog(watchdog, replica.status.clone(), group.watch_quiet());
            replica._watchdog = Some(AbortOnDropHandle::new(tokio::spawn(watchdog)));
        }
        Ok(replica)
    }

    /// Starts the replica on the caller's runtime, which must have one thread. For simulations.
    #[cfg(any(test, feature = "simulation"))]
    pub async fn spawn(
        storage: Storage,
        options: ReplicaOptions,
        context: NodeContext,
    ) -> Result<Self, Error> {
        let (end, ended) = watch::channel(None);
        let (replica, run) = Self::start(
            storage,
            None,
            options,
            context,
            Jobs::default(),
            ShardHandle::channel(),
            ended,
        )
        .await?;
        tokio::spawn(async move { _ = end.send(Some(run.await)) });
        Ok(replica)
    }

    /// Returns the replica, and the future that runs it.
    async fn start(
        storage: Storage,
        directory: Option<Directory>,
        options: ReplicaOptions,
        context: NodeContext,
        jobs: Jobs,
        (handle, requests): (ShardHandle, Requests),
        ended: Ended,
    ) -> Result<(Self, impl Future<Output = Result<(), Error>>), Error> {
        let group = Group::start(storage, options, context, jobs).await?;
        let (publish, status) = watch::channel(Status::default());
        let (stop, abort) = (CancellationToken::new(), CancellationToken::new());
        let driver = Driver::new(group.clone(), requests, publish, directory);
        let run = run_until_stopped(group.clone(), driver, stop.clone());
        let run = abort.clone().run_until_cancelled_owned(run);
        let group = Arc::downgrade(&group);
        let replica =
            Self { handle, group, status, stop, abort, ended, thread: None, _watchdog: None };
        Ok((replica, run.map(|result| result.unwrap_or(Ok(())))))
    }

    /// Whether it is the only member of its group. If so, it is ready soon after it starts.
    pub fn is_single(&self) -> bool {
        self.group.upgrade().is_none_or(|group| is_alone(&group.metrics()))
    }

    /// Completes when the replica can answer requests, or when it ends without having become ready.
    pub fn ready(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        let (mut status, ended) = (self.status.clone(), self.ended());
        async move {
            let served = status.wait_for(|status| status.ready).await.is_ok();
            if served { Ok(()) } else { ended.await }
        }
    }

    /// Returns only if the replica stops on an error. Cancel-safe.
    pub async fn failed(&self) -> Error {
        match self.ended().await {
            Err(error) => error,
            Ok(()) => std::future::pending().await,
        }
    }

    /// Transfers the leadership, writes a checkpoint, and releases the directory.
    pub fn stop(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.stop.cancel();
        self.ended()
    }

    pub fn ended(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        Self::wait_for_end(self.ended.clone())
    }

    async fn wait_for_end(mut ended: Ended) -> Result<(), Error> {
        let result = ended.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        result.unwrap_or_else(|| Err(Error::internal("the shard's thread panicked")))
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.abort.cancel();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Runs `watchdog` only while Raft's heartbeats matter, so that an idle node can sleep. A single server has no
/// elections, and a quiet group's heartbeats do not use its thread.
async fn run_watchdog(
    watchdog: impl Future<Output = ()>,
    mut status: watch::Receiver<Status>,
    mut quiet: watch::Receiver<bool>,
) {
    let mut watchdog = pin!(watchdog);
    if status.wait_for(|status| status.members > 1).await.is_err() {
        return;
    }
    while quiet.wait_for(|quiet| !quiet).await.is_ok() {
        tokio::select! {
            () = &mut watchdog => return,
            changed = quiet.changed() => if changed.is_err() { return },
        }
    }
}

/// Runs the replica until it fails, or until `stop` is cancelled and it has stepped down.
async fn run_until_stopped(
    group: Arc<Group>,
    driver: Driver,
    stop: CancellationToken,
) -> Result<(), Error> {
    let mut driver = Box::pin(AssertUnwindSafe(driver.run()).catch_unwind());
    let failure = tokio::select! {
        error = group.fatal_error.wait() => Some(error),
        ended = &mut driver => Some(ended.map_or_else(|_| Error::internal("the shard panicked"), |Err(error)| error)),
        () = async {
            match group.options.number {
                0 => stop.run_until_cancelled(membership::run(&group)).await,
                _ => stop.run_until_cancelled(reconciler::run(&group)).await,
            };
            let successor = group.followers.lock().successor();
            match successor {
                Some(successor) => _ = group.hand_over(successor).await,
                None => _ = group.step_down().await,
            }
        } => None,
    };
    drop(driver);
    match failure {
        Some(error) => Err(group.fatal_error.get().unwrap_or(error)),
        None => close(&group).await,
    }
}

/// Writes a checkpoint, so that the next start has nothing to replay.
async fn close(group: &Group) -> Result<(), Error> {
    group.raft.runtime_config().elect(false);
    match group.machine.freeze().await.write().await {
        Ok(()) => {}
        Err(error) if group.storage.failure().is_some() => return Err(error.into()),
        Err(error) => tracing::warn!("stopping without a checkpoint: {error}"),
    }
    let checkpoint = group.storage.last_checkpoint().filter(|_| !group.storage.is_full());
    if let Some(checkpoint) = checkpoint.filter(|_| is_alone(&group.metrics())) {
        group.storage.purge(checkpoint.last).await?;
    }
    Ok(())
}
