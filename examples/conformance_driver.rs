//! The Rust SDK's driver for the conformance suite. `clients/conformance/README.md` has its protocol.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use keylane::{BoxError, Client, Delivery, Error, Event, Failure, Producer, Stop, Timer, Tls};
use opentelemetry::{
    context::FutureExt,
    propagation::TextMapPropagator,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracerProvider};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::oneshot,
};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{filter::LevelFilter, prelude::*};

#[derive(Deserialize)]
struct Options {
    addresses: String,
    queue: String,
    token: String,
    ca: String,
    delivery_timeout_ms: u64,
    name: String,
    concurrency: usize,
}

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
enum Command {
    Send(Outgoing),
    CancelTimer { key: String, name: String },
    Close,
    Work,
    WorkBatches(Batches),
    Finish(Finish),
    Drain,
    Pending,
}

#[derive(Deserialize)]
struct Batches {
    max_events: usize,
    per_key: bool,
    fails_alone: bool,
}

#[derive(Deserialize)]
struct Outgoing {
    key: String,
    payload: String,
    dedup_id: String,
    headers: BTreeMap<String, String>,
    traceparent: String,
    timer: Option<OutgoingTimer>,
}

#[derive(Deserialize)]
struct OutgoingTimer {
    name: String,
    after_ms: Option<u64>,
    at_ms: Option<i64>,
}

impl OutgoingTimer {
    fn into_timer(self) -> Timer {
        let timer = match self.at_ms {
            Some(at) => {
                let offset = Duration::from_millis(at.unsigned_abs());
                Timer::at(if at < 0 { UNIX_EPOCH - offset } else { UNIX_EPOCH + offset })
            }
            None => Timer::after(Duration::from_millis(self.after_ms.unwrap_or_default())),
        };
        timer.name(self.name)
    }
}

#[derive(Deserialize)]
struct Finish {
    call: u64,
    outcome: Outcome,
    delay_ms: u64,
    scope: Scope,
    state: Option<String>,
    cancel_timers: Vec<String>,
    #[serde(default)]
    emit: Vec<Emitted>,
}

#[derive(Deserialize)]
struct Emitted {
    queue: String,
    key: String,
    payload: String,
    repeat: usize,
    r#type: String,
    dedup_id: String,
    headers: BTreeMap<String, String>,
    delay_ms: u64,
    timer: Option<OutgoingTimer>,
}

impl Emitted {
    fn emit_from(self, handled: &Delivery) -> Result<(), Error> {
        let Self { queue, key, payload, repeat, r#type, dedup_id, headers, delay_ms, timer } = self;
        let payload = payload.repeat(repeat);
        let mut event =
            Event::new(key, payload).event_type(r#type).dedup_id(dedup_id).headers(&headers);
        if delay_ms > 0 {
            event = event.delay(Duration::from_millis(delay_ms));
        }
        if let Some(timer) = timer {
            event = event.timer(timer.into_timer());
        }
        handled.emit_event(&queue, event)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Scope {
    Key,
    Tenant,
    Queue,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Ack,
    Error,
    Retry,
    Postpone,
    GiveUp,
}

/// The handler calls that wait for their `finish`.
#[derive(Default)]
struct Calls {
    count: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Finish>>>,
}

/// Reports the end of a handler call, also when the worker drops its future.
struct EndGuard(u64);

impl Drop for EndGuard {
    fn drop(&mut self) {
        report("ended", json!({"call": self.0}));
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), BoxError> {
    let argument = std::env::args().nth(1).ok_or("pass the options as a JSON object")?;
    let options: Options = serde_json::from_str(&argument)?;
    let tracer = SdkTracerProvider::builder().build().tracer("driver");
    tracing_subscriber::registry()
        .with(LevelFilter::INFO)
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(tracing_opentelemetry::layer().with_tracer(tracer))
        .init();

    let client = connect(&options)?;
    let new_producer = || {
        let timeout = Duration::from_millis(options.delivery_timeout_ms);
        client.producer(&options.queue).delivery_timeout(timeout).build()
    };
    let (mut producer, stop, calls) = (None, Stop::new(), Arc::new(Calls::default()));
    let new_worker = || {
        let worker = client.worker(&options.queue).name(&options.name);
        worker.concurrency(options.concurrency).stop_with(stop.clone())
    };
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Command::Send(event) => send(producer.get_or_insert_with(new_producer), event).await,
            Command::CancelTimer { key, name } => {
                cancel_timer(producer.get_or_insert_with(new_producer), &key, &name).await;
            }
            Command::Close => {
                let producer = producer.get_or_insert_with(new_producer).clone();
                tokio::spawn(async move {
                    report("closed", json!({"error": producer.close().await.err().map(kind)}));
                });
            }
            Command::Work => {
                let calls = calls.clone();
                tokio::spawn(report_stop(new_worker().run(move |event| {
                    let calls = calls.clone();
                    async move { handle(&calls, &event).await }
                })));
            }
            Command::WorkBatches(Batches { max_events, per_key, fails_alone }) => {
                let calls = calls.clone();
                let handler = move |events| handle_batch(calls.clone(), events, fails_alone);
                if per_key {
                    tokio::spawn(report_stop(new_worker().run_per_key(max_events, handler)));
                } else {
                    tokio::spawn(report_stop(new_worker().run_batches(max_events, handler)));
                }
            }
            Command::Finish(finish) => {
                if let Some(call) = calls.waiting.lock().unwrap().remove(&finish.call) {
                    // This fails if the worker has dropped the handler.
                    let _ = call.send(finish);
                }
            }
            Command::Drain => stop.drain(),
            Command::Pending => {
                let (admin, queue) = (client.admin(), options.queue.clone());
                tokio::spawn(async move {
                    let result = admin.queue(&queue).await;
                    let count = result.as_ref().map_or(0, |queue| queue.pending);
                    report("pending", json!({"count": count, "error": result.err().map(kind)}));
                });
            }
        }
    }
    Ok(())
}

fn connect(options: &Options) -> Result<Client, Error> {
    let mut builder = Client::builder(&options.addresses);
    if !options.token.is_empty() {
        builder = builder.token(&options.token);
    }
    if !options.ca.is_empty() {
        builder = builder.tls(Tls::new().ca(&options.ca));
    }
    builder.connect_lazy()
}

async fn send(producer: &Producer, outgoing: Outgoing) {
    let Outgoing { key, payload, dedup_id, headers, traceparent, timer } = outgoing;
    let mut event = Event::new(&key, payload.clone()).dedup_id(dedup_id).headers(&headers);
    if let Some(timer) = timer {
        event = event.timer(timer.into_timer());
    }
    let carrier = HashMap::from([("traceparent".to_owned(), traceparent)]);
    let sent = producer.send(event).with_context(TraceContextPropagator::new().extract(&carrier));
    let sent = sent.await;
    tokio::spawn(async move {
        match async { sent?.await }.await {
            Ok(receipt) => report(
                "stored",
                json!({"key": key, "payload": payload, "duplicate": receipt.duplicate}),
            ),
            Err(error) => report(
                "failed",
                json!({
                    "key": key,
                    "payload": payload,
                    "fate_unknown": error.fate_unknown(),
                    "error": kind(error),
                }),
            ),
        }
    });
}

async fn cancel_timer(producer: &Producer, key: &str, name: &str) {
    let result = producer.cancel_timer(key, name).await;
    let (cancelled, error) = (matches!(result, Ok(true)), result.err().map(kind));
    report("cancelled", json!({"key": key, "name": name, "cancelled": cancelled, "error": error}));
}

async fn report_stop(running: impl Future<Output = Result<(), Error>>) {
    let error = running.await.err().map(kind);
    report("stopped", json!({"error": error}));
}

async fn handle_batch(
    calls: Arc<Calls>,
    events: Vec<Delivery>,
    fails_alone: bool,
) -> Result<(), Failure> {
    let payloads: Vec<_> = events.iter().map(|it| String::from_utf8_lossy(it.payload())).collect();
    report("batch", json!({"payloads": payloads}));
    let mut failed_keys = HashSet::new();
    for event in &events {
        if failed_keys.contains(event.key()) {
            continue;
        }
        match handle(&calls, event).await {
            Err(failure) if fails_alone => {
                event.fail(failure);
                failed_keys.insert(event.key());
            }
            result => result?,
        }
    }
    Ok(())
}

async fn handle(calls: &Calls, event: &Delivery) -> Result<(), Failure> {
    let call = calls.count.fetch_add(1, Ordering::Relaxed) + 1;
    let (sender, mut finished) = oneshot::channel();
    calls.waiting.lock().unwrap().insert(call, sender);
    let trace = tracing::Span::current().context().span().span_context().trace_id();
    report(
        "started",
        json!({
            "call": call,
            "key": event.key(),
            "payload": String::from_utf8_lossy(event.payload()),
            "headers": event.headers(),
            "attempt": event.attempt(),
            "token": event.token().to_string(),
            "state": String::from_utf8_lossy(&event.state()),
            "trace_id": trace.to_string(),
        }),
    );
    let _guard = EndGuard(call);
    let finish = tokio::select! {
        finish = &mut finished => finish?,
        () = event.lost() => {
            report("lost", json!({"call": call}));
            finished.await?
        }
    };
    if let Some(state) = finish.state {
        event.set_state(state)?;
    }
    for name in finish.cancel_timers {
        event.cancel_timer(name)?;
    }
    for (index, emitted) in finish.emit.into_iter().enumerate() {
        if let Err(error) = emitted.emit_from(event) {
            report("refused", json!({"call": call, "index": index, "error": kind(error)}));
        }
    }
    let delay = Duration::from_millis(finish.delay_ms);
    match finish.outcome {
        Outcome::Ack => Ok(()),
        Outcome::Error => Err(std::io::Error::other("planned").into()),
        Outcome::Retry => Err(Failure::new("planned").retry_in(delay)),
        Outcome::Postpone => Err(match finish.scope {
            Scope::Key => Failure::postpone(delay),
            Scope::Tenant => Failure::throttle_tenant(delay),
            Scope::Queue => Failure::throttle_queue(delay),
        }),
        Outcome::GiveUp => Err(Failure::give_up("planned")),
    }
}

/// The error's kind, in lower snake case.
fn kind(error: Error) -> String {
    let mut name = String::new();
    for letter in format!("{:?}", error.kind()).chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

fn report(name: &str, mut fields: Value) {
    let now = UNIX_EPOCH.elapsed().expect("the clock is past 1970");
    fields["is"] = json!(name);
    fields["at"] = json!(now.as_millis());
    println!("{fields}");
}
