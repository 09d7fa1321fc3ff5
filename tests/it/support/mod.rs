//! What tests share: servers to start, and ways to wait. Everything here panics instead of failing.

// Not every configuration of features uses every part.
#![allow(dead_code)]

mod basics;
pub mod calls;
mod embedded;
mod port;
pub mod postgres;
mod process;
pub mod raw;

/// The messages and clients with which nodes call each other.
#[allow(clippy::all)]
pub mod internal {
    include!(concat!(env!("OUT_DIR"), "/nodes/keylane.replication.v1.rs"));
}

pub use basics::*;
pub use embedded::Embedded;
#[cfg(any(feature = "kafka", target_os = "linux"))]
pub use port::Port;
pub use process::{Process, keylane};
