//! The methods of [`Admin`] that read a queue's history.

use std::time::SystemTime;

use super::{Admin, Pages};
use crate::proto::{self as pb, HistoryEntry, Minute};

/// Which entries [`Admin::history`] lists. By default, all of them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HistoryFilter(pb::ListHistoryRequest);

impl HistoryFilter {
    /// Only the entries about this key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Only the entries about this worker.
    pub fn worker(mut self, worker: impl Into<String>) -> Self {
        self.0.worker = worker.into();
        self
    }

    /// Only the entries at or after this time.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.0.since = Some(time.into());
        self
    }

    /// Only the entries before this time.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.0.until = Some(time.into());
        self
    }
}

impl Admin {
    /// Lists what has happened in a queue, newest first.
    ///
    /// ```no_run
    /// # async fn example(admin: keylane::Admin) -> Result<(), keylane::Error> {
    /// use keylane::admin::HistoryFilter;
    ///
    /// for entry in admin.history("orders", HistoryFilter::default().key("ada")).first(10).await? {
    ///     println!("{}: {}", entry.kind, entry.detail);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn history(&self, queue: &str, filter: HistoryFilter) -> Pages<HistoryEntry> {
        self.list(pb::ListHistoryRequest { queue: queue.into(), ..filter.0 })
    }

    /// Lists a queue's statistics for each minute in which it was not idle, newest first.
    pub fn minutes(
        &self,
        queue: &str,
        since: Option<SystemTime>,
        until: Option<SystemTime>,
    ) -> Pages<Minute> {
        let (queue, since, until) = (queue.into(), since.map(Into::into), until.map(Into::into));
        self.list(pb::ListMinutesRequest { queue, since, until, ..Default::default() })
    }
}
