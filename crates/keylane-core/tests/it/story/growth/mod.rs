//! A queue that gets more partitions while it runs.

mod cluster;
mod keys;
mod messages;
mod simulation;
mod timers;
