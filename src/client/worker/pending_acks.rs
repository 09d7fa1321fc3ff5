//! The unconfirmed acks of one lease that do more than finish events: they set the key's state, cancel
//! timers or emit events.
//!
//! Each call's effects are merged into the last ack. But the server stores an ack's emitted events
//! whenever that ack finishes a new event. So an ack that has been sent with some never changes again,
//! and later effects start another. They also do so after an ack that sets one of the key's timers, because
//! the server applies an ack's cancels before its emits.

use std::collections::VecDeque;

use bytes::Bytes;
use keylane_core::limits::KIB;

use super::emits::Emits;

/// Merging does not take an ack's emitted events past this size, because an ack cannot be split
/// between requests.
const MERGED_BYTES: usize = 16 * KIB;

#[derive(Default)]
pub(super) struct PendingAck {
    /// It finishes the lease's events before this position.
    pub end: u64,
    /// The key's new state, if it changes.
    pub state: Option<Bytes>,
    /// The names of the timers to cancel, each once.
    pub cancel_timers: Vec<String>,
    pub emits: Emits,
    /// No later event may be merged into it.
    is_sealed: bool,
}

#[derive(Default)]
pub(super) struct PendingAcks {
    /// Sorted by `end`.
    acks: VecDeque<PendingAck>,
    /// The `end` of the last ack that cancels timers.
    cancels_end: u64,
}

impl PendingAcks {
    /// Adds what the event at `position` has emitted. Add a call's emits in order, and before its other
    /// effects, because they decide where its acks end.
    pub fn add_emits(&mut self, position: u64, emits: Emits, sets_timer: bool) {
        let fits =
            |last: &PendingAck| last.emits.encoded.len() + emits.encoded.len() <= MERGED_BYTES;
        match self.acks.back_mut() {
            Some(last) if !last.is_sealed && fits(last) => {
                (last.end, last.is_sealed) = (position + 1, sets_timer);
                last.emits.append(&emits);
            }
            _ => self.push(PendingAck {
                end: position + 1,
                emits,
                is_sealed: sets_timer,
                ..PendingAck::default()
            }),
        }
    }

    /// Add a call's states in order, because a later one replaces an earlier one in the same ack.
    pub fn set_state(&mut self, position: u64, state: Bytes) {
        self.ack_of(position).state = Some(state);
    }

    /// Add all of a call's cancels of one name together, so that no ack gets the name twice.
    pub fn cancel_timer(&mut self, position: u64, name: &str) {
        self.cancels_end = self.cancels_end.max(position + 1);
        let names = &mut self.ack_of(position).cancel_timers;
        if names.last().is_none_or(|last| last != name) {
            names.push(name.into());
        }
    }

    /// Whether an ack cancels timers, if `confirmed` of the lease's events are confirmed.
    pub fn is_cancelling(&self, confirmed: u64) -> bool {
        self.cancels_end > confirmed
    }

    /// The ack to send next, if `reported` of the `acked` events have been sent and the others have
    /// effects. It must then be sent.
    #[inline]
    pub fn next_to_send(&mut self, reported: u64, acked: u64) -> Option<&PendingAck> {
        let index = self.acks.partition_point(|ack| ack.end <= reported);
        let is_last = index + 1 == self.acks.len();
        let ack = self.acks.get_mut(index)?;
        if is_last && !ack.is_sealed {
            ack.end = acked;
        }
        ack.is_sealed |= ack.emits.count > 0;
        Some(ack)
    }

    /// Forgets the acks of the events before `end`, and returns the size of their emitted events.
    #[inline]
    pub fn remove_before(&mut self, end: u64) -> usize {
        let mut bytes = 0;
        while let Some(ack) = self.acks.pop_front_if(|ack| ack.end <= end) {
            bytes += ack.emits.encoded.len();
        }
        bytes
    }

    /// The ack that finishes the event at `position`, which has not been reported yet.
    fn ack_of(&mut self, position: u64) -> &mut PendingAck {
        match self.acks.back_mut() {
            Some(last) if position < last.end => {}
            Some(last) if !last.is_sealed => last.end = position + 1,
            _ => self.push(PendingAck { end: position + 1, ..PendingAck::default() }),
        }
        let index = self.acks.partition_point(|ack| ack.end <= position);
        &mut self.acks[index]
    }

    fn push(&mut self, ack: PendingAck) {
        if self.acks.capacity() == 0 {
            // Most leases need only one.
            self.acks.reserve_exact(1);
        }
        self.acks.push_back(ack);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn emits(bytes: usize) -> Emits {
        Emits { encoded: vec![0; bytes], count: 1 }
    }

    /// The `end` and the number of emitted events of each ack that is sent.
    fn send(acks: &mut PendingAcks, mut reported: u64, acked: u64) -> Vec<(u64, usize)> {
        let mut sent = Vec::new();
        while let Some(ack) = acks.next_to_send(reported, acked) {
            sent.push((ack.end, ack.emits.count));
            reported = ack.end;
        }
        sent
    }

    #[test]
    fn acks_that_emit_are_merged_only_until_they_are_sent() {
        let mut acks = PendingAcks::default();
        acks.add_emits(0, emits(10), false);
        acks.add_emits(2, emits(10), false);
        assert_eq!(send(&mut acks, 0, 4), [(4, 2)]);
        acks.set_state(4, "new".into());
        acks.add_emits(5, emits(10), false);
        assert_eq!(send(&mut acks, 0, 6), [(4, 2), (6, 1)]);
        assert_eq!(send(&mut acks, 0, 9), [(4, 2), (6, 1)]);
        assert_eq!((acks.remove_before(4), acks.remove_before(9)), (20, 10));
    }

    #[test]
    fn cancel_is_not_merged_into_an_unsent_ack_that_sets_a_timer() {
        let mut acks = PendingAcks::default();
        acks.add_emits(0, emits(10), true);
        acks.cancel_timer(1, "remind");
        assert_eq!(send(&mut acks, 0, 2), [(1, 1), (2, 0)]);
    }

    #[test]
    fn merging_stops_at_its_size() {
        let mut acks = PendingAcks::default();
        (0..5).for_each(|position| acks.add_emits(position, emits(MERGED_BYTES / 2), false));
        assert_eq!(send(&mut acks, 0, 5), [(2, 2), (4, 2), (5, 1)]);
    }
}
