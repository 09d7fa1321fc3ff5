//! The version of a ledger, which says what kinds of record its log may hold.
//!
//! A leader raises it once every member of its group can read the newer records, and proposes none of them before
//! that. So replicas of two releases always apply the same records in the same way.

/// The newest version that this build reads and writes. A ledger starts at 1.
pub const VERSION: u32 = 2;

/// The first version with typed settings, logged holders and sent marks.
pub const HANDOVER_VERSION: u32 = 2;
