//! A producer and a worker that use only the generated gRPC code, and only the required part of
//! `docs/protocol.md`. Start from here to write an SDK in another language.
//!
//! Run it with `cargo run --example minimal_worker`. It starts a server of its own.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use keylane::proto::{
    producer_service_client::ProducerServiceClient, worker_service_client::WorkerServiceClient, *,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, transport::Channel};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

const RETRY_DELAY: Duration = Duration::from_millis(200);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends one batch at a time, so that each key's events are stored in order.
pub struct Producer {
    client: ProducerServiceClient<Channel>,
    queue: String,
    id: Vec<u8>,
    /// The sequence of the last batch that got a response.
    seen: u64,
}

impl Producer {
    pub fn new(channel: Channel, queue: &str) -> Result<Self, BoxError> {
        let mut id = vec![0; 16];
        getrandom::fill(&mut id).map_err(|error| error.to_string())?;
        Ok(Self { client: ProducerServiceClient::new(channel), queue: queue.into(), id, seen: 0 })
    }

    /// Returns a result for each event. An event was refused if its result has an `error`.
    pub async fn push(&mut self, events: Vec<Event>) -> Result<Vec<PushResult>, Status> {
        let (producer_id, seen) = (self.id.clone().into(), self.seen);
        let batch = Some(BatchNumber { producer_id, sequence: seen + 1, seen });
        let request = PushRequest { queue: self.queue.clone(), events, batch, ..<_>::default() };
        loop {
            match timeout(RESPONSE_TIMEOUT, self.client.push(request.clone())).await {
                Ok(Ok(response)) => {
                    self.seen += 1;
                    return Ok(response.into_inner().results);
                }
                Ok(Err(status)) if is_permanent(&status) => return Err(status),
                // The batch may have been stored. Its number keeps it from being stored twice.
                _ => sleep(RETRY_DELAY).await,
            }
        }
    }
}

fn is_permanent(status: &Status) -> bool {
    use Code::*;
    matches!(
        status.code(),
        InvalidArgument | NotFound | FailedPrecondition | Unauthenticated | PermissionDenied
    )
}

/// Calls `handler` with each key and event. It reconnects until the server refuses it permanently.
pub async fn work<F>(
    channel: Channel,
    hello: Hello,
    handler: impl Fn(String, LeasedEvent) -> F,
) -> Status
where
    F: Future<Output = Result<(), String>> + Send + 'static,
{
    loop {
        let mut handlers = JoinSet::new();
        let Err(status) = run_stream(channel.clone(), hello.clone(), &handler, &mut handlers).await;
        handlers.shutdown().await;
        if is_permanent(&status) {
            return status;
        }
        sleep(RETRY_DELAY).await;
    }
}

async fn run_stream<F>(
    channel: Channel,
    hello: Hello,
    handler: &impl Fn(String, LeasedEvent) -> F,
    handlers: &mut JoinSet<Result<(), String>>,
) -> Result<std::convert::Infallible, Status>
where
    F: Future<Output = Result<(), String>> + Send + 'static,
{
    let (requests, outgoing) = mpsc::unbounded_channel();
    // If the stream has ended, reading the next response reports it.
    let send = |request| drop(requests.send(request));
    send(WorkRequest { hello: Some(hello), ..<_>::default() });

    // When the last heartbeat was sent, and the last confirmed one. The hello counts as both.
    let (mut last_sent, mut last_confirmed) = (Instant::now(), Instant::now());
    let (mut grace, mut sequence, mut unconfirmed) = (RESPONSE_TIMEOUT, 0, VecDeque::new());
    let mut told = None;
    // For each running task: its lease's key and token, its event's id, and a way to stop it.
    let mut running = HashMap::<_, (String, u64, u64, tokio::task::AbortHandle)>::new();

    let mut client = WorkerServiceClient::new(channel);
    let opening = timeout(grace, client.work(UnboundedReceiverStream::new(outgoing)));
    let mut responses = opening.await.map_err(|_| Status::unavailable("no answer"))??.into_inner();
    loop {
        tokio::select! {
            biased;
            // A fifth of the grace is left for the handlers to stop in.
            () = sleep_until(last_confirmed + grace * 4 / 5) => {
                return Err(Status::unavailable("no heartbeat was confirmed in time"));
            }
            () = sleep_until(last_sent + grace / 5) => {
                (sequence, last_sent) = (sequence + 1, Instant::now());
                unconfirmed.push_back((sequence, last_sent));
                let renewals = running.values();
                let renewals = renewals.map(|(key, token, ..)| Renewal { key: key.clone(), token: *token });
                send(WorkRequest { sequence, renewals: renewals.collect(), ..<_>::default() });
            }
            Some(ended) = handlers.join_next_with_id() => {
                let task = ended.as_ref().map_or_else(|error| error.id(), |(task, _)| *task);
                let (key, token, id, _) = running.remove(&task).expect("the task is listed");
                let mut request = WorkRequest::default();
                match ended.map(|(_, result)| result) {
                    Ok(Ok(())) => request.acks.push(Ack { key, token, through_id: id, ..Default::default() }),
                    Err(error) if error.is_cancelled() => {
                        request.releases.push(Release { key, token, ..<_>::default() });
                    }
                    failed => {
                        let reason = failed.map_or_else(|panic| panic.to_string(), Result::unwrap_err);
                        request.nacks.push(Nack { key, token, id, reason, ..<_>::default() });
                    }
                }
                send(request);
            }
            response = responses.message() => {
                let response = response?.ok_or_else(|| Status::unavailable("the stream ended"))?;
                told = response.grace.and_then(|new| new.try_into().ok()).or(told);
                grace = told.filter(|grace: &Duration| !grace.is_zero()).ok_or_else(|| {
                    Status::unavailable("a node runs release 0.1.0, which lacks this protocol")
                })?;
                for Lease { key, token, mut events, .. } in response.leases {
                    let (id, event) = (events[0].id, events.remove(0));
                    let task = handlers.spawn(handler(key.clone(), event));
                    running.insert(task.id(), (key, token, id, task));
                }
                let lost = running.values().filter(|(_, token, ..)| response.lost.contains(token));
                lost.for_each(|(.., task)| task.abort());
                while let Some((_, sent)) = unconfirmed.pop_front_if(|it| it.0 <= response.confirmed) {
                    last_confirmed = sent;
                }
            }
        }
    }
}

#[tokio::main]
pub async fn main() -> Result<(), BoxError> {
    let server = keylane::server::TestServer::start().await?;
    let channel = Channel::from_shared(format!("http://{}", server.address()))?.connect_lazy();

    let steps = ["placed", "paid", "shipped"];
    let event = |step: &'static str| Event {
        key: "order-1".into(),
        payload: step.into(),
        ..<_>::default()
    };
    Producer::new(channel.clone(), "orders")?.push(steps.map(event).into()).await?;

    let (handled, mut log) = mpsc::unbounded_channel();
    let hello = Hello { queue: "orders".into(), concurrency: 8, ..<_>::default() };
    let worker = tokio::spawn(work(channel, hello, move |key, event| {
        println!("{key}: {:?}", event.payload);
        std::future::ready(handled.send(event.payload).map_err(|error| error.to_string()))
    }));
    for step in steps {
        assert_eq!(log.recv().await, Some(step.into()));
    }
    worker.abort();
    Ok(())
}
