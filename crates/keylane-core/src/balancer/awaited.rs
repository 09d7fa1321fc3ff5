//! Holds the keys of a new partition until its parent has nothing older for them. See `ledger/split.rs`.
//!
//! At first that may be any key, so the partition asks its parent about each lane that it would lease, and each timer
//! that it would fire. A new leader simply asks again. Later the parent names the keys that are left, and the ledger knows.

use std::collections::{BTreeSet, VecDeque};

use compact_str::CompactString;

use super::lane_state::Transit;
use super::rescan::SLICE;
use super::{ActiveBalancer, ShipmentAnswer};
use crate::ledger::{Key, LaneId, Parcel};
use crate::limits::{ASKED_KEYS, SHIPMENT_BYTES};

#[derive(Default)]
pub(super) struct Awaited {
    /// The lanes to ask for, and those that have been asked for in the parent's session.
    unasked: VecDeque<LaneId>,
    asked: BTreeSet<LaneId>,
    /// The same for keys whose timers are due, and those of them that have arrived since.
    unasked_keys: BTreeSet<CompactString>,
    asked_keys: BTreeSet<CompactString>,
    arrived_keys: BTreeSet<CompactString>,
    session: u64,
}

impl ActiveBalancer<'_> {
    /// Called before a lane is leased. Returns true if it must wait for the parent instead.
    pub(super) fn must_await_parent(&mut self, lane: LaneId) -> bool {
        let key = self.queue.lanes()[lane].key();
        let Some(arrival) = self.queue.arrival().filter(|it| it.awaits(key)) else { return false };
        if self.state.lane_states[lane].transit == Transit::Arrived {
            return false;
        }
        self.state.lane_states[lane].transit = Transit::Awaited;
        self.state.awaited.unasked.extend(arrival.must_ask().then_some(lane));
        true
    }

    /// Whether a key's timers must wait, because the parent may have earlier ones, or a cancel.
    #[inline]
    pub(super) fn awaits_key(&self, key: &str) -> bool {
        self.queue.arrival().is_some_and(|it| !key.is_empty() && it.awaits(Key::Named(key)))
            && !self.state.awaited.arrived_keys.contains(key)
    }

    pub(super) fn ask_for_timers(&mut self, key: &str) {
        let awaited = &mut self.state.awaited;
        if self.queue.arrival().is_some_and(|it| it.must_ask())
            && awaited.unasked_keys.len() + awaited.asked_keys.len() < ASKED_KEYS
            && !awaited.asked_keys.contains(key)
        {
            awaited.unasked_keys.insert(key.into());
        }
    }

    /// Acts on the record that opens the partition. Its limits start as after a change of leader.
    pub fn opened(&mut self) {
        self.state.took_over = self.now;
        self.inherit_throttles();
    }

    /// Acts on a parcel once it is stored, and adds the lanes that it frees to `touched`.
    pub fn arrived(&mut self, parcel: &Parcel, touched: &mut Vec<LaneId>) {
        self.fit_lane_states();
        self.state.search_all_timers();
        for moved in parcel.keys.iter().filter(|moved| moved.is_complete) {
            let awaited = &mut self.state.awaited;
            if awaited.asked_keys.remove(&moved.key) || moved.has_timer_due(self.now) {
                awaited.arrived_keys.insert(moved.key.clone());
            }
            let Some(lane) = self.queue.lanes().find(Key::Named(&moved.key)) else { continue };
            self.state.lane_states[lane].transit = Transit::Arrived;
            self.state.awaited.asked.remove(&lane);
            touched.push(lane);
        }
        if !self.queue.arrival().is_some_and(|arrival| arrival.must_ask()) {
            self.state.awaited = Awaited::default();
        }
    }

    /// The answer to a shipment of this session.
    pub fn answer_parent(&mut self, session: u64) -> ShipmentAnswer {
        let (awaited, lanes) = (&mut self.state.awaited, self.queue.lanes());
        let (mut asked, mut bytes) = (Vec::new(), 0);
        if std::mem::replace(&mut awaited.session, session) != session {
            awaited.unasked.extend(std::mem::take(&mut awaited.asked));
            awaited.unasked_keys.append(&mut awaited.asked_keys);
        }
        while asked.len() < SLICE / 2
            && bytes < SHIPMENT_BYTES / 2
            && let Some(key) = awaited.unasked_keys.pop_first()
        {
            bytes += key.len();
            awaited.asked_keys.insert(key.clone());
            asked.push(key);
        }
        while asked.len() < SLICE
            && bytes < SHIPMENT_BYTES
            && let Some(id) = awaited.unasked.pop_front()
        {
            let is_awaited = self.state.lane_states[id].transit == Transit::Awaited;
            if let Some(lane) = lanes.get(id).filter(|_| is_awaited) {
                awaited.asked.insert(id);
                bytes += lane.key().as_str().len();
                asked.push(CompactString::from(lane.key().as_str()));
            }
        }
        ShipmentAnswer { is_open: !self.queue.is_closed(), asked }
    }
}
