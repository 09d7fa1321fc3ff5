//! What the fuzzers have found.

use keylane_core::{
    catalog::CatalogChange,
    ledger::{EventId, Ledger, Record},
};

fn checkpoint(ledger: &Ledger) -> Vec<u8> {
    let mut bytes = Vec::new();
    ledger.freeze().write(&mut bytes, &mut |_, _| {}).unwrap();
    bytes
}

#[test]
fn a_checkpoint_cannot_set_its_clock_back_behind_a_queue() {
    let mut ledger = Ledger::new(0);
    let only_a_clock = checkpoint(&ledger);
    ledger.apply(Record::Create { name: "q", settings: Vec::new() }, EventId(1), &mut Vec::new());
    let mut bytes = checkpoint(&ledger);
    assert!(Ledger::read(&mut &bytes[..], 0).is_ok());
    // Its last item only marks the end: a length, and one byte.
    bytes.splice(bytes.len() - 5.., only_a_clock);
    assert!(Ledger::read(&mut &bytes[..], 0).is_err());
}

#[test]
fn a_queue_without_shards_is_refused_and_spoils_no_checkpoint() {
    let mut ledger = Ledger::new(0);
    let begin =
        Record::Catalog(CatalogChange::BeginCreate { name: "q".into(), shards: Vec::new() });
    assert!(ledger.apply(begin, EventId(1), &mut Vec::new()).answer.is_err());
    assert!(Ledger::read(&mut &checkpoint(&ledger)[..], 0).unwrap().catalog().queues.is_empty());
}
