//! The Rust client: a connection, and the producer, worker and admin client that are made from it.
//!
//! It speaks only the public protocol, and builds without the server.

pub mod admin;
mod backoff;
mod connection;
mod error;
mod history;
mod pages;
mod tls;

pub use admin::Admin;
pub use connection::{Client, ClientBuilder};
pub use error::{Error, ErrorKind};
pub use tls::Tls;

use std::time::Duration;

/// A duration for the wire. One that is too long stays too long, so that the server refuses it.
fn to_wire(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

/// A duration from the wire, made safe to add to an instant.
fn from_wire(duration: prost_types::Duration) -> Duration {
    Duration::try_from(duration).unwrap_or_default().min(crate::limits::LONGEST_DURATION)
}
