//! Judges a pipeline: what the handler of each event emits must reach every sink once, and in order.

use std::collections::{BTreeMap, BTreeSet};

use keylane_core::balancer::{Run, Settlement};
use keylane_core::ledger::Time;
use keylane_core::shard::{Body, Delivery, EmitBuilder, NewEvent};

use super::worker::ack_all;

/// The key and the id of a handled event, and the position of one of the events that it emits.
type Output = (String, u64, u64);

#[derive(Default)]
pub struct Model {
    /// Every event that has been handled must be acked in the end, so all of these must arrive.
    expected: BTreeSet<Output>,
    /// What each key of each sink has got, by the id that it has there.
    arrived: BTreeMap<(&'static str, String), BTreeMap<u64, Output>>,
}

impl Model {
    /// Handles a run, and returns its ack. Each event emits up to three to `target`, the same each time.
    pub fn handle(&mut self, Delivery { run, .. }: Delivery, target: &str) -> Settlement {
        let mut emitted = EmitBuilder::new(Time::ZERO, 0);
        for id in run.events.iter().map(|id| id.0) {
            for position in 0..id / 2 % 4 {
                let key = ["x", "{y}1", "{y}2", "z", "w", ""][((id + position / 2) % 6) as usize];
                let payload = format!("{} {id} {position}", run.key);
                emitted.add(0, target, &NewEvent::new(key, payload.as_bytes()));
                self.expected.insert((run.key.to_string(), id, position));
            }
        }
        Settlement { emitted: emitted.finish(), ..ack(run) }
    }

    /// Notes a run that a sink has delivered, and returns its ack.
    pub fn receive(
        &mut self,
        sink: &'static str,
        Delivery { run, bodies }: Delivery,
    ) -> Settlement {
        for (id, body) in run.events.iter().zip(&bodies) {
            let payload = str::from_utf8(Body::decode(body).unwrap().payload).unwrap();
            let [key, source, position] = payload.split(' ').collect::<Vec<_>>()[..] else {
                panic!("nobody has emitted {payload:?}")
            };
            let output = (key.into(), source.parse().unwrap(), position.parse().unwrap());
            self.arrived.entry((sink, run.key.to_string())).or_default().insert(id.0, output);
        }
        ack(run)
    }

    pub fn expected(&self) -> usize {
        self.expected.len()
    }

    pub fn check(&self, sinks: &[&str]) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        for ((sink, _), outputs) in &self.arrived {
            if let Some(repeat) = outputs.values().find(|output| !seen.insert((*sink, *output))) {
                return Err(format!("duplicate: {sink} has stored {repeat:?} twice"));
            }
        }
        for ((sink, key), outputs) in self.arrived.iter().filter(|((_, key), _)| !key.is_empty()) {
            let mut last = BTreeMap::new();
            for output in outputs.values() {
                if let Some(earlier) = last.insert(&output.0, output).filter(|it| *it > output) {
                    return Err(format!(
                        "reorder: key {key} of {sink} has {earlier:?} before {output:?}"
                    ));
                }
            }
        }
        let mut wanted =
            sinks.iter().flat_map(|sink| self.expected.iter().map(move |it| (*sink, it)));
        match wanted.find(|it| !seen.contains(it)) {
            Some((sink, output)) => Err(format!("loss: {output:?} has not reached {sink}")),
            None => Ok(()),
        }
    }
}

fn ack(run: Run) -> Settlement {
    Settlement { acks: vec![ack_all(run)], ..Settlement::default() }
}
