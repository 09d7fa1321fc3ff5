//! Short scenarios for one shard. The test controls the clock, so they are exact and never wait.

mod ack_delay;
mod balance;
mod basic_worker;
mod bounded;
mod claims;
mod duplicates;
mod failures;
mod handover;
mod large;
mod leases;
mod limits;
mod long_lanes;
mod model;
mod operators;
mod overflow;
mod priorities;
mod property;
mod races;
mod rig;
mod settings;
mod stalls;
mod suspects;
mod time;
mod timed_workers;
mod versions;
