//! The HTTP port: health routes, metrics, and the console without its payloads and actions.
//!
//! Everything but the two health routes needs the read right, and shows only the queues that the
//! caller may read.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{ConnectInfo, Request, State, connect_info::Connected},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
    serve::IncomingStream,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::{
    Shared,
    connection::Peer,
    layers::{access::credentials, method::Need},
    listener::Listener,
    slots::{Purpose, Slots},
};
use crate::{
    api,
    broker::{Broker, Right},
};

/// Shorter than Prometheus's timeout, so that the server's own metrics are reported even if a shard is stalled.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn serve(shared: Shared, listener: Listener, slots: Arc<Slots>) {
    let router = api::web::read_only_routes()
        .route("/livez", get("alive\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics));
    let router = router.layer(from_fn_with_state((shared.clone(), slots), guard));
    let service = router.with_state(shared.clone()).into_make_service_with_connect_info::<Client>();
    let serving =
        axum::serve(listener, service).with_graceful_shutdown(shared.draining.cancelled_owned());
    if let Err(error) = serving.await {
        tracing::error!("the HTTP port failed: {error}");
    }
}

#[derive(Clone)]
struct Client(Arc<Peer>);

impl Connected<IncomingStream<'_, Listener>> for Client {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        Self(tonic::transport::server::Connected::connect_info(stream.io()))
    }
}

async fn guard(
    State((shared, slots)): State<(Shared, Arc<Slots>)>,
    ConnectInfo(Client(peer)): ConnectInfo<Client>,
    mut request: Request,
    next: Next,
) -> Response {
    let admitted = match request.uri().path() {
        "/livez" | "/readyz" => shared.access.admit(&peer, None, Need::Nothing),
        _ => (shared
            .hosts
            .iter()
            .try_for_each(|hosts| hosts.check(request.uri(), request.headers())))
        .and_then(|()| {
            let secret = secret(request.headers());
            shared.access.admit(&peer, secret.as_deref(), Need::OnQueue(&[Right::Read]))
        })
        .and_then(|caller| shared.admission.check_rate(&caller).map(|()| caller)),
    };
    let mut response = match admitted {
        Ok(caller) => {
            let _open = slots.begin_call(&peer.activity, Purpose::Control);
            request.extensions_mut().insert(shared.broker.on_behalf_of(caller));
            next.run(request).await
        }
        Err(error) => error.into_response(),
    };
    api::web::protect(response.headers_mut());
    // An idle connection would hold one of the port's few slots.
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

/// A bearer token or, from a browser, the password of a login with any name.
fn secret(headers: &HeaderMap) -> Option<Vec<u8>> {
    if let Some(token) = credentials(headers, "bearer") {
        return Some(token.into());
    }
    let login = BASE64_STANDARD.decode(credentials(headers, "basic")?).ok()?;
    Some(login.splitn(2, |&byte| byte == b':').nth(1)?.into())
}

async fn readiness(State(shared): State<Shared>) -> (StatusCode, &'static str) {
    match shared.is_ready() {
        true if shared.slots.is_full() => (
            StatusCode::SERVICE_UNAVAILABLE,
            "not ready: as many connections push or work as --max-connections allows\n",
        ),
        true if shared.has_caught_up() => (StatusCode::OK, "ready\n"),
        // Kubernetes publishes a pod's name only once it is ready, and the nodes need each other's names to elect a
        // leader.
        _ if shared.broker.shards().is_waiting_for_dns() => {
            (StatusCode::OK, "waiting for the cluster's names\n")
        }
        true => (
            StatusCode::SERVICE_UNAVAILABLE,
            "not ready: this node has not caught up on all of its shards since it started\n",
        ),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}

async fn metrics(State(shared): State<Shared>, Extension(broker): Extension<Broker>) -> Response {
    let mut queues = Vec::new();
    if shared.is_ready() && shared.is_controller() {
        let answer = tokio::time::timeout(SCRAPE_TIMEOUT, broker.all_queues()).await;
        queues = answer.ok().and_then(Result::ok).unwrap_or_default();
    }
    let tenants = tokio::time::timeout(SCRAPE_TIMEOUT / 2, broker.largest_tenants(&queues)).await;
    // With thousands of queues, this takes too long for a thread that carries events.
    let render = move || super::metrics::render(&shared, &queues, &tenants.unwrap_or_default());
    match tokio::task::spawn_blocking(render).await {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response(),
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}
