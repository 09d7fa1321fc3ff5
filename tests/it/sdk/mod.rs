//! Tests of the Rust SDK, and the helpers that they share.

mod batches;
mod connection;
mod crashes;
mod emit;
mod emit_acks;
mod examples;
mod fencing;
mod handover;
mod leaders;
mod minimal;
mod producer;
mod proxies;
mod refusals;
mod relay;
pub mod runs;
mod scripted;
mod sends;
mod shards;
mod tenants;
mod threads;
mod timers;
mod trace;
mod warnings;
mod worker;

use std::time::Duration;

use keylane::{Admin, Client, Delivery, Error, Event, Failure, Stop, Worker, admin::Queue};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

use crate::support::{Embedded, LastSeen, eventually, within};

const QUEUE: &str = "q";

/// A server with the queue `q`.
struct Setup {
    server: Embedded,
    client: Client,
    admin: Admin,
}

impl Setup {
    async fn new(settings: &[(&str, &str)]) -> Self {
        let server = Embedded::start().await;
        let client = Client::connect(server.address()).await.unwrap();
        client.admin().create_queue(QUEUE, settings).await.unwrap();
        Self { server, admin: client.admin(), client }
    }

    /// Pushes events named like `a1`. The name is the payload, and its first letter is the key.
    async fn push(&self, names: &str) {
        let producer = self.client.producer(QUEUE).build();
        producer.send_batch(names.split(' ').map(event)).await.unwrap();
        within("the push", producer.close()).await.unwrap();
    }

    async fn stored(&self, key: &str) -> Vec<String> {
        let events = self.admin.peek(QUEUE, Some(key)).all().await.unwrap();
        events.iter().map(|event| text(&event.payload)).collect()
    }

    async fn emptied(&self) -> Queue {
        emptied(&self.admin).await
    }
}

/// Waits until the queue is empty. It fails only if the backlog stops shrinking, so a slow machine passes.
async fn emptied(admin: &Admin) -> Queue {
    let (mut least, mut seen) = (u64::MAX, LastSeen::default());
    loop {
        let probe =
            async || seen.note(admin.queue(QUEUE).await).ok().filter(|it| it.pending < least);
        match eventually("the backlog to shrink", probe).await {
            queue if queue.pending == 0 => return queue,
            queue => least = queue.pending,
        }
    }
}

fn event(name: &str) -> Event {
    Event::new(&name[..1], name.to_owned())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A worker that runs until it is stopped.
pub struct Running {
    stop: Stop,
    task: JoinHandle<Result<(), Error>>,
}

impl Running {
    fn start<F>(worker: Worker, run: impl FnOnce(Worker) -> F) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let stop = Stop::new();
        Self { task: tokio::spawn(run(worker.stop_with(stop.clone()))), stop }
    }

    async fn ended(self) -> Result<(), Error> {
        within("the worker to end", self.task).await.unwrap()
    }

    async fn drain(self) {
        self.stop.drain();
        self.ended().await.unwrap();
    }
}

/// One call of a handler, which lasts until the test ends it.
struct Call<T = Delivery> {
    given: T,
    result: oneshot::Sender<Result<(), Failure>>,
}

impl<T> Call<T> {
    fn ack(self) {
        self.result.send(Ok(())).unwrap();
    }

    fn fail(self, failure: Failure) {
        self.result.send(Err(failure)).unwrap();
    }
}

/// The calls of a handler whose results the test decides.
struct Calls<T = Delivery>(mpsc::UnboundedReceiver<Call<T>>);

type Reply = futures_util::future::BoxFuture<'static, Result<(), Failure>>;

impl<T: Send> Calls<T> {
    fn new() -> (Self, impl Fn(T) -> Reply + Send + Sync) {
        let (calls, receiver) = mpsc::unbounded_channel();
        let handler = move |given| -> Reply {
            let (result, told) = oneshot::channel();
            let _ = calls.send(Call { given, result });
            Box::pin(async { told.await? })
        };
        (Self(receiver), handler)
    }

    async fn next(&mut self) -> Call<T> {
        within("a call of the handler", self.0.recv()).await.unwrap()
    }
}

impl Calls {
    fn of(worker: Worker) -> (Self, Running) {
        let (calls, handler) = Self::new();
        (calls, Running::start(worker, |worker| worker.run(handler)))
    }

    /// Returns the next call, and checks that it is for the event with this name.
    async fn expect(&mut self, name: &str) -> Call {
        let call = self.next().await;
        assert_eq!(text(call.given.payload()), name);
        call
    }
}
