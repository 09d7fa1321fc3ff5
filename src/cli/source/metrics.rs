//! Serves a source's latest report to Prometheus.

use std::{convert::Infallible, future::ready};

use anyhow::Result;
use axum::{http::StatusCode, response::IntoResponse, serve::Listener};
use futures_util::{StreamExt, stream};
use hyper::{Request, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use keylane_core::limits::{SOURCE_METRICS_CONNECTIONS, SOURCE_METRICS_TIMEOUT};
use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{net::TcpListener, sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::cli::exit::Exit;

/// A metric's name, its description, and its value if that is known. The name of a counter ends in
/// `_total`.
pub type Metric = (&'static str, &'static str, Option<u64>);

pub struct MetricsPort {
    queue: String,
    page: watch::Sender<String>,
    _server: AbortOnDropHandle<()>,
}

impl MetricsPort {
    pub async fn open(address: &str, queue: &str) -> Result<Self> {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Exit::Invalid.error(format!(
                "cannot listen on --http {address:?}: {error}: give a free HOST:PORT of this machine"
            ))
        })?;
        let (page, latest) = watch::channel(String::new());
        let server = AbortOnDropHandle::new(tokio::spawn(serve(listener, latest)));
        Ok(Self { queue: queue.into(), page, _server: server })
    }

    pub fn publish(&self, metrics: Vec<Metric>) {
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || {
            for (name, help, value) in metrics {
                let (Some(value), queue) = (value, self.queue.clone()) else { continue };
                if name.ends_with("_total") {
                    describe_counter!(name, help);
                    counter!(name, "queue" => queue).absolute(value);
                } else {
                    describe_gauge!(name, help);
                    gauge!(name, "queue" => queue).set(value as f64);
                }
            }
        });
        self.page.send_replace(recorder.handle().render());
    }
}

/// Connections are few and short, so that idle ones cannot use up the source's file handles.
async fn serve(listener: TcpListener, page: watch::Receiver<String>) {
    let service = service_fn(|request: Request<_>| {
        let response = match request.uri().path() {
            "/metrics" => page.borrow().clone().into_response(),
            _ => (StatusCode::NOT_FOUND, "this port serves only /metrics\n").into_response(),
        };
        ready(Ok::<_, Infallible>(response))
    });
    let connections = stream::unfold(listener, |mut listener| async {
        Some((Listener::accept(&mut listener).await.0, listener))
    });
    let answer = |connection| {
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(connection), service);
        async { _ = timeout(SOURCE_METRICS_TIMEOUT, exchange).await }
    };
    connections.for_each_concurrent(SOURCE_METRICS_CONNECTIONS, answer).await;
}
