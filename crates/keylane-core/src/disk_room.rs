//! What storage tells the shard about the disk.

/// How many more bytes the log may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskRoom {
    pub for_pushes: u64,
    /// For events that take the place of stored ones: those of timers, and those that acks emit. It is larger, or a
    /// disk that is full of such events could never be drained.
    pub for_draining: u64,
}

impl DiskRoom {
    pub const NONE: Self = Self { for_pushes: 0, for_draining: 0 };
    pub const UNLIMITED: Self = Self { for_pushes: u64::MAX, for_draining: u64::MAX };
}
