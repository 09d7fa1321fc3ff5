//! A copy-on-write map by event id. Clones share their pages until a page changes, so cloning is cheap.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::EventId;

const PAGE_IDS: u64 = 4096;

#[derive(Clone)]
pub struct Paged<V> {
    pages: BTreeMap<u64, Arc<BTreeMap<EventId, V>>>,
    count: u64,
}

impl<V> Default for Paged<V> {
    fn default() -> Self {
        Self { pages: BTreeMap::new(), count: 0 }
    }
}

impl<V: Clone> Paged<V> {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn get(&self, id: EventId) -> Option<&V> {
        self.pages.get(&(id.0 / PAGE_IDS))?.get(&id)
    }

    /// The entries from id `first` on, in order of id.
    pub fn starting_at(&self, first: EventId) -> impl Iterator<Item = (EventId, &V)> {
        let pages = self.pages.range(first.0 / PAGE_IDS..);
        pages.flat_map(move |(_, page)| page.range(first..)).map(|(id, value)| (*id, value))
    }

    pub fn iter(&self) -> impl Iterator<Item = (EventId, &V)> {
        self.starting_at(EventId(0))
    }

    pub(super) fn insert(&mut self, id: EventId, value: V) -> Option<V> {
        let old = Arc::make_mut(self.pages.entry(id.0 / PAGE_IDS).or_default()).insert(id, value);
        self.count += u64::from(old.is_none());
        old
    }

    pub(super) fn remove(&mut self, id: EventId) -> Option<V> {
        let page = Arc::make_mut(self.pages.get_mut(&(id.0 / PAGE_IDS))?);
        let value = page.remove(&id)?;
        if page.is_empty() {
            self.pages.remove(&(id.0 / PAGE_IDS));
        }
        self.count -= 1;
        Some(value)
    }
}
