//! The 16 bytes that memory holds for each unfinished event: its id, due time, body size and TTL class.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{EventId, Time};

const CLASS_BITS: u32 = 8;
const SIZE_BITS: u32 = 21;
const LAST_MILLISECOND: u64 = u64::MAX >> SIZE_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    id_and_class: u64,
    due_and_size: u64,
}

impl Slot {
    /// The largest body that a slot can describe.
    pub const MAX_SIZE: u32 = (1 << SIZE_BITS) - 1;
    pub(super) const MAX_ID: u64 = u64::MAX >> CLASS_BITS;

    pub(super) fn new(id: EventId, class: u8, size: u32, pushed: Time, delay: Duration) -> Self {
        // Round up if there is a delay, so that it is never too short. Otherwise round down, so that the event is
        // due at once.
        let due = (pushed + delay).as_micros();
        let due = if delay.is_zero() { due / 1000 } else { due.div_ceil(1000) };
        Self::pack(id.0, class, size, due)
    }

    pub(super) fn pack(id: u64, class: u8, size: u32, due_ms: u64) -> Self {
        Self {
            id_and_class: id << CLASS_BITS | u64::from(class),
            due_and_size: due_ms.min(LAST_MILLISECOND) << SIZE_BITS
                | u64::from(size.min(Self::MAX_SIZE)),
        }
    }

    pub(super) fn with_size(self, size: u32) -> Self {
        Self::pack(self.id().0, self.class(), size, self.due_ms())
    }

    pub(super) fn with_id(self, id: EventId, class: u8) -> Self {
        Self::pack(id.0, class, self.size(), self.due_ms())
    }

    /// Makes it due earlier by `span`.
    pub(super) fn set_back(&mut self, span: Duration) {
        let mut due = self.due();
        due.set_back(span);
        *self = Self::pack(self.id().0, self.class(), self.size(), due.as_micros() / 1000);
    }

    pub fn id(self) -> EventId {
        EventId(self.id_and_class >> CLASS_BITS)
    }

    /// The event's type, as an index into `Queue::classes`. It is 0 if the type has no `event_ttl` of its own.
    pub(super) fn class(self) -> u8 {
        self.id_and_class as u8
    }

    /// The length of its body.
    pub fn size(self) -> u32 {
        self.due_and_size as u32 & Self::MAX_SIZE
    }

    /// When it was pushed, plus its delay.
    pub fn due(self) -> Time {
        Time::from_micros(self.due_ms() * 1000)
    }

    pub(super) fn due_ms(self) -> u64 {
        self.due_and_size >> SIZE_BITS
    }
}
