//! The table of a queue's workers, with indexes that let a dispatch or a tick ignore the idle ones.
//!
//! The table notes every worker that is borrowed for a change, and [`Workers::reindex`] looks only at those. So no
//! caller can forget to update an index.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use slotmap::SlotMap;

use super::worker::Load;
use super::{Worker, WorkerId};
use crate::ledger::PRIORITIES;

#[derive(Default)]
pub(super) struct Workers {
    table: SlotMap<WorkerId, Entry>,
    changed: Vec<WorkerId>,
    /// The workers that have room, least loaded first, for each `min_priority`.
    with_room: [BTreeSet<(Load, WorkerId)>; PRIORITIES],
    busy: BTreeSet<WorkerId>,
    /// The `inbox_target` that the indexes were built for.
    target: Duration,
}

struct Entry {
    worker: Worker,
    is_changed: bool,
    indexed: Indexed,
}

/// Where a worker is in the indexes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Indexed {
    /// Its `min_priority` and load, if it has room.
    room: Option<(u8, Load)>,
    is_busy: bool,
}

impl Workers {
    pub fn count(&self) -> usize {
        self.table.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (WorkerId, &Worker)> + Clone {
        self.table.iter().map(|(id, entry)| (id, &entry.worker))
    }

    pub fn values(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.table.values().map(|entry| &entry.worker)
    }

    pub fn get(&self, id: WorkerId) -> Option<&Worker> {
        self.table.get(id).map(|entry| &entry.worker)
    }

    #[inline]
    pub fn get_mut(&mut self, id: WorkerId) -> Option<&mut Worker> {
        let entry = self.table.get_mut(id)?;
        if !std::mem::replace(&mut entry.is_changed, true) {
            self.changed.push(id);
        }
        Some(&mut entry.worker)
    }

    pub fn insert(&mut self, worker: Worker) -> WorkerId {
        let id = self.table.insert(Entry { worker, is_changed: true, indexed: Indexed::default() });
        self.changed.push(id);
        id
    }

    pub fn remove(&mut self, id: WorkerId) -> Option<Worker> {
        let entry = self.table.remove(id)?;
        self.move_in_indexes(id, entry.indexed, Indexed::default());
        Some(entry.worker)
    }

    /// Brings the indexes up to date. The methods below answer as of the last call.
    pub fn reindex(&mut self, target: Duration) {
        if std::mem::replace(&mut self.target, target) != target {
            self.changed = self.table.keys().collect();
        }
        while let Some(id) = self.changed.pop() {
            let Some(Entry { worker, is_changed, indexed }) = self.table.get_mut(id) else {
                continue;
            };
            let room = worker.has_room(target).then(|| (worker.min_priority, worker.load(target)));
            let new = Indexed { room, is_busy: worker.is_busy() };
            let old = std::mem::replace(indexed, new);
            *is_changed = false;
            self.move_in_indexes(id, old, new);
        }
    }

    /// The workers for which [`Worker::is_busy`] holds.
    pub fn busy(&self) -> Vec<WorkerId> {
        self.busy.iter().copied().collect()
    }

    /// The workers that have room, by `min_priority` and then by load.
    pub fn with_room(&self) -> impl Iterator<Item = (WorkerId, &Worker)> {
        self.with_room.iter().flatten().map(|(_, id)| (*id, &self[*id]))
    }

    /// The least loaded of the workers that have room, take this priority, and pass `test`.
    pub fn least_loaded(&self, priority: u8, test: impl Fn(WorkerId) -> bool) -> Option<WorkerId> {
        let eligible = self.with_room[..=usize::from(priority)].iter();
        let firsts = eligible.filter_map(|workers| workers.iter().find(|(_, id)| test(*id)));
        firsts.min().map(|(_, id)| *id)
    }

    fn move_in_indexes(&mut self, id: WorkerId, old: Indexed, new: Indexed) {
        if old.room != new.room {
            // Insert first, so that a set with one worker keeps its memory.
            if let Some((min_priority, load)) = new.room {
                self.with_room[usize::from(min_priority)].insert((load, id));
            }
            if let Some((min_priority, load)) = old.room {
                self.with_room[usize::from(min_priority)].remove(&(load, id));
            }
        }
        if new.is_busy && !old.is_busy {
            self.busy.insert(id);
        } else if old.is_busy && !new.is_busy {
            self.busy.remove(&id);
        }
    }
}

impl Index<WorkerId> for Workers {
    type Output = Worker;

    fn index(&self, id: WorkerId) -> &Worker {
        &self.table[id].worker
    }
}

impl IndexMut<WorkerId> for Workers {
    #[inline]
    fn index_mut(&mut self, id: WorkerId) -> &mut Worker {
        self.get_mut(id).expect("a worker in the table")
    }
}
