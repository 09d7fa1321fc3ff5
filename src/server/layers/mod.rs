//! The layers that a gRPC request passes before it reaches its service: metrics, credentials, load shedding, and the limits
//! on the memory that requests and replies may hold. An [`Exchange`](super::exchange::Exchange) applies the same rules
//! to the HTTP APIs.

pub mod access;
pub mod admission;
pub mod method;
pub mod metrics;
pub mod replies;
mod request_body;
pub mod request_memory;
