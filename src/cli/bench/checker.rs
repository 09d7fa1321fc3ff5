//! Checks that each key's events arrive in order, each stored once, and that none is missing.

use std::sync::{
    OnceLock,
    atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use bytes::{Buf, BufMut};

pub const STAMP_BYTES: usize = 16;

/// The first bytes of every payload. They identify the event.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    /// The event's key is this number, in decimal.
    pub key: u32,
    /// How many events of the key came before.
    pub sequence: u32,
    /// When it was due to be sent, in nanoseconds.
    pub scheduled: u64,
}

impl Stamp {
    pub fn write(self, payload: &mut impl BufMut) {
        payload.put_u32_le(self.key);
        payload.put_u32_le(self.sequence);
        payload.put_u64_le(self.scheduled);
    }

    fn read(payload: &[u8]) -> Option<Self> {
        let mut at = payload.get(..STAMP_BYTES)?;
        Some(Self { key: at.get_u32_le(), sequence: at.get_u32_le(), scheduled: at.get_u64_le() })
    }
}

/// A delivery guarantee that the server did not keep.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("key {key} got its event {got} when {expected} was next")]
    OutOfOrder { key: u32, got: u32, expected: u32 },
    #[error("event {sequence} of key {key} was stored twice")]
    StoredTwice { key: u32, sequence: u32 },
    #[error("key {key} got {got} events of the {sent} that were sent")]
    WrongCount { key: u32, got: u32, sent: u32 },
    #[error("key {key:?} got a payload that was not sent to it")]
    WrongPayload { key: String },
    #[error("event {sequence} of key {key} lacks a header or the dedup id that it was sent with")]
    WrongMetadata { key: u32, sequence: u32 },
}

pub struct Checker {
    /// Indexed by key. A key's events are handled one at a time, so relaxed ordering is enough.
    lanes: Vec<Lane>,
    repeats: AtomicU64,
    violation: OnceLock<Violation>,
}

#[derive(Default)]
struct Lane {
    next: AtomicU32,
    last_id: AtomicU64,
}

impl Checker {
    pub fn new(keys: u32) -> Self {
        let lanes = (0..keys).map(|_| Lane::default()).collect();
        Self { lanes, repeats: AtomicU64::new(0), violation: OnceLock::new() }
    }

    /// Records a delivery. Returns its stamp if it is the next event of its key.
    pub fn observe(&self, key: &str, id: u64, payload: &[u8]) -> Option<Stamp> {
        self.check(key, id, payload).unwrap_or_else(|violation| {
            self.fail(violation);
            None
        })
    }

    /// Records a violation, unless there was an earlier one.
    pub fn fail(&self, violation: Violation) {
        let _ = self.violation.set(violation);
    }

    fn check(&self, key: &str, id: u64, payload: &[u8]) -> Result<Option<Stamp>, Violation> {
        let (stamp, lane) = Stamp::read(payload)
            .filter(|stamp| key.parse() == Ok(stamp.key))
            .and_then(|stamp| Some((stamp, self.lanes.get(stamp.key as usize)?)))
            .ok_or_else(|| Violation::WrongPayload { key: key.into() })?;
        let (Stamp { key, sequence, .. }, expected) = (stamp, lane.next.load(Relaxed));
        if sequence == expected {
            lane.next.store(expected.saturating_add(1), Relaxed);
            lane.last_id.store(id, Relaxed);
            Ok(Some(stamp))
        } else if sequence > expected {
            Err(Violation::OutOfOrder { key, got: sequence, expected })
        } else if id > lane.last_id.load(Relaxed) {
            Err(Violation::StoredTwice { key, sequence })
        } else {
            // Delivery is at least once: after a failover, events come again under their old ids.
            self.repeats.fetch_add(1, Relaxed);
            Ok(None)
        }
    }

    /// Returns the number of redeliveries, or the first violation. `sent` has each key's event
    /// count.
    pub fn finish(&self, sent: &[u32]) -> Result<u64, Violation> {
        if let Some(violation) = self.violation.get() {
            return Err(violation.clone());
        }
        for (key, (lane, &sent)) in (0..).zip(self.lanes.iter().zip(sent)) {
            let got = lane.next.load(Relaxed);
            if got != sent {
                return Err(Violation::WrongCount { key, got, sent });
            }
        }
        Ok(self.repeats.load(Relaxed))
    }
}
