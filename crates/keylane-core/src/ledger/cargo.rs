//! What a partition sends to its children while its queue grows. `split.rs` describes the steps.
//!
//! These types are part of records and checkpoints, so they are encoded by position.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::lane::Past;
use super::receipt::Producer;
use super::transfer::Sender;
use super::{Digest, EventId, Schedule, SenderName, Setting, Slot, TenantSetting, Time, Wait};
use crate::catalog::Floor;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cargo {
    Copies(Vec<Copied>),
    Opening(Opening),
    Parcel(Arc<Parcel>),
}

/// Something that a child must know before it takes a push. A copy may be sent any number of times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Copied(pub(super) Fact);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fact {
    Dedup {
        digest: Digest,
        id: EventId,
        stored: Time,
        route: u32,
    },
    Producer([u8; 16], Arc<Producer>),
    Source(CompactString, u64),
    Sender(SenderName, Sender),
    Tenant(CompactString, Vec<TenantSetting>),
    Throttle(CompactString, Time),
    Ban(CompactString, Time),
    Schedule(Arc<Schedule>, Time),
    /// The key and name of a timer that was cancelled or replaced on the parent after the seal.
    Cancel(CompactString, CompactString),
}

impl Copied {
    /// A generous estimate of the memory that it takes, and of its encoded size.
    pub fn size(&self) -> usize {
        match &self.0 {
            Fact::Dedup { .. } => 128,
            Fact::Producer(_, producer) => producer.memory() as usize,
            Fact::Sender(_, sender) => sender.memory() as usize,
            Fact::Schedule(schedule, _) => schedule.memory() as usize,
            Fact::Cancel(key, name) => 64 + key.len() + name.len(),
            Fact::Source(name, _)
            | Fact::Tenant(name, _)
            | Fact::Throttle(name, _)
            | Fact::Ban(name, _) => 320 + name.len(),
        }
    }

    fn set_back(&mut self, span: Duration) {
        match &mut self.0 {
            Fact::Throttle(_, until) | Fact::Ban(_, until) => until.set_back(span),
            // The next growth relies on `Queue::last_numbered_push`, which must not lie in the child's future.
            Fact::Producer(_, producer) => Arc::make_mut(producer).last_seen.set_back(span),
            _ => {}
        }
    }
}

/// Follows the last copy, and lets the child take pushes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    /// Above every external id and token that the parent gives to the child's keys.
    pub(super) floor: Floor,
    /// The most events that the child can get.
    pub events: u64,
    pub(super) counts: Vec<(u64, u32)>,
    pub(super) settings: Vec<Setting>,
    pub(super) paused: bool,
}

/// Keys that have left the parent for one child. The bodies of all events come first, and then those of all timers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Parcel {
    /// Counts a child's parcels from 1.
    pub number: u64,
    /// What acks have done on the parent that concerns the child. It applies before the keys.
    pub(super) facts: Vec<Copied>,
    pub keys: Vec<MovedKey>,
    pub news: News,
    /// The types that the classes in the slots stand for.
    pub(super) classes: Vec<String>,
    /// A handler may have seen any of the events, under an earlier leader.
    pub(super) maybe_sent: bool,
}

/// What a parcel says about the parent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct News {
    /// If set, the parent has nothing for any of the child's other keys.
    pub keys_left: Option<Vec<CompactString>>,
    /// The events that it fanned out before the child opened have left its outbox.
    pub has_fanned_out: bool,
}

/// The next part of a key. The id in each slot is that of the body on the parent's shard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MovedKey {
    pub key: CompactString,
    /// Sorted by their local ids in the parent.
    pub events: Vec<MovedEvent>,
    /// Each with its name.
    pub(super) timers: Vec<(CompactString, Slot)>,
    pub(super) state: Option<(Bytes, Time)>,
    /// The parent has nothing more for this key.
    pub is_complete: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MovedEvent {
    pub(super) slot: Slot,
    pub(super) external_id: u64,
    pub(super) priority: u8,
    pub(super) past: Option<Box<Past>>,
}

impl MovedKey {
    pub fn has_timer_due(&self, now: Time) -> bool {
        self.timers.iter().any(|(_, slot)| slot.due() <= now)
    }

    /// Those of its events and its timers.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.events.iter().map(|event| event.slot).chain(self.timers.iter().map(|(_, slot)| *slot))
    }

    fn set_back(&mut self, span: Duration) {
        self.timers.iter_mut().for_each(|(_, slot)| slot.set_back(span));
        for event in &mut self.events {
            event.slot.set_back(span);
            let retry_state = event.past.as_mut().and_then(|past| past.retry_state.as_mut());
            match retry_state.map(|it| &mut it.wait) {
                Some(Wait::Backoff { until } | Wait::Delay { until }) => until.set_back(span),
                Some(Wait::Hold { since, .. }) => since.set_back(span),
                Some(Wait::None) | None => {}
            }
        }
    }
}

impl Parcel {
    /// In the order of their bodies.
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        let timers = self.keys.iter().flat_map(|key| &key.timers).map(|(_, slot)| *slot);
        self.events().map(|event| event.slot).chain(timers)
    }

    pub fn events(&self) -> impl Iterator<Item = &MovedEvent> {
        self.keys.iter().flat_map(|key| &key.events)
    }

    /// Whether nothing follows it.
    pub fn is_last(&self) -> bool {
        self.news.has_fanned_out && self.news.keys_left.as_ref().is_some_and(Vec::is_empty)
    }
}

impl Cargo {
    /// Adapts it to a child whose clock is `span` behind the parent's, so that nothing waits longer for having moved.
    /// A schedule keeps its time, which is a time of day.
    pub fn set_back(&mut self, span: Duration) {
        match self {
            Self::Copies(copies) => copies.iter_mut().for_each(|copy| copy.set_back(span)),
            Self::Opening(_) => {}
            Self::Parcel(parcel) => {
                let Parcel { facts, keys, .. } = Arc::make_mut(parcel);
                facts.iter_mut().for_each(|fact| fact.set_back(span));
                keys.iter_mut().for_each(|key| key.set_back(span));
            }
        }
    }

    pub fn body_count(&self) -> u64 {
        if let Self::Parcel(parcel) = self { parcel.slots().count() as u64 } else { 0 }
    }
}
