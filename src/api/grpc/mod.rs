//! The gRPC services.

mod admin;
mod events;
mod shard;

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use keylane_core::limits::REQUEST_BYTES;
use tonic::{Request, Response, Status, service::Routes};

use self::event_services::{
    producer_service_server::ProducerServiceServer, worker_service_server::WorkerServiceServer,
};
use crate::{
    broker::Broker,
    proto::{
        admin_service_server::AdminServiceServer, backup_service_server::BackupServiceServer,
        cluster_service_server::ClusterServiceServer, console_service_server::ConsoleServiceServer,
        history_service_server::HistoryServiceServer,
    },
    wire::{self, internal::shard_service_server::ShardServiceServer},
};

/// The producer's and the worker's service, which `build.rs` generates with the server's own types for the
/// messages that carry events.
#[allow(clippy::all)]
mod event_services {
    include!(concat!(env!("OUT_DIR"), "/events/keylane.v1.rs"));
}

/// All of Keylane's services, those for other nodes included. They check no credentials: a layer in front of them
/// must add a [`Caller`](crate::broker::Caller) to each request.
pub fn routes(broker: &Broker) -> Routes {
    let grpc = || Grpc(broker.clone());
    Routes::new(ProducerServiceServer::new(grpc()).max_decoding_message_size(REQUEST_BYTES))
        .add_service(WorkerServiceServer::new(grpc()).max_decoding_message_size(REQUEST_BYTES))
        .add_service(AdminServiceServer::new(grpc()).max_decoding_message_size(REQUEST_BYTES))
        .add_service(HistoryServiceServer::new(grpc()).max_decoding_message_size(REQUEST_BYTES))
        .add_service(ConsoleServiceServer::new(grpc()).max_decoding_message_size(REQUEST_BYTES))
        .add_service(ClusterServiceServer::new(grpc()))
        .add_service(BackupServiceServer::new(grpc()))
        .add_service(ShardServiceServer::new(grpc()).max_decoding_message_size(2 * REQUEST_BYTES))
        .add_service(broker.shards().replication_service())
}

struct Grpc(Broker);

type Reply<T> = Result<Response<T>, Status>;
type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

impl Grpc {
    /// Returns a broker that acts for the request's caller, and the request's message.
    fn accept<T>(&self, request: Request<T>) -> (Broker, T) {
        let (_, mut extensions, message) = request.into_parts();
        (self.0.on_behalf_of(extensions.remove().unwrap_or_default()), message)
    }
}

fn reply_stream<T>(
    responses: impl futures_util::Stream<Item = wire::Result<T>> + Send + 'static,
) -> Reply<ReplyStream<T>> {
    Ok(Response::new(responses.map_err(Status::from).boxed()))
}
