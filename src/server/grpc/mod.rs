//! The gRPC services. They check each request against its limits, and translate between the generated
//! types and the shard's own. They decide nothing.

mod admin;
mod field;
mod producer;
mod status;
mod worker;

pub use admin::Admin;
pub use producer::Producer;
pub use status::status;
pub use worker::Worker;

type Response<T> = Result<tonic::Response<T>, tonic::Status>;
