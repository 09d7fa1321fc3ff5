//! A producer's trace context reaches the handler's span.

use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

use super::*;
use crate::support::Process;

#[tokio::test]
async fn handlers_span_continues_the_producers_trace() {
    let layer =
        tracing_opentelemetry::layer().with_tracer(SdkTracerProvider::default().tracer("test"));
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let context = |span: Span| span.context().span().span_context().clone();
    let server = Process::start().await;
    let client = Client::connect(server.address()).await.unwrap();

    let (producer, checkout) = (client.producer(QUEUE).build(), tracing::info_span!("checkout"));
    producer.send(event("a1")).instrument(checkout.clone()).await.unwrap();
    producer.send(event("a2")).await.unwrap();
    producer.send(event("a3").header("traceparent", "00-nonsense")).await.unwrap();

    let (noted, mut seen) = mpsc::unbounded_channel();
    let _worker = Running::start(client.worker(QUEUE), |worker| {
        worker.run(move |event| {
            let noted = noted.clone();
            async move { Ok(noted.send((event, context(Span::current())))?) }
        })
    });
    let sender = context(checkout);
    let (traced, handler) = within("a1", seen.recv()).await.unwrap();
    assert_eq!(
        traced.headers()["traceparent"],
        format!("00-{}-{}-01", sender.trace_id(), sender.span_id())
    );
    assert!(handler.is_valid() && handler.trace_id() == sender.trace_id());
    assert!(within("a2", seen.recv()).await.unwrap().0.headers().is_empty());
    assert_ne!(within("a3", seen.recv()).await.unwrap().1.trace_id(), sender.trace_id());
}
