//! The gRPC services of one shard. They check each request against its limits, and translate between the generated
//! types and the shard's own. They decide nothing.

mod admin;
mod attendance;
mod feed;
pub(super) mod field;
mod leases;
mod producer;
mod status;
mod stream_batch;
mod worker;

pub use admin::Admin;
pub(super) use admin::{page, settings};
pub(super) use attendance::work_response;
pub(super) use feed::{Feed, Pending, each_result, feed, with_credit};
pub use leases::WithLeases;
pub use producer::Producer;
pub(super) use producer::check_push;
pub(super) use status::{error_of, unreadable};
pub use status::{refused, status};
pub use stream_batch::StreamBatch;
pub(super) use stream_batch::StreamBatch as PushRequest;
pub use worker::Worker;
pub(super) use worker::{check_report, greeting, room};

/// The producer's and the worker's service, as `build.rs` generates them for [`StreamBatch`] and [`WithLeases`].
#[allow(clippy::all)]
pub mod hot {
    include!(concat!(env!("OUT_DIR"), "/hot/keylane.v1.rs"));
}

type Response<T> = Result<tonic::Response<T>, tonic::Status>;
