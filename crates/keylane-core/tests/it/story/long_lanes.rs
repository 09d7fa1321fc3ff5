//! Compares lanes with a plain list, while they grow and shrink and checkpoints share their memory.

use std::collections::BTreeSet;

use keylane_core::ledger::{Frozen, Key, Ledger, Order};
use keylane_core::shard::{KeyCommand, NewEvent};

use super::rig::*;

fn ids(ledger: &Ledger) -> Vec<u64> {
    let lanes = ledger.queue(ledger.find(QUEUE).unwrap()).unwrap().lanes();
    let events = lanes.find(Key::Named("a")).map(|lane| lanes[lane].events(Order::Fifo));
    events.into_iter().flatten().map(|(event, _)| event.id.0).collect()
}

fn read_back(frozen: Frozen) -> Ledger {
    let mut bytes = Vec::new();
    frozen.write(&mut bytes, &mut |_, _| {}).unwrap();
    Ledger::read(&mut &bytes[..], 0).unwrap()
}

#[test]
fn lane_and_its_frozen_copies_each_keep_their_own_events() {
    for seed in 0..20 {
        let (mut rig, mut random) =
            (Rig::new("event_ttl.brief=1s"), fastrand::Rng::with_seed(seed));
        let (mut lane, mut brief, mut copies) = (Vec::new(), BTreeSet::new(), Vec::new());
        for _ in 0..200 {
            match random.u8(..10) {
                0..4 => {
                    let kind = if random.u8(..3) == 0 { "brief" } else { "" };
                    let events = vec![NewEvent { kind, ..event("a:1") }; random.usize(1..40)];
                    let first = rig.try_push(&events, None).unwrap().first_id.0;
                    lane.extend((first..).take(events.len()));
                    brief.extend((first..).take(events.len()).filter(|_| !kind.is_empty()));
                }
                4..7 => {
                    for lease in rig.pull_as("", 1, random.u32(1..50)) {
                        rig.settle(lease.ack_all());
                        lane.drain(..lease.ids.len());
                    }
                }
                7 if !lane.is_empty() => {
                    assert_eq!(rig.on_key("a", KeyCommand::Skip), lane.remove(0));
                }
                8 => {
                    rig.pass(secs(2));
                    lane.retain(|id| !brief.contains(id));
                }
                _ => copies.push((rig.shard.freeze(), lane.clone())),
            }
            assert_eq!(ids(rig.shard.ledger()), lane, "seed {seed}");
        }
        for (frozen, expected) in copies {
            assert_eq!(ids(&read_back(frozen)), expected, "seed {seed}");
        }
    }
}
