//! Verifies, repairs and restores the data directory of a stopped server.
//!
//! It combines the ledger, which knows keys and events, with storage, which knows only files and
//! ids.

mod archive;
mod reconcile;
mod repair;
mod restore;
mod verify;

use std::time::Duration;

use keylane_core::{
    ledger::{Ledger, Time},
    limits::{LONGEST_DURATION, RESTORE_GAP, RESTORE_GAP_PER_SECOND},
};
use keylane_storage::Error;

pub use archive::ArchiveWriter;
pub use repair::{leave_cluster, mismatches};
pub use restore::restore;
pub use verify::{Finding, Verification};

/// How far ids and tokens must jump, to pass every one that a server may have issued after `ledger`
/// was saved. It grows with time, so a second restore of one backup jumps past the first.
fn id_jump(ledger: &Ledger, now: Time) -> u64 {
    let age = if ledger.time() == Time::ZERO { Duration::ZERO } else { now.since(ledger.time()) };
    RESTORE_GAP + age.min(LONGEST_DURATION).as_millis() as u64 * (RESTORE_GAP_PER_SECOND / 1000)
}

fn io_error(path: &std::path::Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::io(path.display().to_string(), cause)
}
