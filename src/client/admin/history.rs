//! Reading a queue's history.

use std::time::SystemTime;

use super::{Admin, pages::Pages};
use crate::proto::{
    self as pb, HistoryEntry, Minute, history_service_client::HistoryServiceClient,
};

/// Which entries [`Admin::history`] lists. By default, all of them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HistoryFilter(pb::ListHistoryRequest);

impl HistoryFilter {
    /// Only those about this key.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Only those about this worker.
    pub fn worker(mut self, worker: impl Into<String>) -> Self {
        self.0.worker = worker.into();
        self
    }

    /// Only those from this time on.
    pub fn since(mut self, time: SystemTime) -> Self {
        self.0.since = Some(time.into());
        self
    }

    /// Only those before this time.
    pub fn until(mut self, time: SystemTime) -> Self {
        self.0.until = Some(time.into());
        self
    }
}

/// Lists the `$items` of a request's pages.
macro_rules! pages {
    ($admin:expr, $method:ident, $items:ident, $request:expr) => {{
        let (client, first) = ($admin.client.clone(), $request);
        Pages::new(move |page_token| {
            let (client, mut request) = (client.clone(), first.clone());
            request.page_token = page_token;
            async move {
                let call = |transport| {
                    let request = request.clone();
                    async move { HistoryServiceClient::new(transport).$method(request).await }
                };
                let page = client.call(call).await?;
                Ok((page.$items, page.next_page_token))
            }
        })
    }};
}

impl Admin {
    /// What has happened in a queue, newest first.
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
        let request = pb::ListHistoryRequest { queue: queue.into(), ..filter.0 };
        pages!(self, list_history, entries, request)
    }

    /// A queue's figures for each minute in which it was not idle, newest first.
    pub fn minutes(
        &self,
        queue: &str,
        since: Option<SystemTime>,
        until: Option<SystemTime>,
    ) -> Pages<Minute> {
        let (queue, since, until) = (queue.into(), since.map(Into::into), until.map(Into::into));
        let request = pb::ListMinutesRequest { queue, since, until, ..Default::default() };
        pages!(self, list_minutes, minutes, request)
    }
}
