//! Logs the events that acks emit, and stalls a key that emits to a queue that is too far behind.
//!
//! An ack is accepted however full the outbox is, because its handler has already run. The key then gets nothing
//! more until the events that it has just emitted have left the outbox. So a target that is slow or down slows only
//! the keys that emit to it.

use std::ops::Range;

use compact_str::CompactString;
use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::ActiveBalancer;
use crate::batch::Bodies;
use crate::ledger::{EventId, Key, LaneId, Refusal};
use crate::serial_hash::SerialState;

/// The events that the acks of one settlement emit, encoded for the log. `shard::EmitBuilder` makes it.
#[derive(Clone, Debug, Default)]
pub struct Emitted {
    /// Sorted by `ack`.
    pub(crate) shares: Vec<Share>,
    /// Each event as an [`crate::ledger::EmittedEvent`].
    pub(crate) events: Vec<u8>,
    pub(crate) bodies: Bodies,
    /// Set if the server has no room for them.
    pub(crate) refusal: Option<Refusal>,
}

/// The events of one ack.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    /// The ack's position in its settlement.
    pub ack: u32,
    /// Where they are in `Emitted::events`, and in `Emitted::bodies`.
    pub bytes: Range<usize>,
    pub positions: Range<u32>,
}

impl Emitted {
    pub(crate) fn size(&self) -> usize {
        self.events.len() + self.bodies.framed().len()
    }
}

/// The keys that wait for the outbox. They are not logged, so a new leader gives each key one more lease.
#[derive(Default)]
pub(super) struct Stalls {
    /// How many events each key waits for.
    keys: HashMap<CompactString, usize, FixedState>,
    events: HashMap<EventId, CompactString, SerialState>,
}

impl Stalls {
    #[inline]
    pub fn contains(&self, key: Key<'_>) -> bool {
        !self.keys.is_empty() && self.keys.contains_key(key.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }
}

impl ActiveBalancer<'_> {
    /// Proposes the events of an ack that has just been proposed. The caller adds their bodies.
    pub(super) fn propose_emit(&mut self, key: &str, emitted: &Emitted, share: &Share) {
        let events = &emitted.events[share.bytes.clone()];
        self.context.draft.add_emit(self.queue.id(), key, share.positions.len(), events);
    }

    /// Makes a key wait until these events have left the outbox, and adds its lane to `touched`.
    pub fn stall(&mut self, key: &str, ids: &[EventId], touched: &mut Vec<LaneId>) {
        if !key.is_empty() && !ids.is_empty() {
            touched.extend(self.queue.lanes().find(Key::Named(key)));
            let stalls = &mut self.state.stalls;
            if stalls.is_empty() {
                // Users must not be able to choose keys that collide.
                stalls.keys =
                    HashMap::with_hasher(FixedState::with_seed(self.context.random.u64(..)));
            }
            *stalls.keys.entry(key.into()).or_default() += ids.len();
            stalls.events.extend(ids.iter().map(|id| (*id, key.into())));
        }
    }

    /// Lets the keys go on that have waited only for these events, and adds their lanes to `touched`.
    pub fn end_stalls(&mut self, ids: &[EventId], touched: &mut Vec<LaneId>) {
        for id in ids {
            let stalls = &mut self.state.stalls;
            let Some(key) = stalls.events.remove(id) else { continue };
            let left = stalls.keys.get_mut(&key).expect("a count for each key");
            *left -= 1;
            if *left == 0 {
                stalls.keys.remove(&key);
                touched.extend(self.queue.lanes().find(Key::Named(&key)));
            }
        }
        if self.state.stalls.is_empty() {
            self.state.stalls = Stalls::default();
        }
    }
}
