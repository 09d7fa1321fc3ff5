//! `ProducerService`: each event goes to the part that its key belongs to.

use std::sync::Arc;

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::{self, BoxStream},
};
use keylane_core::{
    ledger::{self, Refusal},
    limits::{EXPLAINED_REFUSALS, STREAM_CREDIT},
};
use tokio::sync::{Mutex, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::{ELECTION, Gateway, Way, trailing, unavailable};
use crate::server::grpc::refused;
use crate::{
    cluster::{
        Traffic,
        pb::{FeedRequest, Target},
    },
    proto as pb,
    server::{
        access::Caller,
        grpc::{self, Feed, Pending, StreamBatch, hot::producer_service_server::ProducerService},
    },
};

/// The events of a batch that go to one part, and where each stood in the batch.
struct Portion {
    batch: StreamBatch,
    positions: Vec<usize>,
}

/// Events that may go anywhere take turns. In a numbered batch they go the same way each time that it is sent.
fn split(batch: StreamBatch, parts: usize) -> Result<Vec<Portion>, Refusal> {
    let mut turn = batch.request.batch.as_ref().map_or_else(
        || fastrand::usize(..parts),
        |it| {
            (u64::from(crc32fast::hash(&it.producer_id)).wrapping_add(it.sequence) % parts as u64)
                as usize
        },
    );
    let (mut destinations, mut positions) = (Vec::new(), vec![Vec::new(); parts]);
    // An empty batch fences an earlier one, on every part.
    if batch.count() > 0 {
        grpc::check_push(&batch, |route| {
            let index = route.shard(parts as u32).map(|index| index as usize);
            turn += usize::from(index.is_none());
            let index = index.unwrap_or(turn % parts);
            positions[index].push(destinations.len());
            destinations.push(index);
        })?;
    }
    let portions = batch.split(&destinations, parts).into_iter().zip(positions);
    Ok(portions.map(|(batch, positions)| Portion { batch, positions }).collect())
}

/// Why a split batch fails as a whole, if it does. Once any part may be stored, nothing else is certain.
fn verdict<T>(answers: &[Result<T, Status>], numbered: bool, acks: i32) -> Result<(), Status> {
    let lax = [pb::Acks::None, pb::Acks::Leader].map(i32::from).contains(&acks);
    let failures = || answers.iter().filter_map(|answer| answer.as_ref().err());
    let worst = failures().find(|it| it.code() == Code::Unavailable).or(failures().next());
    match worst {
        Some(worst) if failures().count() == answers.len() => Err(worst.clone()),
        // A shard has lost batches that it had confirmed. The producer must start over, and may repeat some events.
        Some(worst) if numbered && lax && worst.code() == Code::FailedPrecondition => {
            Err(worst.clone())
        }
        Some(worst) if numbered => Err(unavailable(worst.message())),
        _ => Ok(()),
    }
}

/// Keeps the answer small, as one shard does.
fn abridge<'a>(results: impl Iterator<Item = &'a mut pb::PushResult>) {
    let errors = results.filter_map(|result| result.error.as_mut());
    errors.skip(EXPLAINED_REFUSALS).for_each(|error| error.message = "refused".into());
}

/// A stream's way to one part.
enum Line {
    Here(grpc::Producer),
    There {
        part: Target,
        /// The stream's credit bounds it.
        batches: mpsc::UnboundedSender<FeedRequest>,
        /// Answers are awaited in the order of their batches.
        answers: Arc<Mutex<BoxStream<'static, Result<pb::PushStreamResponse, Status>>>>,
    },
}

impl Line {
    async fn open(gateway: &Gateway, part: Target) -> Result<Self, Status> {
        let remote = match gateway.way(part.shard, ELECTION).await? {
            Way::Here(shard) => return Ok(Self::Here(grpc::Producer::of_part(shard, part))),
            Way::There(remote) => remote,
        };
        let ((batches, unsent), mut client) =
            (mpsc::unbounded_channel(), remote.client(Traffic::Calls)?);
        let call = async move { client.feed(UnboundedReceiverStream::new(unsent)).await };
        let answers = stream::once(call).flat_map(|opened| match opened {
            Ok(answers) => answers.into_inner().boxed(),
            Err(status) => stream::iter([Err(status)]).boxed(),
        });
        let answers = answers.map(move |answer| {
            answer.map(|it| it.results.unwrap_or_default()).map_err(|status| remote.failed(status))
        });
        Ok(Self::There { part, batches, answers: Arc::new(Mutex::new(answers.boxed())) })
    }

    async fn send(&mut self, batch: StreamBatch) -> Result<Pending, Status> {
        match self {
            Self::Here(producer) => producer.send(batch).await,
            Self::There { part, batches, answers } => {
                _ = batches.send(FeedRequest { target: Some(*part), batch: batch.into_bytes() });
                let answers = answers.clone();
                let ended = || Err(unavailable("a shard's leader has stopped: try again"));
                Ok(async move { answers.lock().await.next().await.unwrap_or_else(ended) }.boxed())
            }
        }
    }
}

/// One producer's stream.
struct Fan {
    gateway: Gateway,
    /// Found with the first batch, and opened when they are needed.
    lines: Vec<(Target, Option<Line>)>,
}

impl Fan {
    async fn send_to(&mut self, index: usize, batch: StreamBatch) -> Result<Pending, Status> {
        match &mut self.lines[index] {
            (_, Some(line)) => line.send(batch).await,
            (part, line) => line.insert(Line::open(&self.gateway, *part).await?).send(batch).await,
        }
    }

    /// Every part gets a batch, if only an empty one, so that the numbers that each sees have no gaps.
    async fn send_split(&mut self, batch: StreamBatch) -> Result<Pending, Status> {
        let (events, acks) = (batch.count(), batch.request.acks);
        let sequence = batch.request.batch.as_ref().map_or(0, |it| it.sequence);
        let portions = split(batch, self.lines.len()).map_err(refused)?;
        let (mut pending, mut places) = (Vec::<BoxFuture<_>>::new(), Vec::new());
        for (index, Portion { batch, positions }) in portions.into_iter().enumerate() {
            let sent = self.send_to(index, batch).await;
            pending.push(sent.map_err(|status| unavailable(status.message()))?);
            places.push(positions);
        }
        Ok(Box::pin(async move {
            let answers = join_all(pending).await;
            verdict(&answers, true, acks)?;
            let mut results = vec![pb::PushResult::default(); events];
            for (answer, positions) in answers.into_iter().flatten().zip(places) {
                for (result, position) in
                    grpc::each_result(answer, positions.len()).into_iter().zip(positions)
                {
                    results[position] = result;
                }
            }
            abridge(results.iter_mut());
            let exceptions = (0..)
                .zip(results)
                .map(|(position, it)| pb::PushException { position, result: Some(it) });
            let exceptions = exceptions.collect();
            Ok(pb::PushStreamResponse {
                sequence,
                exceptions,
                credit: STREAM_CREDIT,
                ..Default::default()
            })
        }))
    }
}

impl Feed for Fan {
    async fn send(&mut self, batch: StreamBatch) -> Result<Pending, Status> {
        if self.lines.is_empty() {
            let parts = self.gateway.parts_for_push(&batch.request.queue).await?;
            self.lines = parts.into_iter().map(|part| (part, None)).collect();
        }
        let count = self.lines.len();
        match batch.request.shard {
            None if count == 1 => self.send_to(0, batch).await,
            None => self.send_split(batch).await,
            // Events of one source would come on several streams, and could overtake each other.
            Some(choice) if choice.count as usize != count => {
                if !self.gateway.is_current(&batch.request.queue, self.lines[0].0).await? {
                    return Err(trailing());
                }
                let message = format!(
                    "the queue has {count} shards, not {}: locate it again, and go on under a new \
                     producer_id",
                    choice.count
                );
                Err(refused(Refusal::new(ledger::Code::OutOfSequence, message)))
            }
            Some(choice) if choice.index < choice.count => {
                self.send_to(choice.index as usize, batch).await
            }
            Some(_) => Err(refused(Refusal::invalid("a shard's index must be below its count"))),
        }
    }
}

#[tonic::async_trait]
impl ProducerService for Gateway {
    async fn push(
        &self,
        request: Request<StreamBatch>,
    ) -> Result<Response<pb::PushResponse>, Status> {
        Caller::of(&request).check(&request.get_ref().request.queue)?;
        let (this, batch) = (self.serving(&request), request.into_inner());
        // Before a queue is made for it.
        if this.shards.has_pool() || this.common.pool > 0 {
            grpc::check_push(&batch, |_| {}).map_err(refused)?;
        }
        let parts = this.parts_for_push(&batch.request.queue).await?;
        if let [only] = parts[..] {
            return this.call(only, batch).await.map(Response::new);
        }
        let (events, acks) = (batch.count(), batch.request.acks);
        let numbered = batch.request.batch.is_some();
        let portions = split(batch, parts.len()).map_err(refused)?.into_iter().zip(parts);
        let (calls, places): (Vec<_>, Vec<_>) = portions
            .filter(|(it, _)| numbered || !it.positions.is_empty())
            .map(|(it, part)| (this.call(part, it.batch), it.positions))
            .unzip();
        let answers = join_all(calls).await;
        verdict(&answers, numbered, acks)?;
        let mut results = vec![pb::PushResult::default(); events];
        for (answer, positions) in answers.into_iter().zip(places) {
            let answered = answer.map(|it| it.results).unwrap_or_else(|status| {
                vec![
                    pb::PushResult { error: Some(grpc::error_of(&status)), ..Default::default() };
                    positions.len()
                ]
            });
            positions
                .into_iter()
                .zip(answered)
                .for_each(|(position, result)| results[position] = result);
        }
        abridge(results.iter_mut());
        Ok(pb::PushResponse { results }.into())
    }

    type PushStreamStream = BoxStream<'static, Result<pb::PushStreamResponse, Status>>;

    async fn push_stream(
        &self,
        request: Request<Streaming<StreamBatch>>,
    ) -> Result<Response<Self::PushStreamStream>, Status> {
        let fan = Fan { gateway: self.serving(&request), lines: Vec::new() };
        Ok(grpc::with_credit(grpc::feed(Caller::of(&request), request.into_inner(), fan)).into())
    }
}
