//! Sends requests to a shard from other threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_channel::oneshot;
use keylane_core::ledger::{Code, Receipt, Refusal};
use keylane_core::limits::QUEUED_PUSH_BYTES;
use keylane_core::shard::{PreparedPush, Reply, Request, SessionId, View};
use tokio::sync::{Semaphore, mpsc};

use super::request_groups::{self, Requests};

#[derive(Clone)]
pub struct ShardHandle {
    requests: mpsc::Sender<Request>,
    sessions: Arc<AtomicU64>,
    push_bytes: Arc<Semaphore>,
}

impl ShardHandle {
    /// Call this on the runtime that serves the connections.
    pub fn channel() -> (Self, Requests) {
        let (requests, receiver) = request_groups::channel();
        let push_bytes = Arc::new(Semaphore::new(QUEUED_PUSH_BYTES));
        (Self { requests, sessions: Arc::default(), push_bytes }, receiver)
    }

    pub fn new_session(&self) -> SessionId {
        SessionId(self.sessions.fetch_add(1, Ordering::Relaxed))
    }

    /// Waits until the channel has room for the push's bytes, and queues it. Returns a future of the result.
    pub async fn push(
        &self,
        push: PreparedPush,
    ) -> impl Future<Output = Result<Receipt, Refusal>> + use<> {
        let permits = push.size().min(QUEUED_PUSH_BYTES) as u32;
        let push = push.holding(self.push_bytes.clone().acquire_many_owned(permits).await);
        let (reply, response) = oneshot::channel();
        self.send(Request::Push(push, reply)).await;
        Self::response(response)
    }

    pub async fn send(&self, request: Request) {
        if let Err(unsent) = self.requests.send(request).await {
            unsent.0.refuse(Self::stopped());
        }
    }

    /// Drops the request if the channel is full.
    pub fn try_send(&self, request: Request) {
        _ = self.requests.try_send(request);
    }

    /// Sends the request that `request` builds, and waits for the shard's reply.
    pub async fn call<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Refusal> {
        let (reply, response) = oneshot::channel();
        self.send(request(reply)).await;
        Self::response(response).await
    }

    async fn response<T>(response: oneshot::Receiver<Result<T, Refusal>>) -> Result<T, Refusal> {
        response.await.unwrap_or_else(|_| Err(Self::stopped()))
    }

    /// Runs `inspect` on the shard's thread.
    pub async fn inspect<T: Send + 'static>(
        &self,
        inspect: impl FnOnce(View<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.call(|reply| Request::Inspect(Box::new(|view| _ = reply.send(view.and_then(inspect)))))
            .await
    }

    pub fn stopped() -> Refusal {
        Refusal::new(Code::Unavailable, "the server is stopping: try again when it is back")
    }
}
