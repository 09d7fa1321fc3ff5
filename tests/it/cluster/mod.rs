//! Clusters of real processes, on a network that the tests can cut.

mod acks;
mod admin;
mod catching_up;
mod clients;
mod distance;
mod failover;
mod false_leader;
mod faults;
mod handover;
pub mod harness;
mod members;
mod pipelines;
mod pool;
mod quiet;
mod readiness;
mod rollback;
mod security;
mod tenants;
mod upgrade;

/// Held by the tests that run five nodes. Two of them at once would overload a small machine and cause elections.
static FIVE_NODES: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
