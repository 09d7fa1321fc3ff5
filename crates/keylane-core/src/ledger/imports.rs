//! The events that a new partition has got from its parent.
//!
//! They must come before the events that were pushed to their lanes meanwhile, and a lane is sorted by local id. So
//! the partition reserves a range of low ids for them before it takes its first push. A table gives each of those
//! ids its body and its external id, in four bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{EventId, Ledger, Queue};

/// A shorter run of ids is not worth the further span that removing it takes.
const LONG_RUN: u64 = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Imports {
    /// The reserved ids. The first is not given to any event.
    reserved: Range<u64>,
    used: u64,
    /// Sorted. A checkpoint stores each in an item of its own.
    #[serde(skip)]
    spans: VecDeque<Span>,
    #[serde(skip)]
    memory: u64,
}

/// Events with consecutive local ids and bodies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Span {
    first: u64,
    first_body: u64,
    /// Each event's external id is `base` plus its offset.
    base: u64,
    offsets: Arc<[u32]>,
}

impl Span {
    fn end(&self) -> u64 {
        self.first.saturating_add(self.offsets.len() as u64)
    }

    fn memory(&self) -> u64 {
        96 + 4 * self.offsets.len() as u64
    }

    /// The part that has these ids, unless that is empty.
    fn part(&self, ids: Range<u64>) -> Option<Self> {
        let (first, end) = (ids.start.max(self.first), ids.end.min(self.end()));
        (first < end).then(|| Self {
            first,
            first_body: self.first_body.wrapping_add(first - self.first),
            base: self.base,
            offsets: self.offsets[(first - self.first) as usize..(end - self.first) as usize]
                .into(),
        })
    }
}

impl Imports {
    pub fn new(reserved: Range<u64>) -> Self {
        Self { reserved, used: 1, ..Self::default() }
    }

    pub fn forgotten(&self) -> EventId {
        EventId(self.reserved.start)
    }

    /// The id that the next event gets.
    pub fn next_id(&self) -> EventId {
        EventId(self.reserved.start.saturating_add(self.used))
    }

    /// The id after the last reserved one.
    pub fn end(&self) -> EventId {
        EventId(self.reserved.end)
    }

    /// Gives the next ids to events with these external ids and consecutive bodies.
    pub fn add(&mut self, mut external: &[u64], mut body: EventId) {
        while let Some(first) = external.first() {
            let base = first.saturating_sub(1 << 31);
            let offset = |id: &u64| u32::try_from(id.checked_sub(base)?).ok();
            let offsets: Arc<[_]> = external.iter().map_while(offset).collect();
            let count = offsets.len();
            self.push(Span { first: self.next_id().0, first_body: body.0, base, offsets });
            external = &external[count..];
            self.used += count as u64;
            body.0 += count as u64;
        }
    }

    pub fn spans(&self) -> impl Iterator<Item = &Span> {
        self.spans.iter()
    }

    pub fn push(&mut self, span: Span) {
        self.insert(self.spans.len(), span);
    }

    fn insert(&mut self, at: usize, span: Span) {
        self.memory += span.memory();
        self.spans.insert(at, span);
    }

    /// Drops the entries of events that have moved on to another partition, if they are a long run.
    pub fn remove_run(&mut self, ids: Range<u64>) {
        if ids.end.saturating_sub(ids.start) < LONG_RUN {
            return;
        }
        let first = self.spans.partition_point(|span| span.end() <= ids.start);
        let end = self.spans.partition_point(|span| span.first < ids.end).max(first);
        let cut: Vec<_> = self.spans.drain(first..end).collect();
        self.memory -= cut.iter().map(Span::memory).sum::<u64>();
        let after = cut.last().and_then(|span| span.part(ids.end..u64::MAX));
        let before = cut.first().and_then(|span| span.part(0..ids.start));
        after.into_iter().chain(before).for_each(|span| self.insert(first, span));
    }

    pub fn external_id(&self, id: EventId) -> Option<u64> {
        self.find(id).map(|(span, at)| span.base.wrapping_add(span.offsets[at].into()))
    }

    pub fn body_of(&self, id: EventId) -> Option<EventId> {
        self.find(id).map(|(span, at)| EventId(span.first_body.wrapping_add(at as u64)))
    }

    fn find(&self, id: EventId) -> Option<(&Span, usize)> {
        let span = self.spans.get(self.spans.partition_point(|span| span.end() <= id.0))?;
        let at = id.0.checked_sub(span.first)? as usize;
        (at < span.offsets.len()).then_some((span, at))
    }

    pub fn memory(&self) -> u64 {
        self.memory
    }
}

impl Queue {
    #[inline]
    pub(super) fn imports(&self) -> Option<&Imports> {
        Some(&self.lineage.as_ref()?.imports).filter(|imports| !imports.reserved.is_empty())
    }

    pub fn is_imported(&self, id: EventId) -> bool {
        self.imports().is_some_and(|imports| id < imports.end())
    }

    /// Once no event has a lower id than this, the table can shrink. It is `None` if the table is empty.
    #[inline]
    pub fn end_of_oldest_imports(&self) -> Option<EventId> {
        self.imports()?.spans.front().map(|span| EventId(span.end()))
    }

    /// Drops the table's entries for the ids below `id`, as far as they fill whole spans.
    pub(super) fn forget_imports(&mut self, id: EventId) {
        let Some(imports) = self.lineage.as_mut().map(|it| &mut it.imports) else { return };
        while let Some(span) = imports.spans.pop_front_if(|span| span.end() <= id.0) {
            imports.memory -= span.memory();
        }
    }
}

impl Ledger {
    /// The id under which storage holds an event's body.
    #[inline]
    pub fn body_of(&self, event: EventId) -> EventId {
        let body = self.replacements.body_of(event);
        if body != event || self.importers.is_empty() {
            return body;
        }
        let importer = self.importers.range(event..).next().and_then(|(_, id)| self.queue(*id));
        importer.and_then(|queue| queue.imports()?.body_of(event)).unwrap_or(event)
    }

    /// Rebuilds the index that [`Self::body_of`] uses.
    pub(super) fn index_importers(&mut self) {
        let entry = |queue: &Queue| {
            let imports = queue.imports()?;
            let is_used = !imports.spans.is_empty() || queue.arrival.is_some();
            is_used.then(|| (EventId(imports.reserved.end - 1), queue.id))
        };
        self.importers = self.queues.values().filter_map(entry).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_a_run_frees_its_entries_and_keeps_their_neighbours() {
        let mut imports = Imports::new(0..5000);
        imports.add(&Vec::from_iter(10_001..=11_000), EventId(20_001));
        imports.add(&Vec::from_iter(11_001..=12_000), EventId(21_001));
        imports.remove_run(101..401);
        imports.remove_run(901..1501);
        imports.remove_run(1601..1611);

        for id in (1..=2000).map(EventId) {
            let stays = !(101..401).contains(&id.0) && !(901..1501).contains(&id.0);
            assert_eq!(imports.external_id(id), stays.then_some(id.0 + 10_000));
            assert_eq!(imports.body_of(id), stays.then_some(EventId(id.0 + 20_000)));
        }
        assert_eq!(imports.memory(), 4 * 1100 + 96 * 3);
    }
}
