//! Runs a shard and its Raft group on one thread, without making Raft wait for the shard.
//!
//! Raft's tasks live in a single-threaded runtime. The shard's work is done between the runs of that runtime, not
//! inside it, so the runtime is free meanwhile. If the work takes long, a second thread runs Raft's tasks until it
//! ends. Heartbeats, votes and entries then go on, and yet an ordinary push never changes threads.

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

/// Work that is found running at two checks in a row counts as long.
const CHECK: Duration = Duration::from_millis(50);
/// A shard that works for longer is taken to hang. Its Raft then falls silent, so that another node is elected.
const LONGEST: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce() + Send>;

/// Dropping it drops Raft's tasks.
pub struct Executor {
    shared: Arc<Shared>,
    /// Each sender waits for its job, so there are only a few.
    jobs: (mpsc::UnboundedSender<Job>, mpsc::UnboundedReceiver<Job>),
}

struct Shared {
    runtime: RwLock<Option<Runtime>>,
    /// Counts each start and each end of the shard's work, and so is odd during it.
    turn: AtomicU64,
    turn_ended: Notify,
}

/// Lets Raft's tasks have work done outside the runtime. The default does it on the spot, as simulations need.
#[derive(Clone, Default)]
pub struct Jobs(Option<mpsc::UnboundedSender<Job>>);

/// Notices long work, from another runtime.
pub struct Watchdog(Arc<Shared>);

struct Woken(Notify);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Executor {
    pub fn new() -> io::Result<Self> {
        // Sockets belong to the server's runtime. With none here, waking a task takes no system call.
        let mut builder = Builder::new_current_thread();
        let runtime = builder.enable_time().global_queue_interval(1).event_interval(16).build()?;
        let (turn, turn_ended) = Default::default();
        let shared = Arc::new(Shared { runtime: RwLock::new(Some(runtime)), turn, turn_ended });
        Ok(Self { shared, jobs: mpsc::unbounded_channel() })
    }

    pub fn jobs(&self) -> Jobs {
        Jobs(Some(self.jobs.0.clone()))
    }

    pub fn watchdog(&self) -> Watchdog {
        Watchdog(self.shared.clone())
    }

    /// Runs `work` and the jobs, in turns with the tasks that `work` spawns.
    pub fn block_on<T>(mut self, work: impl Future<Output = T>) -> T {
        let (shared, jobs) = (&self.shared, &mut self.jobs.1);
        let runtime = shared.runtime.read();
        let runtime = runtime.as_ref().expect("only `drop` takes it");
        let woken = Arc::new(Woken(Notify::new()));
        let (waker, mut work) = (Waker::from(woken.clone()), pin!(work));
        loop {
            shared.turn.fetch_add(1, SeqCst);
            // Unlike the runtime's own `block_on`, its handle's does not occupy the scheduler.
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
                // The tasks get their turn even if there is more work already.
                tokio::task::yield_now().await;
                woken.0.notified().await;
            });
        }
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // After a panic, the last turn has not ended.
        self.shared.turn.store(0, SeqCst);
        self.shared.turn_ended.notify_waiters();
        if let Some(runtime) = self.shared.runtime.write().take() {
            runtime.shutdown_background();
        }
    }
}

impl Jobs {
    /// Never returns if the executor has stopped, so it is only for futures that end with the executor.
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

impl Watchdog {
    /// Never returns.
    pub async fn run(self) {
        // All shards are checked at the same instants, so that an idle server wakes once for them.
        static FIRST_CHECK: LazyLock<Instant> = LazyLock::new(Instant::now);
        let mut checks = tokio::time::interval_at(*FIRST_CHECK, CHECK);
        checks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut before, mut covered) = (0, 0);
        loop {
            checks.tick().await;
            let turn = self.0.turn.load(SeqCst);
            if turn % 2 == 1 && turn == before && turn != covered {
                let shared = self.0.clone();
                tokio::task::spawn_blocking(move || shared.run_tasks_during(turn));
                covered = turn;
            }
            before = turn;
        }
    }
}

impl Shared {
    fn run_tasks_during(&self, turn: u64) {
        let runtime = self.runtime.read();
        let Some(runtime) = runtime.as_ref() else { return };
        runtime.block_on(async {
            let ended = self.turn_ended.notified();
            if self.turn.load(SeqCst) == turn && tokio::time::timeout(LONGEST, ended).await.is_err()
            {
                tracing::error!(
                    "a shard has been busy for {LONGEST:?}: it leaves its group until it is done"
                );
            }
        });
    }
}
