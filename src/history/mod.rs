//! The history that operators query: assignments, workers, failures, operators' actions and per-minute figures.
//!
//! This is the only user of sled. The store has its own thread, and adding a record never waits for it: a record that
//! does not fit in the backlog is dropped and counted. Losing the history loses no event, so its failures never stop
//! the server, and a damaged store is moved aside and replaced.

mod record;
mod store;
mod store_thread;
mod summary;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use crossbeam_channel::{Receiver, Sender};
use keylane_core::limits;
use tokio::sync::oneshot;

pub use self::record::{Content, Entry, Minute, Page, Query, Record, Subject};
use self::store_thread::{Job, StoreThread};

/// The longest wait for the history's thread, so that a store that hangs blocks neither a query nor a shutdown.
const THREAD_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Options {
    /// The history's own directory.
    pub path: PathBuf,
    pub retention: Duration,
    /// The most records in each category: assignments, operators' actions, other entries, and minutes.
    pub max_entries: u64,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the history cannot be used: {0}")]
pub struct Unavailable(String);

/// Adds records to the history and queries it. It is cheap to clone.
#[derive(Clone)]
pub struct History {
    jobs: Sender<Job>,
    dropped: Arc<AtomicU64>,
}

/// Owns the history's thread. Dropping it writes the pending records and waits for the thread to end.
pub struct Thread {
    jobs: Sender<Job>,
    /// Nothing is sent on it. It closes when the thread ends.
    ended: Receiver<()>,
}

/// Microseconds since the Unix epoch.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
}

impl History {
    /// Returns at once, because the new thread opens the files.
    pub fn start(options: Options) -> io::Result<(Self, Thread)> {
        let (jobs, inbox) = crossbeam_channel::bounded(limits::HISTORY_BACKLOG);
        let dropped = Arc::<AtomicU64>::default();
        let store_thread = StoreThread::new(options, dropped.clone());
        let (running, ended) = crossbeam_channel::bounded(0);
        thread::Builder::new().name("history".into()).spawn(move || {
            store_thread.run(&inbox);
            drop(running);
        })?;
        Ok((Self { jobs: jobs.clone(), dropped }, Thread { jobs, ended }))
    }

    pub fn add(&self, record: Record) {
        // The last quarter of the backlog is reserved for operators' actions and for queries.
        let routine = !matches!(&record.content, Content::Entry(Entry { actor: Some(_), .. }));
        let crowded = self.jobs.len() >= limits::HISTORY_BACKLOG / 4 * 3;
        if routine && crowded || self.jobs.try_send(Job::Add(record)).is_err() {
            self.count_dropped(1);
        }
    }

    /// Counts records that were dropped, here or before they reached the history.
    pub fn count_dropped(&self, records: u64) {
        self.dropped.fetch_add(records, Ordering::Relaxed);
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// The result includes every record that was added before the call.
    pub async fn query(&self, query: Query) -> Result<Page, Unavailable> {
        let (reply, response) = oneshot::channel();
        let busy = || Unavailable("it is busy, or the server is stopping; try again".into());
        self.jobs.try_send(Job::Query(query, reply)).map_err(|_| busy())?;
        let response = tokio::time::timeout(THREAD_TIMEOUT, response).await;
        response.ok().and_then(Result::ok).ok_or_else(busy)?
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let deadline = Instant::now() + THREAD_TIMEOUT;
        let _ = self.jobs.send_deadline(Job::Stop, deadline);
        let _ = self.ended.recv_deadline(deadline);
    }
}

#[cfg(test)]
mod tests;
