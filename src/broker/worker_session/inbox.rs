//! The leases that a worker holds of one part, as its gateway sees them pass.

use foldhash::HashMap;
use smallvec::SmallVec;

#[derive(Default)]
pub(super) struct Inbox(HashMap<u64, Held>);

#[derive(Default)]
struct Held {
    ids: SmallVec<[u64; 2]>,
    /// How many of them are finished.
    done: usize,
    /// It was nacked or released, so an extension that is under way is void.
    ended: bool,
    /// The last report that named it. It is kept until that is confirmed.
    reported: u64,
}

/// Leases and events.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub leases: u32,
    pub events: u32,
}

impl std::ops::AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        (self.leases, self.events) = (self.leases + other.leases, self.events + other.events);
    }
}

impl Held {
    fn unfinished(&self) -> Count {
        let events = (self.ids.len() - self.done) as u32;
        Count { leases: u32::from(events > 0), events }
    }
}

impl Inbox {
    /// `runs` is as in `AttendResponse`.
    pub fn deliver(&mut self, mut runs: &[u64]) -> Count {
        let mut count = Count::default();
        while let [token, length, rest @ ..] = runs
            && let Some((ids, rest)) = rest.split_at_checked(*length as usize)
        {
            let held = self.0.entry(*token).or_default();
            if !held.ended && !ids.is_empty() {
                count += Count { leases: 1 - held.unfinished().leases, events: ids.len() as u32 };
                held.ids.drain(..std::mem::take(&mut held.done));
                held.ids.extend_from_slice(ids);
            }
            runs = rest;
        }
        count
    }

    /// A report names the lease: to finish its events through an id, to end it, or neither. Returns what that frees,
    /// and whether the lease may be forgotten once the report is confirmed.
    pub fn report(
        &mut self,
        token: u64,
        through: Option<u64>,
        end: bool,
        sequence: u64,
    ) -> (Count, bool) {
        let held = self.0.entry(token).or_default();
        let before = held.unfinished();
        let reached = through.and_then(|id| held.ids[held.done..].iter().position(|it| *it == id));
        held.done =
            if end { held.ids.len() } else { reached.map_or(held.done, |at| held.done + at + 1) };
        (held.ended, held.reported) = (held.ended || end, sequence);
        let after = held.unfinished();
        (
            Count { leases: before.leases - after.leases, events: before.events - after.events },
            after.events == 0,
        )
    }

    pub fn confirm(&mut self, token: u64, sequence: u64) {
        if let std::collections::hash_map::Entry::Occupied(held) = self.0.entry(token)
            && held.get().reported <= sequence
            && held.get().unfinished().events == 0
        {
            held.remove();
        }
    }

    pub fn lose(&mut self, token: u64) -> Count {
        self.0.remove(&token).map(|held| held.unfinished()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Also those whose last report is not confirmed.
    pub fn tokens(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }
}
