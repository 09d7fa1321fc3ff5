//! Work on the data directory of a stopped server: verifying, repairing and restoring. It joins the
//! ledger, which knows keys, to storage, which knows files.

mod archive;
mod examination;
mod repair;
mod restore;

use std::time::Duration;

use keylane_core::{
    ledger::{Ledger, Time},
    limits::{LONGEST_DURATION, RESTORE_LEAP, RESTORE_LEAP_PER_SECOND},
};
use keylane_storage::Error;

pub use archive::ArchiveWriter;
pub use examination::{Examination, Finding};
pub use repair::{disband, mismatches};
pub use restore::restore;

/// How far ids and tokens must jump to clear all that a server may have given out since `ledger` was
/// current. It grows with time, so that a second restore of one backup lands beyond the first.
fn leap(ledger: &Ledger, now: Time) -> u64 {
    let age = if ledger.time() == Time::ZERO { Duration::ZERO } else { now.since(ledger.time()) };
    RESTORE_LEAP + age.min(LONGEST_DURATION).as_millis() as u64 * (RESTORE_LEAP_PER_SECOND / 1000)
}

fn failed(path: &std::path::Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::io(path.display().to_string(), cause)
}
