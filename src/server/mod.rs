//! The server.

#[doc(hidden)]
pub mod grpc;
