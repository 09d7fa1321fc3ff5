//! Keylane is an ordered work queue without partitions: workers handle each key's events in order and
//! one at a time, and a key that is stuck holds up no other.

mod client;
mod codec;
pub mod proto;
pub use client::*;

// The server, from the outside in. Each module uses only those below it.
#[cfg(feature = "server")]
pub mod server;

#[cfg(feature = "server")]
mod api;

#[cfg(feature = "server")]
mod broker;

#[cfg(feature = "server")]
mod cluster;

#[cfg(feature = "server")]
mod raft;

#[cfg(feature = "server")]
mod history;
#[cfg(feature = "server")]
mod wire;

/// Compiles the Rust samples of the README and the manual.
#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
struct ManualSamples;
