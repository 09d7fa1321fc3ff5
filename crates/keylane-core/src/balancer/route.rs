//! A route: the events of an outbox that belong to one partition of one target, and which of them to send next.
//!
//! Events go oldest first. If the target refuses one because of its key, that key is *parked*: its events step aside,
//! in order, and are tried again later. So one full lane does not hold up the target's other keys.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use compact_str::CompactString;

use crate::ledger::{Backlog, EventId, OutboxEvent, Time};
use crate::limits::{TRANSFER_BYTES, TRANSFER_EVENTS};
use crate::reply_budget::Charge;

/// The pause after a refusal doubles from the first to the last. A key pauses longer, because there can be many.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const ROUTE_PAUSE: Duration = Duration::from_millis(500);
const KEY_PAUSE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Route {
    /// The number of the last transfer that was answered. Without one, the next transfer is a probe.
    pub last: Option<u64>,
    pub in_flight: Option<InFlight>,
    /// The outcomes up to this number are committed.
    pub settled: u64,
    /// For each later outcome: the batch after which it is committed, and its number.
    pub settling: VecDeque<(u64, u64)>,
    /// Nothing is sent until this batch is applied.
    pub after_batch: u64,
    pub pace: Pace,
    ready: VecDeque<EventId>,
    parked: BTreeMap<CompactString, Parked>,
    /// When each parked key is tried again, unless some of its events are in flight.
    retries: BTreeSet<(Time, CompactString)>,
}

pub(super) struct InFlight {
    pub number: u64,
    pub ids: Vec<EventId>,
    /// The parked keys that have events among those.
    pub retried: Vec<CompactString>,
    pub _charge: Charge,
}

#[derive(Default)]
struct Parked {
    ids: VecDeque<EventId>,
    pace: Pace,
}

/// When a route or a key may send again, and how much. The target writes even the events that it refuses to its log,
/// so few are sent after a refusal.
pub(super) struct Pace {
    pub not_before: Time,
    pause: Duration,
    window: usize,
    /// Why the last try failed, if it did.
    error: Option<String>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { not_before: Time::ZERO, pause: Duration::ZERO, window: TRANSFER_EVENTS, error: None }
    }
}

impl Pace {
    pub fn speed_up(&mut self) {
        *self = Self { window: (4 * self.window).min(TRANSFER_EVENTS), ..Self::default() };
    }

    /// `taken` is how many events got through before the refusal.
    fn slow_down(&mut self, error: String, taken: usize, longest: Duration, now: Time) {
        let pause =
            if taken > 0 { FIRST_PAUSE } else { (2 * self.pause).clamp(FIRST_PAUSE, longest) };
        *self = Self { not_before: now + pause, pause, window: 2 * taken + 1, error: Some(error) };
    }
}

/// The events of the next transfer.
#[derive(Default)]
pub(super) struct Selection {
    pub events: Vec<OutboxEvent>,
    pub bytes: usize,
    pub retried: Vec<CompactString>,
}

impl Selection {
    fn add(&mut self, event: &OutboxEvent) {
        self.bytes += event.slot.size() as usize + event.key.len();
        self.events.push(event.clone());
    }

    fn has_room(&self, events: usize, bytes: usize) -> bool {
        self.events.len() < events && self.bytes < bytes
    }
}

impl Route {
    pub fn add(&mut self, id: EventId) {
        self.ready.push_back(id);
    }

    /// When there will be something to send.
    pub fn next_due(&self) -> Option<Time> {
        let first = match self.ready.is_empty() {
            true => self.retries.first()?.0,
            false => Time::ZERO,
        };
        Some(first.max(self.pace.not_before))
    }

    /// Why events wait, if the target has refused any.
    pub fn error(&self) -> Option<String> {
        let of_key = |(key, parked): (&CompactString, &Parked)| {
            Some(format!("key {key:?}: {}", parked.pace.error.as_ref()?))
        };
        self.pace.error.clone().or_else(|| self.parked.iter().take(16).find_map(of_key))
    }

    pub fn slow_down(&mut self, error: String, taken: usize, now: Time) {
        self.pace.slow_down(error, taken, ROUTE_PAUSE, now);
    }

    /// Takes the events for the next transfer. Parked keys get at most half of it.
    pub fn select(&mut self, backlog: &Backlog, now: Time) -> Selection {
        let (mut selection, window) = (Selection::default(), self.pace.window);
        let has_room_to_retry =
            |it: &Selection| it.has_room(window.div_ceil(2), TRANSFER_BYTES / 2);
        while has_room_to_retry(&selection) && self.retries.first().is_some_and(|it| it.0 <= now) {
            let (_, key) = self.retries.pop_first().expect("a first one");
            let (parked, before) =
                (self.parked.get_mut(&key).expect("a parked key"), selection.events.len());
            while selection.events.len() - before < parked.pace.window
                && has_room_to_retry(&selection)
                && let Some(id) = parked.ids.pop_front()
            {
                backlog.get(id).into_iter().for_each(|event| selection.add(event));
            }
            selection.retried.push(key);
        }
        for _ in 0..TRANSFER_EVENTS {
            let next = self.ready.pop_front_if(|_| selection.has_room(window, TRANSFER_BYTES));
            let Some(id) = next else { break };
            // An earlier leader may have sent it.
            let Some(event) = backlog.get(id) else { continue };
            match self.parked.get_mut(&event.key) {
                Some(parked) => parked.ids.push_back(id),
                None => selection.add(event),
            }
        }
        if self.ready.is_empty() {
            self.ready.shrink_to(64);
        }
        selection
    }

    /// Takes up to `limit` events, whether their keys are parked or not.
    pub fn take_any(&mut self, limit: usize) -> Vec<EventId> {
        let mut ids = Vec::new();
        while ids.len() < limit
            && let Some((_, key)) = self.retries.pop_first()
        {
            ids.extend(self.parked.remove(&key).into_iter().flat_map(|parked| parked.ids));
        }
        ids.extend(self.ready.drain(..limit.min(self.ready.len())));
        ids
    }

    /// Ends a transfer. `unsent` are the events that must be sent again, in the order in which they were sent.
    /// `refused` has the error for each key that is to be parked, and how many of its events got through.
    pub fn end_transfer(
        &mut self,
        unsent: &[&OutboxEvent],
        refused: BTreeMap<&str, (String, usize)>,
        retried: Vec<CompactString>,
        now: Time,
    ) {
        let mut keys: BTreeSet<_> = retried.into_iter().collect();
        for key in keys.iter().filter(|key| !refused.contains_key(key.as_str())) {
            self.parked.get_mut(key).expect("a parked key").pace.speed_up();
        }
        for (key, (error, taken)) in refused {
            self.parked.entry(key.into()).or_default().pace.slow_down(error, taken, KEY_PAUSE, now);
            keys.insert(key.into());
        }
        for event in unsent.iter().rev() {
            match self.parked.get_mut(&event.key) {
                Some(parked) => parked.ids.push_front(event.id()),
                None => self.ready.push_front(event.id()),
            }
        }
        for key in keys {
            match &self.parked[&key] {
                parked if parked.ids.is_empty() => _ = self.parked.remove(&key),
                parked => _ = self.retries.insert((parked.pace.not_before.max(now), key)),
            }
        }
    }
}
