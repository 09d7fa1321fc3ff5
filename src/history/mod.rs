//! What happened, for operators: assignments, workers, failures, actions and per-minute figures.
//!
//! This is the only user of sled. It has a thread of its own, and nothing here ever waits for it:
//! what does not fit is dropped and counted. Losing the history loses no event, so no failure of it
//! stops the server, and a damaged one is set aside.

mod keeper;
mod record;
mod store;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

use self::keeper::{Job, Keeper};
pub use self::record::{Entry, Minute, Page, Position, Query, Record, Subject, What};
use crate::limits;

#[derive(Clone, Debug)]
pub struct Options {
    /// The history's own directory.
    pub path: PathBuf,
    pub retention: Duration,
    /// The most records of each sort: what the server did, what operators did, and minutes.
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
    thread: Option<JoinHandle<()>>,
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
        let thread =
            thread::Builder::new().name("history".into()).spawn(move || keeper.run(&inbox))?;
        Ok((Self { jobs: jobs.clone(), dropped }, Thread { jobs, thread: Some(thread) }))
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
        answer.await.map_err(|_| busy())?
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let _ = self.jobs.send(Job::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
