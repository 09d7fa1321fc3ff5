//! What the targets start from: bytes alone would seldom get past the first field.

use std::time::Duration;

use keylane_core::{ledger::{
    BatchNumber, Digest, Draft, Epoch, EventId, Key, LaneChange, Ledger, Push, Pushed, QueueId,
    Record, Terms, Time,
}};
use keylane_storage::{Batch, BodiesBuilder};

/// A batch that any ledger will take, with these records and so many bodies.
pub fn batch(ledger: &Ledger, records: &[u8], bodies: u8) -> Batch {
    let mut builder = BodiesBuilder::default();
    let first_id = ledger.next_id();
    for id in (first_id.0..).take(bodies.into()) {
        builder.push(|body| body.extend(id.to_le_bytes()));
    }
    let mut draft = Draft::new(Epoch::default(), 1, first_id);
    draft.add_encoded(records, builder.finish());
    draft.finish(ledger.time() + Duration::from_secs(1))
}

/// Records that leave something of every kind in a ledger. They take four bodies.
pub fn scene() -> Vec<u8> {
    let event =
        |key, kind, terms: Terms<'static>| Pushed { key, kind, size: 8, terms: Some(terms.into()) };
    let events = vec![
        event("a", "", Terms { dedup: Some(Digest::new("a", "1")), ..Terms::default() }),
        event("a", "t", Terms { delay: Duration::from_secs(9), ..Terms::default() }),
        event("", "", Terms { position: Some(("source", 7)), ..Terms::default() }),
        event("b", "", Terms { dead_reason: Some("why"), ..Terms::default() }),
    ];
    let number = Some(BatchNumber { producer: [1; 16], sequence: 1, seen: 0 });
    let settings = [("priority.t", "3"), ("event_ttl.t", "1h")];
    let lane = |change| Record::Lane(QueueId(1), Key::Named("a"), change);
    let mut bytes = Vec::new();
    for record in [
        Record::Takeover,
        Record::Create { name: "q", settings: settings.map(|(a, b)| (a.into(), b.into())).into() },
        Record::Push(Push { queue: "q", number, events }),
        lane(LaneChange::Ban { until: Time::from_micros(5) }),
        lane(LaneChange::Trouble(keylane_core::ledger::Trouble::new(FIRST).into())),
    ] {
        record.encode(&mut bytes);
    }
    bytes
}

const FIRST: keylane_core::ledger::Mark = keylane_core::ledger::Mark { id: EventId(1), priority: 0 };

pub fn ledger() -> Ledger {
    let mut ledger = Ledger::new(0);
    ledger.apply_batch(&batch(&ledger, &scene(), 4)).unwrap();
    ledger
}

pub fn checkpoint(ledger: &Ledger) -> Vec<u8> {
    let mut bytes = Vec::new();
    ledger.freeze().write(&mut bytes, &mut |_, _| {}).unwrap();
    bytes
}

/// A ledger that was accepted must agree with itself, and come back from its own checkpoint.
pub fn check(ledger: &Ledger) {
    ledger.check_invariants();
    let bytes = checkpoint(ledger);
    assert!(checkpoint(&Ledger::read(&mut &bytes[..], 1).unwrap()) == bytes);
}
