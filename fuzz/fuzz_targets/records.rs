//! Any bytes, as a batch's records, are refused or leave a sound ledger.

#![no_main]

use keylane_fuzz::{batch, check, ledger};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((bodies, records)) = data.split_first() else { return };
    let mut ledger = ledger();
    if ledger.apply_batch(&batch(&ledger, records, bodies % 8)).is_ok() {
        check(&ledger);
    }
});
