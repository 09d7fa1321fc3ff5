//! Which of a child's keys are still to be packed, and the parcel that is being planned. `pack.rs` fills both.

use std::collections::{BTreeMap, VecDeque};

use compact_str::CompactString;

use crate::ledger::{EventId, LaneId, ListedKey, PackingList, Queue, TimerCursor, TimerRef};
use crate::limits::{ASKED_KEYS, SHIPMENT_BYTES};

#[derive(Default)]
pub(super) struct Selection {
    pub scan: Scan,
    /// The last step has left the scan with more to do at once.
    pub can_scan_on: bool,
    /// The keys to look at before the scan goes on.
    pub wanted: BTreeMap<CompactString, Want>,
    pub order: VecDeque<CompactString>,
    /// The child has asked for keys for which `wanted` had no room.
    has_dropped_asks: bool,
    /// The events whose bodies could not be read, each with the cause.
    pub unreadable: BTreeMap<EventId, String>,
    /// The child knows every key that is left, and asks for no more.
    pub has_named_all: bool,
    /// The child has been told that the events from before the seal have been fanned out.
    pub has_reported_fan_out: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Want {
    /// The child holds the key. If it is deep, it is still served here until the scan reaches it.
    Asked,
    /// It is not served here, so it leaves as soon as it can.
    Urgent,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scan {
    Lanes(usize),
    /// With the number of timers that it has passed.
    Timers(TimerCursor, u64),
    Done,
}

impl Default for Scan {
    fn default() -> Self {
        Self::Lanes(0)
    }
}

/// A parcel that is not packed yet.
#[derive(Default)]
pub(super) struct Plan {
    pub list: PackingList,
    /// The listed events, in the order of the parcel.
    pub events: Vec<EventId>,
    /// How many more events and bytes it may take.
    pub room: usize,
    pub bytes: usize,
}

impl Plan {
    pub fn lists(&self, key: &str) -> bool {
        self.list.keys.iter().any(|listed| listed.key == key)
    }

    pub fn has_room(&self) -> bool {
        self.room > 0 && self.bytes < SHIPMENT_BYTES
    }

    /// Counts one more event or timer, if there is room for it.
    pub fn take(&mut self, bytes: usize) -> bool {
        let fits = self.has_room();
        if fits {
            (self.room, self.bytes) = (self.room - 1, self.bytes + bytes);
        }
        fits
    }

    pub fn timers(&self) -> impl Iterator<Item = TimerRef<'_>> {
        self.list.keys.iter().flat_map(|ListedKey { key, timers, .. }| {
            timers.iter().map(|(name, id)| TimerRef { key, name, id: *id })
        })
    }
}

impl Selection {
    pub fn add_asked(&mut self, key: CompactString) {
        if self.wanted.len() >= ASKED_KEYS {
            self.has_dropped_asks = true;
        } else if !self.wanted.contains_key(&key) {
            self.wanted.insert(key.clone(), Want::Asked);
            self.order.push_front(key);
        }
    }

    /// Returns true once, when there is room again for the asks that were dropped.
    pub fn needs_asks_again(&mut self) -> bool {
        self.wanted.len() < ASKED_KEYS / 2 && std::mem::take(&mut self.has_dropped_asks)
    }

    pub fn add_urgent(&mut self, key: &str) {
        if self.wanted.insert(key.into(), Want::Urgent).is_none() {
            self.order.push_front(key.into());
        }
    }

    /// The rest of a deep key goes behind the others, so that none waits for all of it.
    pub fn add_rest(&mut self, key: &str) {
        if self.wanted.insert(key.into(), Want::Urgent).is_none() {
            self.order.push_back(key.into());
        }
    }

    /// Whether a lane is better left to the scan, because so many keys are ahead of that.
    pub fn leaves_to_scan(&self, lane: LaneId) -> bool {
        self.wanted.len() >= ASKED_KEYS / 4
            && matches!(self.scan, Scan::Lanes(next) if next <= lane.0 as usize)
    }

    /// The part of the lanes and timers that the scan has passed.
    pub fn progress(&self, queue: &Queue) -> f64 {
        let (lanes, timers) = (queue.lanes().bound() as f64, queue.timers().count() as f64);
        let passed = match self.scan {
            Scan::Lanes(next) => next as f64,
            Scan::Timers(_, passed) => lanes + passed as f64,
            Scan::Done => return 1.0,
        };
        (passed / (lanes + timers).max(1.0)).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asks_beyond_the_limit_are_requested_again_once_there_is_room() {
        let mut selection = Selection::default();
        (0..=ASKED_KEYS).for_each(|key| selection.add_asked(key.to_string().into()));
        assert_eq!(selection.wanted.len(), ASKED_KEYS);
        assert!(!selection.needs_asks_again());

        selection.wanted.clear();
        assert!(selection.needs_asks_again());
        assert!(!selection.needs_asks_again());
    }
}
