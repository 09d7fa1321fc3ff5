//! The version of a ledger, which decides the kinds of record that its log may hold.
//!
//! A leader raises the version once every member of its group can read the newer records, and proposes none of them
//! before that. So replicas that run different releases always apply the same records in the same way.

/// The newest version that this build reads and writes. A ledger starts at 1.
pub const VERSION: u32 = 2;

/// The first version with typed settings, logged lease holders and records of sent events.
pub const HANDOVER_VERSION: u32 = 2;

/// The first version with claims, labels and `retention`.
pub const CLAIM_VERSION: u32 = 2;

/// The first version with tenants' settings, limits on rate and concurrency, timers, `keep` and `debounce`.
pub const TENANT_VERSION: u32 = 2;

/// The first version with the outbox, transfers and `fan_out`.
pub const PIPELINE_VERSION: u32 = 2;

/// The first version in which an event's payload can be replaced.
pub const REPLACE_VERSION: u32 = 2;

/// The first version in which a queue can grow.
pub const GROWTH_VERSION: u32 = 2;
