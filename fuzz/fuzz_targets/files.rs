//! Whatever is done to a store's files, it gives no wrong body, and a repair leaves a sound store.

#![no_main]

// This is a module of the `keylane` binary, which no crate can depend on.
#[allow(dead_code, unused_imports)]
#[path = "../../src/offline/mod.rs"]
mod offline;

use std::io::IoSlice;

use keylane_core::ledger::{Ledger, Push, PushedEvent, Record, Time};
use keylane_fuzz::{batch, scene};
use keylane_storage::simulated::SimulatedDisk;
use keylane_storage::{Checkpoint, Entry, LogId, Options, Payload, Store};
use offline::Verification;

const OPTIONS: Options = Options { segment_bytes: 500, tail_bytes: 0, salt: 7 };

/// With a pack, a checkpoint, and segments behind it.
fn disk() -> SimulatedDisk {
    let (disk, mut ledger) = (SimulatedDisk::new(0, 1 << 30), Ledger::new(0));
    let store = Store::open(disk.mount(), OPTIONS).unwrap();
    let (mut push, event) =
        (Vec::new(), PushedEvent { key: "c", kind: "", size: 8, options: None });
    Record::Push(Push { queue: "q", number: None, events: vec![event; 4] }).encode(&mut push);
    for index in 0..9 {
        let batch = batch(&ledger, &if index == 0 { scene() } else { push.clone() }, 4);
        ledger.apply_batch(&batch).unwrap();
        let last = LogId { index, term: 1 };
        store.append(vec![Entry { id: last, payload: Payload::Batch(batch) }]).unwrap();
        store.flush().unwrap();
        if index == 3 {
            let checkpoint = Checkpoint { last, meta: Default::default() };
            store.checkpoint(checkpoint, |out, live| ledger.freeze().write(out, live)).unwrap();
            store.purge(last).unwrap();
            while store.compact().unwrap() {}
        }
    }
    store.tick().unwrap();
    disk
}

// An edit is a file, a place in it, and what to write there. With nothing to write, it ends the file.
libfuzzer_sys::fuzz_target!(|edits: Vec<(u8, u16, &[u8])>| {
    let disk = disk();
    let files = disk.files();
    for (file, offset, bytes) in edits {
        let (name, size) = &files[usize::from(file) % files.len()];
        let (file, offset) = (disk.mount().open(name).unwrap(), u64::from(offset) % (size + 1));
        match bytes {
            [] => file.truncate(offset).unwrap(),
            _ => file.write(offset, &mut [IoSlice::new(bytes)]).unwrap(),
        }
    }
    let mut sound = false;
    if let Ok(Some(verification)) = Verification::run(disk.mount()) {
        let (repaired, events) = (SimulatedDisk::new(0, 1 << 30), verification.sound_events());
        sound = !verification.needs_repair();
        verification.salvage(&Store::open(repaired.mount(), OPTIONS).unwrap(), Time::ZERO).unwrap();
        let again = Verification::run(repaired.mount()).unwrap().unwrap();
        assert!(
            again.findings.is_empty() && again.sound_events() == events,
            "{:?}",
            again.findings
        );
    }
    match Store::open(disk.mount(), OPTIONS) {
        Ok(store) => {
            for (id, body) in (1u64..).zip(store.bodies(&Vec::from_iter(1..40))) {
                assert!(body.is_err() || body.unwrap() == id.to_le_bytes()[..]);
            }
        }
        Err(error) => assert!(!sound, "verify found nothing, but: {error}"),
    }
});
