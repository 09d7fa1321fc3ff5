//! `ProducerService`.

use std::time::SystemTime;

use futures_util::{FutureExt, stream::BoxStream};
use keylane_core::ledger::{BatchNumber, NotStored, Receipt, Refusal, Time};
use keylane_core::limits::{
    EXPLAINED_REFUSALS, HEADER_BYTES, MIN_STREAM_CREDIT, NAME_BYTES, PAYLOAD_BYTES, STREAM_CREDIT,
    UNSEEN_BATCHES,
};
use keylane_core::routing::Route;
use keylane_core::shard::{Acks, NewEvent, PreparedPush, PushBuilder};
use tonic::{Request, Status, Streaming};

use super::field::{self, at_most};
use super::hot::producer_service_server::ProducerService;
use super::{Feed, Pending, Response, StreamBatch, each_result, feed, with_credit};
use crate::cluster::Handle;
use crate::cluster::pb::Target;
use crate::proto::{
    self, PushException, PushResponse, PushResult, PushStreamResponse, ShardChoice,
};
use crate::server::access::Caller;
use crate::server::grpc::refused;

#[derive(Clone)]
pub struct Producer {
    shard: Handle,
    part: Target,
    /// Whether its stream has had a batch.
    fed: bool,
}

impl Producer {
    pub fn new(shard: Handle) -> Self {
        Self::of_part(shard, Target::default())
    }

    pub fn of_part(shard: Handle, part: Target) -> Self {
        Self { shard, part, fed: false }
    }

    /// With no `choice`, a gateway has picked the events. A batch `on_stream` may be empty, to fence an
    /// earlier one.
    fn prepare(
        &self,
        batch: StreamBatch,
        choice: Option<ShardChoice>,
        on_stream: bool,
    ) -> Result<PreparedPush, Refusal> {
        let split = self.part.count > 1 && choice.is_none();
        let may_be_empty = split || (on_stream && batch.count() == 0);
        let (acks, number) = check_head(&batch.request, batch.count().max(may_be_empty.into()))?;
        let now = Time::ZERO + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut push = PushBuilder::new(now, batch.count(), batch.body_bytes());
        for (position, event) in batch.events().enumerate() {
            let event = event.map_err(naming(position))?;
            check(&event).map_err(naming(position))?;
            choice.iter().try_for_each(|it| check_shard(&event, it)).map_err(naming(position))?;
            push.add(event);
        }
        Ok(push
            .finish(&batch.request.queue, number, acks)
            .for_partition(self.part.generation, may_be_empty))
    }

    async fn submit(&self, push: PreparedPush, sequence: u64) -> Pending {
        let (answer, id_step) = (self.shard.push(push).await, self.part.count);
        answer
            .map(move |receipt| Ok(short_results(sequence, id_step, receipt.map_err(refused)?)))
            .boxed()
    }
}

impl Feed for Producer {
    async fn send(&mut self, batch: StreamBatch) -> Result<Pending, Status> {
        let sequence = batch.request.batch.as_ref().map_or(0, |number| number.sequence);
        let choice = batch.request.shard;
        let push = self
            .prepare(batch, choice, true)
            .map_err(refused)?
            .following(std::mem::replace(&mut self.fed, true));
        Ok(self.submit(push, sequence).await)
    }
}

#[tonic::async_trait]
impl ProducerService for Producer {
    async fn push(&self, request: Request<StreamBatch>) -> Response<PushResponse> {
        Caller::of(&request).check(&request.get_ref().request.queue)?;
        let count = request.get_ref().count();
        let push = self.prepare(request.into_inner(), None, false).map_err(refused)?;
        let answer = self.submit(push, 0).await.await?;
        Ok(PushResponse { results: each_result(answer, count) }.into())
    }

    type PushStreamStream = BoxStream<'static, Result<PushStreamResponse, Status>>;

    async fn push_stream(
        &self,
        request: Request<Streaming<StreamBatch>>,
    ) -> Response<Self::PushStreamStream> {
        Ok(with_credit(feed(Caller::of(&request), request.into_inner(), self.clone())).into())
    }
}

/// Finds whatever a shard would find invalid in a push, and shows `visit` the route of each event.
pub fn check_push(batch: &StreamBatch, mut visit: impl FnMut(Route<'_>)) -> Result<(), Refusal> {
    check_head(&batch.request, batch.count())?;
    for (position, event) in batch.events().enumerate() {
        let event = event.map_err(naming(position))?;
        check(&event).map_err(naming(position))?;
        visit(route(&event));
    }
    Ok(())
}

fn route<'a>(event: &NewEvent<'a>) -> Route<'a> {
    let position = event.position.map(|(source, offset)| (source.as_bytes(), offset));
    Route { key: event.key.as_bytes(), dedup_id: event.dedup_id.as_bytes(), position }
}

fn naming(position: usize) -> impl Fn(Refusal) -> Refusal {
    move |cause| Refusal::invalid(format!("event {position} of the push: {cause}"))
}

fn check_head(
    request: &proto::PushStreamRequest,
    events: usize,
) -> Result<(Acks, Option<BatchNumber>), Refusal> {
    let (acks, number) = (request.acks, request.batch.clone());
    field::queue(&request.queue)?;
    field::batch(events, "events")?;
    if events == 0 {
        return Err(Refusal::invalid("the push has no events: send at least one"));
    }
    let acks = match proto::Acks::try_from(acks) {
        Ok(proto::Acks::None) => Acks::None,
        Ok(proto::Acks::Leader) => Acks::Leader,
        Ok(proto::Acks::Unspecified | proto::Acks::Quorum) => Acks::Quorum,
        Ok(proto::Acks::All) => Acks::All,
        Err(_) => {
            return Err(Refusal::invalid(format!(
                "acks is {acks}: use one of the values of keylane.v1.Acks"
            )));
        }
    };
    Ok((acks, number.map(batch_number).transpose()?))
}

/// No client can put a key on a second shard.
fn check_shard(event: &NewEvent<'_>, choice: &ShardChoice) -> Result<(), Refusal> {
    match route(event).shard(choice.count.max(1)) {
        Some(index) if index != choice.index => Err(Refusal::invalid(format!(
            "it belongs to shard {index}, not {}: see docs/shards.md, or leave `shard` out",
            choice.index
        ))),
        _ => Ok(()),
    }
}

#[inline]
fn check(event: &NewEvent<'_>) -> Result<(), Refusal> {
    let NewEvent { key, payload, kind, headers, dedup_id, position, .. } = event;
    field::key(key)?;
    at_most(
        "the payload",
        payload.len(),
        PAYLOAD_BYTES,
        "bytes",
        "store it elsewhere and push a reference",
    )?;
    at_most("the type", kind.len(), NAME_BYTES, "bytes", "shorten it")?;
    at_most(
        "the dedup_id",
        dedup_id.len(),
        NAME_BYTES,
        "bytes",
        "use a shorter one, such as its hash",
    )?;
    if !headers.is_empty() {
        let bytes = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        at_most("it", bytes, HEADER_BYTES, "bytes of headers", "move some into the payload")?;
    }
    if let Some((source, _)) = position {
        at_most("the source", source.len(), NAME_BYTES, "bytes", "shorten it")?;
    }
    Ok(())
}

fn batch_number(batch: proto::BatchNumber) -> Result<BatchNumber, Refusal> {
    let proto::BatchNumber { producer_id, sequence, seen } = batch;
    let producer = producer_id[..]
        .try_into()
        .map_err(|_| Refusal::invalid("producer_id must be 16 random bytes"))?;
    if seen >= sequence || sequence - seen > UNSEEN_BATCHES {
        return Err(Refusal::invalid(format!(
            "batch {sequence} has seen {seen}: that must be 1 to {UNSEEN_BATCHES} below it"
        )));
    }
    Ok(BatchNumber { producer, sequence, seen })
}

fn short_results(sequence: u64, id_step: u32, receipt: Receipt) -> PushStreamResponse {
    let exceptions = exception_results(receipt.not_stored)
        .map(|(position, it)| PushException { position, result: Some(it) });
    PushStreamResponse {
        sequence,
        first_id: receipt.first_id.0,
        exceptions: exceptions.collect(),
        // A producer has a stream to each shard. With full credit on all, its pushes would crowd out the workers.
        credit: (STREAM_CREDIT / id_step.max(1)).max(MIN_STREAM_CREDIT),
        id_step,
    }
}

fn exception_results(exceptions: Vec<(u32, NotStored)>) -> impl Iterator<Item = (u32, PushResult)> {
    let mut refusals = 0;
    exceptions.into_iter().map(move |(position, exception)| {
        let mut result = PushResult::from(exception);
        if let Some(error) = &mut result.error {
            refusals += 1;
            if refusals > EXPLAINED_REFUSALS {
                error.message = "refused".into();
            }
        }
        (position, result)
    })
}

impl From<NotStored> for PushResult {
    fn from(exception: NotStored) -> Self {
        match exception {
            NotStored::Duplicate(original) => {
                Self { id: original.unwrap_or_default().0, duplicate: true, error: None }
            }
            refused => Self { id: 0, duplicate: false, error: refused.refusal().map(Into::into) },
        }
    }
}
