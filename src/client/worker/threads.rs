//! Blocking handlers: a group of threads, each with its own listener, stream and keys.
//!
//! To the server each thread is a worker, so it is the balancer that keeps a key with its thread,
//! and moves it when that thread is busy.

use std::{
    collections::{HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use futures_util::future::try_join_all;
use keylane_core::limits::IDLE_ASSIGNMENTS;
use tokio::{runtime::Handle, sync::oneshot, time::Instant};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Delivery, Failure, Worker,
    desk::{Desk, Seat},
    in_range,
    inbox::Shape,
    session::Session,
};
use crate::{
    Error, ErrorKind,
    client::{lock, producer::Sends, trace},
};

/// Each is a thread and a connection.
const THREADS: usize = 1024;
/// A key leaves after this long without an event: the default of the queue's `affinity_idle`.
const KEY_IDLE: Duration = Duration::from_secs(60);

/// One thread's handler, for [`Worker::run_threads`]. It may block, and need not be `Send`.
///
/// Between `key_arrived` and `key_left`, every event of the key that is handled anywhere is handled
/// here, once. So what is cached about a key in between is never out of date.
#[allow(unused_variables)]
pub trait Listener: 'static {
    /// `Ok` acks the event; an error or a panic nacks it.
    fn handle(&mut self, event: &Delivery) -> Result<(), Failure>;

    /// Called before the first event of a key's stay.
    fn key_arrived(&mut self, key: &str) {}

    /// Called when the key has been idle for a minute or two, or the worker stops; and before it
    /// arrives again, if it has been elsewhere or an event is repeated.
    fn key_left(&mut self, key: &str) {}
}

pub(super) async fn run<L: Listener>(
    worker: Worker,
    threads: usize,
    make: impl Fn(usize) -> L + Send + Sync + 'static,
) -> Result<(), Error> {
    in_range("number of threads", threads, THREADS)?;
    let hello = worker.hello(1, Shape::SINGLE)?;
    let (make, lanes) = (Arc::new(make), Arc::new(Lanes::default()));
    let members = (0..threads).map(|index| {
        let (desk, closed) = (Arc::new(Desk::default()), CancellationToken::new());
        let thread = Thread {
            seat: Seat::new(desk.clone(), Shape::SINGLE),
            lanes: lanes.clone(),
            closed: closed.clone(),
            runtime: Handle::current(),
        };
        let (session, make) = (Session::new(worker.clone(), hello.clone(), desk), make.clone());
        let stop = &worker.stop;
        async move {
            let failed =
                |what: String| Error::new(ErrorKind::Other, format!("thread {index} {what}"));
            let close = closed.drop_guard();
            let ((started, is_started), (_alive, ended)) =
                (oneshot::channel(), oneshot::channel::<()>());
            let body = move || {
                let (_alive, listener) = (_alive, make(index));
                let _ = started.send(());
                thread.run(listener);
            };
            let spawned = thread::Builder::new().name(format!("keylane-{index}")).spawn(body);
            spawned.map_err(|error| failed(format!("cannot start: {error}")))?;
            is_started.await.map_err(|_| failed("panicked while making its listener".into()))?;

            let result = AbortOnDropHandle::new(tokio::spawn(session.run())).await;
            drop(close);
            // A thread cannot be cancelled, only left behind.
            tokio::select! {
                _ = ended => {}
                () = stop.cancelled() => {}
            }
            result.map_err(|error| failed(format!("lost its session: {error}")))?
        }
    });
    try_join_all(members).await.map(drop)
}

/// The lanes that the group is running. A lost lease may come back to another of its threads.
#[derive(Default)]
struct Lanes {
    running: Mutex<HashSet<u64>>,
    freed: Condvar,
}

impl Lanes {
    fn exclusively<T>(&self, lane: u64, work: impl FnOnce() -> T) -> T {
        let claimed = self.freed.wait_while(lock(&self.running), |running| !running.insert(lane));
        drop(claimed.unwrap_or_else(PoisonError::into_inner));
        let result = work();
        lock(&self.running).remove(&lane);
        self.freed.notify_all();
        result
    }
}

struct Thread {
    seat: Seat,
    lanes: Arc<Lanes>,
    closed: CancellationToken,
    runtime: Handle,
}

impl Thread {
    fn run(mut self, listener: impl Listener) {
        let mut guests = Guests { listener, stays: HashMap::new(), swept: Instant::now() };
        let mut result = Ok(());
        while !self.closed.is_cancelled() {
            let now = Instant::now();
            self.seat.next_turn(&result, now);
            guests.sweep(now);
            match self.seat.events.pop() {
                Some(event) => {
                    let handle = || (guests.handle(&event, now), Sends::take());
                    let sends;
                    (result, sends) =
                        self.lanes.exclusively(event.lease.lane, || Sends::watch_blocking(handle));
                    if let Some(sends) = sends.filter(|_| result.is_ok()) {
                        self.seat.finish_after(sends, &self.runtime);
                    }
                }
                None => self.runtime.block_on(async {
                    let work = tokio::time::timeout(KEY_IDLE, self.seat.desk.work.notified());
                    self.closed.run_until_cancelled(work).await;
                }),
            }
        }
        guests.dismiss(|_| true);
    }
}

/// A listener, and the keys that it has been told are with it.
struct Guests<L> {
    listener: L,
    stays: HashMap<String, Stay>,
    swept: Instant,
}

struct Stay {
    token: u64,
    highest_id: u64,
    used: Instant,
}

impl<L: Listener> Guests<L> {
    fn handle(&mut self, event: &Delivery, now: Instant) -> Result<(), Failure> {
        if event.is_lost() {
            return Err(Failure::postpone(Duration::ZERO));
        }
        let call = AssertUnwindSafe(|| {
            if !event.key().is_empty() {
                self.welcome(event, now);
            }
            trace::span(event).in_scope(|| self.listener.handle(event))
        });
        catch_unwind(call).unwrap_or_else(|panic| Err(Failure::from_panic(panic)))
    }

    fn welcome(&mut self, event: &Delivery, used: Instant) {
        let (key, token, id) = (event.key(), event.token(), event.id());
        if let Some(stay) = self.stays.get_mut(key) {
            if stay.token == token || (event.lease.returning && id > stay.highest_id) {
                *stay = Stay { token, highest_id: stay.highest_id.max(id), used };
                return;
            }
            self.stays.remove(key);
            self.listener.key_left(key);
        }
        self.listener.key_arrived(key);
        self.stays.insert(key.to_owned(), Stay { token, highest_id: id, used });
    }

    fn sweep(&mut self, now: Instant) {
        let idle = if self.stays.len() >= IDLE_ASSIGNMENTS {
            let mut ages: Vec<_> = self.stays.values().map(|stay| now - stay.used).collect();
            *ages.select_nth_unstable(IDLE_ASSIGNMENTS / 2).1
        } else if now - self.swept >= KEY_IDLE {
            KEY_IDLE
        } else {
            return;
        };
        self.swept = now;
        self.dismiss(|stay| now - stay.used >= idle);
    }

    fn dismiss(&mut self, leaves: impl Fn(&Stay) -> bool) {
        for (key, _) in self.stays.extract_if(|_, stay| leaves(stay)) {
            if catch_unwind(AssertUnwindSafe(|| self.listener.key_left(&key))).is_err() {
                tracing::error!(key, "a listener panicked in key_left");
            }
        }
    }
}
