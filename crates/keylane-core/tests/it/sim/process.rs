//! One run of the server, from a start to its end.

use bytes::Bytes;
use keylane_core::ledger::{Frozen, Time};
use keylane_core::shard::{Fetch, Shard};
use keylane_storage::{Damage, Entry, Error, LogId, Payload, Purpose, Store};

use crate::checker::At;

pub struct Process {
    pub number: u64,
    pub failed_syncs: u64,
    /// Its wall clock, at the start of the run.
    pub epoch: Time,
    pub store: Store,
    pub shard: Shard,
    pub term: u64,
    /// The index of the first entry that is not applied.
    pub applied: u64,
    pub tasks: Vec<(At, Task)>,
    pub exits: At,
}

pub enum Task {
    Step,
    Flush,
    /// The entries before this index.
    Apply(u64),
    Read(Fetch),
    Fetched(u64, Vec<Result<Bytes, Damage>>),
    Tick,
    Checkpoint(LogId, Frozen),
    Compact,
}

impl Process {
    pub fn next_index(&self) -> u64 {
        self.store.last().map_or(0, |last| last.index + 1)
    }

    /// Schedules a task, unless one of its kind is already waiting.
    pub fn schedule(&mut self, due: At, task: Task) {
        let kind = std::mem::discriminant(&task);
        match self.tasks.iter_mut().find(|(_, other)| std::mem::discriminant(other) == kind) {
            Some((waiting, _)) => *waiting = due.min(*waiting),
            None => self.tasks.push((due, task)),
        }
    }

    pub fn lead(&mut self, now: At) -> Result<(), Error> {
        self.term += 1;
        self.store.save_vote(self.term.to_le_bytes().to_vec().into())?;
        self.shard.lead(self.epoch + now, self.term);
        self.schedule(now, Task::Step);
        Ok(())
    }

    pub fn apply(&mut self, now: At, end: u64) -> Result<(), Error> {
        for Entry { id, payload } in
            self.store.entries(self.applied..end, usize::MAX, Purpose::Apply)?
        {
            assert_eq!(id.index, self.applied, "the log has a hole");
            let Payload::Batch(batch) = payload else { unreachable!("only batches are appended") };
            self.shard.committed(self.epoch + now, &batch).expect("a batch that it wrote");
            self.store.set_committed(Some(id));
            self.applied += 1;
        }
        Ok(())
    }
}
