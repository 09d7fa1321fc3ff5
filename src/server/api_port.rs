//! The `--listen` port: the gRPC services, the layers in front of them, and the HTTP/2 settings. A request that is not
//! gRPC goes to the [HTTP APIs](super::http_api).

use std::{sync::Arc, time::Duration};

use axum::middleware::from_fn_with_state;
use futures_util::FutureExt;
use http::{Request, Version, header};
use keylane_core::limits;
use tonic::{body::Body, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::Service;

use super::{
    Config, Shared, http_api,
    layers::{access, admission, metrics, replies},
    listener::Listener,
};
use crate::{api, proto};

/// How often the health service checks whether a node that has just started has caught up.
const CATCH_UP_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Serves until `draining`, and then until every connection has closed.
pub(super) async fn serve(config: Config, shared: Shared, listener: Listener) {
    let (reporter, health) = tonic_health::server::health_reporter();
    report(&reporter, shared.accepts_clients()).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can show an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let services = api::grpc::routes(&shared.broker)
        .add_service(health)
        .add_service(reflection().build_v1().expect("the build wrote the descriptors"))
        .add_service(reflection().build_v1alpha().expect("the build wrote the descriptors"));

    // A request passes these layers from the last to the first.
    let layered = services
        .into_axum_router()
        .layer(from_fn_with_state(shared.admission.clone(), admission::layer))
        .layer(from_fn_with_state(shared.replies.clone(), replies::layer))
        .layer(from_fn_with_state(shared.access.clone(), access::layer))
        .layer(from_fn_with_state(shared.calls.clone(), metrics::layer));
    let (mut grpc, for_http) = (Routes::from(layered).prepare(), Arc::new(shared.clone()));
    // A router is always ready for a call.
    let service = tower::service_fn(move |request: Request<Body>| match is_grpc(&request) {
        true => grpc.call(request).left_future(),
        false => http_api::serve(for_http.clone(), request).map(Ok).boxed().right_future(),
    });

    // Most of the keepalive time is for the ping's answer, which may be queued behind much data.
    let quiet = config.keepalive * 3 / 10;
    let serving = tonic::transport::Server::builder()
        .accept_http1(true)
        .http2_keepalive_interval(Some(quiet))
        .http2_keepalive_timeout(Some(config.keepalive - quiet))
        .initial_stream_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .max_frame_size(limits::FRAME_BYTES)
        .max_concurrent_streams(config.max_streams)
        // Another node may cancel one call for each shard at the same moment. HTTP/2 must not take that for a reset
        // flood.
        .http2_max_pending_accept_reset_streams(Some(4 * limits::SHARDS as usize))
        .serve_with_incoming_shutdown(
            service,
            listener.into_stream(),
            shared.draining.clone().cancelled_owned(),
        );
    let health = follow_status(&reporter, &shared);
    if let (Err(error), ()) = tokio::join!(serving, health) {
        tracing::error!("the API port failed: {error}");
    }
}

/// No web page can send such a request: a browser would first ask for permission, which the server never gives.
fn is_grpc(request: &Request<Body>) -> bool {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let suffix = content_type.and_then(|it| it.as_bytes().strip_prefix(b"application/grpc"));
    request.version() == Version::HTTP_2 && suffix.is_some_and(|it| !it.starts_with(b"-web"))
}

async fn follow_status(reporter: &HealthReporter, shared: &Shared) {
    let (mut status, mut connections) = (shared.status.clone(), shared.slots.changes());
    loop {
        let catching_up = !shared.has_caught_up();
        report(reporter, shared.accepts_clients()).await;
        tokio::select! {
            () = shared.stopping.cancelled() => break,
            changed = status.changed() => if changed.is_err() { break },
            _ = connections.changed() => {}
            () = tokio::time::sleep(CATCH_UP_CHECK_INTERVAL), if catching_up => {}
        }
    }
    report(reporter, false).await;
}

async fn report(reporter: &HealthReporter, ready: bool) {
    let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in [
        "",
        proto::producer_service_server::SERVICE_NAME,
        proto::worker_service_server::SERVICE_NAME,
        proto::admin_service_server::SERVICE_NAME,
        proto::history_service_server::SERVICE_NAME,
    ] {
        reporter.set_service_status(service, status).await;
    }
}
