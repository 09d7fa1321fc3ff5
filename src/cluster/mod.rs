//! Runs a shard as one node of a Raft group. A single server is a group of one.
//!
//! The only user of openraft. [`Node`] is the way in; `driver.rs` has the loop.
//!
//! ```text
//! requests -> driver -> shard -> tenure -> Raft -> log -> storage
//!                         ^                 |  \-> peer -> another node's service
//!                         +---- machine <---+
//! ```

mod admin;
mod backup;
mod clock;
mod driver;
mod error;
mod group;
mod log;
mod machine;
mod network;
mod node;
mod options;
mod origin;
mod peer;
mod replicas;
mod retention;
mod service;
mod status;
mod steward;
mod tenure;
mod types;
mod wire;

pub use admin::Admin;
pub use backup::Backups;
pub use error::{Alarm, Error};
pub use log::Log;
pub use machine::Machine;
pub use network::{Dialer, endpoint};
pub use node::Node;
pub use options::NodeOptions;
pub use origin::recover;
pub use service::Replication;
pub use status::{Leader, Status};
pub use types::Types;
pub use wire::pb;
