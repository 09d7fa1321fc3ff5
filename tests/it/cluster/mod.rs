//! Clusters of real processes, on a network that the tests can cut.

mod acks;
mod admin;
mod catching_up;
mod clients;
mod distance;
mod failover;
mod faults;
mod handover;
mod members;
mod pool;
mod readiness;
mod rig;
mod security;
mod upgrade;

/// Held by tests with five nodes. Two of them at once would starve a small machine into elections.
static CROWDED: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
