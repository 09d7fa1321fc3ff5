//! A producer's stream: batches go in, and their answers come out in the same order.

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use keylane_core::ledger::Refusal;
use keylane_core::limits::STREAM_CREDIT;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{StreamBatch, status};
use crate::proto::{PushException, PushResult, PushStreamRequest, PushStreamResponse};
use crate::server::access::Caller;
use crate::server::grpc::refused;

/// The answer to one batch, which may not have come yet.
pub type Pending = BoxFuture<'static, Result<PushStreamResponse, Status>>;
type Answers = BoxStream<'static, Result<PushStreamResponse, Status>>;

/// Where a stream's batches go.
pub trait Feed: Send + 'static {
    /// Returns once the batch is in line.
    fn send(&mut self, batch: StreamBatch) -> impl Future<Output = Result<Pending, Status>> + Send;
}

/// Reads never more than the stream's credit ahead of the answers.
pub(crate) fn feed(
    caller: Caller,
    mut batches: impl Stream<Item = Result<StreamBatch, Status>> + Send + Unpin + 'static,
    mut to: impl Feed,
) -> Answers {
    let (answers, pending) = mpsc::channel::<Pending>(STREAM_CREDIT as usize);
    tokio::spawn(async move {
        let mut queue = None;
        while let Ok(slot) = answers.reserve().await {
            let batch = tokio::select! {
                batch = batches.next() => batch,
                () = answers.closed() => None,
            };
            let Some(batch) = batch else { return };
            let sent = async {
                let batch = batch.map_err(status::unreadable)?;
                caller.check(&batch.request.queue)?;
                check(&batch.request, &mut queue).map_err(refused)?;
                to.send(batch).await
            };
            match sent.await {
                Ok(answer) => slot.send(answer),
                Err(status) => return slot.send(std::future::ready(Err(status)).boxed()),
            }
        }
    });
    ReceiverStream::new(pending).then(|answer| answer).boxed()
}

fn check(request: &PushStreamRequest, queue: &mut Option<String>) -> Result<(), Refusal> {
    if request.batch.is_none() {
        return Err(Refusal::invalid("a batch on a stream has no number: set `batch`"));
    }
    if *queue.get_or_insert_with(|| request.queue.clone()) != request.queue {
        return Err(Refusal::invalid("a stream pushes to one queue: open another for each"));
    }
    Ok(())
}

/// As a client gets them.
pub fn with_credit(answers: Answers) -> Answers {
    let credit = PushStreamResponse { credit: STREAM_CREDIT, ..PushStreamResponse::default() };
    stream::iter([Ok(credit)]).chain(answers).boxed()
}

/// The long form of the answer to so many events.
pub fn each_result(answer: PushStreamResponse, events: usize) -> Vec<PushResult> {
    let PushStreamResponse { first_id, id_step, exceptions, .. } = answer;
    let id =
        |position| if first_id == 0 { 0 } else { first_id + position * u64::from(id_step.max(1)) };
    let stored = |position| PushResult { id: id(position), ..PushResult::default() };
    let mut results: Vec<_> = (0..events as u64).map(stored).collect();
    for PushException { position, result } in exceptions {
        // A batch that is sent again under its number may not be the same batch.
        if let Some(place) = results.get_mut(position as usize) {
            *place = result.unwrap_or_default();
        }
    }
    results
}
