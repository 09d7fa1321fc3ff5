//! Inspecting and managing queues and clusters: [`Admin`], and the types that it returns.

mod cluster;
mod history;
mod pages;
mod queues;
mod tenants;
mod timers;

use futures_util::{Stream, TryStreamExt};
use http::uri::PathAndQuery;

pub use self::{history::HistoryFilter, pages::Pages, queues::DeadLetters};
use super::{Client, Error, ErrorKind};
pub use crate::proto::{
    Assignment, DeadLetter, GetClusterResponse as Cluster, Growth, HistoryEntry, Key, KeyLease,
    KeyOrder, KeyStatus, Limit, ListShardsResponse as Pool, Member, Minute, OutboxTarget, Queue,
    QueueCounters, Schedule, Shard, ShardMove, Source, StoredEvent, StoredTimer, Tenant,
    TenantOrder, Worker, WorkerStatus, member::Role,
};
use crate::{
    codec::Codec,
    proto::{BackupRequest, BackupResponse, GetQueueRequest, Rpc},
};

/// The client for admin calls. Created by [`Client::admin`], and cheap to clone.
///
/// [`call`](Self::call), [`call_once`](Self::call_once) and [`list`](Self::list) send any request
/// in [`proto`](crate::proto). The other methods are shortcuts that build the request for you.
///
/// ```no_run
/// # async fn example(admin: keylane::Admin) -> Result<(), keylane::Error> {
/// admin.pause_queue("orders").await?;
/// admin.call(keylane::proto::PauseQueueRequest { queue: "orders".into() }).await?; // The same.
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Admin(Client);

impl Client {
    /// A client for inspecting and managing queues.
    pub fn admin(&self) -> Admin {
        Admin(self.clone())
    }
}

impl Admin {
    /// Sends a request that is safe to repeat. While a server is unavailable, the request is retried
    /// on the next one, until the client's timeout.
    pub async fn call<R: Rpc>(&self, request: R) -> Result<R::Response, Error> {
        let request = &request;
        self.0.retry(|to| async move { to.unary(request.clone()).await }).await
    }

    /// Sends a request that must not take effect twice, such as a purge. If it gets no response, the
    /// error's [`fate_unknown`](Error::fate_unknown) is true.
    pub async fn call_once<R: Rpc>(&self, request: R) -> Result<R::Response, Error> {
        let probe = GetQueueRequest { queue: request.queue().into(), partial: false };
        self.call_once_after(probe, request).await
    }

    /// Sends `request` once, after `probe` has found a server that is up. A probe only reads, so it can be retried,
    /// and even a refusal shows that the server is up.
    async fn call_once_after<R: Rpc>(
        &self,
        probe: impl Rpc,
        request: R,
    ) -> Result<R::Response, Error> {
        if let Err(error) = self.call(probe).await
            && (error.is_outage() || error.kind() == ErrorKind::Unauthenticated)
        {
            return Err(error);
        }
        let result = self.0.try_once(|to| async move { to.unary(request).await }).await?;
        result.map_err(|error| if error.is_outage() { error.with_unknown_fate() } else { error })
    }

    /// Streams the chunks of a backup. `keylane backup` writes them to a file that can be restored.
    pub async fn backup(
        &self,
    ) -> Result<impl Stream<Item = Result<BackupResponse, Error>> + use<>, Error> {
        let start = self.0.retry(|to| async move {
            let path = PathAndQuery::from_static("/keylane.v1.BackupService/Backup");
            let request = to.request(BackupRequest {});
            to.grpc().await?.server_streaming(request, path, Codec::default()).await
        });
        Ok(start.await?.into_inner().map_err(|status| Error::from_status(&status, "the server")))
    }
}
