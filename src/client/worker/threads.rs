//! Runs blocking handlers on a group of threads, each with its own listener, stream and keys.
//!
//! The server sees each thread as a separate worker. So it is the server that keeps a key on one
//! thread, and moves the key when that thread is busy.

use std::{
    collections::{HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use futures_util::future::try_join_all;
use keylane_core::limits::IDLE_ASSIGNMENTS;
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{self, Instant},
};
use tokio_util::sync::CancellationToken;

use super::{
    Delivery, Failure, Worker, check_range,
    inbox::BatchSize,
    session::Session,
    shared::{Shared, Slot},
};
use crate::{
    Error, ErrorKind,
    client::{lock, producer::HandlerSends, trace},
};

/// Each thread also has its own connection.
const MAX_THREADS: usize = 1024;
/// `key_left` is called after this long without an event. It matches the default `affinity_idle`.
const KEY_IDLE: Duration = Duration::from_secs(60);

/// One thread's handler, for [`Worker::run_threads`]. It may block, and need not be `Send`.
///
/// Between `key_arrived` and `key_left`, this listener handles every event of the key, and sees each
/// one once. So a cache of the key that is kept for that time is never out of date.
#[allow(unused_variables)]
pub trait Listener: 'static {
    /// `Ok` acks the event; an error or a panic nacks it.
    fn handle(&mut self, event: &Delivery) -> Result<(), Failure>;

    /// Called before the first event of a key, and again after each `key_left`.
    fn key_arrived(&mut self, key: &str) {}

    /// Called when the key has been idle for a minute or two, or when the worker stops. It is also
    /// called just before `key_arrived` if the key was handled elsewhere or an event is repeated.
    fn key_left(&mut self, key: &str) {}
}

pub(super) async fn run<L: Listener>(
    worker: Worker,
    threads: usize,
    make: impl Fn(usize) -> L + Send + Sync + 'static,
) -> Result<(), Error> {
    check_range("number of threads", threads, MAX_THREADS)?;
    let hello = worker.hello(1, BatchSize::SINGLE)?;
    let (make, key_locks) = (Arc::new(make), Arc::new(KeyLocks::default()));
    let (worker, hello, make, key_locks) = (&worker, &hello, &make, &key_locks);
    let workers = (0..threads).map(|index| async move {
        let failed = |what: &str| Error::new(ErrorKind::Other, format!("thread {index} {what}"));
        let (shared, closed) = (Shared::new(&worker.queue), CancellationToken::new());
        let close = closed.clone().drop_guard();
        let slot = Slot::new(shared.clone(), BatchSize::SINGLE);
        let (make, key_locks, runtime) = (make.clone(), key_locks.clone(), Handle::current());
        // The thread sends one message when its listener is made. The channel closes when it ends.
        let (started, mut alive) = mpsc::unbounded_channel();
        let body = move || {
            let listener = make(index);
            let _ = started.send(());
            run_thread(listener, slot, &key_locks, &closed, &runtime);
        };
        let spawned = thread::Builder::new().name(format!("keylane-{index}")).spawn(body);
        spawned.map_err(|error| failed(&format!("cannot start: {error}")))?;
        alive.recv().await.ok_or_else(|| failed("panicked while making its listener"))?;

        let result = Session::spawn(worker.clone(), hello.clone(), shared).await;
        drop(close);
        // A thread cannot be cancelled, so after a cancel it is left running.
        tokio::select! {
            _ = alive.recv() => {}
            () = worker.stop.cancelled() => {}
        }
        result
    });
    try_join_all(workers).await.map(drop)
}

/// The keys that the threads are running. The key of a lost lease can come back on another thread,
/// which must then wait for the first.
#[derive(Default)]
struct KeyLocks {
    running: Mutex<HashSet<u64>>,
    freed: Condvar,
}

impl KeyLocks {
    fn with_lock<T>(&self, key_hash: u64, work: impl FnOnce() -> T) -> T {
        let claimed =
            self.freed.wait_while(lock(&self.running), |running| !running.insert(key_hash));
        drop(claimed.unwrap_or_else(PoisonError::into_inner));
        let result = work();
        lock(&self.running).remove(&key_hash);
        self.freed.notify_all();
        result
    }
}

fn run_thread(
    listener: impl Listener,
    mut slot: Slot,
    key_locks: &KeyLocks,
    closed: &CancellationToken,
    runtime: &Handle,
) {
    let mut tracker = KeyTracker { listener, keys: HashMap::new(), last_eviction: Instant::now() };
    let mut result = Ok(());
    while !closed.is_cancelled() {
        let now = Instant::now();
        slot.next_call(&result, now);
        tracker.evict_idle(now);
        let Some(event) = slot.events.pop() else {
            let work = async { time::timeout(KEY_IDLE, slot.shared.wake_handler.notified()).await };
            runtime.block_on(closed.run_until_cancelled(work));
            continue;
        };
        let handle = || (tracker.handle(&event, now), HandlerSends::take());
        let sends;
        (result, sends) =
            key_locks.with_lock(event.lease.key_hash, || HandlerSends::track_blocking(handle));
        if let Some(sends) = sends.filter(|_| result.is_ok()) {
            slot.finish_after(sends, runtime);
        }
    }
    tracker.evict(|_| true);
}

/// A listener, and the keys for which it has had `key_arrived` and no `key_left`.
struct KeyTracker<L> {
    listener: L,
    keys: HashMap<String, KeyUse>,
    last_eviction: Instant,
}

struct KeyUse {
    token: u64,
    highest_id: u64,
    used: Instant,
}

impl<L: Listener> KeyTracker<L> {
    fn handle(&mut self, event: &Delivery, now: Instant) -> Result<(), Failure> {
        if event.is_lost() {
            return Err(Failure::release());
        }
        let call = AssertUnwindSafe(|| {
            if !event.key().is_empty() {
                self.on_event(event, now);
            }
            trace::span(event).in_scope(|| self.listener.handle(event))
        });
        catch_unwind(call).unwrap_or_else(|panic| Err(Failure::from_panic(panic)))
    }

    fn on_event(&mut self, event: &Delivery, used: Instant) {
        let (key, token, id) = (event.key(), event.token(), event.id());
        if let Some(last) = self.keys.get_mut(key) {
            if last.token == token || (event.lease.returning && id > last.highest_id) {
                *last = KeyUse { token, highest_id: last.highest_id.max(id), used };
                return;
            }
            self.keys.remove(key);
            self.listener.key_left(key);
        }
        self.listener.key_arrived(key);
        self.keys.insert(key.to_owned(), KeyUse { token, highest_id: id, used });
    }

    fn evict_idle(&mut self, now: Instant) {
        let idle = if self.keys.len() >= IDLE_ASSIGNMENTS {
            let mut ages: Vec<_> = self.keys.values().map(|last| now - last.used).collect();
            *ages.select_nth_unstable(IDLE_ASSIGNMENTS / 2).1
        } else if now - self.last_eviction >= KEY_IDLE {
            KEY_IDLE
        } else {
            return;
        };
        self.last_eviction = now;
        self.evict(|last| now - last.used >= idle);
    }

    fn evict(&mut self, should_evict: impl Fn(&KeyUse) -> bool) {
        for (key, _) in self.keys.extract_if(|_, last| should_evict(last)) {
            if catch_unwind(AssertUnwindSafe(|| self.listener.key_left(&key))).is_err() {
                tracing::error!(key, "a listener panicked in key_left");
            }
        }
    }
}
