//! The log, checkpoints and compaction. Knows only bytes and ids.

mod batch;

pub use batch::{Batch, Bodies, BodiesBuilder, Damage};
