//! A node's life: its thread, its start and its stop.
//!
//! The driver, Raft's core and its state machine share one thread, so that a push wakes only that
//! thread and the log's writer. `executor.rs` keeps Raft going while the shard is busy.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    thread,
};

use futures_util::FutureExt;
use keylane_storage::{Directory, Storage};
use tokio::sync::{oneshot, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    connection_pool::ConnectionPool,
    driver::Driver,
    error::Error,
    executor::{Executor, Jobs},
    group::{Group, is_alone},
    membership,
    options::ReplicaOptions,
    reconciler,
    status::Status,
};

/// Dropping it stops the node without a handover or a checkpoint.
pub struct Replica {
    handle: super::ShardHandle,
    /// Weak, so that a node that has stopped holds its directory no longer.
    pub group: Weak<Group>,
    status: watch::Receiver<Status>,
    stop: CancellationToken,
    abandon: CancellationToken,
    ended: watch::Receiver<Option<Result<(), Error>>>,
    thread: Option<thread::JoinHandle<()>>,
    _watchdog: Option<AbortOnDropHandle<()>>,
}

impl Replica {
    /// Recovers the shard from `directory`, and starts it on a thread of its own.
    pub async fn open(directory: Directory, mut options: ReplicaOptions) -> Result<Self, Error> {
        options.connections.get_or_insert_with(|| ConnectionPool::new(options.dialer.clone()));
        let executor = Executor::new().map_err(internal)?;
        let watchdog = executor.watchdog();
        let (opened, node) = oneshot::channel();
        let run = move || {
            let (end, ended) = watch::channel(None);
            let mut opened = Some(opened);
            let result = host(executor, directory, options, ended, &mut opened);
            match (opened, result) {
                (Some(opened), Err(error)) => _ = opened.send(Err(error)),
                (_, result) => _ = end.send(Some(result)),
            }
        };
        let thread = thread::Builder::new().name("shard".into()).spawn(run).map_err(internal)?;
        let mut node: Self = node.await.map_err(|_| internal("recovery panicked"))??;
        node.thread = Some(thread);
        let mut status = node.status();
        node._watchdog = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            // A single server has no election to fear, and stays asleep while it is idle.
            if status.wait_for(|status| status.members > 1).await.is_ok() {
                watchdog.run().await;
            }
        })));
        Ok(node)
    }

    /// Starts the node on the caller's runtime, which must have one thread. For simulations.
    #[cfg(any(test, feature = "simulation"))]
    pub async fn spawn(storage: Storage, options: ReplicaOptions) -> Result<Self, Error> {
        let (end, ended) = watch::channel(None);
        let (node, life) = Self::start(storage, None, options, Jobs::default(), ended).await?;
        tokio::spawn(async move { _ = end.send(Some(life.await)) });
        Ok(node)
    }

    async fn start(
        storage: Storage,
        directory: Option<Directory>,
        options: ReplicaOptions,
        jobs: Jobs,
        ended: watch::Receiver<Option<Result<(), Error>>>,
    ) -> Result<(Self, impl Future<Output = Result<(), Error>>), Error> {
        let group = Group::start(storage, options, jobs).await?;
        let (handle, requests) = super::ShardHandle::channel();
        let (publish, status) = watch::channel(Status::default());
        let (stop, abandon) = (CancellationToken::new(), CancellationToken::new());
        let driver = Driver::new(group.clone(), requests, publish, directory);
        let life = live(group.clone(), driver, stop.clone());
        let life = abandon.clone().run_until_cancelled_owned(life);
        let life = async { life.await.unwrap_or(Ok(())) };
        let group = Arc::downgrade(&group);
        Ok((
            Self { handle, group, status, stop, abandon, ended, thread: None, _watchdog: None },
            life,
        ))
    }

    pub fn handle(&self) -> super::ShardHandle {
        self.handle.clone()
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }

    /// Whether it is a cluster by itself, and so is ready soon after it starts.
    pub fn is_single(&self) -> bool {
        self.group.upgrade().is_none_or(|group| is_alone(&group.metrics()))
    }

    /// Returns once it can answer, or has ended without ever doing so.
    pub fn ready(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        let (mut status, ended) = (self.status(), self.ended());
        async move {
            let served = status.wait_for(|status| status.ready).await.is_ok();
            if served { Ok(()) } else { ended.await }
        }
    }

    /// Returns only if the node stops on an error. Cancel-safe.
    pub async fn failed(&self) -> Error {
        match self.ended().await {
            Err(error) => error,
            Ok(()) => std::future::pending().await,
        }
    }

    /// Hands leadership over, writes a checkpoint, and lets go of the directory.
    pub fn stop(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.stop.cancel();
        self.ended()
    }

    pub fn ended(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        let mut ended = self.ended.clone();
        async move {
            let result = ended.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            result.unwrap_or_else(|| Err(internal("the shard's thread panicked")))
        }
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.abandon.cancel();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn internal(cause: impl ToString) -> Error {
    Error::Internal(cause.to_string())
}

/// The body of the node's thread. When it returns, the runtime and all that it held are gone.
fn host(
    executor: Executor,
    directory: Directory,
    options: ReplicaOptions,
    ended: watch::Receiver<Option<Result<(), Error>>>,
    opened: &mut Option<oneshot::Sender<Result<Replica, Error>>>,
) -> Result<(), Error> {
    let storage = Storage::open(directory.shard(options.number)?, options.storage.clone())?;
    let jobs = executor.jobs();
    let result = executor.block_on(async {
        let (node, life) =
            Replica::start(storage.clone(), Some(directory), options, jobs, ended).await?;
        opened.take().map(|opened| opened.send(Ok(node)));
        life.await
    });
    storage.close();
    result
}

async fn live(group: Arc<Group>, driver: Driver, stop: CancellationToken) -> Result<(), Error> {
    let mut driver = Box::pin(AssertUnwindSafe(driver.run()).catch_unwind());
    let failure = tokio::select! {
        error = group.alarm.raised() => Some(error),
        ended = &mut driver => Some(ended.map_or_else(|_| internal("the shard panicked"), |Err(error)| error)),
        () = async {
            match group.options.pooled.clone() {
                Some(pooled) => stop.run_until_cancelled(reconciler::run(&group, pooled)).await,
                None => stop.run_until_cancelled(membership::run(&group)).await,
            };
            give_way(&group).await;
        } => None,
    };
    drop(driver);
    match failure {
        Some(error) => Err(group.alarm.cause().unwrap_or(error)),
        None => close(&group).await,
    }
}

async fn give_way(group: &Group) {
    let successor = group.followers.lock().successor();
    match successor {
        Some(successor) => _ = group.hand_over(successor).await,
        None => _ = group.resign().await,
    }
}

/// Leaves a checkpoint, so that the next start has nothing to replay.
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
