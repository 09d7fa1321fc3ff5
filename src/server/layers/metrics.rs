//! The layer that counts, times and traces calls.

use std::{collections::HashMap, sync::Arc, time::Instant};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use http::HeaderMap;
use metrics::{counter, describe_counter, describe_histogram, histogram};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tonic::Code;
use tracing::{Instrument, Span, field};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::wire::shape::PROTOCOL;

const BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10.];

/// The target of the span that each call has. It is at the debug level.
pub const CALL_SPANS: &str = "keylane::call";

/// Each server has a recorder of its own, and leaves the process's global one to whoever embeds it.
pub struct CallMetrics {
    calls: PrometheusRecorder,
}

impl CallMetrics {
    pub fn new() -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&BUCKETS).expect("there are buckets");
        let calls = builder.build_recorder();
        metrics::with_local_recorder(&calls, || {
            describe_counter!("keylane_calls_total", "Calls answered, and streams opened.");
            describe_histogram!(
                "keylane_call_duration_seconds",
                "Time until a call's answer began."
            );
        });
        Self { calls }
    }

    pub fn record(&self, CallTimer { name, span, start }: CallTimer, code: Code) {
        span.record("rpc.grpc.status_code", code as i32);
        let method = name.rsplit('/').next().unwrap_or_default();
        metrics::with_local_recorder(&self.calls, || {
            histogram!("keylane_call_duration_seconds", "method" => method).record(start.elapsed());
            counter!("keylane_calls_total", "method" => method, "code" => format!("{code:?}"))
                .increment(1);
        });
    }

    /// Folds recent samples into their buckets. Until then, each takes memory.
    pub fn sweep(&self) {
        self.calls.handle().run_upkeep();
    }

    pub fn render(&self) -> String {
        self.calls.handle().render()
    }
}

/// A call that has not been answered yet.
pub struct CallTimer {
    name: &'static str,
    span: Span,
    start: Instant,
}

impl CallTimer {
    /// `name` is an RPC's path, or the name of a call that has none. `system` is the protocol that carried it.
    pub fn start(name: &'static str, system: &str, headers: &HeaderMap) -> Self {
        let span = tracing::debug_span!(
            target: CALL_SPANS,
            "call",
            otel.name = name.trim_start_matches('/'),
            otel.kind = "server",
            rpc.system = system,
            rpc.grpc.status_code = field::Empty,
        );
        if !span.is_disabled() {
            let header = |name: &str| Some((name.into(), headers.get(name)?.to_str().ok()?.into()));
            let headers: HashMap<String, String> =
                ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
            _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
        }
        Self { name, span, start: Instant::now() }
    }
}

pub async fn layer(
    State(metrics): State<Arc<CallMetrics>>,
    request: Request,
    next: Next,
) -> Response {
    // Any other path is text that a stranger chose, and must not become a label.
    let Some(path) = PROTOCOL.public_path(request.uri().path()) else {
        return next.run(request).await;
    };
    let timer = CallTimer::start(path, "grpc", request.headers());
    let response = next.run(request).instrument(timer.span.clone()).await;
    // A refusal is in the headers. Whatever else a call ends with comes later, in the trailers.
    let status = response.headers().get("grpc-status");
    metrics.record(timer, status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes())));
    response
}
