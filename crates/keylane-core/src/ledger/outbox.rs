//! A queue's outbox: the events that it has emitted or fanned out, until the queues that they are for have them.
//!
//! Their bodies stay in storage. An event that is fanned out is listed for each of its targets, with the same id.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::sorted_chunks::{Sorted, SortedChunks};
use super::{EventId, Slot, Time};
use crate::routing::Route;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxEvent {
    /// Its id, its size, and when it entered the outbox.
    pub slot: Slot,
    pub key: CompactString,
    pub options: Option<Box<OutboxOptions>>,
    pub emitter: Option<Emitter>,
}

/// Stands for the key whose ack has emitted an event. That key must not move to another partition before the event
/// has left, or its next events could overtake it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Emitter {
    /// The hash that decides the key's partition, and one of the whole key.
    route: u32,
    key: NonZeroU32,
}

impl Emitter {
    pub fn of(key: &str) -> Option<Self> {
        let route = Route::of_key(key).hash()?;
        Some(Self { route, key: NonZeroU32::MIN | xxh3_64(key.as_bytes()) as u32 })
    }

    /// The index of its key's partition, among `count`.
    pub fn home(self, count: u32) -> u32 {
        self.route % count
    }
}

/// How the target is to store an event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxOptions {
    pub dedup_id: CompactString,
    /// When its delay ends, or its timer is due.
    pub due: Time,
    /// The name of its timer, which may be empty.
    pub timer: Option<CompactString>,
}

impl OutboxEvent {
    pub fn id(&self) -> EventId {
        self.slot.id()
    }

    /// A generous estimate, with the id that a leader keeps for it.
    fn memory(&self) -> u64 {
        let text = |text: &CompactString| if text.is_heap_allocated() { text.len() } else { 0 };
        let options = self.options.as_ref().map_or(0, |options| {
            size_of::<OutboxOptions>()
                + text(&options.dedup_id)
                + options.timer.as_ref().map_or(0, text)
        });
        (size_of::<Self>() + 2 * size_of::<EventId>() + text(&self.key) + options) as u64
    }
}

impl Sorted for OutboxEvent {
    type Position = EventId;

    fn position(&self) -> EventId {
        self.id()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutboxSize {
    pub events: u64,
    /// The size of their bodies.
    pub bytes: u64,
    pub(super) memory: u64,
}

impl OutboxSize {
    pub(super) fn add(&mut self, event: &OutboxEvent) {
        self.events += 1;
        self.bytes += u64::from(event.slot.size());
        self.memory += event.memory();
    }

    fn subtract(&mut self, event: &OutboxEvent) {
        self.events -= 1;
        self.bytes -= u64::from(event.slot.size());
        self.memory -= event.memory();
    }
}

/// The events that wait for one queue, oldest first.
#[derive(Clone, Default)]
pub struct Backlog {
    events: SortedChunks<OutboxEvent>,
    size: OutboxSize,
}

impl Backlog {
    pub fn size(&self) -> OutboxSize {
        self.size
    }

    pub fn get(&self, id: EventId) -> Option<&OutboxEvent> {
        self.events.get(id)
    }

    pub fn starting_at(&self, id: EventId) -> impl Iterator<Item = &OutboxEvent> {
        self.events.starting_at(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &OutboxEvent> {
        self.events.iter()
    }

    pub fn last_id(&self) -> Option<EventId> {
        self.events.last().map(OutboxEvent::id)
    }
}

/// Clones share their events until those change.
#[derive(Clone, Default)]
pub struct Outbox {
    /// No backlog is empty.
    targets: BTreeMap<CompactString, Backlog>,
    size: OutboxSize,
}

impl Outbox {
    pub fn size(&self) -> OutboxSize {
        self.size
    }

    pub fn targets(&self) -> &BTreeMap<CompactString, Backlog> {
        &self.targets
    }

    pub(super) fn memory(&self) -> u64 {
        self.size.memory + 1024 * self.targets.len() as u64
    }

    /// Adds an event that is newer than all others for this target. Returns the size of the target's backlog.
    #[inline]
    pub(super) fn push(&mut self, target: &str, event: OutboxEvent) -> OutboxSize {
        let backlog = match self.targets.get_mut(target) {
            Some(backlog) => backlog,
            None => self.targets.entry(target.into()).or_default(),
        };
        self.size.add(&event);
        backlog.size.add(&event);
        backlog.events.push(event);
        backlog.size
    }

    /// Removes the events with these sorted ids, passes each to `removed`, and returns how many there were.
    pub(super) fn remove(
        &mut self,
        target: &str,
        ids: &[EventId],
        mut removed: impl FnMut(OutboxEvent),
    ) -> u64 {
        let Some(Backlog { events, size }) = self.targets.get_mut(target) else { return 0 };
        let before = size.events;
        events.remove_all(ids, |event| {
            size.subtract(&event);
            self.size.subtract(&event);
            removed(event);
        });
        let left = size.events;
        if left == 0 {
            self.targets.remove(target);
        }
        before - left
    }
}
