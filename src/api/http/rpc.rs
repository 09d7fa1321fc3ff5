//! The unary RPCs. Each is passed to the broker's method of the same name.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use prost::Message;
use prost_reflect::MethodDescriptor;
use tonic::Status;

use super::{DESCRIPTORS, Format, json};
use crate::{
    broker::{AdminCall, Broker},
    codec::Decode,
    proto::{self as pb, with_admin_calls},
    wire::{Error, Result},
};

/// Every unary RPC of the public protocol, by its path.
pub(super) static METHODS: LazyLock<BTreeMap<String, Method>> = LazyLock::new(|| {
    let mut methods = BTreeMap::new();
    for service in DESCRIPTORS.services() {
        for descriptor in service.methods().filter(is_unary) {
            let path = format!("/{}/{}", service.full_name(), descriptor.name());
            methods.insert(path.clone(), Method { path, descriptor });
        }
    }
    methods
});

pub(super) struct Method {
    path: String,
    pub descriptor: MethodDescriptor,
}

pub(super) fn is_unary(method: &MethodDescriptor) -> bool {
    !method.is_client_streaming() && !method.is_server_streaming()
}

/// A call of one of the [`METHODS`].
#[derive(Clone, Copy)]
pub struct Rpc {
    pub(super) method: &'static Method,
    /// The format of both the request and the reply.
    pub format: Format,
    pub(super) timeout: Option<Duration>,
}

impl Rpc {
    /// The call whose request is a `C`, in JSON.
    pub fn in_json<C: AdminCall>() -> Self {
        Self { method: &METHODS[C::PATH], format: Format::Json, timeout: None }
    }

    pub fn path(self) -> &'static str {
        &self.method.path
    }

    pub fn request_from_json(self, request: &[u8]) -> Result<Bytes> {
        Ok(json::to_protobuf(&self.method.descriptor.input(), request)?.into())
    }

    pub fn reply_to_json(self, reply: &[u8]) -> Result<Bytes> {
        let json = json::from_protobuf(&self.method.descriptor.output(), reply);
        let failed = |cause| Status::internal(format!("the reply has no form in JSON: {cause}"));
        Ok(json.map_err(failed)?.into())
    }

    /// Takes and returns protobuf.
    pub async fn call(self, broker: Broker, request: Bytes) -> Result<Bytes> {
        let reply = dispatch(self.method.descriptor.name(), broker, request)?;
        let Some(timeout) = self.timeout else { return reply.await };
        tokio::time::timeout(timeout, reply).await.map_err(|_| {
            Status::deadline_exceeded(
                "the call took longer than its connect-timeout-ms, and may still take effect",
            )
        })?
    }
}

type Reply = BoxFuture<'static, Result<Bytes>>;

/// No two services have a method of the same name.
fn dispatch(name: &str, broker: Broker, request: Bytes) -> Result<Reply> {
    match name {
        "Push" => start(request, |it| async move { broker.push(it).await }),
        "CancelTimer" => start(request, |it| async move { broker.cancel_timer(it).await }),
        "Pull" => {
            let request = decode(request)?;
            // The leases are encoded as field 1 of a `PullResponse`, which has no other field.
            Ok(async move { Ok(broker.pull(request).await?.encoded) }.boxed())
        }
        "Ack" => start(request, |it| async move { broker.ack(it).await }),
        "Nack" => start(request, |it| async move { broker.nack(it).await }),
        "Renew" => start(request, |it| async move { broker.renew(it).await }),
        "Release" => start(request, |it| async move { broker.release(it).await }),
        _ => dispatch_admin(name, broker, request),
    }
}

macro_rules! dispatch_admin {
    ($($module:ident::$Service:ident {
        $($method:ident $name:literal ($Request:ident) -> $Response:ident $queue:tt $token:tt;)*
    })*) => {
        fn dispatch_admin(name: &str, broker: Broker, request: Bytes) -> Result<Reply> {
            match name {
                $($($name => start(request, |it: pb::$Request| async move { broker.admin(it).await }),)*)*
                _ => Err(Status::unimplemented(format!("{name} needs gRPC")).into()),
            }
        }
    };
}

with_admin_calls!(dispatch_admin);

fn start<Request: Decode, Response: Message, F>(
    request: Bytes,
    handler: impl FnOnce(Request) -> F,
) -> Result<Reply>
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    Ok(handler(decode(request)?).map(|reply| Ok(reply?.encode_to_vec().into())).boxed())
}

fn decode<Request: Decode>(request: Bytes) -> Result<Request> {
    Request::read(request).map_err(|cause| Error::invalid(cause.to_string()))
}
