//! What happened, for operators: assignments, workers, failures, actions and per-minute figures.
//!
//! This is the only user of sled. It has a thread of its own, and nothing here ever waits for it:
//! what does not fit is dropped and counted. Losing the history loses no event, so no failure of it
//! stops the server, and a damaged one is set aside.

mod keeper;
mod record;
mod store;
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

use self::keeper::{Job, Keeper};
pub use self::record::{Entry, Minute, Page, Query, Record, Subject, What};

/// The longest wait for the thread. A history that hangs must hang neither a caller nor a stop.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Options {
    /// The history's own directory.
    pub path: PathBuf,
    pub retention: Duration,
    /// The most records of each sort: assignments, operators' actions, other entries, and minutes.
    pub max_entries: u64,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the history cannot be used: {0}")]
pub struct Unavailable(String);

/// The way to add to the history and to read it.
#[derive(Clone)]
pub struct History {
    jobs: Sender<Job>,
    dropped: Dropped,
}

/// The history's thread. Dropping this writes what is outstanding and waits for the thread to end.
pub struct Thread {
    jobs: Sender<Job>,
    /// Nothing is sent on it. It closes when the thread ends.
    ended: Receiver<()>,
}

#[derive(Clone, Default)]
struct Dropped(Arc<AtomicU64>);

impl Dropped {
    fn add(&self, records: u64) {
        self.0.fetch_add(records, Ordering::Relaxed);
    }
}

/// Microseconds since the Unix epoch.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
}

impl History {
    /// Returns at once: the files are opened on the new thread.
    pub fn start(options: Options) -> io::Result<(Self, Thread)> {
        let (jobs, inbox) = crossbeam_channel::bounded(limits::HISTORY_BACKLOG);
        let dropped = Dropped::default();
        let keeper = Keeper::new(options, dropped.clone());
        let (running, ended) = crossbeam_channel::bounded(0);
        thread::Builder::new().name("history".into()).spawn(move || {
            keeper.run(&inbox);
            drop(running);
        })?;
        Ok((Self { jobs: jobs.clone(), dropped }, Thread { jobs, ended }))
    }

    pub fn add(&self, record: Record) {
        // Part of the backlog is kept free for operators' actions and questions.
        let routine = !matches!(&record.what, What::Entry(Entry { actor: Some(_), .. }));
        let crowded = self.jobs.len() >= limits::HISTORY_BACKLOG / 4 * 3;
        if routine && crowded || self.jobs.try_send(Job::Add(record)).is_err() {
            self.count_dropped(1);
        }
    }

    /// Counts records that were dropped before they got here.
    pub fn count_dropped(&self, records: u64) {
        self.dropped.add(records);
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.0.load(Ordering::Relaxed)
    }

    /// The answer includes whatever was added before the call.
    pub async fn query(&self, query: Query) -> Result<Page, Unavailable> {
        let (reply, answer) = oneshot::channel();
        let busy = || Unavailable("it is busy, or the server is stopping; try again".into());
        self.jobs.try_send(Job::Query(query, reply)).map_err(|_| busy())?;
        tokio::time::timeout(PATIENCE, answer).await.ok().and_then(Result::ok).ok_or_else(busy)?
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        let _ = self.jobs.send_deadline(Job::Stop, deadline);
        let _ = self.ended.recv_deadline(deadline);
    }
}

#[cfg(test)]
mod tests;
