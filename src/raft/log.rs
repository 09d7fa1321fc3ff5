//! Raft's log and vote, kept in [`Storage`], and the ids that are stored with the vote.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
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
    convert::{self, pb::Identity},
    error::{Alarm, Error},
    types::{Entry, LogId, Types, Vote},
};

/// What is read at once, to be applied or sent to a follower.
const READ_BYTES: usize = MIB;

#[derive(Clone)]
pub struct Log {
    storage: Storage,
    alarm: Alarm,
    identity: Arc<Mutex<Identity>>,
    saving: Arc<tokio::sync::Mutex<()>>,
}

impl Log {
    /// The identity is all zeros if none is stored.
    pub fn open(storage: Storage, alarm: Alarm) -> Result<Self, Error> {
        let identity = convert::decode(storage.vote().unwrap_or_default())?;
        Ok(Self {
            storage,
            alarm,
            identity: Arc::new(Mutex::new(identity)),
            saving: Arc::default(),
        })
    }

    pub(super) fn identity(&self) -> Identity {
        *self.identity.lock()
    }

    /// Changes the identity, durably.
    pub(super) async fn amend(&self, change: impl FnOnce(&mut Identity)) -> Result<(), Error> {
        let _in_order = self.saving.lock().await;
        let mut identity = self.identity();
        change(&mut identity);
        self.storage.save_vote(identity.encode_to_vec().into()).await?;
        *self.identity.lock() = identity;
        Ok(())
    }

    /// The first entries of `range`: none only if the log has none of them.
    async fn read(&self, range: Range<u64>, purpose: Purpose) -> io::Result<Vec<Entry>> {
        let entries = self.storage.entries(range, READ_BYTES, purpose).await;
        let entries = entries.map_err(|error| self.alarm.raise(error))?.into_iter();
        entries
            .map(|entry| convert::raft_entry(entry).map_err(|error| self.alarm.raise(error)))
            .collect()
    }

    fn stream(&self, range: Range<u64>) -> impl Stream<Item = io::Result<Entry>> + Send {
        let pieces = stream::try_unfold(range, move |range| async move {
            let entries = if range.is_empty() {
                vec![]
            } else {
                self.read(range.clone(), Purpose::Apply).await?
            };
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
        // Only replication reads this way.
        let mut entries = self.read(start..end, Purpose::Send).await?;
        // Entries that start later would be sent as if they followed `start - 1`.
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
            last_log_id: self.storage.last().map(convert::raft_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let saved = self.amend(|identity| identity.vote = Some((*vote).into())).await;
        saved.map_err(|error| self.alarm.raise(error))
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.storage.set_committed(committed.map(convert::stored_id));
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
        let (entries, alarm) =
            (entries.into_iter().map(convert::stored_entry).collect(), self.alarm.clone());
        let appended = self.storage.append(entries, move |result| {
            flushed.io_completed(result.map_err(|error| alarm.raise(error)));
        });
        appended.await.map_err(|error| self.alarm.raise(error))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let truncated = self.storage.truncate_after(last.map(|last| last.index)).await;
        truncated.map_err(|error| self.alarm.raise(error))
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.storage.purge(convert::stored_id(last)).await.map_err(|error| self.alarm.raise(error))
    }
}

#[cfg(test)]
mod tests;
