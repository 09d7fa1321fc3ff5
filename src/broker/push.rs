//! Pushes. Each event goes to the partition that its key belongs to.

use futures_util::{FutureExt, Stream, StreamExt, future::join_all};
use keylane_core::{
    ledger::{Code, Refusal, TENANT_VERSION},
    limits::STREAM_CREDIT,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Broker, catalog::catalog_behind, partition_of_key};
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
            wire::push::check(&batch, |_| {})?;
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
        let partitions = self.partitions(&request.queue).await?;
        let index =
            partition_of_key(&request.key, partitions.len()).filter(|_| !request.name.is_empty());
        let index = index.ok_or_else(|| {
            Error::invalid("only a named timer can be cancelled: give its key and its name")
        })?;
        self.require_tenant_version("a timer")?;
        self.call(partitions[index], request, LocalShard::cancel_timer).await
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

    pub(super) async fn push_to(
        &self,
        partitions: Vec<Target>,
        batch: PushBatch,
    ) -> Result<pb::PushResponse> {
        if let [only] = partitions[..] {
            return self.push_share(only, batch).await;
        }
        let (mut split, shares) = Split::new(batch, partitions.len())?;
        let wanted = |share: &PushBatch| share.count() > 0 || share.request.batch.is_some();
        let calls = shares.into_iter().zip(partitions).filter(|(share, _)| wanted(share));
        let calls = calls.map(|(share, target)| self.push_share(target, share));
        let responses = join_all(calls.collect::<Vec<_>>()).await;
        split.positions.retain(|positions| split.numbered || !positions.is_empty());
        Ok(pb::PushResponse { results: split.merge(responses, |it, _| it.results)? })
    }

    async fn push_share(&self, target: Target, share: PushBatch) -> Result<pb::PushResponse> {
        let Some(scope) = share.messages else {
            return self.call(target, share, LocalShard::push).await;
        };
        let (push, dedup_across_keys) = (share.into_bytes(), scope == DedupScope::Queue);
        self.call(target, SendPart { push, dedup_across_keys }, LocalShard::send).await
    }

    /// Stores a producer's batches in order, and yields their responses in the same order. It reads at most the
    /// stream's credit ahead of the responses.
    pub fn push_stream(
        self,
        mut batches: impl Stream<Item = Result<PushBatch>> + Send + Unpin + 'static,
    ) -> Responses<PushStreamResponse> {
        let (responses, pending) = mpsc::channel::<PendingPush>(STREAM_CREDIT as usize);
        let mut router = Router { broker: self, queue: String::new(), partitions: Vec::new() };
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
            None => self.send_split(batch).await,
            // One key's events would arrive on several streams, and could overtake each other.
            Some(choice) if choice.count as usize != count => {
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
            Some(choice) if choice.index < choice.count => {
                self.send_to(choice.index as usize, batch).await
            }
            Some(_) => Err(Error::invalid("a shard's index must be below its count")),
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

    /// Every partition gets a share, even an empty one, so that each sees batch numbers without gaps.
    async fn send_split(&mut self, batch: PushBatch) -> Result<PendingPush> {
        let sequence = batch.request.batch.as_ref().map_or(0, |number| number.sequence);
        let ((split, shares), mut pending) =
            (Split::new(batch, self.partitions.len())?, Vec::new());
        for (index, share) in shares.into_iter().enumerate() {
            let sent = self.send_to(index, share).await;
            pending.push(sent.map_err(|error| Error::unavailable(error.message()))?);
        }
        Ok(Box::pin(async move {
            let results = split.merge(join_all(pending).await, wire::push::each_result)?;
            let exception = |(position, it)| pb::PushException { position, result: Some(it) };
            let exceptions = (0..).zip(results).map(exception).collect();
            let credit = STREAM_CREDIT;
            Ok(PushStreamResponse { sequence, exceptions, credit, ..Default::default() })
        }))
    }
}

/// A batch that has been split among partitions, with what is needed to merge their responses.
struct Split {
    /// For each share, the positions of its events in the batch.
    positions: Vec<Vec<usize>>,
    events: usize,
    numbered: bool,
    /// Whether the producer accepts that a confirmed batch may be lost in a failover.
    may_be_lost: bool,
}

impl Split {
    /// Also returns each partition's share.
    fn new(batch: PushBatch, partitions: usize) -> Result<(Self, Vec<PushBatch>)> {
        // Events that may go anywhere go to the partitions in turn. In a numbered batch they must go the same way
        // each time that it is sent.
        let mut turn = batch.request.batch.as_ref().map_or_else(
            || fastrand::usize(..partitions),
            |number| {
                let hash = u64::from(crc32fast::hash(&number.producer_id));
                (hash.wrapping_add(number.sequence) % partitions as u64) as usize
            },
        );
        let (mut destinations, mut positions) = (Vec::new(), vec![Vec::new(); partitions]);
        // An empty batch is valid on a stream. It takes the number of an unanswered batch on every partition, so that
        // the original can no longer be stored.
        if batch.count() > 0 {
            wire::push::check(&batch, |route| {
                let index = route.shard(partitions as u32).map(|index| index as usize);
                turn += usize::from(index.is_none());
                let index = index.unwrap_or(turn % partitions);
                positions[index].push(destinations.len());
                destinations.push(index);
            })?;
        }
        let split = Self {
            positions,
            events: batch.count(),
            numbered: batch.request.batch.is_some(),
            may_be_lost: matches!(batch.request.acks(), pb::Acks::None | pb::Acks::Leader),
        };
        Ok((split, batch.split(&destinations, partitions)))
    }

    /// Returns a result for each event of the batch. `results` reads one response, given the size of its share.
    fn merge<T>(
        self,
        responses: Vec<Result<T>>,
        results: fn(T, usize) -> Vec<PushResult>,
    ) -> Result<Vec<PushResult>> {
        self.check_whole(&responses)?;
        let mut merged = vec![PushResult::default(); self.events];
        for (response, positions) in responses.into_iter().zip(self.positions) {
            let results = response.map(|it| results(it, positions.len())).unwrap_or_else(|error| {
                let failed = PushResult { error: Some(error.for_event()), ..Default::default() };
                vec![failed; positions.len()]
            });
            positions.into_iter().zip(results).for_each(|(at, result)| merged[at] = result);
        }
        wire::push::shorten_errors(merged.iter_mut());
        Ok(merged)
    }

    /// Fails if the batch fails as a whole.
    fn check_whole<T>(&self, responses: &[Result<T>]) -> Result<()> {
        let errors = || responses.iter().filter_map(|response| response.as_ref().err());
        let Some(worst) = errors().find(|it| it.is_unavailable()).or(errors().next()) else {
            return Ok(());
        };
        // A shard has lost batches that it had confirmed. The producer must start over, and may repeat events.
        let lost = self.may_be_lost && worst.code() == tonic::Code::FailedPrecondition;
        if errors().count() == responses.len() || (self.numbered && lost) {
            Err(worst.clone())
        } else if self.numbered {
            // Other partitions may have stored their shares, so the producer must send the batch again.
            Err(Error::unavailable(worst.message()))
        } else {
            Ok(())
        }
    }
}
