//! Runs a [`Store`] on background threads: one writes the log, two read, and one writes checkpoints and compacts.

use std::io::{self, Write};
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::Bytes;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use keylane_core::disk_room::DiskRoom;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{
    Checkpoint, Damage, Disk, Entry, Error, Import, Live, LogId, Options, Purpose, Result, Store,
};

const READERS: usize = 2;
/// How often free space is measured and the watermark is synced.
const TICK: Duration = Duration::from_millis(250);
/// Appends wait while this much is not yet written.
const UNWRITTEN_BYTES: usize = 64 << 20;

pub(super) type Job = Box<dyn FnOnce(&Store) + Send>;
pub(super) type Flushed = Box<dyn FnOnce(Result<()>) + Send>;

/// A shard's storage. It is cheap to clone.
///
/// It dereferences to the [`Store`], whose getters do no I/O. Note that `read_checkpoint`, `export` and `import`
/// block.
#[derive(Clone)]
pub struct Storage(pub(super) Arc<Threads>);

pub(super) struct Threads {
    pub store: Store,
    pub written: Arc<Notify>,
    /// Set while the maintenance thread may be waiting with no timeout, as it does when the store is idle.
    pub maintenance_sleeps: Arc<AtomicBool>,
    // These channels are bounded by their callers: by `UNWRITTEN_BYTES`, by awaiting the result, or by the shard's
    // limit on fetches.
    //
    // The writer waits after nearly every flush. A crossbeam receiver spins first, which would add a fifth to its
    // processor time.
    pub writer: mpsc::Sender<Message<Flushed>>,
    pub readers: Sender<Message<Job>>,
    pub maintenance: Sender<Message<Job>>,
    pub handles: Mutex<Vec<JoinHandle<()>>>,
}

/// `None` ends the thread that takes it.
pub(super) type Message<T> = Option<T>;

impl Storage {
    /// Recovers the store, which blocks, and starts its threads.
    pub fn open(disk: Arc<dyn Disk>, options: Options) -> Result<Self> {
        let store = Store::open(disk, options)?;
        let written = Arc::new(Notify::new());
        let (writer, flushes) = mpsc::channel();
        let (readers, reads) = crossbeam_channel::unbounded::<Message<Job>>();
        let (maintenance, jobs) = crossbeam_channel::unbounded();
        let maintenance_sleeps = Arc::new(AtomicBool::new(false));
        let (notify, sleeps) = (written.clone(), maintenance_sleeps.clone());
        let mut handles = vec![
            spawn("log-writer", &store, move |store| write(store, &flushes, &notify))?,
            spawn("log-keeper", &store, move |store| maintain(store, &jobs, &sleeps))?,
        ];
        for _ in 0..READERS {
            let reads = reads.clone();
            handles.push(spawn("log-reader", &store, move |store| {
                reads.iter().map_while(|job| job).for_each(|job| job(store));
            })?);
        }
        let handles = Mutex::new(handles);
        Ok(Self(Arc::new(Threads {
            store,
            written,
            maintenance_sleeps,
            writer,
            readers,
            maintenance,
            handles,
        })))
    }

    /// Appends entries, which can be read as soon as this returns. The writer thread calls `flushed` once they are
    /// durable, in the order of the appends. This waits only while the disk is far behind.
    pub async fn append(
        &self,
        entries: Vec<Entry>,
        flushed: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        while self.unwritten_bytes() > UNWRITTEN_BYTES && self.failure().is_none() {
            let _ = tokio::time::timeout(TICK, self.0.written.notified()).await;
        }
        self.0.store.append(entries)?;
        self.wake_maintenance();
        self.0.writer.send(Some(Box::new(flushed))).map_err(|_| Error::closed())
    }

    /// Like [`Store::room`]. No tick measures the free space of an idle store, so this call does.
    pub fn room(&self) -> DiskRoom {
        if self.0.maintenance_sleeps.load(SeqCst) {
            self.measure_room();
            if self.is_full() {
                self.wake_maintenance();
            }
        }
        self.0.store.room()
    }

    /// Like [`Store::entries`], on a reader thread if the entries are not in memory.
    pub async fn entries(
        &self,
        range: Range<u64>,
        max_bytes: usize,
        purpose: Purpose,
    ) -> Result<Vec<Entry>> {
        match self.recent_entries(range.clone(), max_bytes) {
            Some(entries) => Ok(entries),
            None => {
                run(&self.0.readers, move |store| store.entries(range, max_bytes, purpose)).await
            }
        }
    }

    /// Durably removes the entries after `index`, or all of them.
    pub async fn truncate_after(&self, index: Option<u64>) -> Result<()> {
        self.retry_while_full(move |store| store.truncate_after(index)).await
    }

    /// Purges the entries through `last`, which may be beyond the end of the log. Disk space is reclaimed only for
    /// entries that a checkpoint also covers.
    pub async fn purge(&self, last: LogId) -> Result<()> {
        self.retry_while_full(move |store| store.purge(last)).await
    }

    /// Durably replaces the vote, after all earlier appends.
    pub async fn save_vote(&self, vote: Bytes) -> Result<()> {
        self.retry_while_full(move |store| store.save_vote(vote.clone())).await
    }

    /// Reads bodies on a reader's thread, and calls `done` there with one result for each id.
    pub fn fetch(
        &self,
        ids: Vec<u64>,
        done: impl FnOnce(Vec<Result<Bytes, Damage>>) + Send + 'static,
    ) {
        let _ = self.0.readers.send(Some(Box::new(move |store| done(store.bodies(&ids)))));
    }

    /// Runs [`Store::checkpoint`] on the maintenance thread. `write` must produce the state with every entry
    /// through `checkpoint.last` applied.
    pub async fn checkpoint(
        &self,
        checkpoint: Checkpoint,
        write: impl FnOnce(&mut dyn Write, Live<'_>) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        run(&self.0.maintenance, move |store| store.checkpoint(checkpoint, write)).await
    }

    /// Runs [`Store::install`] on the maintenance thread.
    pub async fn install(&self, import: Import) -> Result<Checkpoint> {
        run(&self.0.maintenance, move |store| store.install(import)).await
    }

    /// Runs work that blocks on a reader's thread.
    pub async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T> {
        run(&self.0.readers, |store| Ok(job(store))).await
    }

    /// Flushes, and waits for the threads to end. Blocks. The directory stays locked until every
    /// clone is dropped.
    pub fn close(&self) {
        self.0.close();
    }

    /// Runs a change that Raft needs in order to continue. If the disk is full, it waits and retries.
    async fn retry_while_full(
        &self,
        change: impl Fn(&Store) -> Result<()> + Clone + Send + 'static,
    ) -> Result<()> {
        loop {
            let result = run(&self.0.readers, change.clone()).await;
            self.wake_maintenance();
            match result {
                Err(Error::Full(_)) => tokio::time::sleep(TICK).await,
                result => return result,
            }
        }
    }

    /// Call this after a change that may give the maintenance thread work.
    fn wake_maintenance(&self) {
        if self.0.maintenance_sleeps.swap(false, SeqCst) {
            let _ = self.0.maintenance.send(Some(Box::new(|_| {})));
        }
    }
}

impl Deref for Storage {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.0.store
    }
}

impl Threads {
    fn close(&self) {
        self.store.begin_closing();
        let _ = self.writer.send(None);
        let _ = self.maintenance.send(None);
        for _ in 0..READERS {
            let _ = self.readers.send(None);
        }
        let handles = std::mem::take(&mut *self.handles.lock());
        // A callback may hold the last clone, and a thread cannot wait for itself.
        for handle in handles.into_iter().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = handle.join();
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.close();
    }
}

fn spawn(
    name: &str,
    store: &Store,
    work: impl FnOnce(&Store) + Send + 'static,
) -> Result<JoinHandle<()>> {
    let store = store.clone();
    let spawned = thread::Builder::new().name(name.into()).spawn(move || work(&store));
    spawned.map_err(|cause| Error::io(format!("a thread for the {name}"), cause))
}

async fn run<T: Send + 'static>(
    thread: &Sender<Message<Job>>,
    job: impl FnOnce(&Store) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (reply, result) = oneshot::channel();
    let job: Job = Box::new(move |store| drop(reply.send(job(store))));
    thread.send(Some(job)).map_err(|_| Error::closed())?;
    result.await.map_err(|_| Error::closed())?
}

/// The writer thread. It does group commit: all entries that were appended during one sync share the next sync.
fn write(store: &Store, flushes: &mpsc::Receiver<Message<Flushed>>, written: &Notify) {
    // Entries may have been committed since the last flush.
    let next = || {
        flushes.try_recv().or_else(|_| {
            store.write_watermark();
            flushes.recv()
        })
    };
    let mut open = true;
    while open && let Ok(first) = next() {
        let group: Vec<_> = std::iter::once(first).chain(flushes.try_iter()).collect();
        open = group.iter().all(Option::is_some);
        let result = loop {
            match store.flush() {
                Err(Error::Full(_)) if !store.is_closing() => thread::sleep(TICK),
                result => break result,
            }
        };
        // Before the reports, so that a killed process leaves no confirmed entry that could pass for a torn write.
        store.write_watermark();
        group.into_iter().flatten().for_each(|flushed| flushed(result.clone()));
        written.notify_waiters();
        store.write_zeros();
    }
    let _ = store.tick();
}

/// The maintenance thread. It runs checkpoint jobs, the tick and compaction. While the store is idle, it sleeps.
fn maintain(store: &Store, jobs: &Receiver<Message<Job>>, sleeps: &AtomicBool) {
    let (mut next_tick, mut pause, mut last_error) = (Instant::now(), TICK, None);
    loop {
        match jobs.recv_timeout(pause) {
            Ok(Some(job)) => job(store),
            Err(RecvTimeoutError::Timeout) => {}
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
        }
        let began = Instant::now();
        let (is_tick, mut ticked) = (began >= next_tick, Ok(()));
        // Only a tick leads to sleep, so that the ballast fits the final files. The flag is set first, so that a
        // change that the following checks miss finds it, and sends a job.
        let may_sleep = is_tick && store.is_idle();
        sleeps.store(may_sleep, SeqCst);
        if is_tick {
            next_tick = began + TICK;
            ticked = store.tick();
        }
        pause = match ticked.and_then(|()| store.compact()) {
            // Pausing for as long as the step took leaves at least half of the disk's time to the log.
            Ok(true) => began.elapsed().min(TICK),
            Ok(false) if may_sleep && store.is_idle() => Duration::MAX,
            Ok(false) => TICK,
            Err(error) => {
                if last_error.as_ref() != Some(&error) {
                    tracing::warn!("cannot reclaim disk space: {error}");
                }
                last_error = Some(error);
                TICK
            }
        };
    }
}
