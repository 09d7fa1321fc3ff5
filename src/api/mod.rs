//! The APIs. Each translates one wire format into calls on the [`Broker`](crate::broker::Broker), and holds no
//! queue logic.

pub mod grpc;
pub mod http;
pub mod sqs;
pub mod web;
