//! The services for operators. Every unary RPC in them is passed to the broker's method of the same name.

use tonic::Request;

use super::{Grpc, Reply, ReplyStream, reply_stream};
use crate::proto::{self as pb, backup_service_server::BackupService, with_admin_calls};

macro_rules! services {
    ($($module:ident::$Service:ident {
        $($method:ident $name:literal ($Request:ident) -> $Response:ident $queue:tt $token:tt;)*
    })*) => {$(
        #[tonic::async_trait]
        impl pb::$module::$Service for Grpc {
            $(async fn $method(&self, request: Request<pb::$Request>) -> Reply<pb::$Response> {
                let (broker, request) = self.accept(request);
                Ok(broker.admin(request).await?.into())
            })*
        }
    )*};
}

with_admin_calls!(services);

#[tonic::async_trait]
impl BackupService for Grpc {
    type BackupStream = ReplyStream<pb::BackupResponse>;

    async fn backup(&self, request: Request<pb::BackupRequest>) -> Reply<Self::BackupStream> {
        let (broker, request) = self.accept(request);
        reply_stream(broker.backup(request).await?)
    }
}
