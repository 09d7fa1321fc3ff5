//! The state machines of Keylane. This crate is internal to `keylane`, and its API may change in any release.
//!
//! Nothing here does I/O, reads a clock or starts a thread; `clippy.toml` enforces that. The caller passes in
//! requests and the current time, and gets back a list of things to do. The same code therefore runs under Raft and
//! under a seeded simulator.
//!
//! Start with `shard`, which connects the `ledger` (durable state) to the `balancer` (workers and leases).
//! Without the `engine` feature, only the definitions that the client and storage share are compiled.

pub mod batch;
pub mod disk_room;
pub mod limits;
pub mod queue_name;
pub mod routing;
pub mod serial_hash;

#[cfg(feature = "engine")]
pub mod balancer;
#[cfg(feature = "engine")]
pub mod catalog;
#[cfg(feature = "engine")]
pub mod cron;
#[cfg(feature = "engine")]
pub mod ledger;
#[cfg(feature = "engine")]
mod prefetch;
#[cfg(feature = "engine")]
pub mod reply_budget;
#[cfg(feature = "engine")]
pub mod shard;
