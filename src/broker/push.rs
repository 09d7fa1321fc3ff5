//! Pushes. Each event goes to the partition that its key belongs to.

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{BoxFuture, join_all},
};
use keylane_core::{
    ledger::{Code, Refusal, TENANT_VERSION},
    limits::STREAM_CREDIT,
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Broker, CATALOG_TIMEOUT, catalog::catalog_behind, moving_keys::until_routed, split_push::Split,
};
use crate::{
    cluster::{LEADER_WAIT, LocalShard, PendingPush, PushStream},
    proto::{self as pb, PushResult, PushStreamResponse},
    wire::{
        self, DedupScope, Error, PushBatch, Responses, Result, field,
        internal::{SendPart, Target},
    },
};

impl Broker {
    pub async fn push(&self, batch: PushBatch) -> Result<pb::PushResponse> {
        self.caller.check(&batch.request.queue)?;
        self.check_timers(&batch)?;
        if self.shards().has_pool() || self.shared.options.shard_pool > 0 {
            // An invalid push must not create a queue in the pool.
            wire::push::check(&batch, None, |_| {})?;
        }
        let partitions = self.partitions_for_push(&batch.request.queue).await?;
        self.push_to(partitions, batch).await
    }

    /// Pushes one event, and fails if it is refused.
    pub async fn push_one(&self, queue: String, event: pb::Event) -> Result<PushResult> {
        let request = pb::PushRequest { queue, events: vec![event], ..Default::default() };
        let batch = PushBatch::from_bytes(prost::Message::encode_to_vec(&request).into())?;
        drop(request);
        let mut result = self.push(batch).await?.results.pop().unwrap_or_default();
        let Some(error) = result.error.take() else { return Ok(result) };
        let retry_after = error.retry_after.and_then(|delay| delay.try_into().ok());
        Err(Error::new(error.code(), error.message, retry_after))
    }

    pub async fn cancel_timer(
        &self,
        request: pb::CancelTimerRequest,
    ) -> Result<pb::CancelTimerResponse> {
        self.caller.check(&request.queue)?;
        field::key(&request.key)?;
        field::timer_name(&request.name)?;
        if request.key.is_empty() || request.name.is_empty() {
            return Err(Error::invalid(
                "only a named timer can be cancelled: give its key and its name",
            ));
        }
        self.require_tenant_version("a timer")?;
        let cancel = |request: pb::CancelTimerRequest| async move {
            let mut cancelled = false;
            for target in self.holders_of(&request.queue, &request.key).await? {
                cancelled |=
                    self.call(target, request.clone(), LocalShard::cancel_timer).await?.cancelled;
            }
            Ok(pb::CancelTimerResponse { cancelled })
        };
        let is_growing = self.is_growing(&request.queue);
        until_routed(is_growing, request, cancel).await
    }

    /// Refuses timers during an upgrade. A leader of the previous release would ignore them, and deliver at once.
    fn check_timers(&self, batch: &PushBatch) -> Result<()> {
        let is_upgraded = self.shards().shard_zero()?.has_version(TENANT_VERSION);
        match !is_upgraded && wire::push::has_timers(batch)? {
            true => self.require_tenant_version("a timer"),
            false => Ok(()),
        }
    }

    pub(super) fn require_tenant_version(&self, feature: &str) -> Result<()> {
        Ok(self.shards().shard_zero()?.require_version(TENANT_VERSION, feature)?)
    }

    /// If the queue has just grown, what its former partitions refuse is sent again to the new ones.
    pub(super) async fn push_to(
        &self,
        partitions: Vec<Target>,
        batch: PushBatch,
    ) -> Result<pb::PushResponse> {
        let may_be_misrouted = batch.request.batch.is_some()
            && (partitions.len() > 1 || self.is_growing(&batch.request.queue));
        let again = may_be_misrouted.then(|| batch.clone());
        match (self.push_shares(partitions, batch).await, again) {
            (Err(error), Some(batch)) if error.is_misrouted() => {
                Box::pin(self.push_numbered_again(batch)).await
            }
            (response, _) => response,
        }
    }

    async fn push_shares(
        &self,
        partitions: Vec<Target>,
        batch: PushBatch,
    ) -> Result<pb::PushResponse> {
        if let [only] = partitions[..] {
            return self.push_share(only, batch).await;
        }
        let (split, shares) = Split::new(batch, partitions.len(), None)?;
        let calls =
            split.indexes.iter().zip(shares).map(|(at, it)| self.push_share(partitions[*at], it));
        let responses = join_all(calls.collect::<Vec<_>>()).await;
        Ok(pb::PushResponse { results: split.merge(responses)? })
    }

    async fn push_share(&self, target: Target, share: PushBatch) -> Result<pb::PushResponse> {
        let again = (share.request.batch.is_none() && self.is_growing(&share.request.queue))
            .then(|| share.clone());
        let response = match share.messages {
            None => self.call(target, share, LocalShard::push).await,
            Some(scope) => {
                let (push, dedup_across_keys) = (share.into_bytes(), scope == DedupScope::Queue);
                self.call(target, SendPart { push, dedup_across_keys }, LocalShard::send).await
            }
        };
        match (response, again) {
            (Err(error), Some(share)) if error.is_misrouted() => {
                self.push_share_again(target, share).await
            }
            (response, _) => response,
        }
    }

    fn push_share_again(
        &self,
        refused_by: Target,
        share: PushBatch,
    ) -> BoxFuture<'_, Result<pb::PushResponse>> {
        Box::pin(async move {
            let queue = &share.request.queue;
            _ = timeout(CATALOG_TIMEOUT, self.growth_beyond(queue, refused_by.count as usize))
                .await;
            match self.partitions(queue).await? {
                partitions if partitions.len() > refused_by.count as usize => {
                    self.push_shares(partitions, share).await
                }
                _ => Err(Refusal::misrouted(queue).into()),
            }
        })
    }

    /// Some partitions may have stored the batch before the queue grew. Only their responses on streams say which.
    async fn push_numbered_again(&self, mut batch: PushBatch) -> Result<pb::PushResponse> {
        self.await_layout(&batch.request.queue).await;
        batch.request.shard = None;
        let (events, mut router) = (batch.count(), Router::new(self.clone()));
        let response = router.send(batch).await?.await?;
        Ok(pb::PushResponse { results: wire::push::each_result(response, events) })
    }

    /// Stores a producer's batches in order, and yields their responses in the same order. It reads at most the
    /// stream's credit ahead of the responses.
    pub fn push_stream(
        self,
        mut batches: impl Stream<Item = Result<PushBatch>> + Send + Unpin + 'static,
    ) -> Responses<PushStreamResponse> {
        let (responses, pending) = mpsc::channel::<PendingPush>(STREAM_CREDIT as usize);
        let mut router = Router::new(self);
        tokio::spawn(async move {
            while let Ok(slot) = responses.reserve().await {
                let batch = tokio::select! {
                    batch = batches.next() => batch,
                    () = responses.closed() => None,
                };
                let Some(batch) = batch else { return };
                match async { router.send(batch?).await }.await {
                    Ok(response) => slot.send(response),
                    Err(error) => return slot.send(std::future::ready(Err(error)).boxed()),
                }
            }
        });
        ReceiverStream::new(pending).then(|response| response).boxed()
    }
}

/// Sends the batches of one producer's stream to their partitions.
struct Router {
    broker: Broker,
    queue: String,
    /// Looked up with the first batch. The stream to each is opened when it is first needed.
    partitions: Vec<(Target, Option<PushStream>)>,
}

impl Router {
    fn new(broker: Broker) -> Self {
        Self { broker, queue: String::new(), partitions: Vec::new() }
    }

    async fn send(&mut self, batch: PushBatch) -> Result<PendingPush> {
        let queue = &batch.request.queue;
        self.broker.caller.check(queue)?;
        self.broker.check_timers(&batch)?;
        if batch.request.batch.is_none() {
            return Err(Error::invalid("a batch on a stream has no number: set `batch`"));
        }
        if self.partitions.is_empty() {
            let partitions = self.broker.partitions_for_push(queue).await?;
            self.partitions = partitions.into_iter().map(|target| (target, None)).collect();
            self.queue.clone_from(queue);
        } else if self.queue != *queue {
            return Err(Error::invalid("a stream pushes to one queue: open another for each"));
        }
        let count = self.partitions.len();
        // A batch from another node has been routed already.
        match batch.request.shard.filter(|_| self.broker.pinned.is_none()) {
            None if count == 1 => self.send_to(0, batch).await,
            None => self.send_split(batch, None).await,
            Some(choice)
                if choice.index >= choice.count && count.is_multiple_of(choice.count as usize) =>
            {
                Err(Error::invalid("a shard's index must be below its count"))
            }
            Some(choice) if choice.count as usize == count => {
                self.send_to(choice.index as usize, batch).await
            }
            // The queue has grown since the producer located it.
            Some(choice) if count.is_multiple_of(choice.count as usize) => {
                self.send_split(batch, Some(choice)).await
            }
            // One key's events would arrive on several streams, and could overtake each other.
            Some(choice) => {
                if !self.broker.is_current(queue, self.partitions[0].0).await? {
                    return Err(catalog_behind());
                }
                let message = format!(
                    "the queue has {count} shards, not {}: locate it again, and go on under a new \
                     producer_id",
                    choice.count
                );
                Err(Refusal::new(Code::OutOfSequence, message).into())
            }
        }
    }

    async fn send_to(&mut self, index: usize, batch: PushBatch) -> Result<PendingPush> {
        let stream = match &mut self.partitions[index] {
            (_, Some(stream)) => stream,
            (target, stream) => {
                stream.insert(self.broker.client(*target, LEADER_WAIT).await?.push_stream()?)
            }
        };
        stream.send(batch).await
    }

    async fn send_split(
        &mut self,
        batch: PushBatch,
        choice: Option<pb::ShardChoice>,
    ) -> Result<PendingPush> {
        let sequence = batch.request.batch.as_ref().map_or(0, |number| number.sequence);
        let ((split, shares), mut pending) =
            (Split::new(batch, self.partitions.len(), choice)?, Vec::new());
        for (index, share) in split.indexes.iter().zip(shares) {
            let sent = self.send_to(*index, share).await;
            pending.push(sent.map_err(|error| Error::unavailable(error.message()))?);
        }
        Ok(Box::pin(async move {
            let results = split.merge_streamed(join_all(pending).await)?;
            let exception = |(position, it)| pb::PushException { position, result: Some(it) };
            let exceptions = (0..).zip(results).map(exception).collect();
            let credit = STREAM_CREDIT;
            Ok(PushStreamResponse { sequence, exceptions, credit, ..Default::default() })
        }))
    }
}
