//! A checkpoint with any of its items replaced is refused, or gives a sound ledger.

#![no_main]

use std::sync::LazyLock;

use keylane_core::ledger::Ledger;
use keylane_fuzz::{check, checkpoint, ledger};

static ORIGINAL: LazyLock<Vec<u8>> = LazyLock::new(|| checkpoint(&ledger()));

// An edit is an item, a place in it, how many bytes to take out there, and what to put in.
libfuzzer_sys::fuzz_target!(|edits: Vec<(u8, u8, u8, &[u8])>| {
    let (mut items, mut rest) = (Vec::new(), &ORIGINAL[..]);
    while let Some((length, after)) = rest.split_first_chunk() {
        let item;
        (item, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
        items.push(item.to_vec());
    }
    for (item, at, taken, put) in edits {
        let count = items.len();
        let item = &mut items[usize::from(item) % count];
        let at = usize::from(at) % (item.len() + 1);
        item.splice(at..item.len().min(at + usize::from(taken)), put.iter().copied());
    }
    let framed = items.iter().map(|item| [&(item.len() as u32).to_le_bytes(), &item[..]].concat());
    if let Ok(ledger) = Ledger::read(&mut &framed.collect::<Vec<_>>().concat()[..], 0) {
        check(&ledger);
    }
});
