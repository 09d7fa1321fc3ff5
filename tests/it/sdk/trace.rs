//! A producer's trace context reaches the handler's span, and follows into the events that it emits.

use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::trace::SdkTracerProvider;
use prost::Message;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

use super::{
    scripted::{ScriptedStream, lease},
    *,
};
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

#[tokio::test]
async fn emitted_event_has_the_handlers_span_as_its_parent() {
    let layer =
        tracing_opentelemetry::layer().with_tracer(SdkTracerProvider::default().tracer("test"));
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let handler = async |event: Delivery| {
        let span = Span::current().context().span().span_context().span_id();
        Ok(event.emit("next", "k", span.to_string())?)
    };
    let (mut script, _worker) =
        ScriptedStream::with(|worker| Running::start(worker, |it| it.run(handler))).await;
    let (trace, mut traced) = ("0af7651916cd43dd8448eb211c80319c", lease(1, "a1"));
    let traceparent = format!("00-{trace}-b7ad6b7169203331-01");
    traced.events[0].headers.insert("traceparent".into(), traceparent);
    script.grant([traced]);
    let emitted = script.next().await.acks.remove(0).emit.remove(0).event;
    let emitted = keylane::proto::Event::decode(emitted).unwrap();
    assert_eq!(emitted.headers["traceparent"], format!("00-{trace}-{}-01", text(&emitted.payload)));
}
