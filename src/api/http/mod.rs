//! The HTTP/JSON API: every unary RPC by the [Connect protocol](https://connectrpc.com/docs/protocol), and a route
//! that pushes its body as one event.
//!
//! Nothing here checks credentials or sheds load. The server does both before it makes a call.

mod error;
pub mod gzip;
mod json;
pub mod openapi;
mod push_target;
mod raw_push;
mod route;
mod rpc;

use std::sync::LazyLock;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header;
use prost_reflect::DescriptorPool;

pub use self::{error::Failure, raw_push::RawPush, route::Route, rpc::Rpc};

/// The public protocol. It does not have the services that nodes call on each other.
static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(crate::proto::DESCRIPTORS).expect("the build wrote the descriptors")
});

/// How a message is encoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Protobuf,
}

impl Format {
    fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/proto",
        }
    }

    pub fn response(self, body: Bytes) -> Response {
        ([(header::CONTENT_TYPE, self.content_type())], body).into_response()
    }
}

fn json_response(body: &serde_json::Value) -> Response {
    Format::Json.response(format!("{body}\n").into())
}
