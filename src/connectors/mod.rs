//! Connectors, which copy events between Keylane and other systems through the Rust client.

#[cfg(feature = "kafka")]
pub mod kafka;
pub mod postgres;
pub mod webhook;
