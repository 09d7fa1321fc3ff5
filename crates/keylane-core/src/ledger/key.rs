//! The identifiers of events, lanes and queues.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct EventId(pub u64);

/// A queue id is never reused, so a record for a deleted queue cannot affect a new queue with the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

/// The name of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Key<'a> {
    Named(&'a str),
    /// The lane of one event that was pushed without a key.
    Solo(EventId),
}

impl<'a> Key<'a> {
    /// The lane that an event joins.
    pub fn of(key: &'a str, id: EventId) -> Self {
        if key.is_empty() { Self::Solo(id) } else { Self::Named(key) }
    }

    /// The key as users see it. It is empty for an event without a key.
    pub fn as_str(self) -> &'a str {
        match self {
            Self::Named(key) => key,
            Self::Solo(_) => "",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum OwnedKey {
    Named(CompactString),
    Solo(EventId),
}

impl OwnedKey {
    pub fn new(key: Key<'_>) -> Self {
        match key {
            Key::Named(key) => Self::Named(key.into()),
            Key::Solo(id) => Self::Solo(id),
        }
    }

    pub fn get(&self) -> Key<'_> {
        match self {
            Self::Named(key) => Key::Named(key),
            Self::Solo(id) => Key::Solo(*id),
        }
    }
}
