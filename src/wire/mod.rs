//! The protobuf messages as the server handles them: checked against their limits, and converted to and from the
//! core's own types. Nothing here decides anything about a queue.

mod call;
pub mod claims;
pub mod emit;
mod error;
pub mod field;
mod leases;
pub mod meter;
pub mod push;
mod push_batch;
pub mod shape;
pub mod work;

pub use call::{Call, Paged, is_read};
pub use error::{Error, Result};
pub use leases::{WithLeases, encode_leases};
pub use push_batch::{DedupScope, PushBatch};

/// The messages that nodes send to each other, generated from `proto/keylane/replication/v1/`.
#[allow(clippy::all)]
pub mod internal {
    include!(concat!(env!("OUT_DIR"), "/nodes/keylane.replication.v1.rs"));
}

/// A stream of responses. An error ends it.
pub type Responses<T> = futures_util::stream::BoxStream<'static, Result<T>>;
