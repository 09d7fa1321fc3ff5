//! Places in a lane.
//!
//! A lane has one list of events for each priority. Under either `order` setting, a run takes a prefix of each
//! list. So a position in a lane is one id for each priority.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::EventId;

/// Locates an event within its lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventRef {
    pub id: EventId,
    pub priority: u8,
}

/// A position in a lane. For each priority, it holds the last event before the position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LanePosition(pub(super) SmallVec<[EventRef; 1]>);

impl LanePosition {
    /// Moves the position past this event.
    pub fn pass(&mut self, event: EventRef) {
        match self.0.iter_mut().find(|last| last.priority == event.priority) {
            Some(last) => last.id = last.id.max(event.id),
            None => self.0.push(event),
        }
    }

    /// Whether this event is before the position.
    pub fn covers(&self, event: EventRef) -> bool {
        self.0.iter().any(|last| last.priority == event.priority && event.id <= last.id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Moves the position past every event that is before `other`.
    pub(super) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|event| self.pass(*event));
    }
}

impl FromIterator<EventRef> for LanePosition {
    fn from_iter<I: IntoIterator<Item = EventRef>>(events: I) -> Self {
        let mut position = Self::default();
        events.into_iter().for_each(|event| position.pass(event));
        position
    }
}
