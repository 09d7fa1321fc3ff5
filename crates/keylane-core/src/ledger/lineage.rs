//! The external ids and tokens of a partition whose queue has grown.
//!
//! Growing changes a partition's [`Numbering`], and the numbers that it gave out before must keep their meaning. So
//! it remembers each numbering as an *era*. The events that it got from its parent keep their ids too (`imports.rs`).

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::imports::Imports;
use super::partition::Numbering;
use super::{EventId, Key, Queue};
use crate::routing::Route;

/// Marks an id that is external already. Dedup ids and receipts that were copied from a parent have such ids.
const EXTERNAL: u64 = 1 << 63;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Lineage {
    pub ids: Eras,
    pub tokens: Eras,
    /// The queue's earlier numbers of partitions, each with the external id below which it applied.
    pub counts: Vec<(u64, u32)>,
    pub imports: Imports,
}

/// Oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Eras(Vec<Era>);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Era {
    /// It has the local and the external numbers from these on, until the next era.
    local: u64,
    external: u64,
    numbering: Numbering,
}

impl Eras {
    /// One era, from these numbers on.
    pub fn new(local: u64, external: u64, numbering: Numbering) -> Self {
        Self(vec![Era { local, external, numbering }])
    }

    fn to_external(&self, local: u64) -> Option<u64> {
        Some(self.0.iter().rfind(|era| era.local <= local)?.numbering.to_external(local))
    }

    fn to_local(&self, external: u64) -> Option<u64> {
        let at = self.0.iter().rposition(|era| era.external <= external)?;
        let local = self.0[at].numbering.to_local(external)?;
        self.0.get(at + 1).is_none_or(|next| local < next.local).then_some(local)
    }
}

impl Queue {
    /// Whether the queue has grown, or has begun to.
    pub fn has_grown(&self) -> bool {
        self.lineage.is_some()
    }

    /// Whether a key's new events belong to this partition.
    pub fn owns(&self, key: &str) -> bool {
        !self.has_grown() || self.home_of(key, self.partition.count()) == self.partition.index()
    }

    /// The index of a key's partition, if the queue has `count` of them. An event without a key never moves.
    pub fn home_of(&self, key: &str, count: u32) -> u32 {
        Route::of_key(key).shard(count).unwrap_or_else(|| self.partition.index())
    }

    #[inline]
    pub fn external_id(&self, id: EventId) -> u64 {
        match &self.lineage {
            None => self.partition.ids.to_external(id.0),
            Some(_) if id.0 >= EXTERNAL => id.0 - EXTERNAL,
            Some(it) => {
                it.ids.to_external(id.0).or_else(|| it.imports.external_id(id)).unwrap_or(0)
            }
        }
    }

    /// An id that has the same external id in every partition that has grown.
    pub(super) fn portable_id(&self, id: EventId) -> EventId {
        EventId(self.external_id(id) | EXTERNAL)
    }

    /// The local id of an event that this partition has stored itself. It is 0, which no event has, for any other.
    #[inline]
    pub fn own_id(&self, external: u64) -> EventId {
        let local = match &self.lineage {
            None => self.partition.ids.to_local(external),
            Some(lineage) => lineage.ids.to_local(external),
        };
        EventId(local.unwrap_or(0))
    }

    /// The local id of a key's event. An event that came from the parent can be found only while it is in its lane.
    /// After that, the result [is forgotten](Self::is_forgotten).
    #[inline]
    pub fn local_id(&self, key: &str, external: u64) -> EventId {
        let Some(imports) = self.imports_with(external) else { return self.own_id(external) };
        let lane = self.lanes.find(Key::Named(key));
        let found = lane.and_then(|id| self.lanes[id].search(external, |id| self.external_id(id)));
        found.unwrap_or(imports.forgotten())
    }

    /// Whether this id stands for some event that came from the parent, and has left its lane.
    pub fn is_forgotten(&self, id: EventId) -> bool {
        self.imports().is_some_and(|imports| imports.forgotten() == id)
    }

    /// The local ids of the dead letters that came from the parent, by external id.
    pub fn imported_dead_letters(&self) -> BTreeMap<u64, EventId> {
        let ids = self.dead.iter().map(|(id, _)| id).take_while(|id| self.is_imported(*id));
        ids.map(|id| (self.external_id(id), id)).collect()
    }

    /// The local id of a dead letter, or one that no dead letter has.
    pub fn dead_letter_id(&self, external: u64) -> EventId {
        match self.imports_with(external) {
            Some(_) => self.imported_dead_letters().remove(&external).unwrap_or_default(),
            None => self.own_id(external),
        }
    }

    /// The imports, if this id is older than the partition.
    #[inline]
    fn imports_with(&self, external: u64) -> Option<&Imports> {
        let first = self.lineage.as_ref()?.ids.0.first()?;
        self.imports().filter(|_| external < first.external)
    }

    /// How many partitions the queue had when it gave out this id.
    pub fn count_at(&self, external: u64) -> u32 {
        let mut earlier = self.lineage.iter().flat_map(|lineage| &lineage.counts);
        earlier.find(|(end, _)| external < *end).map_or(self.partition.count(), |(_, count)| *count)
    }

    #[inline]
    pub fn external_token(&self, local: u64) -> u64 {
        let of_era = self.lineage.as_ref().and_then(|lineage| lineage.tokens.to_external(local));
        of_era.unwrap_or_else(|| self.partition.tokens.to_external(local))
    }

    /// Returns `None` for a token of another partition.
    #[inline]
    pub fn local_token(&self, external: u64) -> Option<u64> {
        match &self.lineage {
            None => self.partition.tokens.to_local(external),
            Some(lineage) => lineage.tokens.to_local(external),
        }
    }

    /// Numbers the ids from `local` on for `count` partitions, starting at `floor` or above.
    pub(super) fn renumber_ids(&mut self, count: u32, local: u64, floor: u64) {
        let numbering = Numbering::new(self.partition.index(), count, local, floor);
        self.lineage_mut().ids.0.push(Era { local, external: floor, numbering });
        self.partition.ids = numbering;
    }

    /// The same for tokens.
    pub(super) fn renumber_tokens(&mut self, count: u32, local: u64, floor: u64) {
        let numbering = Numbering::new(self.partition.index(), count, local, floor);
        self.lineage_mut().tokens.0.push(Era { local, external: floor, numbering });
        self.partition.tokens = numbering;
    }

    pub(super) fn lineage_mut(&mut self) -> &mut Lineage {
        self.lineage.get_or_insert_with(|| {
            Box::new(Lineage {
                ids: Eras::new(0, 0, self.partition.ids),
                tokens: Eras::new(0, 0, self.partition.tokens),
                counts: Vec::new(),
                imports: Imports::default(),
            })
        })
    }
}
