//! Runs a shard and its Raft group on one thread, without making Raft wait for the shard.
//!
//! Raft's tasks live in a single-threaded runtime. The thread alternates between running that runtime and doing the
//! shard's work. During the shard's *turn* the runtime is unoccupied, so if a turn takes long, the watchdog runs
//! Raft's tasks on a second thread until the turn ends. Heartbeats, votes and replication therefore continue, and an
//! ordinary push still never changes threads.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{
    runtime::{Builder, Runtime},
    sync::{Notify, mpsc, oneshot},
    time::{Instant, MissedTickBehavior},
};

/// How often the watchdog checks. A turn counts as long if two checks in a row find it running.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// After this long the shard is assumed to hang. Raft's tasks are then no longer run, so another node is elected.
const MAX_TURN: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce() + Send>;

/// Dropping it drops Raft's tasks.
pub struct Executor {
    shared: Arc<Shared>,
    /// Needs no bound, because each sender waits for its job to finish.
    jobs: (mpsc::UnboundedSender<Job>, mpsc::UnboundedReceiver<Job>),
}

struct Shared {
    runtime: RwLock<Option<Runtime>>,
    /// Incremented at the start and at the end of each turn of the shard, so it is odd during a turn.
    turn: AtomicU64,
    turn_ended: Notify,
}

/// Lets a task of Raft run a job in the shard's turn. The default value runs jobs immediately, for simulations.
#[derive(Clone, Default)]
pub struct Jobs(Option<mpsc::UnboundedSender<Job>>);

struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Executor {
    pub fn new() -> io::Result<Self> {
        // No I/O driver: sockets belong to the server's runtime, and without the driver, waking a task needs no system
        // call.
        let mut builder = Builder::new_current_thread();
        let runtime = builder.enable_time().global_queue_interval(1).event_interval(16).build()?;
        let (turn, turn_ended) = Default::default();
        let shared = Arc::new(Shared { runtime: RwLock::new(Some(runtime)), turn, turn_ended });
        Ok(Self { shared, jobs: mpsc::unbounded_channel() })
    }

    pub fn jobs(&self) -> Jobs {
        Jobs(Some(self.jobs.0.clone()))
    }

    /// Returns a future that detects long turns, and never completes. It must run on another runtime.
    pub fn watchdog(&self) -> impl Future<Output = ()> + use<> {
        self.shared.clone().watch()
    }

    /// Runs `work` and the jobs, alternating with the tasks that `work` spawns.
    pub fn block_on<T>(mut self, work: impl Future<Output = T>) -> T {
        let (shared, jobs) = (&self.shared, &mut self.jobs.1);
        let runtime = shared.runtime.read();
        let runtime = runtime.as_ref().expect("only `drop` takes it");
        let wakeup = Arc::new(Wakeup(Notify::new()));
        let (waker, mut work) = (Waker::from(wakeup.clone()), pin!(work));
        loop {
            shared.turn.fetch_add(1, SeqCst);
            // `Handle::block_on`, unlike `Runtime::block_on`, leaves the scheduler free for another thread.
            let polled = runtime.handle().block_on(poll_fn(|_| {
                let mut context = Context::from_waker(&waker);
                while let Poll::Ready(Some(job)) = jobs.poll_recv(&mut context) {
                    job();
                }
                Poll::Ready(work.as_mut().poll(&mut context))
            }));
            shared.turn.fetch_add(1, SeqCst);
            shared.turn_ended.notify_waiters();
            if let Poll::Ready(output) = polled {
                return output;
            }
            runtime.block_on(async {
                // Let Raft's tasks run even if the shard already has more work.
                tokio::task::yield_now().await;
                wakeup.0.notified().await;
            });
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // After a panic the last turn is still open, and the watchdog's thread may be waiting for its end.
        self.shared.turn.store(0, SeqCst);
        self.shared.turn_ended.notify_waiters();
        if let Some(runtime) = self.shared.runtime.write().take() {
            runtime.shutdown_background();
        }
    }
}

impl Jobs {
    /// Never returns if the executor has stopped, so call it only from futures that are dropped with the executor.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let Some(jobs) = &self.0 else { return job() };
        let (done, output) = oneshot::channel();
        _ = jobs.send(Box::new(move || _ = done.send(job())));
        match output.await {
            Ok(output) => output,
            Err(_) => std::future::pending().await,
        }
    }
}

impl Shared {
    async fn watch(self: Arc<Self>) {
        // All shards are checked at the same instants, so that an idle server wakes only once for all of them.
        static FIRST_CHECK: LazyLock<Instant> = LazyLock::new(Instant::now);
        let mut checks = tokio::time::interval_at(*FIRST_CHECK, CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut before, mut covered) = (0, 0);
        loop {
            checks.tick().await;
            let turn = self.turn.load(SeqCst);
            if turn % 2 == 1 && turn == before && turn != covered {
                let shared = self.clone();
                tokio::task::spawn_blocking(move || shared.run_tasks_during(turn));
                covered = turn;
            }
            before = turn;
        }
    }

    fn run_tasks_during(&self, turn: u64) {
        let runtime = self.runtime.read();
        let Some(runtime) = runtime.as_ref() else { return };
        runtime.block_on(async {
            let ended = self.turn_ended.notified();
            if self.turn.load(SeqCst) == turn
                && tokio::time::timeout(MAX_TURN, ended).await.is_err()
            {
                tracing::error!(
                    "a shard has been busy for {MAX_TURN:?}: it leaves its group until it is done"
                );
            }
        });
    }
}
