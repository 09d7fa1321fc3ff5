//! Keylane is an ordered work queue without partitions: workers handle each key's events in order and
//! one at a time, and a key that is stuck holds up no other.
//!
//! Modules that are hidden from these pages are public only for the project's own tests and
//! benchmarks, and may change in any release.

mod client;
pub use client::*;

#[doc(hidden)]
pub mod codec;
#[doc(hidden)]
pub mod proto;

#[cfg(feature = "server")]
#[doc(hidden)]
pub mod cluster;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod history;
#[cfg(feature = "server")]
pub mod server;
