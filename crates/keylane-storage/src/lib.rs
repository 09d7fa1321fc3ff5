//! The log, checkpoints and compaction. Knows only bytes and ids.
//!
//! [`Store`] is the synchronous core, which the simulator and the offline tools drive directly.
//! [`Storage`] runs one on threads of its own, for a server. `docs/storage.md` has the format.
//!
//! ```text
//! let directory = Directory::open(path)?;                      // format and lock
//! let storage = Storage::open(directory.shard(0)?, Options::default())?;
//! if let Some((checkpoint, mut state)) = storage.read_checkpoint()? { /* Ledger::read */ }
//! storage.append(entries, |flushed| ..).await?;                // threaded.rs has the rest
//! ```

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
mod recovery;
mod scan;
pub mod simulated;
mod snapshot;
mod space;
mod state;
mod store;
mod threaded;
mod watermark;
mod writer;

pub use checkpoint::{Checkpoint, CheckpointReader, Live};
pub use directory::{Directory, FORMAT, LATEST_FORMAT};
pub use disk::{Disk, DiskFile, RealDisk, Space};
pub use entry::{Entry, LogId, Payload};
pub use error::{Error, Result};
pub use keylane_core::batch::{Batch, Bodies, BodiesBuilder, Damage};
pub use live::{LiveSet, LiveSetBuilder};
pub use offline_reader::{OfflineReader, ScanItem};
pub use snapshot::{ChunkVerifier, Export, Import};
pub use space::Usage;
pub use store::{Options, Purpose, Store};
pub use threaded::Storage;
