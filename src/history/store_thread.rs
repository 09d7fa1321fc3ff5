//! The thread that owns the history's store: it writes, answers and prunes, in the order asked.

use std::{
    fs,
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use tokio::sync::oneshot;

use super::{
    Dropped, Options, Page, Query, Record, Unavailable, now,
    store::{Fault, Store},
};

/// Records are gathered for this long, since one large batch costs less than many small ones.
const TICK: Duration = Duration::from_millis(500);
const BATCH: usize = 500;
/// A server that was stopped in this process may hold the files' lock for a moment longer.
const OPEN_PATIENCE: Duration = Duration::from_secs(2);
/// How long a store that has failed is left alone.
const REST: Duration = Duration::from_secs(30);

pub(super) enum Job {
    Add(Record),
    Query(Query, oneshot::Sender<Result<Page, Unavailable>>),
    Stop,
}

pub(super) struct Keeper {
    options: Options,
    dropped: Dropped,
    store: Option<Store>,
    failed: Option<(Instant, Unavailable)>,
    unwritten: Vec<Record>,
}

impl Keeper {
    pub fn new(options: Options, dropped: Dropped) -> Self {
        Self { options, dropped, store: None, failed: None, unwritten: Vec::new() }
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        let mut tick = Instant::now() + TICK;
        loop {
            match jobs.recv_deadline(tick) {
                Ok(Job::Add(record)) => self.unwritten.push(record),
                Ok(Job::Query(_, reply)) if reply.is_closed() => {}
                Ok(Job::Query(mut query, reply)) => {
                    self.write();
                    query.during.start = query.during.start.max(self.horizon());
                    let _ = reply.send(self.with_store(|store| store.query(&query)));
                }
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if self.unwritten.len() >= BATCH || Instant::now() >= tick {
                self.write();
                tick = Instant::now() + TICK;
            }
        }
        self.write();
        if self.store.is_some() {
            let _ = self.with_store(|store| store.flush());
        }
    }

    /// Writes what has been gathered, and removes what is past the limits.
    fn write(&mut self) {
        let records = std::mem::take(&mut self.unwritten);
        if !records.is_empty() && self.with_store(|store| store.add(&records)).is_err() {
            self.dropped.add(records.len() as u64);
        }
        let (horizon, most) = (self.horizon(), self.options.max_entries);
        let _ = self.with_store(|store| store.prune(horizon, most));
    }

    fn horizon(&self) -> u64 {
        now().saturating_sub(self.options.retention.as_micros().try_into().unwrap_or(u64::MAX))
    }

    /// Runs `job` on the store, which is opened if need be, and replaced if it proves damaged.
    fn with_store<T>(
        &mut self,
        job: impl Fn(&mut Store) -> Result<T, Fault>,
    ) -> Result<T, Unavailable> {
        if let Some((_, error)) = self.failed.as_ref().filter(|(at, _)| at.elapsed() < REST) {
            return Err(error.clone());
        }
        let mut outcome = self.attempt(&job);
        if let Err(Fault::Damage(cause)) = &outcome {
            outcome = self.set_aside(cause).and_then(|()| self.attempt(&job));
        }
        outcome.map_err(|fault| {
            let error = Unavailable(format!("{}: {fault}", self.options.path.display()));
            tracing::warn!("{error}; events are not affected");
            self.failed = Some((Instant::now(), error.clone()));
            error
        })
    }

    /// A store that fails is closed. sled answers some kinds of damage with a panic.
    fn attempt<T>(&mut self, job: impl Fn(&mut Store) -> Result<T, Fault>) -> Result<T, Fault> {
        let attempt = AssertUnwindSafe(|| {
            let mut store = self.store.take().map_or_else(|| self.open(), Ok)?;
            let value = job(&mut store)?;
            self.store = Some(store);
            Ok(value)
        });
        panic::catch_unwind(attempt).unwrap_or_else(|_| Err(Fault::Damage("sled panicked".into())))
    }

    fn open(&self) -> Result<Store, Fault> {
        let start = Instant::now();
        loop {
            match Store::open(&self.options.path) {
                Err(Fault::Passing(_)) if start.elapsed() < OPEN_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                outcome => return outcome,
            }
        }
    }

    /// Keeps one damaged history, the latest, beside the new one.
    fn set_aside(&self, cause: &str) -> Result<(), Fault> {
        let aside = self.options.path.with_extension("damaged");
        let _ = fs::remove_dir_all(&aside);
        fs::rename(&self.options.path, &aside).map_err(Fault::Passing)?;
        tracing::warn!(
            "the history is damaged ({cause}): it was moved to {}, and a new one begins; events are not affected",
            aside.display()
        );
        Ok(())
    }
}
