//! Marks: they identify the events of a lane that something later can replace.
//!
//! The event of a named timer is marked with that name, so that it can still be cancelled. With `keep = latest`, an
//! event is marked with its type, and *supersedes* the event that had this mark. The ledger does not know which
//! events are in a handler, so it only notes that, and the balancer has them removed.

use std::collections::{BTreeSet, VecDeque};

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::{Digest, EventId, EventRef};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Mark {
    Timer(Digest),
    Latest(Digest),
}

impl Mark {
    pub(super) fn timer(name: &str) -> Self {
        Self::Timer(Digest::new("", name))
    }

    pub(super) fn latest(kind: &str) -> Self {
        Self::Latest(Digest::new("", kind))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Marks {
    /// Sorted by id.
    list: VecDeque<(EventRef, Mark)>,
    superseded: BTreeSet<EventRef>,
    /// The newest event with each mark.
    #[serde(skip)]
    newest: HashMap<Mark, EventRef, FixedState>,
}

impl Marks {
    /// Marks an event that is newer than all the others.
    pub fn add(&mut self, event: EventRef, mark: Mark) {
        if self.list.is_empty() {
            self.list.reserve_exact(1);
        }
        self.list.push_back((event, mark));
        if let (Some(earlier), Mark::Latest(_)) = (self.newest.insert(mark, event), mark) {
            self.superseded.insert(earlier);
        }
    }

    /// Marks events of any age.
    pub fn insert(&mut self, events: Vec<(EventRef, Mark)>) {
        let mut all = std::mem::take(self).list;
        all.extend(events);
        all.make_contiguous().sort_by_key(|(event, _)| event.id);
        all.into_iter().for_each(|(event, mark)| self.add(event, mark));
    }

    /// The marks of the events from this id on.
    pub fn starting_at(&self, id: EventId) -> impl Iterator<Item = Mark> {
        self.list.range(self.list.partition_point(|(it, _)| it.id < id)..).map(|(_, mark)| *mark)
    }

    pub fn of(&self, event: EventRef) -> Option<Mark> {
        let at = self.list.binary_search_by_key(&event.id, |(it, _)| it.id).ok()?;
        Some(self.list[at].1)
    }

    pub fn newest(&self, mark: Mark) -> Option<EventRef> {
        self.newest.get(&mark).copied()
    }

    pub fn superseded(&self) -> &BTreeSet<EventRef> {
        &self.superseded
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn memory(&self) -> usize {
        512 + 128 * self.list.len()
    }

    /// Drops the mark of an event that has left the lane, if it has one.
    pub fn remove(&mut self, event: EventRef) {
        let found = self.list.binary_search_by_key(&event.id, |(it, _)| it.id);
        let Some((_, mark)) = found.ok().and_then(|at| self.list.remove(at)) else { return };
        if !self.superseded.remove(&event) && self.newest(mark) == Some(event) {
            self.newest.remove(&mark);
        }
    }

    /// Completes marks that were read from a checkpoint.
    pub fn reindex(mut self) -> Self {
        let current = self.list.iter().filter(|(event, _)| !self.superseded.contains(event));
        self.newest = current.map(|(event, mark)| (*mark, *event)).collect();
        self
    }

    /// Every event that it refers to.
    pub fn events(&self) -> impl Iterator<Item = EventRef> {
        self.list.iter().map(|(event, _)| *event).chain(self.superseded.iter().copied())
    }
}
