//! Raft's log and vote, kept in [`Storage`]. The node id and the cluster id are stored together with the vote.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::{Stream, TryStreamExt, stream};
use keylane_core::limits::MIB;
use keylane_storage::{Purpose, Storage};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use prost::Message;

use super::{
    convert::{
        self,
        pb::{self, Identity},
    },
    error::{Error, FatalError},
    types::{Entry, LogId, Types, Vote},
};

/// The most bytes of entries that are read at once, to apply them or to send them to a follower.
const READ_BYTES: usize = MIB;

#[derive(Clone)]
pub struct Log {
    storage: Storage,
    fatal_error: FatalError,
    identity: Arc<Mutex<Identity>>,
    saving: Arc<tokio::sync::Mutex<()>>,
    /// Set while this replica leads other voters. It then records a commit before it confirms it, without a sync, so
    /// that after a crash `divergence.rs` still knows which entries were confirmed.
    pub records_commits: Arc<AtomicBool>,
}

impl Log {
    /// The identity is all zeros if none is stored.
    pub fn open(storage: Storage, fatal_error: FatalError) -> Result<Self, Error> {
        let identity = Arc::new(Mutex::new(convert::decode(storage.vote().unwrap_or_default())?));
        Ok(Self {
            storage,
            fatal_error,
            identity,
            saving: Arc::default(),
            records_commits: Arc::default(),
        })
    }

    pub fn identity(&self) -> Identity {
        *self.identity.lock()
    }

    pub fn last(&self) -> Option<LogId> {
        self.storage.last().map(convert::raft_id)
    }

    /// Whether the log ends before this entry, or has another one in its place.
    pub fn lacks(&self, entry: pb::LogId) -> bool {
        self.storage.last().map(|last| last.index) < Some(entry.index)
            || self.storage.log_id(entry.index).is_some_and(|own| own.term != entry.term)
    }

    /// Changes the identity, and returns once the change is on disk.
    pub async fn update_identity(&self, change: impl FnOnce(&mut Identity)) -> Result<(), Error> {
        let _in_order = self.saving.lock().await;
        let mut identity = self.identity();
        change(&mut identity);
        self.storage.save_vote(identity.encode_to_vec().into()).await?;
        *self.identity.lock() = identity;
        Ok(())
    }

    /// Reads the first entries of `range`. The result is empty only if the log has none of them.
    async fn read(&self, range: Range<u64>, purpose: Purpose) -> io::Result<Vec<Entry>> {
        let entries = self.storage.entries(range, READ_BYTES, purpose).await;
        let entries = self.fatal_error.check(entries)?.into_iter().map(convert::raft_entry);
        entries.map(|entry| self.fatal_error.check(entry)).collect()
    }

    fn stream(&self, range: Range<u64>) -> impl Stream<Item = io::Result<Entry>> + Send {
        let pieces = stream::try_unfold(range, move |range| async move {
            if range.is_empty() {
                return Ok(None);
            }
            let entries = self.read(range.clone(), Purpose::Apply).await?;
            let rest = entries.last().map(|last| last.log_id.index + 1..range.end);
            io::Result::Ok(rest.map(|rest| (stream::iter(entries.into_iter().map(Ok)), rest)))
        });
        pieces.try_flatten()
    }
}

fn half_open(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end + 1,
        Bound::Excluded(end) => *end,
        Bound::Unbounded => u64::MAX,
    };
    start..end
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(half_open(range)).try_collect().await
    }

    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.stream(half_open(range))
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        // openraft calls this only for replication.
        let mut entries = self.read(start..end, Purpose::Send).await?;
        // If `start` has been purged, return nothing: openraft would send later entries as if they followed `start -
        // 1`.
        if entries.first().is_some_and(|first| first.log_id.index != start) {
            entries.clear();
        }
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.identity().vote.map(Vote::from))
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(LogState {
            last_purged_log_id: self.storage.purged().map(convert::raft_id),
            last_log_id: self.last(),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let saved = self.update_identity(|identity| identity.vote = Some((*vote).into())).await;
        self.fatal_error.check(saved)
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.storage.set_committed(committed.map(convert::stored_id));
        if self.records_commits.load(Relaxed) {
            self.storage.try_write_watermark();
        }
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.storage.committed().map(convert::raft_id))
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let entries = entries.into_iter().map(convert::stored_entry).collect();
        let fatal_error = self.fatal_error.clone();
        let on_sync = move |result| flushed.io_completed(fatal_error.check(result));
        self.fatal_error.check(self.storage.append(entries, on_sync).await)
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.fatal_error.check(self.storage.truncate_after(last.map(|last| last.index)).await)
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.fatal_error.check(self.storage.purge(convert::stored_id(last)).await)
    }
}

#[cfg(test)]
mod tests;
