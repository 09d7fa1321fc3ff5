//! The thread that owns the history's store. It writes records, answers queries in the order of their arrival, and
//! prunes.

use std::{
    fs,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use tokio::sync::oneshot;

use super::{
    Options, Page, Query, Record, Unavailable, now,
    store::{Error, Store},
};

/// Records are collected for this long, because one large batch costs less than many small ones.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);
const BATCH_RECORDS: usize = 500;
/// How long opening is retried. A server that has just stopped in this process may still hold sled's lock.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait after a failure before the store is used again.
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub(super) enum Job {
    Add(Record),
    Query(Query, oneshot::Sender<Result<Page, Unavailable>>),
    Stop,
}

pub(super) struct StoreThread {
    options: Options,
    dropped: Arc<AtomicU64>,
    store: Option<Store>,
    failed: Option<(Instant, Unavailable)>,
    unwritten: Vec<Record>,
}

impl StoreThread {
    pub fn new(options: Options, dropped: Arc<AtomicU64>) -> Self {
        Self { options, dropped, store: None, failed: None, unwritten: Vec::new() }
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        let mut next_write = Instant::now() + WRITE_INTERVAL;
        loop {
            match jobs.recv_deadline(next_write) {
                Ok(Job::Add(record)) => self.unwritten.push(record),
                Ok(Job::Query(_, reply)) if reply.is_closed() => {}
                Ok(Job::Query(mut query, reply)) => {
                    self.write();
                    query.during.start = query.during.start.max(self.cutoff());
                    let _ = reply.send(self.with_store(|store| store.query(&query)));
                }
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if self.unwritten.len() >= BATCH_RECORDS || Instant::now() >= next_write {
                self.write();
                next_write = Instant::now() + WRITE_INTERVAL;
            }
        }
        self.write();
        if self.store.is_some() {
            let _ = self.with_store(|store| store.flush());
        }
    }

    /// Writes the collected records, and removes those that exceed the limits on age and number.
    fn write(&mut self) {
        let records = std::mem::take(&mut self.unwritten);
        if !records.is_empty() && self.with_store(|store| store.add(&records)).is_err() {
            self.dropped.fetch_add(records.len() as u64, Relaxed);
        }
        let (cutoff, max_records) = (self.cutoff(), self.options.max_entries);
        let _ = self.with_store(|store| store.prune(cutoff, max_records));
    }

    /// Records older than this time have expired.
    fn cutoff(&self) -> u64 {
        now().saturating_sub(self.options.retention.as_micros().try_into().unwrap_or(u64::MAX))
    }

    /// Runs `job` on the store. The store is opened if necessary, and replaced if it turns out to be damaged.
    fn with_store<T>(
        &mut self,
        job: impl Fn(&mut Store) -> Result<T, Error>,
    ) -> Result<T, Unavailable> {
        if let Some((_, error)) = self.failed.as_ref().filter(|(at, _)| at.elapsed() < RETRY_AFTER)
        {
            return Err(error.clone());
        }
        let mut outcome = self.attempt(&job);
        if let Err(Error::Damage(cause)) = &outcome {
            outcome = self.move_damaged_store(cause).and_then(|()| self.attempt(&job));
        }
        outcome.map_err(|cause| {
            let error = Unavailable(format!("{}: {cause}", self.options.path.display()));
            tracing::warn!("{error}; events are not affected");
            self.failed = Some((Instant::now(), error.clone()));
            error
        })
    }

    /// Runs `job` once, and closes the store if it fails. A panic counts as damage, because sled panics on some kinds.
    fn attempt<T>(&mut self, job: impl Fn(&mut Store) -> Result<T, Error>) -> Result<T, Error> {
        let attempt = AssertUnwindSafe(|| {
            let mut store = self.store.take().map_or_else(|| self.open(), Ok)?;
            let value = job(&mut store)?;
            self.store = Some(store);
            Ok(value)
        });
        panic::catch_unwind(attempt).unwrap_or_else(|_| Err(Error::Damage("sled panicked".into())))
    }

    fn open(&self) -> Result<Store, Error> {
        let start = Instant::now();
        loop {
            match Store::open(&self.options.path) {
                Err(Error::Transient(_)) if start.elapsed() < OPEN_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                outcome => return outcome,
            }
        }
    }

    /// Renames the damaged store. Only the most recent damaged one is kept.
    fn move_damaged_store(&self, cause: &str) -> Result<(), Error> {
        let aside = self.options.path.with_extension("damaged");
        let _ = fs::remove_dir_all(&aside);
        fs::rename(&self.options.path, &aside).map_err(Error::Transient)?;
        tracing::warn!(
            "the history is damaged ({cause}): it was moved to {}, and a new one begins; events are not affected",
            aside.display()
        );
        Ok(())
    }
}
