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

#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "simulation")]
pub mod simulation;

// The unit tests share some files with `tests/it`, which calls this crate `keylane`.
#[cfg(all(test, feature = "server"))]
extern crate self as keylane;
#[cfg(all(test, feature = "server"))]
#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../tests/it/support/basics.rs"]
mod support;
#[cfg(all(test, feature = "server"))]
mod tests;

/// Compiles the Rust samples of the README and the manual.
#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/guides/pipeline.md")]
struct ManualSamples;
