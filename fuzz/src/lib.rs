//! What the targets start from: bytes alone would seldom get past the first field.

use std::time::Duration;

use keylane_core::ledger::{
    BatchBuilder, BatchNumber, Digest, Epoch, EventId, Key, LaneChange, Ledger, Push, PushOptions,
    PushedEvent, QueueId, Record, Time,
};
use keylane_storage::{Batch, BodiesBuilder};

/// A batch that any ledger will take, with these records and so many bodies.
pub fn batch(ledger: &Ledger, records: &[u8], bodies: u8) -> Batch {
    let mut builder = BodiesBuilder::default();
    let first_id = ledger.next_id();
    for id in (first_id.0..).take(bodies.into()) {
        builder.push(|body| body.extend(id.to_le_bytes()));
    }
    let mut draft = BatchBuilder::new(Epoch::default(), 1, first_id);
    draft.add_encoded(records, builder.finish());
    draft.finish(ledger.time() + Duration::from_secs(1))
}

/// Records that leave something of every kind in a ledger. They take four bodies.
pub fn scene() -> Vec<u8> {
    let event = |key, kind, options: PushOptions<'static>| PushedEvent {
        key,
        kind,
        size: 8,
        options: Some(options.into()),
    };
    let events = vec![
        event(
            "a",
            "",
            PushOptions { dedup: Some(Digest::new("a", "1")), ..PushOptions::default() },
        ),
        event("a", "t", PushOptions { delay: Duration::from_secs(9), ..PushOptions::default() }),
        event("", "", PushOptions { position: Some(("source", 7)), ..PushOptions::default() }),
        event("b", "", PushOptions { dead_reason: Some("why"), ..PushOptions::default() }),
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
        lane(LaneChange::Retry(keylane_core::ledger::RetryState::new(FIRST).into())),
    ] {
        record.encode(&mut bytes);
    }
    bytes
}

const FIRST: keylane_core::ledger::EventRef =
    keylane_core::ledger::EventRef { id: EventId(1), priority: 0 };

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
