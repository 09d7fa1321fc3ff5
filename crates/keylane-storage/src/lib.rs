//! The storage engine of Keylane: a Raft log, checkpoints and compaction. It knows only bytes and ids. This crate
//! is internal to `keylane`, and its API may change in any release.
//!
//! [`Store`] is the synchronous engine, which the simulator and the offline tools call directly. [`Storage`] runs a
//! store on background threads, for a server. [`Directory`] locks a data directory, and gives each shard a
//! [`Disk`].
//!
//! The log is a series of *segment* files, which also hold the bodies of events. A *checkpoint* holds the ledger's
//! state, and the ids of the bodies that are still needed, or *live*. Compaction copies the live bodies of old
//! segments into *packs*. The *manifest* lists the current files. `docs/storage.md` describes the formats.
//!
//! It is a log and not a database, because appending with `fdatasync` was five times faster than writing a row for
//! each event to an LSM tree (fjall). It was thirty times faster than sled, which also wrote eight bytes for each one
//! stored, and does not `fsync` on Linux. So sled holds only the history, whose loss loses no event.

mod bodies;
mod checkpoint;
mod compaction;
mod directory;
mod disk;
mod entry;
mod error;
mod files;
mod index;
mod live;
mod manifest;
mod offline_reader;
mod pack;
pub mod permissions;
mod positions;
mod recovery;
mod scan;
mod segment_writer;
mod snapshot;
mod space;
mod state;
mod store;
#[cfg(feature = "simulation")]
mod test_support;
mod threaded;
mod watermark;
mod writer;

pub use checkpoint::{CheckpointReader, Live};
pub use directory::{Directory, FORMAT, LATEST_FORMAT};
pub use disk::{Disk, DiskFile, Space};
pub use entry::{Entry, LogId, Payload};
pub use error::{Error, Result};
pub use keylane_core::batch::{Batch, Bodies, BodiesBuilder, Damage};
pub use live::{LiveSet, LiveSetBuilder};
pub use manifest::Checkpoint;
pub use offline_reader::{OfflineReader, ScanItem};
pub use snapshot::{ChunkVerifier, Export, Import};
pub use store::{Options, Purpose, Store};
#[cfg(feature = "simulation")]
pub use test_support::{Usage, simulated};
pub use threaded::Storage;
