//! Runs each shard as one node of a Raft group, and places the groups. On a single server they are groups of one.
//!
//! The only user of openraft. A [`Host`] has a [`Node`] for each shard that it holds; `driver.rs` has a node's loop.
//!
//! ```text
//! requests -> driver -> shard -> tenure -> Raft -> log -> storage
//!                         ^                 |  \-> peer -> another node's service
//!                         +---- machine <---+
//! ```

mod admin;
mod backup;
mod clock;
mod commons;
mod driver;
mod error;
mod executor;
mod group;
mod handle;
mod host;
mod leaders;
mod links;
mod log;
mod machine;
mod mover;
mod names;
mod network;
mod node;
mod options;
mod origin;
mod peer;
pub mod placement;
mod placer;
mod pulse;
mod replicas;
mod retention;
mod service;
mod status;
mod steward;
mod tenure;
mod timing;
mod types;
mod versions;
mod wire;

pub use admin::{Admin, Permit};
pub use backup::Copier;
pub use error::{Alarm, Error};
pub use handle::Handle;
pub use host::{Host, Shards};
pub use leaders::Whereabouts;
pub use links::{Dialer, Links, Traffic, endpoint};
pub use log::Log;
pub use machine::Machine;
pub use node::Node;
pub use options::NodeOptions;
pub use origin::recover;
pub use service::Replication;
pub use status::{Leader, Status};
pub use timing::Timing;
pub use types::Types;
pub use wire::pb;
