//! Lanes that wait after a refusal, while the others go on.
//!
//! Once a lane is held, its events are kept out of new batches and gather here in their order. When
//! every batch that was in flight has been answered, none is missing, and they go out again: one batch
//! at a time, until the lane has caught up.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use tokio::time::Instant;

use super::{
    accumulator::Accumulator,
    batch::{Lane, Part},
};
use crate::Error;

pub(super) struct Holds {
    accumulator: Arc<Accumulator>,
    lanes: HashMap<Lane, Hold>,
    bytes: usize,
    /// What the accumulator was last told of `bytes`.
    told: usize,
}

struct Hold {
    /// By ordinal.
    parts: BTreeMap<u64, Part>,
    /// The serial of the last batch that may hold events of this lane.
    barrier: u64,
    retry_at: Instant,
    refusal: Error,
}

impl Holds {
    pub fn new(accumulator: Arc<Accumulator>) -> Self {
        Self { accumulator, lanes: HashMap::new(), bytes: 0, told: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Keeps a refused event. `sent` is the serial of the last batch that has been sent.
    pub fn refused(&mut self, part: Part, refusal: Error, retry_at: Instant, sent: u64) {
        let hold = self.lanes.entry(Lane::of(&part.event)).or_insert_with_key(|lane| {
            self.accumulator.set_held(lane, true);
            Hold { parts: BTreeMap::new(), barrier: sent, retry_at, refusal: refusal.clone() }
        });
        // The lane's first event says why it waits, and for how long.
        if hold.parts.keys().next().is_none_or(|&first| part.ordinal < first) {
            (hold.retry_at, hold.refusal) = (retry_at, refusal);
        }
        self.bytes += part.bytes;
        hold.parts.insert(part.ordinal, part);
    }

    /// Keeps an unsent event if its lane is held, and otherwise gives it back.
    pub fn divert(&mut self, lane: &Lane, part: Part) -> Option<Part> {
        let Some(hold) = self.lanes.get_mut(lane) else { return Some(part) };
        self.bytes += part.bytes;
        hold.parts.insert(part.ordinal, part);
        None
    }

    /// The events to try again in the batch with the serial `next`: at most `most_bytes`, or one event.
    pub fn due(&mut self, now: Instant, answered: u64, next: u64, most_bytes: usize) -> Vec<Part> {
        let options = &self.accumulator.options;
        let (mut parts, mut bytes) = (Vec::new(), 0);
        let is_due = |hold: &&mut Hold| hold.barrier <= answered && hold.retry_at <= now;
        let mut due: Vec<_> = self.lanes.values_mut().filter(is_due).collect();
        // Oldest first, or some lanes would never get their share of a queue that stays full.
        due.sort_by_cached_key(|hold| hold.parts.keys().next().copied());
        for hold in due {
            while parts.len() < options.batch_events
                && bytes < options.batch_bytes
                && let Some(first) = hold.parts.first_entry()
                && (parts.is_empty() || bytes + first.get().bytes <= most_bytes)
            {
                let part = first.remove();
                hold.barrier = next;
                bytes += part.bytes;
                parts.push(part);
            }
        }
        self.bytes -= bytes;
        parts.sort_by_key(|part| part.ordinal);
        parts
    }

    /// Takes all the events of each lane whose first event meets `test`, with that lane's refusal.
    pub fn take_if(&mut self, test: impl Fn(&Lane, &Part) -> bool) -> Vec<(Part, Error)> {
        let mut taken = Vec::new();
        for (lane, hold) in &mut self.lanes {
            if hold.parts.values().next().is_some_and(|first| test(lane, first)) {
                let parts = std::mem::take(&mut hold.parts).into_values();
                taken.extend(parts.map(|part| (part, hold.refusal.clone())));
            }
        }
        self.bytes -= taken.iter().map(|(part, _)| part.bytes).sum::<usize>();
        taken.sort_by_key(|(part, _)| part.ordinal);
        taken
    }

    /// Takes the events from this ordinal on.
    pub fn take_from(&mut self, ordinal: u64) -> Vec<Part> {
        let later = |hold: &mut Hold| hold.parts.split_off(&ordinal).into_values();
        let mut taken: Vec<_> = self.lanes.values_mut().flat_map(later).collect();
        self.bytes -= taken.iter().map(|part| part.bytes).sum::<usize>();
        taken.sort_by_key(|part| part.ordinal);
        taken
    }

    pub fn first_ordinal(&self) -> Option<u64> {
        self.lanes.values().filter_map(|hold| hold.parts.keys().next().copied()).min()
    }

    /// Lets go of the lanes that have caught up.
    pub fn tidy(&mut self, answered: u64) {
        if self.is_empty() {
            return;
        }
        let caught_up =
            |_: &Lane, hold: &mut Hold| hold.parts.is_empty() && hold.barrier <= answered;
        for (lane, _) in self.lanes.extract_if(caught_up) {
            self.accumulator.set_held(&lane, false);
        }
        self.accumulator.set_held_bytes(std::mem::replace(&mut self.told, self.bytes), self.bytes);
    }

    /// When the next lane is to be tried again or given up.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let wake = |hold: &Hold| {
            let deadline = hold.parts.values().next()?.deadline;
            Some(if hold.retry_at > now { hold.retry_at.min(deadline) } else { deadline })
        };
        self.lanes.values().filter_map(wake).min()
    }
}
