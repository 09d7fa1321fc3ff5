//! Stories about one shard, on a clock that only the test moves: exact, and with no waiting.

mod balance;
mod blame;
mod bounded;
mod crew;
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
mod patience;
mod priorities;
mod property;
mod races;
mod rig;
mod settings;
mod stalls;
mod time;
mod versions;
