//! Clusters of real processes, on a network that the tests can cut.

mod acks;
mod catching_up;
mod failover;
mod members;
mod rig;
mod security;
