//! The gRPC port: its services, the layers in front of them, and its HTTP/2 settings.

use axum::middleware::from_fn_with_state;
use keylane_core::limits;
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{
    Config, Parts, access, admission, forward,
    grpc::hot::{
        producer_service_server::ProducerServiceServer, worker_service_server::WorkerServiceServer,
    },
    listener::Listener,
    metrics, replies,
};
use crate::{
    cluster::pb::shard_service_server::ShardServiceServer,
    proto::{
        self, admin_service_server::AdminServiceServer, backup_service_server::BackupServiceServer,
        cluster_service_server::ClusterServiceServer, history_service_server::HistoryServiceServer,
    },
};

/// Serves until `draining`, and then until every connection has closed.
pub(super) async fn serve(config: Config, parts: Parts, listener: Listener) {
    let (reporter, health) = tonic_health::server::health_reporter();
    report(&reporter, parts.takes_clients()).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that grpcurl can show an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let largest = limits::REQUEST_BYTES;
    let gateway = || parts.gateway.clone();
    let (producer, worker) =
        (ProducerServiceServer::new(gateway()), WorkerServiceServer::new(gateway()));
    let services = Routes::new(health)
        .add_service(reflection().build_v1().expect("the build wrote the descriptors"))
        .add_service(reflection().build_v1alpha().expect("the build wrote the descriptors"))
        .add_service(BackupServiceServer::new(gateway()))
        .add_service(parts.replication.clone().into_server())
        .add_service(ShardServiceServer::new(gateway()).max_decoding_message_size(2 * largest))
        .add_service(ClusterServiceServer::new(parts.members.clone()))
        .add_service(producer.max_decoding_message_size(largest))
        .add_service(worker.max_decoding_message_size(largest))
        .add_service(AdminServiceServer::new(parts.admin()).max_decoding_message_size(largest))
        .add_service(HistoryServiceServer::new(gateway()).max_decoding_message_size(largest));

    // A request passes these from the last to the first.
    let layered = services
        .into_axum_router()
        .layer(from_fn_with_state(parts.admission.clone(), admission::layer))
        .layer(from_fn_with_state(parts.shards.clone(), forward::layer))
        .layer(from_fn_with_state(parts.replies.clone(), replies::layer))
        .layer(from_fn_with_state(parts.access.clone(), access::layer))
        .layer(from_fn_with_state(parts.metrics.clone(), metrics::layer));

    // Most of the time goes to waiting for the answer, which may be behind much data.
    let quiet = config.keepalive * 3 / 10;
    let serving = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(quiet))
        .http2_keepalive_timeout(Some(config.keepalive - quiet))
        .initial_stream_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(limits::CONNECTION_WINDOW)
        .max_frame_size(limits::FRAME_BYTES)
        .max_concurrent_streams(config.max_streams)
        // A node gives up a call for each of its shards at once, which is no attack.
        .http2_max_pending_accept_reset_streams(Some(4 * limits::SHARDS as usize))
        .serve_with_incoming_shutdown(
            Routes::from(layered).prepare(),
            listener.into_stream(),
            parts.draining.clone().cancelled_owned(),
        );
    let health = follow_status(&reporter, &parts);
    if let (Err(error), ()) = tokio::join!(serving, health) {
        tracing::error!("the gRPC port failed: {error}");
    }
}

async fn follow_status(reporter: &HealthReporter, parts: &Parts) {
    let (mut status, mut connections) = (parts.status.clone(), parts.slots.changes());
    loop {
        report(reporter, parts.takes_clients()).await;
        tokio::select! {
            () = parts.stopping.cancelled() => break,
            changed = status.changed() => if changed.is_err() { break },
            _ = connections.changed() => {}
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
